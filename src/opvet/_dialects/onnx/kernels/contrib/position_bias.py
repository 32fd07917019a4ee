"""Biases of attention that depend on how far a key is from its query."""

from __future__ import annotations

from typing import Any

import numpy as np

from ....contract import Trait
from ..attention import in_heads
from ..matrices import matmul
from ..registry import OnnxCall, claim, require, scalar, shaped, sized
from .activations import approximated
from .entry import contrib, count, plus
from .grouped_attention import unspecified
from .packed import restore_padding

_EDGE = 2.0**-20  # a logarithm in float32 may put a distance so near a bucket's edge on either side


@contrib(
    "RelativePositionBias",
    "bias_table query_length:int64 key_length:int64 -> output",
    {"max_distance": int, "is_bidirectional": 0},
    Trait.EXACT,
    weights=("bias_table",),
    controls=("query_length", "key_length"),
)
def relative_position_bias(call: OnnxCall, table: np.ndarray, queries: Any, keys: Any) -> Any:
    """T5's buckets: one for each short distance, and then wider ones up to `max_distance`."""
    require(table.ndim == 2, "bias_table must be a matrix")
    length, both = int(scalar(queries, "query_length")), call.flag("is_bidirectional")
    claim(length == scalar(keys, "key_length"), "queries and keys of different lengths")
    sized((table.shape[1], length, length))
    buckets, farthest = len(table) // (1 + both), count(call, "max_distance")
    short = buckets // 2
    claim(0 < short < farthest, "buckets that leave no short or no long distances")
    ahead = np.arange(length) - np.arange(length)[:, None]
    distance = np.abs(ahead) if both else np.maximum(-ahead, 0)
    steps = np.log(np.maximum(distance, short) / short) / np.log(farthest / short) * (buckets - short)

    def looked_up(error: float) -> np.ndarray:
        bucket = np.minimum(np.minimum(distance, short) + (steps * (1 + error)).astype(int), buckets - 1)
        by_head = table.reshape(table.shape[::-1])  # it is stored column by column
        return np.asarray(by_head[None][:, :, bucket + both * buckets * (ahead > 0)])

    call.allow(lambda: [looked_up(-_EDGE), looked_up(_EDGE)])
    return looked_up(_EDGE**2)


@contrib(
    "GatedRelativePositionBias",
    "query_layer query_bias rel_pos weight bias eco_a token_offset:int32? -> output",
    {"num_heads": int},
    Trait.MATRIX,
    controls=("token_offset",),
)
def gated_position_bias(call: OnnxCall, x: Any, x_bias: Any, table: Any, weight: Any, *rest: Any) -> Any:
    (bias, factor, offsets), heads = rest, count(call, "num_heads")
    x, real = plus(call, x, x_bias), None
    if offsets is not None:
        x, real = (restore_padding(call, each, offsets) for each in (x, np.ones((len(x), 1))))
    require(x.ndim == 3 and weight.ndim == 2 and weight.shape[1] % 2 == 0, "the query or the weight is amiss")
    shaped(table, (1, heads, x.shape[1], x.shape[1]), "rel_pos")
    shaped(factor, (1, heads, 1, 1), "eco_a")
    halves = np.split(plus(call, matmul(call, in_heads(x, heads), weight), bias), 2, -1)
    update, reset = (approximated(call, "Sigmoid", half.sum(-1, keepdims=True)) for half in halves)
    result = (call.jitter(update * (reset * factor - 1), call.dtype) + 2) * table
    if real is not None:
        unspecified(call, 0, result, real[:, None] == 0)
    return result
