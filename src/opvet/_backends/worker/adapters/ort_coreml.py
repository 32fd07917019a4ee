"""Tells whether Core ML ran a case on its CPU unit, which it chooses by itself for small models."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np

from .ort_providers import coreml_may_use_half

_CURE = "Give --option MLComputeUnits=CPUOnly to check that unit."
_PLANNED = re.compile(r"Operation: \S+, Device Usage: <ML(\w+)ComputeDevice")
_UNSURE = (
    "Core ML chooses its compute unit, and does not say which it chose for a neural network. A case whose "
    "results fit float16 is credited to the GPU or the Neural Engine. With --option ModelFormat=MLProgram it "
    "names the unit."
)


def has_plan(options: Mapping[str, str]) -> bool:
    """Whether there is a choice of units that `ProfileComputePlan` logs. It does so only for ML programs."""
    return options.get("ModelFormat") == "MLProgram" and options.get("MLComputeUnits") != "CPUOnly"


def by_plan(log: str, every: bool) -> str:
    """Why a session with this log is not the accelerator's, or "". `every` asks it of every operation."""
    units = _PLANNED.findall(log)
    if not units:
        return f"Core ML did not name its compute unit, for which it needs macOS 14.4. {_CURE}" * every
    on_cpu = (any if every else all)(unit == "CPU" for unit in units)
    return f"Core ML chose its CPU unit. {_CURE}" * on_cpu


def by_digits(options: Mapping[str, str], results: Sequence[np.ndarray]) -> str:
    """The same for a neural network, of which only the CPU unit gives more digits than float16 has."""
    floats = [result for result in results if result.dtype == np.float32]
    with np.errstate(over="ignore"):
        halves = all(np.array_equal(each.astype(np.float16), each, equal_nan=True) for each in floats)
    on_cpu = coreml_may_use_half(options) and not halves
    return f"Core ML chose its CPU unit, as the result's digits show. {_CURE}" * on_cpu


def notes(options: Mapping[str, str]) -> list[str]:
    """What a report must say of the compute units."""
    return [_UNSURE] * coreml_may_use_half(options)
