"""Flex attention. A node holds each of its two functions as an expression of PyTorch's operators.

In those, `_t0`, `_t1` and so on are the tensors that it has captured.
"""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch

from ...._program import Node
from ...contract import Trait
from ..kernels import each_tensor, widen
from ..preconditions import require
from ..registry import Args, declare
from ..schema import AtenSignature, lookup, signature

SCORE, PLACE = "_score", ("_b", "_h", "_q", "_kv")
_CAPTURED = re.compile(r"\b_t(\d+)\b")


def _is_harmless(part: ast.expr) -> bool:
    """Whether an expression only calls operators. A stored Program may come from a stranger."""
    text = ast.unparse(part)
    if isinstance(part, ast.List):
        return all(map(_is_harmless, part.elts))
    if isinstance(part, ast.Call):
        found = re.fullmatch(r"torch\.ops\.(\w+\.\w+)\.(\w+)|float", ast.unparse(part.func))
        known = found and (not found[1] or lookup(found[1], found[2].removeprefix("default")))
        return bool(known) and all(map(_is_harmless, [*part.args, *(each.value for each in part.keywords)]))
    if isinstance(part, ast.UnaryOp):
        return _is_harmless(part.operand)
    if isinstance(part, ast.Attribute):
        return isinstance(vars(torch).get(text.removeprefix("torch.")), torch.dtype | torch.memory_format)
    return (
        isinstance(part, ast.Constant) or text in (SCORE, *PLACE, "device") or bool(_CAPTURED.fullmatch(text))
    )


@lru_cache(maxsize=256)
def _lambda(expression: str, parameters: Sequence[str]) -> str:
    """Raises InvalidProgram unless the expression is harmless."""
    try:
        tree = ast.parse(expression, mode="eval").body
    except SyntaxError:
        tree = None
    require(tree and _is_harmless(tree), "a function of flex attention does more than call operators")
    return f"lambda {', '.join(parameters)}: {ast.unparse(tree or ast.Pass())}"


def everywhere(function: Callable[..., Any], shape: Sequence[int], *scores: torch.Tensor) -> torch.Tensor:
    """A function of one place, and perhaps of its score, at every batch, head, query and key."""
    for axis in reversed(range(4)):
        function = torch.vmap(function, (*[0] * len(scores), *(0 if at == axis else None for at in range(4))))
    return function(*scores, *map(torch.arange, shape))


def _attend(declared: AtenSignature, given: Args) -> tuple[torch.Tensor, torch.Tensor | None]:
    args = {key: each_tensor(widen, value) for key, value in given.items()}
    query, key, value, dtype = args["query"], args["key"], args["value"], given["query"].dtype
    require(query.dim() == key.dim() == value.dim() == 4, "each operand must have four axes")
    require(key.shape[:3] == value.shape[:3] and len(key) in (1, len(query)), "the operands do not fit")
    require(query.shape[1] % key.shape[1] == 0, "the keys' heads do not divide the queries'")
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scope = {f"_t{place}": tensor for place, tensor in enumerate(args["captured"])}
    scope |= {"torch": torch, "device": "cpu"}
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if args.get("scale") is None else args["scale"])
    if args.get("score_mod"):
        scores = everywhere(eval(_lambda(args["score_mod"], (SCORE, *PLACE)), scope), scores.shape, scores)
    if args.get("mask_mod"):
        seen = everywhere(eval(_lambda(args["mask_mod"], PLACE), scope), scores.shape)
        scores = torch.where(seen, scores, -math.inf)
    result = (torch._safe_softmax(scores.double(), -1) @ value).to(dtype)
    if not args.get("return_lse"):
        return result, None
    return result, scores.logsumexp(-1).to(torch.promote_types(dtype, torch.float32))


def _source(node: Node, literal: Callable[[Any], str]) -> str:
    args = {**signature(node).defaults, **node.args}
    query, key, value = (literal(args[name]) for name in ("query", "key", "value"))

    def function(name: str, *parameters: str) -> str:
        text = _lambda(args[name], parameters)
        return _CAPTURED.sub(lambda found: literal(args["captured"][int(found[1])]), text)

    parts = [query, key, value, *([function("score_mod", SCORE, *PLACE)] if args["score_mod"] else [])]
    if args["mask_mod"]:
        extents = ", ".join([*(f"{query}.shape[{axis}]" for axis in range(3)), f"{key}.shape[2]"])
        blocks = f"device=device, BLOCK_SIZE=({literal(args['block_size'])[1:-1]})"
        parts.append(
            f"block_mask=flex.create_block_mask({function('mask_mod', *PLACE)}, {extents}, {blocks})"
        )
    parts += [f"scale={literal(args['scale'])}", f"enable_gqa={query}.shape[1] != {key}.shape[1]"]
    if args["return_lse"]:
        return f"flex.flex_attention({', '.join(parts)}, return_lse=True)"
    return f"flex.flex_attention({', '.join(parts)}), None"


declare(
    "flex_attention",
    Trait.MATRIX,
    fused=True,
    attention=True,
    stock=_attend,
    source=_source,
    imports="import torch.nn.attention.flex_attention as flex",
    terms=lambda args: max(args["key"].shape[-2:]),
    restricted=("captured",),
)
