"""Matrix products of groups, of float8 operands with scales, and of 4-bit and 8-bit weights.

The CPU has kernels for few of them, so each is a formula here, which also serves to record a model.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import torch

from ...._errors import NoReference
from ...._program.operators import Tag
from ...choices import Picker
from ...contract import Trait
from ..calls import AtenCall, Tensors
from ..kernels import each_tensor, widen
from ..preconditions import require
from ..registry import Args, declare

_ALIGNMENT = 16  # bytes
_BLOCK = 128
# The values of `torch.nn.functional.ScalingType`.
_TENSOR_WISE, _ROW_WISE, _BLOCKS_1X32, _BLOCKS_1X128, _BLOCKS_128X128 = 0, 1, 3, 4, 5


def _product(
    names: str,
    formula: Callable[[Args], torch.Tensor],
    traits: Trait = Trait.SUMS,
    dtype: torch.dtype | None = None,
    **fields: Any,
) -> None:
    """`formula` gets float64 operands. Without `out_dtype`, the result has `dtype` or that of `self`."""

    def meaning(_: object, args: Args) -> torch.Tensor:
        result = formula(args)
        return result if args.get("out") is None else args["out"].resize_(result.shape).copy_(result)

    def stock(declared: object, args: Args) -> torch.Tensor:
        out, wide = args.get("out"), {key: each_tensor(widen, value) for key, value in args.items()}
        result = meaning(declared, wide | {"out": out})
        return result.to(args.get("out_dtype") or dtype or args["self"].dtype) if out is None else out

    fields |= {"meaning": meaning, "stock": stock, "terms": lambda args: args["self"].shape[-1]}
    declare(names, traits | Trait.MATRIX, Tag.MATRIX_PRODUCT, fused=True, **fields)


def _bounds(args: Args) -> list[tuple[int, int]]:
    return list(pairwise([0, *args["offs"].tolist()]))


def _grouped(args: Args) -> torch.Tensor:
    """`offs` cuts each operand that is one matrix into groups. What lies past the last group is 0 here."""
    left, right, pad = args["self"], args["mat2"], torch.nn.functional.pad
    if left.dim() == right.dim() == 3:
        return left @ right
    groups = _bounds(args)
    if left.dim() == right.dim():
        return torch.stack([left[:, start:end] @ right[start:end] for start, end in groups])
    if left.dim() == 2:
        rows = torch.cat([left[start:end] @ each for (start, end), each in zip(groups, right, strict=True)])
        return pad(rows, (0, 0, 0, len(left) - len(rows)))
    parts = [each @ right[:, start:end] for (start, end), each in zip(groups, left, strict=True)]
    return pad(torch.cat(parts, 1), (0, right.shape[1] - groups[-1][1]))


def _groups_fit(args: Args) -> None:
    left, right, offsets = args["self"], args["mat2"], args.get("offs")
    require({left.dim(), right.dim()} <= {2, 3} and left.dtype == right.dtype, "the operands do not pair up")
    require(left.shape[-1] == right.shape[-2] and args.get("bias") is None, "the operands do not fit")
    for each in (left, right):
        steps = zip(each.stride()[-2:], each.stride()[:-3:-1], each.shape[:-3:-1], strict=True)
        pitches = [pitch * each.element_size() for pitch, unit, size in steps if unit == 1 and pitch >= size]
        require(pitches and pitches[-1] % _ALIGNMENT == 0, "strides must be multiples of 16 bytes")
    if left.dim() == right.dim() == 3:
        require(offsets is None and len(left) == len(right), "two batches must be equally long, without offs")
        return
    require(offsets is not None and offsets.dim() == 1 and offsets.dtype == torch.int32, "offs must be int32")
    extent = right.shape[-1] if left.dim() == 3 else left.shape[0 if right.dim() == 3 else 1]
    require(all(start <= end <= extent for start, end in _bounds(args)), "offs must rise within the operand")


def _plain_groups_fit(args: Args) -> None:
    dtype = args["self"].dtype
    require(dtype in (torch.float32, torch.float16, torch.bfloat16), f"it does not take {dtype}")
    require(args.get("out_dtype") in (None, dtype), "out_dtype must be that of the operands")
    _groups_fit(args)


def _unwritten(call: AtenCall) -> torch.Tensor:
    """Kernels do not write the rows or columns past the last group."""
    left, right, result = call.args["self"], call.args["mat2"], call.results[0]
    if left.dim() == right.dim():
        return torch.zeros((), dtype=torch.bool)
    past = torch.arange(result.shape[left.dim() - 2]) >= call.args["offs"][-1]
    return (past[:, None] if left.dim() == 2 else past).expand_as(result)


def _anything_unwritten(call: AtenCall, picker: Picker) -> Tensors:
    actual = call.actual[0]
    return {} if actual is None else {0: torch.where(_unwritten(call), actual, call.results[0])}


_in_groups = partial(
    _product,
    choices=_anything_unwritten,
    undefined=lambda call: {0: _unwritten(call)} if call.actual[0] is None else {},
)
_in_groups("_grouped_mm", _grouped, check=_plain_groups_fit, weights=("mat2",))


def _float8(args: Args) -> None:
    narrow = (args[key].is_floating_point() and args[key].element_size() == 1 for key in ("self", "mat2"))
    require(all(narrow), "the operands must be float8")
    if args.get("scale_result") is not None and (args["scale_result"] != 1).any():
        raise NoReference("devices differ in how they apply scale_result")
    # The older operators do not say how such scales lie in memory, and devices differ in that.
    if "recipe_a" not in args and args["scale_a"].dtype != torch.float32:
        raise NoReference("its scales have a layout of the device's own")
    if not {*args.get("recipe_a", ()), *args.get("recipe_b", ())} <= {*_RECIPES} or args.get(
        "contraction_dim"
    ):
        raise NoReference("opvet does not know this way of scaling")


def _spread(scale: torch.Tensor, shape: torch.Size, block: int = _BLOCK) -> torch.Tensor:
    """A matrix of scales, repeated so that it broadcasts to `shape`. An axis has one scale for each block."""
    scale = scale.reshape(1, 1) if scale.numel() == 1 else scale
    require(scale.dim() == 2, "scales must be a matrix")
    for axis, extent in enumerate(shape):
        if scale.shape[axis] not in (1, extent):
            require(scale.shape[axis] == math.ceil(extent / block), "the scales do not fit their operand")
            scale = scale.repeat_interleave(block, axis).narrow(axis, 0, extent)
    return scale


def _scaled(args: Args) -> torch.Tensor:
    left, right = args["self"], args["mat2"]
    require(left.dim() == right.dim() == 2, "the operands must be matrices")
    result = (left * _spread(args["scale_a"], left.shape)) @ (right * _spread(args["scale_b"], right.shape))
    return result if args.get("bias") is None else result + args["bias"].reshape(1, right.shape[1])


def _blocks_of_32(scale: torch.Tensor, rows: int, inner: int, swizzled: bool) -> torch.Tensor:
    """Swizzled scales lie in tiles of 128 rows and 4 columns, where rows that are 32 apart are adjacent."""
    columns = math.ceil(inner / 32)
    if swizzled:
        tiles = scale.reshape(math.ceil(rows / _BLOCK), math.ceil(columns / 4), 32, 4, 4)
        scale = tiles.permute(0, 3, 2, 1, 4).flatten(3).flatten(0, 2)[:rows, :columns]
    return _spread(scale.reshape(rows, columns), torch.Size((rows, inner)), 32)


# Each gives the scales of an operand of `rows` rows, whose `inner` columns are summed over.
_RECIPES: dict[int, Callable[[torch.Tensor, int, int, bool], torch.Tensor]] = {
    _TENSOR_WISE: lambda scale, *_: scale.reshape(1, 1),
    _ROW_WISE: lambda scale, rows, *_: scale.reshape(rows, 1),
    _BLOCKS_1X32: _blocks_of_32,
    _BLOCKS_1X128: lambda scale, *_: scale,
    _BLOCKS_128X128: lambda scale, _, inner, __: scale[: math.ceil(inner / _BLOCK)].T,  # it is padded
}


def _scaled_by_recipe(args: Args) -> torch.Tensor:
    def scales(side: str, operand: torch.Tensor) -> torch.Tensor:
        (scale,), (recipe,) = args[f"scale_{side}"], args[f"recipe_{side}"]
        return _RECIPES[recipe](scale, len(operand), operand.shape[1], any(args[f"swizzle_{side}"]))

    return _scaled({**args, "scale_a": scales("a", args["self"]), "scale_b": scales("b", args["mat2"].T).T})


def _past_float8(call: AtenCall) -> Tensors:
    """A float8 result that overflows is NaN or infinite on some devices, and the largest number on others."""
    wanted = call.node.args.get("out_dtype")
    largest = torch.finfo(getattr(torch, wanted.name) if wanted else torch.float8_e4m3fn)
    return {0: call.results[0].abs() > largest.max} if largest.bits == 8 else {}


def _scaled_grouped(args: Args) -> torch.Tensor:
    """There is a scale for each row and each column of each group's result."""
    left, right = args["self"], args["mat2"]
    rows, columns = (args[key][0] if "recipe_a" in args else args[key] for key in ("scale_a", "scale_b"))
    if left.dim() == right.dim() == 2:
        return _grouped(args) * rows.view(-1, len(left), 1) * columns.view(-1, 1, right.shape[1])
    require(rows.shape == left.shape[:-1] and columns.shape == right.mT.shape[:-1], "the scales do not fit")
    return _grouped({**args, "self": left * rows[..., None], "mat2": right * columns[..., None, :]})


def _scaled_groups_fit(args: Args) -> None:
    _float8(args)
    if {*args.get("recipe_a", ()), *args.get("recipe_b", ())} - {_ROW_WISE}:
        raise NoReference("opvet does not know this way of scaling")
    _groups_fit(args)


_SCALES = ("scale_a", "scale_b", "scale_result")
_product("_scaled_mm", _scaled, check=_float8, undefined=_past_float8, restricted=_SCALES)
_product("_scaled_mm_v2", _scaled_by_recipe, check=_float8, undefined=_past_float8, restricted=_SCALES)
_in_groups(
    "_scaled_grouped_mm _scaled_grouped_mm_v2",
    _scaled_grouped,
    dtype=torch.bfloat16,
    check=_scaled_groups_fit,
    restricted=_SCALES,
)


def _with_int8(args: Args) -> torch.Tensor:
    left, weights, scales = args["self"], args["mat2"], args["scales"]
    require(left.dim() == weights.dim() == 2 and weights.dtype == torch.int8, "the weights must be int8")
    return (left @ weights.T.to(left.dtype)) * scales.reshape(len(weights))


def _with_int4(unpack: Callable[[torch.Tensor], torch.Tensor], args: Args) -> torch.Tensor:
    """A weight is (q - 8) * scale + zero, with a scale and a zero for each group of a row."""
    left, size = args["self"], args["qGroupSize"]
    require(left.dim() == 2 and size in (32, 64, 128, 256), "a group must have 32, 64, 128 or 256 weights")
    whole = unpack(args["mat2"]).T.unflatten(0, (-1, size)).to(torch.int8) - 8
    scales, zeros = args["qScaleAndZeros"].unsqueeze(1).unbind(-1)
    require(scales.shape == whole[:, :1].shape, "the scales do not fit the weights")
    return left @ (whole.to(left.dtype) * scales + zeros).flatten(0, 1)


def _nibbles(packed: torch.Tensor) -> torch.Tensor:
    """The 4-bit numbers in a tensor's memory, the lowest first."""
    octets = packed.flatten().view(torch.uint8)
    return torch.stack([octets & 15, octets >> 4], -1).flatten()


@lru_cache(maxsize=4)
def _cpu_places(rows: int, columns: int) -> torch.Tensor:
    """Which weight each packed nibble is. That depends on the CPU, so the packer gets numbered weights."""
    numbers = torch.arange(rows * columns, dtype=torch.int32).view(rows, columns)
    places = torch.zeros(rows * columns, dtype=torch.int32)
    for shift in range(0, (rows * columns).bit_length(), 4):
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu((numbers >> shift) & 15, 1)
        places |= _nibbles(packed).int() << shift
    return places


def _unpacked_for_cpu(packed: torch.Tensor) -> torch.Tensor:
    require(packed.dim() == 2 and packed.dtype == torch.uint8, "the packed weights must be a uint8 matrix")
    rows, columns = len(packed), 2 * packed.shape[1]
    whole = torch.zeros(rows * columns, dtype=torch.uint8)
    return whole.index_put((_cpu_places(rows, columns),), _nibbles(packed)).view(rows, columns)


def _unpacked_for_cuda(packed: torch.Tensor) -> torch.Tensor:
    """A tile has 8 rows, with 4 threads for each. A thread's word has 2 adjacent columns of every 8 in 32."""
    if torch.version.hip or packed.dim() != 4:
        raise NoReference("opvet knows only NVIDIA's layout of these weights")
    tiles, spans, _, words = packed.shape
    nibbles = _nibbles(packed).view(tiles, spans, 8, 4, words, 2, 4)
    return nibbles.permute(0, 2, 1, 4, 6, 3, 5).reshape(8 * tiles, -1)


_product("_weight_int8pack_mm", _with_int8, Trait.NONE, weights=("mat2",))
_product("_weight_int4pack_mm_for_cpu", partial(_with_int4, _unpacked_for_cpu), Trait.NONE)
# CUDA's kernel rounds each weight to the dtype.
_product("_weight_int4pack_mm", partial(_with_int4, _unpacked_for_cuda), Trait.STAGED)
