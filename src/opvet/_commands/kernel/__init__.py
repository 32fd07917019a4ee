"""`kernel`: sweeps a user's own kernels against their references, from one example of each."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..._diagnose.budget import Pace
from ..._diagnose.queue import DiagnosisQueue
from ..._dialects import isolation
from ..._errors import UsageError
from ..._report.record import Report
from ..._report.text import counted
from ..._session.session import Session, Settings
from . import table
from .checker import OPENING_SECONDS, KernelChecker
from .files import KernelFile, is_kernel_file, kernel_files, operator_name

if TYPE_CHECKING:
    from ..._backends.worker.cases import KernelFacts
    from .search import KernelSweep

_SECONDS, _SECONDS_EACH = 30.0, 10.0  # for one kernel, and for the cases of each in a folder
_GPU_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


@dataclass(frozen=True)
class KernelRequest:
    """`kernel` is a path, and `reference` then a KernelBench problem's or None. Or both are callable."""

    kernel: Any
    reference: Any = None
    inputs: Any = None
    accepts: Any = None
    cases: int | None = None  # for each kernel
    only: Mapping[str, Any] | None = None  # arguments to check in place of a sweep


def sweep_kernel(request: KernelRequest, settings: Settings) -> Report:
    """Without a device in `settings.backend`, the example's is taken. Raises UsageError for bad input."""
    if settings.backend.name != "torch":
        raise UsageError(
            f"A kernel is called by PyTorch, and not by {settings.backend}. Choose -b torch:DEVICE."
        )
    if request.cases is not None and request.cases < 1:
        raise UsageError(f"--cases {request.cases} checks nothing. Give a number from 1.")
    with contextlib.ExitStack() as stack:
        is_path = isinstance(request.kernel, Path)
        if not is_path:  # a pickle names this machine's modules, and needs the same release of Python
            settings.backend.require_local("A kernel that is an object", "Pass the path of its file.")
        files = _named(request) if is_path else [_pickled(request, stack)]
        is_folder = is_path and request.kernel.is_dir()
        if settings.seconds is None and not (is_folder or request.cases or request.only is not None):
            settings = replace(settings, seconds=_SECONDS)
        reads = [Path(path) for file in files for path in (file.path, file.source) if path]
        stack.enter_context(isolation.in_this_process())
        with Session(replace(settings, reads=reads), "kernel", local=False, open_ended=True) as session:
            run = _Run(session, request, files, is_folder, stack)
            try:
                run.check()
            finally:
                run.conclude()
    return session.report


def register_file(path: Path) -> bool:
    """Give the operator of a kernel's file its meaning for good. False if the file is no kernel's."""
    if not is_kernel_file(path):
        return False
    from ..._dialects.aten.opaque import register
    from .claim import Claim
    from .example import Example

    (file,) = kernel_files(path, None)
    given = file.open_here(with_kernel=True)
    register(file.op, file.operator(Claim(Example(given, bool(given.kernel_weights())))))
    return True


def _named(request: KernelRequest) -> list[KernelFile]:
    if request.inputs is not None or request.accepts or not isinstance(request.reference, Path | None):
        raise UsageError("A kernel's file defines its own reference, inputs and accepts. Leave those out.")
    return kernel_files(request.kernel, request.reference)


def _pickled(request: KernelRequest, stack: contextlib.ExitStack) -> KernelFile:
    import copy

    import torch

    from ..._backends.worker.kernel_file import PICKLED, UserKernel
    from .pickling import write_kernel

    kernel, reference = request.kernel, request.reference
    if not (callable(kernel) and callable(reference)) or request.inputs is None:
        raise UsageError("Give a kernel and a reference that can be called, and a tuple of their arguments.")
    reference = copy.deepcopy(reference) if isinstance(reference, torch.nn.Module) else reference
    path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / f"kernel{PICKLED}"
    write_kernel(path, kernel, reference, request.inputs)
    named = getattr(kernel, "_init_fn", kernel)  # the function behind a `torch.library.custom_op`
    name = str(getattr(named, "__name__", type(kernel).__name__)).strip("<>")
    given = UserKernel(kernel, reference, request.inputs, request.accepts, kernel)
    return KernelFile(name, operator_name(name), str(path), given=given)


class _Run:
    """The workers share the files of a folder, or else the cases of the one kernel."""

    def __init__(
        self,
        session: Session,
        request: KernelRequest,
        files: Sequence[KernelFile],
        is_folder: bool,
        stack: contextlib.ExitStack,
    ) -> None:
        self._session, self._request, self._files, self._is_folder = session, request, files, is_folder
        self._stack = stack  # outlasts the session, whose last act is to write the findings
        self._queue = DiagnosisQueue(session, Pace.BETWEEN_CHECKS)
        self._sweeps: dict[str, KernelSweep] = {}  # by operator
        self._flaws = {file.op: file.flaw for file in files if file.flaw}
        self._checkers: list[KernelChecker] = []
        self._turns = itertools.count()

    def check(self) -> None:
        session, first = self._session, self._files[0]
        chosen = session.settings.backend.device
        # The workers start at once, on the likelier device, and again if the example is on another.
        self._start(chosen or ("cuda" if any(map(os.path.exists, _GPU_FILES)) else "cpu"))
        import torch

        from .search import KernelSweep  # noqa: F401  (imported while the workers start)

        if not chosen:
            on_gpu = first.source and torch.cuda.device_count()  # KernelBench moves its inputs there
            self._start("cuda" if on_gpu else self._example_device())
        self._checkers[0].worker.describe()
        if self._is_folder:
            self._in_threads(self._take_files)
            return
        try:
            sweep = self._open(first, self._checkers[0], OPENING_SECONDS)
        except UsageError as error:
            raise UsageError(f"{first.name}: {error}") from error
        only, shards = self._request.only, len(self._checkers)
        self._in_threads(lambda checker: sweep.run(checker, self._checkers.index(checker), shards, only))

    def conclude(self) -> None:
        session, findings = self._session, self._session.finding_set.findings
        known = session.known_ids(findings)
        rows = [
            table.row(file, self._sweeps.get(file.op), self._flaws.get(file.op, ""), findings, known)
            for file in self._files
        ]
        session.details["kernels"] = rows
        unchecked = [each for each in rows if each["verdict"] == table.UNCHECKED]
        if self._is_folder:
            session.summary += table.table(rows)
            if unchecked:
                session.shortfall = f"{len(unchecked)} of {counted(len(rows), 'kernel')} could not be checked"
            return
        session.shortfall = unchecked[0]["reason"] if unchecked else ""
        for sweep in self._sweeps.values() if self._request.only is None else ():
            session.summary[:], session.gaps[:] = table.coverage(
                sweep, session.settings.backend.device != "cpu"
            )

    def _start(self, device: str) -> None:
        session, device = self._session, device.removesuffix(":0")
        if self._checkers and session.settings.backend.device == device:
            return
        for checker in self._checkers:
            checker.close()
        session.settings = replace(session.settings, backend=replace(session.settings.backend, device=device))
        jobs = min(session.settings.jobs, len(self._files)) if self._is_folder else session.settings.jobs
        self._checkers = [KernelChecker(session.new_worker(), session.deadline) for _ in range(jobs)]
        session.checkers[:] = self._checkers

    def _example_device(self) -> str:
        """The device of the first example that can be opened."""
        try:
            self._checkers[0].worker.describe()
        except UsageError:
            self._start("cpu")  # this machine has a GPU, but its PyTorch cannot use it
        for file in self._files:
            if facts := self._facts(file):
                return facts["device"]
        return self._session.settings.backend.device

    def _facts(self, file: KernelFile) -> KernelFacts | None:
        self._checkers[0].worker.describe()
        if file.op not in self._flaws:
            try:
                return self._checkers[0].facts(file.path, file.source, self._opening_seconds())
            except UsageError as error:
                self._flaws[file.op] = str(error)
        return None

    def _opening_seconds(self) -> float:
        """One file of a folder must not take the time of all."""
        left = self._session.deadline - time.monotonic()
        return min(OPENING_SECONDS, max(left / 3, 10)) if self._is_folder else OPENING_SECONDS

    def _open(self, file: KernelFile, checker: KernelChecker, seconds: float) -> KernelSweep:
        """The worker opens it first, so that a file which kills its process does not end the run."""
        from ..._dialects.aten.opaque import register
        from .search import KernelSweep

        if flaw := self._flaws.get(file.op):
            raise UsageError(flaw)
        self._session.progress(f"opening {file.name}")
        sweep = KernelSweep(self._session, self._queue, file, checker.facts(file.path, file.source, seconds))
        sweep.most_cases = self._request.cases or math.inf
        register(file.op, file.operator(sweep.claim))
        self._stack.callback(register, file.op, None)
        sweep.require_judgeable()
        self._sweeps[file.op] = sweep
        return sweep

    def _take_files(self, checker: KernelChecker) -> None:
        session, jobs = self._session, len(self._checkers)
        while (turn := next(self._turns)) < len(self._files):
            file = self._files[turn]
            try:
                sweep = self._open(file, checker, self._opening_seconds())
            except UsageError as error:
                self._flaws[file.op] = str(error)
                continue
            share = (session.deadline - time.monotonic()) / math.ceil((len(self._files) - turn) / jobs)
            seconds = share if share < math.inf else math.inf if self._request.cases else _SECONDS_EACH
            sweep.until, sweep.stops_at_fault = time.monotonic() + seconds, True
            sweep.run(checker, 0, 1, None)

    def _in_threads(self, work: Callable[[KernelChecker], None]) -> None:
        with ThreadPoolExecutor(len(self._checkers)) as pool:
            others = [pool.submit(work, checker) for checker in self._checkers[1:]]
            try:
                work(self._checkers[0])
            except BaseException:
                for checker in self._checkers:
                    checker.deadline = min(checker.deadline, time.monotonic())
                raise
            for other in others:
                other.result()
