"""The remedies for exported graphs keep the meaning of a call."""

import math

import pytest
import torch

from opvet._remedy.aten.graph_only import compare_difference, in_five_axes
from opvet.guard._operator import operator

VALUES = torch.tensor([-math.inf, -3e38, -1.0, -0.0, 0.0, 1e-44, 1.0, 3e38, math.inf, math.nan])


@pytest.mark.parametrize("remedy", [compare_difference, in_five_axes])
@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_a_comparison_gives_the_same_for_every_pair_of_awkward_values(remedy, name):
    result = remedy(operator(f"aten.{name}.Tensor"), self=VALUES[:, None], other=VALUES)
    assert torch.equal(result, getattr(torch, name)(VALUES[:, None], VALUES))


def test_integers_are_not_compared_by_their_difference():
    extremes = torch.tensor([127, -128], dtype=torch.int8)
    assert compare_difference(operator("aten.gt.Tensor"), self=extremes, other=extremes) is NotImplemented
