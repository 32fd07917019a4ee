"""Turning MIGraphX's instructions into an ONNX graph."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from ...._errors import InvalidProgram, first_line
from ...._program import dtypes
from .. import reading
from ..building import Names, UnfitType
from ..files import MOST_NODES
from ..inputs import Declared
from ..kernels.registry import require
from .builder import OPSET, Builder, Shaped
from .instructions import Instruction, Module, Shape, Unmapped, ancestors
from .operators import RULES

_COMMON_OPSET = 20  # every supported runtime reads it, and only bfloat16 and float8 need a later one
_FUSED = ("pointwise", "fused_reduce", "group")  # each applies a module to its operands
_REMARKS = ("normalize_axes", "normalize_padding", "tag")  # attributes that change no result
_MOST_NESTING = 8
_MOST_UNFOLDED = 1 << 24
_Result = Shaped | tuple[Shaped, ...]

_signature = cache(inspect.signature)


class Lowering:
    """Lowers instructions on demand, because a script may ask for a shape while it still builds."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], given: Mapping[str, tuple[int, ...]]) -> None:
        """`shapes` replace the declared shapes. `given` are those of the user's arrays, for dynamic ones."""
        self._shapes, self._given = shapes, given
        self._builder = Builder()
        self._results: dict[Instruction, _Result] = {}
        self._inputs: dict[Instruction, Declared] = {}
        self._types: set[str] = set()
        self._unfolded = 0  # elements that literals gain when their overlapping strides are written out

    def result(self, instruction: Instruction) -> _Result:
        """Lower an instruction and all that it reads. Raises Unmapped or InvalidProgram."""
        return self._lower((instruction,), self._results, 0)[0]

    def shape_of(self, parameter: Instruction) -> Shape:
        """The shape of the array that a parameter will be given."""
        shape, lens = parameter.shape, self._shapes.get(parameter.label)
        assert shape
        if lens is None and shape.ranges:
            lens = self._given.get(parameter.label)
        return shape if lens in (None, shape.lens, shape.compact) else Shape.dense(shape.dtype, lens or (1,))

    def graph(self, main: Module) -> tuple[reading.Graph, list[Declared], dict[str, int]]:
        """The graph of the main module, its inputs and its opsets. Raises Unmapped or InvalidProgram."""
        if unknown := dict.fromkeys(_unknown(main.results, 0, set())):
            raise Unmapped(", ".join(unknown))
        require(
            _inlined_size(main, 0, {}) <= MOST_NODES,
            f"it has more than {MOST_NODES:,} instructions once its modules are inlined",
        )
        self._lower(tuple(main.parameters), self._results, 0)
        inputs = [self._inputs[parameter] for parameter in main.parameters]
        names = tuple(entry.name for entry in inputs)
        require(len(set(names)) == len(names), "two parameters have one name")
        builder, outputs, unused = self._builder, [], Names(names)
        results = list(_flat(self._lower(main.results, self._results, 0)))
        builder.label = "@return"
        for index, value in enumerate(results):
            outputs.append(unused.fresh(f"output_{index}"))
            builder.name_result(value, outputs[-1])
        require(outputs, "it returns nothing")
        constants = {name: tensor.values for name, tensor in builder.constants.items()}
        weights = frozenset(name for name, tensor in builder.constants.items() if tensor.private)
        nodes = reading.uniquely_named(builder.finish(outputs))
        graph = reading.Graph(names, constants, weights, nodes, tuple(outputs))
        narrow = any(dtype.startswith(("bfloat", "float8")) for dtype in self._types)
        return graph, inputs, {"": OPSET if narrow else _COMMON_OPSET}

    def _lower(
        self, wanted: tuple[Instruction, ...], scope: dict[Instruction, _Result], depth: int
    ) -> list[_Result]:
        for instruction in ancestors(wanted, scope):
            self._builder.label = instruction.label
            try:
                result = self._apply(instruction, [scope[item] for item in instruction.inputs], depth)
            except Unmapped as error:
                raise Unmapped(f"{instruction.label} {error}".strip()) from None
            except UnfitType as error:
                raise Unmapped(f"{instruction.label} on {error.dtype}") from None
            except (InvalidProgram, TypeError, ValueError, LookupError, ArithmeticError) as error:
                raise InvalidProgram(f"{instruction.label}: {first_line(error)}") from error
            scope[instruction] = result
            self._types.update(value.dtype for value in _flat([result]))
        return [scope[instruction] for instruction in wanted]

    def _apply(self, instruction: Instruction, operands: list[Any], depth: int) -> _Result:
        if instruction.op in ("@param", "@literal"):
            return self._leaf(instruction)
        tuples = sum(isinstance(operand, tuple) for operand in operands)
        require(not tuples or instruction.op == "get_tuple_elem", "an operand is a tuple")
        if instruction.op in _FUSED:
            return self._inline(instruction, operands, depth)
        if instruction.op not in RULES:
            raise Unmapped
        function, builder = RULES[instruction.op], self._builder
        attributes = {key: value for key, value in instruction.attributes.items() if key not in _REMARKS}
        formals = _signature(function).parameters
        for key in attributes:
            if key not in formals or formals[key].kind is not inspect.Parameter.KEYWORD_ONLY:
                raise Unmapped(f"with the attribute {key}")
        try:
            _signature(function).bind(builder, *operands)
        except TypeError:
            raise Unmapped(f"with {len(operands)} operands") from None
        try:
            return function(builder, *operands, **attributes)
        except UnfitType:
            # As C++ does: compute in a wider type, and convert the result.
            own = operands[-1 if instruction.op == "where" else 0].dtype
            for wide in _wider(own):
                widened = [builder.cast(v, wide) if v.dtype == own else v for v in operands]
                try:
                    result = function(builder, *widened, **attributes)
                except UnfitType:
                    continue
                if isinstance(result, Shaped):
                    keeps = result.dtype != wide or instruction.op in ("argmax", "argmin")
                    return result if keeps else builder.cast(result, own)
                return (builder.cast(result[0], own), *result[1:])
            raise

    def _leaf(self, instruction: Instruction) -> Shaped:
        if instruction.memory is None:
            shape = self.shape_of(instruction)
            require(instruction.label and not instruction.label.startswith("@"), "it is no parameter's name")
            self._inputs[instruction] = Declared(instruction.label, shape.dtype, shape.compact)
            value = Shaped(self._builder, instruction.label, shape.dtype, shape.compact)
        else:
            assert instruction.shape
            shape = instruction.shape
            values = shape.view(instruction.memory)[tuple(map(slice, shape.compact))]
            self._unfolded += max(values.size - shape.space, 0)
            require(
                self._unfolded <= _MOST_UNFOLDED,
                f"overlapping literals unfold to more than {_MOST_UNFOLDED:,} elements",
            )
            value = self._builder.constant(np.ascontiguousarray(values), shape.dtype, private=True)
        return replace(self._builder.expand(value, shape.lens), scalar=not any(shape.strides))

    def _inline(self, instruction: Instruction, operands: list[Shaped], depth: int) -> _Result:
        require(len(instruction.modules) == 1 and operands, "it takes one module, and operands")
        require(depth < _MOST_NESTING, "its modules nest too deeply")
        module = instruction.modules[0]
        parameters = sorted(module.parameters, key=lambda parameter: parameter.label)
        require(len(parameters) == len(operands), f"its module takes {len(parameters)} operands")
        scope: dict[Instruction, _Result] = dict(zip(parameters, operands, strict=True))
        if instruction.op == "pointwise":  # the module is written for single elements
            literals = (item for item in module.instructions if item.op == "@literal")
            scope |= {item: self._builder.expand(self._leaf(item), operands[0].lens) for item in literals}
        results = tuple(_flat(self._lower(module.results, scope, depth + 1)))
        return results[0] if len(results) == 1 else results


def _wider(dtype: str) -> tuple[str, ...]:
    if dtypes.is_float(dtype):
        return ("float32",) if dtype != "float64" else ()
    size = dtypes.numpy_dtype(dtype).itemsize
    return ("int32", "float64") if size < 4 else ("int64", "float64") if size == 4 else ("int64",)


def _flat(results: Sequence[_Result]) -> Iterator[Shaped]:
    for result in results:
        yield from result if isinstance(result, tuple) else (result,)


def _inlined_size(module: Module, depth: int, known: dict[tuple[Module, int], int]) -> int:
    """The instructions of a module once all calls are inlined. A few modules can add up to any number."""
    if (module, depth) not in known:
        called = (inner for item in module.instructions for inner in item.modules if depth < _MOST_NESTING)
        known[module, depth] = len(module.instructions) + sum(
            _inlined_size(inner, depth + 1, known) for inner in called
        )
    return known[module, depth]


def _unknown(results: tuple[Instruction, ...], depth: int, seen: set[Module]) -> Iterator[str]:
    """The operators behind these results that have no rule."""
    for instruction in ancestors(results):
        if instruction.op in _FUSED and depth < _MOST_NESTING:
            for module in instruction.modules:
                if module not in seen:
                    seen.add(module)
                    yield from _unknown(module.results, depth + 1, seen)
        elif instruction.op not in RULES and instruction.op not in ("@param", "@literal", *_FUSED):
            yield instruction.op
