"""Remedies that change an extent until the call no longer meets the trigger."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .._operator import Args, OperatorHandle, map_tensors, tensors_in
from ._independence import CallAxis, factors_of, independent_axes, worked_axes
from ._operands import HALVES
from ._ranks import ranked

_MOST_PIECES = 4096
_MULTIPLES = (2, 4, 8, 16, 32, 64, 128, 256)


def _static(axes: Sequence[CallAxis]) -> list[CallAxis]:
    """The axes whose extent is a number above 0. In an exported graph an extent may be a symbol."""
    return [axis for axis in axes if isinstance(axis.extent, int) and axis.extent]


def _pieces(op: OperatorHandle, args: Args, axis: CallAxis) -> list[Args] | None:
    """The fewest pieces that are clear of the trigger, each a power of two long but for the last."""
    length = 1 << max((axis.extent - 1).bit_length() - 1, 0)
    while length and length < axis.extent <= length * _MOST_PIECES:
        starts = range(0, axis.extent, length)
        spans = [(start, min(length, axis.extent - start)) for start in starts]
        if not any(op.faulty(axis.piece(args, *span)) for span in (spans[0], spans[-1])):
            return [axis.piece(args, *span) for span in spans]
        length //= 2
    return None


def _fewest_pieces(
    op: OperatorHandle, args: Args, axes: Sequence[CallAxis]
) -> tuple[CallAxis, list[Args]] | None:
    ways = [(axis, pieces) for axis in _static(axes) if (pieces := _pieces(op, args, axis))]
    return min(ways, key=lambda way: len(way[1]), default=None)


@ranked(6)
def split(op: OperatorHandle, **args: Any) -> Any:
    """Split along an independent axis"""
    way = _fewest_pieces(op, args, independent_axes(op, args))
    if way is None:
        return NotImplemented
    axis, pieces = way
    results = [op(**piece) for piece in pieces]
    if isinstance(results[0], torch.Tensor):
        return torch.cat(results, axis.result)
    return tuple(torch.cat(parts, axis.result) for parts in zip(*results))


def summed_axes(op: OperatorHandle, args: Args) -> Iterator[CallAxis]:
    """The axes that a product, convolution or sum adds up along."""
    if factors_of(op):
        left, right, *_ = factors_of(op)
        yield CallAxis(args[left].shape[-1], {left: -1, right: -2}, 0)
    elif op.name == "convolution" and args["groups"] == 1:
        yield CallAxis(args["input"].shape[1], {"input": 1, "weight": int(not args["transposed"])}, 0)
    elif op.name in ("sum", "cumsum") and args["self"].ndim:
        for dim in worked_axes(args, args["self"].ndim):
            yield CallAxis(args["self"].shape[dim], {"self": dim}, dim)


@ranked(7)
def split_sum(op: OperatorHandle, **args: Any) -> Any:
    """Add up a long sum in parts"""
    operands = tensors_in(args)
    if op.targets or not operands or args.get("dtype") or "out_dtype" in args:
        return NotImplemented
    dtype = operands[0].dtype
    if dtype in HALVES and all(item.dtype == dtype for item in operands):  # each part would be rounded
        result = split_sum(op, **map_tensors(torch.Tensor.float, args))
        return result if result is NotImplemented else result.to(dtype)
    way = _fewest_pieces(op, args, list(summed_axes(op, args)))
    if way is None:
        return NotImplemented
    axis, (first, *rest) = way
    parts = [op(**first)]
    once = {name: value for name, value in {"bias": None, "beta": 0}.items() if name in args}
    for piece in rest:
        part = op(**{**piece, **once})
        if op.name == "cumsum":
            parts.append(part + parts[-1].narrow(axis.result, -1, 1))
        else:
            parts = [parts[0] + part]
    return torch.cat(parts, axis.result) if op.name == "cumsum" else parts[0]


def _lengthened(args: Args, axis: CallAxis, extent: int) -> Args:
    """Lengthen an axis of the call by repeating its last slice, which holds valid divisors and indices."""

    def lengthen(tensor: torch.Tensor, dim: int, step: int) -> torch.Tensor:
        return torch.cat([tensor, *[tensor.narrow(dim, -step, step)] * (extent - axis.extent)], dim)

    return axis.changed(args, extent, lengthen)


def _would_be_clear(op: OperatorHandle, args: Args, axis: CallAxis, extent: int) -> bool:
    def stretched(tensor: torch.Tensor, dim: int, step: int) -> torch.Tensor:
        shape = list(tensor.shape)
        shape[dim] = extent * step
        return tensor.new_empty(shape, device="meta")

    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return not op.faulty(axis.changed(args, extent, stretched))


@ranked(4)
def pad_to_multiple(op: OperatorHandle, **args: Any) -> Any:
    """Pad an independent axis to a multiple, and slice the result"""
    axes = _static(independent_axes(op, args))
    for multiple in _MULTIPLES:
        for axis in axes:
            extent = -(-axis.extent // multiple) * multiple
            if extent > axis.extent and _would_be_clear(op, args, axis, extent):
                return _sliced(op(**_lengthened(args, axis, extent)), axis, extent)
    return NotImplemented


def _sliced(result: Any, axis: CallAxis, extent: int) -> Any:
    dim = axis.result
    return map_tensors(lambda item: item.narrow(dim, 0, item.shape[dim] // extent * axis.extent), result)
