"""The aims of a form's covering design. Unlike a strategy's aim, each settles nearly all of a case."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._program import dtypes
from .aims import Aim, classes_for
from .case import CaseKind
from .design import Design
from .draft import EVERY_OPERAND
from .factors import HIDING, LONG, SIZES, by_rank, choose_dtype, extent_of
from .form import Form

_SECOND_EXTENTS = {"small": 1, "one": 0.4, "a tile and a part": 0.6, "whole tiles": 0.6}
_MOST_OF_SECOND = 40
_SAME_DTYPE = 0.65  # with operands of two dtypes, the kernel of the first may not run at all
_DENSER = 1.8  # than `Form.off_default`, since an attribute that is free may still get its default


class PairedAims:
    """Chooses a form's dtype, attributes, extents and values, for one of its kernels."""

    def __init__(
        self, form: Form, types: Sequence[str], design: Design, kernel: CaseKind | None, long: bool
    ) -> None:
        """Without `long`, no extent is in the thousands."""
        self._form, self._design = form, design
        self._backward = backward = kernel is CaseKind.BACKWARD
        self.dtypes = by_rank(dtype for dtype in types if dtypes.is_float(dtype) or not backward)
        # A backward case replaces the values by distinct ones of the same range.
        self._ordinary = 0.75 if backward else 0.3
        self._classes = {dtype: by_rank(["", *classes_for(form, dtype)]) for dtype in self.dtypes}
        self._attributes = {
            name: by_rank(range(len(values))) for name, values in form.attributes.items() if len(values) > 1
        }
        self._sizes = {size: chance for size, chance in SIZES.items() if long or size not in LONG}
        self._roles = by_rank(form.roles, 0.7)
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
            least = _SAME_DTYPE if name == "other_dtype" else least
            settings[name] = form.attributes[name][design.choose(name, places, max(usual, least))]
        settings |= self._extents()
        value_class = design.choose("values", self._classes[dtype], self._ordinary)
        if not (value_class or form.data.sums or self._backward) and rng.random() < 0.8:
            # These hold ordinary values too, so they show all that those would.
            mixed = ("all widths", *(name for name in form.data.first if name == "every kind"))
            if richer := next((name for name in mixed if name in self._classes[dtype]), ""):
                return Aim(settings, dtype, richer)
        operand = rng.randrange(0 if form.data.sums else EVERY_OPERAND, form.operands)
        return Aim(settings, dtype, value_class, operand)

    def end_case(self, value_class: str) -> None:
        self._design.end_case(("values", value_class) if value_class in HIDING else None)

    def _extents(self) -> dict[str, Any]:
        design, extents = self._design, {}
        size = design.choose("size", self._sizes)
        if size != "small":
            extents[design.choose(("role", size), self._roles)] = extent_of(size, design.rng)
        others = {role: chance for role, chance in self._roles.items() if role not in extents}
        if others and size not in LONG:
            second = design.choose("second size", _SECOND_EXTENTS, 0.4)
            if second != "small":
                extent = extent_of(second, design.rng)
                while extent > _MOST_OF_SECOND:
                    extent = extent // 2 | extent & 1
                extents[design.choose(("second role", second), others)] = extent
        return extents
