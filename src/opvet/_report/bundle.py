"""A finding's own folder: all that a maintainer asks for."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from .._diagnose.finding import Finding
from .._dialects.repro import repro_writer
from .._errors import first_line
from .issue import DRIVER_FILE, issue_text
from .listing import listing, reason, samples
from .record import FindingRecord
from .repro import REPRO_FILE, repro_files
from .stored import save_finding
from .target import Target


def record_of(finding: Finding) -> FindingRecord:
    """A finding as the report lists it, but without its paths, which `write_bundle` adds."""
    program, outcome = finding.program, finding.outcome
    notes, origin = finding.notes, finding.origin
    try:
        (expected, actual), why, case = samples(outcome), reason(program, outcome), listing(program)
        case += tuple(f"source: {line}" for line in (listing(origin.program) if origin else ()))
    except Exception as error:  # a finding that cannot be spelt out is still a finding
        expected, actual, why, case = "", "", outcome.reason, ()
        notes += (f"opvet itself failed to list its case: {type(error).__name__}: {first_line(error)}.",)
    return FindingRecord(
        id=finding.id,
        verdict=outcome.verdict.value,
        stage=finding.stage.value,
        ops=program.ops,
        nodes=finding.nodes,
        source=origin.lines if origin else (),
        trigger=origin.trigger if origin else "" if finding.trigger is None else str(finding.trigger),
        pattern=finding.pattern,
        elements=int(program.elements),
        folder="",
        repro="",
        symptom=outcome.symptom.value if outcome.symptom else "",
        reason=why,
        case=case,
        expected=expected,
        actual=actual,
        neighbour=finding.neighbour,
        switch=dict(finding.switch),
        control=finding.control,
        rate=float(finding.rate),
        cases=finding.cases,
        needs_earlier_calls=bool(program.earlier),
        shrunk=finding.shrunk,
        reaches_output=finding.reaches_output,
        private=program.private or bool(origin and origin.program.private),
        notes=notes,
        cause=finding.cause,
    )


def write_bundle(finding: Finding, record: FindingRecord, target: Target, folder: Path) -> FindingRecord:
    """Fill the finding's empty folder, and return its record with the repro's path."""
    shown, culprit, origin = finding, target, finding.origin
    if origin and origin.exporter and origin.description:  # the repro is for the exporter's maintainers
        shown, culprit = (
            replace(finding, program=origin.program),
            Target.of(origin.exporter, origin.description),
        )
    try:
        files = repro_files(shown, culprit)
        record = replace(record, repro=f"{record.folder}/{REPRO_FILE}")
    except Exception as error:  # a finding without a script is still a finding
        files = {}
        excuse = f"It has no {REPRO_FILE} ({first_line(error)}); `opvet replay` runs it."
        record = replace(record, notes=(*record.notes, excuse))
    for name, source in finding.kernels.items():
        safe = name if name == DRIVER_FILE else "kernel-" + re.sub(r"[^A-Za-z0-9_.+-]", "_", name)[-100:]
        files[safe] = source.encode(errors="replace")
    with suppress(Exception):  # likewise
        program, runtime = finding.program, target.name.partition(":")[0]
        if source := repro_writer(program.dialect).driver_source(program, runtime):
            files[DRIVER_FILE] = source.encode()
    files["issue.md"] = issue_text(record, culprit, files).encode()
    save_finding(finding, target, folder, files)
    for name, contents in files.items():
        (folder / name).write_bytes(contents)
    return record
