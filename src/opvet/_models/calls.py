"""Several calls that the user asks for: `--inputs` repeated, and several sizes for a `--dim`."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._dialects import Model
from .._errors import UsageError
from .files import read_inputs

Dims = Mapping[str, int | Sequence[int]]
Call = tuple[Any, dict[str, int]]  # inputs, and the sizes of dynamic axes

_MOST_CALLS = 256


class SeveralInputs(tuple[Any, ...]):
    """The inputs of several calls, in order. A plain tuple holds the arguments of one."""


def each_inputs(inputs: Any) -> Sequence[Any]:
    return inputs if isinstance(inputs, SeveralInputs) else [inputs]


def sizes_of(given: int | Sequence[int]) -> Sequence[int]:
    return given if isinstance(given, Sequence) else [given]


def each_call(inputs: Any, dims: Dims) -> list[Call]:
    """Every combination of inputs and sizes. Raises UsageError."""
    sizes = [sizes_of(given) for given in dims.values()]
    if not 0 < (count := len(each_inputs(inputs)) * math.prod(map(len, sizes))) <= _MOST_CALLS:
        raise UsageError(f"--inputs and --dim ask for {count:,} calls. Ask for 1 to {_MOST_CALLS}.")
    combinations = itertools.product(each_inputs(inputs), *sizes)
    return [(given, dict(zip(dims, extents, strict=True))) for given, *extents in combinations]


def with_calls(first: Model, calls: Sequence[Call], load: Callable[[Any, dict[str, int]], Model]) -> Model:
    """The model with these as its later calls. `load` loads it again for one. Raises UsageError."""
    later = list(first.later)
    for inputs, dims in calls:
        try:
            if isinstance(inputs, str | os.PathLike):
                inputs = read_inputs(Path(inputs).expanduser())
            later.append((first.caller and first.caller.given(inputs, dims)) or load(inputs, dims))
        except UsageError as error:
            raise UsageError(f"In call {len(later) + 2}: {error}") from error
    return replace(first, later=tuple(later)) if calls else first
