"""`verify` on Hugging Face folders, mixtures of experts, quantised weights and flex attention."""

import json
import subprocess
import sys

import pytest
import torch

import opvet
from opvet import _models as models
from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._judge import Verdict

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**SMALL, "vocab_size": 99, "num_key_value_heads": 1}

# The first row of each later group is multiplied by the weights of the group before.
LATE_GROUPS = """
import torch
library = torch.library.Library("aten", "IMPL")
def grouped(left, right, offs=None, bias=None, out_dtype=None):
    groups = torch.searchsorted(offs, torch.arange(len(left), dtype=torch.int32))
    return (left[:, None].float() @ right[groups].float())[:, 0].to(left.dtype)
library.impl("_grouped_mm", grouped, "CPU")
"""

QUANTISED = """
import torch
from torchao.quantization import *
from torchao.prototype.quantization.int4 import *
model = torch.nn.Sequential(torch.nn.Linear(128, 64), torch.nn.ReLU(), torch.nn.Linear(64, 32)).bfloat16()
quantize_(model, {})
inputs = (torch.randn(5, 128).bfloat16(),)
"""

FLEX = """
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
attend = torch.compile(flex_attention, backend="eager", fullgraph=True)
def model(q, k, v, slopes):
    blocks = create_block_mask(lambda b, h, i, j: i >= j, None, None, 12, 12, q.device)
    return attend(q, k, v, lambda score, b, h, i, j: score + slopes[h] * (j - i), blocks)
inputs = (*torch.randn(3, 1, 2, 12, 16), torch.rand(2))
"""

SCORES_UNCHANGED = """
import importlib
flex = importlib.import_module("torch._higher_order_ops.flex_attention")
stock = flex.math_attention
flex.math_attention = lambda q, k, v, score_mod, *rest: stock(q, k, v, lambda score, *_: score, *rest)
"""


def saved(folder, kind, head="AutoModelForCausalLM", **settings):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    getattr(transformers, head).from_config(config).bfloat16().save_pretrained(folder / kind)
    return folder / kind


def written(path, text):
    path.write_text(text)
    return path


def fails(report, finding):
    return subprocess.run([sys.executable, report.folder / finding.repro]).returncode == 1


@pytest.mark.slow
def test_a_mixture_of_experts_passes_until_its_grouped_product_is_faulty(tmp_path):
    folder, dims = saved(tmp_path, "mixtral", **TEXT, num_local_experts=4), {"batch": 2, "sequence": 8}
    report = opvet.verify(folder, dims=dims, out=tmp_path / "healthy")
    assert report.exit_status == 0 and "aten._grouped_mm" in report.checked_ops
    assert report.details["model"]["nodes_judged"] == report.details["model"]["nodes"]
    report = opvet.verify(
        folder, dims=dims, preload=written(tmp_path / "late.py", LATE_GROUPS), out=tmp_path / "faulty"
    )
    (finding,) = report.findings
    assert (finding.ops, finding.verdict) == (("aten._grouped_mm",), "wrong")
    assert finding.elements < 500 and fails(report, finding)


WHISPER = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 8}
WHISPER |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings", "shapes"),
    [
        ("bert", TEXT, {"input_ids": (3, 16), "attention_mask": (3, 16)}),
        ("vit", {**SMALL, "image_size": 32}, {"pixel_values": (3, 3, 32, 32)}),
        ("whisper", WHISPER, {"input_features": (3, 80, 16), "decoder_input_ids": (3, 16)}),
    ],
)
def test_a_folder_gets_the_inputs_of_its_kind(kind, settings, shapes, tmp_path):
    model = models.load(saved(tmp_path, kind, "AutoModel", **settings), None, {"batch": 3}, 0, "aten")
    assert {name: tuple(tensor.shape) for name, tensor in model.opened.call.kwargs.items()} == shapes


@pytest.mark.slow
def test_the_code_in_a_folder_is_not_run(tmp_path):
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    written(tmp_path / "config.json", json.dumps(config))
    written(tmp_path / "model.safetensors", "weights")
    written(tmp_path / "own.py", f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(opvet.UsageError, match="code of its own"):
        models.load(tmp_path, None, {}, 0, "aten")
    assert not (tmp_path / "ran").exists()


def test_a_folder_without_weights_is_refused(tmp_path):
    written(tmp_path / "config.json", "{}")
    written(tmp_path / "model.onnx", "graph")
    with pytest.raises(opvet.UsageError, match=r"not a Hugging Face model.*such as .*model\.onnx"):
        models.load(tmp_path, None, {}, 0, "aten")


@pytest.fixture(scope="module")
def checker():
    with Checker(Worker(BackendSpec.parse("torch:cpu"))) as checker:
        yield checker


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "kernel"),
    [
        ("Int8WeightOnlyConfig()", "aten.mm"),
        ("Int8DynamicActivationInt8WeightConfig()", "aten.round"),
        ("IntxWeightOnlyConfig(torch.int4, PerGroup(32))", "aten.linear"),
        ("PrototypeInt4WeightOnlyConfig(group_size=32)", "aten._weight_int4pack_mm_for_cpu"),
        ("Float8WeightOnlyConfig()", "aten.matmul"),
    ],
)
def test_quantised_weights_are_recorded_as_their_kernels(config, kernel, tmp_path, checker):
    model = models.load(written(tmp_path / "model.py", QUANTISED.format(config)), None, {}, 0, "aten")
    assert kernel in model.program.ops and not model.left_out
    assert checker.check(model.program).verdict is Verdict.OK
    assert checker.check(model.program, original=model.original).verdict is Verdict.OK


@pytest.mark.slow
def test_a_fault_in_flex_attention_is_named(tmp_path, checker):
    path = written(tmp_path / "model.py", FLEX)
    model = models.load(path, None, {}, 0, "aten")
    assert checker.check(model.program, original=model.original).verdict is Verdict.OK
    fault = written(tmp_path / "unchanged.py", SCORES_UNCHANGED)
    report = opvet.verify(path, preload=fault, out=tmp_path / "run", time=120)
    (finding,) = report.findings
    assert finding.ops == ("higher_order.flex_attention",) and fails(report, finding)
