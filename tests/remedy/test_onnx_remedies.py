"""Every ONNX remedy keeps a Program's meaning, in every opset, and at extents that it has not seen."""

import json
import os
import random
import re
from dataclasses import replace

import numpy as np
import onnx
import onnx.parser
import pytest

from opvet._dialects import Precision
from opvet._dialects import onnx as dialect
from opvet._dialects.onnx.unknown import is_custom
from opvet._errors import InvalidProgram, NoReference
from opvet._judge import Verdict, judge
from opvet._program import Tensor, dtypes
from opvet._remedy.onnx import REMEDIES
from opvet._remedy.search import then

EXAMPLES = int(os.environ.get("OPVET_EXAMPLES", "2"))  # for each call; every other one is dynamic
OPSETS = (9, 11, 13, 18, 21, 26)
WINDOW = "kernel_shape = [3, 2], strides = [2, 1]"
UNARY = "Abs Acosh Asinh Atanh Ceil Celu Cosh Elu Floor HardSwish LeakyRelu Mish Reciprocal Relu Round Selu"
UNARY += " Sigmoid Sign Sinh Softplus Softsign Tan Tanh Acos Asin Atan Exp Gelu IsInf IsNaN Log Shrink"
REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Sum", "SumSquare")

# "inputs: nodes". An input is `name dtype[extents] values`; N and M are extents that may be dynamic,
# and an input whose name is in capitals is a constant.
CALLS = [
    *(f"x float32[N,5] wild: y = {op}(x)" for op in UNARY.split()),
    *(f"x {dtype}[N,5] wild: y = {op}(x)" for dtype in ("float16", "float64") for op in ("Asinh", "Tanh")),
    *(
        f"a float32[N,1,5] wild; b float32[3,1] wild: y = {op}(a, b)"
        for op in ("Max", "Min", "Less", "Greater")
    ),
    *(f"a float32[N,3,M]; b float32[3,1]: y = {op}(a, b)" for op in ("Add", "PRelu", "Mean", "Sum", "Pow")),
    *(
        f"a {dtype}[N,9] wild; b {dtype}[9] wild: y = {op}(a, b)"
        for dtype in ("int32", "int64")
        for op in ("Div", "Mod", "Mod<fmod = 1>", "Less", "GreaterOrEqual", "Equal", "Max", "Min")
    ),
    "a int32[N,9] wild; b int32[9] wild: t = Greater(a, b)  u = LessOrEqual(a, b)  y = Xor(t, u)",
    "a uint8[N] wild; b uint8[N] wild: y = Sub(a, b)",
    "c bool[N,1]; a float32[5]; B float32[]: y = Where(c, a, B)",
    "x float32[N,5] wild; L float32[]: y = Clip(x, L)",
    "x float32[N,5]: y = Clip<min = -0.5>(x)",
    *(
        f"x {source}[N,6] wild: y = Cast<to = {to}>(x)"
        for source, to in (("int8", 2), ("int32", 3), ("bool", 1))
    ),
    "x float16[N,6]: y = Cast<to = 3>(x)",
    "x float32[N,6]: t = Cast<to = 6>(x)  y = Cast<to = 9>(t)",
    "x float32[N,6]: t = Neg(x)  u = Abs(t)  y = Add(u, t)",
    *(
        f"x float32[N,3,M]: y = {op}<axis = {axis}>(x)"
        for op in ("Softmax", "LogSoftmax")
        for axis in (1, -1)
    ),
    "x float32[N,3,4]: y = Hardmax<axis = 1>(x)",
    "x float32[N,3,4]; S float32[3,4]; B float32[4]: y = LayerNormalization<axis = -2>(x, S, B)",
    "x float32[N,3,M,4]; S float32[3]; B float32[3]: y = InstanceNormalization(x, S, B)",
    "x float32[N,3,M]; S float32[3]; B float32[3]; V float32[3] positive:"
    " y = BatchNormalization(x, S, B, B, V)",
    *(f"x float32[N,3,4] positive: y = Reduce{what}<axes = [1], keepdims = 0>(x)" for what in REDUCTIONS),
    *(f"x float32[N,3,4]; A = [-1]: y = Reduce{what}(x, A)" for what in ("Max", "Mean", "Sum", "LogSumExp")),
    "x int32[N,3] large; A = [1]: y = ReduceSum(x, A)",
    "x int64[N,3] large; A = 1: y = CumSum<reverse = 1>(x, A)",
    "a float32[2,N,5]; B float32[5,6]: y = MatMul(a, B)",
    "A float16[3,M,4]; b float16[3,4,N]: y = MatMul(A, b)",
    "a int32[N,3] large; b int32[3,2]: y = MatMul(a, b)",
    "a float32[5,N]; B float32[6,5]; C float32[6]:"
    " y = Gemm<transA = 1, transB = 1, alpha = 2.0, beta = 0.5>(a, B, C)",
    *(f"x float16[N,5]: y = {op}(x)" for op in ("Elu", "Sinh", "Softmax")),
    "x float16[N,3,M]; W float16[4,3,3]; B float16[4]: y = Conv<pads = [1, 0]>(x, W, B)",
    "x float16[N,3,M]; S float16[3]; V float16[3] positive: y = BatchNormalization(x, S, S, S, V)",
    "x float32[N,1100]; W float32[1100,2]: y = MatMul(x, W)",
    "x float32[1,1,1]; W float32[40000,1,1]: y = Conv(x, W)",
    "x float32[N,3,M,6]; W float32[5,3,2,3]; B float32[5]:"
    " y = Conv<pads = [1, 2, 0, 1], dilations = [2, 1]>(x, W, B)",
    "x float32[N,6,7,M]; W float32[6,1,2,2]:"
    ' y = Conv<group = 6, auto_pad = "SAME_LOWER", strides = [2, 1]>(x, W)',
    "x float32[N,4,M]; W float32[6,2,3]; B float32[6]: y = Conv<group = 2, strides = [2]>(x, W, B)",
    "x float32[N,4,M,3]; W float32[4,3,3,2]; B float32[6]:"
    " y = ConvTranspose<group = 2, strides = [2, 3], pads = [1, 0, 0, 1], output_padding = [1, 2]>(x, W, B)",
    'x float32[N,2,M]; W float32[2,3,3]: y = ConvTranspose<auto_pad = "SAME_UPPER", strides = [2]>(x, W)',
    "x float32[N,2,4]; W float32[2,3,3]:"
    " y = ConvTranspose<output_shape = [10], strides = [2], dilations = [2]>(x, W)",
    f"x float32[N,2,M,5]: y = MaxPool<{WINDOW}, pads = [1, 1, 1, 0], ceil_mode = 1>(x)",
    f'x float32[N,2,6,M]: y = MaxPool<{WINDOW}, auto_pad = "SAME_UPPER">(x)',
    f"x float32[N,2,M,5]: y = AveragePool<{WINDOW}, pads = [1, 1, 1, 0], ceil_mode = 1>(x)",
    f"x float32[N,2,M,5]: y = AveragePool<{WINDOW}, pads = [1, 0, 1, 1], count_include_pad = 1>(x)",
    f"x float32[N,2,M,5]: y = LpPool<{WINDOW}, pads = [1, 0, 1, 1]>(x)",
    *(f"x float32[N,2,M,3]: y = Global{what}Pool(x)" for what in ("Average", "Max")),
    "x float32[N,4] wild; i int64[2,3] indices: y = Gather<axis = -1>(x, i)",
    "X float32[4,3]; i int32[N] indices: y = Gather(X, i)",
    "x float32[3,M,2] wild; i int32[2,5,2] indices: y = GatherElements<axis = 1>(x, i)",
    "x int64[3,M,2] wild; i int64[N,2] indices: y = GatherND(x, i)",
    "x float32[2,M] wild; i int64[2,1] indices: y = GatherND<batch_dims = 1>(x, i)",
    "x float32[N,M] wild; i int64[1,1] indices; u float32[1,1] wild: y = ScatterElements<axis = 1>(x, i, u)",
    "x float32[M,2] wild; i int64[1,1] indices; u float32[1,2] wild: y = ScatterND(x, i, u)",
    "a float32[N,2] wild; b float32[N,3] wild: y = Concat<axis = -1>(a, b)",
    *(
        f"a float32[N,9] wild; b float32[9] wild: y = {op}(a, b)"
        for op in ("Pow", "Mod<fmod = 1>", "LessOrEqual")
    ),
    "x float32[N,20]; B uint8[3,2,8] wild; s float32[3,2]; Z uint8[3,1] wild:"
    " y = com.microsoft.MatMulNBits<K = 20, N = 3, block_size = 16>(x, B, s, Z)",
    "x float32[N,32]; B uint8[3,2,8] wild; S float32[3,2]; C float32[3]:"
    " y = com.microsoft.MatMulNBits<K = 32, N = 3, block_size = 16>(x, B, S, , , C)",
    "x float16[N,M,4]; s float16[N,M,4]; G float16[4]; B float16[4]:"
    " y = com.microsoft.SkipLayerNormalization(x, s, G, B, B)",
    "x float32[N,4]; s float32[N,4]; G float32[4]:"
    " y = com.microsoft.SkipSimplifiedLayerNormalization(x, s, G)",
    "x float32[N,3,4]; G float32[3,4]: y = SimplifiedLayerNormalization<axis = 1>(x, G)",
    *(f"x float32[N,4]; B float32[4]: y = com.microsoft.{kind}Gelu(x, B)" for kind in ("Bias", "Fast")),
    "a float32[3,N]; B float32[3,3]: y = com.microsoft.FusedMatMul<transA = 1, alpha = 0.5>(a, B)",
    "a int64[N,9]; b int64[9] small: y = Pow(a, b)",
    "a int32[N,9]; B = 3: y = Pow(a, B)",
    "c bool[N,1]; a int32[5] wild; b int32[] wild: y = Where(c, a, b)",
    *(f"a uint32[N,9] wild; b uint32[9] wild: y = {op}(a, b)" for op in ("Greater", "Max")),
    *(
        f'a uint8[N,9] wild; b uint8[9] small: y = BitShift<direction = "{way}">(a, b)'
        for way in ("LEFT", "RIGHT")
    ),
    *(f"x float32[N,9] wild: t = Cast<to = {to}>(x)  y = Cast<to = 1>(t)" for to in (10, 16, 17, 24)),
    *(f"x float32[N,3,M] wild: y = Reduce{what}<axes = [2, 0]>(x)" for what in ("Max", "Min")),
    "x float32[N,3]; A = []: y = ReduceSumSquare<noop_with_empty_axes = 1>(x, A)",
    "x int32[N,3,M]: y = ReduceMean(x)",
    "x float32[3,M]; A = -1: y = CumSum<exclusive = 1, reverse = 1>(x, A)",
    "x int8[N,M,3]: y = ArgMin<axis = 1, select_last_index = 1, keepdims = 0>(x)",
    "x float32[N,M] wild: y = ArgMax<axis = -1>(x)",
    "x int32[N,M,2]; K = [3]: v, y = TopK<axis = 1, largest = 0>(x, K)",
    "x float32[N,300] wild; K = [3]: y, i = TopK(x, K)",
    f"x uint8[N,2,M,5] small: v, y = MaxPool<{WINDOW}, pads = [1, 1, 1, 0], storage_order = 1>(x)",
    f"x float32[N,2,M,5] wild: v, y = MaxPool<{WINDOW}, pads = [1, 1, 1, 0]>(x)",
    f'x float32[N,2,M,5]: y = AveragePool<{WINDOW}, auto_pad = "SAME_LOWER", count_include_pad = 1>(x)',
    "x float32[N,M,2,2]: y = LRN<size = 4, alpha = 0.5>(x)",
    "x float32[N,M]: y = LpNormalization(x)",
    "x float32[N,2,M]: y = GlobalLpPool<p = 3>(x)",
    "a float32[M]; b float32[N,M,2]: y = MatMul(a, b)",
    'a float32[N,3,M,3]; b float32[N,M,2]: y = Einsum<equation = "...iji,...jk->k...i">(a, b)',
    "x float32[3]; i int64[0]: y = Gather(x, i)",
    "x float32[N,3]; A = [-1, 0]: y = Unsqueeze(x, A)",
    "x float32[N,3] wild; P = [1, -1, 2, 3]; v float32[]: y = Pad(x, P, v)",
    *(f'x int32[N,5]; P = [0, -1, 0, 3]: y = Pad<mode = "{mode}">(x, P)' for mode in ("reflect", "edge")),
    'x float32[N,M]; P = [9, 2]; A = [-1]: y = Pad<mode = "wrap">(x, P, , A)',
    "x float32[N,M]; S = [-1, 1]; E = [-99, 99]; A = [1, 0]; T = [-2, 1]: y = Slice(x, S, E, A, T)",
    "x float32[N,M] wild; K = -1: y = Trilu<upper = 0>(x, K)",
    "x float32[N,M]: y = EyeLike<k = 1, dtype = 6>(x)",
    "x float32[N,M]: y = Shape<start = -1>(x)",
    "i int64[N,2] indices; D = 3; v float32[2]: y = OneHot<axis = 1>(i, D, v)",
    "x float32[2,8]; L = [3, 5]: y = ReverseSequence<batch_axis = 0, time_axis = 1>(x, L)",
    "x float32[N,5]; c bool[4]: y = Compress<axis = 1>(x, c)",
    "a int64[]; B = -20; C = -3: y = Range(a, B, C)",
    "x float32[N,2,4,6]: y = SpaceToDepth<blocksize = 2>(x)",
    'x float32[M,2]; i int64[5,1] indices; u float32[5,2]: y = ScatterND<reduction = "add">(x, i, u)',
    *(
        f"x {dtype}[N,2,M,5]; S = [7, 3]: y = Resize<axes = [-1, 2], {how}>(x, , , S)"
        for dtype, how in (
            ("int32", 'nearest_mode = "round_prefer_ceil", keep_aspect_ratio_policy = "not_smaller"'),
            ("int8", 'mode = "linear", antialias = 1'),
            ("float16", 'mode = "linear", coordinate_transformation_mode = "align_corners"'),
            ("float32", 'mode = "cubic", exclude_outside = 1, antialias = 1'),
        )
    ),
    'x float32[N,M]; S = [1.0, 1.5]: y = Resize<mode = "cubic",'
    ' coordinate_transformation_mode = "half_pixel_symmetric">(x, , S)',
    'x float32[N,M]; R = [0.1, 0.0, 0.7, 1.3]; S = [3, 5]: y = Resize<mode = "linear",'
    ' extrapolation_value = 9.0, coordinate_transformation_mode = "tf_crop_and_resize">(x, R, , S)',
    "x float32[N,M]; S = [1.0, 2.0]: y = Upsample(x, S)",
    *(
        f"x float32[N,2,M,4]; g float32[N,3,2,2]: y = GridSample<{how}>(x, g)"
        for how in ('mode = "cubic"', 'padding_mode = "reflection"', 'mode = "nearest", align_corners = 1')
    ),
    "x float32[N,M,2,1]; L = 5; A = 1: y = DFT<onesided = 1>(x, L, A)",
    "x float64[N,M,2]: y = DFT<inverse = 1, onesided = 1>(x)",
    "x float32[N,16,1]; S = 3; W float32[6]: y = STFT(x, S, W)",
    "x float32[N,5]; S = [0.25, 0.5, 0.3, 0.01, 1.0]; Z int8[5]: y = QuantizeLinear(x, S, Z)",
    "x int8[2,5]; S float32[2,2] positive; Z int8[2,2]: y = DequantizeLinear<block_size = 3>(x, S, Z)",
    "a uint8[N,5] wild; B int8[5,3] wild; Y uint8[] wild; Z int8[3]: y = MatMulInteger(a, B, Y, Z)",
    "x uint8[N,9,M,9] wild; W int8[2,9,3,3] wild; Y uint8[] wild; Z int8[2]: y = ConvInteger(x, W, Y, Z)",
    "x uint8[N,2,M] small; S = 0.5; Y uint8[] small; W int8[3,2,2]; T = [0.1, 0.2, 0.3]; Z int8[3];"
    " B int32[3]: y = QLinearConv<pads = [1, 1]>(x, S, Y, W, T, Z, S, Y, B)",
    "x float32[3,N,2]; W float32[2,8,2]; R float32[2,8,2]; B float32[2,16]; P float32[2,6]:"
    ' y, h, c = LSTM<hidden_size = 2, direction = "bidirectional">(x, W, R, B, , , , P)',
    "x float32[N,3,2]; W float32[1,6,2]; R float32[1,6,2]; B float32[1,12]; s float32[N,1,2]:"
    " v, y = GRU<hidden_size = 2, layout = 1, clip = 1.0>(x, W, R, B, , s)",
    "x float32[3,N,2]; W float32[1,2,2]; R float32[1,2,2]; n int32[N] lengths:"
    ' v, y = RNN<hidden_size = 2, direction = "reverse">(x, W, R, , n)',
]


def draw(kind, shape, dtype, random):
    if dtype == "bool":
        return random.random(shape) < 0.5
    if limits := {"indices": (-3, 3), "small": (0, 8), "lengths": (1, 4)}.get(kind):
        return random.integers(*limits, shape).astype(dtype)
    if not dtypes.is_float(dtype):
        least, most = dtypes.integer_range(dtype)
        if kind != "wild":
            return random.integers(-9, 10, shape).astype(dtype) * (3_000_017 if kind else 1)
        values = random.integers(least, most, shape, dtype) >> random.integers(
            0, most.bit_length(), shape, dtype
        )
        values = np.where(
            random.random(shape) < 0.2, random.choice(np.array([least + 1, most], dtype), shape), values
        )
        return np.where(values == 0, 1, values).astype(dtype)
    values = random.standard_normal(shape)
    if kind == "wild":
        values *= 10.0 ** random.choice([0, 0, 0, -1, 1, -4, 2, 4, 30], shape)
        special = random.choice([np.inf, -np.inf, np.nan, 0, 2.5, -1.5], shape)
        values = np.where(random.random(shape) < 0.2, special, values)
    return dtypes.convert(np.asarray(abs(values) + 0.1 if kind == "positive" else values), dtype)


def inputs_of(call, extents, seed, dynamic):
    random, inputs = np.random.default_rng(seed), {}
    for text in call.partition(":")[0].split(";"):
        if setting := re.fullmatch(r"\s*(\w+) = (.*)", text):
            inputs[setting[1]] = Tensor.of(
                (np.float32 if "." in setting[2] else np.int64)(json.loads(setting[2])), constant=True
            )
            continue
        name, dtype, listed, kind = re.fullmatch(r"\s*(\w+) (\w+)\[(.*)\] ?(\w*)", text).groups()
        labels = listed.split(",") if listed else []
        free = tuple(axis for axis, label in enumerate(labels) if label in extents and not name.isupper())
        shape = [
            extents[label] if axis in free else 4 if label in extents else int(label)
            for axis, label in enumerate(labels)
        ]
        values = draw(kind, shape, dtype, random)
        inputs[name] = Tensor.of(values, constant=name.isupper(), dynamic=free if dynamic else ())
    return inputs


def program_of(call, opset, inputs):
    """None if the call is not valid in this opset."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    text = f"{header} g () => (float y) {{ {call.partition(':')[2]} }}"
    program = replace(dialect.from_proto(onnx.parser.parse_model(text), {}), inputs=inputs)
    try:
        dialect.evaluate(program)
    except (InvalidProgram, NoReference):
        return None
    return program


def assert_same_meaning(program, rewritten, name):
    expected = dialect.evaluate(program)
    actual = {
        key: dtypes.convert(value.data, value.dtype)
        for key, value in dialect.evaluate(rewritten).values.items()
    }
    outcome = judge(program, expected, actual, Precision())
    assert outcome.verdict is Verdict.OK, f"{name}: {outcome.verdict}: {outcome.reason}"


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("example", [pytest.param(0, marks=pytest.mark.slow), *range(1, EXAMPLES)])
def test_a_rewrite_is_valid_and_keeps_the_meaning(call, example):
    chance, dynamic = random.Random(f"{call} {example}"), example % 2
    seed, n, m = chance.getrandbits(31), chance.randint(2, 6), chance.randint(3, 8)
    for opset in chance.sample(OPSETS, len(OPSETS)):
        if program := program_of(call, opset, inputs_of(call, {"N": n, "M": m}, seed, dynamic)):
            break
    assert program
    extents = {"N": n * 3 % 7 if dynamic else n, "M": m + dynamic * (1 + seed % 3)}
    later = {name: x for name, x in inputs_of(call, extents, seed + 1, dynamic).items() if not x.constant}
    for remedy in REMEDIES:
        if rewritten := remedy.rewrite(program, range(len(program.nodes))):
            if not any(is_custom(node, program.opsets) for node in rewritten.nodes):
                onnx.checker.check_model(dialect.to_proto(rewritten), full_check=True)
            assert_same_meaning(program, rewritten, remedy.name)
            pair = (replace(each, inputs={**each.inputs, **later}) for each in (program, rewritten))
            assert_same_meaning(*pair, f"{remedy.name}, on other inputs")


@pytest.fixture(scope="module")
def programs():
    made = (program_of(call, 18, inputs_of(call, {"N": 5, "M": 6}, 0, False)) for call in CALLS)
    return [program for program in made if program]


def test_each_kind_of_remedy_is_tried_above(programs):
    def kind(remedy):
        return re.sub(" (into pieces|in two).*", "", remedy.name)

    fitting = {kind(r) for r in REMEDIES if any(r.rewrite(p, range(len(p.nodes))) for p in programs)}
    assert fitting == set(map(kind, REMEDIES))
    assert len({remedy.name for remedy in REMEDIES}) == len(REMEDIES)


def test_one_remedy_on_top_of_another_keeps_the_meaning(programs):
    chance, pairs = random.Random(0), 0
    for program in (program for program in programs if program.elements < 1000 and chance.random() < 0.35):
        every = range(len(program.nodes))
        first = chance.choice([remedy for remedy in REMEDIES if remedy.rewrite(program, every)])
        halfway = first.rewrite(program, every)
        seconds = [r for r in chance.sample(REMEDIES, 12) if r.rewrite(halfway, range(len(halfway.nodes)))]
        for pair in (then(first, second) for second in seconds[:1]):
            assert_same_meaning(program, pair.rewrite(program, every), pair.name)
            pairs += 1
    assert pairs > 25
