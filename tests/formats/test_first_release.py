"""The files that opvet 0.1.0 wrote still open, and show the user the same. `freeze.sh` made them."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

HERE = Path(__file__).parent
TORCH = ("-b", "torch:cpu", "--preload", "faulty_torch")
ORT = ("-b", "onnxruntime", "--preload", "faulty_onnxruntime")
SWEEP = ("sweep", "--ops", "Neg,Abs", "--dtypes", "float32", "--cases", 12)
FINDINGS = {
    "aten": {"conv2d-ebe3a0": ("wrong", "padding is unequal per axis")},
    "onnx": {"neg-b1cbbd": ("wrong", "X.shape[-1] >= 28"), "abs-a9f1f1": ("crash", "X.shape[-1] >= 28")},
}
COUNTS = {"ok": 9, "imprecise": 0, "wrong": 1, "crash": 2, "unsupported": 0, "undecided": 0}
EACH_RUN = pytest.mark.parametrize(("run", "faulty"), [("aten", TORCH), ("onnx", ORT)], ids=["aten", "onnx"])


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "frozen", tmp_path / "frozen"))
    monkeypatch.setenv("PYTHONPATH", f"{HERE}{os.pathsep}{HERE.parent}", prepend=os.pathsep)


def report(folder):
    return json.loads(Path(folder, "report.json").read_text())


def findings(folder):
    return {each["id"]: (each["verdict"], each["trigger"]) for each in report(folder)["findings"]}


def known(folder):
    return {each["name"]: each["status"] for each in report(folder)["known"]}


def script_status(path):
    return subprocess.run([sys.executable, path], capture_output=True).returncode


def as_if_made_here(journal):
    """A sweep is resumed only under the releases that began it, and those installed here may be newer."""
    head, rest = journal.read_text().split("\n", 1)
    head = head.replace('"onnx":"1.24.0"', f'"onnx":"{version("onnx")}"')
    head = head.replace('"onnxruntime":"1.32.0"', f'"onnxruntime":"{version("onnxruntime")}"')
    journal.write_text(f"{head}\n{rest}")


def test_the_samples_name_no_folder_of_the_machine_that_wrote_them():
    for path in filter(Path.is_file, Path().rglob("*")):
        assert not any(start in path.read_bytes() for start in (b"/tmp/", b"/home/", b"/root/", b"/work/"))


@EACH_RUN
def test_replay_finds_the_faults_again_and_writes_repros_that_show_them(command, run, faulty):
    status, out, _ = command("replay", run, *faulty, "--out", "again")
    assert status == 1 and findings("again") == FINDINGS[run]
    for stored in report(run)["findings"]:
        assert all(stored[key] in out for key in ("id", "trigger", "pattern"))
        assert script_status(Path("again", stored["repro"])) == 1


@EACH_RUN
def test_replay_runs_no_preload_of_a_stranger_and_diff_calls_what_passes_fixed(command, run, faulty):
    status, out, _ = command("replay", run, *faulty[:2], "--out", "sound")
    assert status == 0 and not findings("sound")
    assert faulty[-1] in out and "NOT run" in out
    status, out, _ = command("diff", run, "sound")
    assert status == 0 and out.count("FIXED") == len(FINDINGS[run])
    status, out, _ = command("diff", "sound", run)
    assert status == 1 and out.count("NEW") == len(FINDINGS[run])


def test_diff_of_two_stored_runs_tells_new_findings_from_those_that_persist(command):
    status, out, _ = command("diff", "shards/2", "onnx")
    assert status == 1 and "NEW Neg" in out and "PERSISTING Abs" in out


@EACH_RUN
def test_known_failures_excuse_their_faults_and_are_reported_once_fixed(command, run, faulty):
    others = {name: "not applicable" for each in FINDINGS.values() for name in each}
    assert command("replay", run, *faulty, "--known", "known.toml", "--out", "faulty")[0] == 0
    assert known("faulty") == others | dict.fromkeys(FINDINGS[run], "failing")
    status, out, _ = command(
        "replay", run, *faulty[:2], "--known", "known.toml", "--strict", "--out", "sound"
    )
    assert status == 1 and all(name in out for name in FINDINGS[run])
    assert known("sound") == others | dict.fromkeys(FINDINGS[run], "fixed")


def test_known_failures_excuse_a_new_sweep_and_leave_their_file_as_it_is(command):
    assert command(*SWEEP, *ORT, "--write-known", "known.toml", "--out", "new")[0] == 0
    assert [each["known"] for each in report("new")["findings"]] == [True, True]
    assert Path("known.toml").read_bytes() == (HERE / "frozen/known.toml").read_bytes()


@pytest.mark.slow
def test_guard_replaces_the_stored_guards_with_the_same_remedy(command):
    status, out, _ = command("guard", "aten", *TORCH, "-o", "guards.py", "--out", "proof")
    assert status == 0 and "conv2d-ebe3a0" in out
    assert "remedies.pad_explicitly" in Path("guards.py").read_text()
    assert command("replay", "aten", *TORCH, "--preload", "guards.py", "--out", "guarded")[0] == 0


def test_the_stored_guards_cure_the_model(command):
    arguments = ("verify", HERE / "model.py", *TORCH, "--preload", "guards.py", "--out", "guarded")
    assert command(*arguments)[0] == 0 and report("guarded")["counts"]["ok"]


@pytest.mark.parametrize("lines", [4, 8, None], ids=["before a diagnosis", "midway", "finished"])
def test_resume_carries_on_a_sweep_that_was_killed(command, lines):
    journal = Path("killed/journal.jsonl")
    journal.parent.mkdir()
    journal.write_text("".join(Path("onnx/journal.jsonl").read_text().splitlines(keepends=True)[:lines]))
    as_if_made_here(journal)
    command("merge", "killed", "--out", "opened")
    for _ in range(2):  # the second time, nothing is left to check
        status, out, _ = command(*SWEEP, *ORT, "--resume", "--out", "killed")
        assert status == 1 and "Another opvet began this sweep" in " ".join(out.split())
        counts = report("killed")["counts"]
        assert sum(counts.values()) == sum(COUNTS.values())
        assert all(counts[verdict] >= cases for verdict, cases in report("opened")["counts"].items())
    if lines is None:
        assert (findings("killed"), counts) == (FINDINGS["onnx"], COUNTS)


def test_a_bare_resume_prints_the_stored_command_instead_of_running_its_preload(command):
    status, _, error = command("sweep", "--resume", "--out", "onnx")
    assert status == 2 and "--preload faulty_onnxruntime --ops Neg,Abs" in " ".join(error.split())


def test_merge_joins_the_shards_into_the_whole_run(command):
    status, out, _ = command("merge", "shards", "--out", "merged")
    assert status == 1 and all(name in out for name in FINDINGS["onnx"])
    assert (findings("merged"), report("merged")["counts"]) == (FINDINGS["onnx"], COUNTS)
    assert not report("merged")["incomplete"]
    assert command("diff", "onnx", "merged")[1].count("PERSISTING") == 2
    assert command("merge", "shards", "--known", "known.toml", "--out", "excused")[0] == 0
