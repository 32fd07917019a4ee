"""The sweep of one kernel: it checks the cases of its plan, and diagnoses those that fail."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ... import _custom
from ..._backends.check import OutOfTime
from ..._backends.worker.cases import KernelFacts
from ..._backends.worker.kernel_harness import AUTOTUNE
from ..._diagnose.queue import DiagnosisQueue
from ..._dialects import Trait, aten
from ..._dialects.aten import noisy
from ..._dialects.aten.opaque import inlined
from ..._errors import InvalidProgram, NoReference, UsageError
from ..._judge import Outcome, Symptom, Verdict
from ..._program import Program, Tensor
from ..._program.giant import is_giant
from ..._report.text import abridged
from ..._session.own_errors import Activity
from ..._session.session import Session
from ..._tuning import trim_heap_if_due
from .cases import Aspect, CaseMaker, Choice
from .checker import KernelChecker
from .claim import Claim
from .example import Example, tensor_from
from .files import KernelFile
from .plan import LONG, Plan

_PATIENCE = {True: 5.0, False: 30.0}  # the least seconds before a case is hung: on a CPU, and on a device
_DIAGNOSIS_SECONDS, _MINOR_SECONDS, _LEAST_SECONDS = 40.0, 8.0, 2.0
_GIANT_SECONDS = 12.0  # that a case past 2^31 elements may always take
_MOST_DIAGNOSES = 4
_TF32 = (
    "Triton's tl.dot rounds float32 to TF32 unless it is told input_precision='ieee'. "
    "To allow that, add --option cuda.matmul.allow_tf32=True."
)


class _Enough(Exception):
    """Ends a plan."""


class KernelSweep:
    """What is known of one kernel. Several threads may `run` it, each with its own checker.

    Making it raises UsageError for a file that cannot serve.
    """

    def __init__(self, session: Session, queue: DiagnosisQueue, file: KernelFile, facts: KernelFacts) -> None:
        self._session, self._queue, self.file, self.facts = session, queue, file, facts
        self.claim = Claim(Example(file.open_here(facts["accepts"]), facts["shares_weights"]))
        self._maker = CaseMaker(self.claim, file.op)
        self.counts: Counter[Verdict] = Counter()
        self.shortfall = ""  # why a pass would mean too little, as a clause
        self.extents: list[set[int]] = [set() for _ in self.claim.dimensions]  # of the judged cases
        self.dtypes: set[str] = set()
        self.configs: set[str] = set()
        self.exhausted = False  # whether the plan ended by itself
        self.ran_example = self.judged_backward = self.judged_giant = False
        self.until, self.most_cases, self.stops_at_fault = math.inf, math.inf, False
        self._diagnoses, self._lock = 0, threading.Lock()

    @property
    def has_gradients(self) -> bool:
        return bool(self._maker.sources)

    def require_judgeable(self) -> None:
        """Raise UsageError if the reference cannot be traced. The operator must be registered."""
        program = self._maker.program({(Aspect.EXAMPLE, None): self.claim.small}, 0)
        try:
            assert program, "it does not run twice"
            noisy.evaluate(inlined(program, _custom.KERNELS[self.file.op]))
        except (AssertionError, InvalidProgram, NoReference) as error:
            raise UsageError(
                f"The reference cannot be computed in float64: {str(error).rstrip('.')}. It must return its "
                "results or write them to an argument, use only PyTorch's operators, and not be random."
            ) from error

    def run(self, checker: KernelChecker, shard: int, shards: int, only: Mapping[str, Any] | None) -> None:
        """Raises OutOfTime when the run's own time ends."""
        runner = _Runner(self, self._session, self._maker, checker, shard)
        plan = runner.plan
        plan.any_stream = not self.file.source  # KernelBench's problems are about the default stream
        plan.seconds_left = lambda: min(self.until, checker.deadline) - time.monotonic()
        checker.first_call = 0.0
        with contextlib.suppress(_Enough), torch.inference_mode(False):
            if only is None:
                plan.sweep(shard, shards)
            elif not shard:
                plan.only(self._with(only))
            self.exhausted = True
        while self._session.finding_set.pending and self.diagnose(checker):
            pass

    def note(self, program: Program, choice: Choice, outcome: Outcome) -> None:
        """Count a case."""
        self._session.count(program, outcome)
        with self._lock:
            self.counts[outcome.verdict] += 1
        is_example = (Aspect.EXAMPLE, None) in choice
        self.ran_example |= is_example
        if outcome.verdict.judged:
            self.judged_backward |= len(program.nodes) > 1
            self.judged_giant |= is_giant(program)
            self.dtypes.add(choice.get((Aspect.DTYPE, None), self.claim.dtype))
            self.configs.add(choice.get((Aspect.OPTION, AUTOTUNE), "0").partition(" ")[0])
            for seen, extent in zip(self.extents, self._maker.extents(choice), strict=True):
                seen.add(extent)
        elif is_example and len(choice) == 1 and outcome.verdict is Verdict.UNSUPPORTED:
            self.shortfall = f"the kernel raises on its own example ({abridged(outcome.reason)})"
            raise _Enough
        elif is_example and len(choice) == 1:  # other cases may still show a fault, but cannot make it pass
            self.shortfall = f"its own example could not be judged ({abridged(outcome.reason)})"

    def diagnose(self, checker: KernelChecker) -> bool:
        """Diagnose the most urgent case, if there is time for it."""
        session = self._session
        serious = session.finding_set.pending_serious
        self._diagnoses += 1 if serious else _MOST_DIAGNOSES // 2
        if self._diagnoses > _MOST_DIAGNOSES or checker.deadline - time.monotonic() < _LEAST_SECONDS:
            return False
        session.progress(f"diagnosing {self.file.name}")
        if checker.history:  # a diagnosis begins in a new process, and need not wait for it on its own time
            checker.restart()
        checker.facts(self.file.path, self.file.source)
        left = checker.deadline - time.monotonic()
        if left < math.inf:  # the other kernels of a folder need their share
            left = min(left, max(self.until - time.monotonic(), _MINOR_SECONDS))
        with session.errors.contained(Activity.DIAGNOSING):
            self._queue.diagnose_for(
                checker, min(0.95 * left, _DIAGNOSIS_SECONDS if serious else _MINOR_SECONDS)
            )
        return True

    def add_fault(self, program: Program, outcome: Outcome, checker: KernelChecker) -> None:
        findings, inner = self._session.finding_set, outcome.expected and outcome.expected.inlined
        multiplies = inner and any(Trait.MATRIX in aten.traits(node) for node in inner.nodes)
        is_near = outcome.mismatch and outcome.mismatch.dtype == "float32" and outcome.mismatch.excess < 1e5
        if multiplies and is_near and checker.backend.device.startswith("cuda"):
            self._session.note(_TF32)
        self._queue.add(program, outcome, history=tuple(checker.history))
        if findings.pending_serious:
            has_time = self.diagnose(checker)
            left = checker.deadline - time.monotonic()
            # Without time to diagnose them, further cases of this fault would be reported as others.
            if not has_time or self.stops_at_fault or self._diagnoses >= _MOST_DIAGNOSES or left < 8:
                raise _Enough

    def _with(self, only: Mapping[str, Any]) -> dict[str, Any]:
        own = self.claim.example.args
        if strange := only.keys() - own.keys():
            raise UsageError(f"The kernel has no argument {min(strange)!r}. Choose from {', '.join(own)}.")
        args = dict(own)
        for name, value in only.items():
            args[name] = tuple(value) if isinstance(value, list) else value
            if torch.is_tensor(value) and isinstance(own[name], Tensor):
                args[name] = replace(tensor_from(value), requires_grad=own[name].requires_grad)
        return args


class _Runner:
    """One thread's part of a `KernelSweep`."""

    def __init__(
        self, sweep: KernelSweep, session: Session, maker: CaseMaker, checker: KernelChecker, shard: int
    ) -> None:
        self._sweep, self._session, self._maker, self._checker = sweep, session, maker, checker
        self._seed = (session.settings.seed << 32) + (shard << 24)
        self._device, self._slowest = checker.backend.device, 0.0
        self._began = time.monotonic()
        self.plan = Plan(maker, self._check, self._facts, self._device, self._seed)

    def _facts(self) -> KernelFacts:
        sweep = self._sweep
        now, before = self._checker.facts(sweep.file.path, sweep.file.source), sweep.facts
        # A new process has forgotten what the earlier calls showed.
        configs, interpreted = max(now["configs"], before["configs"], key=len), before["interpreted"]
        sweep.facts = {**now, "configs": configs, "interpreted": interpreted or now["interpreted"]}
        return sweep.facts

    def _check(self, choice: Choice) -> float | None:
        """See `plan.Check`."""
        sweep, session, now = self._sweep, self._session, time.monotonic()
        end = min(sweep.until, self._checker.deadline)
        if now > self._checker.deadline:
            raise OutOfTime
        if now > end or sweep.counts.total() >= sweep.most_cases:
            raise _Enough
        if session.finding_set.pending and end - now < min(_MINOR_SECONDS, (end - self._began) / 3):
            raise _Enough  # to diagnose what is only imprecise
        trim_heap_if_due()
        self._seed += 1
        program = None
        with session.errors.contained(Activity.MAKING):
            program = self._maker.program(choice, self._seed)
        if program is None or session.finding_set.covering(program):
            return None
        try:
            outcome = self._outcome(program, choice)
        except InvalidProgram:
            return None
        sweep.note(program, choice, outcome)
        session.progress(f"checking {sweep.file.name}", sweep.counts.total())
        if outcome.verdict.faulty:
            if outcome.verdict is Verdict.WRONG:  # a diagnosis will restart the process
                self._facts()
            sweep.add_fault(program, outcome, self._checker)
        ran = outcome.actual and outcome.verdict not in (Verdict.WRONG, Verdict.CRASH)
        return max(outcome.seconds, 1e-6) if ran else None

    def _outcome(self, program: Program, choice: Choice) -> Outcome:
        sweep, checker, began = self._sweep, self._checker, time.monotonic()
        usual = max(_PATIENCE[self._device == "cpu"] * _crowding(), 4 * self._slowest)
        checker.patience = usual + 20 * self.plan.seconds(choice)
        pairs = zip(self._maker.extents(choice), sweep.extents, strict=True)
        may_be_slow = is_giant(program) or any(new > max(seen | {LONG}) for new, seen in pairs)
        if is_giant(program):  # it must leave time for the other cases
            checker.patience = min(checker.patience, max(self.plan.seconds_left() / 3, _GIANT_SECONDS))
        try:
            outcome = checker.check(program)
        except OutOfTime:
            waited = time.monotonic() - began
            if waited > max(_PATIENCE[True], 10 * self._slowest) and not may_be_slow:
                sweep.shortfall = f"a call had not returned after {waited:.0f} s, when the time ran out"
            raise
        finally:
            checker.patience = usual
        self._slowest = max(self._slowest, outcome.seconds)
        if outcome.symptom is Symptom.HUNG and may_be_slow:
            self.plan.tries_giants &= not is_giant(program)
            return Outcome(Verdict.UNDECIDED, f"{outcome.reason}, but so long an extent may only be slow")
        return outcome


def _crowding() -> float:
    """How many times longer a call takes because other work shares the cores. Windows does not say."""
    load = os.getloadavg()[0] if hasattr(os, "getloadavg") else 0
    return max(1.0, 2 * load / (os.cpu_count() or 1) - 2)
