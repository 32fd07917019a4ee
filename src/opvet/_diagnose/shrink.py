"""The order of the shrinker's passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .passes import nodes, settings, shapes, values
from .search import Search
from .simplicity import FEW_ELEMENTS

Pass = Callable[[Search], None]

_STAGES: Sequence[Sequence[Pass]] = (
    (nodes.keep_wrong_output, nodes.cut_nodes),
    # Big steps come first, as they make every later check cheap.
    (shapes.all_extents_to_one, shapes.crop_extents, settings.drop_arguments, settings.plainer_attributes),
    (shapes.bisect_extents, settings.plain_layouts, shapes.drop_axes, nodes.bypass_nodes, nodes.drop_outputs),
    (
        settings.plain_flags,
        settings.single_precision,
        values.disown_settings,
        values.plain_values,
        values.sparse_values,
        values.plain_elements,
    ),
)


def shrink(search: Search) -> None:
    """Run the passes until none of them makes the case simpler."""
    _settle(search)
    if search.best.elements > FEW_ELEMENTS:
        search.lenient = True  # garbage may look otherwise at another size
        _settle(search)


def _settle(search: Search) -> None:
    before = None
    while search.best is not before:
        before = search.best
        for stage in _STAGES:
            _repeat(search, stage)


def _repeat(search: Search, passes: Sequence[Pass]) -> None:
    """Go round a stage for as long as it takes elements away."""
    elements = None
    while elements != search.best.elements:
        elements = search.best.elements
        for step in passes:
            step(search)
