"""The first and the last sentence about a run. Either may hold anyone's text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from .record import JUDGED, FindingRecord, Report, RunState
from .text import counted, first_few

_ENDINGS: dict[str, str] = {
    RunState.INTERRUPTED: "It was interrupted. ",
    RunState.OUT_OF_TIME: "Time ran out. ",
    RunState.BACKEND_LOST: "The backend was lost. ",
}
_AT_FAULT = {"export": "the export", "precision": "the model's precision", "runtime": "the backend"}
_OPS_NAMED = 4


def answer(report: Report) -> str:
    """The answer to the user's question: is my model, or this backend, right?"""
    if report._ruling or report.state == RunState.FAILED:
        return conclusion(report)
    if kernels := report.details.get("kernels"):
        return _of_kernels(report, kernels)
    backend, model = report.backend, model_name(report)
    new = [finding for finding in report.findings if not finding.known]
    subject = f"{model} is right on {backend}" if model else f"{backend} is right"
    if serious := [finding for finding in new if finding.verdict != "imprecise"]:
        return (
            _of_faulty_model(report, serious) if model else f"{backend} is faulty in {_operators(serious)}."
        )
    if report.exit_status == 3:
        return f"It is not known whether {subject}."
    if new:
        where = f"{model} on {backend}" if model else backend
        return f"{where} is nearly right: it loses more precision than it should in {_operators(new)}."
    if report.findings:
        return f"{backend} has only faults that you have listed as known."
    if report.exit_status and _has_faulty_cases(report):
        return f"{backend} gave faulty results."
    if model and (avoided := (report.details["model"].get("precision") or {}).get("avoided")):
        return f"{subject}, but only because the backend computes wider than {avoided[0]['dtype']}."
    if model and not report._exemptions:
        return f"{subject}, for the inputs that were used."
    if "coverage" in report.details and report._exemptions:
        return f"{subject} in all that was checked, but {report._exemptions}."
    return f"{subject} in all that was checked."


def conclusion(report: Report) -> str:
    """Why the run has its exit status."""
    verdicts = [finding.verdict for finding in report.findings if not finding.known]
    kinds = listed({kind: verdicts.count(kind) for kind in ("wrong", "crash", "imprecise")})
    found = f"{counted(len(verdicts), 'new finding' if report.known else 'finding')} ({kinds})"
    status = report.exit_status
    fine = "Nothing new is wrong" if len(verdicts) < len(report.findings) else "Nothing wrong"
    fixed = sum(entry["status"] == "fixed" for entry in report.known)
    because = f": {report.shortfall}" if report.shortfall else ""
    if report._ruling:
        words = report._ruling[1] + (f", but {report.shortfall}" if status != report._ruling[0] else "")
    elif status == 1 and any(map(report._fails_on, report.findings)):
        blame = _at_fault(list(filter(report._fails_on, report.findings)))
        if kernels := report.details.get("kernels"):
            blame = "the kernel is at fault" if len(kernels) == 1 else "some kernels are at fault"
        words = f"{blame.capitalize()}: {found}"
        words += f". The check is not complete{because}" if because else ""
    elif status == 1:
        words = "Some cases were faulty, but no finding was made of them"
        words = fine if fixed and report.strict else f"{words}; {found} besides" if verdicts else words
    elif status == 3 and report.state == RunState.FAILED:
        words = "opvet itself failed"
    elif status == 3 and any(report.counts[verdict] for verdict in JUDGED):
        words = f"The check is not complete{because}" + (f". So far {found}" if verdicts else "")
    elif status == 3:
        words = f"Nothing could be checked{because}"
    else:
        fine += f" in what was checked; {report._exemptions}" if report._exemptions else ""
        words = f"{fine}; {found} would fail under --strict" if verdicts else fine
    if fixed:
        words += f"; {counted(fixed, 'known failure')} {'is' if fixed == 1 else 'are'} fixed"
        words += ", which fails the run under --strict" if report.strict else ""
    stopped = report.incomplete or report.state == RunState.INTERRUPTED
    return f"{_ENDINGS.get(report.state, '') if stopped else ''}{words}."


def model_name(report: Report) -> str:
    """What to call the model that was checked. Empty if the run was about a backend."""
    return (report.details["model"].get("path") or "your model") if "model" in report.details else ""


def listed(counts: Mapping[str, int]) -> str:
    """Such as "3 ok, 1 wrong". Zeros are left out."""
    return ", ".join(f"{number:,} {word}" for word, number in counts.items() if number)


def _of_faulty_model(report: Report, findings: Sequence[FindingRecord]) -> str:
    start = f"{model_name(report)} is not right on {report.backend}"
    if any(finding.stage != "runtime" for finding in findings):
        return f"{model_name(report)} is not right: {_at_fault(findings)}, in {_operators(findings)}."
    whole = (report.details["model"].get("whole") or {}).get("verdict")
    if whole in ("wrong", "crash"):
        return f"{start}: {'its outputs are wrong' if whole == 'wrong' else 'it crashes'}."
    if any(finding.reaches_output for finding in findings) and whole == "ok":
        return f"{start}: its first call is right, but a later one is not, in {_operators(findings)}."
    hidden = ", although the outputs do not show it on these inputs" if whole == "ok" else ""
    return f"{start}: the backend is faulty in {_operators(findings)}{hidden}."


def _of_kernels(report: Report, kernels: Sequence[Mapping[str, Any]]) -> str:
    verdicts = Counter(kernel["verdict"] for kernel in kernels)
    if len(kernels) > 1:
        return f"{len(kernels):,} kernels on {report.backend}: {listed(verdicts)}."
    name, backend = kernels[0]["file"], report.backend
    if verdicts.keys() & {"wrong", "crash"}:
        return f"{name} is not right on {backend}."
    if report.exit_status == 3:
        return f"It is not known whether {name} is right on {backend}."
    if "imprecise" in verdicts:
        return f"{name} is nearly right on {backend}: it loses more precision than it should."
    return f"{name} is right on {backend}, in all that was checked."


def _at_fault(findings: Sequence[FindingRecord]) -> str:
    """Such as "the export and the backend are at fault"."""
    blamed = [words for stage, words in _AT_FAULT.items() if any(each.stage == stage for each in findings)]
    return f"{' and '.join(blamed)} {'is' if len(blamed) == 1 else 'are'} at fault"


def _operators(findings: Sequence[FindingRecord]) -> str:
    return first_few(list(dict.fromkeys(finding._subject for finding in findings)), _OPS_NAMED)


def _has_faulty_cases(report: Report) -> bool:
    return any(report.counts[verdict] for verdict in report._failing)
