"""Multi-head attention, with or without its projections, and with a cache that grows."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ....contract import Trait
from ..attention import in_heads
from ..matrices import matmul
from ..registry import OnnxCall, broadcasts_to, claim, largest, require, scalar, shaped, sized
from .entry import contrib, count, float_type, plus
from .integers import dequantised

_ATTRIBUTES = {"num_heads": int, "unidirectional": 0, "scale": 0.0, "mask_filter_value": -10000.0}
_PLAIN = {"do_rotary": 0, "rotary_embedding_dim": 0, "past_present_share_buffer": 0}


def attend(
    call: OnnxCall, q: Any, k: Any, v: Any, seen: Any, bias: Any, sink: Any = None
) -> tuple[np.ndarray, np.ndarray]:
    """The result with its heads joined, and the scores. The operands are (batch, heads, length, size).

    `seen` has the keys that each query may see, and `sink` each head's score for no key at all.
    """
    batch, heads, queries, size = q.shape
    require(k.ndim == v.ndim == 4 and k.shape[1] and not heads % k.shape[1], "the heads do not fit")
    shaped(k, (batch, *v.shape[1:3], size), "the keys")
    require(len(v) == batch, "the values do not fit the queries")
    claim(q.size and v.size, "attention to nothing")
    shape = sized((batch, heads, queries, k.shape[2]))
    call.sums(max(size, k.shape[2]))
    k, v = (np.repeat(x, heads // x.shape[1], 1) for x in (k, v))
    raw = q @ k.swapaxes(2, 3)
    scores, cap = raw * (call["scale"] or 1 / math.sqrt(size)), call["softcap"] or 0
    claim(cap >= 0, "a negative softcap")
    scores = cap * call.jitter(np.tanh(scores / cap), "float32", 4) if cap else scores
    if bias is not None:
        require(bias.ndim == 4, "attention_bias must have rank 4")
        broadcasts_to(bias, shape, "attention_bias")
        scores = scores + bias
    scores = np.where(seen, call.jitter(scores, float_type(call)), -np.inf)
    sink = -np.inf if sink is None else sink.reshape(-1, 1, 1)
    peak = np.maximum(scores.max(-1, keepdims=True), sink)
    powers = np.exp(scores - peak)
    result = powers / (powers.sum(-1, keepdims=True) + np.exp(sink - peak)) @ v

    def unsettled() -> Any:
        bound = largest(float_type(call))
        lost = ~((np.abs(raw) < bound).all(-1) & np.isfinite(v).all((2, 3))[..., None])
        return np.repeat((lost | ~(np.abs(peak[..., 0]) < bound)).swapaxes(1, 2), v.shape[3], -1)

    call.leave_open(unsettled)
    return result.swapaxes(1, 2).reshape(batch, queries, -1), scores


def _kept(mask: np.ndarray, batch: int, queries: int, keys: int) -> np.ndarray:
    """Which keys are no padding, from a mask in any of its forms, as (batch, 1, queries or 1, keys)."""
    if mask.ndim == 1:  # the ends, and then perhaps the starts
        require(len(mask) in (batch, 2 * batch, 3 * batch + 2), "the mask does not fit the batch")
        require(((mask[:batch] >= 0) & (mask[:batch] <= keys)).all(), "a length in the mask is out of range")
        ends, starts = mask[:batch], mask[batch:] if len(mask) == 2 * batch else np.zeros(batch)
        places = np.arange(keys)
        return np.asarray((places < ends.reshape(-1, 1, 1, 1)) & (places >= starts.reshape(-1, 1, 1, 1)))
    if mask.ndim == 4:  # one square for the longest sequence
        mask = mask[:, 0, max(keys - queries, 0) : keys, :keys]
    claim(mask.shape[1:] != (1,) or keys == 1, "a mask of one column")
    shaped(mask, (batch, keys) if mask.ndim == 2 else (batch, queries, keys), "the mask")
    claim(((mask == 0) | (mask == 1)).all(), "a mask of other numbers than 0 and 1")
    return np.asarray(mask.reshape(batch, 1, -1, keys) == 1)


def masked_attention(call: OnnxCall, q: Any, k: Any, v: Any, mask: Any, bias: Any, past: Any) -> list[Any]:
    """The result, the keys and the values with the `past` ones before them, and the scores."""
    queries, new = q.shape[2], k.shape[2]
    require(q.shape[1] == k.shape[1] == v.shape[1], "the numbers of heads differ")
    require((past[0] is None) == (past[1] is None), "give both the past keys and values, or neither")
    if past[0] is not None:
        require(past[0].ndim == 4, "the past keys must have rank 4")
        for old, x in zip(past, (k, v), strict=True):
            shaped(old, (*x.shape[:2], past[0].shape[2], x.shape[3]), "the past")
        k, v = (np.concatenate(pair, 2) for pair in zip(past, (k, v), strict=True))
    keys, seen = k.shape[2], np.array(True)
    if call.flag("unidirectional"):
        claim(queries == new, "which corner a causal mask meets")
        seen = np.tri(queries, keys, keys - queries, bool)
    require(bias is None or bias.shape[2:] == (queries, keys), "attention_bias does not fit the lengths")
    if mask is not None:
        kept = _kept(mask, len(q), queries, keys)
        filtered = np.where(kept, 0, call["mask_filter_value"])
        if bias is not None:
            broadcasts_to(bias, (*q.shape[:3], keys), "attention_bias")
        bias = filtered if bias is None else bias + filtered
        call.leave_open(lambda: ~(kept & seen).any(-1).swapaxes(1, 2))  # a query that sees only padding
        call.leave_open(lambda: ~kept, 3)
    call.leave_open(lambda: ~seen, 3)
    result, scores = attend(call, q, k, v, seen, bias)
    return [result, k, v, scores]


def buffered_attention(
    call: OnnxCall, q: Any, k: Any, v: Any, mask: Any, bias: Any, *cache: Any
) -> list[Any]:
    """As `masked_attention`, with the new keys and values written into buffers of fixed length.

    `cache` is both buffers, the number of rows in use, and for each row the beam that it is read from.
    """
    *buffers, used, beams = cache
    require(
        used is not None and all(x is not None and x.ndim == 4 for x in buffers), "the cache is incomplete"
    )
    used, (batch, heads, new, _), capacity = (
        int(scalar(used, "past_sequence_length")),
        k.shape,
        buffers[0].shape[2],
    )
    require(0 <= used <= capacity - new, "the buffers have no room for the new tokens")
    fits = all(x is None or (x.ndim > 1 and x.shape[-1] == used + new) for x in (mask, bias))
    claim(fits, "a mask or bias of another length than the buffer's rows in use")
    claim(not call.wants(3) or (mask is None and bias is None), "whether qk includes the mask and the bias")
    sources = np.arange(batch)[:, None]
    if beams is not None:
        require(
            beams.ndim == 3 and beams.size == batch * capacity, "cache_indirection does not fit the buffers"
        )
        width, beams = beams.shape[1], beams.reshape(batch, capacity)[:, :used]
        require(((beams >= 0) & (beams < width)).all(), "a beam is out of range")
        claim(new == 1 or width == 1, "beams with several new tokens")
        alike = width == 1 or bias is None or (bias == bias[:1]).all()
        claim(alike, "whether attention_bias has a row for each beam or for each sequence")
        sources = sources // width * width + beams
    past, present = [], [x.copy() for x in buffers]
    for buffer, x in zip(present, (k, v), strict=True):
        shaped(buffer, (batch, heads, capacity, x.shape[3]), "the past")
        past.append(buffer[sources, :, np.arange(used)].swapaxes(1, 2))
        buffer[:, :, used : used + new] = x
    result, _, _, scores = masked_attention(call, q, k, v, mask, bias, past)
    return [result, *present, scores]


def biased_heads(call: OnnxCall, q: Any, k: Any, v: Any, bias: Any) -> list[np.ndarray]:
    """Queries, keys and values in heads, from any of the forms that MultiHeadAttention takes."""
    heads = count(call, "num_heads")
    packed = q if k is None else k
    if v is None:  # (batch, length, heads, 3 or 2, size)
        require(
            packed.ndim == 5 and packed.shape[2:4] == (heads, 2 + (k is None)), "the packing does not fit"
        )
        width = heads * packed.shape[4]
        *own, k, v = (part.reshape(*packed.shape[:2], width) for part in np.moveaxis(packed, 3, 0))
        q = own[0] if own else q
    require(k is not None and q.ndim == 3 and k.ndim == v.ndim in (3, 4), "the ranks do not fit")
    if bias is not None:
        require(bias.ndim == 1, "the bias must have rank 1")
        for_queries, for_keys, for_values = np.split(bias, [q.shape[2], 2 * q.shape[2]])
        q = plus(call, q, for_queries)
        if k.ndim == 3:
            k, v = plus(call, k, for_keys), plus(call, v, for_values)
        else:  # which a cache holds, with their biases
            claim(not for_values.any(), "whether the bias is added to values that are in heads already")
    require(k.ndim == 3 or k.shape[1] == v.shape[1] == heads, "the keys do not fit num_heads")
    return [in_heads(x, heads) for x in (q, k, v)]


def projected_heads(call: OnnxCall, x: np.ndarray, weights: np.ndarray, bias: Any) -> list[np.ndarray]:
    """Queries, keys and values in heads, from one product with their merged weights."""
    require(x.ndim == 3 and weights.ndim == 2, "the input or the weights have the wrong rank")
    sizes = call["qkv_hidden_sizes"] or (weights.shape[1] // 3,) * 3
    require(len(sizes) == 3 and min(sizes) > 0 and sum(sizes) == weights.shape[1], "the widths do not add up")
    projected = np.split(plus(call, matmul(call, x, weights), bias), np.cumsum(sizes[:2]), -1)
    return [in_heads(part, count(call, "num_heads")) for part in projected]


@contrib(
    "MultiHeadAttention",
    "query key? value? bias? key_padding_mask:int32? attention_bias? past_key? past_value? "
    "past_sequence_length:int32? cache_indirection:int32? -> output present_key? present_value? qk?",
    _ATTRIBUTES,
    Trait.MATRIX,
    controls=("key_padding_mask", "past_sequence_length", "cache_indirection"),
)
def multi_head_attention(call: OnnxCall, q: Any, k: Any, v: Any, bias: Any, *rest: Any) -> Any:
    mask, added, *past, used, beams = rest
    q, k, v = biased_heads(call, q, k, v, bias)
    if used is None and beams is None:
        return masked_attention(call, q, k, v, mask, added, past)
    claim(used is not None and past[0] is not None, "a length or beams without a shared buffer")
    return buffered_attention(call, q, k, v, mask, added, *rest[2:])


@contrib(
    "Attention",
    "input weights bias? mask_index:int32? past? attention_bias? -> output present?",
    _ATTRIBUTES | {"qkv_hidden_sizes": list[int]},
    Trait.MATRIX,
    assumes=_PLAIN,
    weights=("weights",),
    controls=("mask_index",),
)
def attention(
    call: OnnxCall, x: Any, weights: Any, bias: Any, mask: Any, past: Any, added: Any = None
) -> Any:
    require(past is None or (past.ndim == 5 and len(past) == 2), "past must hold keys and values")
    require(past is None or call.wants(1), "with past, present must be asked for")
    q, k, v = projected_heads(call, x, weights, bias)
    result, k, v, _ = masked_attention(call, q, k, v, mask, added, (None, None) if past is None else past)
    if not call.wants(1):
        return result
    shaped(v, k.shape, "with a cache, the values")
    return [result, np.stack([k, v])]


@contrib(
    "QAttention",
    "input:Q weight:R bias input_scale weight_scale mask_index:int32? input_zero_point:Q? "
    "weight_zero_point:R? past? -> output present?",
    _ATTRIBUTES,
    Trait.MATRIX,
    assumes=_PLAIN,
    controls=("mask_index",),
)
def quantised_attention(call: OnnxCall, x: Any, weights: Any, bias: Any, *rest: Any) -> Any:
    x_scale, w_scale, mask, x_zero, w_zero, past = rest
    x, weights = dequantised(x, x_scale, x_zero), dequantised(weights, w_scale, w_zero, by_column=True)
    return attention(call, call.jitter(x, float_type(call)), weights, bias, mask, past)
