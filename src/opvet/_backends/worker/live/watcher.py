"""Sees a program's calls, and sends the chosen ones to the judge. It never raises into the program."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from . import tap
from .backward import Backward, Sources
from .capture import Capture, device_of
from .copies import Unchecked
from .messages import CallEnd, CallGradients, CallStart, Counts
from .sampling import LARGE, DistinctCall, Sampler
from .spool import Spool
from .throttle import Throttle

_running_step, _clock = torch._C._current_autograd_node, time.perf_counter
_is_transforming = torch._C._are_functorch_transforms_active
_TRIES_AT_BACKWARD = 3


class Watcher:
    """Watches this process between `start` and `stop`. `messages.WatchPlan` explains the arguments."""

    def __init__(self, spool: Spool, device: str, seed: int, every: int | None) -> None:
        self._spool, self._device, self._every = spool, device, every
        self._sampler = Sampler(seed, every, lambda: spool.has_room)
        self._found = "cpu"  # the device with its index
        self._throttle = Throttle()
        self._numbers = itertools.count()
        self._followed: Counter[str] = Counter()  # backward steps that are checked with their forward call
        self._unfollowed: list[DistinctCall] = []  # their graphs were freed before any backward pass
        self._told: set[tuple[str, str]] = set()
        self._elsewhere: set[str] = set()
        self._began = time.perf_counter()
        self._spared: Any = None
        self._pid = os.getpid()
        self._profiler = threading._profile_hook  # type: ignore[attr-defined]

    def start(self) -> None:
        tap.handler = self._handle
        tap.enter()
        threading.setprofile(self._enter_thread)

    def stop(self) -> None:
        tap.handler = None
        tap.leave()
        if os.getpid() != self._pid:
            return
        if threading._profile_hook == self._enter_thread:  # type: ignore[attr-defined]
            threading.setprofile(self._profiler)
        self._throttle.stop()
        if self._spared is not None:
            self._spared._destroy()
        calls = [call for call in set(self._sampler.calls.values()) if call.due < math.inf]
        totals: Counts = {
            "calls": sum(call.seen for call in calls),
            "distinct": len(calls),
            "passed_over": sum(not (call.checks or call.owed) for call in calls),
            "aside": self._throttle.paused_seconds / (time.perf_counter() - self._began),
            "elsewhere": sorted(self._elsewhere),
        }
        with self._sending():
            self._spool.send({"totals": totals})

    def _enter_thread(self, *_: Any) -> None:
        """A profiler is the one thing that Python runs in each new thread."""
        sys.setprofile(self._profiler)
        tap.enter()

    def _handle(self, op: tap.TappedOperator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        throttle = self._throttle
        if _is_transforming() and self._spared is None and tap.is_differentiating():
            self._spared = tap.spare_arithmetic()
            self._tell("mul", "once `torch.func` has taken a gradient, add, sub, mul and div are not seen")
        if throttle.paused:
            throttle.pause()
            return op.run(args, kwargs)
        began = _clock()
        call = self._look_up(op, args, kwargs)
        if not self._every:
            throttle.count(_clock() - began)
        return op.run(args, kwargs) if call is None else self._check(call, op, args, kwargs)

    def _look_up(
        self, op: tap.TappedOperator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> DistinctCall | None:
        if (step := _running_step()) is not None:
            while self._unfollowed:
                self._unfollowed.pop().owed = True
            if self._followed[step.name()] > 0:
                return None
        try:
            return self._sampler.choose(op, args, kwargs)
        except Exception:
            if not tap.is_tracing():
                self._tell(op.name, "it has a tensor that is not dense")
            return None

    def _check(
        self, call: DistinctCall, op: tap.TappedOperator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        begun = None
        differentiates = torch.is_grad_enabled()
        with self._attempt(op, call):
            if capture := self._capture(call, op, {**dict(zip(op.names, args)), **kwargs}):
                sources = Sources(capture)
                before = capture.before(next(self._numbers))
                begun = self._spool.begin(before)
        if begun is None or capture is None:
            return op.run(args, kwargs)
        try:
            result = op.run(args, kwargs)
        except BaseException as error:
            with self._sending():
                self._spool.finish(begun, {"threw": isinstance(error, Exception)})
            raise
        with self._attempt(op, call):
            try:
                after = capture.after(result)
            except Exception:
                os.unlink(begun)
                raise
            self._spool.finish(begun, after)
            if differentiates and sources.usable:
                self._follow(call, sources, capture.results, (before, after))
        return result

    def _capture(
        self, call: DistinctCall, op: tap.TappedOperator, values: Mapping[str, Any]
    ) -> Capture | None:
        if os.getpid() != self._pid:  # a forked loader of data
            tap.handler = None
            return None
        if tap.is_tracing():
            call.owed, call.checks = not call.sampled, call.checks - 1
            return None
        device = device_of(op, values)
        if device is not None and device.type not in ("cpu", "meta"):
            self._device, self._found = self._device or device.type, str(device)
        if device is None or device.type != (self._device or "cpu"):
            self._elsewhere.update([device.type] if device else [])
            call.due = math.inf
            return None
        if call.elements >= LARGE:  # the allowances at the start are for small programs
            self._throttle.end_allowance()
            self._sampler.end_allowance()
        if not call.sampled:
            self._throttle.extend()
        return Capture(op, values, device, self._sampler.chance)

    def _follow(
        self, call: DistinctCall, sources: Sources, results: Sequence[Any], forward: tuple[CallStart, CallEnd]
    ) -> None:
        def deliver(gradients: CallGradients) -> None:
            missed.detach()
            began = time.perf_counter()
            if tap.handler == self._handle:
                with self._sending():
                    self._spool.send(*forward, gradients)
            self._sampler.charge(call, 3 * (time.perf_counter() - began))  # with the copies in the hooks

        backward = Backward(deliver)
        names = backward.attach(sources, results)
        self._followed.update(names)
        missed = weakref.finalize(backward, self._miss, call if names else None, names)

    def _miss(self, call: DistinctCall | None, names: Sequence[str]) -> None:
        """No backward pass came. Try the call again; until then, check the calls of its steps one by one."""
        self._followed.subtract(names)
        if call and call.misses < _TRIES_AT_BACKWARD:
            call.misses += 1
            self._unfollowed.append(call)

    @contextlib.contextmanager
    def _attempt(self, op: tap.TappedOperator, call: DistinctCall) -> Iterator[None]:
        began = time.perf_counter()
        try:
            with self._sending(), tap.unseen():
                yield
        except Exception as error:
            call.due = math.inf
            failure = f"it could not be copied: {type(error).__name__}: {error}".splitlines()[0]
            self._tell(op.name, str(error) if isinstance(error, Unchecked) else failure)
        self._sampler.charge(call, time.perf_counter() - began)

    def _tell(self, name: str, why: str) -> None:
        if (name, why) not in self._told and os.getpid() == self._pid:
            self._told.add((name, why))
            with self._sending():
                self._spool.send({"op": f"aten.{name}", "unchecked": why, "device": self._found})

    @contextlib.contextmanager
    def _sending(self) -> Iterator[None]:
        """Without the judge, or with a full disk, the program goes on unwatched."""
        try:
            yield
        except OSError:
            tap.handler = None
            self._spool.abandon()
