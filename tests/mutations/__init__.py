"""Mutation tests of the judge: right results must pass, and spoiled ones must fail."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import numpy as np

from opvet._dialects import try_evaluate
from opvet._judge import Verdict, judge, runs
from opvet._program import dtypes

from .spoils import SPOILS

SHARE, TIMES = 1 / 20, 10
_ROUND_EITHER_WAY = ("ReduceMean", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "Resize")  # of integers


@dataclass
class Score:
    """Counts by operator family and dtype, with a line for each case that went wrong."""

    counts: Counter = field(default_factory=Counter)
    missed: list = field(default_factory=list)
    accused: list = field(default_factory=list)

    def total(self, what, family=None, dtype=None):
        return sum(
            count
            for (kind, of_family, of_dtype), count in self.counts.items()
            if kind == what and family in (None, of_family) and dtype in (None, of_dtype)
        )


def score(samples, seed=0, every=1):
    """A spoiled result counts if an element is off by a twentieth, and by ten times any variant's error.

    Each sample gets one in `every` of the spoils, in turn.
    """
    found = Score()
    for number, sample in enumerate(samples):
        with np.errstate(all="ignore"), mock.patch.object(runs, "try_evaluate", _remembering()):
            spoils = list(SPOILS.items())[number % every :: every]
            _score_one(sample, spoils, np.random.default_rng([seed, number]), found)
    return found


def _remembering():
    """The same noisy runs serve every result of one Program."""
    made = {}

    def evaluate(program, noise):
        key = noise.seed, noise.gain, noise.loose, noise.stepping
        if key not in made:
            made[key] = try_evaluate(program, noise)
        return made[key]

    return evaluate


def _score_one(sample, spoils, random, found):
    program = sample.program
    expected = try_evaluate(program)
    if expected is None:
        return
    right = {name: dtypes.convert(value.data, value.dtype) for name, value in expected.values.items()}
    name, value = next(iter(expected.values.items()))
    if value.dtype == "string" or not value.data.size:
        return

    def verdict(results):
        return judge(program, expected, results, sample.precision)

    def error_of(results):
        return np.abs(dtypes.widen(results[name]).astype(np.complex128) - value.data)

    usual = error_of(right) + (dtypes.is_integer(value.dtype) and program.ops[0] in _ROUND_EITHER_WAY)
    # Where the right value is no number, or rounds to none, the specifications differ by operator.
    numbers = np.isfinite(dtypes.widen(right[name]).astype(np.complex128))
    for label, results in sample.variants(expected):
        if (np.isnan(error_of(results)) & ~np.isnan(usual)).any() or np.isinf(error_of(results))[
            numbers
        ].any():
            continue  # it overflowed on the way, which nothing allows
        outcome = verdict(results)
        found.counts["allowed", sample.family, sample.dtype] += 1
        found.counts[f"allowed {outcome.verdict}", sample.family, sample.dtype] += 1
        if outcome.verdict is Verdict.WRONG:
            found.accused.append(f"{sample}, {label}: {outcome.reason}")
        else:
            usual = np.fmax(usual, np.nan_to_num(error_of(results), nan=np.inf, posinf=np.inf))
    for label, spoil in spoils:
        values = spoil(sample, name, right[name].copy(), random)
        if values is None or values.shape != value.data.shape:
            continue
        results = {**right, name: np.where(numbers, dtypes.convert(values, value.dtype), right[name])}
        within = error_of(results) <= np.fmax(SHARE * np.abs(value.data), TIMES * usual)
        if (within | ~numbers | np.isinf(usual)).all():
            continue
        outcome = verdict(results)
        found.counts["spoiled", sample.family, sample.dtype] += 1
        if outcome.verdict is Verdict.WRONG:
            found.counts["caught", sample.family, sample.dtype] += 1
        else:
            found.missed.append(f"{sample}, {label}: {outcome.verdict} {outcome.reason}")
