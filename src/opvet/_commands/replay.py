"""`replay`: saved findings, run again."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from .._backends import Worker
from .._backends.check import Checker
from .._diagnose.export import compare_parts
from .._diagnose.finding import Finding, Stage, Topic
from .._judge import Outcome, Verdict
from .._report.record import Report
from .._report.saved import Saved, require_dialect
from .._report.saved.again import run_again
from .._report.saved.backend import as_stored
from .._report.target import Target
from .._report.text import counted, first_few
from .._session.session import Session, Settings

_WORST_FIRST = ("wrong", "crash", "imprecise", "undecided", "unsupported", "ok")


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
        entries: dict[str, dict[str, Any]] = {}  # of the findings that are no variants, by id
        first_line = len(session.summary)
        for done, finding in enumerate(saved.findings):
            session.progress("replaying", done, len(saved.findings))
            was = finding.verdict.value
            if finding.origin:
                finding = _export_again(finding, session)
            outcome, runs = (finding.outcome, 1) if finding.origin else run_again(finding, session.checker)
            if finding.stage is Stage.PRECISION:  # its verdict was given on the whole model's outputs
                outcome = replace(outcome, verdict=finding.verdict) if outcome.mismatch else outcome
            if finding.stage is Stage.PRECISION or finding.origin:  # it says nothing of the backend
                session.tally.add(finding.program, outcome)
            else:
                session.count(finding.program, outcome)
            if outcome.verdict.faulty:
                session.adopt(_found_again(finding, outcome, saved.target, session.checker))
            now = outcome.verdict.value
            entry = {"id": finding.id, "was": was, "verdict": now, "reason": outcome.reason, "runs": runs}
            if lead := entries.get(finding.part_of):
                _add_variant(lead, entry)
            else:
                entries[finding.id] = entry
                replayed.append(entry)
            session.summary[first_line:] = map(_line, replayed)
        unjudged = ([each, *each.get("variants", ())] for each in replayed)
        if left := sum(not all(Verdict(x["verdict"]).judged for x in group) for group in unjudged):
            session.shortfall = f"{left:,} of {counted(len(replayed), 'finding')} could not be checked here"
    return session.report


def _add_variant(lead: dict[str, Any], entry: dict[str, Any]) -> None:
    """A finding gets the worst verdict of its cases, so it is fixed only if all its variants are."""
    lead.setdefault("variants", [dict(lead)]).append(entry)
    worst = min(lead["variants"], key=lambda each: _WORST_FIRST.index(each["verdict"]))
    lead.update(verdict=worst["verdict"], reason=worst["reason"], runs=worst["runs"])


def _line(entry: dict[str, Any]) -> str:
    line = f"{entry['id']}: was {entry['was']}, is {entry['verdict']}"
    line += f" ({entry['runs']} runs)" if entry["runs"] > 1 else ""
    cases = entry.get("variants", ())
    left = [each["id"] for each in cases if each["verdict"] != Verdict.OK]
    if 0 < len(left) < len(cases):
        line += f" in {len(left)} of its {len(cases)} cases: {first_few(left, 3)}"
    return line


def _export_again(finding: Finding, session: Session) -> Finding:
    """Export the source's part again, if an exporter made the fault. Else compare the two stored parts."""
    origin = finding.origin
    assert origin
    if origin.exporter is None:
        session.note(f"{finding.id} lies in a stored graph, so it stays. To check a new export, verify that.")
        return replace(
            finding, outcome=compare_parts(finding.program, origin.program, session.checker.results)
        )
    backend = session.settings.backend
    exporter = origin.exporter  # which stays on this machine under --ssh, as it does in `verify`
    if not backend.ssh:
        exporter = replace(exporter, python=backend.python, preloads=backend.preloads)
    with Checker(Worker(exporter), session.deadline) as checker:
        outcome, _ = run_again(replace(finding, program=origin.program), checker)
        return replace(finding, outcome=outcome, origin=replace(origin, description=checker.backend))


def _found_again(finding: Finding, outcome: Outcome, stored: Target, checker: Checker) -> Finding:
    if outcome.symptom is not finding.outcome.symptom:
        before = f"On {stored.name} it failed in another way: {finding.outcome.reason}"
        bare = Finding(finding.id, finding.program, outcome, nodes=finding.nodes, notes=(before,))
        return replace(bare, stage=finding.stage, part_of=finding.part_of, link=finding.link)
    if Topic.CARRIED_OVER not in finding.topics:
        note = f"All but the result itself is carried over from the run on {stored.name} ({stored.releases})."
        finding = finding.with_note(note, Topic.CARRIED_OVER)
    if checker.worker.spec.name != stored.name.partition(":")[0]:
        finding = replace(finding, switch={}).without_note(Topic.SWITCH)
    return replace(finding, outcome=outcome, cases=1)
