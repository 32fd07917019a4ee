"""MIGraphX programs as ONNX Programs, and back. Where MIGraphX is installed, its `ref` is asked too."""

import importlib.util
import sys

import msgpack
import numpy as np
import pytest
from dialects.onnx.graphs import graph

from opvet import _models as models
from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._dialects.onnx import evaluate
from opvet._dialects.onnx.migraphx.generator import generated
from opvet._dialects.onnx.migraphx.source import program_source
from opvet._errors import UsageError
from opvet._judge import Verdict

installed = pytest.mark.skipif(not importlib.util.find_spec("migraphx"), reason="MIGraphX is not installed")

FRAME = """\
import numpy as np
p = migraphx.program()
m = p.get_main_module()
def c(values, dtype="float32"): return m.add_literal(np.array(values, dtype))
def i(name, /, *operands, **attributes):
    return m.add_instruction(migraphx.op(name, **attributes), list(operands))
row, grid = c([[[1, 2, 3, 4, 5]]]), c([[1, 2, 3], [4, 5, 6]])
"""
LINE = "padding=[{}], stride=[{}]"
POOL = 'i("pooling", row, mode={}, lengths=[2], dilations=[1], ' + LINE + ", {})"
TAPS = 'i("{}", row, c([[[1, 10]]]), dilation=[1], ' + LINE + ")"
WIDE = 'i("multibroadcast", {}, out_lens=[2, 3])'

MEANINGS = {
    'i("convolution", c([[[[1]]]]), c([[[[2]]]]), padding=[0, 1])': [[[[0, 2, 0]]]],
    'i("convolution", c([[[[1]]]]), c([[[[2]]]]), padding=[1, 0, 0, 1])': [[[[0, 0], [2, 0]]]],
    TAPS.format("convolution", 1, 2): [[[10, 32, 54]]],
    TAPS.format("convolution_backwards", 1, 1): [[[12, 23, 34, 45]]],
    'i("quant_dot", c([[100, 100]], "int8"), c([[100], [-1]], "int8"))': np.int32([[9900]]),
    'i("dot", c([[3]], "int8"), c([[4]], "int8"))': np.int8([[12]]),
    POOL.format(1, 0, 2, "ceil_mode=True"): [[[2, 4, 5]]],
    POOL.format(0, 1, 2, ""): [[[1, 2.5, 4.5]]],
    POOL.format("migraphx.op.pooling_mode.average", 1, 2, "count_include_pad=True"): [[[0.5, 2.5, 4.5]]],
    'i("softmax", c([[[0, 0]]]))': [[[1, 1]]],
    'i("reduce_sum", grid, axes=[-1])': [[6], [15]],
    'i("reduce_any", c([[0, 2], [0, 0]]), axes=[1])': [[1], [0]],
    'i("argmax", c([1, 3, 3]), select_last_index=True)': np.int64([2]),
    'i("get_tuple_elem", i("topk", c([3, 1, 2]), k=2, largest=False), index=1)': np.int64([1, 2]),
    'i("prefix_scan_sum", c([1, 2, 3]), exclusive=True, reverse=True)': [5, 3, 0],
    'i("greater", c([1, 3]), c([2, 2]))': [0, 1],
    'i("mod", c([-7, 7]), c([3, -3]))': [2, -2],
    'i("fmod", c([-7, 7]), c([3, -3]))': [-1, 1],
    'i("div", c([-7], "int32"), c([2], "int32"))': np.int32([-3]),
    'i("nearbyint", c([0.5, 1.5]))': [0, 2],
    'i("clip", c([0, 5]), c([1, 1]), c([2, 2]))': [1, 2],
    'i("where", c([0, 2]), c([1, 1]), c([5, 5]))': [5, 1],
    'i("convert", c([300, -1.9]), target_type=migraphx.shape.type_t.int8_type)': np.int8([127, -1]),
    'i("convert", c([300], "int32"), target_type=4)': np.uint8([44]),
    'i("convert", c([1e6]))': np.float16([65504]),
    f'i("quantizelinear", grid, {WIDE.format("c([2])")})': np.uint8([[0, 1, 2], [2, 2, 3]]),
    'i("quantizelinear", c([[9, 9], [9, 900]]), c([[1, 2], [3, 4]]), c([[1, 1], [1, 1]], "int8"))': np.int8(
        [[10, 5], [4, 127]]
    ),
    f'i("dequantizelinear", c([[1] * 3] * 2, "int8"), {WIDE.format("c([[2], [3]])")})': [[2] * 3, [3] * 3],
    'i("unpack_int4", c([-113], "int8"))': np.int8([-1, -8]),
    'i("add", grid, i("broadcast", c([10, 20]), out_lens=[2, 3]))': [[11, 12, 13], [24, 25, 26]],
    f'i("neg", {WIDE.format("c([1, 2, 3])")})': [[-1, -2, -3]] * 2,
    'i("reshape", grid, dims=[0, 1, -1])': [[[1, 2, 3]], [[4, 5, 6]]],
    'i("unsqueeze", c([1, 2, 3, 4]), axes=[0], steps=[2])': [[1, 2], [3, 4]],
    'i("unsqueeze", c(7), axes=[0])': [7],
    'i("squeeze", c([[7]]))': [7],
    'i("gather", grid, c(-1, "int32"), axis=1)': [3, 6],
    'i("gather", grid, c([-1], "int32"), axis=1)': [[3], [6]],
    'i("slice", grid, axes=[1], starts=[-2], ends=[99])': [[2, 3], [5, 6]],
    'i("step", grid, axes=[1], steps=[2])': [[1, 3], [4, 6]],
    'i("reverse", i("transpose", grid, permutation=[1, 0]), axes=[0])': [[3, 6], [2, 5], [1, 4]],
    'i("pad", c([1], "int8"), pads=[1, 0], value=-3.4028234663852886e38)': np.int8([-128, 1]),
    'i("scatter_add", c([1, 1]), c([0, 0], "int32"), c([2, 3]))': [6, 1],
    'i("resize", c([1, 2]), sizes=[4], coordinate_transformation_mode="asymmetric")': [1, 1, 2, 2],
    "m.add_literal(migraphx.create_argument(migraphx.shape(lens=[2, 2], strides=[1, 2]), [1, 2, 3, 4]))": [
        [1, 2],
        [3, 4],
    ],
    'i("reshape", grid, dims=[i("concat", grid, grid).shape().lens()[0] + 2])': [1, 2, 3, 4, 5, 6],
}


@pytest.fixture
def load(tmp_path):
    def load(text, inputs=None, name="prögram one.py", **options):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return models.load(path, inputs, {}, 0, "onnx", models.DriverOptions(**options))

    return load


@pytest.fixture(scope="module")
def real():
    with Checker(Worker(BackendSpec("migraphx", "ref"))) as checker:
        yield checker


def results(program):
    return [value.data.astype(value.dtype) for value in evaluate(program).values.values()]


@pytest.mark.parametrize("call", MEANINGS)
def test_an_instruction_keeps_its_meaning(load, call):
    expected = MEANINGS[call] if isinstance(MEANINGS[call], np.ndarray) else np.float32(MEANINGS[call])
    [got] = results(load(f"{FRAME}m.add_return([{call}])").program)
    np.testing.assert_array_equal(got, expected, strict=True)


@installed
def test_migraphx_gives_each_instruction_that_meaning(load, real):
    for call in MEANINGS:
        model = load(f"{FRAME}m.add_return([{call}])")
        assert real.check(model.program, original=model.native).verdict is Verdict.OK, call


def test_generated_weights_are_those_of_migraphx():
    """As MIGraphX 2.15 gives them, also past the first lane."""
    assert generated("float32", 2000, 3)[[0, 1, 2, 511, 512, 1999]].tolist() == [
        0.25,
        0.75,
        0.3125,
        0.5,
        -0.625,
        0.8125,
    ]
    assert generated("int8", 3, 0).tolist() == [-7, -12, -3]


SAVING = """\
import sys
import migraphx as mx
import numpy as np

def main():
    program = mx.program()
    main = program.get_main_module()
    x = main.add_parameter("x", mx.shape(lens=[2]))
    main.add_instruction(mx.op("mul"), [x, main.add_literal(np.random.rand(2).astype("float32"))])
    {}

if __name__ == "__main__":
    sys.exit(main())
"""


@pytest.mark.parametrize(
    "ending", ['mx.save(program, "p.mxr")', 'program.compile(mx.get_target("gpu")); 1 / 0']
)
def test_a_script_is_read_up_to_its_save_or_compile_and_leaves_no_trace(load, ending, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = sys.modules.get("migraphx")
    first, second = (load(SAVING.format(ending)).program for _ in range(2))
    assert [(node.op, node.name) for node in first.nodes] == [("Mul", "mul:9")]
    np.testing.assert_array_equal(results(first), results(second))
    assert not (tmp_path / "p.mxr").exists() and sys.modules.get("migraphx") is before


def test_a_pointwise_module_is_inlined(load):
    text = """
inner = p.create_module("inner")
b, a = (inner.add_parameter(name, migraphx.shape(lens=[1], strides=[0])) for name in ("x1", "x0"))
difference = inner.add_instruction(migraphx.op("sub"), [a, b])
inner.add_instruction(migraphx.op("mul"), [difference, inner.add_literal(np.array(2, "f"))])
m.add_instruction(migraphx.op("pointwise"), [c([5, 6]), c([1, 1])], [inner])
"""
    assert results(load(FRAME + text).program)[0].tolist() == [8, 10]


def test_a_dynamic_parameter_takes_its_shape_from_the_inputs_or_from_input_dim(load):
    text = FRAME + (
        "ranges = [migraphx.shape.dynamic_dimension(1, 8), migraphx.shape.dynamic_dimension(3, 3)]\n"
        'i("relu", m.add_parameter("x", migraphx.shape(dyn_dims=ranges)))'
    )
    loaded = [load(text), load(text, (np.ones((5, 3)),)), load(text, shapes={"x": (7, 3)})]
    assert [model.program.inputs["x"].shape for model in loaded] == [(2, 3), (5, 3), (7, 3)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            'i("add", i("lstm", row), i("gpu::code_object", row))',
            "cannot map to ONNX: lstm, gpu::code_object",
        ),
        ('i("relu", row, slope=2)', "relu:8 with the attribute slope"),
        (POOL.format(1, 1, 2, "ceil_mode=True"), "window that lies in the padding alone"),
        ('i("add", row, grid)', r"add:8: the shapes of float32\[1, 1, 5\] and float32\[2, 3\] differ"),
        ('i("convolution", row, row)', "not for the 1 spatial axes"),
        ('m.add_parameter("x", migraphx.shape(lens=[2**20, 2**20]))', "past the limit"),
        ("migraphx.parse_tf('model.pb')", "`parse_tf` at line 8"),
        ("1 / 0", "line 8: ZeroDivisionError"),
    ],
    ids=range(8),
)
def test_what_cannot_be_mapped_or_is_invalid_is_refused_by_name(load, text, cause):
    with pytest.raises(UsageError, match=cause.replace(":8", r":\d")):
        load(FRAME + text)


def saved(**more):
    def node(number, name, operator=(), inputs=(), **rest):
        return {"output": f"main:@{number}", "name": name, "operator": operator, "inputs": inputs, **rest}

    shape = {"type": "float_type", "lens": [2], "strides": [1], "dynamic_dimensions": None}
    nodes = [
        node(0, "@literal", literal={"shape": shape, "data": [np.float32([2, -3]).tobytes()]}),
        node(1, "@param", {"parameter": "x"}, shape=shape),
        node(2, "mul", inputs=["main:@1", "main:@0"]),
        node(3, "leaky_relu", {"alpha": 0.5}, ["main:@2"]),
    ]
    return msgpack.packb({"version": 7, "targets": [], "modules": {"main": {"nodes": nodes}}, **more})


def test_an_mxr_file_is_read_as_data(load):
    program = load(saved(), {"x": np.ones(2)}, "p.MXR").program
    assert [node.name for node in program.nodes] == ["mul@2", "leaky_relu@3"]
    assert results(program)[0].tolist() == [2, -1.5]
    with pytest.raises(UsageError, match="already compiled"):
        load(saved(targets=["gpu"]), name="p.mxr")


def test_a_small_mxr_file_cannot_stand_for_any_amount_of_work(load):
    def shape(lens, strides):
        return {"type": "float_type", "lens": lens, "strides": strides}

    def module(depth):
        def node(number, name, **rest):
            return {"output": f"m{depth}:@{number}", "name": name, "operator": {}, **rest}

        calls = {"name": "group", "module_inputs": [f"m{depth + 1}"]} if depth < 7 else {"name": "identity"}
        first = node(0, "@param", operator={"parameter": "x"}, shape=shape([1], [1]))
        return {"nodes": [first, *(node(n + 1, inputs=[f"m{depth}:@{n}"], **calls) for n in range(20))]}

    with pytest.raises(UsageError, match="once its modules are inlined"):
        load(
            saved(modules={f"m{depth}" if depth else "main": module(depth) for depth in range(8)}),
            name="p.mxr",
        )
    overlapping = {"shape": shape([8192, 8192], [1, 1]), "data": bytes(4 * 16383)}
    literal = {"output": "main:@0", "name": "@literal", "operator": {}, "literal": overlapping}
    with pytest.raises(UsageError, match="overlapping literals"):
        load(saved(modules={"main": {"nodes": [literal]}}), name="p.mxr")


def test_a_garbled_mxr_file_loads_or_is_refused(load):
    random, whole, refused = np.random.default_rng(0), saved(), 0
    for _ in range(300):
        data = bytearray(whole)
        data[random.integers(len(data))] = random.integers(256)
        try:
            load(bytes(data), name="p.mxr")
        except UsageError:
            refused += 1
    assert 0 < refused < 300


@installed
def test_a_program_that_migraphx_saves_or_prints_is_read(load, real, tmp_path):
    import migraphx

    names = {"migraphx": migraphx}
    exec(FRAME + 'i("add", row, m.add_parameter("x", migraphx.shape(lens=[1, 1, 5])))', names)
    migraphx.save(names["p"], str(tmp_path / "p.mxr"))
    for model in load((tmp_path / "p.mxr").read_bytes(), name="p.mxr"), load(names["p"].to_py()):
        assert model.program.ops == ("Add",)
        assert real.check(model.program, original=model.native).verdict is Verdict.OK


X = np.arange(-8, 16, dtype=np.float32).reshape(1, 2, 3, 4)
ONES = "w = Constant<value=float[2, 2, 1, 1] {1, 2, 3, 4}>() b = Constant<value=float[2] {1, -1}>() "
WRITTEN = {
    ONES + "t = Conv<pads=[1, 2, 0, 0], strides=[2, 1]>(x, w, b) y = Relu(t)": True,
    "t = MaxPool<kernel_shape=[2, 2]>(x) u = Transpose(t) y = ReduceSum<keepdims=0>(u)": True,
    "t = Flatten<axis=2>(x) u = Gemm<transB=1>(t, t) y = Softmax(u)": True,
    "h = Constant<value=float {0.5}>() m = Less(x, h) t = Where(m, x, h) y = Cast<to=10>(t)": True,
    "s = Constant<value=float {0.5}>() q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)": True,
    "y = HardSigmoid(x)": False,
}


@pytest.mark.parametrize("body", WRITTEN)
def test_a_case_is_written_as_a_program_that_computes_the_same(load, body):
    case = graph(body, x=X)
    source = program_source(case)
    assert ("add_instruction" in source) is WRITTEN[body]
    [got], [expected] = results(load(source, (X,)).program), results(case)
    np.testing.assert_allclose(got, np.atleast_1d(expected), strict=True)


@installed
@pytest.mark.parametrize("body", WRITTEN)
def test_migraphx_runs_a_written_case(body):
    import migraphx

    names, case = {"migraphx": migraphx}, graph(body, x=X)
    exec(program_source(case), names)
    names["p"].compile(migraphx.get_target("ref"))
    [got] = names["p"].run(dict.fromkeys(names["p"].get_parameter_names(), X))
    np.testing.assert_allclose(np.array(got), np.atleast_1d(results(case)[0]), atol=1e-6)
