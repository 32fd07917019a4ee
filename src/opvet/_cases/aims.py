"""What the cases of a form aim at: limits, remainders, attributes, values and dtypes.

Each entry of `STRATEGIES` yields aims for one kind of trigger. `points.draw` fills in the rest of a case.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations, product
from typing import Any

from .._program.recipes import value_classes
from .case import CaseKind
from .draft import EVERY_OPERAND
from .form import Form

_TILES = (16, 64, 256, 4, 32, 128, 8)
REMAINDERS = tuple(
    dict.fromkeys(
        (
            1,
            *(tile + step for step in (1, -1, 0) for tile in _TILES),
            *range(2, 33),
            *(tile + tile // 2 + step for step in (0, 2) for tile in _TILES),
            *(511, 512, 513),
        )
    )
)
# An extent just past a limit meets every fault of the kind "N or more", so it comes before the limit itself.
SHORT_LIMITS = (4097, 1025, 2049, 1024, 2048, 1023, 2047, 4096, 8193, 16385)
LONG_LIMITS = (65537, 65536, 32769, 32768, 65535, 32767, 131073)
MUCH_USED = 5  # a form of this weight or more gets further opening cases
_OF_OPERANDS = ("broadcast", "other_dtype")
_PRODUCTS = (2**16, 2**20, 2**22, 2**24)


@dataclass(frozen=True)
class Aim:
    """The choices that one case must have, such as `k=4097`. All others are random."""

    settings: Mapping[str, Any] = field(default_factory=dict)  # of roles and attributes
    dtype: str = ""
    value_class: str = ""
    operand: int = EVERY_OPERAND

    def __str__(self) -> str:
        return " ".join(filter(None, (*(f"{k}={v}" for k, v in self.settings.items()), self.value_class)))


Aims = Callable[[Form, Sequence[str], random.Random], Iterator[Aim]]
"""Gives one round of aims for a form. Its second argument lists the dtypes that may be used."""


def classes_for(form: Form, dtype: str) -> list[str]:
    """The value classes for which the form has a specified result, the likeliest to fail first."""
    known = value_classes(dtype)
    names = dict.fromkeys((*form.data.first, *known))
    return [name for name in names if name in known and name not in form.data.avoid]


def _first_operands(form: Form) -> int:
    """Which operand gets the unusual values: all, or only the first if products could overflow."""
    return 0 if form.data.sums else EVERY_OPERAND


def opening_aims(form: Form, dtypes: Sequence[str], rng: random.Random) -> list[tuple[int, Aim]]:
    """The first few cases of a form, which even a short sweep runs, each with the round in which it comes.

    They have a few vectors plus a remainder, of the values likeliest to fail. A sum starts with ordinary
    values, since unusual ones would hide its other terms.
    """
    role, dtype, operand = next(iter(form.roles)), dtypes[0], _first_operands(form)
    classes = [*[""] * form.data.sums, *classes_for(form, dtype), ""]

    def whole() -> dict[str, Any]:
        """Long and whole operands, so that each unusual value meets each other."""
        return {**_whole_operands(form), role: rng.randint(40, 90)}

    if classes[0] == "every kind":  # one case holds all unusual floats, so the second can be of integers
        other = next((name for name in dtypes if "int" in name), dtypes[len(dtypes) > 1])
        first = Aim(
            whole() | ({"rows": 7, "rank": 2} if "rank" in form.attributes else {}), dtype, classes[0]
        )
        second = Aim(whole(), other, next(iter(classes_for(form, other)), ""))
    else:
        first = Aim({role: rng.randint(17, 39)}, dtype, classes[0], operand)
        second = Aim(whole(), dtype, classes[min(1, len(classes) - 1)], operand)
    opening = [(0, first), (1, second)]
    if form.weight < MUCH_USED:
        return opening
    if form.data.first and not form.data.sums:
        # Short of one workgroup, some lanes have no element at all.
        opening.append((0, Aim({**form.defaults, role: rng.randint(5, 11)}, dtype, classes[0], operand)))
    # A window's size selects the kernel: the usual ones have their own, and the rest share a general one.
    single = {"batch": 1} if "batch" in form.roles else {}  # some delegates take no other
    for window in form.attributes.get("kernel", ())[1:4]:
        opening.append(
            (0, Aim({**form.defaults, **single, "kernel": window, role: rng.randint(5, 11)}, dtype))
        )
    for other in form.attributes.get("other_dtype", ())[1:2]:  # promotion has kernels of its own
        opening.append((1, Aim({**form.defaults, "other_dtype": other}, dtype)))
    if form.roles[role].most >= LONG_LIMITS[0]:
        opening.append((2, Aim({**form.defaults, role: LONG_LIMITS[0]}, dtype)))
    return opening


def _whole_operands(form: Form) -> dict[str, Any]:
    """The attributes under which no operand is a scalar, is broadcast, or has another dtype."""
    return {name: default for name, default in form.defaults.items() if name in _OF_OPERANDS}


def _plain(form: Form, dtypes: Sequence[str], rng: random.Random) -> Iterator[Aim]:
    """Default attributes and the round extents of real models, which take a backend's fast paths."""
    for extents in ((8, 16), (16, 32, 64), (4, 8, 64, 128)):
        roles = {name: rng.choice(extents) for name in list(form.roles)[:3]}
        yield Aim(roles | form.defaults)
        yield Aim(roles)


def _attributes(form: Form, dtypes: Sequence[str], rng: random.Random) -> Iterator[Aim]:
    """Each non-default value of each attribute, and then pairs of them, the likeliest first."""
    attributes = form.attributes
    longest = max(map(len, attributes.values()), default=0)
    for rank in range(1, longest):
        for name, values in attributes.items():
            if rank < len(values):
                yield Aim({name: values[rank]})
        for (one, ones), (other, others) in combinations(attributes.items(), 2):
            for i in range(1, rank - 1):
                if i < len(ones) and rank - 1 - i < len(others) and rank < 7:
                    yield Aim({one: ones[i], other: others[rank - 1 - i]})
    for (one, ones), (other, others) in combinations(attributes.items(), 2):
        for first, second in product(ones[1:3], others[1:3]):
            yield Aim({one: first, other: second})


def _values(form: Form, dtypes: Sequence[str], rng: random.Random) -> Iterator[Aim]:
    """Each value class, in the main dtype and in an integer one: on all operands, then on each alone."""
    integer = next((dtype for dtype in dtypes[1:] if "int" in dtype), None)
    lists = [[(dtype, name) for name in classes_for(form, dtype)] for dtype in (dtypes[0], integer) if dtype]
    ranked = sorted(
        (rank * (1 + place), place, *pair)
        for place, pairs in enumerate(lists)
        for rank, pair in enumerate(pairs)
    )
    each = range(form.operands)
    for operand in each if form.data.sums or form.operands == 1 else (EVERY_OPERAND, *each):
        for _, _, dtype, name in ranked:
            yield Aim({next(iter(form.roles)): rng.randint(17, 90)}, dtype, name, operand)


def _values_in_tiles(form: Form, dtypes: Sequence[str], rng: random.Random) -> Iterator[Aim]:
    """Unusual values at small extents. Only some values show what a tile's unused lanes hold."""
    role = next(iter(form.roles))
    for name in classes_for(form, dtypes[0])[:3]:
        for extent in (*rng.sample(range(1, 18), 17), 31, 33, 63, 65, 129, 257):
            yield Aim({role: extent}, dtypes[0], name, 0)


def _dtypes(form: Form, dtypes: Sequence[str], rng: random.Random) -> Iterator[Aim]:
    """Each further dtype: first at a small size, then with remainders, a long axis and unusual values."""
    roles, operand = list(form.roles), _first_operands(form)
    for dtype in dtypes[1:]:
        classes = classes_for(form, dtype) if "int" in dtype else []
        settings = {**_whole_operands(form), roles[0]: rng.randint(17, 39)}
        yield Aim(settings, dtype, classes[0] if classes else "", operand)
    for dtype in dtypes[1:]:
        yield Aim(
            {role: rng.choice(REMAINDERS[1:8]) for role in rng.sample(roles, min(2, len(roles)))}, dtype
        )
    for dtype in dtypes[1:]:
        yield Aim({roles[0]: rng.choice(SHORT_LIMITS[:3])}, dtype)
        for name in classes_for(form, dtype)[:3]:
            yield Aim(dtype=dtype, value_class=name, operand=operand)


def _narrow_sums(form: Form, dtypes: Sequence[str], rng: random.Random) -> Iterator[Aim]:
    """Thousands of terms of one sign in half precision, where a sum that is kept in that type stalls."""
    halves = [dtype for dtype in dtypes if dtype in ("float16", "bfloat16")]
    for role, name, dtype in product(list(form.roles)[:2], ("all positive", "large mean"), halves):
        if name in classes_for(form, dtype) and (name == "all positive" or form.data.averages):
            yield Aim({role: rng.randint(4100, 5000)}, dtype, name)


def _on_each_role(extents: Sequence[int]) -> Aims:
    """Aims that give each of these extents to each role in turn."""

    def aims(form: Form, dtypes: Sequence[str], rng: random.Random) -> Iterator[Aim]:
        values = "growing" if "growing" in form.data.first else ""  # the last elements must matter
        for extent, (name, role) in product(extents, form.roles.items()):
            if role.least <= extent <= role.most:
                yield Aim({name: extent}, value_class=values)

    return aims


def _past_the_grid(form: Form, dtypes: Sequence[str], rng: random.Random) -> Iterator[Aim]:
    """Each role once past 2^16, which also meets every lower limit on it, and on any product with it."""
    aims = list(_on_each_role(LONG_LIMITS[:1])(form, dtypes, rng))
    opened = form.weight >= MUCH_USED  # its opening cases may have had the first role
    return iter(aims[opened:] + aims[:opened])


def _tiled(form: Form, dtypes: Sequence[str], rng: random.Random) -> Iterator[Aim]:
    """Several large extents at once. Blocked kernels are used only for those."""
    names = list(form.roles)
    for count in (2, 3, 2, len(names)):
        chosen = rng.sample(names, min(count, len(names)))
        most = {1: 1000, 2: 280, 3: 72}.get(len(chosen), 20)
        yield Aim({name: rng.randint(most // 8, most) for name in names if name in chosen})


def _products(form: Form, dtypes: Sequence[str], rng: random.Random) -> Iterator[Aim]:
    """Extents whose product is just past a limit, while each alone is far below it."""
    names = list(form.roles)
    groups = [*([tuple(names)] if len(names) != 2 else []), *combinations(names, 2)]
    for limit in _PRODUCTS:
        for group in groups if limit < 2**22 else groups[:2]:
            extent = math.floor(limit ** (1 / len(group)) + 1e-6) + 1
            yield Aim(dict.fromkeys(group, extent))


@dataclass(frozen=True)
class Strategy:
    """One way to aim cases at a kind of trigger, and its share of the sweep."""

    kind: CaseKind
    aims: Aims
    base: float  # its share of a form's weight
    choices: Callable[[Form], int] = lambda form: 1  # a factor on `base`, for forms with more to try
    passes: float = math.inf  # the most rounds of `aims`

    def share(self, form: Form) -> float:
        return self.base * self.choices(form)


def _free_attributes(form: Form) -> int:
    return sum(len(values) > 1 for values in form.attributes.values())


STRATEGIES = {
    "attributes": Strategy(CaseKind.ATTRIBUTE, _attributes, 0.02, _free_attributes),
    "values": Strategy(CaseKind.VALUES, _values, 0.12),
    "dtypes": Strategy(CaseKind.DTYPE, _dtypes, 0.036, lambda form: len(form.dtypes) - 1),
    "remainders": Strategy(CaseKind.REMAINDER, _on_each_role(REMAINDERS), 0.08),
    "short limits": Strategy(CaseKind.EXTENT, _on_each_role(SHORT_LIMITS), 0.05),
    "past 2^16": Strategy(CaseKind.EXTENT, _past_the_grid, 1.6, passes=1),
    "long limits": Strategy(CaseKind.EXTENT, _on_each_role(LONG_LIMITS[1:]), 0.08),
    "products": Strategy(CaseKind.EXTENT, _products, 0.1),
    "tiled": Strategy(CaseKind.REMAINDER, _tiled, 0.05),
    "values in tiles": Strategy(CaseKind.VALUES, _values_in_tiles, 0.04),
    "narrow sums": Strategy(CaseKind.DTYPE, _narrow_sums, 0.2, lambda form: form.data.sums, passes=2),
    "plain": Strategy(CaseKind.PLAIN, _plain, 0.03),
    "empty": Strategy(CaseKind.EMPTY, _on_each_role((0,)), 0.14, passes=6),
}
