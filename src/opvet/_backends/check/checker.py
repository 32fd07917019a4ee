"""Runs Programs on a backend, and judges what comes back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..._dialects import Evaluation, Trait, dialect, isolation
from ..._dialects.precision import is_half
from ..._errors import InvalidProgram, OutOfTime, UsageError
from ..._judge import Outcome, Symptom, Verdict
from ..._judge.giant import Tiling, judge_giant
from ..._program import Program, giant
from ..._program.rounds import ROUNDS, graph_of, in_rounds
from .. import Reply, ReplyStatus, Worker
from ..worker.messages import RunSettings
from .controls import settled
from .failures import after_error
from .packs import check_pack
from .repeats import Repeats, passes_as, repeats_results
from .replies import as_placed, judge_reply
from .runner import Prepared, Runner, case_hints
from .subnormals import Subnormals
from .witness import Witness

_BATCH = 32
_MOST_AHEAD = 1 << 16  # elements of a call whose reference is computed before its turn
_FINITE_POISON = 0x41  # an ordinary number in every float type
_GIANT_ELEMENTS_A_SECOND = {"cpu": 1e7, "device": 4e8}
_ENDINGS = (OutOfTime, UsageError)  # these end the whole run, not one case


class Checker(Runner):
    """Gives an Outcome for each Program. Use it in a `with` block, which stops its workers."""

    def __init__(self, worker: Worker, deadline: float = float("inf")) -> None:
        super().__init__(worker, deadline)
        self._witness = Witness(worker.spec)
        self._last: Repeats | None = None
        self.subnormals = Subnormals(self._run_aside, self._run_anew)

    def __enter__(self) -> Checker:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._witness.close()
        super().close()

    @property
    def batch(self) -> int:
        """How many Programs to give `check_all` at once."""
        backend = self.backend
        if backend.lowers:
            return backend.pack * ROUNDS
        return backend.pack if backend.fuses else max(backend.pack, _BATCH)

    def check(
        self,
        program: Program,
        *,
        options: Mapping[str, str] | None = None,
        poison: int | None = None,
        original: Mapping[str, Any] | None = None,
        partly: bool = False,
        known: Outcome | None = None,
    ) -> Outcome:
        """Run a Program and judge its results. Raises InvalidProgram or OutOfTime.

        `options` replace the user's options of the same name. `poison` is the byte that free memory
        holds. `original` is run in the Program's place: see `Model.original`. With `partly`, a case
        passes also if the host ran a part of a node. `known` is an earlier outcome of the same check, which
        saves judging the same results twice.
        """
        self._time_left()
        settings = RunSettings(options=dict(options or {}))
        if poison is not None:
            settings["poison"] = poison
        try:
            with self._isolated():
                if giant.is_giant(program):
                    return self._check_giant(program, Tiling.of(program), settings["options"])
                return self._check(program, settings, original, partly, known)
        except (InvalidProgram, *_ENDINGS):
            raise
        except Exception as error:
            return after_error(error)

    def check_all(self, programs: Sequence[Program]) -> list[Outcome | None]:
        """The outcome of each Program, or None for an invalid one.

        A backend that is slow to compile gets them as one graph. Whatever does not pass there is checked
        again alone.
        """
        outcomes: dict[int, Outcome | None] = {}
        if len(programs) > 1:
            together = self._check_in_batch if self.backend.pack == 1 else self._check_in_packs
            try:
                with self._isolated(), _left_to_single_checks():
                    together(programs, outcomes)
            finally:
                self._ahead = {}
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

    def check_against(self, cases: Sequence[tuple[Program, Outcome]]) -> list[Outcome | None]:
        """As `check_all`, for Programs that must each give the results of an outcome that is `ok`.

        One that gives those very bits passes. Any other gets a reference and a verdict of its own.
        """
        outcomes: dict[int, Outcome | None] = {}
        with self._isolated(), _left_to_single_checks():
            replies = self._run_batch([self._prepare(program, known.expected) for program, known in cases])
            for place, ((program, known), reply) in enumerate(zip(cases, replies, strict=True)):
                if passes_as(known, program, reply):
                    outcomes[place] = known.changed(seconds=reply.seconds)
            others = [place for place in range(len(cases)) if place not in outcomes]
            for place, expected in zip(others, self._answers([cases[at][0] for at in others]), strict=True):
                program, known = cases[place]
                if isinstance(expected, Evaluation) and list(expected.values) == list(known.actual):
                    outcome = self._judge(program, expected, replies[place])
                    outcomes[place] = settled(program, outcome, partial(self._control, {}))
        return [
            outcomes[place] if place in outcomes else self.check_all([program])[0]
            for place, (program, _) in enumerate(cases)
        ]

    def expect(self, program: Program, expected: Evaluation) -> None:
        """Take the reference's results for the Program that is checked next, which saves computing them."""
        self._last = Repeats(program, expected)

    def kernel(self, program: Program) -> Mapping[str, str]:
        """The source that the backend generates for a Program, by file name."""
        with self._isolated():
            expected = self._repeats(program).expected
        return self._run(program, expected, {"want_kernel": True}).kernel

    def _isolated(self) -> contextlib.AbstractContextManager[None]:
        return isolation.within(lambda: self.deadline)

    def _check(
        self,
        program: Program,
        settings: RunSettings,
        original: Mapping[str, Any] | None,
        partly: bool,
        known: Outcome | None,
    ) -> Outcome:
        repeats = Repeats(program, known.expected) if known and known.expected else self._repeats(program)
        if original is not None:
            names, original = self._compared(program, repeats.expected, original)
            outputs = {name: repeats.expected.values[name] for name in names}
            repeats = Repeats(program, replace(repeats.expected, values=outputs))
        expected = repeats.expected
        reply = self._run(program, expected, settings, original)
        reply = replace(reply, left_out=()) if partly else reply

        def judged() -> Outcome:
            if known and repeats_results(known, reply):
                return known
            outcome = self._judge(program, expected, reply, settings["options"])
            # A control would not run what `original` does, which may be a rewrite.
            return outcome if original else settled(program, outcome, partial(self._control, settings))

        return repeats.outcome(reply, judged)

    def _compared(
        self, program: Program, expected: Evaluation, original: Mapping[str, Any]
    ) -> tuple[Sequence[str], Mapping[str, Any]]:
        """The values that `original` can show, and the request for them. See `Model.original`."""
        if "effects" not in original:
            return program.outputs, original
        places = dict(zip(program.outputs, original["results"], strict=False))
        if not self.backend.lowers:  # a lowered model keeps its buffers to itself
            places |= {name: at for name, at in original["effects"].items() if name in expected.values}
        return list(places), {**original, "results": list(places.values())}

    def _control(self, settings: RunSettings, program: Program) -> Outcome:
        expected = dialect(program.dialect).evaluate(program)
        return self._judge(program, expected, self._run(program, expected, settings), settings.get("options"))

    def _repeats(self, program: Program) -> Repeats:
        if self._last is None or self._last.program is not program:
            self._last = None  # free its arrays before the next are made
            self._last = Repeats(program, self._evaluated(program))
        return self._last

    def _check_giant(self, program: Program, tiling: Tiling, options: Mapping[str, str]) -> Outcome:
        """Check one tile first. If that fails by itself, the fault does not need a giant tensor."""
        tile, extent = tiling.tile, giant.extent_of(program)
        small = self.check(tile, options=options)
        if small.verdict not in (Verdict.OK, Verdict.IMPRECISE):
            return small
        case = dialect(tile.dialect).encode(tile, tiling.expected) | {"giant": tiling.request(program, small)}
        rate = _GIANT_ELEMENTS_A_SECOND["cpu" if self.backend.device.startswith("cpu") else "device"]
        longer = max(program.elements, *(size * extent for size, _ in tiling.row_sizes())) / rate
        reply = self._run(tile, tiling.expected, {"options": options}, case, longer)
        if reply.status is ReplyStatus.HUNG:
            return Outcome(Verdict.UNDECIDED, f"{reply.reason}, but a giant case may only be slow")
        if not reply.ran:
            return self._judge(tile, tiling.expected, reply)
        return as_placed(judge_giant(tiling, extent, small, reply.results), reply)

    def _expected(self, programs: Sequence[Program]) -> dict[int, Evaluation | Exception]:
        """The reference's answer, by place, for each Program that can share a run with others."""
        plain = {at: each for at, each in enumerate(programs) if not _runs_alone(each)}
        return dict(zip(plain, self._answers(list(plain.values())), strict=True))

    def _answers(self, programs: Sequence[Program]) -> list[Evaluation | Exception]:
        self._time_left()
        for program in programs:
            for tensor in program.inputs.values():
                tensor.values  # noqa: B018  (built once, for the reference and the worker)
        return isolation.each(dialect(self.backend.dialect).evaluate, programs)

    def _evaluate_ahead(self, programs: Sequence[Program]) -> None:
        """One round trip to the reference serves all calls of the small Programs that have earlier ones."""
        calls = [call for each in programs if each.earlier for call in (*each.earlier, each)]
        calls = [call for call in calls if call.elements <= _MOST_AHEAD and not giant.is_giant(call)]
        answers = zip(calls, self._answers(calls), strict=True)
        self._ahead = {call: answer for call, answer in answers if isinstance(answer, Evaluation)}

    def _check_in_packs(self, programs: Sequence[Program], outcomes: dict[int, Outcome | None]) -> None:
        groups: dict[object, list[tuple[int, Evaluation]]] = {}
        for index, expected in self._expected(programs).items():
            if isinstance(expected, Evaluation):
                program = programs[index]
                # The cases of a pack share these, and the hints decide the precision that it is judged in.
                shared = (program.opsets, program.options, case_hints(program))
                key = tuple(frozenset(each.items()) for each in shared)
                groups.setdefault(key, []).append((index, expected))
        lowers = self.backend.lowers  # such a backend keeps what it has lowered
        for group in groups.values():
            for members in in_rounds(group, lambda member: programs[member[0]]) if lowers else [group]:
                outcomes.update(check_pack(self._run, programs, members))
                if not self.history:  # the process died, as it would in every round
                    break

    def _check_in_batch(self, programs: Sequence[Program], outcomes: dict[int, Outcome | None]) -> None:
        """Like `check`, but each stage handles all the Programs, so that each process stays in cache."""
        waiting: list[tuple[int, Evaluation, Prepared]] = []

        def flush() -> None:
            replies = self._run_batch([case for _, _, case in waiting])
            for (place, expected, case), reply in zip(waiting, replies, strict=True):
                outcome = self._judge(case.program, expected, reply)
                outcomes[place] = settled(case.program, outcome, partial(self._control, {}))
            waiting.clear()

        answers = self._expected(programs)
        self._evaluate_ahead(programs)
        for place, program in enumerate(programs):
            expected = answers.get(place)
            if isinstance(expected, Evaluation):
                waiting.append((place, expected, self._prepare(program, expected)))
            elif expected:
                outcomes[place] = None if isinstance(expected, InvalidProgram) else after_error(expected)
            else:
                flush()
                (outcomes[place],) = self.check_all([program])
        flush()

    def _run_anew(self, programs: Sequence[Program], options: Mapping[str, str]) -> list[Reply]:
        with Worker(self.worker.spec) as worker:
            other = Runner(worker, self.deadline)
            return [other._run_aside(program, options) for program in programs]

    def _judge(
        self, program: Program, expected: Evaluation, reply: Reply, options: Mapping[str, str] | None = None
    ) -> Outcome:
        def second_opinion() -> Mapping[str, np.ndarray] | None:
            return self._witness.ask(program, expected, min(60, self._time_left()))

        if _may_have_added_zero(program, reply):
            again = self._run(program, expected, {"options": dict(options or {}), "poison": _FINITE_POISON})
            reply = replace(reply, damage=again.damage) if again.ran else reply
        review = partial(
            self.subnormals.allowed_for, program, {**self._own_options(program), **(options or {})}
        )
        return judge_reply(program, expected, reply, second_opinion, None if self.backend.exports else review)


@contextlib.contextmanager
def _left_to_single_checks() -> Iterator[None]:
    """End a block of many cases at an error. It shows again when the case that causes it is checked alone."""
    try:
        yield
    except _ENDINGS:
        raise
    except Exception:
        pass


def _may_have_added_zero(program: Program, reply: Reply) -> bool:
    """Whether a stray write may be the 0 that an atomic addition of halves adds beside its target.

    That leaves every number equal to what it was, but changes the bits of a NaN, such as the usual poison.
    """
    if not reply.damage or Symptom(reply.damage[0]) is not Symptom.STRAY_WRITE:
        return False
    beside, traits = program.inputs.get(reply.damage[1]), dialect(program.dialect).traits
    scatters = any(Trait.SCATTERED in traits(node) for node in program.nodes)
    return scatters and beside is not None and is_half(beside.dtype)


def _runs_alone(program: Program) -> bool:
    overlapping = any(tensor.layout.block for tensor in program.inputs.values())
    return bool(program.earlier or overlapping or giant.is_giant(program))
