"""A backend that keeps a running sum of halves in half, as TVM does."""

import numpy as np
import pytest

from opvet._dialects import Precision, dialect
from opvet._judge import Verdict, judge
from opvet._program import Node, Program, Ref, Tensor

STATED = Precision(rounds_partial_sums=True, sums_in_half=True)


def running_product(left, right):
    return np.add.accumulate(left[:, :, None] * right[None], 1, np.float16)[:, -1]


def verdict(left, right, result, precision):
    node = Node("MatMul", {"A": Ref("a"), "B": Ref("b")}, ("y",))
    program = Program("onnx", {"a": Tensor.of(left), "b": Tensor.of(right)}, (node,), ("y",), {"": 20})
    return judge(program, dialect("onnx").evaluate(program), {"y": result}, precision, lambda: None).verdict


@pytest.fixture(params=range(3))
def operands(request):
    random = np.random.default_rng(request.param)
    return random.normal(size=(8, 4096)).astype(np.float16), random.normal(size=(4096, 8)).astype(np.float16)


def test_its_rounding_is_imprecise_only_if_it_says_so(operands):
    result = running_product(*operands)
    assert verdict(*operands, result, STATED) is Verdict.IMPRECISE
    assert verdict(*operands, result, Precision(rounds_partial_sums=True)) is Verdict.WRONG


def test_terms_that_are_left_out_are_wrong_all_the_same(operands):
    left, right = operands
    assert verdict(left, right, running_product(left[:, :-64], right[:-64]), STATED) is Verdict.WRONG


def test_a_sum_that_stops_growing_is_wrong():
    left, right = np.ones((1, 4096), np.float16), np.ones((4096, 1), np.float16)
    assert verdict(left, right, running_product(left, right), STATED) is Verdict.WRONG
