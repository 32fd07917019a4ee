"""How often a trigger predicts a fresh case rightly, and how many findings one planted fault gives.

    python -m benchmarks.triggers                     # the stateless faults of benchmarks/planted
    python -m benchmarks.triggers tril_transposed --misses

Each fault is planted alone, and diagnosed from its witness call. The fresh cases come from a sweep's plan for
that operator, which the diagnosis never sees: as many inside the trigger as outside, where the plan has them.
They have the witness's form: forward or backward, with `out=` or without, empty or not. The truth is what
the planted kernel does. Those that fail are then filed too, and the findings are counted.

There are two figures. The first takes each case on its own values. But values can hide a fault: an `argmax`
that wraps is right if the maximum comes early. So for the second, a case that passes, inside or outside, is
run on two more draws of values. It counts as failing if one fails that keeps it on its side of the trigger.
The exit status is 1 if the first figure, or the number of findings, misses its target.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace

import torch

from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._cases import borrowed, cover
from opvet._cases.case import Selection
from opvet._cases.families import FAMILIES
from opvet._cases.schedule import interleave
from opvet._diagnose.budget import Pace
from opvet._diagnose.causes import out_inputs
from opvet._diagnose.finding_set import FindingSet
from opvet._diagnose.grouping import groups
from opvet._diagnose.matching import meets
from opvet._diagnose.queue import DiagnosisQueue
from opvet._diagnose.survey import filled
from opvet._dialects import dialect
from opvet._dialects.aten.record import record
from opvet._judge import Outcome, Verdict
from opvet._program import GRADIENT, Program, Recipe, edits
from opvet._report.listing import listing

from . import planted

_SWITCHED = """import sys
from dataclasses import replace
from pathlib import Path
sys.path.insert(0, {root!r})
from benchmarks.planted import FAULTS
active = Path({active!r})
for entry in FAULTS:
    when = lambda call, entry=entry: active.read_text() == entry.name and entry.when(call)
    replace(entry, when=when).install()
"""
_LEFT_OUT = ("state", "fusion", "index overflow")  # their truth is no property of one small call
_EACH_SIDE, _DRAWN, _MOST_ELEMENTS = 20, 250, 1 << 13
_TARGET_SHARE, _TARGET_FINDINGS = 0.98, 1.1


class _Bench:
    """One backend process, in which one plant at a time is switched on."""

    def __init__(self, checker: Checker, active: Path) -> None:
        self.checker, self.active = checker, active

    def witness(self, entry: planted.Entry) -> Program:
        """The witness's failing call, without the calls that make its operands."""
        torch.manual_seed(0)
        program = record(entry.witness).program
        program = edits.with_fields(program, program.inputs, constant=False)
        trace = dialect(program.dialect).trace(program)
        calls = [] if GRADIENT in program.ops else [trace.cut([at]) for at in range(len(program.nodes))]
        return next((call for call in calls if call and self.checker.check(call).verdict.faulty), program)

    def planted_outcome(self, program: Program, name: str) -> Outcome | None:
        """None if the case is not judged, or fails without the plant too."""
        (outcome,) = self.checker.check_all([program])
        if outcome and outcome.verdict.faulty:
            self.active.write_text("")
            stock = self.checker.check(program)
            self.active.write_text(name)
            return None if stock.verdict.faulty else outcome
        return outcome if outcome and outcome.verdict is Verdict.OK else None

    def is_masked(self, program: Program, name: str, inside: Callable[[Program], bool]) -> bool:
        """Whether a case that passes fails on other values that leave it on its side of the trigger."""
        others = (filled(program, Recipe("normal", seed)) for seed in (1, 2))
        outcomes = (self.planted_outcome(other, name) for other in others if inside(other) == inside(program))
        return any(outcome and outcome.verdict.faulty for outcome in outcomes)

    def drain(self, found: FindingSet) -> None:
        run = SimpleNamespace(finding_set=found, reporting=contextlib.nullcontext)
        queue = DiagnosisQueue(run, Pace.REPEATABLE)
        while found.pending:
            self.checker.ops_run.clear()  # these plants keep no state, so no new process is needed
            queue.diagnose_for(self.checker, 600)


def _form(program: Program) -> tuple[bool, ...]:
    """A plant replaces one kernel, which a backward pass, an `out=` call or an empty one may never run."""
    empty = any(not tensor.size for tensor in program.inputs.values())
    return GRADIENT in program.ops, bool(out_inputs(program)), empty


def _fresh(witness: Program, ops: frozenset[str], seed: int) -> Iterator[Program]:
    selection = Selection(witness.dialect, seed, ops)
    sources = (cover.source("families", FAMILIES), borrowed.of_model(witness))
    for case in itertools.islice(interleave((1, source.stream(selection)) for source in sources), _DRAWN):
        if (program := case.build()) and program.elements <= max(_MOST_ELEMENTS, 4 * witness.elements):
            yield from [program] * (_form(program) == _form(witness))


def _measure(bench: _Bench, entry: planted.Entry, arguments: argparse.Namespace) -> tuple[Counter, int]:
    """The fresh cases by whether they are inside the trigger and whether they fail, and the findings."""
    bench.active.write_text(entry.name)
    witness, found, started = bench.witness(entry), FindingSet(on_host=True), time.process_time()
    found.add(witness, bench.checker.check(witness))
    bench.drain(found)
    seconds, triggers = time.process_time() - started, [each.trigger for each in found.findings]
    ops = frozenset(witness.ops) - {GRADIENT}
    counts, misses = Counter(), []

    def is_inside(program: Program) -> bool:
        return any(meets(trigger, program, through_leaves=True) for trigger in triggers)

    for program in _fresh(witness, ops, arguments.seed):
        inside = is_inside(program)
        if ops.isdisjoint(program.ops) or counts[inside, True] + counts[inside, False] >= _EACH_SIDE:
            continue
        if outcome := bench.planted_outcome(program, entry.name):
            counts[inside, outcome.verdict.faulty] += 1
            masked = not outcome.verdict.faulty and bench.is_masked(program, entry.name, is_inside)
            counts[inside, "masked"] += masked
            misses += [(inside, program)] * (inside != (outcome.verdict.faulty or masked))
            if outcome.verdict.faulty and not arguments.triggers_alone:
                found.add(program, outcome)
    bench.drain(found)
    faults = groups(found.findings)
    sides = (f"{counts[side, side]}/{counts[side, True] + counts[side, False]}" for side in (True, False))
    text = "; ".join(map(str, triggers))
    print("{:42}{:>7}{:>8}{:9}{:7.1f}  {}".format(entry.name, *sides, len(faults), seconds, text), flush=True)
    for inside, program in sorted(misses, key=lambda miss: miss[0])[: arguments.misses]:
        print(f"    {'passes inside' if inside else 'FAILS OUTSIDE'}: {'; '.join(listing(program))[:230]}")
    for lead, *_ in faults if len(faults) > 1 else ():
        print(f"    {lead.id}: {lead.trigger}: {lead.pattern}")
    return counts, len(faults)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("plants", nargs="*", help="by name; default all")
    parser.add_argument("--seed", type=int, default=0, help="of the fresh cases")
    parser.add_argument("--misses", type=int, nargs="?", const=3, default=0, help="list this many for each")
    parser.add_argument("--triggers-alone", action="store_true", help="do not file the fresh cases")
    arguments = parser.parse_args()
    entries = planted.chosen(",".join(arguments.plants) or "faults")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        active, preload = Path(folder, "active"), Path(folder, "switched.py")
        active.write_text("")
        preload.write_text(
            _SWITCHED.format(root=str(Path(__file__).resolve().parents[1]), active=str(active))
        )
        print(f"{'plant':42}{'inside':>7}{'outside':>8}{'findings':>9}{'CPU s':>7}  trigger")
        with Checker(Worker(BackendSpec.parse("torch:cpu", preloads=[preload]))) as checker:
            bench = _Bench(checker, active)
            rows = [_measure(bench, entry, arguments) for entry in entries if entry.kind not in _LEFT_OUT]
    counts = sum((counts for counts, _ in rows), Counter())
    masked_inside, masked_outside = (counts.pop((side, "masked"), 0) for side in (True, False))
    narrow, wide, total = counts[False, True], counts[True, False], counts.total()
    each = sum(findings for _, findings in rows) / len(rows)
    print(f"\n{total:,} fresh cases of {len(rows)} faults")
    for values, outside, inside in (
        ("their own values", narrow, wide),
        ("three draws of values", narrow + masked_outside, wide - masked_inside),
    ):
        share = 1 - (outside + inside) / total
        print(f"On {values}, {share:.1%} are predicted rightly: {outside} fail outside, {inside} pass inside")
    if not arguments.triggers_alone:
        print(f"{each:.2f} findings for each fault")
    return int(1 - (narrow + wide) / total < _TARGET_SHARE or each > _TARGET_FINDINGS)


if __name__ == "__main__":
    sys.exit(main())
