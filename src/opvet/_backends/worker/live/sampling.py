"""Which calls are checked: each distinct one, and of the rest as many as are cheap enough."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

PLAIN = (torch.Tensor, torch.nn.Parameter)
LARGE = 1 << 24  # elements of a call that no toy program makes

# A program whose shapes never repeat, as in generation, has no end of distinct calls. Calls are of one
# kind if their extents lie between the same powers of two, and only a kind's first shapes are owed a check.
_OWED_SHAPES, _OWED_ELEMENTS = 4, 1 << 25
_LONGEST_GAP = 256  # repeats of a call between two samples, on average
_OWN_SHARE = 0.2  # of the time, for the program to copy samples out in; repeats alone get half of it
_OWN_OPENING, _OWN_SAVINGS = 1.0, 0.02  # seconds of that to begin with, and that can be saved up later
_REPEATS_SHARE, _SHAPES_SHARE = 0.05, 0.5  # of the time, for the judge to spend on one budget's samples
_SECONDS_A_CHECK, _SECONDS_AN_ELEMENT = 3e-3, 6e-8  # the judge's, roughly
_REPEATS_OPENING, _SHAPES_OPENING = 1.0, 8.0  # seconds in a budget to begin with
_MOST_CALLS = 200_000


@dataclass(eq=False)
class DistinctCall:
    """The record of all calls of one operator with the same dtypes, shapes, strides and attributes."""

    elements: int
    seen: int = 0
    due: float = 0  # the value of `seen` from which it is worth another check
    owed: bool = False  # it is checked next time, whatever that costs
    sampled: bool = False  # its latest check was not owed
    checks: int = 0
    misses: int = 0  # checks whose backward pass was waited for in vain


class Sampler:
    """Chooses the calls to check. With `every`, each distinct call is checked, and one in so many repeats."""

    def __init__(self, seed: int, every: int | None, has_room: Callable[[], bool]) -> None:
        self.chance = random.Random(seed)  # the program's own generators are not to be touched
        self.calls: dict[Any, DistinctCall] = {}
        self.kinds: dict[Any, tuple[int, int]] = {}  # shapes and elements so far
        self._every, self._has_room = every, has_room
        self._budgets: dict[tuple[bool, int], float] = {}  # the time at which each was, or will be, empty
        self._own_seconds, self._reckoned = _OWN_OPENING, time.perf_counter()

    def choose(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> DistinctCall | None:
        """The call's record if it is to be checked now. Raises for arguments that cannot be told apart."""
        key = (op, torch.is_grad_enabled(), *map(_exact, args))
        if kwargs:
            key += (*kwargs, *map(_exact, kwargs.values()))
        call = self.calls.get(key) or self._meet(key, op, [*args, *kwargs.values()])
        call.seen += 1
        if not call.owed:
            if call.seen < call.due:
                return None
            if not (self._every or self._afford(call)):
                call.due = call.seen + min(call.seen >> 2, _LONGEST_GAP // 8)  # asking takes time too
                return None
        call.sampled, call.owed = not call.owed, False
        call.checks += 1
        # The gap is random, or the same one of several like layers would be taken each time.
        gap = self._every or min(call.seen, _LONGEST_GAP) * self.chance.uniform(0.5, 1.5)
        call.due = call.seen + gap
        return call

    def charge(self, call: DistinctCall, seconds: float) -> None:
        """Count the time that a check has cost the program."""
        if call.sampled:
            self._own_seconds -= seconds if call.checks == 1 else 2 * seconds

    def end_allowance(self) -> None:
        """Stop allowing the extra time that a program gets at its start."""
        self._own_seconds = min(self._own_seconds, _OWN_SAVINGS)

    def _meet(self, key: Any, op: Any, values: Sequence[Any]) -> DistinctCall:
        # The stride of an axis of one element means nothing, yet follows the length of a sliced sequence.
        same = (*key[:2], *map(_without_idle_strides, key[2:]))
        if call := self.calls.get(same):
            return self._remember(key, call)
        call = self._remember(same, DistinctCall(elements(values)))
        kind = (op, torch.is_grad_enabled(), *map(_rough, values))
        shapes, size = self.kinds.get(kind, (0, 0))
        call.owed = shapes < _OWED_SHAPES and size < _OWED_ELEMENTS
        self.kinds[kind] = shapes + 1, size + call.elements
        return self._remember(key, call)

    def _remember(self, key: Any, call: DistinctCall) -> DistinctCall:
        if len(self.calls) < _MOST_CALLS:
            self.calls[key] = call
        return call

    def _afford(self, call: DistinctCall) -> bool:
        now, left, repeat = time.perf_counter(), self._own_seconds, call.checks > 0
        self._own_seconds = max(left, min(left + _OWN_SHARE * (now - self._reckoned), _OWN_SAVINGS))
        self._reckoned = now
        if self._own_seconds <= (_OWN_SAVINGS / 2 if repeat else 0):  # new shapes go first
            return False
        # Each size has its budget, or small calls would leave nothing for large ones.
        budget = repeat, max(call.elements.bit_length(), 15) // 4
        share, opening = (_REPEATS_SHARE, _REPEATS_OPENING) if repeat else (_SHAPES_SHARE, _SHAPES_OPENING)
        cost = _SECONDS_A_CHECK + _SECONDS_AN_ELEMENT * call.elements
        empty = self._budgets.setdefault(
            budget, now - (opening / share if call.elements < LARGE // 16 else 0)
        )
        empty = max(empty, now - 2 * max(opening, cost) / share) + cost / share
        if empty > now or ((repeat or call.elements >= LARGE // 16) and not self._has_room()):
            return False
        self._budgets[budget] = empty
        return True


def elements(value: Any) -> int:
    """How many elements the tensors in an argument have in all."""
    if isinstance(value, (list, tuple)):
        return sum(map(elements, value))
    return value.numel() if isinstance(value, torch.Tensor) else 0


def _exact(value: Any) -> Any:
    kind = type(value)
    if kind in PLAIN:
        offset = value.storage_offset() > 0
        return value.dtype, value.shape, value.stride(), offset, value.requires_grad, value.is_cpu
    if kind is list:
        return tuple(map(_exact, value))
    if kind is float:  # by its magnitude only: a learning rate is another number at every step
        return value > 0, value.is_integer(), math.frexp(value)[1]
    return kind if isinstance(value, (torch.Tensor, torch.Generator, complex)) else value


def _without_idle_strides(part: Any) -> Any:
    if type(part) is not tuple or len(part) < 3 or type(part[1]) is not torch.Size:
        return part
    dtype, shape, strides, *rest = part
    return dtype, shape, tuple(stride * (extent > 1) for extent, stride in zip(shape, strides)), *rest


def _rough(value: Any) -> Any:
    kind = type(value)
    if kind in PLAIN:
        extents = tuple(extent.bit_length() for extent in value.shape)
        return value.dtype, extents, value.is_contiguous(), value.requires_grad, value.is_cpu
    if kind is list:
        return len(value).bit_length(), tuple(dict.fromkeys(map(_rough, value)))
    if kind is int:
        return value < 0, value.bit_length()
    return kind if kind is float else _exact(value)
