"""Finding the nodes of a rewrite that fail alone, so that a further remedy can be aimed at them."""

from __future__ import annotations

from collections.abc import Collection, Hashable

from .._backends.check import Checker
from .._diagnose.locate.parts import Parts
from .._dialects import dialect
from .._errors import InvalidProgram, NoReference
from .._judge import Verdict
from .._program import Program

_FEW_NODES = 160  # of a rewrite, each of which is checked; of more, one of each kind is


class NodeChecker:
    """Checks nodes alone on the reference's operands, as `verify` does, and remembers the verdicts."""

    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self._verdicts: dict[Hashable, Verdict | None] = {}

    @property
    def checks(self) -> int:
        """How many nodes were run so far."""
        return len(self._verdicts)

    def failing(self, program: Program, verdicts: Collection[Verdict]) -> frozenset[str]:
        """The operators of the nodes that get one of these verdicts."""
        try:
            parts = Parts(dialect(program.dialect).trace(program))
        except (InvalidProgram, NoReference):
            return frozenset(program.ops)
        kinds = [(parts.signature([index]), index) for index in range(len(program.nodes))]
        cases = {
            (kind, *(hash(tensor.values.tobytes()) for tensor in case.inputs.values())): case
            for kind, index in (kinds if len(kinds) <= _FEW_NODES else dict(kinds).items())
            if (case := parts.case([index]))
        }
        new, size = [key for key in cases if key not in self._verdicts], self._checker.batch
        for batch in (new[start : start + size] for start in range(0, len(new), size)):
            outcomes = self._checker.check_all([cases[key] for key in batch])
            self._verdicts.update(
                (key, each.verdict if each else None) for key, each in zip(batch, outcomes, strict=True)
            )
        return frozenset(case.nodes[0].op for key, case in cases.items() if self._verdicts[key] in verdicts)
