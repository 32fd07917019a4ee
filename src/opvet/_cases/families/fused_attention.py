"""ONNX Runtime's attention operators, with their caches and rotary embeddings."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._program import Recipe
from ..draft import Draft
from ..form import ORDINARY, Family, Role
from .fused import parameters, runtime_form

_ROLES = {
    "queries": Role((2, 9), most=2049),
    "past": Role((2, 12), most=32769),
    "head_size": Role((2, 8), most=513),
    "heads": Role((1, 3), most=257),
    "batch": Role((2, 3), most=257),
}
_UNCACHED = {name: role for name, role in _ROLES.items() if name != "past"}
_SMALL = Recipe("uniform", 0, -0.25, 0.25)  # keeps projections and keys from growing with their width
_TURN = Recipe("uniform", 0, -1, 1)


def _extents(draft: Draft, multiple: int = 1) -> tuple[int, int, int, int, int]:
    """The batch, the heads, the new and the past tokens, and the head's size."""
    past = draft["past"] if draft.get("cache") or "past" in draft.point.aimed else 0
    batch, heads, queries = draft["batch"], draft["heads"], draft["queries"]
    draft.work = batch * heads * queries * (queries + past)
    return batch, heads, queries, past, -(-draft["head_size"] // multiple) * multiple


def _masks(draft: Draft, name: str, batch: int, heads: int, queries: int, keys: int) -> dict[str, Any]:
    args = draft.pick("scale", "unidirectional", "mask_filter_value")
    kind = draft["mask"]
    if kind == "lengths":
        args[name] = draft.given("mask", (batch,), Recipe("integers", 0, 1, keys), "int32")
    elif kind:
        shape = (batch, keys) if kind == "by key" else (batch, queries, keys)
        args[name] = draft.given("mask", shape, Recipe("mask"), "int32")
    return args | _bias(draft, batch, heads, queries, keys)


def _bias(draft: Draft, batch: int, heads: int, queries: int, keys: int) -> dict[str, Any]:
    shapes = {"whole": (batch, heads), "by head": (1, heads), "by sample": (batch, 1)}
    outer = shapes.get(draft["attention_bias"])
    return {"attention_bias": draft.given("added", (*outer, queries, keys), ORDINARY)} if outer else {}


def _pasts(draft: Draft, shape: tuple[int, ...]) -> dict[str, Any]:
    return {name: draft.given(name, shape, ORDINARY) for name in ("past_key", "past_value") if shape[2]}


def _multi_head(draft: Draft) -> None:
    batch, heads, queries, past, size = _extents(draft)
    new = queries if past or draft["unidirectional"] else queries + draft["more_keys"]
    lengths = {"query": queries, "key": new, "value": new}
    args: dict[str, Any] = {
        name: draft.operand(name, (batch, n, heads * size)) for name, n in lengths.items()
    }
    args |= parameters(draft, [3 * heads * size], "bias") | _pasts(draft, (batch, heads, past, size))
    args |= _masks(draft, "key_padding_mask", batch, heads, queries, past + new)
    draft.call_many(3 if past else 1, **args, num_heads=heads)


def _projected(draft: Draft) -> None:
    batch, heads, queries, past, size = _extents(draft)
    sizes = (heads * size, heads * size, heads * (size + (0 if past else draft["wider_values"])))
    args: dict[str, Any] = {"input": draft.operand("x", (batch, queries, draft["width"]))}
    args["weights"] = draft.parameter("w", (draft["width"], sum(sizes)), _SMALL)
    args |= parameters(draft, [sum(sizes)], "bias")
    args |= {"past": draft.given("past", (2, batch, heads, past, size), ORDINARY)} if past else {}
    args |= {"qkv_hidden_sizes": sizes} if len(set(sizes)) > 1 else {}
    args |= _masks(draft, "mask_index", batch, heads, queries, past + queries)
    draft.call_many(2 if past else 1, **args, num_heads=heads)


def _caches(draft: Draft, rows: int, width: int) -> dict[str, Any]:
    return {name: draft.parameter(name, (rows, width // 2), _TURN) for name in ("cos_cache", "sin_cache")}


def _grouped(draft: Draft) -> None:
    batch, shared, queries, past, size = _extents(draft, 16 if draft["do_rotary"] else 8)
    if past and queries > 1:  # either a step for several sequences, or a chunk of one
        batch, queries = (1, queries) if "queries" in draft.point.aimed or draft["chunk"] else (batch, 1)
    heads, total = shared * draft["queries_per_key_head"], past + queries
    widths = (
        {"query": heads + 2 * shared} if draft["packed"] else {"query": heads, "key": shared, "value": shared}
    )
    args: dict[str, Any] = {
        name: draft.operand(name, (batch, queries, n * size)) for name, n in widths.items()
    }
    args |= _pasts(
        draft, (batch, shared, total + draft["spare_rows"] if past and draft["spare_rows"] else past, size)
    )
    shorter = np.arange(batch) % (past + 1 if past else queries) * draft["ragged"]
    args["seqlens_k"] = draft.literal("last", total - 1 - shorter, "int32")
    args["total_sequence_length"] = draft.literal("total", total, "int32")
    if draft["do_rotary"]:
        args |= _caches(draft, total + 1, size) | draft.pick("do_rotary", "rotary_interleaved")
    args |= parameters(draft, [heads], "head_sink") | _bias(draft, batch, heads, queries, total)
    settings = draft.pick("scale", "softcap", "local_window_size", "smooth_softmax")
    draft.call_many(3, **args, num_heads=heads, kv_num_heads=shared, **settings)


def _rotary(draft: Draft) -> None:
    batch, heads, length, _, size = _extents(draft, 2)
    shape = (batch, heads, length, size) if draft["in_heads"] else (batch, length, heads * size)
    turned, rows = size // 4 * 2 if draft["partial"] and size > 2 else size, length + 5
    args = _caches(draft, rows, turned) | draft.pick("interleaved")
    args |= {"num_heads": heads, "rotary_embedding_dim": turned} if turned < size else {}
    if "mrope_layout" in draft.point.settings:
        sections = (turned // 2 - turned // 6 - turned // 8, turned // 6, turned // 8)
        args |= {"num_heads": heads, "mrope_section": sections, **draft.pick("mrope_layout")}
        positions = draft.indices("positions", (3, batch, length), rows)
    else:
        positions = draft.indices("positions", *(((1,), 5) if draft["offset"] else ((batch, length), rows)))
    draft.call(input=draft.operand("x", shape), position_ids=positions, **args)


def _linear(draft: Draft) -> None:
    batch, shared, length, _, size = _extents(draft)
    heads, width, rule = (
        shared * draft["queries_per_key_head"],
        size + draft["wider_values"],
        draft["update_rule"],
    )
    bound = size**-0.5  # the delta rule diverges for keys longer than 1
    args: dict[str, Any] = {
        "query": draft.operand("q", (batch, length, heads * size)),
        "key": draft.given("k", (batch, length, shared * size), Recipe("uniform", 0, -bound, bound)),
        "value": draft.operand("v", (batch, length, shared * width)),
    }
    if draft["state"]:
        args["past_state"] = draft.given("state", (batch, shared, size, width), ORDINARY)
    if "gated" in rule:
        gates = shared * (size if draft["decay_by_key"] else 1)
        args["decay"] = draft.given("decay", (batch, length, gates), Recipe("uniform", 0, -1, 0))
    if "delta" in rule:
        args["beta"] = draft.given("beta", (batch, length, shared), Recipe("uniform"))
    draft.call_many(2, **args, q_num_heads=heads, kv_num_heads=shared, **draft.pick("update_rule", "scale"))


def _causal_conv(draft: Draft) -> None:
    batch, channels, taps = draft["batch"], draft["channels"], draft["taps"]
    args: dict[str, Any] = {"input": draft.operand("x", (batch, channels, draft["length"]))}
    args |= {"weight": draft.weight("w", (channels, 1, taps)), **parameters(draft, [channels], "bias")}
    if draft["state"]:
        args["past_state"] = draft.given("state", (batch, channels, taps - 1), ORDINARY)
    draft.call_many(2, **args, **draft.pick("activation"))


_ON, _OFF = (True, False), (False, True)
_SCALE = {"scale": (None, 0.25, 1.0)}
_COMMON = _SCALE | {"cache": _OFF, "attention_bias": (None, "whole", "by head", "by sample")}
_MASKED = _COMMON | {
    "mask": (None, "by key", "lengths", "by query"),
    "unidirectional": (0, 1),
    "mask_filter_value": (None, -3e4),
}
_GROUPED = _COMMON | {
    "cache": _ON,
    "queries_per_key_head": (2, 1, 3),
    **dict.fromkeys(("packed", "chunk", "ragged", "head_sink"), _OFF),
    **dict.fromkeys(("do_rotary", "rotary_interleaved"), (0, 1)),
    "spare_rows": (0, 20),
    "local_window_size": (None, 3, 1, 64),
    "softcap": (None, 2.0),
    "smooth_softmax": (None, 1),
}
_ROTARY = {"in_heads": _OFF, "partial": _OFF, "interleaved": (0, 1)}
_LINEAR = _SCALE | {
    "update_rule": ("gated_delta", "gated", "delta", "linear"),
    "queries_per_key_head": (1, 2),
    "wider_values": (0, 3),
    "state": _ON,
    "decay_by_key": _OFF,
}
_CONV_ROLES = {"channels": Role((2, 9)), "length": Role((1, 9)), "batch": Role((1, 3))}
_CONV = {"taps": (4, 2, 3), "bias": _ON, "state": _ON, "activation": (None, "silu")}

FAMILY = Family(
    "fused_attention",
    (
        runtime_form("GroupQueryAttention", _grouped, _ROLES, _GROUPED, weight=2),
        runtime_form(
            "MultiHeadAttention", _multi_head, _ROLES, _MASKED | {"bias": _OFF, "more_keys": (0, 3)}
        ),
        runtime_form("Attention", _projected, _ROLES, _MASKED | {"width": (8, 19), "wider_values": (0, 3)}),
        runtime_form("RotaryEmbedding", _rotary, _UNCACHED, _ROTARY | {"offset": _OFF}),
        runtime_form("MRotaryEmbedding", _rotary, _UNCACHED, _ROTARY | {"mrope_layout": (0, 1)}, weight=0.2),
        runtime_form("LinearAttention", _linear, _UNCACHED, _LINEAR, weight=0.2),
        runtime_form("CausalConvWithState", _causal_conv, _CONV_ROLES, _CONV, weight=0.2),
    ),
)
