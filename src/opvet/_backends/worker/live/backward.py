"""The gradients that go into and out of one call, taken when the program's own backward pass gets there.

A device's backward kernels (cuDNN's, fused attention) have no counterpart on the CPU to be compared with. But
the part of the autograd graph that one forward call built has a meaning on any device.
"""

from __future__ import annotations

import contextlib
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from . import tap
from .capture import Capture, tensors_in
from .copies import Unchecked, values_of
from .messages import CallGradients

_MOST_STEPS = 512
_Port = tuple[int, int]  # a step of the graph by its id, and one of its incoming gradients


class Sources:
    """Where the gradients of a call's inputs go. Make it before the call changes their `grad_fn`."""

    def __init__(self, capture: Capture) -> None:
        self.first_step = torch.autograd._get_sequence_nr()
        self._inputs = [
            (place, each, each.grad_fn, each.output_nr)
            for place, each in enumerate(capture.tensors)
            if each.requires_grad
        ]
        # Saved-tensor hooks may be lossy, and a write into a view makes one step of all its base.
        hooked = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        in_view = any(capture.tensors[place]._is_view() for place in capture.written)
        self.usable = bool(self._inputs) and not hooked and not in_view

    def place_of(self, step: Any, number: int) -> int | None:
        for place, tensor, maker, output in self._inputs:
            if (
                getattr(step, "variable", None) is tensor
                if maker is None
                else (step is maker and number == output)
            ):
                return place
        return None


class Backward:
    """Collects the gradients of one call through hooks on its steps, the nodes of the autograd graph.

    Only those hooks refer to it, and it refers to no step, so it is freed with the graph.
    """

    def __init__(self, deliver: Callable[[CallGradients], None]) -> None:
        self._deliver = deliver
        self._seeds: dict[str, np.ndarray] = {}
        self._gradients: dict[str, list[np.ndarray]] = {}
        self._handed: dict[_Port, tuple[int, int] | None] = {}
        self._begun = self._over = False

    def attach(self, sources: Sources, results: Sequence[Any]) -> list[str]:
        """Hook the steps between `results` and `sources`. Gives their names; none if it cannot be done."""
        ends = {
            (id(each.grad_fn), each.output_nr): (place, each.grad_fn)
            for place, each in enumerate(results)
            if isinstance(each, torch.Tensor) and each.grad_fn is not None
        }
        steps: dict[int, Any] = {}
        inner: Counter[_Port] = Counter()
        pending = [step for _, step in ends.values()]
        while pending:
            step = pending.pop()
            if id(step) in steps:
                continue
            if (
                hasattr(step, "variable")
                or step._sequence_nr() < sources.first_step
                or len(steps) > _MOST_STEPS
            ):
                return []
            steps[id(step)] = step
            for following, number in step.next_functions:
                if following is not None and sources.place_of(following, number) is None:
                    inner[id(following), number] += 1
                    pending.append(following)
        if not ends.keys().isdisjoint(inner):  # one result is made from another
            return []
        self._handed = {port: None for port, count in inner.items() if count == 1}
        for key, step in steps.items():
            seeds = {number: place for (end, number), (place, _) in ends.items() if end == key}
            onward = [
                (sources.place_of(*edge) if edge[0] is not None else None, (id(edge[0]), edge[1]))
                for edge in step.next_functions
            ]
            step.register_prehook(partial(self._guarded, self._before, _digest(step)))
            step.register_hook(partial(self._guarded, self._after, key, seeds, onward))
        return [step.name() for step in steps.values()]

    def _guarded(self, hook: Callable[..., None], *args: Any) -> None:
        if not self._over:
            try:
                with tap.unseen():
                    if tap.is_tracing():
                        raise Unchecked
                    hook(*args)
            except Exception:  # the program's backward pass must go on
                self._over = True

    def _before(self, digest: int, _: Any) -> None:
        if _digest(torch._C._current_autograd_node()) != digest:
            raise Unchecked("what it saved was changed through `.data`")
        if not self._begun:
            self._begun = True
            torch.autograd.Variable._execution_engine.queue_callback(self._finish)

    def _after(
        self,
        key: int,
        seeds: dict[int, int],
        onward: Sequence[tuple[int | None, _Port]],
        outgoing: Sequence[Any],
        incoming: Sequence[Any],
    ) -> None:
        for number, gradient in enumerate(incoming):
            if gradient is not None and number in seeds:
                self._seeds[str(seeds[number])] = values_of(gradient)
            elif (key, number) in self._handed and self._handed[key, number] != _mark(gradient):
                raise Unchecked(
                    "a gradient joined from outside, as after a write into a result that is a view"
                )
        for gradient, (place, port) in zip(outgoing, onward):
            if gradient is not None and place is not None:
                self._gradients.setdefault(str(place), []).append(values_of(gradient))
            elif port in self._handed:
                self._handed[port] = _mark(gradient)

    def _finish(self) -> None:
        over, self._over = self._over, True
        if self._seeds and self._gradients and not over:
            self._deliver({"seeds": self._seeds, "gradients": self._gradients})
        self._seeds, self._gradients, self._deliver = {}, {}, lambda _: None


tap.hide_from_dynamo(Backward._guarded)
tap.hide_from_dynamo(Backward._finish)


def _mark(gradient: torch.Tensor | None) -> tuple[int, int] | None:
    return None if gradient is None else (gradient.data_ptr(), gradient._version)


def _digest(step: Any) -> int:
    """A checksum of the tensors that a step saved, except running statistics, which later calls update."""
    digest = 0
    for name in dir(step):
        if name.startswith("_saved_") and "running_" not in name:
            with contextlib.suppress(Unchecked):
                for tensor in tensors_in(getattr(step, name)):
                    digest = zlib.crc32(values_of(tensor).reshape(-1).view(np.uint8).data, digest)
    return digest
