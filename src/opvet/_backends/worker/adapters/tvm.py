"""Apache TVM: its ONNX importer, `tvm.compile`, and the Relax virtual machine."""

from __future__ import annotations

import importlib
import json
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..cases import OnnxCase
from ..contract import Converted, Facts, StatedPrecision, Switch
from . import onnx_case, onnx_import

_GPUS = ("cuda", "rocm", "metal", "vulkan", "opencl")
_TARGET = "target."  # begins an option that is an attribute of the target
_CHOICES = {"relax_pipeline": ("default", "fused"), "opt_level": ("0", "1", "2", "3")}
_OWN_OPTIONS = (*_CHOICES, "disabled_pass", onnx_import.STATIC)
_SWITCHES = (
    {"relax_pipeline": "default"},
    {"disabled_pass": "StaticPlanBlockMemory"},
    {"disabled_pass": "RewriteDataflowReshape"},
    {"tirx.disable_storage_rewrite": "true"},
    {"tirx.disable_cse_tir": "true"},
    {"target.opt-level": "0"},
)
_HOST_CALL = "relax.run."  # begins the name of an operator that TVM computes with NumPy


@dataclass
class _Loaded:
    imported: Any  # the IRModule that the importer wrote
    executable: Any
    machine: Any
    signature: Mapping[str, Any]
    operands: Sequence[np.ndarray]
    tensors: Sequence[Any] = field(default_factory=list)  # the operands on the device, in the latest run
    results: Sequence[Any] = field(default_factory=list)


class Backend:
    def __init__(self, device: str, options: Mapping[str, str]) -> None:
        import onnx

        self.onnx: Any = onnx
        self.tvm = _import_tvm()
        self.name = device.lower() or "cpu"
        if self.name not in ("cpu", *_GPUS):
            raise ValueError(f"TVM has no device {device}. Choose from cpu, {', '.join(_GPUS)}.")
        self.device = self.tvm.device(self.name)
        if not self.device.exist:
            raise RuntimeError(
                f"TVM finds no {self.name} device here. It needs the device's driver, and a build of TVM "
                "with that runtime."
            )
        self.configs = self.tvm.transform.PassContext.list_configs()
        self.options = options
        self._compile_bytes = onnx_import.remembering(
            lambda source, *pairs: self._compile(self.onnx.load_from_string(source), dict(pairs))
        )
        onnx_import.check_static(options)
        for key, value in options.items():
            if refusal := self._refusal(key, value):
                raise ValueError(f"--option {key}={value}: {refusal}")

    def describe(self) -> Facts:
        given = {"relax_pipeline": "default", **self.options}
        switches: list[Switch] = [
            {"options": switch, "after_conversion": True}
            for switch in _SWITCHES
            if not switch.items() <= given.items() and not self._refusal(*next(iter(switch.items())))
        ]
        switches.append({"options": {onnx_import.STATIC: "1"}, "name": onnx_import.STATIC_SWITCH})
        return {
            "dialect": "onnx",
            "device": self.name,
            "versions": {"apache-tvm": self.tvm.__version__, "onnx": self.onnx.__version__},
            "environment": {"target": str(self.tvm.target.Target(self._target(self.options)))},
            "fuses": True,
            "keeps_kernels": True,
            "patience": 60.0,
            "switches": switches,
            "converter": "TVM's ONNX importer",
        }

    def load(self, case: OnnxCase, options: Mapping[str, str]) -> _Loaded:
        if self.name != "cpu" and not case["inputs"]:
            raise NotImplementedError("a graph of constants is folded on the CPU")
        model = onnx_import.read(case, options)
        if isinstance(case["model"], bytes):
            imported, executable = self._compile_bytes(model.SerializeToString(), *sorted(options.items()))
        else:
            imported, executable = self._compile(model, options)
        # The pooled allocator would hand back the block that held the last right answer, without poison.
        machine = self.tvm.relax.VirtualMachine(executable, self.device, memory_cfg="naive")
        signature = onnx_import.signature(model)
        return _Loaded(imported, executable, machine, signature, onnx_import.operands(signature, case))

    def feed(self, loaded: _Loaded, case: OnnxCase) -> _Loaded:
        return replace(loaded, operands=onnx_import.operands(loaded.signature, case))

    def run(self, loaded: _Loaded) -> list[np.ndarray]:
        try:
            loaded.tensors = [self.tvm.runtime.tensor(array, self.device) for array in loaded.operands]
        except (TypeError, ValueError) as error:
            raise NotImplementedError(f"TVM does not take this input: {error}") from error
        with onnx_case.declining():
            returned = loaded.machine["main"](*loaded.tensors)
            self.device.sync()
        several = isinstance(loaded.imported["main"].ret_ty, self.tvm.relax.TupleType)
        loaded.results = list(returned) if several else [returned]
        if any(each.device != self.device for each in loaded.results if hasattr(each, "device")):
            raise NotImplementedError(f"a result is not on the {self.name} device")
        return self.reread(loaded)

    def reread(self, loaded: _Loaded) -> list[np.ndarray]:
        # A result that is a shape comes as a tuple of integers, and one extent of it as a Python number.
        return [
            each.numpy() if hasattr(each, "numpy") else np.array(each, _dtype_of_number(declared))
            for each, declared in zip(loaded.results, self._result_types(loaded))
        ]

    def damage(self, loaded: _Loaded) -> list[str]:
        for name, array, tensor in zip(loaded.signature, loaded.operands, loaded.tensors):
            if tensor.numpy().tobytes() != array.tobytes():
                return ["input changed", name]
        return []

    def precision(self, loaded: _Loaded) -> StatedPrecision:
        return {
            "rounds_partial_sums": True,
            "sums_in_half": True,
            "flushes_subnormals": self.name != "cpu",
            "coarse_trigonometry": self.name in ("metal", "vulkan"),
        }

    def kernel(self, loaded: _Loaded) -> dict[str, str]:
        files = {"imported.txt": loaded.imported.script()}
        for host in loaded.executable.mod.imports:
            for module in host.imports or [host]:
                files[f"source.{'ll' if module.kind == 'llvm' else module.kind}"] = module.inspect_source()
        return files

    def converted(self, loaded: _Loaded) -> Converted:
        import tvm_ffi

        shapes = [self._extents(each) for each in self._result_types(loaded)]
        return {"digest": str(tvm_ffi.structural_hash(loaded.imported)), "shapes": shapes}

    def script(self, options: Mapping[str, str]) -> dict[str, str]:
        host = "" if self.name == "cpu" else ', host="llvm"'
        fused = ", relax_pipeline=relax.get_default_pipeline(target)"
        compiling = (
            f"executable = tvm.compile(module, target{fused * (options.get('relax_pipeline') == 'fused')})"
        )
        if context := self._context(options):
            compiling = f"with tvm.transform.PassContext(**{context!r}):\n    {compiling}"
        lines = [
            *onnx_import.script_to_read(options),
            "module = from_onnx(proto)",
            f"target, device = tvm.target.Target({self._target(options)!r}{host}), tvm.device({self.name!r})",
            compiling,
            'machine = relax.VirtualMachine(executable, device, memory_cfg="naive")',
            "operands = {name: tvm.runtime.tensor(inputs[name], device) for name in names}",
            'returned = machine["main"](*operands.values())',
            "inputs |= {name: each.numpy() for name, each in operands.items()}  # in case it changed one",
            "returned = returned if len(proto.graph.output) > 1 else [returned]",
            'outputs = [each.numpy() if hasattr(each, "numpy") else np.array(each) for each in returned]',
        ]
        imports = (
            "import onnx\nimport tvm\nfrom tvm import relax\nfrom tvm.relax.frontend.onnx import from_onnx"
        )
        return {"imports": imports, "run": "\n".join(lines)}

    def _compile(self, model: Any, options: Mapping[str, str]) -> tuple[Any, Any]:
        """The IRModule that the importer writes, and the executable."""
        tvm, on_cpu = self.tvm, self.name == "cpu"
        target = tvm.target.Target(self._target(options), host=None if on_cpu else "llvm")
        fused = options.get("relax_pipeline") == "fused"
        imported = tvm.relax.frontend.onnx.from_onnx(model)
        with tvm.transform.PassContext(**self._context(options)):
            pipeline = tvm.relax.get_default_pipeline(target) if fused else "default"
            try:
                executable = tvm.compile(imported, target, relax_pipeline=pipeline)
            except RuntimeError as error:
                if call := re.search(
                    r"cannot emit this Relax operator.*Offending call: ([\w.]+)", str(error)
                ):
                    raise NotImplementedError(f"TVM has no kernel for {call[1]} of these operands") from error
                raise
        if not on_cpu and _HOST_CALL in executable.as_text():
            raise NotImplementedError("TVM computes one of its operators on the CPU, with NumPy")
        return imported, executable

    def _target(self, options: Mapping[str, str]) -> dict[str, Any]:
        """The attributes of the target: those that TVM finds for the device, and then the user's."""
        found = {"kind": "llvm"}
        if self.name != "cpu":
            found = json.loads(str(self.tvm.target.Target.from_device(self.device)))
        own = {key[len(_TARGET) :]: _value(text) for key, text in options.items() if key.startswith(_TARGET)}
        return {**found, **own}

    def _context(self, options: Mapping[str, str]) -> dict[str, Any]:
        """The arguments of the PassContext."""
        context: dict[str, Any] = {}
        if "opt_level" in options:
            context["opt_level"] = int(options["opt_level"])
        if "disabled_pass" in options:
            context["disabled_pass"] = options["disabled_pass"].split(",")
        if config := {key: _value(text) for key, text in options.items() if key in self.configs}:
            context["config"] = config
        return context

    def _refusal(self, key: str, value: str) -> str:
        """Why this is no valid option, or the empty string."""
        known = [*_OWN_OPTIONS, *self.configs]
        if key not in known and not key.startswith(_TARGET):
            return (
                f"TVM has no such setting.{onnx_case.suggestion(key, known)} The options are "
                f"{', '.join(_OWN_OPTIONS)}, {_TARGET}ATTRIBUTE, and the keys of PassContext.list_configs()."
            )
        if key in _CHOICES and value not in _CHOICES[key]:
            return f"choose from {', '.join(_CHOICES[key])}."
        if key == f"{_TARGET}kind":
            return "the device decides that, as in tvm:cuda."
        try:
            self.tvm.target.Target(self._target({key: value}))
            self.tvm.transform.PassContext(**self._context({key: value}))
        except Exception as error:
            return " ".join(str(error).split())
        return ""

    def _result_types(self, loaded: _Loaded) -> list[Any]:
        declared = loaded.imported["main"].ret_ty
        return list(declared.fields) if isinstance(declared, self.tvm.relax.TupleType) else [declared]

    def _extents(self, declared: Any) -> list[int | None] | None:
        shape = getattr(declared, "shape", None)
        if not isinstance(shape, self.tvm.relax.ShapeExpr):
            return None
        return [int(each) if isinstance(each, self.tvm.tirx.IntImm) else None for each in shape.values]


def _import_tvm() -> Any:
    """TVM imports PyTorch wherever it finds it, and may compile a bridge to it. No case needs either."""
    hidden = "torch" not in sys.modules
    if hidden:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("tvm.relax.frontend.onnx")
    finally:
        if hidden:
            del sys.modules["torch"]
    return sys.modules["tvm"]


def _value(text: str) -> Any:
    """An option's text as the number, truth value or list that it spells in JSON, or else as it is."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


def _dtype_of_number(declared: Any) -> str:
    return str(getattr(declared, "dtype", "int64"))
