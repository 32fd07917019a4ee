"""How a compiled region's graph becomes a Program. The graph's eager run stands in for Inductor's."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from opvet._backends.worker import torch_settings, wire
from opvet._backends.worker.live import graphs
from opvet._commands.watch.regions import judge_region
from opvet._dialects.aten.registry import computed_by_opvet
from opvet._program import dtypes

aten = torch.ops.aten


@pytest.fixture
def judged(tmp_path):
    """Gives the Program, the verdict, and the reasons why calls were left out."""

    def judged(function, inputs, compiled=None, traced_on=None):
        module = make_fx(function, tracing_mode="symbolic" if traced_on else "fake")(*traced_on or inputs)
        capture = graphs.RegionCapture(graphs.Region(module, False, "it"), inputs, computed_by_opvet())
        values = capture.after((compiled or module)(*inputs))
        precision = torch_settings.precision(torch.device("cpu"), [])
        with open(tmp_path / "message", "w+b") as file:
            wire.send(file, {**values, "device": "cpu", "precision": precision})
            file.seek(0)
            program, outcome = judge_region(wire.receive(file, dtypes.numpy_dtype))
        return program, str(outcome.verdict), capture.left_out

    torch.manual_seed(0)
    return judged


def test_the_first_wrong_result_is_blamed_and_not_the_worst(judged):
    def chain(x, slip=1):
        first = x.sin()
        second = first.cos() * slip if slip != 1 else first.cos()
        third = (9 * second).exp()
        return third, first, second, third.square()

    x = [torch.randn(40)]
    assert judged(lambda x: chain(x), x)[1] == "ok"
    program, verdict, _ = judged(lambda x: chain(x), x, lambda x: chain(x, 1.01))
    assert (verdict, program.ops) == ("wrong", ("aten.sin", "aten.cos"))


def test_what_follows_a_random_mask_is_checked_from_that_mask(judged):
    def dropout(x, scale=2):
        mask = torch.rand_like(x) > 0.5
        return x * mask * scale, mask

    x = [torch.randn(40)]
    assert judged(lambda x: dropout(x), x)[1:] == ("ok", ["it gives random results"])
    assert judged(lambda x: dropout(x), x, lambda x: dropout(x, 1))[1] == "wrong"


def test_symbolic_extents_take_the_values_of_the_run(judged):
    def mean(x):
        return (x.view(x.shape[0] * x.shape[1]).sum() / x.numel(),)

    assert judged(mean, [torch.rand(7, 5)], traced_on=[torch.rand(2, 3)])[1:] == ("ok", [])


def test_a_write_to_an_input_is_checked(judged):
    def update(x):
        x.copy_(x + 1)
        return ()

    assert judged(update, [torch.randn(4)])[1] == "ok"
    assert judged(update, [torch.randn(4)], lambda x: ())[1] == "wrong"


def test_of_a_large_region_the_start_is_checked_and_the_rest_is_named(judged, monkeypatch):
    monkeypatch.setattr(graphs, "_MOST_COPIED", 100)
    program, verdict, (why,) = judged(lambda x, y: (x.sin(), y.cos()), [torch.randn(9), torch.randn(99)])
    assert (program.ops, verdict) == (("aten.sin",), "ok") and "too large" in why


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
def test_the_attention_kernels_of_a_gpu_have_a_reference(judged, kind, dtype):
    def on_gpu(q, k, v, incoming):
        forward = getattr(aten, f"_scaled_dot_product_{kind}_attention")
        backward = getattr(aten, f"_scaled_dot_product_{kind}_attention_backward")
        out, sums, *_ = forward(q, k, v, *[None, True] * (kind != "flash"), 0.0, True)
        rest = {
            "flash": (out, sums, None, None, 12, 12, 0.0, True, None, None),
            "efficient": (None, out, sums, None, None, 0.0, [True, True, True, False], True),
            "cudnn": (out, sums, None, None, None, None, None, 12, 12, 0.0, True),
        }
        return out, sums, *backward(incoming, q, k, v, *rest[kind])[:3]

    def on_cpu(*inputs, causal=True):
        q, k, v = leaves = [each.clone().requires_grad_() for each in inputs[:3]]
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        other = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
        return out.detach(), torch.zeros(2, 4, 12), *torch.autograd.grad(other, leaves, inputs[3])

    heads = 4 if kind == "efficient" else 2
    inputs = [torch.randn(2, count, 12, 8, dtype=dtype) for count in (4, heads, heads, 4)]
    program, verdict, left_out = judged(on_gpu, inputs, on_cpu)
    assert (len(program.outputs), verdict, left_out) == (4, "ok", [])
    assert judged(on_gpu, inputs, lambda *inputs: on_cpu(*inputs, causal=False))[1] == "wrong"
