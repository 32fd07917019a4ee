"""Numbers that the reference takes out of PyTorch, traced back to the tensors that they come from."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ..._dialects.aten.arrays import is_float
from ..._errors import UsageError
from .trees import Path

CURE = "Write it with PyTorch's own deterministic operators."

_TO_NUMBERS = (torch.Tensor.item, torch.Tensor.__float__, torch.Tensor.__int__, torch.Tensor.tolist)
_TO_ARRAYS = (torch.Tensor.numpy, torch.Tensor.__array__)


@dataclass(frozen=True, eq=False)
class Escape:
    """A number that is one element of a tensor, or an array that is all of it."""

    value: Any
    tensor: torch.Tensor
    index: int  # among the tensor's elements
    way: str  # the method that gave it


class Escapes(TorchFunctionMode):
    """Notes each value that leaves PyTorch. `floats`, if given, replace the floats that leave, in order."""

    def __init__(self, floats: Sequence[float] = ()) -> None:
        super().__init__()
        self.numbers: list[Escape] = []
        self.arrays: list[Escape] = []
        self._instead = iter(floats)
        self._versions: dict[int, int] = {}

    @property
    def floats(self) -> list[Escape]:
        return [each for each in self.numbers if isinstance(each.value, float)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _TO_ARRAYS:
            self.arrays.append(self._note(np.array(result), args[0], 0, func))
        elif func in _TO_NUMBERS and (func is not torch.Tensor.__int__ or not is_float(args[0].dtype)):
            result = self._numbers(result, args[0], func, len(self.numbers))
        return result

    def _numbers(self, result: Any, tensor: torch.Tensor, func: Any, first: int) -> Any:
        if isinstance(result, list):
            return [self._numbers(item, tensor, func, first) for item in result]
        value = next(self._instead, result) if isinstance(result, float) else result
        self.numbers.append(self._note(value, tensor, len(self.numbers) - first, func))
        return value

    def _note(self, value: Any, tensor: torch.Tensor, index: int, func: Any) -> Escape:
        escape = Escape(value, tensor, index, func.__name__)
        self._versions[id(escape)] = _version(tensor)
        return escape

    def is_current(self, escape: Escape) -> bool:
        """Whether its tensor has not been written to since."""
        return self._versions[id(escape)] == _version(escape.tensor)

    def sources(self, leaves: Mapping[Path, Any]) -> dict[Path, Escape]:
        """For each leaf that came out of a tensor unchanged, the Escape that it came from."""
        numbers = {id(each.value): each for each in self.numbers if self.is_current(each)}
        found = {path: numbers[id(leaf)] for path, leaf in leaves.items() if id(leaf) in numbers}
        for path, leaf in leaves.items():
            for each in self.arrays if isinstance(leaf, np.ndarray | np.generic) else ():
                if self.is_current(each) and same_bits(each.value, leaf):
                    found[path] = each
        return found

    def require_returned(self, sources: Mapping[Path, Escape], returns_floats: bool) -> None:
        """Raises UsageError if an array or list of floats left PyTorch for anything but to be returned."""
        returned = {id(each.tensor) for each in sources.values()}
        lists = (each for each in self.numbers if each.way == "tolist" and not returns_floats)
        for each in (*self.arrays, *lists):
            if is_float(each.tensor.dtype) and id(each.tensor) not in returned:
                raise UsageError(f"The reference computes outside PyTorch, after `{each.way}`. {CURE}")


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def same_bits(first: np.ndarray | np.generic, second: np.ndarray | np.generic) -> bool:
    """Whether two arrays are identical, NaNs included."""
    return (first.shape, first.dtype) == (second.shape, second.dtype) and first.tobytes() == second.tobytes()


def gathered(escapes: Sequence[Escape]) -> torch.Tensor:
    """The elements that these escapes of one tensor took, as a tensor."""
    tensor, indices = escapes[0].tensor, [each.index for each in escapes]
    return tensor if indices == list(range(tensor.numel())) else tensor.reshape(-1)[torch.tensor(indices)]


def nudged(floats: Sequence[Escape], place: int) -> list[float]:
    """The floats, with one moved by about a rounding error of its dtype."""
    values, escape = [each.value for each in floats], floats[place]
    precision = torch.finfo(escape.tensor.dtype if is_float(escape.tensor.dtype) else torch.float64)
    values[place] += max(abs(escape.value), math.sqrt(precision.tiny)) * max(precision.eps, 2**-30)
    return values


def linearised(value: float, floats: Sequence[Escape], slopes: Sequence[float]) -> torch.Tensor:
    """A float that Python computed from these, as a tensor that follows their rounding errors."""
    result = torch.tensor(value, dtype=torch.float64)
    for escape, slope in zip(floats, slopes, strict=True):
        if slope:
            result = result + (escape.tensor.reshape(-1)[escape.index].double() - escape.value) * slope
    return result
