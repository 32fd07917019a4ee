"""The answer to "is this Program right on this backend?"."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from .._dialects import Evaluation, Precision
from .._dialects.contract import Alias


class Verdict(str, enum.Enum):
    OK = "ok"
    IMPRECISE = "imprecise"
    WRONG = "wrong"
    CRASH = "crash"
    UNSUPPORTED = "unsupported"
    UNDECIDED = "undecided"

    def __str__(self) -> str:
        return self.value

    @property
    def faulty(self) -> bool:
        return self in (Verdict.IMPRECISE, Verdict.WRONG, Verdict.CRASH)

    @property
    def judged(self) -> bool:
        return self is Verdict.OK or self.faulty


class Symptom(str, enum.Enum):
    """How a faulty case shows."""

    VALUES = "values"
    SHAPE = "shape"
    DTYPE = "dtype"
    INPUT_CHANGED = "input changed"
    STRAY_WRITE = "stray write"  # into memory beside a tensor
    RESULT_CHANGED = "result changed"  # that an earlier call of the same loaded model handed out
    ALIASING = "aliasing"  # a result shares memory that it must not, or is a copy in place of a view
    THREW = "threw"
    DIED = "died"
    HUNG = "hung"


class Doubt(str, enum.Enum):
    """Why a case is `undecided`, for code that acts on the reason. `Outcome.reason` has the words."""

    OPEN = "open"  # the specification leaves the differing elements open
    REFERENCE = "reference"  # a second implementation sides with the backend
    ROUNDING = "rounding"  # rounding errors are as large as the difference
    NO_REFERENCE = "no reference"
    OWN_ERROR = "own error"  # opvet or its adapter failed


@dataclass(frozen=True)
class Bias:
    """A result that is off by a factor of 1 + `scale`, where rounding explains no more than `explained`."""

    scale: float
    explained: float


@dataclass(frozen=True, eq=False)
class Mismatch:
    """One result whose values are off. All arrays have its shape; floats are float64."""

    name: str
    dtype: str
    expected: np.ndarray
    actual: np.ndarray
    allowance: np.ndarray  # the error that is still `ok`; inf where the result is open
    bad: np.ndarray  # the elements that earn the verdict
    excess: float  # the largest error among them, in allowances; inf if none was allowed
    bias: Bias | None = None  # if only the errors together earn the verdict


@dataclass(frozen=True)
class StrayRows:
    """The rows of a giant tensor that are off."""

    axis: int
    extent: int  # of that axis
    size: int  # of a row, in elements
    first: int
    last: int
    count: int

    def __str__(self) -> str:
        which = f"row {self.first:,}" if self.count == 1 else f"from {self.first:,} to {self.last:,}"
        return f"{self.count:,} of its {self.extent:,} rows along axis {self.axis} ({which})"


@dataclass(frozen=True, eq=False)
class Outcome:
    verdict: Verdict
    reason: str = ""  # one line, for every verdict but `ok`
    symptom: Symptom | None = None  # for a faulty verdict
    mismatch: Mismatch | None = None  # the worst result, for Symptom.VALUES
    subject: str = ""  # the result or input that shows the symptom, if one does
    expected: Evaluation | None = None
    actual: Mapping[str, np.ndarray] = field(default_factory=dict)  # in the backend's own dtypes
    precision: Precision = field(default_factory=Precision)
    seconds: float = 0.0  # that the backend took to run it, without compiling
    # Of a giant case, whose arrays above hold one period, lined up with its tile.
    stray: StrayRows | None = None
    # Whether rounding kept this case from settling it, so that a case on other values might.
    unsettled: bool = False
    doubt: Doubt | None = None  # of an undecided case, if it is of one of these kinds
    # Whether the backend gave no results for a reason outside the case, so that asking again may help.
    retryable: bool = False
    alias: Alias | None = None  # for Symptom.ALIASING
    computed_wider: bool = False  # it passed only as float32 computes it; `expected` then has those values

    def without_arrays(self) -> Outcome:
        return self.changed(mismatch=None, expected=None, actual={})

    def changed(self, **fields: object) -> Outcome:
        """As `dataclasses.replace`, in a fifth of its time. Every case passes here twice."""
        other = object.__new__(Outcome)
        vars(other).update(vars(self), **fields)
        return other


def undecided(
    doubt: Doubt, reason: str, *, mismatch: Mismatch | None = None, unsettled: bool = False
) -> Outcome:
    """The outcome of a case that could not tell right from wrong."""
    return Outcome(Verdict.UNDECIDED, reason, mismatch=mismatch, unsettled=unsettled, doubt=doubt)
