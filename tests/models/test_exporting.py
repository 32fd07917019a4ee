"""A PyTorch model that opvet exports for an ONNX backend."""

import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import opvet
from opvet import _models as models

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
Z = torch.complex(X, X.flip(0))


class Rotate(nn.Module):
    def forward(self, z, x):
        return z * z, (z * x).real + 1


@pytest.fixture
def default_exporter_raises(monkeypatch):
    stock = torch.onnx.export

    def plant(error):
        def export(*arguments, dynamo, **settings):
            if dynamo:
                raise error
            return stock(*arguments, dynamo=False, **settings)

        monkeypatch.setattr(torch.onnx, "export", export)

    return plant


def test_an_onnxscript_that_is_too_old_is_refused_with_its_cure(default_exporter_raises):
    name = "onnxscript._framework_apis.torch_2_11"
    default_exporter_raises(ModuleNotFoundError(f"No module named {name!r}", name=name))
    with pytest.raises(opvet.UsageError, match="pip install --upgrade onnxscript") as raised:
        models.load(nn.Tanh(), (X,), {}, 0, "onnx")
    assert sys.executable in str(raised.value)


def test_the_older_exporter_is_named_and_leaves_the_modes_alone(default_exporter_raises):
    default_exporter_raises(RuntimeError("it branches on data"))
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4).eval(), nn.Dropout().eval())
    modes = [each.training for each in model.modules()]
    loaded = models.load(model, (X,), {}, 0, "onnx")
    assert [each.training for each in model.modules()] == modes == [True, True, False, False]
    assert any("older exporter" in note and "it branches on data" in note for note in loaded.notes)


@pytest.mark.slow
def test_the_older_exporter_takes_an_exported_program(default_exporter_raises, tmp_path):
    default_exporter_raises(RuntimeError("it has an operator that is not known"))
    torch.export.save(torch.export.export(nn.Tanh().eval(), (X,)), path := tmp_path / "model.pt2")
    assert models.load(path, None, {}, 0, "onnx").program.ops == ("Tanh",)


@pytest.mark.slow
def test_complex_inputs_go_in_as_pairs_and_a_faulty_export_of_them_is_found(tmp_path):
    model, path, inputs = Rotate().eval(), tmp_path / "model.onnx", tmp_path / "inputs.npz"
    assert opvet.verify(model, (Z, X), backend="onnxruntime", out=tmp_path / "own").exit_status == 0
    torch.onnx.export(model, (Z, X), path, external_data=False)
    np.savez(inputs, z=Z.numpy(), x=X.numpy())
    assert opvet.verify(path, inputs, out=tmp_path / "file").exit_status == 0

    proto = onnx.load(path)
    next(node for node in proto.graph.node if node.op_type == "Sub").op_type = "Add"
    onnx.save(proto, path)
    report = opvet.verify(path, (Z, X), source=model, out=tmp_path / "faulty")
    assert (report.exit_status, [each.stage for each in report.findings], report.errors) == (
        1,
        ["export"],
        (),
    )
