"""How a subgraph that optimisers look for is described to the sweep."""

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
    """A subgraph that optimisers replace. Each non-default attribute makes a near miss of it.

    The name of `write` is the label in `--list`, and seeds its cases. Renaming it changes the plan.
    """

    write: Callable[[Draft], None]
    weight: float
    attributes: Mapping[str, Sequence[Any]]
    data: Data = DATA
    dtypes: Sequence[str] = ("float32", "float16")

    def form(self, op: str) -> Form:
        attributes = {**self.attributes, "shared": (False, True), **SHAPES}
        name = self.write.__name__.strip("_").replace("_", " ")
        # Few attributes leave their default: with several changes at once, no optimiser would match it.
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
    """Mark an inner value that some cases also make an output, so that it must survive the fusion."""
    return value.keep() if value.draft["shared"] else value
