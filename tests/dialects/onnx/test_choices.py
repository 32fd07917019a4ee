"""Where ONNX leaves a choice, each of the choices passes and nothing else does."""

from itertools import permutations

import numpy as np
import pytest
from dialects.onnx.graphs import graph, one, result, verdict
from numpy import float16 as f16
from numpy import float32 as f32
from numpy import inf, nan

from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._dialects import Precision
from opvet._judge import Verdict
from opvet._program import Symbol

LOWEST = np.finfo(f32).min
GAPPED = f32([1, 9, nan, 4, 7])
REPEATS = {"x": f32([0, 0]), "i": [0, 0, 0, 1], "v": f32([1, 2, 4, 8])}
OVERHANG = {"kernel_shape": [2], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}


def cast(values, dtype, opset=25, **attributes):
    return one("Cast", opset, f32(values), to=Symbol("dtype", dtype), **attributes)


# A Program, the results that are allowed, and some that are not.
SETS = {
    "a minimum over NaN": (one("ReduceMin", 18, GAPPED), [nan, 1], [4, 9, inf]),
    "a maximum of NaN alone": (one("ReduceMax", 18, f32([nan])), [nan, -inf], [0, LOWEST]),
    "an empty maximum": (one("ReduceMax", 13, f32([])), [-inf], [0, nan, LOWEST]),
    "a pool over NaN": (one("GlobalMaxPool", 18, GAPPED[None, None]), [nan, 9], [7, 0]),
    "a window with NaN": (
        one("MaxPool", 18, f32([[[nan, 1, 5, nan, nan, nan]]]), kernel_shape=[2], strides=[2]),
        [[nan, nan, nan], [1, 5, -inf], [1, nan, nan]],
        [[5, 5, nan], [1, 5, LOWEST]],
    ),
    "the larger of NaN and a number": (
        one("Max", 18, f32([nan, 1]), f32([2, nan])),
        [[nan, nan], [2, 1], [nan, 1]],
        [[0, 1], [inf, nan]],
    ),
    "the index of a maximum over NaN": (
        one("ArgMax", 18, f32([1, nan, 9, nan, 4])),
        [1, 2, 3],
        [0, 4, 5, -1],
    ),
    "the mark of a maximum over NaN": (
        one("Hardmax", 18, f32([1, nan, 9])),
        [[0, 1, 0], [0, 0, 1], [0, 0, 0]],
        [[1, 0, 0], [0, 0, 2]],
    ),
    "a product that is scaled by 0": (
        one("Gemm", 18, f32([[inf]]), f32([[1]]), f32([[5]]), alpha=0.0),
        [nan, 5],
        [0, inf],
    ),
    "a clipped NaN": (one("Clip", 18, f32([nan]), f32(-1), f32(6)), [nan, -1, 6], [0, inf]),
    "a bound that is NaN": (one("Clip", 18, f32([3]), f32(nan), f32(6)), [nan, 3, 6], [0]),
    "a rectified NaN": (one("Relu", 18, f32([nan])), [nan, 0], [1, -inf]),
    "a gate at minus infinity": (one("Gelu", 20, f32([-inf])), [nan, 0], [1]),
    "the soft sign of infinity": (one("Softsign", 18, f32([-inf])), [nan, -1], [1, 0]),
    "repeated scatter indices": (
        one("ScatterElements", 18, *REPEATS.values()),
        [[1, 8], [2, 8], [4, 8]],
        [[nan, 8], [0, 8], [7, 8], [8, 8], [2.001, 8], [1, 4]],
    ),
    "repeated rows": (
        one("ScatterND", 18, f32([[0, 0]]), [[0], [0]], f32([[1, 2], [3, 4]])),
        [[1, 2], [3, 4], [1, 4]],
        [[2, 1], [nan, 4]],
    ),
    "a scattered maximum over NaN": (
        one("ScatterElements", 18, f32([0]), [0, 0, 0], f32([5, nan, 2]), reduction="max"),
        [nan, 5],
        [2, 0],
    ),
    "repeated indices to unpool": (
        one("MaxUnpool", 18, f32([[[5, 7]]]), [[[1, 1]]], kernel_shape=[2], strides=[1]),
        [[0, 5, 0], [0, 7, 0]],
        [[0, 12, 0], [0, nan, 0]],
    ),
    "squares without axes": (one("ReduceSumSquare", 18, f32([3]), noop_with_empty_axes=1), [9], [3]),
    "magnitudes without axes": (one("ReduceL1", 18, f32([-3]), noop_with_empty_axes=1), [3], [-3]),
    "one divisor for all windows": (
        one("AveragePool", 22, f32([[[3, 3, 3], [6, 6, 6]]]), **OVERHANG),
        [[3, 3, 6, 6], [3, 1.5, 6, 3], [3, 1.5000001, 6, 3]],
        [[3, 1.5, 6, 6], [3, 1.53, 6, 3]],
    ),
    "infinity to an unsigned-zero float": (cast([inf], "float8_e4m3fnuz"), [240], [nan, 0]),
    "the same before opset 24": (cast([-inf], "float8_e5m2fnuz", 21), [nan], [-57344]),
    "saturating to a power of two": (
        cast([inf, 3e38, 0, 2.0**-140], "float8_e8m0fnu"),
        [[2.0**127, 2.0**127, 2.0**-127, 2.0**-127]],
        [[nan, 2.0**127, 2.0**-127, 2.0**-127], [2.0**127, 2.0**127, 1, 2.0**-127]],
    ),
    "not saturating to one": (
        cast([inf, 0, 3], "float8_e8m0fnu", saturate=0, round_mode="nearest"),
        [[nan, nan, 4]],
        [[2.0**127, nan, 4], [nan, 2.0**-127, 4]],
    ),
    "arithmetic after repeated indices": (
        graph("t = ScatterElements(x, i, v) y = Mul(t, t)", **REPEATS),
        [[1, 64], [4, 64], [16, 64]],
        [[nan, 64], [9, 64], [1, 63]],
    ),
    "a minimum over NaN inside a graph": (
        graph("t = ReduceMin(x) y = Exp(t)", x=GAPPED),
        [nan, np.e],
        [np.exp(4), 2.8],
    ),
    "a sum of the top in any order": (
        graph("t, j = TopK<sorted=0>(x, k) y = ReduceSum(t)", x=f32([1, 2, 4, 8]), k=[3]),
        [14],
        [13, nan],
    ),
    "a value that overflows between two nodes": (
        graph("t = Mul(x, x) y = Sqrt(t)", x=f16([300])),
        [inf, 300],
        [nan, 0, 256],
    ),
}


@pytest.mark.parametrize("name", SETS)
def test_each_choice_passes_and_nothing_else(name):
    program, allowed, others = SETS[name]
    assert [verdict(program, each) for each in allowed] == ["ok"] * len(allowed)
    assert [verdict(program, each) for each in others] == ["wrong"] * len(others)


PLANES = f32([[[[1, inf]], [[2, 4]]]])

# A Program, a result that is no fault and proves nothing, and some that are faults.
LOSSES = {
    "a sum that overflows on the way": (one("ReduceSum", 18, f32([3e38, 3e38, -3e38])), inf, [0, 1e38]),
    "integers that saturate": (one("ReduceSum", 18, np.int32([2**30] * 3)), 2**31 - 1, [0]),
    "squares that vanish": (one("ReduceL2", 18, f16([0.001, 0.001])), 0, [1, nan]),
    "an infinity in one image of two": (
        one("Resize", 18, PLANES, None, f32([1, 1, 1, 2]), mode="linear"),
        [nan, nan, nan, nan, 2, 2.5, 3.5, 4],
        [[1, inf, inf, nan, nan, 2.5, 3.5, 4], [1, 7, inf, nan, 2, 2.5, 3.5, 4]],
    ),
    "an infinity through a convolution": (
        one("Conv", 18, PLANES.swapaxes(0, 1), np.ones((1, 1, 1, 1), f32)),
        [nan, nan, 2, 4],
        [[1, inf, nan, 4], [7, inf, 2, 4], [1, 0, 2, 4]],
    ),
    "a softmax of nothing but masks": (one("Softmax", 18, f32([-inf, -inf])), [0.5, 0.5], [[1, 1], [-3, 0]]),
    "a query that sees no key": (
        one("Attention", 23, *[np.ones((1, 1, 1, 1), f32)] * 3, np.zeros((1, 1), bool)),
        nan,
        [1],
    ),
    "a sample of one image of two": (
        one("GridSample", 20, PLANES, f32([[[[-0.5, 0]]]]), mode="nearest"),
        [nan, 2],
        [[1, nan], [7, 2]],
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_an_element_may_be_lost_only_in_the_way_that_arithmetic_loses_it(name):
    program, lost, others = LOSSES[name]
    assert verdict(program, lost) == "undecided"
    assert [verdict(program, each) for each in others] == ["wrong"] * len(others)


def test_an_unsorted_top_is_the_right_set_with_its_own_indices():
    x = f32([1, 5, 3, 3, 9])
    program = one("TopK", 18, x, [3], outputs=("y", "i"), sorted=0)
    for indices in map(list, [*permutations([1, 2, 4]), *permutations([1, 3, 4])]):
        assert verdict(program, x[indices], indices) == "ok"
    for values, indices in [
        ([9, 9, 9], [4, 4, 4]),
        ([9, 5, 3], [1, 4, 2]),
        ([5, 9, 3], [4, 1, 2]),
        ([9, 5, 1], [4, 1, 0]),
        ([9, 5, 3], [4, 1, 0]),
        ([9, 5, 3], [4, 1, 7]),
    ]:
        assert verdict(program, values, indices) == "wrong"


def test_the_values_of_an_unsorted_top_must_all_come_without_their_indices():
    program = graph("y, j = TopK<sorted=0>(x, k)", x=f32([1, 5, 3, 9]), k=[3])
    assert [verdict(program, each) for each in ([3, 9, 5], [9, 9, 5])] == ["ok", "wrong"]


def test_a_nan_in_a_top_leaves_the_numbers_in_their_order():
    program = one("TopK", 18, GAPPED, [2], outputs=("y", "i"))
    verdicts = [verdict(program, GAPPED[each], each) for each in ([1, 4], [2, 1], [1, 2], [4, 3], [2, 4])]
    assert verdicts == ["ok", "ok", "ok", "wrong", "wrong"]


def test_a_pool_s_index_points_at_its_value_in_its_window():
    program = one("MaxPool", 18, f32([[[5, 5, 5, nan]]]), outputs=("y", "i"), kernel_shape=[2], strides=[2])
    allowed = [([5, nan], [0, 3]), ([5, nan], [1, 3]), ([5, 5], [1, 2])]
    others = [([5, nan], [2, 3]), ([5, 5], [0, 1]), ([5, nan], [0, 2]), ([5, nan], [0, 77])]
    assert [verdict(program, *each) for each in allowed + others] == ["ok"] * 3 + ["wrong"] * 4


def test_where_the_choices_are_too_many_to_try_only_what_depends_on_them_is_undecided():
    random = np.random.default_rng(0)
    v = random.normal(size=400).astype(f32)
    body = "t = ScatterElements(x, i, v) y = CumSum(t, a)"
    program = graph(body, x=np.ones(11, f32), i=1 + np.arange(400) % 10, v=v, a=0)
    mixed = np.cumsum([1, *v[10 * random.integers(0, 40, 10) + np.arange(10)]])
    assert verdict(program, np.cumsum([1, *v[:10]])) == "ok"
    assert verdict(program, mixed) == "undecided"
    for place, value in [(0, 2), (5, nan), (5, 1e4)]:
        assert verdict(program, np.where(np.arange(11) == place, value, mixed)) == "wrong"


def test_a_choice_may_be_rounded_to_the_type_that_the_backend_states():
    program = one("ReduceMin", 18, f32([1.003, nan]))
    assert verdict(program, 1, precision=Precision({"float32": "bfloat16"})) == "ok"
    assert verdict(program, 1) == "wrong"


def test_a_negative_number_has_no_power_of_two():
    program = cast([-3, 3], "float8_e8m0fnu")
    assert result(program)[1] == 4
    assert [verdict(program, each) for each in ([nan, 4], [nan, 2])] == ["undecided", "wrong"]


def test_openvino_s_minimum_passes_only_if_it_is_nan_or_the_least_number():
    openvino = pytest.importorskip("openvino")
    with Checker(Worker(BackendSpec("openvino"))) as checker:
        assert checker.check(one("ReduceMin", 18, f32([1, 9, 3, 4, 7]))).verdict is Verdict.OK
        outcome = checker.check(one("ReduceMin", 18, GAPPED))
    (got,) = outcome.actual["y"]
    assert outcome.verdict is (Verdict.OK if got == 1 or np.isnan(got) else Verdict.WRONG), (
        openvino.__version__
    )


@pytest.mark.parametrize(
    "body", ["y = Softplus(x)", "t = Gather(x, i) y = Softplus(t)", "t = Add(x, z) y = Softplus(t)"]
)
def test_softplus_of_a_negative_number_may_be_an_ulp_of_it_off_behind_any_node(body):
    """These are OpenVINO's results."""
    operands = {"x": f32([-18.04, -10.3, -5, 0]), "i": [0, 1, 2, 3, 0], "z": f32([[0]])}
    program = graph(
        body, **{name: values for name, values in operands.items() if f"{name})" in body or name == "x"}
    )
    size = result(program).size
    assert verdict(program, [-1.9073486e-06, 3.4332275e-05, 6.7152977e-03, 0.6931472, 0][:size]) == "ok"
    assert verdict(program, [0, 0, 6.7152977e-03, 0.6931472, 0][:size]) != "ok"
    assert verdict(program, [0, 3.4e-05, 0, 0.6931472, 0][:size]) == "wrong"
