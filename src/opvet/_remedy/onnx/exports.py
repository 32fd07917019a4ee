"""The right nodes for a faulty part of an export, made ready to be put in its place."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..._dialects.onnx import call
from ..._judge import Mismatch
from ..._program import Program, Tensor, dtypes, edits

_SAME = 1e-5


def in_place_of(model: Program, part: Program, right: Program) -> tuple[Program, Program] | None:
    """The nodes to remove from the model, and those to add, as `Editor.replace` takes them.

    `right` computes the output of `part`. None if it reads a value that the model does not have.
    """
    (output,) = part.outputs
    known = {*model.inputs, *(name for node in model.nodes for name in node.outputs)}
    if any(name not in known for name, tensor in right.inputs.items() if not tensor.constant):
        return None
    own = {node.key for node in part.nodes}
    others = [node for node in model.nodes if node.key not in own]
    read = {*model.outputs, *right.inputs, *(name for node in others for name in node.reads)}
    kept = edits.needed(part.nodes, read - {output})
    removed = tuple(node for node in part.nodes if node not in kept)
    if not removed or any(output in node.outputs for node in kept):
        return None
    shared = known & right.inputs.keys()
    added = edits.with_fields(right, shared, constant=False)
    names = {name: name for name in shared} | {right.outputs[0]: output}
    added = added.renamed(lambda name: names.get(name, f"source/{name}"))
    return replace(part, nodes=removed), replace(added, nodes=tuple(replace(n, name="") for n in added.nodes))


def rescaled(part: Program, mismatch: Mismatch | None) -> Program | None:
    """The part with its result multiplied, if that is off by the same factor everywhere."""
    if mismatch is None or not dtypes.is_float(mismatch.dtype) or np.count_nonzero(mismatch.actual) < 2:
        return None
    with np.errstate(all="ignore"):
        factor = np.vdot(mismatch.actual, mismatch.expected) / np.vdot(mismatch.actual, mismatch.actual)
        if not np.allclose(factor * mismatch.actual, mismatch.expected, _SAME, 0):
            return None
    (output,) = part.outputs
    inner = part.renamed(lambda name: f"{name} unscaled" if name == output else name)
    constant = Tensor.of(dtypes.convert(np.array(factor), mismatch.dtype), constant=True)
    product = call("Mul", part.opsets[""], *inner.outputs, f"{output} factor", outputs=[output])
    inputs = {**inner.inputs, f"{output} factor": constant}
    return replace(part, inputs=inputs, nodes=(*inner.nodes, product))
