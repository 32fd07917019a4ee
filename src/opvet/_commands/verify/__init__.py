"""`verify`: is this model right on this backend, and if not, where is it wrong?"""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from ... import _models as models
from ..._backends.check import OutOfTime
from ..._diagnose.budget import Allotment, default_seconds
from ..._diagnose.finding import Finding, Stage, Topic
from ..._diagnose.locate import Locator, Site, reaches_output
from ..._diagnose.locate.profile import profile
from ..._diagnose.queue import DiagnosisQueue
from ..._diagnose.switches import find_switch
from ..._dialects import FEATURES, Model, dialect, isolation
from ..._errors import InvalidProgram, NoReference, UsageError
from ..._judge import Outcome, Verdict
from ..._models.calls import each_inputs, sizes_of
from ..._models.source import load_with_source
from ..._program import Program, dtypes
from ..._program.cut import Trace
from ..._report.conclusion import listed
from ..._report.record import Report
from ..._report.text import counted
from ..._session.own_errors import Activity
from ..._session.session import Session, Settings
from . import delegation, driver
from .account import Account, judged_nodes
from .deeper import LaterFaults
from .export import LEAST_AIM, ExportCheck
from .later import LaterCalls
from .notices import Notices, needs_more_time
from .precision import PrecisionStage, require_cosine
from .schedule import Schedule
from .whole import Whole

_MANY_NODES = 16


def verify(
    model: Any,
    inputs: Any,
    dims: models.Dims,
    settings: Settings,
    options: models.DriverOptions | None = None,
    allowed: Collection[str] = (),
    source: Any = None,
    gradients: bool = False,
    min_cosine: float | None = None,
) -> Report:
    """Check a model and name its faulty nodes.

    `allowed` names the operators that may go unchecked. `source` is what the model was made from.
    """
    options = options or models.DriverOptions()
    require_cosine(min_cosine)
    reads = chain(models.files_of(model, inputs), models.files_of(source))
    with Session(replace(settings, reads=reads), "verify") as session:
        session.progress("loading the model")
        session.shortfall = "it stopped before the first check, so the whole model is left"
        section: dict[str, Any] = session.details.setdefault("model", {"path": None})
        path = None
        if isinstance(model, str | os.PathLike):
            path = os.path.abspath(os.path.expanduser(model))
            section.update(path=os.fspath(model), arguments=_arguments(model, inputs, dims, options, allowed))
            if isinstance(source, str | os.PathLike):
                section["arguments"] += ["--source", os.fspath(source)]
            section["arguments"] += ["--gradients"] * gradients
            section["arguments"] += [] if min_cosine is None else ["--min-cosine", f"{min_cosine:g}"]
        loaded, made_from = load_with_source(
            model, source, inputs, dims, settings.seed, lambda: session.checker.backend.dialect, options
        )
        export = made_from and ExportCheck(session, loaded, made_from)
        loaded = models.with_gradients(loaded, gradients, possible=not session.checker.backend.lowers)
        suffix = FEATURES[loaded.program.dialect].model_suffix  # another suffix means that it was converted
        section["repairable"] = (path or "").lower().endswith(suffix) and not options.flags
        if export:
            export.compare()
        if not (made_from and made_from.failure):
            ready = driver.prepared(session, loaded, options.conversions)
            session.recall(lambda: ready.program.ops)
            others = models.other_outputs(path, loaded.program)
            # What a faulty export does to the outputs must not be put down to precision as well.
            comparable = source is not None and not (export and export.faults)
            precision = PrecisionStage(session, made_from if comparable else None, min_cosine)
            precision.source = precision.source or (None if ready.program is loaded.program else loaded)
            _, whole = examine(session, ready, others, allowed, precision, last=True)
            with session.reporting():
                driver.conclude(session, loaded, whole.as_given, options)
            explained = options.conversions or any(
                each.stage is Stage.PRECISION or each.verdict is not Verdict.IMPRECISE
                for each in session.findings
            )
            if export and not explained and precision.aim >= LEAST_AIM:
                export.account_for(whole.as_given)
            del _, whole, precision  # which hold the trace
        if export:
            export.finish()
    return session.report


def _arguments(
    model: str | os.PathLike[str],
    inputs: object,
    dims: models.Dims,
    options: models.DriverOptions,
    allowed: Collection[str],
) -> list[str]:
    """The arguments of `opvet verify` that check the same model on the same inputs."""
    pairs = [
        *(
            ("--inputs", os.fspath(each))
            for each in each_inputs(inputs)
            if isinstance(each, str | os.PathLike)
        ),
        *(("--dim", f"{name}={','.join(map(str, sizes_of(given)))}") for name, given in dims.items()),
        *(("--input-dim", f"{name}={','.join(map(str, shape))}") for name, shape in options.shapes.items()),
        *((f"--fill{value}", name) for name, value in options.fills.items()),
        *((f"--{conversion}",) for conversion in options.conversions),
        *([("--allow-unchecked", ",".join(allowed))] if allowed else []),
    ]
    return [os.fspath(model), *(word for pair in pairs for word in pair)]


def examine(
    session: Session,
    model: Model,
    other_outputs: Sequence[str],
    allowed: Collection[str],
    precision: PrecisionStage,
    share: float = 1.0,
    last: bool = False,
) -> tuple[Locator, Whole]:
    """Check a model and all its parts, and diagnose what fails. The session learns what was left unchecked.

    Diagnosis gets this `share` of the time that is left after the checks. If these are the run's `last`
    checks, it is complete even if its time ends during diagnosis.
    """
    program, errors = model.program, session.errors
    began = session.started if last else time.monotonic()
    session.shortfall = (
        f"the reference was still running, with {counted(len(program.nodes), 'node')} left to check"
    )
    session.exemptions, session.gaps = "", []
    for note in model.notes:
        session.note(note)
    session.progress("recording the reference")
    trace = _traced(session, model, model)
    isolation.release()  # the fork still has the memory that it made the trace in
    queue, notices = DiagnosisQueue(session, share=share), Notices(session)

    def add(site: Site) -> None:
        queue.add(site.program, site.outcome, site.nodes, site.history)
        notices.tell(site)

    seconds = session.settings.seconds or default_seconds(session.checker.backend)
    search = Locator(trace, session, add, Allotment(seconds))
    whole, account, failures = Whole(session, model, search), None, errors.unchecked
    try:
        search.check_suspects(model.original)
        # The parts come first: they are cheaper than the whole, and say more if the time runs out.
        search.check_nodes()
        search.check_twins()
        session.progress("the whole model")
        with session.checker.impatient(bool(search.hung)):
            whole.check(allowed)
        with session.reporting():
            delegation.summarise(session, program)
        schedule = Schedule(session, search, began)
        if session.checker.backend.fuses:
            search.check_cones(lambda: schedule.left() > 0)
            search.check_stretches(lambda: schedule.left() > 0)
        if whole.is_suspect:
            search.check_rest()
        account = Account(model, search, whole, other_outputs, allowed)
    finally:
        try:
            whole.settle(searched=account is not None)
        finally:
            _summarise(session, model, search, whole, account)
    session.shortfall, session.exemptions = account.shortfall, account.exemptions
    session.save()
    spent = time.monotonic() - began
    if last and schedule.left() <= 0 and not model.later:
        needs_more_time(session, "a look at what the model's own types lose")
    else:
        with session.checking():
            precision.check(model, search, whole)
    faults = LaterFaults(session, add, search, lambda call: _traced(session, model, call), allowed)
    LaterCalls(session, model, whole, search, faults, precision).check(last, spent, schedule.left)
    if failures := errors.unchecked - failures:
        session.shortfall = f"opvet itself failed in {counted(failures, 'check')}"
    if search.cut_short:
        needs_more_time(session, "a search of more groups of nodes, for faults that the outputs do not show")
    if search.narrowing.left <= 0:
        needs_more_time(session, "narrowing the faults down to fewer nodes")
    session.save()
    with errors.contained(Activity.DIAGNOSING):
        _diagnose(session, queue, schedule.for_diagnosis())
    with errors.contained(Activity.DIAGNOSING):
        _relate_to_the_model(session, whole.model, whole.outcome, search, seconds / 3)
        faults.relate()
    search.sites += [site for site, _ in faults.sites]
    return search, whole


def _traced(session: Session, model: Model, call: Model) -> Trace:
    try:
        return dialect(call.program.dialect).trace(call.program, partial(_stand_in, session, model))
    except (InvalidProgram, NoReference) as error:
        raise UsageError(
            f"The model does not run on these inputs: {error}. Check their shapes and values."
        ) from error


def _stand_in(session: Session, model: Model, case: Program) -> Sequence[np.ndarray]:
    """Results for a node that has no reference: the backend's, or else made-up ones."""
    op = dialect(case.dialect).qualified_name(case.nodes[0])
    with contextlib.suppress(NoReference):
        return _without_nan(session, op, session.checker.results(case))
    if not hasattr(model, "invented"):
        raise NoReference("the backend did not run it either")
    made: Sequence[np.ndarray] = model.invented(case)
    session.note(f"Neither the reference nor the backend runs {op}. The nodes behind it got made-up values.")
    return made


def _without_nan(session: Session, op: str, given: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """Replace NaN by made-up values. On NaN, the later nodes would pass whatever they compute."""
    results = list(given)
    for place, values in enumerate(given):
        dtype = dtypes.name_of(values.dtype)
        if dtypes.is_float(dtype) and (lost := np.isnan(wide := dtypes.widen(values))).any():
            drawn = np.random.default_rng(place).standard_normal(values.shape)
            results[place] = dtypes.convert(np.where(lost, drawn, wide), dtype)
            session.note(f"The backend gives NaN for {op}. Any nodes behind it got made-up values instead.")
    return results


def _diagnose(session: Session, queue: DiagnosisQueue, seconds: float) -> None:
    """Every node has been checked by now, so the run is complete even if the time ends here."""
    with contextlib.suppress(OutOfTime):
        queue.drain(session.checker, seconds)
    findings = session.finding_set.findings
    if left := sum(not each.trigger and Topic.NOT_AGAIN not in each.topics for each in findings):
        needs_more_time(session, f"the smallest case and the trigger of {counted(left, 'finding')}")


def _relate_to_the_model(
    session: Session, model: Model, whole: Outcome, search: Locator, seconds: float
) -> None:
    """Learn whether each finding reaches an output, and whether its switch works in the model too."""
    findings, until = session.finding_set.findings, time.monotonic() + seconds
    with contextlib.suppress(OutOfTime):
        for done, finding in enumerate(findings):
            session.progress("following faults to the output", done, len(findings))
            if time.monotonic() > min(until, session.deadline):
                needs_more_time(
                    session, f"the effect on the outputs of {counted(len(findings) - done, 'finding')}"
                )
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
        noted = finding.without_note(Topic.SWITCH).with_note(note)
        session.finding_set.amend(finding.id, switch=switch, notes=noted.notes, topics=noted.topics)


def _summarise(
    session: Session, model: Model, search: Locator, whole: Whole, account: Account | None
) -> None:
    """Say what was checked and what was not. Without an `account`, the run was cut short."""
    nodes = search.parts.nodes
    judged = account.judged if account else judged_nodes(search, whole)

    def why_not(index: int) -> str:
        if account and index not in account.needed:
            return "unused"
        verdict = search.alone.get(index, Verdict.UNDECIDED if account else None)
        return "not reached" if verdict is None else "empty" if verdict.judged else str(verdict)

    left = Counter(why_not(index) for index in range(len(nodes)) if index not in judged)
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
    others = f" ({listed(dict(left.most_common()))})" if left else ""
    session.summary += [f"Nodes: {len(judged):,} of {total:,} checked{others}.", *whole.lines()]
    if account:
        session.gaps = account.lines()
    elif whole.own is None and (waiting := len(nodes) - len(search.alone.keys() | judged)):
        session.shortfall = f"{waiting:,} of {counted(total, 'node')} and the whole model are left to check"
    elif whole.own is None:
        session.shortfall = "each node was run alone, but the whole model is left to check"
    else:
        session.shortfall = f"it stopped while checking groups of nodes together{session.left_of_step}"
