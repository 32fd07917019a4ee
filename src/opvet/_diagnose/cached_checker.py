"""The checks of one diagnosis: cached, repeated for a flaky fault, and within its time."""

from __future__ import annotations

import contextlib
import hashlib
import math
import statistics
import time
from collections.abc import Hashable, Iterator
from weakref import WeakKeyDictionary

import numpy as np

from .._backends.check import Checker
from .._dialects import Evaluation, try_evaluate
from .._errors import InvalidProgram
from .._judge import Outcome, Symptom
from .._program import Program, Recipe, Tensor
from .budget import compiles_slowly
from .growth import foreseen

_SLOW_SECONDS = 0.1
_SMALL_ELEMENTS = 1 << 12
_KEPT_ELEMENTS = 1 << 17
_MOST_ELEMENTS = 1 << 24  # of one input or result, unless the case first seen has more
_MISS = 0.001  # the chance allowed that a flaky case passes every try
_MOST_TRIES = 60


class StageOver(Exception):
    """This stage of the diagnosis has used its share of the time."""


class CachedChecker:
    """A `Checker` for one diagnosis. It remembers outcomes, and raises StageOver once `until` has passed.

    If it is `steady`, it tells a slow backend by its kind and not by the clock, so load changes no finding.
    """

    def __init__(self, checker: Checker, steady: bool = False) -> None:
        self.checker = checker
        self._steady = steady
        self.until = math.inf  # when the current stage ends
        self.tries = 1
        self.fresh = False  # the fault shows only in a new process
        self._seconds: list[float] = []  # that each small new case took
        self._outcomes: dict[Hashable, Outcome | None] = {}
        self._sizes: dict[Hashable, int | None] = {}
        self._digests: WeakKeyDictionary[Tensor, Hashable] = WeakKeyDictionary()
        self._fatal = False
        self._room = _MOST_ELEMENTS
        self._input_room = math.inf  # until the size of the case first seen is known

    @property
    def slow(self) -> bool:
        """Whether checks are slow, so that few should be tried."""
        if self._steady:
            return self.fatal or compiles_slowly(self.checker.backend)
        return self.fatal or (len(self._seconds) > 2 and statistics.median(self._seconds) > _SLOW_SECONDS)

    @property
    def fatal(self) -> bool:
        """Whether a failing case costs a new process, and so far more than a passing one."""
        return self._fatal or self.fresh

    def expect_rate(self, rate: float) -> None:
        """From now on, a case passes only if it does so often enough for a fault this rare."""
        if 0 < rate < 1:
            self.tries = min(math.ceil(math.log(_MISS) / math.log(1 - rate)), _MOST_TRIES)
            self._outcomes.clear()

    def make_room(self, program: Program, outcome: Outcome) -> None:
        """Set the limit on the size of tensors, so that cases as large as this checked one can be tried."""
        size = _size(program, outcome.expected) or program.elements + foreseen(program)
        self._room = self._input_room = max(self._room, 2 * size)

    def restart(self) -> None:
        """Have the next case run in a new backend process."""
        self.mind_time()
        self.checker.restart()

    def mind_time(self) -> None:
        """Raise StageOver if the current stage has used its time."""
        if time.monotonic() > self.until:
            raise StageOver

    @contextlib.contextmanager
    def share_of_stage(self, share: float) -> Iterator[None]:
        """A block that may use only this share of the current stage's remaining time."""
        until, now = self.until, time.monotonic()
        self.until = now + (until - now) * share
        try:
            yield
        finally:
            self.until = until

    def once(self, program: Program) -> Outcome | None:
        """Run a Program once, without the cache. None if it is invalid."""
        self.mind_time()
        if self.fresh and self.checker.history:
            self.restart()
        try:
            outcome = self.checker.check(program, partly=True)
        except InvalidProgram:
            return None
        self._fatal |= outcome.symptom in (Symptom.DIED, Symptom.HUNG)
        return outcome

    def outcome(self, program: Program) -> Outcome | None:
        """The outcome of a Program, from the cache if it is there. None if the Program is invalid."""
        key = self.fingerprint(program)
        if key in self._outcomes:
            return self._outcomes[key]
        if self._ruled_out(key, program):
            return None
        for attempt in range(self.tries):
            started = time.monotonic()
            outcome = self.once(program)
            if outcome and not attempt and program.elements <= _SMALL_ELEMENTS:
                self._seconds.append(time.monotonic() - started)
            if outcome is None or outcome.verdict.faulty or not outcome.verdict.judged:
                break
        size = self._sizes[key] = _size(program, outcome.expected if outcome else None)
        if outcome is not None and not outcome.verdict.faulty:
            self._outcomes[key] = Outcome(outcome.verdict, outcome.reason)
        elif outcome is not None and (size or 0) <= _KEPT_ELEMENTS:
            self._outcomes[key] = outcome
        return outcome

    def known(self, program: Program) -> Outcome | None:
        """The cached outcome of a Program, if there is one. Nothing is run."""
        return self._outcomes.get(self.fingerprint(program))

    def size(self, program: Program) -> int | None:
        """The elements of inputs and results; None if the reference has no answer."""
        key = self.fingerprint(program)
        if not self._ruled_out(key, program) and key not in self._sizes:
            self.mind_time()
            self._sizes[key] = _size(program, try_evaluate(program))
        return self._sizes[key]

    def _ruled_out(self, key: Hashable, program: Program) -> bool:
        """Whether it is invalid or too large. Moving an axis can square the size of a result."""
        if key not in self._sizes and self._is_too_large(program):
            self._sizes[key] = None
        return self._sizes.get(key, 0) is None

    def _is_too_large(self, program: Program) -> bool:
        held = (tensor.size for tensor in program.inputs.values() if not tensor.repeat)
        return max(held, default=0) > self._input_room or foreseen(program) > self._room

    def valid(self, program: Program) -> bool:
        """Whether the reference accepts a Program, and it is small enough to try."""
        return self.size(program) is not None

    def fingerprint(self, program: Program) -> Hashable:
        """A key that is equal for equal Programs."""
        return (
            tuple((name, self._digest(tensor)) for name, tensor in program.inputs.items()),
            repr([(node.op, node.variant, node.args, node.outputs) for node in program.nodes]),
            program.outputs,
            (*program.opsets.items(), *program.options.items()),
            (*map(self.fingerprint, program.earlier), program.same_model),
        )

    def _digest(self, tensor: Tensor) -> Hashable:
        if tensor not in self._digests:
            data = tensor.data
            if isinstance(data, Recipe) or data.dtype.kind == "O":
                content: Hashable = repr(data if isinstance(data, Recipe) else data.tolist())
            else:
                content = hashlib.sha1(np.ascontiguousarray(data).view(np.uint8).data).digest()
            flags = (tensor.constant, tensor.requires_grad, tensor.dynamic, tensor.storage)
            self._digests[tensor] = (tensor.shape, tensor.dtype, tensor.layout, flags, content)
        return self._digests[tensor]


def _size(program: Program, expected: Evaluation | None) -> int | None:
    if expected is None:
        return None
    return program.elements + expected.elements
