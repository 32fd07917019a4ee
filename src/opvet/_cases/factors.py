"""The factors that the covering design chooses for any operator: its kernel, size, values and layouts."""

from __future__ import annotations

import random
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import TypeVar

from .._dialects import FEATURES
from .._dialects.vocabulary import vocabulary
from .._program import Program, dtypes
from .case import CaseKind, Change, Selection
from .design import Design
from .form import USUAL_VIEWS
from .variations import Variation, layouts, preconditions, variations

Level = TypeVar("Level")

KERNELS = {CaseKind.BACKWARD: 0.12, CaseKind.IN_PLACE: 0.17, CaseKind.OUT: 0.17}
"""An operator's further kernels, each with its share beside the forward one. Each has a design of its own."""

HIDING = frozenset(
    {"non-finite", "nan", "infinities", "mostly -inf", "mostly +inf", "constant", "all true", "all false"}
)
"""Value classes that make many results NaN or equal, so that a case with them shows little else."""

SIZES: Mapping[str, float] = {
    "small": 0.3,
    "one": 0.3,
    "a tile and a part": 1,
    "whole tiles": 0.7,
    "hundreds": 1,
    "thousands": 0.8,
    "past 2^16": 0.07,
}
"""The classes of an extent, each with its chance. A larger one also meets faults of the kind "N or more"."""

LONG = ("thousands", "past 2^16")
_EXTRA_CHANCE = 0.16  # for a variation of weight 1
_MOST_VIEWS = 3
_RESULT = "layout of the result"
_ALL_CONTIGUOUS = 0.25  # the share of cases without any view; one is enough to leave a fast path
_AS_IN_MODELS = 0.27  # the share with only the usual views, for which backends have fast paths too
_OWN_BACKWARD = 0.65  # the share of a backward kernel that is more than a formula of other operators
_BESIDE_EQUIVALENTS = 0.04  # the share of an in-place or `out=` kernel, if those meet it on small cases
_OTHER_CLASSES = 0.6  # the chances of all the value classes that an operator is not known to mishandle


def extent_of(size: str, rng: random.Random) -> int:
    """A random extent of one of the `SIZES`, other than "small"."""
    if size == "one":
        return 1
    if size == "whole tiles":
        return rng.choice((8, 16, 16, 32, 32, 64, 64, 128, 256, 512, 1024))
    whole = {
        "a tile and a part": (8, 16, 16, 32, 32, 48, 64, 64),
        "hundreds": (128, 256, 256, 512, 512, 768),
        "thousands": (1024, 2048, 4096, 4096, 4096, 4096, 8192, 8192),
        "past 2^16": (65536,),
    }[size]
    tile = rng.choice(whole)
    # One past a tile, one short of the next, or any other remainder.
    return tile + rng.choice((1, 1, min(tile, 64) - 1, rng.randrange(2, min(tile, 64))))


def by_rank(levels: Iterable[Level], least: float = 0.3) -> dict[Level, float]:
    """Chances for levels that are listed likeliest first."""
    return {level: max(1 - 0.1 * rank, least) for rank, level in enumerate(levels)}


def class_chances(names: Sequence[str], likely: Collection[str]) -> dict[str, float]:
    """Chances for ordinary values and for value classes. The `likely` ones meet many other conditions."""
    rare = _OTHER_CLASSES / max(sum(name not in likely for name in names), 1)
    return {"": 1, **{name: 1 if name in likely else rare for name in names}}


def share_of_kernel(kernel: Variation, selection: Selection, op: str, own_backward: bool = False) -> float:
    """The share of one of an operator's further `kernels`, beside 1 for its forward one."""
    if kernel.kind is not CaseKind.BACKWARD:
        return _BESIDE_EQUIVALENTS if selection.equivalents else KERNELS[kernel.kind]
    own_backward = own_backward or f"{op}_backward" in vocabulary(selection.dialect).standard_operators()
    return _OWN_BACKWARD if own_backward else KERNELS[kernel.kind]


@cache
def kernels(dialect: str) -> Sequence[Variation]:
    """The variations that reach an operator's other kernels."""
    return [variation for variation in variations(dialect) if variation.kind in KERNELS]


def has_kernel(kernel: Variation, program: Program) -> bool:
    """Whether one of the `kernels` may apply to this call."""
    from .variations import aten_forms  # imports PyTorch, which a dialect with such kernels has loaded

    return aten_forms.has_kernel(kernel.kind, program)


def changed(program: Program, steps: Sequence[tuple[Change, bool]], seed: int) -> Program | None:
    """Apply the changes in turn. One that does not apply is left out, or gives None if it is needed."""
    rng = random.Random(seed)
    for change, needed in steps:
        result = change(program, rng)
        if result is not None and preconditions.divides_safely(result):
            program = result
        elif needed:
            return None
    return program


def choose_dtype(design: Design, chances: Mapping[str, float], usual: float) -> str:
    """Choose a dtype. Its kind is a condition too, so each attribute soon meets an integer and a half."""
    dtype = design.choose("dtype", chances, usual)
    kind = "half" if dtype.endswith("float16") else "float" if dtypes.is_float(dtype) else "integer"
    design.choose("kind of dtype", {kind: 1}, 1)
    return dtype


def layout_changes(
    design: Design, program: Program, kernel: Variation | None, usual_views: Sequence[str] = USUAL_VIEWS
) -> list[tuple[str, Change]]:
    """Choose how the first operands, and an `out=` or an incoming gradient, lie in memory."""
    if not FEATURES[program.dialect].has_strides:
        return []
    roll = design.rng.random()
    is_backward = kernel is not None and kernel.kind is CaseKind.BACKWARD
    plain, as_in_models = roll < _ALL_CONTIGUOUS, roll > 1 - _AS_IN_MODELS

    def choose(factor: Hashable, shape: tuple[int, ...], contiguous: float) -> str:
        chances = layouts.possible(shape)
        if factor == _RESULT and is_backward and "broadcast" in chances:  # no equivalent call has this layout
            chances = {**chances, "broadcast": 2}
        if as_in_models and (view := next((kind for kind in usual_views if kind in chances), None)):
            return design.choose(
                factor, {layouts.CONTIGUOUS if design.rng.random() < contiguous else view: 1}
            )
        return design.choose(factor, chances, contiguous)

    changes: list[tuple[str, Change]] = []
    operands = [(name, tensor) for name, tensor in program.inputs.items() if tensor.size > 1]
    for place, (name, tensor) in enumerate(operands[:_MOST_VIEWS]):
        kind = choose(("layout", place), tensor.shape, 1 if plain else 0.45 if place else 0.1)
        if kind != layouts.CONTIGUOUS:
            changes.append((f"{name} {kind}", partial(layouts.laid_out, name, kind)))
    if kernel and kernel.kind is not CaseKind.IN_PLACE:
        # The result's shape is not known yet, and is mostly like that of the largest operand.
        shape = max((tensor.shape for _, tensor in operands), key=len, default=(2, 2))
        kind = choose(_RESULT, shape, 0.35 if is_backward else 0.1)
        changes.append((f"result {kind}", partial(layouts.laid_out, None, kind)))
    return changes


def extra_changes(
    design: Design, dialect: str, without: frozenset[CaseKind] = frozenset(), sure: Change | None = None
) -> list[tuple[str, Change]]:
    """Choose an older opset, constant operands, dynamic shapes or earlier calls, each now and then.

    The change `sure` is chosen in any case.
    """
    chosen: list[Variation | None] = []
    for kind, chances in _extras(dialect, without):
        forced: dict[Variation | None, float] = {
            each: 1.0 for each in chances if each and each.change is sure
        }
        chosen.append(design.choose(kind, forced or chances))
    return [(variation.label, variation) for variation in chosen if variation]


@cache
def _extras(dialect: str, without: frozenset[CaseKind]) -> list[tuple[str, dict[Variation | None, float]]]:
    factors: dict[str, dict[Variation | None, float]] = {}
    for variation in variations(dialect):
        if variation.kind not in {CaseKind.LAYOUT, *KERNELS, *without}:
            factors.setdefault(variation.kind.value, {None: 1})[variation] = variation.weight * _EXTRA_CHANCE
    return list(factors.items())
