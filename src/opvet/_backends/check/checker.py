"""Takes Programs to one worker, within the time that is left."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ..._dialects import Evaluation, dialect, isolation
from ..._errors import InvalidProgram, Lost, NoReference, OutOfTime, UsageError
from ..._judge import Outcome, Symptom, Verdict
from ..._judge.giant import Tiling, judge_giant
from ..._program import Program, dtypes, giant
from ..._program.rounds import ROUNDS, graph_of, in_rounds
from .. import BackendSpec, Description, Died, Hung, Worker
from .controls import settled
from .failures import after_adapter_error, after_error
from .packs import check_pack
from .repeats import Repeats
from .replies import outcome_of, spoils_process

_BATCH = 32
_IMPATIENCE = 0.1  # of the backend's own patience
_HISTORY = 64
_HISTORY_ELEMENTS = 1 << 20
_ELEMENTS_A_SECOND = 1e6  # what a large case adds to the backend's patience
_GIANT_ELEMENTS_A_SECOND = {"cpu": 1e7, "device": 4e8}
_ENDINGS = (OutOfTime, UsageError)  # these concern the whole run


@dataclass(frozen=True)
class _Ready:
    """A case of a batch that waits for its turn on the worker."""

    place: int
    program: Program
    expected: Evaluation
    request: Mapping[str, Any]
    patience: float


class Checker:
    """Checks Programs on one worker. One thread uses it at a time."""

    def __init__(self, worker: Worker, deadline: float = float("inf")) -> None:
        self.worker = worker
        self.deadline = deadline  # on the clock of `time.monotonic`
        self.patience: float | None = None  # seconds before a case is hung, if not the backend's own
        self.history: deque[Program] = deque(maxlen=_HISTORY)  # the latest that this process ran
        self.ops_run: set[str] = set()  # all that this process ran
        self._witness: Worker | None = None
        self._spare: Worker | None = None
        self._last: Repeats | None = None

    def __enter__(self) -> Checker:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for worker in (self.worker, self._witness, self._spare):
            if worker:
                worker.stop()
        isolation.release()

    @property
    def backend(self) -> Description:
        return self.worker.describe()

    @property
    def batch(self) -> int:
        """How many Programs `check_all` is quickest with."""
        backend = self.backend
        if backend.lowers:
            return backend.pack * ROUNDS
        return _BATCH if backend.dialect == "aten" and not backend.fuses else backend.pack

    @contextlib.contextmanager
    def impatient(self, expects_hang: bool) -> Iterator[None]:
        """Wait less for cases that are like one which has hung already."""
        patience = self.patience
        if expects_hang:
            self.patience = min(patience or float("inf"), self.backend.patience * _IMPATIENCE)
        try:
            yield
        finally:
            self.patience = patience

    def restart(self) -> None:
        """Have the next case run in a new process."""
        self.worker.stop()
        if self._spare:
            try:
                self._spare.describe()
            except UsageError as error:
                raise Lost(f"{self.worker.spec} did not start again. {error}") from error
            self.worker, self._spare = self._spare, self.worker
        elif (backend := self.worker.description) and backend.device == "cpu":
            # One restart is followed by more. Only a CPU is sure to have room for a second process.
            self._spare = Worker(self.worker.spec)
        for worker in (self.worker, self._spare):
            if worker:
                worker.start()
        self._forget()

    def _forget(self) -> None:
        self.history.clear()
        self.ops_run.clear()

    def check(
        self,
        program: Program,
        *,
        options: Mapping[str, str] | None = None,
        poison: int | None = None,
        original: Mapping[str, Any] | None = None,
        partly: bool = False,
    ) -> Outcome:
        """Run a Program and judge its results. Raises InvalidProgram or OutOfTime.

        `options` are laid over the user's for this case. `poison` is the byte that free memory
        holds. `original` is run in the Program's place: see `Model.original`. With `partly`, a case
        passes also if the host ran a part of a node.
        """
        self._time_left()
        try:
            with self._isolated():
                return self._check(program, options, poison, original, partly)
        except (InvalidProgram, *_ENDINGS):
            raise
        except Exception as error:
            return after_error(error)

    def _isolated(self) -> contextlib.AbstractContextManager[None]:
        return isolation.within(lambda: self.deadline)

    def _check(
        self,
        program: Program,
        options: Mapping[str, str] | None,
        poison: int | None,
        original: Mapping[str, Any] | None,
        partly: bool,
    ) -> Outcome:
        if giant.is_giant(program):
            return self._check_giant(program, Tiling.of(program), options)
        repeats = self._repeats(program)
        if original is not None:
            outputs = {name: repeats.expected.values[name] for name in program.outputs}
            repeats = Repeats(program, replace(repeats.expected, values=outputs))
        expected = repeats.expected
        settings = {"options": dict(options or {}), **({} if poison is None else {"poison": poison})}
        reply = self._run(program, expected, settings, original)
        reply = {**reply, "left_out": ()} if partly else reply

        def judged() -> Outcome:
            outcome = self._judge(program, expected, reply)
            # A control would not run what `original` does, which may be a rewrite.
            return outcome if original else settled(program, outcome, partial(self._control, settings))

        return repeats.outcome(reply, judged)

    def _control(self, settings: Mapping[str, Any], program: Program) -> Outcome:
        expected = dialect(program.dialect).evaluate(program)
        return self._judge(program, expected, self._run(program, expected, settings))

    def _repeats(self, program: Program) -> Repeats:
        if self._last is None or self._last.program is not program:
            self._last = None  # its arrays go before the next are made
            self._last = Repeats(program, dialect(program.dialect).evaluate(program))
        return self._last

    def check_all(self, programs: Sequence[Program]) -> list[Outcome | None]:
        """The outcome of each, or None for an invalid one. Slow compilers get them as one graph.

        Whatever is not `ok` in a pack is checked again alone.
        """
        outcomes: dict[int, Outcome | None] = {}
        if len(programs) > 1:
            together = self._check_in_turn if self.backend.pack == 1 else self._check_in_packs
            try:
                with self._isolated():
                    together(programs, outcomes)
            except _ENDINGS:
                raise
            except Exception:  # it shows again below, for the one case that causes it
                pass
        fatal: set[object] = set()
        for index, program in enumerate(programs):
            if index not in outcomes and fatal and graph_of(program) in fatal:
                outcomes[index] = Outcome(Verdict.UNDECIDED, "not run: its graph has just killed the process")
            elif index not in outcomes:
                try:
                    outcomes[index] = outcome = self.check(program)
                    if self.backend.lowers and outcome.symptom is Symptom.DIED:
                        fatal.add(graph_of(program))
                except InvalidProgram:
                    outcomes[index] = None
        return [outcomes[index] for index in range(len(programs))]

    def results(self, program: Program) -> Sequence[np.ndarray]:
        """What the backend gives, unjudged. Raises NoReference if it gives nothing."""
        reply = self._run(program, None, {})
        if "results" not in reply:
            raise NoReference("the backend did not run it either")
        return list(reply["results"])

    def ask(self, program: Program, case: Mapping[str, Any], **settings: Any) -> Mapping[str, Any]:
        """The worker's reply, unjudged, to a `case` that concerns a Program. Raises OutOfTime."""
        return self._run(program, None, settings, case)

    def kernel(self, program: Program) -> Mapping[str, str]:
        """The source that the backend generates for a Program, by file name."""
        with self._isolated():
            expected = self._repeats(program).expected
        return dict(self._run(program, expected, {"want_kernel": True}).get("kernel") or {})

    def _check_giant(self, program: Program, tiling: Tiling, options: Mapping[str, str] | None) -> Outcome:
        """A tile that fails by itself gives its own outcome: that fault needs no giant."""
        small = self.check(tiling.tile, options=options)
        if small.verdict not in (Verdict.OK, Verdict.IMPRECISE):
            return small
        case = dialect("aten").encode(tiling.tile, tiling.expected) | {
            "giant": tiling.request(program, small)
        }
        rate = _GIANT_ELEMENTS_A_SECOND["cpu" if self.backend.device.startswith("cpu") else "device"]
        longer = (
            max(program.elements, *(size * giant.extent_of(program) for size, _ in tiling.row_sizes())) / rate
        )
        reply = self._run(tiling.tile, tiling.expected, {"options": dict(options or {})}, case, longer)
        if "hung" in reply:
            return Outcome(Verdict.UNDECIDED, f"{reply['hung']}, but a giant case may only be slow")
        if "results" not in reply:
            return self._judge(tiling.tile, tiling.expected, reply)
        outcome = judge_giant(tiling, giant.extent_of(program), small, reply["results"])
        return replace(outcome, seconds=reply["seconds"])

    def _expected(self, programs: Sequence[Program]) -> dict[int, Evaluation | Exception]:
        """The reference's answer, by place, for each Program that can share a run with others."""
        self._time_left()
        plain = {at: each for at, each in enumerate(programs) if not (each.earlier or giant.is_giant(each))}
        for program in plain.values():
            for tensor in program.inputs.values():
                tensor.values  # noqa: B018  (built once, for the reference and the worker)
        evaluate = dialect(self.backend.dialect).evaluate
        return dict(zip(plain, isolation.each(evaluate, list(plain.values())), strict=True))

    def _check_in_packs(self, programs: Sequence[Program], outcomes: dict[int, Outcome | None]) -> None:
        groups: dict[object, list[tuple[int, Evaluation]]] = {}
        for index, expected in self._expected(programs).items():
            if isinstance(expected, Evaluation):
                program = programs[index]
                alike = (*sorted(program.opsets.items()), *sorted(program.options.items()))
                # A pack is judged in one precision.
                groups.setdefault((alike, _is_half_quantised(program)), []).append((index, expected))
        lowers = self.backend.lowers  # such a backend keeps what it has lowered
        for group in groups.values():
            for members in in_rounds(group, lambda member: programs[member[0]]) if lowers else [group]:
                outcomes.update(check_pack(partial(self._run, settings={}), programs, members))
                if not self.history:  # the process died, as it would in every round
                    break

    def _check_in_turn(self, programs: Sequence[Program], outcomes: dict[int, Outcome | None]) -> None:
        """As `check` would, but each stage for many at once, so that each process stays in cache."""
        ready: list[_Ready] = []

        def flush() -> None:
            for case, reply in zip(ready, self._run_in_turn(ready), strict=True):
                outcome = self._judge(case.program, case.expected, reply)
                outcomes[case.place] = settled(case.program, outcome, partial(self._control, {}))
            ready.clear()

        answers = self._expected(programs)
        for place, program in enumerate(programs):
            expected = answers.get(place)
            if isinstance(expected, Evaluation):
                ready.append(_Ready(place, program, expected, *self._request(program, expected, {})))
            elif expected:
                outcomes[place] = None if isinstance(expected, InvalidProgram) else after_error(expected)
            else:
                flush()
                (outcomes[place],) = self.check_all([program])
        flush()

    def _run_in_turn(self, cases: Sequence[_Ready]) -> list[dict[str, Any]]:
        """The worker answers each by itself, and stops after one that throws."""
        replies: list[dict[str, Any]] = []
        stopped = True
        try:
            for done, case in enumerate(cases):
                wait = self.worker.next_reply
                if stopped:
                    wait = partial(
                        self.worker.ask, {"do": "each", "requests": [each.request for each in cases[done:]]}
                    )
                replies.append(self._reply(case.program, case.patience, wait))
                stopped = not ("results" in replies[-1] or "declined" in replies[-1])
        except BaseException:
            if not stopped:
                self.worker.stop()  # replies are left in the pipe
            raise
        return replies

    def _time_left(self) -> float:
        left = self.deadline - time.monotonic()
        if left <= 0:
            raise OutOfTime
        return left

    def _run(
        self,
        program: Program,
        expected: Evaluation | None,
        settings: Mapping[str, Any],
        original: Mapping[str, Any] | None = None,
        longer: float = 0,
    ) -> dict[str, Any]:
        for earlier in program.earlier:
            self._run(earlier, dialect(earlier.dialect).evaluate(earlier), settings)
        request, patience = self._request(program, expected, settings, original)
        return self._reply(program, patience + longer, partial(self.worker.ask, request))

    def _request(
        self,
        program: Program,
        expected: Evaluation | None,
        settings: Mapping[str, Any],
        original: Mapping[str, Any] | None = None,
    ) -> tuple[dict[str, Any], float]:
        """With the seconds after which it counts as hung."""
        case = dict(original or dialect(program.dialect).encode(program, expected))
        case["sizes"] = (
            [_bytes_of(value.data.size, value.dtype) for value in expected.values.values()]
            if expected
            else []
        )
        if _is_half_quantised(program):
            case["half_quantised"] = True
        patience = (self.patience or self.backend.patience) * (1 + len(program.nodes) / 20)
        patience += (program.elements + sum(case["sizes"])) / _ELEMENTS_A_SECOND
        # A stored Program may come from a stranger, or from another backend.
        own = {key: text for key, text in program.options.items() if text in self.backend.axes.get(key, ())}
        options = {**own, **settings.get("options", {})}
        return {"do": "run", "case": case, **settings, "options": options}, patience

    def _reply(
        self, program: Program, patience: float, wait: Callable[[float], dict[str, Any]]
    ) -> dict[str, Any]:
        left = self._time_left()
        try:
            reply = wait(min(patience, left))
        except Hung as error:
            self._forget()
            if left < patience:
                raise OutOfTime from None
            return {"hung": str(error)}
        except Died as error:
            self._forget()
            self._time_left()  # a run that is cancelled kills its workers, which is no crash
            self.restart()
            return {"died": str(error)}
        if "lost" in reply:
            raise Lost(reply["lost"])
        self.ops_run.update(program.ops)
        if program.elements <= _HISTORY_ELEMENTS:
            self.history.append(program)
        if spoils_process(reply.get("threw") or reply.get("failed") or ""):
            self.restart()
        return reply

    def _judge(self, program: Program, expected: Evaluation, reply: Mapping[str, Any]) -> Outcome:
        if "failed" in reply:
            return after_adapter_error(reply["failed"])
        return outcome_of(program, expected, reply, lambda: self._ask_witness(program, expected))

    def _ask_witness(self, program: Program, expected: Evaluation) -> Mapping[str, np.ndarray] | None:
        """ONNX Runtime's unoptimised results, as a second opinion on another ONNX runtime."""
        if program.dialect != "onnx" or self.worker.spec.name == "onnxruntime":
            return None
        if self._witness is None:
            self._witness = Worker(
                BackendSpec("onnxruntime", options={"graph_optimization_level": "ORT_DISABLE_ALL"})
            )
        try:
            case = dialect("onnx").encode(program, expected)
            reply = self._witness.ask({"do": "run", "case": case}, min(60, self._time_left()))
        except (Died, Hung, Lost, UsageError):
            return None
        return dict(zip(expected.values, reply["results"], strict=True)) if "results" in reply else None


def _is_half_quantised(program: Program) -> bool:
    return program.dialect == "onnx" and dialect("onnx").has_half_quantised_product(program)  # type: ignore[attr-defined]


def _bytes_of(size: int, dtype: str) -> int:
    return size * dtypes.numpy_dtype(dtype).itemsize
