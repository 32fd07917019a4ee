"""Operators that onnx.reference computes for us."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, checker, defs, helper, shape_inference

from ...._errors import InvalidProgram, first_line
from ...contract import Trait
from .. import elements, writing
from .choices import not_finite, tolerate
from .registry import OnnxCall, broadcast, claim, kernel, require, sized

_MOST_ELEMENTS = 1 << 16  # it loops over elements in Python


def _proto(call: OnnxCall) -> NodeProto:
    node = NodeProto()
    writing.write_node(node, call.node, call.host.opsets)
    node.input[:] = [name and f"input{index}" for index, name in enumerate(node.input)]
    node.output[:] = [f"output{index}" for index in range(len(node.output))]
    return node


def onnx_reference(call: OnnxCall, *operands: np.ndarray | None) -> list[Any]:
    from onnx.reference import ReferenceEvaluator

    graph = GraphProto(node=[_proto(call)])
    feeds = {name: operand for name, operand in zip(graph.node[0].input, operands, strict=False) if name}
    for name in feeds:
        graph.input.add(name=name)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        evaluator = ReferenceEvaluator(graph, opsets=dict(call.host.opsets))
        return list(evaluator.run(list(graph.node[0].output), feeds))


def _checked(call: OnnxCall, *operands: Any) -> list[Any]:
    """onnx.reference checks little, so the schema's own inference judges the shapes first."""
    claim(sum(x.size for x in operands if x is not None) <= _MOST_ELEMENTS, "so large a case")
    node = _proto(call)
    types = {
        name: helper.make_tensor_type_proto(elements.code_of(str(dtype)), operand.shape)
        for name, dtype, operand in zip(node.input, call.types, operands, strict=False)
        if name
    }
    try:
        shape_inference.infer_node_outputs(defs.get_schema(node.op_type, call.version), node, types)
    except (shape_inference.InferenceError, checker.ValidationError) as error:
        raise InvalidProgram(first_line(error)) from None
    return onnx_reference(call, *operands)


@kernel("StringConcat", Trait.EXACT)
def concat_strings(call: OnnxCall, x: np.ndarray, y: np.ndarray) -> Any:
    broadcast(x.shape, y.shape)
    sized([sum(len(text) for operand in np.broadcast_arrays(x, y) for text in operand.flat)])
    return np.asarray(x + y, object)


@kernel("TfIdfVectorizer", Trait.EXACT, restricted=("X",))
@kernel("StringSplit", Trait.EXACT)
def text(call: OnnxCall, x: np.ndarray) -> Any:
    claim(x.size and not call["weights"], "an empty input, or how weights are rounded")
    return _checked(call, x)


@kernel("GroupedMatMul", Trait.SUMS | Trait.MATRIX)
def grouped_matmul(call: OnnxCall, x: np.ndarray, weights: np.ndarray, groups: np.ndarray, bias: Any) -> Any:
    require(x.ndim == 2 and weights.ndim == 3, "the input must have rank 2, and the weights rank 3")
    require(((groups >= 0) & (groups < len(weights))).all(), "a group is out of range")
    call.sums(x.shape[1])
    return _checked(call, x, weights, groups, bias)


@kernel("CausalConvWithState", Trait.APPROXIMATED | Trait.MATRIX)
def causal_conv(call: OnnxCall, *operands: Any) -> Any:
    require(operands[0].ndim == operands[1].ndim == 3, "the input and the weight must have rank 3")
    call.sums(operands[1].shape[2])
    results = _checked(call, *operands)
    # Padding may be multiplied or skipped, and the activation of an infinity may be its limit.
    tolerate(
        call,
        lambda: not_finite(results[0]).any(-1, keepdims=True),
        lambda actual: not_finite(actual) | not_finite(results[0]),
    )
    return results
