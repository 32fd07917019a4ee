"""The faulty cases that have had no diagnosis: how they are reported meanwhile, and whose turn is next."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from .._judge import Symptom, Verdict
from .._program import Program
from .causes import OF_OUT, UPDATES_A_COPY, has_strided_out
from .control import is_float32
from .finding import Cure, Finding, Part, Triage
from .identity import accounts_for, identify
from .links import lent_trigger
from .signature import FailureSignature
from .spellings import kernel_of

_SMALL = 1 << 16  # elements up to which the size of a case adds little to the time of its diagnosis


@dataclass(frozen=True, eq=False)
class WaitingCase:
    """A faulty case that has not been diagnosed yet."""

    seen: Finding  # not shrunk; its id is shared by the waiting cases of the same operators and symptom
    history: Sequence[Program]
    again: bool = False  # shrinking it has led to another fault once already
    triaged: bool = False
    alone: Program | None = None  # the case without its earlier calls, if triage saw that fail

    @property
    def listed(self) -> Finding:
        """As the report shows it."""
        return replace(self.seen, program=self.alone) if self.alone else self.seen

    def after_triage(self, part: Part | None, cause: str) -> WaitingCase:
        """`part` is None if triage was cut short."""
        triage = Triage(part.program.ops, part.cure) if part else None
        seen, alone = replace(self.seen, part=part, triage=triage, cause=cause), None
        if part and part.stateless:
            alone = seen.program.without_earlier()
            seen = replace(seen, id=identify(alone, seen.outcome, None))
        return replace(self, seen=seen, triaged=True, alone=alone)


def site(finding: Finding) -> Hashable:
    """Where a case fails: the kernels of its failing part and the symptom or, without triage, its id."""
    if (part := finding.part) is None:
        return finding.id
    signature = FailureSignature.of(part.outcome)
    return _kernels(part), signature.verdict, signature.symptom, signature.message


def _kernels(part: Part) -> tuple[str, ...]:
    """An operator in place counts as the plain one."""
    return tuple(op.rstrip("_") for op in part.program.ops)


def _kin(finding: Finding) -> Hashable:
    """Equal for the cases that one trigger may take in: it can name all operators of a family."""
    return (*map(kernel_of, finding.part.program.ops), finding.verdict) if finding.part else finding.id


def evidence(finding: Finding) -> Hashable | None:
    """All that triage has learnt of a case. Cases for which it is equal count as one fault."""
    return finding.part and (site(finding), finding.part.cure)


def evidence_of_fault(finding: Finding) -> Hashable | None:
    """As `evidence`, but equal where one fault gives both: `wrong` and `imprecise`, or two signs of state."""
    part = finding.part
    if part and part.outcome.symptom is Symptom.VALUES:
        return _kernels(part), Cure.EARLIER.value if part.cure == Cure.ANOTHER_RUN else part.cure
    return evidence(finding)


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


def weakness_of(finding: Finding) -> str:
    """What its diagnosis found or, if it has had none, its triage."""
    return finding.weakness or (finding.part.weakness if finding.part and not finding.trigger else "")


def may_have_cure(program: Program, cure: str) -> bool:
    """False if this kind of change would leave a case as it is, so that its fault is another."""
    if cure in OF_OUT:
        return has_strided_out(program)
    if cure in (Cure.LAYOUT, UPDATES_A_COPY):
        return not all(tensor.layout.plain for tensor in program.inputs.values())
    if cure == Cure.EARLIER:
        return bool(program.earlier)
    return cure != Cure.DTYPE or not is_float32(program)


def by_id(cases: Iterable[WaitingCase]) -> dict[str, list[WaitingCase]]:
    """The cases of each provisional finding. Those of one operator are kept apart if triage tells them so.

    A case without triage counts for the first of its operator whose cure could be its own too.
    """
    groups: dict[str, list[WaitingCase]] = {}
    names: dict[str, dict[Hashable, str]] = {}  # by the cases' own id, and then by evidence
    for case in sorted(cases, key=lambda case: case.seen.part is None):
        seen, known = case.seen, names.setdefault(case.seen.id, {})
        own = _listed_by(seen)
        if own is None:
            firsts = (groups[name][0].seen for name in known.values())
            alike = (each for each in firsts if each.part and may_have_cure(seen.program, each.part.cure))
            own = next(map(_listed_by, alike), None)
        if own not in known:
            digest = hashlib.sha256(repr((seen.id, own)).encode()).hexdigest()
            known[own] = f"{seen.id.rpartition('-')[0]}-{digest[:6]}" if known else seen.id
        groups.setdefault(known[own], []).append(case)
    return groups


def _listed_by(finding: Finding) -> Hashable | None:
    """The plain and the in-place form of a kernel each keep a case, and a repro."""
    return finding.part and (finding.part.program.ops, evidence(finding))


def provisional(name: str, cases: Sequence[WaitingCase], diagnosed: Finding | None) -> Finding:
    """One finding for a group of `by_id`, and for one of that id whose diagnosis found no trigger."""
    group = [*(case.listed for case in cases), *filter(None, [diagnosed])]
    # What triage found out about one case says nothing of another.
    placed = [each for each in group if each.part or each is diagnosed]
    shown = min(placed or group, key=lambda each: each.program.elements)
    return replace(
        shown,
        id=name,
        cases=sum(each.cases for each in group),
        nodes=tuple(dict.fromkeys(node for each in group for node in each.nodes)),
        cause=shown.cause if all(each.cause == shown.cause for each in placed or group) else "",
        untriaged=len(group) - len(placed),
    )


def untriaged_findings(cases: Iterable[WaitingCase]) -> list[WaitingCase]:
    """A case of each provisional finding that has had no triage at all."""
    return [group[0] for group in by_id(cases).values() if not any(case.triaged for case in group)]


def next_for_triage(cases: Sequence[WaitingCase]) -> WaitingCase | None:
    """A case of each finding before a second of any, and among those a serious one before a minor one."""
    done = Counter(case.seen.id for case in cases if case.triaged)
    return min(
        untriaged_findings(cases) or (case for case in cases if not case.triaged),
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
    for less, and so do large cases. Last come those that are variants of a finding with a trigger already.
    """
    sites = {case: site(case.seen) for case in cases}
    crowd, busy = Counter(_kin(case.seen) for case in cases), {_kin(case.seen) for case in active}
    explained = {key for each in diagnosed if each.trigger for key in (each.cause, each.weakness)} - {""}
    listed = Counter(at for at, _ in {(sites[case], evidence(case.seen)) for case in cases})
    listed.update({site(finding) for finding in diagnosed if finding.part})

    def turn(case: WaitingCase) -> tuple[object, ...]:
        seen, at = case.seen, sites[case]
        gain = (listed[at] + bool(like(seen, diagnosed))) ** 3 * crowd[_kin(seen)] ** 0.5
        cost = (1 + turns.get(at, 0)) * (1 + seen.program.elements // _SMALL) ** 0.5
        cost /= 2 if seen.outcome.symptom is Symptom.THREW else 1  # there are no wrong values to study
        is_variant = not explained.isdisjoint((seen.cause, weakness_of(seen)))
        indirect = seen.part is not None and seen.part.program.ops != seen.program.ops
        size = indirect, len(seen.program.nodes), seen.program.elements
        return _kin(seen) in busy, seen.verdict is Verdict.IMPRECISE, is_variant, -gain / cost, size

    return min(cases, key=turn, default=None)
