"""Remedies for ONNX Programs. Each module holds one kind of rewrite, and lists them in `REMEDIES`."""

from . import (
    barriers,
    decompositions,
    derived,
    formulas,
    fused,
    indexing,
    integers,
    padding,
    quantised,
    recurrent,
    reductions,
    sampling,
    special_values,
    splitting,
    values,
    widths,
)

REMEDIES = tuple(
    remedy
    for kind in (
        *(barriers, values, widths, padding, splitting, formulas, derived, special_values),
        *(decompositions, reductions, indexing, sampling, quantised, recurrent, integers, fused),
    )
    for remedy in kind.REMEDIES
)
