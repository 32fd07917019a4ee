"""Matrix products."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..._program import Ref, Symbol
from ..draft import Draft
from ..form import BATCH, FLOATS, SUMMED, Family, Form, Role

_PRODUCT = {"k": Role((2, 17), least=0), "n": Role((2, 9), least=0), "m": Role((2, 9), least=0)}
_BATCHED = {**_PRODUCT, "batch": BATCH}
_DTYPES = (*FLOATS, "int64", "int32")
_HALVES = ("float16", "bfloat16")
_SCALES = {"alpha": (None, 2, -1, 0.5, 0), "beta": (None, 0, 2, -1, 0.5)}
_ADDENDS = {"addend": ("row", "full", "column", "scalar", "one")}
_BATCHING = {
    "batching": ("none", "both", "left", "right", "two axes", "crossed", "vector left", "vector right")
}
_EQUATIONS = (
    *("bmk,bkn->bmn", "mk,nk->mn", "bmk,bnk->bnm", "...mk,...kn->...mn", "km,kn", "bmk,kn->nbm"),
    *("mbk,nbk->bmn", "bmk,bmk->b", "bmk->kb", "m,n->nm", "bkk->bk", "kk", "bmk,kn,bn->m", "nk,km"),
)


def _batch(draft: Draft) -> tuple[int, ...]:
    return (draft["batch"],) if "batch" in draft.point.settings else ()


def _factors(draft: Draft) -> tuple[Ref, Ref]:
    m, k, n, batch = draft["m"], draft["k"], draft["n"], _batch(draft)
    return draft.operand("a", (*batch, m, k)), draft.weight("b", (*batch, k, n))


def _addend(draft: Draft, batch: tuple[int, ...] = ()) -> Ref:
    m, n = draft["m"], draft["n"]
    shapes = {"row": (n,), "full": (*batch, m, n), "column": (m, 1), "scalar": (), "one": (1, 1)}
    return draft.weight("c", shapes[draft.get("addend", "full")])


def _scales(draft: Draft) -> dict[str, Any]:
    scales = draft.pick("alpha", "beta")
    whole = {name: scale for name, scale in scales.items() if scale == int(scale)}
    chosen = whole if draft.dtype.startswith("int") else scales
    return chosen if draft.aten else {name: float(scale) for name, scale in chosen.items()}


def _out_dtype(draft: Draft) -> dict[str, Symbol]:
    return {"out_dtype": Symbol("dtype", "float32")} if draft.op.endswith(".dtype") else {}


def _mm(draft: Draft) -> None:
    a, b = _factors(draft)
    draft.call(self=a, mat2=b, **_out_dtype(draft))


def _addmm(draft: Draft) -> None:
    a, b = _factors(draft)
    factors = {"batch1": a, "batch2": b} if _batch(draft) else {"mat1": a, "mat2": b}
    addend = _addend(draft, _batch(draft) if "baddbmm" in draft.op else ())
    draft.call(self=addend, **factors, **_out_dtype(draft), **_scales(draft))


def _matmul(draft: Draft) -> None:
    m, k, n, batch = draft["m"], draft["k"], draft["n"], draft["batch"]
    batching = draft["batching"]
    aimed = draft.point.aimed
    if ("batch" in aimed and batching == "none") or (
        batching.startswith("vector") and {"m", "n"} & set(aimed)
    ):
        batching = "both"
    left, right = {
        "none": ((m, k), (k, n)),
        "both": ((batch, m, k), (batch, k, n)),
        "left": ((batch, m, k), (k, n)),
        "right": ((m, k), (batch, k, n)),
        "two axes": ((batch, 2, m, k), (batch, 2, k, n)),
        "crossed": ((batch, 1, m, k), (1, 3, k, n)),
        "vector left": ((k,), (batch, k, n)),
        "vector right": ((batch, m, k), (k,)),
    }[batching]
    a, b = draft.operand("a", left), draft.weight("b", right)
    draft.call(**{"self": a, "other": b} if draft.aten else {"A": a, "B": b})


def _linear(draft: Draft) -> None:
    m, k, n, batch = draft["m"], draft["k"], draft["n"], draft["batch"]
    rank = 3 if {"m", "batch"} & set(draft.point.aimed) and draft["rank"] < 3 else draft["rank"]
    x = draft.operand("x", ((k,), (m, k), (batch, m, k), (batch, 2, m, k))[rank - 1])
    weight = draft.weight("w", (n, k))
    draft.call(input=x, weight=weight, bias=draft.parameter("b", (n,)) if draft["bias"] else None)


def _gemm(draft: Draft) -> None:
    m, k, n = draft["m"], draft["k"], draft["n"]
    args = {
        "A": draft.operand("a", (k, m) if draft["transA"] else (m, k)),
        "B": draft.weight("b", (n, k) if draft["transB"] else (k, n)),
    }
    if draft["addend"]:
        args["C"] = _addend(draft)
    draft.call(**args, **draft.pick("transA", "transB"), **_scales(draft))


def _mv(draft: Draft) -> None:
    matrix, vector = draft.operand("a", (draft["m"], draft["k"])), draft.operand("v", (draft["k"],))
    if draft.op == "aten.mv":
        draft.call(self=matrix, vec=vector)
    else:
        draft.call(self=draft.operand("c", (draft["m"],)), mat=matrix, vec=vector, **_scales(draft))


def _dot(draft: Draft) -> None:
    draft.call(self=draft.operand("a", (draft["k"],)), tensor=draft.operand("b", (draft["k"],)))


def _outer(draft: Draft) -> None:
    draft.call(self=draft.operand("a", (draft["m"],)), vec2=draft.operand("b", (draft["n"],)))


def _einsum(draft: Draft) -> None:
    equation = draft["equation"]
    terms = equation.replace("...", "b").split("->")[0].split(",")
    shapes = ([draft["batch" if letter == "b" else letter] for letter in term] for term in terms)
    operands = tuple(draft.operand("x", shape) for shape in shapes)
    draft.call(**{"tensors" if draft.aten else "Inputs": operands}, equation=equation)


def _form(
    op: str,
    write: Callable[[Draft], None],
    roles: Mapping[str, Role],
    weight: float,
    attributes: Mapping[str, Sequence[Any]] | None = None,
) -> Form:
    dtypes = _HALVES if op.endswith(".dtype") else _DTYPES
    return Form(op, write, roles, attributes or {}, dtypes, SUMMED, weight, 3 if "add" in op else 2)


def _only(*names: str) -> dict[str, Role]:
    return {name: _PRODUCT[name] for name in names}


_GEMM = {"transB": (None, 1), "transA": (None, 1), "addend": (*_ADDENDS["addend"], None), **_SCALES}

FAMILY = Family(
    "matrix",
    (
        _form("aten.mm", _mm, _PRODUCT, 16),
        _form("aten.bmm", _mm, _BATCHED, 12),
        _form("aten.linear", _linear, _BATCHED, 16, {"bias": (True, False), "rank": (2, 3, 4, 1)}),
        _form("aten.matmul", _matmul, _BATCHED, 12, _BATCHING),
        _form("aten.addmm", _addmm, _PRODUCT, 10, _SCALES | _ADDENDS),
        _form("aten.baddbmm", _addmm, _BATCHED, 5, _SCALES | _ADDENDS),
        _form("aten.addbmm", _addmm, _BATCHED, 1, _SCALES | _ADDENDS),
        _form("aten.mm.dtype", _mm, _PRODUCT, 2),
        _form("aten.bmm.dtype", _mm, _BATCHED, 2),
        _form("aten.addmm.dtype", _addmm, _PRODUCT, 1, _SCALES),
        _form("aten.baddbmm.dtype", _addmm, _BATCHED, 1, _SCALES),
        _form("aten.mv", _mv, _only("k", "m"), 2),
        _form("aten.addmv", _mv, _only("k", "m"), 1, _SCALES),
        _form("aten.dot", _dot, _only("k"), 1.5),
        _form("aten.outer", _outer, _only("n", "m"), 1),
        _form("aten.einsum", _einsum, _BATCHED, 2, {"equation": _EQUATIONS}),
        _form("MatMul", _matmul, _BATCHED, 14, _BATCHING),
        _form("Gemm", _gemm, _PRODUCT, 9, _GEMM),
        _form("Einsum", _einsum, _BATCHED, 3, {"equation": _EQUATIONS}),
    ),
    ("matmul",),
    usual_views=("transposed",),
)
