"""`guard`: run-time workarounds for a run's PyTorch findings, each proved on the backend."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from ..._backends import Worker
from ..._backends.check import Checker
from ..._diagnose.finding import Finding, Stage
from ..._dialects import FEATURES
from ..._errors import UsageError
from ..._judge import Verdict
from ..._report.guards import COPY
from ..._report.record import Report
from ..._report.saved import Saved
from ..._report.saved.again import run_again
from ..._report.saved.backend import as_stored, with_own_code
from ..._report.text import counted
from ..._session.session import Session, Settings
from .output import outputs, write
from .proving import GuardProver, GuardTask
from .summary import described, entry


def guard(saved: Saved, output: Path, settings: Settings) -> Report:
    """Write guards for the findings of a saved run. The new report lists those that remain unguarded."""
    if not all(FEATURES[finding.program.dialect].has_guards for finding in saved.findings):
        raise UsageError(
            f"{saved.folder} holds ONNX findings, and guards are for PyTorch. "
            "Run `opvet repair MODEL -o FIXED` instead."
        )
    if saved.findings and all(finding.stage is Stage.PRECISION for finding in saved.findings):
        raise UsageError(
            f"The findings in {saved.folder} are faults of the model's own dtypes, which no guard can cure. "
            "Compute their nodes in float32, or export it and run `opvet repair MODEL.pt2 -o FIXED.pt2`."
        )
    saved = replace(saved, findings=tuple(x for x in saved.findings if x.stage is not Stage.PRECISION))
    settings = replace(settings, reads=saved.files, writes=(*settings.writes, *outputs(output)))
    backend, notes = as_stored(with_own_code(settings.backend, saved.target), saved.target)
    with (
        Session(replace(settings, backend=backend, jobs=1), "guard") as session,
        contextlib.ExitStack() as stack,
    ):
        for note in notes:
            session.note(note)
        if not FEATURES[session.checker.backend.dialect].has_guards:
            raise UsageError(
                f"Guards are for PyTorch, and {backend} runs ONNX models. "
                "For those, run `opvet repair MODEL -o FIXED`."
            )
        if session.checker.backend.lowers:
            raise UsageError(
                f"{backend} runs exported programs, which no guard reaches. "
                "Run `opvet repair MODEL.pt2 -o FIXED.pt2` instead."
            )
        eager = session.checker
        if backend.name != "torch":  # only what a compiler leaves to the eager kernels can be guarded
            plain = replace(backend, name="torch", options={})
            eager = stack.enter_context(Checker(Worker(plain), session.deadline))
        tasks = _reproduce(session, saved.findings)
        if saved.findings and not tasks:
            words = f"None of the faults shows here, so nothing was proved and {output} was not written"
            session.ruling = 3, words
        elif saved.unanswered:
            words = f"{saved.folder} has no finding, but that run left too much unchecked to pass"
            session.ruling = 3, f"{words}, so {output} was not written"
        else:
            _deliver(GuardProver(session, eager, tasks), saved.findings, output)
    return session.report


def _reproduce(session: Session, findings: Sequence[Finding]) -> list[GuardTask]:
    tasks = []
    for done, finding in enumerate(findings):
        session.progress("replaying", done, len(findings))
        outcome, _ = run_again(finding, session.checker)
        if outcome.verdict.faulty:
            tasks.append(GuardTask(replace(finding, outcome=outcome)))
        else:
            session.incomplete = True
            session.summary.append(f"{finding.id}: is {outcome.verdict} here, so it got no guard.")
    return tasks


def _faults(findings: Iterable[Finding]) -> set[str]:
    """The ids under which they are reported: a variant counts with its finding."""
    return {finding.part_of or finding.id for finding in findings}


def _deliver(prover: GuardProver, findings: Sequence[Finding], output: Path) -> None:
    total = len(_faults(findings))
    session, source, named = prover.session, prover.proved_source(), prover.named
    wrote = "Wrote no file"
    if named or not total:
        write(output, source, prover.standalone)
        wrote = f"Wrote {counted(len(named), 'guard')} to {output}"
        if prover.standalone:
            session.note(
                f"The backend's Python has no opvet, so keep the folder {COPY} beside {output.name}."
            )
    for case, outcome in prover.results.items():
        if outcome.verdict is Verdict.OK:
            session.count(case, outcome)
    session.details["guards"] = [entry(name, plan) for name, plan in named]
    session.summary += described([plan for _, plan in named])
    left = [(task.finding, why) for task in prover.tasks if (why := prover.why_unguarded(task))]
    for finding, why in left:
        switch = " ".join(f"{key}={value}" for key, value in finding.switch.items())
        note = f"Not guarded: {why}{f', or set {switch}' if switch else ''}."
        session.count(finding.program, finding.outcome)
        session.adopt(replace(finding, notes=(*finding.notes, note)))
    failing = any(session.settings.strict or finding.verdict is not Verdict.IMPRECISE for finding, _ in left)
    status = 1 if failing else 3 if session.incomplete else 0
    shown = {task.finding.id for task in prover.tasks}
    unguarded = _faults(finding for finding, _ in left)
    unseen = _faults(finding for finding in findings if finding.id not in shown) - unguarded
    words = f"{wrote}: {total - len(unguarded) - len(unseen)} of {counted(total, 'finding')} guarded"
    if unseen:
        words += f"; {len(unseen):,} did not show here, so nothing was proved of that"
    session.ruling = status, words
