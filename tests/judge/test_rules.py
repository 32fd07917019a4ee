"""The judge's rules, each on a fault that breaks it and on the right result beside that."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from judging import FLOATS, judged, normal, verdict

from opvet._dialects import Precision
from opvet._judge import Verdict

ATOMIC = Precision(adds_in_place=True)


def widely(function):
    """As a fused kernel computes it: in float32, rounded once."""
    return lambda *inputs: function(*(x.float() for x in inputs)).to(inputs[0].dtype)


def fails_alone(function, inputs, faulty, precision=None):
    right = [verdict(function, inputs, each, precision) for each in (function, widely(function))]
    assert right == [Verdict.OK] * 2
    assert verdict(function, inputs, faulty, precision) is Verdict.WRONG


def rms_norm(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def test_a_mask_lends_no_room_to_the_scores_beside_it():
    mask = torch.zeros(24).masked_fill(torch.arange(24) > 5, torch.finfo(torch.float32).min)
    inputs = mask, normal(9, 32), normal(32, 24)
    fails_alone(torch.addmm, inputs, lambda mask, q, k: mask.repeat(9, 1))
    fails_alone(lambda x, mask: x / 0.7 + mask, (normal(9, 24), mask.clamp(-1e9)), torch.add)


def test_no_element_of_a_large_result_borrows_room_either():
    def scores(x, mask):
        return x * 0.3 + mask

    def one_off(x, mask):
        result = scores(x, mask)
        result[2, 1] *= 1.1
        return result

    fails_alone(scores, (normal(300, 300), torch.full((300, 300), -1e9).triu(1)), one_off)


def test_large_columns_lend_no_room_to_small_ones():
    def decode(x, score=torch.sigmoid):
        return torch.cat([x[:, :5].sigmoid() * 512, score(x[:, 5:])], 1)

    fails_alone(decode, (normal(1000, 6).half(),), lambda x: decode(x, lambda s: (-s).sigmoid()))
    fails_alone(torch.exp, (torch.linspace(-12, 25, 50),), lambda x: x.exp() * (x > 0))


def test_one_image_lends_no_room_to_another():
    def second_image_off(x, w):
        return F.conv2d(x, w) * torch.tensor([1, 1.01]).view(2, 1, 1, 1)

    images = normal(2, 3, 8, 8) * torch.tensor([1e8, 1]).view(2, 1, 1, 1)
    fails_alone(F.conv2d, (images, normal(4, 3, 3, 3)), second_image_off)


@pytest.mark.parametrize("scale", [0.7, 0.999])
def test_a_long_sum_that_is_off_by_a_share_is_wrong(scale):
    terms = torch.rand(600_000, generator=torch.Generator().manual_seed(0))
    fails_alone(torch.sum, (terms,), lambda x: x.sum() * scale)


def test_one_term_of_a_long_product_is_missed():
    fails_alone(torch.mm, (normal(8, 16384), normal(16384, 8)), lambda a, b: a[:, 1:] @ b[1:])


def test_zeros_are_wrong_however_loose_a_half_sum_is():
    def add(into, terms):
        return into.index_add(0, torch.arange(4096) % 4, terms)

    inputs = torch.zeros(4, 8).bfloat16(), normal(4096, 8).bfloat16()
    fails_alone(add, inputs, lambda into, terms: into.clone(), ATOMIC)


@pytest.mark.parametrize("scale", [0.99, 1.01, 1.05, 1.25])
def test_a_scale_in_bfloat16_shows_in_the_errors_together(scale):
    inputs = normal(16, 256).bfloat16(), normal(256).bfloat16()
    fails_alone(rms_norm, inputs, widely(lambda *args: rms_norm(*args) * scale))
    fails_alone(torch.mm, (inputs[0], inputs[0].T), widely(lambda a, b: a @ b * scale))


def test_a_bias_is_named_as_one():
    inputs = normal(16, 256).bfloat16(), normal(256).bfloat16()
    outcome = judged(rms_norm, inputs, widely(lambda *args: rms_norm(*args) * 1.01))
    assert outcome.mismatch.bias.scale == pytest.approx(0.01, abs=1e-3)
    assert "times what it should be" in outcome.reason


def test_another_norm_is_wrong_in_bfloat16():
    inputs = normal(8, 256).bfloat16(), normal(256).bfloat16()
    fails_alone(rms_norm, inputs, lambda x, weight: F.layer_norm(x, [256], weight))


def test_a_rounding_that_equal_values_share_is_no_bias():
    inputs = (torch.full((4, 300), 0.3).bfloat16(), torch.full((300,), 1.7).bfloat16())
    assert verdict(rms_norm, inputs, widely(rms_norm)) is Verdict.OK


def test_a_clamp_by_arithmetic_is_near_and_a_move_must_be_exact():
    inputs = (normal(8, 512),)
    assert (
        verdict(lambda x: x.clamp(0, 0.7), inputs, lambda x: x.relu() - (x - 0.7).relu()) is Verdict.IMPRECISE
    )
    assert verdict(lambda x: x.clamp(0, 0.7), inputs, lambda x: x.clamp(0, 0.701)) is Verdict.WRONG


def test_floor_division_of_exact_operands_has_one_answer():
    inputs = torch.tensor([560.0, 90]).bfloat16(), torch.tensor([3.0, 7]).bfloat16()
    assert verdict(torch.floor_divide, inputs, widely(torch.floor_divide)) is Verdict.OK
    assert verdict(torch.floor_divide, inputs, lambda a, b: (a / b).floor()) is Verdict.WRONG


def test_subnormals_may_be_flushed_only_where_the_backend_says_so():
    def flushing(x):
        return x * (x.abs() > 1e-38)

    inputs = (torch.tensor([1e-40, 1.0]),)
    assert verdict(torch.clone, inputs, flushing, Precision(flushes_subnormals=True)) is Verdict.OK
    assert verdict(torch.clone, inputs, flushing) is Verdict.WRONG


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_step_is_followed_through_the_nodes_behind_it(dtype):
    def network(x, first, second, convolve=F.conv2d):
        stepped = (convolve(x, first) * 50).to(torch.int32).to(x.dtype)
        return F.conv2d(stepped.relu(), second / 50)

    def mirrored(x, w):
        return F.conv2d(x.flip(1, 3).float(), w.flip(1, 3).float()).flip(3).to(x.dtype)

    inputs = (
        normal(2, 16, 40, 40, dtype=dtype),
        normal(24, 16, 3, 3, dtype=dtype),
        normal(4, 24, 3, 3, dtype=dtype),
    )
    assert not torch.equal(network(*inputs, mirrored), network(*inputs)) or dtype is not torch.float32
    assert verdict(network, inputs, lambda *args: network(*args, mirrored)) is Verdict.OK
    assert verdict(network, inputs, lambda *args: network(*args).roll(1, 3)) is Verdict.WRONG


def test_a_near_tie_lets_an_index_be_either_rival_and_nothing_between():
    def choose(x):
        return (x * 1.1).argmax(-1)

    inputs = (torch.tensor([[np.nextafter(np.float32(1), 2), 0, 0, 1]]),)
    found = [verdict(choose, inputs, lambda x, index=index: torch.tensor([index])) for index in (0, 3, 1)]
    assert found == [Verdict.OK, Verdict.OK, Verdict.WRONG]


def test_a_fused_kernel_need_not_round_what_it_hands_on():
    def residual(x, y):
        return (x * 1.3 + y).float().exp()

    inputs = normal(64, 256).bfloat16(), normal(64, 256, seed=1).bfloat16()
    assert verdict(residual, inputs, lambda x, y: residual(x.float(), y.float())) is Verdict.OK


def test_a_fused_kernel_need_not_underflow_on_the_way():
    inputs = (torch.tensor([2.0**-14, 3e-4, 2, 3, 4, 5, 6, 7]).half(),)
    assert verdict(lambda x: (x * x).sqrt(), inputs, torch.abs) is Verdict.OK


def test_a_common_offset_gives_no_room():
    x = (normal(16, 64) + 100).bfloat16()
    fails_alone(lambda x: x.softmax(-1), (x,), widely(lambda x: x.softmax(-1) * 1.06))
    fails_alone(lambda x: F.layer_norm(x, [64]), (x,), widely(lambda x: F.layer_norm(x, [64]) * 1.06))


def test_a_cast_to_float8_is_a_step_that_no_kernel_may_skip():
    def quantised(x, dtype=torch.float8_e4m3fn):
        return (x * 3).to(dtype).float() / 3

    fails_alone(quantised, (normal(16, 64),), torch.clone)
    fails_alone(quantised, (normal(16, 64),), lambda x: quantised(x, torch.float8_e5m2))


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_tie_keeps_its_rule_behind_an_exact_scale(dtype):
    ties = (torch.arange(40, dtype=dtype) / 4,)
    fails_alone(lambda x: (x * 2).round(), ties, lambda x: (x * 2 + 0.5).floor())


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_a_gelu_whose_formula_cancels_is_near_and_one_without_its_tail_is_wrong(dtype):
    x = (normal(64, 64, dtype=dtype),)
    assert verdict(F.gelu, x, lambda x: x * 0.5 * (1 + (x * 0.5**0.5).erf())) is Verdict.IMPRECISE
    fails_alone(F.gelu, x, lambda x: F.gelu(x) * (x > -3))


def test_the_correlation_of_a_constant_is_zero_over_zero_and_shows_nothing():
    assert not verdict(torch.corrcoef, (torch.full((3,), 3.4),), lambda x: torch.tensor(1.0)).faulty
    holed = (torch.tensor([1, 2, torch.nan]),)
    assert verdict(torch.corrcoef, holed, lambda x: torch.tensor(1.0)) is Verdict.WRONG


def test_the_numbers_that_a_nan_spares_in_a_transform_may_still_round():
    inputs = (torch.tensor([-1.77, 1, -1.27, torch.nan, -0.7701687]),)
    assert not verdict(torch.fft.irfftn, inputs, torch.fft.irfftn).faulty
    assert verdict(torch.fft.irfftn, inputs, lambda x: torch.fft.irfftn(x) + 1e-3) is Verdict.WRONG


def test_the_gradient_of_a_half_log_softmax_inherits_the_error_of_its_stored_sum():
    def gradient(x, incoming):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.log_softmax(1), x, incoming)[0]

    inputs = (normal(2049, 2, seed=1) * 2).bfloat16(), normal(2049, 2, dtype=torch.bfloat16)
    fails_alone(gradient, inputs, lambda *args: gradient(*args) * 1.03)


def test_a_chebyshev_polynomial_near_its_root_has_an_absolute_error():
    def seventh(x):
        return torch.special.chebyshev_polynomial_t(x, 7)

    fails_alone(seventh, (torch.linspace(-1e-3, 1e-3, 400),), lambda x: seventh(x) + 1e-4)


def test_a_rounded_coordinate_gives_a_neighbour_a_little_of_the_gradient():
    def gradient(x, incoming):
        x = x.detach().requires_grad_()
        result = F.interpolate(x, (3, 95), mode="bilinear", align_corners=True)
        return torch.autograd.grad(result, x, incoming)[0]

    fails_alone(gradient, (normal(3, 1, 7, 191), normal(3, 1, 3, 95)), lambda *args: gradient(*args) + 1e-3)
