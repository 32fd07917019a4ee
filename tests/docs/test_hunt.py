"""The page of faults, and their repros. A runtime that fixes a fault fails nothing here."""

import importlib
import re
import subprocess
import sys

import pytest

from opvet._dialects import dialect
from opvet._dialects.aten.record import record

from .pages import ROOT


@pytest.fixture
def hunt(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"hunt.{name}".rstrip("."))


def test_each_row_has_its_repro_and_each_repro_its_row(hunt):
    page = (ROOT / "docs" / "hunt.md").read_text(encoding="utf-8")
    _, *parts = re.split(r"`python -m hunt (\w+)`", page.partition("## How often a finding is real")[0])
    rows = [re.findall(r"^\| `([\w-]+)` \|", table, re.M) for table in parts[1::2]]
    assert dict(zip(parts[::2], rows, strict=True)) == {
        runtime: list(hunt(runtime).FAULTS) for runtime in hunt("").RUNTIMES
    }
    assert f"these {sum(map(len, rows))} faults" in page


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_each_repro_expects_what_the_reference_gives(hunt):
    for runtime in hunt("").RUNTIMES:
        for name, fault in hunt(runtime).FAULTS.items():
            if isinstance(fault, hunt("fault").Graph):
                program = dialect("onnx").from_proto(fault.model(), fault.inputs())
            else:
                # Recording runs the stock kernels, some of which throw on a strided operand.
                program = record(fault.function, [each.contiguous() for each in fault.inputs()]).program
            result = dialect(program.dialect).evaluate(program).values[program.outputs[0]].data
            assert fault.is_right(result), (runtime, name, result)
            assert not fault.is_right(result[..., None]), name


def test_the_repros_run_without_opvet():
    script = "import runpy, sys; sys.modules['opvet'] = None; runpy.run_module('hunt', run_name='__main__')"
    run = subprocess.run(
        [sys.executable, "-c", script, "onnxruntime"], cwd=ROOT, capture_output=True, text=True, timeout=120
    )
    verdicts = re.findall(r"^(FAULT|gone|not run) ", run.stdout, re.M)
    assert len(verdicts) >= 15 and "not run" not in verdicts, run.stdout + run.stderr
    assert run.returncode == ("FAULT" in verdicts)
