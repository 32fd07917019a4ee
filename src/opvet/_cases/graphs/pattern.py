"""What a pattern is: a subgraph that optimisers look for. Each attribute off its default is a near miss."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..draft import Draft
from ..form import Data, Form
from .chains import DATA, ROLES, SHAPES
from .value import GraphValue


@dataclass(frozen=True)
class FusionPattern:
    write: Callable[[Draft], None]
    weight: float
    attributes: Mapping[str, Sequence[Any]]
    data: Data = DATA
    dtypes: Sequence[str] = ("float32", "float16")

    def form(self, op: str) -> Form:
        attributes = {**self.attributes, "shared": (False, True), **SHAPES}
        name = self.write.__name__.strip("_").replace("_", " ")
        # With several misses at once no optimiser would match it, and nothing would be learned.
        rates = (0.05, 0.15, 0.4)
        return Form(
            op,
            self.write,
            ROLES,
            attributes,
            self.dtypes,
            self.data,
            self.weight,
            name=name,
            off_default=rates,
        )


def shared(value: GraphValue) -> GraphValue:
    """An inner value that may also be wanted outside the pattern."""
    return value.keep() if value.draft["shared"] else value
