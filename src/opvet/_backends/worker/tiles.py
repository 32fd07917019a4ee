"""Giant tensors that repeat a tile along one axis, built and compared on the device in chunks.

The repro of a giant finding holds these functions' text, so they use PyTorch and nothing else.
"""

from __future__ import annotations

import torch


def repeated(tile: torch.Tensor, axis: int, extent: int, device: torch.device) -> torch.Tensor:
    """Repeat `tile` along `axis` up to this extent. The axes keep their order in memory."""
    shape = [*tile.shape[:axis], extent, *tile.shape[axis + 1 :]]
    order = sorted(range(tile.dim()), key=lambda index: -tile.stride()[index])
    whole = torch.empty_permuted(shape, order, dtype=tile.dtype, device=device)
    period = tile.shape[axis]
    filled = min(period, extent)
    whole.narrow(axis, 0, filled).copy_(tile.narrow(axis, 0, filled))
    while filled < extent:
        count = min(filled, chunk_rows(tile, axis), extent - filled)
        whole.narrow(axis, filled, count).copy_(whole.narrow(axis, 0, count))
        filled += count
    return whole


def chunk_rows(tile: torch.Tensor, axis: int) -> int:
    """Whole periods of about 2^26 elements: far too few for an index to overflow."""
    return tile.shape[axis] * max(2**26 // max(tile.numel(), 1), 1)


def stray_rows(whole: torch.Tensor, axis: int, low: torch.Tensor, high: torch.Tensor) -> list[int]:
    """Of the rows along `axis` that leave the repeating bounds: the first, the last, and how many.

    A bound of NaN asks for NaN. Empty if every row is within its bounds.
    """
    if whole.dtype == torch.bool:
        whole, low, high = whole.view(torch.uint8), low.to(torch.uint8), high.to(torch.uint8)
    extent = whole.shape[axis]
    step = min(chunk_rows(low, axis), extent)
    lows, highs = (repeated(bound, axis, step, whole.device) for bound in (low, high))
    found: list[int] = []
    for start in range(0, extent, step):
        count = min(step, extent - start)
        values = whole.narrow(axis, start, count)
        least, most = lows.narrow(axis, 0, count), highs.narrow(axis, 0, count)
        stray = (values < least) | (values > most)
        if whole.is_floating_point():
            stray |= values.isnan() != least.isnan()
        if stray.any():
            rows = stray.movedim(axis, 0).reshape(count, -1).any(1).to(torch.uint8)
            first, last = start + int(rows.argmax()), start + count - 1 - int(rows.flip(0).argmax())
            found = [found[0] if found else first, last, (found[2] if found else 0) + int(rows.sum())]
    return found


def window(whole: torch.Tensor, axis: int, row: int, period: int) -> torch.Tensor:
    """One period that holds `row`, on the host, turned so that it lines up with the tile."""
    start = min(row, whole.shape[axis] - period)
    rows = whole.narrow(axis, start, period).cpu()
    turn = period - start % period
    return torch.cat([rows.narrow(axis, turn, period - turn), rows.narrow(axis, 0, turn)], axis)
