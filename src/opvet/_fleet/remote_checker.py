"""A checker in a process of its own, which runs the reference and the judge beside a backend's process."""

from __future__ import annotations

import contextlib
import copyreg
import io
import math
import os
import pickle
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .._backends import BackendSpec, Description, Worker
from .._backends.check import Checker, OutOfTime, import_reference
from .._cases.building import built_in_fork, forget_values
from .._cases.equivalents import Followed, check_with_equivalents
from .._custom import unpack_operators
from .._diagnose.finding import Finding
from .._diagnose.pipeline import Diagnosis
from .._dialects import Evaluation, isolation
from .._dialects.forks import BUILT_IN_DTYPES
from .._dialects.room import in_room
from .._errors import InvalidProgram, UsageError, first_line
from .._judge import Outcome, Symptom
from .._program import Program
from .._report.caselog import text_of
from .._tuning import collecting_rarely, trim_heap_if_due, tune_process
from .._version import __version__


class Unanswered(Exception):
    """Every remote checker that was given this call was lost."""


@dataclass(frozen=True)
class RemoteCall:
    """A call of a `RemoteChecker` method. It holds all that is needed, so any remote checker can answer."""

    method: str
    arguments: tuple[Any, ...] = ()
    seconds: float = math.inf
    patience: float | None = None
    fresh: bool = False  # in a new backend process
    room: int | None = None  # see `in_room`


def packed(message: object) -> bytes:
    """Pickle a request or an answer. Ray's own serialiser would give arrays that cannot be written to."""
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, 4)
    pickler.dispatch_table = {**copyreg.dispatch_table, **BUILT_IN_DTYPES}
    pickler.dump(message)
    return stream.getvalue()


class RemoteChecker:
    """The far side of a `CheckerPool`. Call `start` or `start_on_node` once, and then `answer`."""

    _checker: Checker

    def __init__(self) -> None:
        self._folder = ""
        self._run_ends = math.inf

    def start(self, spec: BackendSpec, operators: bytes = b"") -> Description | str:
        """The backend's description, or why it cannot be used here. See `pack_operators`."""
        try:
            unpack_operators(operators)
            self._checker = Checker(Worker(spec, lambda: self._run_ends))
            with collecting_rarely():
                import_reference(spec)
            return self._checker.backend
        except UsageError as error:
            return str(error)

    def start_on_node(
        self,
        version: str,
        spec: Mapping[str, Any],
        files: Mapping[str, bytes],
        threads: str | None,
        operators: bytes = b"",
    ) -> Description | str:
        """As `start`. `files` are the preloads, by path."""
        if version != __version__:
            return f"it has opvet {__version__}, not {version}"
        tune_process()
        # Ray limits an actor to one thread, under which a backend would never take its parallel paths.
        os.environ.pop("OMP_NUM_THREADS", None)
        os.environ.update({"OMP_NUM_THREADS": threads} if threads else {})
        try:
            preloads = [
                self._placed(name, files[name]) if name in files else name for name in spec["preloads"]
            ]
            return self.start(BackendSpec.parse(**{**spec, "preloads": preloads}), operators)
        except UsageError as error:
            return str(error)

    def kill(self) -> None:
        """End the backend's process at once. Any thread may call it."""
        if hasattr(self, "_checker"):
            self._checker.deadline = -math.inf
            self._checker.close()

    def stop(self) -> None:
        self._checker.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def answer(self, message: bytes) -> bytes:
        """Run a packed `RemoteCall`, and give its result or its exception, packed."""
        call: RemoteCall = pickle.loads(message)
        checker = self._checker
        checker.deadline, checker.patience = time.monotonic() + call.seconds, call.patience
        self._run_ends = checker.deadline
        try:
            if call.fresh:
                checker.restart()
            with collecting_rarely(), in_room(call.room):
                return packed(getattr(self, call.method)(*call.arguments))
        except Exception as error:
            return packed(_portable(error))

    def ping(self) -> None:
        pass

    def build(self, builds: Sequence[Callable[[], Program | None]]) -> dict[int, tuple[Program | None, str]]:
        """Build a sweep's cases, each with its text for the case log. One that fails is left out."""
        built: dict[int, tuple[Program | None, str]] = {}
        with isolation.within(lambda: self._checker.deadline):
            ready = built_in_fork(builds)
            for index, build in enumerate(builds):
                with contextlib.suppress(Exception):  # the sweep builds it again, and reports the error
                    program = ready[index] if index in ready else build()
                    built[index] = (program, text_of(program)) if program else (None, "")
        return built

    def check(self, program: Program, options: Mapping[str, Any]) -> Outcome:
        return self._checker.check(program, **options)

    def check_with_equivalents(self, programs: Sequence[Program], seeds: Sequence[str]) -> list[Followed]:
        trim_heap_if_due()
        size, found = self._checker.batch, []
        for at in range(0, len(programs), size):
            found += check_with_equivalents(self._checker, programs[at : at + size], seeds[at : at + size])
        checked = []
        for program, (outcome, others) in zip(programs, found, strict=True):
            others = [each._replace(outcome=self._settled(each.program, each.outcome)) for each in others]
            checked.append((self._settled(program, outcome), others))
            for other in others:
                forget_values(other.program)
        return checked

    def diagnose(
        self, arguments: tuple[Any, ...], options: Mapping[str, Any], seconds: float
    ) -> tuple[Finding, Exception | None]:
        diagnosis = Diagnosis(*arguments, self._checker, **options)  # type: ignore[call-arg]
        self._checker.deadline = min(self._checker.deadline, time.monotonic() + seconds)
        try:
            diagnosis.run(seconds)
        except Exception as error:
            return diagnosis.finding, _portable(error)
        return diagnosis.finding, None

    def _settled(self, program: Program, outcome: Outcome | None) -> Outcome | None:
        """The outcome to send back, which holds arrays only if it is faulty.

        A killed backend is asked again: a node that shuts down may end it before this process.
        """
        if outcome is None:
            return None
        if outcome.symptom is Symptom.DIED and outcome.retryable:
            time.sleep(1)
            outcome = self._checker.check(program)
        if outcome.verdict.faulty:
            return outcome
        return replace(outcome, expected=outcome.expected and Evaluation({}), actual={}, mismatch=None)

    def _placed(self, name: str, contents: bytes) -> str:
        """A preload's path on this node. An equal file is used in place, so it finds its neighbours."""
        if os.path.isfile(name) and Path(name).read_bytes() == contents:
            return name
        self._folder = self._folder or tempfile.mkdtemp(prefix="opvet-preloads-")
        path = Path(tempfile.mkdtemp(dir=self._folder), name.replace("\\", "/").rpartition("/")[2])
        path.write_bytes(contents)
        return str(path)


def _portable(error: Exception) -> Exception:
    """An exception that any machine can unpickle, also one without the backend's runtime."""
    if isinstance(error, OutOfTime | UsageError | InvalidProgram):
        return error
    return RuntimeError(f"{type(error).__name__}: {first_line(error)}")
