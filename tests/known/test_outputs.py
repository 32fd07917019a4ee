"""JUnit XML and Markdown, and other people's text in everything that a run writes."""

import ast
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import planted
import pytest
import torch
from markdown_it import MarkdownIt

import opvet

HOSTILE = (
    "<script>alert(1)</script>[/red]'''\"\"\"\r\nimport INJECTED\n```\n# [a](b) | ]]> \x1b[2J\x08\u202e\\"
)
SPELT = HOSTILE.encode("unicode_escape").decode().removesuffix("\\")


class Promoting(torch.nn.Module):
    def forward(self, x):
        return x + torch.tensor([1, 2])


def results(file):
    suite = ElementTree.parse(file).find("testsuite")
    found = {case.get("name"): "".join(each.tag for each in case) for case in suite.iter("testcase")}
    assert int(suite.get("tests")) == len(found)
    assert int(suite.get("failures")) == list(found.values()).count("failure")
    return found


def rendered(file):
    html = MarkdownIt("commonmark").enable("table").render(Path(file).read_text())
    assert "<script" not in html and "<a " not in html and "\x1b" not in html
    return html


def assert_is_only_text(script):
    names = [
        getattr(node, "name", getattr(node, "id", "")) for node in ast.walk(ast.parse(script.read_text()))
    ]
    assert not any("INJECTED" in name or "alert" in name for name in names)


def test_junit_fails_exactly_what_fails_the_run(model, faulty, command):
    Path("k.toml").write_text('[[known]]\nop = "Floor"\n[[known]]\nop = "Abs"')
    arguments = ["verify", model("Neg", "Sin", "Floor", "Abs"), "--preload", faulty, "--known", "k.toml"]
    assert command(*arguments, "--junit", "out/a.xml", "--markdown", "out/a.md")[0] == 1
    found = {name.partition("-")[0]: result for name, result in results("out/a.xml").items()}
    assert found == {"neg": "failure", "sin": "skipped", "Floor": "skipped", "known: Abs": "", "Abs": ""}
    html = rendered("out/a.md")
    assert "<td>Neg gives wrong values</td>" in html and "<td>fixed</td>" in html and "2 new findings" in html


def test_a_run_that_checked_nothing_is_an_error_in_junit(model, command):
    assert command("verify", model("Neg"), "--time", "0.001", "--junit", "a.xml")[0] == 3
    assert results("a.xml") == {"the run": "error"}


@pytest.mark.parametrize("option", ["--junit", "--markdown", "--write-known"])
def test_a_file_that_cannot_be_written_is_refused_before_the_run(option, model, command):
    status, _, error = command("verify", model("Neg"), option, "model.onnx/file")
    assert status == 2 and f"{option} model.onnx" in error
    assert not Path("opvet-runs").exists()


def test_a_hostile_onnx_name_stays_text_everywhere(model, faulty, command):
    outputs = ["--junit", "a.xml", "--markdown", "a.md", "--write-known", "k.toml", "--out", "run"]
    status, out, _ = command(
        "verify", model("Neg", name=HOSTILE, source=HOSTILE), "--preload", faulty, *outputs
    )
    (folder,) = Path("run/findings").iterdir()
    assert status == 1 and SPELT in out and "\x1b" not in out
    assert SPELT in ElementTree.parse("a.xml").find(".//failure").text
    assert "&lt;script&gt;alert(1)&lt;/script&gt;[/red]" in rendered("a.md")
    assert "Neg gives wrong values" in rendered(folder / "issue.md")
    assert "script" not in Path("k.toml").read_text()
    assert_is_only_text(folder / "repro.py")
    assert subprocess.run([sys.executable, folder / "repro.py"], capture_output=True).returncode == 1


def test_a_hostile_entry_stays_text(model, faulty, command):
    Path("k.toml").write_text(
        '[[known]]\nop = "Neg"\nid = "../<script>[/red]\\n"\nreason = "[a](b) |\\u001b"'
    )
    arguments = [
        "--preload",
        faulty,
        "--known",
        "k.toml",
        "--junit",
        "a.xml",
        "--markdown",
        "a.md",
        "--out",
        "run",
    ]
    status, out, _ = command("verify", model("Neg"), *arguments)
    assert status == 0 and "../<script>[/red]" in out
    assert results("a.xml") == {"../<script>[/red]": "skipped"}
    assert "<td>[a](b) |\\x1b</td>" in rendered("a.md")
    assert len(list(Path("run/findings").iterdir())) == 1


@pytest.mark.slow
def test_a_hostile_module_name_stays_text_in_the_repro_and_the_guards(tmp_path, command):
    module = torch.nn.Sequential()
    module.add_module(HOSTILE, Promoting())
    preload = planted.preload(tmp_path, "mixed_dtype_bits")
    (finding,) = opvet.verify(module, (torch.ones(2),), preload=preload, out="run").findings
    assert finding.nodes == (f"{HOSTILE}:add",)
    status, out, error = command("guard", "run", "-o", "guards.py", "--preload", preload)
    assert status == 0 and "\x1b" not in out, error or out
    assert "aten.add" in rendered(Path("run", finding.folder, "issue.md"))
    assert_is_only_text(Path("run", finding.repro))
    assert_is_only_text(Path("guards.py"))
