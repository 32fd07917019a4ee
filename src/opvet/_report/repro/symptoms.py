"""For each symptom, what a repro reads after the call and what it compares that with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from ..._diagnose.finding import Finding
from ..._dialects import Evaluation, dialect
from ..._judge import Symptom
from ..._program import dtypes
from . import comparison
from .comparison import Comparison
from .values import Attachments

_PRINTED = 1 << 16  # elements of a crashing case's right result that are worth keeping


class Reader(Protocol):
    """How a dialect's script gets at values after the call. Names are those of the finding's Program."""

    def result(self, name: str) -> str:
        """A result or an input, as the runtime holds it."""

    def array(self, name: str, dtype: str) -> str:
        """The same as a NumPy array of a `comparison.readable` type."""

    def dtype(self, name: str) -> str:
        """The text that the runtime's `str(x.dtype)` gives for this type."""


def expectation_of(finding: Finding) -> Evaluation:
    return finding.outcome.expected or dialect(finding.program.dialect).evaluate(finding.program)


def reading(finding: Finding, reader: Reader, attachments: Attachments) -> tuple[list[str], Comparison]:
    symptom = finding.outcome.symptom or Symptom.VALUES
    actual, compared = _READINGS.get(symptom, _completion)(finding, reader, attachments)
    return [f"actual = {actual}"], compared


def _values(finding: Finding, reader: Reader, attachments: Attachments) -> tuple[str, Comparison]:
    mismatch = finding.outcome.mismatch
    if mismatch is None:
        raise ValueError("its results were not kept")
    return reader.array(mismatch.name, mismatch.dtype), comparison.of_values(mismatch, attachments)


def _shape(finding: Finding, reader: Reader, _: Attachments) -> tuple[str, Comparison]:
    name, values = finding.outcome.subject, expectation_of(finding).values
    if name not in values:
        return "len(outputs)", comparison.of_literal(str(len(finding.program.outputs)))
    return f"tuple({reader.result(name)}.shape)", comparison.of_literal(str(values[name].data.shape))


def _dtype(finding: Finding, reader: Reader, _: Attachments) -> tuple[str, Comparison]:
    name = finding.outcome.subject
    wanted = reader.dtype(expectation_of(finding).values[name].dtype)
    return f"str({reader.result(name)}.dtype)", comparison.of_literal(repr(wanted))


def _input(finding: Finding, reader: Reader, attachments: Attachments) -> tuple[str, Comparison]:
    name = finding.outcome.subject
    tensor = finding.program.inputs[name]
    actual = f"{reader.array(name, tensor.dtype)}  # an input, which the call must not change"
    return actual, comparison.of_unchanged(tensor.values, attachments)


def _completion(finding: Finding, reader: Reader, attachments: Attachments) -> tuple[str, Comparison]:
    name, value = next(iter(expectation_of(finding).values.items()))
    right = (
        comparison.readable(dtypes.convert(value.data, value.dtype)) if value.data.size <= _PRINTED else None
    )
    return reader.array(name, value.dtype), comparison.of_completion(right, attachments)


_READINGS: dict[Symptom, Callable[[Finding, Reader, Attachments], tuple[str, Comparison]]] = {
    Symptom.VALUES: _values,
    Symptom.SHAPE: _shape,
    Symptom.DTYPE: _dtype,
    Symptom.INPUT_CHANGED: _input,
}
