"""Learns which extents of a kernel's arguments change together, from what its reference accepts."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..._program.edits import AXIS_NUMBERS
from .example import Args, Slot, sizes_of, tensors_of

IsValid = Callable[[Mapping[Slot, int]], bool]
"""Whether the reference accepts a small copy of the example, with these sizes changed."""

_MOST_TRIALS = 150  # for one extent, at one size
_SIZE_NAME = re.compile(r"(?i:^n(um)?(_|$)|numel|size$|len|_dim$|cols|rows|shape)|^[A-Z]$")
_SETTING_NAME = re.compile(r"(?i)kernel|block|group|chunk|window|head|tile")


@dataclass(frozen=True)
class Dimension:
    """Extents that change together. Each is `factor * extent + offset`."""

    extent: int  # in the example
    slots: Mapping[Slot, tuple[int, int]]  # factor and offset; the first is the extent itself
    optional: frozenset[Slot] = frozenset()  # these are 1 in the example, and may stay so: they broadcast
    step: int = 1  # what the reference needs the extent to be a multiple of
    even: bool = False  # the reference cuts it in halves, so an odd extent has no agreed meaning
    divides: Slot | None = None  # the lead of one that must be a multiple of it: query heads, for keys

    @property
    def lead(self) -> Slot:
        return next(iter(self.slots))

    def sizes(self, extent: int, broadcast: bool = False) -> dict[Slot, int]:
        return {
            slot: 1 if broadcast and slot in self.optional else factor * extent + offset
            for slot, (factor, offset) in self.slots.items()
        }

    def rounded(self, extent: int) -> int:
        """The next extent that the reference may accept."""
        return -(-extent // self.step) * self.step

    def joined(self, slots: Collection[Slot], optional: bool = False) -> Dimension:
        equal = {**self.slots, **dict.fromkeys(slots, (1, 0))}
        return replace(self, slots=equal, optional=self.optional | frozenset(slots if optional else ()))


def names_a_size(name: str) -> bool:
    """Whether an integer argument is likely to repeat an extent, as `n_cols` does."""
    return bool(_SIZE_NAME.search(name)) and not _SETTING_NAME.search(name)


class DimensionSearch:
    """`small` has the sizes of the copy that `is_valid` changes. Its extents of 1 are the example's.

    The `fixed` arguments keep their sizes. The `followers` tell the reference nothing, so each of their
    sizes goes with an extent that it equals.
    """

    def __init__(
        self,
        args: Args,
        small: Mapping[Slot, int],
        is_valid: IsValid,
        fixed: Collection[str],
        followers: Collection[str],
    ) -> None:
        self._tensors, self._small, self._is_valid = tensors_of(args), small, is_valid
        self._sizes = {
            slot: size
            for slot, size in sizes_of(args).items()
            if size > 0 and slot[0] not in fixed and slot[0] not in AXIS_NUMBERS
        }
        self._following = [slot for slot in self._sizes if slot[0] in followers]
        self._free = [slot for slot in self._sizes if slot[0] in self._tensors and slot[0] not in followers]
        self._free += [slot for slot in self._sizes if slot[0] not in self._tensors and self._sizes[slot] > 1]
        self._unlike = [size for size in (7, 11, 13, 17, 19, 23, 29) if size not in small.values()] or [31]

    def dimensions(self, halved: Collection[int]) -> list[Dimension]:
        """`halved` are the extents of the small copy that the reference cuts in halves."""
        found: list[Dimension] = []
        for slot in [slot for slot in self._free if slot[0] in self._tensors]:
            if slot in self._free and (group := self._group(slot)):
                self._free = [other for other in self._free if other not in group]
                lone = len(group) == 1 and self._tensors[slot[0]].size == 1  # a scale, and no short vector
                found += [] if lone else [self._dimension(group)]
        found = self._merged(found, self._interact)
        found = self._merged(found, lambda one, other: self._share_a_batch(one, other, found))
        found += self._lone_divisors(found)
        found = [self._with_broadcast(each) for each in found]
        for slot in self._following:
            equal = [each for each in found if each.extent == self._sizes[slot]]
            is_size = slot[0] in self._tensors or self._sizes[slot] > 1
            if equal and is_size and not any(slot in each.slots for each in found):
                whole = equal[0].joined([slot])
                for other in equal[1:]:  # which of them it stands for is not known
                    whole = replace(whole, slots={**whole.slots, **other.slots})
                found = [whole, *(each for each in found if each not in equal)]
        multiples = {
            each.lead: other.lead
            for each, other in itertools.permutations(found, 2)
            if self._divides(each, other)
        }
        paired = {*multiples, *multiples.values()}
        return [
            replace(each, divides=multiples.get(each.lead))
            if each.lead in paired
            else self._with_step(each, halved)
            for each in found
        ]

    def _divides(self, one: Dimension, other: Dimension) -> bool:
        def is_valid(part: int, whole: int) -> bool:
            return self._is_valid(one.sizes(part) | other.sizes(whole, broadcast=True))

        return other.extent % one.extent == 0 and not is_valid(3, 7) and is_valid(3, 9) and is_valid(7, 14)

    def _lone_divisors(self, found: Sequence[Dimension]) -> list[Dimension]:
        """The extents of 1 that can grow only if another is a multiple of them, as one key head can."""
        more = []
        for slot in [slot for slot in self._free if self._sizes[slot] == 1]:
            alike = [other for other in self._free if self._sizes[other] == 1 and other[1] == slot[1]]
            for group in dict.fromkeys(((slot,), tuple(alike))) if slot in self._free else ():
                dimension = self._dimension(group)
                if any(self._divides(dimension, other) for other in found):
                    self._free = [other for other in self._free if other not in group]
                    more.append(dimension)
                    break
        return more

    def _dimension(self, group: Sequence[Slot]) -> Dimension:
        ordered = sorted(group, key=lambda slot: (self._sizes[slot], slot[0] not in self._tensors))
        extent = self._sizes[ordered[0]]
        sizes = ((slot, self._sizes[slot]) for slot in ordered)
        return Dimension(
            extent,
            {slot: (1, size - extent) if size % extent else (size // extent, 0) for slot, size in sizes},
        )

    def _group(self, slot: Slot) -> Sequence[Slot] | None:
        """The fewest sizes that must change with this one."""
        size = self._sizes[slot]
        others = [other for other in self._free if other != slot]
        equal = [other for other in others if self._sizes[other] == size]
        related = [other for other in others if _are_related(self._sizes[other], size)]
        trials = [(equal, 3.0), (related, 3.0), (equal, 2.0), (equal, 0.5)] if size > 1 else [(equal, 0.0)]
        for candidates, factor in trials:

            def works(partners: Sequence[Slot], factor: float = factor) -> bool:
                dimension = self._dimension([slot, *partners])
                extent = int(self._small[dimension.lead] * factor) if factor else self._unlike[0]
                return extent > 1 and self._is_valid(dimension.sizes(extent))

            if candidates is related and related == equal:
                continue
            proposals = itertools.islice(self._proposals(slot, candidates), _MOST_TRIALS)
            if (partners := next(filter(works, proposals), None)) is not None:
                return [slot, *_fewest(partners, works)]
        return None

    def _proposals(self, slot: Slot, candidates: Sequence[Slot]) -> Iterator[Sequence[Slot]]:
        def from_end(each: Slot) -> int:
            return each[1] - len(self._tensors[each[0]].shape) if each[0] in self._tensors else -1

        yield from (group for count in (0, 1) for group in itertools.combinations(candidates, count))
        yield [other for other in candidates if other[1] == slot[1]]
        yield [other for other in candidates if from_end(other) == from_end(slot)]
        yield from itertools.islice(itertools.combinations(candidates, 2), _MOST_TRIALS // 2)
        yield candidates
        yield from (group for count in (3, 4) for group in itertools.combinations(candidates, count))

    def _merged(
        self, found: Sequence[Dimension], belong: Callable[[Dimension, Dimension], bool]
    ) -> list[Dimension]:
        groups: list[list[Dimension]] = []
        for each in found:
            near = [
                group
                for group in groups
                if any(one.extent == each.extent and belong(one, each) for one in group)
            ]
            groups = [group for group in groups if group not in near] + [[*itertools.chain(*near), each]]
        groups.sort(key=lambda group: found.index(group[0]))
        return [self._dimension([slot for each in group for slot in each.slots]) for group in groups]

    def _interact(self, one: Dimension, other: Dimension) -> bool:
        """Whether two extents of 1 can each grow alone only because the other is broadcast."""
        first, last = self._unlike[0], self._unlike[-1]
        return one.extent == 1 and not self._is_valid(one.sizes(first) | other.sizes(last))

    def _share_a_batch(self, one: Dimension, other: Dimension, found: Sequence[Dimension]) -> bool:
        """Queries and keys have one batch, even where the reference never brings them together."""
        ranks = {name: len(tensor.shape) for name, tensor in self._tensors.items()}
        pairs = itertools.product(*([name for name, at in each.slots if not at] for each in (one, other)))
        return any(
            (rank := ranks.get(left, 0)) == ranks.get(right, 0) > 2
            and any({(left, rank - 1), (right, rank - 1)} <= each.slots.keys() for each in found)
            for left, right in pairs
            if left in ranks and right in ranks
        )

    def _with_broadcast(self, dimension: Dimension) -> Dimension:
        """A table of angles may be one for all samples, or one for each. Both readings are tried."""

        def long_axes(name: str) -> int:
            return sum(extent > 1 for extent in self._tensors[name].shape) if name in self._tensors else 0

        if dimension.extent == 1:
            most = max(long_axes(name) for name, _ in dimension.slots)
            minor = [slot for slot in dimension.slots if long_axes(slot[0]) < most]
            if not self._is_valid(dimension.sizes(self._unlike[0]) | dict.fromkeys(minor, 1)):
                return dimension
            major = {slot: (1, 0) for slot in dimension.slots if slot not in minor}
            return replace(dimension, slots=major).joined(minor, optional=True)
        shared = [
            slot for slot in self._free if self._sizes[slot] == 1 and not slot[1] and long_axes(slot[0]) > 1
        ]
        extent = 3 * self._small[dimension.lead]
        is_batch = bool(shared) and dimension.lead[1] == 0
        if is_batch and self._is_valid(dimension.sizes(extent) | dict.fromkeys(shared, extent)):
            self._free = [slot for slot in self._free if slot not in shared]
            return dimension.joined(shared, optional=True)
        return dimension

    def _with_step(self, dimension: Dimension, halved: Collection[int]) -> Dimension:
        own = self._small[dimension.lead]
        even = own in halved and dimension.extent % 2 == 0
        steps = (step for step in range(1 + even, min(own, 256) + 1, 1 + even) if own % step == 0)
        near = (
            step
            for step in steps
            if any(
                extent > 1 and self._is_valid(dimension.sizes(extent)) for extent in (own + step, own - step)
            )
        )
        return replace(dimension, step=next(near, 1 + even), even=even)


def _are_related(one: int, other: int) -> bool:
    """Whether one is a multiple of the other, or one more, as a list of offsets is."""
    least, most = sorted((one, other))
    return least > 1 and (most % least == 0 or most == least + 1)


def _fewest(partners: Sequence[Slot], works: Callable[[Sequence[Slot]], bool]) -> Sequence[Slot]:
    for count in (1, 2):
        for dropped in itertools.combinations(partners, count) if len(partners) > 2 else ():
            if works(rest := [slot for slot in partners if slot not in dropped]):
                return _fewest(rest, works)
    return partners
