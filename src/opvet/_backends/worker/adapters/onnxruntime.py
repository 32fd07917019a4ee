"""ONNX Runtime, on any of its execution providers."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .. import host
from ..cases import OnnxCase
from ..contract import Facts, StatedPrecision
from . import onnx_case, ort_coreml, ort_optimizers, ort_providers, ort_settings, ort_values
from .onnx_proto import model_bytes, unary_model
from .ort_providers import SUFFIX
from .ort_settings import SessionSettings

_CPU = "CPUExecutionProvider"
_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"
_NEEDS = {
    "WebGpu": f" Without a GPU, it needs a recent lavapipe (conda-forge's mesa-lavapipe) and {_SOFTWARE}=1."
}
# A kernel's own check that an operand has a rank that it is written for, or is not empty.
_SHAPE_LIMIT = re.compile(r"(?:(?:NumDimensions\(\)|rank) (?:==|[<>]=?) \d+|[sS]ize(?:\(\))? > 0) was false")
_SHARED_BUFFER = re.compile(r"DataRaw\(\) == \w+->DataRaw\(\) was false")
_NO_LIBRARY = re.compile(r"(Failed to load library|LoadLibrary failed|Error loading) [^\n\x1b]*")
_SMALL = 1 << 16  # bytes of a case for which starting a thread on every core costs more than the run
_PROBE = unary_model(b"Abs", 1)


@dataclass
class _Loaded:
    session: Any
    case: OnnxCase
    options: Mapping[str, str]
    elsewhere: str = ""  # why the case cannot be credited to the device, though it ran in the provider


class Backend:
    def __init__(self, device: str, options: Mapping[str, str]) -> None:
        import onnxruntime

        self.ort: Any = onnxruntime
        self.ort.disable_telemetry_events()
        self.ort.set_default_logger_severity(3)
        self.options = options
        self.plug_in = ""  # the module that brings the provider, if it is not built in
        self.provider = self._find_provider(device or "cpu")
        self.name = self.provider.removesuffix(SUFFIX)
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
        if self.name == "OpenVINO":
            self.ort.set_default_logger_severity(2)  # only a warning tells that the NPU's work went elsewhere
        self._try_out()
        self.keeps_float32 = self.name == "QNN" and self._qnn_keeps_float32()

    def describe(self) -> Facts:
        switches = ort_optimizers.switches(self.optimizers, self.options)
        if self.name == "CUDA":
            switches.append({"options": {"use_tf32": "0"}})
        if self.name == "WebGpu":
            switches.append({"options": {"preferredLayout": "NCHW"}})
        notes = ort_coreml.notes(self.options) if self.name == "CoreML" else []
        if self.name == "QNN" and ort_providers.qnn_is_emulated(self._devices(), self.options):
            notes.append("QNN found no NPU, so the cases ran on its emulator of one.")
        versions = {"onnxruntime": self.ort.__version__}
        if self.plug_in:
            from importlib.metadata import version

            versions[self.plug_in.replace("_", "-")] = version(self.plug_in)
        return {
            "dialect": "onnx",
            "device": self.name.lower(),
            "versions": versions,
            "environment": {"provider": self.provider, "cpu": host.processor()},
            "notes": notes,
            "fuses": True,
            "pack": 1 if self.name in ("CPU", "CoreML") else 16,  # Core ML chooses a unit for the whole graph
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
        plans = self.name == "CoreML" and ort_coreml.has_plan(options)
        if plans:
            settings.provider["ProfileComputePlan"] = "1"
        # The user's own file runs as it does for them, with shape arithmetic and the like on the CPU.
        strict = isinstance(case["model"], bytes)
        if strict:
            settings.entries.setdefault("session.disable_cpu_ep_fallback", "1")
        else:
            settings.attributes["log_severity_level"] = 0
        try:
            session, log = ort_optimizers.logged(lambda: self._session(model, settings, self.provider))
        except Exception as error:
            if "fallback to CPU EP" in str(error):
                raise NotImplementedError(f"{self.provider} would leave a node to the CPU") from error
            raise
        if not strict and f"placed on [{self.provider}]" not in log:
            raise NotImplementedError(f"no node was placed on {self.provider}")
        if "Falling back to OV CPU" in log:
            raise NotImplementedError("it does not compile for the NPU, so OpenVINO took its CPU device")
        return _Loaded(session, case, options, ort_coreml.by_plan(log, every=strict) if plans else "")

    def feed(self, loaded: _Loaded, case: OnnxCase) -> _Loaded:
        return replace(loaded, case=case)

    def run(self, loaded: _Loaded) -> list[np.ndarray]:
        session, case = loaded.session, loaded.case
        try:
            results = ort_values.results(self.ort, session, case)
        except Exception as error:
            if _SHARED_BUFFER.search(str(error)):
                raise NotImplementedError("the kernel needs its past and present in one buffer") from error
            if _SHAPE_LIMIT.search(str(error)) and not self._runs_as_written(loaded):
                raise NotImplementedError(str(error)) from error
            raise
        if not isinstance(case["model"], bytes):
            return results
        if self.name == "CoreML":
            loaded.elsewhere = loaded.elsewhere or ort_coreml.by_digits(loaded.options, results)
        if self.name in ort_providers.MEMORIES and "keep" not in case:  # a further run would be a later call
            device = ort_providers.MEMORIES[self.name], int(loaded.options.get("device_id", 0))
            return ort_values.with_unwritten_shown(self.ort, session, case, results, device)
        return results

    def left_out(self, loaded: _Loaded) -> list[tuple[int, str]]:
        return [(0, loaded.elsewhere)] if loaded.elsewhere else []

    def precision(self, loaded: _Loaded) -> StatedPrecision:
        optimises = "DISABLE_ALL" not in loaded.options.get("graph_optimization_level", "")
        accuracy = loaded.options.get("session.qdq_matmulnbits_accuracy_level", "4")
        elsewhere = self.name != "CPU"
        flushes = elsewhere or loaded.options.get("session.set_denormal_as_zero") == "1"
        stated = StatedPrecision(flushes_subnormals=flushes, rounds_partial_sums=elsewhere)
        if self.name == "WebGpu":  # WGSL lets sin, cos and their inverses have an absolute error
            stated["coarse_trigonometry"] = True
        if not self.keeps_float32:
            options = {**loaded.options, **loaded.session.get_provider_options().get(self.provider, {})}
            stated.update(ort_providers.narrowing(self.name, options, self.ort.get_device()))
        if loaded.case.get("half_quantised") and optimises and accuracy == "4":
            # By default it quantises the other operand too (MatMulNBits, WeightBiasQuantization).
            stated["matrix"] = {"float32": "scaled int8", "float16": "scaled int8"}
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
            kind = self._device(settings).device.type.name
            lines += [
                f"ort.register_execution_provider_library({self.provider!r}, plug_in.get_library_path())",
                f"devices = [each for each in ort.get_ep_devices() if each.ep_name == {self.provider!r}]",
                f"devices = [each for each in devices if each.device.type.name == {kind!r}]",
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
        wanted = ort_providers.short_name(device)
        usable = {ort_providers.short_name(name): name for name in self.ort.get_available_providers()}
        if wanted in usable:
            return str(usable[wanted])
        if wanted.isidentifier() and hasattr(self.ort, "register_execution_provider_library"):
            with contextlib.suppress(ModuleNotFoundError):
                module = importlib.import_module(ort_providers.plug_in_module(wanted))
                # QNN's provider goes by the name that it is registered under.
                self.ort.register_execution_provider_library(module.get_ep_name(), module.get_library_path())
                self.plug_in = module.__name__
                return str(module.get_ep_name())
        known = [ort_providers.short_name(name) for name in self.ort.get_all_providers()]
        here = f"ONNX Runtime {self.ort.__version__} in {sys.executable} has {', '.join(usable)}."
        if wanted in ort_providers.PLUG_INS:
            raise RuntimeError(f"{here} For {wanted}: pip install {ort_providers.PLUG_INS[wanted]} there.")
        if wanted in ort_providers.BUILDS:
            raise RuntimeError(
                f"{here} For {wanted}: pip install {ort_providers.BUILDS[wanted]} in an environment without "
                "another ONNX Runtime, and name its interpreter with --python."
            )
        if wanted in known:
            raise RuntimeError(f"{here} Install a build with {wanted}, or name one with --python.")
        raise RuntimeError(f"there is no provider {device!r}.{onnx_case.suggestion(wanted, known)} {here}")

    def _devices(self) -> list[Any]:
        """Those that the plug-in offers. A provider that is built in lists none."""
        offered = self.ort.get_ep_devices() if self.plug_in else []
        return [device for device in offered if device.ep_name == self.provider]

    def _device(self, settings: SessionSettings) -> Any:
        return ort_providers.chosen_device(self.name, self._devices(), settings.provider)

    def _qnn_keeps_float32(self) -> bool:
        """Whether the option for float32 is given and obeyed. Since QAIRT 2.35 it is ignored."""
        if self.options.get("enable_htp_fp16_precision") != "0":
            return False
        settings, exact = ort_settings.parse(self.ort, self.options), np.full(1, 1 + 2**-16, np.float32)
        settings.entries["session.disable_cpu_ep_fallback"] = "1"
        with contextlib.suppress(Exception):
            return bool(self._session(_PROBE, settings, self.provider).run(None, {"x": exact})[0] == exact)
        return False

    def _try_out(self) -> None:
        """Refuse a provider without its hardware, and a value that only a session shows to be wrong."""
        error, log = ort_optimizers.logged(self._error_of_probe)
        if error is None:
            return
        cure = "each --option" if self.provider == _CPU else "the device, its driver and each --option"
        said = " ".join(str(error).split()).rstrip(".")  # the reason follows a long C++ signature
        said = said if len(said) < 300 else f"... {said[-200:].partition(' ')[2]}"
        if lacking := _NO_LIBRARY.search(log):  # it is only logged
            said += f". {lacking[0].strip().rstrip('.')}"
        raise RuntimeError(f"{said}. Check {cure}.{_NEEDS.get(self.name, '')}") from error

    def _error_of_probe(self) -> Exception | None:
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
            return error
        return None

    def _session(self, model: bytes | str, settings: SessionSettings, provider: str) -> Any:
        options = self.ort.SessionOptions()
        for key, value in {"log_severity_level": 4, **settings.attributes}.items():
            setattr(options, key, value)
        calm = {"session.intra_op.allow_spinning": "0", "session.inter_op.allow_spinning": "0"}
        for key, text in {**calm, **settings.entries}.items():
            options.add_session_config_entry(key, text)
        keywords: dict[str, Any] = {"disabled_optimizers": settings.disabled} if settings.disabled else {}
        if self.plug_in and provider == self.provider:
            options.add_provider_for_devices([self._device(settings)], settings.provider)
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
