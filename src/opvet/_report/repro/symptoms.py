"""For each symptom, what a repro reads after the call and what it compares that with."""

from __future__ import annotations

from collections.abc import Callable

from ..._diagnose.finding import Finding
from ..._dialects import Evaluation, dialect
from ..._dialects.literals import Attachments, readable
from ..._dialects.repro import Steps, repro_writer
from ..._judge import Symptom
from ..._program import dtypes
from . import comparison
from .comparison import Comparison

_PRINTED = 1 << 16  # elements of a crashing case's right result that are worth keeping


def expectation_of(finding: Finding) -> Evaluation:
    """The reference's results, computed again if the finding does not hold them."""
    return finding.outcome.expected or dialect(finding.program.dialect).evaluate(finding.program)


def reading(
    finding: Finding, steps: Steps, rename: Callable[[str], str], attachments: Attachments
) -> tuple[str, Comparison]:
    """An expression for `actual`, and how to judge it. `rename` gives a value's name in the script."""
    program, outcome, subject = finding.program, finding.outcome, finding.outcome.subject
    writer = repro_writer(program.dialect)

    def array(name: str, dtype: str) -> str:
        return writer.as_array(steps.values[rename(name)], dtype)

    if steps.beside:
        actual, untouched = steps.beside
        return f"{actual}  # the memory round the tensor", comparison.of_unchanged(untouched, attachments)
    if outcome.symptom is Symptom.RESULT_CHANGED:
        return f"{steps.changed}  # results of earlier calls that have changed", comparison.of_literal("0")
    if outcome.symptom in (Symptom.VALUES, None):
        if (mismatch := outcome.mismatch) is None:
            raise ValueError("its results were not kept")
        return array(mismatch.name, mismatch.dtype), comparison.of_values(mismatch, attachments)
    if outcome.symptom is Symptom.INPUT_CHANGED:
        tensor = program.inputs[subject]
        actual = f"{array(subject, tensor.dtype)}  # an input, which the call must not change"
        return actual, comparison.of_unchanged(tensor.values, attachments)
    if alias := outcome.alias:
        shares = writer.shares_memory(*(steps.values[rename(name)] for name in (alias.result, alias.other)))
        return f"{shares}  # whether they share memory", comparison.of_literal(str(not alias.shared))
    if outcome.symptom is Symptom.ALIASING:
        raise ValueError("its results were not kept")
    expected = expectation_of(finding).values
    if outcome.symptom is Symptom.SHAPE and subject not in expected:
        return "len(outputs)", comparison.of_literal(str(len(program.outputs)))
    if outcome.symptom is Symptom.SHAPE:
        shape = str(expected[subject].data.shape)
        return f"tuple({steps.values[rename(subject)]}.shape)", comparison.of_literal(shape)
    if outcome.symptom is Symptom.DTYPE:
        wanted = writer.dtype_text(expected[subject].dtype)
        return f"str({steps.values[rename(subject)]}.dtype)", comparison.of_literal(repr(wanted))
    name, value = next(iter(expected.items()))
    right = readable(dtypes.convert(value.data, value.dtype)) if value.data.size <= _PRINTED else None
    return array(name, value.dtype), comparison.of_completion(right, attachments)
