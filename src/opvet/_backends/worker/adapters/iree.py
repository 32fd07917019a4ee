"""IREE: its ONNX importer, `iree-compile`, and its runtime."""

from __future__ import annotations

import contextlib
import hashlib
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import Any

import numpy as np

from ..cases import OnnxCase
from ..contract import Converted, Facts, StatedPrecision, Switch
from . import onnx_case, onnx_import

_TARGET, _BACKENDS = "iree-hal-target-device", "iree-hal-local-target-device-backends"
_DEVICES = {  # the runtime's driver, and the compiler's flags
    "cpu": ("local-task", {_TARGET: "local", _BACKENDS: "llvm-cpu", "iree-llvmcpu-target-cpu": "host"}),
    "vmvx": ("local-sync", {_TARGET: "local", _BACKENDS: "vmvx"}),
    # `to_host` can read a Vulkan buffer only by mapping it: the driver refuses the array that it copies into.
    "vulkan": ("vulkan", {_TARGET: "vulkan", "iree-hal-external-resources-mappable": "true"}),
    **{name: (name, {_TARGET: name}) for name in ("cuda", "hip", "metal")},
}
_CPU_DRIVERS = ("local-task", "local-sync")
_OPSET = "opset-version"  # as `iree-import-onnx` names it
_GUIDES_OPSET = 17  # IREE's guide upgrades a model to this, since it lacks many operators of older opsets
_OWN_OPTIONS = ("driver", _OPSET, onnx_import.STATIC)
_DEMOTES_DOUBLES = "iree-input-demote-f64-to-f32"  # true by default
_DOUBLES = (
    "by default IREE takes the bytes of a {} input or result for float32. "
    f"Compile with --{_DEMOTES_DOUBLES}=false, and add --option {_DEMOTES_DOUBLES}=false"
)
_RETYPING = re.compile(r"iree-input-(de|pro)mote-")
_IMPORT_FLAGS = ("iree-input-", "iree-torch-")
_NARROW_PRODUCTS = "iree-global-opt-demote-contraction-inputs-type"
_SWITCHES = ({"iree-opt-const-eval": "false"}, {"iree-dispatch-creation-fuse-multi-use": "false"})
_CPU_SWITCHES = ({"iree-llvmcpu-target-cpu": "generic"}, {"iree-llvmcpu-disable-distribution": "true"})
_NODE = "opvet_node_"  # with its place, names each node, so that the compiler's errors say which they mean


class _CompilerDied(RuntimeError):
    pass


@dataclass
class _Loaded:
    source: bytes  # the imported module, as MLIR bytecode
    options: Mapping[str, str]
    function: Any  # or the _CompilerDied that `run` raises, since an error of `load` only declines a case
    signature: Mapping[str, Any]
    dtypes: Sequence[np.dtype | None]  # of the results
    operands: Sequence[np.ndarray]
    arrays: Sequence[Any] = field(default_factory=list)  # the operands on the device, in the latest run
    results: Sequence[Any] = field(default_factory=list)


class Backend:
    def __init__(self, device: str, options: Mapping[str, str]) -> None:
        import iree.compiler
        import iree.runtime
        import onnx
        from iree.compiler.extras import onnx_importer

        self.compiler, self.runtime, self.importer = iree.compiler, iree.runtime, onnx_importer
        self.onnx: Any = onnx
        self.name, self.options = device.lower() or "cpu", options
        if self.name not in _DEVICES:
            raise ValueError(f"IREE has no device {device}. Choose from {', '.join(_DEVICES)}.")
        self.on_host = _DEVICES[self.name][0] in _CPU_DRIVERS
        self.placement: dict[str, int] = {}  # how `asdevicearray` is to allocate an input
        if self.name == "vulkan":
            memory, usage = self.runtime.MemoryType, self.runtime.BufferUsage
            self.placement["memory_type"] = int(memory.DEVICE_LOCAL | memory.HOST_VISIBLE)
            self.placement["allowed_usage"] = int(usage.DEFAULT | usage.MAPPING)
        self._compile = onnx_import.remembering(self._compile_anew)
        onnx_import.check_static(options)
        for key, value in options.items():
            if refusal := self._refusal(key, value):
                raise ValueError(f"--option {key}={value}: {refusal}")
        try:
            self.runtime.get_device(self._driver(options))
        except Exception as error:
            raise RuntimeError(f"IREE finds no {self.name} device here: {error}") from error

    def describe(self) -> Facts:
        offered = [*_SWITCHES, *(_CPU_SWITCHES if self.name == "cpu" else ())]
        if self.options.get("iree-opt-level", "O0") != "O0":
            offered.insert(0, {"iree-opt-level": "O0"})
        switches: list[Switch] = [{"options": switch, "after_conversion": True} for switch in offered]
        switches.append({"options": {onnx_import.STATIC: "1"}, "name": onnx_import.STATIC_SWITCH})
        driver = self._driver(self.options)
        found = self.runtime.get_driver(driver).query_available_devices()
        return {
            "dialect": "onnx",
            "device": self.name,
            "versions": {name: version(name) for name in ("iree-base-compiler", "iree-base-runtime", "onnx")},
            "environment": {
                "driver": driver,
                "device": ", ".join(each["name"] for each in found),
                "flags": " ".join(self._flags(self.options)),
            },
            "fuses": True,
            "pack": 16,
            "patience": 90.0,
            "switches": switches,
            "converter": "IREE's ONNX importer",
        }

    def load(self, case: OnnxCase, options: Mapping[str, str]) -> _Loaded:
        if not self.on_host and not case["inputs"]:
            raise NotImplementedError("a graph of constants is folded on the CPU")
        model = onnx_import.read(case, options)
        if _demotes_doubles(options):
            onnx_import.refuse_edges(model, lambda dtype: dtype in (np.float64, np.complex128), _DOUBLES)
        signature, dtypes = onnx_import.signature(model), [*map(onnx_import.dtype_of, model.graph.output)]
        operands, source = onnx_import.operands(signature, case), self._imported(model, options)
        # Threads cost a small case nearly as much time again, and change nothing in the result.
        flags = self._flags(options) + ["--mlir-disable-threading"] * isinstance(case["model"], bytes)
        try:
            function = self._function(source, flags, self._driver(options))
        except _CompilerDied as error:
            function = error
        return _Loaded(source, options, function, signature, dtypes, operands)

    def feed(self, loaded: _Loaded, case: OnnxCase) -> _Loaded:
        return replace(loaded, operands=onnx_import.operands(loaded.signature, case))

    def run(self, loaded: _Loaded) -> list[np.ndarray]:
        if isinstance(loaded.function, _CompilerDied):
            raise loaded.function
        device = self.runtime.get_device(self._driver(loaded.options))
        try:
            loaded.arrays = [
                self.runtime.asdevicearray(device, array, **self.placement) for array in loaded.operands
            ]
        except ValueError as error:
            raise NotImplementedError(f"IREE does not take this input: {error}") from error
        try:
            returned = loaded.function(*loaded.arrays)
        except Exception as error:
            # A check that the compiler put in fails with INVALID_ARGUMENT too, and that is no refusal.
            if re.search(r"UNIMPLEMENTED|RESOURCE_EXHAUSTED|\bunimplemented\b", str(error)):
                raise NotImplementedError(_gist(error)) from error
            raise RuntimeError(_gist(error)) from error
        loaded.results = returned if isinstance(returned, tuple) else [returned]
        return self.reread(loaded)

    def reread(self, loaded: _Loaded) -> list[np.ndarray]:
        return [_signed_as(np.array(each.to_host()), own) for each, own in zip(loaded.results, loaded.dtypes)]

    def damage(self, loaded: _Loaded) -> list[str]:
        for name, array, on_device in zip(loaded.signature, loaded.operands, loaded.arrays):
            if array.size and on_device.to_host().tobytes() != array.tobytes():
                return ["input changed", name]
        return []

    def precision(self, loaded: _Loaded) -> StatedPrecision:
        narrow = {"bf16": "bfloat16", "f16": "float16"}.get(loaded.options.get(_NARROW_PRODUCTS, ""))
        return {
            "everywhere": {"float64": "float32"} if _demotes_doubles(loaded.options) else {},
            "matrix": {"float32": narrow} if narrow else {},
            "flushes_subnormals": True,  # its CPU drivers set the processor to, around each kernel
            "rounds_partial_sums": True,
            "sums_in_half": True,
            "coarse_trigonometry": self.name in ("vulkan", "metal"),
        }

    def kernel(self, loaded: _Loaded) -> dict[str, str]:
        return {"linalg.mlir": self._lowered(loaded)}

    def converted(self, loaded: _Loaded) -> Converted:
        try:
            found: Converted = {"digest": hashlib.sha256(self._lowered(loaded).encode()).hexdigest()}
        except _CompilerDied:
            return {"died": True}
        if self.name != "vmvx" and loaded.results:  # IREE's reference backend, which lacks some types
            own = {key: text for key, text in loaded.options.items() if key.startswith(_IMPORT_FLAGS)}
            flags = _as_flags({**_DEVICES["vmvx"][1], **own, "mlir-disable-threading": "true"})
            with contextlib.suppress(Exception):
                function = self._function(loaded.source, flags, "local-sync")
                options = {**loaded.options, "driver": "local-sync"}
                found["results"] = self.run(replace(loaded, function=function, options=options))
        return found

    def script(self, options: Mapping[str, str]) -> dict[str, str]:
        opset = int(options.get(_OPSET, _GUIDES_OPSET))
        how = "".join(f", {key}={value}" for key, value in self.placement.items())
        lines = [
            *onnx_import.script_to_read(options),
            f"if any(not each.domain and each.version < {opset} for each in proto.opset_import):",
            f"    proto = onnx.version_converter.convert_version(proto, {opset})",
            "imported = onnx_importer.ModelInfo(onnx.shape_inference.infer_shapes(proto, data_prop=True))",
            "module = imported.create_module().operation",
            "onnx_importer.NodeImporter.define_function(imported.main_graph, module).import_all()",
            "flags = [",
            *(f"    {flag!r}," for flag in self._flags(options)),
            "]",
            "binary = iree.compiler.compile_str(module.get_asm(), extra_args=flags)",
            f"driver = {self._driver(options)!r}",
            "function = iree.runtime.load_vm_flatbuffer(binary, driver=driver)[proto.graph.name]",
            "device = iree.runtime.get_device(driver)",
            f"operands = {{name: iree.runtime.asdevicearray(device, inputs[name]{how}) for name in names}}",
            "returned = function(*operands.values())",
            "inputs |= {name: each.to_host() for name, each in operands.items()}  # in case it changed one",
            "returned = returned if isinstance(returned, tuple) else [returned]",
            "outputs = [np.array(each.to_host()) for each in returned]",
            "for place, each in enumerate(proto.graph.output):  # IREE's integers have no sign",
            "    dtype = onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type)",
            '    if dtype.kind == "u" and outputs[place].dtype == f"i{dtype.itemsize}":',
            "        outputs[place] = outputs[place].view(dtype)",
        ]
        imports = "import iree.compiler\nimport iree.runtime\nimport onnx\n"
        imports += "from iree.compiler.extras import onnx_importer"
        return {"imports": imports, "run": "\n".join(lines)}

    def _driver(self, options: Mapping[str, str]) -> str:
        return options.get("driver", _DEVICES[self.name][0])

    def _flags(self, options: Mapping[str, str]) -> list[str]:
        own = {key: value for key, value in options.items() if key not in _OWN_OPTIONS}
        return _as_flags({**_DEVICES[self.name][1], **own})

    def _refusal(self, key: str, value: str) -> str:
        """Why this is no valid option, or the empty string."""
        if key == "driver":
            drivers = _CPU_DRIVERS if self.on_host else (self.name,)
            return "" if value in drivers else f"choose from {', '.join(drivers)}."
        if key in _OWN_OPTIONS:
            return "" if value.isdecimal() else "give a number."
        if not key.startswith("iree-"):
            return (
                f"IREE has no such setting.{onnx_case.suggestion(key, _OWN_OPTIONS)} The options are "
                f"{', '.join(_OWN_OPTIONS)}, and the flags of iree-compile, as in iree-opt-level=O3."
            )
        if key in (_TARGET, _BACKENDS, "iree-hal-target-backends"):
            return "the device decides that, as in iree:vulkan."
        if _RETYPING.match(key) and key != _DEMOTES_DOUBLES:
            return "it changes the types of the inputs and results. Convert the model, as with verify --fp16."
        try:
            self._compile(b"module {}", f"--{key}={value}", "--compile-to=start")
        except onnx_import.Refused as error:
            return str(error)
        return ""

    def _imported(self, model: Any, options: Mapping[str, str]) -> bytes:
        """The steps of `iree-import-onnx`, without its files."""
        model.graph.name = "main"
        for place, node in onnx_import.own_nodes(model):
            node.name = f"{_NODE}{place}"
        opset = int(options.get(_OPSET, _GUIDES_OPSET))
        if any(not each.domain and each.version < opset for each in model.opset_import):
            model = self.onnx.version_converter.convert_version(model, opset)
        info = self.importer.ModelInfo(self.onnx.shape_inference.infer_shapes(model, data_prop=True))
        module, stream = info.create_module().operation, io.BytesIO()
        self.importer.NodeImporter.define_function(info.main_graph, module).import_all()
        module.verify()
        module.write_bytecode(stream)
        return stream.getvalue()

    def _compile_anew(self, source: bytes, *flags: str) -> bytes:
        try:
            return self.compiler.compile_str(source, extra_args=list(flags))
        except self.compiler.CompilerToolError as error:
            raise _failure(str(error)) from None

    def _function(self, source: bytes, flags: Sequence[str], driver: str) -> Any:
        return self.runtime.load_vm_flatbuffer(self._compile(source, *flags), driver=driver)["main"]

    def _lowered(self, loaded: _Loaded) -> str:
        flags = [*self._flags(loaded.options), "--mlir-disable-threading", "--compile-to=input"]
        return str(self._compile(loaded.source, *flags).decode())


def _demotes_doubles(options: Mapping[str, str]) -> bool:
    return options.get(_DEMOTES_DOUBLES, "true").lower() not in ("false", "0")


def _as_flags(settings: Mapping[str, str]) -> list[str]:
    return [f"--{key}={value}" for key, value in settings.items()]


def _failure(message: str) -> Exception:
    """What the text of a CompilerToolError means. That text is all that the error keeps."""
    status = int(re.findall(r"Error code: (-?\d+)", message)[0])
    said = message.partition("Diagnostics:")[2].partition("Invoked with:")[0].strip()
    errors = [line for line in said.splitlines() if "error: " in line]
    if status == -9:
        return onnx_import.Refused("iree-compile was killed, perhaps for want of memory")
    if status != 1 and not errors:  # a signal, or on Windows an exception's code
        cause = re.search(r".*(Assertion|LLVM ERROR|UNREACHABLE).*", said)
        return _CompilerDied(f"iree-compile died with status {status}{f': {cause[0]}' if cause else ''}")
    blamed: dict[int, str] = {}
    for line in errors:
        if len(places := set(re.findall(rf"{_NODE}(\d+)", line))) == 1:
            blamed.setdefault(int(places.pop()), _plain(line))
    return onnx_import.Refused(_plain(errors[0]) if errors else " ".join(said.split()), blamed.items())


def _plain(line: str) -> str:
    """One error of the compiler's, without its location and the operation that it goes on to print."""
    words = re.sub(r"loc\(.*?\): ", "", line.partition("error: ")[2], count=1)
    operator = re.search(r'name = "onnx\.(\w+)"', words)
    if operator and "failed to legalize" in words:
        return f"IREE cannot lower this call of {operator[1]}"
    return re.split(r": %\d+", words)[0][:300]


def _gist(error: Exception) -> str:
    """The runtime's message, without its source file and its stack of calls."""
    first = str(error).partition("\n")[0].partition("; while invoking")[0]
    return re.sub(r"\S+\.cc?:\d+: ", "", first)


def _signed_as(result: np.ndarray, declared: np.dtype | None) -> np.ndarray:
    """IREE's integers have no sign, and all come as signed ones."""
    if declared is not None and declared.kind == "u" and result.dtype == f"i{declared.itemsize}":
        return result.view(declared)
    return result
