"""Operators that onnx.reference computes for us."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from onnx import GraphProto

from .registry import Call


def onnx_reference(call: Call, *operands: np.ndarray | None) -> list[Any]:
    from onnx.reference import ReferenceEvaluator

    from ..writing import write_node

    graph = GraphProto()
    write_node(graph.node.add(), call.node, call.host.opsets)
    node = graph.node[0]
    node.input[:] = [name and f"input{index}" for index, name in enumerate(node.input)]
    node.output[:] = [f"output{index}" for index in range(len(node.output))]
    feeds = {name: operand for name, operand in zip(node.input, operands, strict=False) if name}
    for name in feeds:
        graph.input.add(name=name)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return list(ReferenceEvaluator(graph, opsets=dict(call.host.opsets)).run(list(node.output), feeds))
