"""Attention whose query heads share keys, over a cache with a length for each sequence."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ....choices import Picker, one_of
from ....contract import Trait
from ..attention import in_heads
from ..choices import Seen, as_result, choose
from ..registry import OnnxCall, claim, require, scalar, shaped, sized
from .attention import attend
from .entry import contrib, count, inner
from .rotary import angles, rotated

_ATTRIBUTES = {"num_heads": int, "kv_num_heads": int, "scale": 0.0, "do_rotary": 0, "rotary_interleaved": 0}
_RESULTS = "output present_key? present_value?"


def grouped_heads(call: OnnxCall, q: np.ndarray, k: Any, v: Any) -> list[np.ndarray]:
    heads, shared = count(call, "num_heads"), count(call, "kv_num_heads")
    require(q.ndim == 3 and (k is None) == (v is None), "query must have rank 3, and key come with value")
    if k is None:
        return np.split(in_heads(q, heads + 2 * shared), [heads, heads + shared], 1)
    require(k.ndim == 3 and k.shape == v.shape and len(k) == len(q), "key and value do not fit query")
    claim(k.shape[1] == q.shape[1], "keys of another length than the queries")
    return [in_heads(q, heads), in_heads(k, shared), in_heads(v, shared)]


def normalised(call: OnnxCall, q: Any, k: Any, q_norm: Any, k_norm: Any) -> list[Any]:
    """Queries and keys after the RMS normalisation of each head, if there are weights for it."""
    require((q_norm is None) == (k_norm is None), "give both q_norm_weight and k_norm_weight, or neither")
    if q_norm is None:
        return [q, k]
    return [
        inner(call, "RMSNormalization", x, weight, epsilon=call[name] or call["qk_norm_epsilon"])
        for x, weight, name in ((q, q_norm, "q_norm_epsilon"), (k, k_norm, "k_norm_epsilon"))
    ]


def with_rotary(call: OnnxCall, q: Any, k: Any, cos: Any, sin: Any, positions: np.ndarray) -> list[Any]:
    if not call.flag("do_rotary"):
        return [q, k]
    turns = angles(cos, sin, positions)
    return [rotated(call, x, turns[0], turns[1], call.flag("rotary_interleaved")) for x in (q, k)]


def unspecified(call: OnnxCall, output: int, values: np.ndarray, mask: np.ndarray) -> None:
    """Whatever a result holds in these places is right, and what reads them cannot be checked."""

    def make(picker: Picker, seen: Seen) -> dict[int, np.ndarray]:
        given = seen[output] if call.wants(output) else None
        if given is None:
            return {}
        own = as_result(values, call.dtype)
        return {output: one_of(picker, own, [np.where(mask, given, own)], given)}

    choose(call, make)
    call.leave_open(lambda: mask, output)


def _first_held(call: OnnxCall, tokens: Any, capacity: int) -> Any:
    """The position in the first row of a cache. A windowed one drops its oldest rows in strides."""
    if not call["sliding_window_cache"]:
        return np.zeros_like(tokens)
    stride = capacity - call["local_window_size"] + 1
    require(0 < stride <= capacity, "a windowed cache must hold local_window_size rows")
    return np.maximum(-((capacity - tokens) // stride), 0) * stride


def _cached(
    call: OnnxCall, output: int, new: np.ndarray, past: Any, before: Any, after: Any, total: int
) -> tuple[np.ndarray, np.ndarray]:
    """Keys or values at their positions, and the cache that is handed on.

    Each sequence has `before` tokens before this call and `after` after it.
    """
    batch, heads, length, size = new.shape
    past = np.zeros((batch, heads, 0, size)) if past is None else past
    require(past.ndim == 4, "the past keys and values must have rank 4")
    shaped(past, (batch, heads, past.shape[2], size), "the past")
    capacity = past.shape[2] if call["sliding_window_cache"] else max(past.shape[2], total)
    old, first = _first_held(call, before, capacity), _first_held(call, after, capacity)
    require((before - old <= past.shape[2]).all(), "the past is shorter than the lengths say")
    whole = np.zeros(sized((batch, heads, total + length + capacity, size)))
    for index, (start, end) in enumerate(zip(old, before, strict=True)):
        whole[index, :, start:end] = past[index, :, : end - start]
        whole[index, :, end : end + length] = new[index]
    present = np.stack([rows[:, start : start + capacity] for rows, start in zip(whole, first, strict=True)])
    unused = np.arange(capacity)[:, None] >= (after - first).reshape(-1, 1, 1, 1)
    unspecified(call, output, present, unused)
    used = np.arange(total)[:, None] < after.reshape(-1, 1, 1, 1)
    return np.where(used, whole[:, :, :total], 0), present


def _lengths(
    call: OnnxCall, q: np.ndarray, after: Any, total: Any, valid: Any = None
) -> tuple[Any, Any, int]:
    """How many tokens each sequence has before and after the call, and a bound on them."""
    batch, length, total = len(q), q.shape[2], int(scalar(total, "total_sequence_length"))
    require(after.size == batch, "there must be a length for each sequence")
    after = after.reshape(batch).astype(np.int64)
    require(total >= length and ((after > 0) & (after <= total)).all(), "a length is out of range")
    if valid is not None:
        shaped(valid, (batch,), "query_seqlens")
        require(((valid >= 0) & (valid <= np.minimum(length, after))).all(), "query_seqlens is out of range")
    elif total > length:
        require(batch == 1 or length == 1, "after a past, only a batch of one may have several tokens")
        require((after >= length).all(), "a sequence is shorter than its new tokens")
    before = after - (np.minimum(length, after) if valid is None else valid)
    return before, after, total


def _padded(call: OnnxCall, result: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """A result in which only the first `valid` tokens of each sequence count."""
    unspecified(call, 0, result, (np.arange(result.shape[1]) >= valid[:, None])[..., None])
    return result


def _causal(before: np.ndarray, after: np.ndarray, length: int, total: int) -> tuple[Any, Any]:
    """How far each key lies behind each query, and which keys exist."""
    keys = np.arange(total)
    behind = before.reshape(-1, 1, 1, 1) + np.arange(length)[:, None] - keys
    return behind, keys < after.reshape(-1, 1, 1, 1)


def _follows(args: Mapping[str, Any]) -> dict[str, Any]:
    (batch, length, width), heads, shared = args["query"].shape, args["num_heads"], args["kv_num_heads"]
    size = width // (heads if args.get("key") else heads + 2 * shared)
    past = args["past_key"].shape[2] if args.get("past_key") else 0
    found: dict[str, Any] = {
        **dict.fromkeys(("key", "value"), (batch, length, shared * size)),
        "past_key": (batch, shared, None, size),
        "past_value": (batch, shared, past, size),
        "position_ids": (batch, length),
        "seqlens_k": (batch,),
        "head_sink": (heads,),
    }
    total = int(args["total_sequence_length"].values.flat[0])
    if total != past + length and not length <= total <= past and not args.get("sliding_window_cache"):
        found["total_sequence_length"] = np.full(args["total_sequence_length"].shape, past + length)
        found["seqlens_k"] = np.full(batch, past + length - 1)
    return found


@contrib(
    "GroupQueryAttention",
    "query key? value? past_key:any? past_value:any? seqlens_k:int32 total_sequence_length:int32 cos_cache? "
    "sin_cache? position_ids:int64? attention_bias? head_sink? k_scale:float32? v_scale:float32? "
    f"q_norm_weight? k_norm_weight? query_seqlens:int32? -> {_RESULTS}",
    _ATTRIBUTES
    | {"causal": 1, "local_window_size": -1, "sliding_window_cache": 0, "softcap": 0.0, "smooth_softmax": -1}
    | {"qk_norm_epsilon": 1e-6, "q_norm_epsilon": float, "k_norm_epsilon": float},
    Trait.MATRIX,
    assumes={"qk_output": 0, "k_quant_type": "NONE", "v_quant_type": "NONE", "kv_cache_bit_width": 0},
    parameters=(3, 4, 7, 8),
    roles={"queries": "query.shape[1]", "batch": "query.shape[0]", "past": "past_key.shape[2]"},
    weights=("cos_cache", "sin_cache"),
    controls=("seqlens_k", "total_sequence_length", "query_seqlens"),
    indices=("position_ids", "seqlens_k", "total_sequence_length", "query_seqlens"),
    follows=_follows,
)
def group_query_attention(call: OnnxCall, q: Any, k: Any, v: Any, *rest: Any) -> Any:
    past_key, past_value, last, total, cos, sin, positions, bias, sink, _, _, q_norm, k_norm, valid = rest
    claim({*call.types[3:5]} <= {None, call.dtype}, "a cache of another type than the queries")
    require(np.shape(past_key) == np.shape(past_value), "the past keys and values differ in shape")
    q, k, v = grouped_heads(call, q, k, v)
    batch, heads, length, _ = q.shape
    before, after, total = _lengths(call, q, last + 1, total, valid)
    held = 0 if past_key is None or past_key.ndim != 4 else past_key.shape[2]
    grows = valid is None and not call["sliding_window_cache"] and total > held
    require(
        not grows or total == held + length, "total_sequence_length is not the past's and the new tokens'"
    )
    q, k = normalised(call, q, k, q_norm, k_norm)
    shaped(positions, (batch, length), "position_ids")
    if positions is None:
        positions = before[:, None] + np.arange(length)
    elif total == length and valid is None and positions.size:  # a first prompt
        positions = np.broadcast_to(positions[0, 0] + np.arange(length), positions.shape)
    q, k = with_rotary(call, q, k, cos, sin, positions)
    k, present_key = _cached(call, 1, k, past_key, before, after, total)
    v, present_value = _cached(call, 2, v, past_value, before, after, total)
    behind, seen = _causal(before, after, length, total)
    window = call["local_window_size"]
    require(window == -1 or call.flag("causal"), "a window needs a causal mask")
    claim(window == -1 or window > 0, "a window of no keys")
    if call.flag("causal"):
        seen = seen & (behind >= 0) & (behind < (window if window > 0 else total + length))
    require(bias is None or bias.shape[2:] == (length, total), "attention_bias does not fit the lengths")
    shaped(sink, (heads,), "head_sink")
    sink = np.zeros(heads) if sink is None and call["smooth_softmax"] == 1 else sink
    k, v = call.jitter(k, call.dtype), call.jitter(v, call.dtype)  # the past is handed on exactly
    return [
        _padded(call, attend(call, q, k, v, seen, bias, sink)[0], after - before),
        present_key,
        present_value,
    ]


@contrib(
    "SparseAttention",
    "query key? value? past_key past_value block_row_indices:int32 block_col_indices:int32 "
    f"total_sequence_length:int32 key_total_sequence_lengths:int32 cos_cache? sin_cache? -> {_RESULTS}",
    _ATTRIBUTES | {"sparse_block_size": int},
    Trait.MATRIX,
    parameters=(9, 10),
    indices=("block_row_indices", "block_col_indices", "total_sequence_length", "key_total_sequence_lengths"),
)
def sparse_attention(call: OnnxCall, q: Any, k: Any, v: Any, *rest: Any) -> Any:
    past_key, past_value, starts, columns, total, after, cos, sin = rest
    q, k, v = grouped_heads(call, q, k, v)
    heads, length, block = q.shape[1], q.shape[2], count(call, "sparse_block_size")
    before, after, total = _lengths(call, q, after, total)
    fits = starts.ndim == columns.ndim == 2 and 0 < len(starts) == len(columns) and not heads % len(starts)
    require(fits and total <= (starts.shape[1] - 1) * block, "the layouts do not fit the heads and lengths")
    layouts = np.zeros((len(starts), *[starts.shape[1] - 1] * 2), bool)
    for layout, row in np.ndindex(layouts.shape[:2]):
        layouts[layout, row, columns[layout, starts[layout, row] : starts[layout, row + 1]]] = True
    positions = before[:, None] + np.arange(length)
    q, k = with_rotary(call, q, k, cos, sin, positions)
    k, present_key = _cached(call, 1, k, past_key, before, after, total)
    v, present_value = _cached(call, 2, v, past_value, before, after, total)
    behind, seen = _causal(before, after, length, total)
    chosen = layouts[np.arange(heads) % len(layouts)][:, positions // block][..., np.arange(total) // block]
    seen = seen & (behind >= 0) & chosen.swapaxes(0, 1)
    return [_padded(call, attend(call, q, k, v, seen, None)[0], after - before), present_key, present_value]
