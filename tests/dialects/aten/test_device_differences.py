"""Results in which CUDA rightly differs from the CPU are no fault, and wrong ones beside them still are."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from torch import tensor

from opvet._dialects import Precision, dialect
from opvet._dialects.aten.arrays import to_numpy
from opvet._dialects.aten.record import record
from opvet._errors import NoReference
from opvet._judge import judge

ATEN, aten = dialect("aten"), torch.ops.aten
CUDA = Precision(adds_in_place=True, rounds_partial_sums=True)
NO_FAULT = ("ok", "undecided")


def judging(function, *operands, precision=CUDA):
    """A function from a backend's results to the verdict on them. The results repeat for written inputs."""
    program = record(function, [each.clone().requires_grad_(each.requires_grad) for each in operands]).program
    expected = ATEN.evaluate(program)

    def verdict(*results):
        actual = {
            name: to_numpy(torch.as_tensor(result).to(getattr(torch, value.dtype)))
            for (name, value), result in zip(expected.values.items(), results * 2, strict=False)
        }
        return str(judge(program, expected, actual, precision).verdict)

    return verdict


def gradient_of(function):
    return lambda x, seed, *rest: torch.autograd.grad(function(x, *rest), x, seed)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_unique_may_leave_empty_only_what_was_not_asked_for():
    verdict = judging(lambda x: aten.unique_dim(x, 0, True, False, True), tensor([2.0, 1, 2]))
    assert verdict([1, 2], [], [1, 2]) == verdict([1, 2], [1, 0, 1], [1, 2]) == "ok"
    assert verdict([1, 2], [], []) == verdict([1, 2], [], [2, 1]) == "wrong"
    verdict = judging(lambda x: aten.unique_dim(x, 0, True, True, False), tensor([2.0, 1, 2]))
    assert verdict([1, 2], [1, 0, 1], []) == "ok"
    assert verdict([1, 2], [], []) == "wrong"


def test_unique_slices_with_nan_have_no_reference():
    with pytest.raises(NoReference, match="NaN"):
        judging(lambda x: aten.unique_dim(x, 0)[0], tensor([1, nan, 0]))
    verdict = judging(lambda x: aten.unique_dim(x, 0)[0], tensor([1, -inf, 1]))
    assert [verdict([-inf, 1]), verdict([1, -inf])] == ["ok", "wrong"]


def test_saved_statistics_may_have_any_shape_in_the_out_form_too():
    def normalise(x, mean, variance, out, saved, inverse):
        given = {"out": out, "save_mean": saved, "save_invstd": inverse}
        return aten.native_batch_norm.out(x, None, None, mean, variance, False, 0.1, 1.0, **given)

    operands = tensor([[5.0]]), tensor([1.0]), tensor([3.0]), torch.ones(1, 1), torch.ones(0), torch.ones(0)
    verdict = judging(normalise, *operands)
    assert [verdict([[2]], [1], [0.5]), verdict([[3]], [1], [0.5])] == ["ok", "wrong"]


def test_nan_is_a_mode_only_if_no_value_is_more_frequent():
    verdict = judging(lambda x: x.mode(0)[0], tensor([[1, 1, 1], [1, nan, 1]]))
    assert verdict([1, nan, 1]) == verdict([1, 1, 1]) == "ok"
    assert verdict([nan, 1, 1]) == "wrong"
    verdict = judging(torch.mode, tensor([1, nan]))
    assert [verdict(nan, 1), verdict(1, 0), verdict(nan, 0)] == ["ok", "ok", "wrong"]
    assert judging(lambda x: x.mode()[0], tensor([1, 1, nan]))(nan) == "wrong"


def test_any_of_the_most_frequent_values_may_get_the_gradient():
    mode = gradient_of(lambda x: x.mode()[0])
    verdict = judging(mode, tensor([0.0, 1, 1, 2, 2], requires_grad=True), tensor(1.0))
    assert [verdict(row) for row in torch.eye(5)] == ["wrong", "ok", "ok", "ok", "ok"]
    verdict = judging(mode, (torch.arange(1.0, 200) // 2).requires_grad_(), tensor(1.0))
    assert {verdict(row) for row in torch.eye(199)[[77, 120, 198]]} <= {*NO_FAULT}
    assert verdict(torch.eye(199)[0]) == "wrong"


@pytest.mark.parametrize(
    "transform, shape, frames",
    [
        (lambda x: aten._fft_c2r(x, [1], 0, 8), (2, 5), False),
        (lambda x: aten._fft_c2c(x, [1], 0, True), (2, 8), False),
        (lambda x: torch.istft(x, 8, 8, window=torch.ones(8), center=False).view(2, 8), (2, 5), True),
        (lambda x: torch.stft(x.flatten(), 8, 8, window=torch.ones(8), center=False).T, (2, 8), False),
    ],
)
def test_nan_may_fill_its_own_transform_and_no_other(transform, shape, frames):
    x = torch.view_as_complex(normal(*shape, 2))
    x[0, 3] = nan
    x = x.T.contiguous() if frames else x
    verdict, result = judging(transform, x), transform(x).clone()
    result[0] = nan
    assert verdict(result) in NO_FAULT
    result[1, 2] = nan
    assert verdict(result) == "wrong"


def test_an_operand_without_axes_may_be_converted_to_the_type_of_the_result():
    verdict = judging(torch.Tensor.div_, tensor([-0.0, 0.0]), tensor(-1e-46, dtype=torch.float64))
    assert verdict([0, 0]) == "ok"
    assert verdict([nan, nan]) in NO_FAULT
    assert verdict([1, 1]) == "wrong"
    assert judging(torch.div, tensor([0.0]), tensor(1e-30, dtype=torch.float64))([nan]) == "wrong"


@pytest.mark.parametrize(
    "normalise", [lambda x, w: torch.group_norm(x, 1, w), lambda x, w: F.layer_norm(x, [1], w)]
)
def test_the_gradient_of_a_lone_value_cancels_to_within_rounding(normalise):
    x = torch.zeros(1, 1, requires_grad=True)
    verdict = judging(gradient_of(normalise), x, tensor([[10.0]]), tensor([3.0]))
    assert verdict([[-(2.0**-10)]]) == "ok"  # one ulp of 10 · 3 / √eps
    assert verdict([[0.5]]) == "wrong"


def test_the_exponent_in_a_gradient_may_round_to_a_whole_number():
    def verdict(exponent, dtype):
        base, seed, power = (tensor([each], dtype=dtype) for each in (-1, 1, exponent))
        return judging(gradient_of(torch.pow), base.requires_grad_(), seed, power)([-exponent])

    assert verdict(-1.9921875, torch.bfloat16) == "undecided"
    assert verdict(-1.9921875, torch.float32) == verdict(-1.5, torch.bfloat16) == "wrong"


def test_rows_that_are_alike_share_the_rounding_of_a_saved_logsumexp():
    def verdict(row, scale):
        x, seed = tensor(row).bfloat16().repeat(86, 1), normal(86).bfloat16()
        result = scale * seed[:, None] * (x - x.logsumexp(1, keepdim=True)).exp()
        return judging(gradient_of(lambda x: x.logsumexp(1)), x.requires_grad_(), seed)(result)

    assert verdict([-50.75, -48.75], 1) in NO_FAULT
    assert verdict([-1.75, 0.25], 1.13) == "wrong"


def test_the_rounding_of_a_partial_sum_stays_in_the_rest_of_a_scan():
    x = (normal(39) * 8 - 245).half()
    sums = x.double().cumsum(0)
    verdict = judging(lambda x: x.cumsum(0), x)
    assert [verdict(sums * 0.99887), verdict(sums * 0.994)] == ["ok", "wrong"]
    assert judging(lambda x: x.cumsum(0), x, precision=Precision())(sums * 0.9985) == "wrong"
