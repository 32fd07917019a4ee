"""Values for the results of a custom operator that nobody can run, so that the nodes behind it are judged.

A node is right or wrong on whatever operands it gets, so these need only the type and shape that it expects.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
from onnx import GraphProto

from ..._errors import InvalidProgram, NoReference, UsageError
from ..._program import Node, Program, dtypes
from ..contract import Model
from . import schema
from .inputs import Declared, declared

_MOST_ELEMENTS = 1 << 26


@dataclass(frozen=True, eq=False)
class OnnxModel(Model):
    stated: Mapping[str, Declared] = field(default_factory=dict)  # of inputs, and of custom nodes' results

    def invented(self, case: Program) -> list[np.ndarray]:
        """The results of a Program of one node. Raises NoReference if that is a standard one."""
        node = case.nodes[0]
        if not is_custom(node, case.opsets):
            raise NoReference("its results are not made up")
        extents = {
            symbol: self.program.inputs[name].shape[axis]
            for name, entry in self.stated.items()
            if name in self.program.inputs and entry.admits(self.program.inputs[name].shape)
            for axis, symbol in entry.dynamic.items()
        }
        first = next(iter(case.inputs.values()), None)
        random, made = np.random.default_rng(0), []
        for name in case.outputs:
            # What the model does not state is taken from the first operand.
            entry = self.stated.get(name) or Declared(name, first.dtype if first else "float32", None)
            like = first.shape if first else (1,)
            shape = [
                extent
                if isinstance(extent, int)
                else extents.get(extent, like[axis] if axis < len(like) else 2)
                for axis, extent in enumerate(like if entry.shape is None else entry.shape)
            ]
            if (
                entry.wrappers
                or entry.dtype == "string"
                or math.prod(max(n, 1) for n in shape) > _MOST_ELEMENTS
            ):
                raise NoReference("its results are not made up")
            floats = dtypes.is_float(entry.dtype)
            values = random.standard_normal(shape) if floats else random.integers(0, 2, shape)
            made.append(dtypes.convert(np.asarray(values), entry.dtype))
        return made


def is_custom(node: Node, opsets: Mapping[str, int]) -> bool:
    return bool(node.variant) or schema.signature(node.op, opsets.get("", 0)) is None


def stated_in(graph: GraphProto, nodes: Iterable[Node], opsets: Mapping[str, int]) -> dict[str, Declared]:
    results = {name for node in nodes if is_custom(node, opsets) for name in node.outputs}
    inner = (value for value in (*graph.value_info, *graph.output) if value.name in results)
    stated = {}
    for value in (*graph.input, *inner) if results else ():
        try:
            stated[value.name] = declared(value)
        except (InvalidProgram, UsageError, TypeError):  # what a model says of inner values is optional
            continue
    return stated
