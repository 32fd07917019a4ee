"""Matrix products."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ...._program.operators import Tag
from ... import named_extents
from ...contract import Trait
from .choices import not_finite, tolerate, tolerate_overflow
from .registry import OnnxCall, broadcast, broadcasts_to, claim, kernel, largest, require, sized

PRODUCT = Trait.SUMS | Trait.MATRIX


def exactly(product: Callable[..., np.ndarray], a: np.ndarray, b: np.ndarray, terms: int) -> np.ndarray:
    """A sum of products. Integers go through BLAS where float64 holds every partial sum."""
    if a.dtype.kind == "f" or not (a.size and b.size):
        return product(a, b)
    bound = math.prod(max(-int(x.min()), int(x.max())) for x in (a, b)) * terms
    if bound >= 2**53:
        return product(a, b)
    return np.asarray(product(a.astype(np.float64), b.astype(np.float64))).astype(np.int64).astype(a.dtype)


def _stacked_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.ndim > 2 and b.ndim == 2 and a.size:
        return (a.reshape(-1, a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[1])
    return np.asarray(a @ b)


@kernel("MatMul", PRODUCT, Tag.MATRIX_PRODUCT | Tag.WRAPS, roles=named_extents.batched_product("A", "B"))
def matmul(call: OnnxCall, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    require(a.ndim and b.ndim, "an operand is a scalar")
    terms = a.shape[-1]
    require(terms == b.shape[-min(b.ndim, 2)], f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    sized(broadcast(a.shape[:-2], b.shape[:-2]) + a.shape[-2:-1] + b.shape[1:][-1:])
    call.sums(terms)
    return exactly(_stacked_product, a, b, terms)


def _finite_size(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), np.abs(values), 0)


@kernel(
    "Gemm",
    PRODUCT,
    Tag.MATRIX_PRODUCT | Tag.WRAPS,
    bias="C",
    roles={"K": "A.shape[1 - transA]", "M": "A.shape[transA]", "N": "B.shape[1 - transB]"},
)
def gemm(call: OnnxCall, a: np.ndarray, b: np.ndarray, c: Any) -> Any:
    require(b.ndim == 2 and (a.ndim == 2 or (a.ndim and call.version >= 29)), "the operands must be matrices")
    alpha, beta = call["alpha"], call["beta"]
    if not call.floats:
        claim(alpha.is_integer() and beta.is_integer(), "how integers are scaled by a fraction")
        alpha, beta = (np.asarray(int(factor)).astype(a.dtype) for factor in (alpha, beta))
    a = a.swapaxes(-1, -2) if call.flag("transA") and a.ndim > 1 else a
    b = b.T if call.flag("transB") else b
    product = matmul(call, a, b)
    if c is not None:
        broadcasts_to(c, product.shape, "C")
    added = 0 if c is None or beta == 0 else beta * c
    result = alpha * product if c is None or beta == 0 else alpha * product + added
    if call.floats:  # alpha may be applied last, and BLAS does not read an operand whose factor is 0
        tolerate(call, lambda: _finite_size(a) @ _finite_size(b) > largest(call.dtype))
        if alpha == 0:
            call.allow(lambda: [np.zeros_like(product) + added])
        if c is not None and beta == 0 and call.version < 29:
            call.allow(lambda: [result + 0 * c])
    return result


@kernel("Einsum", PRODUCT | Trait.STAGED, Tag.WRAPS)
def einsum(call: OnnxCall, *operands: np.ndarray) -> Any:
    equation = call["equation"].replace(" ", "")
    left, arrow, right = equation.partition("->")
    terms = left.split(",")
    well_formed = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term) for term in (*terms, right))
    require(well_formed and len(terms) == len(operands), "the equation does not fit the operands")
    extents: dict[str, int] = {}
    batches = []
    for term, operand in zip(terms, operands, strict=True):
        head, dots, tail = term.partition("...")
        spare = operand.ndim - len(head + tail)
        require(spare >= 0 if dots else spare == 0, f"the term {term!r} does not fit rank {operand.ndim}")
        if dots:
            batches.append(operand.shape[len(head) : len(head) + spare])
        named = operand.shape[: len(head)] + operand.shape[len(head) + spare :]
        for letter, extent in zip(head + tail, named, strict=True):
            known = extents.setdefault(letter, extent)
            require(known == extent or 1 in (known, extent), f"the index {letter} has two extents")
            claim(known == extent, "whether a named index broadcasts")
    claim(len({len(batch) for batch in batches}) <= 1, "ellipses of different ranks")
    batch = broadcast(*batches) if batches else ()
    claim(not (batch and arrow) or "..." in right, "a sum over an ellipsis")
    kept = right.replace("...", "") if arrow else [letter for letter in extents if left.count(letter) == 1]
    require(
        len(set(kept)) == len(kept) and set(kept) <= set(extents), "the output's indices are not the inputs'"
    )
    sized((*batch, *(extents[letter] for letter in kept)))
    call.sums(math.prod(extent for letter, extent in extents.items() if letter not in kept))
    result = np.einsum(equation, *operands, optimize=call.floats and sum(x.size for x in operands) > 4096)
    if call.floats and len(operands) > 1:  # a sum may be taken before a product, which infinities feel
        tolerate(call, lambda: not_finite(result))
    if not call.floats:  # as in the reductions, the accumulator is the runtime's choice
        sizes = (np.abs(x.astype(np.float64)) for x in operands)
        tolerate_overflow(call, lambda: np.einsum(equation, *sizes) >= largest(call.dtype))
    return result


@kernel("Det", tags=Tag.CONDITIONED)
def determinant(call: OnnxCall, x: np.ndarray) -> Any:
    require(x.ndim >= 2 and x.shape[-1] == x.shape[-2], "the matrices must be square")
    call.sums(x.shape[-1] ** 2)
    # Elimination fills zeros in, so an element's error goes by the largest of its row or its column.
    size = np.maximum(*(np.abs(x).max(axis, keepdims=True, initial=0) for axis in (-1, -2)))
    tolerate(call, lambda: ~((2 * size.max((-1, -2), initial=0)) ** x.shape[-1] < largest(call.dtype)))
    return np.linalg.det(call.jitter(x, call.working_dtype, size))
