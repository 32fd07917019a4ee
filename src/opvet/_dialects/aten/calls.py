"""One call of the reference, as the rules on open results see it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..._program import Node
from ..choices import Picker, one_of
from . import kernels
from .arrays import flatten, from_numpy, is_float, tensors_in
from .schema import signature

Tensors = Mapping[int, torch.Tensor]
"""A tensor for some of a call's results, by the place of the result."""


@dataclass(frozen=True)
class AtenCall:
    """A call that the reference has made, beside what the backend gave for it."""

    node: Node
    args: Mapping[str, Any]  # in float64, as they were before the call
    results: Sequence[Any]  # in float64
    actual: Sequence[torch.Tensor | None]  # the backend's, for the results that the Program's outputs show
    used: Sequence[bool]  # for each result, whether it is an output or a later node reads it
    roundoff: float  # of the coarsest float type among the Program's inputs
    alone: bool  # it is the Program's only call, so its operands are exact

    def arg(self, key: str) -> Any:
        """An argument, or its default."""
        return self.args.get(key, signature(self.node).defaults.get(key))

    @property
    def floats(self) -> list[torch.Tensor]:
        """The operands that hold floats."""
        operands = tensors_in([value for key, value in self.args.items() if key != "out"])
        return [operand for operand in operands if is_float(operand.dtype)]

    def again(
        self, change: Callable[[torch.Tensor], torch.Tensor] = torch.clone, /, **given: Any
    ) -> list[Any]:
        """The results with each float operand changed, and with the `given` arguments in place of its own."""

        def changed(tensor: torch.Tensor) -> torch.Tensor:
            return change(tensor.clone()) if is_float(tensor.dtype) else tensor.clone()

        args = {key: kernels.each_tensor(changed, value) for key, value in self.args.items()}
        return flatten(kernels.reference(self.node, args | given))

    def one_of(self, picker: Picker, place: int, *others: torch.Tensor) -> torch.Tensor:
        """A result in which each element is the reference's, or that of one of the `others`."""
        result, actual, *options = map(as_array, (self.results[place], self.actual[place], *others))
        return from_numpy(one_of(picker, result, options, actual))


def as_array(tensor: torch.Tensor | None) -> Any:
    """A tensor as a NumPy array. None stays None."""
    return None if tensor is None else tensor.numpy(force=True)


def occurrences(sought: torch.Tensor, among: torch.Tensor, dim: int) -> torch.Tensor:
    """How often each element of `sought` occurs in its own row of `among`."""
    sought, among = (
        (
            each.nan_to_num(torch.finfo(each.dtype).max, torch.inf, -torch.inf)
            if each.is_floating_point()
            else each.long()
        )
        .movedim(dim, -1)
        .contiguous()
        for each in (sought, among)
    )
    ordered = among.sort().values
    counts = torch.searchsorted(ordered, sought, right=True) - torch.searchsorted(ordered, sought)
    return counts.movedim(-1, dim)
