"""The shrinker's state. Passes propose cases, and only this module accepts them."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from .._judge import Outcome, Verdict
from .._program import Layout, Program, Tensor, edits
from .._program.facts import layout_kinds
from .._program.trigger import Trigger
from .cached_checker import CachedChecker
from .causes import shown_cause
from .gradients import refitted
from .recurrence import mirrored
from .sequences import followed
from .signature import FailureSignature
from .simplicity import FEW_ELEMENTS, simplicity

_CURES_KEPT = 2


class Likeness(enum.Enum):
    """How closely a proposal's failure must match the last one."""

    VERDICT = enum.auto()  # other nodes give other results, so only the kind of failure can be compared
    KEPT = enum.auto()  # it shows nothing new
    WHOLE = enum.auto()  # and nothing less: plainer values must not hide a part of the fault


class Search:
    """Holds in `best` the simplest case so far that shows the fault."""

    def __init__(
        self, cached: CachedChecker, program: Program, outcome: Outcome, avoid: Sequence[Trigger] = ()
    ) -> None:
        self.cached = cached
        self.best = program
        self.outcome = outcome
        self.first = program  # the first failing case that had the nodes of `best`
        self.lenient = False  # whether a far smaller case may show other wrong values
        self.refused_smaller = False  # whether such a case was refused
        self._unlike: set[object] = set()  # proposals that fail in another way
        self._cures: list[Callable[[Program], Iterable[Program]]] = []
        self._avoid = avoid  # the triggers of other faults
        self._signature = FailureSignature.of(outcome)
        self._cause = shown_cause(program, outcome)
        self._simplicity = simplicity(program)

    def attempt(self, candidate: Program | None, likeness: Likeness = Likeness.KEPT) -> bool:
        """Make a proposal the best case, if it is simpler and fails in the same way."""
        if candidate is None:
            return False
        candidate = self._completed(candidate)
        order = simplicity(candidate)
        if order >= self._simplicity or any(trigger.matches(candidate) for trigger in self._avoid):
            return False
        question = self.cached.fingerprint(candidate), likeness, self.lenient
        outcome = None if question in self._unlike else self.cached.outcome(candidate)
        if outcome is None or not outcome.verdict.faulty:
            return False
        signature = FailureSignature.of(outcome)
        if not self._accepts(candidate, signature, likeness):
            self._unlike.add(question)
            self.refused_smaller |= self._is_far_smaller(candidate) and self._signature.resembles(signature)
            return False
        if self._cause and shown_cause(candidate, outcome) != self._cause:
            self._unlike.add(question)
            return False
        if len(candidate.nodes) != len(self.best.nodes):
            self.first = candidate
            self._cures.clear()
        self.best, self.outcome, self._signature, self._simplicity = candidate, outcome, signature, order
        return True

    def attempt_any(self, candidates: Iterable[Program | None], likeness: Likeness = Likeness.KEPT) -> bool:
        """Attempt each proposal until one is accepted."""
        return any(self.attempt(candidate, likeness) for candidate in candidates)

    def attempt_cure(self, edit: Callable[[Program], Iterable[Program]]) -> None:
        """Attempt an edit that removes a feature. If the case then passes, note that the fault needs it."""
        for candidate in edit(self.best):
            if self.attempt(candidate):
                return
            known = self.cached.known(self._completed(candidate))
            if known is not None and known.verdict is Verdict.OK:
                self._cures.append(edit)
                return

    def _is_still_cured(self, candidate: Program) -> bool:
        """Whether the noted edits still make this case pass. If not, its new values show another fault."""
        for edit in self._cures[: 1 if self.cached.slow else _CURES_KEPT]:
            cured = next(filter(self.valid, edit(candidate)), None)
            if cured and (outcome := self.cached.outcome(self._completed(cured))) and outcome.verdict.faulty:
                return False
        return True

    def valid(self, candidate: Program) -> bool:
        return self.cached.valid(self._completed(candidate))

    def descend(self, rungs: Sequence[int], reaches: Callable[[int], bool]) -> None:
        """Find, with few checks, the lowest of these ascending numbers for which `reaches` succeeds."""
        if self.cached.fatal:  # passing cases are the cheap ones: climb until one fails
            any(map(reaches, rungs))
        else:
            self.bisect(rungs, reaches)

    @staticmethod
    def bisect(rungs: Sequence[int], reaches: Callable[[int], bool]) -> None:
        low, high = 0, len(rungs)
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if reaches(rungs[middle]) else (middle + 1, high)

    def _completed(self, candidate: Program) -> Program:
        best, unchanged = (
            self.best,
            candidate.inputs is self.best.inputs and candidate.nodes is self.best.nodes,
        )
        if candidate.same_model and unchanged and candidate.outputs is best.outputs:
            return candidate  # the proposal is about its earlier calls
        candidate = refitted(_without_idle_strides(candidate, best))
        if not candidate.earlier:
            return candidate
        if candidate.same_model:
            return replace(candidate, earlier=tuple(followed(call, best, candidate) for call in best.earlier))
        return replace(
            candidate, earlier=tuple(mirrored(earlier, self.best, candidate) for earlier in candidate.earlier)
        )

    def _is_far_smaller(self, candidate: Program) -> bool:
        return self.best.elements > max(FEW_ELEMENTS, 2 * candidate.elements - 1)

    def _accepts(self, candidate: Program, signature: FailureSignature, likeness: Likeness) -> bool:
        known = self._signature
        if likeness is Likeness.VERDICT and not known.message:
            # Fewer nodes are allowed less error, so what was imprecise among many may be plainly wrong.
            return signature.verdict is known.verdict or (known.verdict, signature.verdict) == (
                Verdict.IMPRECISE,
                Verdict.WRONG,
            )
        if self.lenient and self._is_far_smaller(candidate):
            return known.resembles(signature)
        if likeness is not Likeness.WHOLE:
            return known.is_kept_by(signature)
        return (
            known.is_kept_by(signature) and signature.signs == known.signs and self._is_still_cured(candidate)
        )


def _without_idle_strides(candidate: Program, best: Program) -> Program:
    """Make an input contiguous once its strides move no element, as on axes of extent 1.

    A kernel may still choose its path by such strides, but no trigger could say that it does.
    """

    def is_idle(tensor: Tensor | None) -> bool:
        return (
            tensor is not None
            and not tensor.layout.plain
            and not tensor.layout.block
            and not layout_kinds(tensor)
        )

    plain = {
        name: replace(tensor, data=tensor.values, layout=Layout())
        for name, tensor in candidate.inputs.items()
        if is_idle(tensor) and not is_idle(best.inputs.get(name))
    }
    return edits.with_inputs(candidate, plain) if plain else candidate
