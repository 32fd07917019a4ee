"""Whether a call is valid, and the forms of its results. Making a case needs no more of the reference."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from ..._dialects import try_evaluate
from ..._dialects.contract import Outline
from ..._dialects.isolation import isolated
from ..._errors import NoReference
from ..._program import Program
from . import preconditions

_OUTLINES: WeakKeyDictionary[Program, Outline | None] = WeakKeyDictionary()


def outline_of(program: Program) -> Outline | None:
    """None if the reference has no results. It is kept, since a sample is asked about for each axis."""
    if program not in _OUTLINES:
        try:
            _OUTLINES[program] = _evaluated(program) if preconditions.divides_safely(program) else None
        except NoReference:  # its kernel ended the fork
            _OUTLINES[program] = None
    return _OUTLINES[program]


@isolated
def _evaluated(program: Program) -> Outline | None:
    if (found := try_evaluate(program)) is None:
        return None
    shapes = {name: value.data.shape for name, value in found.values.items()}
    return Outline(shapes, {name: value.dtype for name, value in found.values.items()}, found.terms)
