"""The order of the shrinker's passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .passes import calls, nodes, settings, shapes, values
from .search import Search
from .simplicity import FEW_ELEMENTS

Pass = Callable[[Search], None]

_CHEAP_ELEMENTS = 1 << 14

_STAGES: Sequence[Sequence[Pass]] = (
    (calls.drop_calls, nodes.keep_wrong_output, nodes.cut_nodes, settings.default_options),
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
        calls.plainer_calls,
    ),
)


def shrink(search: Search) -> None:
    """Run the passes until none of them makes the case simpler."""
    _settle(search)
    if search.refused_smaller and search.best.elements > FEW_ELEMENTS:
        search.lenient = True  # garbage may look otherwise at another size
        _settle(search)


def shrink_briefly(search: Search) -> None:
    """Only cut nodes, and replace the user's values."""
    for step in (nodes.keep_wrong_output, nodes.cut_nodes, values.disown_settings, values.plain_values):
        step(search)


def _settle(search: Search) -> None:
    while True:
        first, *later = _STAGES
        _repeat(search, first)
        before = search.best
        for stage in later:
            _repeat(search, stage)
        # A second round seldom gains much, so it is made only where it is cheap or may shed a node.
        dear = search.cached.slow or search.best.elements > _CHEAP_ELEMENTS
        if search.best is before or (dear and len(search.best.nodes) == len(before.nodes) <= 2):
            return


def _repeat(search: Search, passes: Sequence[Pass]) -> None:
    """Go round a stage for as long as it takes elements away."""
    elements = None
    while elements != search.best.elements:
        elements = search.best.elements
        for step in passes:
            step(search)
