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
from opvet._errors import InvalidProgram, NoReference
from opvet._judge import Verdict, judge
from opvet._program import Tensor, dtypes
from opvet._remedy.onnx import REMEDIES
from opvet._remedy.search import then

EXAMPLES = int(os.environ.get("OPVET_EXAMPLES", "2"))  # for each call; every other one is dynamic
OPSETS = (9, 11, 13, 18, 21)
WINDOW = "kernel_shape = [3, 2], strides = [2, 1]"
UNARY = "Abs Acosh Asinh Atanh Ceil Celu Cosh Elu Floor HardSwish LeakyRelu Mish Reciprocal Relu Round Selu"
UNARY += " Sigmoid Sign Sinh Softplus Softsign Tan Tanh"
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
]


def draw(kind, shape, dtype, random):
    if dtype == "bool":
        return random.random(shape) < 0.5
    if kind == "indices":
        return random.integers(-3, 3, shape).astype(dtype)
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
            inputs[setting[1]] = Tensor.of(np.int64(json.loads(setting[2])), constant=True)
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
    text = f'<ir_version: 10, opset_import: ["": {opset}]> g () => (float y) {{ {call.partition(":")[2]} }}'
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
@pytest.mark.parametrize("example", range(EXAMPLES))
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
    for program in (program for program in programs if program.elements < 1000 and chance.random() < 0.6):
        every = range(len(program.nodes))
        first = chance.choice([remedy for remedy in REMEDIES if remedy.rewrite(program, every)])
        halfway = first.rewrite(program, every)
        seconds = [r for r in chance.sample(REMEDIES, 12) if r.rewrite(halfway, range(len(halfway.nodes)))]
        for pair in (then(first, second) for second in seconds[:1]):
            assert_same_meaning(program, pair.rewrite(program, every), pair.name)
            pairs += 1
    assert pairs > 25
