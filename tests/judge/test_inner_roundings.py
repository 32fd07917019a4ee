"""Roundings inside PyTorch's kernels that are no fault, each beside a fault that must still show."""

import pytest
import torch
import torch.nn.functional as F
from judging import normal, verdict

from opvet._errors import NoReference
from opvet._judge import Verdict


def gradient_of(function):
    def gradient(x, incoming):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x), x, incoming)[0]

    return gradient


def only_the_fault_is_wrong(function, inputs, faulty):
    assert verdict(function, inputs, function) is not Verdict.WRONG
    assert verdict(function, inputs, faulty) is Verdict.WRONG


def with_large_entries(seed, dtype=torch.float32):
    random = torch.Generator().manual_seed(seed)
    matrix = torch.randn(5, 5, generator=random)
    return matrix.masked_fill(torch.rand(5, 5, generator=random) < 0.25, -1e9).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("seed", [52, 77])
def test_eigenpairs_of_a_badly_scaled_matrix_are_those_of_the_balanced_one(seed, dtype):
    def eig(x):
        return tuple(torch.linalg.eig(x))

    matrix = (with_large_entries(seed, dtype),)
    assert verdict(eig, matrix, lambda x: [each.flip(-1) for each in eig(x)]) is not Verdict.WRONG
    assert verdict(eig, matrix, lambda x: (eig(x)[0], eig(x)[1].flip(-1))) is Verdict.WRONG
    assert verdict(eig, matrix, lambda x: (eig(x)[0] * 1.02, eig(x)[1])) is Verdict.WRONG


def test_a_large_entry_lends_no_room_to_the_rest_of_an_elimination():
    def factor(x):
        return tuple(torch.linalg.lu_factor(x))

    def one_off(x):
        packed, pivots = factor(x)
        packed[0, 1] *= 1.1
        return packed, pivots

    matrix = normal(4, 4)
    matrix[2, 3] = -1e9
    only_the_fault_is_wrong(factor, (matrix,), one_off)

    def without_pivots(x):  # other factors, which multiply out
        packed = x.clone()
        for k in range(3):
            packed[k + 1 :, k] /= packed[k, k]
            packed[k + 1 :, k + 1 :] -= packed[k + 1 :, k, None] * packed[k, k + 1 :]
        return packed, torch.arange(1, 5, dtype=torch.int32)

    assert verdict(factor, (matrix,), without_pivots) is Verdict.OK


def test_a_subnormal_factor_loses_digits_but_may_not_vanish():
    def renorm(x):
        return x.renorm(1, 1, 0.01)

    rows = (normal(500, 1) * 8).half()
    only_the_fault_is_wrong(renorm, (rows,), lambda x: renorm(x) * 1.05)
    assert verdict(renorm, (rows,), torch.zeros_like) is Verdict.WRONG
    gradient = gradient_of(torch.prod)
    inputs = torch.tensor([0.0029, 1, -0.372, -0.0198, -0.0994]).half(), torch.tensor(1.0).half()
    only_the_fault_is_wrong(gradient, inputs, lambda *args: gradient(*args) * 1.05)


def test_renorm_sums_over_the_other_axes():
    def renorm(x):
        return x.renorm(1, 2, 3)

    x = (normal(5, 831, 5).abs() + 4,)
    assert verdict(renorm, x, renorm) is Verdict.OK
    assert verdict(renorm, x, lambda x: renorm(x) * 1.001) is Verdict.WRONG


def test_a_value_beside_an_edge_may_fall_in_either_bin():
    def count(x):
        return x.histc(10, -10, 10)

    x = torch.tensor([7.8125, 7.9375, 3]).bfloat16()
    only_the_fault_is_wrong(count, (x,), lambda x: count(x).roll(-1))
    assert verdict(count, (x,), lambda x: count(x + 1)) is Verdict.WRONG


@pytest.mark.parametrize("first_weight", [1, -torch.inf])
def test_one_channel_says_nothing_of_how_another_is_rounded(first_weight):
    def normalise(x, weight, bias):
        return torch.native_batch_norm(x, weight, bias, None, None, True, 1, 1)

    def last_off(*args):
        result, *saved = normalise(*args)
        result[0, 3, 1] += 0.01
        return result, *saved

    x = torch.tensor([[[1, 1], [1, 1], [1.017, 1.017], [1, -1.018]]]).half()
    weight, bias = torch.tensor([[first_weight, 1, 1, 0.646], [0, 1, 0, 0.46]]).half()
    only_the_fault_is_wrong(normalise, (x, weight, bias), last_off)


def test_the_error_of_a_slope_is_scaled_by_the_incoming_gradient():
    gradient = gradient_of(lambda x: F.gelu(x, approximate="tanh"))
    x = torch.linspace(-6, 2, 200)
    assert verdict(gradient, (x, torch.full_like(x, 100)), gradient) is Verdict.OK
    small = x, torch.full_like(x, 1e-5)
    only_the_fault_is_wrong(gradient, small, lambda x, incoming: gradient(x, incoming) * (x > -3))


@pytest.mark.parametrize("operation", [torch.softmax, torch.sum, torch.cumsum])
def test_a_narrower_dtype_may_round_the_operand_first(operation):
    def narrowed(x):
        return operation(x, 1, dtype=torch.bfloat16)

    x = (normal(50, 4) * 4 + 10 * (operation is torch.softmax),)
    assert verdict(narrowed, x, narrowed) is Verdict.OK
    assert verdict(narrowed, x, lambda x: operation(x, 1).bfloat16()) is Verdict.OK
    assert verdict(narrowed, x, lambda x: narrowed(x * 1.25)) is Verdict.WRONG


def test_the_error_of_one_sum_that_cancels_is_no_bias():
    x = (torch.tensor([2, -0.06, -3, -0.1, 0.2, 1]).half(),)
    assert verdict(torch.sum, x, lambda x: torch.tensor(0.041).half()) is Verdict.IMPRECISE
    assert verdict(torch.sum, x, lambda x: torch.tensor(0.043).half()) is Verdict.WRONG


def test_parts_of_a_sum_that_overflows_may_overflow_both_ways():
    def gives_nan(*args):
        return torch.full((1,), torch.nan).half()

    left, weight = torch.tensor([100.0, 100]).half(), torch.tensor([[[100.0], [-50]]]).half()
    right = torch.tensor([100.0]).half()
    assert verdict(F.bilinear, (left, right, weight), gives_nan) is Verdict.UNDECIDED
    assert verdict(F.bilinear, (left, right / 100, weight), gives_nan) is Verdict.WRONG


def test_a_polynomial_s_degree_is_exact():
    inputs = torch.linspace(-3, 3, 8), torch.full((8,), 4.0)
    hermite = torch.special.hermite_polynomial_he
    only_the_fault_is_wrong(hermite, inputs, lambda x, n: hermite(x, n - 1))


def test_only_a_gated_tail_is_as_unsure_as_its_operand_is_large():
    x = (torch.tensor([7.5, 8, 8.5]).bfloat16(),)
    only_the_fault_is_wrong(torch.erf, x, lambda x: torch.tensor([1, 0.95, 1]).bfloat16())


def test_a_gradient_of_0_times_a_slope_that_overflows_may_be_nan():
    gradient = gradient_of(lambda x: x**-3)
    incoming = torch.tensor([0.0, 1]).half()
    assert verdict(gradient, (torch.tensor([0.01, 2]).half(), incoming), gradient) is Verdict.UNDECIDED
    lost = torch.tensor([torch.nan, -0.1875]).half()
    assert verdict(gradient, (torch.tensor([1.0, 2]).half(), incoming), lambda *_: lost) is Verdict.WRONG


def test_the_running_variance_of_one_value_is_not_checked():
    def normalise(x, mean, variance):
        return torch.batch_norm(x, None, None, mean, variance, True, 0.1, 1e-5, False)

    with pytest.raises(NoReference, match="one value for each channel"):
        verdict(normalise, (normal(1, 3), torch.zeros(3), torch.ones(3)), normalise)

    def without_statistics(x):
        return normalise(x, None, None)

    only_the_fault_is_wrong(without_statistics, (normal(1, 3),), lambda x: x)


def test_a_channel_s_factor_that_is_rounded_at_each_step_is_no_bias():
    def in_steps(x, *channels):  # as the CPU does for a strided input
        return F.batch_norm(x.repeat(1, 2)[:, :1], *channels)

    channels = torch.tensor([[-1.259], [1.755], [-0.4873], [0.2103]]).half()
    inputs = torch.linspace(0.125, 0.875, 8193).reshape(-1, 1).half(), *channels
    assert verdict(F.batch_norm, inputs, in_steps) is not Verdict.WRONG
    assert verdict(F.batch_norm, inputs, lambda *args: F.batch_norm(*args) * 1.01) is Verdict.WRONG


def test_a_gate_s_slope_may_come_from_its_stored_sigmoid():
    gradient = gradient_of(F.glu)
    inputs = torch.tensor([1, 1, 5.6, 0.5]).half(), torch.ones(2).half()
    assert verdict(gradient, inputs, gradient) is Verdict.OK
    assert verdict(gradient, inputs, lambda *args: gradient(*args) * 1.05) is Verdict.WRONG


def test_the_gradient_of_a_largest_distance_is_a_sum():
    def gradient(x, others, incoming):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(torch.cdist(x, others, torch.inf), x, incoming)[0]

    inputs = normal(2, 31, 1), normal(2, 268, 1), normal(2, 31, 268)
    assert verdict(gradient, inputs, gradient) is Verdict.OK
    assert verdict(gradient, inputs, lambda *args: gradient(*args) * 1.01) is Verdict.WRONG


def test_the_gradient_of_a_mean_rounds_alike_in_every_place():
    def gradient(target, x, incoming):
        target = target.detach().requires_grad_()
        return torch.autograd.grad(torch.kl_div(x, target, 1), target, incoming)[0]

    # Divided by the count, this gradient lies midway between two subnormal numbers.
    inputs = torch.linspace(0.02, 0.98, 5817).half(), normal(5817).half(), torch.tensor(0.03485).half()
    assert verdict(gradient, inputs, gradient) is not Verdict.WRONG
    assert verdict(gradient, inputs, lambda *args: gradient(*args) * 1.1) is Verdict.WRONG


def test_a_gradient_through_eigenvalues_is_open_only_if_it_depends_on_their_order():
    by_order = gradient_of(torch.linalg.eigvals)
    inputs = normal(1, 5, 5), normal(1, 5).to(torch.complex64)
    assert verdict(by_order, inputs, lambda x, incoming: by_order(x, incoming.flip(-1))) is not Verdict.WRONG
    of_all = gradient_of(lambda x: torch.linalg.eigvals(x).abs().sum())
    only_the_fault_is_wrong(of_all, (normal(1, 5, 5), torch.ones(())), lambda *args: of_all(*args) * 1.1)


def test_a_quotient_is_stored_before_it_is_truncated():
    def truncated(x, divisors):
        return torch.div(x, divisors, rounding_mode="trunc")

    inputs = torch.tensor([-10.0]), torch.cat([torch.ones(4413), torch.tensor([-0.001])])
    assert verdict(truncated, inputs, truncated) is Verdict.OK
    assert verdict(truncated, inputs, lambda *args: truncated(*args) + (args[1] < 0)) is Verdict.WRONG
