"""Remedies for ONNX Programs. Each module holds one kind of rewrite, and lists them in `REMEDIES`."""

from . import barriers, decompositions, formulas, integers, padding, splitting, values, widths

REMEDIES = tuple(
    remedy
    for kind in (barriers, values, widths, padding, splitting, formulas, decompositions, integers)
    for remedy in kind.REMEDIES
)
