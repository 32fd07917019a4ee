"""A PyTorch model as a Program, with the calls that could not be made nodes of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._dialects import Model
from .._program import GRADIENT


@dataclass(frozen=True)
class LeftOut:
    """Calls whose results the Program holds as constants."""

    reason: str  # as in `Recording.frozen`, where it starts with the operator
    count: int

    @property
    def op(self) -> str:
        first = self.reason.split()[0]
        return first if "." in first else GRADIENT

    @property
    def random(self) -> bool:
        return self.op.startswith("aten.") and self.reason.endswith((" is random", " takes a Generator"))


@dataclass(frozen=True, eq=False)
class Recorded(Model):
    left_out: Sequence[LeftOut] = ()
    draws: Mapping[str, Any] | None = None  # in place of `original`, if the file draws random numbers
