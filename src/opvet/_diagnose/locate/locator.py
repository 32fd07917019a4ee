"""Locating every faulty part of a model. Parts run on recorded operands, so no error spreads or hides."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from ..._backends.check import Checker
from ..._dialects import Trait, dialect
from ..._judge import Outcome, Symptom, Verdict, judge
from ..._program import GRADIENT, Program
from ..._program.cut import Trace
from ..budget import Allotment
from .guide import suspects
from .narrow import narrow
from .parts import Parts, backward_case
from .profile import relative_error
from .windows import Window, cone, long_windows, neighbourhood, twins

_PACK_ELEMENTS = 1 << 22
_LONG = 16  # an imprecise window of more nodes than this is slow to judge
_LONG_TRIES = 4  # how many such windows narrowing may check, for a whole model


@dataclass(frozen=True, eq=False)
class Site:
    """Nodes of a model that fail together, and pass if any of them is left out."""

    indices: Window
    nodes: tuple[str, ...]
    program: Program
    outcome: Outcome
    history: Sequence[Program]  # what the backend's process had run before


class Observer(Protocol):
    """What locating needs from the command's session."""

    @property
    def checkers(self) -> Sequence[Checker]: ...

    def checking(self) -> AbstractContextManager[None]:
        """A block that an internal error of opvet's ends, without ending the run."""

    def count(self, program: Program, outcome: Outcome) -> None: ...

    def progress(self, stage: str, done: int = 0, total: int | None = None) -> None: ...


class Locator:
    """Finds a model's sites. Call `check_nodes`, then the other checks in their order, as needed."""

    def __init__(
        self, trace: Trace, observer: Observer, on_site: Callable[[Site], None], narrowing: Allotment
    ) -> None:
        """Once the time for `narrowing` is spent, a window that fails is reported whole."""
        self.parts = Parts(trace)
        self.sites: list[Site] = []
        self.alone: dict[int, Verdict] = {}  # the verdict on each node alone
        self.errors: dict[int, float | None] = {}  # the relative error of each node alone
        self.reasons: dict[int, str] = {}  # for the verdict of a node alone
        self.empty = {name for name, tensor in trace.program.inputs.items() if not tensor.size}
        self.judged: set[int] = set()  # the nodes that were judged, alone or in a window
        self.cut_short = False  # whether windows were left out because it was no longer `in_time`
        self.without_reference: set[int] = set()
        self._observer, self._on_site = observer, on_site
        self._usable = set(range(len(self.parts.nodes)))  # the nodes that a window may have
        self._passed: set[Window] = set()
        self._tried: set[tuple[str, ...]] = set()  # the operators of the sites whose twins have been checked
        self._narrowest: set[tuple[str, Verdict]] = set()  # the kinds of window that narrowing has ended on
        self._long_tries = 0
        self.narrowing = narrowing
        self._lock = threading.RLock()

    @property
    def hung(self) -> set[tuple[str, ...]]:
        """The operators of the sites that hang."""
        with self._lock:
            return {site.program.ops for site in self.sites if site.outcome.symptom is Symptom.HUNG}

    def check_suspects(self, request: Mapping[str, Any] | None) -> None:
        """Check the nodes that a quick search points to. `request` runs the whole model."""
        self._observer.progress("a first look")
        with self._observer.checking():
            window = suspects(self.parts, self._observer.checkers[0], request)
            self.check_nodes(window)
            if window and not self.sites:
                self._distribute("windows", [window], self._check_windows)

    def check_nodes(self, chosen: Iterable[int] | None = None) -> None:
        """Check every node alone, or those `chosen`. One of each kind comes first, in case time runs out."""
        nodes = self.parts.nodes
        chosen = range(len(nodes)) if chosen is None else chosen
        indices = [index for index in chosen if nodes[index].op != GRADIENT and index not in self.alone]
        firsts = {self.parts.signature([index]): index for index in reversed(indices)}
        order = list(dict.fromkeys([*sorted(firsts.values()), *indices]))
        self._distribute("nodes", [frozenset([index]) for index in order], self._check_alone)

    def check_cones(self, in_time: Callable[[], bool] = lambda: True) -> None:
        """Check one cone of each kind, and the others of that kind if it fails, while it is `in_time`."""
        parts, failed = self.parts, set[str]()
        waiting = [
            at for at, node in enumerate(parts.nodes) if node.op != GRADIENT and at not in parts.folded
        ]
        passed: set[str] = set()
        while waiting and not self.cut_short:
            self.check_twins()
            chosen: dict[Window, str] = {}
            later, begun = [], set()
            for index in waiting:
                window = cone(parts, index, self._usable)
                if len(window) < 2 or (kind := parts.signature(window)) in passed:
                    continue
                if kind in begun and kind not in failed:
                    later.append(index)
                else:
                    chosen[window] = kind
                    begun.add(kind)
            self._check_while(in_time, "windows", list(chosen))
            for window, kind in chosen.items():
                (passed if window in self._passed and kind not in failed else failed).add(kind)
            waiting = later
        self.check_twins()

    def check_stretches(self, in_time: Callable[[], bool] = lambda: True) -> None:
        """Check long windows, for as long as it is `in_time`."""
        self._check_while(in_time, "long windows", list(long_windows(self.parts, self._usable)))

    def _check_while(self, in_time: Callable[[], bool], stage: str, windows: Sequence[Window]) -> None:
        def work(batch: Sequence[Window], checker: Checker) -> None:
            if in_time():
                self._check_windows(batch, checker)
            else:
                self.cut_short = True

        self._distribute(stage, windows, work)

    def check_twins(self) -> None:
        """Try each new fault wherever its nodes recur. That is quicker than meeting it in each cone there."""
        for site in self.sites[:]:
            small = 1 < len(site.indices) <= _LONG and GRADIENT not in site.program.ops
            if (
                small
                and site.outcome.verdict is not Verdict.IMPRECISE
                and site.program.ops not in self._tried
            ):
                self._tried.add(site.program.ops)
                windows = [window for window in twins(self.parts, site.indices) if window <= self._usable]
                self._distribute("windows", windows, self._check_each)

    def _check_each(self, batch: Sequence[Window], checker: Checker) -> None:
        """For windows that are likely to fail: in one graph, each would be judged twice."""
        for window in batch:
            self._check_windows([window], checker)

    def check_rest(self) -> None:
        """Check all the nodes that are not blamed yet together, and repeat until they pass."""
        self._distribute("the rest", [frozenset(self._usable)], self._check_windows)

    def surroundings(self, site: Site) -> Program | None:
        """A case of the site and its neighbours, without the nodes of any other site."""
        others = {index for other in self.sites if other is not site for index in other.indices}
        return self.parts.case(neighbourhood(self.parts, site.indices, self._usable - others))

    def _distribute(
        self, stage: str, windows: Sequence[Window], work: Callable[[Sequence[Window], Checker], None]
    ) -> None:
        """Share out the windows among the checkers, in packs."""
        checkers = self._observer.checkers
        idle: queue.SimpleQueue[Checker] = queue.SimpleQueue()
        for checker in checkers:
            idle.put(checker)

        def run(batch: Sequence[Window]) -> int:
            checker = idle.get()
            try:
                with self._observer.checking():
                    work(batch, checker)
            finally:
                idle.put(checker)
            return len(batch)

        done = 0
        self._observer.progress(stage, done, len(windows))
        pool = ThreadPoolExecutor(len(checkers))
        try:
            for count in (pool.map if len(checkers) > 1 else map)(
                run, self._packs(windows, checkers[0].backend.pack)
            ):
                done += count
                self._observer.progress(stage, done, len(windows))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _packs(self, windows: Iterable[Window], most: int) -> list[list[Window]]:
        packs: list[list[Window]] = []
        room = 0
        for window in windows:
            size = sum(
                tensor.size for index in window for tensor in self.parts.trace.operands[index].values()
            )
            if not packs or len(packs[-1]) >= most or size > room:
                packs.append([])
                room = _PACK_ELEMENTS
            packs[-1].append(window)
            room -= size
        return packs

    def _check(self, programs: Sequence[Program | None], checker: Checker) -> list[Outcome | None]:
        present = [program for program in programs if program]
        with checker.impatient(all(program.ops in self.hung for program in present)):
            outcomes = iter(checker.check_all(present))
        return [self._as_in_model(each, next(outcomes), checker) if each else None for each in programs]

    def _as_in_model(self, case: Program, outcome: Outcome | None, checker: Checker) -> Outcome | None:
        """A compiler may keep a model's inner values where it likes. Only the cut made results of them."""
        if not (outcome and outcome.alias and outcome.expected and checker.backend.fuses):
            return outcome
        model = self.parts.trace.program
        if {outcome.alias.result, outcome.alias.other} <= {*model.inputs, *model.outputs}:
            return outcome
        return judge(case, outcome.expected, outcome.actual, outcome.precision)

    def _check_alone(self, batch: Sequence[Window], checker: Checker) -> None:
        # Inductor calls a library for each product, and compiles a file for what lies between two of them.
        traits = dialect(self.parts.trace.program.dialect).traits
        batch = sorted(batch, key=lambda window: Trait.MATRIX not in traits(self.parts.nodes[min(window)]))
        programs = [self.parts.case(window) for window in batch]
        backward: list[tuple[Window, Program | None]] = []
        for window, program, outcome in zip(batch, programs, self._check(programs, checker), strict=True):
            (index,) = window
            if program is None or outcome is None:
                reason = "it cannot run alone" if program else "an operand is no tensor, or was not computed"
                program = Program(self.parts.trace.program.dialect, {}, (self.parts.nodes[index],), ())
                outcome = Outcome(Verdict.UNDECIDED, reason)
            elif outcome.expected is not None:
                self.empty.update(name for name, it in outcome.expected.values.items() if not it.data.size)
            else:  # without a reference for it, no window that ends in it has one
                self._usable.discard(index)
                if self.parts.nodes[index].variant or self.parts.gives_only_tensors(index):
                    self.without_reference.add(index)
            self.alone[index], self.reasons[index] = outcome.verdict, outcome.reason
            self.errors[index] = relative_error(outcome)
            self._record(window, program, outcome, checker)
            if outcome.verdict is Verdict.OK and outcome.expected:
                backward.append((window, backward_case(program, outcome.expected)))
        programs = [program for _, program in backward]
        for (window, program), outcome in zip(backward, self._check(programs, checker), strict=True):
            if program and outcome:
                self._record(window, program, outcome, checker)

    def _check_windows(self, batch: Sequence[Window], checker: Checker) -> None:
        windows = [self._still_usable(window) for window in batch]
        programs = [self.parts.case(window) if len(window) > 1 else None for window in windows]
        for window, program, outcome in zip(windows, programs, self._check(programs, checker), strict=True):
            while program and outcome:
                rest = self._still_usable(window)
                if rest == window and outcome.verdict.faulty:
                    if self.narrowing.left <= 0 and self._is_blamed(window):
                        break
                    self._narrow(window, program, outcome, checker)
                    if self.narrowing.left <= 0:
                        break
                    if outcome.verdict is Verdict.IMPRECISE and len(window) > _LONG:
                        break  # nothing in it was worse than that
                    rest = self._still_usable(window)
                elif rest == window:
                    self._record(window, program, outcome, checker)
                    if outcome.verdict is Verdict.UNSUPPORTED:
                        rest = frozenset(i for i in window if self.alone.get(i) is not Verdict.UNSUPPORTED)
                if rest == window or len(rest) < 2:
                    break
                window, program = rest, self.parts.case(rest)
                (outcome,) = self._check([program], checker)

    def _is_blamed(self, window: Window) -> bool:
        """Whether a site that is worse than imprecise shares a node with it."""
        with self._lock:
            serious = (site for site in self.sites if site.outcome.verdict is not Verdict.IMPRECISE)
            return any(site.indices & window for site in serious)

    def _still_usable(self, window: Window) -> Window:
        with self._lock:
            return window & self._usable

    def _narrow(self, window: Window, program: Program, outcome: Outcome, checker: Checker) -> None:
        smallest, started = (window, program, outcome), time.monotonic()
        # A subset counts only if it fails in the same way: otherwise it shows another fault.
        same = (
            {Verdict.IMPRECISE, Verdict.WRONG} if outcome.verdict is Verdict.IMPRECISE else {outcome.verdict}
        )

        def fails(subset: Window) -> bool:
            nonlocal smallest
            case = self.parts.case(subset) if time.monotonic() < started + self.narrowing.left else None
            if case is None or subset in self._passed:
                return False
            if outcome.verdict is Verdict.IMPRECISE and len(subset) > _LONG:
                self._long_tries += 1
                if self._long_tries > _LONG_TRIES:
                    return False
            (result,) = checker.check_all([case])
            if result is None or result.verdict not in same:
                return False
            if len(subset) < len(smallest[0]):
                smallest = subset, case, result
            return True

        last = self.parts.trace.writer.get(outcome.subject)
        try:
            if (self.parts.signature(window), outcome.verdict) in self._narrowest:
                return
            if last in window and last is not None:
                behind = frozenset(self.parts.ancestors([last], window))
                if behind != window:
                    fails(behind)
            narrow(smallest[0], fails)
            self._narrowest.add((self.parts.signature(smallest[0]), smallest[2].verdict))
        finally:  # a fault that was seen is reported, however the run ends
            self.narrowing.left -= time.monotonic() - started
            self._record(*smallest, checker)

    def _record(self, window: Window, program: Program, outcome: Outcome, checker: Checker) -> None:
        self._observer.count(program, outcome)
        with self._lock:
            if outcome.verdict.judged:
                self.judged |= window
            if not outcome.verdict.faulty:
                self._passed.add(window)
                return
            if any(site.indices == window for site in self.sites):
                return
            # Leaving out the last node removes this fault. The other nodes stay, and may show another.
            forward = [index for index in window if self.parts.nodes[index].op != GRADIENT]
            self._usable.discard(max(forward, default=max(window)))
            names = tuple(self.parts.nodes[index].name for index in sorted(window))
            site = Site(window, names, program, outcome, tuple(checker.history))
            self.sites.append(site)
        self._on_site(site)
