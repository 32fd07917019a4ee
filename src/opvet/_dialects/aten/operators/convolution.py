"""Convolutions."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...._program import Node, Program
from ...._program.operators import Tag
from ... import named_extents
from ...contract import Trait
from ..arrays import tensors_in
from ..calls import AtenCall
from ..infinities import lost_images, spread_within
from ..kernels import each_tensor
from ..registry import Args, declare, entry
from ..schema import AtenSignature

_ONEDNN_TAKES = ({torch.float32}, {torch.float16}, {torch.bfloat16})
_USUAL_CHANNELS = 4096
_FILTER = Trait.SUMS | Trait.MATRIX | Trait.TRANSFORMED


def endangers_onednn(name: str, args: Args) -> bool:
    """Whether the call is a transposed convolution of so many channels that oneDNN may corrupt the heap."""
    if Tag.CONVOLUTION not in entry(name).tags or not args.get("transposed", "transpose" in name):
        return False
    dtypes = {operand.dtype for operand in tensors_in(list(args.values()))}
    return dtypes in _ONEDNN_TAKES and max(args["weight"].shape, default=0) > _USUAL_CHANNELS


def _safely(declared: AtenSignature, args: Args) -> Any:
    """The CPU's kernel. A call that endangers oneDNN runs in float64, which oneDNN does not take."""
    if not endangers_onednn(declared.overload._opname, args):
        return declared.overload(**args)
    result = declared.overload(**{key: each_tensor(torch.Tensor.double, arg) for key, arg in args.items()})
    return args["out"].copy_(result) if "out" in args else result.to(args["weight"].dtype)


def _taps(args: Args, transposed: bool = False) -> int:
    shape = args["weight"].shape
    return int(
        shape[0] * math.prod(shape[2:]) if args.get("transposed", transposed) else math.prod(shape[1:])
    )


def _spread(call: AtenCall) -> torch.Tensor:
    """A kernel may merge groups, with weights of 0 between them. So a NaN may reach every channel."""
    rank, source = call.args["weight"].dim() - 2, call.args["input"]
    whole = torch.where(source.isfinite().all(tuple(range(-rank - 1, 0)), keepdim=True), source, torch.nan)
    return spread_within(call, lost_images(call, rank, input=whole))


_roles = partial(named_extents.convolution, "input", "weight", "groups")
_convolution = partial(declare, tags=Tag.CONVOLUTION, stock=_safely, terms=_taps, spread=_spread)
_convolution("conv1d conv2d conv3d", _FILTER, family="conv", roles=_roles(False))
_convolution(
    "convolution", _FILTER, tags=Tag.CONVOLUTION | Tag.WRAPS, family="conv", roles=_roles("transposed")
)
_convolution("_convolution", _FILTER)
_convolution(
    "conv_transpose1d conv_transpose2d conv_transpose3d",
    _FILTER | Trait.STAGED,
    family="conv_transpose",
    roles=_roles(True),
    terms=partial(_taps, transposed=True),
)
declare("convolution_backward", _FILTER, roles=_roles("transposed"))
declare("conv_tbc", Trait.SUMS | Trait.MATRIX | Trait.STAGED)


def by_rank(program: Program) -> Program:
    """Rename each `convolution` to what users call: `conv2d`, `conv_transpose1d` and so on."""

    def named(node: Node) -> Node:
        weight = node.op == "aten.convolution" and program.inputs.get(node.args["weight"].name)
        if not weight:
            return node
        transposed = node.args.get("transposed")
        unused = ("transposed",) if transposed else ("transposed", "output_padding")
        args = {key: arg for key, arg in node.args.items() if key not in unused}
        op = f"aten.conv{'_transpose' if transposed else ''}{len(weight.shape) - 2}d"
        return replace(
            node, op=op, args=args, variant="input" if transposed and len(weight.shape) > 3 else ""
        )

    return replace(program, nodes=tuple(map(named, program.nodes)))
