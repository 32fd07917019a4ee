"""A known trigger saves time, and hides nothing."""

from opvet._cases.skipping import TriggerSkipper
from opvet._diagnose.finding import Finding
from opvet._diagnose.finding_set import FindingSet
from opvet._judge import Outcome, Symptom, Verdict
from opvet._program import Node, Program, Ref, Tensor
from opvet._program.facts import Fact
from opvet._program.trigger import Condition, Trigger

WRONG = Outcome(Verdict.WRONG, "", Symptom.VALUES)


def negation(extent):
    node = Node("aten.neg", {"self": Ref("x")}, ("y",))
    return Program("aten", {"x": Tensor((2, extent), "float32")}, (node,), ("y",))


def knowing(*conditions, outcome=WRONG):
    finding_set, program = FindingSet(), negation(7)
    finding_set.add(program, outcome)
    finding_set.refile(program, Finding("known", program, outcome, trigger=Trigger.of(program, conditions)))
    return finding_set, TriggerSkipper(finding_set)


def runs(skipping, outcome, count=80):
    chosen = []
    for _ in range(count):
        if program := skipping.instead(negation(7)):
            skipping.note(program, outcome)
            chosen.append(program.inputs["x"].shape)
    return chosen


def test_a_trigger_that_holds_is_mostly_skipped():
    finding_set, skipping = knowing()
    assert 0 < len(runs(skipping, WRONG)) < 20
    assert not finding_set.findings[0].notes


def test_a_trigger_whose_cases_pass_is_called_too_wide_and_skips_no_more():
    finding_set, skipping = knowing()
    assert len(runs(skipping, Outcome(Verdict.OK))) == 80
    (finding,) = finding_set.findings
    assert "too wide" in finding.notes[-1]
    finding_set.add(negation(9), WRONG)
    assert not finding_set.pending


def test_a_trigger_that_ends_the_process_is_never_spot_checked():
    _, skipping = knowing(outcome=Outcome(Verdict.CRASH, "", Symptom.DIED))
    assert runs(skipping, WRONG) == []


def test_a_case_within_a_remainder_is_rounded_up_to_whole_tiles():
    _, skipping = knowing(Condition(Fact("extent", "self", -1), "!=", 0, 4))
    shapes = runs(skipping, WRONG)
    assert len(shapes) == 80
    assert shapes.count((2, 8)) > 60
