"""The faulty cases that have had no diagnosis: how they are reported meanwhile, and whose turn is next."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from .._judge import Symptom, Verdict
from .._program import Program
from .finding import Finding
from .identity import accounts_for
from .links import lent_trigger
from .signature import FailureSignature
from .spellings import kernel_of


@dataclass(frozen=True, eq=False)
class WaitingCase:
    """A faulty case that has not been diagnosed yet."""

    seen: Finding  # not shrunk; its id is shared by the waiting cases of the same operators and symptom
    history: Sequence[Program]
    again: bool = False  # shrinking it has led to another fault once already
    triaged: bool = False


def site(finding: Finding) -> Hashable:
    """Where a case fails: the kernels of its failing part and the symptom or, without triage, its id."""
    if (part := finding.part) is None:
        return finding.id
    signature = FailureSignature.of(part.outcome)
    return part.program.ops, signature.verdict, signature.symptom, signature.message


def _kin(finding: Finding) -> Hashable:
    """Equal for the cases that one trigger may take in: it can name all operators of a family."""
    return (*map(kernel_of, finding.part.program.ops), finding.verdict) if finding.part else finding.id


def evidence(finding: Finding) -> Hashable | None:
    """All that triage has learnt of a case. Cases for which it is equal count as one fault."""
    return finding.part and (site(finding), finding.part.cure)


def like(seen: Finding, diagnosed: Iterable[Finding]) -> list[Finding]:
    """The findings in other operators whose fault a case may share, as triage found the same cure for it."""
    if (part := seen.part) is None:
        return []
    return [
        each
        for each in diagnosed
        if each.part and each.part.cure == part.cure and accounts_for(each, part.outcome)
        if lent_trigger(each, part.program) or lent_trigger(each, seen.program)
    ]


def by_id(cases: Iterable[WaitingCase]) -> dict[str, list[Finding]]:
    """The cases of each provisional finding. Those of one operator are kept apart if triage tells them so."""
    groups: dict[str, list[Finding]] = {}
    first: dict[str, Hashable] = {}
    for seen in (case.seen for case in cases):
        name, own = seen.id, evidence(seen)
        if own and first.setdefault(name, own) != own:
            digest = hashlib.sha256(repr((name, own)).encode()).hexdigest()
            name = f"{name.rpartition('-')[0]}-{digest[:6]}"
        groups.setdefault(name, []).append(seen)
    return groups


def next_for_triage(cases: Sequence[WaitingCase]) -> WaitingCase | None:
    """A serious case before a minor one, and one of each operator before a second of any."""
    done = Counter(case.seen.id for case in cases if case.triaged)
    return min(
        (case for case in cases if not case.triaged),
        key=lambda case: (case.seen.verdict is Verdict.IMPRECISE, done[case.seen.id]),
        default=None,
    )


def most_urgent(
    cases: Sequence[WaitingCase],
    active: Collection[WaitingCase],
    diagnosed: Collection[Finding],
    turns: Mapping[Hashable, int],
) -> WaitingCase | None:
    """The smallest case of the site that most cases wait at, since its trigger settles most.

    A site that the report lists more than once comes before all others: only a diagnosis tells whether it
    has one fault or several. So does a case that is `like` a finding. Sites that have had `turns` count
    for less. So do exceptions, which a user sees without opvet, and cases whose cause is reported already.
    """
    sites = {case: site(case.seen) for case in cases}
    crowd, busy = Counter(_kin(case.seen) for case in cases), {_kin(case.seen) for case in active}
    causes = {finding.cause for finding in diagnosed} - {""}
    listed = Counter(at for at, _ in {(sites[case], evidence(case.seen)) for case in cases})
    listed.update({site(finding) for finding in diagnosed if finding.part})

    def turn(case: WaitingCase) -> tuple[object, ...]:
        seen, at = case.seen, sites[case]
        urgency = (
            (listed[at] + bool(like(seen, diagnosed))) ** 3
            * crowd[_kin(seen)] ** 0.5
            / (1 + turns.get(at, 0))
        )
        urgency /= 4 if seen.outcome.symptom is Symptom.THREW or seen.cause in causes else 1
        indirect = seen.part is not None and seen.part.program.ops != seen.program.ops
        size = indirect, len(seen.program.nodes), seen.program.elements
        return _kin(seen) in busy, seen.verdict is Verdict.IMPRECISE, -urgency, size

    return min(cases, key=turn, default=None)
