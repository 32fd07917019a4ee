"""Ask a finding's dialect for its part of the repro."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..._diagnose.finding import Finding
from ..._dialects.literals import Attachments
from ..._dialects.repro import ReproCase, Steps, repro_writer
from ..._judge import Symptom
from ..._program import Program, dtypes
from ..listing import listing, role_names
from ..target import Target
from .symptoms import expectation_of


def script_names(program: Program) -> Callable[[str], str]:
    """Gives each value's name in the script. It is made up, so no text of a Program's becomes code."""
    writer = repro_writer(program.dialect)
    return role_names(program, writer.variable_for, writer.RESERVED)


def steps_of(finding: Finding, target: Target, attachments: Attachments, poison: bool) -> Steps:
    """With `poison`, the script fills the device's free memory before the call."""
    program, outcome, rename = finding.program, finding.outcome, script_names(finding.program)
    earlier = tuple(call.renamed(script_names(call)) for call in program.earlier)
    if expected := outcome.expected:
        expected = replace(expected, values={rename(name): each for name, each in expected.values.items()})
    on_device = target.name.partition(":")[2] != "cpu"
    results = expectation_of(finding).values.values() if poison and on_device else ()
    case = ReproCase(
        replace(program.renamed(rename), earlier=earlier),
        expected,
        target.script,
        target.options,
        on_device,
        listing,
        poisoned=[value.data.size * dtypes.numpy_dtype(value.dtype).itemsize for value in results],
        waits=outcome.symptom in (Symptom.THREW, Symptom.HUNG),
        watched=rename(outcome.subject) if outcome.symptom is Symptom.STRAY_WRITE else None,
        keeps=outcome.symptom is Symptom.RESULT_CHANGED,
        own_calls=finding.own_calls,
        rename=rename,
    )
    return repro_writer(program.dialect).steps(case, attachments)


def could_pass_by_luck(finding: Finding) -> bool:
    """Whether the wrong elements may never have been written: they look like poison, or all is zero."""
    mismatch = finding.outcome.mismatch
    if mismatch is None or mismatch.dtype == "string":
        return False
    if not np.any(mismatch.actual):
        return True
    actual = np.asarray(mismatch.actual)[mismatch.bad]
    if not dtypes.is_float(mismatch.dtype):
        least, most = dtypes.integer_range(mismatch.dtype)
        return bool((actual == (-1 if least else most)).any())
    nans = np.ascontiguousarray(actual[np.isnan(actual)]).view(np.uint64)
    # Arithmetic makes NaNs with an empty payload, and rounding to a narrow type may empty it.
    return bool(
        nans.size and (dtypes.float_format(mismatch.dtype).digits < 24 or (nans << np.uint64(13)).any())
    )
