"""Where PyTorch leaves a choice, each of the choices passes and nothing else does."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from torch import tensor

import opvet
from opvet._dialects import dialect
from opvet._dialects.aten.arrays import to_numpy
from opvet._dialects.aten.record import record
from opvet._judge import judge

ATEN = dialect("aten")
MATRIX = torch.randn(6, 6, generator=torch.Generator().manual_seed(0))
POSITIVE = MATRIX @ MATRIX.T + torch.eye(6)
SIGNS = tensor([1.0, -1, -1, 1, -1, 1])


def judging(function, *operands):
    """A function from a backend's results to the verdict on them."""
    program = record(function, [each.clone().requires_grad_(each.requires_grad) for each in operands]).program
    expected = ATEN.evaluate(program)

    def verdict(*results):
        results = results * len(expected.values) if len(results) == 1 else results
        actual = {
            name: to_numpy(torch.as_tensor(result).to(getattr(torch, value.dtype)).reshape(value.data.shape))
            for (name, value), result in zip(expected.values.items(), results, strict=True)
        }
        return str(judge(program, expected, actual).verdict)

    return verdict


WRITES = {
    "scatter": lambda x, i, v: x.scatter(0, i, v),
    "scatter in place": lambda x, i, v: x.scatter_(0, i, v),
    "index_put": lambda x, i, v: x.index_put((i,), v),
    "index_copy": lambda x, i, v: x.index_copy(0, i, v),
    "put": lambda x, i, v: x.put(i, v),
    "max_unpool": lambda x, i, v: torch.ops.aten.max_unpool2d(v.view(1, 1, 4), i.view(1, 1, 4), (1, 2)),
    "a write to a view": lambda x, i, v: (x[:].scatter_(0, i, v), x)[1],
    "scatter, then a change in place": lambda x, i, v: x.scatter(0, i, -v).neg_(),
    "scatter, then arithmetic": lambda x, i, v: x.scatter(0, i, v / 2) * 2,
}


@pytest.mark.parametrize("name", WRITES)
def test_a_repeated_index_keeps_one_of_the_values_written_to_it(name):
    verdict = judging(WRITES[name], torch.zeros(2), tensor([0, 0, 0, 1]), tensor([1.0, 2, 4, 8]))
    assert [verdict([kept, 8]) for kept in (1, 2, 4)] == ["ok"] * 3
    assert [verdict([kept, 8]) for kept in (nan, 0, 7, 8, 2.1)] == ["wrong"] * 5
    assert verdict([1, 4]) == "wrong"


@pytest.mark.parametrize(
    "pool, inside",
    [
        (lambda x: F.max_pool2d(x, (1, 3), return_indices=True), [0, 1, 2]),
        (lambda x: F.max_pool2d(x, (1, 2), (1, 3), dilation=(1, 2), return_indices=True), [0, 2]),
        (lambda x: F.adaptive_max_pool2d(x, (1, 2), return_indices=True), [0, 1, 2, 6, 7, 8]),
        (lambda x: F.max_pool3d(x[None], (1, 2, 2), return_indices=True), [0, 1, 6, 7]),
    ],
)
def test_a_pool_s_index_may_be_any_maximum_of_its_own_window(pool, inside):
    x = torch.ones(1, 2, 6)
    verdict, (values, indices) = judging(pool, x), pool(x)
    verdicts = [verdict(values, [first, *indices.flatten()[1:]]) for first in range(-1, 13)]
    assert verdicts == ["ok" if first in inside else "wrong" for first in range(-1, 13)]


def test_a_running_maximum_cannot_point_ahead():
    verdict = judging(lambda x: x.cummax(0), tensor([5.0, 5, 5]))
    assert [verdict([5, 5, 5], each) for each in ([0, 0, 1], [0, 2, 2])] == ["ok", "wrong"]


def test_an_unsorted_top_is_the_right_set_with_its_own_indices():
    x = tensor([1.0, 5, 3, 9])
    both = judging(lambda x: x.topk(3, sorted=False), x)
    values, indices = x.topk(3, sorted=False)
    assert both(values.flip(0), indices.flip(0)) == "ok"
    assert both(values, indices.flip(0)) == both(values.flip(0), indices) == "wrong"
    alone = judging(lambda x: x.topk(3, sorted=False).values, x)
    assert [alone(each) for each in ([3, 9, 5], [5, 3, 9], [9, 9, 5])] == ["ok", "ok", "wrong"]


def test_what_is_gathered_by_a_tied_order_follows_that_order():
    keys, payload = tensor([2.0, 1, 2]), tensor([10.0, 20, 30])
    hidden = judging(lambda keys, payload: payload[keys.argsort()], keys, payload)
    assert [hidden(each) for each in ([20, 30, 10], [20, nan, 10], [30, 20, 10])] == ["ok", "wrong", "wrong"]
    shown = judging(lambda keys, payload: (order := keys.argsort(), payload[order]), keys, payload)
    assert [shown([1, 2, 0], each) for each in ([20, 30, 10], [20, 10, 30])] == ["ok", "wrong"]


def square_root(matrix, signs=1):
    values, vectors = torch.linalg.eigh(matrix)
    return (vectors * signs) @ torch.diag(values.sqrt()) @ (vectors * signs).T


@pytest.mark.parametrize("matrix", [POSITIVE, 4 * torch.eye(6)])
def test_a_square_root_is_unique_though_its_eigenvectors_are_not(matrix):
    verdict, root = judging(square_root, matrix), square_root(matrix, SIGNS)
    assert verdict(root) == "ok"
    assert [verdict(root * factor) for factor in (nan, 0, -1, 1.05)] == ["wrong"] * 4


def test_what_depends_on_the_signs_is_no_fault_unless_no_signs_give_it():
    def whitening(matrix):
        values, vectors = torch.linalg.eigh(matrix)
        return vectors * values.rsqrt()

    verdict, right = judging(whitening, POSITIVE), whitening(POSITIVE)
    assert verdict(right * SIGNS) in ("ok", "undecided")
    assert verdict(right * nan) == verdict(right + 100) == "wrong"


def test_the_gradient_of_a_unique_result_is_unique():
    def gradient(matrix):
        return torch.autograd.grad(square_root(matrix), matrix, MATRIX)[0]

    matrix = POSITIVE.clone().requires_grad_()
    verdict, right = judging(gradient, matrix), gradient(matrix)
    assert [verdict(right * factor) for factor in (1, nan, 2)] == ["ok", "wrong", "wrong"]


@pytest.mark.parametrize(
    "factor, flipped",
    [
        (lambda x: torch.linalg.qr(x).Q, SIGNS),
        (lambda x: torch.linalg.qr(x).R, SIGNS[:, None]),
        (lambda x: torch.linalg.svd(x).U, SIGNS),
        (lambda x: torch.linalg.svd(x).Vh, SIGNS[:, None]),
        (lambda x: torch.linalg.eigh(x).eigenvectors, SIGNS),
    ],
)
def test_a_factor_is_checked_without_its_partners(factor, flipped):
    verdict, right = judging(factor, MATRIX), factor(MATRIX)
    assert verdict(right * flipped) == "ok"
    assert verdict(right * flipped * 1.1) == verdict(right * nan) == "wrong"


def test_factors_of_a_matrix_that_came_from_half_precision_must_still_multiply_out():
    matrix = MATRIX.bfloat16()
    verdict, (q, r) = judging(lambda x: torch.linalg.qr(x.float()), matrix), torch.linalg.qr(matrix.float())
    assert [verdict(-q, -r * factor) for factor in (1, 1.01, 1.2)] == ["ok", "undecided", "wrong"]


@pytest.mark.parametrize("scale", [1e6, nan])
def test_one_matrix_does_not_excuse_the_factors_of_another(scale):
    batch = torch.stack([MATRIX * scale, MATRIX])
    verdict, (q, r) = judging(torch.linalg.qr, batch), torch.linalg.qr(batch)
    assert verdict(-q, -r) == "ok"
    assert verdict(q * tensor([1, -1]).view(2, 1, 1), r) == "wrong"


@pytest.mark.parametrize("function", [torch.acos, torch.asin, torch.atanh, torch.log1p, lambda x: x % 3])
def test_an_infinity_outside_the_domain_gives_nan(function):
    verdict = judging(function, tensor([-inf]))
    assert [verdict(each) for each in (nan, 0, -inf)] == ["ok", "wrong", "wrong"]


def test_an_indeterminate_form_is_nan_or_its_limit():
    verdict = judging(F.silu, tensor([-inf]))
    assert [verdict(each) for each in (nan, 0, 1, inf)] == ["ok", "ok", "wrong", "wrong"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.conv2d(x, torch.ones(1, 1, 1, 2)),
        lambda x: F.conv_transpose1d(x.view(2, 2, 2), torch.ones(2, 1, 2), groups=2),
        lambda x: F.interpolate(x, (1, 6), mode="bilinear"),
        lambda x: torch.view_as_real(torch.fft.fft(x)),
    ],
)
def test_an_infinity_spreads_only_over_its_own_image(function):
    x = tensor([[inf, 1, 2, 3], [1, 2, 3, 5]]).view(2, 1, 1, 4)
    verdict, right = judging(function, x), function(x)
    spread, beyond = right.clone(), right.clone()
    spread[0], beyond[1] = nan, nan
    assert verdict(spread) in ("ok", "undecided")
    assert verdict(beyond) == "wrong"


def test_an_infinity_in_one_row_does_not_excuse_a_lost_nan_in_another():
    verdict = judging(lambda x: x.softmax(-1), tensor([[inf, 0], [nan, 0]]))
    assert verdict([1, 0, nan, nan]) == "undecided"
    assert verdict([nan, nan, 0, 1]) == verdict([7, 0, nan, nan]) == "wrong"


def test_infinities_of_both_signs_sum_to_nan():
    verdict = judging(torch.mv, tensor([[inf, -inf]]), torch.ones(2))
    assert [verdict(each) for each in (nan, 0, inf)] == ["ok", "wrong", "wrong"]


@pytest.mark.parametrize(
    "function, at, verdicts",
    [
        (F.hardtanh, 1.0, ["ok", "ok", "ok", "wrong", "wrong"]),
        (torch.relu, 0.0, ["ok", "wrong", "wrong", "wrong", "wrong"]),
    ],
)
def test_a_gradient_at_a_kink_is_a_number_near_the_slopes_beside_it(function, at, verdicts):
    verdict = judging(
        lambda x, g: torch.autograd.grad(function(x), x, g), tensor([at], requires_grad=True), torch.ones(1)
    )
    assert [verdict(each) for each in (0, 0.5, 1, 100, nan)] == verdicts


def test_assert_matches_takes_no_nan_for_a_choice():
    operands = torch.zeros(2), tensor([0, 0, 1]), tensor([1.0, 2, 3])
    opvet.assert_matches(lambda x, i, v: x.scatter(0, i.flip(0), v.flip(0)), WRITES["scatter"], operands)
    with pytest.raises(AssertionError):
        opvet.assert_matches(lambda x, i, v: x * nan, WRITES["scatter"], operands)
    opvet.assert_matches(lambda matrix: square_root(matrix, SIGNS), square_root, (POSITIVE,))
    with pytest.raises(AssertionError):
        opvet.assert_matches(lambda matrix: matrix * nan, square_root, (POSITIVE,))


def test_a_nan_may_spread_over_its_own_signal_and_no_other():
    verdict = judging(torch.fft.irfft, tensor([[1, nan, 1], [1.0, 0, 1]]))
    assert verdict([[nan] * 4, [0.5, 0, 0.5, 0]]) != "wrong"
    assert verdict([[nan] * 4, [0.5, nan, 0.5, 0]]) == "wrong"
    assert verdict([[nan, 7, nan, 0], [0.5, 0, 0.5, 0]]) == "wrong"
