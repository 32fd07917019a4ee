"""The guards of this process."""

from __future__ import annotations

import os
import threading
import warnings
from dataclasses import dataclass

from ._dispatch import Hook, dispatch_key, has_kernels, is_composite
from ._guard import Guard, remedies_of, why_not_needed
from ._installed import InstalledGuard
from ._operator import OperatorHandle, operator, parameters
from ._probe import ProbeResult

_SWITCH = "OPVET_GUARDS_OFF"


@dataclass(frozen=True)
class Status:
    """The state of one guard, as `status()` reports it."""

    name: str
    # "armed": no call has met the trigger, or the probe is undecided. "on": the fault is there, or
    # cannot be probed for. "disarmed": the probe found no fault. "off": not in the dispatcher.
    state: str
    reason: str
    hits: int  # calls that a remedy answered


@dataclass(frozen=True)
class _Entry:
    installed: InstalledGuard | None = None
    hook: Hook | None = None
    why_off: str = ""


_entries: dict[str, _Entry] = {}
_hooks: list[Hook] = []
_lock = threading.RLock()


def install(*guards: Guard) -> None:
    """Put guards in the dispatcher, each in the place of any of its name. No kernel runs.

    Import a vendor's plug-in first: a guard lies on top of the kernel that it finds.
    """
    with _lock:
        for guard in guards:
            entry = _entry_for(guard)
            if guard.name in _entries:
                _release(_entries.pop(guard.name))
            _entries[guard.name] = entry


def remove(*names: str) -> None:
    """Take these guards out again, or all if none is named. No other thread may be in their operators."""
    with _lock:
        for name in names:
            if name not in _entries:
                raise ValueError(f"No guard is called {name!r}. These are installed: {list(_entries)}.")
        for name in dict.fromkeys(names or _entries):
            _release(_entries.pop(name))


def status() -> list[Status]:
    """Each installed guard's state, and how many calls it has fixed."""
    with _lock:
        return [
            Status(name, *_state(entry.installed), entry.installed.hits)
            if entry.installed
            else Status(name, "off", entry.why_off, 0)
            for name, entry in _entries.items()
        ]


def _state(installed: InstalledGuard) -> tuple[str, str]:
    results = set(installed.probe_results.values())
    if installed.guard.probe is None:
        return "on", "it has no probe"
    if results - {ProbeResult.FIXED}:
        return "on", "its probe found the fault"
    if installed.doubt:
        return "armed", f"its probe is undecided: {installed.doubt}"
    return ("disarmed", "its probe found no fault") if results else ("armed", "it has not been probed yet")


def _entry_for(guard: Guard) -> _Entry:
    switched = {word.strip() for word in os.environ.get(_SWITCH, "").split(",")}
    if switched & {"1", "all", guard.name}:
        return _Entry(why_off=f"{_SWITCH} is set")
    key = dispatch_key(guard.device)
    if key is None:
        return _absent(guard, f"this process has no device {guard.device!r}; import its plug-in first")
    if reason := why_not_needed(guard):
        return _Entry(why_off=reason)
    try:
        op = operator(guard.op)
    except LookupError as error:
        return _absent(guard, str(error))
    if is_composite(op, key) and (guard.source or not has_kernels(key)):
        return _absent(guard, f"this PyTorch has no {guard.device} kernel for {guard.op}")
    _check(guard, op, key)
    installed = InstalledGuard(guard, op)
    fitting = (hook for hook in reversed(_hooks) if (hook.op, hook.key) == (op, key))
    hook = next(fitting, None)
    if hook is None or not hook.on_top:
        hook = Hook(op, key)
        _hooks.append(hook)
    hook.handlers = (*hook.handlers, installed)
    return _Entry(installed, hook)


def _absent(guard: Guard, why: str) -> _Entry:
    """A guard that cannot be installed here. One with a `source` is for any machine, so it is silent."""
    if not guard.source:
        warnings.warn(f"The guard {guard.name!r} is off: {why}.", RuntimeWarning, stacklevel=4)
    return _Entry(why_off=why)


def _check(guard: Guard, op: OperatorHandle, key: str) -> None:
    if is_composite(op, key):
        raise ValueError(
            f"Guard {guard.name!r}: {guard.op} is made of other operators, and a guard on it would break its "
            "backward. Guard the one that the device runs, as aten.convolution for aten.conv2d."
        )
    if op.overload.is_view:
        raise ValueError(f"Guard {guard.name!r}: {guard.op} is a view, which runs no kernel.")
    for function in (guard.when, *remedies_of(guard)):
        if unknown := [name for name in parameters(function)[0] if name not in (*op.names, "op")]:
            raise ValueError(
                f"Guard {guard.name!r}: {guard.op} has no argument {unknown[0]!r}. "
                f"Choose from {', '.join(op.names)}."
            )


def _release(entry: _Entry) -> None:
    hook = entry.hook
    if hook is not None:
        hook.handlers = tuple(handler for handler in hook.handlers if handler is not entry.installed)
        if not hook.handlers and hook.on_top:
            hook.close()
            _hooks.remove(hook)
