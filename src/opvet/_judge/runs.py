"""Runs of the reference under noise, made as they are asked for."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from itertools import product

from .._dialects import Evaluation, Noise, Precision, try_evaluate
from .._program import Program
from .spread import Spread

_MOST = 24
_DEAR = 1 << 20  # elements, beyond which a Program gets half as many runs


class Runs:
    """Each kind of noise has a Spread for every result, once a run of it was valid."""

    def __init__(self, program: Program, expected: Evaluation, precision: Precision) -> None:
        self._program, self._expected, self._precision = program, expected, precision
        self.usual: dict[str, Spread] = {}
        self.loose: dict[str, Spread] = {}  # of a kernel that loses more digits than it need
        self.edges: dict[str, Spread] = {}  # larger errors in both directions, which tip what is near a step
        self.made = 0  # of the usual kind

    @cached_property
    def most(self) -> int:
        size = self._program.elements + self._expected.elements
        return _MOST if size < _DEAR else _MOST // 2

    def one_more(self) -> None:
        self._run(self.usual, self.made, 1)
        self.made += 1

    def find_edges(self, gain: float) -> None:
        for seed, sign in product((100, 101), (1, -1)):
            self._run(self.edges, seed, sign * gain)

    def loosen(self, is_hopeless: Callable[[], bool]) -> None:
        """For a large Program, stop after a run in each direction if by then the case `is_hopeless`."""
        for seed in range(self.most // 2 if not self.loose else 0):
            if seed == 2 and self.most < _MOST and is_hopeless():
                return
            self._run(self.loose, 200 + seed, 1, loose=True)

    @cached_property
    def stepped(self) -> tuple[dict[str, Spread], dict[str, Spread]]:
        """If every quantiser gives a neighbouring number: at random, and all the same way."""
        scattered: dict[str, Spread] = {}
        leaning: dict[str, Spread] = {}
        for seed in range(self.most // 3):
            self._run(scattered, 300 + seed, 1, stepping=True)
        for seed in range(2):
            self._run(leaning, seed, 1, stepping=True, loose=True)
        return scattered, leaning

    def changes_shape(self, name: str) -> bool:
        """Whether rounding can change a result's shape, as after `nonzero`."""
        shape = self._expected.values[name].data.shape
        runs = (self._evaluate(seed, gain) for seed, gain in product(range(2), (16, -16)))
        return any(run and run.values[name].data.shape != shape for run in runs)

    def _evaluate(self, seed: int, gain: float, **kind: bool) -> Evaluation | None:
        return try_evaluate(
            self._program, Noise(seed, gain, self._precision, self._expected.node_terms, **kind)
        )

    def _run(self, spreads: dict[str, Spread], seed: int, gain: float, **kind: bool) -> None:
        if noisy := self._evaluate(seed, gain, **kind):
            for name, value in self._expected.values.items():
                if name not in spreads:
                    spreads[name] = Spread(value)
                spreads[name].add(noisy.values[name].data)
