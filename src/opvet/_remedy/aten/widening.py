"""Computing some nodes of an exported half-precision model in float32, between casts."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

_HALVES = (torch.float16, torch.bfloat16)


def widen(graph: fx.Graph, results: Collection[fx.Node]) -> None:
    """Have these nodes give float32. Those that read them compute in float32, and round their results."""
    wide = set(results)
    for node in list(graph.nodes):
        if node.op != "call_function" or wide.isdisjoint([node, *node.all_input_nodes]):
            continue
        declared = _dtype(node)
        for operand in node.all_input_nodes:
            if _dtype(operand) in _HALVES:
                with graph.inserting_before(node):
                    node.replace_input_with(operand, _cast(operand, torch.float32))
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), _in_float32)
        _infer(node)
        if any(user.target is operator.getitem for user in node.users):
            wide.add(node)
        elif declared in _HALVES and node not in wide:
            with graph.inserting_after(node):
                narrow = _cast(node, declared)
            node.replace_all_uses_with(narrow, lambda user, narrow=narrow: user is not narrow)  # type: ignore[misc]
            node.name, narrow.name = narrow.name, node.name  # the signature refers to outputs by name


def _dtype(node: fx.Node) -> Any:
    return getattr(node.meta.get("val"), "dtype", None)


def _in_float32(arg: Any) -> Any:
    return torch.float32 if isinstance(arg, torch.dtype) and arg in _HALVES else arg


def _cast(value: fx.Node, dtype: torch.dtype) -> fx.Node:
    node = value.graph.call_function(torch.ops.aten._to_copy.default, (value,), {"dtype": dtype})
    _infer(node)
    return node


def _infer(node: fx.Node) -> None:
    """Set a node's fake value from those of its operands."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda operand: operand.meta.get("val"))
    call: Any = node.target
    node.meta["val"] = call(*args, **kwargs)
