"""Faults that show in many operators, and that a sweep still reports once."""

from dataclasses import replace

import numpy as np
import planted
import pytest
from diagnosing import diagnose_next
from dialects.onnx.graphs import one

from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._diagnose.causes import CUT_TO_32_BITS, shown_cause
from opvet._diagnose.finding_set import FindingSet
from opvet._diagnose.grouping import also_in, groups
from opvet._diagnose.links import same_fault
from opvet._diagnose.patterns.arithmetic import PAIRS_SATURATE
from opvet._dialects import Precision, dialect
from opvet._judge import judge

WIDE = np.array([[5, 3 << 32]])
SPOILT = [one("Neg", 18, WIDE), one("Transpose", 18, WIDE), one("Add", 18, np.array([1]), WIDE)]
LOSES_NAN = """
import numpy as np, onnxruntime
run = onnxruntime.InferenceSession.run

def spoilt(y):
    if y.dtype == np.float32:
        y = np.where(np.isnan(y) & (y.size < 4), -1, np.where(np.isinf(y), 5, y))
    return np.where(np.isnan(y), 0, y) if y.dtype == np.float64 and y.size >= 8 else y

onnxruntime.InferenceSession.run = lambda *args: list(map(spoilt, run(*args)))
"""


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    plants = planted.preload(tmp_path_factory.mktemp("plants"), "ort_int64_in_32_bits", "ort_pairs_saturate")
    with Checker(Worker(BackendSpec.parse("onnxruntime", preloads=[plants]))) as checker:
        yield checker


def diagnose(checker, programs, nodes=lambda program: ()):
    finding_set = FindingSet()
    for program in programs:
        outcome = checker.check(program)
        assert outcome.verdict.faulty
        finding_set.add(program, outcome, nodes(program))
    while finding_set.pending:
        diagnose_next(finding_set, checker, 600)
    return finding_set.findings


def test_an_operand_that_cannot_be_copied_is_one_finding(faulty):
    (finding,) = diagnose(faulty, SPOILT)
    assert (list(finding.program.ops), finding.cases) == (["Identity"], 3)
    assert also_in([finding]) == ("Add", "Neg", "Transpose")
    with Checker(Worker(BackendSpec("onnxruntime"))) as stock:
        assert not any(stock.check(program).verdict.faulty for program in SPOILT)


def test_in_a_model_each_such_node_keeps_its_own_case(faulty):
    findings = diagnose(faulty, SPOILT[:2], nodes=lambda program: program.ops)
    assert sorted(op for finding in findings for op in finding.program.ops) == ["Neg", "Transpose"]
    assert len(groups(findings)) == 1


@pytest.mark.slow
def test_saturating_pairs_are_named_and_are_one_fault_in_any_operator(faulty):
    product = one("MatMulInteger", 18, np.full((3, 6), 200, np.uint8), np.full((6, 2), 100, np.int8))
    (finding,) = diagnose(faulty, [product])
    assert finding.pattern == PAIRS_SATURATE
    convolution = one("ConvInteger", 18, np.ones((1, 2, 1), np.uint8), np.ones((1, 2, 1), np.int8))
    other = replace(finding, id="other", program=convolution, trigger=None)
    assert same_fault(finding, other)
    assert not same_fault(finding, replace(other, cause=""))


@pytest.mark.slow
def test_a_kernel_that_loses_nan_on_two_paths_has_one_finding_and_its_other_fault_another(tmp_path):
    (tmp_path / "faulty.py").write_text(LOSES_NAN)
    short, long = (one("Neg", 18, np.float32([np.nan] * extent)) for extent in (1, 16))
    wide = one("Neg", 18, np.float64([np.nan] * 16))
    programs = [short, wide, one("Neg", 18, np.float32([np.inf]))]
    with Checker(Worker(BackendSpec.parse("onnxruntime", preloads=[tmp_path / "faulty.py"]))) as checker:
        assert not checker.check(long).verdict.faulty
        found = groups(diagnose(checker, programs))
    kinds = sorted([each.weakness.partition(": ")[2] for each in group] for group in found)
    assert kinds == [["NaN is lost"] * 2, ["an infinity is lost"]]


@pytest.mark.parametrize(
    ("op", "got", "is_cut"),
    [
        ("Identity", [2**31 - 1, -(2**31), 7], True),
        ("Neg", [1 - 2**31, -(2**31), -7], True),
        ("Relu", [-(2**31), 0, 7], True),
        ("Identity", [0, 0, 7], False),
        ("Identity", [2**31 - 1, -(2**31), 8], False),
    ],
)
def test_integers_that_saturate_at_32_bits_are_cut_too(op, got, is_cut):
    """The first three are the results of OpenVINO 2025.1."""
    program = one(op, 18, np.int64([10**10, -(10**10), 7]))
    outcome = judge(program, dialect("onnx").evaluate(program), {"y": np.int64(got)}, Precision())
    assert (shown_cause(program, outcome) == CUT_TO_32_BITS) is is_cut
