"""The pytest plug-in, in a pytest of its own."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

FROZEN = Path(__file__).with_name("frozen")

SUITE = """
import pytest

@pytest.mark.opvet_sweep("Neg,Abs,Transpose", dtypes="float32", cases=4, known="known.toml")
def test_sweep(opvet_case):
    opvet_case.check()

@pytest.mark.opvet_replay("saved", known="known.toml")
def test_saved(opvet_case):
    opvet_case.check()

@pytest.mark.opvet_sweep("Abs")
def test_forgetful(opvet_case):
    pass
"""


def pytest_run(text, *arguments):
    Path("suite").mkdir(exist_ok=True)
    Path("suite/test_it.py").write_text(text)
    plugins = ["-p", "opvet._pytest", "-p", "xdist.plugin", "-p", "no:cacheprovider"]
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    command = [sys.executable, "-m", "pytest", *plugins, "-v", "--basetemp=temp", "suite", *arguments]
    out = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600).stdout
    lines = [line for line in out.splitlines() if "%]" in line and "::" in line]
    word = r"PASSED|FAILED|XFAIL|SKIPPED|ERROR"
    return {re.search(r"::(\S+)", line)[1]: re.search(word, line)[0] for line in lines}, out


def with_files():
    shutil.copytree(FROZEN / "faulty", "suite/saved")
    Path("suite/known.toml").write_text(f'{(FROZEN / "known.toml").read_text()}\n[[known]]\nop = "Abs"\n')
    (saved,) = os.listdir("suite/saved/findings")
    return saved


def test_known_failures_xfail_and_new_ones_fail_under_xdist(faulty):
    saved = with_files()
    outcomes, out = pytest_run(SUITE, "-n", "2", f"--opvet-preload={faulty}", "--opvet-out=runs")
    assert outcomes == {
        "test_sweep[Neg]": "PASSED",
        "test_sweep[Abs]": "PASSED",
        "test_sweep[Transpose]": "FAILED",
        f"test_sweep[known-{saved}]": "XFAIL",
        "test_sweep[known-Abs]": "FAILED",
        f"test_saved[{saved}]": "XFAIL",
        "test_forgetful[Abs]": "FAILED",
    }
    assert "WRONG Transpose gives wrong values" in out and "This test checked nothing" in out
    assert list(Path("runs").glob("*Transpose*/findings/*/repro.py"))


def test_a_fixed_failure_fails_its_strict_xfail():
    saved = with_files()
    outcomes, out = pytest_run(SUITE, "-k", saved)
    assert outcomes == {f"test_sweep[known-{saved}]": "FAILED", f"test_saved[{saved}]": "FAILED"}
    assert "[XPASS(strict)]" in out and "its case passes now" in out


def test_a_mistyped_file_is_a_collection_error_with_its_line():
    Path("k.toml").write_text('[[known]]\nopp = "Neg"')
    _, out = pytest_run(SUITE, "--opvet-known=k.toml")
    assert "k.toml, line 2: there is no key 'opp'" in out and "1 error" in out


def test_unused_it_loads_nothing_heavy():
    heavy = "{'numpy', 'torch', 'onnx', 'typer', 'rich', 'opvet._commands'}"
    outcomes, _ = pytest_run(f"import sys\ndef test_plain():\n    assert not {heavy} & set(sys.modules)")
    assert outcomes == {"test_plain": "PASSED"}
