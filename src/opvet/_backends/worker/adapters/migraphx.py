"""MIGraphX, through its Python API.

Beside ONNX cases it takes a user's own program: "mxr", a path, or "instructions", the calls that build it.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .. import host, memory, wire
from ..cases import OnnxCase
from ..contract import Facts, StatedPrecision, Switch
from . import migraphx_onnx, onnx_case
from .onnx_proto import DOUBLE, INT64, unary_model

_TARGETS = ("gpu", "cpu", "ref")
_COMPILE_OPTIONS = {"fast_math": True, "exhaustive_tune": False}
_VARIABLE = re.compile(r"(MIGRAPHX|MIOPEN|ROCBLAS|HIPBLASLT|HIP|HSA|ROCR|AMD|DNNL|ONEDNN)_\w+")
_SMALL_BLOCKS = 1 << 20  # bytes of poison beyond the case's own, since its buffers are padded and aligned
_TRUTHS = {"1": True, "true": True, "0": False, "false": False}
_SWITCHES = {  # MIGraphX reads each of its variables once in a process
    "gpu": (
        {"MIGRAPHX_DISABLE_MLIR": "1"},
        {"MIGRAPHX_DISABLE_POINTWISE_FUSION": "1"},
        {"MIGRAPHX_DISABLE_REDUCE_FUSION": "1"},
        {"MIGRAPHX_DISABLE_MIOPEN_FUSION": "1"},
        {"MIGRAPHX_DISABLE_MIOPEN_POOLING": "1"},
        {"MIGRAPHX_SET_GEMM_PROVIDER": "rocblas"},
        {"MIGRAPHX_DISABLE_PASSES": "simplify_algebra"},
        {"MIGRAPHX_DISABLE_SCHEDULE_PASS": "1"},
        {"MIGRAPHX_GPU_OPTIMIZE": "0"},
    ),
    "cpu": ({"MIGRAPHX_DISABLE_PASSES": "simplify_algebra"}, {"MIGRAPHX_DISABLE_PASSES": "cpu::fuse_ops"}),
    "ref": ({"MIGRAPHX_DISABLE_PASSES": "eliminate_pad"},),
}
_NARROW = {  # the types for which it has no buffer format
    "bf16_type": "bfloat16",
    "fp8e4m3fnuz_type": "float8_e4m3fnuz",
    "fp8e4m3fn_type": "float8_e4m3fn",
    "fp8e5m2_type": "float8_e5m2",
    "fp8e5m2fnuz_type": "float8_e5m2fnuz",
}


@dataclass
class _Loaded:
    program: Any
    feeds: Mapping[str, np.ndarray]
    ranks: Sequence[int | None]  # that the model declares for its outputs
    fast_math: bool


class Backend:
    def __init__(self, device: str, options: Mapping[str, str]) -> None:
        self.device = device.lower() or "gpu"
        if self.device not in _TARGETS:
            raise ValueError(f"MIGraphX has no target {device!r}. Choose from {', '.join(_TARGETS)}.")
        _compile_options(options)
        os.environ.update(_variables(options))
        self.migraphx: Any = _import()
        self.options = options
        try:
            self.target = self.migraphx.get_target(self.device)
            self.probe = self._probe()
        except RuntimeError as error:
            needs = {
                "gpu": "an AMD GPU that `rocminfo` lists, access to /dev/kfd, and a build for GPUs",
                "cpu": "a build of MIGraphX with -DMIGRAPHX_ENABLE_CPU=On",
            }.get(self.device, "a whole installation of MIGraphX")
            raise RuntimeError(f"{_gist(error)}. It needs {needs}. migraphx:ref needs no GPU.") from error
        # Older releases give doubles to float kernels whatever `fast_math` says.
        self.can_keep_doubles = self.device == "gpu" and self._keeps(np.float64(1 + 2**-40), DOUBLE, False)

    def describe(self) -> Facts:
        versions = {"migraphx": str(self.migraphx.__version__)}
        with contextlib.suppress(OSError), open(os.path.join(_rocm(), ".info", "version")) as file:
            versions["rocm"] = file.read().strip()
        hardware = {"architecture": self._architecture()} if self.device == "gpu" else {}
        variables = {name: value for name, value in os.environ.items() if _VARIABLE.fullmatch(name)}
        switches: list[Switch] = [{"options": {"fast_math": "0"}}] if self.device == "gpu" else []
        switches += [
            {"options": switch, "restart": True}
            for switch in _SWITCHES[self.device]
            if not switch.items() <= variables.items()
        ]
        return {
            "dialect": "onnx",
            "device": self.device,
            "versions": versions,
            "environment": {**hardware, "processor": host.processor(), **variables},
            "notes": self._notes_on_integers(),
            "fuses": True,
            "pack": 16 if self.device == "gpu" else 1,
            "patience": 300.0 if self.device == "gpu" else 60.0,  # it compiles and tunes each kernel
            "switches": switches,
        }

    def load(self, case: OnnxCase, options: Mapping[str, str]) -> _Loaded:
        if any(os.environ.get(name) != value for name, value in _variables(options).items()):
            raise NotImplementedError("MIGraphX reads its variables only once in a process")
        feeds = dict(case["inputs"])
        if self.device != "ref" and not feeds:
            raise NotImplementedError("a graph of constants is folded on the host")
        ranks: Sequence[int | None] = [None] * len(case["outputs"])
        try:
            if "mxr" in case:
                program = self.migraphx.load(case["mxr"])
            elif "instructions" in case:
                program = self.migraphx.program()
                self._build(program, program.get_main_module(), case["instructions"])
            else:
                program, feeds, ranks = migraphx_onnx.parse(self.migraphx, case["model"], feeds)
            self._poison(case)
            program.compile(self.target, **_compile_options(options))
        except RuntimeError as error:
            raise NotImplementedError(_gist(error)) from error
        shapes = program.get_parameter_shapes()
        feeds = {name: _laid_out(feeds[name], shapes[name]) for name in shapes}
        return _Loaded(program, feeds, ranks, _compile_options(options).get("fast_math", True))

    def run(self, loaded: _Loaded) -> list[np.ndarray]:
        with onnx_case.declining():
            try:
                results = [_array(result) for result in loaded.program.run(dict(loaded.feeds))]
            except RuntimeError as error:
                raise RuntimeError(_gist(error)) from error
        # MIGraphX has no rank 0.
        scalars = {place for place, rank in enumerate(loaded.ranks) if rank == 0}
        return [
            r.reshape(()) if place in scalars and r.shape == (1,) else r for place, r in enumerate(results)
        ]

    def precision(self, loaded: _Loaded) -> StatedPrecision:
        """Its pass `eliminate_data_type` gives doubles to float kernels."""
        if self.device == "ref":
            return {}
        # Even where it keeps them, it has no such kernels for products, LogSoftmax, CumSum and a few more.
        keeps = self.can_keep_doubles and not loaded.fast_math and "float_type" not in repr(loaded.program)
        narrowed = {"float64": "float32"}
        return {
            "everywhere": {} if keeps else narrowed,
            "matrix": narrowed if keeps else {},
            "flushes_subnormals": True,
            "rounds_partial_sums": True,
        }

    def kernel(self, loaded: _Loaded) -> dict[str, str]:
        return {"compiled.txt": repr(loaded.program)}

    def script(self, options: Mapping[str, str]) -> dict[str, str]:
        settings = [f"os.environ.update({variables!r})"] if (variables := _variables(options)) else []
        chosen = "".join(f", {key}={value}" for key, value in _compile_options(options).items())
        folder = os.path.dirname(getattr(self.migraphx, "__file__", None) or "")
        path = [f"sys.path.append({folder!r})"] if folder == os.path.join(_rocm(), "lib") else []
        return {
            "imports": "\n".join([*["import os"] * bool(settings), *settings, *path, "import migraphx"]),
            "run": "shapes = {name: list(array.shape) for name, array in inputs.items() if array.ndim}\n"
            "program = migraphx.parse_onnx(model, map_input_dims=shapes)\n"
            f"program.compile(migraphx.get_target({self.device!r}){chosen})\n"
            "results = program.run({name: inputs[name] for name in program.get_parameter_names()})\n"
            "outputs = [np.array(result) for result in results]\n"
            "outputs = [  # MIGraphX has no rank 0\n"
            "    array.reshape(()) if array.shape == (1,) and result.get_shape().scalar() else array\n"
            "    for array, result in zip(outputs, results)\n"
            "]",
        }

    def _probe(self) -> Any:
        """Only compiling and running tell whether there is a device."""
        program = self.migraphx.parse_onnx_buffer(unary_model(b"Neg", 4), map_input_dims={"x": [4]})
        program.compile(self.target)
        program.run({"x": np.ones(4, np.float32)})
        return program

    def _keeps(self, value: np.number, element: bytes, fast_math: bool) -> bool:
        """Whether a kernel negates this number exactly."""
        with contextlib.suppress(RuntimeError):
            model = unary_model(b"Neg", 4, element)
            program = self.migraphx.parse_onnx_buffer(model, map_input_dims={"x": [4]})
            program.compile(self.target, fast_math=fast_math)
            return bool((_array(program.run({"x": np.full(4, value)})[0]) == -value).all())
        return False

    def _notes_on_integers(self) -> list[str]:
        """Integers get no allowance, since an index or a count that is a little off is wrong."""
        fast_math = _compile_options(self.options).get("fast_math", True)
        if self.device != "gpu" or self._keeps(np.int64(2**40 + 1), INT64, fast_math):
            return []
        if self._keeps(np.int64(2**24 + 1), INT64, fast_math):
            how = "int64 and uint64 in 32 bits, unless --option fast_math=0 is given"
        else:
            how = "int16, int64, uint16, uint32 and uint64 in float32, which is exact up to 16,777,216"
        return [f"This MIGraphX computes {how}. A result that this changes is reported as wrong."]

    def _poison(self, case: OnnxCase) -> None:
        """Fill and free blocks of the GPU's memory, from which compiling takes the results' buffers."""
        if self.device != "gpu":
            return
        results = case.get("sizes", ())
        scratch = sum(results) + sum(array.nbytes for _, array in case["inputs"])  # one block holds them all
        byte = case.get("poison", memory.POISON)
        with contextlib.suppress(RuntimeError):  # memory that is too full for this may still hold the case
            blocks = [
                self.migraphx.to_gpu(self.migraphx.argument(np.full(size, byte, np.uint8)))
                for size in (*results, scratch, 2 * scratch, _SMALL_BLOCKS)
                if size
            ]
            self.migraphx.gpu_sync()
            del blocks

    def _architecture(self) -> str:
        """The API does not name the GPU that it chose, but a compiled kernel does."""
        with contextlib.suppress(Exception), tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "probe.mxr")
            self.migraphx.save(self.probe, path)
            with open(path, "rb") as file:
                if found := re.search(rb"amdhsa--(gfx[0-9a-f]+(:(sramecc|xnack)[+-])*)", file.read()):
                    return found[1].decode()
        with contextlib.suppress(OSError, subprocess.SubprocessError):  # it lists every GPU
            program = shutil.which("rocminfo") or os.path.join(_rocm(), "bin", "rocminfo")
            listed = subprocess.run([program], capture_output=True, timeout=30).stdout.decode(
                errors="replace"
            )
            if names := sorted(set(re.findall(r"\bgfx[0-9a-f]{3,}\b", listed))):
                return " or ".join(names)
        return "unknown"

    def _build(self, program: Any, module: Any, instructions: Sequence[Mapping[str, Any]]) -> None:
        migraphx = self.migraphx
        made: list[Any] = []
        for entry in instructions:
            operands = [made[place] for place in entry["inputs"]]
            if entry["op"] == "@param":
                made.append(module.add_parameter(entry["label"], migraphx.shape(**entry["shape"])))
            elif entry["op"] == "@literal":
                memory = entry["memory"]  # which `add_literal` copies
                data = migraphx.argument_from_pointer(migraphx.shape(**entry["shape"]), memory.ctypes.data)
                made.append(module.add_literal(data))
            elif entry["op"] == "@return":
                made.append(module.add_return(operands))
            else:
                inner = []
                for number, body in enumerate(entry["modules"]):
                    inner.append(program.create_module(f"module{id(entry)}_{number}"))
                    self._build(program, inner[-1], body)
                attributes = {key: value for key, value in entry["attributes"].items() if value is not None}
                made.append(module.add_instruction(migraphx.op(entry["op"], **attributes), operands, inner))


def _rocm() -> str:
    return os.environ.get("ROCM_PATH") or "/opt/rocm"


def _import() -> Any:
    if os.path.isdir(folder := os.path.join(_rocm(), "lib")):  # where ROCm's packages put the module
        sys.path.append(folder)
    import migraphx

    if not hasattr(migraphx, "parse_onnx_buffer"):
        raise ModuleNotFoundError("its module 'migraphx' is empty, as PyPI's placeholder is", name="migraphx")
    return migraphx


def _variables(options: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in options.items() if _VARIABLE.fullmatch(key)}


def _compile_options(options: Mapping[str, str]) -> dict[str, bool]:
    chosen = {}
    for key, value in options.items():
        if key in _COMPILE_OPTIONS:
            if value.lower() not in _TRUTHS:
                raise ValueError(f"--option {key}={value}: give 0 or 1.")
            chosen[key] = _TRUTHS[value.lower()]
        elif not _VARIABLE.fullmatch(key):
            known = [*_COMPILE_OPTIONS, *(name for switch in _SWITCHES["gpu"] for name in switch)]
            raise ValueError(
                f"--option {key}: MIGraphX takes {', '.join(_COMPILE_OPTIONS)}, and environment variables "
                f"such as MIGRAPHX_DISABLE_MLIR.{onnx_case.suggestion(key, known)}"
            )
    return chosen


def _laid_out(array: np.ndarray, shape: Any) -> np.ndarray:
    """MIGraphX takes an operand only with the very strides of its parameter."""
    if array.dtype.names or array.dtype.kind not in "biuf":
        raise NotImplementedError(f"MIGraphX's Python API takes no {wire.dtype_name(array.dtype)} input")
    if shape.dynamic():
        return array
    lens, strides = tuple(shape.lens()), shape.strides()
    if lens == (1,) and shape.scalar():
        return array.reshape(())
    if lens == array.shape and [step // array.itemsize for step in array.strides] == strides:
        return array
    memory = np.zeros(1 + sum((extent - 1) * step for extent, step in zip(lens, strides)), array.dtype)
    view = as_strided(memory, lens, [step * array.itemsize for step in strides])
    view[...] = array
    if view.tobytes() != array.tobytes():
        raise NotImplementedError("a parameter's elements overlap in memory")
    return view


def _array(result: Any) -> np.ndarray:
    """A copy of a result, since the next run writes to the same memory."""
    shape = result.get_shape()
    name = _NARROW.get(getattr(shape.type(), "name", ""))
    if name is None:
        return np.array(result, order="C")
    carrier = wire.carrier(name)
    memory = np.frombuffer(ctypes.string_at(result.data_ptr(), shape.bytes()), carrier[0])
    view = as_strided(memory, shape.lens(), [step * carrier.itemsize for step in shape.strides()])
    return np.array(view, order="C").view(carrier)


def _gist(error: Exception) -> str:
    """The message without the source file that threw it."""
    return re.sub(r"\S+\.[ch]pp:\d+: ", "", " ".join(str(error).split())).rstrip(".")
