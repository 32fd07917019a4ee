"""The arguments for a PyTorch model: inputs that are read from a file, or made from declared shapes."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ...._backends.worker.user_model import Arguments
from ...._errors import UsageError
from ...loading import Arrays
from ..arrays import dtype_name, from_numpy
from . import pretrained

_DYNAMIC_EXTENT = 3


def _parameters(model: Any) -> list[str]:
    try:
        found = inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model).parameters
    except (TypeError, ValueError):
        return []
    return [
        name
        for name, item in found.items()
        if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD)
    ]


def named_tensors(model: Any, call: Arguments) -> list[tuple[str, torch.Tensor]]:
    """The call's tensors in order, by parameter: `x`, or `x_0` and `x_1` within a container."""
    names = _parameters(model)
    values = [
        (names[place] if place < len(names) else f"arg{place}", arg) for place, arg in enumerate(call.args)
    ]
    named = []
    for name, value in (*values, *call.kwargs.items()):
        inside = Arguments((value,), {}).tensors()
        named += [
            (name if tensor is value else f"{name}_{place}", tensor) for place, tensor in enumerate(inside)
        ]
    return named


def in_order(model: Any, call: Arguments) -> list[tuple[str, torch.Tensor]]:
    """As `named_tensors`, but with keywords in the order of the parameters, which exporters follow."""
    order = {name: place for place, name in enumerate(_parameters(model))}
    keywords = sorted(call.kwargs.items(), key=lambda item: order.get(item[0], len(order)))
    return named_tensors(model, Arguments(call.args, dict(keywords)))


def describe(model: Any, call: Arguments) -> str:
    """The names, dtypes and shapes of the tensors, for a message."""
    listed = [
        f"{name} {dtype_name(tensor.dtype)}{list(tensor.shape)}"
        for name, tensor in named_tensors(model, call)
    ]
    return ", ".join(listed) or "it got no tensor"


def from_arrays(model: Any, own: Arguments | None, arrays: Arrays) -> Arguments:
    """The model's own inputs, if it has any, with these in place of those of the same name."""
    own_tensors = named_tensors(model, own) if own else []
    names = [name for name, _ in own_tensors] or _parameters(model)
    if arrays.ordered and not set(arrays) <= {*names, *_parameters(model)}:
        arrays = Arrays({f"arr_{place}": values for place, values in enumerate(arrays.values())})
    by_place = {f"arr_{place}": name for place, name in enumerate(names)}
    given = {by_place.get(name, name): _tensor(name, values) for name, values in arrays.items()}
    unknown = [name for name in given if name not in (*names, *_parameters(model))]
    if unknown and names:
        raise UsageError(
            f"The model has no input {unknown[0]!r}. Name the arrays after its inputs: {', '.join(names)}."
        )
    if own is None:
        floats = (p.dtype for p in getattr(model, "parameters", list)() if p.is_floating_point())
        dtype = next(floats, torch.float32)
        converted = {name: t.to(dtype) if t.dtype == torch.float64 else t for name, t in given.items()}
        positional = list(given) == names[: len(given)] or all(name.startswith("arr_") for name in given)
        return Arguments(converted.values(), {}) if positional else Arguments((), converted)
    call = own.filled([_like(name, given.pop(name), x) if name in given else x for name, x in own_tensors])
    return Arguments(call.args, {**call.kwargs, **given})


def _tensor(name: str, values: np.ndarray) -> torch.Tensor:
    if values.dtype.kind not in "biufc" and values.dtype.isbuiltin != 2:  # 2: bfloat16 and the like
        raise UsageError(f"The input {name!r} holds {values.dtype} values. Save it as an array of numbers.")
    return from_numpy(values)


def _like(name: str, tensor: torch.Tensor, example: torch.Tensor) -> torch.Tensor:
    if example.is_complex() and tensor.is_floating_point() and tensor.shape[example.ndim :] == (2,):
        tensor = torch.complex(*tensor.double().unbind(-1))  # its export to ONNX takes such pairs
    converted = tensor.to(example.dtype)
    if not example.is_floating_point() and not example.is_complex() and not (converted == tensor).all():
        raise UsageError(
            f"The input {name!r} has values that {dtype_name(example.dtype)} cannot hold. "
            "Save it in that dtype."
        )
    return converted.requires_grad_(example.requires_grad)


def make(
    model: Any, own: Arguments | None, dims: Mapping[str, int], seed: int
) -> tuple[Arguments, tuple[str, ...]]:
    """Make inputs for an exported model from its declared shapes. Also gives notes for the report."""
    if pretrained.is_pretrained(model):
        call = pretrained.make(model, dims, seed)
        return call, (f"Inputs were made: {describe(model, call)}.",)
    if (forms := _declared(model)) is None:
        raise UsageError(
            "The model has no inputs, and a PyTorch module does not declare their shapes. "
            "Define `inputs` beside it (a tuple, or a dict of keywords), or pass --inputs FILE.npz."
        )
    extents = _extents(dynamic_axes(model) or {}, dims)
    examples = iter(own.tensors() if own else ())
    generator = torch.Generator().manual_seed(seed)
    values: list[Any] = []
    for name, form in forms.items():
        if isinstance(form, torch.Tensor):
            shape = [_extent(size, extents) for size in form.shape]
            values.append(_values(name, shape, form.dtype, next(examples, None), generator))
        else:
            values.append(_extent(form, extents) if isinstance(form, torch.SymInt) else form)
    call = Arguments(*torch.utils._pytree.tree_unflatten(values, model._in_spec))
    return call, (f"Inputs were made: {describe(model, call)}.",)


def _declared(model: Any) -> dict[str, Any] | None:
    """An exported model's inputs, with their sizes as symbols. None for any other model."""
    nodes = [node for node in getattr(getattr(model, "graph", None), "nodes", ()) if node.op == "placeholder"]
    return (
        {node.name: node.meta["val"] for node in nodes}
        if nodes and all("val" in node.meta for node in nodes)
        else None
    )


def dynamic_axes(model: Any) -> dict[str, Any] | None:
    """The symbol of each dynamic axis of an exported model. None for any other model.

    Export forgets the names of dimensions, so they go by "input.axis", and "batch" for a leading one.
    """
    if not (
        isinstance(model, torch.fx.GraphModule) and hasattr(model, "_in_spec") and (forms := _declared(model))
    ):
        return None
    formal = Arguments(*torch.utils._pytree.tree_unflatten(list(forms.values()), model._in_spec))
    symbols: dict[str, Any] = {}
    for name, form in named_tensors(model, formal):  # the graph calls `input` `input_1`
        for axis, size in enumerate(form.shape):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                symbols[f"{name}.{axis}"] = size.node.expr
                if axis == 0:
                    symbols.setdefault("batch", size.node.expr)
    return symbols


def _extents(symbols: Mapping[str, Any], dims: Mapping[str, int]) -> dict[Any, int]:
    for name in dims:
        if name not in symbols:
            raise UsageError(
                f"The model has no dynamic extent {name!r}. It has: {', '.join(symbols) or 'none'}."
            )
    return {symbols[name]: extent for name, extent in dims.items()}


def _extent(size: Any, extents: Mapping[Any, int]) -> int:
    if not isinstance(size, torch.SymInt):
        return int(size)
    expression, environment = size.node.expr, size.node.shape_env
    chosen = {}
    for symbol in expression.free_symbols:
        bounds = environment.var_to_range[symbol]
        chosen[symbol] = extents.get(symbol, min(max(_DYNAMIC_EXTENT, bounds.lower), bounds.upper))
    return int(expression.subs(chosen))


def _values(
    name: str, shape: list[int], dtype: torch.dtype, example: torch.Tensor | None, generator: torch.Generator
) -> torch.Tensor:
    if example is not None and list(example.shape) == shape:
        return example
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, generator=generator).to(dtype)
    if example is not None and example.numel():  # its values are known to be valid
        return example.flatten()[torch.randint(example.numel(), shape, generator=generator)]
    # 0 and 1 are in range for every table, and right for a mask.
    return (
        torch.ones(shape, dtype=dtype)
        if "mask" in name
        else torch.randint(2, shape, generator=generator).to(dtype)
    )
