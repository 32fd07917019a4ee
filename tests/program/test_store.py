"""A stored Program comes back as it was, and a damaged or hostile one is refused."""

import io
import json
import math
import random
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from opvet import UsageError
from opvet._program import Blob, Layout, Node, Program, Recipe, Ref, Symbol, Tensor, dtypes, recipes, store

ARGS = {
    "ref": Ref('<x> "1"\n'),
    "plain": (None, True, 1, 1.0, -0.0, 2**70, "text", (1, (2,)), ()),
    "odd": (math.inf, -math.inf, math.nan, complex(1, math.inf)),
    "symbol": Symbol("dtype", "bfloat16"),
    "blob": Blob(b"\x00\xff", (("inner", Ref("strings")),)),
}
INPUTS = {
    '<x> "1"\n': Tensor(
        (2, 3), "float32", Recipe("normal", 5), Layout((1, 0), (0, 1), (), 3), requires_grad=True
    ),
    "strings": Tensor.of(np.array([["a", "é\n"]], object), constant=True),
    "broadcast": Tensor((2, 2), "int64", layout=Layout(broadcast=(0,)), dynamic=(1,)),
    "empty": Tensor.of(np.zeros((0, 2), np.complex64)),
    "transposed": Tensor.of(np.arange(6).reshape(2, 3).T, private=True),
    **{
        name: Tensor.of(dtypes.convert(np.array(1.0), name))
        for name in ("bool", "bfloat16", "float8_e5m2", "int4", "uint64")
    },
}
SIMPLE = Program(
    "aten", {"x": Tensor.of(np.float32([1, 2]))}, (Node("aten.neg", {"self": Ref("x")}, ("y",)),), ("y",)
)
EVERYTHING = Program(
    "onnx",
    INPUTS,
    (Node("If", ARGS, ("y", ""), "com.example", "a/name", no_grad=True),),
    ("y",),
    {"": 18},
    (replace(SIMPLE, dialect="onnx"),),
)


def described(program):
    tensors = {
        name: (repr(tensor), tensor.values.dtype, repr(tensor.values.tolist()))
        for name, tensor in program.inputs.items()
    }
    return (
        program.dialect,
        tensors,
        repr(program.nodes),
        program.outputs,
        program.opsets,
        [*map(described, program.earlier)],
    )


@pytest.fixture
def path(tmp_path):
    store.save(SIMPLE, tmp_path / "program.json")
    return tmp_path / "program.json"


def test_every_kind_of_argument_and_tensor_comes_back(path):
    store.save(EVERYTHING, path)
    loaded = store.load(path)
    assert described(loaded) == described(EVERYTHING)
    assert loaded.nodes[0].args["blob"] == ARGS["blob"]
    json.loads(path.read_text(), parse_constant=pytest.fail)


def test_values_outlive_a_change_of_the_generator(path, monkeypatch):
    program = replace(SIMPLE, inputs={"x": Tensor((4,), "float32", Recipe("normal", 1))})
    store.save(program, path)
    assert store.load(path).inputs["x"].data == Recipe("normal", 1)
    monkeypatch.setitem(recipes.KINDS, "normal", lambda recipe, shape, dtype: np.zeros(shape))
    assert store.load(path).inputs["x"].values.tolist() == program.inputs["x"].values.tolist() != [0] * 4


def test_a_huge_tensor_is_stored_as_its_recipe(path):
    store.save(replace(SIMPLE, inputs={"x": Tensor((1 << 30,), "float16", Recipe("signs", 2))}), path)
    assert path.with_suffix(".npz").stat().st_size < 100
    assert store.load(path).inputs["x"].data == Recipe("signs", 2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "Upgrade opvet"),
        ('"aten",', '"os",', "no dialect"),
        ("aten.neg", "aten.neg(); import os", "no operator's name"),
        ('"ref": "x"', '"ref": "z"', "nothing makes"),
        ('"ref": "x"', '"symbol": "dtype", "name": "int8; import os"', "no constant"),
        ('"shape": [2]', '"shape": [3]', "not the float32"),
        ('"shape": [2]', '"shape": [-2]', "no shape"),
        ('"shape": [2]', '"shape": [1000000, 1000000]', "more than"),
        ('"float32"', '"object"', "not an element type"),
        ('"values"', '"layout": {"offset": 1000000000000}, "values"', "more than"),
        ('"values"', '"layout": {"order": [3]}, "values"', "does not fit"),
        ('"self"', '"().__class__"', "no operand's name"),
        ('"values"', '"layout": {"offset": 10000000000}, "values"', "declare more than"),
        ('"values"', '"recipe": {"kind": "permutation", "high": 1e15}, "values"', "shuffles more than"),
        ('"t0"', '"../t0"', "missing"),
        ('"ref": "x"}', '"ref": "x"}, "deep": ' + "[" * 50 + "]" * 50, "nested"),
    ],
)
def test_a_bad_field_is_refused_with_its_cause(path, old, new, message):
    text = json.dumps(json.loads(path.read_text()))
    assert old in text
    path.write_text(text.replace(old, new))
    with pytest.raises(UsageError, match=message):
        store.load(path)


def test_recipes_are_limited_together_with_those_of_earlier_calls():
    large = replace(SIMPLE, inputs={"x": Tensor((1 << 30,), "float16")})
    assert store.from_text(store.to_text(replace(large, earlier=(large,)))).earlier
    with pytest.raises(ValueError, match="declare more than"):
        store.from_text(store.to_text(replace(large, earlier=(large, large))))


def test_an_array_in_a_text_serves_one_tensor_and_only_as_its_own_type():
    entry, packed = json.loads(store.to_text(SIMPLE))
    tensor = entry["inputs"]["x"]
    with pytest.raises(KeyError, match="t0"):
        store.from_text(json.dumps([entry | {"inputs": {"x": tensor, "again": tensor}}, packed]))
    with pytest.raises(ValueError, match="not the int8"):
        store.from_text(json.dumps([entry | {"inputs": {"x": tensor | {"dtype": "int8"}}}, packed]))


def test_a_pickle_is_not_opened(path, tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "touched").touch, ()

    np.savez(path.with_suffix(".npz"), t0=np.array([Touch(), Touch()]))
    with pytest.raises(UsageError, match="not the float32"):
        store.load(path)
    assert not (tmp_path / "touched").exists()


def test_a_header_cannot_claim_more_than_its_file_holds(path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (1 << 35,)}
    )
    with zipfile.ZipFile(path.with_suffix(".npz"), "w") as archive:
        archive.writestr("t0.npy", header.getvalue())
    path.write_text(json.dumps(json.loads(path.read_text())).replace("[2]", f"[{1 << 35}]"))
    with pytest.raises(UsageError, match="not the float32"):
        store.load(path)


def test_a_link_out_of_the_folder_is_not_followed(path, tmp_path_factory):
    outside = path.with_suffix(".npz").rename(tmp_path_factory.mktemp("outside") / "a.npz")
    path.with_suffix(".npz").symlink_to(outside)
    with pytest.raises(UsageError, match="link"):
        store.load(path)


def test_damage_anywhere_gives_a_usage_error_or_a_program(path):
    store.save(EVERYTHING, path)
    dice, refused = random.Random(0), 0
    for file in (path, path.with_suffix(".npz")):
        whole = file.read_bytes()
        for _ in range(150):
            place = dice.randrange(len(whole))
            file.write_bytes(whole[:place] + bytes([dice.choice(b'09"[]{}x\xff')]) + whole[place + 1 :])
            try:
                store.load(path)
            except UsageError:
                refused += 1
        file.write_bytes(whole)
    assert refused > 150
