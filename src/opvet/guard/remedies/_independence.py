"""The axes along which a call can be cut into independent calls.

Guards run without the rest of opvet, so they have this table of their own and cannot ask the dialect.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .._operator import Args, OperatorHandle, map_tensors, tensors_in


@dataclass(frozen=True)
class CallAxis:
    """An axis of a whole call, such as the batch: its extent, and where it is in operands and results."""

    extent: int
    operands: Mapping[str, int]  # where it lies in each operand; one step may span several elements there
    result: int  # where it lies in every result
    count: str = ""  # the argument that states the extent, if one does

    def changed(self, args: Args, extent: int, change: Callable[[torch.Tensor, int, int], Any]) -> Args:
        """The call at another extent. `change` takes a tensor, the axis in it, and the elements in a step."""
        changed = {**args, self.count: extent} if self.count else dict(args)
        for name, dim in self.operands.items():
            changed[name] = map_tensors(
                lambda item, dim=dim: change(item, dim, item.shape[dim] // self.extent),  # type: ignore[misc]
                args[name],
            )
        return changed

    def piece(self, args: Args, start: int, extent: int) -> Args:
        """The arguments of the call on `extent` slices from `start` on."""
        return self.changed(
            args, extent, lambda item, dim, step: item.narrow(dim, start * step, extent * step)
        )


def _broadcast(args: Args, dim: int, names: Any) -> dict[str, int]:
    """Those of these operands that are more than one element long on a negative axis."""
    tensors = {name: args[name] for name in names if isinstance(args.get(name), torch.Tensor)}
    return {name: dim for name, item in tensors.items() if item.ndim >= -dim and item.shape[dim] != 1}


def _pointwise(op: OperatorHandle, args: Args) -> Iterator[CallAxis]:
    for dim in range(-max((tensor.ndim for tensor in tensors_in(args)), default=0), 0):
        present = [name for name, item in args.items() if getattr(item, "ndim", 0) >= -dim]
        operands = _broadcast(args, dim, present) or dict.fromkeys(present, dim)
        yield CallAxis(max(args[name].shape[dim] for name in operands), operands, dim)


def _product(op: OperatorHandle, args: Args) -> Iterator[CallAxis]:
    left, right, *added = factors_of(op)
    for dim, names in ((-3, (left, right)), (-2, (left,)), (-1, (right,))):
        if args[left].ndim >= -dim:
            operands = {**dict.fromkeys(names, dim), **_broadcast(args, dim, added)}
            yield CallAxis(args[names[0]].shape[dim], operands, dim)


def factors_of(op: OperatorHandle) -> tuple[str, ...]:
    """The arguments of a matrix product: left, right, and what is added if anything is."""
    products = {"addmm": ("mat1", "mat2", "self"), "baddbmm": ("batch1", "batch2", "self")}
    return products.get(op.name, ("self", "mat2") if op.name in ("mm", "bmm", "_int_mm") else ())


def _convolution(op: OperatorHandle, args: Args) -> Iterator[CallAxis]:
    yield CallAxis(args["input"].shape[0], {"input": 0}, 0)
    if args["groups"] > 1:
        yield CallAxis(args["groups"], {"input": 1, "weight": 0, "bias": 0}, 1, "groups")
    else:
        dim = int(args["transposed"])
        yield CallAxis(args["weight"].shape[dim], {"weight": dim, "bias": 0}, 1)


def _leading(
    data: str, trailing: Callable[[OperatorHandle, Args], int], *others: str
) -> Callable[..., Iterator[CallAxis]]:
    """For an operator that works on the last axes of its first operand."""

    def axes(op: OperatorHandle, args: Args) -> Iterator[CallAxis]:
        name = data or op.names[0]
        for dim in range(args[name].ndim - trailing(op, args)):
            yield CallAxis(args[name].shape[dim], {key: dim for key in (name, *others) if key in args}, dim)

    return axes


def _spatial(op: OperatorHandle, args: Args) -> int:
    return int(re.findall(r"(\d)d", op.name)[0])


def _attention(op: OperatorHandle, args: Args) -> Iterator[CallAxis]:
    for dim in (0, 1):
        if args["query"].shape[dim] == args["key"].shape[dim] and not args["dropout_p"]:
            operands = {"query": dim, "key": dim, "value": dim, **_broadcast(args, dim - 4, ["attn_mask"])}
            yield CallAxis(args["query"].shape[dim], operands, dim)


def _group_norm(op: OperatorHandle, args: Args) -> Iterator[CallAxis]:
    yield CallAxis(args["N"], {"input": 0}, 0, "N")


def worked_axes(args: Args, rank: int) -> list[int]:
    """The axes that `dim` names. None, or an empty list, names them all."""
    dims = args.get("dim", args.get("dims"))
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    return [dim % max(rank, 1) for dim in listed]


def _across_dim(op: OperatorHandle, args: Args) -> Iterator[CallAxis]:
    first = tensors_in(args)[0]
    worked = worked_axes(args, first.ndim)
    alike = {name: tensors_in(value) for name, value in args.items() if tensors_in(value)}
    if op.name == "index_select":
        del alike["index"]
    shapes = [tensor.shape for tensors in alike.values() for tensor in tensors]
    for dim, extent in enumerate(first.shape):
        if dim not in worked and all(len(shape) == first.ndim and shape[dim] == extent for shape in shapes):
            gone = 0 if args.get("keepdim", True) else sum(other < dim for other in worked)
            yield CallAxis(extent, dict.fromkeys(alike, dim), dim - gone)


def _index_select(op: OperatorHandle, args: Args) -> Iterator[CallAxis]:
    yield from _across_dim(op, args)
    if args["index"].ndim and args["self"].ndim:
        yield CallAxis(args["index"].shape[0], {"index": 0}, args["dim"])


_RULES: Mapping[str, Callable[[OperatorHandle, Args], Iterator[CallAxis]]] = {
    r"_to_copy|copy|floor_divide|hardswish|(gelu|elu|hardtanh|leaky_relu|softplus)(_backward)?": _pointwise,
    r"b?mm|addmm|baddbmm|_int_mm": _product,
    r"convolution": _convolution,
    r"native_layer_norm|_fused_rms_norm": _leading("input", lambda _, args: len(args["normalized_shape"])),
    r"native_group_norm": _group_norm,
    r"embedding": _leading("indices", lambda *_: 0),
    r"tri[lu]": _leading("self", lambda *_: 2),
    r"grid_sampler_\dd": _leading("input", lambda op, args: _spatial(op, args) + 1, "grid"),
    r"_?(adaptive_)?(avg|max)_pool\dd(_with_indices)?(_backward)?": _leading("", _spatial, "self", "indices"),
    r"_?upsample_\w+\dd(_aa)?|(reflection|replication)_pad\dd": _leading("", _spatial),
    r"_scaled_dot_product_flash_attention_for_cpu": _attention,
    r"index_select": _index_select,
    r"_(log_|safe_)?softmax(_backward_data)?|cum(sum|prod|max|min)|_?logcumsumexp|logsumexp": _across_dim,
    r"(nan)?sum|mean|prod|(a|arg)?(max|min)|aminmax|(var|std)(_mean)?|linalg_vector_norm": _across_dim,
    r"any|all|sort|topk|median|kthvalue|flip|roll|glu|cat|gather|scatter(_add|_reduce)?": _across_dim,
}


def independent_axes(op: OperatorHandle, args: Args) -> list[CallAxis]:
    """The axes of a call along which each slice of the results depends only on that slice of the operands."""
    if op.targets or not tensors_in(args):
        return []
    rules = (rule for names, rule in _RULES.items() if re.fullmatch(names, op.name))
    rule = _pointwise if op.pointwise and not op.random else next(rules, None)
    return [axis for axis in rule(op, args) if axis.operands] if rule else []
