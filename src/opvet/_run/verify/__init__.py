"""`verify`: is this model right on this backend, and if not, where is it wrong?"""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..._backends import BackendSpec, Worker
from ..._backends.worker import wire
from ..._check import Checker, OutOfTime
from ..._diagnose.switches import find_switch
from ..._dialects import Model, Trait, dialect
from ..._errors import InvalidProgram, Unclaimed, UsageError
from ..._finding import Finding
from ..._judge import Outcome, Verdict
from ..._locate import Search, Site, reaches_output
from ..._locate.profile import profile
from ..._program import GRADIENT, Program
from ..._report.record import Report
from .. import models
from ..session import Session, Settings
from . import delegation, driver

_DIAGNOSIS_SECONDS = 240.0  # for one finding, when the command has no budget
_MARGINAL_SECONDS = 3.0  # for all marginal findings together, at least
_MANY_NODES = 16


def verify(
    model: Any,
    inputs: Any,
    dims: Mapping[str, int],
    settings: Settings,
    options: models.DriverOptions | None = None,
) -> Report:
    options = options or models.DriverOptions()
    with Session(replace(settings, reads=models.files_of(model, inputs)), "verify") as session:
        session.progress("loading the model")
        loaded = models.load(
            model, inputs, dims, settings.seed, lambda: session.checker.backend.dialect, options
        )
        session.details["model"] = {
            "path": os.fspath(model) if isinstance(model, (str, os.PathLike)) else None
        }
        ready = driver.prepared(session, loaded, options.conversions)
        session.recall(lambda: ready.program.ops)
        _, whole = examine(session, ready)
        driver.conclude(session, loaded, whole)
    return session.report


def examine(session: Session, model: Model, share: float = 1.0) -> tuple[Search, Outcome]:
    """Check a model and all its parts, and diagnose what fails. Gives the search, and the whole's outcome.

    Diagnosis gets this `share` of the time that is left after the checks.
    """
    for note in model.notes:
        session.note(note)
    session.progress("recording the reference")
    try:
        trace = dialect(model.program.dialect).trace(model.program, partial(_stand_in, session, model))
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
        rest = _with_a_reference(search) if session.command == "verify" else None
        with session.checker.impatient(bool(search.hung)):
            whole = delegation.check_whole(session.checker, rest) if rest else _check_whole(session, model)
        delegation.summarise(session, model.program)
        if rest:
            model = Model(rest)
            session.note(
                f"The whole was run as a copy without the {len(search.without_reference):,} node(s) that "
                "have no reference. Their results were fixed."
            )
        if session.checker.backend.fuses:
            search.check_windows()
        if whole.verdict.faulty:
            search.check_rest()
            if not search.sites:
                whole = _blame_the_whole(session, model, whole)
        session.count(model.program, whole)
        _diagnose(session, share)
        _relate_to_the_model(session, model, whole, search)
    finally:
        _summarise(session, search, whole)
    return search, whole


def _stand_in(session: Session, model: Model, case: Program) -> Sequence[np.ndarray]:
    """Results for a node that has no reference: the backend's, or else made-up ones."""
    try:
        return session.checker.results(case)
    except Unclaimed:
        if not hasattr(model, "invented"):
            raise
    results: Sequence[np.ndarray] = model.invented(case)
    node = case.nodes[0]
    session.note(
        f"Neither the reference nor the backend runs {f'{node.variant}.{node.op}'.lstrip('.')}. "
        "It was left out, and the nodes behind it were checked on made-up values."
    )
    return results


def _with_a_reference(search: Search) -> Program | None:
    """The model without its random and custom nodes, if it has such and still computes something."""
    if not search.without_reference:
        return None
    rest = search.parts.case(set(range(len(search.parts.nodes))) - search.without_reference)
    traits = dialect(search.parts.trace.program.dialect).traits
    return rest if rest and any(Trait.EXACT not in traits(node) for node in rest.nodes) else None


def _check_whole(session: Session, model: Model) -> Outcome:
    """The user's own file where the backend's interpreter can run it, else the recorded Program."""
    checker = session.checker
    if model.program.dialect == "onnx" and not model.program.outputs:
        return Outcome(Verdict.UNDECIDED, "none of its outputs is a tensor")
    if model.original is None:
        return delegation.check_whole(checker, model.program)
    outcome = _check_file(checker, model.program, model.original)
    if outcome.verdict is not Verdict.UNSUPPORTED:
        return outcome
    if _is_onnx_file(model):
        # A runtime may refuse a file for its names or its place. A repaired file must run as it is.
        if session.command != "verify" or not (copy := checker.check(model.program)).verdict.judged:
            return outcome
        session.note(
            f"The backend refused the model's file, so a copy of its graph was run: {outcome.reason}"
        )
        return copy
    session.note(
        f"The backend could not run the model's file, so the whole was run as recorded: {outcome.reason}"
    )
    return delegation.check_whole(checker, model.program)


def _check_file(checker: Checker, program: Program, original: Mapping[str, Any]) -> Outcome:
    """A PyTorch file nearly always gives the same weights again, and then they need not be sent."""
    if (state := original.get("state")) and not checker.backend.lowers:
        checksums = {name: wire.checksum(values) for name, values in state.items()}
        outcome = checker.check(program, original={**original, "state": checksums})
        if outcome.reason != wire.OTHER_WEIGHTS:
            return outcome
    return checker.check(program, original=original)


def _is_onnx_file(model: Model) -> bool:
    return model.program.dialect == "onnx" and "model" in (model.original or ())


def _blame_the_whole(session: Session, model: Model, whole: Outcome) -> Outcome:
    """No group of nodes fails, not even all of them. What is left is the file as the user runs it."""
    if model.program.dialect == "aten" and model.original is not None:
        with Checker(Worker(BackendSpec("torch")), session.deadline) as control:
            if control.check(model.program, original=model.original).verdict is not Verdict.OK:
                reason = "the model's file does not repeat its recording, even on the stock CPU kernels"
                return Outcome(Verdict.UNDECIDED, reason)
    note = "The whole model fails and no part of it does, so this finding holds all of it."
    if model.program.dialect == "onnx" and model.original is not None and not _is_onnx_file(model):
        note += " It was run as MIGraphX instructions; if repro.py passes, your own file is the repro."
    session.note(note)
    session.adopt(Finding("model", model.program, whole, reaches_output=True, notes=(note,)))
    return whole


def _diagnose(session: Session, share: float) -> None:
    """Every node has been checked by now, so the run is complete even if the time ends here."""
    casebook, done, now = session.casebook, 0, time.monotonic()
    until = now + (session.deadline - now) * share
    spare = max(_MARGINAL_SECONDS, (now - session.settings.started) / 10)
    with contextlib.suppress(OutOfTime):
        while casebook.pending and spare > 0 and (left := until - time.monotonic()) > 0:
            session.progress("shrinking", done, done + casebook.pending)
            waiting = [finding for finding in casebook.findings if not finding.trigger]
            seconds = min(left / max(len(waiting), 1), _DIAGNOSIS_SECONDS)
            marginal = all(map(_is_marginal, waiting))
            started = time.monotonic()
            casebook.diagnose_next(session.checker, min(seconds, spare) if marginal else seconds)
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
    findings = session.casebook.findings
    with contextlib.suppress(OutOfTime):
        for done, finding in enumerate(findings):
            session.progress("following faults to the output", done, len(findings))
            if time.monotonic() > session.deadline:
                return
            sites = [site for site in search.sites if set(site.nodes) & set(finding.nodes)]
            own = [site for site in sites if set(site.nodes) <= set(finding.nodes)] or sites
            alone = len(findings) == 1 and whole.verdict.faulty
            session.casebook.amend(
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
        session.casebook.amend(finding.id, switch=switch, notes=(*finding.notes, note))


def _summarise(session: Session, search: Search, whole: Outcome | None) -> None:
    total = len(search.parts.nodes)
    if whole and whole.verdict.judged:  # a backward pass has a meaning only with its forward pass
        search.judged |= {index for index, node in enumerate(search.parts.nodes) if node.op == GRADIENT}
    judged = len(search.judged)
    left = Counter(
        str(search.alone.get(index, "not reached")) for index in range(total) if index not in search.judged
    )
    session.details.setdefault("model", {}).update(
        nodes=total,
        nodes_judged=judged,
        profile=profile(search.parts.nodes, search.alone, search.errors, search.sites),
        nodes_not_judged=dict(left),
        whole={"verdict": str(whole.verdict), "reason": whole.reason} if whole else None,
    )
    traits = dialect(search.parts.trace.program.dialect).traits
    computing = {index for index, node in enumerate(search.parts.nodes) if Trait.EXACT not in traits(node)}
    if computing and computing.isdisjoint(search.judged) and not (whole and whole.verdict.judged):
        session.incomplete = True  # that data can be moved says nothing of the model
    others = "".join(f", {count:,} {verdict}" for verdict, count in left.most_common())
    session.summary.append(f"Nodes: {judged:,} of {total:,} judged{others}.")
    if whole is None:
        session.summary.append("Whole model: not reached.")
    else:
        session.summary.append(f"Whole model: {whole.verdict}{f' ({whole.reason})' if whole.reason else ''}.")
