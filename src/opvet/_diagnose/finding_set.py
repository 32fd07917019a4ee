"""The faulty cases of a run, and the findings that they turn out to be."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from .._backends.check import Checker
from .._dialects import Tag, has_tag
from .._judge import Outcome, Verdict
from .._program import Program
from .._program.trigger import Trigger
from .causes import shown_cause
from .finding import Finding, Part, Topic
from .grouping import Links
from .identity import accounts_for, apart_from, identify, merged, sole_operator, unlike
from .links import lent_trigger, share_a_core
from .matching import meets, spoils, widened
from .triage import is_quick
from .waiting import (
    WaitingCase,
    by_id,
    like,
    most_urgent,
    next_for_triage,
    provisional,
    site,
    untriaged_findings,
)

_MOST_LIKE = 3
_TRIES_WITHIN_LOOSE = 3  # diagnoses of a site, before a loose trigger takes in its further cases


class FindingSet:
    """Groups faulty cases into findings, one for each fault. A `DiagnosisQueue` diagnoses those that wait.

    Any thread may use it. `on_change` is called, with no lock held, after `findings` has changed.
    """

    def __init__(self, on_change: Callable[[], None] = lambda: None, on_host: bool = False) -> None:
        self._on_host = on_host  # the backend runs the same CPU kernels as this process
        self.avoided: Sequence[Trigger] = ()  # of known failures, which shrinking must stay clear of
        self.too_wide: set[str] = set()  # ids of the findings for whose triggers no case may be skipped
        self.on_change = on_change
        self._lock = threading.RLock()
        self._diagnosed: dict[str, Finding] = {}
        self._links = Links(on_host)
        self._waiting: list[WaitingCase] = []
        self._active: list[WaitingCase] = []
        self._amended: dict[str, dict[str, Any]] = {}  # fields for findings that still wait
        self._renamed: dict[str, str] = {}
        self._turns: Counter[Hashable] = Counter()  # diagnoses, by `site`
        self._sites: dict[str, Hashable] = {}  # of the last case of each id that had triage
        self._of_model = False  # the cases are parts of a user's model

    def add(
        self, program: Program, outcome: Outcome, nodes: Sequence[str] = (), history: Sequence[Program] = ()
    ) -> None:
        """File a faulty case. `history` is `checker.history`: what the backend's process ran up to it."""
        seen = Finding(
            identify(program, outcome, None),
            program,
            outcome,
            nodes=tuple(nodes),
            first_seen=program,
            first_mismatch=outcome.mismatch,
            also_seen=unlike([program]),
            cause=shown_cause(program, outcome),
        )
        case = WaitingCase(seen, tuple(history), triaged=not is_quick(seen))
        with self._lock:
            self._of_model |= bool(nodes)
            if not self._join(case, through_leaves=not nodes):
                self._waiting.append(case)
        self.on_change()

    def covering(self, program: Program) -> Finding | None:
        """The finding whose trigger a Program meets, so that a sweep may skip the Program.

        Loose triggers and `imprecise` findings do not count, since they could hide another fault.
        """
        with self._lock:
            findings = [each for each in self._diagnosed.values() if each.id not in self.too_wide]
        serious = (finding for finding in findings if finding.verdict is not Verdict.IMPRECISE)
        return next((each for each in serious if each.trigger and meets(each.trigger.firm, program)), None)

    @property
    def pending(self) -> int:
        """How many cases wait for diagnosis."""
        return len(self._waiting)

    @property
    def pending_serious(self) -> int:
        """How many of those are `wrong` or `crash`. They are taken first."""
        with self._lock:
            return sum(case.seen.verdict is not Verdict.IMPRECISE for case in self._waiting)

    @property
    def findings(self) -> list[Finding]:
        """All findings and their variants. `grouping.groups` puts those of one fault together.

        Cases that still wait give one unshrunk finding for each operator, symptom and failing part.
        Those that fail as a diagnosed finding does, at the same nodes of a model, count as its cases.
        For a model, a fault is left out if shrinking came upon it and no node of the model meets it.
        """
        with self._lock:
            found = {name: each for name, each in self._diagnosed.items() if each.cases or not self._of_model}
            rest = []
            for case in (*self._active, *self._waiting):
                if name := next((name for name in found if _at_its_nodes(case.seen, found[name])), None):
                    found[name] = replace(found[name], cases=found[name].cases + case.seen.cases)
                else:
                    rest.append(case)
            for name, group in by_id(rest).items():
                found[name] = replace(
                    provisional(name, group, found.get(name)), **self._amended.get(name, {})
                )
            return self._links.grouped(list(found.values()))

    @property
    def waiting(self) -> list[Program]:
        """The cases that wait for diagnosis."""
        with self._lock:
            return [case.seen.program for case in self._waiting]

    def retriage(self, program: Program, part: Part, cause: str) -> None:
        """Use the triage of an earlier run, if this case waits."""
        with self._lock:
            if case := next((case for case in self._waiting if case.seen.program is program), None):
                self._waiting.remove(case)
                self._wait_again(case, part, cause)

    def refile(self, program: Program, finding: Finding) -> None:
        """Use the diagnosis of an earlier run for a case that waits."""
        with self._lock:
            case = next(case for case in self._waiting if case.seen.program is program)
            self._begin(case)
            self._merge(case, replace(finding, first_seen=program))

    def amend(self, id: str, **fields: Any) -> None:
        """Set fields of a finding, also by an id that it had before it was diagnosed or merged."""
        with self._lock:
            while id not in self._diagnosed and id in self._renamed and not self._waits(id):
                id = self._renamed[id]
            if id in self._diagnosed:
                self._diagnosed[id] = replace(self._diagnosed[id], **fields)
            else:
                self._amended.setdefault(id, {}).update(fields)
        self.on_change()

    def settle_doubts(self, checker: Checker) -> bool:
        """Run the checks that decide whether pending cases need a diagnosis. False if none needs such checks.

        Only a run with known failures has such cases.
        """
        return False

    @property
    def awaits_triage(self) -> bool:
        with self._lock:
            return not all(case.triaged for case in self._waiting)

    @property
    def lists_untriaged(self) -> bool:
        """Whether a finding of the report consists of cases that have had no triage."""
        with self._lock:
            return bool(untriaged_findings(self._waiting))

    def take_for_triage(self) -> WaitingCase | None:
        """Take out a case that has had no triage. `put_back` must follow."""
        with self._lock:
            if case := next_for_triage(self._waiting):
                self._waiting.remove(case)
                self._active.append(case)
            return case

    def put_back(self, case: WaitingCase, triaged: Finding) -> None:
        """The case joins the finding that accounts for its failing part, or else waits for its diagnosis."""
        with self._lock:
            self._active.remove(case)
            noted = replace(case, seen=replace(case.seen, notes=triaged.notes))
            self._wait_again(noted, triaged.part, triaged.cause)
        self.on_change()

    def take(self) -> WaitingCase | None:
        """Take out the most urgent case for diagnosis. `file` must follow."""
        with self._lock:
            if case := most_urgent(self._waiting, self._active, self._diagnosed.values(), self._turns):
                self._begin(case)
            return case

    def is_shared(self, case: WaitingCase) -> bool:
        """Whether the failing part of this case fails in other operators too, so that it is the finding."""
        seen = case.seen
        if seen.part is None or has_tag(seen.part.program, Tag.BACKWARD):  # such a kernel cannot be varied
            return False
        with self._lock:
            others = [*(each.seen for each in self._waiting), *self._diagnosed.values()]
            if any(lent_trigger(each, seen.part.program) for each in like(seen, self._diagnosed.values())):
                return True
        return any(each.program.ops != seen.program.ops and site(each) == site(seen) for each in others)

    def like(self, case: WaitingCase) -> list[Finding]:
        """A few findings in other operators whose fault this case may share, without their other cases."""
        with self._lock:
            found = like(case.seen, self._diagnosed.values())[:_MOST_LIKE]
        return [
            replace(each, first_seen=None, first_mismatch=None, also_seen=(), part=None) for each in found
        ]

    def to_avoid(self, case: WaitingCase) -> list[Trigger]:
        """The triggers of other faults, which the shrinking of this case must stay clear of."""
        with self._lock:
            others = [finding.trigger for finding in self._diagnosed.values() if finding.trigger]
        return [trigger for trigger in (*others, *self.avoided) if not meets(trigger, case.seen.program)]

    def cures_to_try(self, case: WaitingCase) -> list[Mapping[str, str]]:
        """For a graph of a model: the switches that cure like failures of graphs of the same operators."""
        seen = case.seen
        with self._lock:
            cures = [
                each.switch
                for each in self._diagnosed.values()
                if each.switch and seen.nodes and share_a_core(each.program, seen.program)
                if accounts_for(each, seen.outcome)
            ]
        return [cure for place, cure in enumerate(cures) if cure not in cures[:place]]

    def file(self, case: WaitingCase, finding: Finding) -> None:
        """Add the diagnosis of a case that was taken."""
        self._merge(case, finding)
        self.on_change()

    def _waits(self, id: str) -> bool:
        return any(case.seen.id == id for case in (*self._waiting, *self._active))

    def _begin(self, case: WaitingCase) -> None:
        self._waiting.remove(case)
        self._active.append(case)
        self._turns[site(case.seen)] += 1

    def _wait_again(self, case: WaitingCase, part: Part | None, cause: str) -> None:
        case = case.after_triage(part, cause)
        self._sites[case.seen.id] = site(case.seen)
        if not self._join(case, through_leaves=True):
            self._waiting.append(case)

    def _likely_site(self, seen: Finding) -> Hashable:
        return site(seen) if seen.part else self._sites.get(seen.id, seen.id)

    def _join(self, case: WaitingCase, through_leaves: bool, among: Collection[str] | None = None) -> bool:
        """Count a case for the finding that accounts for it, if there is one `among` these ids."""
        seen = case.seen
        trusts_loose = self._turns[self._likely_site(seen)] >= _TRIES_WITHIN_LOOSE
        for name in self._diagnosed if among is None else among:
            finding = self._diagnosed[name]
            if seen.cause and finding.cause and seen.cause != finding.cause:
                continue
            if _is_case_of(seen, finding, through_leaves, trusts_loose) or (
                through_leaves and not seen.part and spoils(finding, seen.program, self._on_host)
            ):
                self._diagnosed[name] = _with_case(finding, seen)
                return True
        return False

    def _merge(self, case: WaitingCase, finding: Finding) -> None:
        seen = case.seen
        with self._lock:
            self._active.remove(case)
            covered = (meets(finding.trigger, each, True) for each in _forms(seen, finding))
            if finding.trigger and not finding.program.earlier and not any(covered):
                finding = self._split(case, finding)
            else:
                finding = replace(finding, **self._amended.get(seen.id, {}))
            if other := self._diagnosed.get(finding.id):
                finding = apart_from(finding, other)
            names = {finding.id}
            while other := self._same_as(finding):
                del self._diagnosed[other.id]
                finding = merged(other, finding)
                names.add(other.id)
            self._links.add(finding, self._diagnosed.values())
            self._diagnosed[finding.id] = finding
            self._renamed.update(dict.fromkeys({seen.id, *names} - {finding.id}, finding.id))
            self._renamed.pop(finding.id, None)
            # The other findings have been asked before, but a loose one may take in this site from now on.
            self._waiting = [
                other
                for other in self._waiting
                if not self._join(
                    other, True, None if self._likely_site(other.seen) == site(seen) else [finding.id]
                )
            ]

    def _same_as(self, finding: Finding) -> Finding | None:
        for other in self._diagnosed.values():
            stale = (
                other.program.earlier
                and Topic.NOT_AGAIN in finding.topics
                and other.program.ops == finding.program.ops
            )
            if stale or other.id == finding.id:
                return other
        return None

    def _split(self, case: WaitingCase, finding: Finding) -> Finding:
        """The trigger does not cover the case first seen, so shrinking may have reached a second fault.

        The case then waits again, to be shrunk while it stays clear of that trigger.
        """
        if not case.again:
            self._waiting.append(replace(case, again=True))
            return replace(finding, cases=0, nodes=())
        for program in _forms(case.seen, finding):
            if finding.trigger and (wider := widened(finding.trigger, program)):
                return replace(finding, trigger=wider)
        return finding.with_note(
            "The case first seen lies outside this trigger, so the fault reaches further than it says."
        )


def _is_case_of(seen: Finding, finding: Finding, through_leaves: bool, trusts_loose: bool) -> bool:
    """Whether a case, or the part of it that fails alone, meets a finding's trigger and fails in its way."""
    trigger = finding.trigger
    if trigger and not (trusts_loose or Topic.BRIEF in finding.topics):
        trigger = trigger.firm
    forms: list[Part | Finding] = [seen.part] if seen.part else []
    # A graph may meet one trigger and fail of another fault, which its failing part tells.
    if not seen.part or sole_operator(seen.program) or site(finding) == site(seen):
        forms.append(seen)
    return any(
        accounts_for(finding, each.outcome) and meets(trigger, each.program, through_leaves) for each in forms
    )


def _with_case(finding: Finding, seen: Finding) -> Finding:
    return replace(
        finding,
        cases=finding.cases + seen.cases,
        nodes=tuple(dict.fromkeys((*finding.nodes, *seen.nodes))),
        met_in=tuple(sorted({*finding.met_in, *sole_operator(seen.program)})),
        also_seen=unlike([*finding.also_seen, seen.program]),
    )


def _forms(seen: Finding, finding: Finding) -> list[Program]:
    """The case first seen and, if that is known, the part of it that fails alone."""
    return [seen.program, finding.part.program] if finding.part else [seen.program]


def _at_its_nodes(seen: Finding, finding: Finding) -> bool:
    """Whether a case fails as a finding does, at nodes of the model that the finding names."""
    kinds = {(each.program.ops, each.verdict, each.outcome.symptom, each.stage) for each in (seen, finding)}
    return len(kinds) == 1 and bool(seen.nodes) and set(seen.nodes) <= set(finding.nodes)
