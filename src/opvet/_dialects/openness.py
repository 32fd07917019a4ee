"""What a dialect says of a backend's results where the specification does not give one answer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Open:
    """Masks by result name. A result with no such element may be missing."""

    chosen: Arrays = field(default_factory=dict)  # the backend made an allowed choice
    unknown: Arrays = field(default_factory=dict)  # these cannot be checked

    def with_unknown(self, masks: Arrays) -> Open:
        unknown = {**self.unknown}
        for name, mask in masks.items():
            unknown[name] = np.asarray(mask | unknown.get(name, False))
        return Open(self.chosen, unknown)
