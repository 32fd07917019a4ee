"""The parts of a later call: one node of each kind, and all the rest only where something fails."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from ..._diagnose.finding import Finding
from ..._diagnose.locate import Locator, Site
from ..._diagnose.signature import FailureSignature
from ..._dialects import Model
from ..._judge import Outcome, Verdict
from ..._models import Recorded
from ..._program.cut import Trace
from ..._program.sequence import same_values
from ..._program.trigger import Trigger
from ..._session.session import Session
from .account import Account
from .served import ServedModel, sequence
from .whole import UNREPEATABLE, Whole

_ONLY_IN_THE_FILE = (
    "It shows in a later call ({label}), and only in the model's own Python code: its recording passes. "
    "So repro.py runs your file, and `opvet replay` does not show it."
)


def gravity(verdicts: Iterable[Verdict]) -> int:
    """2 if any is wrong or a crash, 1 if any is imprecise, and else 0."""
    return max((verdict.faulty * (1 + (verdict is not Verdict.IMPRECISE)) for verdict in verdicts), default=0)


class LaterFaults:
    """Locates the faults that later calls show, and hands them to the diagnosis queue."""

    def __init__(
        self,
        session: Session,
        on_site: Callable[[Site], None],
        first: Locator,
        trace: Callable[[Model], Trace],
        allowed: Collection[str],
    ) -> None:
        self.sites: list[tuple[Site, bool | None]] = []  # each with whether it reaches an output
        self._session, self._on_site, self._first, self._trace = session, on_site, first, trace
        self._allowed = allowed
        self._kinds = {first.parts.signature([index]) for index in first.alone}
        self._searches: dict[Model, Locator] = {}  # of the latest call only: a trace holds every operand
        self._reaches: bool | None = None
        self._ids = (f"later-call-{number}" for number in itertools.count(1))

    def begin(self, outcome: Outcome) -> None:
        """Start on another call, whose whole had this outcome."""
        self._searches.clear()
        self._reaches = outcome.verdict.faulty if outcome.verdict.judged else None

    def check_kinds(self, call: Model, every: bool) -> None:
        """Check `every` node, or else one of each kind that is new. Those already blamed are left out."""
        search = self._search(call)
        sites = (*self._first.sites, *(site for site, _ in self.sites))
        alone = (site for site in sites if len(site.nodes) == 1 and gravity([site.outcome.verdict]) == 2)
        blamed = {name for site in alone for name in site.nodes}
        kinds: dict[str, list[int]] = {}
        for index, node in enumerate(search.parts.nodes):
            if node.name not in blamed:
                kinds.setdefault(search.parts.signature([index]), []).append(index)
        groups = [indices for kind, indices in kinds.items() if every or kind not in self._kinds]
        self._kinds.update(kinds)
        search.check_nodes([index for indices in groups for index in indices[: None if every else 1]])
        failed = (group for group in groups if search.alone.get(group[0], Verdict.OK).faulty)
        search.check_nodes([index for indices in failed for index in indices])

    def shortfall(self, call: Model) -> str:
        """What is left unchecked of a call of the user's whose whole could not be judged."""
        search = self._search(call)
        whole = self._check_alone(call, search)
        self._search_all(whole, search)
        return Account(call, search, whole, (), self._allowed).shortfall

    def locate(self, call: Model, label: str, outcome: Outcome, served: ServedModel) -> Outcome:
        """Account for a call that failed. Gives its outcome, or an undecided one if the file is to blame."""
        grave, search = gravity([outcome.verdict]), self._search(call)
        if gravity(site.outcome.verdict for site in search.sites) >= grave:
            return outcome
        whole = self._check_alone(call, search)
        if whole.is_suspect:
            self._search_all(whole, search)
        if gravity([whole.outcome.verdict, *(site.outcome.verdict for site in search.sites)]) >= grave:
            return outcome
        reuses = self._session.checker.backend.reuses
        if not reuses and (grave < 2 or not whole.outcome.verdict.judged):
            return whole.outcome
        case = sequence(served.before(call), call) if reuses else call.program  # which fails only at times
        if reuses and isinstance(call, Recorded) and call.original:
            if gravity([(recorded := self._session.checker.check(case)).verdict]) < grave:
                return self._blame_the_file(call, label, outcome, served)
            outcome = recorded
        names = tuple(node.name for node in case.nodes)
        self._add(Site(frozenset(range(len(names))), names, case, outcome, ()))
        return outcome

    def relate(self) -> None:
        """After diagnosis: say which findings reach an output, and which nodes a sequence needs."""
        findings = self._session.finding_set
        for finding in findings.findings:
            if any(reaches and set(site.nodes) & set(finding.nodes) for site, reaches in self.sites):
                findings.amend(finding.id, reaches_output=True)
            if finding.nodes and any(
                site.program.earlier for site, _ in self.sites if site.nodes == finding.nodes
            ):
                findings.amend(finding.id, nodes=tuple(node.name for node in finding.program.nodes))

    def _blame_the_file(self, call: Model, label: str, outcome: Outcome, served: ServedModel) -> Outcome:
        """The recorded operators pass, so the fault is in how the backend treats the model's Python code."""
        if _may_be_rounding(served.calls[0], call, outcome):
            return Outcome(Verdict.UNDECIDED, UNREPEATABLE)
        if (found := served.fewest_calls(call, outcome)) is None:
            if outcome.verdict is not Verdict.IMPRECISE:
                self._session.incomplete = True
                self._session.shortfall = f"a later call ({label}) was wrong once, and could not be repeated"
            return Outcome(Verdict.UNDECIDED, UNREPEATABLE)
        earlier, outcome = found
        case = replace(call.program, earlier=tuple(each.program for each in earlier), same_model=True)
        finding = Finding(next(self._ids), case, outcome, Trigger.of(case), reaches_output=True)
        requests = tuple({**(each.original or {})} for each in (*earlier, call))
        self._session.adopt(
            replace(finding, own_calls=requests, notes=(_ONLY_IN_THE_FILE.format(label=label),))
        )
        return outcome

    def _check_alone(self, call: Model, search: Locator) -> Whole:
        whole = Whole(self._session, call, search)
        whole.check(self._allowed)
        return whole

    def _search_all(self, whole: Whole, search: Locator) -> None:
        searched = False
        try:
            search.check_nodes()
            if whole.is_suspect and not search.sites and self._session.checker.backend.fuses:
                search.check_cones()
                search.check_stretches()
            if whole.is_suspect:
                search.check_rest()
            searched = True
        finally:
            whole.settle(searched, next(self._ids))

    def _search(self, call: Model) -> Locator:
        if call not in self._searches:
            self._searches[call] = Locator(self._trace(call), self._session, self._add, self._first.narrowing)
        return self._searches[call]

    def _add(self, site: Site) -> None:
        self.sites.append((site, self._reaches))
        self._on_site(site)


def _may_be_rounding(first: Model, call: Model, outcome: Outcome) -> bool:
    """A tensor that a model keeps in a plain attribute carries the backend's rounding to the next call."""
    before = first.program.inputs
    carries = any(
        tensor.constant and not (name in before and same_values(tensor, before[name]))
        for name, tensor in call.program.inputs.items()
    )
    return carries and (outcome.verdict is Verdict.IMPRECISE or not FailureSignature.of(outcome).clear)
