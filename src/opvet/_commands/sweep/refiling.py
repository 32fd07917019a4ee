"""The faulty cases and diagnoses of journals, put before a FindingSet again. It needs no backend."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from ..._cases.skipping import loosen
from ..._diagnose.finding_set import FindingSet
from ..._diagnose.identity import accounts_for, unlike
from ..._diagnose.matching import leaves, meets, widened
from ..._diagnose.spellings import family_of
from ..._fleet.journal import JOURNAL_FILE, Contents, Diagnosed, Fault, program_of
from ..._judge import Outcome
from ..._program import Program, store


def steering(finding_set: FindingSet, program: Program) -> tuple[str, ...]:
    """The triggers that a diagnosis of this case may run into. With the case, they decide what it gives."""
    near = {family_of(op) or op.rstrip("_") for op in (*program.ops, *(leaves(program) or program).ops)}
    triggers = (finding.trigger for finding in finding_set.findings if finding.trigger)
    return tuple(
        sorted(
            f"{'|'.join(trigger.operators)}: {trigger}"
            for trigger in triggers
            if any((family_of(op) or op.rstrip("_")) in near for op in trigger.operators)
        )
    )


class Refiling:
    def __init__(self, finding_set: FindingSet, journals: Mapping[Path, Contents]) -> None:
        self.programs: dict[int, Program] = {}  # of the faulty cases, by place
        self._finding_set = finding_set
        self._outcomes: dict[int, Outcome] = {}
        self._diagnoses: list[Diagnosed] = []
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

    def file(self, event: Fault | Diagnosed) -> None:
        program = self.programs[event.place]
        if isinstance(event, Fault):
            self._outcomes[event.place] = event.outcome
            self._finding_set.add(program, event.outcome)
        elif self.waits(event.place):
            self._refile(program, event)

    def finish(self) -> None:
        for name, note in self._loosened.items():
            loosen(self._finding_set, name, note)

    def waits(self, place: int) -> bool:
        return self.programs[place] in self._finding_set.waiting

    def borrow(self, place: int, own: Collection[int]) -> None:
        """For a case that its shard counted for a finding which the whole run has not made so far.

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
        finding = event.finding
        self._finding_set.refile(program, replace(finding, also_seen=unlike([program, *finding.also_seen])))
