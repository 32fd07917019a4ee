"""What a rewrite may assume about a value: its dtype, its rank, and the extents that never change."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import onnx

from ..._program import Program, Tensor
from ..._program.cut import Trace
from ..._program.operators import Tag
from ..contract import Evaluation
from . import trace as run_traced
from .building import Extents
from .kernels import operator
from .writing import to_proto, without_weights

_LONGEST_SETTING = 64


@dataclass(frozen=True)
class TensorType:
    """The dtype and shape of a value."""

    dtype: str
    shape: Extents
    constant: bool = False  # whether it has the same values for all inputs, of any extents


def type_of(tensor: Tensor) -> TensorType:
    """The type of a Program's input."""
    shape = tuple(None if axis in tensor.dynamic else extent for axis, extent in enumerate(tensor.shape))
    return TensorType(tensor.dtype, shape, tensor.constant)


@lru_cache(maxsize=8)
def types_in(program: Program) -> Mapping[str, TensorType]:
    """The type of each value that a node reads, if the reference can compute the value."""
    return types_from(run_traced(program))


def types_from(trace: Trace) -> Mapping[str, TensorType]:
    """As `types_in`, for a Program that has been traced already."""
    program = trace.program
    recorded = {name: tensor for operands in trace.operands for name, tensor in operands.items()}
    varying, resizable = _varying(trace)
    inferred = _inferred(program) if resizable - set(program.inputs) else {}
    types = {name: type_of(tensor) for name, tensor in program.inputs.items()}
    for name in recorded.keys() - types.keys():
        shape: Extents = recorded[name].shape
        if name in resizable:
            stated = inferred.get(name, ())
            shape = stated if len(stated) == len(shape) else (None,) * len(shape)
        types[name] = TensorType(recorded[name].dtype, shape, name not in varying)
    return types


def _varying(trace: Trace) -> tuple[set[str], set[str]]:
    """The values that may change with the inputs, and those whose shape may. Doubtful ones are included."""
    inputs = trace.program.inputs
    varying = {name for name, tensor in inputs.items() if not tensor.constant}
    resizable = {name for name in varying if inputs[name].dynamic}
    for node, operands in zip(trace.program.nodes, trace.operands, strict=True):
        reads = [name for name in node.reads if name in varying]
        own = operator(node)
        sized, tags = bool(resizable.intersection(reads)), own.tags
        if node.variant or Tag.SIZED_BY_VALUES in tags or not operands.keys() >= set(reads):
            sized |= bool(reads)
        elif own.sized_by_settings:
            sized |= bool(varying.intersection(node.reads[1:]))
        elif not (Tag.ELEMENTWISE in tags or own.gathers or own.joins):
            sized |= any(_may_be_setting(operands[name]) for name in reads)
        if sized:
            resizable.update(node.outputs)
        drawn = node.variant or tags & (Tag.RANDOM | Tag.RANDOM_IN_TRAINING)
        if sized or drawn or (reads and Tag.READS_SHAPE not in tags):
            varying.update(node.outputs)
    return varying, resizable


def _may_be_setting(tensor: Tensor) -> bool:
    return tensor.dtype in ("int32", "int64") and len(tensor.shape) <= 1 and tensor.size <= _LONGEST_SETTING


def _inferred(program: Program) -> dict[str, Extents]:
    model = to_proto(without_weights(program, _LONGEST_SETTING), Evaluation({}))
    try:
        values = onnx.shape_inference.infer_shapes(model, data_prop=True).graph.value_info
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}
    return {
        value.name: tuple(
            dim.dim_value if dim.HasField("dim_value") else None for dim in value.type.tensor_type.shape.dim
        )
        for value in values
    }
