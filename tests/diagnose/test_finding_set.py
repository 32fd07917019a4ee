"""The quality of diagnoses: how small the case gets, and what the trigger says."""

import time
from dataclasses import replace

import numpy as np
import planted
import pytest
from diagnosing import diagnose_next

from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker, OutOfTime
from opvet._diagnose.finding_set import FindingSet
from opvet._diagnose.gradients import differentiated
from opvet._diagnose.grouping import also_in
from opvet._judge import Verdict
from opvet._program import Node, Program, Recipe, Ref, Symbol, Tensor

AWKWARD = ("sigmoid_flaky", "leaky_relu_stale_slope", "tanh_backward_unsquared", "cumsum_segfault")


def checker_with(folder, backend, *plants):
    return Checker(Worker(BackendSpec.parse(backend, preloads=[planted.preload(folder, *plants)])))


@pytest.fixture(scope="module")
def torch_cpu(tmp_path_factory):
    with checker_with(tmp_path_factory.mktemp("plants"), "torch:cpu", *planted.FOUNDING, *AWKWARD) as checker:
        yield checker


@pytest.fixture(scope="module")
def ort(tmp_path_factory):
    plants = ("ort_conv_unequal_padding", "ort_constant_input_throws")
    with checker_with(tmp_path_factory.mktemp("plants"), "onnxruntime", *plants) as checker:
        yield checker


def user(*shape, dtype="float32", recipe=None, **fields):
    """A tensor from a user's model."""
    values = (recipe or Recipe("normal", sum(shape))).build(shape, dtype)
    return Tensor(shape, dtype, values, private=True, **fields)


def call(op, variant="", **args):
    inputs = {key: arg for key, arg in args.items() if isinstance(arg, Tensor)}
    node = Node(op, {key: Ref(key) if key in inputs else arg for key, arg in args.items()}, ("y",), variant)
    if op.startswith("aten."):
        return Program("aten", inputs, (node,), ("y",))
    return Program("onnx", inputs, (node,), ("y",), {"": 18})


def filed(checker, *programs):
    finding_set = FindingSet()
    for place, program in enumerate(programs):
        outcome = next(found for _ in range(60) if (found := checker.check(program)).verdict.faulty)
        finding_set.add(program, outcome, [f"layer{place}"], checker.history)
    return finding_set


def diagnose(checker, *programs):
    finding_set = filed(checker, *programs)
    while finding_set.pending:
        diagnose_next(finding_set, checker, 600)
    for finding in finding_set.findings:
        assert finding.shrunk
        assert not any("error in opvet" in note for note in finding.notes)
        assert not any(tensor.private for tensor in finding.program.inputs.values())
    return finding_set.findings


def shapes(finding):
    return [tensor.shape for tensor in finding.program.inputs.values()]


def onnx_conv(pads, channels=3):
    return call("Conv", X=user(2, channels, 12, 12), W=user(4, channels, 3, 3, constant=True), pads=pads)


def test_a_threshold_is_found_to_the_element(torch_cpu):
    layer = call("aten.conv1d", input=user(2, 3, 6), weight=user(70_000, 3, 3), bias=user(70_000))
    (finding,) = diagnose(torch_cpu, layer)
    assert shapes(finding) == [(1, 1, 1), (65_537, 1, 1)]
    assert str(finding.trigger) == "out_channels >= 65537"
    assert finding.neighbour == "out_channels 65,537 fails; 65,536 passes"
    assert "channel 65536 is written to channel 0" in finding.pattern
    assert "aten.conv2d" in finding.trigger.operators
    assert "aten.conv2d" in also_in([finding])
    assert "aten.conv3d" not in finding.trigger.operators


@pytest.mark.slow
def test_a_case_with_two_faults_of_one_operator_gives_both(torch_cpu):
    def depthwise(kernel, padding):
        operands = {"input": user(1, 24, 14, 14), "weight": user(24, 1, kernel, kernel), "bias": user(24)}
        return call("aten.conv2d", **operands, padding=padding, groups=24)

    # Shrinking the first one's kernel walks into the second fault.
    findings = {
        str(found.trigger): found for found in diagnose(torch_cpu, depthwise(3, (1, 2)), depthwise(7, (3, 3)))
    }
    padding = findings.pop("padding is unequal per axis")
    kernel = findings.pop("depthwise and kernel not in (3, 5)")
    assert not findings
    assert (padding.nodes, kernel.nodes) == (("layer0",), ("layer1",))
    assert "first axis is used for every axis" in padding.pattern
    assert padding.switch == {"mkldnn.enabled": "False"}
    assert "bias alone" in kernel.pattern


HALVES = {"self": user(64, 96, dtype="float16"), "mat2": user(96, 32, dtype="float16")}
SMALL = {
    "cast": (
        call("aten.to", "dtype", self=user(4, 30, dtype="int8"), dtype=Symbol("dtype", "uint8")),
        "self.dtype == int8 and self holds a negative value",
        "saturated",
    ),
    "output padding": (
        call(
            "aten.conv_transpose2d",
            "input",
            input=user(2, 8, 14, 14),
            weight=user(8, 8, 3, 3),
            stride=(2, 2),
            output_padding=(1, 1),
        ),
        "output_padding >= 1",
        "shifted",
    ),
    "softmax": (
        call("aten.softmax", "int", self=user(2, 64, 12, recipe=Recipe("uniform", 0, -125, -115)), dim=-1),
        "axis_length <= 12",
        "NaN exactly where a row is all negative",
    ),
    "mixed dtypes": (
        call("aten.mul", "Tensor", self=user(32, dtype="int64"), other=user(16, 1, 1)),
        "mixed dtypes (an integer and a float operand)",
        "are read as float32",
    ),
    "out_dtype": (
        call("aten.mm", "dtype", **HALVES, out_dtype=Symbol("dtype", "float32")),
        "out_dtype == float32",
        "never written",
    ),
}


@pytest.mark.parametrize(("program", "trigger", "pattern"), SMALL.values(), ids=SMALL)
def test_a_layer_shrinks_to_a_few_elements_with_its_trigger_and_pattern(torch_cpu, program, trigger, pattern):
    (finding,) = diagnose(torch_cpu, program)
    assert finding.program.elements <= 4
    assert trigger in str(finding.trigger)
    assert finding.trigger.matches(program)
    assert pattern in finding.pattern


def test_related_operators_with_one_residue_are_one_finding(torch_cpu):
    layers = [
        call("aten.gt", "Scalar", self=user(5, 70), other=0.5),
        call("aten.le", "Tensor", self=user(9, 71), other=user(9, 71)),
    ]
    (finding,) = diagnose(torch_cpu, *layers)
    assert str(finding.trigger) == "self.shape[-1] % 4 != 0"
    assert finding.nodes == ("layer0", "layer1")
    assert finding.program.elements == 1
    assert "tail" in finding.pattern
    assert "aten.ne" not in finding.trigger.operators


def test_a_backward_fault_keeps_only_its_forward_node(torch_cpu):
    ops = ["sin", "atan"] * 6 + ["tanh"] + ["sin", "atan"] * 3
    nodes = tuple(Node(f"aten.{op}", {"self": Ref(f"v{i}")}, (f"v{i + 1}",)) for i, op in enumerate(ops))
    forward = Program("aten", {"v0": user(8, 16)}, nodes, nodes[-1].outputs)
    (finding,) = diagnose(torch_cpu, differentiated(forward))
    assert finding.program.ops == ("aten.tanh", "autograd.grad")
    assert finding.program.elements == 2


def test_a_flaky_fault_shrinks_and_has_its_rate(torch_cpu):
    (finding,) = diagnose(torch_cpu, call("aten.sigmoid", self=user(16, 40)))
    assert finding.program.elements == 1
    assert 0.1 < finding.rate < 0.6
    assert not finding.trigger.conditions


def test_a_fault_that_needs_an_earlier_call_keeps_that_call_alone(torch_cpu):
    torch_cpu.check(call("aten.leaky_relu", self=user(8, 33), negative_slope=0.3))
    torch_cpu.check(call("aten.relu", self=user(8, 33)))
    (finding,) = diagnose(torch_cpu, call("aten.leaky_relu", self=user(8, 33), negative_slope=0.1))
    (earlier,) = finding.program.earlier
    assert earlier.nodes[0].args["negative_slope"] == 0.3
    assert finding.program.elements == earlier.elements == 1
    assert str(finding.trigger) == "after an earlier call of aten.leaky_relu"


def test_a_segfault_shrinks_to_its_threshold(ort, tmp_path):
    preload = tmp_path / "segfault.py"
    preload.write_text(
        "import ctypes, onnxruntime\n"
        "run = onnxruntime.InferenceSession.run\n"
        "def faulty(self, names, feed, *rest):\n"
        "    if any(value.shape[-1] > 32 for value in feed.values()):\n"
        "        ctypes.string_at(0)\n"
        "    return run(self, names, feed, *rest)\n"
        "onnxruntime.InferenceSession.run = faulty\n"
    )
    program = call("Relu", X=user(4, 200))
    assert ort.check(program).verdict is Verdict.OK
    with Checker(Worker(BackendSpec.parse("onnxruntime", preloads=[preload]))) as checker:
        (finding,) = diagnose(checker, program)
    assert finding.verdict is Verdict.CRASH
    assert shapes(finding) == [(33,)]
    assert str(finding.trigger) == "X.shape[-1] >= 33"


def test_a_crash_on_a_constant_operand_says_so(ort):
    (finding,) = diagnose(ort, call("Conv", X=user(1, 8, 16, 16, constant=True), W=user(4, 8, 3, 3)))
    assert finding.verdict is Verdict.CRASH
    assert str(finding.trigger) == "X is a constant"
    assert finding.program.elements == 2


def test_fifty_layers_are_one_finding_whose_id_no_case_decides(ort):
    (many,) = diagnose(ort, *(onnx_conv((1, 2, 1, 2), channels) for channels in range(1, 51)))
    (other,) = diagnose(ort, onnx_conv((3, 1, 3, 1)))
    assert len(many.nodes) == many.cases == 50
    assert "pads is unequal per axis" in str(many.trigger)
    assert many.id == other.id


def test_a_diagnosed_trigger_covers_its_own_cases_and_no_others(ort):
    finding_set = filed(ort, onnx_conv((1, 2, 1, 2)))
    assert finding_set.covering(onnx_conv((2, 1, 2, 1))) is None
    diagnose_next(finding_set, ort, 600)
    (finding,) = finding_set.findings
    assert finding_set.covering(onnx_conv((2, 1, 2, 1))).id == finding.id
    assert finding_set.covering(onnx_conv((2, 2, 2, 2))) is None
    finding_set.amend(finding.id, outcome=replace(finding.outcome, verdict=Verdict.IMPRECISE))
    assert finding_set.covering(onnx_conv((2, 1, 2, 1))) is None


def test_no_case_is_lost_when_time_runs_out(ort):
    finding_set = filed(ort, onnx_conv((1, 2, 1, 2)), onnx_conv((2, 1, 2, 1)), onnx_conv((0, 1, 0, 1)))
    diagnose_next(finding_set, ort, 0)
    ort.deadline = time.monotonic() - 1
    try:
        with pytest.raises(OutOfTime):
            diagnose_next(finding_set, ort, 600)
    finally:
        ort.deadline = float("inf")
    (finding,) = finding_set.findings
    assert sorted(finding.nodes) == ["layer0", "layer1", "layer2"]
    assert (finding.shrunk, finding.trigger, finding.cases) == (False, None, 3)


def test_a_fault_takes_in_the_operators_that_it_spoils_from_inside_only_on_the_host(torch_cpu):
    compare = call("aten.gt", "Scalar", self=user(2, 7), other=0)
    solve = call("aten.linalg_inv", A=Tensor.of(np.eye(3, dtype=np.float32)))
    for on_host, waiting in ((True, 0), (False, 1)):
        finding_set = FindingSet(on_host=on_host)
        finding_set.add(compare, torch_cpu.check(compare))
        diagnose_next(finding_set, torch_cpu, 600)
        outcome = torch_cpu.check(solve)
        assert outcome.verdict is Verdict.CRASH
        finding_set.add(solve, outcome)
        assert finding_set.pending == waiting


def test_padding_by_name_gets_the_trigger_of_the_padding_that_it_stands_for(torch_cpu):
    same = call("aten.conv2d", "padding", input=user(1, 2, 6, 6), weight=user(2, 2, 1, 3), padding="same")
    (finding,) = diagnose(torch_cpu, same)
    assert str(finding.trigger) == "padding is unequal per axis"
