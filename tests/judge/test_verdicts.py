"""The judge on results made by hand: allowed ones pass, and faulty ones do not."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from judging import FLOATS, judged, normal, verdict

from opvet._dialects import Noise, Precision, aten
from opvet._dialects.aten.arrays import to_numpy
from opvet._dialects.aten.record import record
from opvet._errors import InvalidProgram
from opvet._judge import Symptom, Verdict


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("terms", [7, 4099])
@pytest.mark.parametrize("data", [lambda x: x, torch.sign], ids=["ordinary", "signs"])
def test_another_order_of_summation_is_ok(dtype, terms, data):
    inputs = data(normal(9, terms, dtype=dtype)), data(normal(terms, 11, dtype=dtype))
    assert (
        verdict(torch.mm, inputs, lambda a, b: (a.flip(1).float() @ b.flip(0).float()).to(dtype))
        is Verdict.OK
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("terms", [7, 4099])
def test_one_dropped_term_is_wrong_on_exact_data(dtype, terms):
    inputs = normal(9, terms, dtype=dtype).sign(), normal(terms, 11, dtype=dtype).sign()
    assert verdict(torch.mm, inputs, lambda a, b: a[:, :-1] @ b[:-1]) is Verdict.WRONG


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "function", [torch.exp, F.gelu, lambda x: x.softmax(-1), lambda x: F.layer_norm(x, [33])]
)
def test_stock_kernels_are_ok_and_one_misplaced_element_is_wrong(dtype, function):
    def misplaced(x):
        result = function(x)
        result.view(-1)[result.argmax()] = result.min()
        return result

    inputs = (normal(5, 33, dtype=dtype),)
    assert verdict(function, inputs, function) is Verdict.OK
    assert verdict(function, inputs, misplaced) is Verdict.WRONG


def test_an_error_grows_from_ok_through_imprecise_to_wrong():
    def off_by(ulps):
        return verdict(
            torch.exp, (normal(200).clamp(-1, 1),), lambda x: (x.double().exp() * (1 + ulps * 2**-23)).float()
        )

    assert [off_by(2), off_by(40), off_by(4000)] == [Verdict.OK, Verdict.IMPRECISE, Verdict.WRONG]


def test_a_stated_precision_is_judged_by_that_precision():
    def through_half(a, b):
        return a.half().float() @ b.half().float()

    inputs = normal(8, 32), normal(32, 8)
    assert verdict(torch.mm, inputs, through_half) is Verdict.WRONG
    assert verdict(torch.mm, inputs, through_half, Precision(matrix={"float32": "tfloat32"})) is Verdict.OK


def test_exact_operators_get_no_room():
    halves = (torch.tensor([0.5, 1.5, 2.5]),)
    assert verdict(torch.round, halves, lambda x: (x + 0.5).floor()) is Verdict.WRONG
    assert verdict(lambda x: x.flip(0), halves, lambda x: x.flip(0).nextafter(x * 9)) is Verdict.WRONG


def test_a_comparison_is_made_in_the_operands_own_dtype():
    inputs = (torch.tensor([0.1, 0.2], dtype=torch.float16),)
    assert verdict(lambda x: x == 0.1, inputs, lambda x: torch.tensor([True, False])) is Verdict.OK


def test_a_quantiser_may_tip_either_way_at_an_edge_and_nowhere_else():
    def quantise(x):
        return (x * 1.1 * 10).to(torch.int32).float()

    edges = (torch.arange(1, 2001) / 11,)
    assert verdict(quantise, edges, lambda x: (x * 11).to(torch.int32).float()) is Verdict.OK
    assert verdict(quantise, (edges[0] + 0.06,), lambda x: (x * 11).round()) is Verdict.WRONG


def test_only_out_of_range_casts_are_open():
    def saturating(x):
        return x.clamp(-128, 127).to(torch.int8)

    def cast(x):
        return x.to(torch.int8)

    assert verdict(cast, (torch.tensor([300.0, 5.0]),), saturating) is Verdict.UNDECIDED
    assert verdict(cast, (torch.tensor([300.0, -5.0]),), lambda x: saturating(x).abs()) is Verdict.WRONG
    assert verdict(cast, (torch.tensor([300, 5]),), saturating) is Verdict.WRONG


def test_ties_are_free_unless_the_sort_is_stable():
    inputs = (torch.tensor([2.0, 1.0, 2.0]),)

    def giving(*indices):
        return lambda x: (x.sort().values, torch.tensor(indices))

    assert not verdict(torch.sort, inputs, giving(1, 2, 0)).faulty
    assert verdict(torch.sort, inputs, giving(1, 2, 2)) is Verdict.WRONG
    assert verdict(torch.sort, inputs, giving(0, 1, 2)) is Verdict.WRONG
    assert verdict(lambda x: x.sort(stable=True), inputs, giving(1, 2, 0)) is Verdict.WRONG


def test_a_case_that_zeros_would_pass_is_undecided():
    def cancelling(x):
        return (x + 1e9) - 1e9 + x * 1e-3

    assert verdict(cancelling, (normal(16),), lambda x: x * 1.1e-3) is Verdict.UNDECIDED


def test_a_second_implementation_that_sides_with_the_backend_leaves_it_undecided():
    inputs = (normal(4),)
    shifted = {"exp": to_numpy(inputs[0].exp() + 1)}
    assert verdict(torch.exp, inputs, lambda x: x.exp() + 1, witness=lambda: shifted) is Verdict.UNDECIDED


def test_nan_for_a_number_and_a_number_for_nan_are_wrong():
    assert verdict(torch.exp, (normal(4),), lambda x: x * np.nan) is Verdict.WRONG
    assert verdict(torch.exp, (normal(4) * np.nan,), torch.zeros_like) is Verdict.WRONG


def test_shape_and_dtype_are_judged():
    assert judged(torch.exp, (normal(4),), lambda x: x.exp()[None]).symptom is Symptom.SHAPE
    assert judged(torch.exp, (normal(4),), lambda x: x.exp().double()).symptom is Symptom.DTYPE


def test_a_naive_sum_of_equal_terms_is_not_wrong_but_zero_is():
    inputs = (torch.full((200_000,), 0.1),)
    naive = torch.tensor(np.cumsum(inputs[0].numpy(), dtype=np.float32)[-1])
    assert verdict(torch.sum, inputs, lambda x: naive) is not Verdict.WRONG
    assert verdict(torch.sum, inputs, lambda x: naive * 0) is Verdict.WRONG


def test_the_norm_of_one_value_may_round_its_folded_mean_and_no_more():
    def norm(x, weight):
        return F.group_norm(x, 3, weight)

    inputs = normal(2, 3) * 3, normal(3)
    assert not verdict(norm, inputs, norm).faulty
    assert verdict(norm, inputs, lambda x, weight: x * weight) is Verdict.WRONG


def test_the_mean_of_two_neighbouring_values_may_be_rounded():
    def rounding(x):
        centred = x.float() - x.mean(-1, keepdim=True).float()
        return (centred / (x.float().var(-1, correction=0, keepdim=True) + 1e-5).sqrt()).bfloat16()

    inputs = (torch.tensor([[[2.0, 2.015625], [-1.0, 1.0]]]).bfloat16(),)
    assert not verdict(F.instance_norm, inputs, rounding).faulty
    assert verdict(F.instance_norm, inputs, lambda x: -rounding(x)) is Verdict.WRONG


def test_a_half_gradient_may_overflow_where_its_formula_does_and_nowhere_else():
    def gradient(top, bottom):
        bottom = bottom.detach().requires_grad_()
        result = torch.addcdiv(top, top, bottom, value=0.25)
        return torch.autograd.grad(result, bottom, torch.ones_like(result))[0]

    inputs = torch.tensor([0.001, 1.0]).half(), torch.tensor([0.0001, 2.0]).half()
    assert gradient(*inputs)[0].isinf()
    assert verdict(gradient, inputs, gradient) is Verdict.UNDECIDED
    assert verdict(gradient, inputs, lambda *args: gradient(*args) * np.inf) is Verdict.WRONG


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_scatter_may_round_after_each_term_only_where_the_backend_says_so(dtype):
    def scatter(into, index, terms):
        return into.scatter_add(0, index, terms)

    def term_by_term(into, index, terms):
        total = into.clone()
        for place, term in zip(index, terms, strict=True):
            total[place] += term
        return total

    def last_term_alone(into, index, terms):
        return into.index_put((index,), into[index] + terms)

    atomic, into = Precision(adds_in_place=True), torch.ones(20, dtype=dtype)
    mixed = into, torch.arange(3000) % 20, normal(3000, dtype=dtype)
    assert verdict(scatter, mixed, term_by_term, atomic) is Verdict.OK
    assert verdict(scatter, mixed, term_by_term) is not Verdict.OK
    assert verdict(scatter, mixed, last_term_alone, atomic) is Verdict.WRONG
    stalling = into, torch.zeros(3000).long(), torch.ones(3000, dtype=dtype)
    assert verdict(scatter, stalling, term_by_term, atomic) is Verdict.UNDECIDED


def test_a_count_of_zero_that_a_kernel_would_divide_by_is_refused():
    x, packed, square = normal(1, 2, 4), normal(12, 4), normal(4, 4)
    weights = (packed, normal(12), square, normal(4))
    call = torch.ops.aten._native_multi_head_attention
    program = record(lambda x, *rest: call(x, x, x, 4, 2, *rest)[0], (x, *weights)).program
    (node,) = program.nodes
    with pytest.raises(InvalidProgram, match="num_head must be above 0"):
        aten.evaluate(replace(program, nodes=(replace(node, args={**node.args, "num_head": 0}),)))


def test_an_arc_cosine_may_be_as_coarse_as_a_shaders_only_where_the_backend_says_so():
    x, shader = (torch.linspace(-0.9, 0.9, 50),), Precision(coarse_trigonometry=True)
    assert verdict(torch.acos, x, lambda x: x.acos() + 2e-4, shader) is Verdict.OK
    assert verdict(torch.acos, x, lambda x: x.acos() + 2e-4) is Verdict.WRONG
    assert verdict(torch.acos, x, lambda x: x.acos() + 2e-2, shader) is Verdict.WRONG
    assert verdict(torch.exp, x, lambda x: x.exp() + 2e-4, shader) is Verdict.WRONG


def test_a_few_sums_may_climb_before_they_cancel_but_not_all_may_lose_as_much():
    left, right = normal(1, 4096).abs(), normal(4096, 2048)
    right[:, :16] = right[:, :16].abs()
    right[2048:, :16] *= -(left[:, :2048] @ right[:2048, :16]) / (left[:, 2048:] @ right[2048:, :16])

    def in_order(a, b):
        return torch.from_numpy(np.cumsum((a.T * b).numpy(), 0)[-1:])

    assert verdict(torch.mm, (left, right), in_order) is Verdict.OK
    loss = (in_order(left, right) - left.double() @ right.double()).abs().max().item()
    assert verdict(torch.mm, (left, right), lambda a, b: a @ b + loss) is Verdict.IMPRECISE
    one_column = torch.eye(1, 2048) * loss * 30
    assert verdict(torch.mm, (left, right), lambda a, b: a @ b + one_column) is not Verdict.OK


def test_a_weight_norm_sums_over_all_axes_but_one_and_needs_a_gain_for_each():
    def in_order(v, g):
        squares = np.cumsum((v * v).reshape(-1, 8).numpy(), 0)[-1]
        return v * g / torch.from_numpy(squares).sqrt()

    inputs = normal(300, 300, 8), normal(1, 1, 8)
    assert verdict(lambda v, g: torch._weight_norm(v, g, 2), inputs, in_order) is Verdict.OK
    program = record(lambda v, g: torch._weight_norm(v, g, 2), inputs).program
    short = replace(program.inputs["x1"], shape=(1, 1, 1), data=np.ones((1, 1, 1), np.float32))
    with pytest.raises(InvalidProgram, match="shape of v's norms"):  # the kernel would write past its end
        aten.evaluate(replace(program, inputs={**program.inputs, "x1": short}))


def test_noise_on_a_large_matrix_takes_no_memory_and_differs_along_both_axes():
    factors = Noise(0, 1, Precision()).factors((50_000, 2048), 2.0**-24)
    assert not factors.flags.c_contiguous
    assert len(set(factors[7])) > 2000 and len(set(factors[:, 7])) > 49_000


@pytest.mark.parametrize("scale", [torch._foreach_mul, torch._foreach_div])
@pytest.mark.parametrize("by", [0.75, 2, [0.75, -2]])
def test_a_list_that_is_scaled_wrongly_is_wrong(scale, by):
    def scaled(x, y):
        return scale([x, y], by)

    inputs = [normal(5), normal(2, 3)]
    assert verdict(scaled, inputs, scaled) is Verdict.OK
    assert verdict(scaled, inputs, lambda x, y: scaled(x, 1.01 * y)) is Verdict.WRONG
