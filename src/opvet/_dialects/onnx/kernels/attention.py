"""Attention and rotary embeddings."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...contract import Trait
from .choices import tolerate
from .indexing import in_range
from .registry import OnnxCall, broadcasts_to, claim, kernel, largest, require, shaped, sized


def in_heads(x: np.ndarray, heads: int | None) -> np.ndarray:
    """(batch, heads, length, size), from that or from (batch, length, heads · size)."""
    if x.ndim == 4:
        claim(heads in (None, 0, x.shape[1]), "a number of heads that is not the tensor's")
        return x
    require(x.ndim == 3 and heads and heads > 0 and x.shape[2] % heads == 0, "the heads do not fit the input")
    assert heads
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def _like(y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Heads back in the layout that `x` came in."""
    return y if x.ndim == 4 else y.swapaxes(1, 2).reshape(*x.shape[:2], y.shape[1] * y.shape[3])


def _bias(call: OnnxCall, shape: tuple[int, ...], mask: Any, past: int, valid: Any) -> np.ndarray:
    """What is added to the scores: −∞ for a key that a query may not see."""
    batch, _, queries, keys = shape
    bias = np.zeros((), np.float32)
    if mask is not None:
        claim(mask.dtype == bool or call.types[3] == call.dtype, "a mask of another type than the queries")
        require(mask.ndim, "attn_mask is a scalar")
        bias = np.where(mask, 0, np.float32(-np.inf)) if mask.dtype == bool else mask
        short = keys - mask.shape[-1]
        if short > 0:
            claim(call.version >= 24 and mask.shape[-1] != 1, "whether a short mask is padded or broadcast")
            bias = np.pad(bias, [(0, 0)] * (mask.ndim - 1) + [(0, short)], constant_values=-np.inf)
        broadcasts_to(bias, shape, "attn_mask")
    key, seen, offset = np.arange(keys), np.array(True), past
    if valid is not None:
        shaped(valid, (batch,), "nonpad_kv_seqlen")
        require(((valid >= 0) & (valid <= keys)).all(), "nonpad_kv_seqlen is out of range")
        seen, offset = key < valid.reshape(-1, 1, 1, 1), valid.reshape(-1, 1, 1, 1) - queries
    ahead = key - (np.arange(queries)[:, None] + offset)
    left, right = (call.attributes.get(f"{side}_window_size", -1) for side in ("left", "right"))
    require(min(left, right) >= -1, "a window size is below -1")
    for bounded, distance, bound in (
        (call.flag("is_causal"), ahead, 0),
        (right >= 0, ahead, right),
        (left >= 0, -ahead, left),
    ):
        seen = seen & (distance <= bound) if bounded else seen
    return np.where(seen, bias, -np.inf)


@kernel("Attention", Trait.MATRIX)
def attention(
    call: OnnxCall,
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    past_key: Any,
    past_value: Any,
    valid: Any = None,
) -> Any:
    require(query.ndim == key.ndim == value.ndim, "Q, K and V differ in rank")
    q = in_heads(query, call["q_num_heads"])
    k, v = in_heads(key, call["kv_num_heads"]), in_heads(value, call["kv_num_heads"])
    batch, heads, queries, size = q.shape
    shaped(k, (batch, *v.shape[1:3], size), "K")
    require(len(v) == batch and k.shape[1] and heads % k.shape[1] == 0, "V or the heads do not fit Q")
    require((past_key is None) == (past_value is None), "give both past_key and past_value, or neither")
    require(call.wants(1) == call.wants(2), "ask for both present_key and present_value, or neither")
    require(valid is None or (past_key is None and not call.wants(1)), "nonpad_kv_seqlen excludes a cache")
    past = 0
    if past_key is not None:
        require(past_key.ndim == 4, "past_key must have rank 4")
        past = past_key.shape[2]
        claim(not call["is_causal"] or queries == k.shape[2], "which corner a causal mask over a cache meets")
        shaped(past_key, (*k.shape[:2], past, size), "past_key")
        shaped(past_value, (*v.shape[:2], past, v.shape[3]), "past_value")
        k, v = np.concatenate([past_key, k], 2), np.concatenate([past_value, v], 2)
    claim(size and k.shape[2], "attention to nothing")
    scale, cap = call.attributes.get("scale", 1 / math.sqrt(size)), call["softcap"]
    claim(scale > 0 and cap >= 0, "a scale that is not positive, or a negative softcap")
    mode = call.choice("qk_matmul_output_mode", 0, 1, 2, 3)
    bias = _bias(call, sized((batch, heads, queries, k.shape[2])), mask, past, valid)
    call.sums(max(size, k.shape[2]))
    keys, values = (np.repeat(x, heads // k.shape[1], 1) for x in (k, v))

    def weights_of(scores: np.ndarray) -> np.ndarray:
        scores = call.computed_in(scores, call.named_type("softmax_precision"))
        peak = scores.max(-1, keepdims=True)
        powers = np.exp(scores - peak)
        weights = np.where(np.isneginf(peak), 0, powers / powers.sum(-1, keepdims=True))
        return call.computed_in(weights, call.named_type("softmax_precision"))

    def capped(scores: np.ndarray) -> np.ndarray:
        return cap * call.jitter(np.tanh(scores / cap), "float32", 4) if cap else scores

    raw = call.computed_in(q @ keys.swapaxes(-1, -2) * scale, "float32")  # the type of the scale and its root
    stages = [raw, capped(raw)]
    stages.append(stages[1] + bias)
    stages.append(weights_of(stages[2]))

    def unseeing() -> np.ndarray:
        return np.asarray(np.isneginf(np.broadcast_to(bias, raw.shape)).all(-1, keepdims=True))

    def unsettled() -> np.ndarray:
        """The rows that are not finite."""
        lost = ~(
            np.isfinite(keys).all((2, 3), keepdims=True) & np.isfinite(values).all((2, 3), keepdims=True)
        )
        overflows = (np.abs(raw) / min(scale, 1) > largest(call.dtype)).any(-1, keepdims=True)
        infinite = (np.abs(stages[2].max(-1, keepdims=True)) >= largest(call.dtype)) & ~unseeing()
        return np.asarray(lost | overflows | infinite | np.isinf(q).any(-1, keepdims=True))

    y = stages[3] @ values
    call.leave_open(lambda: _like(np.broadcast_to(unsettled(), y.shape), query))
    if call.version < 25:  # a row that sees no key was NaN before an erratum made it 0
        tolerate(call, lambda: _like(np.broadcast_to(unseeing(), y.shape), query), np.isnan)
        tolerate(call, unseeing, np.isnan, 3)
    # Releases of the specification differ on whether the mask or the cap comes first.
    call.leave_open(lambda: unsettled() | (mode in (1, 2)) & ((bias != 0) | bool(cap)), 3)
    if cap:
        call.allow(lambda: [_like(weights_of(capped(raw + bias)) @ values, query)])
        call.allow(lambda: [stages[1], weights_of(capped(raw + bias))], 3)
    return [_like(y, query), k, v, stages[mode]]


@kernel("RotaryEmbedding")
def rotary_embedding(call: OnnxCall, x: np.ndarray, cos: np.ndarray, sin: np.ndarray, positions: Any) -> Any:
    heads = in_heads(x, call["num_heads"])
    batch, _, length, size = heads.shape
    turned = call["rotary_embedding_dim"] or size
    require(0 < turned <= size and turned % 2 == 0, "the rotated part must be even, and fit the head")
    shaped(sin, cos.shape, "sin_cache")
    if positions is not None:
        shaped(positions, (batch, length), "position_ids")
        require(cos.ndim == 2 and (positions >= 0).all(), "positions must index caches of rank 2")
        cos, sin = (cache[in_range(positions, len(cache))] for cache in (cos, sin))
    shaped(cos, (batch, length, turned // 2), "cos_cache")
    cos, sin = cos[:, None], sin[:, None]
    pairs = np.arange(turned)
    first, second = pairs.reshape(-1, 2).T if call.flag("interleaved") else pairs.reshape(2, -1)
    result = heads.copy()
    result[..., first] = cos * heads[..., first] - sin * heads[..., second]
    result[..., second] = sin * heads[..., first] + cos * heads[..., second]
    return _like(result, x)
