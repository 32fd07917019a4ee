"""`verify`: is this model right on this backend, and if not, where is it wrong?"""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from ... import _models as models
from ..._backends.check import OutOfTime
from ..._diagnose.finding import Finding
from ..._diagnose.locate import Search, Site, reaches_output
from ..._diagnose.locate.profile import profile
from ..._diagnose.switches import find_switch
from ..._dialects import Model, Trait, dialect
from ..._errors import InvalidProgram, NoReference, UsageError
from ..._judge import Outcome, Verdict
from ..._program import Program, dtypes
from ..._report.record import Report
from ..._report.text import counted
from ..._session.own_errors import DIAGNOSING, REPORTING
from ..._session.session import Session, Settings
from . import delegation, driver
from .account import Account, is_named, judged_nodes, operator_of
from .whole import Whole

# For narrowing all failing windows, and again for diagnosing all findings, when the command has no budget.
_SECONDS = 90.0
_COMPILER_SECONDS = 240.0  # on a backend that takes seconds for each case
_COMPILER_PATIENCE = 60.0  # by which such a backend is told
_MARGINAL_SECONDS = 3.0  # for all marginal findings together, at least
_MANY_NODES = 16


def verify(
    model: Any,
    inputs: Any,
    dims: Mapping[str, int],
    settings: Settings,
    options: models.DriverOptions | None = None,
    allowed: Collection[str] = (),
) -> Report:
    """`allowed` names the operators that may go unchecked."""
    options = options or models.DriverOptions()
    with Session(replace(settings, reads=models.files_of(model, inputs)), "verify") as session:
        session.progress("loading the model")
        source = os.path.abspath(os.path.expanduser(model)) if isinstance(model, str | os.PathLike) else None
        loaded = models.load(
            model, inputs, dims, settings.seed, lambda: session.checker.backend.dialect, options
        )
        session.details["model"] = {"path": source and os.fspath(model)}
        ready = driver.prepared(session, loaded, options.conversions)
        session.recall(lambda: ready.program.ops)
        _, whole = examine(session, ready, models.other_outputs(source, loaded.program), allowed)
        with session.mishaps.contained(REPORTING):
            driver.conclude(session, loaded, whole.as_given)
    return session.report


def examine(
    session: Session, model: Model, other_outputs: Sequence[str], allowed: Collection[str], share: float = 1.0
) -> tuple[Search, Whole]:
    """Check a model and all its parts, and diagnose what fails. The session learns what was left unchecked.

    Diagnosis gets this `share` of the time that is left after the checks.
    """
    program, mishaps = model.program, session.mishaps
    session.shortfall = session.exemptions = ""
    for note in model.notes:
        session.note(note)
    session.progress("recording the reference")
    try:
        trace = dialect(program.dialect).trace(program, partial(_stand_in, session, model))
    except (InvalidProgram, NoReference) as error:
        raise UsageError(
            f"The model does not run on these inputs: {error}. Check their shapes and values."
        ) from error

    def file(site: Site) -> None:
        with mishaps.contained(REPORTING):
            session.finding_set.add(site.program, site.outcome, site.nodes, site.history)

    search = Search(trace, session, file, _patience(session))
    whole, account, failures = Whole(session, model, search), None, mishaps.unchecked
    try:
        # The parts come first: they are cheaper than the whole, and say more if the time runs out.
        search.check_nodes()
        session.progress("the whole model")
        ops = (operator_of(node, program.dialect) for node in program.nodes)
        with session.checker.impatient(bool(search.hung)):
            whole.check([index for index, op in enumerate(ops) if is_named(op, allowed)])
        with mishaps.contained(REPORTING):
            delegation.summarise(session, program)
        if session.checker.backend.fuses:
            search.check_windows()
        if whole.is_suspect:
            search.check_rest()
        account = Account(model, search, whole, other_outputs, allowed)
    finally:
        try:
            whole.settle(searched=account is not None)
        finally:
            _summarise(session, model, search, whole, account)
    session.shortfall, session.exemptions = account.shortfall, account.exemptions
    if failures := mishaps.unchecked - failures:
        session.shortfall = f"opvet itself failed in {counted(failures, 'check')}"
    session.checks_are_done = session.command == "verify"
    with mishaps.contained(DIAGNOSING):
        _diagnose(session, share)
    with mishaps.contained(DIAGNOSING):
        _relate_to_the_model(session, whole.model, whole.outcome, search)
    return search, whole


def _patience(session: Session) -> float:
    if session.settings.seconds is not None:
        return session.settings.seconds
    backend = session.checker.backend
    return _COMPILER_SECONDS if backend.fuses and backend.patience >= _COMPILER_PATIENCE else _SECONDS


def _stand_in(session: Session, model: Model, case: Program) -> Sequence[np.ndarray]:
    """Results for a node that has no reference: the backend's, or else made-up ones."""
    op = operator_of(case.nodes[0], case.dialect)
    with contextlib.suppress(NoReference):
        return _without_nan(session, op, session.checker.results(case))
    if not hasattr(model, "invented"):
        raise NoReference("the backend did not run it either")
    made: Sequence[np.ndarray] = model.invented(case)
    session.note(f"Neither the reference nor the backend runs {op}. The nodes behind it got made-up values.")
    return made


def _without_nan(session: Session, op: str, given: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """On NaN, the nodes behind would pass whatever they compute."""
    results = list(given)
    for place, values in enumerate(given):
        dtype = dtypes.name_of(values.dtype)
        if dtypes.is_float(dtype) and (lost := np.isnan(wide := dtypes.widen(values))).any():
            drawn = np.random.default_rng(place).standard_normal(values.shape)
            results[place] = dtypes.convert(np.where(lost, drawn, wide), dtype)
            session.note(f"The backend gives NaN for {op}. Any nodes behind it got made-up values instead.")
    return results


def _diagnose(session: Session, share: float) -> None:
    """Every node has been checked by now, so the run is complete even if the time ends here."""
    finding_set, done, now = session.finding_set, 0, time.monotonic()
    until = now + min((session.deadline - now) * share, _patience(session))
    spare = max(_MARGINAL_SECONDS, (now - session.settings.started) / 10)
    with contextlib.suppress(OutOfTime):
        while finding_set.pending and spare > 0 and (left := until - time.monotonic()) > 0:
            session.progress("shrinking", done, done + finding_set.pending)
            waiting = [finding for finding in finding_set.findings if not finding.trigger]
            seconds = left / max(len(waiting), 1)
            marginal = all(map(_is_marginal, waiting))
            started = time.monotonic()
            finding_set.diagnose_next(session.checker, min(seconds, spare) if marginal else seconds)
            spare -= time.monotonic() - started if marginal else 0
            done += 1


def _is_marginal(finding: Finding) -> bool:
    """So near its allowance, or gathered over so many nodes, that it comes and goes with the values."""
    mismatch = finding.outcome.mismatch
    # Where a quantiser is a step off, the allowance is next to nothing, and the excess says nothing.
    traits = map(dialect(finding.program.dialect).traits, finding.program.nodes)
    near = bool(mismatch and mismatch.excess < 4) or any(Trait.QUANTISER in each for each in traits)
    return finding.verdict is Verdict.IMPRECISE and (near or len(finding.program.nodes) > _MANY_NODES)


def _relate_to_the_model(session: Session, model: Model, whole: Outcome, search: Search) -> None:
    findings = session.finding_set.findings
    with contextlib.suppress(OutOfTime):
        for done, finding in enumerate(findings):
            session.progress("following faults to the output", done, len(findings))
            if time.monotonic() > session.deadline:
                return
            sites = [site for site in search.sites if set(site.nodes) & set(finding.nodes)]
            own = [site for site in sites if set(site.nodes) <= set(finding.nodes)] or sites
            alone = len(findings) == 1 and whole.verdict.faulty
            session.finding_set.amend(
                finding.id, reaches_output=alone or reaches_output(model.program, whole, own)
            )
            if finding.switch and own and 1 < len(own[0].indices) <= _MANY_NODES:
                _confirm_switch(session, finding, search.surroundings(own[0]))


def _confirm_switch(session: Session, finding: Finding, surroundings: Program | None) -> None:
    """With their neighbours, the same nodes may be taken by another optimiser that has the same fault."""
    if surroundings is None or not session.checker.check(surroundings).verdict.faulty:
        return
    switch = find_switch(surroundings, session.checker, first=finding.switch)
    if switch != finding.switch:
        smallest = " ".join(f"{key}={value}" for key, value in finding.switch.items())
        note = f"{smallest} cures the smallest case, but not these nodes among their neighbours in the model."
        session.finding_set.amend(finding.id, switch=switch, notes=(*finding.notes, note))


def _summarise(session: Session, model: Model, search: Search, whole: Whole, account: Account | None) -> None:
    """Without an `account`, the run was cut short."""
    nodes = search.parts.nodes
    judged = account.judged if account else judged_nodes(search, whole)

    def standing(index: int) -> str:
        if account and index not in account.needed:
            return "unused"
        verdict = search.alone.get(index, Verdict.UNDECIDED if account else None)
        return "not reached" if verdict is None else "empty" if verdict.judged else str(verdict)

    left = Counter(standing(index) for index in range(len(nodes)) if index not in judged)
    if isinstance(model, models.Recorded):
        left += Counter({"left out": sum(call.count for call in model.left_out)})
    own, total = whole.as_given, len(judged) + left.total()
    session.details.setdefault("model", {}).update(
        nodes=total,
        nodes_judged=len(judged),
        profile=profile(nodes, search.alone, search.errors, search.sites),
        nodes_not_judged=dict(left),
        whole={"verdict": str(own.verdict), "reason": own.reason} if whole.own else None,
        unchecked=[asdict(gap) for gap in account.gaps] if account else None,
    )
    others = "".join(f", {count:,} {verdict}" for verdict, count in left.most_common())
    session.summary.append(f"Nodes: {len(judged):,} of {total:,} judged{others}.")
    session.summary += [*whole.lines(), *(account.lines() if account else ())]
