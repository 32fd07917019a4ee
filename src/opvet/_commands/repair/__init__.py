"""`repair`: rewrite the faulty nodes of a model, and show that the result is right on the backend."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Collection
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any

from ... import _models as models
from ..._backends.check import OutOfTime
from ..._diagnose.finding import Stage
from ..._judge import Outcome, Verdict
from ..._models.files import check_readable
from ..._models.source import load_with_source
from ..._remedy.partition import operators_to_keep
from ..._report.precision import why
from ..._report.record import Report
from ..._report.text import counted, first_few
from ..._session.session import Session, Settings
from ..verify.export import LEAST_AIM
from ..verify.precision import PrecisionStage, request_of, require_cosine
from . import files
from .export import ExportRepair
from .latency import latencies
from .rounds import AppliedRemedy, RepairRounds

_NODES_NAMED = 3


def repair(
    model: Path,
    output: Path,
    inputs: Any,
    dims: models.Dims,
    settings: Settings,
    allowed: Collection[str] = (),
    source: Path | None = None,
    min_cosine: float | None = None,
) -> Report:
    """Repair `model`, and write the result to `output`. `allowed` names operators that may go unchecked."""
    path, target = (Path(os.path.abspath(each.expanduser())) for each in (model, output))
    check_readable(path, "model")
    require_cosine(min_cosine)
    editor = files.editor_for(path)
    writes = (*settings.writes, *files.outputs(path, editor.targets(target)))
    reads = chain(models.files_of(path, inputs), models.files_of(source))
    settings = replace(settings, reads=reads, writes=writes)
    with Session(settings, "repair") as session, tempfile.TemporaryDirectory() as scratch:
        session.details["model"] = {"path": os.fspath(model)}
        session.details["repair"] = {"output": None, "verified": False}
        session.progress("loading the model")
        loaded, made_from = load_with_source(
            path, source, inputs, dims, settings.seed, lambda: session.checker.backend.dialect
        )
        export = ExportRepair(session, editor, path, loaded, made_from) if made_from else None
        try:
            if export:
                export.run(Path(scratch), target.name)
                path, loaded, inputs, dims = export.path, export.model, export.inputs, {}
                # What a faulty export does to the outputs must not be put down to precision as well.
                made_from = None if export.remaining else export.source
            if export and export.source.failure:
                export.summarise()
                session.summary += [f"Remains: {text}" for _, text in export.remaining]
                session.ruling = 1, "Not repaired: it does not run on these inputs, and no file was written"
            else:
                precision = PrecisionStage(session, None if source is None else made_from, min_cosine)
                rounds = RepairRounds(session, editor, path, loaded, allowed, precision)
                while rounds.keep_wide(Path(scratch), target.name, inputs, dims):
                    pass
                while rounds.rewrite(Path(scratch), target.name, inputs, dims):
                    pass
                session.ruling = _deliver(rounds, Path(scratch), target, os.fspath(output), export)
        except (OutOfTime, KeyboardInterrupt):
            if not session.details["repair"]["output"]:
                session.note(f"The repair was not finished, so {output} was not written.")
            raise
    return session.report


def _deliver(
    rounds: RepairRounds, scratch: Path, target: Path, shown: str, export: ExportRepair | None
) -> tuple[int, str]:
    """Judge the latest model, and write it if it is any better. Returns the exit status and the last line."""
    session, latest = rounds.session, rounds.latest
    whole = _against_the_original(rounds)
    remaining = _remaining(rounds, whole)
    lossy = any(finding.stage is Stage.PRECISION for finding in session.findings)
    explained = lossy or any(verdict is not Verdict.IMPRECISE for verdict, _ in remaining)
    if export and not (explained or export.remaining) and rounds.precision.aim >= LEAST_AIM:
        export.account_for(latest.whole)
    remaining[:0] = export.remaining if export else ()
    _summarise(rounds, whole, [text for _, text in remaining])
    if export:
        export.summarise()
    rewritten = rounds.done or (export and export.rewrites)
    failing = sum(
        verdict.faulty and (session.settings.strict or verdict is not Verdict.IMPRECISE)
        for verdict, _ in remaining
    )
    if latest.whole.verdict.judged and not whole.verdict.judged:
        session.shortfall = (
            session.shortfall or f"its outputs could not be held to the original's ({whole.reason})"
        )
    if not latest.locator.judged and not latest.whole.verdict.judged:
        session.shortfall = session.shortfall or "nothing in it could be judged"
    if (failing or whole.verdict is Verdict.UNSUPPORTED) and session.checker.backend.partitions:
        with contextlib.suppress(OutOfTime):  # what was fixed is worth more than the advice
            _advise_on_the_partitioner(rounds)
    path = latest.path
    if not rewritten:
        if failing:
            return 1, "Not repaired: no remedy passed, and no file was written"
        if session.shortfall:
            return 3, f"The check is not complete: {session.shortfall}. No file was written"
        path = scratch / target.name
        files.save(rounds.open_latest(), path)
    files.install(rounds.editor.targets(path), rounds.editor.targets(target))
    session.details["repair"].update(output=os.fspath(target), verified=not (failing or session.shortfall))
    if failing:
        return 1, f"Partly repaired: {shown} still has {counted(failing, 'fault')}"
    if session.shortfall:
        return 3, f"{shown} was rewritten, but the check is not complete: {session.shortfall}"
    done = f"Repaired: {shown} was" if rewritten else f"Nothing was rewritten: {shown} is a copy,"
    return 0, f"{done} verified on this backend" + (
        f", but {session.exemptions}" if session.exemptions else ""
    )


def _against_the_original(rounds: RepairRounds) -> Outcome:
    """Judge the repaired file's results by the reference of the original model."""
    if rounds.latest is rounds.original:
        return rounds.latest.whole
    session, program = rounds.session, rounds.original.model.program
    session.progress("the repaired model against the original")
    if not program.outputs:
        return rounds.latest.whole
    outcome = session.checker.check(program, original=rounds.latest.request)
    session.count(program, outcome)
    return outcome


def _remaining(rounds: RepairRounds, whole: Outcome) -> list[tuple[Verdict, str]]:
    remaining = []
    for site in rounds.latest.locator.sites:
        verdict, nodes = site.outcome.verdict, first_few(site.nodes, _NODES_NAMED)
        remaining.append((verdict, f"{nodes}: {verdict}; {rounds.why_left(site)}."))
    for outcome in (whole, rounds.latest.whole, rounds.latest.entire.outcome, *rounds.latest.entire.later):
        seen = {verdict for verdict, _ in remaining}
        explained = outcome.verdict in seen or bool(seen - {Verdict.IMPRECISE})
        if outcome.verdict not in (Verdict.OK, Verdict.UNDECIDED) and not explained:
            remaining.append((outcome.verdict, f"the whole model: {outcome.verdict} ({outcome.reason})."))
    if assessment := rounds.precision.latest:
        for fault in assessment.faults:
            names = [assessment.study.roundings.node_of(name).name for name in fault.places]
            remaining.append((Verdict.WRONG, f"{first_few(names, _NODES_NAMED)}: {why(fault.reason)}."))
    return remaining


def _summarise(rounds: RepairRounds, whole: Outcome, remaining: list[str]) -> None:
    session, section = rounds.session, rounds.session.details["repair"]
    section.update(
        rewrites=[asdict(rewrite) for rewrite in rounds.rewrites.values()],
        remaining=remaining,
        whole={"verdict": str(whole.verdict), "reason": whole.reason},
    )
    if rounds.done:
        session.summary[:] = [f"After the repair, {line[0].lower()}{line[1:]}" for line in session.summary]
        if rounds.kept_wide:
            section["precision"] = asdict(rounds.kept_wide)
            session.summary += rounds.kept_wide.lines()
        session.summary += map(_described, rounds.rewrites.values())
        session.progress("timing")
        runs = rounds.original.whole.verdict not in (Verdict.CRASH, Verdict.UNSUPPORTED)
        if runs and (timed := latencies(session.checker, request_of(rounds.given), rounds.latest)):
            before, after = timed
            section["latency"] = {"original": before, "repaired": after}
            change = f"{after / before - 1:+.0%}"
            session.summary.append(f"Latency: {_ms(before)} before, {_ms(after)} after ({change}).")
    session.summary += [f"Remains: {text}" for text in remaining]


def _advise_on_the_partitioner(rounds: RepairRounds) -> None:
    session, latest, locator = rounds.session, rounds.latest, rounds.latest.locator
    session.progress("searching for operators to keep from the partitioner")
    sites = [site.program for site in locator.sites]
    if latest.whole.verdict is Verdict.UNSUPPORTED:  # the partitioner took what the runtime then refused
        refused = [index for index, verdict in locator.alone.items() if verdict is Verdict.UNSUPPORTED]
        kinds = {locator.parts.signature([index]): index for index in refused}
        sites += filter(None, (locator.parts.case([index]) for index in kinds.values()))
    kept = operators_to_keep(
        session.checker, sites or [latest.model.program], rounds.original.model.program, latest.request
    )
    if kept:
        session.details["repair"]["keep"] = list(kept.operators)
        which = "The written model" if rounds.done else "The model"
        session.summary += [
            f"{which} is right with --option keep={','.join(kept.operators)}. In your export script:",
            kept.partitioner,
        ]


def _described(rewrite: AppliedRemedy) -> str:
    nodes = first_few(rewrite.nodes, _NODES_NAMED)
    scope = (
        "across the trigger" if rewrite.across_trigger else "of these nodes' shapes and range of values only"
    )
    cost = _ms(rewrite.seconds) + (f", was {_ms(rewrite.plain_seconds)}" if rewrite.plain_seconds else "")
    evidence = f"It passed {counted(rewrite.cases, 'case')} {scope}"
    return f"Rewrote {nodes}: {rewrite.remedy}. {evidence}; alone: {cost}."


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 1 else f"{seconds:.2f} s"
