"""A diagnosis tries no case whose result would take the machine's memory."""

import tracemalloc

import numpy as np
import pytest

from opvet._diagnose.cached_checker import CachedChecker
from opvet._diagnose.growth import foreseen
from opvet._diagnose.holding import Walk
from opvet._diagnose.survey import Survey
from opvet._judge import Outcome, Verdict
from opvet._program import Node, Program, Ref, Tensor, resize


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


def test_a_proposal_that_grows_many_axes_at_once_is_refused_without_being_built():
    given = Tensor((3,) * 5, "float16", np.ones((3,) * 5, np.float16))
    program = Program("aten", {"x": given}, (Node("aten.neg", {"self": Ref("x")}, ("y",)),), ("y",))
    lab = CachedChecker(checker=None)
    lab.make_room(program, Outcome(Verdict.WRONG, ""))
    tracemalloc.start()
    try:
        proposals = {each.inputs["x"].shape: each for each in resize.resized(program, "x", 0, 40)}
        assert not lab.valid(proposals[(40,) * 5])
        assert tracemalloc.get_traced_memory()[1] < 1 << 24
    finally:
        tracemalloc.stop()
    assert (proposals[40, 3, 3, 3, 3].inputs["x"].values == 1).all()


def test_a_walk_reads_no_fact_of_a_case_that_is_too_large_to_try():
    survey = Survey(CachedChecker(checker=None), correlation(2, 8), Outcome(Verdict.WRONG, ""))
    read = []
    proposals = [correlation(2, 1 << 31), correlation(2, 9)]
    assert Walk(survey, survey.samples)._first(survey.program, [proposals], read.append) is None
    assert [each.program for each in read] == proposals[1:]
