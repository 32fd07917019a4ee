"""A part of `benchmarks.mutations`: every operator and dtype, each on one kind of values."""

import mutations
import pytest
from mutations import methods, samples

SOURCES = {
    "methods": (methods.of_methods, 1500),
    "aten": (lambda: samples.of_operators("aten", kinds=1), 10_000),
    "onnx": (lambda: samples.of_operators("onnx", kinds=1), 3000),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SOURCES)
def test_spoiled_results_fail_and_allowed_ones_pass(name):
    source, least = SOURCES[name]
    score = mutations.score(source())
    assert score.total("spoiled") > least
    assert not score.accused
    assert score.total("caught") >= 0.995 * score.total("spoiled"), score.missed
    assert score.total("allowed ok") >= 0.99 * score.total("allowed")
