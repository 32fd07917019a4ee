"""A part of `benchmarks.mutations`: every operator and dtype, each on one kind of values."""

from itertools import chain

import mutations
import pytest
from mutations import methods, samples


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_spoiled_results_fail_and_allowed_ones_pass():
    operators = (samples.of_operators(dialect, kinds=1) for dialect in ("aten", "onnx"))
    score = mutations.score(chain(methods.of_methods(), *operators), every=4)
    assert score.total("spoiled") > 8000
    assert not score.accused
    assert score.total("caught") >= 0.995 * score.total("spoiled"), score.missed
    assert score.total("allowed ok") >= 0.99 * score.total("allowed")
