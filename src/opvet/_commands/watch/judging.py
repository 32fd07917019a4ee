"""Judging calls as they come, and shrinking the faulty ones once the program has ended."""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch

from ..._backends import BackendSpec, Worker
from ..._backends.check import OutOfTime
from ..._backends.worker.live import spool
from ..._backends.worker.live.messages import Counts, Skipped, Totals, WatchedCall, WatchedRegion
from ..._diagnose.finding import Topic
from ..._diagnose.queue import DiagnosisQueue
from ..._dialects import isolation
from ..._errors import InvalidProgram, UsageError, first_line
from ..._judge import Outcome, Symptom, Verdict
from ..._program import GRADIENT, Node, Program, dtypes
from ..._report.record import Report
from ..._report.text import counted, first_few
from ..._session.session import Session, Settings
from .calls import outcome_of, program_of
from .regions import judge_region

_POLL = 0.02
_KEPT_CASES, _KEPT_ELEMENTS = 64, 1 << 26  # of one operator's faulty calls
_NAMED = 4  # of the things that were not checked, in the last line
_ONLY_LIVE = (
    "The program's own call was faulty all the same. If it imports a plug-in or a patch that changes "
    "kernels, name that as a preload, so that the case can be shrunk and its repro shows it."
)
_Kind = tuple[tuple[str, ...], Verdict, Symptom | None]


class Watched(Protocol):
    """The program whose calls are judged: a script in its own process, or a block of the user's code."""

    spool: str  # the folder that it writes to

    def start(self) -> None: ...

    def is_running(self) -> bool: ...

    def in_charge(self) -> contextlib.AbstractContextManager[None]:
        """A block that lasts as long as opvet waits for the program. It may hand Ctrl-C to the program."""

    def failure(self) -> str:
        """How the program failed; empty if it ended normally. Ask only once it has ended."""

    def remark(self) -> str:
        """A note for the report on how it ended, or ""."""


def judge_program(
    program: Watched, settings: Settings, on_fault: Callable[[str], None] = lambda _: None
) -> Report:
    """Start the program, judge its calls as they come, and diagnose the faulty ones when it has ended.

    Without a device in `settings`, the run starts again when the program moves from the CPU to another.
    """
    started = False
    while True:
        with Session(settings, "watch", isolated=False, interrupts=False) as session:
            watch = _Watch(session, program, on_fault)
            if not started:
                if settings.backend != BackendSpec("torch"):
                    session.checker.worker.describe()  # bad settings end the run before the script starts
                program.start()
                started = True
            watch.run()
        if not watch.other_device:
            return session.report
        backend = replace(settings.backend, device=watch.other_device)
        settings = replace(settings, backend=backend, out=session.report.folder)


class _OtherDevice(Exception):
    pass


class _Watch:
    def __init__(self, session: Session, program: Watched, on_fault: Callable[[str], None]) -> None:
        self.other_device = ""
        self._session, self._program, self._on_fault = session, program, on_fault
        self._queue = DiagnosisQueue(session)
        self._judged: Counter[str] = Counter()  # "forward" and "backward"
        self._ops: set[str] = set()
        self._faulty: set[int] = set()  # forward calls, by number
        self._kept: dict[_Kind, list[int]] = {}  # the sizes of the faulty calls that were filed
        self._unfinished: dict[str, Program] = {}  # calls that threw or never returned, one an operator
        self._doubted: dict[object, Program] = {}  # faulty, unless autocast acted inside their kernels
        self._options: dict[str, str] = {}  # PyTorch's settings at the first faulty call
        self._totals: list[Counts] = []  # of each process
        self._regions: Counter[str] = Counter()  # the runs judged: "forward" and "backward"
        self._faulty_regions: dict[str, Verdict] = {}
        self._unchecked: dict[str, None] = {}  # the names of what could not be checked
        self._undecided: dict[str, None] = {}  # operators, which other calls may settle

    def run(self) -> None:
        session = self._session
        if (session.settings.backend.device or "cpu") != "cpu":
            for checker in session.checkers:
                checker.worker.stop()  # the device's memory is the program's
        try:
            with self._program.in_charge(), _few_threads():
                while self._program.is_running():
                    if not self._judge_waiting():
                        time.sleep(_POLL)
            self._judge_waiting(shown=True)
        except _OtherDevice:
            return
        finally:
            self._summarise()
        self._note_ending()
        self._start_backend()
        self._run_suspects()
        with contextlib.suppress(OutOfTime):  # every call has been judged, so the run is complete
            self._diagnose()

    def _judge_waiting(self, shown: bool = False) -> bool:
        paths = spool.waiting(self._program.spool)
        for done, path in enumerate(paths):
            if time.monotonic() > self._session.deadline:
                raise OutOfTime
            if shown:
                self._session.progress("judging", done, len(paths))
            with spool.taken(path, dtypes.numpy_dtype) as message:
                self._receive(message)
        return bool(paths)

    def _receive(self, message: WatchedCall | WatchedRegion | Skipped | Totals) -> None:
        if "device" in message and message["device"] != "cpu" and not self._session.settings.backend.device:
            self.other_device = message["device"].removesuffix(":0")
            raise _OtherDevice
        if "totals" in message:
            self._totals.append(message["totals"])
        elif "unchecked" in message:
            self._pass_over(message["op"], message["unchecked"], owed=not message["random"])
        elif "region" in message:
            with self._passing_over(message["region"]):
                self._judge_region(message)
        elif "inputs" in message:
            with self._passing_over(message["op"]):
                self._judge(message)

    @contextlib.contextmanager
    def _passing_over(self, name: str) -> Iterator[None]:
        """One odd call must not cost a long run."""
        try:
            yield
        except OutOfTime:
            raise
        except InvalidProgram as error:
            self._pass_over(name, f"no reference: {error}")
        except Exception as error:
            self._pass_over(name, f"opvet failed on it: {type(error).__name__}: {first_line(error)}")

    def _pass_over(self, name: str, why: str, owed: bool = True) -> None:
        self._session.count(Program("aten", {}, (Node(name, {}, ()),), ()), Outcome(Verdict.UNDECIDED, why))
        if owed:
            self._unchecked[name] = None

    def _judge_region(self, region: WatchedRegion) -> None:
        name = region["region"]
        if self._faulty_regions.get(name) is Verdict.WRONG:
            return
        with isolation.within(lambda: self._session.deadline):  # so that a long graph can be stopped
            try:
                program, outcome = judge_region(region)
            finally:
                isolation.release()
        if not outcome.verdict.judged:
            self._pass_over(name, outcome.reason)
            return
        self._session.count(program, outcome)
        self._ops.update(program.ops)
        self._regions["backward" if region["backward"] else "forward"] += 1
        if outcome.verdict.faulty:
            self._faulty_regions[name] = outcome.verdict
            self._options = {**region["options"], **self._options}
            place = next((node.name for node in program.nodes if outcome.subject in node.outputs), "")
            if outcome.verdict is Verdict.WRONG:
                self._on_fault(f"{name}: wrong" + (f", first in a result of {place}" if place else ""))
            self._queue.add(program, outcome, [f"{place} in {name}" if place else name])

    def _judge(self, call: WatchedCall) -> None:
        if call["number"] in self._faulty:  # its gradients are wrong for that reason
            return
        program = program_of(call)
        if "results" not in call:
            if call.get("threw", True):
                self._unfinished[call["op"]] = program
            return
        outcome = outcome_of(program, call)
        if outcome.verdict.faulty:
            self._faulty.add(call["number"])
            self._options = {**call["options"], **self._options}
        if outcome.verdict.faulty and call["autocast"]:
            self._doubted.setdefault(program.ops, program)
            return
        self._session.count(program, outcome)
        if outcome.verdict.judged:
            self._ops.update(program.ops)
            self._judged["backward" if GRADIENT in program.ops else "forward"] += 1
        else:
            self._undecided[call["op"]] = None
        if outcome.verdict.faulty:
            self._announce(program, outcome)
            self._file(program, outcome)

    def _announce(self, program: Program, outcome: Outcome) -> None:
        if outcome.verdict is not Verdict.IMPRECISE and _kind(program, outcome) not in self._kept:
            node = next(node for node in reversed(program.nodes) if node.op != GRADIENT)
            subject = f"the gradient of {node.op}" if GRADIENT in program.ops else node.op
            self._on_fault(f"{subject} at {node.name}: {outcome.verdict}")

    def _file(self, program: Program, outcome: Outcome) -> None:
        kept = self._kept.setdefault(_kind(program, outcome), [])
        if len(kept) < _KEPT_CASES and sum(kept) < _KEPT_ELEMENTS:
            kept.append(program.elements)
            self._queue.add(program, outcome, [program.nodes[-1].name])

    def _note_ending(self) -> None:
        session, program = self._session, self._program
        failure = program.failure()
        for path in spool.waiting(program.spool, spool.BEGUN) if failure else ():
            with spool.taken(path, dtypes.numpy_dtype) as message:
                self._receive(message)
        if failure and not (self._judged or self._regions or self._unfinished):
            raise UsageError(f"{failure} No call had been checked by then. Run it without opvet first.")
        if spool.waiting(program.spool, spool.ABANDONED):
            failure += f" Watching ended early: {os.path.dirname(program.spool)} is full. Set TMPDIR."
        if failure:
            session.note(failure.strip())
            session.incomplete = True
        if remark := program.remark():
            session.note(remark)

    def _start_backend(self) -> None:
        session, checker = self._session, self._session.checker
        spec = session.settings.backend
        spec = replace(spec, options={**spec.options, **self._options})
        if self._blames_the_compiler():
            spec = replace(spec, name="inductor")
        elif Verdict.WRONG in self._faulty_regions.values():
            session.note("Eager calls are faulty too. Fix those first: only they can be shrunk in this run.")
        if spec != session.settings.backend:
            session.settings = replace(session.settings, backend=spec)
            checker.worker.stop()
            checker.worker = Worker(spec)
        checker.worker.describe()  # the report names the versions and the hardware

    def _blames_the_compiler(self) -> bool:
        """A run has one backend, and compiled code calls eager kernels. So a fault of those goes first."""
        regions, eager = set(self._faulty_regions.values()), {verdict for _, verdict, _ in self._kept}
        if Verdict.WRONG in regions:
            return Verdict.WRONG not in eager
        return bool(regions) and not (eager or self._doubted or self._unfinished)

    def _diagnose(self) -> None:
        session = self._session
        session.recall(lambda: self._ops)
        try:
            self._queue.drain(session.checker)
        finally:
            for finding in session.finding_set.findings:
                if Topic.NOT_AGAIN in finding.topics:
                    session.finding_set.amend(finding.id, notes=(*finding.notes, _ONLY_LIVE))

    def _run_suspects(self) -> None:
        """Check again, in the backend's process, the calls that threw or differed under autocast."""
        session = self._session
        for program in (*self._unfinished.values(), *self._doubted.values()):
            with contextlib.suppress(InvalidProgram):  # then the error was the program's own
                outcome = session.checker.check(program)
                if outcome.verdict.faulty:
                    session.count(program, outcome)
                    self._file(program, outcome)
                elif program in self._doubted.values():
                    why = "it differs only under autocast, which may act inside a kernel"
                    session.count(program, Outcome(Verdict.UNDECIDED, why))

    def _summarise(self) -> None:
        session, judged, totals = self._session, self._judged, _summed(self._totals)
        regions = {way: self._regions[way] for way in ("forward", "backward")}
        session.details["watch"] = {**{way: judged[way] for way in regions}, "regions": regions, **totals}
        line = f"Calls: {judged['forward']:,} checked, and the gradients of {judged['backward']:,}."
        if totals:
            line += (
                f" The program made {totals['calls']:,}, of {counted(totals['distinct'], 'distinct kind')}."
            )
        session.summary.append(line)
        if self._regions:
            session.summary.append(
                "Compiled regions: {forward} checked forward, and {backward} backward.".format(**regions)
            )
        if ranks := totals.get("ranks"):
            session.summary.append(f"Ranks watched: {', '.join(ranks)}.")
        unseen = totals.get("unseen", {})
        if names := {**self._unchecked, **{op: None for op in self._undecided if op not in self._ops}}:
            listed = [
                f"{name} ({counted(unseen[name], 'call')})" if name in unseen else name for name in names
            ]
            session.exemptions = f"not checked: {first_few(listed, _NAMED)}"
        if totals.get("passed_over"):
            session.gaps.append(f"{counted(totals['passed_over'], 'call')} with shapes close to checked ones")
        if totals.get("aside", 0) >= 0.005:
            session.gaps.append(f"the calls during {totals['aside']:.0%} of the time")
        if session.gaps:
            session.note("Some calls were passed over to keep the cost down. --every N leaves no such gaps.")
        if not judged and (elsewhere := totals.get("elsewhere")):
            session.note(f"The program computed only on: {', '.join(elsewhere)}. --backend does not move it.")
        elif not judged and not totals:
            session.note("No call of PyTorch was seen.")


def _summed(processes: Sequence[Counts]) -> dict[str, Any]:
    if not processes:
        return {}
    return {
        "calls": sum(each["calls"] for each in processes),
        "distinct": sum(each["distinct"] for each in processes),
        "passed_over": sum(each["passed_over"] for each in processes),
        "aside": max(each["aside"] for each in processes),
        "elsewhere": sorted({device for each in processes for device in each["elsewhere"]}),
        "unseen": dict(sum((Counter(each["unseen"]) for each in processes), Counter[str]())),
        "ranks": sorted({each["rank"] for each in processes} - {""}, key=lambda rank: (len(rank), rank)),
    }


def _kind(program: Program, outcome: Outcome) -> _Kind:
    return program.ops, outcome.verdict, outcome.symptom


@contextlib.contextmanager
def _few_threads() -> Iterator[None]:
    """Leave most cores to the watched program."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads // 4, 1))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
