"""Calls that would end opvet's own process, where the reference runs."""

import signal
import sys

import numpy as np
import pytest

from opvet._dialects import dialect
from opvet._dialects.aten import kernels
from opvet._dialects.aten.inside import inner_calls
from opvet._errors import NoReference
from opvet._program import Node, Program, Ref, Tensor

aten = dialect("aten")


def call(op, inputs, variant="", **settings):
    node = Node(op, {name: Ref(name) for name in inputs} | settings, ("y",), variant)
    return Program("aten", inputs, (node,), ("y",))


@pytest.mark.skipif(sys.platform != "linux", reason="calls are probed in a fork only on Linux")
def test_an_inner_kernel_that_dies_has_no_reference(monkeypatch):
    program = call("aten._safe_softmax", {"self": Tensor((7, 11, 13), "float32")}, dim=1)
    with monkeypatch.context() as patch:
        patch.setattr(kernels, "native", lambda *_: signal.raise_signal(signal.SIGFPE))
        for run in (aten.evaluate, aten.trace):
            with pytest.raises(NoReference, match="ends its process"):
                run(program)
    assert np.allclose(aten.evaluate(program).values["y"].data.sum(1), 1)


def test_tracing_does_not_divide_the_least_integer_by_minus_one():
    inputs = {"self": Tensor.of(np.array([-(2**31)], np.int32)), "other": Tensor.of(np.array([-1], np.int32))}
    with pytest.raises(NoReference, match="least integer"):
        aten.trace(call("aten.fmod", inputs, "Tensor"))


def test_a_convolution_of_very_many_channels_is_kept_from_onednn():
    """Which dies of this one, on a CPU with AVX-512."""
    shapes = {"input": (1, 65535, 2), "weight": (65535, 2, 1), "bias": (2,)}
    inputs = {name: Tensor.of(np.ones(shape, np.float32)) for name, shape in shapes.items()}
    program = call("aten.conv_transpose1d", inputs, stride=(3,), padding=(1,), output_padding=(2,))
    result = aten.evaluate(program).values["y"]
    assert (result.dtype, result.data.tolist()) == ("float32", [[[1, 1, 65536, 1]] * 2])
    assert aten.leaves(program).ops == ("aten.convolution",)
    assert inner_calls(program, {"aten.eq"}, on_host=True) == []
