"""Operators of other domains, which have no schema, and those whose meaning the user has registered."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .... import _custom
from ...._program import Blob, dtypes
from ...contract import Trait
from .. import elements, reading
from ..schema import Formal, Signature
from .registry import USERS, OnnxCall, Typed, kernel

_ANY = (Formal("values", "", frozenset(elements.NAMES.values()), optional=True, variadic=True),)

SIGNATURE = Signature(0, False, _ANY, _ANY, {}, {}, frozenset(), {})
"""Any number of tensors of any types, in and out."""


def with_types(function: Callable[..., Any], call: OnnxCall, *operands: Any) -> list[Typed]:
    """Call a kernel that has no schema. A result in float64 gets the type of the first float input."""
    returned = function(call, *operands)
    own = next((dtype for dtype in call.types if dtype and dtypes.is_float(dtype)), "float64")
    return [
        result
        if isinstance(result, Typed)
        else Typed(result, own if result.dtype == np.float64 else dtypes.name_of(result.dtype))
        for result in (returned if isinstance(returned, list) else [returned])
    ]


@kernel(USERS, Trait.STAGED, domain=USERS)
def registered(call: OnnxCall, *operands: np.ndarray | None) -> list[np.ndarray]:
    attributes = {
        name: reading.constant_value(name, value) if isinstance(value, Blob) else value
        for name, value in call.attributes.items()
    }
    # The function gets copies, since it may write to its arguments.
    copies = [None if operand is None else np.array(operand) for operand in operands]
    returned: Any = _custom.ONNX[call.node.variant, call.node.op](*copies, **attributes)
    arrays = [np.asarray(each) for each in (returned if isinstance(returned, tuple | list) else [returned])]
    given = [operand for operand in operands if operand is not None]
    # What it sums is not known. This is the same bound as for a PyTorch operator without an entry.
    ratio = max((operand.size for operand in given), default=1) // max(arrays[0].size, 1)
    call.sums(max(1, ratio, *(extent for operand in given for extent in operand.shape)))
    return arrays
