"""Ranks a model's quantisers by what they cost its outputs, and says why each does."""

from __future__ import annotations

import bisect
import heapq
import time
from collections.abc import Mapping, Sequence

import numpy as np

from ..._dialects.noise import finite_size
from ..._dialects.roundings import Simulation
from ..._program import dtypes
from .fault import Cause, RankedQuantiser, Reason
from .study import Study, fewest

_MASK = -1000.0  # exporters have used -10,000 and anything below it
_OUTLIER = 6  # times the largest value of a usual channel
_UNUSED = 8  # times the largest value, for the end of a range


def harms(study: Study, aim: float, until: float) -> dict[str, float]:
    """For each quantiser, by how much the cosine falls if nothing else is quantised. The worst come first.

    Making one exact while all others stay would say less: it gains nothing if a second is as bad. Groups
    are tried first, the worst is halved next, and the members of a group that is left share its harm.
    """
    study.run(())
    groups = [(study.cosine(study.run(study.quantisers)) - 1, study.quantisers)] if study.quantisers else []
    found: dict[str, float] = {}
    while groups:
        change, group = heapq.heappop(groups)
        if len(group) == 1 or -change < (1 - aim) / 16 or time.monotonic() > until:
            found.update(dict.fromkeys(group, -change / len(group)))
        else:
            for half in (group[: len(group) // 2], group[len(group) // 2 :]):
                heapq.heappush(groups, (study.cosine(study.run(half)) - 1, half))
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def cosine_without(study: Study, exact: Sequence[str]) -> float:
    """The outputs' cosine, with the source's if there is one, when these quantisers are exact."""
    return study.cosine(study.run(set(study.quantisers).difference(exact)), of_source=True)


def to_make_exact(study: Study, order: Sequence[str], aim: float, until: float) -> list[str]:
    """The fewest quantisers, from the start of `order`, without which the outputs reach the cosine `aim`."""

    def suffice(chosen: Sequence[str]) -> bool:
        return cosine_without(study, chosen) >= aim

    count = bisect.bisect_left(range(len(order)), True, 1, key=lambda count: suffice(order[:count]))
    return fewest(order[:count][::-1], suffice, until)[::-1]


def ranking(study: Study, harm: Mapping[str, float], order: Sequence[str]) -> list[RankedQuantiser]:
    exact = study.roundings.run(study.fixed)
    return [
        RankedQuantiser(
            name, _reason(study, exact, name), 1 - harm[name], cosine_without(study, order[: place + 1])
        )
        for place, name in enumerate(order)
    ]


def _reason(study: Study, exact: Simulation, name: str) -> Reason:
    roundings = study.roundings
    if grid := roundings.grids.get(name):
        values, low, high = (each * grid.scale for each in (exact.steps[name], grid.low, grid.high))
        held = grid.nearest(exact.steps[name]) * grid.scale
        values, dtype = np.clip(values, *(roundings.activation(name) or (-np.inf, np.inf))), grid.dtype
    else:
        values, held = roundings.originals[name], roundings.stored(name)
        zero = np.median(held) if name in roundings.program.inputs else 0  # it is read as integers
        values, held, low, high = values - zero, held - zero, held.min() - zero, held.max() - zero
        index = roundings.index_of(name)
        stored = roundings.trace.operands[index]
        dtype = stored.get(name, next(iter(stored.values()))).dtype
    with np.errstate(all="ignore"):
        return _of_values(np.nan_to_num(dtypes.widen(values)), held, low, high, dtype)


def _of_values(values: np.ndarray, held: np.ndarray, low: np.ndarray, high: np.ndarray, dtype: str) -> Reason:
    lowest, end = float(np.min(low)), float(max(np.max(high), -np.min(low)))
    rest = finite_size(np.where(values < lowest / 2, 0, values))
    one_sided = np.max(high) < -lowest / 100 or values.min(initial=0) < lowest / 2
    if lowest < _MASK and one_sided and rest.max(initial=0) < -lowest / 100:
        return Reason(Cause.MASK, dtype, float(rest.max(initial=0)), lowest)
    inside, largest = np.clip(values, low, high), float(np.abs(values).max(initial=0))
    if np.linalg.norm(values - inside) > np.linalg.norm(inside - held):
        at = np.abs(values - inside).argmax()
        return Reason(Cause.SATURATED, dtype, float(values.flat[at]), float(inside.flat[at]))
    if end > _UNUSED * largest:
        return Reason(Cause.UNUSED_RANGE, dtype, largest, end)
    outliers = []
    for axis in (axis for axis in range(values.ndim) if values.shape[axis] > 2):
        peaks = np.abs(np.moveaxis(values, axis, 0)).reshape(values.shape[axis], -1).max(1)
        usual = float(np.median(peaks[peaks > 0])) if largest else 0.0
        if largest > _OUTLIER * usual:
            outliers.append(Reason(Cause.OUTLIER, dtype, largest, usual, (axis, int(peaks.argmax()))))
    coarse = Reason(
        Cause.COARSE, dtype, float(np.sqrt(np.mean(values**2))), float(np.abs(inside - held).max())
    )
    return min(outliers, key=lambda reason: reason.limit, default=coarse)
