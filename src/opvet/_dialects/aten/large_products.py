"""Products with a large matrix of weights, which is widened a few rows at a time and so stays in cache."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..._program import Node

LEAST_ELEMENTS = 1 << 20  # of the weights
_BLOCK_ELEMENTS, _LEAST_ROWS = 1 << 18, 64
_ARGUMENTS = {  # the input, the weights and what is added
    "aten.linear": ("input", "weight", "bias"),
    "aten.addmm": ("mat1", "mat2", "self"),
    "aten.mm": ("self", "mat2", ""),
    "aten.matmul": ("self", "other", ""),
}


@dataclass(frozen=True)
class LargeProduct:
    """`input @ weights.T + addend`, with each operand in its own dtype."""

    input: torch.Tensor
    weights: torch.Tensor
    addend: torch.Tensor | None
    keys: tuple[str, str, str]  # the names of these three among the call's arguments

    @staticmethod
    def of(node: Node, args: Mapping[str, Any]) -> LargeProduct | None:
        """None for any other call. The call must be known to be valid, and no gradient must be needed."""
        keys = _ARGUMENTS.get(node.op)
        if keys is None or node.variant or not args.keys() <= set(keys):
            return None
        given, weights = args[keys[0]], args[keys[1]]
        if weights.dim() != 2 or weights.numel() < LEAST_ELEMENTS or given.numel() > weights.numel() // 4:
            return None
        if not (weights.is_floating_point() and given.is_floating_point() and given.numel()):
            return None
        return LargeProduct(given, weights if keys[1] == "weight" else weights.T, args.get(keys[2]), keys)

    def computed(self, dtype: torch.dtype) -> torch.Tensor:
        """The result in `dtype`. If float32 cannot hold it, it is in float64."""
        wide, (count, terms) = self.input.to(dtype), self.weights.shape
        rows = wide.reshape(-1, terms)
        blocks = self.weights.split(max(_BLOCK_ELEMENTS // terms, _LEAST_ROWS, len(rows)))
        result = torch.cat([rows @ block.to(dtype).T for block in blocks], 1).view(*wide.shape[:-1], count)
        if self.addend is not None:
            result = result + self.addend.to(dtype)
        return result if dtype == torch.float64 or result.isfinite().all() else self.computed(torch.float64)
