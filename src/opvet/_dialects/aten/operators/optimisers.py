"""The fused steps of PyTorch's optimisers."""

from __future__ import annotations

from ...._program.operators import Tag
from ..preconditions import require
from ..registry import Args, declare

_COUNTERS = "state_steps"


def _lists_match(args: Args) -> None:
    """The CPU's kernels go by each parameter's size, and would run past the end of a shorter tensor."""
    shapes = [param.shape for param in args["self"]]
    for key, tensors in args.items():
        if isinstance(tensors, list | tuple) and tensors:
            wanted = [()] * len(shapes) if key == _COUNTERS else shapes
            found = [() if key == _COUNTERS and each.numel() == 1 else each.shape for each in tensors]
            require(found == wanted, f"{key} must have one tensor of the right shape for each parameter")


declare("_fused_adam _fused_adamw _fused_sgd _fused_adagrad", tags=Tag.LIE_ALIKE, check=_lists_match)
