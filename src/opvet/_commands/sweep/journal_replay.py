"""Rebuilding findings from the faulty cases and diagnoses in journals. It needs no backend."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..._cases.skipping import loosen
from ..._diagnose.finding import with_topics
from ..._diagnose.finding_set import FindingSet
from ..._diagnose.identity import accounts_for, unlike
from ..._diagnose.matching import meets, widened
from ..._diagnose.queue import DiagnosisQueue
from ..._fleet.journal import JOURNAL_FILE, Contents, Diagnosed, Fault, program_of
from ..._judge import Outcome
from ..._program import Program, store


class JournalReplay:
    """Feeds the events of journals to a FindingSet, for `--resume` and `merge`. Raises UsageError."""

    def __init__(self, finding_set: FindingSet, journals: Mapping[Path, Contents]) -> None:
        self.programs: dict[int, Program] = {}  # of the faulty cases, by place
        self._finding_set = finding_set
        self._outcomes: dict[int, Outcome] = {}
        self._diagnoses: list[Diagnosed] = []
        self._triaged = {place: own for each in journals.values() for place, own in each.triaged.items()}
        self._loosened = {name: note for each in journals.values() for name, note in each.loosened.items()}
        for folder, contents in journals.items():
            with store.reading(folder / JOURNAL_FILE):
                for event in contents.events:
                    if isinstance(event, Fault):
                        self.programs[event.place] = program_of(event)
                    elif event.place not in self.programs:
                        raise ValueError("it holds a diagnosis without its case")
                    else:
                        self._diagnoses.append(event)

    def resume(self, events: Sequence[Fault | Diagnosed], queue: DiagnosisQueue, in_order: bool) -> None:
        """Bring a queue to where an earlier run stood. A diagnosis that its end cut short is done again."""
        events = [event for event in events if isinstance(event, Fault) or not event.cut_short]
        reached = math.inf
        if in_order:
            events.sort(key=lambda event: event.place)
            reached = max((event.place for event in events if isinstance(event, Diagnosed)), default=-1)
        for event in events:
            if isinstance(event, Fault) and event.place > reached:
                queue.add(self.programs[event.place], event.outcome, place=event.place)
            else:
                self.file(event)
        self.finish()

    def file(self, event: Fault | Diagnosed) -> None:
        """Add a faulty case, or use a diagnosis if its case still waits."""
        program = self.programs[event.place]
        if isinstance(event, Fault):
            self._outcomes[event.place] = event.outcome
            self._finding_set.add(program, event.outcome)
            if triaged := self._triaged.get(event.place):
                self._finding_set.retriage(program, triaged.part, triaged.cause)
        elif self.waits(event.place):
            self._refile(program, event)

    def finish(self) -> None:
        """Mark the triggers that the earlier runs found too wide. Call it last."""
        for name, note in self._loosened.items():
            loosen(self._finding_set, name, note)

    def waits(self, place: int) -> bool:
        """Whether the case at this place in the plan still waits for a diagnosis."""
        return self.programs[place] in self._finding_set.waiting

    def borrow(self, place: int, own: Collection[int]) -> None:
        """Give a case that still waits the diagnosis of the finding that it joined in its own shard.

        `own` are the places of that shard.
        """
        program, outcome = self.programs[place], self._outcomes[place]

        def fits(event: Diagnosed) -> bool:
            trigger = event.finding.trigger
            if not (trigger and event.place in own and accounts_for(event.finding, outcome)):
                return False
            if meets(trigger, program, through_leaves=True):
                return True
            # Its shard widened the trigger to cover the case that it came from.
            return bool((wider := widened(trigger, self.programs[event.place])) and meets(wider, program))

        if self.waits(place) and (event := next(filter(fits, self._diagnoses), None)):
            for _ in range(2):  # a case outside the trigger gets a second turn
                if self.waits(place):
                    self._refile(program, event)

    def _refile(self, program: Program, event: Diagnosed) -> None:
        finding = with_topics(event.finding)
        self._finding_set.refile(program, replace(finding, also_seen=unlike([program, *finding.also_seen])))
