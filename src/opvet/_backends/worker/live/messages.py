"""What `opvet watch` and the watched program tell each other.

The program gets one `WatchPlan`. It then writes files to the spool, and each file is one message: `Totals`,
a `Skipped`, a `WatchedCall` or a `WatchedRegion`. This module must not import NumPy or PyTorch.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, final

if TYPE_CHECKING:
    import numpy as np

    from ..contract import StatedPrecision


class WatchPlan(TypedDict):
    """What the program's side needs to know."""

    device: str  # a type of device, or "" for the CPU until the program computes on another
    preloads: Sequence[str]
    options: Mapping[str, str]
    seed: int
    every: int | None  # check one in so many repeats of a call; None to check what time allows
    spool: str  # the folder to write to
    judge: int  # the process that reads it
    meanings: Sequence[str]  # the operators that have a reference without a CPU kernel of PyTorch's


class _OperandRequired(TypedDict):
    values: np.ndarray
    strides: Sequence[int]
    offset: int


class Operand(_OperandRequired, total=False):
    """A copy of one tensor that a call takes."""

    rows: Sequence[int]  # of a large embedding table, the only rows that "values" holds
    of: int  # how many rows that table has


class CallStart(TypedDict):
    """What is known before a call runs. If the call kills the process, the file holds only this."""

    number: int  # counts the calls; a call is sent again, with the same number, along with its gradients
    op: str
    variant: str
    args: Mapping[str, Any]  # as in a stored Program; a tensor's name is its place among "inputs"
    inputs: Sequence[Operand]
    autocast: bool  # whether autocast may change the dtypes inside the call
    device: str
    place: str  # the file and line in the user's program
    precision: StatedPrecision
    options: Mapping[str, str]  # PyTorch's settings that differ from their defaults


class CallEnd(TypedDict):
    """Follows a `CallStart` if the call returned."""

    results: Sequence[np.ndarray | None]
    changed: Mapping[str, np.ndarray]  # the new values of the inputs that changed, by place


class CallThrew(TypedDict):
    """Follows a `CallStart` if the call did not return."""

    threw: bool  # False for an interruption, such as Ctrl-C


class CallGradients(TypedDict):
    """Follows a `CallEnd` once the program's backward pass has gone through the call."""

    seeds: Mapping[str, np.ndarray]  # the gradients of its results, by place
    gradients: Mapping[str, Sequence[np.ndarray]]  # of its inputs, by place; one for each use of an input


@final
class WatchedCall(CallStart, total=False):
    """A call as the judge reads it: its `CallStart`, with the keys of the parts that followed."""

    results: Sequence[np.ndarray | None]
    changed: Mapping[str, np.ndarray]
    threw: bool
    seeds: Mapping[str, np.ndarray]
    gradients: Mapping[str, Sequence[np.ndarray]]


class RegionCall(TypedDict):
    """One node of a compiled region's graph."""

    op: str
    variant: str
    args: Mapping[str, Any]  # as in a stored Program
    outputs: Sequence[str]
    place: str


class RegionValues(TypedDict):
    """As much of a compiled region as can be checked, and its values by their names in the graph."""

    calls: Sequence[RegionCall]
    operands: Mapping[str, Operand]
    taken: Mapping[str, Operand]  # results of the region that `calls` read, and do not compute
    outputs: Mapping[str, np.ndarray]
    written: Mapping[str, np.ndarray]  # the new values of operands


@final
class WatchedRegion(RegionValues):
    """One run of the forward or the backward graph of a compiled region."""

    region: str  # what to call it
    backward: bool
    device: str
    precision: StatedPrecision
    options: Mapping[str, str]


@final
class Skipped(TypedDict):
    """An operator, a kernel or a region whose calls cannot be checked."""

    op: str
    unchecked: str  # the reason
    random: bool  # then no check is owed
    device: str


class Counts(TypedDict):
    """How much the watcher saw."""

    calls: int
    distinct: int
    passed_over: int  # distinct calls that were never checked
    aside: float  # the share of the time for which the watcher was off
    elsewhere: Sequence[str]  # the other types of device that the program computed on
    unseen: Mapping[str, int]  # calls of the kernels that could not be checked, by name
    rank: str  # under `torchrun` and its like, or ""


@final
class Totals(TypedDict):
    """The last message of each process."""

    totals: Counts


if TYPE_CHECKING:  # Python 3.9 cannot evaluate these
    Part = CallStart | CallEnd | CallThrew | CallGradients | WatchedRegion | Skipped | Totals
    Message = WatchedCall | WatchedRegion | Skipped | Totals
