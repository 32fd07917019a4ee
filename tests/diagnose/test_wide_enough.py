"""Triggers take in the failing cases that no probe was: other views, other values, other dtypes."""

from dataclasses import replace

import numpy as np
import planted
import pytest

from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._diagnose.cached_checker import CachedChecker, StageOver
from opvet._diagnose.explain import explain
from opvet._diagnose.induction import Induction
from opvet._diagnose.observation import Observation, all_facts
from opvet._program import Layout, Node, Program, Ref, Tensor

FAULTS = """
import torch
from planted.kernels import plant

def long_strides(x):
    return [stride for stride, extent in zip(x.stride(), x.shape) if extent > 1 and stride]

@plant("triu", when=lambda c: c.x.ndim > 1 and c.x.stride(-2) != c.x.shape[-1])
def row_length_from_stride(c):
    return c.run() + 1

@plant("silu", when=lambda c: long_strides(c.x) != sorted(long_strides(c.x), reverse=True))
def permuted(c):
    return c.run() + 1

@plant("hypot", when=lambda c: c.x.dtype == c.other.dtype == torch.half)
def product_overflows(c):
    return c.run() + (c.x * c.other).abs().gt(2000) * 1000

@plant("softplus", when=lambda c: c.x.dtype == torch.half or c.x.dtype == torch.float32)
def overflows_at_its_limit(c):
    return c.run().masked_fill_(c.x > torch.finfo(c.x.dtype).max / 6, torch.inf)

@plant("adaptive_max_pool2d")
def starts_at_zero(c):
    values, indices = c.run()
    return values.clamp(min=0), indices

@plant("cumsum", when=lambda c: c.x.numel() > 300 and c.x.dtype in (torch.half, torch.bfloat16))
def long_half(c):
    return c.run() + 1000

@plant("leaky_relu", when=lambda c: c.negative_slope > 1)
def steep(c):
    return c.run() + 1

@plant("cumprod", when=lambda c: c.x.ndim and c.x.shape[c.dim] > 1 and c.x.stride(c.dim) != 1)
def axis_stride(c):
    return c.run() * 0

for fault in (row_length_from_stride, permuted, product_overflows, overflows_at_its_limit, starts_at_zero):
    fault.install()
for fault in (long_half, steep, axis_stride):
    fault.install()
"""


@pytest.fixture(scope="module")
def checker(tmp_path_factory):
    path = tmp_path_factory.mktemp("plants") / "faults.py"
    path.write_text(planted.source() + FAULTS)
    with Checker(Worker(BackendSpec.parse("torch:cpu", preloads=[path]))) as checker:
        yield checker


def call(op, outputs=("y",), **args):
    inputs = {key: arg for key, arg in args.items() if isinstance(arg, Tensor)}
    node = Node(f"aten.{op}", {key: Ref(key) if key in inputs else arg for key, arg in args.items()}, outputs)
    return Program("aten", inputs, (node,), outputs[:1])


def of(values, dtype="float32", **layout):
    return replace(Tensor.of(np.array(values, dtype)), layout=Layout(**layout))


def ones(*shape, dtype="float32", **layout):
    return of(np.ones(shape), dtype, **layout)


def trigger_of(checker, smallest, *failing, first=None):
    """The trigger of a smallest case. It must take in these cases, which fail too."""
    trigger = explain(CachedChecker(checker, steady=True), smallest, checker.check(smallest), first).trigger
    for program in failing:
        assert checker.check(program).verdict.faulty
        assert trigger.matches(program), trigger
    return trigger


@pytest.mark.slow
def test_a_stride_on_an_axis_of_one_element_gives_no_list_of_denials(checker):
    views = ones(3, 4, order=(1, 0), offset=3), ones(1, 4, order=(1, 0)), ones(3, 4, gaps=(2, 0), offset=1)
    smallest, *others = (call("triu", self=x) for x in (ones(2, 2, order=(1, 0)), *views))
    trigger = trigger_of(checker, smallest, *others)
    assert str(trigger) == "self has other strides than a new tensor"


@pytest.mark.slow
def test_any_order_of_axes_is_one_condition(checker):
    orders = (0, 2, 3, 1), (0, 2, 1, 3), (3, 2, 1, 0)
    others = (call("silu", self=ones(2, 3, 4, 5, order=order, offset=2)) for order in orders)
    trigger = trigger_of(checker, call("silu", self=ones(1, 2, 2, 1, order=orders[0])), *others)
    assert str(trigger) == "self has its axes in another order"


@pytest.mark.slow
def test_no_operand_is_bounded_if_a_product_matters(checker):
    pairs = (40, 60), (2, 1500), (1500, 2)
    cases = (call("hypot", self=of([x], "float16"), other=of([y], "float16")) for x, y in pairs)
    assert "dtype == float16" in str(trigger_of(checker, *cases))


@pytest.mark.slow
def test_each_dtype_is_tried_at_its_own_limit(checker):
    values = of([1e38]), of([6e4], "float16")
    trigger_of(checker, *(call("softplus", self=x) for x in values))


@pytest.mark.slow
def test_a_negative_window_is_not_taken_for_a_negative_row(checker):
    def pool(values, size):
        return call("adaptive_max_pool2d", ("y", "places"), self=of([values]), output_size=size)

    first, mixed = pool(-np.ones((4, 4)), (2, 2)), pool([[-1, -2, 3, 4]], (1, 2))
    assert "negative" in str(trigger_of(checker, pool([[-1]], (1, 1)), mixed, first=first))


@pytest.mark.slow
def test_a_bound_on_a_float_attribute_lies_next_to_the_value_that_passes(checker):
    trigger_of(checker, *(call("leaky_relu", self=ones(1), negative_slope=slope) for slope in (2.0, 1.01)))


@pytest.mark.slow
def test_a_stride_along_the_axis_is_not_taken_for_an_outer_axis(checker):
    smallest, last = (
        call("cumprod", self=ones(2, 2), dim=0),
        call("cumprod", self=ones(3, 4, order=(1, 0)), dim=1),
    )
    assert str(trigger_of(checker, smallest, last)) == "self is strided along the axis of the call"


def test_a_trigger_that_is_cut_short_early_is_loose_and_leaves_out_only_what_passed(checker):
    class Hurried(CachedChecker):
        def once(self, program):
            if program.inputs["self"].dtype == "bfloat16":
                raise StageOver
            return super().once(program)

    def rows(length, dtype):
        return call("cumsum", self=ones(length, dtype=dtype), dim=0)

    smallest = rows(301, "float16")
    found = explain(Hurried(checker, steady=True), smallest, checker.check(smallest))
    assert str(found.trigger) == "self.dtype != float32"
    assert found.trigger.loose and found.is_guess
    assert "first guess" in found.notes[0]
    assert checker.check(rows(400, "bfloat16")).verdict.faulty
    assert not checker.check(rows(400, "float32")).verdict.faulty


def test_induction_by_steps_gives_what_it_gives_at_once():
    def sample(length, failed):
        return Observation(call("neg", self=ones(length)), failed)

    samples = [sample(length, length > 8) for length in (20, 1, 9, 8, 33, 7)]
    stepwise = Induction(all_facts(samples[0]))
    for some in (samples[:2], samples[:3], samples, [samples[0], *samples[3:]]):
        assert stepwise.induce(some) == Induction(all_facts(samples[0])).induce(some)
    assert list(map(str, stepwise.induce(samples)[0])) == ["self.shape[-1] >= 9"]
