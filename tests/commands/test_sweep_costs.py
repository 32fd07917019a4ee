"""What a sweep does for speed, and what it keeps in memory. These tests count, and time nothing."""

import gc
import pickle
import random
import subprocess
import sys
from collections import Counter
from itertools import cycle, islice

import numpy as np
import pytest

import opvet
from opvet._backends import Description
from opvet._cases import cover, shards
from opvet._cases.case import CaseKind, Selection, SweepCase, no_case
from opvet._cases.families import FAMILIES
from opvet._cases.plan import SweepRequest, plan
from opvet._commands.sweep.dealer import Dealer
from opvet._commands.sweep.further_cases import other_values
from opvet._commands.sweep.on_disk import Spool
from opvet._commands.sweep.stats import SweepStats
from opvet._diagnose.queue import DiagnosisQueue
from opvet._dialects import dialect, isolation, room
from opvet._errors import NoReference
from opvet._fleet import journal
from opvet._judge import Outcome, Verdict
from opvet._program import Node, Program, Recipe, Ref, Tensor
from opvet._report.caselog import text_of

AN_HOUR = 3600  # the plan ends first
FAULTY = """
import onnxruntime
run = onnxruntime.InferenceSession.run
onnxruntime.InferenceSession.run = lambda *args: [each + (each.size % 5 == 0) for each in run(*args)]
"""


@pytest.fixture
def plan_of(monkeypatch):
    """Ends the plan of a timed sweep after so many places."""
    places = shards.places
    return lambda count: monkeypatch.setattr(shards, "places", lambda *args: islice(places(*args), count))


def alive():
    """How many cases this process holds, how many outcomes, and how many values that a recipe has made."""
    gc.collect()
    kinds = Counter(map(type, objects := gc.get_objects()))
    made = (each for each in objects if type(each) is Tensor and isinstance(each.data, Recipe))
    return Counter(
        cases=kinds[Program], outcomes=kinds[Outcome], values=sum("values" in vars(x) for x in made)
    )


@pytest.fixture
def census(monkeypatch):
    """What is alive when a sweep enters its first batch after each of these numbers of cases."""
    enter, counts = SweepStats.enter, []

    def at(*marks):
        def entering(stats, batch):
            if len(counts) < len(marks) and stats.cases >= marks[len(counts)]:
                counts.append(alive())
            enter(stats, batch)

        monkeypatch.setattr(SweepStats, "enter", entering)
        monkeypatch.setattr(DiagnosisQueue, "diagnose_if_due", lambda *args, **kwargs: False)
        return counts

    return at


@pytest.mark.slow
def test_a_sweep_keeps_nothing_of_the_cases_that_pass(census, tmp_path):
    counts = census(200, 800)
    report = opvet.sweep(backend="onnxruntime", ops="Neg", dtypes="float32", cases=900, out=tmp_path)
    early, late = counts
    assert report.counts["ok"] == 900 and max((late - early).values(), default=0) < 60


@pytest.mark.slow
def test_cases_that_wait_for_diagnosis_keep_no_values_of_those_before_them(census, tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    counts = census(40, 260)
    options = {"backend": "onnxruntime", "ops": "Neg", "dtypes": "float32", "preload": tmp_path / "faulty.py"}
    report = opvet.sweep(**options, cases=300, out=tmp_path / "run")
    growth = counts[1] - counts[0]
    assert report.counts["wrong"] > 20 and growth["cases"] > 150 and growth["values"] < 40


def test_results_on_disk_keep_their_values_across_files_and_paging(monkeypatch):
    monkeypatch.setattr("opvet._commands.sweep.on_disk._FILE_BYTES", 100_000)
    spool, rng = Spool(), np.random.default_rng(0)
    arrays = {str(rows): rng.random((rows, 7), np.float32).T for rows in (1001, 1003, 9000, 2001)}
    moved = spool.moved(Outcome(Verdict.WRONG, actual=arrays)).actual
    spool.page_out()
    del spool
    assert all(not moved[name].flags.owndata and (moved[name] == arrays[name]).all() for name in arrays)


def test_an_endless_plan_ends_at_the_default_time(monkeypatch, tmp_path):
    monkeypatch.setattr("opvet._commands.sweep._SECONDS", 0.5)
    report = opvet.sweep(backend="onnxruntime", ops="Neg", out=tmp_path)
    assert report.state == "out of time" and not report.findings


@pytest.mark.slow
def test_a_large_case_waits_on_disk_and_still_gets_a_diagnosis_or_a_repro(monkeypatch, tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    monkeypatch.setattr("opvet._commands.sweep.on_disk._LEAST_BYTES", 1)
    options = {"backend": "onnxruntime", "ops": "Neg", "dtypes": "float32", "preload": tmp_path / "faulty.py"}
    diagnosed = opvet.sweep(**options, cases=20, out=tmp_path / "diagnosed")
    assert diagnosed.findings and all(each.trigger for each in diagnosed.findings)

    monkeypatch.setattr(DiagnosisQueue, "diagnose_if_due", lambda *args, **kwargs: False)
    waiting = opvet.sweep(**options, cases=20, out=tmp_path / "waiting")
    done = subprocess.run([sys.executable, waiting.folder / waiting.findings[0].repro], capture_output=True)
    assert done.returncode == 1 and not done.stderr and waiting.findings[0].repro.endswith("repro.py")


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["aten", "onnx"])
def test_a_case_that_is_sent_to_another_process_is_the_same_case(dialect):
    planned = plan(SweepRequest(cases=1), Description(dialect, "cpu", {}, fuses=True), 0)
    cases = list(islice(planned.cases(), 0, 5000, 10))
    sent = pickle.loads(pickle.dumps([case.build for case in cases]))
    assert planned.portable and {case.kind for case in cases} > {CaseKind.GRAPH, CaseKind.VALUES}
    for case, build in zip(cases, sent, strict=True):
        here, there = case.build(), build()
        assert (here and text_of(here)) == (there and text_of(there))


def test_other_values_leave_a_mask_of_tokens_as_it_is():
    selection = Selection("onnx", ops=frozenset({"EmbedLayerNormalization"}))
    built = (case.build() for case in islice(cover.source("families", FAMILIES).cases(selection), 30))
    masked = [
        (program, mask.name) for program in built if program and (mask := program.nodes[0].args.get("mask"))
    ]
    assert masked
    for program, name in masked:
        assert all(other.inputs[name] is program.inputs[name] for _, other in other_values(0, program, 0))


def dealt(turns, ops, count):
    """The cases that each checker gets, if they ask in this order again and again."""
    cases = enumerate(SweepCase((op,), "float32", CaseKind.PLAIN, no_case) for op in ops)
    dealer, hands = Dealer(sorted(set(turns)), lambda: next(cases, None)), {checker: [] for checker in turns}
    for checker in cycle(turns):
        if not (given := dealer.deal(checker, count)):
            break
        hands[checker] += given
    return hands


def test_an_operator_mostly_stays_with_one_checker():
    ops = random.Random(0).choices([f"op{number}" for number in range(200)], k=20_000)
    hands = dealt("abcd", ops, 32)
    shares = Counter((case.ops, checker) for checker, hand in hands.items() for _, case in hand)
    at_home = sum(max(shares[(op,), checker] for checker in hands) for op in set(ops))
    assert at_home > 0.85 * len(ops)


@pytest.mark.parametrize("count", [1, 7, 128])
@pytest.mark.parametrize(("turns", "ops"), [("abc", "x"), ("aaaaaaab", "xyz"), ("a", "xy")])
def test_each_case_is_dealt_once_and_no_checker_idles(turns, ops, count):
    hands = dealt(turns, ops * 3000, count)
    assert sorted(place for hand in hands.values() for place, _ in hand) == list(range(3000 * len(ops)))
    for checker, hand in hands.items():
        assert len(hand) >= 3000 * len(ops) * turns.count(checker) / len(turns) - 2 * count


@pytest.mark.slow
def test_a_timed_sweep_feeds_tinygrads_kernels_other_values_and_can_be_resumed(plan_of, tmp_path):
    pytest.importorskip("tinygrad")
    plan_of(6)
    options = {"backend": "tinygrad:cpu", "ops": "Abs", "dtypes": "float32"}
    report = opvet.sweep(**options, time=AN_HOUR, out=tmp_path / "timed")
    judged = [place for place, result in journal.read(report.folder).results.items() if result.verdict]
    planned = sum(place >= 0 for place in judged)
    assert 0 < 3 * planned < len(judged) == report.counts["ok"]
    assert opvet.sweep(out=report.folder, resume=True).counts == report.counts

    counted = opvet.sweep(**options, cases=3, out=tmp_path / "counted")
    assert counted.counts["ok"] and min(journal.read(counted.folder).results) >= 0


@pytest.mark.skipif(sys.platform != "linux", reason="the reference has a process of its own only on Linux")
def test_a_case_whose_result_would_fill_the_memory_is_not_computed():
    def outer(extent):
        node = Node("aten.outer", {"self": Ref("x"), "vec2": Ref("x")}, ("y",), "")
        return Program("aten", {"x": Tensor((extent,), "float32")}, (node,), ("y",))

    evaluate = dialect("aten").evaluate
    with room.in_room(1 << 28), isolation.isolating(lambda: float("inf")):
        with pytest.raises(NoReference, match="memory"):
            evaluate(outer(16384))
        assert evaluate(outer(64)).values["y"].data.shape == (64, 64)
        too_large_to_judge, small = isolation.each(evaluate, [outer(2500), outer(64)])
        assert "6,250,000 results" in str(too_large_to_judge) and small.values["y"].data.size == 4096


@pytest.mark.skipif(sys.platform != "linux", reason="the reference has a process of its own only on Linux")
@pytest.mark.parametrize("jobs", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_case_that_has_no_room_is_counted_as_not_checked(monkeypatch, tmp_path, jobs):
    options = {"backend": "onnxruntime", "ops": "Neg", "dtypes": "float32", "cases": 20, "jobs": jobs}
    monkeypatch.setattr("opvet._commands.sweep._ROOM", 1)
    monkeypatch.setattr("opvet._dialects.room.limit_memory", lambda: None)
    report = opvet.sweep(**options, out=tmp_path)
    dropped = sum(each["cases"] for each in report.not_checked if "memory" in each["reason"])
    assert 0 < dropped <= report.counts["undecided"] and sum(report.counts.values()) == 20
