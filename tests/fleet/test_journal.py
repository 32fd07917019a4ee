"""All that the judge says of a case can be written to a journal."""

import json

import pytest
import torch
from judging import judged, normal

from opvet._fleet.codec import decoded, encoded
from opvet._judge import Outcome


@pytest.mark.parametrize("scale", [1.01, 2])
def test_a_faulty_sum_is_read_back_as_it_was_written(scale):
    operands = normal(64, 64, dtype=torch.bfloat16), normal(64, 64, dtype=torch.bfloat16, seed=1)
    outcome = judged(torch.mm, operands, lambda a, b: (a.float() @ b.float() * scale).bfloat16())
    assert outcome.verdict == "wrong" and outcome.expected.node_terms
    text = json.dumps(encoded(outcome))
    assert json.dumps(encoded(decoded(json.loads(text), Outcome))) == text
