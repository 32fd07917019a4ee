"""tinygrad, through its OnnxRunner. Its settings are environment variables, which `prepare` has set."""

from __future__ import annotations

import importlib
import importlib.metadata
import os
import re
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .. import host, wire
from ..cases import OnnxCase
from ..contract import Facts, StatedPrecision
from . import onnx_case, tinygrad_devices

# Kernels are cached by only some settings, and others are read once: those need a new process.
_SWITCHES = (
    ("NOOPT", "1", False),
    ("TC", "0", True),
    ("TRANSCENDENTAL", "0", True),
    ("TRANSCENDENTAL", "2", True),
    ("SPLIT_REDUCEOP", "0", True),
    ("DISABLE_FAST_IDIV", "1", True),
    ("CORRECT_DIVMOD_FOLDING", "1", True),
    ("FUSE_ARANGE", "0", True),
    ("NO_MEMORY_PLANNER", "1", True),
)
_NO_COMPUTE = ("NULL", "DISK", "NPY", "TINYFS")
# A device's own limits, such as WebGPU's on the buffers of one kernel.
_LIMIT = re.compile(r"exceeds? the max|larger than the max|local size .* bigger than|OUT_OF_RESOURCES", re.I)


@dataclass
class _Loaded:
    runner: Any
    outputs: list[Any]
    case: OnnxCase
    options: Mapping[str, str]


class Backend:
    def __init__(self, device: str, options: Mapping[str, str]) -> None:
        try:
            import tinygrad
        except ValueError as error:
            raise ValueError(f"{error}. Check each --option: most of tinygrad's take a number.") from error

        self.tg: Any = tinygrad
        self.root = Path(tinygrad.__file__).parent
        self.variables = self.tg.helpers.ContextVar._cache
        self.options = options
        self.compiles: dict[Any, bool] = {}  # by dtype
        for key in options:
            if key not in self.variables and not self._reads(key):
                raise ValueError(
                    f"--option {key}: tinygrad reads no such variable."
                    f"{onnx_case.suggestion(key, self.variables) or ' Its docs/env_vars.md lists them.'}"
                )
        self.device = self._open(tinygrad_devices.variables(device).get("DEV", ""))
        self.kind = self.device.partition(":")[0]
        self.name = tinygrad_devices.current_name(device or self.device).lower()  # with any renderer named
        # Importing this opens the default device, so it comes after `_open` has explained a failure.
        package = "nn" if (self.root / "nn" / "onnx.py").exists() else "frontend"
        self.onnx = importlib.import_module(f"tinygrad.{package}.onnx")

    def describe(self) -> Facts:
        try:
            version = importlib.metadata.version("tinygrad")
        except importlib.metadata.PackageNotFoundError:
            version = "unknown"
        device = self.tg.Device[self.device]
        hardware = {
            "renderer": type(device.renderer).__name__,
            **tinygrad_devices.hardware(self.kind, device),
        }
        return {
            "dialect": "onnx",
            "device": self.name,
            "versions": {"tinygrad": version},
            "environment": {**hardware, "cpu": host.processor()},
            "fuses": True,
            "keeps_kernels": True,
            "patience": 60.0,
            "switches": [
                {"options": {key: value}, "restart": restart}
                for key, value, restart in _SWITCHES
                if key in self.variables and str(self.variables[key].value) != value
            ],
        }

    def load(self, case: OnnxCase, options: Mapping[str, str]) -> _Loaded:
        return self._build(None, case, options)

    def feed(self, loaded: _Loaded, case: OnnxCase) -> _Loaded:
        if [x.shape for _, x in case["inputs"]] != [x.shape for _, x in loaded.case["inputs"]]:
            raise NotImplementedError("a runner keeps the sizes of its first call")
        return self._build(loaded.runner, case, loaded.options)

    def _build(self, runner: Any, case: OnnxCase, options: Mapping[str, str]) -> _Loaded:
        model = case["model"]
        with self._context(options), warnings.catch_warnings():
            # Where a device lacks a dtype, some releases only warn and compute in another.
            warnings.filterwarnings("error", ".*is not supported, falling back")
            if runner is None:
                runner = self.onnx.OnnxRunner(self.tg.Tensor(model) if isinstance(model, bytes) else model)
            results = runner({name: self._operand(array) for name, array in case["inputs"]})
        outputs = [results[name] for name in case["outputs"]]
        if not all(isinstance(output, self.tg.Tensor) for output in outputs):
            raise NotImplementedError("a result is no tensor")
        # What follows from constants and scalars alone has no device yet, and `numpy` would pick the CPU.
        outputs = [each.clone(self.device) if each.uop.device is None else each for each in outputs]
        if elsewhere := {str(output.device) for output in outputs} - {self.device}:
            raise NotImplementedError(f"a result is computed on {elsewhere.pop()}")
        used = {part.dtype for output in outputs for part in output.uop.toposort()}
        for dtype in used & {self.tg.dtypes.bfloat16, self.tg.dtypes.float16, self.tg.dtypes.float64}:
            if not self._compiles(dtype):
                raise NotImplementedError(f"the compiler for {self.device} has no {dtype}")
        return _Loaded(runner, outputs, case, options)

    def run(self, loaded: _Loaded) -> list[np.ndarray]:
        # tinygrad keeps a result once it is computed, so a second run needs a new graph.
        outputs, loaded.outputs = loaded.outputs or self.load(loaded.case, loaded.options).outputs, []
        self._poison(loaded.case)
        if loaded.case["want_kernel"]:
            self._programs().clear()  # so that it holds just this case's kernels afterwards
        with self._context(loaded.options), onnx_case.declining():
            try:
                if len(outputs) > 1:  # one by one, each would compute again all that they share
                    self.tg.Tensor.realize(*outputs)
                return [self._result(output) for output in outputs]
            except RuntimeError as error:
                if _LIMIT.search(str(error)):
                    raise NotImplementedError(str(error)) from error
                raise

    def precision(self, loaded: _Loaded) -> StatedPrecision:
        def is_on(key: str) -> bool:
            return loaded.options.get(key, os.environ.get(key, "0")) != "0"

        on_host = self.device.startswith(("CPU", "LLVM", "PYTHON"))
        stated: StatedPrecision = {
            "flushes_subnormals": not on_host,
            "coarse_trigonometry": self.device.startswith(("WEBGPU", "METAL")),
        }
        if is_on("ALLOW_TF32") and self.device.startswith(("CUDA", "NV")):
            stated["matrix"] = {"float32": "tfloat32"}
        if is_on("IMAGE") and is_on("FLOAT16"):
            stated["everywhere"] = {"float32": "float16"}
        return stated

    def kernel(self, loaded: _Loaded) -> dict[str, str]:
        name = f"source.{tinygrad_devices.SUFFIXES.get(self.kind, 'txt')}"
        sources = dict.fromkeys(_source(program).strip() for program in self._programs().values())
        return {name: "\n\n".join(sources) + "\n"} if any(sources) else {}

    def script(self, options: Mapping[str, str]) -> dict[str, str]:
        variables = {"DEV": tinygrad_devices.current_name(os.environ.get("DEV") or self.device), **options}
        device = tinygrad_devices.current_name(self.device)
        preamble = tinygrad_devices.PREAMBLES.get(device.partition(":")[0], "")
        return {
            "imports": f"import importlib.util\nimport os\nimport platform\nimport sys\n\n"
            f"os.environ.update({variables!r})\n{preamble}"
            "try:\n    from tinygrad.nn.onnx import OnnxRunner\n"
            "except ImportError:  # tinygrad 0.11\n    from tinygrad.frontend.onnx import OnnxRunner",
            "run": "runner = OnnxRunner(model)\nresults = runner(inputs).values()\n"
            f"results = [each if each.device else each.clone({device!r}) for each in results]\n"
            "if len(results) > 1:\n    results[0].realize(*results[1:])\n"
            "outputs = [each.numpy() for each in results]",
        }

    def _reads(self, key: str) -> bool:
        call = re.compile(rf"""(getenv|ContextVar|environ\.get)\(["']{re.escape(key)}["']""".encode())
        paths = (path for path in self.root.rglob("*.py") if "autogen" not in path.parts)
        return key.endswith("_PATH") or any(call.search(path.read_bytes()) for path in paths)

    def _open(self, wanted: str) -> str:
        known = sorted(path.stem[4:].upper() for path in self.root.glob("runtime/ops_*.py"))
        known = [name for name in known if name not in _NO_COMPUTE]
        kind = wanted.partition(":")[0]
        if wanted and kind not in known:
            guess = onnx_case.suggestion(kind, known)
            raise ValueError(f"tinygrad computes on no device {kind}.{guess} Choose from {', '.join(known)}.")
        if kind == "METAL" and sys.platform != "darwin":
            raise RuntimeError(f"this system has no Metal. {tinygrad_devices.NEEDS[kind]}.")
        try:
            device = str(self.tg.Device.DEFAULT)
            (self.tg.Tensor(np.ones(2, np.float32)) + 1).numpy()
        except Exception as error:
            cure = tinygrad_devices.NEEDS.get(kind or "CPU", "Check the device and its driver")
            said = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            raise RuntimeError(f"tinygrad cannot run on {kind or 'any device'} ({said}). {cure}.") from error
        if wanted and device.partition(":")[0] != kind:
            raise RuntimeError(f"tinygrad was set to {device} by DEV or a preload. Unset that, or name it.")
        return device

    def _compiles(self, dtype: Any) -> bool:
        """Whether the device's compiler knows a dtype. tinygrad emits it either way."""
        if dtype not in self.compiles:
            try:
                self.tg.Tensor(np.ones(2, np.float32)).cast(dtype).contiguous().realize().float().numpy()
                self.compiles[dtype] = True
            except Exception:
                self.compiles[dtype] = False
        return self.compiles[dtype]

    def _context(self, options: Mapping[str, str]) -> Any:
        """What a switch changes for one case."""
        changed = {key: text for key, text in options.items() if self.options.get(key) != text}
        return self.tg.Context(**{key: type(self.variables[key].value)(changed[key]) for key in changed})

    def _poison(self, case: OnnxCase) -> None:
        """The allocator hands out freed buffers by their size: leave it only poisoned ones."""
        device = self.tg.Device[self.device]
        if hasattr(device.allocator, "free_cache"):
            device.synchronize()  # a queued kernel may still use a freed buffer
            device.allocator.free_cache()
            blocks = [np.full(size, case["poison"], np.uint8) for size in case["sizes"] if size]
            held = [self.tg.Tensor(block).realize() for block in blocks]
            device.synchronize()
            del held

    def _programs(self) -> dict[Any, Any]:
        """tinygrad's cache of the kernels that it has generated."""
        realize = importlib.import_module("tinygrad.engine.realize")
        return getattr(realize, "to_program_cache", getattr(realize, "method_cache", {}))

    def _operand(self, array: np.ndarray) -> Any:
        name = wire.dtype_name(array.dtype)
        if name == "bfloat16":
            return self.tg.Tensor(array.view(np.uint16)).bitcast(self.tg.dtypes.bfloat16)
        if array.dtype.kind not in "biuf":
            raise NotImplementedError(f"tinygrad's ONNX runner takes no {name}")
        return array

    def _result(self, tensor: Any) -> np.ndarray:
        if tensor.dtype == self.tg.dtypes.bfloat16:  # `numpy` would widen it
            bits = tensor.contiguous().bitcast(self.tg.dtypes.uint16).numpy()
            return np.array(bits).view(wire.carrier("bfloat16"))
        return np.array(tensor.numpy())


def _source(program: Any) -> str:
    if hasattr(program, "p"):  # tinygrad 0.11
        return str(program.p.src)
    return "".join(part.arg for part in program.src if part.op.name == "SOURCE")
