"""What opvet knows of a backend that has started."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from .._program.graph import DIALECTS
from .worker.contract import Switch


@dataclass(frozen=True)
class Description:
    """What an adapter says of itself, with defaults for the rest. `worker.contract.Facts` explains it."""

    dialect: str
    device: str
    versions: Mapping[str, str]
    environment: Mapping[str, str] = field(default_factory=dict)
    fuses: bool = False
    pack: int = 1
    keeps_kernels: bool = False
    patience: float = 20.0
    switches: Sequence[Switch] = ()
    script: Mapping[str, str] = field(default_factory=dict)  # its lines of a `repro.py`
    notes: Sequence[str] = ()
    host_only: str = ""
    lowers: bool = False
    reuses: bool = False  # whether its adapter can `feed` a loaded model again
    exports: bool = False
    converter: str = ""
    takes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    axes: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def partitions(self) -> bool:
        """Whether it can say which nodes of a model its delegate takes, and be told to keep some back."""
        return self.lowers and not (self.exports or self.converter)


def read_description(facts: Mapping[str, Any]) -> Description:
    """Check what an adapter sent. Raises ValueError with the first flaw; unknown keys are ignored."""
    if facts.get("dialect") not in DIALECTS:
        raise ValueError('"dialect" must be ' + " or ".join(f'"{name}"' for name in DIALECTS))
    for key, kind in {"device": str, "versions": dict, "script": dict}.items():
        if not isinstance(facts.get(key), kind):
            raise ValueError(f'"{key}" must be a {kind.__name__}')
    for key in ("pack", "patience"):
        if not (isinstance(value := facts.get(key, 1), int | float) and value > 0):
            raise ValueError(f'"{key}" must be a number above 0')
    return Description(**{item.name: facts[item.name] for item in fields(Description) if item.name in facts})
