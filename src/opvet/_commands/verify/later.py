"""The calls after the first: the user's own, and then other values, other sizes and a decoder's steps."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial

from ..._diagnose.budget import compiles_slowly, default_seconds, time_limit
from ..._diagnose.finding import Finding
from ..._diagnose.locate import Locator
from ..._dialects import Model, dialect, isolation
from ..._dialects.callers import Caller
from ..._errors import InvalidProgram, Lost, NoReference, OutOfTime, UsageError
from ..._judge import Outcome, Symptom, Verdict
from ..._models import Recorded
from ..._report.text import abridged, counted, first_few
from ..._session.session import Session
from .deeper import LaterFaults, gravity
from .notices import needs_more_time
from .precision import PrecisionStage
from .served import ServedModel, sequence
from .sizes import Extents, try_sizes
from .whole import Whole

_BUDGET = 1.6  # for the calls that opvet chooses, as a multiple of the time that the first call took
_LEAST_SECONDS = 3.0
_SMALL = 1 << 21  # operands of all nodes; a call with no more elements is made whatever the clock says
_HEAVY = 1 << 28  # weights, beyond which no call is made whatever the clock says
_NODE = 20_000  # elements that take as long to judge as a node's fixed cost
_WHOLE_SHARE = 0.15  # of the first call's time, which is about what judging its whole takes
_STEPS = 3
_LISTED, _FEW = 12, 4  # calls in a line of the summary: of those that were judged, and of the others
_CUT_SHORT = "The run ended before the nodes at fault were found, so this finding holds the whole model."

REFUSED, NO_TIME, PARTS = "refused", "no time", "nodes only"


@dataclass
class Entry:
    """One of `model.calls` in `report.json`."""

    label: str
    given: bool  # by the user
    extents: Mapping[str, int] = field(default_factory=dict)
    result: str = NO_TIME  # a verdict, or one of the three words above
    reason: str = ""


class LaterCalls:
    """Checks further calls of a model whose first has been checked.

    If one that opvet chose is refused, or there is no time for it, the exit status stays as it is.
    """

    def __init__(
        self,
        session: Session,
        model: Model,
        whole: Whole,
        first: Locator,
        faults: LaterFaults,
        precision: PrecisionStage,
    ):
        self._precision = precision
        self.entries: list[Entry] = []
        self._session, self._model, self._faults = session, model, faults
        self._outcome, self._failed = whole.as_given, whole.later
        self._served = ServedModel(session.checker, model, self._outcome)
        self._live = self._outcome.verdict in (Verdict.OK, Verdict.IMPRECISE)  # whether to judge wholes
        self._imprecise = Verdict.IMPRECISE in (
            self._outcome.verdict,
            *(s.outcome.verdict for s in first.sites),
        )
        self._is_wrong = any(site.outcome.verdict is Verdict.WRONG for site in first.sites)
        operands = [tensor for each in first.parts.trace.operands for tensor in each.values()]
        self._moving = sum(tensor.size for tensor in operands if not tensor.constant)
        self._weights = sum(tensor.size for tensor in operands if tensor.constant)
        self._fixed = self._weights + _NODE * len(first.parts.nodes)
        self._seeds = itertools.count(session.settings.seed + 1)
        self._stopped = False  # by the clock, in the middle of a call
        self._capped = False  # whether a longer `--time` would give them a larger budget
        self._pace = self._until = 0.0  # seconds for each element; and when the budget ends

    def check(self, last: bool, spent: float, left: Callable[[], float]) -> None:
        """The session learns what was left of the user's calls. See `examine` for `last`.

        `spent` is the time that the checks of the first call took, and `left` gives the most that remains.
        """
        session, shortfall = self._session, self._session.shortfall
        backend = session.checker.backend
        try:
            for number, call in enumerate(self._model.later, 2):
                session.shortfall = shortfall or f"it stopped before call {number} was checked"
                shortfall = self._check_given(call, f"call {number}") or shortfall
            session.shortfall, session.checks_are_done = shortfall, last
            now = time.monotonic()  # half of what `--time` leaves is kept for what follows
            most = (session.deadline - now if session.settings.seconds else default_seconds(backend)) / 2
            most = min(most, left())
            self._until = now + min(max(_BUDGET * spent, _LEAST_SECONDS), most)
            self._capped = most < _BUDGET * spent
            self._pace = _WHOLE_SHARE * spent / (self._fixed + self._moving or 1)
            # A repair checks them once it has put right what is known to be wrong.
            if self._outcome.verdict.judged and self._model.caller and (last or not self._is_wrong):
                with session.checking(), self._in_time(math.inf):
                    self._check_chosen(self._model.caller)
            elif self._model.caller and not shortfall:
                session.summary.append(
                    "Other shapes and values were not tried: the model cannot be judged whole."
                )
        finally:
            self._summarise()

    def _check_given(self, call: Model, label: str) -> str:
        """Gives what is left unchecked of it."""
        self._start()
        self.entries.append(
            entry := Entry(label, True, call.extents if call.extents != self._model.extents else {})
        )
        try:
            outcome = self._whole(entry, call)
        except InvalidProgram as error:
            raise UsageError(f"The model does not run on the inputs of {label}: {error}.") from error
        self._faults.check_kinds(call, every=True)
        outcome = self._account(entry, call, outcome)
        complete = outcome.verdict.judged and not (isinstance(call, Recorded) and call.left_out)
        complete &= all(values.size for values in (outcome.actual or {}).values())
        left = "" if complete else self._faults.shortfall(call)
        left = self._precision.check_later(call, outcome, label) or left
        return left and f"in {label}, {left}"

    def _check_chosen(self, caller: Caller) -> None:
        backend = self._session.checker.backend
        again = partial(
            self._try, "the first values again", lambda: caller.again() or self._model, always=True
        )
        if backend.reuses:
            self._check_steps(caller)
            self._try("other values", lambda: caller.resized({}, next(self._seeds)))
            again()
        made = len(self._served.calls)
        for label, build in caller.variants() if backend.reuses and backend.fuses else ():
            self._try(label, build)
        if caller.axes and (caller.declares_axes or (backend.reuses and backend.fuses and self._live)):
            thrifty = self._weights + 128 * self._moving > _SMALL
            try_sizes(caller.axes, partial(self._try_size, caller), thrifty)
        if backend.reuses and len(self._served.calls) > made:
            again()

    def _check_steps(self, caller: Caller) -> None:
        before, results = self._model, self._outcome.actual
        for number in range(1, _STEPS + 1) if caller.has_cache else ():
            made = self._try(
                f"step {number}", partial(caller.step, before, results), nodes=number == 1, always=True
            )
            if made is None or not made[1].actual:
                return
            before, results = made[0], made[1].actual

    def _try_size(self, caller: Caller, extents: Extents) -> bool:
        """False if the model does not accept these sizes."""
        growth = math.prod(size / caller.axes[name] for name, size in extents.items() if caller.axes[name])
        self._try(
            "", lambda: caller.resized(extents, next(self._seeds)), {**caller.axes, **extents}, growth, True
        )
        return self.entries[-1].result != REFUSED

    def _try(
        self,
        label: str,
        build: Callable[[], Model],
        extents: Extents | None = None,
        growth: float = 1.0,
        nodes: bool = False,
        always: bool = False,
    ) -> tuple[Model, Outcome] | None:
        """Check a call of opvet's choosing, if the budget allows. It is `growth` times the first in size."""
        if not (self._live or extents):
            return None
        self.entries.append(entry := Entry(label, False, extents or {}))
        began, size = time.monotonic(), self._fixed + self._moving * growth
        small = (always and self._weights <= _HEAVY) or self._weights + self._moving * growth <= _SMALL
        # The model is loaded and called once before it.
        calls = 1 if self._served.calls or not self._live else 2
        if self._stopped or (not small and began + calls * self._pace * size > self._until):
            return None
        call = outcome = None
        with self._in_time(math.inf if small else self._until - began):
            try:
                call = build()
                entry.extents = {name: call.extents.get(name, size) for name, size in entry.extents.items()}
                self._start()
                outcome = self._whole(entry, call)
            except (InvalidProgram, NoReference, UsageError) as error:
                entry.result, entry.reason = REFUSED, str(error)
                return None
            self._pace = (time.monotonic() - began) / size
            smaller = any(n < self._model.extents.get(name, 0) for name, n in call.extents.items())
            if outcome.verdict is Verdict.UNSUPPORTED or (smaller and self._throws_alone(call, outcome)):
                entry.result = REFUSED
                return None
            slow = compiles_slowly(self._session.checker.backend)
            if nodes and (outcome.verdict.faulty or (small and not slow) or time.monotonic() < self._until):
                self._faults.check_kinds(call, every=False)
        return (call, self._account(entry, call, outcome)) if call and outcome else None

    def _throws_alone(self, call: Model, outcome: Outcome) -> bool:
        """An error at a small size, as for a window that no longer fits, is how a runtime refuses it."""
        if outcome.symptom is not Symptom.THREW:
            return False
        return self._session.checker.check(call.program, original=call.original).symptom is Symptom.THREW

    def _start(self) -> None:
        """Load the model that serves the later calls, and make its first call."""
        if self._live and self._session.checker.backend.reuses and not self._served.calls:
            outcome = self._served.call(self._model)
            if gravity([outcome.verdict]) == 2:  # it passed in the load before, so the fault comes and goes
                self._faults.begin(outcome)
                self._account(Entry("call 1", False), self._model, outcome)

    def _whole(self, entry: Entry, call: Model) -> Outcome:
        """Raises InvalidProgram for a call that the model does not accept."""
        self._session.progress("later calls", len(self.entries) - 1)
        if self._live:
            outcome = self._served.call(call)
            entry.result, entry.reason = str(outcome.verdict), outcome.reason
        else:  # the whole would only fail again, but the nodes may show another fault
            with contextlib.suppress(NoReference):
                dialect(call.program.dialect).evaluate(call.program)
            outcome, entry.result = Outcome(Verdict.UNDECIDED), PARTS
        self._faults.begin(outcome)
        return outcome

    def _account(self, entry: Entry, call: Model, outcome: Outcome) -> Outcome:
        """Count a call, and locate its fault if it has one. A fault that was seen is always reported."""
        if entry.result == PARTS:
            return outcome
        if gravity([outcome.verdict]) > self._imprecise:
            session, known = self._session, self._session.finding_set
            try:
                outcome = self._faults.locate(
                    call, entry.label or _worded(call.extents), outcome, self._served
                )
            except BaseException:
                if gravity(each.verdict for each in known.findings) < gravity([outcome.verdict]):
                    case = sequence(self._served.before(call), call)
                    session.adopt(Finding("later-call", case, outcome, notes=(_CUT_SHORT,)))
                raise
            finally:
                self._live &= outcome.verdict is Verdict.IMPRECISE
                self._imprecise = True
        entry.result, entry.reason = str(outcome.verdict), outcome.reason
        if outcome.verdict.faulty:
            self._failed.append(outcome)
        if outcome.verdict.judged:
            self._session.count(call.program, outcome)
        return outcome

    @contextlib.contextmanager
    def _in_time(self, seconds: float) -> Iterator[None]:
        """End a block quietly when its time or the run's is over. That stops the backend's process."""
        checker, finished = self._session.checker, False
        try:
            with time_limit(checker, seconds), isolation.within(lambda: checker.deadline):
                yield
                finished = True
        except Lost:
            raise
        except OutOfTime:
            pass
        if not finished:
            self._live, self._stopped = False, True

    def _summarise(self) -> None:
        session, entries = self._session, self.entries
        section = session.details.setdefault("model", {})
        section.update(extents=dict(self._model.extents), calls=list(map(asdict, entries)))
        ran = [entry for entry in entries if entry.result not in (REFUSED, NO_TIME, PARTS)]
        if calls := [entry for entry in ran if entry.label]:
            where = "on the same loaded model" if session.checker.backend.reuses else "each loaded anew"
            session.summary.append(f"Later calls, {where}: {_listed(calls, ', ')}.")
        if shapes := [entry for entry in ran if not entry.label]:
            session.summary.append(f"Other shapes: {_listed(shapes, '; ')}.")
        if parts := [entry for entry in entries if entry.result == PARTS]:
            session.summary.append(
                f"Only single nodes, without the whole model: {_listed(parts, '; ', _FEW)}."
            )
        if refused := [entry for entry in entries if entry.result == REFUSED]:
            why = abridged(refused[0].reason.rstrip("."), 100)
            session.summary.append(
                f"Not accepted, which is no fault: {_listed(refused, '; ', _FEW)} ({why})."
            )
        if late := [entry for entry in entries if entry.result == NO_TIME and not entry.given]:
            if self._capped:
                needs_more_time(session, f"{counted(len(late), 'further call')} of the model")
            cure = " Ask for a size with --dim." if any(entry.extents for entry in late) else ""
            session.summary.append(f"Left out to save time: {_listed(late, '; ', _FEW)}.{cure}")


def _worded(extents: Extents) -> str:
    return first_few([f"{name}={size}" for name, size in extents.items()], 4)


def _listed(entries: list[Entry], between: str, most: int = _LISTED) -> str:
    def worded(entry: Entry) -> str:
        sizes = _worded(entry.extents)
        text = f"{entry.label} ({sizes})" if entry.label and entry.given and sizes else entry.label or sizes
        return text if entry.result in (Verdict.OK, REFUSED, NO_TIME, PARTS) else f"{text} [{entry.result}]"

    texts = list(dict.fromkeys(map(worded, entries)))
    more = f" and {counted(len(texts) - most, 'other')}" if texts[most:] else ""
    return between.join(texts[:most]) + more
