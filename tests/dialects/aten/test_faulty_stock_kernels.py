"""Calls on which the reference must not follow PyTorch's CPU kernel."""

import pytest
import torch
import torch.nn.functional as F

import opvet
from opvet._dialects import dialect
from opvet._dialects.aten.record import record
from opvet._errors import NoReference

aten = torch.ops.aten


def reference(function, *operands):
    program = record(function, list(operands)).program
    return torch.from_numpy(dialect("aten").evaluate(program).values[program.outputs[0]].data).float()


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("how", [{"size": (7, 1)}, {"scale_factor": (0.6, 0.5)}])
def test_an_antialiased_column_is_the_row_of_the_transposed_image(mode, how):
    x = torch.arange(30.0).reshape(1, 2, 5, 3) ** 2
    turned = {key: value[::-1] for key, value in how.items()}
    row = F.interpolate(x.mT.contiguous(), mode=mode, antialias=True, **turned)
    assert torch.allclose(reference(lambda x: F.interpolate(x, mode=mode, antialias=True, **how), x), row.mT)


def test_an_antialiased_column_is_right_in_out_too():
    x, out = torch.tensor([[[[1.0], [-1]]]]), torch.zeros(1, 1, 4, 1)
    column = reference(lambda x, out: aten._upsample_bilinear2d_aa(x, [4, 1], False, 2.0, out=out), x, out)
    assert column.flatten().tolist() == [1, 0.5, -0.5, -1]


def test_a_pooling_index_outside_its_window_has_no_gradient_to_compare_with():
    """The CPU adds the gradient where the index points. CUDA looks only in the windows round an element."""

    def backward(gradient, x, indices):
        return aten.max_pool2d_with_indices_backward(gradient, x, [1, 3], [1], [0], [1, 2], False, indices)

    operands = torch.ones(1, 2, 1), torch.zeros(1, 2, 5)
    right = reference(backward, *operands, torch.tensor([[[4], [7]]]))
    assert right.tolist() == [[[0, 0, 0, 0, 1], [0, 0, 1, 0, 0]]]
    for indices in ([[[0], [0]]], [[[1], [5]]]):
        with pytest.raises(NoReference, match="outside its window"):
            reference(backward, *operands, torch.tensor(indices))


@pytest.mark.parametrize("values", [[-torch.inf, 1, 1], [1, 1, -torch.inf]])
def test_the_mean_beside_a_variance_is_infinite_or_nan_in_any_order(values):
    x = torch.tensor(values)
    assert reference(lambda x: torch.var_mean(x)[1], x) == -torch.inf

    def check(mean):
        opvet.assert_matches(lambda x: torch.tensor(mean), lambda x: torch.var_mean(x)[1], (x,))

    check(-torch.inf)
    check(torch.nan)
    for mean in (torch.inf, 0.0, 1.0):
        with pytest.raises(AssertionError):
            check(mean)


@pytest.mark.parametrize(("reduction", "loss"), [("none", [1000, 0]), ("mean", 500), ("sum", 1000)])
def test_the_soft_margin_loss_of_a_large_margin_is_finite(reduction, loss):
    x, y = torch.tensor([-1000.0, 1000]), torch.ones(2)
    assert reference(lambda x, y: F.soft_margin_loss(x, y, reduction=reduction), x, y).tolist() == loss


def test_a_gradient_reaches_a_backward_kernel_contiguous():
    """The CPU's misreads this one, which is the same throughout each channel and so cancels."""

    def gradient(x, weights):
        y = F.instance_norm(x.requires_grad_(), eps=1.0).permute(0, 2, 3, 1)
        return torch.autograd.grad(y, x, weights)[0]

    assert not reference(gradient, torch.ones(1, 2, 2, 1), torch.tensor([[[[1.0, 0]], [[1, 0]]]])).any()


@pytest.mark.parametrize("sinh", [torch.sinh, torch.sinh_, lambda x: torch._foreach_sinh([x])[0]])
def test_a_hyperbolic_sine_is_finite_as_far_as_its_dtype_holds_it(sinh):
    x = torch.tensor([-710.0, 711] * 8, dtype=torch.float64)
    assert reference(lambda x: sinh(x) / 1e308, x)[:2].tolist() == [pytest.approx(-1.1169974), torch.inf]
