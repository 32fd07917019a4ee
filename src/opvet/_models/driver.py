"""What users bring from `migraphx-driver`: its options, and its programs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .._dialects import Model


@dataclass(frozen=True)
class DriverOptions:
    conversions: tuple[str, ...] = ()  # of "int8", "fp16" and "bf16"
    fills: Mapping[str, int] = field(default_factory=dict)  # 0 or 1, by input
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # by input

    @property
    def flags(self) -> list[str]:
        names = [*self.conversions, *(f"fill{value}" for value in self.fills.values())]
        return [f"--{name}" for name in names + ["input-dim"] * bool(self.shapes)]


@dataclass(frozen=True, eq=False)
class MigraphxModel(Model):
    native: dict[str, Any] | None = None  # as `original`, for MIGraphX alone: see its adapter
    conversions: tuple[str, ...] = ()  # that the script asks for
