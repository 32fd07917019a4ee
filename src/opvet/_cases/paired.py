"""The aims of a form's covering design. Unlike a strategy's aim, each settles nearly all of a case."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .._program import dtypes
from .aims import Aim, classes_for
from .case import CaseKind
from .design import Design
from .draft import EVERY_OPERAND
from .factors import HIDING, LONG, SIZES, by_rank, choose_dtype, class_chances, extent_of
from .form import Form, Seldom
from .points import needs_few_terms, room_of

_SECOND_EXTENTS = {"small": 1, "one": 0.4, "a tile and a part": 0.6, "whole tiles": 0.6}
_MOST_OF_SECOND = 40
_FIRST_ROLE = 0.25  # the chance that it gets the size outright, as kernels are likeliest to be tiled along it
_LATER_ROLE = 0.8
_LEAST_FILLED = 9
_FEW = {size: SIZES[size] for size in ("small", "one", "a tile and a part")}
_SELDOM = 0.72  # the chance that such an attribute keeps its default outright
_LESS_USED = {"float64": 0.3, "int32": 0.45, "uint8": 0.3, "int8": 0.25, "int16": 0.2}  # dtypes' chances
_DENSER = 1.8  # than `Form.off_default`, since an attribute that is free may still get its default


class PairedAims:
    """Chooses a form's dtype, attributes, extents and values, for one of its kernels."""

    def __init__(
        self, form: Form, types: Sequence[str], design: Design, kernel: CaseKind | None, long: bool
    ) -> None:
        """Without `long`, no extent is in the thousands."""
        self._form, self._design, self._long = form, design, long
        self._backward = backward = kernel is CaseKind.BACKWARD
        self.dtypes = by_rank(dtype for dtype in types if dtypes.is_float(dtype) or not backward)
        self.dtypes |= {dtype: _LESS_USED[dtype] for dtype in list(self.dtypes)[1:] if dtype in _LESS_USED}
        # A backward case replaces the values by distinct ones of the same range.
        self._ordinary = 0.85 if backward else 0.6 if kernel else 0.35
        self._classes = {
            dtype: class_chances(classes_for(form, dtype), form.data.first) for dtype in self.dtypes
        }
        self._attributes = {
            name: by_rank(range(len(values))) for name, values in form.attributes.items() if len(values) > 1
        }
        self._sizes = {size: chance for size, chance in SIZES.items() if long or size not in LONG}
        self._roles = {role: _LATER_ROLE if place else 1 for place, role in enumerate(form.roles)}
        if kernel is None and self.dtypes:  # the form's opening cases had its first dtype, at a small size
            design.choose("dtype", self.dtypes, 1)
            design.choose("size", self._sizes, 1)
            design.end_case()

    def next(self) -> Aim:
        form, design, rng = self._form, self._design, self._design.rng
        dtype = choose_dtype(design, self.dtypes, 0.15)
        settings = form.defaults
        usual = 1 - rng.choice(form.off_default) * _DENSER
        for name, places in self._attributes.items():
            least = 0.35 - 0.6 / len(places)  # or among many values, the default would be rare
            least = _SELDOM if isinstance(form.attributes[name], Seldom) else least
            settings[name] = form.attributes[name][design.choose(name, places, max(usual, least))]
        value_class = design.choose("values", self._classes[dtype], self._ordinary)
        settings |= self._extents(needs_few_terms(form, value_class, dtype))
        if not (value_class or form.data.sums or self._backward) and rng.random() < 0.8:
            # These hold ordinary values too, so they show all that those would.
            mixed = ("all widths", *(name for name in form.data.first if name == "every kind"))
            if richer := next((name for name in mixed if name in self._classes[dtype]), ""):
                return Aim(settings, dtype, richer)
        operand = rng.randrange(0 if form.data.sums else EVERY_OPERAND, form.operands)
        return Aim(settings, dtype, value_class, operand)

    def end_case(self, value_class: str) -> None:
        self._design.end_case(("values", value_class) if value_class in HIDING else None)

    def _extents(self, few: bool) -> dict[str, Any]:
        """With `few`, the elements stay few enough for a sum of large ones."""
        design, extents = self._design, {}
        size = design.choose("size", _FEW if few else self._sizes)
        if size != "small":
            extents[design.choose(("role", size), self._roles, _FIRST_ROLE)] = extent_of(size, design.rng)
        others = {role: chance for role, chance in self._roles.items() if role not in extents}
        if others and size not in LONG and not few:
            second = design.choose("second size", _SECOND_EXTENTS, 0.3)
            if second != "small":
                extent = _halved(extent_of(second, design.rng), _MOST_OF_SECOND)
                extents[design.choose(("second role", second), others)] = extent
            if self._long and size != "small":
                self._fill(extents, whole=size == "whole tiles")
        return extents

    def _fill(self, extents: dict[str, int], whole: bool) -> None:
        """Take further roles past a tile while that costs next to nothing. Blocked kernels need several."""
        rng = self._design.rng
        free = [role for role in self._roles if role not in extents]
        free[1:] = rng.sample(free[1:], len(free[1:]))
        for role in free:
            rest = sum(other not in extents for other in free) - 1
            most = room_of(self._form) // (math.prod(extents.values()) * 3**rest)
            if most >= _LEAST_FILLED and rng.random() < 0.55:
                extents[role] = _halved(extent_of("whole tiles" if whole else "a tile and a part", rng), most)


def _halved(extent: int, most: int) -> int:
    """The extent, halved until it is at most `most`. An odd one stays odd."""
    while extent > most:
        extent = extent // 2 | extent & 1
    return extent
