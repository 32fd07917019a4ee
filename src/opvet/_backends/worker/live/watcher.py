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
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from .. import torch_settings
from . import outside, tap
from .backward import Backward, Sources
from .capture import Capture, changed_settings, device_of, of_rank
from .copies import Unchecked
from .graphs import Region, RegionCapture
from .messages import CallEnd, CallGradients, CallStart, Counts, Skipped
from .patches import Patches
from .sampling import LARGE, DistinctCall, Sampler
from .spool import Spool
from .throttle import Throttle

_running_step, _clock = torch._C._current_autograd_node, time.perf_counter
_is_transforming = torch._C._are_functorch_transforms_active
_TRIES_AT_BACKWARD = 3
_RUNS_OF_A_REGION = 8  # how much more the judge does for an element of a graph than for one of a call


class Watcher:
    """Watches this process between `start` and `stop`. `messages.WatchPlan` explains the arguments."""

    def __init__(
        self, spool: Spool, device: str, seed: int, every: int | None, meanings: Collection[str] = ()
    ) -> None:
        self._spool, self._device, self._every = spool, device, every
        self._sampler = Sampler(seed, every, lambda: spool.has_room)
        self._found = "cpu"  # the device with its index
        self._throttle = Throttle()
        self._numbers = itertools.count(os.getpid() << 32)  # the judge hears from several processes
        self._meanings, self._patches = frozenset(meanings), Patches()
        self._unseen: Counter[str] = Counter()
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
        outside.hook(self._patches, self._meanings, self._run_region, self._count_unseen)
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
        self._patches.close()
        if self._spared is not None:
            self._spared._destroy()
        calls = [call for call in set(self._sampler.calls.values()) if call.due < math.inf]
        totals: Counts = {
            "calls": sum(call.seen for call in calls),
            "distinct": len(calls),
            "passed_over": sum(not (call.checks or call.owed) for call in calls),
            "aside": self._throttle.paused_seconds / (time.perf_counter() - self._began),
            "elsewhere": sorted(self._elsewhere),
            "unseen": self._unseen,
            "rank": os.environ.get("RANK", ""),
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
            self._tell(
                "aten.mul", "once `torch.func` has taken a gradient, add, sub, mul and div are not seen"
            )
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
                self._tell(op.label, "it has a tensor that is not dense")
            return None

    def _check(
        self, call: DistinctCall, op: tap.TappedOperator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        begun = None
        differentiates = torch.is_grad_enabled()
        with self._attempt(op.label, call, op.random):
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
        with self._attempt(op.label, call):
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
        device = None if self._is_put_off(call) else self._watched(call, device_of(op, values))
        return None if device is None else Capture(op, values, device, self._sampler.chance)

    def _is_put_off(self, call: DistinctCall) -> bool:
        if os.getpid() != self._pid:
            if tap.handler and torch.utils.data.get_worker_info() is None:  # a loader of data is no loss
                why = "start it with `spawn` to have it watched"
                self._spool.forked().send(
                    Skipped(op="a forked process", unchecked=why, random=False, device="cpu")
                )
            tap.handler = None
            return True
        if tracing := tap.is_tracing():
            call.owed, call.checks = not call.sampled, call.checks - 1
        return tracing

    def _watched(self, call: DistinctCall, device: torch.device | None) -> torch.device | None:
        """The device, if its calls are checked."""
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
        return device

    def _run_region(self, region: Region, run: Callable[[Any], Any], inputs: Sequence[Any]) -> Any:
        capture = device = None
        if tap.handler is None or tap.is_inside_call():
            return run(inputs)
        try:
            call = self._sampler.choose(region, inputs, {})
        except Exception:
            self._count_unseen(region.name, "it has a tensor that is not dense")
            call = None
        if call is None:
            return run(inputs)
        with self._attempt(region.name, call):
            if not self._is_put_off(call) and (device := self._watched(call, region.device)):
                capture = RegionCapture(region, inputs, self._meanings)
                call.elements = max(call.elements, _RUNS_OF_A_REGION * capture.work)
            elif tap.is_tracing():
                self._count_unseen(
                    region.name, "it ran while it was being traced, or captured as a CUDA graph"
                )
        results = run(inputs)
        if capture and device:
            with self._attempt(region.name, call):
                self._send_region(region, capture, device, results)
        return results

    def _send_region(
        self, region: Region, capture: RegionCapture, device: torch.device, results: Any
    ) -> None:
        values = capture.after(results)
        checks = bool(values["outputs"] or values["written"])
        for why in capture.left_out:
            self._tell(f"a part of {region.name}" if checks else region.name, why)
        if checks:
            precision = torch_settings.precision(device, [each["op"] for each in values["calls"]])
            precision["flushes_subnormals"] = device.type != "cpu"  # as Triton's library of functions does
            self._spool.send(
                {
                    **values,
                    "region": region.name + of_rank(),
                    "backward": region.backward,
                    "device": str(device),
                    "precision": precision,
                    "options": changed_settings(device),
                }
            )

    def _count_unseen(self, name: str, why: str) -> None:
        self._unseen[name] += 1
        self._tell(name, why)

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
    def _attempt(self, name: str, call: DistinctCall, random: bool = False) -> Iterator[None]:
        began = time.perf_counter()
        try:
            with self._sending(), tap.unseen():
                yield
        except Exception as error:
            call.due = math.inf
            failure = f"it could not be copied: {type(error).__name__}: {error}".splitlines()[0]
            self._tell(name, str(error) if isinstance(error, Unchecked) else failure, random)
        self._sampler.charge(call, time.perf_counter() - began)

    def _tell(self, name: str, why: str, random: bool = False) -> None:
        if (name, why) not in self._told and os.getpid() == self._pid:
            self._told.add((name, why))
            with self._sending():
                self._spool.send(Skipped(op=name, unchecked=why, random=random, device=self._found))

    @contextlib.contextmanager
    def _sending(self) -> Iterator[None]:
        """Without the judge, or with a full disk, the program goes on unwatched."""
        try:
            yield
        except OSError:
            tap.handler = None
            self._spool.abandon()
