"""An installed guard: what it does with each call of its operator."""

from __future__ import annotations

import contextlib
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch

from ._dispatch import PASS, Below
from ._guard import Guard, remedies_of
from ._operator import Args, OperatorHandle, apply, map_tensors, parameters, tensors_in, trigger_test
from ._probe import ProbeResult, Undecided, copy_of, is_capturing, probe

_REMEMBERED = 1024  # kinds of call that are known to be valid

Kernel = Callable[[Args], Any]
Layouts = Sequence[tuple[torch.Size, tuple[int, ...]]]  # the shape and strides of each result


class _Thread(threading.local):
    inside = False  # whether a remedy or probe is running; its own guard leaves its calls alone


_any_guard = _Thread()


class InstalledGuard:
    """The handler that a Hook offers calls to. It probes the kernel, and applies the remedies."""

    def __init__(self, guard: Guard, op: OperatorHandle) -> None:
        self.guard = guard
        self.op = op.with_trigger(trigger_test(guard.when, op))
        self.remedies = remedies_of(guard)
        self.hits = 0
        self.probe_results: dict[torch.device, ProbeResult] = {}  # two cards in one machine may differ
        self.doubt = ""  # why the latest probe was undecided
        self._when = guard.when
        self._pick, self._needs = _picker(guard.when, op)
        self._layouts: dict[Any, Layouts] = {}
        self._thread = _Thread()
        self._probing = threading.Lock()
        self._counting = threading.Lock()
        self._warned: set[str] = set()

    def wants(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Whether a call meets the trigger. It runs for every call of the operator, so it must be quick."""
        try:
            if len(args) >= self._needs:
                return self._when(*self._pick(args)) and not self._thread.inside
            return self.op.faulty(self.op.bind(args, kwargs)) and not self._thread.inside
        except (AttributeError, IndexError):
            return False
        except Exception:
            return not self._thread.inside  # `answer` finds out whether the call or the trigger is to blame

    def answer(self, below: Below, positional: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """The result of a call that meets the trigger, or PASS if the probe found no fault."""
        args = self.op.bind(positional, keywords)
        device = self._device_of(args)
        if self.probe_results.get(device) is ProbeResult.FIXED:
            return PASS

        def kernel(args: Args) -> Any:
            return below(*self.op.spread(args))

        nested = _any_guard.inside
        with self._at_kernel_level():
            error = _error_of(lambda: self.op.faulty(args))
            if error:
                return self._unfixed(args, f"its trigger raised {error!r}")
            capturing = is_capturing(device)
            # Within another kernel, a vendor's may be in a state that hides the fault from a probe.
            if not capturing and not nested:
                self._probe(device, kernel)
            answer = self.probe_results.get(device)
            if answer is ProbeResult.FIXED:
                return PASS
            return self._fixed(kernel, args, harmless=answer is ProbeResult.BROKEN and not capturing)

    def _fixed(self, kernel: Kernel, args: Args, harmless: bool) -> Any:
        layouts = self._validate(kernel, args, harmless)
        try:
            result = self._remedy(args)
        except Exception as error:
            failure = error
        else:
            if result is NotImplemented:
                return self._unfixed(args, "no remedy fits it")
            with self._counting:
                self.hits += 1
            return result if self.op.targets else _laid_out(result, layouts, args)
        if "out of memory" not in str(failure):
            self._run_on_copies(kernel, args)  # values can be invalid too, as an index out of range is
        raise failure

    def _remedy(self, args: Args) -> Any:
        for remedy in self.remedies:
            result = apply(remedy, self.op, args)
            if result is not NotImplemented:
                return result
        return NotImplemented

    def _unfixed(self, args: Args, why: str) -> Any:
        result = self.op(**args)  # past this guard, but not past the others
        self._warn_once("unfixed", f"left a call of {self.guard.op} as it was, and it may be wrong: {why}")
        return result

    def _probe(self, device: torch.device, kernel: Kernel) -> None:
        # While another thread probes, this one takes the remedy, which is right either way.
        if (
            self.guard.probe is None
            or device in self.probe_results
            or not self._probing.acquire(blocking=False)
        ):
            return
        try:
            if device not in self.probe_results:
                self.probe_results[device] = probe(self.op, self.guard.probe, device, kernel, self._remedy)
            self.doubt = ""
        except Undecided as doubt:
            self.doubt = str(doubt)
            self._warn_once("undecided", f"stays on, as its probe could not tell whether to: {doubt}")
        finally:
            self._probing.release()

    def _validate(self, kernel: Kernel, args: Args, harmless: bool) -> Layouts:
        """Raise the kernel's own error if the call is invalid. Otherwise return the layouts of its results.

        Only the kernel knows all that it refuses. If its fault is `harmless` (only wrong values), it runs the
        first call of each signature. Otherwise it runs only the calls that the meta kernel refuses.
        """
        signature = _signature(args)
        layouts = self._layouts.get(signature)
        if layouts is not None:
            return layouts
        if harmless and not self.op.random:
            results = self._run_on_copies(kernel, args)
        else:
            results = []
            error = _error_of(lambda: results.append(self.op.on_meta(args)))
            if error and not isinstance(error, NotImplementedError):
                results = self._run_on_copies(kernel, args)
        if len(self._layouts) >= _REMEMBERED:
            self._layouts.clear()
        layouts = self._layouts[signature] = [(item.shape, item.stride()) for item in tensors_in(results)]
        return layouts

    def _run_on_copies(self, kernel: Kernel, args: Args) -> Any:
        return kernel({**args, **{name: map_tensors(copy_of, args[name]) for name in self.op.written(args)}})

    def _device_of(self, args: Args) -> torch.device:
        devices = (tensor.device for tensor in tensors_in(args))
        ours = (device for device in devices if device.type == self.guard.device)
        return next(ours, None) or torch.device(self.guard.device)

    @contextlib.contextmanager
    def _at_kernel_level(self) -> Iterator[None]:
        """Turn off autograd, autocast and modes. They have seen the call, and must not see its parts."""
        nested = _any_guard.inside
        self._thread.inside = _any_guard.inside = True
        try:
            with torch._C._AutoDispatchBelowAutograd(), torch._C._DisableAutocast():  # noqa: SIM117
                with torch._C._ExcludeDispatchKeyGuard(_VIEWS), torch._C.DisableTorchFunction():
                    yield
        finally:
            self._thread.inside, _any_guard.inside = False, nested

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(f"The guard {self.guard.name!r} {text}", RuntimeWarning, stacklevel=1)


_VIEWS = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)


def _picker(when: Callable[..., Any], op: OperatorHandle) -> tuple[Callable[[Any], Any], float]:
    """A function that picks `when`'s arguments from a call's positional ones, and how many it needs."""
    named, takes_all = parameters(when)
    if takes_all or not set(named) <= set(op.positional):
        return tuple, math.inf
    places = [op.positional.index(name) for name in named]
    if len(places) > 1:
        return itemgetter(*places), max(places) + 1
    end = places[0] + 1 if places else 0
    return itemgetter(slice(end - len(places), end)), end


def _error_of(function: Callable[[], Any]) -> Exception | None:
    try:
        function()
    except Exception as error:
        return error
    return None


def _signature(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, (dict, list, tuple)):
        return tuple(map(_signature, value.values() if isinstance(value, dict) else value))
    return type(value), value


def _laid_out(result: Any, layouts: Layouts, args: Args) -> Any:
    """Results as the kernel would lay them out, in memory of their own. Compiled code relies on it."""
    operands = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(args)}
    remaining = iter(layouts)

    def fit(tensor: torch.Tensor) -> torch.Tensor:
        shape, strides = next(remaining, (None, ()))
        shared = tensor.storage_offset() or tensor.untyped_storage().data_ptr() in operands
        if shape != tensor.shape:
            return tensor.clone(memory_format=torch.contiguous_format) if shared else tensor.contiguous()
        if shared or strides != tensor.stride():
            return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
        return tensor

    return map_tensors(fit, result)
