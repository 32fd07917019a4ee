"""Inverses of matrices that rounding makes singular."""

import pytest
import torch
from judging import normal, verdict

from opvet._judge import Verdict

INVERSES = [torch.linalg.inv, torch.inverse, torch.pinverse, lambda x: torch.linalg.tensorinv(x, 1)]


@pytest.mark.parametrize("invert", INVERSES)
def test_an_inverse_with_no_sure_digit_is_undecided(invert):
    matrix = normal(4, 4)
    matrix[:2, 0] = matrix[:2, 1] = -1e9
    assert verdict(invert, [matrix], lambda x: 2.5 * invert(x.double()).float()) is Verdict.UNDECIDED


@pytest.mark.parametrize("invert", INVERSES)
def test_the_inverse_of_an_ordinary_matrix_is_judged(invert):
    assert verdict(invert, [normal(4, 4)], invert) is Verdict.OK
    assert verdict(invert, [normal(4, 4)], lambda x: 1.01 * invert(x)) is Verdict.WRONG


def test_rows_of_very_different_scales_leave_an_inverse_to_be_judged():
    matrix = torch.diag(torch.tensor([1e9, 1.0, 1e-3]))
    assert verdict(torch.linalg.inv, [matrix], lambda x: 1.01 * torch.linalg.inv(x)) is Verdict.WRONG
