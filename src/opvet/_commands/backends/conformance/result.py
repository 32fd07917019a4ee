"""The result of one check of an adapter."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass

from ...._backends.check import Checker, is_own_failure
from ...._errors import InvalidProgram
from ...._judge import Verdict
from ...._program import Program


class CheckState(enum.Enum):
    OK = "ok"
    DECLINED = "declined"  # allowed: such cases will be `unsupported`
    WARNING = "warning"  # verdicts stand, but a user may be misled
    FAILED = "FAILED"


@dataclass(frozen=True)
class Result:
    subject: str
    state: CheckState = CheckState.OK
    reason: str = ""


def by_any(checker: Checker, subject: str, programs: Iterable[Program]) -> Result:
    """Passes if any of the Programs does. Each tests the same thing through another operator.

    If one passes, the adapter works, and a failure of another is a kernel's fault for a sweep to find.
    """
    failure, refusal = "", ""
    for program in programs:
        try:
            outcome = checker.check(program)
        except InvalidProgram:  # this operator does not take the dtype
            continue
        if outcome.verdict is Verdict.OK:
            return Result(subject)
        if outcome.verdict.faulty or is_own_failure(outcome):
            failure = failure or f"{' + '.join(program.ops)} is {outcome.verdict}: {outcome.reason}"
        else:
            refusal = refusal or outcome.reason
    return (
        Result(subject, CheckState.FAILED, failure)
        if failure
        else Result(subject, CheckState.DECLINED, refusal)
    )
