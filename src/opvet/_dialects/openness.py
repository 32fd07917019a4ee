"""What a dialect says of a backend's results where the specification does not give one answer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, eq=False)
class Open:
    """Masks by result name. A result with no such element may be missing."""

    chosen: Mapping[str, np.ndarray] = field(default_factory=dict)  # the backend made an allowed choice
    unknown: Mapping[str, np.ndarray] = field(default_factory=dict)  # these cannot be checked
