"""The reference on a device that reads subnormal numbers as zero."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..._program import GRADIENT, Node, Program
from ..contract import Evaluation, Trait
from . import registry
from .arrays import dtype_name
from .kernels import each_tensor
from .reference import Reference


def evaluate_flushing(program: Program, least: Mapping[str, float], exact_too: bool) -> Evaluation:
    """See `Dialect.evaluate_flushing`."""
    return _Flushing(program, least, exact_too).evaluation()


class _Flushing(Reference):
    def __init__(self, program: Program, least: Mapping[str, float], exact_too: bool) -> None:
        super().__init__(program)
        self._least, self._exact_too = least, exact_too

    def step(self, node: Node, args: dict[str, Any]) -> list[Any]:
        if node.op == GRADIENT and "grad_outputs" in args:
            args = {**args, "grad_outputs": each_tensor(self._flushed, args["grad_outputs"])}
        return super().step(node, args)

    def compute(
        self, node: Node, args: dict[str, Any], targets: Sequence[str], dtype: torch.dtype | None
    ) -> tuple[dict[str, Any], list[Any]]:
        if self._exact_too or Trait.EXACT not in registry.traits(node):
            args = {key: each_tensor(self._flushed, value) for key, value in args.items()}
        return super().compute(node, args, targets, dtype)

    def _flushed(self, tensor: torch.Tensor) -> torch.Tensor:
        if (least := self._least.get(dtype_name(tensor.dtype))) is None:
            return tensor
        copy = tensor.clone()  # gradients flow through it as they did
        parts = torch.view_as_real(copy.data) if copy.is_complex() else copy.data
        parts.mul_(~(parts.abs() < least))
        return copy
