"""A large model's weights are mapped from disk. Here a small model counts as large."""

import errno
import gc
import os
import tempfile

import numpy as np
import onnx
import pytest
import torch

import opvet
from opvet._backends.worker import shared_weights, wire
from opvet._dialects import Noise, Precision, aten, isolation
from opvet._dialects.aten import large_products
from opvet._dialects.aten.loading import weights
from opvet._dialects.aten.record import record
from opvet._dialects.onnx import files
from opvet._program import mapped

# The weights differ each time that the file runs, so the backend must get the ones that were recorded.
MODEL = """
import os, torch
torch.manual_seed(os.getpid())

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(256, 256), torch.nn.Linear(256, 256)
        self.register_buffer("total", torch.zeros(128, 256))

    def forward(self, x):
        self.total[:3] += self.first(x).relu_()
        return self.total[:3] @ self.second.weight.t()

model, inputs = Model().eval(), (torch.randn(3, 256),)
"""
WITH_VIEWS = """
import os, torch
torch.manual_seed(os.getpid())

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(256, 256)
        self.turned = self.layer.weight.detach().t()

    def forward(self, x):
        return self.layer(x) @ self.turned

model, inputs = Model().eval(), (torch.randn(3, 256),)
"""
WRITES_TO_WEIGHTS = """
import sys; sys.path.insert(0, {tests!r})
from planted.kernels import Plant

def spoil(call):
    result = call.run()
    call.mat2.data[5, 7] += 1
    return result

Plant(("addmm",), lambda call: True, spoil).install()
"""
ELSEWHERE = """
import sys
sys.modules["_opvet_worker.shared_weights"].is_reachable = lambda file: False
"""


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "LARGE_BYTES", 1)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    (tmp_path / "scratch").mkdir()
    (tmp_path / "model.py").write_text(MODEL)
    return tmp_path / "model.py"


@pytest.fixture
def largest_sent(monkeypatch):
    """Gives the size of the largest array of weights that has gone through a worker's pipe."""
    sizes, send = [0], wire.send

    def noting(stream, message):
        for request in message.get("requests", [message]):
            case = request.get("case", {})
            given = [*(each["values"] for each in case.get("inputs", ())), *case.get("state", {}).values()]
            sizes.extend(
                each.size for each in given if isinstance(each, np.ndarray) and each.flags.c_contiguous
            )
        send(stream, message)

    monkeypatch.setattr(wire, "send", noting)
    return lambda: max(sizes)


def test_a_local_worker_maps_the_weights_and_nothing_is_left_behind(model, largest_sent):
    report = opvet.verify(model, out=model.parent / "run")
    assert report.exit_status == 0 and report.details["model"]["whole"]["verdict"] == "ok"
    assert largest_sent() < 256 * 256
    gc.collect()
    assert not mapped.files() and not list((model.parent / "scratch").glob("opvet*"))


@pytest.mark.slow
def test_a_worker_that_cannot_see_the_files_is_sent_the_weights(model, largest_sent):
    (preload := model.with_name("elsewhere.py")).write_text(ELSEWHERE)
    assert opvet.verify(model, preload=[preload], out=model.parent / "run").exit_status == 0
    assert largest_sent() == 256 * 256


def test_a_frozen_parameter_that_the_model_may_write_to_through_a_view_is_not_moved(monkeypatch):
    monkeypatch.setattr(weights, "LARGE_BYTES", 1)
    viewed, plain = (torch.nn.Parameter(torch.zeros(128, 256), requires_grad=False) for _ in range(2))
    rows = viewed[:3]
    weights.move_to_disk([viewed, plain])
    rows += 1
    assert viewed.any() and mapped.place_of(plain.numpy())


@pytest.mark.slow
def test_the_views_that_a_model_keeps_of_its_weights_stay_views(model):
    model.write_text(WITH_VIEWS)
    report = opvet.verify(model, out=model.parent / "run")
    assert report.exit_status == 0 and report.details["model"]["whole"]["verdict"] == "ok"


@pytest.mark.slow
def test_a_write_into_a_mapped_weight_is_found(model):
    tests = os.path.dirname(os.path.dirname(__file__))
    (preload := model.with_name("writes.py")).write_text(WRITES_TO_WEIGHTS.format(tests=tests))
    report = opvet.verify(model, preload=[preload], out=model.parent / "run", time=90)
    assert report.exit_status == 1
    assert any("first" in each.nodes and "was written to" in each.reason for each in report.findings)


def test_what_a_worker_writes_reaches_neither_the_file_nor_its_own_image_of_the_weight():
    (stored,) = mapped.copied_to_disk([np.ones((128, 256), np.float32)])
    file, offset = mapped.place_of(stored)
    named = {"file": 0, "offset": offset, "shape": stored.shape, "dtype": "float32"}
    case = {"inputs": [{"values": named}], "files": [file.reference]}
    image = shared_weights.resolved(case)["inputs"][0]["values"]
    shared_weights.lazy_copy(image)[:] = 2
    assert shared_weights.lazy_copy(image) is None and (image == 1).all()
    image[:] = 3
    assert (stored == 1).all() and (shared_weights.resolved(case)["inputs"][0]["values"] == 1).all()
    assert not shared_weights.is_reachable({**file.reference, "path": __file__})


def test_a_full_disk_is_a_usage_error(model, monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(mapped, "tempfile", type("Full", (), vars(tempfile) | {"TemporaryFile": full}))
    monkeypatch.setattr(mapped.tempfile, "NamedTemporaryFile", full)
    with pytest.raises(opvet.UsageError, match=r"scratch cannot take them: No space left.*TMPDIR"):
        opvet.verify(model, out=model.parent / "run")


def test_external_data_is_mapped_read_only(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LEAST_MAPPED_BYTES", 1)
    values = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    proto = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[2, 256] x) => (float[2, 256] y)'
        "{ t = Transpose(w) y = MatMul(x, t) }"
    )
    proto.graph.initializer.append(onnx.numpy_helper.from_array(values, "w"))
    onnx.save(proto, path := tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    loaded = files.load_external(files.read_model(path), path)["w"]
    assert mapped.place_of(loaded) and not loaded.flags.writeable and (loaded == values).all()
    assert opvet.verify(path, out=tmp_path / "run").exit_status == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_product_in_blocks_has_the_same_values_and_as_much_noise(dtype, monkeypatch):
    torch.manual_seed(0)
    x, first, second, bias = (torch.randn(shape).to(dtype) for shape in ((8, 96), (200, 96), (200, 300), 200))
    program = record(lambda x: torch.nn.functional.linear(x, first, bias) @ second, [x]).program

    def measured():
        (exact,) = aten.evaluate(program).values.values()
        noisy = (aten.evaluate(program, Noise(seed, 1, Precision())).values for seed in range(8))
        return exact.data, np.std([value.data - exact.data for run in noisy for value in run.values()])

    exact, spread = measured()
    monkeypatch.setattr(large_products, "LEAST_ELEMENTS", 1)
    monkeypatch.setattr(large_products, "_BLOCK_ELEMENTS", 1)
    in_blocks, its_spread = measured()
    assert np.allclose(in_blocks, exact, 1e-12, 1e-12) and its_spread == pytest.approx(spread, rel=0.1)


def test_the_views_in_a_trace_are_still_views_when_it_comes_from_the_fork():
    x, w = torch.randn(128, 256), torch.randn(256, 256)
    program = record(lambda x: (lambda y: y.view(256, 128).t() * y)(x @ w.t()), [x]).program
    with isolation.isolating(lambda: float("inf")):
        trace = aten.trace(program)
    there = aten.trace(program)
    arrays = [tensor.data for operands in trace.operands for tensor in operands.values()]
    assert all(map(np.array_equal, arrays, (t.data for each in there.operands for t in each.values())))
    assert len({array.ctypes.data for array in arrays}) == 3  # x, w and their product
