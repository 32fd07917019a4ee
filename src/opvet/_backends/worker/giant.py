"""Builds, runs and compares a giant ATen case on the device. Only a few rows ever reach the host.

It is an ordinary case on one tile, with `cases.Giant` added.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch

from . import device_memory, tiles
from .aten_case import to_numpy, to_torch
from .cases import AtenCase, GiantResult

_SCRATCH = 1 << 30  # bytes for comparing, at most
_trusted: set[torch.dtype] = set()


def run(
    case: AtenCase,
    small: Sequence[torch.Tensor],
    device: torch.device,
    call: Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]],
) -> list[np.ndarray]:
    """Run a giant case. `small` are the inputs of one tile, on the device.

    The first array has the place, axis and stray rows of an input that was changed, or is empty. Four
    follow for each result: its shape, its stray rows, and the periods at the first and the last stray
    row. Without stray rows, both periods are from its end.
    """
    giant = case["giant"]
    extent, period = giant["extent"], giant["period"]
    repeating = {place: axis for place, axis in enumerate(giant["axes"]) if axis is not None}
    given = sum(small[place].numel() * small[place].element_size() for place in repeating) * extent // period
    made = sum(result["bytes"] for result in giant["results"])
    free, needed = device_memory.free_bytes(device), given + made + min(_SCRATCH, given + made)
    if needed > free:
        raise MemoryError(f"it needs {needed / 2**30:.1f} GiB of memory, and {free / 2**30:.1f} GiB are free")
    with device_memory.within(device, free):
        tensors = list(small)
        for place, axis in repeating.items():
            tensors[place] = _built(small[place].detach(), axis, extent, device)
            tensors[place].requires_grad_(small[place].requires_grad)
        device_memory.poison(device, min(2 * made, made + (free - needed) // 2), case["poison"])
        results = [result.detach() for result in call(tensors)]
        surveys = [
            part
            for result, wanted in zip(results, giant["results"])
            for part in _survey(result, wanted, extent)
        ]
        changed: list[int] = []
        for place, axis in repeating.items():
            tile = small[place].detach()
            if not changed and not case["inputs"][place].get("written"):
                rows = tiles.stray_rows(tensors[place].detach(), axis, tile, tile)
                changed = rows and [place, axis, *rows]
        for result, wanted in zip(results, giant["results"]):
            if result.dtype not in _trusted and result.shape[wanted["axis"] :][:1] == (extent,):
                _test_comparison(result, wanted["axis"], period)
        if changed:
            del tensors, results
            _test_building(small[changed[0]].detach(), changed[1], extent, device)
    return [np.array(changed, np.int64), *surveys]


def _built(tile: torch.Tensor, axis: int, extent: int, device: torch.device) -> torch.Tensor:
    whole = tiles.repeated(tile, axis, extent, device)
    wanted = to_numpy(tile).tobytes()
    for row in (extent // 2, extent - 1):
        if to_numpy(tiles.window(whole, axis, row, tile.shape[axis])).tobytes() != wanted:
            raise NotImplementedError("the device's own copies go wrong at this size, so it cannot be built")
    return whole


def _survey(result: torch.Tensor, wanted: GiantResult, extent: int) -> list[np.ndarray]:
    axis, low, high = wanted["axis"], to_torch(wanted["low"]), to_torch(wanted["high"])
    shape, nothing = np.array(result.shape, np.int64), np.zeros(0, np.int64)
    if result.shape != (*low.shape[:axis], extent, *low.shape[axis + 1 :]):
        return [shape, nothing, nothing, nothing]
    rows = tiles.stray_rows(result, axis, low, high) if result.dtype == low.dtype else []
    windows = [
        to_numpy(tiles.window(result, axis, row, low.shape[axis])) for row in rows[:2] or [extent - 1] * 2
    ]
    return [shape, np.array(rows, np.int64), *windows]


def _test_comparison(spent: torch.Tensor, axis: int, period: int) -> None:
    """The device's own comparisons must find one planted row at the far end of a giant tensor."""
    tail = spent.narrow(axis, spent.shape[axis] - period, period)
    if 0 in tail.stride():
        return
    zeros = torch.zeros(tail.shape, dtype=tail.dtype)
    for value in (1, float("nan")) if tail.is_floating_point() else (1,):
        planted = zeros.clone()
        planted.select(axis, period - 2).fill_(value)
        tail.copy_(planted)
        if tiles.stray_rows(tail, axis, zeros, zeros) != [period - 2, period - 2, 1]:
            raise NotImplementedError("the device's own comparisons go wrong at this size")
    _trusted.add(spent.dtype)


def _test_building(tile: torch.Tensor, axis: int, extent: int, device: torch.device) -> None:
    """An input that is off after the call was changed by it only if it was right before."""
    if tiles.stray_rows(tiles.repeated(tile, axis, extent, device), axis, tile, tile):
        raise NotImplementedError("the device's own copies go wrong at this size, so it cannot be built")
