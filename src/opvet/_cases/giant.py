"""The cases of `--giant`: a small call (the tile), repeated along one axis until a 32-bit index overflows."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, groupby, product

from .._dialects import Tag, Trait, has_tag
from .._errors import InvalidProgram, NoReference
from .._judge.giant import Tiling
from .._program import Layout, Program, Recipe, dtypes, edits, giant, resize, roles
from . import borrowed, cover
from .borrowed.sample import BorrowedSample
from .case import CaseKind, CaseSource, Selection, SweepCase
from .families import FAMILIES
from .form import Form
from .schedule import interleave
from .variations import extents, in_dtype, main_input, preconditions


@dataclass(frozen=True)
class Limit:
    """A size at which a 32-bit index or offset overflows."""

    count: int
    unit: str  # "elements" or "bytes"

    def __str__(self) -> str:
        return f"past 2^{self.count.bit_length() - 1} {self.unit}"


# The first also shows most faults of the lower limits. Those are for devices with less memory.
LIMITS = (Limit(2**32, "elements"), Limit(2**31, "elements"), Limit(2**32, "bytes"), Limit(2**31, "bytes"))
_WIDTHS = (1024, 4096, 256, 64, 1000, 129, 8, 3)  # kernels pick their method by a row's length and alignment
_NARROW_FIRST = ("float16", "bfloat16", "uint8", "int8", "bool", "float32", "int16", "int32")
_MOST_TERMS = 4096
_ATTEMPTS = 4
_BORROWED_WEIGHT = 0.1


@dataclass(frozen=True)
class _GiantOperator:
    """An operator with a way to get small calls of it."""

    ops: tuple[str, ...]
    name: str
    dtypes: Sequence[str]
    weight: float
    example: Callable[[str, random.Random], Program | None]


def source(deadline: float) -> CaseSource:
    families = cover.source("families", FAMILIES)
    return CaseSource("giant", partial(_cases, deadline), families.operators)


def _cases(deadline: float, selection: Selection) -> Iterator[SweepCase]:
    forms = [form for family in FAMILIES for form in family.forms_in(selection.dialect)]
    own = _wanted(map(_of_form, sorted(forms, key=lambda form: -form.weight)), selection)
    yield from (_case(subject, selection, 0) for subject in own)
    described = {op for subject in own for op in subject.ops}
    others: list[_GiantOperator] = []
    if selection.ops is None or not selection.ops <= described:
        samples = sorted(borrowed.samples(selection.dialect, deadline), key=lambda sample: sample.op)
        groups = (
            list(group) for op, group in groupby(samples, lambda sample: sample.op) if op not in described
        )
        others = _wanted(map(_of_samples, groups), selection)
    yield from interleave(
        (subject.weight, map(partial(_case, subject, selection), count(subject in own)))
        for subject in (*own, *others)
    )


def _wanted(subjects: Iterable[_GiantOperator], selection: Selection) -> list[_GiantOperator]:
    wanted = list(filter(selection.wants_dtype, (*_NARROW_FIRST, *sorted(selection.dtypes or ()))))
    narrowed = (
        replace(subject, dtypes=[dtype for dtype in wanted if dtype in subject.dtypes])
        for subject in subjects
        if selection.wants_op(*subject.ops)
    )
    return [subject for subject in narrowed if subject.dtypes]


def _of_form(form: Form) -> _GiantOperator:
    return _GiantOperator(
        (form.operator,), f"{form.op} {form.name}", form.dtypes, form.weight, partial(cover.example, form)
    )


def _of_samples(samples: Sequence[BorrowedSample]) -> _GiantOperator:
    def example(dtype: str, rng: random.Random) -> Program | None:
        program = rng.choice(samples[:4]).program
        return program and in_dtype(preconditions.refilled(program, rng), dtype, rng)

    first = samples[0]
    return _GiantOperator((first.op,), first.op, (first.dtype, *first.dtypes), _BORROWED_WEIGHT, example)


def _case(subject: _GiantOperator, selection: Selection, turn: int) -> SweepCase:
    """An operator's case number `turn`. Case 0 is the likeliest to fit and to fail; later ones vary more."""
    rng = selection.random("giant", subject.name, turn)
    limit = LIMITS[turn // 2 % len(LIMITS) if turn % 2 else 0]
    dtype = rng.choice(subject.dtypes[: 2 + turn]) if turn else subject.dtypes[0]
    width = rng.choice(_WIDTHS) if turn else _WIDTHS[0]
    backward = turn % 3 == 2 and dtypes.is_float(dtype)

    def build() -> Program | None:
        own = selection.random("giant", subject.name, turn, "build")
        for _ in range(_ATTEMPTS):
            small = subject.example(dtype, own)
            for tile in _tiles(small, width, own, shuffled=turn > 0) if small else ():
                if program := _repeated_past(
                    _differentiated(tile, own) if backward else tile, limit, own if turn else None
                ):
                    return program
        return None

    return SweepCase(subject.ops, dtype, CaseKind.GIANT, build, f"{limit}{', backward' * backward}")


def _tiles(small: Program, width: int, rng: random.Random, shuffled: bool) -> Iterator[Program]:
    """Candidate tiles: one axis of the main operand has `giant.PERIOD` rows, and another is near `width`."""
    name = main_input(small)
    if name is None or has_tag(small, Tag.CONDITIONED) or not extents.axes(small):
        return
    rank = len(small.inputs[name].shape)
    small = edits.with_fields(small, small.inputs, layout=Layout())
    axes = list(range(rank))
    if shuffled and rng.random() < 0.4:
        rng.shuffle(axes)
    for axis in axes[:3]:
        tile = _grown(small, name, axis, giant.PERIOD)
        if tile is None:
            continue
        across = [other for other in reversed(range(rank)) if other != axis]
        if shuffled and rng.random() < 0.3:
            rng.shuffle(across)
        for slim in (False, True):
            start = _grown(extents.slimmed(small, name, axis), name, axis, giant.PERIOD) if slim else tile
            tries = product((width, width // 8 or 1) if slim else (width,), across[:2])
            wider = (_grown(start, name, other, extent) for extent, other in tries) if start else ()
            if wide := next(filter(None, wider), None):
                tile = wide
                break
        if shuffled and rank > 3 and rng.random() < 0.4:
            tile = edits.with_fields(tile, [name], layout=Layout.channels_last(rank))
        yield _with_distinct_rows(tile, rng)
        # An index may be shorter than what it indexes, but must be as long if the rows are to be alike.
        beside = {
            key: resize.with_extent(tensor, axis, giant.PERIOD)
            for key, tensor in tile.inputs.items()
            if len(tensor.shape) == rank and giant.PERIOD not in tensor.shape
        }
        if beside and roles.index_inputs(tile):
            yield _with_distinct_rows(edits.with_inputs(tile, beside), rng)


def _grown(program: Program, name: str, axis: int, extent: int) -> Program | None:
    found = extents.growth(program, name, axis)
    if found is None or not found.fits(extent):
        return None
    grown = resize.resize(program, found.variable, extent)
    return grown if extents.evaluated(grown) else None


def _with_distinct_rows(tile: Program, rng: random.Random) -> Program:
    """Use normal values. Equal rows would hide a misplaced one, and NaNs an unwritten one."""
    if preconditions.all_have(tile, Trait.SUMS):
        return tile
    plain = {
        name: edits.with_values(tensor, Recipe("normal", rng.getrandbits(24)))
        for name in preconditions.free_inputs(tile)
        if getattr((tensor := tile.inputs[name]).data, "kind", "") == "assorted"
    }
    return edits.with_inputs(tile, plain)


def _differentiated(tile: Program, rng: random.Random) -> Program | None:
    """The tile's backward pass, for the repeated operands only: their gradients repeat too."""
    from .variations.aten_forms import gradients

    return gradients(
        tile, rng, [name for name, tensor in tile.inputs.items() if giant.PERIOD in tensor.shape]
    )


def _repeated_past(tile: Program | None, limit: Limit, rng: random.Random | None) -> Program | None:
    """Repeat the tile until its largest tensor is past the limit; with `rng`, maybe all large ones."""
    program = tile and giant.repeating(tile, giant.PERIOD)
    if program is None:
        return None
    try:
        tiling = Tiling.of(program)
    except (InvalidProgram, NoReference):
        return None
    if (
        len(program.nodes) == 1
        and preconditions.all_have(program, Trait.MATRIX)
        and tiling.expected.terms > _MOST_TERMS
    ):
        return None
    rows = [
        (tensor.size // giant.PERIOD, tensor.dtype) for tensor in program.inputs.values() if tensor.repeat
    ]
    sizes = [
        size * (dtypes.numpy_dtype(dtype).itemsize if limit.unit == "bytes" else 1)
        for size, dtype in (*rows, *tiling.row_sizes())
    ]
    row = min(size for size in sizes if 4 * size >= max(sizes)) if rng and rng.random() < 0.5 else max(sizes)
    return giant.with_extent(program, limit.count // row * 129 // 128 + giant.PERIOD)
