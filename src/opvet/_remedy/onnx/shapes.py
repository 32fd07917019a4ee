"""What a rewrite may assume of a value: its dtype, its rank, and the extents that never change."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import onnx

from ..._dialects import Evaluation
from ..._dialects import onnx as dialect
from ..._program import Program, Tensor
from ..._program.cut import Trace

# The extents of these operators' results depend on values, of whatever type.
_SIZED_BY_VALUES = frozenset(
    ["Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Range", "Scan", "Unique"]
)
_SIZED_BY_SETTINGS = frozenset(["OneHot", "Resize", "Upsample"])  # by floats after the first operand
_NEVER_SIZED_BY_VALUES = frozenset(
    ["Add", "Cast", "Concat", "Div", "Equal", "Gather", "GatherElements", "GatherND", "Mod", "Mul", "Sub"]
)
_LONGEST_SETTING = 64


@dataclass(frozen=True)
class Form:
    dtype: str
    shape: tuple[int | None, ...]  # None for an extent that other inputs may change


def form_of(tensor: Tensor) -> Form:
    shape = tuple(None if axis in tensor.dynamic else extent for axis, extent in enumerate(tensor.shape))
    return Form(tensor.dtype, shape)


@lru_cache(maxsize=8)
def forms_in(program: Program) -> Mapping[str, Form]:
    """The form of each value that a node reads, if the reference can compute it."""
    return forms_from(dialect.trace(program))


def forms_from(trace: Trace) -> Mapping[str, Form]:
    program = trace.program
    recorded = {name: tensor for operands in trace.operands for name, tensor in operands.items()}
    unsettled = _unsettled(trace)
    inferred = _inferred(program) if unsettled - set(program.inputs) else {}
    forms = {name: form_of(tensor) for name, tensor in program.inputs.items()}
    for name in recorded.keys() - forms.keys():
        shape: tuple[int | None, ...] = recorded[name].shape
        if name in unsettled:
            stated = inferred.get(name, ())
            shape = stated if len(stated) == len(shape) else (None,) * len(shape)
        forms[name] = Form(recorded[name].dtype, shape)
    return forms


def _unsettled(trace: Trace) -> set[str]:
    """The values whose shape may change with the inputs. In doubt, it may."""
    inputs = trace.program.inputs
    varying = {name for name, tensor in inputs.items() if not tensor.constant}
    unsettled = {name for name in varying if inputs[name].dynamic}
    for node, operands in zip(trace.program.nodes, trace.operands, strict=True):
        reads = [name for name in node.reads if name in varying]
        sized = bool(unsettled.intersection(reads))
        if node.variant or node.op in _SIZED_BY_VALUES or not operands.keys() >= set(reads):
            sized |= bool(reads)
        elif node.op in _SIZED_BY_SETTINGS:
            sized |= bool(varying.intersection(node.reads[1:]))
        elif node.op not in _NEVER_SIZED_BY_VALUES:
            sized |= any(_may_be_setting(operands[name]) for name in reads)
        if sized:
            unsettled.update(node.outputs)
        if sized or (reads and node.op not in ("Shape", "Size")):
            varying.update(node.outputs)
    return unsettled


def _may_be_setting(tensor: Tensor) -> bool:
    return tensor.dtype in ("int32", "int64") and len(tensor.shape) <= 1 and tensor.size <= _LONGEST_SETTING


def _inferred(program: Program) -> dict[str, tuple[int | None, ...]]:
    light = {
        name: replace(tensor, constant=False) if tensor.size > _LONGEST_SETTING else tensor
        for name, tensor in program.inputs.items()
    }
    model = dialect.to_proto(replace(program, inputs=light), Evaluation({}))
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
