"""`opvet backends --check` passes a sound adapter, and names the flaw of each unsound one."""

import shutil
import sys
from pathlib import Path

import pytest

from opvet._commands.backends import conformance


@pytest.fixture
def check(tmp_path, monkeypatch, command):
    """Gives the exit status and the output."""
    shutil.copy(Path(__file__).with_name("flawed_adapter.py"), tmp_path)
    (record := tmp_path / "flawed-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: flawed\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[opvet.backends]\nflawed = flawed_adapter\n")
    monkeypatch.syspath_prepend(tmp_path)

    def run(backend, flaw=""):
        monkeypatch.setenv("FLAW", flaw)
        status, out, error = command("backends", "--check", backend)
        return status, out + error

    return run


@pytest.mark.parametrize("backend", ["onnxruntime", "flawed"])
def test_a_sound_adapter_passes_without_a_warning(check, backend):
    status, said = check(backend)
    assert status == 0 and f"{backend} passes." in said
    assert "ok        float32, float16, float64" in said and "repro.py runs by itself" in said


@pytest.mark.parametrize(
    ("backend", "flaw", "topic", "words"),
    [
        ("flawed", "no versions", "versions", "it states none"),
        ("flawed", "declines everything", "dtypes", "float32: it is declined"),
        ("flawed", "compiles late", "decline", "an operator that no runtime has: it would count as a crash"),
        ("flawed", "narrows doubles", "dtypes", "float64: Transpose is"),
        ("flawed", "scalars get an axis", "shapes", "scalar: Identity is wrong"),
        ("flawed", "caches results", "programs", "new values: Sub is wrong"),
        ("flawed", "reverses results", "programs", "several results: "),
        ("flawed", "gives lists", "shapes", ""),
        ("flawed", "forgets an import", "repro", "repro.py: it exits 2"),
        ("flawed:npu", "ignores the device", "description", "device: it names 'cpu'"),
        (
            "flawed:npu",
            "",
            "placement",
            "strings: it gave a result, so what runs on the CPU would pass for npu",
        ),
    ],
)
def test_a_flaw_fails_the_check_that_is_about_it(check, backend, flaw, topic, words, monkeypatch):
    monkeypatch.setattr(conformance, "_CHECKS", {topic: conformance._CHECKS[topic]})  # the rest take seconds
    status, said = check(backend, flaw)
    assert status == 1 and f"FAILED    {words}" in said


def test_an_adapter_that_takes_any_device_or_option_is_warned_of(check):
    status, said = check("flawed", "takes anything")
    assert status == 0 and "passes with 2 warnings" in said


def test_a_description_that_cannot_be_used_is_refused(check):
    status, said = check("flawed", "no dialect")
    assert status == 2 and '"dialect" must be' in said


@pytest.mark.skipif(sys.platform == "darwin", reason="a Mac has Metal")
def test_absent_hardware_exits_2_with_what_is_missing(check):
    pytest.importorskip("tinygrad")
    status, said = check("tinygrad:METAL")
    assert status == 2 and "needs a Mac" in said
