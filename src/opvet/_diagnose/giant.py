"""Diagnosing a giant case. Each check takes seconds, so only the least failing size is searched for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .._backends.check import Checker
from .._judge import Mismatch, Outcome, Symptom, Verdict
from .._judge.distance import distance
from .._judge.giant import Tiling
from .._program import dtypes, giant, roles
from .._program.facts import Fact
from .._program.trigger import Condition, Trigger
from .control import float32_control
from .finding import Finding

_POWERS = range(15, 37)  # of two, at which an index or a grid's axis may run out, in elements or in bytes
_FROM_THE_TOP = 4  # tries at the limits next below the failing size, before halving
_FROM_BELOW = 5  # a crash is approached from this fraction of its size
_CLOSE_ENOUGH = 64  # away from those limits, the search ends within this share of the size


def _fails(outcome: Outcome) -> bool:
    return outcome.verdict in (Verdict.WRONG, Verdict.CRASH)


def explain_giant(finding: Finding, checker: Checker) -> Iterator[Finding]:
    """Yield the finding again each time that more is known. If its small tile fails too, yield that."""
    program, tiling = finding.program, Tiling.of(finding.program)
    if finding.outcome.stray is None and (small := checker.check(tiling.tile)).verdict is finding.verdict:
        yield replace(finding, program=tiling.tile, outcome=small, first_seen=tiling.tile)
        return
    rows = [tensor.tile.size // tiling.period for tensor in program.inputs.values() if tensor.repeat]
    rows += [size for size, _ in tiling.row_sizes()]
    marks = sorted(
        {
            (2**power + near) // row + step
            for power in _POWERS
            for row in (1, *rows)
            for near in (-1, 0)
            for step in (0, 1)
        }
    )
    passing, failing = tiling.period, giant.extent_of(program)
    first = finding.outcome.stray.first if finding.outcome.stray else 0
    hints = [first + 1, first]
    finding = replace(finding, pattern=_pattern(finding.outcome))
    yield finding
    tries = 0
    while extent := _next_extent(passing, failing, hints, marks, tries, finding.verdict is Verdict.CRASH):
        tries += 1
        smaller = giant.with_extent(program, extent)
        outcome = checker.check(smaller)
        if _fails(outcome):
            failing = extent
            # A case that is silently wrong says more than one that crashes.
            if outcome.verdict is Verdict.WRONG or finding.verdict is Verdict.CRASH:
                finding = replace(
                    finding, program=smaller, outcome=outcome, pattern=finding.pattern or _pattern(outcome)
                )
                hints += [outcome.stray.first + 1, outcome.stray.first] if outcome.stray and not first else []
        elif outcome.verdict is Verdict.OK:
            passing = extent
        else:
            break
        finding = _with_trigger(finding, passing, failing, rows)
        yield finding
    finding = replace(_with_trigger(finding, passing, failing, rows), shrunk=not extent)
    yield finding
    yield replace(finding, control=float32_control(finding.program, checker))


def _next_extent(
    passing: int, failing: int, hints: list[int], marks: list[int], tries: int, crashes: bool
) -> int:
    """The extent to try next, or 0 once the boundary is known well enough."""
    for hint in hints:
        if passing < hint < failing:
            return hint
    between = [mark for mark in marks if passing < mark < failing]
    near = [mark for mark in between if mark * _FROM_BELOW >= failing]
    if crashes and near:  # each crash costs a new process, and a pass a fraction of that
        return near[0]
    if between:
        return between[-1 if tries < _FROM_THE_TOP else len(between) // 2]
    # A kernel that is right up to a limit may still be right for a few rows past it.
    return (passing + failing) // 2 if failing - passing > max(failing // _CLOSE_ENOUGH, 1) else 0


def _with_trigger(finding: Finding, passing: int, failing: int, rows: list[int]) -> Finding:
    """Set the trigger just above the largest passing size, so that a guard is not too narrow.

    If that size is far below the smallest failing one, use the failing one.
    """
    program = finding.program
    operands = [
        (index, slot, program.inputs[name])
        for index, node in enumerate(program.nodes)
        for slot, name in roles.slots(node)
        if name in program.inputs and program.inputs[name].repeat
    ]
    index, slot, tensor = max(operands, key=lambda operand: (-operand[0], operand[2].size))
    assert tensor.repeat
    row = tensor.tile.size // tensor.repeat.period
    fact = Fact("size", slot, node=index)
    # A grid has 65,535 blocks along most axes: a limit that counts rows, whatever they hold.
    if failing - passing == 1 and passing in (2**16 - 1, 2**16) and max(rows) * failing < 2**31:
        fact, row = Fact("extent", slot, tensor.repeat.axis, index), 1
    least = passing * row + 1 if failing <= 3 * passing else failing * row
    return replace(
        finding,
        trigger=Trigger.of(program, [Condition(fact, ">=", least)]),
        neighbour=f"{fact} {_counted(failing * row)} fails; {_counted(passing * row)} passes",
    )


def _counted(count: int) -> str:
    power = count.bit_length() - 1
    return f"{count:,} (2^{power})" if count == 2**power and power > 20 else f"{count:,}"


def _pattern(outcome: Outcome) -> str:
    stray, mismatch = outcome.stray, outcome.mismatch
    if stray is None or mismatch is None or outcome.symptom is not Symptom.VALUES:
        return ""
    if stray.count == stray.extent:
        where = "all rows"
    elif stray.first + stray.count == stray.extent:
        outermost = not any(extent > 1 for extent in mismatch.bad.shape[: stray.axis])
        start = f", past the first {_counted(stray.first * stray.size)} elements," if outermost else ""
        where = f"the rows from {stray.first:,} on{start}"
    else:
        where = f"{stray.count:,} rows between {stray.first:,} and {stray.last:,}"
    return f"{where} {_fate(mismatch, stray.axis, stray.size)}"


def _fate(mismatch: Mismatch, axis: int, row: int) -> str:
    """What the wrong rows hold, as the end of a sentence."""
    wrong = mismatch.actual[mismatch.bad]
    if dtypes.is_float(mismatch.dtype):
        # Poison is a NaN with every bit set, which arithmetic on the host never makes.
        bits = np.ascontiguousarray(wrong).view(np.uint64)
        if np.isnan(wrong).all():
            return "are never written" if (bits >> np.uint64(45) == 2**19 - 1).all() else "hold NaN"
    elif mismatch.dtype != "bool" and (wrong == ~np.zeros((), wrong.dtype)).all():
        return "are never written"
    if not wrong.any():
        return "hold zeros"
    period = mismatch.bad.shape[axis]
    for shift in range(1, period):
        other = np.roll(mismatch.expected, shift, axis)
        near = distance(other, mismatch.actual, mismatch.dtype) <= 4 * np.roll(
            mismatch.allowance, shift, axis
        )
        if near[mismatch.bad].all():
            powers = [
                power
                for power in reversed(_POWERS)
                if 2**power % row == 0 and 2**power // row % period == shift
            ]
            return (
                f"hold the results of the rows 2^{powers[0]} elements before"
                if powers
                else "hold the results of other rows"
            )
    return "hold other values"
