"""The requests that opvet sends to a worker, and the replies that come back.

Both sides import these types. `wire` carries them, and `cases` describes the case inside a request.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

import numpy as np

from .contract import Converted, StatedPrecision


class StartRequest(TypedDict):
    """The first request to a new process: import the preloads, and create the adapter."""

    do: Literal["start"]
    adapter: str  # a module of this package, such as ".adapters.torch", or the path of a plug-in's file
    device: str
    preloads: Sequence[str]
    options: Mapping[str, str]


class RunSettings(TypedDict, total=False):
    """How one case is to be run."""

    options: Mapping[str, str]  # these replace the user's options of the same name
    poison: int  # the byte that free memory holds
    want_kernel: bool  # whether to send back the generated source
    repeats: int  # how many more times to run it; the reply then has the time of the fastest run


class RunRequest(RunSettings):
    """Run one case, and send one reply."""

    do: Literal["run"]
    case: Mapping[str, Any]  # an `AtenCase` or an `OnnxCase`, as the adapter's dialect requires


class BatchRequest(TypedDict):
    """Run the cases in order, with one reply for each. The first reply that `ends_batch` is the last."""

    do: Literal["batch"]
    requests: Sequence[RunRequest]


class ReachRequest(TypedDict):
    """Look for a file of weights: see `shared_weights`. The reply is RAN if it is there, or else DECLINED."""

    do: Literal["reach"]
    file: Mapping[str, Any]


class ReplyStatus(str, enum.Enum):
    """How a request ended."""

    STARTED = "started"
    PRELOAD_FAILED = "preload failed"
    NOT_INSTALLED = "not installed"  # a module that the adapter needs is missing
    RAN = "ran"
    DECLINED = "declined"  # the runtime does not support the case
    THREW = "threw"  # the runtime accepted the case, and then raised an exception
    FAILED = "failed"  # the worker, the adapter or the machine failed, so nothing is known of the runtime
    LOST = "lost"  # the device is gone
    # A worker never sends these two. opvet uses them when no reply comes.
    DIED = "died"
    HUNG = "hung"
    SPOILT = "spoilt"  # nor this one: the device broke during a case that a new process then ran


class OtherWeights(NotImplementedError):
    """Declines a case whose checksums do not match the weights in its file. The reply is `retryable`."""


@dataclass(frozen=True, eq=False)
class Reply:
    """The answer to one request.

    Its fields are checked when it is made: in the worker, where most come from an adapter, and again
    when it arrives. A field of the wrong form raises TypeError or ValueError.
    """

    status: ReplyStatus
    reason: str = ""  # why the request did not succeed
    while_running: bool = False  # whether it was declined only after the device had begun to run it
    spoilt: bool = False  # whether the device no longer worked afterwards; opvet sets this
    retryable: bool = False  # whether the case was not to blame: see `OtherWeights` and `Died.killed`
    # These answer a StartRequest.
    description: Mapping[str, Any] = field(default_factory=dict)  # see `contract.Facts`
    preload: str = ""  # the one that failed
    # These answer a RunRequest. `contract.Adapter` explains the last six.
    results: Sequence[np.ndarray] = ()
    seconds: float = 0.0  # that the run took, without compiling
    overwrote: bool = False  # whether results that the same loaded model gave before have changed
    damage: Sequence[str] = ()
    overlaps: Sequence[tuple[int | str, Sequence[int]]] = ()
    left_out: Sequence[tuple[int, str]] = ()
    precision: StatedPrecision = field(default_factory=lambda: StatedPrecision())
    kernel: Mapping[str, str] = field(default_factory=dict)
    converted: Converted = field(default_factory=lambda: Converted())

    def __post_init__(self) -> None:
        if not all(isinstance(result, (np.ndarray, np.generic)) for result in self.results):
            raise TypeError("each result must be a NumPy array")
        if self.damage and (len(self.damage) != 2 or self.damage[0] not in ("input changed", "stray write")):
            raise ValueError('damage must be "input changed" or "stray write", and the name of an input')
        places = (at for each, others in self.overlaps for at in (each, *others) if not isinstance(at, str))
        if not all(at in range(len(self.results)) for at in places):
            raise ValueError("overlaps must hold names of inputs, and places among the results")
        if not all(isinstance(node, int) and isinstance(why, str) for node, why in self.left_out):
            raise TypeError("left_out must hold pairs of a node's index and a reason")
        if unknown := set(self.precision) - set(StatedPrecision.__annotations__):
            raise ValueError(f"precision has no key {unknown.pop()!r}")
        if not all(isinstance(source, str) for source in self.kernel.values()):
            raise TypeError("the source of a kernel must be text")
        if unknown := set(self.converted) - set(Converted.__annotations__):
            raise ValueError(f"converted has no key {unknown.pop()!r}")

    @staticmethod
    def from_wire(message: Any) -> Reply:
        """The Reply whose fields were sent. Raises ValueError if `message` is anything else."""
        try:
            return Reply(**{**message, "status": ReplyStatus(message["status"])})
        except (TypeError, KeyError, AttributeError) as error:
            raise ValueError("garbled message") from error

    @property
    def ran(self) -> bool:
        return self.status is ReplyStatus.RAN

    @property
    def ends_batch(self) -> bool:
        """After an error the worker waits, so that opvet can decide whether to restart it."""
        return self.status not in (ReplyStatus.RAN, ReplyStatus.DECLINED)
