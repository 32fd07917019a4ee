"""A remedy that replaces an operator by the function body with which ONNX defines it."""

from __future__ import annotations

from dataclasses import replace

from onnx import inliner

from ..._dialects import Evaluation
from ..._dialects.onnx import reading, to_proto
from ..._program import Program, Tensor, dtypes
from .draft import Draft, Term, remedy, require, rounding_once

# Their bodies overflow in an exponential, or take a variance as the difference of two means.
_UNSTABLE = frozenset(
    [
        "GroupNormalization",
        "LayerNormalization",
        "MeanVarianceNormalization",
        "Mish",
        "ReduceLogSumExp",
        "Softplus",
    ]
)


def _inlined(draft: Draft) -> list[Term]:
    node, opsets = draft.node, draft.program.opsets
    require(node.op not in _UNSTABLE)
    operands = {}
    for x in filter(None, draft.inputs):
        dynamic = tuple(axis for axis, extent in enumerate(x.shape) if extent is None)
        operands[x.name] = Tensor(tuple(extent or 0 for extent in x.shape), x.dtype, dynamic=dynamic)
    call = replace(node, args={**draft.signature.defaults, **node.args})
    model = to_proto(Program("onnx", operands, (call,), (), opsets), Evaluation({}))
    model = inliner.inline_selected_functions(model, [("", node.op)], inline_schema_functions=True)
    require(len(list(reading.graphs_in(model.graph))) == 1)
    body = reading.read_graph(model.graph, opsets)
    require(all(inner.op != node.op for inner in body.nodes))  # else ONNX has no body for it
    names = {name: name for name in operands}
    names |= {name: draft.constant(x, dtypes.name_of(x.dtype)).name for name, x in body.constants.items()}
    names |= {name: draft.names.fresh(inner.op) for inner in body.nodes for name in inner.outputs}
    draft.nodes += (inner.renamed(names.__getitem__) for inner in body.nodes)
    return [Term(draft, names.get(name, ""), "") for name in node.outputs]


REMEDIES = (remedy("use ONNX's own definition", 17, rounding_once(_inlined)),)
