"""Equivalent calls must give a passed case's results, and pass only if they do."""

import random
from itertools import islice

import numpy as np
import planted
import pytest

import opvet
from opvet._backends import BackendSpec, Description, Worker
from opvet._backends.check import Checker, is_own_failure
from opvet._cases import cover, shards
from opvet._cases.case import CaseKind, Selection
from opvet._cases.equivalents import Equivalent, Rests, check_with_equivalents, equivalents, has_equivalents
from opvet._cases.families import FAMILIES
from opvet._dialects import try_evaluate
from opvet._fleet import journal
from opvet._judge import Outcome, Symptom, Verdict
from opvet._program import Node, Program, Recipe, Ref, Tensor, dtypes

FAULTS = ("floor_in_place_on_a_copy", "ceil_out_offset_lost", "abs_returns_its_input")


def call(op, shape=(3, 4), private=False, **args):
    x = Tensor(shape, "float32", Recipe("uniform", 0, 1, 9), private=private)
    return Program("aten", {"x": x}, (Node(op, {"self": Ref("x"), **args}, ("y",), ""),), ("y",))


def passed(program):
    expected = try_evaluate(program)
    actual = expected and {name: value.data for name, value in expected.values.items()}
    return expected and Outcome(Verdict.OK, expected=expected, actual=actual)


def checker_with(tmp_path, *names):
    return Checker(Worker(BackendSpec.parse("torch:cpu", preloads=[planted.preload(tmp_path, *names)])))


def test_the_reference_gives_each_equivalent_the_results_that_it_is_held_to():
    cases = islice(cover.source("families", FAMILIES).cases(Selection("aten", equivalents=True)), 500)
    programs = [each for case in cases if (each := case.build()) and each.elements < 2000]
    kinds = []
    for seed, program in enumerate(programs):
        outcome = passed(program)
        for kind, other, known in equivalents(program, outcome, random.Random(seed)) if outcome else ():
            if own := try_evaluate(other):
                kinds.append(kind)
                assert list(own.values) == list(known.actual) == list(known.expected.values)
                for name, value in own.values.items():
                    assert value.dtype == known.expected.values[name].dtype
                    pair = (value.data, known.actual[name])
                    stored = [dtypes.widen(dtypes.convert(each, value.dtype)) for each in pair]
                    np.testing.assert_allclose(*stored, rtol=1e-12, err_msg=str(other.ops))
    assert min(map(kinds.count, (CaseKind.LAYOUT, CaseKind.IN_PLACE, CaseKind.OUT))) > 50


def test_they_meet_faults_of_a_layout_in_place_and_in_out_and_accuse_no_stock_kernel(tmp_path):
    programs = [call(op) for op in ("aten.floor", "aten.ceil", "aten.abs") for _ in range(12)]

    def faults(*names):
        with checker_with(tmp_path, *names) as checker:
            found = check_with_equivalents(checker, programs, [str(seed) for seed in range(len(programs))])
        assert all(outcome.verdict is Verdict.OK and others for outcome, others in found)
        others = (each for _, own in found for each in own if each.outcome.verdict is not Verdict.OK)
        return {(each.program.ops[0], each.kind, each.outcome.symptom) for each in others}

    assert faults(*FAULTS) >= {
        ("aten.floor_", CaseKind.IN_PLACE, Symptom.VALUES),
        ("aten.ceil", CaseKind.OUT, Symptom.VALUES),
        ("aten.abs", CaseKind.LAYOUT, Symptom.ALIASING),  # its values are right
    }
    assert faults() == set()


def test_other_bits_get_a_verdict_of_their_own(tmp_path):
    program = call("aten.exp")
    with checker_with(tmp_path) as checker:
        known = checker.check(program)
        other = known.changed(actual={"y": known.actual["y"] + 1})
        same, judged, invalid = checker.check_against(
            [(program, known), (program, other), (call("aten.mm", mat2=Ref("x")), known)]
        )
    assert same.expected is known.expected
    assert judged.verdict is Verdict.OK and judged.expected is not known.expected
    assert invalid is None


@pytest.mark.parametrize(
    "program",
    [
        call("aten.ravel"),
        call("aten.as_strided_copy", size=(2,), stride=(2,)),
        call("aten.abs", (300, 300)),
        call("aten.abs", private=True),
    ],
    ids=["a view", "by address", "large", "private"],
)
def test_some_cases_have_none(program):
    assert not list(equivalents(program, passed(program), random.Random(0)))


def test_only_a_case_that_passed_on_eager_kernels_has_them():
    program = call("aten.abs")
    assert list(equivalents(program, passed(program), random.Random(0)))
    assert not list(
        equivalents(program, passed(program).changed(verdict=Verdict.IMPRECISE), random.Random(0))
    )
    assert has_equivalents(Description("aten", "cuda", {}))
    assert not has_equivalents(Description("aten", "cuda", {}, fuses=True))
    assert not has_equivalents(Description("onnx", "cpu", {}))


def test_an_operator_whose_equivalents_keep_failing_rests_longer_but_is_tried_again():
    rests, program = Rests(), call("aten.abs")
    tried = []
    for number in range(100):
        if not rests.is_resting(program):
            tried.append(number)
            rests.note(program, [Equivalent(CaseKind.OUT, program, Outcome(Verdict.WRONG))])
    assert np.diff(tried).tolist() == [3, 5, 9, 17, 17, 17, 17]
    assert not rests.is_resting(call("aten.neg"))
    rests.note(program, [Equivalent(CaseKind.OUT, program, Outcome(Verdict.CRASH, symptom=Symptom.HUNG))])
    assert all(rests.is_resting(program) for _ in range(100))


def test_the_end_of_the_time_or_an_error_among_them_loses_no_outcome_of_the_cases(tmp_path, monkeypatch):
    with checker_with(tmp_path) as checker:
        check_all = checker.check_all

        def then_ends(programs):
            outcomes, checker.deadline = check_all(programs), 0
            return outcomes

        with monkeypatch.context() as patch:
            patch.setattr("opvet._cases.equivalents._laid_out_anew", None)
            ((outcome, (failed,)),) = check_with_equivalents(checker, [call("aten.abs")], ["0"])
        assert outcome.verdict is Verdict.OK and is_own_failure(failed.outcome)
        monkeypatch.setattr(checker, "check_all", then_ends)
        ((outcome, others),) = check_with_equivalents(checker, [call("aten.abs")], ["0"])
    assert outcome.verdict is Verdict.OK and not others


@pytest.mark.slow
@pytest.mark.parametrize("jobs", [1, 2])
def test_a_timed_sweep_reports_what_they_find_and_can_be_resumed(jobs, monkeypatch, tmp_path):
    places = shards.places
    monkeypatch.setattr(shards, "places", lambda *args: islice(places(*args), 12))
    options = {"backend": "torch:cpu", "ops": "aten.floor", "dtypes": "float32", "jobs": jobs, "time": 3600}
    report = opvet.sweep(**options, preload=planted.preload(tmp_path, FAULTS[0]), out=tmp_path / "planted")
    assert [(each.verdict, each.ops) for each in report.findings] == [("wrong", ("aten.floor_",))]
    results = journal.read(report.folder).results
    assert all(place < 0 for place, result in results.items() if result.verdict is Verdict.WRONG)
    again = opvet.sweep(out=report.folder, resume=True)
    assert (again.counts, [each.id for each in again.findings]) == (report.counts, [report.findings[0].id])

    stock = opvet.sweep(**options, out=tmp_path / "stock")
    assert stock.exit_status == 0 and stock.counts["ok"] > 2 * 12
