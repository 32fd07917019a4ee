"""A timed sweep may end before most diagnoses begin. Its report must still list each fault once."""

import contextlib
import math
import time
from dataclasses import replace
from types import SimpleNamespace

import planted
import pytest
from diagnosing import diagnose_next

from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._commands.sweep.paced import Paced
from opvet._diagnose.budget import Budget, Pace
from opvet._diagnose.finding import Finding
from opvet._diagnose.finding_set import FindingSet
from opvet._diagnose.gradients import differentiated
from opvet._diagnose.grouping import also_in, groups
from opvet._diagnose.links import same_fault
from opvet._diagnose.queue import DiagnosisQueue
from opvet._judge import Outcome, Symptom, Verdict
from opvet._program import Layout, Node, Program, Recipe, Ref, Symbol, Tensor
from opvet._program.facts import Fact
from opvet._program.trigger import Condition, Trigger

FAULTS = """
import torch
from planted.kernels import Plant

def last_is_seven(c):
    result = c.run()
    result[(-1,) * result.ndim] = 7
    return result

def updates_a_copy(c):
    c.run(x=c.x.contiguous())
    return c.x

def ignores_strides(c):
    c.out.as_strided((c.out.numel(),), (1,)).copy_(c.run(out=c.out.contiguous()).flatten())
    return c.out

def loses_the_write(c):
    c.run(out=c.out.contiguous())
    return c.out

def doubles(c):
    return c.run().mul_(2)

def sums_in_half(c):
    total = torch.zeros((), dtype=c.x.dtype)
    for term in c.x.flatten():
        total = total + term
    return total

def strided_out(c):
    return not c.out.is_contiguous()

seen_before = set()

def comes_again(c):
    again = c.x.shape in seen_before
    seen_before.add(c.x.shape)
    return again

for plant in (
    Plant(("sinh.out", "cosh.out"), strided_out, ignores_strides),
    Plant(("asinh.out", "expm1.out"), strided_out, loses_the_write),
    Plant(("tanh.out",), strided_out, doubles),
    Plant(("nansum",), lambda c: c.x.dtype == torch.bfloat16 and c.x.numel() % 2 == 0, sums_in_half),
    Plant(("nansum",), lambda c: c.x.dtype == torch.bfloat16 and c.x.numel() % 2 == 1, doubles),
    Plant(("erfc",), comes_again, last_is_seven),
    Plant(("flip",), lambda c: c.x.dtype == torch.float32 and c.x.numel() > 8, last_is_seven),
    Plant(("flip",), lambda c: c.x.dtype == torch.int16, last_is_seven),
    Plant(("_to_copy",), lambda c: (c.x.dtype, c.dtype) == (torch.half, torch.float32), last_is_seven),
    Plant(("sin", "erf"), lambda c: c.x.numel() > 20, last_is_seven),
    Plant(("atan",), lambda c: c.x.numel() > 10, last_is_seven),
    Plant(("acos", "acos_"), lambda c: c.x.numel() > 10 or c.x.dtype == torch.float64, last_is_seven),
    Plant(("native_layer_norm",), lambda c: c.x.shape[-1] > 10, lambda c: (c.run()[0] * 2, *c.run()[1:])),
    Plant(("exp2_", "frac_"), lambda c: not c.x.is_contiguous(), updates_a_copy),
):
    plant.install()
"""


@pytest.fixture(scope="module")
def checker(tmp_path_factory):
    preload = tmp_path_factory.mktemp("plants") / "faults.py"
    preload.write_text(planted.source() + FAULTS)
    with Checker(Worker(BackendSpec.parse("torch:cpu", preloads=[preload]))) as made:
        yield made


def drawn(*shape, dtype="float32", layout=Layout()):  # noqa: B008
    return Tensor(shape, dtype, Recipe("normal", sum(shape)), layout)


def call(op, variant="", **args):
    inputs = {key: arg for key, arg in args.items() if isinstance(arg, Tensor)}
    node = Node(
        f"aten.{op}", {key: Ref(key) if key in inputs else x for key, x in args.items()}, ("y",), variant
    )
    return Program("aten", inputs, (node,), ("y",))


FLIPS = [call("fliplr", self=drawn(3, 5)), call("rot90", self=drawn(4, 4)), call("flipud", self=drawn(6, 2))]
SHORT_FLIP = call("fliplr", self=drawn(2, 3, dtype="int16"))
CASTS = [
    call("to", "dtype", self=drawn(5, dtype="float16"), dtype=Symbol("dtype", "float32")),
    call("mul", "Tensor", self=drawn(5, dtype="float16"), other=drawn(5)),
]
IN_PLACE = [call(op, self=drawn(3, 4, layout=Layout(order=(1, 0)))) for op in ("exp2_", "frac_")]
OUTS = [
    call(op, "out", self=drawn(3, 4), out=drawn(3, 4, layout=Layout(order=(1, 0))))
    for op in ("sinh", "cosh", "asinh", "expm1", "tanh")
]
SUMS = [call("nansum", self=Tensor((extent,), "bfloat16", Recipe("full", high=0.3))) for extent in (100, 101)]


def triaged(checker, programs, finding_set=None):
    finding_set = finding_set or FindingSet(on_host=True)
    run = SimpleNamespace(
        finding_set=finding_set, reporting=contextlib.nullcontext, started=time.monotonic(), deadline=math.inf
    )
    queue = DiagnosisQueue(run, Pace.BETWEEN_CHECKS, triages=True)
    for program in programs:
        outcome = checker.check(program)
        assert outcome.verdict.faulty
        queue.add(program, outcome)
    while finding_set.awaits_triage:
        assert queue.diagnose_if_due(checker, idle=False)
    checker.ops_run.clear()  # these plants keep no state, so a diagnosis needs no new process
    return finding_set


def operators(finding_set):
    """For each fault, the operators of its finding and variants."""
    return sorted(
        sorted(each.program.ops[0].removeprefix("aten.") for each in group)
        for group in groups(finding_set.findings)
    )


def test_undiagnosed_cases_are_one_finding_for_each_fault(checker):
    finding_set = triaged(checker, [*FLIPS, SHORT_FLIP, *CASTS, *IN_PLACE])
    assert operators(finding_set) == [
        ["exp2_", "frac_"],
        ["fliplr"],  # the same operator and kernel as below, but another cure
        ["fliplr", "flipud", "rot90"],
        ["mul", "to"],
    ]


def test_a_kernel_that_is_called_by_another_name_is_the_same_fault(checker):
    def normalised(op, results):
        program = call(op, input=drawn(2, 12), normalized_shape=(12,), weight=None, bias=None, eps=0.1)
        outputs = ("y", "mean", "scale")[:results]
        return replace(program, nodes=(replace(program.nodes[0], outputs=outputs),), outputs=outputs)

    plain, in_place = (call(op, self=drawn(12)) for op in ("acos", "acos_"))
    assert operators(triaged(checker, [plain, in_place])) == [["acos", "acos_"]]

    finding_set = triaged(checker, [normalised("layer_norm", 1), call("atan", self=drawn(12))])
    while finding_set.pending:
        diagnose_next(finding_set, checker, 60)
    triaged(checker, [normalised("native_layer_norm", 3)], finding_set)
    assert len(groups(finding_set.findings)) == 2


def test_a_case_in_place_joins_a_diagnosed_finding_only_if_it_meets_the_conditions(checker):
    finding_set = triaged(checker, [call("acos", self=drawn(12))])
    diagnose_next(finding_set, checker, 60)
    (finding,) = finding_set.findings
    longer = Trigger.of(finding.program, [Condition(Fact("size", "self"), ">=", 11)])
    finding_set.amend(finding.id, trigger=longer)
    triaged(checker, [call("acos_", self=drawn(2, dtype="float64"))], finding_set)
    assert operators(finding_set) == [["acos"], ["acos_"]]
    triaged(checker, [call("acos_", self=drawn(15, dtype="float16"))], finding_set)
    assert ["acos", "acos_"] in operators(finding_set)


def test_a_case_that_had_no_triage_is_not_shown_with_the_evidence_of_another(checker):
    finding_set = triaged(checker, FLIPS)
    finding_set.add(SHORT_FLIP, checker.check(SHORT_FLIP))
    assert all(each.part and each.program is not SHORT_FLIP for each in finding_set.findings)


def test_a_case_that_cannot_have_the_cure_of_its_operators_finding_is_listed_apart(checker):
    finding_set = triaged(checker, [SHORT_FLIP])
    finding_set.add(FLIPS[0], checker.check(FLIPS[0]))
    assert operators(finding_set) == [["fliplr"], ["fliplr"]] and finding_set.lists_untriaged


def test_strided_outs_are_one_fault_only_if_they_are_mishandled_in_the_same_way(checker):
    assert operators(triaged(checker, OUTS)) == [["asinh", "expm1"], ["cosh", "sinh"], ["tanh"]]


def test_other_ways_to_spoil_a_strided_out_are_one_fault_if_their_pattern_is_the_same():
    def diagnosed(program, pattern):
        wrong = Outcome(Verdict.WRONG, symptom=Symptom.VALUES)
        return Finding(program.ops[0], program, wrong, Trigger.of(program), pattern=pattern, shrunk=True)

    first = diagnosed(OUTS[0], "only the first row is right")
    assert same_fault(first, diagnosed(OUTS[1], first.pattern))
    assert not same_fault(first, diagnosed(OUTS[1], "every wrong element is NaN"))
    assert not same_fault(first, diagnosed(call("cosh", self=drawn(3, 4)), first.pattern))


@pytest.mark.parametrize("same_model", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_earlier_calls_that_do_not_matter_are_not_shown_and_make_no_second_finding(checker, same_model):
    later = replace(FLIPS[0], earlier=(FLIPS[0],), same_model=same_model)
    (finding,) = triaged(checker, [later, call("fliplr", self=drawn(9, 9))]).findings
    assert (finding.cases, finding.program.elements, finding.program.earlier) == (2, 15, ())


@pytest.mark.slow
def test_an_earlier_call_that_matters_is_kept(checker):
    once = call("erfc", self=drawn(7))
    (finding,) = triaged(checker, [replace(once, earlier=(once,))]).findings
    assert finding.program.earlier


def test_only_a_fault_of_rounding_has_half_precision_as_its_weakness(checker):
    rounds, doubles = (triaged(checker, [each]).findings[0].part for each in SUMS)
    assert (rounds.weakness, doubles.weakness) == ("aten.nansum: half precision", "")


def test_an_error_in_triage_is_noted_and_the_case_still_waits(checker, monkeypatch):
    monkeypatch.setattr("opvet._diagnose.pipeline.triage", lambda *_: 1 / 0)
    finding_set = triaged(checker, FLIPS[:1])
    (finding,) = finding_set.findings
    assert "ZeroDivisionError" in finding.notes[0] and finding.part is None and finding_set.pending == 1


def test_a_small_case_and_an_exception_come_before_a_variant_and_a_large_case(checker):
    finding_set = triaged(
        checker, [call("sin", self=drawn(300_000)), *OUTS[:2], call("atan", self=drawn(11))]
    )
    threw = Outcome(Verdict.CRASH, "no", Symptom.THREW)
    finding_set.add(call("neg", self=drawn(20)), threw)
    first = next(case for case in finding_set._waiting if case.seen.program is OUTS[0]).seen
    finding_set.refile(OUTS[0], replace(first, id="sinh-0", trigger=Trigger.of(OUTS[0])))
    order = [case.seen.program.ops[0] for case in iter(finding_set.take, None)]
    assert order == ["aten.neg", "aten.atan", "aten.sin", "aten.cosh"]


@pytest.mark.slow
def test_the_cases_pass_without_the_plants():
    with Checker(Worker(BackendSpec.parse("torch:cpu"))) as stock:
        cases = (*FLIPS, SHORT_FLIP, *CASTS, *IN_PLACE, *OUTS, *SUMS)
        assert not any(stock.check(each).verdict.faulty for each in cases)


@pytest.mark.slow
def test_one_diagnosis_of_a_shared_kernel_settles_its_composites_and_gradients(checker):
    finding_set = triaged(checker, [*FLIPS, differentiated(call("cumsum", self=drawn(3, 5), dim=1))])
    diagnose_next(finding_set, checker, 600)
    (finding,) = finding_set.findings
    assert (finding.program.ops, finding.cases, finding_set.pending) == (("aten.flip",), 4, 0)
    assert also_in([finding]) == ("aten.cumsum", "aten.fliplr", "aten.flipud", "aten.rot90")


@pytest.mark.slow
def test_an_operator_takes_over_conditions_only_if_its_smallest_case_is_the_same(checker):
    finding_set = triaged(checker, [call("sin", self=drawn(50))])
    diagnose_next(finding_set, checker, 600)
    triaged(checker, [call("erf", self=drawn(60)), call("atan", self=drawn(60))], finding_set)
    while finding_set.pending:
        diagnose_next(finding_set, checker, 600)
    assert operators(finding_set) == [["atan"], ["erf", "sin"]]
    erf, atan = (next(x for x in finding_set.findings if x.id.startswith(op)) for op in ("erf", "atan"))
    assert ">= 21" in str(erf.trigger) and "Its conditions are those of sin" in erf.notes[0]
    assert ">= 11" in str(atan.trigger)


def test_triage_keeps_to_its_share_until_the_end_is_near():
    budget = Budget(Pace.BETWEEN_CHECKS, 0, 100)
    budget.charge_triage(15)
    assert [budget.has_time_for_triage(now, pressing=True) for now in (50, 86)] == [False, True]
    assert not budget.has_time_for_triage(86, pressing=False)


def test_a_write_that_is_put_off_is_made_up_for(monkeypatch):
    clock, writes = [0.0], []
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    def write():
        writes.append(clock[0])
        clock[0] += 2

    paced = Paced(write)
    paced()
    paced()
    clock[0] = 100
    paced.catch_up()
    clock[0] = 1000
    paced.catch_up()
    assert writes == [0, 100]
