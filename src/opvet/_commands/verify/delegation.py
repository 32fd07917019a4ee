"""A model on a backend that hands some of its nodes to a delegate, and keeps the others on the host."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ..._backends.check import Checker
from ..._dialects import dialect, short_name
from ..._program import Program
from ..._session.session import Session

_LISTED = 6


def deployed(checker: Checker, program: Program) -> Mapping[str, Any] | None:
    """The request that runs a recorded model with the nodes that the delegate leaves, on the host."""
    if not checker.backend.lowers:
        return None
    return dialect(program.dialect).encode(program, None) | {"whole": True}


def summarise(session: Session, program: Program) -> None:
    """Say which nodes the delegate takes when it is given the whole model."""
    checker = session.checker
    if not checker.backend.partitions:
        return
    reply = checker.ask(program, dialect(program.dialect).encode(program, None) | {"survey": True})
    if not reply.ran:
        session.note(f"It is not known which nodes were delegated: {reply.reason}")
        return
    left = dict(reply.left_out)
    nodes = program.nodes
    taken = [node for index, node in enumerate(nodes) if index not in left]
    session.details.setdefault("model", {})["delegation"] = {
        "delegated": [node.name for node in taken],
        "not_delegated": {nodes[index].name: reason for index, reason in left.items()},
    }
    for title, part in (("Delegated", taken), ("Not delegated", [nodes[index] for index in left])):
        ops = Counter(short_name(node.op) for node in part).most_common()
        listed = ", ".join(f"{count:,} {op}" for op, count in ops[:_LISTED]) + (", ..." * bool(ops[_LISTED:]))
        if part or title == "Delegated":
            session.summary.append(
                f"{title}: {len(part):,} of {len(nodes):,} nodes{listed and f' ({listed})'}."
            )
