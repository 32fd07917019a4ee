"""Operators grouped by the properties that the reference and the judge go by."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from functools import cache, reduce
from operator import or_
from typing import Any

import torch

from ..._program import GRADIENT, Node, Symbol
from ..contract import Trait
from .arrays import tensors_in
from .schema import lookup


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


CASTS = _names("to _to_copy type_as copy convert_element_type")
COMPARISONS = _names("eq ne lt le gt ge greater greater_equal less less_equal not_equal")
_MOVES = _names("""
    clone contiguous cat concat concatenate stack hstack vstack dstack column_stack row_stack block_diag
    repeat tile repeat_interleave roll rot90 flip fliplr flipud tril triu diag diagflat diag_embed
    index _unsafe_index index_select gather take take_along_dim masked_select embedding one_hot
    index_fill index_copy masked_fill masked_scatter select_scatter slice_scatter diagonal_scatter
    as_strided_scatter fill zero fill_diagonal where pad constant_pad_nd reflection_pad1d
    reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
    pixel_shuffle pixel_unshuffle channel_shuffle im2col max_unpool2d max_unpool3d
    zeros ones full eye zeros_like ones_like full_like new_zeros new_ones new_full scalar_tensor
    atleast_1d atleast_2d atleast_3d broadcast_tensors meshgrid cartesian_prod combinations
    unsafe_split unsafe_chunk _unsafe_view dropout feature_dropout alpha_dropout lift_fresh_copy
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d requires_grad
""")
_SELECTS = _names("""
    max min amax amin aminmax maximum minimum fmax fmin argmax argmin cummax cummin sort argsort msort
    topk kthvalue median nanmedian mode clamp clamp_min clamp_max clip relu relu6 hardtanh
    max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices
    max_pool3d_with_indices adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
    searchsorted bucketize isin nonzero argwhere count_nonzero any all _unique2 unique_dim unique_consecutive
""")
_WHOLE = _names("""
    floor ceil trunc fix neg negative positive copysign signbit sign heaviside nextafter nan_to_num
    isnan isinf isfinite isposinf isneginf isreal logical_and logical_or logical_xor logical_not
""")
_BOUNDS = _names("maximum minimum fmax fmin clamp clamp_min clamp_max clip relu relu6 hardtanh")
_EXACT = CASTS | COMPARISONS | _MOVES | _SELECTS | _WHOLE
_ZERO_TESTS = _names("""
    eq ne not_equal logical_and logical_or logical_xor logical_not any all nonzero argwhere count_nonzero
""")
# Exact unless one of these arguments is given.
_EXACT_WITHOUT = {"round": "decimals", "scatter": "reduce", "index_put": "accumulate", "put": "accumulate"}
_EXACT_WITHOUT["_index_put_impl"] = _EXACT_WITHOUT["_unsafe_index_put"] = "accumulate"

CONVOLUTIONS = _names("""
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution _convolution
""")
# By the operand whose last axis is summed over.
_PRODUCTS = {
    **dict.fromkeys(
        ["mm", "bmm", "matmul", "linalg_matmul", "mv", "dot", "vdot", "inner", "_int_mm"], "self"
    ),
    "linear": "input",
    "addmm": "mat1",
    "addmv": "mat",
    "baddbmm": "batch1",
}
_OTHER_PRODUCTS = _names("addbmm einsum tensordot bilinear linalg_multi_dot convolution_backward conv_tbc")
_OTHER_SUMS = _names("""
    sum nansum mean cumsum trace avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d
    adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d scatter_add index_add col2im
""")
_CIRCULAR = _names("sin cos asin acos atan atan2 arcsin arccos arctan arctan2")
_SCATTERED = re.compile(
    r"(scatter|scatter_add|scatter_reduce|index_add|index_reduce|put|col2im|_embedding_bag.*)$|.*index_put"
    r"|_?(embedding_dense|unfold|.*pool\dd.*|upsample_.*|.*_pad\dd|grid_sampler_\dd)_backward$"
)
# Sums in which one product, or one part of the sum, is stored before the next is made.
_STAGED_SUMS = _names("""
    tensordot addbmm einsum bilinear linalg_multi_dot
    conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc
""")
_NORMALISES = re.compile(r"softmax$|(instance|batch)_norm$")
_FUSED = re.compile(r"(layer|group|rms)_norm$|^(var|std)(_mean)?$")  # they keep their statistics in float32
# Functions of two operands that have a kernel of their own. Others are formulas.
_PRIMITIVE = _names("add sub rsub mul div divide true_divide floor_divide pow atan2 hypot fmod remainder")
_FORMULAS = _names("""
    logit sinc mish softplus celu elu selu hardswish hardsigmoid softshrink special_entr mvlgamma round
""")
_RECURRENT = _names("lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
_BUILT_ON_PRODUCTS = _RECURRENT | _names(
    "scaled_dot_product_attention cdist matrix_power linalg_matrix_power"
)
_APPROXIMATED = _RECURRENT | _names("""
    tanh sigmoid erf erfc gelu silu mish glu softplus log_sigmoid special_expit special_erf special_erfc
    special_ndtr tanh_backward sigmoid_backward gelu_backward silu_backward mish_backward
    hann_window hamming_window blackman_window bartlett_window log_softmax _log_softmax special_log_softmax
    cross_entropy_loss logsumexp special_logsumexp
""")

# Summed from a series, a continued fraction or a recurrence, each step of which rounds.
_SERIES = re.compile(r"special_|(di|poly|l|mvl|i)gammac?$|i0$|erfinv$")
_SERIES_TERMS = 64
_SAVES = re.compile(
    r"_?(native_(batch|layer|group)|batch|fused_rms)_norm(?!_backward)(_|$)|_?embedding_bag(_forward_only)?$"
)
ATTENTION = _names("scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu")
INTERPOLATES = re.compile(r"_?upsample_(linear|bilinear|bicubic|trilinear)|grid_sampler")
BY_NORM = re.compile(r"_?(linalg_)?(eig|svd|pinv|lstsq)")  # their backward error is not by element
FACTORISES = re.compile(
    r"_?(linalg_)?(p?inv|solve|triangular_solve|lstsq|cholesky|s?(log)?det|eig|svd|qr|geqrf|ormqr|lu|ldl|cond"
    r"|householder|tensor(inv|solve)|matrix_(exp|power|norm|sqrth)|nuclear_norm)|linalg_polar"
)

# Correctly rounded, so that sums and products of 0 and 1 are exact.
KEEP_WHOLE = _names("add sub rsub mul")

# Their results depend on the dtype's own limits or bits, so float64 would answer another question.
DTYPE_BOUND = _names("nextafter nan_to_num view_copy")


@cache
def stem(op: str) -> str:
    """The name that an operator shares with its in-place and list forms: "add" for `aten._foreach_add_`."""
    name = op.partition(".")[2].removeprefix("_foreach_")
    return name if name.endswith("__") else name.removesuffix("_")


def traits(node: Node) -> Trait:
    if node.op == GRADIENT:
        return Trait.NONE
    name, args = stem(node.op), node.args
    if name in _EXACT_WITHOUT and not args.get(_EXACT_WITHOUT[name]):
        return Trait.EXACT
    found = _traits(node.op, node.variant)
    if name == "floor_divide" or args.get("rounding_mode") == "floor":
        found |= Trait.WHOLE
    if args.get("rounding_mode") == "trunc":  # of the quotient as it is stored
        found |= Trait.STAGED
    if "batch_norm" in name and (args.get("training") is False or name.endswith("no_training")):
        found &= ~(Trait.STAGED | Trait.NORMALISES)  # one product and one sum, in float32
    if name in KEEP_WHOLE and Trait.POINTWISE in found:
        numbers = any(isinstance(arg, (int, float, complex)) and arg != 1 for arg in args.values())
        found |= Trait.STAGED if args.get("alpha", 1) != 1 else Trait.NONE if numbers else Trait.BASIC
    if Trait.SUMS in found and (
        args.get("transposed") or args.get("alpha", 1) != 1 or args.get("beta", 1) != 1
    ):
        found |= Trait.STAGED
    return found


@cache
def _traits(op: str, variant: str) -> Trait:
    name, declared = stem(op), lookup(op, variant)
    if name in _EXACT or name.endswith("_copy") or declared.views or declared.reshapes:
        return Trait.EXACT | Trait.BOUNDS if name in _BOUNDS else Trait.EXACT
    multiplies = name in CONVOLUTIONS or name in _PRODUCTS or name in _OTHER_PRODUCTS
    sums = multiplies or name in _OTHER_SUMS
    pointwise = declared.pointwise or name in _PRIMITIVE or "_foreach_" in op
    operands = sum(
        "Tensor" in str(arg.type) and not arg.is_out for arg in declared.overload._schema.arguments
    )
    primitive = name in _PRIMITIVE or (pointwise and operands == 1 and name not in _FORMULAS)
    primitive |= bool(FACTORISES.match(name)) and not name.endswith(("_exp", "_power"))  # none works in half
    at_once = sums or primitive or name in ATTENTION or _SCATTERED.match(name) or _FUSED.search(name)
    holds = {
        Trait.SUMS: sums,
        Trait.MATRIX: multiplies or name in _BUILT_ON_PRODUCTS,
        Trait.TRANSFORMED: name in CONVOLUTIONS or name == "convolution_backward",
        Trait.CIRCULAR: name in _CIRCULAR,
        Trait.DIVIDES: name in ("div", "divide", "true_divide"),
        Trait.SCATTERED: _SCATTERED.match(name),
        Trait.SAVES: _SAVES.match(name),
        Trait.APPROXIMATED: name in _APPROXIMATED,
        Trait.POINTWISE: pointwise,
        Trait.NORMALISES: _NORMALISES.search(name),
        Trait.STAGED: name in _STAGED_SUMS or not at_once,
    }
    return reduce(or_, (trait for trait, held in holds.items() if held), Trait.NONE)


def tests_for_zero(node: Node) -> bool:
    name = stem(node.op)
    return name in _ZERO_TESTS or (name in CASTS and node.args.get("dtype") == Symbol("dtype", "bool"))


def statistics_of(node: Node, args: Mapping[str, Any]) -> tuple[int, int, int] | None:
    """A shape for a normalisation's input in which it takes a mean for each index of the middle axis."""
    name = stem(node.op)
    if "norm" not in name or "backward" in name or args.get("input") is None or not args["input"].numel():
        return None
    size, shape = args["input"].numel(), [*args["input"].shape, 1, 1]
    batch, channels = shape[:2]
    if "batch_norm" in name and args.get("training", name.endswith("with_update")):
        return batch, channels, size // (batch * channels)
    if "layer_norm" in name:
        count = size // math.prod(args["normalized_shape"])
    elif "group_norm" in name:
        count = batch * args.get("num_groups", args.get("group"))
    elif args.get("use_input_stats"):
        count = batch * channels
    else:
        return None
    return 1, count, size // count


def terms(node: Node, args: Mapping[str, Any], results: Sequence[Any]) -> int:
    """How many terms the longest sum behind one element has, or a fair bound on that."""
    name = stem(node.op)
    if _SERIES.match(name):
        return _SERIES_TERMS
    if Trait.EXACT in traits(node) or lookup(node.op, node.variant).pointwise:
        return 1
    if name in CONVOLUTIONS:
        weight = args["weight"]
        if "transpose" in name or args.get("transposed"):
            return int(weight.shape[0] * math.prod(weight.shape[2:]))
        return math.prod(weight.shape[1:])
    if name in _PRODUCTS:
        return math.prod(args[_PRODUCTS[name]].shape[-1:])
    operands = list(tensors_in(list(args.values())))
    sizes = [result.numel() for result in results if isinstance(result, torch.Tensor)]
    if not operands or not sizes:
        return 1
    first = operands[0]
    if "normalized_shape" in args:
        return math.prod(args["normalized_shape"])
    if name.startswith("_weight_norm") and "g" in args:  # `dim` is the one axis that is not summed over
        return first.numel() // max(int(args["g"].numel()), 1)
    if isinstance(args.get("dim"), int) and first.dim():
        return max(int(operand.shape[args["dim"]]) for operand in operands if operand.dim() == first.dim())
    if name.endswith("_norm") and "eps" in args:  # statistics over a channel or a group of channels
        stored = not args.get("training", args.get("use_input_stats", True))
        return 1 if stored else first.numel() // max(min(first.shape[:2], default=1), 1)
    ratio = max(operand.numel() for operand in operands) // max(sizes[0], 1)
    return max(ratio, *(max(operand.shape, default=1) for operand in operands))
