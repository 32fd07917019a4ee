"""The recipes for extending opvet give what their pages promise."""

import os
import shutil
import subprocess
import sys
from importlib import import_module
from itertools import islice

import pytest

from opvet import _cli, guard
from opvet._cases import cover
from opvet._cases.case import Selection
from opvet._dialects import dialect

from .pages import ROOT, examples, spans
from .plan import FAULTY

RUNTIME = """
import onnxruntime

__version__ = "1.0"


def devices():
    return ["cpu"]


def compile(model, device, threads=1):
    session = onnxruntime.InferenceSession(model)
    return lambda inputs: session.run(None, inputs)
"""
# Is a zero in place of 2^101 a fault? Is one in place of 2^3?
JUDGE_EXP2 = """
import numpy as np
from opvet._dialects import Precision, dialect
from opvet._judge import judge
from opvet._program import Node, Program, Ref, Tensor

for op in ("aten.exp2", "aten.exp2_"):
    node = Node(op, {"self": Ref("x")}, ("y",))
    program = Program("aten", {"x": Tensor.of(np.float32([101, 3]))}, (node,), ("y",))
    expected = dialect("aten").evaluate(program)
    for actual in ([0, 8], [2.0**101, 0]):
        outcome = judge(program, expected, dict.fromkeys(expected.values, np.float32(actual)), Precision())
        print(outcome.verdict.faulty)
"""


def block(page, piece):
    (found,) = (example for example in examples(f"docs/{page}.md") if piece in example.text)
    return found


def added(piece):
    """The names of the module in which extending.md says to write a block, once it is written there."""
    example = block("extending", piece)
    place = example.lead.split("`")[-2]
    module = import_module("opvet." + place.removesuffix(".py").strip("/").replace("/", "."))
    names = {"__package__": module.__name__} if place.endswith("/") else dict(vars(module))
    exec(example.text, names)
    return names


def test_every_recipe_is_followed_here():
    """Those for remedies are followed in test_remedy_recipes.py."""
    assert len(examples("docs/extending.md")) == 14


@pytest.mark.parametrize("name", ["aten", "onnx"])
def test_a_family_gives_valid_cases_of_several_kinds(name):
    source = cover.source("new", [added("FAMILY =")["FAMILY"]])
    cases = list(islice(source.cases(Selection(name)), 12))
    for program in filter(None, (case.build() for case in cases)):
        assert dialect(name).evaluate(program).values
    assert len({case.kind for case in cases}) > 2


@pytest.fixture
def source(tmp_path):
    """A copy of the package, to which a recipe can be applied as its reader would."""
    return shutil.copytree(ROOT / "src" / "opvet", tmp_path / "edited" / "opvet")


def write_into(source, piece):
    example = block("extending", piece)
    with (source / example.lead.split("`")[-2]).open("a", encoding="utf-8") as file:
        file.write(f"\n\n{example.text}")


def printed_by(source, code):
    environment = {**os.environ, "PYTHONPATH": str(source.parent)}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_an_operator_rule_takes_one_file(source, capsys):
    exec(JUDGE_EXP2, {})
    assert capsys.readouterr().out.split() == ["True", "True"] * 2
    write_into(source, "declare(")
    assert printed_by(source, JUDGE_EXP2).split() == ["False", "True"] * 2


def test_a_pattern_takes_one_file_and_one_line_of_a_table(files, source):
    write_into(source, "evidence.confirms")
    table, line = source / "_diagnose/patterns/__init__.py", "    misreadings.operand_returned,\n"
    table.write_text(table.read_text("utf-8").replace(line, f"    arithmetic.sign_flipped,\n{line}"), "utf-8")
    code = f"import opvet; print(opvet.verify('model.onnx', preload={str(FAULTY)!r}).findings[0].pattern)"
    assert printed_by(source, code) == "the result has the other sign"


def test_a_guard_by_hand_is_installed_and_removed():
    by_hand = block("guards", "guard.install").text
    exec(by_hand.replace('"musa"', '"cpu"').replace("mm-out-dtype", "conv2d-ebe3a0"), {})
    try:
        assert ("conv2d-ebe3a0", "armed") in [(status.name, status.state) for status in guard.status()]
    finally:
        exec(block("guards", "guard.status").text, {})
    assert not guard.status()


def test_the_onnx_operator_is_quoted_from_the_source():
    example = block("extending", "@kernel")
    assert example.text in (ROOT / "src" / "opvet" / example.lead.split("`")[-2]).read_text(encoding="utf-8")


def test_a_command_takes_one_file_and_one_name_in_a_table(files, monkeypatch, command):
    (files / "smoke.py").write_text(block("extending", "def smoke").text)
    monkeypatch.setattr(_cli, "__path__", [*_cli.__path__, str(files)])
    monkeypatch.setattr(_cli, "_COMMANDS", (*_cli._COMMANDS, "smoke"))
    try:
        assert "Check one ONNX operator on one small input." in command("--help")[1]
        assert command("smoke")[0] == 0
        status, said, _ = command("smoke", "--op", "Neg", "--preload", FAULTY, "--out", "smoked")
    finally:
        del sys.modules["opvet._cli.smoke"], _cli.smoke
    assert status == 1 and "y = Neg(X: float32[1] = [1])" in said
    assert list(files.glob("smoked/findings/*/repro.py"))


def test_the_summary_that_is_shown_is_what_is_printed(files, command):
    page = (ROOT / "docs" / "cli.md").read_text(encoding="utf-8")
    shown = page.partition("```text\n")[2].partition("```")[0]
    said = command("verify", "model.onnx", "--preload", FAULTY, "--out", "run")[1]
    for line in shown.splitlines():
        start = line.partition(" (onnxruntime ")[0].partition(" (exit status")[0].removesuffix("...").rstrip()
        assert start in said
        said = said[said.index(start) :]


def test_an_adapter_passes_its_check(tmp_path, monkeypatch, command):
    group, entry = block("extending", "entry-points").text.replace('"', "").splitlines()
    package, module = entry.split()[-1].split(".")
    for name, text in {
        "myruntime.py": RUNTIME,
        f"{package}/__init__.py": "",
        f"{package}/{module}.py": block("extending", "class Backend").text,
        "plug-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: plug\nVersion: 1.0\n",
        "plug-1.0.dist-info/entry_points.txt": f"{group.replace('project.entry-points.', '')}\n{entry}\n",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    status, said, _ = command(*block("extending", "--check myruntime").text.split()[1:])
    assert status == 0 and "myruntime passes." in said, said


def test_a_built_in_backend_is_one_file_and_one_line_of_a_table(tmp_path):
    package = shutil.copytree(ROOT / "src" / "opvet", tmp_path / "opvet")
    named = spans("docs/extending.md")
    at = named.index("myruntime.py")
    file, folder, table, registry, line = named[at : at + 5]
    (package / folder / file).write_text(block("extending", "class Backend").text)
    source = (package / registry).read_text(encoding="utf-8")
    (package / registry).write_text(source.replace(f"{table} = {{", f"{table} = {{{line}"), encoding="utf-8")

    def run(*words):
        command, variables = [sys.executable, "-m", *words], {**os.environ, "PYTHONPATH": str(tmp_path)}
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        return done.returncode, " ".join((done.stdout + done.stderr).split())

    check = block("extending", "--check myruntime").text.split()
    status, said = run(*check)
    assert status == 2 and "pip install myruntime" in said, said
    (tmp_path / "myruntime.py").write_text(RUNTIME)
    status, said = run(*check)
    assert status == 0 and "myruntime passes." in said, said
