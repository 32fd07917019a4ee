"""The order of a kernel's cases: its example, then one change at a time, then many changes at once."""

from __future__ import annotations

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..._backends.worker import kernel_harness as harness
from ..._backends.worker.cases import KernelFacts
from ..._program import Layout, edits, giant
from .cases import Aspect, CaseMaker, Choice, Feature, incoming_name
from .example import Args, sizes_of, tensors_of
from .kinds import Floats

# Round the usual sizes of blocks and grids. Each is at most a few times the largest before it.
_EXTENTS = [33, 1, 129, 257, 2, 1025, 64, 4097, 17, 96, 128, 16385, 7, 513, 256, 65537, 160, 31, 2049]
_EXTENTS += (127, 1024, 8193, 65, 16, 24, 1000, 320, 32769, 255, 4096, 1152, 32, 48, 63, 100, 511, 1023)
_EXTENTS += (4, 8, 512, 2048, 192, 1536, 8192, 3, 65536, 131073)
_ROW, _OTHERS = 40, (3, 5, 2, 4, 6)  # the extents of the case that is varied, if the kernel takes them
_EXAMPLE_WORK, _MOST_WORK, _EVER_WORK = 1 << 21, 1 << 22, 1 << 27  # in elements: see `CaseMaker.work`
_SECONDS_AN_ELEMENT = 2e-7  # to judge a case
_ONE_CHANGE_SECONDS, _MIXED_SECONDS = 1.5, 0.25  # that the kernel may be expected to take
LONG, _COMPILING_SECONDS = 4096, 8.0  # an extent beyond which compiling may take long, and how long it may
_QUICK_SECONDS = 0.02  # for the small case; up to three times as long stretches those limits
_INCOMING_CLASSES = ("tiny", "hundreds", "zeros", "constant")
GIANT_DEVICES = ("cuda", "xpu", "mps")  # that get cases past 2^31 elements, if they have room
_LARGE_ROUND = 7  # of single changes, after which the largest cases come
_MOST_MISSES = 300  # cases in a row that could not be run
_CHANCES = {
    Aspect.DTYPE: 0.35,
    Aspect.VALUES: 0.55,
    Aspect.LAYOUT: 0.3,
    Aspect.SCALAR: 0.4,
    Aspect.SOURCES: 0.3,
    Aspect.SEEDED: 0.1,
    Aspect.BROADCAST: 0.5,
}
_OPTION_CHANCES = {harness.AUTOTUNE: 0.7, harness.PADDING: 0.25, harness.CALL: 0.08, harness.STREAM: 0.02}

Check = Callable[[Choice], float | None]
"""Checks a case. Gives the kernel's seconds if it ran and showed no fault, and otherwise None."""


class Plan:
    """Run it once. It ends when `check` raises, or when it finds no more cases that can be run."""

    def __init__(
        self, maker: CaseMaker, check: Check, facts: Callable[[], KernelFacts], device: str, seed: int
    ) -> None:
        self._maker, self._claim, self._check, self._facts = maker, maker.claim, check, facts
        self._device, self._random = device.partition(":")[0], random.Random(seed)
        self._passed: dict[Feature, list[Any]] = defaultdict(list)  # the values that ran, changed alone
        self._base: Choice = {(Aspect.EXTENT, place): each for place, each in enumerate(maker.extents({}))}
        self._together: dict[int, list[int]] = {}  # the dimensions that the kernel takes only if equal
        self._base_seconds = 0.01
        self._slopes: dict[int, tuple[int, float]] = {}  # by dimension: the longest extent, and its seconds
        self.any_stream = True  # whether the kernel must work on a stream that is not the default one
        self.seconds_left: Callable[[], float] = lambda: math.inf
        self.ran_example, self.tries_giants = False, self._device in GIANT_DEVICES

    def seconds(self, choice: Choice) -> float:
        """How long the kernel may be expected to take. An interpreter's time grows with its grid."""
        if self._device != "cpu":
            return 0.0
        extents, base, found = (
            self._maker.extents(choice),
            self._maker.extents(self._base),
            self._base_seconds,
        )
        for place, (longest, seconds) in self._slopes.items():
            slope = max(seconds / self._base_seconds - 1, 0) / (longest - base[place])
            found *= max(1 + slope * (extents[place] - base[place]), min(extents[place] / base[place], 1))
        return found

    def only(self, args: Args) -> None:
        """Check these arguments alone, in every way of calling the kernel."""
        given = {(Aspect.EXAMPLE, None): args}
        self._check(given)
        menus = self._of_gradients() | self._of_options()
        for change in _changes(menus):
            self._check({**given, **change})
        for place, each in enumerate(self._claim.dimensions):
            if sizes_of(args)[each.lead] == giant.PERIOD:  # the tile of a giant case
                self._giant(given, place)

    def sweep(self, shard: int, shards: int) -> None:
        """Each shard takes its share of the single changes."""
        example = {(Aspect.EXAMPLE, None): self._claim.example.args}
        if self._maker.work(example) <= _EXAMPLE_WORK and not shard:
            self._run_example(example)
        if not self._find_base():
            if not self.ran_example and self._maker.work(example) <= _EVER_WORK:
                self._run_example(example)
            if self._maker.work({}) > _EVER_WORK:
                return
        if self._facts()["interpreted"] and "bfloat16" in self._claim.dtypes:
            self._claim.dtypes.remove("bfloat16")  # Triton's interpreter cannot compute in it
        groups = [self._of_options(), self._of_values(), self._of_layouts(), self._of_settings()]
        groups += [
            {(Aspect.EXTENT, place): self._extents(place)} for place in range(len(self._claim.dimensions))
        ]
        queues = [_changes(menus) for menus in groups]
        rounds = itertools.zip_longest(*queues, *queues[1:3])  # values and layouts get two turns
        pairs = itertools.permutations(range(len(self._claim.dimensions)), 2)
        for number, changes in enumerate(rounds):
            for place, change in enumerate(changes):
                if change and (number + place) % shards == shard:
                    self._change_one(change)
            if number >= 4:
                self._change_two(next(pairs, ()))
                self._mix(groups)
            if number == _LARGE_ROUND and not shard:
                self._large_cases(example)
        if not shard and number < _LARGE_ROUND:
            self._large_cases(example)
        misses = 0
        while misses < _MOST_MISSES:
            misses = 0 if self._mix(groups) else misses + 1

    def _run_example(self, example: Choice) -> None:
        self.ran_example = True
        self._check(example)

    def _find_base(self) -> bool:
        """Find small extents on which the kernel is right. If there are none, the example's stay."""
        dimensions, others = self._claim.dimensions, itertools.cycle(_OTHERS)
        first, tensor = next(iter(tensors_of(self._claim.example.args).items()))
        row = (first, len(tensor.shape) - 1)
        small = [each.rounded(_ROW if row in each.slots else next(others)) for each in dimensions]

        def adopt(extents: Sequence[int]) -> bool:
            choice = {(Aspect.EXTENT, place): extent for place, extent in enumerate(extents)}
            # A kernel that keeps its first results shows that here, in any process.
            twice = {(Aspect.OPTION, harness.CALL): harness.SECOND}
            if self._maker.work(choice) > _EVER_WORK or (seconds := self._check(choice | twice)) is None:
                return False
            self._base, self._base_seconds = choice, max(seconds / 2, 1e-3)
            return True

        if not adopt(small):
            own = [each.extent for each in dimensions]
            capped = dict.fromkeys(
                tuple(min(extent, most) for extent in own) for most in (16, 64, 256, 1 << 62)
            )
            found = any(map(adopt, capped))
            for place, target in enumerate(small):
                extents = self._maker.extents(self._base)
                tried = (
                    each for each in (target, 8, 16, 32, 64, 128) if each < extents[place] or each == target
                )
                found |= any(adopt([*extents[:place], each, *extents[place + 1 :]]) for each in tried)
            if not found:
                return False
        self._base_seconds = min(self._base_seconds, self._check(self._base) or 1.0)
        return True

    def _extents(self, place: int) -> list[int]:
        dimension = self._claim.dimensions[place]
        own = dimension.extent
        near = [extent for extent in (2 * own, own + 1, own - 1) if 0 < extent <= 4 * max(_EXTENTS[:6])]
        found = [*map(dimension.rounded, [*_EXTENTS[:6], *near, *_EXTENTS[6:]])]
        found.insert(8, 1)  # the reference may take extents that are no multiple of its step
        found += [2, 4, 8, 16, 32, 64, 128]
        return list(dict.fromkeys(found))

    def _of_values(self) -> dict[Feature, Sequence[Any]]:
        kinds = {name: kind for name, kind in self._claim.kinds.items() if kind.classes}
        menus: dict[Feature, Sequence[Any]] = {
            (Aspect.VALUES, name): kind.classes for name, kind in kinds.items()
        }
        if len(floats := [kind for kind in kinds.values() if isinstance(kind, Floats)]) > 1:
            menus[Aspect.VALUES, ""] = max((kind.classes for kind in floats), key=len)
        return menus

    def _of_layouts(self) -> dict[Feature, Sequence[Any]]:
        example = self._claim.example
        tensors = {
            name: each for name, each in tensors_of(example.args).items() if name not in example.weights
        }
        return self._of_gradients() | {
            (Aspect.LAYOUT, name): [
                other for other in (Layout(), *_layouts(len(each.shape))) if other != each.layout
            ]
            for name, each in tensors.items()
        }

    def _of_gradients(self) -> dict[Feature, Sequence[Any]]:
        sources, incoming = self._maker.sources, self._maker.incoming
        menus: dict[Feature, Sequence[Any]] = {}
        for place, rank in incoming.items():  # the first is what `sum()` gives
            menus[Aspect.LAYOUT, incoming_name(place)] = [
                Layout(broadcast=tuple(range(rank))),
                *_layouts(rank),
            ]
            menus[Aspect.VALUES, incoming_name(place)] = _INCOMING_CLASSES
        if sources:
            menus[Aspect.SOURCES, None] = [(), *((name,) for name in sources if len(sources) > 1)]
        return menus | ({(Aspect.SEEDED, None): list(incoming)} if len(incoming) > 1 else {})

    def _of_settings(self) -> dict[Feature, Sequence[Any]]:
        claim = self._claim
        menus: dict[Feature, Sequence[Any]] = {(Aspect.DTYPE, None): claim.dtypes}
        menus |= {(Aspect.SCALAR, name): others for name, others in claim.scalars.items()}
        optional = ((place, each) for place, each in enumerate(claim.dimensions) if each.optional)
        return menus | {(Aspect.BROADCAST, place): [each.extent == 1] for place, each in optional}

    def _of_options(self) -> dict[Feature, Sequence[Any]]:
        configs = [f"{number} ({text})" for number, text in enumerate(self._facts()["configs"])]
        streams = [harness.BUSY, harness.SIDE][: 1 + self.any_stream] if self._device == "cuda" else []
        return {
            (Aspect.OPTION, harness.CALL): [harness.FIRST, harness.SECOND],
            (Aspect.OPTION, harness.STREAM): streams,
            (Aspect.OPTION, harness.AUTOTUNE): [*configs[1:2], harness.TUNING, *configs[2:]]
            if configs
            else [],
            (Aspect.OPTION, harness.PADDING): [harness.LARGE],
        }

    def _change_one(self, change: Choice) -> None:
        (((aspect, place), value),) = change.items()
        choice = {**self._base, **change}
        if aspect is Aspect.EXTENT:
            passed = not self._is_too_long(place, value) and self._change_extent(place, value)
        else:
            passed = self._check(choice) is not None
        if (aspect, place) == (Aspect.OPTION, harness.AUTOTUNE) and self._fits({}, _MIXED_SECONDS):
            self._check(change)  # blocks may be larger than the small case
        if passed:
            self._passed[aspect, place].append(value)

    def _change_extent(self, place: int, extent: int) -> bool:
        """A kernel may need extents to stay equal that its reference lets differ. Those are tried too."""
        equal, groups = self._equal_to(place), [self._together.get(place, [place])]
        if equal and len(self._passed[Aspect.EXTENT, place]) < 2 and place not in self._together:
            groups += [*([place, other] for other in equal), *[[place, *equal]] * (len(equal) > 1)]
        for group in groups:
            change = _at(group, extent)
            choice = {**self._base, **change}
            if is_roomy := self._fits(choice, _ONE_CHANGE_SECONDS):
                seconds = self._check(choice)
            else:  # the other extents make room, as far as they have been seen to
                least = {
                    key: min(each) for key, each in self._passed.items() if key[0] is Aspect.EXTENT and each
                }
                choice = {
                    **choice,
                    **{key: each for key, each in least.items() if each < choice[key]},
                    **change,
                }
                seconds = self._check(choice) if self._fits(choice, _ONE_CHANGE_SECONDS) else None
            if seconds is None:
                continue
            if len(group) > 1:
                self._together[place] = group
            if is_roomy and extent > self._slopes.get(place, (self._base[Aspect.EXTENT, place],))[0]:
                self._slopes[place] = extent, seconds
            return True
        return False

    def _change_two(self, places: Sequence[int]) -> None:
        """Several blocks along two axes at once, for the order in which tiles are visited."""
        choice = dict(self._base)
        for place, least in zip(places, (257, 129), strict=False):
            passed = self._passed[Aspect.EXTENT, place] or [choice[Aspect.EXTENT, place]]
            extent = min(passed, key=lambda each: (each < least, abs(each - least)))
            choice |= _at(self._together.get(place, [place]), extent)
        if places and self._fits(choice, _ONE_CHANGE_SECONDS):
            self._check(choice)

    def _equal_to(self, place: int) -> list[int]:
        """The other dimensions of the same extent in the example."""
        extents = self._maker.extents({})
        return [other for other, extent in enumerate(extents) if extent == extents[place] and other != place]

    def _is_too_long(self, place: int, extent: int) -> bool:
        """Extents grow in steps. A block that is as long as a row takes ever longer to compile."""
        if extent > 8 * max([*self._passed[Aspect.EXTENT, place], 256, self._claim.dimensions[place].extent]):
            return True
        longest, seconds = self._slopes.get(place, (extent, 0.0))
        compiles = self._device != "cpu" and extent > max(longest, LONG)
        return compiles and seconds * (extent / longest) ** 1.5 > _COMPILING_SECONDS

    def _fits(self, choice: Choice, seconds: float, work: float = _MOST_WORK) -> bool:
        most = max(work, 2 * self._maker.work(self._base))
        slowness = max(self._base_seconds / _QUICK_SECONDS, 1)  # or a slow machine would try less
        return self._maker.work(choice) <= most and self.seconds(choice) <= max(
            seconds * min(slowness, 3), 2 * self._base_seconds
        )

    def _mix(self, groups: Sequence[dict[Feature, Sequence[Any]]]) -> bool:
        """Check one case with several changes, mostly among those that have run. Whether it ran."""
        chance, choice = self._random, dict(self._base)
        key: Feature
        menus = {key: menu for group in groups for key, menu in group.items() if menu}

        def pick(key: Feature) -> Any:
            return chance.choice(
                self._passed[key] if self._passed[key] and chance.random() < 0.9 else menus[key]
            )

        for aspect, share in _CHANCES.items():
            keys = [key for key in menus if key[0] is aspect]
            if keys and chance.random() < share:
                chosen = chance.sample(keys, chance.choice([1, 1, chance.randint(1, len(keys))]))
                choice |= {key: pick(key) for key in chosen}
        for option, share in _OPTION_CHANCES.items():
            if (key := (Aspect.OPTION, option)) in menus and chance.random() < share:
                choice[key] = pick(key)
        work = 1 << chance.choice((15, 16, 16, 17, 18, 19, 21))
        places = list(range(len(self._claim.dimensions)))
        for place in chance.sample(places, len(places)):
            passed = self._passed[Aspect.EXTENT, place]
            for _ in range(3 if passed else 0):
                extent = chance.choice(passed)
                if chance.random() < 0.25:
                    extent = self._claim.dimensions[place].rounded(chance.randint(extent // 2 + 1, extent))
                group = [place, *self._equal_to(place)] if chance.random() < 0.1 else [place]
                if self._fits(
                    {**choice, **(change := _at(self._together.get(place, group), extent))},
                    _MIXED_SECONDS,
                    work,
                ):
                    choice |= change
                    break
        return self._check(choice) is not None

    def _large_cases(self, example: Choice) -> None:
        """The example itself, if it was too large to come first, and sizes past 2^31 elements."""
        work = self._maker.work(example)
        seconds = self.seconds(example) + work * _SECONDS_AN_ELEMENT
        if not self.ran_example and work <= _EVER_WORK and seconds < self.seconds_left() / 3:
            self._run_example(example)
        for place in range(len(self._claim.dimensions)):
            tile = {(Aspect.EXTENT, place): giant.PERIOD}
            self._giant(tile if self._maker.work(tile) <= _MOST_WORK else {**self._base, **tile}, place)

    def _giant(self, tile: Choice, place: int) -> None:
        """Only the gradients of the tensors that repeat have a row for each of theirs."""
        moving = {name for name, _ in self._claim.dimensions[place].slots}
        sources = tuple(name for name in self._maker.sources if name in moving)
        for asked in dict.fromkeys((sources, ())):
            choice = {**tile, (Aspect.GIANT, None): place, (Aspect.SOURCES, None): asked}
            if not self.tries_giants or self._check(choice) is not None:
                return


def _at(places: Sequence[int], extent: int) -> Choice:
    return {(Aspect.EXTENT, place): extent for place in places}


def _changes(menus: dict[Feature, Sequence[Any]]) -> Iterator[Choice]:
    """Each value of each menu: the first of all, then the second, and so on."""
    columns = ([{key: value} for value in menu] for key, menu in menus.items())
    return (change for row in itertools.zip_longest(*columns) for change in row if change)


def _layouts(rank: int) -> list[Layout]:
    """Those of any sweep, rows with room between them, and the first two axes swapped."""
    found = list(edits.layouts(rank))
    if rank > 1:
        found.insert(1, Layout(gaps=(*(0,) * (rank - 2), 16, 0)))
    if rank > 2:
        found.insert(2, Layout((1, 0, *range(2, rank))))
        found.append(Layout(gaps=(16, *(0,) * (rank - 1))))
    return found
