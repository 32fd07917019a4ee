"""No command replaces or removes a file of the user's."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import opvet
from opvet._backends import BackendSpec
from opvet._session.session import Session, Settings

FAULTY = Path(__file__).parents[1] / "report" / "faulty_runtime.py"


def saved(name, body="y = Abs(x)", weights=None, fill=1):
    text = f'<ir_version: 8, opset_import: ["" : 18]> g (float[4] x) => (float[4] y) {{ {body} }}'
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(4, fill, np.float32), "w"))
    onnx.save(model, name, save_as_external_data=bool(weights), location=weights, size_threshold=0)
    return name


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("found")
    return opvet.verify(saved(folder / "m.onnx", "y = Neg(x)"), preload=FAULTY, out=folder / "run")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, found):
    """Inputs whose names do not give them away, links to them, and an earlier run."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(found.folder, "run")
    os.symlink(f"run/{found.findings[0].folder}", "finding")
    saved("m.onnx", "y = Mul(x, w)", "weights")
    saved("other.onnx", "y = Mul(x, w)", "out.onnx.data", 2)
    os.mkdir("set")
    np.save("set/x.npy", np.ones(4, np.float32))
    for name in ("plug.py", "helper.py", "known.txt"):
        Path(name).write_text("# mine\n")
    for target in ("m.onnx", "set/x.npy", "plug.py"):
        os.link(target, f"hard-{Path(target).stem}.xml")
    os.symlink("m.onnx", "soft.md")


@pytest.mark.parametrize(
    "line",
    [
        "verify finding/model.onnx --out run",
        "verify m.onnx --inputs finding/program.npz --out run",
        "verify m.onnx --preload finding/repro.py --out run",
        "sweep --like finding/model.onnx --out run",
        "repair finding/model.onnx -o fixed.onnx --out run",
        "replay finding --out run",
        "replay run --junit run/report.json",
        "replay finding --markdown finding/issue.md",
        "diff run run --markdown finding/issue.md",
        "verify m.onnx --junit m.onnx",
        "verify m.onnx --junit hard-m.xml",
        "verify m.onnx --markdown soft.md",
        "verify m.onnx --markdown weights",
        "verify m.onnx --inputs set --junit hard-x.xml",
        "verify m.onnx --preload plug.py --junit hard-plug.xml",
        "verify m.onnx --preload plug.py --write-known plug.py",
        "verify m.onnx --known known.txt --markdown known.txt",
        "watch --junit hard-plug.xml plug.py",
    ],
)
def test_an_input_is_not_replaced(line, command):
    before = contents()
    status, _, err = command(*line.split())
    assert status == 2 and "would replace the input" in err
    assert contents() == before


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("verify m.onnx --junit a.xml --markdown ./a.xml", "a place of its own"),
        ("verify m.onnx --write-known known.txt --junit known.txt", "a place of its own"),
        ("verify m.onnx --out new --junit new/report.json", "a place of its own"),
        ("verify m.onnx --out new --junit new", "is no file|a place of its own"),
        ("repair m.onnx -o finding/model.onnx --out run", "a place of its own"),
        ("repair m.onnx -o fixed.onnx --junit fixed.onnx.data", "a place of its own"),
        ("repair m.onnx -o out.onnx", "out.onnx.data exists"),
        ("verify m.onnx --junit helper.py", "helper.py exists"),
        ("verify m.onnx --markdown other.onnx", "other.onnx exists"),
        ("verify m.onnx --out finding", "a finding's folder"),
    ],
)
def test_an_output_replaces_no_other_output_and_no_foreign_file(line, cause, command):
    before = contents()
    status, _, err = command(*line.split())
    assert status == 2 and any(words in err for words in cause.split("|"))
    assert contents() == before


def test_a_command_replaces_its_own_earlier_outputs_until_another_model_reads_them(command):
    line = ("repair", "m.onnx", "-o", "run/fixed.onnx", "--out", "run", "--junit", "run/results.junit")
    assert [command(*line)[0] for _ in range(2)] == [0, 0]
    shutil.copy("run/fixed.onnx", "run/backup.onnx")
    assert command(*line)[0] == 2


def test_a_page_of_the_users_stays_and_is_not_named_as_the_report(command):
    Path("run/report.html").write_text("mine")
    status, out, _ = command("verify", "m.onnx", "--out", "run")
    assert (status, Path("run/report.html").read_text()) == (0, "mine")
    assert out.count("run/report.html") == 1 and "run/report.html is not opvet's" in out


@pytest.mark.parametrize("line", ["verify m.onnx", "sweep --cases 1", "replay finding"])
def test_two_live_runs_do_not_share_a_folder(line, command):
    with Session(Settings(BackendSpec("onnxruntime"), out=Path("shared")), "verify", local=False):
        status, _, err = command(*line.split(), "--out", "./shared/")
    assert status == 2 and "Another run is still writing" in err
    assert not list(Path("shared").glob(".*"))
