"""What the reference computes, refuses and leaves open."""

import numpy as np
import pytest
from dialects.onnx.graphs import graph, one, result, verdict
from numpy import float16 as f16
from numpy import float32 as f32
from numpy import inf, nan

from opvet._backends import Reply, ReplyStatus
from opvet._backends.check.replies import judge_reply
from opvet._dialects import Noise, Precision, Trait
from opvet._dialects import onnx as dialect
from opvet._errors import InvalidProgram, NoReference
from opvet._program import Node, Program, Ref, Symbol, Tensor

i32, i64, u8 = np.int32, np.int64, np.uint8


def ones(*shape):
    return np.ones(shape, f32)


def to(dtype):
    return Symbol("dtype", dtype)


RIGHT = {
    "a real signal may lack its axis of parts": (
        one("STFT", 17, f32([[1, 2]]), i64(1), ones(2)),
        [[[[3, 0], [-1, 0]]]],
    ),
    "ceil_mode does not count cells beyond the padding": (
        one(
            "AveragePool",
            18,
            ones(1, 1, 4),
            kernel_shape=[3],
            strides=[2],
            pads=[1, 1],
            ceil_mode=1,
            count_include_pad=1,
        ),
        [[[2 / 3, 1, 1 / 2]]],
    ),
    "a fraction is truncated before it becomes a boolean": (
        graph("t = Cast<to=6>(x) y = Cast<to=9>(t)", x=f32([0.5, -0.9, 1.5])),
        [False, False, True],
    ),
    "an integer wraps before it becomes a boolean": (
        graph("t = Cast<to=6>(x) y = Cast<to=9>(t)", x=i64([2**32, 3])),
        [False, True],
    ),
    "padded zeros win a maximum": (
        graph("t = Pad(x, p) y = MaxPool<kernel_shape=[2]>(t)", x=-ones(1, 1, 2), p=[0, 0, 1, 0, 0, 0]),
        [[[0, -1]]],
    ),
    "padded zeros count in an average": (
        graph("t = Pad(x, p) y = AveragePool<kernel_shape=[2]>(t)", x=ones(1, 1, 2), p=[0, 0, 1, 0, 0, 0]),
        [[[0.5, 1]]],
    ),
    "a large mean costs no variance": (
        one("LayerNormalization", 17, f32([40000, 40002]), ones(2), epsilon=0.0),
        [-1, 1],
    ),
    "a dropped axis broadcasts along the other": (
        graph("m = ReduceMean<axes=[-1], keepdims=0>(x) y = Sub(x, m)", 17, x=f32([[0, 2], [10, 30]])),
        [[-1, -18], [9, 10]],
    ),
    "Softmax before opset 13 takes all trailing axes": (
        one("Softmax", 11, ones(1, 2, 2), axis=1),
        [[[0.25, 0.25], [0.25, 0.25]]],
    ),
    "SAME_UPPER crops the end of a transposed convolution": (
        one("ConvTranspose", 13, f32([[[1, 2]]]), f32([[[1, 10]]]), auto_pad="SAME_UPPER"),
        [[[1, 12]]],
    ),
    "integer division keeps every digit, and truncates": (
        one("Div", 14, i32([2**30 + 1, -7]), i32([1, 2])),
        [2**30 + 1, -3],
    ),
    "a remainder keeps every digit": (one("Mod", 13, i64([2**60 + 1, -1]), i64([2, 3])), [1, 2]),
    "an integer product is exact past float64": (
        one("MatMul", 13, i64([[2**40 + 1, 1]]), i64([[2**20 + 1], [1]])),
        [[(2**40 + 1) * (2**20 + 1) + 1]],
    ),
    "unsigned subtraction wraps": (one("Sub", 14, u8([1]), u8([2])), [255]),
    "negative indices count from the back": (
        one("GatherElements", 13, f32([[1, 2], [inf, 4]]), [[-1], [-1]], axis=1),
        [[2], [4]],
    ),
    "negative coordinates count from the back": (
        one("GatherND", 13, f32([[1, 2], [3, inf]]), [[-1, -2]]),
        [3],
    ),
    "an infinity is unpooled alone": (
        one("MaxUnpool", 18, f32([[[inf, 1]]]), [[[1, 2]]], kernel_shape=[2], strides=[2]),
        [[[0, inf, 1, 0]]],
    ),
    "Asinh does not cancel": (one("Asinh", 18, f32([-1e30])), [-np.log(2e30)]),
    "a half intermediate is rounded": (
        graph("t = Add(x, k) y = Sub(t, x)", x=f16([2048]), k=f16([0.5])),
        [0],
    ),
    "a cast to half rounds once": (
        one("Cast", 19, [1 + 2.0**-8 + 2.0**-40], to=to("bfloat16")),
        [1 + 2.0**-7],
    ),
    "a loop reads the graph round it": (
        graph(
            """y, s = Loop(n, , x) <body = b (int64 i, bool c, float[] v) => (bool d, float[] w, float[] o) {
                d = Identity(c) w = Mul(v, k) o = Identity(v) }>""",
            n=i64(3),
            x=f32([1]),
            k=f32([2]),
        ),
        [8],
    ),
    "sequences pass between nodes": (
        graph(
            "e = SequenceEmpty() s = SequenceInsert(e, x) t = SequenceInsert(s, k, i) u = SequenceErase(t) "
            "y = SequenceAt(u, i)",
            x=f32([1]),
            k=f32([2]),
            i=i64(0),
        ),
        [2],
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_the_reference_follows_the_specification(name):
    program, wanted = RIGHT[name]
    got = result(program)
    assert got.shape == np.shape(wanted)
    if got.dtype.kind in "biu":
        assert got.tolist() == wanted
    else:
        np.testing.assert_allclose(got.astype(float), wanted, rtol=1e-6)


INVALID = {
    "cannot be int32": one("Relu", 13, i32([1])),
    "must be float32": one("Add", 18, ones(1), f16([1])),
    "do not broadcast": one("Add", 18, ones(2), ones(3)),
    "slope does not broadcast": one("PRelu", 18, ones(1), ones(3)),
    "C does not broadcast": one("Gemm", 18, ones(1, 1), ones(1, 1), ones(2, 2)),
    "must be matrices": one("Gemm", 18, ones(1, 1, 1), ones(1, 1)),
    "index 2 is out of range": one("Gather", 18, ones(2), [2]),
    "axis 1 is out of range": one("Softmax", 18, ones(2), axis=1),
    "kernel_shape is not the weight's": one("Conv", 18, ones(1, 1, 3), ones(1, 1, 2), kernel_shape=[3]),
    "channels do not fit": one("Conv", 18, ones(1, 2, 3), ones(1, 1, 2)),
    "larger than the padded input": one("MaxPool", 18, ones(1, 1, 2), kernel_shape=[3]),
    "strides must be": one("MaxPool", 18, ones(1, 1, 2), kernel_shape=[1], strides=[0]),
    "no attribute dilations": one("AveragePool", 18, ones(1, 1, 2), kernel_shape=[1], dilations=[1]),
    "attribute to is missing": one("Cast", 18, ones(1)),
    "input B is missing": one("Add", 18, ones(1)),
    "not of type INT": one("Softmax", 18, ones(1), axis=0.5),
    "result cannot be bfloat16": one("Cast", 12, ones(1), to=to("bfloat16")),
    "mode cannot be 'wrap'": one("Pad", 18, ones(2), [1, 1], mode="wrap"),
    "need fmod=1": one("Mod", 18, ones(1), ones(1)),
    "cannot reshape": one("Reshape", 18, ones(3), [2, -1]),
    "does not have it": graph("y = Gelu(x)", 18, x=ones(1)),
    "nothing before it computes 'z'": graph("y = Relu(z)", x=ones(1)),
    "defined twice": graph("y = Relu(x) y = Relu(x)", x=ones(1)),
}


@pytest.mark.parametrize("reason", INVALID)
def test_an_invalid_program_is_refused_with_its_reason(reason):
    with pytest.raises(InvalidProgram, match=reason):
        dialect.evaluate(INVALID[reason])


UNCLAIMED = {
    "does not claim it": one("RandomNormalLike", 18, ones(1)),
    "random result": one("Dropout", 18, ones(1), f32(0.5), True),
    "com.example.Thing has no reference": graph("y = com.example.Thing(x)", x=ones(1)),
    "division by zero": one("Div", 18, i32([1, 1]), i32([1, 0])),
    "divided by -1": one("Mod", 18, i32([-(2**31)]), i32([-1])),
    "beyond the limit": one("Expand", 18, ones(1), [2**20, 2**20]),
    "within rounding": one("Resize", 18, ones(10), None, f32([0.7])),
    "no tensor": one("SequenceConstruct", 18, ones(1)),
}


@pytest.mark.parametrize("reason", UNCLAIMED)
def test_what_has_no_one_answer_is_not_claimed(reason):
    with pytest.raises(NoReference, match=reason):
        dialect.evaluate(UNCLAIMED[reason])


# A Program, another allowed result, and one that differs from it only where the specification speaks.
OPEN = {
    "a cast out of range": (one("Cast", 18, f32([300, 1.9]), to=to("uint8")), [255, 1], [255, 2]),
    "NaN in a maximum": (one("Max", 18, f32([nan, 1]), f32([0, 2])), [0, 2], [0, 1]),
    "NaN in a pool": (
        one("MaxPool", 18, f32([[[nan, 1, 2, 3]]]), kernel_shape=[2], strides=[2]),
        [1, 3],
        [1, 2],
    ),
    "a repeated scatter index": (
        one("ScatterElements", 18, f32([0, 0]), [0, 0, 1], f32([1, 2, 3])),
        [1, 3],
        [1, 0],
    ),
    "the divisor beyond the padding": (
        one(
            "AveragePool",
            22,
            f32([[[3, 3, 3]]]),
            kernel_shape=[2],
            strides=[2],
            ceil_mode=1,
            count_include_pad=1,
        ),
        [3, 1.5],
        [3, 1],
    ),
    "what depends on an open element": (
        graph("t = Cast<to=2>(x) u = Cast<to=1>(t) y = CumSum(u, a)", x=f32([1, 300, 1]), a=0),
        [1, 256, 257],
        [2, 256, 257],
    ),
    "an overflow that only rounding makes": (
        graph("t = Mul(x, x) y = Sqrt(t)", x=f16([300, 2])),
        [300, 2],
        [300, 3],
    ),
    "an underflow that only rounding makes": (
        graph("t = Mul(x, x) y = Sqrt(t)", x=f16([2**-14, 2])),
        [2**-14, 2],
        [0.5, 2],
    ),
    "the sign of a computed zero": (
        graph("t = Relu(x) y = Reciprocal(t)", x=f32([-1, 2])),
        [-inf, 0.5],
        [0, 0.5],
    ),
    "an infinity through a convolution": (
        one("Conv", 18, f32([[[inf, 1]], [[1, 1]]]), ones(1, 1, 1)),
        [nan, nan, 1, 1],
        [nan, nan, nan, 1],
    ),
    "a nearest pixel at an inexact tie": (
        one(
            "Resize",
            18,
            f32([1, 2]),
            None,
            f32([3]),
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        ),
        [1, 1, 1, 1, 2, 2],
        [1, 1, 2, 2, 2, 2],
    ),
    "a quotient next to a tie": (one("QuantizeLinear", 18, f32([0.25, 0.27]), f32(0.1)), [3, 3], [2, 2]),
    "an open element inside a branch": (
        graph(
            """y = If(c) <then_branch = a () => (uint8[] p) { p = Cast<to=2>(x) },
                          else_branch = b () => (uint8[] q) { q = Cast<to=2>(x) }>""",
            c=True,
            x=f32([300]),
        ),
        [255],
        None,
    ),
}


@pytest.mark.parametrize("name", OPEN)
def test_an_allowed_result_is_no_finding_and_its_neighbour_is(name):
    program, allowed, wrong = OPEN[name]
    assert not np.array_equal(result(program).reshape(-1), allowed)
    assert verdict(program, allowed) in ("ok", "undecided")
    assert wrong is None or verdict(program, wrong) == "wrong"


def test_a_signed_quantiser_may_count_from_its_lowest_value_before_it_rounds():
    program = one("QuantizeLinear", 18, f32([0.150002, 0.151]), f32(0.3), np.int8(0))
    assert np.rint(f32(0.150002) / f32(0.3) + f32(128)) - 128 == 0
    assert verdict(program, [0, 1]) == "ok"
    assert verdict(program, [1, 0]) == "wrong"


def test_a_computation_between_quantisers_is_imprecise_by_a_step_and_wrong_by_more():
    body = "t = DequantizeLinear(x, a) u = Softmax(t) q = QuantizeLinear(u, b) y = DequantizeLinear(q, b)"
    program = graph(body, x=np.int8([3, 3, 3, 3]), a=f32(0.1), b=f32(0.01))
    verdicts = [verdict(program, f32([25, 25, 25, 25 - steps]) * f32(0.01)) for steps in (0, 1, 2)]
    assert verdicts == ["ok", "imprecise", "wrong"]
    alone = graph("q = QuantizeLinear(x, b) y = DequantizeLinear(q, b)", x=f32([0.25]), b=f32(0.01))
    assert verdict(alone, f32([24]) * f32(0.01)) == "wrong"


def test_a_few_sums_behind_a_quantiser_may_take_in_a_neighbouring_number():
    body = "t = Sin(x) q, s, z = DynamicQuantizeLinear(t) y = MatMulInteger(q, w, z)"
    random = np.random.default_rng(0)
    program = graph(body, x=random.random((80, 16), f32), w=random.integers(-99, 99, (16, 8), np.int8))
    tipped, dropped = result(program).copy(), result(program).copy()
    tipped[3] += program.inputs["w"].values[5]
    dropped[3] = 0
    assert [verdict(program, each) for each in (tipped, dropped)] == ["ok", "wrong"]


def test_the_scale_of_values_that_may_have_been_rounded_to_zero_may_be_that_of_zeros():
    body = "t = Gelu(x) q, y, z = DynamicQuantizeLinear(t)"
    assert verdict(graph(body, 20, x=f32([-10])), 1) == "imprecise"
    assert verdict(graph(body, 20, x=f32([-1])), 1) == "wrong"


def test_a_dequantiser_may_scale_its_zero_point_beforehand():
    program = one("DequantizeLinear", 18, np.uint8([127, 128]), f32(0.1), np.uint8(127))
    assert [verdict(program, [zero, 0.1]) for zero in (3.8e-7, 1e-3)] == ["ok", "wrong"]


def test_an_error_is_no_crash_where_the_stated_precision_can_change_a_length():
    body = "e = Exp(x) c = Ceil(e) n = Cast<to=7>(c) t = Expand(x, n) y = Add(t, z)"
    program = graph(body, x=f32([np.log(299.5)]), z=ones(300))
    replies = (
        Reply(ReplyStatus.THREW, "shapes differ"),
        Reply(ReplyStatus.THREW, "shapes differ", precision={"everywhere": {"float32": "bfloat16"}}),
    )
    verdicts = [str(judge_reply(program, dialect.evaluate(program), reply).verdict) for reply in replies]
    assert verdicts == ["crash", "undecided"]


def test_a_quotient_of_rounding_errors_may_be_anything():
    body = "p = Mul(a, b) n = Sub(p, c) q = Mul(b, b) d = Sub(q, e) y = Div(n, d)"
    program = graph(body, a=f32([0.3, 0.3]), b=f32(0.7), c=f32([[0.21], [0]]), e=f32([[0.49], [0]]))
    sound = result(program)[1]
    assert verdict(program, [[-1e5, 1e5], sound]) == "ok"
    assert verdict(program, [[-1e5, 1e5], sound + 0.01]) == "wrong"


def test_a_sum_that_nearly_cancels_may_be_false():
    program = graph(
        "s = MatMul(a, b) y = Cast<to=9>(s)", a=f32([[1, 1e-9, -1], [1, 1e-2, -1]]), b=f32([1, 1, 1])
    )
    assert verdict(program, [False, True]) == "ok"
    assert verdict(program, [False, False]) == "wrong"


def test_an_exact_tie_has_one_right_rounding():
    program = one("QuantizeLinear", 18, f32([1.25, 1.75]), f32(0.5))
    assert verdict(program, [2, 4]) == "ok"
    assert verdict(program, [3, 4]) == "wrong"


@pytest.mark.parametrize("precision", [Precision(), Precision({"float32": "bfloat16"})])
def test_noise_leaves_a_mask_of_zeros_and_ones_alone(precision):
    program = graph(
        "m = Cast<to=1>(mask) t = Sub(k, m) b = Mul(t, low) s = Add(x, b) y = Softmax(s)",
        mask=[1, 1, 0],
        k=f32(1),
        low=f32(-1e38),
        x=f32([0.1, 0.2, 0.3]),
    )
    noisy = dialect.evaluate(program, Noise(0, 1, precision)).values["y"].data
    assert noisy.tolist() != dialect.evaluate(program).values["y"].data.tolist()
    np.testing.assert_allclose(noisy, result(program), atol=0.01)


def test_noise_makes_no_nan_and_leaves_parameters_alone():
    noise = Noise(0, 1, Precision())
    assert np.isfinite(dialect.evaluate(one("Acos", 18, ones(64)), noise).values["y"].data).all()
    squares = dialect.evaluate(one("Pow", 18, -2 * ones(64), f32(2)), noise).values["y"].data
    assert (squares != 4).all()
    np.testing.assert_allclose(squares, 4, rtol=1e-6)


def test_an_evaluation_states_its_longest_sum_and_narrowest_type():
    program = graph("t = MatMul(a, b) h = Cast<to=10>(t) y = Cast<to=1>(h)", a=ones(2, 7), b=ones(7, 3))
    evaluation = dialect.evaluate(program)
    assert (evaluation.terms, evaluation.narrowest) == (7, "float16")
    assert [dialect.traits(node) for node in program.nodes[:2]] == [Trait.SUMS | Trait.MATRIX, Trait.EXACT]


def test_a_trace_asks_the_stand_in_only_for_what_is_not_claimed():
    program = graph("a = Neg(x) b = com.example.Thing(a) y = Neg(b)", x=f32([1]))
    asked = []

    def stand_in(part):
        asked.append((part.ops, part.inputs["a"].values.tolist()))
        return [f32([5])]

    assert dialect.trace(program, stand_in).operands[2]["b"].values.tolist() == [5]
    assert asked == [(("Thing",), [-1])]
    assert dialect.trace(program).cut([2]) is None


def test_a_second_opinion_is_given_only_where_the_specification_is_loose():
    resize = one("Resize", 18, f32([1, 3]), None, f32([2]), mode="linear")
    np.testing.assert_allclose(dialect.second_opinion(resize)["y"], [1, 1.5, 2.5, 3])
    assert dialect.second_opinion(one("Softmax", 11, ones(1, 2, 2))) is None


def test_the_reference_sums_in_float64():
    program = one("CumSum", 18, f32([2**24, 1, 1]), 0)
    assert result(program)[-1] == 2**24 + 2


def test_inputs_go_by_their_formal_names_even_if_one_between_is_left_out():
    node = Node("Clip", {"input": Ref("x"), "max": Ref("top")}, ("y",))
    program = Program(
        "onnx", {"x": Tensor.of(f32([0, 5])), "top": Tensor.of(f32(2))}, (node,), ("y",), {"": 18}
    )
    assert result(program).tolist() == [0, 2]
    assert dialect.input_names("Clip", 18) == ("input", "min", "max")
    assert dialect.defaults(one("Gemm", 18).nodes[0], {"": 18})["alpha"] == 1


@pytest.mark.parametrize(
    "program",
    [
        one("Concat", 18, ones(60), ones(60), axis=0),
        one("GatherND", 18, ones(1, 20), np.zeros((20, 1), np.int64)),
        one("LRN", 18, ones(1, 1, 1), size=1000),
        one("Trilu", 18, ones(0, 20, 20)),
        one("StringConcat", 20, *[np.array(["a" * 60], object)] * 2),
    ],
    ids=lambda program: program.ops[0],
)
def test_what_outgrows_its_operands_is_held_to_the_limit_before_it_is_built(program, monkeypatch):
    assert dialect.evaluate(program).values
    monkeypatch.setattr(dialect.elements, "MOST_ELEMENTS", 100)
    with pytest.raises(NoReference, match="beyond the limit"):
        dialect.evaluate(program)


@pytest.mark.parametrize(
    ("source", "to", "step"), [("float32", 16, 2.0**-7), ("float32", 10, 2.0**-10), ("float64", 1, 2.0**-23)]
)
def test_a_cast_that_truncates_is_imprecise_and_one_further_off_is_wrong(source, to, step):
    program = one("Cast", 19, np.array([1 + 2.75 * step], source), to=to)
    verdicts = [verdict(program, [1 + steps * step]) for steps in (3, 2, 1, 4)]
    assert verdicts == ["ok", "imprecise", "wrong", "wrong"]
    assert verdict(one("Cast", 19, np.array([1 + 2 * step], source), to=to), [1 + step]) == "wrong"


@pytest.mark.parametrize(("to", "first"), [(16, 2**9), (10, 2**12), (1, 2**25)])
def test_a_cast_of_an_integer_that_truncates_is_imprecise_too(to, first):
    program = one("Cast", 19, np.int32([first + 11]), to=to)
    assert [verdict(program, [first + more]) for more in (12, 8, 4)] == ["ok", "imprecise", "wrong"]
