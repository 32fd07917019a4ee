"""Operators that read or write at places that an operand gives."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from ...._errors import NoReference
from ...._program.operators import Tag
from ...choices import Picker, one_write
from ...contract import Trait
from ..arrays import from_numpy
from ..calls import AtenCall, Tensors, as_array
from ..registry import Args, declare, exact_without

_MOST_MADE = 1 << 27  # elements of a result whose size follows from its operands' values

Writes = tuple[torch.Tensor, torch.Tensor] | None
"""The flat place in the result of each value that a call writes, and those values."""

declare(
    """
    index index_select gather take take_along_dim masked_select embedding index_fill masked_fill
    select_scatter slice_scatter diagonal_scatter searchsorted bucketize isin
    """,
    Trait.EXACT,
)
declare("masked_scatter", Trait.EXACT, restricted=("mask",))
declare("_unsafe_index", Trait.EXACT, Tag.RIGID)
declare("_unsafe_masked_index", tags=Tag.RIGID)
declare("_unsafe_masked_index_put_accumulate", Trait.SCATTERED, Tag.RIGID)
declare("scatter_add index_add", Trait.SUMS | Trait.SCATTERED, Tag.WRAPS)
declare("scatter_reduce", Trait.SCATTERED, Tag.WRAPS)
declare("index_reduce embedding_dense_backward", Trait.SCATTERED)


def _few_classes(args: Args) -> None:
    labels = args["self"]
    if labels.numel() and not labels.is_floating_point() and int(labels.max()) > _MOST_MADE // labels.numel():
        raise NoReference("the result is too large for the reference")


def _few_repeats(args: Args) -> None:
    repeats = args["repeats"]
    if isinstance(repeats, torch.Tensor) and repeats.numel() and repeats.double().sum() > _MOST_MADE:
        raise NoReference("the result is too large for the reference")


declare("one_hot", Trait.EXACT, check=_few_classes, restricted=("self",))
declare("bincount", check=_few_classes, restricted=("self",))
declare("repeat_interleave", Trait.EXACT, check=_few_repeats)


def _any_write(writes: Callable[[Args, torch.Tensor], Writes], call: AtenCall, picker: Picker) -> Tensors:
    """Of several writes to one element, any may be the last.

    `writes` gets the arguments, and a tensor of the result's shape that holds each element's flat place.
    """
    result = call.results[0]
    if call.arg("accumulate") or call.arg("reduce"):
        return {}
    if not (result.numel() and call.args.get("index", result).numel()):
        return {}
    if (found := writes(call.args, torch.arange(result.numel()).reshape(result.shape))) is None:
        return {}
    return {0: from_numpy(one_write(picker, *map(as_array, (result, *found, call.actual[0]))))}


def _scattered(args: Args, places: torch.Tensor) -> Writes:
    if "src" not in args:  # one number is written everywhere
        return None
    index = torch.atleast_1d(args["index"])
    values = torch.atleast_1d(args["src"])[tuple(map(slice, index.shape))]
    return torch.atleast_1d(places).gather(args["dim"], index), values


def _copied(args: Args, places: torch.Tensor) -> Writes:
    targets = places.index_select(args["dim"], args["index"])
    return targets, args["source"].reshape(targets.shape)


def _put_by_indices(args: Args, places: torch.Tensor) -> Writes:
    targets, values = torch.ops.aten.index(places, args["indices"]), args["values"]
    return targets, values.reshape(values.shape[max(values.dim() - targets.dim(), 0) :])


def _put_flat(args: Args, places: torch.Tensor) -> Writes:
    return places.take(args["index"].flatten()), args["source"].flatten()


def _unpooled(axes: int, args: Args, places: torch.Tensor) -> Writes:
    return places.flatten(-axes).gather(-1, args["indices"].flatten(-axes)), args["self"].flatten(-axes)


_put = partial(declare, traits=Trait.SCATTERED, refine=exact_without("accumulate"))
_put("put", choices=partial(_any_write, _put_flat))
_put("index_put", tags=Tag.WRAPS, choices=partial(_any_write, _put_by_indices))
_put("_index_put_impl", choices=partial(_any_write, _put_by_indices))
_put("_unsafe_index_put", tags=Tag.RIGID, choices=partial(_any_write, _put_by_indices))
declare("scatter", Trait.SCATTERED, refine=exact_without("reduce"), choices=partial(_any_write, _scattered))
declare("index_copy", Trait.EXACT, choices=partial(_any_write, _copied))
declare("max_unpool2d", Trait.EXACT, Tag.RIGID, choices=partial(_any_write, partial(_unpooled, 2)))
declare("max_unpool3d", Trait.EXACT, Tag.RIGID, choices=partial(_any_write, partial(_unpooled, 3)))


def _bookkeeping(call: AtenCall) -> Tensors:
    """The results after the first are for the device's own backward pass, in a form that it chooses."""
    places = range(1, len(call.results))
    return {place: torch.ones(call.results[place].shape, dtype=torch.bool) for place in places}


_bag = partial(declare, tags=Tag.RIGID, undefined=_bookkeeping)
_bag("embedding_bag", Trait.SAVES)
_bag("_embedding_bag _embedding_bag_forward_only", Trait.SAVES | Trait.SCATTERED)
declare("_embedding_bag*_backward", Trait.SCATTERED)
