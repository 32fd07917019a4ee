"""Finding a remedy for a site, which is a group of nodes that fails in a user's model.

A remedy that is right wherever the finding's trigger holds, and on the other kinds of values that the site
got right, is preferred to one that fixes only the site.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from .._backends.check import Checker, OutOfTime
from .._diagnose.finding import Finding
from .._dialects import try_evaluate
from .._judge import Verdict
from .._program import Program, Recipe, Tensor, dtypes, edits, resize, roles
from .._program.recipes import value_classes
from .blame import NodeChecker
from .fresh import fresh_cases, is_valid
from .search import Accepted, Remedy, SearchResult, cases_passed, search

_ACROSS_CASES = 10
_ACROSS_SECONDS = 60.0
_ACROSS_TRIES = 24  # for a better remedy than one that has passed
_TRIES = 200
_SMALL = 1 << 16  # elements of a site that is cheap to try again and again
_PROPOSALS = 8


@dataclass(frozen=True)
class SiteRemedy:
    """The result of the search for one site."""

    search: SearchResult
    general: bool  # whether the remedy also passed the finding, and fresh cases across its trigger

    @property
    def why_not(self) -> str:
        """Why no remedy was found, for the summary."""
        rejected = self.search.rejected
        if self.search.out_of_time:
            return "the search for a remedy ran out of time"
        return f"no remedy passed (tried: {'; '.join(rejected)})" if rejected else "no remedy fits it"


class SiteSearch:
    """Finds remedies for the sites of one finding. A remedy that fixed one is tried first on the next."""

    def __init__(
        self, checker: Checker, remedies: Sequence[Remedy], finding: Finding | None, seed: int
    ) -> None:
        self._checker, self._remedies, self._seed = checker, remedies, seed
        self._nodes = NodeChecker(checker)
        self._known: list[tuple[Remedy, bool]] = []
        self._across: list[Program] = []
        if finding and finding.trigger and not finding.program.earlier:
            fresh = fresh_cases(finding.program, finding.trigger.matches, _ACROSS_CASES, seed)
            self._across = [finding.program, *fresh]

    def find(self, site: Program, seconds: float) -> SiteRemedy:
        """Search for at most `seconds`. Raises OutOfTime if the command's own time has ended."""
        own = list(_variants(site, self._seed))
        for remedy, general in self._known:
            if (found := search(self._checker, [remedy], [site], own[:2], tries=1)).accepted:
                return SiteRemedy(found, general)
        found, general = self._search(site, own, seconds), False
        if accepted := found.accepted:
            # A remedy must not spoil what was right. Those cases are the last to be given up.
            sound = [case for case in _other_values(site, self._seed) if self._passes(case)]
            for further in ([*self._across, *sound], sound)[not self._across :]:
                limit = min(_ACROSS_SECONDS, seconds / 2)
                better = self._search(site, own, limit, further, accepted) if further else found
                if better.accepted:
                    found, general = better, bool(self._across)
                    break
                self._across = []  # it would fail again for the next site
        if found.accepted:
            self._known.append((found.accepted.remedy, general))
        return SiteRemedy(found, general)

    def _passes(self, case: Program) -> bool:
        with self._checker.impatient(True):
            return self._checker.check(case).verdict is Verdict.OK

    def _search(
        self,
        site: Program,
        own: Sequence[Program],
        seconds: float,
        further: Sequence[Program] = (),
        passed: Accepted | None = None,
    ) -> SearchResult:
        """A remedy that has `passed` without the `further` cases is tried first."""
        checker, deadline, now = self._checker, self._checker.deadline, time.monotonic()
        if deadline <= now:
            raise OutOfTime
        share = checker.deadline = now + min(seconds, (deadline - now) / 2)
        try:
            if passed is None:
                return search(checker, self._remedies, [site], own, nodes=self._nodes, tries=_TRIES)
            if (more := cases_passed(checker, passed.remedy, further)) is not None:
                return SearchResult(replace(passed, cases=passed.cases + more))
            others = [remedy for remedy in self._remedies if remedy is not passed.remedy]
            remedies = [replace(passed.remedy, rank=0), *others]
            return search(
                checker, remedies, [site], own, optional=further, nodes=self._nodes, tries=_ACROSS_TRIES
            )
        except OutOfTime:
            return SearchResult(None, out_of_time=True)
        finally:
            if checker.deadline == share:  # otherwise the run was cancelled meanwhile
                checker.deadline = deadline


def _other_values(site: Program, seed: int) -> Iterator[Program]:
    """The same nodes on ordinary values, and on the unusual kinds that are likeliest to meet a fault."""
    varying = {
        name: x for name in roles.data_inputs(site) if not (x := site.inputs[name]).constant and x.size
    }
    for kind in range(4 if site.elements <= _SMALL else 1) if varying else ():
        changed = {}
        for place, (name, x) in enumerate(varying.items()):
            recipes = [Recipe("normal"), *value_classes(x.dtype).values()]
            changed[name] = edits.with_values(x, replace(recipes[kind % len(recipes)], seed=seed + place))
        if is_valid(case := edits.with_inputs(site, changed)):
            yield case


def _variants(site: Program, seed: int) -> Iterator[Program]:
    """The same nodes at other extents of each dynamic axis, and on other values of the same range."""
    random, small = np.random.default_rng(seed), site.elements <= _SMALL
    dynamic = {
        (tensor.shape[axis], axis): name for name, tensor in site.inputs.items() for axis in tensor.dynamic
    }
    for (extent, axis), name in dynamic.items():
        for other in (extent + 1, 1, 2 * extent + 3)[: 3 if small else 1]:
            proposals = islice(resize.resized(site, name, axis, other), _PROPOSALS)
            yield from islice((case for case in proposals if _same_model(case, site) and is_valid(case)), 1)
    settings = roles.setting_inputs(site)
    varying = {
        name: x for name, x in site.inputs.items() if not x.constant and name not in settings and x.size
    }
    bits = min(_integer_bits(site), 64)
    indices = roles.index_inputs(site)  # these are only shuffled, so that distinct ones stay distinct
    for shuffle in (True, False, False)[: 3 if small else 1]:
        case = edits.with_inputs(
            site, {name: _redrawn(x, random, shuffle or name in indices) for name, x in varying.items()}
        )
        if _integer_bits(case) <= bits:
            yield case


def _integer_bits(case: Program) -> float:
    """The bits that the integer results need: 32, which is all that some runtimes have, or 64."""
    results = try_evaluate(case)
    if results is None:
        return math.inf
    integers = (value.data for value in results.values.values() if dtypes.is_integer(value.dtype))
    return 64 if any((np.abs(values.astype(np.float64)) >= 2**31).any() for values in integers) else 32


def _redrawn(tensor: Tensor, random: np.random.Generator, shuffle: bool) -> Tensor:
    """The tensor with its values shuffled, or with each moved some way towards another of them."""
    values = tensor.values.reshape(-1)
    drawn = random.permutation(values)
    if not shuffle and dtypes.is_float(tensor.dtype):
        near, far, share = dtypes.widen(values), dtypes.widen(drawn), random.random(values.size) ** 8
        with np.errstate(invalid="ignore"):
            between = np.where(np.isfinite(far - near), near + (far - near) * share, near)
        drawn = dtypes.convert(between, tensor.dtype)
    elif not shuffle and values.dtype.kind in "iu":
        low, high = np.minimum(values, drawn), np.maximum(values, drawn)
        drawn = random.integers(low, high, dtype=values.dtype, endpoint=True)
    return replace(tensor, data=drawn.reshape(tensor.shape))


def _same_model(case: Program, site: Program) -> bool:
    """Whether a case differs from the site only in extents that the model leaves dynamic."""
    return [node.args for node in case.nodes] == [node.args for node in site.nodes] and all(
        not (tensor.constant and case.inputs[name] is not tensor)
        and all(
            axis in tensor.dynamic or case.inputs[name].shape[axis] == extent
            for axis, extent in enumerate(tensor.shape)
        )
        for name, tensor in site.inputs.items()
    )
