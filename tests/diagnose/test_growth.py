"""A diagnosis tries no case whose result would take the machine's memory."""

import pytest

from opvet._diagnose.cached_checker import CachedChecker
from opvet._diagnose.growth import foreseen
from opvet._judge import Outcome, Verdict
from opvet._program import Node, Program, Ref, Tensor


def correlation(*shape):
    node = Node("aten.corrcoef", {"self": Ref("x")}, ("y",))
    return Program("aten", {"x": Tensor(shape, "float32")}, (node,), ("y",))


@pytest.mark.parametrize("shape, size", [((2**20, 2), 2**40), ((2, 2**20), 4), ((3, 3), 0)])
def test_a_result_s_size_is_told_from_miniatures(shape, size):
    assert foreseen(correlation(*shape)) == size


def test_a_case_whose_result_is_the_square_of_a_long_extent_is_not_tried():
    lab = CachedChecker(checker=None)
    assert lab.size(correlation(2, 10_000)) == 20_004
    assert not lab.valid(correlation(10_000, 2))
    assert lab.outcome(correlation(10_001, 2)) is None


def test_a_probe_whose_input_is_far_larger_than_the_case_first_seen_is_not_tried():
    lab = CachedChecker(checker=None)
    lab.make_room(correlation(2, 8), Outcome(Verdict.WRONG, ""))
    assert lab.valid(correlation(2, 1 << 16))
    assert not lab.valid(correlation(2, 1 << 31))
