"""Watching a block of the running program. Here it is the judge that gets a process of its own."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

from ... import _custom
from ..._backends.worker import serve, torch_settings
from ..._backends.worker.live import tap
from ..._backends.worker.live.spool import Spool
from ..._backends.worker.live.watcher import Watcher
from ..._errors import UsageError
from ..._report.log import captured_output
from ..._report.record import Report
from ..._session.session import Settings
from ..._tuning import own_process
from .judging import judge_program
from .plan import discard, for_rank, plan_for

_READY = "ready"


@contextlib.contextmanager
def watching(settings: Settings, every: int | None, reports: list[Report]) -> Iterator[None]:
    """Watch the block's calls. The report is appended to `reports` however the block ends."""
    if tap.handler is not None:
        raise UsageError("This process is being watched already. Use one watch at a time.")
    plan = plan_for(settings, every)
    with contextlib.ExitStack() as stack:
        stack.callback(discard, plan["spool"])
        process = subprocess.Popen(
            own_process(judge), stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        stack.callback(_end, process)
        assert process.stdin and process.stdout
        _send(process.stdin, (for_rank(settings), plan["spool"], _custom.pack_operators()))
        _receive(process.stdout)
        for preload in plan["preloads"]:
            if not any(vars(module).get("__file__") == preload for module in _modules()):
                serve.import_preload(preload)
        stack.enter_context(torch_settings.applied(plan["options"]))
        spool = Spool(plan["spool"], lambda: process.poll() is None)
        watcher = Watcher(spool, plan["device"], settings.seed, every, plan["meanings"])
        failure = ""
        watcher.start()
        try:
            yield
        except BaseException as error:
            failure = f"The block ended on {type(error).__name__}."
            raise
        finally:
            watcher.stop()
            with contextlib.suppress(OSError):  # its time has run out, and its report waits
                _send(process.stdin, failure)
            with contextlib.suppress(*[Exception] * bool(failure)):  # the block's own error goes first
                reports.append(_receive(process.stdout))


def judge() -> None:
    """The main function of the judge's process."""
    replies = open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(2, 1)
    requests = open(os.dup(0), "rb")  # noqa: SIM115
    settings, spool, operators = pickle.load(requests)
    reply: object
    try:
        _custom.unpack_operators(operators)
        with captured_output() as capture:
            reply = judge_program(_Block(spool, requests, replies), replace(settings, log=capture.file))
    except UsageError as error:
        reply = error
    discard(spool)
    with contextlib.suppress(OSError):
        _send(replies, reply)
    os._exit(0)


class _Block:
    def __init__(self, spool: str, requests: IO[bytes], replies: IO[bytes]) -> None:
        self.spool, self._requests, self._replies = spool, requests, replies
        self._failure: str | None = None

    def start(self) -> None:
        threading.Thread(target=self._await_end, daemon=True).start()
        _send(self._replies, _READY)

    def is_running(self) -> bool:
        return self._failure is None

    def in_charge(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def failure(self) -> str:
        return self._failure or ""

    def remark(self) -> str:
        return ""

    def _await_end(self) -> None:
        try:
            self._failure = pickle.load(self._requests)
        except EOFError:
            self._failure = "The program's process died inside the block."


def _end(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with contextlib.suppress(OSError), process:  # closing flushes what a judge that has ended did not read
        pass
    process.wait()


def _modules() -> list[Any]:
    return [module for module in list(sys.modules.values()) if isinstance(module, type(sys))]


def _send(stream: IO[bytes], value: object) -> None:
    """Both ends are this same opvet, so unlike a backend's process, they may share pickles."""
    pickle.dump(value, stream)
    stream.flush()


def _receive(stream: IO[bytes]) -> Any:
    try:
        reply = pickle.load(stream)
    except EOFError:
        raise RuntimeError("opvet's judge has failed; its error went to standard error.") from None
    if isinstance(reply, UsageError):
        raise reply
    return reply
