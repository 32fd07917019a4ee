"""Operators that make, convert, reshape, join, cut and pad tensors."""

from __future__ import annotations

from typing import Any

import torch

from ...._errors import NoReference
from ...._program import Symbol, dtypes
from ...._program.operators import Tag
from ...choices import Picker
from ...contract import Trait
from ..arrays import dtype_name
from ..calls import AtenCall, Tensors, as_array
from ..registry import Args, declare
from ..schema import AtenSignature

declare(
    """
    clone contiguous cat concat concatenate stack hstack vstack dstack column_stack row_stack block_diag
    repeat tile roll rot90 flip fliplr flipud tril triu diag diagflat diag_embed fill zero fill_diagonal where
    reflection_pad?d replication_pad?d pixel_shuffle pixel_unshuffle channel_shuffle im2col
    zeros ones full eye zeros_like ones_like full_like new_zeros new_ones new_full scalar_tensor
    atleast_?d broadcast_tensors meshgrid cartesian_prod combinations
    _unsafe_view dropout feature_dropout alpha_dropout lift_fresh_copy requires_grad
    """,
    Trait.EXACT,
)
declare("view_copy", Trait.EXACT, dtype_bound=True)
declare("pad constant_pad_nd", Trait.EXACT, fill="value")
declare("*_pad?d_backward unfold_backward", Trait.SCATTERED)
declare("col2im", Trait.SUMS | Trait.SCATTERED)
declare("*split* *chunk* unbind*", tags=Tag.SPLITS)
declare("unsafe_split unsafe_chunk", Trait.EXACT, Tag.SPLITS)
declare("linspace logspace", restricted=("end",))


def _uninitialised(args: Args) -> None:
    raise NoReference("`empty` leaves its result uninitialised")


declare("empty* new_empty*", check=_uninitialised)


def _out_of_range(call: AtenCall) -> Tensors:
    """A float that does not fit the integer type has no defined conversion."""
    source, result = call.args.get("src", call.args.get("self")), call.results[0]
    if source is None or not source.is_floating_point() or not dtypes.is_integer(dtype_name(result.dtype)):
        return {}
    least, most = dtypes.integer_range(dtype_name(result.dtype))
    return {0: ~((source.trunc() >= float(least)) & (source.trunc() < float(most + 1))).expand_as(result)}


def _saturates_or_not(call: AtenCall, picker: Picker) -> Tensors:
    """What is too large for float8 may become its largest number, or else an infinity or a NaN."""
    wanted, result = call.node.args.get("dtype"), call.results[0]
    if not (isinstance(wanted, Symbol) and wanted.name.startswith("float8")):
        return {}
    largest = dtypes.float_format(wanted.name).largest
    lost = dtypes.widen(dtypes.convert(as_array(result), wanted.name))
    beyond = torch.where(result.abs() > largest, torch.from_numpy(lost), result)
    return {0: call.one_of(picker, 0, result.clamp(-largest, largest), beyond)}


declare(
    "to _to_copy type_as copy convert_element_type",
    Trait.EXACT,
    Tag.CAST,
    choices=_saturates_or_not,
    undefined=_out_of_range,
)


def _float32_scale(declared: AtenSignature, args: Args) -> Any:
    """The kernel takes no scales in float64."""
    return declared.overload(**{**args, "scale": args["scale"].float()})


declare("fake_quantize_per_channel_affine", meaning=_float32_scale)
