"""LiteRT: `litert_torch.convert` turns a case into a `.tflite` model, which runs on the CPU or the GPU."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import re
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import Any

import litert_torch
import numpy as np
import torch
from ai_edge_litert import compiled_model
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from .. import aten_case, native_log, user_model
from ..cases import AtenCase
from ..contract import Converted, Facts, StatedPrecision, Switch
from . import aten_export as exporting
from . import onnx_case
from .export_shortcuts import patching_few_operators, remember_tables

_SIGNATURE = "serving_default"
_KERNELS = {"xnnpack": "AUTO", "builtin": "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "reference": "BUILTIN_REF"}
_FLAG = ("False", "True")
_CONVERTER = {"enable_x64": _FLAG, "lightweight_conversion": _FLAG}
_RUNTIME: Mapping[str, Mapping[str, Sequence[str]]] = {
    "cpu": {"kernels": tuple(_KERNELS)},
    "gpu": {"enforce_f32": _FLAG, "infinite_float_capping": _FLAG},
}
# The converter narrows these, unless `enable_x64` is set.
_HELD = {torch.int64: torch.int32, torch.float64: torch.float32}
_NO_KERNEL = re.compile(r"failed to prepare|Didn't find op|unresolved custom op|Select TensorFlow op")
_GPU_REFUSAL = re.compile(r"(?:not supported by GPU delegate:\s|ERROR: \[\S+\] )(.*)")
_TRAIL = re.compile(r"Failed to run converter passes: \S+ error: |\S+ note: .*|While executing.*", re.DOTALL)
_PROBE = "def model(x):\n    y = torch.ops.aten.mul.Tensor(x, x)\n    return (y,)\n"
_ON_CPU = """\
        content, kernels = converted.model_content(), interpreter.OpResolverType.{kernels}
        converted.set_interpreter_builder(
            lambda: interpreter.Interpreter(model_content=content, experimental_op_resolver_type=kernels)
        )
"""
_ON_GPU = """\
        settings = compiled_model.Options(
            compiled_model.HardwareAccelerator.GPU, gpu_options=compiled_model.GpuOptions(**{settings!r})
        )
        compiled = compiled_model.CompiledModel.from_buffer(converted.model_content(), options=settings)
        if not compiled.is_fully_accelerated():
            raise NotImplementedError("the GPU does not take all of it")
        converted.use_compiled_runtime()._compiled_model = compiled
"""
_LOWERED = """\
def lowered(function, constants=()):  # those arguments, by their places, become weights
    models, held = {{}}, {held}

    def convert(leaves, spec, fed):
        class Module(torch.nn.Module):
            def forward(self, *given):
                inputs = {{at: getattr(self, f"constant_{{at}}") for at in constants}}
                inputs.update(zip(fed, given))
                args, kwargs = spec.unflatten([inputs.get(at, leaf) for at, leaf in enumerate(leaves)])
                results = tuple(filter(torch.is_tensor, pytree.tree_leaves(self.function(*args, **kwargs))))
                record(y.dtype for y in results)
                return results

        module, record = Module().eval(), (dtypes := []).extend
        module.function = function
        for at in constants:
            module.register_buffer(f"constant_{{at}}", leaves[at].contiguous())
        try:
            converted = litert_torch.convert(module, tuple(leaves[at].contiguous() for at in fed){flags})
        except Exception as error:
            raise NotImplementedError("it does not convert") from error
{runtime}        return converted, dtypes

    def call(*args, **kwargs):
        leaves, spec = pytree.tree_flatten((args, kwargs))
        fed = [at for at, leaf in enumerate(leaves) if torch.is_tensor(leaf) and at not in constants]
        key = repr([(x.shape, x.dtype) if at in fed else x for at, x in enumerate(leaves)])
        converted, dtypes = models[key] = models.get(key) or convert(leaves, spec, fed)
        results = converted(*(leaves[at].to(held.get(leaves[at].dtype)).contiguous().numpy() for at in fed))
        results = map(torch.tensor, pytree.tree_leaves(results))
        return [y.to(dtype) if y.dtype == held.get(dtype) else y for y, dtype in zip(results, dtypes)]

    return call"""

Call = Callable[[Mapping[str, np.ndarray]], Mapping[str, np.ndarray]]


@dataclass(frozen=True)
class _Model:
    """A converted case."""

    content: bytes
    dtypes: Sequence[torch.dtype]  # of its results in PyTorch
    fed: Sequence[int]  # the places of the inputs that are not weights


@dataclass(frozen=True)
class _Loaded:
    case: AtenCase
    options: Mapping[str, str]
    model: _Model
    call: Call
    others: Mapping[str, _Loaded] = field(default_factory=dict)  # of earlier calls, by their signatures


class _Results(torch.nn.Module):
    """Returns just what a case asks for. An input that is written to is a result: LiteRT writes to none."""

    def __init__(self, inner: torch.nn.Module, case: AtenCase, fed: Sequence[int], dtypes: list[Any]) -> None:
        super().__init__()
        self.inner, self.training = inner, False
        self._entries, self._places, self._fed = case["inputs"], case["results"], fed
        self._record = dtypes.extend

    def forward(self, *given: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = {at: x.clone() if self._entries[at].get("written") else x for at, x in zip(self._fed, given)}
        returned = user_model.tensors_of(self.inner(*inputs.values()))
        everything = [*returned, *map(inputs.get, range(len(self._entries)))]
        results: Any = tuple(everything[place] for place in self._places)
        self._record(result.dtype for result in results)
        return results


class Backend:
    def __init__(self, device: str, options: Mapping[str, str]) -> None:
        self.device = device.lower() or "cpu"
        if self.device not in _RUNTIME:
            raise ValueError(f"LiteRT has no accelerator {device!r} here. Choose from {', '.join(_RUNTIME)}.")
        known = {**_RUNTIME[self.device], **_CONVERTER}
        for key, text in options.items():
            if key not in known:
                raise ValueError(f"it has no option {key!r}. Choose from {', '.join(known)}.")
            if text not in known[key]:
                raise ValueError(f"--option {key}={text}: choose from {', '.join(known[key])}.")
        os.environ.setdefault("LITERT_TORCH_SHOW_PROGRESS", "n")
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        remember_tables()
        self._models = exporting.Recent[_Model](lambda model: len(model.content))
        self._gpu = ""  # its name, once a model has been compiled for it
        if self.device == "gpu":
            self._environment = compiled_model.Environment.create()
            self._try_out(options)

    def _try_out(self, options: Mapping[str, str]) -> None:
        """Run one multiplication. Without a GPU, every case would seem to be refused."""
        inputs = [{"name": "x", "values": np.ones(4, np.float32)}]
        case: Any = {"source": _PROBE, "inputs": inputs, "results": [0], "backward": False, "ops": ()}
        try:
            self.run(self.load(case, options))
        except Exception as error:
            raise RuntimeError(
                f"the GPU accelerator does not run a single multiplication: {error}. Install its driver."
            ) from None

    def describe(self) -> Facts:
        later = {"kernels": ("builtin", "reference")} if self.device == "cpu" else {"enforce_f32": ("True",)}
        switches: list[Switch] = [
            {"options": {key: text}, "after_conversion": True} for key in later for text in later[key]
        ]
        switches += [{"options": {key: "True"}} for key in _CONVERTER]
        packages = ("ai-edge-litert", "litert-torch", "litert-converter")
        return {
            "dialect": "aten",
            "device": self.device,
            "versions": {**{name: version(name) for name in packages}, "torch": str(torch.__version__)},
            "environment": {"device": self._gpu} if self._gpu else {},
            "converter": "LiteRT's converter",
            "fuses": True,
            "lowers": True,
            "pack": 4,
            "patience": 120,
            "host_only": "aten.argmin",
            "takes": {"dtypes": ["float32", "int32", "int64", "bool"]},
            "switches": switches,
        }

    def load(self, case: AtenCase, options: Mapping[str, str]) -> _Loaded:
        flags = _flags(options, _CONVERTER)
        model = self._models.get(case, flags, lambda: _convert(case, flags))
        try:
            if self.device == "gpu":
                return _Loaded(case, options, model, self._on_gpu(model, options))
            return _Loaded(case, options, model, _on_cpu(model, options.get("kernels", "xnnpack")))
        except (RuntimeError, ValueError) as error:
            raise NotImplementedError(f"the runtime refuses the converted model: {error}") from None

    def _on_gpu(self, model: _Model, options: Mapping[str, str]) -> Call:
        gpu = compiled_model.GpuOptions(**_flags(options, _RUNTIME["gpu"]))
        settings = compiled_model.Options(compiled_model.HardwareAccelerator.GPU, gpu_options=gpu)
        graph = _interpreter(model)
        if not graph._get_ops_details():
            raise NotImplementedError("it leaves nothing to run")
        if any(0 in tensor["shape"] for tensor in (*graph.get_input_details(), *graph.get_output_details())):
            raise NotImplementedError("the GPU has no empty buffers")
        indices = graph._get_full_signature_list()[_SIGNATURE]["outputs"]
        with native_log.listening() as heard:
            try:  # given the GPU alone, it refuses a model of which a part would run on the CPU
                compiled = compiled_model.CompiledModel.from_buffer(
                    model.content, environment=self._environment, options=settings
                )
            except RuntimeError:  # its message is only a list of source lines
                why = "".join(_GPU_REFUSAL.findall(heard())[:1]) or "it gives no reason"
                raise NotImplementedError(f"the GPU does not take it: {why}") from None
            self._gpu = self._gpu or "".join(re.findall(r"Selected adapter: (.*)", heard())[:1])
        if not compiled.is_fully_accelerated():
            raise NotImplementedError("the GPU does not take all of it")

        def call(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
            inputs = {name: compiled.create_input_buffer_by_name(_SIGNATURE, name) for name in arrays}
            for name, buffer in inputs.items():
                buffer.write(arrays[name])
            names = compiled.get_signature_list()[_SIGNATURE]["outputs"]
            outputs = {name: compiled.create_output_buffer_by_name(_SIGNATURE, name) for name in names}
            compiled.run_by_name(_SIGNATURE, inputs, outputs)
            # A tensor that is returned twice keeps only one of its names here.
            results = {indices[name]: _read(buffer) for name, buffer in outputs.items()}
            return {name: results[index] for name, index in indices.items()}

        return call

    def feed(self, loaded: _Loaded, case: AtenCase) -> _Loaded:
        """A converted model has fixed shapes, so other shapes get one of their own."""
        case = {**case, "state": {**loaded.case.get("state", {}), **case.get("state", {})}}
        known = {**loaded.others, _signature(loaded.case): loaded}
        same = known.get(_signature(case)) or self.load(case, loaded.options)
        return replace(same, case=case, others={key: replace(each, others={}) for key, each in known.items()})

    def run(self, loaded: _Loaded) -> list[np.ndarray]:
        model, held = loaded.model, _held(loaded.options)
        tensors = exporting.tensors_of(loaded.case)
        arrays = {f"args_{number}": _as_held(tensors[place], held) for number, place in enumerate(model.fed)}
        try:
            with onnx_case.declining():
                outputs = loaded.call(arrays)
        except (RuntimeError, ValueError) as error:
            if _NO_KERNEL.search(str(error)):  # kernels check their operands when the shapes are known
                raise NotImplementedError(f"the runtime refuses the converted model: {error}") from None
            raise
        results = (torch.as_tensor(outputs[f"output_{place}"]) for place in range(len(model.dtypes)))
        return [
            aten_case.to_numpy(result.to(dtype) if result.dtype == held.get(dtype) else result)
            for result, dtype in zip(results, model.dtypes)
        ]

    def damage(self, loaded: _Loaded) -> None:
        """None can be seen: the runtime works on copies of its inputs."""

    def precision(self, loaded: _Loaded) -> StatedPrecision:
        gpu = self.device == "gpu"
        half = gpu and loaded.options.get("enforce_f32") != "True"
        return {
            # Even with `enable_x64`, the converter computes sums and products of float64 in float32.
            "everywhere": {"float64": "float16", "float32": "float16"} if half else {"float64": "float32"},
            "adds_in_place": True,
            "flushes_subnormals": True,
            "rounds_partial_sums": True,
            "coarse_trigonometry": gpu,
        }

    def kernel(self, loaded: _Loaded) -> dict[str, str]:
        operators = _interpreter(loaded.model)._get_ops_details()
        lines = (f"{each['outputs']} = {each['op_name']} {each['inputs']}\n" for each in operators)
        return {"converted.txt": "".join(lines)}

    def converted(self, loaded: _Loaded) -> Converted:
        found: Converted = {"digest": hashlib.sha256(loaded.model.content).hexdigest()}
        if loaded.options.get("kernels") != "reference":
            with contextlib.suppress(RuntimeError, ValueError):
                found["results"] = self.run(replace(loaded, call=_on_cpu(loaded.model, "reference")))
        return found

    def script(self, options: Mapping[str, str]) -> dict[str, str]:
        imports, runtime = ["import litert_torch", "import torch", "import torch.utils._pytree as pytree"], ""
        if self.device == "gpu":
            imports.append("from ai_edge_litert import compiled_model")
            runtime = _ON_GPU.format(settings=_flags(options, _RUNTIME["gpu"]))
        elif options.get("kernels", "xnnpack") != "xnnpack":
            imports.append("from ai_edge_litert import interpreter")
            runtime = _ON_CPU.format(kernels=_KERNELS[options["kernels"]])
        flags = "".join(f", {key}={value}" for key, value in _flags(options, _CONVERTER).items())
        quiet = 'os.environ.setdefault("LITERT_TORCH_SHOW_PROGRESS", "n")'
        return {
            "imports": "\n".join([*imports, "", quiet, 'device = "cpu"']),
            "definitions": _LOWERED.format(flags=flags, runtime=runtime, held=_held(options)),
            "run": "lowered(model, CONSTANTS)",
        }


def _flags(options: Mapping[str, str], known: Mapping[str, Any]) -> dict[str, bool]:
    return {key: options[key] == "True" for key in known if key in options}


def _signature(case: AtenCase) -> str:
    """It is equal for calls that one converted model serves. Each gets its inputs contiguous."""
    plain: Any = [{key: x for key, x in entry.items() if key != "strides"} for entry in case["inputs"]]
    return exporting.signature({**case, "inputs": plain})


def _held(options: Mapping[str, str]) -> dict[torch.dtype, torch.dtype]:
    return {} if options.get("enable_x64") == "True" else _HELD


def _as_held(tensor: torch.Tensor, held: Mapping[torch.dtype, torch.dtype]) -> np.ndarray:
    narrow = tensor.to(held.get(tensor.dtype, tensor.dtype)).contiguous()
    if not (tensor.is_floating_point() or torch.equal(narrow, tensor)):
        raise NotImplementedError("without enable_x64=True it takes int32, and an int64 input does not fit")
    return narrow.numpy()


def _convert(case: AtenCase, flags: Mapping[str, bool]) -> _Model:
    tensors, dtypes = exporting.tensors_of(case), list[torch.dtype]()
    if any(tensor.dtype == torch.bfloat16 for tensor in tensors):
        raise NotImplementedError("LiteRT's Python API takes no bfloat16")
    # Restoring a file's weights uses them up, and a later call with other shapes needs them again.
    inner, fed = exporting.module_of({**case, "state": {**case.get("state", {})}}, tensors)
    module, arguments = _Results(inner, case, fed, dtypes), tuple(tensors[place] for place in fed)
    try:
        with torch.no_grad(), contextlib.nullcontext() if "file" in case else patching_few_operators():
            return _Model(litert_torch.convert(module, arguments, **flags).model_content(), dtypes, fed)
    except Exception as error:
        raise _refusal(error, case) from None


def _refusal(error: Exception, case: AtenCase) -> Exception:
    """A converter's error, with the nodes that caused it if that is known, so that a pack goes on."""
    if isinstance(error, NotImplementedError):
        return error
    nodes = {int(index) for index in re.findall(r"_Statement_node_(\d+)", str(error))}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == "run_node" and (node := frame.f_locals.get("n")) is not None:
            nodes = {exporting.origin(node)}
    reason = f"it does not convert: {_TRAIL.sub('', str(error))[:600] or type(error).__name__}"
    return exporting.Declined(dict.fromkeys(nodes if "source" in case and nodes else [-1], reason))


def _interpreter(model: _Model, kernels: str = "xnnpack") -> Any:
    return Interpreter(
        model_content=model.content,
        experimental_op_resolver_type=OpResolverType[_KERNELS[kernels]],
        # `litert_torch` runs its models with this. It brings in XNNPACK, whatever the resolver.
        experimental_default_delegate_latest_features=kernels == "xnnpack",
    )


def _on_cpu(model: _Model, kernels: str) -> Call:
    interpreter = _interpreter(model, kernels)
    interpreter.allocate_tensors()
    runner = interpreter.get_signature_runner(_SIGNATURE)
    return lambda arrays: runner(**arrays)


def _read(buffer: Any) -> np.ndarray:
    details = buffer.get_tensor_details()
    return buffer.read(int(np.prod(details["shape"])), details["dtype"]).reshape(details["shape"])
