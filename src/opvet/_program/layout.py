"""How a tensor lies in memory, stated so that it survives a change of shape."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """The strides and offset of a tensor, in a form that fits any extents. The default is contiguous."""

    order: tuple[int, ...] = ()  # axes from outermost to innermost; empty for row-major
    gaps: tuple[int, ...] = ()  # by axis: unused elements after each step; `x[:, ::2]` has (0, 1)
    broadcast: tuple[int, ...] = ()  # axes whose stride is 0
    offset: int = 0  # elements before the first
    # Inputs of one `block` above 0 share their memory. Where they overlap, it holds the last one's values.
    block: int = 0

    @property
    def plain(self) -> bool:
        return not (self.order or self.gaps or self.broadcast or self.offset or self.block)

    @property
    def kinds(self) -> tuple[str, ...]:
        """The ways in which this differs from a contiguous tensor."""
        rank = len(self.order)
        permuted = "channels_last" if rank > 3 and self == self._reordered_last(rank) else "transposed"
        present = {
            permuted: self.order,
            "sliced": self.gaps,
            "broadcast": self.broadcast,
            "offset": self.offset,
            "overlapping": self.block,
        }
        return tuple(kind for kind, value in present.items() if value)

    def _reordered_last(self, rank: int) -> Layout:
        return Layout(Layout.channels_last(rank).order, self.gaps, self.broadcast, self.offset, self.block)

    def strides(self, shape: Sequence[int]) -> tuple[int, ...]:
        strides = [0] * len(shape)
        span = reach = 1
        for axis in reversed(self.order or range(len(shape))):
            if axis not in self.broadcast:
                # A gap is negative where an inner axis's last step is cut short; elements never overlap.
                strides[axis] = max(span + (self.gaps[axis] if self.gaps else 0), reach)
                span = strides[axis] * max(shape[axis], 1)
                reach += span - strides[axis]
        return tuple(strides)

    def span(self, shape: Sequence[int]) -> int:
        """The elements of memory up to a tensor's last, with the offset."""
        steps = zip(shape, self.strides(shape), strict=True)
        return self.offset + 1 + sum(max(extent - 1, 0) * stride for extent, stride in steps)

    def fits(self, rank: int) -> bool:
        return (
            (not self.order or sorted(self.order) == list(range(rank)))
            and len(self.gaps) in (0, rank)
            and all(0 <= axis < rank for axis in self.broadcast)
            and self.offset >= 0
        )

    @staticmethod
    def channels_last(rank: int) -> Layout:
        return Layout((0, *range(2, rank), 1))

    @staticmethod
    def transposed(rank: int) -> Layout:
        return Layout((*range(rank - 2), rank - 1, rank - 2))

    @staticmethod
    def of(shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Layout:
        """The layout of an existing tensor. Axes that overlap, as after `unfold`, get strides that do not."""
        rank = len(shape)
        if 0 in shape:
            return Layout()
        broadcast = tuple(axis for axis in range(rank) if strides[axis] == 0 and shape[axis] > 1)
        moving = [axis for axis in range(rank) if shape[axis] > 1 and strides[axis]]
        by_stride = sorted(moving, key=lambda axis: -strides[axis])
        gaps, span, reach = [0] * rank, 1, 1
        for axis in reversed(by_stride):
            stride = max(strides[axis], reach)
            gaps[axis], span = stride - span, stride * shape[axis]
            reach += span - stride
        order: tuple[int, ...] = ()
        if by_stride != moving:
            order = Layout.channels_last(rank).order
            if rank < 4 or [axis for axis in order if axis in moving] != by_stride:
                places = dict(zip(moving, by_stride, strict=True))
                order = tuple(places.get(axis, axis) for axis in range(rank))
        return Layout(order, tuple(gaps) if any(gaps) else (), broadcast, offset)
