"""`assert_matches`: correct kernels pass whatever their order of operations, and small faults do not."""

import numpy as np
import pytest
import torch

from opvet import UsageError, assert_matches

pytestmark = pytest.mark.filterwarnings("error")


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def blocked_product(a, b, skipped=0):
    """As a tiled kernel does it, outside PyTorch."""
    left, right = a.float().numpy(), b.float().numpy()[: b.shape[0] - skipped]
    tiles = range(0, len(right), 32)
    total = sum(left[:, : len(right)][:, k : k + 32] @ right[k : k + 32] for k in reversed(tiles))
    return torch.from_numpy(total).to(a.dtype)


def rms_norm(x, weight, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight


def fused_rms_norm(x, weight, eps=1e-6):
    return (x.float() / (x.float().square().sum(-1, True) / x.shape[-1] + eps).sqrt() * weight).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_another_order_of_summing_passes_and_one_dropped_term_does_not(dtype):
    a, b = randn(16, 4097, dtype=dtype), randn(8, 4097, dtype=dtype).T
    assert_matches(blocked_product, torch.matmul, (a, b))
    with pytest.raises(AssertionError, match=r"is (wrong|imprecise): .* of the result"):
        assert_matches(
            lambda a, b: blocked_product(a[:, :65], b[:65], 1), lambda a, b: a[:, :65] @ b[:65], (a, b)
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fused_kernel_passes_and_a_wrong_epsilon_does_not(dtype):
    given = randn(8, 256, dtype=dtype) * 1e-3, randn(256, dtype=dtype)
    assert_matches(fused_rms_norm, rms_norm, given, {"eps": 1e-6}, strict=True)
    with pytest.raises(AssertionError, match="is wrong"):
        assert_matches(lambda x, weight: fused_rms_norm(x, weight, 1e-5), rms_norm, given)


def test_a_loss_of_digits_warns_and_fails_under_strict():
    def rough(x):
        return x.sin() * (1 + 2**-19)

    with pytest.warns(UserWarning, match="rough is imprecise"):
        assert_matches(rough, torch.sin, randn(64))
    with pytest.raises(AssertionError, match="imprecise"):
        assert_matches(rough, torch.sin, randn(64), strict=True)


def test_tf32_passes_only_where_it_is_declared():
    def on_tensor_cores(*operands):
        return torch.mm(
            *((each.view(torch.int32) + 0x1000 & ~0x1FFF).view(torch.float32) for each in operands)
        )

    given = randn(32, 64), randn(64, 16)
    assert_matches(on_tensor_cores, torch.mm, given, tf32=True)
    with pytest.raises(AssertionError):
        assert_matches(on_tensor_cores, torch.mm, given, strict=True)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda x: torch.empty_like(x), "is wrong"),
        (lambda x: x.neg_().clone(), "changes input tensor 0"),
        (lambda x: x.neg().double(), "the result is float64, where it should be float32"),
        (lambda x: x.neg()[1:], r"the result has shape \[499\]"),
        (lambda x: None, "the result is None, where it should be a tensor"),
    ],
)
def test_each_symptom_is_named(kernel, message):
    with pytest.raises(AssertionError, match=message):
        assert_matches(kernel, torch.neg, randn(500))


def test_arguments_that_are_written_to_are_compared():
    def reference(x, out):
        out.copy_(x * 2)

    def forgets_the_tail(x, out):
        out[:8] = x[:8] * 2

    assert_matches(forgets_the_tail, reference, (randn(8), torch.zeros(8)))
    with pytest.raises(AssertionError, match="1 of the 9 elements of input tensor 1"):
        assert_matches(forgets_the_tail, reference, (randn(9), torch.zeros(9)))


def test_gradients_modules_and_nested_results_are_compared():
    def gradient(x):
        return {"dx": torch.autograd.grad(x.tanh().sum(), x)}

    x = randn(50).requires_grad_()
    assert_matches(lambda x: {"dx": (1 - x.tanh() ** 2,)}, gradient, x)
    with pytest.raises(AssertionError, match="is wrong"):
        assert_matches(lambda x: {"dx": (1 - x.tanh(),)}, gradient, x)
    layer = torch.nn.Linear(50, 4)
    assert_matches(lambda x: layer.weight @ x + layer.bias, layer, x)
    with pytest.raises(AssertionError, match="result 1"):
        assert_matches(lambda x: (x.exp(), x), lambda x: (x.exp(),) * 2, x)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (lambda x: torch.from_numpy(np.exp(x.numpy())), "outside PyTorch"),
        (lambda x: torch.from_numpy(np.exp(x.numpy())) * x, "outside PyTorch"),
        (lambda x: x + torch.rand_like(x), "is random"),
        (lambda x: None, "returns nothing"),
    ],
)
def test_a_reference_that_cannot_be_widened_is_refused(reference, message):
    with pytest.raises(UsageError, match=message):
        assert_matches(torch.exp, reference, randn(9))


def test_the_callers_modes_do_not_reach_the_reference():
    x = randn(9)
    with torch.inference_mode():
        assert_matches(torch.exp, torch.exp, x + 1)
    with torch.device("meta"):
        assert_matches(lambda x: x + torch.arange(9, device="cpu"), lambda x: x + torch.arange(9), x)


def test_inputs_that_cannot_tell_right_from_wrong_do_not_pass():
    def cancels(x):
        return (x + 1e9) * 1.1 - 1.1e9

    with pytest.raises(AssertionError, match="cannot tell"):
        assert_matches(torch.zeros_like, cancels, randn(9) * 40)
