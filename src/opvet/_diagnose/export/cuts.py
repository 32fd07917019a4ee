"""Finds the earliest pair of tensors that stand for each other, though their values differ.

A guess is tried by giving the deployed tensor the source's value. It is right if later tensors then match.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from itertools import islice, permutations

from ..._dialects import Trait, dialect, short_name
from ..._program import Tensor, dtypes
from .alignment import Alignment, equal

Cut = tuple[str, str]  # a deployed value, and the source's

_FIRST_VALUES = 96  # of those that are unmatched, on each side
_GUESSES = 5  # for one value
_LOOSENED = 8  # matches in a row that may have come by chance
_FOLLOWED = 48  # nodes behind a guess


def first_cut(aligned: Alignment, end: Cut) -> Cut:
    """The earliest pair behind `end` that differs, or `end` itself."""
    cut = next((guess for guess in _guesses(aligned, end) if _is_borne_out(aligned, guess, end)), end)
    earlier = _among_operands(aligned, cut) or _by_name(aligned, cut)
    return first_cut(aligned, earlier) if earlier else cut


def behind_chance_matches(aligned: Alignment, cut: Cut, fixed: Collection[str]) -> tuple[Alignment, Cut]:
    """An earlier cut if there is one behind matches that came by chance, with the alignment for it.

    A faulty node may give another of the source's values, or just its own operand. `fixed` are earlier cuts.
    """
    loose, flow = aligned.fork(), aligned.flow
    for _ in range(_LOOSENED):
        wanted = {loose.matched.get(its) for its in loose.source_part(cut[1]).inputs}
        computed = (name for name in loose.part(cut[0]).inputs if name in loose.pairs and name in flow.writer)
        suspects = [name for name in computed if name not in fixed and _may_be_chance(loose, name, wanted)]
        if not suspects:
            break
        for name in suspects:
            loose.unpin(name)
    if loose.pairs == aligned.pairs or (earlier := first_cut(loose, cut))[0] not in aligned.pairs:
        # Calls may have been left out. Then the node before them is blamed, and not the one after.
        loose = aligned.fork()
        for name in (loose.part(cut[0]).inputs.keys() & loose.pairs.keys() & flow.writer.keys()) - {*fixed}:
            if flow.program.nodes[flow.writer[name]].reads:
                loose.unpin(name)
        earlier = first_cut(loose, cut)
    values = aligned.source.values
    if earlier[0] not in aligned.pairs or equal(values[earlier[1]], values[cut[1]]):
        return aligned, cut  # a node that passes the right value on proves nothing
    later = {earlier[0]}
    for node in flow.program.nodes:
        later.update(name for name in node.outputs if not later.isdisjoint(node.reads) and name not in fixed)
    for name in later & loose.pairs.keys():
        loose.unpin(name)
    trial = loose.fork()
    trial.pin(*earlier)
    list(trial.run(trial.after(earlier[0])))
    # Other nodes may read that value too, and be right with it as it is.
    return (loose, earlier) if trial.pairs.keys() >= aligned.pairs.keys() & later else (aligned, cut)


def _may_be_chance(aligned: Alignment, name: str, wanted: Collection[str | None]) -> bool:
    """Whether the source's part does not read this value, or it is there twice, or its node is idle."""
    node, tensor = aligned.flow.program.nodes[aligned.flow.writer[name]], aligned.values[name]
    operands = [aligned.values[read] for read in node.reads if read in aligned.values]
    idle = any(each.shape == tensor.shape and equal(each, tensor) for each in operands)
    twice = list(aligned.pairs.values()).count(aligned.pairs[name]) > 1
    return bool(operands) and (idle or twice or aligned.matched.get(aligned.pairs[name]) not in wanted)


def _unmatched(aligned: Alignment, end: Cut) -> tuple[list[str], list[str]]:
    """The values on each side that lie between matched ones and `end`."""
    ours = aligned.flow.results(aligned.flow.behind(end[:1], aligned.settled))
    source = aligned.source
    theirs = source.flow.results(source.flow.behind(end[1:], aligned.matched))
    return (
        [name for name in ours if name != end[0] and name not in aligned.settled],
        [its for its in theirs if its in source.values and its not in aligned.matched],
    )


def _guesses(aligned: Alignment, end: Cut) -> Iterator[Cut]:
    source = aligned.source
    ours, theirs = _unmatched(aligned, end)
    theirs = [*theirs[:_FIRST_VALUES], *aligned.source_part(end[1]).inputs]
    roots = {
        its: {aligned.matched.get(name, name) for name in aligned.source_part(its).inputs}
        | {aligned.matched.get(its)}
        for its in theirs
        if its not in source.flow.tangled
    }
    last_read = (
        source.flow.program.nodes[source.flow.writer[end[1]]].reads if end[1] in source.flow.writer else ()
    )
    shapes = {source.values[its].shape for its in roots}
    # Shapes are worked out in many small tensors, which have no counterpart.
    ours = [
        name
        for name in ours
        if not ((x := aligned.values.get(name)) and x.constant and x.shape not in shapes)
    ]
    for same_shape in (True, False):
        for name in ours[:_FIRST_VALUES]:
            tensor, part = aligned.values.get(name), aligned.part(name)
            fed = {aligned.matched.get(aligned.pairs.get(each, ""), each) for each in part.inputs}
            if not same_shape:
                names = [its for its in roots if _may_be_misshapen(tensor, source.values[its])]
            else:
                names = [its for _, its in source.nearest(tensor) if its in roots] if tensor else []
            names.sort(key=lambda its: its not in last_read)
            constant = bool(tensor and tensor.constant)
            related = (its for its in names if constant or roots[its] & fed or its not in source.flow.writer)
            yield from ((name, its) for its in islice(related, _GUESSES))
            if tensor is None:
                break  # nothing behind it has run


def _may_be_misshapen(tensor: Tensor | None, theirs: Tensor) -> bool:
    if tensor is None or theirs.constant:
        return not theirs.constant
    same_kind = dtypes.is_float(tensor.dtype) == dtypes.is_float(theirs.dtype)
    return same_kind and not tensor.constant and tensor.shape != theirs.shape


def _is_borne_out(aligned: Alignment, guess: Cut, end: Cut) -> bool:
    trial, values = aligned.fork(), aligned.source.values
    trial.pin(*guess)
    needed = set(aligned.flow.behind(end[:1], aligned.settled))
    for name in trial.run(islice(filter(needed.__contains__, trial.after(guess[0])), _FOLLOWED)):
        its, tensor = trial.pairs[name], trial.values[name]
        if name == end[0] and _is_same(trial, end):
            return True
        telling = tensor.size and (tensor.values != tensor.values.flat[0]).any() and name not in trial.moved
        new = its not in aligned.matched and name not in aligned.pairs
        if telling and new and not equal(values[its], values[guess[1]]):
            return True
    return False


def _is_same(aligned: Alignment, cut: Cut) -> bool:
    values = aligned.source.values
    ours = values.get(aligned.pairs.get(cut[0], ""))
    return bool(ours and ours.shape == values[cut[1]].shape and equal(ours, values[cut[1]]))


def _among_operands(aligned: Alignment, cut: Cut) -> Cut | None:
    """Where two faulty branches meet, neither is borne out alone. So all operands are tried together."""
    flow, source = aligned.flow, aligned.source
    if cut[0] not in flow.writer or cut[1] not in source.flow.writer:
        return None
    open_ours, open_theirs = _unmatched(aligned, cut)
    index = flow.writer[cut[0]]
    ours = [name for name in flow.program.nodes[index].reads if name in open_ours and name in aligned.values]
    theirs = [
        its for its in source.flow.program.nodes[source.flow.writer[cut[1]]].reads if its in open_theirs
    ]
    for order in islice(permutations(theirs), 6) if 1 < len(ours) == len(theirs) else ():
        trial, guesses = aligned.fork(), list(zip(ours, order, strict=True))
        for guess in guesses:
            trial.pin(*guess)
        if cut[0] in list(trial.run([index])) and _is_same(trial, cut):
            return guesses[0]
    return None


def _by_name(aligned: Alignment, cut: Cut) -> Cut | None:
    """Where one fault follows another, no guess is borne out. Exporters name values after the source's."""
    flow, source = aligned.flow, aligned.source
    ours, theirs = _unmatched(aligned, cut)
    traits = dialect(source.flow.program.dialect).traits
    last = source.flow.program.nodes[source.flow.writer[cut[1]]] if cut[1] in source.flow.writer else None
    for its in (its for its in theirs[:_FIRST_VALUES] if its != cut[1] and last):
        node = source.flow.program.nodes[source.flow.writer[its]]
        op, tensor = _letters(short_name(node.op)), source.values[its]
        for name in ours[:_FIRST_VALUES]:
            own = flow.program.nodes[flow.writer[name]]
            if name not in aligned.values or aligned.values[name].shape != tensor.shape:
                continue
            alone = {aligned.matched[read] for read in node.reads if read in aligned.matched} & set(own.reads)
            alike = alone and Trait.EXACT not in traits(node) and _letters(own.op).startswith(op)
            if name == its or _letters(name) == op or alike:
                return name, its
    return None


def _letters(name: str) -> str:
    """Such as "avgpool2d" for `avg_pool2d_3`."""
    return re.sub(r"_\d+$|_", "", name.lower())
