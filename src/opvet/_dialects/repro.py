"""What a dialect writes of a `repro.py`: the lines that make the inputs and run the Program."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Protocol, cast

import numpy as np

from .._program import Program
from .contract import Evaluation
from .literals import Attachments


@dataclass(frozen=True)
class ReproCase:
    """A failing case and its backend. The values have the names that the script will use."""

    program: Program
    expected: Evaluation | None  # None if the reference's results were not kept
    adapter: Mapping[str, str]  # the backend's own lines: see `Adapter.script`
    options: Mapping[str, str]  # the `--option` pairs, which those lines already set
    on_device: bool  # the backend does not run on the CPU
    listing: Callable[[Program], Sequence[str]]  # a Program's calls in words, for comments
    poisoned: Sequence[int] = ()  # the bytes of each result that could be right without being written
    waits: bool = False  # the fault is an error or a hang, which shows only once the device is done
    watched: str | None = None  # an input beside which the call writes
    keeps: bool = False  # the fault is that the results of earlier calls change
    own_calls: Sequence[Mapping[str, Any]] = ()  # see `Finding.own_calls`
    rename: Callable[[str], str] = str  # gives the script's name for a value that those name


@dataclass(frozen=True)
class Steps:
    """A dialect's part of the script, as source lines."""

    definitions: list[str]  # run once, after the imports
    setup: list[str]  # makes the inputs and loads the model; an exception here is a refusal
    call: list[str]  # runs the kernels, and sets `outputs`
    values: Mapping[str, str]  # an expression for each input and result after the call, by name
    imports: list[str] = field(default_factory=list)  # go after the adapter's first import
    # An expression for the memory beside `ReproCase.watched`, and the values that it must still hold.
    beside: tuple[str, np.ndarray] | None = None
    changed: str = ""  # under `ReproCase.keeps`, an expression for how many earlier results have changed


class ReproWriter(Protocol):
    """The module `repro` of a dialect's package."""

    RESERVED: Collection[str]  # names that no value may have

    def variable_for(self, argument: str) -> str:
        """The name that a person would give to a value that is passed as this argument."""

    def steps(self, case: ReproCase, attachments: Attachments) -> Steps: ...

    def as_array(self, value: str, dtype: str) -> str:
        """An expression that turns one of `Steps.values` into a NumPy array of a `readable_dtype`."""

    def shares_memory(self, first: str, second: str) -> str:
        """An expression for whether two of `Steps.values` lie in the same memory."""

    def dtype_text(self, dtype: str) -> str:
        """What `str(value.dtype)` gives in the script for a value of this dtype."""

    def driver_source(self, program: Program, runtime: str) -> str:
        """The Program as a file for the runtime's own test tool. Empty if the runtime has no such tool."""


def repro_writer(dialect: str) -> ReproWriter:
    return cast(ReproWriter, import_module(f"{__package__}.{dialect}.repro"))
