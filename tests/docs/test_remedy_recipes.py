"""A new remedy takes one file and at most one line of a table: a copy of opvet, so changed, applies it."""

import json
import os
import shutil
import subprocess
import sys

import onnx.parser
import planted
import pytest

from .pages import ROOT, examples

NEG_DOES_NOTHING = """
from planted.ort import Rewrite

@Rewrite
def identity(graph):
    for node in graph.nodes("Neg"):
        if graph.dtypes.get(node.input[0]) == 1:  # float32
            node.op_type, graph.changed = "Identity", True

identity.install()
"""
# A backend whose `cumsum` is wrong along axis 0. What the search accepts for it is installed as a guard.
SEARCH_AND_GUARD = """
import torch
from opvet import guard
from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._dialects.aten.record import record
from opvet._remedy.aten.rewriting import remedies_for
from opvet._remedy.search import search
from opvet.guard import remedies
from opvet.guard._operator import operator

x = torch.arange(6.0).reshape(2, 3)
case = record(lambda x: x.cumsum(0), [x]).program
op = operator("aten.cumsum").with_trigger(lambda args: args["dim"] == 0)
with Checker(Worker(BackendSpec.parse("torch:cpu", preloads=["fault.py"]))) as checker:
    assert checker.check(case).verdict.faulty
    source = search(checker, remedies_for(op), [case]).accepted.remedy.method.source
guard.install(guard.Guard("new", "aten.cumsum", "cpu", when=lambda dim: dim == 0, remedy=eval(source)))
print(source, x.cumsum(0).tolist(), guard.status()[0].hits)
"""
FAULTY_CUMSUM = """
from opvet import guard

guard.install(guard.Guard("fault", "aten.cumsum", "cpu", lambda dim: dim == 0, lambda self: self * 2))
"""


@pytest.fixture
def follow(tmp_path):
    """Append blocks of the page to the files that it names, in a copy of opvet. Then run Python on that."""

    def follow(pieces, *words):
        package = shutil.copytree(ROOT / "src" / "opvet", tmp_path / "src" / "opvet")
        for piece in pieces:
            (example,) = (each for each in examples("docs/extending.md") if piece in each.text)
            with (package / example.lead.split("`")[-2]).open("a", encoding="utf-8") as file:
                file.write(f"\n\n{example.text}")
        environment = {**os.environ, "PYTHONPATH": str(package.parent)}
        done = subprocess.run(
            [sys.executable, *words], capture_output=True, text=True, env=environment, cwd=tmp_path
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return follow


def test_repair_applies_an_onnx_remedy_that_was_added_to_one_file(tmp_path, follow):
    text = '<ir_version: 9, opset_import: ["": 18]> g (float[3] x) => (float[3] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    (tmp_path / "fault.py").write_text(planted.source() + NEG_DOES_NOTHING)
    words = "-m opvet repair model.onnx -o fixed.onnx -b onnxruntime --preload fault.py --out run"
    follow(["REMEDIES +="], *words.split())
    section = json.loads((tmp_path / "run" / "report.json").read_text())["repair"]
    assert [rewrite["remedy"] for rewrite in section["rewrites"]] == ["multiply by -1"]
    assert section["whole"]["verdict"] == "ok"


@pytest.mark.slow
def test_a_guard_gets_a_pytorch_remedy_that_was_added_to_one_file_and_exported(tmp_path, follow):
    (tmp_path / "fault.py").write_text(FAULTY_CUMSUM)
    said = follow(["@ranked", "from ._routes import"], "-c", SEARCH_AND_GUARD)
    assert said.strip() == "remedies.along_the_last_axis [[0.0, 1.0, 2.0], [3.0, 5.0, 7.0]] 1"
