"""Guards for the CPU kernels of PyTorch that ignore the strides of an `out=` tensor, or write beside it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from . import remedies
from ._guard import Guard
from ._operator import Args, OperatorHandle, operator, tensors_in


def _ramp(*shape: int) -> torch.Tensor:
    """A tensor whose elements all differ, so that a result in the wrong place shows."""
    return torch.linspace(-1, 2, math.prod(shape), dtype=torch.float32, device="cpu").reshape(shape)


def _scores() -> torch.Tensor:
    return _ramp(2, 3) ** 2


_WINDOW = [1, 1], [1, 1], [0, 0], [1, 1]  # kernel size, dilation, padding, stride

# The operands of a small call that shows the fault.
_CALLS: dict[str, Callable[[], tuple[Any, ...]]] = {
    "gelu.out": lambda: (_ramp(2, 3),),
    "avg_pool3d.out": lambda: (_ramp(1, 1, 2, 3), [1, 1, 1]),
    "adaptive_avg_pool3d.out": lambda: (_ramp(1, 1, 2, 3), [1, 2, 3]),
    "adaptive_max_pool3d.out": lambda: (_ramp(1, 1, 2, 3), [1, 2, 3]),
    "fractional_max_pool2d.output": lambda: (_ramp(1, 3, 4), [1, 1], [2, 3], _ramp(1, 1, 2) * 0),
    "fractional_max_pool3d.output": lambda: (_ramp(1, 2, 3, 4), [1, 1, 1], [1, 2, 3], _ramp(1, 1, 3) * 0),
    "_softmax.out": lambda: (_scores(), 1, False),
    "_log_softmax.out": lambda: (_scores(), 1, False),
    "_softmax_backward_data.out": lambda: (_ramp(2, 3), _scores(), 1, torch.float32),
    "_log_softmax_backward_data.out": lambda: (_ramp(2, 3), _scores(), 1, torch.float32),
    "im2col.out": lambda: (_ramp(1, 2, 1, 3), *_WINDOW),
    "col2im.out": lambda: (_ramp(1, 1, 6), [2, 3], *_WINDOW),
    "narrow_copy.out": lambda: (_ramp(2, 4), 1, 1, 3),
}


def has_strided_target(op: OperatorHandle, **args: Any) -> bool:
    """Whether a tensor that the call writes its result to is not contiguous."""
    return not all(args[name].is_contiguous() for name in op.targets)


# These resize `out` on the way, which gives it new strides, and fill those. Its values are then right, and
# memory beside it is spoilt, which a probe does not see.
_RESIZING: dict[str, Callable[..., bool]] = {
    "linear.out": lambda input, out: input.dim() == 1 and not out.is_contiguous(),
    "adaptive_avg_pool2d.out": has_strided_target,
    "max_pool3d_with_indices.out": has_strided_target,
    "max_unpool2d.out": has_strided_target,
    "binary_cross_entropy.out": lambda reduction: reduction != 0,
    "soft_margin_loss.out": lambda reduction: reduction != 0,
}


def _probe(overload: str, device: torch.device) -> Args:
    """A call whose `out=` is every other element of a block. A faulty kernel still stays in that block."""
    op, operands = operator(f"aten.{overload}"), _CALLS[overload]()
    results = tensors_in(op.overload.overloadpacket(*operands))
    targets = (each.new_zeros(*each.shape, 2)[..., 0] for each in results)
    return op.bind(operands, dict(zip(op.targets, targets)))


def guards() -> Iterator[Guard]:
    """One guard for each of these kernels."""
    for overload in (*_CALLS, *_RESIZING):
        yield Guard(
            f"cpu-{overload.partition('.')[0].strip('_').replace('_', '-')}-out",
            f"aten.{overload}",
            "cpu",
            when=_RESIZING.get(overload, has_strided_target),
            remedy=remedies.out_of_place,
            probe=partial(_probe, overload) if overload in _CALLS else None,
            source="opvet sweep -b torch:cpu",
            confirmed_on="x86-64, PyTorch 2.13 and 2.16",
        )
