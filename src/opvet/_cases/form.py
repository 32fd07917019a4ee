"""How a family describes its operators: roles, attributes, dtypes and data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

from .._dialects.vocabulary import vocabulary
from .._program import Recipe
from .._program.recipes import OVERFLOWING
from .case import CaseKind
from .draft import Draft, split_op

FLOATS = ("float32", "float16", "bfloat16", "float64")
INTEGERS = ("int64", "int32", "uint8", "int8", "int16")
NUMBERS = ("float32", "int64", "float16", "int32", "bfloat16", "uint8", "float64", "int8", "int16")
EVERY_DTYPE = (*NUMBERS, "bool")
USUAL_VIEWS = ("channels-last", "transposed")

ORDINARY = Recipe("normal")
SIGNS = Recipe("signs")
ASSORTED = Recipe("assorted", 0, 0, 0.6)
POSITIVE = Recipe("uniform", 0, 0.5, 2)
TIES = Recipe("integers", 0, -2, 2)

NON_FINITE = frozenset(
    {"non-finite", "nan", "infinities", "masked", "mostly -inf", "mostly +inf", "every kind"}
)
MAGNITUDES = frozenset({"far below zero", "large", "large mean"})


@dataclass(frozen=True)
class Role:
    """A named extent of an operator, such as `out_channels`, with the range that it may have."""

    usual: tuple[int, int] = (2, 5)  # its range while a case is aimed at something else
    least: int = 1  # 0 if the operator specifies a result for an empty tensor
    most: int = 1 << 25


BATCH = Role((2, 3), least=0)


class Seldom(tuple[Any, ...]):
    """The values of an attribute that mostly keeps its default, as any other leaves the usual kernel."""


@dataclass(frozen=True)
class Data:
    """The values for which an operator's result is specified, and worth checking."""

    usual: tuple[Recipe, ...] = (ORDINARY,)  # ordinary values; large cases always get the first
    avoid: frozenset[str] = frozenset()  # value classes for which no result is specified
    first: tuple[str, ...] = ()  # value classes that this kind of kernel is known to mishandle
    sums: bool = False  # elements add up, so large ones must be few
    averages: bool = False  # the result is in range even if the plain sum is not


MOVED = Data(avoid=MAGNITUDES | {"halves", "tiny", "all positive", "constant", "huge", "growing"})
MAPPED = Data((ASSORTED, ORDINARY), first=("every kind", "all widths"))
SELECTED = Data(first=("all negative", "nan", "growing", "ties", "mostly -inf", "all widths"))
SUMMED = Data(
    (SIGNS, ORDINARY),
    OVERFLOWING - {"past 2^24", "past 2^53"} | {"subnormal"},
    ("past 2^24", "past 2^53"),
    sums=True,
)
# A transform (FFT, Winograd) or a tap of weight 0 may spread one NaN over its neighbours.
FILTERED = Data((SIGNS, ORDINARY), OVERFLOWING | NON_FINITE | {"subnormal"}, sums=True)
NORMALISED = Data(avoid=FILTERED.avoid, first=("large mean", "tiny"), sums=True)


def with_large_squares(data: Data) -> Data:
    """For an operator whose result is in range even if the squares of its elements are not."""
    return replace(data, avoid=data.avoid - {"large squares"}, first=(*data.first, "large squares"))


@dataclass(frozen=True, eq=False)
class Form:
    """One way to call one operator, such as a depthwise `conv2d`. `write` builds a case of it."""

    op: str  # "aten.add.Tensor" with its overload, or "Add"
    write: Callable[[Draft], object]
    roles: Mapping[str, Role]  # the first is the one along which a kernel is likeliest to be tiled
    attributes: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # default first, then by likelihood
    dtypes: Sequence[str] = FLOATS
    data: Data = MOVED
    weight: float = 1  # its share of the plan: how much it is used, and how much can go wrong in it
    operands: int = 1  # how many take a value class
    opset: int = 19  # unless there is an attribute "opset"
    name: str = ""  # tells forms of one operator apart
    off_default: tuple[float, ...] = (0.15, 0.45, 0.55)  # the chance of a non-default attribute; one per case
    dialect: str = ""  # needed only if no dialect has `op` among its standard operators

    @cached_property
    def operator(self) -> str:
        """Its name without the overload."""
        return split_op(self.op)[0]

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: values[0] for name, values in self.attributes.items()}


@dataclass(frozen=True)
class Family:
    """A group of related forms, which `--ops` selects by its name."""

    name: str
    forms: Sequence[Form]
    aliases: tuple[str, ...] = ()  # other names for `--ops`
    kind: CaseKind | None = None  # if all of its cases are of one kind
    shares: Mapping[str, float] = field(default_factory=dict)  # factors on the shares of `aims.STRATEGIES`
    without: frozenset[CaseKind] = frozenset()  # the kinds of variation that its cases never get
    long_extents: bool = True  # whether its covering design has extents in the thousands
    # The layouts in which models hand it operands. The first that fits is used.
    usual_views: Sequence[str] = USUAL_VIEWS
    giant: bool = True  # whether `--giant` has cases of it
    backward_kernels: bool = False  # its gradients have kernels of their own, whatever their names

    def forms_in(self, dialect: str) -> list[Form]:
        """The forms that state this dialect, or whose operator it defines. Each has its `dialect` set."""
        defined = vocabulary(dialect).standard_operators()
        return [
            replace(form, dialect=dialect)
            for form in self.forms
            if form.dialect == dialect or (not form.dialect and form.operator in defined)
        ]


def per_axis(rank: int, *values: int) -> tuple[tuple[int, ...], ...]:
    """The values of an attribute that has one entry for each axis, such as a stride.

    `per_axis(2, 1, 2)` gives (1, 1), (2, 2), (1, 2) and (2, 1).
    """
    places: Iterable[tuple[int, ...]] = product(range(len(values)), repeat=rank)
    ordered = sorted(places, key=lambda place: (max(place), len(set(place))))
    if rank > 2:
        ordered = [place for place in ordered if len(set(place)) != 2 or max(place) < 2]
    return tuple(tuple(values[index] for index in place) for place in ordered[:40])
