"""A model and its source are loaded on the same inputs."""

import numpy as np
import onnx
import pytest
import torch

from opvet import UsageError
from opvet._models.source import inputs_of, load_with_source


def saved(path, inputs, body):
    text = f'<ir_version: 9, opset_import: ["": 18]> g ({inputs}) => (float[N] y) {{ y = {body} }}'
    onnx.save(onnx.parser.parse_model(text), path)
    return path


def subtract(a, unused, b):
    return a - b


def loaded(model, source, inputs=None):
    model, source = load_with_source(model, source, inputs, {}, 0, "onnx")
    ours, theirs = inputs_of(model), inputs_of(source.model)
    assert all(np.array_equal(ours[name], theirs[its]) for name, its in source.names.items())
    return source.names, {name: values.tolist() for name, values in ours.items()}


@pytest.mark.parametrize(
    "inputs, names",
    [("float[N] b, float[N] a", {"a": "a", "b": "b"}), ("float[N] p, float[N] q", {"p": "a", "q": "b"})],
)
def test_the_inputs_of_the_source_go_by_name_and_else_by_position(tmp_path, inputs, names):
    model = saved(tmp_path / "m.onnx", inputs, f"Sub({', '.join(names)})")
    (source := tmp_path / "source.py").write_text(
        "import torch\nmodel = lambda a, unused, b: a - b\n"
        "inputs = dict(b=torch.ones(1), unused=torch.tensor([7]), a=torch.zeros(1))"
    )
    assert loaded(model, source) == (names, dict(zip(names, [[0], [1]], strict=True)))


def test_given_inputs_reach_both_models(tmp_path):
    model = saved(tmp_path / "m.onnx", "float[N] p, float[N] q", "Sub(p, q)")
    source = saved(tmp_path / "source.onnx", "float[N] a, float[N] b", "Sub(a, b)")
    one, two = np.float32([1]), np.float32([2])
    expected = {"p": "a", "q": "b"}, {"p": [1], "q": [2]}
    assert loaded(model, source, {"q": two, "p": one}) == expected
    assert loaded(model, source, {"b": two, "a": one}) == expected
    assert loaded(model, lambda a, b: a - b, {"p": one, "q": two}) == expected
    assert loaded(model, subtract, (torch.ones(1), torch.tensor([7]), torch.tensor([2.0]))) == expected
    assert loaded(model, source)[0] == expected[0]


def test_a_source_with_too_few_inputs_is_bad_input(tmp_path):
    model = saved(tmp_path / "m.onnx", "float[N] p, float[N] q", "Sub(p, q)")
    with pytest.raises(UsageError, match="matches no input of source"):
        loaded(model, saved(tmp_path / "source.onnx", "float[N] a", "Neg(a)"))


def test_repair_does_not_overwrite_the_source(tmp_path, command):
    model, source = (saved(tmp_path / name, "float[N] a", "Neg(a)") for name in ("m.onnx", "source.onnx"))
    status, _, error = command("repair", model, "--source", source, "-o", source, "--out", tmp_path / "run")
    assert status == 2
    assert "source.onnx" in error
