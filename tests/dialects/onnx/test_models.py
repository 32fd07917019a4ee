"""Users' files as Programs."""

import random

import numpy as np
import onnx
import pytest
from dialects.onnx.graphs import model, result
from onnx import numpy_helper

from opvet._dialects.onnx.model import Feeding, open_model
from opvet._errors import UsageError
from opvet._judge import Verdict

SCALE = "g (float[batch, 2] x) => (float[batch, 2] y) <float[2] w = {2, 3}> { y = Mul(x, w) }"
TEXT = """
g (int64[batch, length] input_ids, int64[batch, length] attention_mask, int64[batch, length] token_type_ids)
    => (float[batch, length] y) <float[5] words = {1, 2, 3, 4, 5}, float[2] kinds = {0, 1}> {
    ids = Cast<to=6>(input_ids) table = Identity(words)
    a = Gather(table, ids) b = Gather(kinds, token_type_ids)
    m = Cast<to=1>(attention_mask) s = Add(a, b) y = Mul(s, m)
}"""


@pytest.fixture
def save(tmp_path):
    def save(proto, name="mödel one.ONNX"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((model(proto) if isinstance(proto, str) else proto).SerializeToString())
        return path

    return save


def load(path, given=None, seed=0, **dims):
    return open_model(path, Feeding(given or {}, dims, seed))


def external(location, **entries):
    proto = model(SCALE)
    weight = proto.graph.initializer[0]
    weight.ClearField("float_data")
    weight.data_location = weight.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    return proto


WEIGHTS = np.float32([5, 7]).tobytes()


def test_the_users_own_file_is_what_runs(save, runtime):
    path = save(SCALE)
    loaded = load(path, {"x": np.float32([[1, 1]])})
    assert loaded.original["model"] == str(path)
    assert result(loaded.program).tolist() == [[2, 3]]
    assert all(tensor.private for tensor in loaded.program.inputs.values())
    assert runtime.check(loaded.program, original=loaded.original).verdict is Verdict.OK


def test_made_inputs_suit_their_use_and_are_noted(save):
    loaded = load(save(TEXT), length=40)
    ids, mask, kinds = (
        loaded.program.inputs[name] for name in ("input_ids", "attention_mask", "token_type_ids")
    )
    assert ids.shape == (2, 40) and ids.dynamic == (0, 1) and not ids.private
    assert set(ids.values.flat) == set(range(5))
    assert set(mask.values.flat) == set(kinds.values.flat) == {0, 1}
    assert mask.values.any(1).all()
    assert "input_ids int64[2, 40]" in loaded.notes[0]


def test_made_floats_have_both_signs_and_follow_the_seed(save):
    first, again, other = (
        load(save(SCALE), seed=seed, batch=8).program.inputs["x"].values for seed in (1, 1, 2)
    )
    assert first.min() < 0 < first.max()
    assert (first == again).all() and (first != other).all()


def test_dynamic_extents_grow_until_the_model_runs(save):
    path = save("g (float[n, 1, samples] x) => (float[n, 1, m] y) { y = MaxPool<kernel_shape=[400]>(x) }")
    assert load(path).program.inputs["x"].shape[2] >= 400
    with pytest.raises(UsageError, match=r"larger than the padded input.*--dim"):
        load(path, samples=3)


@pytest.mark.parametrize("name", ["past_n + n", "total_n"])
def test_a_dimension_that_is_a_sum_of_others_is_honoured(save, name):
    path = save(
        """g (float[past_n] a, float[n] b, float[all] c) => (float[all] y) {
        t = Concat<axis=0>(a, b) y = Add(t, c) }"""
    )
    proto = onnx.load_from_string(path.read_bytes())
    proto.graph.input[2].type.tensor_type.shape.dim[0].dim_param = name
    assert load(save(proto), past_n=3, n=4).program.inputs["c"].shape == (7,)


def test_given_inputs_are_converted_and_settle_the_extents_of_the_rest(save):
    assert load(save(SCALE), {"arr_0": np.ones((3, 2))}).program.inputs["x"].dtype == "float32"
    inputs = load(save(TEXT), {"input_ids": np.int32([[1, 2, 3]])}).program.inputs
    assert inputs["input_ids"].dtype == "int64"
    assert inputs["attention_mask"].shape == (1, 3)


@pytest.mark.parametrize(
    ("text", "given", "dims", "message"),
    [
        (SCALE, {"z": np.ones((1, 2))}, {}, "no input 'z'.*'x' float32"),
        (SCALE, {"x": np.ones((1, 3))}, {}, r"shape \[1, 3\].*\[batch, 2\]"),
        (SCALE, {"x": np.ones(2)}, {}, r"shape \[2\]"),
        (SCALE, {"x": np.full((1, 2), 1e300)}, {}, "save them as float32"),
        (SCALE, {"x": np.array([["a", "b"]])}, {}, "save them as float32"),
        (SCALE, {"x": np.ones((1, 2))}, {"batch": 2}, "contradicts"),
        (SCALE, None, {"bach": 2}, "no dynamic dimension 'bach'.*'batch'"),
        (SCALE, None, {"batch": 2**40}, "past the limit"),
        (TEXT, {"input_ids": np.ones((1, 2))}, {}, "save them as int64"),
        (TEXT, {"input_ids": np.int64([[9]])}, {}, "index 9 is out of range"),
        ("g (float[2] x) => (float[2] y) { y = Add(x, z) }", None, {}, "not a valid.*'z'"),
        ("g (float[2] x) => (float[2] y) { y = Relu(t) t = Relu(y) }", None, {}, "depends on itself"),
        ("g (float[2] x) => (float[2] y) { y = Relu<k=1>(x) }", None, {}, "not a valid.*no attribute k"),
        ("g (int32[2] x) => (int32[2] y) { y = Sin(x) }", None, {}, "cannot be int32"),
        (
            "g () => (float[] y) <int64[2] s = {9999999, 9999999}> { y = ConstantOfShape(s) }",
            None,
            {},
            "limit",
        ),
    ],
)
def test_bad_input_is_refused_with_its_cause(save, text, given, dims, message):
    with pytest.raises(UsageError, match=message):
        load(save(text), given, **dims)


def test_a_file_that_is_no_model_is_refused_with_its_cure(save):
    path = save(SCALE)
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(UsageError, match=r"truncated.*again"):
            load(path)
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(UsageError, match="git lfs pull"):
        load(path)
    with pytest.raises(UsageError, match="not a file"):
        load(path.parent)


def test_a_tensor_that_declares_more_than_it_holds_is_refused(save):
    proto = model(SCALE)
    proto.graph.initializer[0].dims[:] = [2**40, 2**10]
    with pytest.raises(UsageError, match="does not fit"):
        load(save(proto))


def test_a_garbled_model_loads_or_is_refused(save):
    path = save(TEXT)
    whole, choose = path.read_bytes(), random.Random(0)
    outcomes = set()
    for _ in range(400):
        data = bytearray(whole)
        for _ in range(choose.randint(1, 3)):
            data[choose.randrange(len(data))] = choose.choice([0, 1, 2, 9, 127, 255, choose.randrange(256)])
        path.write_bytes(data)
        try:
            load(path)
            outcomes.add("loaded")
        except UsageError:
            outcomes.add("refused")
    assert outcomes == {"loaded", "refused"}


def test_external_data_is_read_from_its_offset(save):
    path = save(external("data/w.bin", offset=3, length=8))
    (path.parent / "data").mkdir()
    (path.parent / "data/w.bin").write_bytes(b"pad" + WEIGHTS)
    assert load(path).program.inputs["w"].values.tolist() == [5, 7]


@pytest.mark.parametrize(
    ("data", "message"),
    [(None, "'w.bin', which is missing"), (WEIGHTS[:5], "truncated"), (b"version https://git-lfs.x", "LFS")],
)
def test_bad_external_data_is_refused(save, data, message):
    path = save(external("w.bin"))
    if data:
        (path.parent / "w.bin").write_bytes(data)
    with pytest.raises(UsageError, match=message):
        load(path)


def test_external_data_outside_the_folder_is_not_read(save, tmp_path):
    secret = tmp_path / "secret.bin"
    secret.write_bytes(WEIGHTS)
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/link.bin").symlink_to(secret)
    for location in ("../secret.bin", str(secret), "link.bin"):
        with pytest.raises(UsageError, match="outside its own folder"):
            load(save(external(location), "inner/model.onnx"))


def test_a_hugging_face_cache_is_followed_to_its_blobs(save, tmp_path):
    blob = save(external("model.onnx_data"), "models--a--b/blobs/11")
    blob.with_name("22").write_bytes(WEIGHTS)
    snapshot = tmp_path / "models--a--b/snapshots/abc/onnx"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../../blobs/11")
    (snapshot / "model.onnx_data").symlink_to("../../../blobs/22")
    assert load(snapshot / "model.onnx").program.inputs["w"].values.tolist() == [5, 7]


def test_an_initializer_listed_as_an_input_is_a_constant_unless_it_is_given(save):
    proto = model("g (float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }")
    proto.graph.initializer.append(numpy_helper.from_array(np.float32([2, 3]), "w"))
    path, x = save(proto), np.float32([1, 1])
    assert load(path, {"arr_0": x}).program.inputs["w"].constant
    assert result(load(path, {"x": x, "w": 5 * x}).program).tolist() == [5, 5]


def test_nodes_are_ordered_and_named_and_constants_folded(save):
    proto = model(
        """g (float[1] x) => (float[1] y) {
        y = Add(b, k) a = Neg(x) b = Neg(a) k = Constant<value_floats=[2.0]>() }"""
    )
    proto.graph.node[1].name = proto.graph.node[2].name = "twin"
    program = load(save(proto), {"x": np.float32([1])}).program
    assert [node.name for node in program.nodes] == ["twin", "twin#1", "Add#2"]
    assert program.inputs["k"].constant
    assert result(program).tolist() == [3]


def test_local_functions_are_inlined_and_recursion_is_refused(save):
    text = """g (float[1] x) => (float[1] y) { y = local.f(x) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]> f (a) => (b) { t = Neg(a) b = %s(t) }"""
    path = save(model(text % "Abs", more=', "local" : 1'))
    assert load(path).program.ops == ("Neg", "Abs")
    with pytest.raises(UsageError, match="call themselves"):
        load(save(model(text % "local.f", more=', "local" : 1')))


def test_a_custom_operator_does_not_keep_a_model_from_loading(save):
    text = "g (float[1] x) => (float[1] y) { t = com.example.Thing<k=[1, 2]>(x) y = Neg(t) }"
    assert load(save(model(text, more=', "com.example" : 1'))).program.ops == ("Thing", "Neg")


def test_sequences_at_a_models_edge_are_noted(save, runtime):
    text = """g (seq(float[2]) s) => (float[2] y, seq(float[2]) t) {
        y = ConcatFromSequence<axis=0>(s) t = SequenceInsert(s, y) }"""
    loaded = load(save(text))
    assert loaded.program.outputs == ("y",) and loaded.original is None
    assert any("not compared: t" in note for note in loaded.notes)
    assert runtime.check(loaded.program).verdict is Verdict.OK
