"""What `opvet kernel` learns from one example: which extents go together, and what each tensor holds."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import randn

from opvet._backends.worker.kernel_file import UserKernel
from opvet._commands.kernel.cases import CaseMaker
from opvet._commands.kernel.claim import Claim
from opvet._commands.kernel.example import Example, tensor_from
from opvet._errors import InvalidProgram


def claim_of(reference, *inputs, accepts=None):
    return Claim(Example(UserKernel(None, reference, inputs, accepts), False))


def ties(claim):
    """Each dimension as text. A question mark follows an extent that may stay 1."""
    return {
        " ".join(sorted(f"{name}{at}{'?' * ((name, at) in each.optional)}" for name, at in each.slots))
        for each in claim.dimensions
    }


def rotary(q, k, cos):
    def turned(x):
        return x * cos[:, None] + torch.cat(x.chunk(2, -1)[::-1], -1)

    return turned(q), turned(k)


ROTARY = {"cos0? k0 q0", "q1", "k1", "cos1 k2 q2", "cos2 k3 q3"}


@pytest.mark.parametrize(
    ("reference", "inputs", "expected"),
    [
        (lambda a, b: a @ b, (randn(8, 8), randn(8, 8)), {"a0", "a1 b0", "b1"}),
        (lambda a, b: a @ b, (randn(1024, 512), randn(512, 1024)), {"a0", "a1 b0", "b1"}),
        (lambda x, y: x + y, (randn(1, 8), randn(1, 8)), {"x0 y0", "x1 y1"}),
        (lambda x, scale: x * scale, (randn(4, 8), randn(4, 1)), {"scale0 x0", "x1"}),
        (lambda x, scale: x.sum() * scale, (randn(4), randn(1)), {"x0"}),
        (lambda x, n_cols: x.sum(-1) / n_cols, (randn(4, 8), 8), {"x0", "n_cols0 x1"}),
        (lambda x, shape: F.layer_norm(x, shape), (randn(4, 8), (8,)), {"x0", "shape0 x1"}),
        (lambda x, k: x.topk(k)[0], (randn(4, 8), 4), {"x0", "x1"}),
        (lambda x, w: F.glu(x) * w, (randn(3, 16), randn(8)), {"x0", "w0 x1"}),
        (lambda x, scratch: x * 2, (randn(4, 8), randn(4)), {"scratch0 x0", "x1"}),
        (rotary, (randn(1, 4, 6, 8), randn(1, 4, 6, 8), randn(1, 6, 8)), ROTARY),
        (rotary, (randn(2, 4, 6, 8), randn(2, 3, 6, 8), randn(1, 6, 8)), ROTARY),
    ],
)
def test_extents_go_together_as_the_reference_needs(reference, inputs, expected):
    assert ties(claim_of(reference, *inputs)) == expected


def test_an_extent_keeps_the_step_that_the_reference_or_accepts_needs():
    def steps(*given, **more):
        return [each.step for each in claim_of(*given, **more).dimensions]

    assert steps(lambda x: x.unflatten(-1, (-1, 32)), randn(4, 128)) == [1, 32]
    assert steps(torch.relu, randn(4, 128), accepts=lambda x: x.shape[1] % 8 == 0) == [1, 8]
    assert steps(lambda x: torch.cat(x.chunk(2, -1)[::-1], -1), randn(3, 8)) == [1, 2]


def test_fewer_query_heads_than_key_heads_are_not_claimed():
    claim = claim_of(lambda q, k: q * k.repeat_interleave(len(q) // len(k), 0), randn(4, 8), randn(2, 8))
    program = CaseMaker(claim, "kernel.grouped").program({}, 0)
    claim.require_claimed(program)
    with pytest.raises(InvalidProgram):  # the reference takes them, and broadcasts to an empty result
        claim.require_claimed(replace(program, inputs={**program.inputs, "q": tensor_from(randn(1, 8))}))


def draws(claim, name, sizes):
    for seed, chosen in enumerate(("usual", *claim.kinds[name].classes)):
        yield claim.drawn(sizes, claim.dtype, {name: chosen}, seed)[name].values


@pytest.mark.parametrize(
    ("example", "holds"),
    [
        (randn(4, 8).softmax(-1), lambda y: y.min() >= 0 and np.allclose(y.sum(-1), 1)),
        (randn(4, 8).log_softmax(-1), lambda y: np.allclose(np.exp(y).sum(-1), 1)),
        ((randn(4, 8) > 0).float(), lambda y: set(y.flat) <= {0, 1}),
        (torch.full((4, 8), -torch.inf).triu(1), lambda y: set(y.flat) <= {0, -np.inf}),
        (randn(4, 4).repeat(1, 2), lambda y: (y[:, :10] == y[:, 10:]).all()),
        (randn(4, 8).triu(), lambda y: (y == np.triu(y)).all()),
        (-torch.rand(4, 8), lambda y: y.max() <= 0),
        (torch.rand(4, 8), lambda y: 0 <= y.min() <= y.max() <= 1),
    ],
)
def test_a_tensor_keeps_its_kind(example, holds):
    claim = claim_of(lambda x, y: x + y, randn(4, 8), example)
    drawn = [each for each in draws(claim, "y", {("y", 0): 5, ("y", 1): 20}) if not np.isnan(each).any()]
    assert len(drawn) > 3 and all(map(holds, drawn))


@pytest.mark.parametrize("example", [torch.rand(4, 8), torch.ones(4, 8), torch.zeros(4, 8)])
def test_values_that_promise_nothing_take_both_signs(example):
    assert any(each.min() < 0 < each.max() for each in draws(claim_of(lambda x: x * 2, example), "x", {}))


def test_indices_follow_the_extent_that_they_point_into():
    claim = claim_of(lambda x, labels: F.cross_entropy(x, labels), randn(8, 8), torch.arange(8).flip(0))
    for classes in (3, 300):
        drawn = np.concatenate(list(draws(claim, "labels", {("x", 1): classes})))
        assert (drawn.min(), drawn.max()) == (0, classes - 1)


def test_offsets_still_cut_their_tensor_into_runs():
    offsets = torch.tensor([0, 3, 10])
    claim = claim_of(lambda x, offsets: x.split(offsets.diff().tolist())[-1], randn(10), offsets)
    for drawn in draws(claim, "offsets", {("x", 0): 50, ("offsets", 0): 6}):
        assert (drawn[0], drawn[-1]) == (0, 50) and (np.diff(drawn) > 0).all()
