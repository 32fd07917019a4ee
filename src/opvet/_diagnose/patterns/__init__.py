"""What the wrong values look like, in words that point to a line of a kernel.

A pattern is a function from `Evidence` to its sentence, or to None if it does not fit every failing case.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..._backends.check import Checker
from ..._judge import Outcome
from ..._program import Program
from . import arithmetic, attributes, misreadings, places, strides, symptoms
from .evidence import Evidence, Sample

UNKNOWN = "no known pattern"

PATTERNS: tuple[Callable[[Evidence], str | None], ...] = (
    arithmetic.negative_rows,
    arithmetic.pairs_saturate,
    misreadings.bias_alone,
    places.nothing_computed,
    misreadings.earlier_call,
    strides.strides_ignored,
    attributes.attribute_misread,
    misreadings.bits_reinterpreted,
    misreadings.operand_returned,
    attributes.attribute_replaced,
    attributes.other_opset,
    misreadings.node_dropped,
    misreadings.padding_left_out,
    places.wrapped,
    places.shifted,
    places.part_of_an_axis,
    misreadings.terms_dropped,
    arithmetic.saturated,
    arithmetic.lower_precision,
    arithmetic.cut_to_32_bits,
    arithmetic.nan_skipped,
    arithmetic.infinity_spreads,
    places.one_wrong_value,
    arithmetic.fixed_factor,
    arithmetic.fixed_difference,
)
"""The first that fits is named, so one that says more stands before one that says less."""

CAUSES = {arithmetic.PAIRS_SATURATE: "two uint8 × int8 products are added in 16 bits"}
"""The patterns that tell one cause, whichever operator shows them."""


def name_pattern(
    program: Program, outcome: Outcome, checker: Checker, first_seen: Program | None = None
) -> str:
    """One line on how the faulty `outcome` of `program` is off. Raises OutOfTime."""
    if outcome.mismatch is None:
        return symptoms.statement(outcome) or UNKNOWN
    if outcome.mismatch.dtype == "string" or not program.nodes:
        return UNKNOWN
    with np.errstate(all="ignore"):
        evidence = Evidence(Sample.of(program, outcome), checker, first_seen)
        return next(filter(None, (pattern(evidence) for pattern in PATTERNS)), UNKNOWN)
