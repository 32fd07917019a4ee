"""Models and inputs as people have them, and as strangers might send them."""

import io
import json
import zipfile

import ml_dtypes
import numpy as np
import onnx
import planted
import pytest
from dialects.onnx.graphs import model, result
from onnx import helper, numpy_helper

import opvet
from opvet import _models as models
from opvet._models.files import read_inputs

SUB = """g (float[n] a, float[n] w, float[n] b) => (float[n] y) <float[2] w = {1, 1}>
    { t = Sub(a, b) y = Mul(t, w) }"""
JOIN = "g (seq(float[n]) parts) => (float[m] y) { y = ConcatFromSequence<axis=0>(parts) }"
A, B = np.float64([5, 7]), np.float64([1, 2])


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "mes modèles").mkdir()
    return path


def saved(folder, proto, name="Réseau 1.ONNX"):
    (folder / name).write_bytes((model(proto) if isinstance(proto, str) else proto).SerializeToString())
    return folder / name


def computed(folder, text, inputs):
    return result(models.load(saved(folder, text), inputs, {}, 0, "onnx").program).tolist()


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def zipped(**members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name if "." in name else f"{name}.npy", data)
    return file.getvalue()


def safetensors(**arrays):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in arrays.items():
        kind = {"float64": "F64", "bfloat16": "BF16"}[values.dtype.name]
        span = [len(data), len(data) + values.nbytes]
        header[name], data = (
            {"dtype": kind, "shape": values.shape, "data_offsets": span},
            data + values.tobytes(),
        )
    return len(text := json.dumps(header).encode()).to_bytes(8, "little") + text + data


def pb(values, name=""):
    return numpy_helper.from_array(values, name).SerializeToString()


FORMS = {
    "by name": {"in.NPZ": zipped(b=npy(B), a=npy(A.astype(">f4")))},
    "by position": {"in.npz": zipped(arr_0=npy(A), arr_1=npy(B))},
    "safetensors": {"in.SafeTensors": safetensors(b=B, a=A.astype(ml_dtypes.bfloat16))},
    "unnamed test data": {"in/input_0.pb": pb(A), "in/input_1.pb": pb(B), "in/output_0.pb": pb(A)},
    "named test data": {"in/input_0.pb": pb(B, "b"), "in/input_1.pb": pb(A, "a")},
    "misnamed test data": {"in/input_0.pb": pb(A, "data"), "in/input_1.pb": pb(B, "data")},
    "the folder above": {"in/test_data_set_0/input_0.pb": pb(A), "in/test_data_set_0/input_1.pb": pb(B)},
    "a folder of arrays": {"in/a.npy": npy(A), "in/b.NPY": npy(B)},
}


def written(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder / next(iter(files)).partition("/")[0]


@pytest.mark.parametrize("form", FORMS)
def test_inputs_reach_their_places_from_each_kind_of_file(folder, form):
    assert computed(folder, SUB, written(folder, FORMS[form])) == [4, 5]


@pytest.mark.parametrize(
    "files", [{"x.npy": npy(A)}, {"x.npz": zipped(arr_0=npy(A))}, {"x.pb": pb(A, "data")}]
)
def test_one_unnamed_array_is_for_the_one_input(folder, files):
    assert computed(folder, "g (float[2] x) => (float[2] y) { y = Neg(x) }", written(folder, files)) == [
        -5,
        -7,
    ]


def test_a_sequence_comes_as_a_list_as_numbered_arrays_or_as_test_data(folder):
    parts = [np.float32([1]), np.float32([2, 3])]
    numbered = written(
        folder, {"s.npz": zipped(**{f"parts.{n}.npy": npy(part) for n, part in enumerate(parts)})}
    )
    data = written(folder, {"in/input_0.pb": numpy_helper.from_list(parts).SerializeToString()})
    assert [computed(folder, JOIN, inputs) for inputs in ({"parts": parts}, numbered, data)] == [
        [1, 2, 3]
    ] * 3


@pytest.mark.parametrize("data", [npy(np.array(["é"])), npy(np.array(["é".encode()]))])
def test_text_comes_as_unicode_or_as_utf_8(folder, data):
    text = "g (string[1] x) => (string[1] y) { y = Identity(x) }"
    assert computed(folder, text, written(folder, {"x.npy": data})) == ["é"]


def test_a_pytorch_model_takes_the_same_files(folder):
    (path := folder / "m.py").write_text("model = lambda a, b: a - b")
    for form in ("safetensors", "misnamed test data"):
        program = models.load(path, written(folder, FORMS[form]), {}, 0, "aten").program
        assert [program.inputs[name].values.tolist() for name in "ab"] == [[5, 7], [1, 2]]


class Unpickled:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


HUGE = npy(np.zeros(1)).replace(b"(1,), }" + b" " * 12, b"(1000000000000,), }")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"x.npz": zipped(a=npy(np.array([Unpickled()])))}, "never unpickled"),
        ({"x.pt": zipped(**{"x/data.pkl": b"."})}, "torch.save"),
        ({"x.npz": zipped(a=HUGE)}, r"declares float64\[1000000000000\]"),
        ({"x.npz": zipped(a=npy(A))[:-30]}, "Cannot read the inputs"),
        ({"x.npz": zipped()}, "holds no arrays"),
        ({"x.safetensors": safetensors(a=A)[:-1]}, "does not hold the 'a'"),
        ({"x.csv": b"1,2\n"}, "no NumPy, safetensors or ONNX tensor file"),
        ({"in/input_1.pb": pb(A)}, "lacks input_0.pb"),
        ({"in/test_data_set_0/input_0.pb": pb(A), "in/test_data_set_1/input_0.pb": pb(A)}, "Name one"),
        ({"x.pb": onnx.TensorProto(data_type=1, data_location=1).SerializeToString()}, "in another file"),
    ],
    ids=range(10),
)
def test_bad_inputs_are_refused_with_their_cause(folder, files, cause):
    with pytest.raises(opvet.UsageError, match=cause):
        read_inputs(written(folder, files))


def test_a_link_out_of_a_folder_of_inputs_is_not_followed(folder):
    (folder / "in").mkdir()
    (folder / "in" / "input_0.pb").symlink_to(written(folder, {"private.pb": pb(A)}))
    with pytest.raises(opvet.UsageError, match="leaves its folder"):
        read_inputs(folder / "in")


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.safetensors", "x.pb"])
def test_garbled_inputs_load_or_are_refused(folder, name):
    whole = {"x.npy": npy(A), "x.npz": zipped(a=npy(A)), "x.safetensors": safetensors(a=A), "x.pb": pb(A)}[
        name
    ]
    random, refused = np.random.default_rng(0), 0
    for _ in range(300):
        data = bytearray(whole)
        data[random.integers(len(data))] = random.integers(256)
        try:
            read_inputs(written(folder, {name: bytes(data)}))
        except opvet.UsageError:
            refused += 1
    assert 0 < refused < 300


def nested(depth):
    proto = model("g (bool c) => (bool y) { y = Not(c) }")
    graph = proto.graph
    for _ in range(depth):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
    graph.name = "innermost"
    return proto


def sparse(count):
    proto = model("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    for number in range(count):
        values, places = (numpy_helper.from_array(each, f"s{number}") for each in (A[:1], np.int64([0])))
        proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [1 << 30]))
    return proto


@pytest.mark.parametrize(
    ("proto", "cause"),
    [
        ("g (float[1000000000] a, float[1000000000] b) => (float[] y) { y = Add(a, b) }", "past the limit"),
        (f"g (float[{', '.join('1' * 70)}] x) => (float[] y) {{ y = Neg(x) }}", "more than 32 axes"),
        (
            "g () => (float[] y) <int64[2] s = {1000000, 1000000}> { y = ConstantOfShape(s) }",
            "beyond the limit",
        ),
        (sparse(2), "sparse tensors declare"),
        (nested(40), "nests subgraphs"),
        (
            'g (float[1] x) => (float[1] y) { y = com.microsoft.EPContext<ep_cache_context="a.so">(x) }',
            "code",
        ),
    ],
    ids=range(6),
)
def test_a_model_past_a_limit_or_with_code_is_refused(folder, proto, cause):
    with pytest.raises(opvet.UsageError, match=cause):
        models.load(saved(folder, proto), None, {}, 0, "onnx")


def test_a_file_that_the_runtime_refuses_for_its_node_names_is_checked_as_a_copy(folder):
    proto = model(SUB)
    for node in proto.graph.node:
        node.name = "same"
    report = opvet.verify(saved(folder, proto), (A, B), out=folder / "run")
    assert report.exit_status == 3 and "A copy of its graph: ok." in report.summary


def test_round_a_custom_operator_the_rest_is_judged_and_the_report_says_what_was_left(folder):
    text = "g (float[2] x) => (float[2] y) { a = Exp(x) b = com.microsoft.SampleOp(a) y = Tanh(b) }"
    report = opvet.verify(saved(folder, model(text, 18, ', "com.microsoft" : 1')), out=folder / "run")
    assert report.exit_status == 3 and {"Exp", "Tanh"} <= set(report.checked_ops)
    assert report.details["model"]["nodes_not_judged"] == {"undecided": 1}


def test_a_model_that_draws_random_numbers_is_judged_as_a_whole_on_one_draw(folder):
    text = "g (float[8] x) => (float[8] y) { a = Exp(x) noise = RandomNormalLike(a) y = Mul(a, noise) }"
    report = opvet.verify(saved(folder, text), out=folder / "run")
    assert report.ok and "A copy with the results of 1 node taken as given: ok." in report.summary


def test_a_fault_behind_an_operator_that_nobody_runs_is_found(folder):
    text = """g (float[n, 4] x) => (float[] y) <float[1, 1, 1, 1] w = {2}, float[n, 1, 2, 2] a>
        { a = acme.Tile(x) y = Conv<pads=[0, 1, 0, 1]>(a, w) }"""
    path, plant = (
        saved(folder, model(text, 18, ', "acme" : 1')),
        planted.preload(folder, "ort_conv_unequal_padding"),
    )
    healthy = opvet.verify(path, out=folder / "healthy")
    assert healthy.exit_status == 3 and any("runs acme.Tile" in note for note in healthy.notes)
    assert [finding.ops for finding in opvet.verify(path, preload=plant, out=folder / "run").findings] == [
        ("Conv",)
    ]
