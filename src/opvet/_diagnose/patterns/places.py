"""Patterns of where the wrong elements lie: a store that is missing, or goes to another place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..._backends.worker.memory import POISON
from ..._dialects import Tag, operator_of
from ..._program import dtypes, roles
from .evidence import Evidence, Prediction, Sample

_OTHER_POISON = 0x41
_UNWRITTEN = "never written"
_TILES = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)

Region = Callable[[Sample], np.ndarray]


@dataclass(frozen=True)
class NamedAxis:
    """An axis of the result; None stands for all its elements in row-major order."""

    number: int | None
    unit: str  # what a place on it is called
    of: str = ""  # " of axis 2", where the unit does not tell

    def extent(self, sample: Sample) -> int:
        return sample.actual.size if self.number is None else sample.actual.shape[self.number]

    def positions(self, sample: Sample) -> np.ndarray:
        """Each element's place on this axis."""
        shape = sample.actual.shape
        places = np.arange(self.extent(sample))
        if self.number is None:
            return places.reshape(shape)
        return np.broadcast_to(places.reshape(-1, *[1] * (len(shape) - 1 - self.number)), shape)

    def take(self, values: np.ndarray, places: np.ndarray) -> np.ndarray:
        return values.take(places, self.number).reshape(values.shape)

    def counted(self, end: str, count: int) -> str:
        """Such as "the first 4 channels" or "the last element of axis 2"."""
        return f"the {end} {self.unit}{self.of}" if count == 1 else f"the {end} {count} {self.unit}s{self.of}"


def _axes(sample: Sample) -> list[NamedAxis]:
    rank, channels = sample.actual.ndim, _channel_axis(sample)
    axes = [
        NamedAxis(number, "channel")
        if number == channels
        else NamedAxis(number, "element", " of the last axis" if number == rank - 1 else f" of axis {number}")
        for number in reversed(range(rank))
    ]
    return axes if rank == 1 else [*axes, NamedAxis(None, "element", " in row-major order")]


def _channel_axis(sample: Sample) -> int | None:
    program = sample.program
    node = next((node for node in program.nodes if sample.name in node.outputs[:1]), None)
    if node is None or Tag.BACKWARD in operator_of(node).tags:
        return None
    if "out_channels" not in roles.roles_of(node):
        return 1 if "channels" in roles.roles_of(node) else None
    weights = [program.inputs[name] for slot, name in roles.slots(node) if name in program.inputs]
    return int(sample.actual.ndim >= max((len(weight.shape) for weight in weights), default=0))


def _holds_byte(values: np.ndarray, byte: int) -> np.ndarray:
    raw = np.ascontiguousarray(values).view(np.uint8).reshape(*values.shape, values.itemsize)
    return np.asarray((raw == byte).all(-1))


def _content(evidence: Evidence, region: Region) -> str | None:
    """What fills this region in every sample: "never written", or one value such as "0" or "NaN"."""
    samples = [sample for sample in evidence.samples if region(sample).any()]
    if not samples:
        return None
    if all(_holds_byte(s.outcome.actual[s.name], POISON)[region(s)].all() for s in samples):
        last = samples[-1]
        again = evidence.check(last.program, poison=_OTHER_POISON)
        result = again.actual.get(last.name) if again else None
        comparable = result is not None and result.shape == last.actual.shape
        if comparable and _holds_byte(np.asarray(result), _OTHER_POISON)[region(last)].all():
            return _UNWRITTEN
    values = np.concatenate([sample.actual[region(sample)] for sample in samples])
    if not ((values == values[0]).all() or (values != values).all()):
        return None
    value = values[0].item()
    return "NaN" if value != value else f"{value + 0:.8g}" if isinstance(value, float) else str(value)


def nothing_computed(evidence: Evidence) -> str | None:
    content = _content(evidence, lambda sample: np.ones_like(sample.bad))
    if content == _UNWRITTEN:
        return f"the result is never written{_or_misread(evidence)}"
    # Zeros are also all that is left of special values: those below some bound, say.
    ordinary = any(
        sample.varied and (sample.expected.real > 0).any() and len(np.unique(sample.expected)) > 1
        for sample in evidence.samples
    )
    if content in ("0", "False") and ordinary and evidence.ample:
        return f"the result is all {'zeros' if content == '0' else content}, as if never written"
    return None


def _or_misread(evidence: Evidence) -> str:
    """A caveat for a view: its gaps hold the same poison as memory that was never written."""
    layouts = [tensor.layout for tensor in evidence.given.program.inputs.values()]
    exposed = any(layout.gaps or layout.offset or layout.broadcast for layout in layouts)
    return ", or copied from memory beside an input" if exposed else ""


def one_wrong_value(evidence: Evidence) -> str | None:
    content = _content(evidence, lambda sample: sample.bad)
    if content == _UNWRITTEN:
        return f"the wrong elements are never written{_or_misread(evidence)}"
    telling = content and evidence.given.dtype != "bool" and evidence.ample
    return f"every wrong element is {content}" if telling else None


def _limits(extent: int) -> list[int]:
    """The sizes at which an index may run out of bits, or a grid out of blocks."""
    powers = (1 << bits for bits in reversed(range(4, extent.bit_length())))
    return [limit for power in powers for limit in (power, power - 1) if extent <= 4 * limit < 4 * extent]


def wrapped(evidence: Evidence) -> str | None:
    for axis in _axes(evidence.given):
        extent = axis.extent(evidence.given)
        for limit in _limits(extent):
            unit = f"{axis.unit} {limit}{axis.of}"
            if evidence.confirms(partial(_read_wrapped, axis, limit)):
                return f"{unit} repeats {axis.unit} 0, and so on: the index wraps at {limit}"
            if evidence.confirms(partial(_written_wrapped, axis, limit)):
                beyond = partial(_from, axis, partial(min, limit))
                moved = f"{unit} is written to {axis.unit} 0"
                if content := _content(evidence, beyond):
                    rest = f"{axis.counted('last', extent - limit)} {'is' if extent == limit + 1 else 'are'}"
                    return f"{moved}; {rest} {content if content == _UNWRITTEN else f'left at {content}'}"
                if not any((sample.bad & beyond(sample)).any() for sample in evidence.samples):
                    return f"{moved} too"
                return f"{moved}; what stands in its own place is wrong"
    return None


def _read_wrapped(axis: NamedAxis, limit: int, sample: Sample) -> Prediction:
    return axis.take(sample.expected, np.arange(axis.extent(sample)) % limit)


def _written_wrapped(axis: NamedAxis, limit: int, sample: Sample) -> Prediction:
    places = np.arange(axis.extent(sample))
    last_writer = places + (len(places) - 1 - places) // limit * limit
    return np.ma.masked_array(axis.take(sample.expected, last_writer), axis.positions(sample) >= limit)


def shifted(evidence: Evidence) -> str | None:
    axes = {axis.number: axis for axis in _axes(evidence.given)}
    for steps in _likely_shifts(evidence.richest):
        if evidence.confirms(partial(_shifted_by, steps)):
            moves = [
                f"by {step:+} along {axes[number].of.removeprefix(' of ') or 'the channels'}"
                for number, step in enumerate(steps)
                if step
            ]
            return "the result is shifted " + " and ".join(moves)
    return None


def _likely_shifts(sample: Sample) -> list[tuple[int, ...]]:
    """From a few wrong elements to the places where their values belong; most of the result must stay."""
    found: dict[tuple[int, ...], None] = {}
    wrong = np.argwhere(sample.bad & np.isfinite(sample.actual) & (sample.actual != 0))
    if not sample.actual.ndim or not sample.varied:
        return []
    for place in wrong[:: max(len(wrong) // 5, 1)]:
        distance = abs(sample.expected * 1.0 - sample.actual[tuple(place)] * 1.0)
        nearest = np.argwhere(distance <= 2 * np.nanmin(distance, initial=np.inf))
        for steps in place - nearest[abs(place - nearest).sum(1).argsort()[:4]]:
            if steps.any() and np.prod(1 - abs(steps) / sample.actual.shape) >= 0.4:
                found[tuple(steps.tolist())] = None
    return list(found)


def _shifted_by(steps: Sequence[int], sample: Sample) -> Prediction:
    vacated = np.ones_like(sample.bad)
    vacated[tuple(slice(step, None) if step >= 0 else slice(step) for step in steps)] = False
    return np.ma.masked_array(np.roll(sample.expected, steps, range(len(steps))), vacated)


def part_of_an_axis(evidence: Evidence) -> str | None:
    """Only the first few places of an axis are right, or only its tail is wrong."""
    for axis in _axes(evidence.given) if evidence.ample else ():
        for start, right, wrong in _splits(evidence, axis):
            region = partial(_from, axis, start)
            if any((sample.bad & ~region(sample)).any() for sample in evidence.samples):
                continue
            content = _content(evidence, region)
            if _stands_out(evidence, region, content):
                filled = f"only {right} right; the rest are {content}" if right else f"{wrong} {content}"
                return filled if content else f"only {right} right" if right else f"only {wrong} wrong"
    return None


def _from(axis: NamedAxis, start: Callable[[int], int], sample: Sample) -> np.ndarray:
    return axis.positions(sample) >= start(axis.extent(sample))


def _splits(evidence: Evidence, axis: NamedAxis) -> Iterator[tuple[Callable[[int], int], str, str]]:
    """Where the wrong part may start, by extent; with the words for the right part or for the wrong one."""
    firsts = [(int(axis.positions(s)[s.bad].min()), axis.extent(s)) for s in evidence.samples]
    head, tail = min(first for first, _ in firsts), max(extent - first for first, extent in firsts)
    several = len({extent for _, extent in firsts}) > 1

    def are(count: int) -> str:
        return " is" if count == 1 else " are"

    if head and (several or head <= tail):
        yield (lambda _: head), axis.counted("first", head) + are(head), ""
    yield (lambda extent: extent - tail), "", axis.counted("last", tail) + are(tail)
    for tile in _TILES if several else ():
        words = f"the tail{axis.of or ' of the channels'}, past the last multiple of {tile}, is"
        yield partial(whole_tiles, tile), "", words


def whole_tiles(tile: int, extent: int) -> int:
    return extent - extent % tile


def _stands_out(evidence: Evidence, region: Region, content: str | None) -> bool:
    """Whether nearly all of the region is wrong, and the rest of the result clearly is not."""
    samples = [sample for sample in evidence.samples if sample.varied] or evidence.samples
    if content is None:
        if any(sample.bad.sum() < 0.8 * region(sample).sum() for sample in samples):
            return False
        return any(not region(sample).all() for sample in samples)
    if content == _UNWRITTEN:
        return True
    inside = np.concatenate([sample.actual[region(sample)] for sample in samples])
    outside = np.concatenate([sample.actual[~region(sample)] for sample in samples])
    differs = outside == outside if content == "NaN" else outside != inside[0]
    return len(inside) >= 3 and differs.sum() >= (8 if dtypes.is_float(evidence.given.dtype) else 4)
