"""Other ways to write a call: with a related operator, or with an argument left out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from .._dialects import Tag, dialect, dialect_of, operator_named
from .._program import Program, edits


def family_of(op: str) -> str | None:
    """The name of the group of operators that backends tend to serve with one kernel, if it is in one."""
    return operator_named(op).family or None


def kernel_of(op: str) -> str:
    """A name that is equal for operators that are likely to share a kernel."""
    return family_of(op) or op.rstrip("_")


def siblings(op: str) -> list[str]:
    """The other operators of its family."""
    family = family_of(op)
    return [other for other in dialect(dialect_of(op)).family(family) if other != op] if family else []


def by_rank(program: Program) -> Program:
    """See `Dialect.by_rank`."""
    return dialect(program.dialect).by_rank(program)


def respelt(program: Program, op: str) -> Iterator[Program]:
    """Proposals for a one-node Program as a call of a sibling, with axes added or taken away to fit."""
    (node,), sibling = program.nodes, operator_named(op)
    args = {sibling.renames.get(key, key): arg for key, arg in node.args.items()}
    program = replace(program, nodes=(replace(node, op=op, args=args),))
    yield program
    axis = 0 if Tag.MATRIX_PRODUCT in sibling.tags else 2  # a batch axis, or the first axis of an image
    for edit in (edits.with_axis, edits.without_axis):
        changed = program
        for _ in range(2):
            if edits.highest_rank(changed) < axis + 1:
                break
            *_, changed = changed, *edit(changed, axis)
            yield changed


def without_argument(program: Program, index: int, key: str) -> Iterator[Program]:
    """Proposals with an attribute of node `index` back at its default, or an optional operand left out."""
    nodes = dialect(program.dialect).without_argument(program.nodes[index], key)
    return (edits.with_node(program, index, node) for node in nodes)
