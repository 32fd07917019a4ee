"""When faulty cases are diagnosed, for how long, and in which order."""

import contextlib
import math
import time
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np
import pytest

from opvet._backends.check import OutOfTime
from opvet._diagnose.budget import Budget, Pace
from opvet._diagnose.finding import Finding, Topic, with_topics
from opvet._diagnose.finding_set import FindingSet
from opvet._diagnose.queue import DiagnosisQueue
from opvet._dialects import dialect
from opvet._judge import Verdict, judge
from opvet._program import Node, Program, Ref, Tensor
from opvet._program.trigger import Trigger


def faulty(op, verdict=Verdict.WRONG):
    inputs = {"x": Tensor.of(np.float32([1, 2]))}
    program = Program("onnx", inputs, (Node(op, {"X": Ref("x")}, ("y",)),), ("y",), {"": 18})
    outcome = judge(program, dialect("onnx").evaluate(program), {"y": np.float32([50, 60])})
    return program, replace(outcome, verdict=verdict, mismatch=replace(outcome.mismatch, excess=2))


@dataclass(eq=False)
class Bench:
    """A run, its checker and its diagnoses in one. A diagnosis uses all its time, on a clock of its own."""

    deadline: float = math.inf
    now: float = 0.0
    started: float = 0.0
    error: BaseException | None = None
    finding_set: FindingSet = field(default_factory=FindingSet)
    turns: list = field(default_factory=list)
    backend = SimpleNamespace(fuses=False, lowers=False, patience=1)
    reporting = contextlib.nullcontext

    def progress(self, *_):
        pass

    def diagnosis(self, seen, *_, **__):
        def run(seconds):
            self.turns.append((seen.program.ops[0], round(seconds)))
            self.now += seconds
            if self.error:
                raise self.error

        found = replace(seen, trigger=Trigger.of(seen.program))
        return SimpleNamespace(finding=found, run=run, note=lambda _: None)


@pytest.fixture
def bench(monkeypatch):
    made = Bench()
    monkeypatch.setattr(time, "monotonic", lambda: made.now)
    return made


@pytest.mark.parametrize(("deadline", "share", "each"), [(math.inf, 1, 30), (600, 1, 200), (600, 0.2, 40)])
def test_the_waiting_findings_share_the_time_that_is_left(bench, deadline, share, each):
    bench.deadline = deadline
    queue = DiagnosisQueue(bench, share=share, diagnosis=bench.diagnosis)
    for op in ("Neg", "Abs", "Exp"):
        queue.add(*faulty(op))
    queue.drain(bench)
    assert bench.turns == [("Neg", each), ("Abs", each), ("Exp", each)]


def test_barely_imprecise_cases_come_last_and_get_a_few_seconds_together(bench):
    queue = DiagnosisQueue(bench, diagnosis=bench.diagnosis)
    for case in (faulty("Abs", Verdict.IMPRECISE), faulty("Exp", Verdict.IMPRECISE), faulty("Neg")):
        queue.add(*case)
    queue.drain(bench)
    assert bench.turns == [("Neg", 30), ("Abs", 3)]
    assert len(bench.finding_set.findings) == 3


def test_a_plans_cases_are_diagnosed_in_its_order_once_all_before_them_are_checked(bench):
    checked = [1]
    queue = DiagnosisQueue(bench, Pace.REPEATABLE, frontier=lambda: checked[0], diagnosis=bench.diagnosis)
    for place, op in ((9, "Exp"), (5, "Abs"), (2, "Neg")):
        queue.add(*faulty(op), place=place)
    assert not queue.diagnose_if_due(bench, idle=True)
    checked[0] = 6
    while queue.diagnose_if_due(bench, idle=False):
        pass
    assert [op for op, _ in bench.turns] == ["Neg", "Abs"]
    queue.close()
    assert [bool(finding.trigger) for finding in bench.finding_set.findings] == [True, True, False]


@pytest.mark.parametrize("error", [OutOfTime, KeyboardInterrupt])
def test_a_diagnosis_that_the_end_of_the_run_cuts_short_is_kept_and_said_to_be(bench, error):
    bench.deadline, bench.error, results = 10, error(), []
    queue = DiagnosisQueue(bench, diagnosis=bench.diagnosis, on_result=results.append)
    queue.add(*faulty("Neg"))
    with pytest.raises(error):
        queue.drain(bench)
    assert bench.finding_set.findings[0].trigger and [result.cut_short for result in results] == [True]


def test_between_checks_diagnosis_keeps_to_its_share_until_the_end_is_near():
    budget = Budget(Pace.BETWEEN_CHECKS, 0, 100)
    assert budget.is_due(1, serious=1)
    budget.charge(True, 8)
    budget.charge(False, 3)
    assert budget.is_due(15, serious=1)  # a burst goes on a little past the share
    budget.charge(True, 4.5)
    assert not budget.is_due(16, serious=1)
    assert not budget.is_due(30, serious=1)
    assert budget.is_due(42, serious=1)
    assert not budget.is_due(42, serious=0)
    budget.charge(True, 40)
    assert not budget.is_due(70, serious=50)
    assert budget.is_due(88, serious=50)


def test_the_notes_of_a_finding_that_the_first_release_stored_get_their_topics():
    notes = (
        "It did not fail again in a new process, alone or after the calls that came before it.",
        "Bisected: torch is first faulty in 2.1.0.",
        "The case holds values from your model or inputs (1 of its inputs): it is not fully shrunk.",
    )
    finding = with_topics(Finding("neg", *faulty("Neg"), notes=notes))
    assert Topic.NOT_AGAIN in finding.topics
    assert finding.with_note("Bisected again.", Topic.BISECTED).notes == (notes[0], "Bisected again.")


def test_a_case_that_is_never_reached_counts_for_the_finding_at_its_node():
    findings = FindingSet()
    findings.add(*faulty("Sin"), nodes=["first"])
    case = findings.take()
    findings.file(case, replace(case.seen, trigger=replace(Trigger.of(case.seen.program), loose=True)))
    findings.add(*faulty("Sin"), nodes=["first"])
    assert findings.pending == 1
    assert [(finding.nodes, finding.cases) for finding in findings.findings] == [(("first",), 2)]
