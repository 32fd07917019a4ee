"""Finding the simplest conditions that separate the failing cases from the passing ones."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .._program import edits
from .._program.facts import KINDS, RELATIONS, SIZES, VIEWS, Fact
from .._program.trigger import Condition
from .observation import UNKNOWN, Observation, is_outside

_COUNTING = ("role", "extent", "attribute", "item", "product", *SIZES)
_MODULI = (2, 4, 8, 16, 32, 64, 128, 256, 3)
_LONGEST_SET = 3
_RELATION_COST, _ALL_OPERANDS_COST = 1.15, 1.4
_COSTS = {"item": 1.2, "rank": 1.3, "outer size": 1.6, "inner size": 1.6}
_CEILING_COST, _FROM_THE_FRONT = 1.2, 1.5
_LAST_RESORT_COST, _NO_VIEW_COST = 1.05, 1.3
_SUPPORT = 2  # passing cases that a ceiling must account for by itself
_ORDINARY = 3  # values up to here are no large ones
_BOUNDS = {"magnitude": ">=", "largest": ">=", "large mean": ">="} | dict.fromkeys(
    ("least", "row maximum", "tiniest"), "<="
)


def is_ceiling(condition: Condition) -> bool:
    """Whether a condition is an upper bound on a size or an attribute, or bounds one extent by another.

    Such a condition needs more evidence: if it is false, the trigger misses real models, which are large.
    """
    sized = condition.fact.kind in ("role", "extent", "product", "rank", *SIZES)
    if condition.fact.kind in RELATIONS:
        return True
    bounded = condition.test in ("<=", "==", "in") and not condition.modulus
    limited = condition.fact.kind in ("attribute", "item") and condition.test == "<="
    return limited or (sized and bounded and not isinstance(condition.value, bool))


def spares_extents(condition: Condition) -> bool:
    """Whether a condition lists extents that passed, which they may have done by luck."""
    listed = condition.test in ("!=", "not in") and not condition.modulus
    return listed and condition.fact.kind in ("role", "extent") and not condition.fact.per_axis


@dataclass(frozen=True, eq=False)
class _Option:
    condition: Condition
    cost: float
    excluded: set[Observation]  # the passing samples that it accounts for


class _Column:
    """The values that one fact has in the samples, and the conditions on it that they suggest."""

    def __init__(self, fact: Fact) -> None:
        self.fact = fact
        self.is_open = True  # the failing samples still leave room for a condition
        self._of_values = KINDS[fact.kind].of_values
        self._seen: dict[Any, None] = {}  # in failing samples, in their order
        self._passing: dict[tuple[Any, bool, bool], list[Observation]] = {}
        self._found: list[tuple[Condition, float, list[list[Observation]]]] | None = None

    def add(self, sample: Observation) -> None:
        if self._of_values and not (sample.failed or sample.of_values):
            return
        value = sample.read(self.fact)
        if sample.failed and value not in self._seen:
            self._seen[value], self._found = None, None
            settled = self._of_values or isinstance(value, bool)  # more failures bring no new kind of test
            self.is_open = value is not UNKNOWN and (
                not settled or self.fact.kind in ("attribute", "item") or any(self._candidates(()))
            )
        elif not sample.failed and value is not UNKNOWN:
            if (key := (value, sample.of_values, sample.untied)) not in self._passing:
                self._passing[key], self._found = [], None
            self._passing[key].append(sample)

    def options(self) -> Iterator[_Option]:
        """The conditions that account for some passing sample."""
        if self._found is None:
            self._found = list(self._find())
        return (_Option(each, cost, set(itertools.chain(*groups))) for each, cost, groups in self._found)

    def _candidates(self, spared: Collection[Any]) -> Iterator[tuple[Condition, float]]:
        return _candidates(self.fact, list(self._seen), spared)

    def _find(self) -> Iterator[tuple[Condition, float, list[list[Observation]]]]:
        alike = [(value, group) for (value, *_), group in self._passing.items() if value not in self._seen]
        for condition, cost in self._candidates({value for value, _ in alike}) if alike else ():
            outside = (group for value, group in alike if is_outside(value, condition))
            if groups := [group for group in outside if group[0].bears_on(condition)]:
                yield condition, cost * (_CEILING_COST if is_ceiling(condition) else 1), groups


class Induction:
    """Finds conditions for a list of samples. The list mostly grows at its end, so earlier work is kept."""

    def __init__(self, facts: Sequence[Fact]) -> None:
        self._places = {fact: place for place, fact in reversed(list(enumerate(facts)))}
        self._facts = facts
        self._taken: list[tuple[Observation, bool]] = []
        self._columns = list(map(_Column, facts))

    def induce(
        self, samples: Sequence[Observation], unbounded: Collection[Fact] = ()
    ) -> tuple[list[Condition], list[Observation]]:
        """Conditions that every failing sample meets, and the passing samples that meet them all too.

        No ceiling is put on the facts in `unbounded`.
        """
        self._take(samples)
        passing = [sample for sample in samples if not sample.failed]
        options = [
            option
            for column in self._columns
            for option in column.options()
            if not is_ceiling(option.condition)
            or (len(option.excluded) >= _SUPPORT and column.fact not in unbounded)
        ]
        chosen = _simplified(_choose(options, passing), options)
        conditions = sorted((each.condition for each in chosen), key=lambda each: self._places[each.fact])
        meeting = (sample for sample in passing if not any(map(sample.misses, conditions)))
        return conditions, [sample for sample in meeting if not any(_accounts_for(o, sample) for o in chosen)]

    def _take(self, samples: Sequence[Observation]) -> None:
        wanted = [(sample, sample.untied) for sample in samples]
        if wanted[: len(self._taken)] != self._taken:
            self._taken, self._columns = [], list(map(_Column, self._facts))
        # Failing samples come first, as they close most columns.
        for sample in sorted(samples[len(self._taken) :], key=lambda sample: not sample.failed):
            for column in self._columns:
                column.add(sample)
            if sample.failed:
                self._columns = [column for column in self._columns if column.is_open]
        self._taken = wanted


def _simplified(chosen: list[_Option], options: Sequence[_Option]) -> list[_Option]:
    """Later choices can make an earlier one idle, or a plainer one do."""
    for option in reversed(list(chosen)):
        chosen.remove(option)
        own = {
            sample for sample in option.excluded if not any(_accounts_for(other, sample) for other in chosen)
        }
        enough = [
            other
            for other in options
            if own and own <= other.excluded and (len(own) >= _SUPPORT or not is_ceiling(other.condition))
        ]
        if enough and (option in enough or not is_ceiling(option.condition)):
            chosen.append(_plainest(enough, option))
    return chosen


def _plainest(options: Sequence[_Option], chosen: _Option) -> _Option:
    """The least complex one. In a tie the chosen test stays, but on the preferred fact, such as a role."""

    def rank(option: _Option) -> tuple[float, bool]:
        same_test = replace(option.condition, fact=chosen.condition.fact) == chosen.condition
        return option.cost, not (option is chosen or (same_test and type(option.condition.value) is int))

    return min(options, key=rank)


def _choose(options: Sequence[_Option], passing: Sequence[Observation]) -> list[_Option]:
    """Each step takes the condition that accounts for the most passing samples for its complexity."""
    left, chosen = set(passing), []
    while options := [option for option in options if option.excluded & left]:
        chosen.append(max(options, key=lambda option: len(option.excluded & left) / option.cost))
        left -= chosen[-1].excluded
    return chosen


def _accounts_for(option: _Option, sample: Observation) -> bool:
    """Whether a condition explains why this case passes. It does if the case lacks the operand too."""
    condition = option.condition
    if sample.value(condition.fact) is UNKNOWN:
        return True
    return sample in option.excluded or (KINDS[condition.fact.kind].of_values and sample.misses(condition))


def _candidates(
    fact: Fact, seen: Sequence[Any], spared: Collection[Any]
) -> Iterator[tuple[Condition, float]]:
    """The conditions that all `seen` values meet, each with its complexity. `spared` ones passed."""
    if all(isinstance(value, bool) for value in seen):
        if fact.kind in RELATIONS:
            yield from [(Condition(fact, "==", seen[0]), _RELATION_COST * (2 - seen[0]))] * (len(seen) == 1)
        elif fact.kind == "dense rows":  # it claims more than a condition on one operand
            yield from [(Condition(fact, "==", True), _ALL_OPERANDS_COST)] * (seen == [True])
        elif fact.kind == "unusual strides":  # a last resort: guards meet it far more often than "strided"
            yield from [(Condition(fact, "==", True), _LAST_RESORT_COST)] * (seen == [True])
        elif fact.kind in VIEWS and seen == [False]:
            yield Condition(fact, "==", False), _NO_VIEW_COST
        elif len(seen) == 1 and (seen[0] or not KINDS[fact.kind].of_values):
            yield Condition(fact, "==", seen[0]), 1.0 if seen[0] or fact.kind == "floating" else 1.2
        return
    if test := _BOUNDS.get(fact.kind):
        bound = min(seen) if test == ">=" else max(seen)
        unusual = bound < 0.2 if fact.kind == "tiniest" else (bound if test == ">=" else -bound) > _ORDINARY
        if unusual and abs(bound) < sys.float_info.max:
            yield Condition(fact, test, _outwards(bound, test)), 1.1
        return
    cost = 1.2 + len(fact.factors) / 10 if fact.factors else _COSTS.get(fact.kind, 1.0)
    if fact.kind == "extent" and fact.axis > 0:  # at another rank it is another axis, and explains too much
        cost *= _FROM_THE_FRONT
    ordered = fact.arg not in edits.AXIS_NUMBERS
    numbers = ordered and all(type(value) in (int, float) for value in seen)
    if ordered and fact.per_axis and all(_whole_numbers(value) for value in seen):
        yield Condition(fact, ">=", min(max(_items(value)) for value in seen)), cost
    if numbers and (len(seen) > 1 or fact.kind != "attribute" or fact.per_axis):
        yield Condition(fact, ">=", min(seen)), cost
        yield Condition(fact, "<=" if len(seen) > 1 else "==", max(seen)), cost * 1.05
    counting = numbers and fact.kind in _COUNTING and all(factor.kind == "role" for factor in fact.factors)
    if counting and len(seen) > 2 and all(type(value) is int for value in seen):
        yield from ((condition, cost * 1.5) for condition in _residues(fact, seen))
    whole = [value for value in spared if type(value) in (int, float) and value % 1 == 0 and abs(value) > 1]
    if numbers and len(seen) > 1 and len(whole) > 1 and all(value % 1 for value in seen):
        yield Condition(fact, "!=", 0, modulus=1), cost
    if fact.kind in ("product", *SIZES) or (fact.per_axis and fact.kind != "role" and len(seen) > 1):
        return
    named = all(isinstance(value, str | None) for value in seen)
    if named and len(seen) > _LONGEST_SET + 1 and len(spared) < _LONGEST_SET:
        named = False  # most of what was tried fails, so the few that pass are named instead
    if len(seen) == 1:  # "is left out" says the same as "== None", and more plainly
        yield Condition(fact, "==", seen[0]), cost * (2.5 if isinstance(seen[0], tuple | None) else 1.1)
    elif named or (len(seen) <= _LONGEST_SET and _are_special(fact, seen)):
        yield Condition(fact, "in", _sorted(seen)), cost * (1.12 if named else 1.0 + len(seen))
    if not named and len(seen) > 2 and _are_special(fact, spared):
        if len(spared) == 1:
            yield Condition(fact, "!=", *spared), cost * 1.6
        elif 1 < len(spared) <= _LONGEST_SET:
            yield Condition(fact, "not in", _sorted(list(spared))), cost * (1 + 0.45 * len(spared))


def _are_special(fact: Fact, values: Collection[Any]) -> bool:
    """Whether a runtime may well have a kernel for each of these values. Other lists are chance."""
    if fact.kind not in ("role", "extent") or fact.per_axis:
        return True
    return len(values) <= 2 and all(type(value) is int and (value <= 4 or value % 8 == 0) for value in values)


def _items(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _whole_numbers(value: Any) -> bool:
    return bool(_items(value)) and all(type(item) is int for item in _items(value))


def _sorted(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(
        sorted(values, key=lambda value: (0, value) if type(value) in (int, float) else (1, str(value)))
    )


def _residues(fact: Fact, seen: Sequence[int]) -> Iterator[Condition]:
    for modulus in _MODULI:
        if max(seen) > modulus:
            residues = {value % modulus for value in seen}
            if len(residues) == 1:
                yield Condition(fact, "==", min(residues), modulus)
            elif 0 not in residues and len(residues) > min(modulus - 2, 3):
                yield Condition(fact, "!=", 0, modulus)
            elif len(residues) <= _LONGEST_SET < len(seen) - 2 and modulus >= 8:
                yield Condition(fact, "in", tuple(sorted(residues)), modulus)


def _outwards(bound: float, test: str) -> float | int:
    """Round a measured bound to three digits, so that the case that set it still meets it."""
    if float(bound).is_integer() and abs(bound) < 1e15:
        return int(bound)
    unit = 10.0 ** (math.floor(math.log10(abs(bound))) - 2)
    near = float(f"{(math.floor if test == '>=' else math.ceil)(bound / unit) * unit:.3g}")
    return near if (near <= bound if test == ">=" else near >= bound) else bound
