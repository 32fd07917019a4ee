"""A finding says so if it breaks only a convention."""

import numpy as np
import pytest
import torch
from dialects.onnx.graphs import graph, one

from opvet._dialects import dialect
from opvet._dialects.aten.record import record
from opvet._dialects.conventions import broken_convention
from opvet._judge import Verdict, judge
from opvet._program import Symbol

u8, f32 = np.uint8, np.float32
LEFT, RIGHT = u8([1, 9]), u8([2, 2])


def aten(function, *operands):
    return record(function, [torch.tensor(each) for each in operands]).program


def remark(program, values):
    expected = dialect(program.dialect).evaluate(program)
    actual = {name: np.array(values, value.dtype) for name, value in expected.values.items()}
    outcome = judge(program, expected, actual)
    assert outcome.verdict is Verdict.WRONG
    name = outcome.subject
    right = expected.values[name].data
    return broken_convention(program, name, right, actual[name], right != actual[name])


@pytest.mark.parametrize(
    "program",
    [
        one("Sub", 18, LEFT, RIGHT),
        graph("t = Identity(a) y = Sub(t, b)", a=LEFT, b=RIGHT),
        aten(torch.sub, LEFT, RIGHT),
        aten(torch.Tensor.sub_, LEFT, RIGHT),
    ],
)
def test_an_overflow_that_saturates_breaks_a_convention_unless_more_is_wrong(program):
    assert "does not fit uint8" in remark(program, [0, 7])
    assert remark(program, [0, 8]) == remark(program, [255, 8]) == ""


def test_a_running_sum_overflows_in_its_terms_and_not_in_its_axis():
    program = one("CumSum", 18, np.int64([2**62, 2**62]), np.int64(0))
    assert "does not fit int64" in remark(program, [2**62, 2**63 - 1])
    assert remark(program, [0, -(2**63)]) == ""


@pytest.mark.parametrize(
    "program",
    [
        one("Cast", 18, f32([1.7, -2.5, 3.2]), to=Symbol("dtype", "int32")),
        aten(torch.Tensor.int, f32([1.7, -2.5, 3.2])),
    ],
)
def test_a_cast_that_rounds_to_nearest_breaks_a_convention_and_one_that_rounds_up_does_not(program):
    assert "rounds to nearest" in remark(program, [2, -2, 3])
    assert "rounds to nearest" in remark(program, [2, -3, 3])
    assert remark(program, [2, -2, 4]) == ""


def test_what_the_specification_states_is_no_convention():
    assert remark(one("Cast", 18, np.int16([200]), to=Symbol("dtype", "int8")), [127]) == ""
    assert remark(one("Add", 18, f32([3e38]), f32([3e38])), [0]) == ""
