"""`replay`: saved findings, run again."""

from __future__ import annotations

from dataclasses import replace

from .._backends.check import Checker
from .._diagnose.finding import Finding, Stage, Topic
from .._judge import Outcome, Verdict
from .._report.record import Report
from .._report.saved import Saved, require_dialect
from .._report.saved.again import run_again
from .._report.saved.backend import as_stored
from .._report.target import Target
from .._report.text import counted
from .._session.session import Session, Settings


def replay(saved: Saved, settings: Settings) -> Report:
    """Run saved findings again. Those that still fail are the new run's findings, under their old ids."""
    backend, notes = as_stored(settings.backend, saved.target)
    with Session(replace(settings, backend=backend, jobs=1, reads=saved.files), "replay") as session:
        for note in notes:
            session.note(note)
        if not saved.findings:
            session.note(f"{saved.folder} holds no findings, so there is nothing to replay.")
        require_dialect(saved, session.checker)
        session.recall(lambda: {op for finding in saved.findings for op in finding.program.ops})
        replayed = session.details["replayed"] = []
        for done, finding in enumerate(saved.findings):
            session.progress("replaying", done, len(saved.findings))
            outcome, runs = run_again(finding, session.checker)
            if finding.stage is Stage.PRECISION:  # its verdict was given on the whole model's outputs
                outcome = replace(outcome, verdict=finding.verdict) if outcome.mismatch else outcome
                session.tally.add(finding.program, outcome)
            else:
                session.count(finding.program, outcome)
            if outcome.verdict.faulty:
                session.adopt(_found_again(finding, outcome, saved.target, session.checker))
            was, now = finding.verdict.value, outcome.verdict.value
            replayed.append(
                {"id": finding.id, "was": was, "verdict": now, "reason": outcome.reason, "runs": runs}
            )
            session.summary.append(
                f"{finding.id}: was {was}, is {now}" + (f" ({runs} runs)" if runs > 1 else "")
            )
        if left := sum(not Verdict(each["verdict"]).judged for each in replayed):
            session.shortfall = f"{left:,} of {counted(len(replayed), 'finding')} could not be checked here"
    return session.report


def _found_again(finding: Finding, outcome: Outcome, stored: Target, checker: Checker) -> Finding:
    if outcome.symptom is not finding.outcome.symptom:
        before = f"On {stored.name} it failed in another way: {finding.outcome.reason}"
        return Finding(
            finding.id, finding.program, outcome, nodes=finding.nodes, notes=(before,), stage=finding.stage
        )
    if Topic.CARRIED_OVER not in finding.topics:
        note = f"All but the result itself is carried over from the run on {stored.name} ({stored.releases})."
        finding = finding.with_note(note, Topic.CARRIED_OVER)
    if checker.worker.spec.name != stored.name.partition(":")[0]:
        finding = replace(finding, switch={}).without_note(Topic.SWITCH)
    return replace(finding, outcome=outcome, cases=1)
