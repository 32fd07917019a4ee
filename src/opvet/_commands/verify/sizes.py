"""The sizes that `verify` tries on a model's dynamic axes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

Extents = Mapping[str, int]

_FEW, _ODD = 4, 7
_TILED = 64  # fills tiles and vectors exactly
_LARGE = (257, 320)  # past 8-bit indices and the usual tiles. The second suits models that halve an axis
_MOST_APART = 4  # with more axes than this, those of equal size change together


def try_sizes(axes: Extents, attempt: Callable[[Extents], bool], thrifty: bool = False) -> None:
    """Call `attempt` with other sizes for some of the `axes`, the most telling first.

    It returns False if the model refuses them, and then gets the nearest that may suit. If `thrifty`, the
    other axes are kept small while one is large.
    """
    least = dict(axes)  # that the model has accepted on each axis

    @cache
    def tried(items: tuple[tuple[str, int], ...]) -> bool:
        accepted = dict(items).items() <= axes.items() or attempt(dict(items))
        least.update({name: min(size, least[name]) for name, size in items if accepted})
        return accepted

    def first_of(*options: Extents) -> bool:
        return any(tried(tuple(sorted(option.items()))) for option in options)

    def tied(group: Sequence[str], size: int) -> Iterator[Extents]:
        """Axes of one size may have to stay equal, whatever their names."""
        yield dict.fromkeys(group, size)
        yield {name: size for name, own in axes.items() if own == axes[group[0]]}

    groups = [[name] for name in axes]
    if len(groups) > _MOST_APART:
        groups = [[name for name in axes if axes[name] == size] for size in dict.fromkeys(axes.values())]

    def together(size: int, apart: int) -> None:
        unlike = {name: size + apart * place for place, group in enumerate(groups) for name in group}
        if not first_of(unlike, dict.fromkeys(axes, size)):
            for group in groups:
                first_of(*tied(group, size))

    def in_turn(sizes: Sequence[int], alone: bool) -> None:
        for group in reversed(groups):  # lengths come before batches
            options = [option for size in sizes for option in tied(group, size)]
            first_of(*([{**least, **option} for option in options[:2]] if alone else ()), *options)

    together(1, 0)
    together(_ODD, 2)
    in_turn(_LARGE, thrifty)
    together(_FEW, 0)
    in_turn([_TILED], True)
