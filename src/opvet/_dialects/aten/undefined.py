"""The results that cannot be checked, since PyTorch's documentation does not say what they are."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from ..._program import dtypes
from . import groups
from .arrays import dtype_name
from .calls import Call, Tensors
from .factorisations import FACTORISATIONS, by_matrix
from .infinities import indeterminate_forms


def _casts_out_of_range(call: Call) -> Tensors:
    """A float that does not fit the integer type has no defined conversion."""
    source, result = call.args.get("src", call.args.get("self")), call.results[0]
    if call.name not in groups.CASTS or source is None or not source.is_floating_point():
        return {}
    if not dtypes.is_integer(dtype_name(result.dtype)):
        return {}
    least, most = dtypes.integer_range(dtype_name(result.dtype))
    return {0: ~((source.trunc() >= float(least)) & (source.trunc() < float(most + 1))).expand_as(result)}


_ORDERS = {
    **dict.fromkeys(["norm", "dist", "pdist", "_pdist_forward", "cdist", "_cdist_forward"], "p"),
    "pairwise_distance": "p",
    **dict.fromkeys(["linalg_norm", "linalg_vector_norm"], "ord"),
}


def _powers_out_of_range(call: Call) -> Tensors:
    """PyTorch's notes on accuracy let a norm's sum of powers leave the range that the norm itself is in."""
    if call.name not in _ORDERS:
        return {}
    order = call.arg(_ORDERS[call.name])
    order = 2 if order in (None, "fro") else order
    if isinstance(order, str) or order in (0, 1) or math.isinf(order):
        return {}
    accumulator = torch.finfo(torch.float32 if call.roundoff >= 2.0**-24 else torch.float64)
    result, actual = call.results[0], call.actual[0]
    wanted, got = (each.abs() ** order for each in (result, result if actual is None else actual))
    below = (wanted < accumulator.smallest_normal) & (got < accumulator.smallest_normal)
    above = (wanted > accumulator.max) & got.isinf() if actual is not None else wanted > accumulator.max
    return {0: (below | above) & result.isfinite() & (result != 0)}


def _bins_finer_than_the_dtype(call: Call) -> Tensors:
    """A bin's number is computed in the operand's dtype, in three rounded steps."""
    if call.name != "histc" or not call.args["self"].is_floating_point() or not call.args["self"].numel():
        return {}
    source, bins, low, high = (call.arg(key) for key in ("self", "bins", "min", "max"))
    if low == high:
        low, high = source.min(), source.max()
    places = ((source - low) * bins / (high - low)).flatten()
    places = places[(places * 3 * call.roundoff > 0.5) & (places <= bins)]
    first, last = ((places * (1 + sign * 3 * call.roundoff)).long().clamp(max=bins - 1) for sign in (-1, 1))
    reached = first.bincount(minlength=bins + 1) - (last + 1).bincount(minlength=bins + 1)
    loose, actual = reached.cumsum(0)[:-1], call.actual[0]
    if actual is None:
        return {0: loose > 0}
    # The counts are rounded too.
    return {
        0: (loose > 0)
        & ((actual - call.results[0]).abs() <= loose + 2 * call.roundoff * actual)
        & actual.isfinite()
    }


def _bookkeeping(call: Call) -> Tensors:
    """Beside its result, `embedding_bag` gives what the device's own backward needs."""
    places = range(1, len(call.results)) if "embedding_bag" in call.name else ()
    return {place: torch.ones(call.results[place].shape, dtype=torch.bool) for place in places}


def _factors_of_no_matrix(call: Call) -> Tensors:
    """The notes on accuracy leave the factors of a matrix undefined unless all of it is finite."""
    if call.name not in FACTORISATIONS:
        return {}
    matrix = next(value for value in call.args.values() if isinstance(value, torch.Tensor))
    lost = ~matrix.isfinite().all(-1).all(-1)
    return {place: by_matrix(lost, result) for place, result in enumerate(call.results) if result.numel()}


RULES: Sequence[Callable[[Call], Tensors]] = (
    _casts_out_of_range,
    indeterminate_forms,
    _powers_out_of_range,
    _bins_finer_than_the_dtype,
    _bookkeeping,
    _factors_of_no_matrix,
)
