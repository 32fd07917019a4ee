"""What is known of one fault."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .._backends import BackendSpec, Description
from .._judge import Mismatch, Outcome, Verdict
from .._program import Program
from .._program.trigger import Trigger

_MISS = 1e-4  # the chance that a flaky fault goes unseen
_MOST_ATTEMPTS = 5000


class Stage(str, enum.Enum):
    """The link at which a fault arises, on the way from the source model to the backend's results."""

    EXPORT = "export"  # the deployed graph means something else than its source
    PRECISION = "precision"  # its own dtypes ruin what it means
    RUNTIME = "runtime"  # the backend does not compute what it means


class Topic(str, enum.Enum):
    """What a note of a finding is about, for code that must find or replace that note."""

    NOT_AGAIN = "not again"  # the fault did not show in a new process
    SWITCH = "switch"  # what the curing switch does
    CONVERTER = "converter"  # whether the backend's converter is at fault
    CARRIED_OVER = "carried over"  # which run a replayed finding's diagnosis is from
    BISECTED = "bisected"
    BRIEF = "brief"  # it has another finding's cure, so its diagnosis was kept short
    PRIVATE = "private"  # only in older stored findings; otherwise `Program.private` says it


# Older findings and journals store no `topics`. There, a note's topic is known by these openings.
_STORED_OPENINGS = {
    Topic.NOT_AGAIN: "It did not fail again in a new process",
    Topic.SWITCH: "It is cured by ",
    Topic.CARRIED_OVER: "All but the result itself is carried over ",
    Topic.BISECTED: "Bisected: ",
    Topic.PRIVATE: "The case holds values from your model or inputs",
}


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
class Origin:
    """The part of a source model that a faulty export stands for."""

    program: Program  # it has the right results
    lines: tuple[str, ...]  # its modules and lines of code, or its nodes
    trigger: str  # when the fault shows, in words
    exporter: BackendSpec | None = None  # one that makes the same fault of `program`
    description: Description | None = None  # of that exporter; not stored


class Cure(str, enum.Enum):
    """The first kind of change that made a case pass in triage. A shared cause may stand in its place."""

    EARLIER = "no earlier calls"
    ANOTHER_RUN = "another run"
    LAYOUT = "layout"
    DTYPE = "dtype"
    VALUES = "values"


@dataclass(frozen=True)
class Triage:
    """What a finding's files keep of its `Part`, so that `diff` can tell two faults of one operator apart."""

    kernels: tuple[str, ...]
    cure: str


@dataclass(frozen=True, eq=False)
class Part:
    """The part of a faulty case that fails alone: a few of its nodes, or a kernel inside one."""

    program: Program
    outcome: Outcome  # without its arrays
    cure: str = ""  # the kind of change that makes it pass, if one is known
    weakness: str = ""  # as `Finding.weakness`
    stateless: bool = False  # the case had earlier calls, and fails without them too

    @staticmethod
    def of(program: Program, outcome: Outcome, cure: str = "") -> Part:
        return Part(program, outcome.without_arrays(), cure)


@dataclass(frozen=True, eq=False)
class Finding:
    """One fault: its smallest failing case, and all that diagnosis has learnt about it."""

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
    # If only the user's own file shows the fault: the requests that call it, for the repro. Not stored.
    own_calls: tuple[Mapping[str, Any], ...] = ()
    also_seen: tuple[Program, ...] = ()  # other kinds of case that met it; stored without the user's values
    notes: tuple[str, ...] = ()
    releases: Releases | None = None
    topics: Mapping[str, str] = field(default_factory=dict)  # those of `notes` that have a `Topic`, by it
    stage: Stage = Stage.RUNTIME
    origin: Origin | None = None  # if the fault shows against a source model
    cause: str = ""  # one that shows in many operators, if an experiment has told it
    step: Program | None = None  # the kernel's call that fails inside `program`; stored only in journals
    part: Part | None = None  # of the case first seen; stored only in journals
    triage: Triage | None = None  # what is stored of `part`
    untriaged: int = 0  # how many of its cases had neither triage nor a diagnosis
    weakness: str = ""  # its kernel and the values that it mishandles; stored only in journals
    met_in: tuple[str, ...] = ()  # the operators of other cases that met it
    part_of: str = ""  # if it is a variant: the id of the finding that stands for the same fault
    link: str = ""  # and the evidence for that

    @property
    def verdict(self) -> Verdict:
        return self.outcome.verdict

    def with_note(self, text: str, topic: Topic | None = None) -> Finding:
        """A copy with one more note. It replaces an earlier note on the same topic."""
        if topic is None:
            return replace(self, notes=(*self.notes, text))
        rest = self.without_note(topic)
        return replace(rest, notes=(*rest.notes, text), topics={**rest.topics, topic.value: text})

    def without_note(self, topic: Topic) -> Finding:
        """A copy without the note on this topic."""
        topics = dict(self.topics)
        dropped = topics.pop(topic.value, None)
        return replace(self, notes=tuple(note for note in self.notes if note != dropped), topics=topics)


def with_topics(stored: Finding) -> Finding:
    """A finding from a file that may store no topics, with those of its notes filled in."""
    found = {
        topic.value: note
        for topic, opening in _STORED_OPENINGS.items()
        for note in stored.notes
        if note.startswith(opening)
    }
    return replace(stored, topics={**found, **stored.topics}).without_note(Topic.PRIVATE)


def attempts_for(rate: float) -> int:
    """How many runs make it nearly sure that a fault shows. The rate is an estimate, so it is halved."""
    if rate >= 1:
        return 1
    return min(math.ceil(math.log(_MISS) / math.log1p(-max(rate, 1e-6) / 2)), _MOST_ATTEMPTS)
