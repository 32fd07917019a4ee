"""Scaled dot-product attention."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from ..._program import Recipe, Ref
from ..draft import Draft
from ..form import BATCH, FILTERED, MAGNITUDES, ORDINARY, Data, Family, Form, Role, Seldom

_ROLES = {
    "keys": Role((2, 12)),
    "queries": Role((2, 9)),
    "head_size": Role((4, 8), most=2049),
    "heads": Role((2, 3)),
    "batch": BATCH,
}
# Each of these has kernels of its own, and so is a form with its share of the operator's weight.
_MASKS: tuple[tuple[str, tuple[str | None, ...], float], ...] = (
    ("", (None,), 0.3),
    ("causal", ("causal",), 0.3),
    ("masked", ("bool", "float", "bool by key", "float by head", "float by key", "masked"), 0.4),
)
_ATTRIBUTES: dict[str, tuple[Any, ...]] = {
    "scale": (None, 1.0, 0.25, 2.0),
    "queries_per_key_head": (1, 2, 4),
    "aligned_heads": (False, True),  # fused kernels take only head sizes that are multiples of 8
    "square": Seldom((False, True)),
    "wider_values": Seldom((0, 8, 3)),
}
# Scores that are large are ill-conditioned, and a query that may see no key has no specified result.
_DATA = Data(avoid=FILTERED.avoid | MAGNITUDES, sums=True)


def _mask(draft: Draft, shape: tuple[int, int, int, int]) -> Ref | None:
    kind = draft["mask"]
    if kind in (None, "causal"):
        return None
    batch, _, queries, keys = shape
    by = {"key": (batch, 1, 1, keys), "head": shape}.get(kind.split()[-1], (queries, keys))
    if not draft.aten and by[-2] != queries:
        by = (batch, 1, queries, keys)
    if kind.startswith("float"):
        return draft.given("mask", by, ORDINARY)
    if kind == "masked":
        return draft.given("mask", by, Recipe("mask", 0, float("-inf"), 0))
    return draft.given("mask", by, Recipe("mask"), "bool")


def _attention(draft: Draft) -> None:
    batch, heads, queries, keys, size = (
        draft[role] for role in ("batch", "heads", "queries", "keys", "head_size")
    )
    aimed = draft.point.aimed
    if draft["aligned_heads"] and "head_size" not in aimed:
        size = 8 * (1 + size % 2)
    if draft["square"] and max(queries, keys) < 600 and not {"queries", "keys"} <= set(aimed):
        queries = keys = queries if "queries" in aimed else keys
    query_heads = heads * draft["queries_per_key_head"]
    draft.work = batch * query_heads * queries * keys
    query = draft.operand("q", (batch, query_heads, queries, size))
    key = draft.operand("k", (batch, heads, keys, size))
    value = draft.operand("v", (batch, heads, keys, size + draft["wider_values"]))
    mask = _mask(draft, (batch, query_heads, queries, keys))
    causal = draft["mask"] == "causal"
    if draft.aten:
        flags = {"is_causal": causal, "enable_gqa": query_heads != heads}
        draft.call(query=query, key=key, value=value, attn_mask=mask, **flags, **draft.pick("scale"))
    else:
        masks = {"attn_mask": mask} if mask else {}
        draft.call(Q=query, K=key, V=value, **masks, is_causal=int(causal), **draft.pick("scale", "softcap"))


def _forms() -> Iterator[Form]:
    for name, masks, share in _MASKS:
        attributes = {"mask": masks, **_ATTRIBUTES}
        form = partial(Form, write=_attention, roles=_ROLES, data=_DATA, operands=3, name=name)
        yield form("aten.scaled_dot_product_attention", attributes=attributes, weight=24 * share)
        yield form("Attention", attributes=attributes | {"softcap": (None, 2.0)}, weight=3 * share, opset=23)


FAMILY = Family("attention", tuple(_forms()), ("sdpa",), usual_views=("permuted",), backward_kernels=True)
