"""Other ways to compute a call, for use as `Guard.remedy`. None is tied to a particular fault.

Each keeps the meaning of the call, and returns NotImplemented if it does not fit.
"""

from ._axes import pad_to_multiple as pad_to_multiple
from ._axes import split as split
from ._axes import split_sum as split_sum
from ._convolution import as_matrix_product as as_matrix_product
from ._convolution import pad_explicitly as pad_explicitly
from ._convolution import untranspose as untranspose
from ._operands import cast_in_steps as cast_in_steps
from ._operands import contiguous as contiguous
from ._operands import copy_operands as copy_operands
from ._operands import on_cpu as on_cpu
from ._operands import promote as promote
from ._operands import widen as widen
from ._operands import widen_to_float64 as widen_to_float64
from ._operands import wrap_indices as wrap_indices
from ._routes import combine as combine
from ._routes import decompose as decompose
from ._routes import out_of_place as out_of_place
from ._routes import subtract_maximum as subtract_maximum
from ._routes import through_out as through_out

__all__ = [name for name in dir() if name[0].isalpha()]
