"""New cases that meet a trigger, to show that a remedy fixes more than the one case that was found."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from .._dialects import FEATURES, dialect, try_evaluate
from .._program import Program, Recipe, dtypes, edits, resize, roles

Edit = Callable[[Program, random.Random], Iterator[Program]]
"""Proposes changed cases, the likeliest to be valid first."""

_PROPOSALS = 12  # of one edit
_ATTEMPTS = 12  # for each case wanted
_ROOM = 1 << 14  # a case may have four times the elements of the first, and so many more
_FLOATS = ("float32", "float16", "bfloat16", "float64")
_INTEGERS = ("int64", "int32", "int16", "int8", "uint8")


def _other_extent(program: Program, chance: random.Random) -> Iterator[Program]:
    if axes := resize.free_axes(program):
        name, axis = chance.choice(axes)
        old = program.inputs[name].shape[axis]
        larger = (old + 1, old + 2, old + 4, 2 * old, 2 * old + 1, 3 * old, old + 16)
        yield from resize.resized(program, name, axis, chance.choice((*larger, max(old - 1, 1), 2, 3, 7)))


def _other_rank(program: Program, chance: random.Random) -> Iterator[Program]:
    if edits.highest_rank(program) < 5:
        yield from edits.with_axis(program, 0)


def _other_values(program: Program, chance: random.Random) -> Iterator[Program]:
    names = roles.data_inputs(program)
    for chosen in (names, chance.sample(names, min(len(names), 1))):
        drawn = {name: Recipe("normal", chance.getrandbits(30)) for name in chosen}
        changed = {name: edits.with_values(program.inputs[name], recipe) for name, recipe in drawn.items()}
        yield edits.with_inputs(program, changed)


def _other_dtype(program: Program, chance: random.Random) -> Iterator[Program]:
    if names := roles.data_inputs(program):
        old = program.inputs[chance.choice(names)].dtype
        yield edits.retyped(program, old, chance.choice(_FLOATS if dtypes.is_float(old) else _INTEGERS))


def _other_layout(program: Program, chance: random.Random) -> Iterator[Program]:
    if FEATURES[program.dialect].has_strides and program.inputs:
        name = chance.choice(list(program.inputs))
        layouts = list(edits.layouts(len(program.inputs[name].shape)))
        yield edits.with_fields(program, [name], layout=chance.choice(layouts))


def _other_attribute(program: Program, chance: random.Random) -> Iterator[Program]:
    index = chance.randrange(len(program.nodes))
    node = program.nodes[index]
    given = {**dialect(program.dialect).defaults(node, program.opsets), **node.args}
    numbers = {key: arg for key, arg in given.items() if type(arg) in (bool, int) or _is_list(arg)}
    if numbers:
        key, arg = chance.choice(list(numbers.items()))
        if isinstance(arg, tuple):
            changed: object = tuple(max(item + chance.randrange(-1, 3), min(item, 0)) for item in arg)
        else:
            changed = not arg if isinstance(arg, bool) else arg + chance.choice((1, -1))
        yield edits.with_argument(program, index, key, changed)


def _other_order(program: Program, chance: random.Random) -> Iterator[Program]:
    names = roles.data_inputs(program)
    if len(names) > 1:
        first, second = chance.sample(names, 2)
        yield edits.with_inputs(program, {first: program.inputs[second], second: program.inputs[first]})


def _is_list(arg: object) -> bool:
    return isinstance(arg, tuple) and bool(arg) and all(type(item) is int for item in arg)


_EDITS: Sequence[Edit] = (
    *[_other_extent] * 4,
    *[_other_values] * 2,
    _other_rank,
    _other_dtype,
    _other_layout,
    _other_order,
    *[_other_attribute] * 2,
)


def fresh_cases(root: Program, meets: Callable[[Program], bool], count: int, seed: int = 0) -> list[Program]:
    """Up to `count` valid cases that `meets` accepts. Each is a random edit of `root` or an earlier one."""
    chance = random.Random(seed)
    most = 4 * root.elements + _ROOM
    found: list[Program] = []
    roots = [root, enlarged(root, meets)] if meets(root) else [root]
    for _ in range(count * _ATTEMPTS):
        if len(found) == count:
            break
        start = chance.choice([*roots, *roots[1:], *found[-3:], *found[-1:] * 4])
        found += _first_valid(chance.choice(_EDITS)(start, chance), meets, most)
    return found


def enlarged(case: Program, meets: Callable[[Program], bool]) -> Program:
    """The case with its short axes lengthened. On extents of 1, most attributes are invalid or do nothing."""
    most = 4 * case.elements + _ROOM
    for name, axis in reversed(resize.free_axes(case)):
        if case.inputs[name].shape[axis] < 3:
            extent = 9 if name == next(iter(case.inputs)) and axis > 1 else 3
            case = next(_first_valid(resize.resized(case, name, axis, extent), meets, most), case)
    return case


def _first_valid(
    proposals: Iterator[Program], meets: Callable[[Program], bool], most: int
) -> Iterator[Program]:
    small = (case for case in islice(proposals, _PROPOSALS) if case.elements <= most)
    return islice((case for case in small if meets(case) and is_valid(case, most)), 1)


def is_valid(program: Program, most: float = math.inf) -> bool:
    """Whether the reference runs it, and its results are not far above `most` elements."""
    results = try_evaluate(program)
    return results is not None and results.elements <= 8 * most
