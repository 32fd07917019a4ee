"""The catalogue's guards for the CPU, on the stock kernels that they are for."""

import pytest
import torch

from opvet import guard
from opvet.guard._operator import operator, tensors_in

ON_THE_CPU = [known for known in guard.CATALOGUE if known.device == "cpu"]
STRIDED_OUT = [known for known in ON_THE_CPU if known.name.endswith("-out")]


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


@pytest.mark.parametrize(
    "known", [known for known in STRIDED_OUT if known.probe], ids=lambda known: known.name
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_guard_is_on_exactly_if_the_kernel_is_faulty_and_then_mends_it(known):
    faulty = not (is_right(known, sliced) and is_right(known, transposed))
    guard.install(known)
    assert is_right(known, sliced) and is_right(known, transposed)
    (status,) = guard.status()
    assert (status.state, status.hits > 0) == (("on", True) if faulty else ("disarmed", False))


IMAGES = torch.tensor([1.0, 2]).reshape(2, 1, 1, 1)
FIRST = torch.zeros(2, 1, 1, 1, dtype=torch.int64)
RESIZING = {
    "aten.linear.out": (torch.ones(1), torch.tensor([[1.0], [2]])),
    "aten.adaptive_avg_pool2d.out": (IMAGES, [1, 1]),
    "aten.max_pool3d_with_indices.out": (IMAGES[..., None], [1, 1, 1]),
    "aten.max_unpool2d.out": (IMAGES, FIRST, [1, 1]),
    "aten.binary_cross_entropy.out": (torch.full((2,), 0.5), torch.ones(2)),
    "aten.soft_margin_loss.out": (torch.ones(2), torch.ones(2)),
}


@pytest.mark.parametrize("name", [one.op for one in STRIDED_OUT if not one.probe])
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_a_kernel_that_resizes_its_target_keeps_to_it_when_guarded(name):
    op = operator(name)
    expected = tensors_in(op.overload.overloadpacket(*RESIZING[name]))
    blocks = [each.new_full((*each.shape, 2), 99) for each in expected]
    guard.install(*guard.CATALOGUE)
    op.overload(
        *RESIZING[name], **{key: block[..., 0] for key, block in zip(op.targets, blocks, strict=True)}
    )
    for block, each in zip(blocks, expected, strict=True):
        assert torch.equal(block[..., 0], each) and (block[..., 1] == 99).all()
    assert sum(status.hits for status in guard.status()) == 1


@pytest.mark.parametrize("median", [torch.median, torch.nanmedian])
def test_the_median_of_a_broadcast_is_its_one_value_when_guarded(median):
    guard.install(*guard.CATALOGUE)
    rows = torch.tensor([1.0, 9, 9])[:1].expand(3)
    assert (median(rows, 0).values, median(torch.tensor(4.0), 0).values) == (1, 4)
    assert [status.name for status in guard.status() if status.hits] == [f"cpu-{median.__name__}-broadcast"]


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_an_antialiased_column_is_right_when_guarded(mode):
    x = torch.arange(15.0).reshape(1, 1, 5, 3) ** 2
    row = torch.nn.functional.interpolate(x.mT, (1, 7), mode=mode, antialias=True)
    guard.install(*guard.CATALOGUE)
    assert torch.allclose(torch.nn.functional.interpolate(x, (7, 1), mode=mode, antialias=True), row.mT)
