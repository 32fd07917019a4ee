"""The function mode that makes one node of each backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from ..._program import GRADIENT, Node
from ..loading import LeftOut
from .arrays import is_representable, tensors_in
from .recorder import Recorder, autograd


class Gradients(TorchFunctionMode):
    """Records each backward pass as one node. Like any function mode, it turns `nn`'s fast paths off."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
            return func(*args, **kwargs)
        with _disable_current_modes(), autograd(True):
            outputs = list(tensors_in(args[0]))
            reached, replayable = _walk(outputs)
            if func is torch.autograd.grad:
                result = func(*args, **kwargs)
                pairs = list(zip(tensors_in(args[1]), result, strict=False))
            else:
                fresh = [leaf for leaf in reached if leaf.grad is None]
                result = func(*args, **kwargs)
                self._recorder.forget([leaf.grad for leaf in reached if leaf.grad is not None])
                pairs = [(leaf, leaf.grad) for leaf in fresh]
            pairs = [(source, gradient) for source, gradient in pairs if gradient is not None]
            if (
                not replayable
                or kwargs.get("is_grads_batched")
                or not all(is_representable(pair[1]) for pair in pairs)
            ):
                self._recorder.left_out[LeftOut(GRADIENT, "a backward pass goes through custom code")] += 1
            elif pairs:
                seeds = next(
                    (kwargs[key] for key in ("grad_outputs", "grad_tensors", "gradient") if key in kwargs),
                    None,
                )
                self._add(outputs, seeds, pairs, bool(kwargs.get("create_graph")))
        return result

    def _add(self, outputs: list[torch.Tensor], seeds: Any, pairs: Sequence[Any], create_graph: bool) -> None:
        given = list(seeds) if isinstance(seeds, (list, tuple)) else [seeds] * len(outputs)
        seeds = [
            torch.ones_like(out) if seed is None else seed for out, seed in zip(outputs, given, strict=True)
        ]
        values = {"outputs": outputs, "inputs": [source for source, _ in pairs], "grad_outputs": seeds}
        args = {key: self._recorder.argument(value) for key, value in values.items()}
        if create_graph:
            args["create_graph"] = True
        self._recorder.add(Node(GRADIENT, args, ()), [gradient for _, gradient in pairs])


def _walk(outputs: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], bool]:
    """The leaves of an autograd graph, and whether all of it comes from operators."""
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen, reached, replayable = set(), [], True
    while pending:
        step = pending.pop()
        if step is None or step in seen:
            continue
        seen.add(step)
        replayable &= not isinstance(step, torch.autograd.function.BackwardCFunction)
        if hasattr(step, "variable"):
            reached.append(step.variable)
        pending += [following for following, _ in step.next_functions]
    return reached, replayable
