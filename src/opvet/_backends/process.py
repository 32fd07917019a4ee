"""Starts a worker process, exchanges messages with it, and stops it."""

from __future__ import annotations

import math
from collections.abc import Callable

from .._errors import Lost, UsageError
from .channel import Channel, Died, Hung, Request
from .description import Description, read_description
from .local import LocalChannel
from .registry import BackendSpec, install_hint
from .ssh.remote import SshChannel
from .worker.messages import Reply, ReplyStatus, StartRequest

_START_SECONDS = 300.0


class Worker:
    """A backend's process. It starts in the background, and again on the next request after it ends.

    One thread uses it at a time; any thread may `kill` it. `deadline` gives the end of the whole run, past
    which no other machine is waited for.
    """

    def __init__(self, spec: BackendSpec, deadline: Callable[[], float] = lambda: math.inf) -> None:
        self.spec = spec
        self.channel: Channel = (
            SshChannel(spec.ssh, spec.python, deadline) if spec.ssh else LocalChannel(spec.python)
        )
        self._description: Description | None = None
        self._runs = self._greeted = False
        self.start()

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Launch the process unless it runs, without waiting for it."""
        if self._runs:
            return
        spec = self.spec
        greeting = StartRequest(
            do="start",
            adapter=spec.adapter,
            device=spec.device,
            preloads=spec.preloads,
            options={**spec.options},
        )
        self.channel.start(greeting)
        self._runs, self._greeted = True, False

    @property
    def description(self) -> Description | None:
        """What `describe` gave, or None. It never waits, so any thread may ask."""
        return self._description

    @property
    def cuts(self) -> int:
        """How often a lost connection had the process replaced, and a request repeated."""
        return self.channel.cuts

    @property
    def starts_quickly(self) -> bool:
        """Whether its next process will be a fork of one that has imported the runtime."""
        return isinstance(self.channel, LocalChannel) and self.channel.starts_quickly

    @property
    def loss(self) -> str:
        """Why the machine that it runs on was given up, or ""."""
        return self.channel.loss

    def describe(self) -> Description:
        """Wait for the backend to start, and say what it is. Raises UsageError if it cannot start."""
        if self._description is None:
            self._greet()
        assert self._description
        return self._description

    def ask(self, request: Request, seconds: float) -> Reply:
        """The reply to one request. Raises Died, Hung, or Lost if it does not start again."""
        self._greet()
        return self._awaited(lambda: self.channel.exchange(request, seconds))

    def next_reply(self, seconds: float) -> Reply:
        """The next reply to a BatchRequest. Raises Died or Hung."""
        return self._awaited(lambda: self.channel.exchange(None, seconds))

    def kill(self) -> None:
        """End the process and whatever it started."""
        self.channel.kill()

    def end(self) -> None:
        """End the process, but keep what the next one can use, such as the files on another machine."""
        self._runs = False
        self.channel.end()

    def stop(self) -> None:
        self._runs = False
        self.channel.close()

    def _greet(self) -> None:
        try:
            self._await_start()
        except UsageError as error:
            if self._description is None:
                raise
            raise Lost(f"{self.spec} did not start again. {error}") from error

    def _await_start(self) -> None:
        self.start()
        if self._greeted:
            return
        spec = self.spec
        try:
            reply = self._awaited(lambda: self.channel.started(_START_SECONDS))
        except (Died, Hung) as error:
            raise UsageError(
                f"The process for {spec} did not start: {error}. {spec.interpreter} must be Python 3.9 or "
                "later with NumPy and the runtime, and each --preload must import in it."
            ) from error
        if reply.status is not ReplyStatus.STARTED:
            self.stop()
            raise UsageError(_start_failure(spec, reply))
        try:
            self._description = read_description(reply.description)
        except ValueError as flaw:
            self.stop()
            raise UsageError(
                f"The adapter for {spec} describes itself wrongly: {flaw}. See docs/extending.md."
            ) from None
        self._greeted = True

    def _awaited(self, wait: Callable[[], Reply]) -> Reply:
        try:
            return wait()
        except BaseException:
            self.end()  # half a message may be left in the pipe
            raise


def _start_failure(spec: BackendSpec, reply: Reply) -> str:
    error = reply.reason
    if reply.status is ReplyStatus.PRELOAD_FAILED:
        return f"--preload {reply.preload} failed in {spec.interpreter}: {error}. Fix it, or leave it out."
    if reply.status is ReplyStatus.NOT_INSTALLED:
        return (
            f"{spec} is not installed for {spec.interpreter}: {error}. Name an interpreter that has it with "
            f"--python, or get it: {install_hint(spec)}"
        )
    return f"{spec} is not usable: {error}"
