"""A remedy for one place in a model: right across the finding's trigger if any is, else right there."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from .._backends.check import Checker, OutOfTime
from .._diagnose.finding import Finding
from .._diagnose.locate.parts import Parts
from .._dialects import dialect
from .._errors import InvalidProgram, NoReference
from .._judge import Verdict
from .._program import Program, Tensor, dtypes, edits, resize, roles
from .fresh import fresh_cases, is_valid
from .search import Remedy, Search, search

_ACROSS_CASES = 10
_ACROSS_SECONDS = 60.0
_SMALL = 1 << 16  # elements of a place that is cheap to try again and again
_PROPOSALS = 8
_OUT_OF_TIME = "out of time"


@dataclass(frozen=True)
class Treatment:
    search: Search
    general: bool  # whether the remedy also passed the finding, and fresh cases across its trigger

    @property
    def why_not(self) -> str:
        rejected = self.search.rejected
        if _OUT_OF_TIME in rejected:
            return "the search for a remedy ran out of time"
        return f"no remedy passed (tried: {'; '.join(rejected)})" if rejected else "no remedy fits it"


class Clinic:
    """Treats the places that meet one finding. What cured one is tried first on the next."""

    def __init__(
        self, checker: Checker, remedies: Sequence[Remedy], finding: Finding | None, seed: int
    ) -> None:
        self._checker, self._remedies, self._seed = checker, remedies, seed
        self._known: list[tuple[Remedy, bool]] = []
        self._across: list[Program] = []
        if finding and finding.trigger and not finding.program.earlier:
            fresh = fresh_cases(finding.program, finding.trigger.matches, _ACROSS_CASES, seed)
            self._across = [finding.program, *fresh]

    def treat(self, place: Program, seconds: float) -> Treatment:
        """`seconds` bounds the search. Raises OutOfTime if the command's own time has ended."""
        own = list(_variants(place, self._seed))
        for remedy, general in self._known:
            if (found := search(self._checker, [remedy], [place], own[:2])).cure:
                return Treatment(found, general)
        found, general = Search(None), bool(self._across)
        if general:
            found = self._search(place, own, self._across, min(_ACROSS_SECONDS, seconds / 2))
        if not found.cure:
            self._across, general = [], False  # it would fail again for the next place
            found = self._search(place, own, (), seconds)
        if found.cure:
            self._known.append((found.cure.remedy, general))
        return Treatment(found, general)

    def _search(
        self, place: Program, own: Sequence[Program], across: Sequence[Program], seconds: float
    ) -> Search:
        """A remedy that adds a faulty node is kept only if no other passes: a later round may fix that."""
        checker, deadline = self._checker, self._checker.deadline
        remedies, best, now = list(self._remedies), Search(None), time.monotonic()
        if deadline <= now:
            raise OutOfTime
        share = checker.deadline = now + min(seconds, (deadline - now) / 2)
        try:
            while (found := search(checker, remedies, [place], own, wherever=across)).cure:
                remedy = found.cure.remedy
                best = best if best.cure else found
                if self._adds_no_fault(remedy, place):
                    return found
                if remedy not in remedies:
                    break
                remedies.remove(remedy)
            return best if best.cure else found
        except OutOfTime:
            return best if best.cure else Search(None, {_OUT_OF_TIME: ""})
        finally:
            if checker.deadline == share:  # otherwise the run was cancelled meanwhile
                checker.deadline = deadline

    def _adds_no_fault(self, remedy: Remedy, place: Program) -> bool:
        """Whether one of each kind of its new nodes is right alone, as `verify` will ask."""
        after = remedy.rewrite(place, range(len(place.nodes)))
        assert after
        try:
            parts = Parts(dialect(after.dialect).trace(after))
        except (InvalidProgram, NoReference):
            return False
        kinds = {
            (node.op, *(tensor.dtype for tensor in parts.trace.operands[index].values())): index
            for index, node in enumerate(after.nodes)
            if node not in place.nodes
        }
        cases = [case for index in kinds.values() if (case := parts.case([index]))]
        verdicts = {outcome.verdict for outcome in self._checker.check_all(cases) if outcome}
        return verdicts.isdisjoint((Verdict.WRONG, Verdict.CRASH))


def _variants(place: Program, seed: int) -> Iterator[Program]:
    """The same nodes at other extents of each dynamic axis, and on other values of the same range."""
    random, small = np.random.default_rng(seed), place.elements <= _SMALL
    dynamic = {
        (tensor.shape[axis], axis): name for name, tensor in place.inputs.items() for axis in tensor.dynamic
    }
    for (extent, axis), name in dynamic.items():
        for other in (extent + 1, 1, 2 * extent + 3)[: 3 if small else 1]:
            proposals = islice(resize.resized(place, name, axis, other), _PROPOSALS)
            yield from islice((case for case in proposals if _same_model(case, place) and is_valid(case)), 1)
    settings = roles.setting_inputs(place)
    varying = {
        name: x for name, x in place.inputs.items() if not x.constant and name not in settings and x.size
    }
    for shuffle in (True, False, False)[: 3 if small else 1]:
        case = edits.with_inputs(place, {name: _redrawn(x, random, shuffle) for name, x in varying.items()})
        if is_valid(case):
            yield case


def _redrawn(tensor: Tensor, random: np.random.Generator, shuffle: bool) -> Tensor:
    """Its own values in another order, or new ones between each of them and another."""
    values = tensor.values.reshape(-1)
    drawn = random.permutation(values)
    if not shuffle and dtypes.is_float(tensor.dtype):
        near, far, share = dtypes.widen(values), dtypes.widen(drawn), random.random(values.size) ** 8
        with np.errstate(invalid="ignore"):
            drawn = dtypes.convert(
                np.where(np.isfinite(far - near), near + (far - near) * share, near), tensor.dtype
            )
    elif not shuffle and values.dtype.kind in "iu":
        drawn = random.integers(
            np.minimum(values, drawn), np.maximum(values, drawn), dtype=values.dtype, endpoint=True
        )
    return replace(tensor, data=drawn.reshape(tensor.shape))


def _same_model(case: Program, place: Program) -> bool:
    """Whether only what the model leaves dynamic has changed."""
    return [node.args for node in case.nodes] == [node.args for node in place.nodes] and all(
        not (tensor.constant and case.inputs[name] is not tensor)
        and all(
            axis in tensor.dynamic or case.inputs[name].shape[axis] == extent
            for axis, extent in enumerate(tensor.shape)
        )
        for name, tensor in place.inputs.items()
    )
