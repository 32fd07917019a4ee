"""Computing some values of a half-precision graph in float32, between casts."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from ..._program import Blob, Node, Program, Symbol, dtypes
from ..precision import HALVES
from .building import GraphBuilder, Names, Term, renamed
from .definitions import can_widen


def with_wide_values(
    program: Program, types: Mapping[str, str], wide: Collection[str], constants: Mapping[str, np.ndarray]
) -> Program:
    """The Program with these results in float32, and with new float32 values for these constants.

    A node that gives or reads one of them is computed in float32. All other values keep their `types`, and
    so does a new constant that its type can hold.
    """
    builder = GraphBuilder(program.opsets.get("", 0), Names.outside(program))
    is_wide = {name for name in (*wide, *constants) if types.get(name) in HALVES}
    fitting = {name for name in is_wide & constants.keys() if _fits(constants[name], types[name])}
    restored = {name: builder.constant(constants[name], types[name], True).name for name in sorted(fitting)}
    types, is_wide = {**types, **{new: types[old] for old, new in restored.items()}}, is_wide - fitting
    single = {name: builder.constant(x, "float32", True) for name, x in constants.items() if name in is_wide}

    def in_float32(name: str) -> str:
        if types.get(name) in HALVES and name not in single:
            single[name] = Term(builder, name, types[name]).cast("float32")
        return single[name].name if name in single else name

    for node in (renamed(each, restored) for each in program.nodes):
        if is_wide.isdisjoint((*node.reads, *node.outputs)):
            builder.nodes.append(node)
        elif not _widens(node):
            narrow = {name: single[name].cast(types[name]).name for name in is_wide.intersection(node.reads)}
            builder.nodes.append(renamed(node, narrow))
            is_wide.difference_update(node.outputs)
        else:
            halves = [name for name in node.outputs if types.get(name) in HALVES]
            made = {name: name if name in is_wide else builder.names.fresh(name) for name in halves}
            wider = renamed(node, {name: in_float32(name) for name in node.reads} | made)
            builder.nodes.append(replace(wider, args={k: _in_float32(arg) for k, arg in wider.args.items()}))
            for name, result in made.items():
                if name in is_wide:
                    single[name] = Term(builder, name, "float32")
                else:
                    builder.name_result(Term(builder, result, "float32").cast(types[name]), name)
    return builder.rebuilt(program)


def _fits(values: np.ndarray, dtype: str) -> bool:
    return np.allclose(dtypes.widen(dtypes.convert(values, dtype)), values, rtol=2**-7, atol=0)


def _widens(node: Node) -> bool:
    """A subgraph or a tensor among its attributes fixes the types of a node."""
    fixed = any(isinstance(arg, Blob) for arg in node.args.values())
    return not fixed and (can_widen(node) or node.op == "CastLike")


def _in_float32(arg: object) -> object:
    return Symbol("dtype", "float32") if isinstance(arg, Symbol) and arg.name in HALVES else arg
