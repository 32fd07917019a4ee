"""Many independent cases as one graph, for backends that are slow to compile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from ..._dialects import Evaluation, dialect
from ..._judge import Outcome, Verdict
from ..._program import Program
from ..._program.cut import pack, pack_prefix
from .. import Reply, ReplyStatus
from .replies import judge_reply, overlaps_of


def check_pack(
    run: Callable[[Program, Evaluation], Reply],
    programs: Sequence[Program],
    group: Sequence[tuple[int, Evaluation]],
) -> dict[int, Outcome]:
    """Run a group as one graph, and give the outcomes that are `ok` or `unsupported`.

    `group` holds places among `programs`, with the reference's results. If the graph does not run, each
    half is tried.
    """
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
    left_out = {owners[node]: reason for node, reason in reply.left_out}
    if reply.status is ReplyStatus.DECLINED and left_out:
        rest = check_pack(run, programs, [member for member in group if member[0] not in left_out])
        return rest | {
            index: judge_reply(programs[index], expected, Reply(ReplyStatus.DECLINED, left_out[index]))
            for index, expected in group
            if index in left_out
        }
    if reply.status in (ReplyStatus.DIED, ReplyStatus.HUNG):
        return {}  # halving would cost a new process at every step
    complete = reply.ran and len(reply.results) == len(values) and not reply.damage
    if not complete or dialect(packed.dialect).wrong_alias(packed, overlaps_of(reply, Evaluation(values))):
        middle = len(group) // 2
        return check_pack(run, programs, group[:middle]) | check_pack(run, programs, group[middle:])
    results, reply = iter(reply.results), replace(reply, overlaps=())
    passed = {}
    for index, expected in group:
        on_host = [(0, left_out[index])] if index in left_out else []
        own = replace(reply, results=[next(results) for _ in expected.values], seconds=0.0, left_out=on_host)
        outcome = judge_reply(programs[index], expected, own)
        if outcome.verdict in (Verdict.OK, Verdict.UNSUPPORTED):
            passed[index] = outcome
    return passed
