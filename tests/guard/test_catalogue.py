"""The catalogue's guards for the CPU, on the stock kernels that they are for."""

import pytest
import torch

from opvet import guard
from opvet.guard._operator import operator, tensors_in

ON_THE_CPU = [known for known in guard.CATALOGUE if known.device == "cpu" and known.probe]


@pytest.fixture(autouse=True)
def no_guard_is_left():
    yield
    guard.remove()


def is_right(known, layout):
    """Whether the probe's call fills targets of this layout as it fills contiguous ones, and no more."""
    op, args = operator(known.op), known.probe(torch.device("cpu"))
    expected = tensors_in(op(**args | {name: args[name].contiguous() for name in op.targets}))
    blocks = [each.new_full((*each.shape, 2), 99) for each in expected]
    targets = [layout(block, each.shape) for block, each in zip(blocks, expected, strict=True)]
    op(**args | dict(zip(op.targets, targets, strict=True)))
    return all(
        torch.allclose(target, each) and (block == 99).sum() == each.numel()
        for target, block, each in zip(targets, blocks, expected, strict=True)
    )


def sliced(block, shape):
    return block[..., 0]


def transposed(block, shape):
    return block.flatten()[: shape.numel()].view(shape[::-1]).permute(*reversed(range(len(shape))))


@pytest.mark.parametrize("known", ON_THE_CPU, ids=lambda known: known.name)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_guard_is_on_exactly_if_the_kernel_is_faulty_and_then_mends_it(known):
    faulty = not (is_right(known, sliced) and is_right(known, transposed))
    guard.install(known)
    assert is_right(known, sliced) and is_right(known, transposed)
    (status,) = guard.status()
    assert (status.state, status.hits > 0) == (("on", True) if faulty else ("disarmed", False))


def test_a_linear_layer_on_one_vector_keeps_to_its_target():
    guard.install(*guard.CATALOGUE)
    block = torch.full((4,), 9.0)
    torch.nn.functional.linear(torch.ones(1), torch.tensor([[1.0], [2]]), out=block[::2])
    assert block.tolist() == [1, 9, 2, 9]
    assert [status.name for status in guard.status() if status.hits] == ["cpu-linear-strided-out"]
