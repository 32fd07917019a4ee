"""Batches whose sequences lie end to end without padding, and attention over them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ....._program.operators import Tag
from ....contract import Trait
from ..registry import OnnxCall, OpenResult, broadcasts_to, claim, require, shaped, sized
from .attention import attend, biased_heads, projected_heads
from .entry import contrib, spans
from .grouped_attention import grouped_heads, normalised, with_rotary

_PACKING = "token_offset:int32 cumulative_sequence_length:int32 attention_bias? -> output"
_CONTROLS = ("token_offset", "cumulative_sequence_length")


def _offsets(lengths: np.ndarray, longest: int) -> np.ndarray:
    """The places of all tokens in a padded batch, and then those of the padding."""
    require(((lengths >= 0) & (lengths <= longest)).all(), "a sequence's length is out of range")
    padding = np.arange(longest) >= lengths[:, None]
    return np.argsort(padding, None, kind="stable").reshape(padding.shape)


@contrib(
    "RemovePadding",
    "input sequence_token_count:int32 -> output token_offset:int32 cumulated_seq_len:int32 max_seq_len:int32",
    {},
    Trait.EXACT,
    Tag.SIZED_BY_VALUES,
    controls=("sequence_token_count",),
)
def remove_padding(call: OnnxCall, x: np.ndarray, lengths: np.ndarray) -> Any:
    require(x.ndim == 3 and lengths.shape == x.shape[:1], "there must be a length for each sequence")
    offsets, edges = _offsets(lengths, x.shape[1]), np.cumsum([0, *lengths])
    tokens = x.reshape(offsets.size, x.shape[2])[offsets.ravel()[: edges[-1]]]
    return [tokens, offsets, edges, lengths.max(initial=0, keepdims=True)]


@contrib("RestorePadding", "input token_offset:int32 -> output", {}, Trait.EXACT, controls=_CONTROLS)
def restore_padding(call: OnnxCall, x: np.ndarray, offsets: np.ndarray) -> Any:
    require(x.ndim == offsets.ndim == 2 and len(x) <= offsets.size, "token_offset does not fit the tokens")
    require(
        (np.sort(offsets, None) == np.arange(offsets.size)).all(), "token_offset must list each place once"
    )
    result = np.zeros(sized((offsets.size, x.shape[1])))
    result[offsets.ravel()[: len(x)]] = x
    return result.reshape(*offsets.shape, x.shape[1])


def _attend_each(call: OnnxCall, sequences: Iterable[tuple[Any, ...]]) -> np.ndarray:
    """The results of `attend` on each sequence's operands, end to end."""
    doubts: list[OpenResult] = []
    results = [attend(replace(call, doubts=doubts), *each)[0][0] for each in sequences if each[0].size]
    claim(results, "attention to nothing")
    call.leave_open(lambda: np.concatenate([doubt.mask()[0] for doubt in doubts if doubt.mask]))
    return np.concatenate(results)


def _packed_attention(call: OnnxCall, qkv: list[Any], offsets: Any, edges: np.ndarray, bias: Any) -> Any:
    _, heads, tokens, _ = qkv[0].shape
    sequences = spans(edges, tokens)
    fits = offsets.ndim == 2 and len(offsets) == len(sequences) and all(x.shape[2] == tokens for x in qkv)
    require(fits, "token_offset, the keys or the values do not fit the sequences")
    expected = _offsets(np.diff(edges), offsets.shape[1])
    claim((offsets == expected).ravel()[:tokens].all(), "padding that is not on the right")
    if bias is not None:
        shape = (len(offsets), heads, offsets.shape[1], offsets.shape[1])
        require(bias.shape[2:] == shape[2:], "attention_bias does not fit the lengths")
        broadcasts_to(bias, shape, "attention_bias")
        bias = np.broadcast_to(bias, shape)

    def operands(index: int, rows: slice) -> tuple[Any, ...]:
        length = rows.stop - rows.start
        own = None if bias is None else bias[None, index, :, :length, :length]
        return *(x[:, :, rows] for x in qkv), True, own

    return _attend_each(call, (operands(*each) for each in enumerate(sequences)))


@contrib(
    "PackedAttention",
    f"input weights bias {_PACKING}",
    {"num_heads": int, "scale": 0.0, "qkv_hidden_sizes": list[int]},
    Trait.MATRIX,
    weights=("weights",),
    controls=_CONTROLS,
)
def packed_attention(call: OnnxCall, x: np.ndarray, weights: np.ndarray, bias: Any, *rest: Any) -> Any:
    return _packed_attention(call, projected_heads(call, x[None], weights, bias), *rest)


@contrib(
    "PackedMultiHeadAttention",
    f"query key? value? bias? {_PACKING}",
    {"num_heads": int, "scale": 0.0, "mask_filter_value": -10000.0},
    Trait.MATRIX,
    controls=_CONTROLS,
)
def packed_multi_head_attention(call: OnnxCall, q: Any, k: Any, v: Any, bias: Any, *rest: Any) -> Any:
    require(k is v is None or np.ndim(k) == np.ndim(v) == 2, "key and value must be matrices")
    q, k, v = (x if x is None else x[None] for x in (q, k, v))
    return _packed_attention(call, biased_heads(call, q, k, v, bias), *rest)


def _pages(table: np.ndarray, length: int, cache: np.ndarray) -> np.ndarray:
    """The slot in the cache of each of a sequence's tokens."""
    blocks, within = np.divmod(np.arange(length), cache.shape[1])
    require(length <= len(table) * cache.shape[1], "block_table is too short for a sequence")
    claim(((table[blocks] >= 0) & (table[blocks] < len(cache))).all(), "a token whose page is not mapped")
    return np.asarray(table[blocks] * cache.shape[1] + within)


def _written(cache: Any, new: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """A cache as (slots, heads, size), with the new tokens in their slots. The slot -1 skips a token."""
    require(cache is not None and cache.shape[2:] == new.shape[1::2], "a cache does not fit the heads")
    rows, kept = cache.reshape(-1, *cache.shape[2:]).copy(), slots != -1
    require(((slots >= -1) & (slots < len(rows))).all(), "a slot is out of range")
    claim(len(np.unique(slots[kept])) == kept.sum(), "which of two tokens gets their one slot")
    rows[slots[kept]] = new[0].swapaxes(0, 1)[kept]
    return np.asarray(rows)


@contrib(
    "PagedAttention",
    "query key? value? key_cache:any value_cache:any? cumulative_sequence_length:int32 past_seqlens:int32 "
    "block_table:int32 cos_cache? sin_cache? slot_mapping:int32? head_sink? q_norm_weight? k_norm_weight? "
    "k_scale:float32? v_scale:float32? attention_metadata:int32? -> output key_cache_out? value_cache_out?",
    {"num_heads": int, "kv_num_heads": int, "scale": 0.0, "softcap": 0.0, "qk_norm_epsilon": 1e-6}
    | {"is_causal": 1, "local_window_size": -1, "do_rotary": 0, "rotary_interleaved": 0, "rotary_offset": 0},
    Trait.MATRIX,
    assumes=dict.fromkeys(("k_quant_type", "v_quant_type"), "NONE")
    | {"k_cache_dtype": "", "v_cache_dtype": "", "kv_cache_layout": "SEPARATE", "v_head_size": 0},
    parameters=(3, 4, 8, 9),
    weights=("cos_cache", "sin_cache"),
    controls=(*_CONTROLS, "past_seqlens", "block_table", "slot_mapping", "attention_metadata"),
)
def paged_attention(call: OnnxCall, q: Any, k: Any, v: Any, keys: Any, values: Any, *rest: Any) -> Any:
    edges, before, table, cos, sin, slots, sink, q_norm, k_norm, _, _, bounds = rest
    claim({*call.types[3:5]} <= {None, call.dtype}, "a cache of another type than the queries")
    require(
        keys.ndim == 4 and keys.size and keys.shape == np.shape(values), "the caches do not fit each other"
    )
    q, k, v = grouped_heads(call, q[None], *(x if x is None else x[None] for x in (k, v)))
    sequences, window, start = spans(edges, q.shape[2]), call["local_window_size"], call["rotary_offset"]
    fits = table.ndim == 2 and before.shape == table.shape[:1] == (len(sequences),) and before.min() >= 0
    require(fits, "past_seqlens or block_table does not fit the sequences")
    claim(window == -1 or window > 0, "a window of no keys")
    shaped(sink, q.shape[1:2], "head_sink")
    shaped(slots, q.shape[2:3], "slot_mapping")
    after = before.astype(np.int64) + np.diff(edges)
    if bounds is not None:
        longest = [np.diff(edges).max(), after.max()]
        require(
            ((bounds[:2] == 0) | (bounds[:2] >= longest)).all(), "attention_metadata's bounds are too low"
        )
    pages = [_pages(row, length, keys) for row, length in zip(table, after, strict=True)]
    positions = np.concatenate([np.arange(*ends) for ends in zip(before, after, strict=True)])
    q, k = normalised(call, q, k, q_norm, k_norm)
    turned = with_rotary(call, q[..., start:], k[..., start:], cos, sin, positions[None])
    q, k = (np.concatenate([x[..., :start], y], -1) for x, y in zip((q, k), turned, strict=True))
    if slots is None:
        slots = np.concatenate([own[first:] for own, first in zip(pages, before, strict=True)])
    caches = [_written(keys, k, slots), _written(values, v, slots)]

    def operands() -> Iterator[tuple[Any, ...]]:
        for rows, own in zip(sequences, pages, strict=True):
            behind = positions[rows, None] - np.arange(len(own))
            seen = ((behind >= 0) | (not call.flag("is_causal"))) & ((behind < window) | (window < 0))
            read = (call.jitter(cache[own].swapaxes(0, 1)[None], call.dtype) for cache in caches)
            yield q[:, :, rows], *read, seen, None, sink

    return [_attend_each(call, operands()), *(cache.reshape(keys.shape) for cache in caches)]
