"""Other ways to compute a call. Each keeps its meaning, and returns NotImplemented where it does not fit.

They are values for `Guard.remedy`, and none is tied to a particular fault.
"""

from ._axes import pad_to_multiple, split, split_sum
from ._convolution import as_matrix_product, pad_explicitly, untranspose
from ._operands import (
    cast_in_steps,
    contiguous,
    copy_operands,
    on_cpu,
    promote,
    widen,
    widen_to_float64,
    wrap_indices,
)
from ._routes import combine, decompose, out_of_place, subtract_maximum, through_out

__all__ = [
    "as_matrix_product",
    "cast_in_steps",
    "combine",
    "contiguous",
    "copy_operands",
    "decompose",
    "on_cpu",
    "out_of_place",
    "pad_explicitly",
    "pad_to_multiple",
    "promote",
    "split",
    "split_sum",
    "subtract_maximum",
    "through_out",
    "untranspose",
    "widen",
    "widen_to_float64",
    "wrap_indices",
]
