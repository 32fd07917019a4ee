"""`verify`: is this model right on this backend, and if not, where is it wrong?"""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from .._backends import BackendSpec, Worker
from .._check import Checker, OutOfTime
from .._dialects import Model, dialect
from .._errors import InvalidProgram, Unclaimed, UsageError
from .._finding import Finding
from .._judge import Outcome, Verdict
from .._locate import Search, Site, reaches_output
from .._report.record import Report
from . import models
from .session import Session, Settings

_DIAGNOSIS_SECONDS = 600.0  # for one finding, when the command has no budget


def verify(model: Any, inputs: Any, dims: Mapping[str, int], settings: Settings) -> Report:
    with Session(settings, "verify") as session:
        session.progress("loading the model")
        loaded = models.load(model, inputs, dims, settings.seed, lambda: session.checker.backend.dialect)
        session.details["model"] = {
            "path": os.fspath(model) if isinstance(model, (str, os.PathLike)) else None
        }
        examine(session, loaded)
    return session.report


def examine(session: Session, model: Model) -> tuple[Search, Outcome]:
    """Check a model and all its parts, and diagnose what fails. Gives the search, and the whole's outcome."""
    for note in model.notes:
        session.note(note)
    session.progress("recording the reference")
    try:
        trace = dialect(model.program.dialect).trace(model.program, session.checker.results)
    except (InvalidProgram, Unclaimed) as error:
        raise UsageError(
            f"The model does not run on these inputs: {error}. Check their shapes and values."
        ) from error

    def file(site: Site) -> None:
        session.casebook.add(site.program, site.outcome, site.nodes, site.history)

    search = Search(trace, session, file)
    whole = None
    try:
        # The parts come first: they are cheaper than the whole, and say more if the time runs out.
        search.check_nodes()
        session.progress("the whole model")
        whole = _check_whole(session, model)
        if session.checker.backend.fuses:
            search.check_windows()
        if whole.verdict.faulty:
            search.check_rest()
            if not search.sites:
                whole = _blame_the_whole(session, model, whole)
        session.count(model.program, whole)
        _diagnose(session)
        _mark_reach(session, model, whole, search)
    finally:
        _summarise(session, search, whole)
    return search, whole


def _check_whole(session: Session, model: Model) -> Outcome:
    """The user's own file where the backend's interpreter can run it, else the recorded Program."""
    checker = session.checker
    if model.original is None:
        return checker.check(model.program)
    outcome = checker.check(model.program, original=model.original)
    if outcome.verdict is not Verdict.UNSUPPORTED or model.program.dialect == "onnx":
        return outcome
    session.note(
        f"The backend's process could not run the model's file, so the whole was run as recorded: {outcome.reason}"
    )
    return checker.check(model.program)


def _blame_the_whole(session: Session, model: Model, whole: Outcome) -> Outcome:
    """No group of nodes fails, not even all of them. What is left is the file as the user runs it."""
    if model.program.dialect == "aten" and model.original is not None:
        with Checker(Worker(BackendSpec("torch")), session.deadline) as control:
            if control.check(model.program, original=model.original).verdict is not Verdict.OK:
                reason = "the model's file does not repeat its recording, even on the stock CPU kernels"
                return Outcome(Verdict.UNDECIDED, reason)
    note = "The whole model fails and no part of it does, so this finding holds all of it."
    session.note(note)
    session.adopt(Finding("model", model.program, whole, reaches_output=True, notes=(note,)))
    return whole


def _diagnose(session: Session) -> None:
    casebook, done = session.casebook, 0
    while casebook.pending:
        session.progress("shrinking", done, done + casebook.pending)
        left = session.deadline - time.monotonic()
        if left <= 0:
            raise OutOfTime
        kinds = len({finding.program.ops for finding in casebook.findings if not finding.trigger})
        casebook.diagnose_next(session.checker, min(left / max(kinds, 1), _DIAGNOSIS_SECONDS))
        done += 1


def _mark_reach(session: Session, model: Model, whole: Outcome, search: Search) -> None:
    findings = session.casebook.findings
    for done, finding in enumerate(findings):
        session.progress("following faults to the output", done, len(findings))
        if time.monotonic() > session.deadline:
            return
        sites = [site for site in search.sites if set(site.nodes) & set(finding.nodes)]
        own = [site for site in sites if set(site.nodes) <= set(finding.nodes)] or sites
        alone = len(findings) == 1 and whole.verdict.faulty
        session.casebook.amend(finding.id, reaches_output=alone or reaches_output(model.program, whole, own))


def _summarise(session: Session, search: Search, whole: Outcome | None) -> None:
    total = len(search.parts.nodes)
    judged = len(search.judged)
    left = Counter(
        str(search.alone.get(index, "not reached")) for index in range(total) if index not in search.judged
    )
    session.details.setdefault("model", {}).update(
        nodes=total,
        nodes_judged=judged,
        nodes_not_judged=dict(left),
        whole={"verdict": str(whole.verdict), "reason": whole.reason} if whole else None,
    )
    others = "".join(f", {count:,} {verdict}" for verdict, count in left.most_common())
    session.summary.append(f"Nodes: {judged:,} of {total:,} judged{others}.")
    if whole is None:
        session.summary.append("Whole model: not reached.")
    else:
        session.summary.append(f"Whole model: {whole.verdict}{f' ({whole.reason})' if whole.reason else ''}.")
