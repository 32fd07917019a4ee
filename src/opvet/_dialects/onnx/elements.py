"""ONNX's element types and tensors, as opvet's dtype names and NumPy arrays."""

from __future__ import annotations

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ..._errors import InvalidProgram, NoReference
from ..._program import dtypes

NAMES: dict[int, str] = {
    code: dtypes.name_of(np.dtype(helper.tensor_dtype_to_np_dtype(code)))
    for code in helper.get_all_tensor_dtypes()
}
CODES: dict[str, int] = {name: code for code, name in NAMES.items()}
SPELLINGS: dict[str, str] = {TensorProto.DataType.Name(code).lower(): name for code, name in NAMES.items()}
"""The dtype for each type name in an operator's schema: "float" is "float32"."""

MOST_ELEMENTS = 1 << 30
"""The largest tensor that the reference builds: 8 GiB in float64."""


class ResultTooLarge(NoReference):
    """A result would have more than `MOST_ELEMENTS`. No backend should be asked to allocate it either."""


def dtype_of(code: int) -> str:
    """The dtype for a `TensorProto.DataType` code."""
    if code not in NAMES:
        raise InvalidProgram(f"{code} is no element type")
    return NAMES[code]


def code_of(dtype: str) -> int:
    """The `TensorProto.DataType` code for a dtype."""
    if dtype not in CODES:
        raise InvalidProgram(f"ONNX has no type {dtype}")
    return CODES[dtype]


def bits(dtype: str) -> int:
    """The bits that one element takes in a file, where types narrower than a byte are packed."""
    if dtype == "string":
        raise InvalidProgram("strings have no fixed width")
    held = dtypes.numpy_dtype(dtype)
    if held.isbuiltin == 1:
        return 8 * held.itemsize
    return int((ml_dtypes.finfo if dtypes.is_float(dtype) else ml_dtypes.iinfo)(held).bits)


def within_limit(elements: int) -> None:
    """Raises ResultTooLarge if a tensor of so many elements is not to be built."""
    if elements > MOST_ELEMENTS:
        raise ResultTooLarge(f"a tensor of {elements:,} elements is beyond the limit of {MOST_ELEMENTS:,}")


def read_tensor(proto: TensorProto) -> np.ndarray:
    """The values of a tensor whose data is not external. Raises InvalidProgram."""
    if proto.data_location == TensorProto.EXTERNAL:
        raise InvalidProgram(f"the data of tensor {proto.name!r} is in another file")
    dtype = dtype_of(proto.data_type)
    if min(proto.dims, default=0) < 0:
        raise InvalidProgram(f"tensor {proto.name!r} has a negative extent")
    try:
        values = numpy_helper.to_array(proto)
    except (ValueError, TypeError, OverflowError, MemoryError) as error:
        shape = list(proto.dims)
        raise InvalidProgram(f"the data of tensor {proto.name!r} does not fit {dtype}{shape}") from error
    return values.astype(object) if dtype == "string" else values
