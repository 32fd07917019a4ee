"""ONNX Runtime, on any of its execution providers."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from .. import host
from ..cases import OnnxCase
from ..contract import Facts, StatedPrecision
from . import onnx_case, ort_optimizers, ort_settings, ort_values
from .onnx_proto import model_bytes, unary_model
from .ort_settings import SessionSettings

_CPU, _SUFFIX = "CPUExecutionProvider", "ExecutionProvider"
_PACKAGES = {
    "cuda": "onnxruntime-gpu",
    "tensorrt": "onnxruntime-gpu",
    "dml": "onnxruntime-directml",
    "openvino": "onnxruntime-openvino",
    "qnn": "onnxruntime-qnn",
    "webgpu": "onnxruntime-ep-webgpu",
}
_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"
_NEEDS = {
    "WebGpu": f" Without a GPU, it needs a recent lavapipe (conda-forge's mesa-lavapipe) and {_SOFTWARE}=1."
}
# Provider, its option and the value of that, then where float32 is narrowed and to what.
_NARROWING: Sequence[tuple[str, str, str, Literal["matrix", "everywhere"], str]] = (
    ("CUDA", "use_tf32", "1|true", "matrix", "tfloat32"),
    ("Tensorrt", "", "", "matrix", "tfloat32"),
    ("Tensorrt", "trt_fp16_enable", "1|true", "everywhere", "float16"),
    ("Tensorrt", "trt_bf16_enable", "1|true", "everywhere", "bfloat16"),
    ("MIGraphX", "migraphx_fp16_enable", "1|true", "everywhere", "float16"),
    ("OpenVINO", "precision", "fp16", "everywhere", "float16"),
    ("CPU", "mlas.enable_gemm_fastmath_arm64_bfloat16", "1", "matrix", "bfloat16"),
)
# A kernel's own check that an operand has a rank that it is written for, or is not empty.
_SHAPE_LIMIT = re.compile(r"(?:(?:NumDimensions\(\)|rank) (?:==|[<>]=?) \d+|[sS]ize(?:\(\))? > 0) was false")
_SHARED_BUFFER = re.compile(r"DataRaw\(\) == \w+->DataRaw\(\) was false")
_SMALL = 1 << 16  # bytes of a case for which starting a thread on every core costs more than the run
_PROBE = unary_model(b"Abs", 1)


@dataclass
class _Loaded:
    session: Any
    case: OnnxCase
    options: Mapping[str, str]


class Backend:
    def __init__(self, device: str, options: Mapping[str, str]) -> None:
        import onnxruntime

        self.ort: Any = onnxruntime
        self.ort.disable_telemetry_events()
        self.ort.set_default_logger_severity(3)
        self.options = options
        self.plug_in = ""  # the module that brings the provider, if it is not built in
        self.provider = self._find_provider(device or "cpu")
        self.name = self.provider.removesuffix(_SUFFIX)
        self.preloads_libraries = self.name in ("CUDA", "Tensorrt") and hasattr(self.ort, "preload_dlls")
        if self.preloads_libraries:
            self.ort.preload_dlls()
        verbose = SessionSettings({"log_severity_level": 0})
        log, self.takes_probe = "", False
        with contextlib.suppress(Exception):  # a build with few operators; each case says why it is declined
            _, log = ort_optimizers.logged(lambda: self._session(_PROBE, verbose, _CPU))
            self.takes_probe = True
        self.optimizers = ort_optimizers.optimizers_in(log)
        ort_settings.check(self.ort, options, self.name, self.plug_in, self.optimizers)
        self._try_out()

    def describe(self) -> Facts:
        switches = ort_optimizers.switches(self.optimizers, self.options)
        if self.name == "CUDA":
            switches.append({"options": {"use_tf32": "0"}})
        if self.name == "WebGpu":
            switches.append({"options": {"preferredLayout": "NCHW"}})
        versions = {"onnxruntime": self.ort.__version__}
        if self.plug_in:
            from importlib.metadata import version

            versions[self.plug_in.replace("_", "-")] = version(self.plug_in)
        return {
            "dialect": "onnx",
            "device": self.name.lower(),
            "versions": versions,
            "environment": {"provider": self.provider, "cpu": host.processor()},
            "fuses": True,
            "pack": 1 if self.provider == _CPU else 16,
            "patience": 10.0 if self.provider == _CPU else 120.0,
            "switches": switches,
        }

    def load(self, case: OnnxCase, options: Mapping[str, str]) -> _Loaded:
        model, settings = case["model"], ort_settings.parse(self.ort, options)
        if isinstance(model, bytes):
            # Without the arena every buffer is a new one, and so is poisoned. Later calls are about reuse.
            settings.attributes.setdefault("enable_cpu_mem_arena", "keep" in case)
            if len(model) + sum(array.nbytes for _, array in case["inputs"]) < _SMALL:
                settings.attributes.setdefault("intra_op_num_threads", 2)
        if ort_optimizers.KEEP_CASTS in options:
            model = ort_optimizers.with_casts_kept(model_bytes(model), self._unoptimised(model))
        if self.provider == _CPU:
            return _Loaded(self._session(model, settings, _CPU), case, options)
        if not case["inputs"]:
            raise NotImplementedError("a graph of constants is folded on the CPU")
        if isinstance(case["model"], bytes):
            settings.entries.setdefault("session.disable_cpu_ep_fallback", "1")
            try:
                return _Loaded(self._session(model, settings, self.provider), case, options)
            except Exception as error:
                if "fallback to CPU EP" in str(error):
                    raise NotImplementedError(f"{self.provider} would leave a node to the CPU") from error
                raise
        # The user's own file runs as it does for them, with shape arithmetic and the like on the CPU.
        settings.attributes["log_severity_level"] = 0
        session, log = ort_optimizers.logged(lambda: self._session(model, settings, self.provider))
        if f"placed on [{self.provider}]" not in log:
            raise NotImplementedError(f"no node was placed on {self.provider}")
        return _Loaded(session, case, options)

    def feed(self, loaded: _Loaded, case: OnnxCase) -> _Loaded:
        return replace(loaded, case=case)

    def run(self, loaded: _Loaded) -> list[np.ndarray]:
        try:
            return ort_values.results(self.ort, loaded.session, loaded.case)
        except Exception as error:
            if _SHARED_BUFFER.search(str(error)):
                raise NotImplementedError("the kernel needs its past and present in one buffer") from error
            if _SHAPE_LIMIT.search(str(error)) and not self._runs_as_written(loaded):
                raise NotImplementedError(str(error)) from error
            raise

    def precision(self, loaded: _Loaded) -> StatedPrecision:
        optimises = "DISABLE_ALL" not in loaded.options.get("graph_optimization_level", "")
        accuracy = loaded.options.get("session.qdq_matmulnbits_accuracy_level", "4")
        elsewhere = self.name != "CPU"
        flushes = elsewhere or loaded.options.get("session.set_denormal_as_zero") == "1"
        stated = StatedPrecision(flushes_subnormals=flushes, rounds_partial_sums=elsewhere)
        if self.name == "WebGpu":  # WGSL lets sin, cos and their inverses have an absolute error
            stated["coarse_trigonometry"] = True
        if loaded.case.get("half_quantised") and optimises and accuracy == "4":
            # By default it quantises the other operand too (MatMulNBits, WeightBiasQuantization).
            return {**stated, "matrix": {"float32": "scaled int8", "float16": "scaled int8"}}
        options = {**loaded.options, **loaded.session.get_provider_options().get(self.provider, {})}
        for provider, key, value, where, dtype in _NARROWING:
            if provider == self.name and re.fullmatch(value, options.get(key, "").lower()):
                stated[where] = {"float32": dtype}
        return stated

    def script(self, options: Mapping[str, str]) -> dict[str, str]:
        settings = ort_settings.parse(self.ort, options)
        lines = [
            f"options.{key} = {ort_settings.source(value)}" for key, value in settings.attributes.items()
        ]
        lines += [f"options.add_session_config_entry{entry!r}" for entry in settings.entries.items()]
        imports = ["import onnxruntime as ort"]
        if self.name == "WebGpu" and _SOFTWARE in os.environ:
            imports[:0] = ["import os", f"os.environ.setdefault({_SOFTWARE!r}, {os.environ[_SOFTWARE]!r})"]
        if self.preloads_libraries:
            lines.append("ort.preload_dlls()")
        if self.plug_in:
            imports.append(f"import {self.plug_in} as plug_in")
            lines += [
                f"ort.register_execution_provider_library({self.name!r}, plug_in.get_library_path())",
                f"devices = [each for each in ort.get_ep_devices() if each.ep_name == {self.provider!r}]",
                f"options.add_provider_for_devices(devices[:1], {settings.provider!r})",
            ]
        arguments = ["model"]
        if any(line.startswith("options.") for line in lines):
            lines.insert(0, "options = ort.SessionOptions()")
            arguments.append("options")
        if not self.plug_in:
            chosen = (self.provider, settings.provider) if settings.provider else self.provider
            arguments.append(f"providers=[{chosen!r}]")
        if settings.disabled:
            arguments.append(f"disabled_optimizers={settings.disabled!r}")
        lines.append(f"session = ort.InferenceSession({', '.join(arguments)})")
        if self.provider != _CPU:
            lines.append(f"assert {self.provider!r} in session.get_providers(), 'fell back to the CPU'")
        lines.append("outputs = session.run(None, inputs)")
        return {"imports": "\n".join(imports), "run": "\n".join(lines)}

    def _runs_as_written(self, loaded: _Loaded) -> bool:
        """Whether a case runs with the optimiser off. If so, the optimiser chose an unfit kernel."""
        options = {**loaded.options, "graph_optimization_level": "ORT_DISABLE_ALL"}
        try:
            ort_values.results(self.ort, self.load(loaded.case, options).session, loaded.case)
        except Exception:
            return False
        return True

    def _find_provider(self, device: str) -> str:
        wanted = device.lower().removesuffix(_SUFFIX.lower())
        usable = {name.removesuffix(_SUFFIX).lower(): name for name in self.ort.get_available_providers()}
        if wanted in usable:
            return str(usable[wanted])
        if wanted.isidentifier() and hasattr(self.ort, "register_execution_provider_library"):
            with contextlib.suppress(ModuleNotFoundError):
                module = importlib.import_module(f"onnxruntime_ep_{wanted}")
                self.ort.register_execution_provider_library(wanted, module.get_library_path())
                self.plug_in = module.__name__
                return str(module.get_ep_name())
        known = [name.removesuffix(_SUFFIX).lower() for name in self.ort.get_all_providers()]
        here = f"This build of ONNX Runtime {self.ort.__version__} has {', '.join(usable)}."
        if wanted in _PACKAGES:
            raise RuntimeError(f"{here} For {wanted}: pip install {_PACKAGES[wanted]}.")
        if wanted in known:
            raise RuntimeError(f"{here} Install a build with {wanted}, or name one with --python.")
        raise RuntimeError(f"there is no provider {device!r}.{onnx_case.suggestion(wanted, known)} {here}")

    def _try_out(self) -> None:
        """Refuse a provider without its hardware, and a value that only a session shows to be wrong."""
        settings = ort_settings.parse(self.ort, self.options)
        try:
            if self.name == "WebGpu":
                # The device and its pipelines last as long as any session, and take ten cases' time to make.
                # Its buffers must not last: one that is reused may hold the last right answer.
                settings.provider.setdefault("storageBufferCacheMode", "disabled")
                self.anchor = self._session(_PROBE, settings, self.provider)
            elif self.takes_probe or self.provider != _CPU:
                self._session(_PROBE, settings, self.provider)
        except Exception as error:
            cure = "each --option" if self.provider == _CPU else "the device, its driver and each --option"
            said = " ".join(str(error).split()).rstrip(".")  # the reason follows a long C++ signature
            said = said if len(said) < 300 else f"... {said[-200:].partition(' ')[2]}"
            raise RuntimeError(f"{said}. Check {cure}.{_NEEDS.get(self.name, '')}") from error

    def _session(self, model: bytes | str, settings: SessionSettings, provider: str) -> Any:
        options = self.ort.SessionOptions()
        for key, value in {"log_severity_level": 4, **settings.attributes}.items():
            setattr(options, key, value)
        calm = {"session.intra_op.allow_spinning": "0", "session.inter_op.allow_spinning": "0"}
        for key, text in {**calm, **settings.entries}.items():
            options.add_session_config_entry(key, text)
        keywords: dict[str, Any] = {"disabled_optimizers": settings.disabled} if settings.disabled else {}
        if self.plug_in and provider == self.provider:
            devices = [device for device in self.ort.get_ep_devices() if device.ep_name == provider]
            if not devices:
                raise RuntimeError(f"{provider} found no device")
            options.add_provider_for_devices(devices[:1], settings.provider)
        else:
            keywords["providers"] = [(provider, settings.provider) if settings.provider else provider]
        session = self.ort.InferenceSession(model, options, **keywords)
        session.disable_fallback()
        if provider not in session.get_providers():
            raise RuntimeError(f"{provider} did not start, and ONNX Runtime fell back to the CPU")
        return session

    def _unoptimised(self, model: bytes | str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "model.onnx")
            options = {"graph_optimization_level": "ORT_DISABLE_ALL", "optimized_model_filepath": path}
            self._session(model, ort_settings.parse(self.ort, options), _CPU)
            return model_bytes(path)
