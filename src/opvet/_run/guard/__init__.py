"""`guard`: run-time workarounds for a run's PyTorch findings, each proved on the backend."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ... import guard as runtime
from ..._backends import Worker
from ..._check import Checker, OutOfTime
from ..._errors import UsageError
from ..._finding import Finding
from ..._judge import Outcome, Verdict
from ..._program import Program
from ..._remedy.aten import variants
from ..._remedy.aten.kernels import FaultyKernel, KernelSearch
from ..._remedy.aten.plans import Plan, plans_for
from ..._report.guards import COPY, FIRST_LINE, guards_source
from ..._report.record import Report
from ..._report.target import Target
from ..._report.text import counted
from ..saved import Saved, refuse_to_replace
from ..saved.again import run_again
from ..saved.backend import as_stored, with_own_code
from ..session import Session, Settings

_SEARCH_SHARE = 0.7  # of a budget; the rest is for the proof
_CHALLENGES = 3


@dataclass(eq=False)
class _Task:
    """A finding that fails here."""

    finding: Finding
    cases: list[Program] = field(default_factory=list)  # as the user would call them
    followed: bool = False  # whether there was time to look for its kernels


def guard(saved: Saved, output: Path, settings: Settings) -> Report:
    """The findings that are left unguarded are the new run's."""
    if any(finding.program.dialect != "aten" for finding in saved.findings):
        raise UsageError(
            f"{saved.folder} holds ONNX findings, and guards are for PyTorch. "
            "Run `opvet repair MODEL -o FIXED` instead."
        )
    _check_output(output)
    refuse_to_replace(saved, settings.out)
    backend, notes = as_stored(with_own_code(settings.backend, saved.target), saved.target)
    with Session(replace(settings, backend=backend), "guard") as session, contextlib.ExitStack() as stack:
        for note in notes:
            session.note(note)
        if session.checker.backend.dialect != "aten":
            raise UsageError(f"Guards are for PyTorch, which {backend} is not. Choose one like -b torch:cpu.")
        if session.checker.backend.lowers:
            raise UsageError(
                f"{backend} runs exported programs, which no guard reaches. "
                "Run `opvet repair MODEL.pt2 -o FIXED.pt2` instead."
            )
        eager = session.checker
        if backend.name != "torch":  # only what a compiler leaves to the eager kernels can be guarded
            plain = replace(backend, name="torch", options={})
            eager = stack.enter_context(Checker(Worker(plain), session.deadline))
        tasks = _reproduce(session, saved.findings)
        if saved.findings and not tasks:
            session.ruling = (
                3,
                f"None of the faults shows here, so nothing was proved and {output} was not written",
            )
        else:
            _deliver(_Guarding(session, eager, tasks), len(saved.findings), output)
    return session.report


def _check_output(output: Path) -> None:
    if output.suffix != ".py" or output.is_dir():
        raise UsageError(f"-o {output} is no Python file. Name one, such as guards.py.")
    nearest = next(folder for folder in output.absolute().parents if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UsageError(f"Cannot write {output}: {nearest} is no folder that you may write to.")
    if output.exists() and not FIRST_LINE.encode().startswith(output.read_bytes()[: len(FIRST_LINE)]):
        raise UsageError(f"{output} exists, and `opvet guard` did not write it. Name another file.")


def _reproduce(session: Session, findings: Sequence[Finding]) -> list[_Task]:
    tasks = []
    for done, finding in enumerate(findings):
        session.progress("replaying", done, len(findings))
        outcome, _ = run_again(finding, session.checker)
        if outcome.verdict.faulty:
            tasks.append(_Task(replace(finding, outcome=outcome)))
        else:
            session.incomplete = True
            session.summary.append(f"{finding.id}: is {outcome.verdict} here, so it got no guard.")
    return tasks


class _Guarding:
    """Finds the faulty kernels, then writes a draft of the file until a new process proves it."""

    def __init__(self, session: Session, eager: Checker, tasks: Sequence[_Task]) -> None:
        self.session, self.eager, self.tasks = session, eager, tasks
        self.search = KernelSearch(eager)
        self.standalone = not _has_opvet(session.settings.backend.python)
        self.results: dict[Program, Outcome] = {}  # of the latest proof
        self._options: dict[FaultyKernel, Iterator[Plan]] = {}
        self._plans: dict[FaultyKernel, Plan | None] = {}
        now = time.monotonic()
        self._search_until = now + (session.deadline - now) * _SEARCH_SHARE

    @property
    def named(self) -> list[tuple[str, Plan]]:
        plans = filter(None, map(self._plans.get, self.search.kernels))
        counts: Counter[str] = Counter()
        named = []
        for plan in sorted(plans, key=lambda plan: (plan.kernel.finding.id, str(plan.kernel.op.overload))):
            stem = plan.kernel.finding.id
            counts[stem] += 1
            named.append((stem if counts[stem] == 1 else f"{stem}.{counts[stem]}", plan))
        return named

    def proved_source(self) -> str:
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
                _write(draft, source, self.standalone)
                with self._guarded(self.eager, draft) as guarded:
                    if not self._prove_kernels(guarded):
                        continue
                    challenges -= 1
                    if challenges < 0 or not self._finds_gaps(guarded):
                        self._prove_findings(guarded, draft)
                        return source

    @contextlib.contextmanager
    def _searching(self) -> Iterator[None]:
        """Ends early enough to leave time for the proof."""
        self.eager.deadline = min(self._search_until, self.session.deadline)
        try:
            yield
        except OutOfTime:
            self.session.note("Time ran out during the search for guards. Give a larger --time.")
        finally:
            self.eager.deadline = self.session.deadline

    def _find_kernels(self) -> None:
        """Every finding's smallest case comes first, so that a case of two faults finds both known."""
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
        """A plan that fails makes way for its kernel's next."""
        named, self.results = self.named, {}
        try:
            guarded.worker.describe()
        except UsageError as error:
            failed = [plan for name, plan in named if f"Guard {name!r}" in str(error)]
            if not failed:
                raise
        else:
            self.session.progress("proving the guards")
            failed = [plan for _, plan in named if not self._holds(plan, guarded)]
        for plan in failed:
            del self._plans[plan.kernel]
        return not failed

    def _holds(self, plan: Plan, guarded: Checker) -> bool:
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

    def excuse(self, task: _Task) -> str:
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


def _deliver(job: _Guarding, total: int, output: Path) -> None:
    session, source, named = job.session, job.proved_source(), job.named
    wrote = "Wrote no file"
    if named or not total:
        _write(output, source, job.standalone)
        wrote = f"Wrote {counted(len(named), 'guard')} to {output}"
        if job.standalone:
            session.note(
                f"The backend's Python has no opvet, so keep the folder {COPY} beside {output.name}."
            )
    for case, outcome in job.results.items():
        if outcome.verdict is Verdict.OK:
            session.count(case, outcome)
    session.details["guards"] = [_entry(name, plan) for name, plan in named]
    session.summary += _described([plan for _, plan in named])
    left = [(task.finding, excuse) for task in job.tasks if (excuse := job.excuse(task))]
    for finding, excuse in left:
        switch = " ".join(f"{key}={value}" for key, value in finding.switch.items())
        note = f"Not guarded: {excuse}{f', or set {switch}' if switch else ''}."
        session.count(finding.program, finding.outcome)
        session.adopt(replace(finding, notes=(*finding.notes, note)))
    failing = any(session.settings.strict or finding.verdict is not Verdict.IMPRECISE for finding, _ in left)
    status = 1 if failing else 3 if session.incomplete else 0
    session.ruling = status, f"{wrote}: {len(job.tasks) - len(left)} of {counted(total, 'finding')} guarded"


def _described(plans: Sequence[Plan]) -> list[str]:
    """A line for each finding and remedy, with the cost on the largest call."""
    groups: dict[tuple[str, str], list[Plan]] = {}
    for plan in plans:
        groups.setdefault((plan.kernel.finding.id, plan.method.name), []).append(plan)
    lines = []
    for (finding, remedy), group in groups.items():
        ops = dict.fromkeys(str(plan.kernel.op.overload).removesuffix(".default") for plan in group)
        cost = _cost(
            max(group, key=lambda plan: max(call.elements for call in (plan.cases[0], *plan.kernel.seen)))
        )
        stays = "; no probe, so it stays on" if any(plan.unprobed for plan in group) else ""
        lines.append(f"{finding}: {remedy}, in {', '.join(ops)}{cost}{stays}.")
    return lines


def _cost(plan: Plan) -> str:
    if plan.cure is None:
        return ""
    before = plan.cure.plain_seconds
    return f" ({plan.cure.seconds * 1e3:.3g} ms{f', was {before * 1e3:.3g} ms' if before else ''})"


def _entry(name: str, plan: Plan) -> dict[str, object]:
    return {
        "name": name,
        "finding": plan.kernel.finding.id,
        "op": str(plan.kernel.op.overload),
        "when": plan.kernel.when,
        "remedy": plan.method.name,
        "seconds": plan.cure and plan.cure.seconds,
        "plain_seconds": plan.cure and plan.cure.plain_seconds,
        "cases": len(plan.cases),
        "probe": not plan.unprobed,
    }


def _has_opvet(python: str) -> bool:
    asking = "import importlib.util, sys; sys.exit(importlib.util.find_spec('opvet') is None)"
    return (
        python == sys.executable or not subprocess.run([python, "-c", asking], capture_output=True).returncode
    )


def _write(path: Path, source: str, standalone: bool) -> None:
    copy = path.with_name(COPY)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if standalone:
            skipped = shutil.ignore_patterns("__pycache__")
            shutil.copytree(Path(runtime.__file__).parent, copy, ignore=skipped, dirs_exist_ok=True)
        path.write_text(source, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Name another file with -o.") from error
