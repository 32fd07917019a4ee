"""Shapes that several families share."""

from __future__ import annotations

from ..draft import Draft
from ..form import BATCH, Role

ALONG = {"length": Role((2, 17)), "outer": BATCH, "inner": Role()}
"""The roles of an operator that works along one axis."""

PLACES = {
    "place": (
        *("last of 2", "middle of 3", "last of 3", "first of 2"),
        *("second of 4", "only", "third of 4", "fourth of 5"),
    ),
    "negative_axis": (False, True),
}

ELEMENTS = {"length": Role((3, 19), least=0), "rows": Role((3, 7), least=0)}
"""The roles of an operator that treats all elements alike."""

RANKS = {"rank": (2, 1, 4, 3, 5, 0)}

SPATIAL = ("depth", "height", "width")

INT64_MAX = 2**63 - 1  # as the bound of a slice, it means "to the end"


def along(draft: Draft) -> tuple[tuple[int, ...], int]:
    """The shape of a form with ALONG and PLACES, and the axis whose extent is `length`."""
    length, outer, inner = draft["length"], draft["outer"], draft["inner"]
    aimed = set(draft.point.aimed) - {"length"}
    place = draft["place"]
    if place == "only" and aimed:
        place = "last of 2"
    other = outer * inner if len(aimed) == 2 else inner if "inner" in aimed else outer
    shape, axis = {
        "only": ((length,), 0),
        "last of 2": ((other, length), 1),
        "first of 2": ((length, other), 0),
        "middle of 3": ((outer, length, inner), 1),
        "last of 3": ((outer, inner, length), 2),
        "second of 4": ((outer, length, 2, inner), 1),
        "third of 4": ((outer, 2, length, inner), 2),
        "fourth of 5": ((2, 1, outer, length, inner), 3),
    }[place]
    return shape, axis - len(shape) if draft["negative_axis"] else axis


def elements(draft: Draft) -> tuple[int, ...]:
    """The shape of a form with ELEMENTS and RANKS."""
    length, rows = draft["length"], draft["rows"]
    rank = max(draft["rank"], 2 if "rows" in draft.point.aimed else len(draft.point.aimed))
    return ((), (length,), (rows, length), (3, rows, length), (2, rows, 2, length), (2, 1, rows, 2, length))[
        rank
    ]


def spatial_roles(rank: int, usual: tuple[int, int] = (4, 10)) -> dict[str, Role]:
    return {name: Role(usual) for name in reversed(SPATIAL[-rank:])}


def spatial(draft: Draft) -> tuple[int, ...]:
    """The extents of the spatial roles that the form has, outermost first."""
    return tuple(draft[name] for name in SPATIAL if name in draft.point.settings)


def at_least(extents: tuple[int, ...], least: tuple[int, ...]) -> tuple[int, ...]:
    """Raise each extent that is too short for a window to `least`, or a little more."""
    return tuple(n if n >= low else low + (n - 1) % 3 for n, low in zip(extents, least, strict=True))


def with_extent(shape: tuple[int, ...], axis: int, extent: int) -> tuple[int, ...]:
    changed = list(shape)
    changed[axis] = extent
    return tuple(changed)
