"""Finding the faulty kernels behind failing cases, each with a trigger on the kernel's own arguments."""

from __future__ import annotations

import ast
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice

import torch

from ..._backends.check import Checker
from ..._diagnose import probes, spellings
from ..._diagnose.cached_checker import CachedChecker, StageOver
from ..._diagnose.explain import explain
from ..._diagnose.finding import Finding
from ..._diagnose.giant import explain_giant
from ..._diagnose.search import Search
from ..._diagnose.shrink import shrink
from ..._dialects import aten
from ..._errors import InvalidProgram, NoReference
from ..._judge import Outcome, Verdict
from ..._program import GRADIENT, Program, Recipe, edits, giant, roles
from ..._program.tensor import Repeat
from ..._program.trigger import Trigger
from ...guard._operator import OperatorHandle, trigger_test
from ..fresh import enlarged, fresh_cases
from .rewriting import call_of

_SECONDS = 120.0  # for one kernel's trigger
_OUTSIDE = 16  # random cases beyond a trigger, after those that change one setting
_MOST_GAPS = 3  # failing calls outside its trigger that are added for a kernel in one round
_KNOWN_NAMES = {
    "torch": torch,
    **{item.__name__: item for item in (any, hasattr, len, max, range, set, tuple)},
}

Meets = Callable[[Program], bool]


@dataclass(eq=False)
class FaultyKernel:
    """An overload that fails on the calls that meet a trigger. Each gets one guard."""

    finding: Finding
    trigger: Trigger
    smallest: Program  # one call that fails
    outcome: Outcome  # of `smallest`
    seen: list[Program] = field(default_factory=list)  # other calls that meet the trigger, the user's too

    @cached_property
    def when(self) -> str:
        """The trigger as the source of a lambda, without the conditions that a guard cannot test."""
        (node,) = self.smallest.nodes
        test = ast.parse(self.trigger.source(node))
        used = {item.id for item in ast.walk(test) if isinstance(item, ast.Name)}
        names = ", ".join(name for name in call_of(self.smallest)[0].names if name in used)
        return f"{f'lambda {names}'.strip()}: {ast.unparse(test)}"

    @cached_property
    def op(self) -> OperatorHandle:
        # A trigger's text is made of tables and checked names, whatever a stored finding holds.
        when = eval(self.when, {"__builtins__": {}, **_KNOWN_NAMES})
        op = call_of(self.smallest)[0]
        return op.with_trigger(trigger_test(when, op))

    @property
    def giant(self) -> bool:
        return giant.is_giant(self.smallest)

    def covers(self, call: Program) -> bool:
        """Whether a one-node Program is a call of this overload that meets the trigger."""
        if len(call.nodes) > 1 or _overload(call) != _overload(self.smallest):
            return False
        try:
            return bool(self.op.faulty(call_of(call)[1]))
        except (NameError, TypeError, RuntimeError, ZeroDivisionError):
            return False


def _overload(call: Program) -> tuple[str, str]:
    return call.nodes[0].op, call.nodes[0].variant


def kernel_calls(case: Program) -> Iterator[Program]:
    """Each kernel call that a case makes, as a one-node Program on the reference's operands."""
    if giant.is_giant(case):
        yield from filter(None, (_as_giant(call, case) for call in kernel_calls(giant.tile_of(case))))
        return
    lowered = aten.leaves(case)
    if lowered is None:
        return
    try:
        trace = aten.trace(lowered)
    except (InvalidProgram, NoReference):
        return
    for index in range(len(lowered.nodes)):
        call = trace.cut([index])
        if call and call.inputs and not call_of(call)[0].overload.is_view:
            yield call


def _as_giant(call: Program, case: Program) -> Program | None:
    """Grow a call that a giant case's tile makes back to full size. Its rows may be merged with an axis."""
    period, inputs = giant.period_of(case), dict(call.inputs)
    for name, tensor in call.inputs.items():
        for axis, extent in enumerate(tensor.shape):
            if extent and extent % period == 0:
                repeat = Repeat(axis, extent)
                shape = repeat.shape(tensor.shape, extent // period * giant.extent_of(case))
                inputs[name] = replace(tensor, shape=shape, repeat=repeat)
    grown = replace(call, inputs=inputs)
    return grown if giant.is_giant(grown) else None


class KernelSearch:
    """Collects the faulty kernels behind a run's findings. Its methods raise OutOfTime."""

    def __init__(self, checker: Checker) -> None:
        self.kernels: list[FaultyKernel] = []
        self._checker = checker
        self._challenged: set[FaultyKernel] = set()

    def of(self, finding: Finding) -> list[FaultyKernel]:
        """The kernels that have been found for a finding."""
        return [kernel for kernel in self.kernels if kernel.finding is finding]

    def follow(self, finding: Finding, case: Program) -> None:
        """Find the kernels that make a case of the finding fail."""
        met = [self._blame(finding, call, related=False) for call in kernel_calls(case)]
        alone = len(case.nodes) == 1 and case.nodes[0].op != GRADIENT
        if not any(met) and alone and not aten.operator(case.nodes[0]).source:  # the dispatcher must see it
            self._blame(finding, case, related=False)  # a vendor's own kernel for what the CPU does in parts

    def try_related(self, finding: Finding, case: Program) -> None:
        """Add the kernels of a related case, which may be right, that fail as the finding does."""
        for call in kernel_calls(case):
            self._blame(finding, call, related=True)

    def challenge(self, guarded: Checker, seed: int) -> None:
        """Add the kernels of calls just outside a trigger that still fail under the guards.

        A trigger claims only what was tried, and a guard must not stop short of the fault.
        """
        for kernel in list(self.kernels):
            if kernel not in self._challenged and not kernel.smallest.earlier and not kernel.giant:
                self._challenged.add(kernel)
                self._close_gaps(kernel, guarded, seed)

    def _close_gaps(self, kernel: FaultyKernel, guarded: Checker, seed: int) -> None:
        finding, cached, found = kernel.finding, self._cached(kernel.finding, guarded), 0
        plain = self._cached(finding, self._checker)

        def outside(call: Program) -> bool:
            same = _overload(call) == _overload(kernel.smallest)
            return same and not any(own.covers(call) for own in self.of(finding))

        for call in _near(kernel.smallest, kernel.covers, outside, plain, seed):
            if _fails_alike(cached.outcome(call), kernel.outcome):
                outcome = plain.outcome(call)
                if outcome and outcome.verdict.faulty:
                    self._add(self._loosened(kernel, call, seed) or self._explained(finding, call, outcome))
                if (found := found + 1) == _MOST_GAPS:
                    return

    def _loosened(self, kernel: FaultyKernel, call: Program, seed: int) -> FaultyKernel | None:
        """The kernel without the conditions that `call` misses. None if a call that this admits passes."""
        wider, cached = _widened(replace(kernel, seen=[call])), self._cached(kernel.finding, self._checker)

        def let_in(other: Program) -> bool:
            return wider.covers(other) and not kernel.covers(other)

        outcomes = map(cached.outcome, _near(call, let_in, let_in, cached, seed))
        passes = any(outcome and outcome.verdict is Verdict.OK for outcome in outcomes)
        return None if passes else wider

    def _cached(self, finding: Finding, checker: Checker) -> CachedChecker:
        cached = CachedChecker(checker)
        cached.expect_rate(finding.rate)
        return cached

    def _blame(self, finding: Finding, call: Program, related: bool) -> bool:
        """Whether the call fails, or meets a known trigger. A newly found kernel is added."""
        covering = [kernel for kernel in self.kernels if kernel.covers(call)]
        # A finding's smallest case shows its own fault, even within the trigger of another.
        if covering and self.of(finding):
            for kernel in () if related else covering:
                kernel.seen.append(call)
            return True
        outcome = self._cached(finding, self._checker).outcome(call)
        if outcome is None or not _fails_alike(outcome, finding.outcome if related else outcome):
            return False
        self._add(self._explained(finding, call, outcome))
        return True

    def _add(self, kernel: FaultyKernel) -> None:
        """Add a kernel, and remove those whose triggers its own includes."""
        for old in self.of(kernel.finding):
            wider = set(kernel.trigger.conditions) <= set(old.trigger.conditions) and not old.trigger.others
            if wider and all(map(kernel.covers, (old.smallest, *old.seen))):
                kernel.seen += [old.smallest, *old.seen]
                self.kernels.remove(old)
        self.kernels.append(kernel)

    def _explained(self, finding: Finding, call: Program, outcome: Outcome) -> FaultyKernel:
        borrowed = (
            FaultyKernel(finding, trigger, call, outcome) for trigger in self._borrowed(finding, call)
        )
        kernel = next((kernel for kernel in borrowed if kernel.covers(call)), None)
        if kernel and (kernel.giant or call.elements <= finding.program.elements):
            return kernel
        if giant.is_giant(call):
            steps = explain_giant(Finding(finding.id, call, outcome), self._checker)
            for found in steps:
                if found.shrunk:  # what follows is its float32 control
                    break
            return _widened(
                FaultyKernel(finding, found.trigger or Trigger.of(call), found.program, found.outcome)
            )
        cached = self._cached(finding, self._checker)
        known = [other.trigger for other in self.kernels if not other.covers(call)]
        search = Search(cached, call, outcome, known)
        cached.until = time.monotonic() + _SECONDS
        with contextlib.suppress(StageOver):
            shrink(search)
        if len(search.best.nodes) > 1 or _overload(search.best) != _overload(call):
            search = Search(cached, call, outcome)
        cached.until = time.monotonic() + _SECONDS
        if kernel and kernel.covers(search.best):
            trigger = kernel.trigger
        else:
            told = explain(cached, search.best, search.outcome, call, known)
            trigger = told.trigger if told.trigger and not told.is_guess else Trigger.of(call)
        return _widened(FaultyKernel(finding, trigger, search.best, search.outcome, [call]))

    def _borrowed(self, finding: Finding, call: Program) -> Iterator[Trigger]:
        """Triggers already found for this operator, its other forms, or its pointwise relatives."""
        op = call.nodes[0].op
        kin = {op, op.removesuffix("_")}
        if call_of(call)[0].pointwise:
            kin.update(spellings.siblings(op.removesuffix("_")))
        firm = finding.trigger and finding.trigger.firm  # a loose one may be a guess, and too narrow
        for trigger in filter(None, [firm, *(kernel.trigger for kernel in self.of(finding))]):
            ways = [way for way in trigger.ways if len(way.ops) == 1 and kin & set(way.ops[0])]
            if ways:
                first, *others = (replace(way, ops=((op,),)) for way in ways)
                yield replace(first, others=tuple(others))


def _near(call: Program, stays: Meets, wanted: Meets, cached: CachedChecker, seed: int) -> Iterator[Program]:
    """Calls near `call`: enlarged and on ordinary values, then changed in each setting, then at random."""
    root = enlarged(call, stays)
    drawn = {
        name: edits.with_values(root.inputs[name], Recipe("uniform", place, 1, 9))
        for place, name in enumerate(roles.data_inputs(root))
    }
    outcome = cached.outcome(edits.with_inputs(root, drawn))
    if outcome and outcome.verdict.faulty:
        root = edits.with_inputs(root, drawn)
    groups = (group for vary in probes.SETTINGS for group in vary(root, False))
    varied = (case for group in groups for case in islice(filter(cached.valid, filter(wanted, group)), 1))
    return filter(wanted, chain(varied, fresh_cases(root, wanted, _OUTSIDE, seed)))


def _fails_alike(outcome: Outcome | None, known: Outcome) -> bool:
    return outcome is not None and outcome.verdict.faulty and outcome.verdict is known.verdict


def _widened(kernel: FaultyKernel) -> FaultyKernel:
    """The kernel without the trigger's conditions that one of its failing calls does not meet."""
    calls: Sequence[Program] = (kernel.smallest, *kernel.seen)

    def holds(trigger: Trigger) -> bool:
        return all(map(replace(kernel, trigger=trigger).covers, calls))

    trigger = kernel.trigger
    kept = tuple(each for each in trigger.conditions if holds(replace(trigger, conditions=(each,))))
    return replace(kernel, trigger=replace(trigger, conditions=kept))
