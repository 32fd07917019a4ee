"""Make the random choices that an aim leaves open. So each case also tries other conditions by chance."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import Any, TypeVar

from .aims import REMAINDERS, SHORT_LIMITS, Aim, classes_for
from .draft import EVERY_OPERAND, Point
from .form import MAGNITUDES, Form, Role

Choice = TypeVar("Choice")

_ROOM = 6000  # for the product of two roles, unless the aim needs more
_FEW = 512  # terms that can be large without their sum leaving the range of a narrow type


def early(rng: random.Random, choices: Sequence[Choice]) -> Choice:
    """A random choice that favours the first items."""
    return choices[int(rng.random() ** 1.6 * len(choices))]


def room_of(form: Form) -> int:
    """The product of all roles up to which a case costs little more than a tiny one."""
    return _ROOM << max(len(form.roles) - 2, 0)  # with many roles, no tensor has them all


def draw(form: Form, aim: Aim, dtypes: Sequence[str], rng: random.Random, rich: bool) -> Point:
    """A random point that meets the aim. If `rich`, the dtype, the values and one more extent vary too."""
    roles = form.roles
    fixed = {name: _within(roles[name], value) for name, value in aim.settings.items() if name in roles}
    if rich and math.prod(fixed.values()) < 300 and rng.random() < 0.4:
        name = early(rng, list(roles))
        fixed.setdefault(name, _within(roles[name], _notable(rng, long=not fixed)))
    extents = _extents(form, fixed, rng)
    rate = rng.choice(form.off_default)
    settings: dict[str, Any] = {
        name: early(rng, values[1:]) if len(values) > 1 and rng.random() < rate else values[0]
        for name, values in form.attributes.items()
    }
    dtype = aim.dtype or dtypes[0]
    if rich and len(dtypes) > 1 and aim.dtype in ("", dtypes[0]) and rng.random() < 0.4:
        other = early(rng, dtypes[1:])
        if not aim.value_class or aim.value_class in classes_for(form, other):
            dtype = other
    value_class, operand = aim.value_class, aim.operand
    if rich and not value_class and rng.random() < 0.25 and (classes := classes_for(form, dtype)):
        value_class = early(rng, classes)
        operand = rng.randrange(0 if form.data.sums else EVERY_OPERAND, form.operands)
    size = math.prod(extents.values())
    if size > _FEW and needs_few_terms(form, value_class, dtype):
        value_class = ""
    usual = form.data.usual[0] if size > room_of(form) or rng.random() < 0.4 else rng.choice(form.data.usual)
    return Point(
        {**settings, **aim.settings, **extents},
        dtype,
        rng.getrandbits(24),
        usual,
        value_class,
        operand,
        tuple(fixed),
    )


def needs_few_terms(form: Form, value_class: str, dtype: str) -> bool:
    """Whether a long sum of these values would leave the dtype's range."""
    if not form.data.sums:
        return False
    if value_class.startswith("past"):
        return dtype != "int64" or value_class == "past 2^53"
    return dtype == "float16" and value_class in MAGNITUDES and not form.data.averages


def _within(role: Role, extent: int) -> int:
    return min(max(extent, role.least), role.most)


def _notable(rng: random.Random, long: bool) -> int:
    """A random extent of a kind that often fails: past a limit, or with a remainder."""
    roll = rng.random()
    if roll < 0.2 and long:
        return early(rng, SHORT_LIMITS[:8])
    return rng.randint(18, 300) if roll < 0.45 else rng.choice(REMAINDERS)


def _extents(form: Form, fixed: dict[str, int], rng: random.Random) -> dict[str, int]:
    """The extent of each role. Beside a large one the others are tiny, but not all 1, which hides strides."""
    free = {
        name: max(role.least, 1) if rng.random() < 0.12 else rng.randint(*role.usual)
        for name, role in form.roles.items()
        if name not in fixed
    }
    room = max(room_of(form) // max(math.prod(fixed.values()), 1), 2)
    if math.prod(free.values()) > room:
        names = rng.sample(list(free), len(free))
        for most in (3, 2, 1):
            for name in names:
                if math.prod(free.values()) > room:
                    free[name] = min(free[name], max(most, form.roles[name].least))
    return free | fixed
