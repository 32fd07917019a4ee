"""Operators that sort, or that select values by their order."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from ...._errors import NoReference
from ...._program.operators import Tag
from ... import choices
from ...choices import Picker, take
from ...contract import Trait
from ..arrays import from_numpy
from ..calls import AtenCall, Tensors, as_array, occurrences
from ..registry import Args, declare

declare("amax amin", Trait.EXACT, settled_at_kink=True)  # equal values share the gradient evenly
declare("max min aminmax argmax argmin msort", Trait.EXACT)
declare("any all nonzero argwhere count_nonzero", Trait.EXACT, Tag.TESTS_ZERO)


def _slices_have_an_order(args: Args) -> None:
    if args["self"].isnan().any():
        raise NoReference("the CPU's kernel cannot sort slices that hold NaN, and leaves repeats among them")


_unique = partial(declare, traits=Trait.EXACT, on_request={1: "return_inverse", 2: "return_counts"})
_unique("_unique _unique2 unique_consecutive unique_dim_consecutive")
_unique("unique_dim", check=_slices_have_an_order)


def _break_ties(pick: Callable[..., np.ndarray], call: AtenCall, picker: Picker) -> Tensors:
    """Any index of an equal value will do, unless a stable order was asked for.

    `pick` gives allowed indices. It gets the call, the picker, and these arrays with the axis last: the
    operand's `rows`, the reference's `indices`, and the backend's indices and values (`named`, `shown`).
    The last two are None if they are no outputs.
    """
    dim, source, place = call.arg("dim"), call.args["self"], len(call.results) - 1
    if call.arg("stable") or dim is None or not source.dim() or not call.results[place].numel():
        return {}

    def by_row(tensor: torch.Tensor | None) -> Any:
        if tensor is None:
            return None
        return as_array((tensor if tensor.dim() == source.dim() else tensor.unsqueeze(dim)).movedim(dim, -1))

    rows, shown = by_row(source), by_row(call.actual[0]) if place else None
    indices = pick(call, picker, rows, by_row(call.results[place]), by_row(call.actual[place]), shown)
    found = {0: take(rows, indices), place: indices}
    return {
        at: from_numpy(each).movedim(-1, dim).reshape(call.results[at].shape) for at, each in found.items()
    }


def _in_order(call: AtenCall, picker: Picker, rows: Any, indices: Any, named: Any, shown: Any) -> np.ndarray:
    ordered = call.arg("sorted") is not False
    if named is None:
        indices = choices.among_equals(picker, rows, indices)
        return indices if ordered else choices.any_order(picker, rows, indices, shown)
    got, wanted = (take(rows, each) if ordered else np.sort(take(rows, each)) for each in (named, indices))
    right = choices.same(got, wanted)
    if not ordered:
        right = np.asarray(right.all(-1, keepdims=True))
    return np.asarray(np.where(choices.selects(rows, named) & right, named, indices))


def _running(call: AtenCall, picker: Picker, rows: Any, indices: Any, named: Any, shown: Any) -> np.ndarray:
    """A running extreme may be any of the equal values so far."""
    values, places = take(rows, indices), np.arange(rows.shape[-1])
    if named is not None:
        return np.where(
            (named >= 0) & (named <= places) & choices.same(take(rows, named), values), named, indices
        )
    changes = ~choices.same(values, np.roll(values, 1, -1))
    first = np.maximum.accumulate(np.where(changes, places, 0), -1)
    if (first == indices).all():
        return np.asarray(indices)
    picker.random()  # those between the first and the last are not tried
    return choices.one_of(picker, first, [indices], None)


def _one_index(picker: Picker, allowed: Any, indices: Any, named: Any) -> np.ndarray:
    return choices.one_index(picker, indices[..., 0], allowed, None if named is None else named[..., 0])[
        ..., None
    ]


def _any_equal(call: AtenCall, picker: Picker, rows: Any, indices: Any, named: Any, shown: Any) -> np.ndarray:
    return _one_index(picker, choices.same(rows, take(rows, indices)), indices, named)


def _most_frequent(rows: torch.Tensor, dim: int) -> torch.Tensor:
    """Mask the values that occur most often. A row's NaNs may count as one value, or each as its own."""
    together = occurrences(rows, rows, dim)
    apart = together.masked_fill(rows.isnan(), 1)
    return (together == together.amax(dim, keepdim=True)) | (apart == apart.amax(dim, keepdim=True))


def _any_mode(call: AtenCall, picker: Picker, rows: Any, indices: Any, named: Any, shown: Any) -> np.ndarray:
    """The mode may be any of the values that occur most often."""
    allowed = choices.same(rows, take(rows, indices)) | as_array(_most_frequent(from_numpy(rows), -1))
    if shown is not None and (allowed & choices.same(rows, shown)).any(-1).all():
        allowed &= choices.same(rows, shown)
        indices = allowed.argmax(-1)[..., None]
    return _one_index(picker, allowed, indices, named)


declare("sort argsort topk", Trait.EXACT, ties=True, choices=partial(_break_ties, _in_order))
declare("cummax cummin", Trait.EXACT, ties=True, choices=partial(_break_ties, _running))
declare("kthvalue median nanmedian", Trait.EXACT, ties=True, choices=partial(_break_ties, _any_equal))
declare(
    "mode",
    Trait.EXACT,
    ties=True,
    rivals=_most_frequent,
    choices=partial(_break_ties, _any_mode),
    settled_at_kink=True,  # nudging equal values apart would change which is the most frequent
)
