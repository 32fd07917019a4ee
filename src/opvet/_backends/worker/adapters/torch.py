"""PyTorch's eager kernels, on any device."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np
import torch

from .. import aten_case, giant, native_log, torch_devices, torch_fallback, torch_settings, user_model, wire
from ..cases import AtenCase
from ..contract import Facts, StatedPrecision
from ..user_kernels import OpenedKernel

_TORCH_NAME = re.compile(r"(?<![\w.\"'])torch(?:\.\w+)+")
_OUT_OF_MEMORY = re.compile(r"out of memory|allocate memory|bad_alloc|ALLOC_FAILED", re.IGNORECASE)
_BROKEN = re.compile(
    r"INTERNAL ASSERT|illegal|misaligned|launch fail|device-side|EXECUTION_FAILED|INTERNAL_ERROR"
)
_LACKING = re.compile(
    r"not (yet |currently )?(implemented|supported|available)|unsupported|n[o']t support|only support"
    r"|could not run|NOT_SUPPORTED|no available kernel|no viable backend|unable to find an engine"
    r"|(be|expected) (\S+ )?contiguous|expected \S+is_contiguous|is not contiguous|not have support"
    r"|fallback is disabled|The parameter is incorrect"  # torch_npu's switch, and DirectML's E_INVALIDARG
    r"|\b(Declaration|Schema): \w+::"  # the operator of this release takes other arguments
    r"|create function state object",  # how MPS says that it has no Metal kernel for these dtypes
    re.IGNORECASE,
)
# Eager mode has no step at which it accepts a program, so a device's own argument checks count as declining.
_REFUSED = re.compile(
    r"expect|must|require|only|cannot|can't|invalid|should|needs to|exceed|too (large|many)"
    r"|integer out of range",  # an extent that its kernel's 32-bit argument cannot hold
    re.IGNORECASE,
)
# torch_musa's errors say only that muDNN failed. muDNN prints why.
_MUDNN_REFUSAL = re.compile(r"ERROR# (NOT_SUPPORTED|INVALID_PARAMETER)\b.*\s*.*")
_RUNS_A_CACHE = 512  # a sweep's sizes seldom repeat, and on MPS their cached blocks take the host's memory


@dataclass
class Loaded:
    """A case whose inputs are on the device."""

    case: AtenCase
    options: Mapping[str, str]
    function: Callable[..., Sequence[Any]]
    inputs: list[aten_case.Placed]
    precision: StatedPrecision
    compiled: bool = False  # whether a compiler has run `function` once
    state: dict[str, torch.Tensor] = field(default_factory=dict)  # a file's weights, by their Program's names
    checksums: dict[str, int] = field(default_factory=dict)  # of the buffers among them that must not change
    overlaps: Sequence[tuple[int | str, Sequence[int]]] = ()
    kernel: OpenedKernel | None = None
    opened: tuple[Any, ...] = ()  # of a file: its model as this backend runs it, the model, and its inputs
    returned: Sequence[torch.Tensor] = ()  # by the last run
    used_host: bool = False  # whether a kernel of that run copied an operand to the host

    @property
    def numbers(self) -> Sequence[float]:
        """The arguments of `function` that follow the tensors."""
        return () if "file" in self.case else self.case.get("numbers", ())


class Backend:
    calls_kernels = True  # whether each operator runs its own kernel

    def __init__(self, device: str, options: Mapping[str, str]) -> None:
        self.name = device or "cpu"
        self.plug_in = torch_devices.import_plug_in(self.name.partition(":")[0])
        self.device = torch_devices.find(self.name)
        self.runs = 0
        self.kernels: dict[str, OpenedKernel] = {}  # users' own, by file
        self.options = dict(options)
        with self.settings(options):
            pass
        warnings.simplefilter("ignore")
        self.may_fall_back = self.device.type not in ("cpu", "cuda")
        self.copies: torch_fallback.HostCopies | None = None
        if self.may_fall_back:
            torch_fallback.block(self.device)
            torch_fallback.raise_on_warnings()
            if self.calls_kernels and not (copies := torch_fallback.HostCopies()).simulates(self.device):
                self.copies = copies

    def settings(self, options: Mapping[str, str]) -> contextlib.AbstractContextManager[None]:
        return torch_settings.applied(options)

    def describe(self) -> Facts:
        versions = {"torch": str(torch.__version__)}
        if self.plug_in:
            versions[self.plug_in] = torch_devices.version_of(self.plug_in)
        with self.settings(self.options):
            environment = torch_devices.environment(self.device)
        return {
            "dialect": "aten",
            "device": self.name,
            "versions": versions,
            "environment": environment,
            # CUDA compiles some kernels when they are first called.
            "patience": 20 if self.device.type == "cpu" else 90,
            "switches": torch_settings.switches(self.device),
        }

    def load(self, case: AtenCase, options: Mapping[str, str]) -> Loaded:
        dtypes = [wire.dtype_name(entry["values"].dtype) for entry in case["inputs"]]
        torch_devices.refuse_doubles(self.device, dtypes, case.get("source", ""))
        self.runs += 1
        if self.runs % _RUNS_A_CACHE == 0:
            torch_devices.empty_cache(self.device)
        inputs = aten_case.place(case["inputs"], self.device, case["poison"])
        if call := case.get("kernel"):
            if call["file"] not in self.kernels:
                self.kernels[call["file"]] = OpenedKernel(call, self.device)
            kernel = self.kernels[call["file"]]
            return Loaded(case, options, kernel.function(case) if inputs else list, inputs, {}, kernel=kernel)
        if "file" not in case:
            return Loaded(case, options, self.define(case["source"]), inputs, {})
        model, own = user_model.open_file(case["file"])
        aten_case.restore(user_model.state_of(model), case["state"])
        run = self.prepare(model.to(self.device) if isinstance(model, torch.nn.Module) else model)
        return _with_file(Loaded(case, options, run, inputs, {}, opened=(run, model, own)))

    def feed(self, loaded: Loaded, case: AtenCase) -> Loaded:
        inputs = aten_case.place(case["inputs"], self.device, case["poison"])
        loaded = replace(loaded, case=case, inputs=inputs)
        if "file" not in case:
            return loaded
        state = user_model.state_of(loaded.opened[1])
        aten_case.restore({name: state[name] for name in case["state"]}, case["state"])
        for tensor in state.values():
            tensor.grad = None  # as when the call was recorded
        return _with_file(loaded)

    def reread(self, loaded: Loaded) -> list[np.ndarray]:
        try:
            return [aten_case.to_numpy(result) for result in loaded.returned]
        except RuntimeError:  # CUDA graphs take their results back, and say so
            return []

    def define(self, source: str) -> Callable[..., Sequence[Any]]:
        """The function `model` of a case's source."""
        scope: dict[str, Any] = {"torch": torch, "device": self.device}
        exec(_compiled(source), scope)
        _require_defined(source)
        function: Callable[..., Sequence[Any]] = scope["model"]
        return function

    def prepare(self, model: Any) -> Any:
        """The user's model as this backend runs it."""
        return model

    def run(self, loaded: Loaded) -> list[np.ndarray]:
        case = loaded.case
        tensors = [placed.tensor for placed in loaded.inputs]
        if loaded.kernel and not tensors:
            return [loaded.kernel.facts()]
        try:
            if "giant" in case:
                self.runs = -1 if loaded.kernel else self.runs  # the small cases that follow free its memory
                return giant.run(case, tensors, self.device, lambda whole: self._results(loaded, whole))
            torch_devices.poison_cache(self.device, sorted(case["sizes"])[-8:], case["poison"])
            results = self._results(loaded, tensors)
            given = {placed.name: placed.tensor for placed in loaded.inputs}
            loaded.overlaps = aten_case.overlaps({**loaded.state, **given}, results)
            return [aten_case.to_numpy(result) for result in results]
        except Exception as error:
            if _OUT_OF_MEMORY.search(str(error)):
                self.runs = -1  # the next case starts with an empty cache
            if self._declines(error, case):
                raise NotImplementedError(str(error)) from error
            raise

    def _results(self, loaded: Loaded, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        case = loaded.case
        with self.settings(loaded.options), torch.set_grad_enabled(case["backward"]):
            loaded.precision = torch_settings.precision(self.device, case["ops"])
            with self._on_device(loaded, tensors) if self.may_fall_back else contextlib.nullcontext():
                returned = list(self.call(loaded, tensors))
            loaded.returned, everything = (
                returned[: len(returned) - len(case.get("changed", ()))],
                [*returned, *tensors],
            )
            torch_devices.synchronise(self.device)
        results = [everything[place] for place in case["results"]]
        if any(result is None for result in results):  # how Python shows a tensor that was never defined
            raise RuntimeError("it returned None in place of a tensor")
        if any(result.device.type != self.device.type for result in results):
            raise NotImplementedError(f"a result was computed elsewhere than on {self.name}")
        return results

    @contextlib.contextmanager
    def _on_device(self, loaded: Loaded, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        """Decline a case if the device prints that it cannot run it, and note one that used the host."""
        case = loaded.case
        copies_itself = "kernel" in case or "file" in case or '"cpu"' in case["source"]
        watched: contextlib.AbstractContextManager[list[int]] = contextlib.nullcontext([])
        if self.copies and not copies_itself:
            watched = self.copies.watched()
        with native_log.listening() as printed, watched as sizes:
            try:
                yield
            except RuntimeError as error:
                if "mudnn" in str(error).lower() and (refusal := _MUDNN_REFUSAL.search(printed())):
                    raise NotImplementedError(f"muDNN refuses it: {refusal[0]}") from error
                raise
            if warning := torch_fallback.FELL_BACK.search(printed()):
                raise NotImplementedError(warning[0].rpartition("Warning: ")[2])
        # Kernels on the device do fetch single numbers, such as the largest index.
        loaded.used_host = any(size > 1 or all(each.numel() <= 1 for each in tensors) for size in sizes)

    def left_out(self, loaded: Loaded) -> list[tuple[int, str]]:
        return [(0, f"{self.name} copies an operand to the CPU, and so may compute there")] * loaded.used_host

    def call(self, loaded: Loaded, tensors: Sequence[torch.Tensor]) -> Sequence[Any]:
        return loaded.function(*tensors, *loaded.numbers)

    def damage(self, loaded: Loaded) -> list[str] | None:
        for name, checksum in loaded.checksums.items():
            if _checksum(loaded.state[name]) != checksum:
                return ["input changed", name]
        overrun = loaded.kernel.damage(loaded.case) if loaded.kernel and loaded.inputs else None
        return overrun or next(filter(None, (placed.damage() for placed in loaded.inputs)), None)

    def overlaps(self, loaded: Loaded) -> Sequence[tuple[int | str, Sequence[int]]]:
        return loaded.overlaps

    def precision(self, loaded: Loaded) -> StatedPrecision:
        return loaded.kernel.precision(loaded.case, loaded.precision) if loaded.kernel else loaded.precision

    def script(self, options: Mapping[str, str]) -> dict[str, str]:
        lines = ["import torch", *([f"import {self.plug_in}"] if self.plug_in else []), ""]
        lines += [*torch_settings.statements(options), f"device = {torch_devices.torch_name(self.name)!r}"]
        return {"imports": "\n".join(lines), "run": "model"}

    def _declines(self, error: Exception, case: AtenCase) -> bool:
        text = str(error)
        if isinstance(error, (NotImplementedError, Warning, MemoryError)) or _OUT_OF_MEMORY.search(text):
            return True
        if _BROKEN.search(text) or "kernel" in case:
            return False
        if isinstance(error, TypeError) and "argument" in text:  # a Python function has another signature
            return True
        # A user's file may not be written for this device; its Program is then run in its place.
        return "file" in case or bool(
            _LACKING.search(text) or (self.device.type != "cpu" and _REFUSED.search(text))
        )


def _with_file(loaded: Loaded) -> Loaded:
    """Make it call the user's model as its case says, and watch that model's state."""
    case, (run, model, own) = loaded.case, loaded.opened
    state, buffers = user_model.state_of(model), dict(getattr(model, "named_buffers", dict)())
    watched = {name: key for name, key in case["watched"].items() if key in state}
    loaded.function = partial(user_model.call_on, run, model, own, case)
    loaded.state = {name: state[key] for name, key in watched.items()}
    kept = (name for name, key in watched.items() if key in buffers and key not in case["changed"])
    loaded.checksums = {name: _checksum(loaded.state[name]) for name in kept}
    return loaded


def _require_defined(source: str) -> None:
    """Decline a case that names an operator, an overload or a dtype which this PyTorch lacks."""
    for name in _TORCH_NAME.findall(source):
        if not _is_defined(name):
            custom = name.startswith("torch.ops.") and name.split(".")[2] not in ("aten", "prims")
            if custom:
                operator = "::".join(name.split(".")[2:4])
                raise NotImplementedError(f"{operator} is not defined here; --preload its library")
            raise NotImplementedError(f"PyTorch {torch.__version__} has no {name.removeprefix('torch.ops.')}")


def _is_defined(name: str) -> bool:
    try:
        reduce(getattr, name.split(".")[1:], torch)
    except AttributeError:
        return False
    return True


def _checksum(tensor: torch.Tensor) -> int:
    return wire.checksum(aten_case.to_numpy(tensor))


@lru_cache(maxsize=1024)
def _compiled(source: str) -> Any:
    return compile(source, "<case>", "exec")
