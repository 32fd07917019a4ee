"""Which of a Program's results share memory with its inputs, or with each other."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from itertools import combinations

import numpy as np
import torch

from ..._errors import InvalidProgram, NoReference
from ..._program import GRADIENT, Program
from ..._program.graph import refs_in
from ..contract import Alias
from ..isolation import isolated
from .arrays import to_numpy
from .interpreter import Interpreter
from .schema import signature


def wrong_alias(program: Program, overlaps: Mapping[str, Collection[str]]) -> Alias | None:
    """See `Dialect.wrong_alias`. Schemas settle most pairs, and eager PyTorch on the CPU the rest."""
    may, must = _owners(program)
    if not must and not any(overlaps.values()):
        return None
    place = {name: at for at, name in enumerate([*program.outputs, *program.inputs]) if name in overlaps}
    seen = {(name, other) for other in place for name in overlaps[other] if place[name] < place[other]}
    seen |= {(name, other) for name in place for other in overlaps[name] if place[name] < place[other]}
    suspects = [
        Alias(*pair, shared=True)
        for pair in seen
        if len(owners := {may.get(name, name) for name in pair}) > 1 and None not in owners
    ]
    families: dict[str, list[str]] = {}
    for name in place:
        families.setdefault(must.get(name, name), []).append(name)
    pairs = (pair for family in families.values() for pair in combinations(family, 2))
    suspects += [Alias(*pair, shared=False) for pair in pairs if pair not in seen]
    suspects.sort(key=lambda alias: (place[alias.result], place[alias.other]))
    return first_unlike_eager(program, suspects) if suspects else None


def _owners(program: Program) -> tuple[dict[str, str | None], dict[str, str]]:
    """For each value, the one whose memory it may be in, and the one whose memory it must be in.

    A gradient may be in any, which None stands for: autograd hands tensors on where it can.
    """
    may: dict[str, str | None] = {}
    must: dict[str, str] = {}
    for node in program.nodes:
        if node.op == GRADIENT:
            may |= dict.fromkeys(node.outputs)
            continue
        declared = signature(node)
        sources = [ref.name for key in declared.writes for ref in refs_in(node.args.get(key))]
        if declared.views and not node.args.get("copy"):
            sources = [*node.reads[:1]] * len(node.outputs)
        for name, source in zip(node.outputs, sources, strict=False):
            may[name] = may.get(source, source)
            if declared.writes or _is_true_view(node.op):
                must[name] = must.get(source, source)
    return may, must


@cache
def _is_true_view(op: str) -> bool:
    """Each true view has a twin that copies. `reshape`, `contiguous` and `to` may do either."""
    return hasattr(torch.ops.aten, f"{op.partition('.')[2]}_copy")


@isolated
def first_unlike_eager(program: Program, suspects: Sequence[Alias]) -> Alias | None:
    eager = Interpreter(program)
    try:
        tensors = eager.run() | eager.inputs
    except (InvalidProgram, NoReference):
        return None
    for alias in suspects:
        if np.shares_memory(to_numpy(tensors[alias.result]), to_numpy(tensors[alias.other])) != alias.shared:
            return alias
    return None
