"""Many independent cases as one graph, for backends that are slow to compile."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..._dialects import Evaluation
from ..._judge import Outcome, Verdict
from ..._program import Program
from ..._program.cut import pack, pack_prefix
from .replies import outcome_of


def check_pack(
    run: Callable[[Program, Evaluation], Mapping[str, Any]],
    programs: Sequence[Program],
    group: Sequence[tuple[int, Evaluation]],
) -> dict[int, Outcome]:
    """The outcomes that one run of them all settles, by place among `programs`."""
    if len(group) < 2:
        return {}
    packed = pack([programs[index] for index, _ in group])
    values = {
        pack_prefix(place) + name: value
        for place, (_, expected) in enumerate(group)
        for name, value in expected.values.items()
    }
    reply = run(packed, Evaluation(values))
    owners = [index for index, _ in group for _ in programs[index].nodes]
    left_out = {owners[node]: reason for node, reason in reply.get("left_out") or ()}
    if "declined" in reply and left_out:
        rest = check_pack(run, programs, [member for member in group if member[0] not in left_out])
        return rest | {
            index: outcome_of(programs[index], expected, {"declined": left_out[index]})
            for index, expected in group
            if index in left_out
        }
    if "died" in reply or "hung" in reply:
        return {}  # halving would cost a new process at every step
    if len(reply.get("results", ())) != len(values) or reply.get("damage"):
        middle = len(group) // 2
        return check_pack(run, programs, group[:middle]) | check_pack(run, programs, group[middle:])
    results = iter(reply["results"])
    passed = {}
    for index, expected in group:
        own = {**reply, "results": [next(results) for _ in expected.values], "seconds": 0.0}
        own["left_out"] = [(0, left_out[index])] if index in left_out else ()
        outcome = outcome_of(programs[index], expected, own)
        if outcome.verdict in (Verdict.OK, Verdict.UNSUPPORTED):
            passed[index] = outcome
    return passed
