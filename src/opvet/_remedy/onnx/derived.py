"""Remedies that name no operator: they use ONNX's function body for it, or ask the reference what it does."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ..._dialects import Tag, Trait
from ..._dialects.onnx import operator, traits
from ..._dialects.onnx.building import signature_in
from ..._dialects.onnx.definitions import can_widen, computed, definition
from ..._dialects.onnx.interpreter import NEWEST_OPSET
from ..._dialects.onnx.reading import Graph
from ..._dialects.onnx.schema import defaults, split_args
from ..._program import Node, Tensor, dtypes
from .draft import FLOATS, MOST_ELEMENTS, NodeDraft, Term, Unfit, remedy, require, rounding_once

_LARGEST_TABLE = 1 << 22


def _body(draft: NodeDraft, node: Node, opset: int) -> tuple[Graph, dict[str, Term]]:
    """The function body for the node in this opset, with the operands and constants that it reads."""
    terms, operands = {x.name: x for x in draft.inputs if x}, {}
    for name, x in terms.items():
        dynamic = tuple(axis for axis, extent in enumerate(x.shape) if extent is None)
        operands[name] = Tensor(tuple(extent or 0 for extent in x.shape), x.dtype, dynamic=dynamic)
    body = definition(node, operands, {"": opset})
    if body is None:
        raise Unfit
    return body, terms | {
        name: draft.constant(x, dtypes.name_of(x.dtype)) for name, x in body.constants.items()
    }


def _by_definition(draft: NodeDraft) -> list[Term]:
    body, terms = _body(draft, draft.node, draft.opset)
    names = {name: term.name for name, term in terms.items()}
    names |= {name: draft.names.fresh(inner.op) for inner in body.nodes for name in inner.outputs}
    draft.nodes += (inner.renamed(names.__getitem__) for inner in body.nodes)
    return [Term(draft, names.get(name, ""), "") for name in draft.node.outputs]


def _by_newest_definition(draft: NodeDraft) -> list[Term]:
    """Many operators got a body long after their last change of meaning. It is rewritten for this opset."""
    own, newest = draft.signature, signature_in(draft.node.op, NEWEST_OPSET)
    require(operator(draft.node).tags & (Tag.ELEMENTWISE | Tag.MATRIX_PRODUCT | Tag.MOVES))
    require(own.positions == newest.positions and own.attributes.keys() <= newest.attributes.keys())
    node = replace(draft.node, args={**defaults(draft.node, draft.program.opsets), **draft.node.args})
    body, terms = _body(draft, node, NEWEST_OPSET)
    for inner in body.nodes:
        names, attributes = split_args(inner, signature_in(inner.op, NEWEST_OPSET))
        inputs: list[Any] = [terms[name] if name else None for name in names]
        if inner.op == "CastLike":
            results = [inputs[0].cast(inputs[1].dtype)]
        else:
            results = draft.call(inner.op, inputs, attributes, len(inner.outputs))
        terms.update(zip(inner.outputs, results, strict=True))
    return [terms[name] for name in draft.node.outputs]


def _defined(draft: NodeDraft) -> list[Term]:
    try:
        return _by_newest_definition(draft)
    except Unfit:
        return _by_definition(draft)


def _fixed_shape(x: Term) -> list[int]:
    return [x.fixed(axis) for axis in range(x.rank)]


def _constants(draft: NodeDraft, others: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The node's operands: `others`, and for the rest their values. Raises Unfit if one of those varies."""
    known = {name: draft.known(draft.term(name)) for name in draft.node.reads if name not in others}
    require(all(values is not None for values in known.values()))
    return {name: values for name, values in known.items() if values is not None} | others


def _by_table(draft: NodeDraft) -> list[Term]:
    """Run the reference on the elements' numbers. Its result says where each element of the real one is."""
    entry, sources = operator(draft.node), {x.name: x for x in draft.carried.values()}
    require((entry.moves or Tag.MOVES in entry.tags) and can_widen(draft.node) and sources)
    require(draft.attribute("reduction", "none") == "none" and not draft.attribute("value"))
    others = (x for index, x in enumerate(draft.inputs) if x and index not in draft.carried)
    require(not any(x.name in sources for x in others))
    numbers, start = {}, 1  # 0 is for the zeros that the operator adds
    for name, x in sources.items():
        size = math.prod(_fixed_shape(x))
        require(start + size <= _LARGEST_TABLE)
        numbers[name], start = (
            np.arange(start, start + size, dtype=np.float64).reshape(_fixed_shape(x)),
            start + size,
        )
    tables = computed(draft.node, _constants(draft, numbers), draft.program.opsets)
    require(all(table.dtype == np.float64 and table.size <= _LARGEST_TABLE for table in tables))
    rows = [x.then("Reshape", (-1,)) for x in sources.values()]
    require(rows[0].dtype != "string")
    elements = draft.constant((0,), rows[0].dtype).then("Concat", *rows, axis=0)
    return [elements.then("Gather", draft.constant(table, "int32", private=True)) for table in tables]


def _precomputed(draft: NodeDraft) -> list[Term]:
    """The results, if no input can change them: the operands are constant or empty, or the results empty."""
    entry = operator(draft.node)
    require(not entry.tags & (Tag.RANDOM | Tag.RANDOM_IN_TRAINING))
    varying = {name: x for name in draft.node.reads if draft.known(x := draft.term(name)) is None}
    filled = [name for name, x in varying.items() if 0 not in x.shape]
    if filled:  # only the data of the first operand may vary, and it must not decide a shape
        require(filled == [draft.node.reads[0]] and Tag.SIZED_BY_VALUES not in entry.tags)
        require(len(draft.node.reads) > 1 or Tag.READS_SHAPE in entry.tags)
        require(draft.recorded_size(varying[filled[0]]) <= _LARGEST_TABLE and varying[filled[0]].rank)
    zeros = {name: np.zeros(_fixed_shape(x), dtypes.numpy_dtype(x.dtype)) for name, x in varying.items()}
    results = computed(draft.node, _constants(draft, zeros), draft.program.opsets)
    most = 0 if filled and Tag.READS_SHAPE not in entry.tags else _LARGEST_TABLE
    require(all(isinstance(result, np.ndarray) and result.size <= most for result in results))
    return [draft.constant(result, dtypes.name_of(result.dtype), private=True) for result in results]


def _by_matrix(draft: NodeDraft) -> Term:
    """For a product with packed weights: the reference's results for unit vectors are its matrix."""
    x, *others = draft.inputs
    require(draft.node.variant and Trait.MATRIX in traits(draft.node) and x and x.rank and x.dtype in FLOATS)
    require(draft.wanted == 1 and x.name not in (other and other.name for other in others))
    count = x.fixed(-1)
    require(count**2 <= MOST_ELEMENTS)
    constants = {
        name: dtypes.widen(values) for name, values in _constants(draft, {x.name: np.zeros(0)}).items()
    }
    tests = np.random.default_rng(0).standard_normal((4, count)) * [[1], [-1], [1e4], [-1e4]]
    rows = np.concatenate([np.zeros((1, count)), np.eye(count), tests])
    results = computed(draft.node, {**constants, x.name: rows}, draft.program.opsets)[0]
    require(results.ndim == 2 and len(results) == len(rows))
    bias, matrix = results[0], results[1 : count + 1] - results[0]
    require(np.allclose(tests @ matrix + bias, results[count + 1 :], 1e-9, 1e-9))  # so it is linear
    weight, added = (draft.constant(each, x.dtype, private=True) for each in (matrix, bias))
    return draft.op("Add", x.then("MatMul", weight), added)


REMEDIES = (
    remedy("multiply by the unpacked weights", 45, _by_matrix),
    remedy("store the result, which no input changes", 1, _precomputed),
    remedy("use ONNX's own definition", 13, rounding_once(_defined)),
    remedy("gather by a table of places", 30, _by_table),
)
