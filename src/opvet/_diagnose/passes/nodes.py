"""Shrinking passes that remove nodes and outputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..._dialects import dialect
from ..._errors import InvalidProgram, NoReference
from ..._program import GRADIENT, Program, edits, roles
from ..._program.cut import Trace
from ..gradients import differentiated, gradient_index
from ..search import Likeness, Search

_FEW_NODES = 4


def _trace(program: Program) -> Trace | None:
    try:
        return dialect(program.dialect).trace(program)
    except (InvalidProgram, NoReference):
        return None


def keep_wrong_output(search: Search) -> None:
    """Keep only the result that shows the fault, and the nodes that it is computed from."""
    program, subject = search.best, search.outcome.subject
    if (
        subject in program.outputs
        and len(program.nodes) > 1
        and (nodes := edits.needed(program.nodes, [subject]))
    ):
        search.attempt(edits.pruned(replace(program, nodes=tuple(nodes), outputs=(subject,))))


def _smaller_sets(kept: Sequence[int], size: int) -> Iterator[list[int]]:
    """Runs of `size` nodes alone, then everything but each such run, from the ends inwards."""
    starts = sorted(range(0, len(kept), size), key=lambda start: min(start, len(kept) - size - start))
    if 2 * size >= len(kept) or len(kept) <= _FEW_NODES:
        yield from (list(kept[start : start + size]) for start in starts)
    yield from ([*kept[:start], *kept[start + size :]] for start in starts)


def cut_nodes(search: Search) -> None:
    """Leave out runs of nodes, long ones first. The reference's values replace their results."""
    program = search.best
    trace = _trace(program) if len(program.nodes) > 1 else None
    if trace is None:
        return
    gradient = gradient_index(program)

    def attempt(indices: Sequence[int]) -> bool:
        cut = trace.cut(indices)
        if search.attempt(cut, Likeness.VERDICT):
            return True
        if gradient is None or cut is None or gradient_index(search.best) is None:
            return False
        # The old gradient node speaks of values that are gone, so what is left gets one of its own.
        forward = trace.cut([index for index in indices if index < gradient])
        if forward is None or not forward.nodes:
            return False
        return search.attempt(differentiated(forward), Likeness.VERDICT)

    kept = list(range(len(program.nodes)))
    size = (len(kept) + 1) // 2
    while size and len(kept) > 1:
        smaller = next((part for part in _smaller_sets(kept, size) if part and attempt(part)), None)
        kept = smaller or kept
        size = min(size, (len(kept) + 1) // 2) if smaller else size // 2


def bypass_nodes(search: Search) -> None:
    """Take a node out of the middle of a chain, and hand its operand on."""
    for index in reversed(range(len(search.best.nodes))):
        program = search.best
        node = program.nodes[min(index, len(program.nodes) - 1)]
        if len(program.nodes) < 3 or node.op == GRADIENT or set(node.outputs) & set(program.outputs):
            continue
        rest = replace(program, nodes=tuple(other for other in program.nodes if other is not node))
        for _, operand in list(roles.slots(node))[:2]:
            names = dict.fromkeys(node.outputs, operand)
            bypassed = edits.pruned(rest.renamed(lambda name, names=names: names.get(name, name)))  # type: ignore[misc]
            if search.attempt(bypassed, Likeness.VERDICT):
                break


def drop_outputs(search: Search) -> None:
    """Leave out gradients, and outputs that other nodes read anyway."""
    for name in search.best.outputs:
        program = search.best
        if len(program.outputs) < 2 or name not in program.outputs:
            continue
        fewer = replace(program, outputs=tuple(other for other in program.outputs if other != name))
        index = gradient_index(program)
        if index is not None and name in (node := program.nodes[index]).outputs and len(node.outputs) > 1:
            pairs = [pair for pair in zip(node.args["inputs"], node.outputs, strict=True) if pair[1] != name]
            sources, outputs = zip(*pairs, strict=True)
            node = replace(node, args={**node.args, "inputs": sources}, outputs=outputs)
            search.attempt(replace(fewer, nodes=(*program.nodes[:index], node, *program.nodes[index + 1 :])))
        elif any(name in node.reads for node in program.nodes):
            search.attempt(fewer)
