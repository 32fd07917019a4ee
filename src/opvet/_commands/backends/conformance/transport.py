"""Checks that tensors reach the device unchanged, and that results come back unchanged."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...._backends.check import Checker
from ...._dialects.conformance import conformance_samples, ordinary
from ...._judge import Verdict
from ...._program import Tensor
from ...._program.cut import pack as packed
from . import samples
from .result import CheckState, Result, by_any

_SHAPES = {
    "scalar": (),
    "one element": (1,),
    "empty": (0, 3),
    "rank 4": (2, 3, 4, 5),
    "rank 5": (2, 3, 1, 4, 5),
    "a megabyte": (509, 521),
}


def _round_trip(checker: Checker, subject: str, tensor: Tensor) -> Result:
    return by_any(checker, subject, samples.round_trips(checker.backend.dialect, tensor))


def _required(result: Result) -> Result:
    """Count declining as a failure. An adapter that declines everything would otherwise pass."""
    if result.state is CheckState.DECLINED:
        return replace(result, state=CheckState.FAILED, reason=f"it is declined: {result.reason}")
    return result


def element_types(checker: Checker) -> Iterator[Result]:
    for dtype in (*samples.DTYPES, *conformance_samples(checker.backend.dialect).DTYPES):
        result = _round_trip(checker, dtype, samples.full_width(dtype))
        if result.state is CheckState.FAILED and dtype in ("int64", "uint64"):
            result = _as_narrowed(checker, dtype, result)
        yield _required(result) if dtype == "float32" else result


def _as_narrowed(checker: Checker, dtype: str, failure: Result) -> Result:
    """Several runtimes hold 64-bit integers in 32 bits, and no adapter can help that."""
    halved = Tensor.of(samples.full_width(dtype.replace("64", "32")).values.astype(dtype))
    if _round_trip(checker, dtype, halved).state is not CheckState.OK:
        return failure
    return Result(
        dtype, CheckState.WARNING, "only values of 32 bits survive; a sweep will report the rest as wrong"
    )


def shapes(checker: Checker) -> Iterator[Result]:
    for name, shape in _SHAPES.items():
        yield _round_trip(checker, name, ordinary(*shape))


def layouts(checker: Checker) -> Iterator[Result]:
    for name, layout in conformance_samples(checker.backend.dialect).LAYOUTS.items():
        yield _round_trip(checker, name, ordinary(2, 3, 4, 5, layout=layout))


def programs(checker: Checker) -> Iterator[Result]:
    dialect = checker.backend.dialect
    left, right = ordinary(2, 3), ordinary(2, 3, seed=1)
    sums = list(samples.arithmetic(dialect, left, right))
    first = next((program for program in sums if checker.check(program).verdict is Verdict.OK), sums[0])
    yield _required(by_any(checker, "arithmetic", [first]))
    # The same graph again and again: a cache that is keyed too coarsely gives the last answer.
    operands = {
        "new values": (ordinary(2, 3, seed=2), right),
        "a constant": (left, replace(right, constant=True)),
        "a new constant": (left, ordinary(2, 3, seed=3, constant=True)),
        "a dynamic axis": (replace(left, dynamic=(0,)), replace(right, dynamic=(0,))),
    }
    for name, pair in operands.items():
        yield by_any(checker, name, [replace(first, inputs=dict(zip(first.inputs, pair, strict=True)))])
    yield by_any(checker, "several results", [samples.several_results(dialect)])
    yield by_any(checker, "an unused input", [samples.unused_input(dialect)])
    for name, program in conformance_samples(dialect).programs().items():
        yield by_any(checker, name, [program])


def pack(checker: Checker) -> Iterator[Result]:
    backend = checker.backend
    if backend.pack > 1:
        cases = [samples.difference(backend.dialect, seed) for seed in range(backend.pack)]
        yield by_any(checker, f"{len(cases)} cases in one graph", [packed(cases)])
