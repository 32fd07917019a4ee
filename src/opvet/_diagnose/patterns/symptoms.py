"""Sentences for faults that are not wrong values: a shape, a dtype, a stray write, a crash."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ..._judge import Outcome, Symptom
from ..._program import dtypes


def _shape(outcome: Outcome) -> str:
    if outcome.expected is None or outcome.subject not in outcome.actual:
        return outcome.reason
    came, right = outcome.actual[outcome.subject], outcome.expected.values[outcome.subject].data
    return f"the result has shape {list(came.shape)} instead of {list(right.shape)}"


def _dtype(outcome: Outcome) -> str:
    if outcome.expected is None or outcome.subject not in outcome.actual:
        return outcome.reason
    came, right = outcome.actual[outcome.subject], outcome.expected.values[outcome.subject]
    return f"the result is {dtypes.name_of(came.dtype)} instead of {right.dtype}"


_STATEMENTS: Mapping[Symptom | None, Callable[[Outcome], str]] = {
    Symptom.SHAPE: _shape,
    Symptom.DTYPE: _dtype,
    Symptom.INPUT_CHANGED: lambda outcome: f"the input {outcome.subject} is overwritten",
    Symptom.STRAY_WRITE: lambda outcome: f"memory beside {outcome.subject} is overwritten",
    Symptom.RESULT_CHANGED: lambda _: "a later call overwrites the results of an earlier one",
    Symptom.ALIASING: lambda _: "the values are right, but not which tensors share memory",
    Symptom.THREW: lambda _: "the backend accepts the program, then throws when it is run",
    Symptom.DIED: lambda _: "the process dies",
    Symptom.HUNG: lambda _: "the call does not return",
}


def statement(outcome: Outcome) -> str | None:
    say = _STATEMENTS.get(outcome.symptom)
    return say(outcome) if say else None
