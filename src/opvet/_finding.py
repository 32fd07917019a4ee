"""What is known of one fault."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ._judge import Outcome, Verdict
from ._program import Program
from ._program.trigger import Trigger


@dataclass(frozen=True, eq=False)
class Finding:
    id: str  # the same for the same fault in every run, such as "conv1d-3f9a1c"
    program: Program  # the smallest that is known to fail
    outcome: Outcome  # of `program`
    trigger: Trigger | None = None  # None if there was no time to look for it
    neighbour: str = ""  # the nearest case that passes: "out_channels 65,537 fails; 65,536 passes"
    pattern: str = ""  # "" if there was no time to look for one
    switch: Mapping[str, str] = field(default_factory=dict)  # `--option` pairs that cure it
    control: str = ""  # how the same case fares in float32
    kernels: Mapping[str, str] = field(default_factory=dict)  # generated source, by file name
    rate: float = 1.0  # the share of runs that fail
    shrunk: bool = False  # whether shrinking ran to its end
    cases: int = 1  # how many checked cases met it
    nodes: tuple[str, ...] = ()  # the nodes of the user's model that meet it
    reaches_output: bool | None = None  # for a model, on the inputs used; None if unknown
    first_seen: Program | None = None  # the case before shrinking; not stored
    also_seen: tuple[Program, ...] = ()  # unlike cases that met it; stored without the user's values
    notes: tuple[str, ...] = ()

    @property
    def verdict(self) -> Verdict:
        return self.outcome.verdict
