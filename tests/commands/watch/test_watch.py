"""`opvet watch` and `opvet.watch`, each in a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import planted
import pytest

import opvet

LAYERS = Path(__file__).with_name("layers.py")
TRAINING = """
import torch

def train():
    model = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.Tanh(), torch.nn.Linear(9, 1))
    for _ in range(5):
        model(torch.randn(4, 6)).square().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
"""


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)


def watch(folder, *arguments):
    done = python("-m", "opvet", "watch", "--out", folder / "run", *arguments)
    report = folder / "run" / "report.json"
    return done, json.loads(report.read_text()) if report.exists() else None


@pytest.mark.slow
def test_a_backward_fault_in_a_training_loop_becomes_a_shrunk_finding(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(f"{TRAINING}\ntrain()\nimport sys; print(__name__, sys.argv[1:])\n")
    fault = planted.preload(tmp_path, "tanh_backward_unsquared")
    done, report = watch(tmp_path, "--preload", fault, script, "--out", "its own", "-h")
    assert done.returncode == 1, done.stderr
    assert done.stdout.startswith("__main__ ['--out', 'its own', '-h']")
    assert "the gradient of aten.tanh at train.py:7" in done.stderr
    (finding,) = report["findings"]
    assert (finding["ops"], finding["nodes"]) == (["aten.tanh", "autograd.grad"], ["train.py:7"])
    assert finding["shrunk"] and finding["elements"] == 2 and not finding["private"]
    assert python(tmp_path / "run" / finding["repro"]).returncode == 1


@pytest.mark.slow
def test_sound_kernels_raise_no_alarm_and_results_and_random_state_are_the_same(tmp_path):
    done, report = watch(tmp_path, LAYERS)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[0] == python(LAYERS).stdout.strip()
    assert {"aten.tanh", "aten.lstm", "aten.scaled_dot_product_attention"} <= set(report["checked_ops"])
    assert report["watch"]["backward"] > 30 and report["backend"]["name"] == "torch:cpu"


def test_a_block_is_watched_and_its_own_error_goes_on(tmp_path):
    import torch

    scope = {}
    exec(TRAINING, scope)
    with pytest.raises(KeyError), opvet.watch(out=tmp_path) as watched:
        with pytest.raises(opvet.UsageError, match="already"), opvet.watch():
            pass
        scope["train"]()
        raise KeyError
    torch.ones(3).erf()
    report = watched.report
    assert "autograd.grad" in report.checked_ops and "aten.erf" not in report.checked_ops
    assert not report.findings and report.exit_status == 3 and "KeyError" in report.notes[-1]


@pytest.mark.parametrize(
    ("settings", "message"), [({"backend": "onnxruntime"}, "eager"), ({"every": 0}, "out of range")]
)
def test_bad_settings_are_refused_before_the_block_runs(settings, message):
    with pytest.raises(opvet.UsageError, match=message), opvet.watch(**settings):
        pytest.fail("the block ran")


COMPILED = """
import torch

@torch.compile
def loss(x):
    return x.exp().sum()

loss(torch.randn(8, requires_grad=True)).backward()
"""
LIBRARY = """
import torch

@torch.library.custom_op("watched::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x + (len(x) > 4)

@torch.library.custom_op("watched::unknown", mutates_args=())
def unknown(x: torch.Tensor) -> torch.Tensor:
    return x.erf()
"""
RANKS = """
import os, torch, library

library.double(torch.randn(3 + 5 * int(os.environ.get("RANK", 0))))
for _ in range(3):
    library.unknown(torch.randn(3))
"""


@pytest.mark.slow
def test_a_compiled_region_is_judged_and_a_fault_in_its_backward_kernel_is_named(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(COMPILED)
    fault = planted.preload(tmp_path, "inductor_backward_exp_large")
    done, report = watch(tmp_path, "--preload", fault, script)
    assert done.returncode == 1, done.stdout + done.stderr
    assert report["watch"]["regions"] == {"forward": 1, "backward": 1}
    (finding,) = report["findings"]
    assert finding["nodes"] == ["train.py:6 in the backward pass of compiled region 0/0 at train.py:8"]
    assert "first in a result of train.py:6" in done.stderr and report["backend"]["name"] == "inductor:cpu"


@pytest.fixture
def with_library(tmp_path):
    """The options that give one of its two operators a meaning, and a script that calls both."""
    meanings = "import library, opvet\nopvet.register_operator('watched::double', lambda x: 2 * x)\n"
    for name, text in {"library": LIBRARY, "meanings": meanings, "train": RANKS}.items():
        (tmp_path / f"{name}.py").write_text(text)
    return ["--operators", tmp_path / "meanings.py"], tmp_path / "train.py"


@pytest.mark.slow
def test_the_last_line_names_and_counts_what_was_not_checked(tmp_path, with_library):
    options, script = with_library
    done, report = watch(tmp_path, *options, script)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "in what was checked; not checked: watched.unknown (3 calls)." in " ".join(done.stdout.split())
    assert {"watched.double", "aten.erf"} <= set(report["checked_ops"])


@pytest.mark.slow
def test_a_custom_operator_that_is_wrong_on_one_rank_is_found(tmp_path, with_library):
    options, script = with_library
    launch = ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    done, report = watch(tmp_path, *options, "--preload", tmp_path / "library.py", *launch, script)
    assert done.returncode == 1, done.stdout + done.stderr
    (finding,) = report["findings"]
    assert (finding["ops"], finding["nodes"]) == (["watched.double"], ["train.py:4 on rank 1"])
    assert report["watch"]["ranks"] == ["0", "1"] and report["watch"]["unseen"] == {"watched.unknown": 6}
