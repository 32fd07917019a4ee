"""Remedies that add copies, so that an optimiser cannot fuse nodes or see that an operand is constant."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ..._dialects import Tag
from ..._dialects.onnx import operator
from ..._program import Program, dtypes
from ..search import Remedy
from .draft import MOST_ELEMENTS, NodeDraft, Term, Unfit, require, rewritten

_Copy = Callable[[NodeDraft, Term], Term]
_SMALL = 64  # elements of an integer constant that may well be a shape, and so has to stay constant


def _concatenated(draft: NodeDraft, x: Term) -> Term:
    """A plain copy: a Concat of one operand."""
    require(x.rank)
    return x.then("Concat", axis=0)


def _gathered(draft: NodeDraft, x: Term) -> Term:
    """An opaque copy: element 0 of `[x]`, where the 0 is computed from an input at run time."""
    nodes, inputs = draft.program.nodes, draft.program.inputs
    # In a whole model, an input of a later node may itself depend on this one.
    at_hand = [name for node in nodes[: nodes.index(draft.node) + 1] for name in node.reads if name in inputs]
    varying = [name for name in at_hand if not inputs[name].constant and inputs[name].dtype != "string"]
    require(varying)
    source = draft.term(min(varying, key=lambda name: inputs[name].size))
    first = source.then("Reshape", (-1,)).slice(0, 0, 1).cast("float32")
    never_empty = first.then("Concat", (0,), axis=0).slice(0, 0, 1)
    zero = ((never_empty > 0) & (never_empty < 0)).cast("int64").then("Squeeze", axes=(0,))
    return x.then("Unsqueeze", axes=(0,)).then("Gather", zero, axis=0)


def _with_copies(draft: NodeDraft, chosen: Callable[[str], bool], copy: _Copy) -> Sequence[Term]:
    copies = {}
    for name in filter(chosen, draft.node.reads):
        try:
            copies[name] = copy(draft, draft.term(name)).name
        except Unfit:
            continue
    require(copies)
    outputs = tuple(name and draft.names.fresh(draft.node.op) for name in draft.node.outputs)
    draft.nodes.append(replace(draft.node.renamed(lambda name: copies.get(name, name)), outputs=outputs))
    return [Term(draft, name, "") for name in outputs]


def _between(program: Program, faulty: Sequence[int], copy: _Copy, every: bool) -> Program | None:
    """Copy the values that pass between the faulty nodes: for the first reader, or for `every` one."""
    inner = {name for index in faulty for name in program.nodes[index].outputs}
    readers = [index for index in faulty if inner.intersection(program.nodes[index].reads)]
    if every and len(readers) < 2:
        return None  # the same as the first alone
    rewrite = partial(_with_copies, chosen=inner.__contains__, copy=copy)
    return rewritten(program, readers if every else readers[:1], rewrite)


def _operands(program: Program, faulty: Sequence[int], constant: bool) -> Program | None:
    """Copy the constant inputs of the faulty nodes, or those that are not constant."""

    def chosen(name: str) -> bool:
        tensor = program.inputs.get(name)
        if tensor is None or tensor.constant != constant:
            return False
        return not constant or dtypes.is_float(tensor.dtype) or tensor.size > _SMALL or name in data

    data = {ref.name for node in program.nodes if (ref := node.args.get("indices"))}
    data.update(
        name for node in program.nodes if Tag.ELEMENTWISE in operator(node).tags for name in node.reads
    )
    return rewritten(program, faulty, partial(_with_copies, chosen=chosen, copy=_gathered))


def _stored_anew(draft: NodeDraft, x: Term) -> Term:
    """A constant as raw bytes, for an importer that misreads the form in which the file holds it."""
    values = draft.known(x)
    require(values is not None and values.size <= MOST_ELEMENTS)
    return draft.constant(values, x.dtype, private=True)


def _constants_anew(program: Program, faulty: Sequence[int]) -> Program | None:
    return rewritten(
        program, faulty, partial(_with_copies, chosen=program.inputs.__contains__, copy=_stored_anew)
    )


REMEDIES = (
    Remedy("store the constants anew", 7, _constants_anew),
    Remedy("break the fusion with a copy", 2, partial(_between, copy=_concatenated, every=False)),
    Remedy("break every fusion with copies", 4, partial(_between, copy=_concatenated, every=True)),
    Remedy("break the fusion with an opaque copy", 5, partial(_between, copy=_gathered, every=False)),
    Remedy("break every fusion with opaque copies", 9, partial(_between, copy=_gathered, every=True)),
    Remedy("pass constants through an opaque copy", 8, partial(_operands, constant=True)),
    Remedy("pass operands through an opaque copy", 8, partial(_operands, constant=False)),
)
