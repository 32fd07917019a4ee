"""What a `Worker` needs of the place where its process runs."""

from __future__ import annotations

from typing import Protocol

from .worker.messages import BatchRequest, ReachRequest, Reply, RunRequest, StartRequest

Request = RunRequest | BatchRequest | ReachRequest


class Died(Exception):
    """The worker ended in the middle of a request."""

    def __init__(self, cause: str, killed: bool = False) -> None:
        super().__init__(cause)
        self.killed = killed  # by a signal from outside, as when a machine shuts down


class Hung(Exception):
    """The worker did not answer in time, and was killed."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"no answer in {seconds:.0f} s")


class Channel(Protocol):
    """The way to one process at a time. After any exception, `end` must precede the next `start`."""

    cuts: int  # how often a lost connection had the process replaced, unasked
    loss: str  # why its machine was given up, or ""

    def start(self, greeting: StartRequest) -> None:
        """Launch the process without waiting for it. Raises UsageError."""

    def started(self, seconds: float) -> Reply:
        """The reply to the greeting. Raises Died or Hung."""

    def exchange(self, request: Request | None, seconds: float) -> Reply:
        """The reply to a request or, for None, the next reply to a batch. Raises Died or Hung."""

    def kill(self) -> None:
        """End the process at once. Any thread may call this."""

    def end(self) -> None:
        """End the process, and be ready for another."""

    def close(self) -> None:
        """End the process, and free all else."""
