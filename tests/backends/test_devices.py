"""Vendors' PyTorch devices, on a stand-in that is written in Python."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import planted
import pytest
import torch

import opvet
from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._backends.worker import torch_devices
from opvet._commands.backends.conformance import CheckState, refusals, transport
from opvet._dialects.aten.record import record
from opvet._judge import Verdict

MUSA = Path(planted.__file__).with_name("torch_musa.py")
EXAMPLES = Path(__file__).parents[2] / "examples"
# What torch_npu adds to a plain device: flags of its own, and a fallback for the kernels that it lacks.
AS_NPU = """
from types import SimpleNamespace

torch.npu.conv, torch.npu.matmul = SimpleNamespace(allow_hf32=True), SimpleNamespace(allow_hf32=False)
_C = SimpleNamespace(_npu_get_soc_version=lambda: torch.npu.chip, _npu_getOption=lambda key: torch.npu.mode)
torch.npu.chip, torch.npu.mode, torch.npu.matmul.cube_math_type = 220, None, None
_fallback = torch.library.Library("_", "IMPL")
_fallback.fallback(lambda op, *args, **kwargs: on_host(op)(*args, **kwargs), "PrivateUse1")
assert torch.ones(1, device="npu").cos().cpu() < 1
"""


def checked(checker, function, *inputs, **options):
    return checker.check(record(function, inputs).program, options=options)


@pytest.fixture(scope="module")
def npu(tmp_path_factory):
    """It is found by its name, as an installed plug-in is."""
    folder = tmp_path_factory.mktemp("npu")
    text = (
        MUSA.read_text()
        .replace('"musa"', '"npu"')
        .replace('startswith("set_")', 'startswith(("set_", "cos"))')
    )
    (folder / "torch_npu.py").write_text(text + AS_NPU)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        worker = Worker(BackendSpec.parse("torch:npu"))
    with Checker(worker) as checker:
        yield checker


def test_the_plug_in_is_imported_and_its_own_version_is_stated(npu):
    assert npu.backend.versions["torch_npu"] == "2.11.0.post1+musa5.2.0"
    assert "import torch_npu" in npu.backend.script["imports"]


def test_an_operator_that_would_fall_back_to_the_cpu_never_passes(npu):
    assert checked(npu, torch.sin, torch.ones(2)).verdict is Verdict.OK
    for _ in range(2):
        outcome = checked(npu, torch.cos, torch.ones(2))
        assert outcome.verdict is Verdict.UNSUPPORTED and "would run it on the CPU" in outcome.reason


def test_doubles_are_declined_where_the_device_would_make_floats_of_them(npu):
    for function, x in [(torch.neg, torch.ones(2).double()), (lambda x: x.double(), torch.ones(2))]:
        assert checked(npu, function, x).reason == "npu has no float64"


def test_a_vendors_narrowing_flag_is_stated_and_can_be_switched_off(npu):
    operands = torch.ones(1, 1, 2), torch.ones(1, 1, 1)
    assert checked(npu, torch.conv1d, *operands).precision.matrix["float32"] == "tfloat32"
    assert not checked(npu, torch.conv1d, *operands, **npu.backend.switches[0]["options"]).precision.matrix
    assert not checked(npu, torch.mm, torch.ones(1, 1), torch.ones(1, 1)).precision.matrix


@pytest.mark.parametrize(
    ("options", "product", "convolution"),
    [
        ({"npu.chip": "200"}, "float16", "float16"),
        ({"npu.chip": "200", "npu.mode": "b'must_keep_origin_dtype'"}, None, "tfloat32"),
        ({"npu.mode": "b'allow_fp32_to_fp16'"}, "float16", "float16"),
        ({"npu.chip": "200", "npu.matmul.cube_math_type": "0"}, None, "float16"),
        ({"npu.matmul.cube_math_type": "1"}, "tfloat32", "tfloat32"),
        ({"npu.matmul.cube_math_type": "2"}, "float16", "float16"),
    ],
)
def test_an_ascend_chips_products_are_judged_as_its_settings_say(npu, options, product, convolution):
    one = torch.ones(1, 1, 1)
    assert checked(npu, torch.bmm, one, one, **options).precision.matrix.get("float32") == product
    assert checked(npu, torch.conv1d, one, one, **options).precision.matrix.get("float32") == convolution
    assert not checked(npu, torch.sin, one, **options).precision.everywhere


def test_every_layout_and_kind_of_program_reaches_the_device(npu):
    results = [*transport.layouts(npu), *transport.programs(npu), *refusals.decline(npu)]
    assert len(results) > 10 and {result.state for result in results} == {CheckState.OK}


def test_mps_is_waited_for_without_naming_a_device(monkeypatch):
    waits = []
    monkeypatch.setattr(torch, "mps", SimpleNamespace(synchronize=lambda: waits.append("mps")))
    torch_devices.synchronise(torch.device("mps:0"))
    assert waits == ["mps"]


@pytest.mark.parametrize(("name", "needs"), [("mps", "a Mac"), ("musa", "torch_musa"), ("npu", "CANN")])
def test_an_absent_device_says_what_it_needs(name, needs):
    if name == "mps" and torch.backends.mps.is_available():
        pytest.skip("this is a Mac")
    with pytest.raises(RuntimeError, match=needs):
        torch_devices.find(name)


def test_a_plug_in_that_exits_on_import_is_explained(tmp_path, monkeypatch):
    (tmp_path / "torch_npu.py").write_text("raise SystemExit('libhccl.so is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match=r"libhccl.so is missing.*CANN"):
        torch_devices.import_plug_in("npu")


def test_the_cpu_fallback_is_off_before_a_preload_loads_pytorch(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTORCH_ENABLE_MPS_FALLBACK", "1")
    (tmp_path / "early.py").write_text(
        "import os\nraise SystemExit('is ' + os.environ['PYTORCH_ENABLE_MPS_FALLBACK'])"
    )
    with (
        Worker(BackendSpec.parse("torch:mps", preloads=[tmp_path / "early.py"])) as worker,
        pytest.raises(opvet.UsageError, match="is 0"),
    ):
        worker.describe()


@pytest.mark.slow
def test_a_sweep_finds_the_product_that_is_never_written(tmp_path):
    report = opvet.sweep(backend="torch:musa", preload=MUSA, ops=["aten.mm"], cases=80, out=tmp_path)
    (finding,) = report.findings
    assert "out_dtype == float32" in finding.trigger and report.counts["ok"] > 50


@pytest.mark.slow
def test_verify_and_guard_mend_a_model_and_the_fixed_release_is_silent(tmp_path):
    command = [sys.executable, EXAMPLES / "product_never_written.py", "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "PLANTED" in done.stdout, done.stdout + done.stderr
    found, guarded, fixed = (
        json.loads((tmp_path / run / "report.json").read_text()) for run in ("found", "guarded", "fixed")
    )
    assert sorted(node for finding in found["findings"] for node in finding["nodes"]) == ["bmm", "mm"]
    assert guarded["counts"]["ok"] and fixed["counts"]["ok"] and not guarded["findings"] + fixed["findings"]
