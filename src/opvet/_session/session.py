"""What every command shares: its workers, its budget, its findings and its folder."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import _custom
from .._backends import Worker
from .._backends.check import Checker, Lost, OutOfTime
from .._diagnose.finding import Finding, Stage
from .._diagnose.finding_set import FindingSet
from .._dialects import isolation
from .._errors import UsageError, first_line
from .._judge import Outcome
from .._program import Program
from .._report.caselog import CASES_FILE, CaseLog, is_ours
from .._report.folder import RunFolder
from .._report.log import save_log
from .._report.page import PAGE_FILE, is_page, write_page
from .._report.record import Report, RunState
from .._report.target import Target
from .._report.text import counted
from .._report.writable import Output, require_nothing_lost, require_writable
from .alarm import alarm
from .own_errors import Activity, OwnErrors
from .packages import PackageLender
from .settings import Settings
from .tally import Tally

if TYPE_CHECKING:
    from .._known.finding_set import KnownFindingSet


class Session:
    """One command's run. Entering it launches the workers without waiting for them.

    OutOfTime, Ctrl-C and SIGTERM end the block quietly; other exceptions go on. Either way the workers
    are stopped, what was found is on disk, and `report` is set. After a signal, every checker raises
    OutOfTime, so that other threads end too. Any thread may call the methods.
    """

    report: Report

    def __init__(
        self,
        settings: Settings,
        command: str,
        *,
        local: bool = True,
        open_ended: bool = False,
        isolated: bool = True,
        interrupts: bool = True,
    ) -> None:
        """The defaults suit most commands.

        Only a `local` session launches workers. An `open_ended` run is complete wherever it stops. In an
        `isolated` one, the reference computes in forks. One that `interrupts` signals the main thread soon
        after the deadline, in case that runs code which never looks at the clock.
        """
        self.settings = settings
        self.command = command
        self.started, self.deadline = settings.started, settings.deadline
        self.checkers: list[Checker] = []
        self.target: Target | None = None  # if no worker of this session describes it
        self._on_host = settings.backend.is_host
        self._known = self._known_finding_set()
        self.finding_set = self._known or FindingSet(self._findings_changed, on_host=self._on_host)
        self.caselog = CaseLog()
        self.tally = Tally()
        self.details: dict[str, Any] = {}  # further sections of report.json
        self.summary: list[str] = []  # further lines on what was checked
        self.gaps: list[str] = []  # further lines on what was not
        self.errors = OwnErrors()
        self.incomplete = False  # whether part of what was asked for is left unchecked
        self.shortfall = ""  # which part, as a clause; it implies `incomplete`
        self.exemptions = ""  # what was left unchecked without making it so, as a clause
        self.checks_are_done = False  # then running out of time leaves nothing unchecked
        self.ruling: tuple[int, str] | None = None  # exit status and last words, if not by the findings
        self._folder = RunFolder(settings.out, command)
        self.folder = self._folder.path
        self._local, self._open_ended = local, open_ended
        self._isolated, self._interrupts = isolated, interrupts
        self._known_file = settings.write_known and settings.write_known.absolute()
        self._adopted: list[Finding] = []
        self._notes: dict[str, None] = {}
        self._handlers: dict[int, Any] = {}
        self._writing = threading.RLock()
        self._state = RunState.RUNNING
        self._interrupted = self._overran = False
        self._step: tuple[str, int, int | None] = ("starting", 0, None)

    def __enter__(self) -> Session:
        with contextlib.ExitStack() as stack:
            self._claim(stack.enter_context(self._folder.claimed()))
            stack.callback(self._stop_workers)
            self._packages = stack.enter_context(PackageLender(self.settings.backend))
            for _ in range(self.settings.jobs if self._local else 0):
                self.checkers.append(Checker(self.new_worker(), self.deadline))
            if self._isolated:
                stack.enter_context(isolation.isolating(lambda: self.deadline))
            self._held = stack.pop_all()
        self._catch_signals()
        if self._handlers and self.settings.seconds is not None and self._interrupts:
            late = self.deadline + (self.settings.started + self.settings.seconds - self.deadline) / 4
            self._held.enter_context(alarm(late, next(iter(self._handlers)), self._overrun))
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        try:
            error = self._with_connections(error)
            state = self._ending(error)
            self._state = state
            self._cancel()
            findings = (*self._adopted, *self.finding_set.findings)
            if state is RunState.FAILED and isinstance(error, UsageError) and not findings:
                self._packages.explain(error)
                return False  # bad input leaves no folder, and spoils no earlier one
            if state is RunState.FAILED:
                self.note(f"The run ended on an error: {first_line(error or Exception())}")
                self.ruling = (2, str(error).rstrip(".")) if isinstance(error, UsageError) else None
            elif state is RunState.BACKEND_LOST:
                self.note(f"The backend was lost: {error}")
            if state in (RunState.FAILED, RunState.BACKEND_LOST) or not (
                state is RunState.FINISHED or self._open_ended
            ):
                self.incomplete = True
                if state is not RunState.FAILED and not self.shortfall:
                    self.shortfall = f'it stopped at the step "{self._step[0]}"{self.left_of_step}'
            if state is not RunState.FAILED:
                self._write_known(findings)
            self._write(findings)
            return state is not RunState.FAILED
        finally:
            self._held.close()
            for number, handler in self._handlers.items():
                signal.signal(number, handler)

    @property
    def checker(self) -> Checker:
        """The first worker's checker, which is all that most commands need."""
        return self.checkers[0]

    def new_worker(self) -> Worker:
        return Worker(self.settings.backend, lambda: self.deadline)

    @property
    def left_of_step(self) -> str:
        """Such as ", with 3 of 10 left", by the last call of `progress`. Empty if that gave no total."""
        _, done, total = self._step
        return f", with {total - done:,} of {total:,} left" if total and done < total else ""

    def checking(self) -> contextlib.AbstractContextManager[None]:
        """A block that checks cases. An error of opvet's own in it is counted, and the run goes on."""
        return self.errors.contained(Activity.CHECKING)

    def reporting(self) -> contextlib.AbstractContextManager[None]:
        """The same for a block that only records what was found."""
        return self.errors.contained(Activity.REPORTING)

    def count(self, program: Program, outcome: Outcome) -> None:
        """Count a case in the report. A faulty one must also be added to a `DiagnosisQueue`."""
        self.tally.add(program, outcome)
        self.errors.note(outcome)
        self.witness(program, outcome)

    def witness(self, program: Program, outcome: Outcome) -> None:
        """Keep a case as evidence, for `diff` and for known failures."""
        if self._known:
            self._known.count(program, outcome)
        with self.reporting():
            self.caselog.add(program, outcome)

    def recall(self, operators: Callable[[], Collection[str]]) -> None:
        """Run the stored cases of the known failures of these operators."""
        if self._known and self.checkers:
            self.progress("known failures")
            self._known.recall(set(operators()), self.checker, self.caselog, self._open_ended)

    def take_over(self, runs: Collection[Path]) -> None:
        """Keep the cases of other runs as evidence. Call it before their faulty ones are filed."""
        for run in runs:
            self.caselog.take_over(run)
        if self._known:
            self._known.recollect(runs)

    @property
    def findings(self) -> tuple[Finding, ...]:
        return (*self._adopted, *self.finding_set.findings)

    def adopt(self, finding: Finding) -> None:
        """Report a finding as it is, with its id, and without diagnosing it. It replaces one of that id."""
        self._adopted = [*(each for each in self._adopted if each.id != finding.id), finding]
        self._findings_changed()

    def save(self) -> None:
        """Bring the running report up to date with the findings' nodes and counts, if there are any."""
        with self._writing, self.reporting():
            if (findings := self.findings) and time.monotonic() < self.deadline:
                self._write(findings)

    def extend(self, seconds: float) -> None:
        """Add to the run's time. It must have a limit, and must not be one that `interrupts`."""
        assert self.settings.seconds and not self._interrupts
        self.settings = replace(self.settings, seconds=self.settings.seconds + seconds)
        self.deadline += seconds
        for checker in self.checkers:
            checker.deadline += seconds

    def note(self, text: str) -> None:
        """Add a note for the reader of the report. Each text is kept once."""
        self._notes[text] = None

    def progress(self, stage: str, done: int = 0, total: int | None = None) -> None:
        """Say which step the run is at, for the progress bar and in case it is cut short."""
        self._step = stage, done, total
        if self.settings.on_progress:
            self.settings.on_progress(stage, done, total)

    def _claim(self, run_files: Sequence[Output]) -> None:
        settings = self.settings
        known = [Output("--write-known", settings.write_known)] if settings.write_known else []
        require_nothing_lost([*run_files, *settings.writes, *known], self._inputs())
        for name, ours in ((PAGE_FILE, is_page), (CASES_FILE, is_ours)):
            if os.path.lexists(path := self.folder / name) and not ours(path):
                self.note(f"{path} is not opvet's, so it was left as it is, and this run has no {name}.")

    def _inputs(self) -> Iterator[Path]:
        settings, backend = self.settings, self.settings.backend
        yield from settings.reads
        yield from _custom.FILES
        yield from map(Path, (backend.python, *filter(os.path.isabs, backend.preloads)))
        yield from map(Path, filter(os.path.isfile, backend.options.values()))
        if settings.known and not settings.write_known:
            yield settings.known

    def _known_finding_set(self) -> KnownFindingSet | None:
        known, written = self.settings.known, self.settings.write_known
        if (path := known or written) is None:
            return None
        from .._known import reading
        from .._known.finding_set import KnownFindingSet

        if written:
            require_writable("--write-known", written)
        if known and written and known.resolve() != written.resolve():
            raise UsageError(
                f"--known {known} and --write-known {written} differ. Give only --write-known: "
                "it reads its file too, and adds what that lacks."
            )
        entries = [] if written and not written.exists() else reading.load(path)
        return KnownFindingSet(
            entries, self._started_target, self._findings_changed, self._on_host, bool(written)
        )

    def _started_target(self) -> Target:
        return self.target or Target.of(self.settings.backend, self.checker.backend)

    def _target(self) -> Target:
        described = (checker.worker.description for checker in self.checkers)
        return self.target or Target.of(self.settings.backend, next(filter(None, described), None))

    def known_ids(self, findings: Sequence[Finding]) -> set[str]:
        known = self._known
        return {each.id for each in findings if known and known.is_known(each, each in self._adopted)}

    def _write_known(self, findings: Sequence[Finding]) -> None:
        if self._known and (path := self._known_file):
            from .._known.writing import add_entries

            known = self.known_ids(findings)
            new = [finding for finding in findings if finding.id not in known]
            try:
                notes = add_entries(path, new, self._known.faulty, self._target(), self._on_host)
            except Exception as error:  # whatever it is, the findings must still reach the disk
                notes = [f"{path} could not be written: {first_line(error)}"]
                self.shortfall = self.shortfall or "the known failures could not be written"
            self._notes |= dict.fromkeys(notes)

    def _with_connections(self, error: BaseException | None) -> BaseException | None:
        """What ended the run. An optional step may have taken the loss of a host for the end of its time."""
        workers = [checker.worker for checker in self.checkers]
        if loss := next((worker.loss for worker in workers if worker.loss), ""):
            return Lost(loss) if error is None or isinstance(error, OutOfTime | UsageError) else error
        if cuts := sum(worker.cuts for worker in workers):
            self.note(
                f"The connection broke off {counted(cuts, 'time')}, and what was under way was repeated."
            )
        return error

    def _ending(self, error: BaseException | None) -> RunState:
        if self._overran and error is not None:
            return RunState.FINISHED if self.checks_are_done else RunState.OUT_OF_TIME
        if self._interrupted or isinstance(error, KeyboardInterrupt):
            return RunState.INTERRUPTED  # whatever else was raised comes from the workers' sudden end
        if isinstance(error, OutOfTime):
            return RunState.BACKEND_LOST if isinstance(error, Lost) else RunState.OUT_OF_TIME
        return RunState.FINISHED if error is None else RunState.FAILED

    def _catch_signals(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    self._handlers[number] = signal.signal(number, self._on_signal)

    def _on_signal(self, *_: object) -> None:
        if self._state is RunState.RUNNING:  # otherwise the folder is being finished, which is worth the wait
            self._interrupted = True
            self._cancel()
            raise KeyboardInterrupt

    def _overrun(self) -> None:
        self._overran = not self._interrupted

    def _cancel(self) -> None:
        self.deadline = -math.inf
        for checker in self.checkers:
            checker.deadline = self.deadline
            checker.worker.kill()

    def _stop_workers(self) -> None:
        for checker in self.checkers:
            checker.close()

    def _findings_changed(self) -> None:
        with self._writing:
            findings = self.findings
            # The end of the run writes them all.
            ending = self._state is not RunState.RUNNING or time.monotonic() > self.deadline
            if not ending and self._folder.is_behind(findings):
                self._write(findings)

    def _write(self, findings: tuple[Finding, ...]) -> None:
        settings = self.settings
        target, last = self._target(), self._state is not RunState.RUNNING
        with self._writing:
            known = self.known_ids(findings)
            if target.exports:
                findings = tuple(
                    replace(x, stage=Stage.EXPORT) if x.stage is Stage.RUNTIME else x for x in findings
                )
            written = self._folder.write_findings(findings, target, last, known)
            ruling = self.ruling if self._state in (RunState.FINISHED, RunState.FAILED) else None
            short = self.incomplete or bool(self.shortfall) or not last or (ruling or (0,))[0] == 3
            records = [replace(record, known=record.id in known) for record in written]
            self.report = Report(
                folder=self._folder.path,
                command=self.command,
                backend=target.name,
                versions=target.versions,
                environment=target.environment,
                options=target.options,
                preloads=target.preloads,
                findings=tuple(sorted(records, key=lambda record: record.known)),
                known=self._known.statuses() if self._known and last else (),
                _unexcused=dict(self._known.unexcused) if self._known else None,
                summary=(*self.summary, *self.gaps),
                _gaps=tuple(self.gaps),
                _python=target.python,
                ssh=target.ssh,
                _operators=tuple(_custom.FILES),
                notes=(*self._notes, *target.notes, *self.errors.notes),
                errors=tuple(self.errors.entries),
                seed=settings.seed,
                strict=settings.strict,
                seconds=time.monotonic() - settings.started,
                state=self._state.value,
                incomplete=short,
                shortfall=self.shortfall,
                _exemptions=self.exemptions,
                _ruling=ruling,
                # While other threads may be filling them, a command's own sections are left out.
                details={} if self._state is RunState.RUNNING else dict(self.details),
                **self.tally.fields(),
            )
            try:
                self._folder.write_report(self.report)
            except OSError as error:
                lost = f"{self._folder.path} could not be written: {error.strerror}. Choose another --out."
                notes, why = (*self.report.notes, lost), self.shortfall or "its report could not be written"
                self.report = replace(self.report, notes=notes, incomplete=True, shortfall=why)
            self.caselog.save(self._folder.root)
            with contextlib.suppress(OSError):  # the log decides nothing
                save_log(settings.log, self._folder.root)
            try:
                write_page(self._folder.root, self.report, findings)
            except Exception as error:  # the page only shows what the other files hold
                lost = f"report.html could not be written: {first_line(error)}."
                self.report = replace(self.report, notes=(*self.report.notes, lost))
