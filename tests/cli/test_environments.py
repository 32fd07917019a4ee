"""opvet in an environment of its own, and the user's runtime and packages in another."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import onnx
import pytest

from opvet._backends.worker.adapters.onnx_proto import unary_model

SITE = Path(sysconfig.get_path("purelib"))
MODEL = "import torch\nimport {0}\n\nmodel, inputs = {0}.double, (torch.ones(3),)\n"
DOUBLE = "def double(x):\n    return x + x\n"


def environment(folder, without="\0"):
    """A virtual environment with this one's packages, less those whose names start with `without`."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for entry in SITE.iterdir():
        if not entry.name.startswith((without, "__pycache__")):
            (site / entry.name).symlink_to(entry)
    return folder / "bin" / "python", site


def install(site, name, files):
    (record := site / f"{name}-1.5.dist-info").mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.5\n")
    (record / "RECORD").write_text("".join(f"{file},,\n" for file in files))
    for file, text in files.items():
        (site / file).parent.mkdir(exist_ok=True)
        (site / file).write_text(text)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.load_from_string(unary_model(b"Neg", 4)), "model.onnx")


@pytest.fixture(scope="module")
def without_onnxruntime(tmp_path_factory):
    return environment(tmp_path_factory.mktemp("bare"), "onnxruntime")[0]


@pytest.fixture
def users(tmp_path):
    before = set(sys.modules)
    yield environment(tmp_path / "users")
    for name in set(sys.modules) - before:
        if name.startswith("users_"):
            del sys.modules[name]


def opvet_in(python, *words):
    done = subprocess.run([python, "-m", "opvet", *words], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("backend", "packages"), [("onnxruntime", "onnxruntime"), ("onnxruntime:cuda", "onnxruntime-gpu")]
)
def test_a_missing_runtime_gets_one_message_with_the_command(command, without_onnxruntime, backend, packages):
    status, _, said = command("verify", "model.onnx", "-b", backend, "--python", without_onnxruntime)
    [line] = said.splitlines()
    assert status == 2 and line.endswith(f"{without_onnxruntime} -m pip install {packages}")


@pytest.mark.slow
def test_opvet_without_onnxruntime_checks_that_of_another_environment(without_onnxruntime):
    example = Path(__file__).parents[2] / "examples" / "mean_pool"
    words = ("verify", f"{example}.onnx", "--source", f"{example}.py", "--python", sys.executable)
    status, said = opvet_in(without_onnxruntime, *words)
    assert status == 1 and "Div, as exported" in said and "second opinion" not in said


def test_the_report_says_when_there_was_no_second_opinion(command, without_onnxruntime):
    words = ("verify", "model.onnx", "-b", "openvino", "--out", "run")
    status, said = opvet_in(without_onnxruntime, *words)
    notes = json.loads(Path("run/report.json").read_text())["notes"]
    assert status == 0 and "no second opinion" in said and any("no second opinion" in note for note in notes)
    assert "second opinion" not in command(*words)[1]


@pytest.mark.slow
def test_a_models_file_imports_pure_python_from_the_users_environment(command, users):
    python, site = users
    own_version = "import importlib.metadata\nassert importlib.metadata.version('users_layers') == '1.5'\n"
    install(site, "users_layers", {"users_layers/__init__.py": f"{own_version}from users_core import double"})
    os.mkdir("project")  # as an editable install has it
    Path("project/users_core.py").write_text(DOUBLE)
    (site / "project.pth").write_text(os.path.abspath("project"))
    Path("model.py").write_text(MODEL.format("users_layers"))
    finders = list(sys.meta_path)

    status, _, said = command("verify", "model.py")
    assert status == 2 and "No module named 'users_layers'" in said and "--python" in said
    status, out, said = command("verify", "model.py", "--python", python)
    assert status == 0, out + said
    assert sys.meta_path == finders


def test_a_compiled_package_is_refused_with_the_command_that_installs_it_beside_opvet(command, users):
    python, site = users
    install(site, "users_kernels", {"users_kernels/__init__.py": DOUBLE, "users_kernels/_C.so": ""})
    Path("model.py").write_text(MODEL.format("users_kernels"))
    status, _, said = command("verify", "model.py", "--python", python)
    assert status == 2 and said.strip().endswith(f"{sys.executable} -m pip install users_kernels==1.5")
