"""Whether two findings without a trigger are one fault. Their ids depend on the order of triage."""

from __future__ import annotations

from ..._diagnose.finding import Cure, Finding, Stage
from ..._diagnose.identity import identify
from ..._diagnose.waiting import may_have_cure
from ..._program import Program
from ..._report.caselog import text_of
from .runs import ComparedRun


def are_met_alike(first: Finding, second: Finding, before: ComparedRun, after: ComparedRun) -> bool:
    """Whether they have the same operators and symptom, and nothing shows `second` to be another fault."""
    if first.trigger or second.trigger or first.stage is not Stage.RUNTIME:
        return first.id == second.id
    if first.id != second.id and _kind(first) != _kind(second):
        return False
    if not _are_told_apart(first, second, after):
        return True
    if _has_own_match(second, before):
        return False
    # The first run may have met this fault too, and have had no time to tell it from the other.
    failed = {
        text_of(case.program.without_earlier()): case.program
        for case in before.cases
        if case.ops == second.program.ops
        if (case.outcome.verdict, case.outcome.symptom) == (second.verdict, second.outcome.symptom)
    }
    if text_of(second.program.without_earlier()) in failed:
        return True
    failed.pop(text_of(first.program.without_earlier()), None)
    has_untriaged = first.triage is None or first.untriaged > 0
    return has_untriaged and any(_may_be_case_of(case, second) for case in failed.values())


def _may_be_case_of(case: Program, finding: Finding) -> bool:
    """Whether a case has the dtypes of a finding's, and could have its cure."""
    ours, theirs = ({tensor.dtype for tensor in each.inputs.values()} for each in (case, finding.program))
    if finding.triage is None:
        return ours == theirs and bool(case.earlier and finding.program.earlier)
    return ours == theirs and may_have_cure(case, finding.triage.cure)


def _are_told_apart(first: Finding, second: Finding, after: ComparedRun) -> bool:
    one, other = first.triage, second.triage
    if one is None or other is None or Cure.ANOTHER_RUN in (one.cure, other.cure):
        # Earlier calls that were never shown to matter do not set the first finding apart.
        stateful = bool(second.program.earlier and not first.program.earlier)
        return stateful or _lacks_cure(first.program, second) or _lacks_cure(second.program, first)
    if one.kernels == other.kernels and {one.cure, other.cure} == {Cure.VALUES, ""}:
        return _has_own_match(first, after)  # other values may hide any fault by luck
    return one != other


def _lacks_cure(case: Program, finding: Finding) -> bool:
    """Whether a case has nothing for a finding's cure to change. A kernel inside may have other operands."""
    own = finding.triage
    return own is not None and own.kernels == case.ops and not may_have_cure(case, own.cure)


def _has_own_match(finding: Finding, run: ComparedRun) -> bool:
    """Whether a run lists a finding of the same operators and symptom, of which triage learnt the same."""
    alike = (each for each in run.findings if finding.triage and each.triage == finding.triage)
    return _kind(finding) in map(_kind, alike)


def _kind(finding: Finding) -> str:
    return identify(finding.program.without_earlier(), finding.outcome, None)
