"""Imports PyTorch for the reference while a worker starts, rather than after it has said its dialect."""

from __future__ import annotations

from ..._dialects import dialect
from ..registry import EXPORTER, BackendSpec

_OF_PYTORCH = ("torch", "inductor", "executorch", EXPORTER)


def import_reference(spec: BackendSpec) -> None:
    """Call it between launching a worker and waiting for it. Each import takes seconds."""
    if spec.name in _OF_PYTORCH:
        dialect("aten")
