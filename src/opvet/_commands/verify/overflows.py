"""The first node of a model whose result is too large for its float type."""

from __future__ import annotations

from dataclasses import asdict

from ..._judge import Outcome
from ..._program import Program
from ..._report.overflow import Overflow, overflow_in_results
from ..._session.session import Session


class Overflows:
    """Looks at the cases that `verify` counts. An overflow decides no verdict: the user is only told."""

    def __init__(self, model: Program) -> None:
        self._names = [node.name for node in model.nodes]
        self._found: dict[str, Overflow] = {}  # by node

    def note(self, case: Program, outcome: Outcome) -> None:
        """Look at one case. Only a node that ran alone says where an overflow begins."""
        if len(case.nodes) == 1 and (found := overflow_in_results(outcome)):
            self._found[case.nodes[0].name] = found

    def report(self, session: Session, whole: Outcome) -> None:
        """Add the first overflow to the summary and to `report.json`. `whole` is the model's outcome."""
        node = next((name for name in self._names if name in self._found), "")
        found = self._found.get(node) or overflow_in_results(whole)
        session.details["model"]["overflow"] = found and {"node": node, **asdict(found)}
        if found:
            session.summary.append(f"{f'Node {node}' if node else 'The model'} overflows: {found}.")
