"""Writing the source of a guards file, and proving it in a new process."""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..._backends import Worker
from ..._backends.check import Checker, OutOfTime
from ..._diagnose.finding import Finding
from ..._errors import UsageError
from ..._judge import Outcome, Verdict
from ..._program import Program
from ..._remedy.aten import variants
from ..._remedy.aten.kernels import FaultyKernel, KernelSearch
from ..._remedy.aten.plans import GuardPlan, plans_for
from ..._report.guards import guards_source
from ..._report.saved.again import run_again
from ..._report.target import Target
from ..._session.session import Session
from . import output

_SECONDS_EACH, _LEAST_SECONDS = 60.0, 300.0  # for the search, without `--time`: for each finding, and in all
_SEARCH_SHARE = 0.7  # of a budget; the rest is for the proof
_CHALLENGES = 3


@dataclass(eq=False)
class GuardTask:
    """A finding that fails on this backend too, and so needs guards."""

    finding: Finding
    cases: list[Program] = field(default_factory=list)  # as the user would call them
    followed: bool = False  # whether there was time to look for its kernels


class GuardProver:
    """Finds the faulty kernels, then writes a draft of the file until a new process proves it."""

    def __init__(self, session: Session, eager: Checker, tasks: Sequence[GuardTask]) -> None:
        self.session, self.eager, self.tasks = session, eager, tasks
        self.search = KernelSearch(eager)
        backend = session.settings.backend
        self.standalone = bool(backend.ssh) or not output.has_opvet(backend.python)
        self.results: dict[Program, Outcome] = {}  # of the latest proof
        self._options: dict[FaultyKernel, Iterator[GuardPlan]] = {}
        self._plans: dict[FaultyKernel, GuardPlan | None] = {}
        now = time.monotonic()
        seconds = max(_SECONDS_EACH * len(tasks), _LEAST_SECONDS)
        self._search_until = now + (
            (session.deadline - now) * _SEARCH_SHARE if session.settings.seconds else seconds
        )

    @property
    def named(self) -> list[tuple[str, GuardPlan]]:
        """The current plans, each with the name of its guard."""
        plans = filter(None, map(self._plans.get, self.search.kernels))
        counts: Counter[str] = Counter()
        named = []
        for plan in sorted(plans, key=lambda plan: (plan.kernel.finding.id, str(plan.kernel.op.overload))):
            stem = plan.kernel.finding.id
            counts[stem] += 1
            named.append((stem if counts[stem] == 1 else f"{stem}.{counts[stem]}", plan))
        return named

    def proved_source(self) -> str:
        """Search for guards, and return the source of the file once its guards have passed."""
        target = Target.of(self.session.settings.backend, self.session.checker.backend)
        with self._searching():
            self._find_kernels()
        with tempfile.TemporaryDirectory() as folder:
            draft, challenges = Path(folder, "opvet_guards_draft.py"), _CHALLENGES
            while True:
                self._plan()
                source = guards_source(self.named, target, self.standalone)
                if not self.named:
                    return source
                output.write(draft, source, self.standalone)
                with self._guarded(self.eager, draft) as guarded:
                    if not self._prove_kernels(guarded):
                        continue
                    challenges -= 1
                    if challenges < 0 or not self._finds_gaps(guarded):
                        self._prove_findings(guarded, draft)
                        return source

    @contextlib.contextmanager
    def _searching(self) -> Iterator[None]:
        """A block of searching, which is stopped early enough to leave time for the proof."""
        self.eager.deadline = min(self._search_until, self.session.deadline)
        try:
            yield
        except OutOfTime:
            self.session.note("Time ran out during the search for guards. Give a larger --time.")
        finally:
            self.eager.deadline = self.session.deadline

    def _find_kernels(self) -> None:
        """Start with every finding's smallest case, so that a case with two faults meets known kernels."""
        search = self.search
        for done, task in enumerate(self.tasks):
            self.session.progress("finding the faulty kernels", done, len(self.tasks))
            task.cases = variants.known_cases(task.finding)
            search.follow(task.finding, task.finding.program)
            task.followed = True
        for task in (task for task in self.tasks if search.of(task.finding)):
            for case in task.cases[1:]:
                search.follow(task.finding, case)
            for case in variants.neighbours(task.finding):
                search.try_related(task.finding, case)

    def _plan(self) -> None:
        kernels = self.search.kernels
        for done, kernel in enumerate(kernels):
            self.session.progress("searching for remedies", done, len(kernels))
            if kernel not in self._options:
                self._options[kernel] = plans_for(self.eager, kernel, kernels, self.session.settings.seed)
            if kernel not in self._plans:
                self._plans[kernel] = None
                with self._searching():
                    self._plans[kernel] = next(self._options[kernel], None)

    def _guarded(self, checker: Checker, draft: Path) -> Checker:
        spec = checker.worker.spec
        return Checker(Worker(replace(spec, preloads=(*spec.preloads, str(draft)))), self.session.deadline)

    def _prove_kernels(self, guarded: Checker) -> bool:
        """Whether every plan holds. One that fails is dropped, and its kernel gets the next plan."""
        named, self.results = self.named, {}
        try:
            guarded.worker.describe()
        except UsageError as error:
            failed = [plan for name, plan in named if repr(name) in str(error)]  # `install` refused these
            if not failed:
                raise
        else:
            self.session.progress("proving the guards")
            failed = [plan for _, plan in named if not self._holds(plan, guarded)]
        for plan in failed:
            del self._plans[plan.kernel]
        return not failed

    def _holds(self, plan: GuardPlan, guarded: Checker) -> bool:
        verdicts = (self._recheck(plan.kernel.finding, case, guarded) for case in plan.cases)
        return next(verdicts) is Verdict.OK and not any(verdict.faulty for verdict in verdicts)

    def _finds_gaps(self, guarded: Checker) -> bool:
        before = list(self.search.kernels)
        self.session.progress("looking just outside the triggers")
        with self._searching():
            guarded.deadline = self.eager.deadline
            self.search.challenge(guarded, self.session.settings.seed)
        guarded.deadline = self.session.deadline
        return self.search.kernels != before

    def _prove_findings(self, guarded: Checker, draft: Path) -> None:
        with contextlib.ExitStack() as stack:
            if self.eager is not self.session.checker:
                guarded = stack.enter_context(self._guarded(self.session.checker, draft))
            for task in (task for task in self.tasks if self.search.of(task.finding)):
                for case in task.cases:
                    self._recheck(task.finding, case, guarded)

    def _recheck(self, finding: Finding, case: Program, checker: Checker) -> Verdict:
        self.results[case] = run_again(replace(finding, program=case), checker)[0]
        return self.results[case].verdict

    def why_unguarded(self, task: GuardTask) -> str:
        """Why a finding is not guarded, and what to do instead. Empty if it is."""
        kernels = self.search.of(task.finding)
        if not task.followed:
            return "time ran out. Give a larger --time"
        if not kernels and self.eager is not self.session.checker:
            cause = "the fault is in compiled code, which bypasses the dispatcher"
            return f"{cause}. Export the model, and run `opvet repair MODEL.pt2 -o FIXED.pt2`"
        if not kernels:
            return (
                "no kernel fails alone, and a guard sees one call at a time. Change the model at these nodes"
            )
        if bare := [kernel for kernel in kernels if not self._plans.get(kernel)]:
            return f"no remedy passed for {bare[0].op.overload}. Avoid the calls that meet the trigger"
        first, *others = (self.results[case].verdict for case in task.cases)
        if first is not Verdict.OK or any(verdict.faulty for verdict in others):
            return (
                "its kernels have guards, yet a case of it still fails. Verify the model with them preloaded"
            )
        return ""
