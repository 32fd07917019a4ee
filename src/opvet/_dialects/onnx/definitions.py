"""What an operator's definition lets a rewrite do: use its function body, its results, or a wider type."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from onnx import inliner

from ..._program import Node, Program, Tensor, dtypes
from ..contract import Evaluation
from . import reading, schema
from .interpreter import Run, rounded
from .kernels import Typed, operator
from .unknown import is_custom
from .writing import to_proto


def can_widen(node: Node) -> bool:
    """Whether the node means the same on operands of a wider type, once its results are cast back."""
    return not operator(node).bound_to_width


def counts_axes_in_result(node: Node) -> bool:
    """Whether the node's `axis` or `axes` refer to its result, and not to its first operand."""
    return operator(node).axes_of_result


def computed(node: Node, operands: Mapping[str, np.ndarray], opsets: Mapping[str, int]) -> list[np.ndarray]:
    """The reference's results for a node, each in its dtype. Raises InvalidProgram or NoReference."""
    scope = {name: Typed(values, dtypes.name_of(values.dtype)) for name, values in operands.items()}
    with np.errstate(all="ignore"):
        return [rounded(result).data for result in Run(opsets).node(node, scope)]


def definition(node: Node, operands: Mapping[str, Tensor], opsets: Mapping[str, int]) -> reading.Graph | None:
    """The body for this call. None if it has none, or one with control flow, or one that loses accuracy."""
    if is_custom(node, opsets) or operator(node).unstable_body:
        return None
    call = replace(node, args={**schema.defaults(node, opsets), **node.args})
    model = to_proto(Program("onnx", operands, (call,), (), opsets), Evaluation({}))
    model = inliner.inline_selected_functions(model, [("", node.op)], inline_schema_functions=True)
    if len(list(reading.graphs_in(model.graph))) > 1:
        return None
    body = reading.read_graph(model.graph, opsets)
    return None if any(inner.op == node.op for inner in body.nodes) else body
