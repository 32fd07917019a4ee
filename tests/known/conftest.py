from pathlib import Path

import onnx
import planted
import pytest
from onnx import helper

import opvet

TWO_FAULTS = ("ort_conv_channels_wrap", "ort_conv_unequal_padding")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def faulty(pytestconfig):
    """A preload by which Neg is wrong, Sin imprecise, and Floor throws."""
    return pytestconfig.rootpath / "tests" / "report" / "faulty_runtime.py"


@pytest.fixture
def model(tmp_path):
    """Saves a model that applies each operator to its input, side by side or one after the other."""

    def save(*ops, name="", source="x", chained=False, width=3):
        sources = [source, *ops[:-1]] if chained else [source] * len(ops)
        nodes = [
            helper.make_node(op, [operand], [op], name=name or op.lower())
            for op, operand in zip(ops, sources, strict=True)
        ]
        first, *outputs = (
            helper.make_tensor_value_info(value, onnx.TensorProto.FLOAT, [2, width])
            for value in (source, *(ops[-1:] if chained else ops))
        )
        graph = helper.make_graph(nodes, "model", [first], outputs)
        opsets = [helper.make_opsetid("", 18)]
        onnx.save(helper.make_model(graph, ir_version=8, opset_imports=opsets), tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return save


@pytest.fixture(scope="session")
def nights(tmp_path_factory):
    """Four nightly sweeps of Conv. The first writes the known failures, and the others read them."""
    folder = tmp_path_factory.mktemp("nights")

    def sweep(name, *faults, more=(), **keywords):
        preload = [planted.preload(folder, *faults), *more]
        return opvet.sweep(
            ops="Conv", dtypes="float32", cases=150, preload=preload, out=folder / name, **keywords
        )

    known = folder / "known.toml"
    return {
        "first": sweep("first", *TWO_FAULTS, write_known=known),
        "same": sweep("same", *TWO_FAULTS, known=known, strict=True),
        "third fault": sweep(
            "third", *TWO_FAULTS, more=[Path(__file__).with_name("dilation_fault.py")], known=known
        ),
        "one fixed": sweep("one-fixed", TWO_FAULTS[0], known=known),
    }
