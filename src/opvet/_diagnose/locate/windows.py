"""Which groups of nodes to check together, for faults of fusion, layout, aliasing and memory planning."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from ..._dialects import Tag, Trait, dialect, operator_of
from ..._program import GRADIENT
from .parts import Parts

_CONE_NODES = 12
_LONG_WINDOW_NODES = 64

Window = frozenset[int]
"""Some nodes of a model, by index, that are checked together."""


def cone(parts: Parts, last: int, usable: Collection[int]) -> Window:
    """A node with its nearest producers. It ends at that node, so no later one can mask a fault.

    Products and convolutions take most of the time, so a cone has at most two products or one convolution.
    Convolutions do not fuse with each other, while the two products of attention do.
    """
    traits = dialect(parts.trace.program.dialect).traits
    chosen: set[int] = set()
    pending, cost = [last], 0
    while pending and len(chosen) < _CONE_NODES:
        index = pending.pop(0)
        node = parts.nodes[index]
        if index in chosen or index not in usable:
            continue
        if Trait.MATRIX in traits(node):
            weight = 2 if Tag.CONVOLUTION in operator_of(node).tags else 1
            if cost + weight > 2:
                continue
            cost += weight
        chosen.add(index)
        pending += parts.producers(index)
    return frozenset(chosen)


def neighbourhood(parts: Parts, window: Window, usable: Collection[int]) -> Window:
    """A window with the cheap nodes up to three steps before and after it."""
    traits = dialect(parts.trace.program.dialect).traits
    chosen = set(window)
    for _ in range(3):
        near = {producer for index in chosen for producer in parts.producers(index)}
        outputs = [name for index in chosen for name in parts.nodes[index].outputs]
        near.update(reader for name in outputs for reader in parts.trace.readers.get(name, ()))
        chosen.update(
            index for index in near if index in usable and Trait.MATRIX not in traits(parts.nodes[index])
        )
    return frozenset(chosen)


def long_windows(parts: Parts, usable: Collection[int]) -> Iterator[Window]:
    """Long runs of nodes that overlap by half, for fusions and reuse of memory that no cone has."""
    order = [index for index in in_order(parts) if index in usable]
    step = _LONG_WINDOW_NODES // 2
    for start in range(0, max(len(order) - step, 1), step):
        window = order[start : start + _LONG_WINDOW_NODES]
        yield frozenset(parts.ancestors(window, parts.folded.intersection(usable)))
    for index, node in enumerate(parts.nodes):
        if node.op == GRADIENT:  # it has a meaning only with its forward pass
            yield frozenset(other for other in usable if other < index) | {index}


def in_order(parts: Parts) -> list[int]:
    """The nodes with each producer close to its first consumer, wherever the file has put it."""
    if parts.features.has_mutation:
        return list(range(len(parts.nodes)))  # with mutation, the order is part of the meaning
    placed: dict[int, None] = {}
    for root, node in enumerate(parts.nodes):
        if any(name in parts.trace.readers for name in node.outputs):
            continue
        stack = [root]
        while stack:
            waiting = [producer for producer in parts.producers(stack[-1]) if producer not in placed]
            if waiting:
                stack.append(min(waiting))
            else:
                placed[stack.pop()] = None
    return [index for index in placed if index not in parts.folded]


def twins(parts: Parts, window: Window) -> Iterator[Window]:
    """The other places where the same operators feed each other in the same way, whatever their shapes."""
    nodes, writer, last = parts.nodes, parts.trace.writer, max(window)
    for start in (index for index, node in enumerate(nodes) if node.op == nodes[last].op and index != last):
        pairs = {last: start}
        for own in sorted(window, reverse=True):
            other = pairs.get(own)
            if other is None or nodes[other].op != nodes[own].op:
                break
            for name, its in zip(nodes[own].reads, nodes[other].reads, strict=False):
                if writer.get(name) in window and its in writer:
                    pairs[writer[name]] = writer[its]
        else:
            yield frozenset(pairs.values())
