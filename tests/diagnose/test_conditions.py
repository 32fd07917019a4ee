"""Triggers of faults unlike the founding ones: they claim what is so, and cover the user's call."""

import numpy as np
import planted
import pytest
from diagnosing import diagnose_next

from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._diagnose.finding_set import FindingSet
from opvet._diagnose.gradients import differentiated
from opvet._diagnose.grouping import also_in
from opvet._program import Layout, Node, Program, Recipe, Ref, Tensor

FAULTS = """
import torch
from planted.kernels import plant

@plant("native_layer_norm", when=lambda c: c.x.shape[-1] > 64 and c.x.shape[-1] % 32)
def tail(c):
    result, *rest = c.run()
    result[..., c.x.shape[-1] // 32 * 32 :] = 7
    return result, *rest

@plant("bmm", when=lambda c: c.x.shape[0] > 1 and not c.mat2.is_contiguous())
def strides(c):
    return c.run(mat2=c.mat2.mT.reshape(c.mat2.shape))

@plant("maximum", when=lambda c: c.x.is_floating_point() or c.other.is_floating_point())
def nan(c):
    return torch.fmax(c.x, c.other)

@plant("index_add", when=lambda c: c.index.unique().numel() < c.index.numel())
def repeats(c):
    c.run()
    return c.x.index_copy(c.dim, c.index.long(), c.x.index_select(c.dim, c.index) + c.alpha * c.source)

@plant("adaptive_max_pool3d_backward", when=lambda c: not c.self.is_contiguous())
def scattered(c):
    return c.run().contiguous().as_strided(c.self.shape, c.self.stride())

@plant("tril", when=lambda c: c.x.ndim > 1 and c.x.shape[-1] == c.x.shape[-2])
def square(c):
    return c.run() + 1

@plant("triu", when=lambda c: c.x.shape[-1] not in (1, 63, 66) and c.x.shape[-1] % 7 != 3)
def erratic(c):
    return c.run() + 1

@plant("sort.stable", when=lambda c: c.x.shape[c.dim] > 40)
def long_axis(c):
    values, indices = c.run()
    return values + 1, indices

@plant("minimum")
def inner(c):
    return c.run() - 1

@plant("native_group_norm", when=lambda c: c.HxW == 1)
def one_pixel(c):
    result, *rest = c.run()
    return result + 1, *rest

@plant("cumsum", when=lambda c: c.x.ndim and c.x.shape[-1] > 1 and min(c.x.stride()) > 1)
def steps(c):
    return c.run() + 1

@plant("baddbmm", when=lambda c: c.batch2.shape[0] > 1 and c.batch2.stride(0) == 0)
def shared_batch(c):
    return c.run() + 1

@plant("embedding_dense_backward", when=lambda c: c.padding_idx >= 0)
def padding_row(c):
    return c.run(padding_idx=-1)

for fault in (one_pixel, steps, shared_batch, padding_row):
    fault.install()
for fault in (tail, strides, nan, repeats, scattered, square, erratic, long_axis, inner):
    fault.install()
"""


@pytest.fixture(scope="module")
def checker(tmp_path_factory):
    path = tmp_path_factory.mktemp("plants") / "faults.py"
    path.write_text(planted.source("conv_unequal_padding", "depthwise_bias_alone") + FAULTS)
    with Checker(Worker(BackendSpec.parse("torch:cpu", preloads=[path]))) as checker:
        yield checker


def user(*shape, **fields):
    return Tensor(
        shape, "float32", Recipe("normal", sum(shape)).build(shape, "float32"), private=True, **fields
    )


def call(op, outputs=("y",), **args):
    inputs = {key: arg for key, arg in args.items() if isinstance(arg, Tensor)}
    node = Node(f"aten.{op}", {key: Ref(key) if key in inputs else arg for key, arg in args.items()}, outputs)
    return Program("aten", inputs, (node,), outputs[:1])


def only_finding(checker, program):
    outcome, finding_set = checker.check(program), FindingSet()
    assert outcome.verdict.faulty
    finding_set.add(program, outcome, ["layer"])
    while finding_set.pending:
        diagnose_next(finding_set, checker, 600)
    (finding,) = finding_set.findings
    assert finding.nodes == ("layer",)
    assert finding.trigger.matches(program)
    return finding


CASES = {
    "normalized_shape % 32 != 0 and input.shape[-1] >= 65": call(
        "layer_norm", input=user(2, 5, 72), normalized_shape=(72,), weight=user(72)
    ),
    "batch >= 2 and other is not contiguous": call(
        "matmul", self=user(2, 5, 8), other=user(2, 8, 5, layout=Layout.transposed(3))
    ),
    "an operand holds NaN": call("maximum", self=user(2), other=Tensor.of(np.float32([1, np.nan]))),
    "self.shape[-1] == self.shape[-2]": call("tril", self=user(2, 6, 6)),
    "axis_length >= 41": call("sort", ("y", "places"), self=user(2, 50)),
    "index holds ties": call("index_add", self=user(4), dim=0, index=Tensor.of([1, 1, 3]), source=user(3)),
}


@pytest.mark.parametrize("trigger", CASES)
def test_a_trigger_holds_the_true_conditions_and_no_others(checker, trigger):
    assert str(only_finding(checker, CASES[trigger]).trigger) == trigger


BEYOND_THE_SMALLEST = {
    "input.shape[2:].numel() == 1": call("group_norm", input=user(2, 6, 1, 1), num_groups=2),
    "self is strided along its last axis and self is sliced with a step": call(
        "cumsum", self=user(3, 4, layout=Layout(gaps=(0, 1))), dim=1
    ),
    "batch2 is expanded along axis -3": call(
        "baddbmm", self=user(1), batch1=user(2, 3, 4), batch2=user(2, 4, 5, layout=Layout(broadcast=(0,)))
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("trigger", BEYOND_THE_SMALLEST)
def test_a_trigger_is_true_along_axes_that_shrinking_took_away(checker, trigger):
    assert str(only_finding(checker, BEYOND_THE_SMALLEST[trigger]).trigger) == trigger


@pytest.mark.slow
def test_an_index_that_is_out_of_range_sets_no_limit(checker):
    lookup = call("embedding", weight=user(3, 2), indices=Tensor.of([0, 1]), padding_idx=1)
    trigger = only_finding(checker, differentiated(lookup)).trigger
    assert str(trigger) == "aten.embedding [padding_idx is among the indices] -> backward"


@pytest.mark.slow
def test_no_trigger_lists_the_extents_that_happened_to_pass(checker):
    trigger = only_finding(checker, call("triu", self=user(4, 12))).trigger
    assert "not in" not in str(trigger)
    failing = [extent for extent in range(2, 60) if extent % 7 != 3]
    assert all(trigger.matches(call("triu", self=user(5, extent))) for extent in failing)


@pytest.mark.slow
def test_a_backward_fault_is_told_by_its_forward_call(checker):
    volume = user(1, 3, 4, 4, 4, layout=Layout.channels_last(5))
    forward = call("adaptive_max_pool3d", ("y", "places"), self=volume, output_size=(2, 2, 2))
    trigger = only_finding(checker, differentiated(forward)).trigger
    assert "grad_outputs" not in str(trigger)


def test_a_fault_that_only_shrinking_meets_is_no_finding_of_the_model(checker):
    layer = call("conv2d", input=user(1, 8, 9, 9), weight=user(8, 1, 3, 3), padding=(1, 2), groups=8)
    assert "padding is unequal per axis" in str(only_finding(checker, layer).trigger)


@pytest.mark.slow
def test_a_composite_is_reported_as_the_kernel_that_fails_inside_it(checker):
    rows = user(2, 2)
    composite = call("triplet_margin_loss", anchor=rows, positive=user(1, 2), negative=rows, swap=True)
    finding_set = FindingSet()
    finding_set.add(composite, checker.check(composite))
    diagnose_next(finding_set, checker, 600)
    (finding,) = finding_set.findings
    assert (finding.program.ops, also_in([finding])) == (("aten.minimum",), ("aten.triplet_margin_loss",))
