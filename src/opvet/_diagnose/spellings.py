"""Operators that backends tend to serve with one kernel, and the same call spelt with each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from .._program import Node, Program, edits

_FAMILIES: Mapping[str, tuple[str, ...]] = {
    "compare": (
        *(f"aten.{op}" for op in ("gt", "lt", "ge", "le", "eq", "ne")),
        *("Greater", "Less", "GreaterOrEqual", "LessOrEqual", "Equal"),
    ),
    "arithmetic": (*(f"aten.{op}" for op in ("add", "sub", "mul", "div")), "Add", "Sub", "Mul", "Div"),
    "extremum": ("aten.maximum", "aten.minimum", "Max", "Min"),
    "softmax": ("aten.softmax", "aten._softmax"),
    "matmul": tuple(f"aten.{op}" for op in ("mm", "bmm", "matmul", "linear", "addmm", "baddbmm")),
    "conv": tuple(f"aten.{op}" for op in ("conv1d", "conv2d", "conv3d", "convolution")),
    "conv_transpose": tuple(f"aten.conv_transpose{n}d" for n in "123"),
    "max_pool": tuple(f"aten.max_pool{n}d" for n in "123"),
    "avg_pool": tuple(f"aten.avg_pool{n}d" for n in "123"),
}
_FAMILY_OF = {op: family for family, ops in _FAMILIES.items() for op in ops}
_RENAMED = {"aten.matmul": {"mat2": "other"}, "aten.mm": {"other": "mat2"}, "aten.bmm": {"other": "mat2"}}


def family_of(op: str) -> str | None:
    return _FAMILY_OF.get(op)


def kernel_of(op: str) -> str:
    """Equal for operators that are likely to share a kernel."""
    return family_of(op) or op.rstrip("_")


def siblings(op: str) -> list[str]:
    ops = _FAMILIES.get(_FAMILY_OF.get(op, ""), ())
    return [other for other in ops if other != op and other.startswith("aten.") == op.startswith("aten.")]


def by_rank(program: Program) -> Program:
    """With each `convolution` under the name that users call it by, for triggers to be matched against."""

    def named(node: Node) -> Node:
        weight = node.op == "aten.convolution" and program.inputs.get(node.args["weight"].name)
        if not weight:
            return node
        transposed = node.args.get("transposed")
        unused = ("transposed",) if transposed else ("transposed", "output_padding")
        args = {key: arg for key, arg in node.args.items() if key not in unused}
        op = f"aten.conv{'_transpose' if transposed else ''}{len(weight.shape) - 2}d"
        return replace(
            node, op=op, args=args, variant="input" if transposed and len(weight.shape) > 3 else ""
        )

    return replace(program, nodes=tuple(map(named, program.nodes)))


def respelt(program: Program, op: str) -> Iterator[Program]:
    """Proposals for a one-node Program as a call of a sibling, with axes added or taken away to fit."""
    (node,) = program.nodes
    names = _RENAMED.get(op, {})
    args = {names.get(key, key): arg for key, arg in node.args.items()}
    program = replace(program, nodes=(replace(node, op=op, args=args),))
    yield program
    axis = 0 if family_of(op) == "matmul" else 2
    for edit in (edits.with_axis, edits.without_axis):
        changed = program
        for _ in range(2):
            if edits.highest_rank(changed) < axis + 1:
                break
            *_, changed = changed, *edit(changed, axis)
            yield changed
