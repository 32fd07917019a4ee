"""A stand-in for the `migraphx` module: the part of its Python API that builds programs.

The names are MIGraphX's own, lower-case classes included. Nothing is compiled, run or written.
"""

from __future__ import annotations

import enum
import inspect
import math
import os
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ...._errors import InvalidProgram
from ...._program import dtypes
from ..files import MOST_NODES
from .generator import generated
from .instructions import SPELLINGS, TYPES, Instruction, Module, Shape, Unmapped, dense_strides, dtype_of
from .lowering import Lowering
from .saved import read_saved

__version__ = "2.15.0"  # the release whose API this follows


@dataclass
class Reading:
    """The programs that the script being read has made and saved so far."""

    path: Path
    lowering: Lowering
    made: list[program] = field(default_factory=list)
    saved: dict[str, program] = field(default_factory=dict)  # by path


class Built(BaseException):
    """Raised to stop the script when it goes on to compile or run its program."""

    def __init__(self, built: program) -> None:
        self.built = built


READING: ContextVar[Reading] = ContextVar("reading")


class shape:
    type_t = enum.IntEnum("type_t", list(TYPES), start=0)  # type: ignore[misc]

    @dataclass(frozen=True)
    class dynamic_dimension:
        min: int = 0
        max: int = 0
        optimals: Any = frozenset()

    def __init__(self, **given: Any) -> None:
        dtype, lens = dtype_of(given.get("type", "float")), tuple(map(int, given.get("lens", [1])))
        if "dyn_dims" in given:
            self.held = Shape.dynamic(dtype, tuple((each.min, each.max) for each in given["dyn_dims"]))
        elif "strides" in given:
            self.held = Shape(dtype, lens, tuple(map(int, given["strides"])))
        else:
            order = list(given.get("permutation", range(len(lens))))
            strides = dense_strides(tuple(lens[axis] for axis in order))
            self.held = Shape(dtype, lens, tuple(strides[order.index(axis)] for axis in range(len(lens))))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, shape) and self.held == other.held

    def type(self) -> Any:
        return self.type_t[self.type_string()]

    def type_string(self) -> str:
        return SPELLINGS[self.held.dtype]

    def lens(self) -> list[int]:
        return list(self.held.lens)

    def strides(self) -> list[int]:
        return list(self.held.strides)

    def ndim(self) -> int:
        return len(self.held.lens)

    def elements(self) -> int:
        return math.prod(self.held.lens)

    def dynamic(self) -> bool:
        return bool(self.held.ranges)

    def scalar(self) -> bool:
        return not any(self.held.strides)

    def standard(self) -> bool:
        return self.held.strides == dense_strides(self.held.lens)


def _shape(held: Shape) -> shape:
    return shape(type=SPELLINGS[held.dtype], lens=held.lens, strides=held.strides)


class argument:
    def __init__(self, data: Any, held: Shape | None = None) -> None:
        """With `held`, `data` is the memory that it describes."""
        values = np.array(data)
        if held is None:
            if values.dtype.name not in SPELLINGS:
                raise InvalidProgram(f"MIGraphX has no type {values.dtype}")
            dtype = values.dtype.name
            held = Shape.dense(dtype, values.shape) if values.ndim else Shape(dtype, (1,), (0,))
        self.held, self.memory = held, values.reshape(-1)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.held.view(self.memory), dtype)

    def get_shape(self) -> shape:
        return _shape(self.held)

    def tolist(self) -> list[Any]:
        return list(np.array(self).reshape(-1).tolist())


def create_argument(s: shape, values: Sequence[float]) -> argument:
    if len(values) != s.elements():
        raise InvalidProgram(f"{len(values)} values do not fill the shape {s.lens()}")
    made = fill_argument(s, 0)
    given = np.reshape(np.array(values, np.float64), s.held.lens)
    s.held.view(made.memory)[...] = dtypes.convert(given, s.held.dtype)
    return made


def fill_argument(s: shape, value: float) -> argument:
    return argument(dtypes.convert(np.full(s.held.space, float(value)), s.held.dtype), s.held)


def generate_argument(s: shape, seed: int = 0) -> argument:
    return argument(generated(s.held.dtype, s.held.space, seed), s.held)


class op:
    pooling_mode = enum.IntEnum("pooling_mode", "average max lpnorm", start=0)
    rnn_direction = enum.IntEnum("rnn_direction", "forward reverse bidirectional", start=0)

    def __init__(self, name: str, /, **attributes: Any) -> None:
        self._name, self._attributes = name, {key: _plain(value) for key, value in attributes.items()}

    def name(self) -> str:
        return self._name

    def values(self) -> dict[str, Any]:
        return dict(self._attributes)


def macro(name: str, /, **options: Any) -> NoReturn:
    raise Unmapped(f"the macro {name}")


def _plain(value: Any) -> Any:
    if isinstance(value, (list, tuple, np.ndarray)):
        return [_plain(item) for item in value]
    if isinstance(value, shape.dynamic_dimension):
        return {"min": value.min, "max": value.max}
    if isinstance(value, np.generic):
        return value.item()
    return int(value) if isinstance(value, enum.IntEnum) else value


@dataclass(frozen=True)
class instruction_ref:
    held: Instruction

    def shape(self) -> shape:
        lowering, held = READING.get().lowering, self.held
        if held.shape:
            return _shape(lowering.shape_of(held) if held.op == "@param" else held.shape)
        value = lowering.result(held)
        if isinstance(value, tuple):
            raise Unmapped(f"the shape of {held.label}, which is a tuple")
        strides = (0,) * len(value.lens) if value.scalar else dense_strides(value.lens)
        return _shape(Shape(value.dtype, value.lens, strides))

    def name(self) -> str:
        return self.held.op

    def op(self) -> op:
        return op(self.held.op, **self.held.attributes)

    def inputs(self) -> list[instruction_ref]:
        return [instruction_ref(item) for item in self.held.inputs]


@dataclass(frozen=True)
class module:
    held: Module

    def add_parameter(self, name: str, shape: shape) -> instruction_ref:
        return self._add(Instruction("@param", str(name), shape=shape.held))

    def add_literal(self, data: Any) -> instruction_ref:
        given = data if isinstance(data, argument) else argument(data)
        return self._add(Instruction("@literal", _label("literal"), shape=given.held, memory=given.memory))

    def add_instruction(
        self, op: op, args: Sequence[instruction_ref], mod_args: Sequence[module] = ()
    ) -> instruction_ref:
        inputs, modules = tuple(item.held for item in args), tuple(item.held for item in mod_args)
        return self._add(Instruction(op.name(), _label(op.name()), op.values(), inputs, modules))

    def add_return(self, args: Sequence[instruction_ref]) -> instruction_ref:
        return self.add_instruction(op("@return"), args)

    def replace_return(self, args: Sequence[instruction_ref]) -> instruction_ref:
        self.held.instructions[:] = [item for item in self.held.instructions if item.op != "@return"]
        return self.add_return(args)

    def print(self) -> None:
        pass

    def __iter__(self) -> Any:
        return map(instruction_ref, list(self.held.instructions))

    def _add(self, instruction: Instruction) -> instruction_ref:
        if len(self.held.instructions) >= MOST_NODES:
            raise InvalidProgram(f"it has more than {MOST_NODES:,} instructions")
        self.held.instructions.append(instruction)
        return instruction_ref(instruction)


def _label(name: str) -> str:
    """A name for an instruction: its operator, and the line of the script that adds it."""
    frame, path = inspect.currentframe(), str(READING.get().path)
    while frame and frame.f_code.co_filename != path:
        frame = frame.f_back
    return f"{name}:{frame.f_lineno}" if frame else name


class program:
    def __init__(self) -> None:
        self.main = Module("main")
        self.onnx: bytes | Path | None = None  # the model that it was parsed from
        self.shapes: Mapping[str, Sequence[int]] = {}  # given to the parser
        self.conversions: list[str] = []
        READING.get().made.append(self)

    def get_main_module(self) -> module:
        if self.onnx is not None:
            raise Unmapped("a change to a parsed ONNX model")
        return module(self.main)

    def create_module(self, name: str) -> module:
        return module(Module(name))

    def get_parameter_names(self) -> list[str]:
        return list(self.get_parameter_shapes())

    def get_parameter_shapes(self) -> dict[str, shape]:
        return {item.label: instruction_ref(item).shape() for item in self.main.parameters}

    def get_output_shapes(self) -> list[shape]:
        return [instruction_ref(item).shape() for item in self.main.results]

    def is_compiled(self) -> bool:
        return False

    def compile(self, *_: Any, **__: Any) -> NoReturn:
        raise Built(self)

    def print(self) -> None:
        pass

    run = compile


def get_target(name: str) -> str:
    return name


def save(p: program, filename: str, format: str = "msgpack") -> None:
    READING.get().saved[os.path.abspath(filename)] = p


def _beside(filename: str) -> Path:
    """Find a file that the script names, in the working directory or else beside the script."""
    return Path(
        os.path.abspath(filename if os.path.exists(filename) else READING.get().path.parent / filename)
    )


def load(filename: str, format: str = "msgpack") -> program:
    if saved := READING.get().saved.get(os.path.abspath(filename)):
        return saved
    loaded = program()
    loaded.main = read_saved(_beside(filename))
    return loaded


def parse_onnx_buffer(onnx_buffer: Any, *_: Any, map_input_dims: Any = None, **__: Any) -> program:
    parsed = program()
    parsed.onnx, parsed.shapes = onnx_buffer, map_input_dims or {}
    return parsed


def parse_onnx(filename: str, *_: Any, **options: Any) -> program:
    return parse_onnx_buffer(_beside(filename), **options)


def _convert(prog: program, conversion: str, chosen: Any) -> None:
    if chosen is not None and list(chosen) != ["all"]:
        raise Unmapped(f"quantize_{conversion} of chosen instructions")
    prog.conversions.append(conversion)


def quantize_fp16(prog: program, ins_names: Any = None) -> None:
    _convert(prog, "fp16", ins_names)


def quantize_bf16(prog: program, ins_names: Any = None) -> None:
    _convert(prog, "bf16", ins_names)


def quantize_int8(prog: program, t: Any, calibration: Any = (), ins_names: Any = None) -> None:
    _convert(prog, "int8", ins_names)
