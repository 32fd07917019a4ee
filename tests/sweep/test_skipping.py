"""A known trigger saves time, and hides nothing."""

from opvet._diagnose import Casebook
from opvet._finding import Finding
from opvet._judge import Outcome, Symptom, Verdict
from opvet._program import Node, Program, Ref, Tensor
from opvet._program.facts import Fact
from opvet._program.trigger import Condition, Trigger
from opvet._sweep.skipping import Skipping

WRONG = Outcome(Verdict.WRONG, "", Symptom.VALUES)


def negation(extent):
    node = Node("aten.neg", {"self": Ref("x")}, ("y",))
    return Program("aten", {"x": Tensor((2, extent), "float32")}, (node,), ("y",))


def knowing(*conditions, outcome=WRONG):
    casebook, program = Casebook(), negation(7)
    casebook.add(program, outcome)
    casebook.refile(program, Finding("known", program, outcome, trigger=Trigger.of(program, conditions)))
    return casebook, Skipping(casebook)


def runs(skipping, outcome, count=80):
    chosen = []
    for _ in range(count):
        if program := skipping.instead(negation(7)):
            skipping.note(program, outcome)
            chosen.append(program.inputs["x"].shape)
    return chosen


def test_a_trigger_that_holds_is_mostly_skipped():
    casebook, skipping = knowing()
    assert 0 < len(runs(skipping, WRONG)) < 20
    assert not casebook.findings[0].notes


def test_a_trigger_whose_cases_pass_is_called_too_wide_and_skips_no_more():
    casebook, skipping = knowing()
    assert len(runs(skipping, Outcome(Verdict.OK))) == 80
    (finding,) = casebook.findings
    assert "too wide" in finding.notes[-1]
    casebook.add(negation(9), WRONG)
    assert not casebook.pending


def test_a_trigger_that_ends_the_process_is_never_spot_checked():
    _, skipping = knowing(outcome=Outcome(Verdict.CRASH, "", Symptom.DIED))
    assert runs(skipping, WRONG) == []


def test_a_case_within_a_remainder_is_rounded_up_to_whole_tiles():
    _, skipping = knowing(Condition(Fact("extent", "self", -1), "!=", 0, 4))
    shapes = runs(skipping, WRONG)
    assert len(shapes) == 80
    assert shapes.count((2, 8)) > 60
