"""Runs Programs on one worker before a deadline, and restarts the worker when it must. It judges nothing."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from ..._dialects import Evaluation, dialect, isolation
from ..._errors import HostLost, InvalidProgram, Lost, NoReference, OutOfTime, UsageError
from ..._program import Program, dtypes
from ..._program.sequence import calls_of
from .. import Description, Died, Hung, Reply, ReplyStatus, Worker
from ..ssh.remote import MOST_CUTS
from ..worker.messages import BatchRequest, RunRequest, RunSettings
from .exports import evaluated, exported_graph
from .health import Health
from .sharing import Sharing

_FATAL = (ReplyStatus.DIED, ReplyStatus.HUNG)
_IMPATIENCE = 0.1  # of the backend's own patience
_HISTORY = 64
_HISTORY_ELEMENTS = 1 << 20
_ELEMENTS_A_SECOND = 1e6  # what a large case adds to the backend's patience


@dataclass(frozen=True)
class Prepared:
    """A Program whose request is ready to be sent."""

    program: Program
    request: RunRequest
    patience: float  # seconds after which it counts as hung


class Runner:
    """Owns a worker. One thread uses it at a time, and any method that runs a case may raise OutOfTime."""

    def __init__(self, worker: Worker, deadline: float = float("inf")) -> None:
        self.worker = worker
        self.deadline = deadline  # on the clock of `time.monotonic`
        self.patience: float | None = None  # seconds before a case is hung, if not the backend's own
        self.history: deque[Program] = deque(maxlen=_HISTORY)  # the latest that this process ran
        self.ops_run: set[str] = set()  # all that this process ran
        self._sharing = Sharing()
        self._health = Health(self._run_aside, self.restart)
        self._breaking: set[tuple[str, ...]] = set()  # the operators of the cases that have broken the device
        self._before_break: list[Program] = []  # the history of the last process that broke
        self._reruns = 0  # of the current case, after lost connections
        self._spare: Worker | None = None  # started ahead, for the next restart
        self._ahead: Mapping[Program, Evaluation] = {}  # the reference's results, computed with a batch's

    def close(self) -> None:
        for worker in (self.worker, self._spare):
            if worker:
                worker.stop()
        isolation.release()

    @property
    def backend(self) -> Description:
        return self.worker.describe()

    @contextlib.contextmanager
    def impatient(self, expects_hang: bool) -> Iterator[None]:
        """Wait less for cases that are like one which has hung already."""
        patience = self.patience
        if expects_hang:
            self.patience = min(patience or float("inf"), self.backend.patience * _IMPATIENCE)
        try:
            yield
        finally:
            self.patience = patience

    def restart(self) -> None:
        """Have the next case run in a new process."""
        self.worker.end()
        if self._spare:
            try:
                self._spare.describe()
            except UsageError as error:
                raise Lost(f"{self.worker.spec} did not start again. {error}") from error
            self.worker, self._spare = self._spare, self.worker
        elif self._needs_a_spare():
            self._spare = Worker(self.worker.spec)
        for worker in (self.worker, self._spare):
            if worker:
                worker.start()
        self._forget()

    def _needs_a_spare(self) -> bool:
        """More restarts are likely to follow. Only our CPU is sure to have room for a second process."""
        worker, backend = self.worker, self.worker.description
        return bool(backend and backend.device == "cpu" and not (worker.spec.ssh or worker.starts_quickly))

    def shares(self, values: np.ndarray) -> bool:
        """Whether the worker maps this array from disk, so that it need not be sent."""
        return self._sharing.place(values, self.worker) is not None

    def results(self, program: Program) -> Sequence[np.ndarray]:
        """The backend's results, not judged. Raises NoReference if it gives none."""
        reply = self._run(program, None)
        if not reply.ran:
            raise NoReference("the backend did not run it either")
        return reply.results

    def exported(self, program: Program, options: Mapping[str, str] | None = None) -> Program:
        """The graph that a backend which `exports` makes of a Program. Raises InvalidProgram."""
        case = self._prepare(program, dialect(program.dialect).evaluate(program), {"options": options or {}})
        reply = self.worker.ask(case.request, case.patience)
        if not reply.ran:
            raise InvalidProgram(reply.reason)
        graph = exported_graph(reply)
        names = {f"input_{place}": name for place, name in enumerate(program.inputs)}
        names |= zip(graph.outputs, program.outputs, strict=False)
        return graph.renamed(lambda name: names.get(name, f"exported/{name}"))

    def ask(
        self,
        program: Program,
        case: Mapping[str, Any],
        *,
        options: Mapping[str, str] | None = None,
        want_kernel: bool = False,
    ) -> Reply:
        """The worker's reply, not judged, to a `case` that the caller has built for `program`."""
        return self._run(program, None, {"options": options or {}, "want_kernel": want_kernel}, case)

    def _run(
        self,
        program: Program,
        expected: Evaluation | None,
        settings: RunSettings | None = None,
        case: Mapping[str, Any] | None = None,
        longer: float = 0,
    ) -> Reply:
        """Run the Program's earlier calls, then itself, or `case` in its place. `longer` adds patience."""
        if case is None and expected and self.backend.reuses and (calls := calls_of(program)):
            return self._run_calls(calls, expected, settings)
        is_used, cuts = bool(self.ops_run), self.worker.cuts
        for earlier in program.earlier:
            self._run(earlier, self._evaluated(earlier), settings)
        reply = self._send(self._prepare(program, expected, settings, case), longer)
        if self.worker.cuts > cuts and (program.earlier or (reply.status is ReplyStatus.HUNG and not case)):
            return self._after_cut(lambda: self._run(program, expected, settings, case, longer))
        if reply.spoilt and is_used and not (case and case.get("reuse")):
            return self._blamed(program, reply, lambda: self._run(program, expected, settings, case, longer))
        return reply

    def _evaluated(self, program: Program) -> Evaluation:
        return self._ahead.get(program) or dialect(program.dialect).evaluate(program)

    def _send(self, case: Prepared, longer: float = 0) -> Reply:
        """Run one case. If an error leaves the device broken, the next gets a new process."""
        reply = self._await(case.program, case.patience + longer, partial(self.worker.ask, case.request))
        return replace(reply, spoilt=True) if self._health.is_in_doubt(reply) and self._mends() else reply

    def _after_cut(self, run_again: Callable[[], Reply]) -> Reply:
        """A new process ran the case without its earlier calls, or was slow since it had to load again."""
        if self._reruns == MOST_CUTS:
            raise HostLost(f"the connection to {self.worker.spec.ssh} broke off {MOST_CUTS} times in a row.")
        self._reruns += 1
        try:
            self.restart()
            return run_again()
        finally:
            self._reruns -= 1

    def _mends(self) -> bool:
        history = list(self.history)
        if self.backend.exports or not self._health.restarts(self.backend.dialect):
            return False
        self._before_break = history
        return True

    def _blamed(self, program: Program, reply: Reply, run_again: Callable[[], Reply]) -> Reply:
        """The reply to a case after which the device was broken. It may have been so before the case."""
        if program.ops in self._breaking:
            return replace(reply, spoilt=True)
        if (again := run_again()).spoilt:
            self._breaking.add(program.ops)
        is_unexplained = again.ran and reply.status is ReplyStatus.THREW
        return self._unexplained(program, reply) if is_unexplained else again

    def _unexplained(self, program: Program, reply: Reply) -> Reply:
        """The reply to a case that threw on a broken device, and then ran in a new process.

        Once, another program may have reset the device. If it recurs, the backend is at fault.
        """
        recurs = program.ops in self._breaking or self._breaks_again(program)
        self._breaking.add(program.ops)
        if recurs:
            return replace(reply, spoilt=True)
        reason = f"the device stopped working, but a new process ran the case ({reply.reason})"
        return Reply(ReplyStatus.SPOILT, reason)

    def _breaks_again(self, last: Program) -> bool:
        """Whether the device breaks if the cases that led up to this one are run once more."""
        for program in (*takewhile(lambda each: each is not last, self._before_break), last):
            case = self._prepare(program, None)
            if self._await(program, case.patience, partial(self.worker.ask, case.request)).status in _FATAL:
                return True
        return self._mends()

    def _run_aside(self, program: Program, options: Mapping[str, str] | None = None) -> Reply:
        """Run a probe of opvet's own. It is no part of the history that a fault may depend on."""
        case = self._prepare(program, dialect(program.dialect).evaluate(program), {"options": options or {}})
        return self._await(None, self.backend.patience, partial(self.worker.ask, case.request))

    def _run_calls(self, calls: Sequence[Program], last: Evaluation, settings: RunSettings | None) -> Reply:
        """Make these calls on one loaded model, and give the reply to the last."""
        own = dialect(calls[0].dialect)
        expected = [*map(self._evaluated, calls[:-1]), last]
        for place, case in enumerate(own.encode_calls(calls, expected)):
            more = place + 1 < len(calls)
            reply = self._run(
                calls[place], expected[place], settings, case | {"keep": more, "reuse": place > 0}
            )
            if more and not reply.ran:
                return Reply(ReplyStatus.DECLINED, f"an earlier call did not run: {reply.reason}")
        return reply

    def _run_batch(self, cases: Sequence[Prepared]) -> list[Reply]:
        """Send the cases in one request. If the worker stops after an error, send the rest again."""
        replies: list[Reply] = []
        stopped, doubted = True, None
        try:
            for done, case in enumerate(cases):
                wait: Callable[[float], Reply] = self.worker.next_reply
                if stopped:
                    rest = BatchRequest(do="batch", requests=[each.request for each in cases[done:]])
                    wait = partial(self.worker.ask, rest)
                replies.append(reply := self._await(case.program, case.patience, wait))
                stopped = reply.ends_batch or done + 1 == len(cases)
                if doubted is None and self._health.is_in_doubt(reply):
                    doubted = done
                if stopped and doubted is not None:
                    replies[doubted:] = self._after_error(cases[doubted : done + 1], replies[doubted:])
                    doubted = None
        except BaseException:
            if not stopped:
                self.worker.end()  # replies are left in the pipe
            raise
        return replies

    def _after_error(self, cases: Sequence[Prepared], replies: list[Reply]) -> list[Reply]:
        """The replies to the first case of a batch that had an error, and to those that ran after it."""
        if replies[-1].status in _FATAL:  # the device can no longer be asked, so the errors are made again
            again = list(map(self._send, cases[:-1]))
            if not any(each.spoilt for each in again):
                return replies
            return [replies[0], *again[1:], self._send(cases[-1])]
        if not self._mends():
            return replies
        first = self._blamed(cases[0].program, replies[0], partial(self._send, cases[0]))
        again = [first, *map(self._send, cases[1:])]
        if not any(each.spoilt or each.status is ReplyStatus.SPOILT for each in again):
            cured = (
                at for at, was in enumerate(replies) if was.status is ReplyStatus.THREW and again[at].ran
            )
            if (place := next(cured, None)) is not None:
                again[place] = self._unexplained(cases[place].program, replies[place])
        return again

    def _prepare(
        self,
        program: Program,
        expected: Evaluation | None,
        settings: RunSettings | None = None,
        case: Mapping[str, Any] | None = None,
    ) -> Prepared:
        settings = settings or {}
        values = expected.values.values() if expected else ()
        sizes = [value.data.size * dtypes.numpy_dtype(value.dtype).itemsize for value in values]
        case = {**(case or dialect(program.dialect).encode(program, expected)), "sizes": sizes}
        if patched := self.backend.script.get("patched"):
            case = {**dialect(program.dialect).with_patches(program, case, patched.split())}
        case = self._sharing.shared({**case, **case_hints(program)}, self.worker)
        patience = (self.patience or self.backend.patience) * (1 + len(program.nodes) / 20)
        patience += (program.elements + sum(sizes)) / _ELEMENTS_A_SECOND
        options = {**self._own_options(program), **settings.get("options", {})}
        return Prepared(program, {"do": "run", "case": case, **settings, "options": options}, patience)

    def _own_options(self, program: Program) -> dict[str, str]:
        """Those that the backend offers. A stored Program may come from a stranger, or another backend."""
        return {key: text for key, text in program.options.items() if text in self.backend.axes.get(key, ())}

    def _await(self, program: Program | None, patience: float, wait: Callable[[float], Reply]) -> Reply:
        left, cuts = self._time_left(), self.worker.cuts
        try:
            reply = wait(min(patience, left))
        except Hung as error:
            self._forget()
            if left < patience:
                raise OutOfTime from None
            return Reply(ReplyStatus.HUNG, str(error))
        except Died as error:
            self._forget()
            self._time_left()  # a run that is cancelled kills its workers, which is no crash
            self.restart()
            return Reply(ReplyStatus.DIED, str(error), retryable=error.killed)
        if reply.status is ReplyStatus.LOST:
            raise Lost(reply.reason)
        if self.worker.cuts > cuts:
            self._forget()
        self.ops_run.update(program.ops if program else ())
        if program and program.elements <= _HISTORY_ELEMENTS:
            self.history.append(program)
        return evaluated(reply) if reply.ran and self.backend.exports else reply

    def _time_left(self) -> float:
        left = self.deadline - time.monotonic()
        if left <= 0:
            raise OutOfTime
        return left

    def _forget(self) -> None:
        self.history.clear()
        self.ops_run.clear()


def case_hints(program: Program) -> Mapping[str, bool]:
    """The keys of a case that tell an adapter which precision to state."""
    half = dialect(program.dialect).has_half_quantised_product(program)
    return {"half_quantised": True} if half else {}
