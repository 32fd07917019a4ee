"""The narrower types that a backend says it computes in, as a report stores and shows them."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

from .._dialects import Precision, Trait, dialect
from .._program import Program, dtypes

_IN_PRODUCTS = " in matrix products and convolutions"
_FLUSHED = "0 where subnormal"  # in the place of a type


@dataclass(frozen=True, order=True)
class Narrowing:
    """Values of the `declared` dtype may be held in the type `held`."""

    declared: str
    held: str
    only_in_products: bool

    def __str__(self) -> str:
        """The form in `report.json` and in journals."""
        return f"{self.declared} as {self.held}{_IN_PRODUCTS if self.only_in_products else ''}"

    @staticmethod
    def parse(stored: str) -> Narrowing:
        """The inverse of `str`."""
        declared, _, held = stored.removesuffix(_IN_PRODUCTS).partition(" as ")
        return Narrowing(declared, held, stored.endswith(_IN_PRODUCTS))

    def affects(self, program: Program) -> bool:
        """Whether a Program has an input of this dtype, and an operator that it applies to."""
        if self.held == _FLUSHED:  # only a case that needed the probe has it
            return True
        if all(tensor.dtype != self.declared for tensor in program.inputs.values()):
            return False
        traits = map(dialect(program.dialect).traits, program.nodes)
        return not self.only_in_products or any(Trait.MATRIX in each for each in traits)


def narrowings(precision: Precision) -> list[Narrowing]:
    """All that a backend stated for one case."""
    return [
        Narrowing(declared, held, only_in_products)
        for only_in_products, narrowed in ((False, precision.everywhere), (True, precision.matrix))
        for declared, held in narrowed.items()
        if declared != held
    ] + [Narrowing(declared, _FLUSHED, False) for declared in precision.flushed]


def in_words(applied: Collection[Narrowing]) -> tuple[str, ...]:
    """Sentences for a person."""
    flushed = " and ".join(sorted(each.declared for each in applied if each.held == _FLUSHED))
    probed = f"A probe shows that the device flushes subnormal {flushed} numbers to 0. opvet allows for that."
    return _narrower_types([each for each in applied if each.held != _FLUSHED]) + (probed,) * bool(flushed)


def _narrower_types(applied: Collection[Narrowing]) -> tuple[str, ...]:
    """One sentence, or none. Of several types for one dtype, it names the coarsest."""
    coarsest = {
        (each.declared, each.only_in_products): each.held
        for each in sorted(applied, key=lambda each: (-_digits(each.held), each))
    }
    groups: dict[tuple[bool, str], list[str]] = {}
    for (declared, only_in_products), held in sorted(coarsest.items(), reverse=True):
        groups.setdefault((only_in_products, held), []).append(declared)
    parts = [
        f"{' and '.join(declared)}{' matrix products and convolutions' if only_in_products else ''} in {held}"
        + (f" (about {round(_digits(held))} digits)" if _digits(held) < math.inf else "")
        for (only_in_products, held), declared in sorted(groups.items())
    ]
    return (
        (f"The backend says that it may compute {'; '.join(parts)}. opvet allows for that.",) if parts else ()
    )


def _digits(held: str) -> float:
    """The decimal digits of a float type; infinite for any other."""
    try:
        return dtypes.float_format(held).digits * math.log10(2)
    except (KeyError, TypeError, ValueError):
        return math.inf
