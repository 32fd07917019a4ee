"""What is known of one fault."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from .._judge import Mismatch, Outcome, Verdict
from .._program import Program
from .._program.trigger import Trigger

_MISS = 1e-4  # the chance that a flaky fault goes unseen
_MOST_ATTEMPTS = 5000


@dataclass(frozen=True)
class Releases:
    """The releases of a package that have a fault, as `opvet bisect` found them."""

    package: str
    first_faulty: str  # the oldest that was seen to fail
    last_faulty: str
    since: str | None = None  # the one after the last that passes; None if no older one was seen to pass
    fixed_in: str | None = None  # the first later one that was seen to pass

    @property
    def specifier(self) -> str:
        """Such as ">=1.17.0,<1.22.0". Releases that could not be tried count as faulty."""
        ends = ((">=", self.since), ("<", self.fixed_in))
        return ",".join(test + release for test, release in ends if release)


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
    first_mismatch: Mismatch | None = None  # of `first_seen`; not stored
    also_seen: tuple[Program, ...] = ()  # unlike cases that met it; stored without the user's values
    notes: tuple[str, ...] = ()
    releases: Releases | None = None

    @property
    def verdict(self) -> Verdict:
        return self.outcome.verdict


def attempts_for(rate: float) -> int:
    """Runs after which a fault has all but surely shown. Its rate is an estimate, so it is halved."""
    if rate >= 1:
        return 1
    return min(math.ceil(math.log(_MISS) / math.log1p(-max(rate, 1e-6) / 2)), _MOST_ATTEMPTS)
