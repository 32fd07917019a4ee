"""The function mode that makes one node of each call of flex attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from ..._errors import NoReference
from ..._program import Node
from . import kernels
from .operators.flex_attention import PLACE, SCORE, everywhere
from .recorder import Recorder
from .schema import FLEX_ATTENTION, lookup, without_defaults
from .source import call_source


class FlexAttention(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, torch._ops.HigherOrderOperator) and func.name() == "flex_attention":
            return self._call(*args, **kwargs or {})
        return func(*args, **kwargs or {})

    def _call(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        score_mod: Callable[..., Any],
        block_mask: Sequence[Any],
        scale: float,
        options: dict[str, Any],
        score_buffers: Sequence[Any] = (),
        mask_buffers: Sequence[Any] = (),
    ) -> tuple[torch.Tensor, ...]:
        from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

        *_, rows, columns, mask_mod = block_mask
        declared, captured = lookup(FLEX_ATTENTION), list[torch.Tensor]()
        args = {"query": query, "key": key, "value": value, "scale": scale, "captured": captured}
        args["return_lse"] = bool(options.get("OUTPUT_LOGSUMEXP"))
        with _disable_current_modes():
            with TransformGetItemToIndex():
                score = _expression(lambda *at: score_mod(*at, *score_buffers), [SCORE, *PLACE], captured)
                shape = (*query.shape[:3], key.shape[2])
                mask = _mask_in_force(lambda *at: mask_mod(*at, *mask_buffers), block_mask, shape)
                if mask:
                    args |= {"mask_mod": _expression(mask, PLACE, captured), "block_size": (rows, columns)}
            args["score_mod"] = None if score == SCORE else score
            result, sums = kernels.native("flex_attention", declared, args)
        given = without_defaults(declared, {name: self._recorder.argument(arg) for name, arg in args.items()})
        self._recorder.add(
            Node(FLEX_ATTENTION, given, (), no_grad=not torch.is_grad_enabled()), [result, sums]
        )
        # The operator gives logarithms to base 2, which its caller converts.
        return result, torch.empty(0) if sums is None else sums / math.log(2), torch.empty(0)


def _mask_in_force(
    mask_mod: Callable[..., Any], block_mask: Sequence[Any], shape: Sequence[int]
) -> Callable[..., Any] | None:
    """What the blocks and `mask_mod` allow together, as one function. None if there is no block mask."""
    rows, columns = block_mask[-3:-1]

    def listed(counts: torch.Tensor | None, blocks: torch.Tensor) -> torch.Tensor:
        if counts is None:
            return torch.tensor(False)
        used = torch.arange(blocks.shape[-1]) < counts.unsqueeze(-1)
        named = blocks.unsqueeze(-1) == torch.arange(math.ceil(shape[3] / columns))
        table = (named & used.unsqueeze(-1)).any(-2).index_select(2, torch.arange(shape[2]) // rows)
        return table.index_select(3, torch.arange(shape[3]) // columns)

    allowed = everywhere(mask_mod, shape)
    seen = listed(*block_mask[4:6]) | (listed(*block_mask[2:4]) & allowed)
    if not torch.equal(seen, allowed):  # the blocks were not made from `mask_mod`
        return lambda *place: seen[place]
    return None if rows >= 1 << 30 and seen.all() else mask_mod


def _expression(function: Callable[..., Any], parameters: Sequence[str], captured: list[torch.Tensor]) -> str:
    """What a function of scalars computes, as text. The tensors that it reads are added to `captured`."""
    scalars = [torch.zeros((), dtype=torch.float32 if name == SCORE else torch.int32) for name in parameters]
    recorder = Recorder(scalars, list(zip(parameters, scalars, strict=True)), str, False, False)
    with recorder:
        result = function(*scalars)
    recording = recorder.finish([result])
    if recording.left_out or any(len(node.outputs) != 1 for node in recording.program.nodes):
        raise NoReference("a function of flex attention is more than a formula")
    texts = {name: name for name in parameters}
    for address, name in recording.names.items():
        if name not in texts:
            texts[name] = f"_t{len(captured)}"
            captured.append(recorder.tensor_at(address))
    for node in recording.program.nodes:
        texts[node.outputs[0]] = call_source(node, texts)
    return texts[recording.program.outputs[0]]
