"""Known failures in real runs: what they excuse, what they must not, and when they are fixed."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from diagnosing import diagnose_next

import opvet
from opvet._backends import BackendSpec
from opvet._diagnose.finding import Releases
from opvet._known import reading
from opvet._known.writing import add_entries
from opvet._program import Node, Program, Ref, Tensor
from opvet._report.stored import load_finding
from opvet._session.session import Session, Settings


def listing(text):
    Path("known.toml").write_text("[[known]]\n" + text)
    return "known.toml"


def statuses(report):
    return [entry["status"] for entry in report.known]


def new(report):
    return [finding for finding in report.findings if not finding.known]


def test_two_listed_faults_are_green_a_third_is_red_and_a_repaired_one_is_fixed(nights):
    first, same, third, fixed = nights.values()
    (wrap,) = (each.id for each in first.findings if "out_channels >= 65537" in each.trigger)
    (padding,) = (each.id for each in first.findings if "pads is unequal" in each.trigger)
    assert first.exit_status == 1

    assert same.exit_status == 0 and same.counts["wrong"]
    assert {wrap, padding} <= {each.id for each in same.findings} and not new(same)
    assert set(statuses(same)) == {"failing"}

    assert third.exit_status == 1
    assert [(each.ops, each.verdict) for each in new(third)] == [(("Conv",), "wrong")]
    assert "dilations" in new(third)[0].trigger

    assert [entry["name"] for entry in fixed.known if entry["status"] == "fixed"] == [padding]
    assert (fixed.exit_status, replace(fixed, strict=True).exit_status) == (0, 1)


def test_replay_and_verify_go_by_the_same_file(model, faulty, command):
    assert (
        command("verify", model("Neg", "Abs"), "--preload", faulty, "--write-known", "k.toml", "--out", "a")[
            0
        ]
        == 1
    )
    status, out, _ = command("verify", "model.onnx", "--preload", faulty, "--known", "k.toml", "--out", "b")
    assert status == 0 and "KNOWN WRONG Neg" in out and "Nothing new is wrong" in out
    assert json.loads(Path("b/report.json").read_text())["findings"][0]["nodes"] == ["neg"]
    assert command("replay", "a", "--preload", faulty, "--known", "k.toml", "--strict")[0] == 0
    status, out, _ = command("replay", "a", "--known", "k.toml", "--strict")
    assert status == 1 and "its case passes now" in out and "1 known failure is fixed" in out


@pytest.mark.parametrize(
    ("entry", "status"),
    [
        ('op = "Neg"\ntrigger = "X.shape[-1] > 3"', "not checked"),
        ('op = "Neg"\nverdict = "crash"', "failing"),
        ('op = "Neg"\nversions = { onnxruntime = "<1.0" }', "not applicable"),
    ],
)
def test_what_lies_outside_an_entry_still_fails(entry, status, model, faulty):
    report = opvet.verify(model("Neg"), preload=faulty, known=listing(entry))
    assert (report.exit_status, statuses(report)) == (1, [status])
    assert [each.ops for each in new(report)] == [("Neg",)]


def test_an_entry_is_fixed_only_if_a_case_inside_its_trigger_passed(model):
    entries = ('op = "Neg"', 'op = "Neg"\ntrigger = "X.shape[-1] >= 4"', 'op = "Abs"')
    report = opvet.verify(model("Neg"), known=listing("\n[[known]]\n".join(entries)))
    assert statuses(report) == ["fixed", "not checked", "not checked"]
    assert report.exit_status == 0


def test_an_entry_whose_own_case_passes_hides_no_other_fault_in_its_trigger(model, faulty):
    opvet.verify(model("Neg"), preload=faulty, write_known="k.toml")
    Path("wide.py").write_text(
        f"import runpy\nrunpy.run_path({str(faulty)!r})['FAULTS']['Neg'] = "
        "lambda outputs, inputs: [outputs[0] + (outputs[0].size > 20)]\n"
    )
    report = opvet.verify(model("Neg", width=30), preload="wide.py", known="k.toml")
    assert (report.exit_status, statuses(report)) == (1, ["fixed"])
    assert [each.nodes for each in new(report)] == [("neg",)]


@pytest.mark.parametrize(
    ("listed", "ops", "found"),
    [
        ("Neg", ("Neg", "Abs"), []),
        ("Abs", ("Abs", "Neg"), ["Neg"]),
        ("Neg", ("Neg", "Transpose"), ["Transpose"]),
    ],
)
def test_a_graph_is_excused_only_for_the_part_that_fails_alone(listed, ops, found, faulty):
    nodes = (
        Node(ops[0], {"X": Ref("x")}, ("t",)),
        Node(ops[1], {"X" if ops[1] != "Transpose" else "data": Ref("t")}, ("y",)),
    )
    graph = Program("onnx", {"x": Tensor.of(np.float32([1, -2, 3]))}, nodes, ("t", "y"), {"": 18})
    backend = BackendSpec.parse("onnxruntime", preloads=[faulty])
    with Session(Settings(backend, known=Path(listing(f'op = "{listed}"'))), "sweep") as session:
        outcome = session.checker.check(graph)
        session.count(graph, outcome)
        session.finding_set.add(graph, outcome)
        diagnose_next(session.finding_set, session.checker, 10)
    assert [each.ops[-1] for each in new(session.report)] == found
    assert session.report.exit_status == bool(found)


def test_cases_without_a_trigger_are_listed_call_by_call(model, faulty, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("opvet._commands.verify._diagnose", lambda *_: None)
        report = opvet.verify(model("Neg"), preload=faulty, write_known="k.toml")
    assert any("list single calls" in note for note in report.notes)
    assert opvet.verify(model("Neg"), preload=faulty, known="k.toml").ok
    assert opvet.verify(model("Neg", width=4), preload=faulty, known="k.toml").exit_status == 1


def test_writing_adds_to_a_file_and_keeps_its_edits_and_line_ends(model, faulty):
    encoding = "utf-16-le"  # as PowerShell saves it
    mine = '\ufeff# Ours, café\r\n[[known]]\r\nop = "Floor"  # see the tracker'.encode(encoding)
    Path("k.toml").write_bytes(mine)
    opvet.verify(model("Neg", "Floor"), preload=faulty, write_known="k.toml")
    written = Path("k.toml").read_bytes()
    assert written.startswith(mine) and "\n" not in written.decode(encoding).replace("\r\n", "")
    assert [entry.trigger.operators for entry in reading.load(Path("k.toml"))] == [("Floor",), ("Neg",)]
    assert opvet.verify("model.onnx", preload=faulty, write_known="k.toml").ok
    assert Path("k.toml").read_bytes() == written


def test_a_file_of_another_kind_is_not_written_to(model):
    Path("pyproject.toml").write_text('[project]\nname = "x"\n')
    with pytest.raises(opvet.UsageError, match="line 1: there is no key 'project'"):
        opvet.verify(model("Neg"), write_known="pyproject.toml")
    assert Path("pyproject.toml").read_text() == '[project]\nname = "x"\n'


def test_a_bisected_range_limits_the_entry(nights):
    finding, target = load_finding(nights["first"].folder / nights["first"].findings[0].folder)
    finding = replace(finding, releases=Releases("onnxruntime-gpu", "1.18.0", "1.21.1", "1.18.0", "1.22.0"))
    add_entries(Path("k.toml"), [finding], [], target, on_host=False)
    (entry,) = reading.load(Path("k.toml"))
    releases = ("1.17.3", "1.18.0.dev1", "1.21.1+rocm", "1.22.0", "nightly")
    holds = [not entry.mismatch(replace(target, versions={"onnxruntime": each})) for each in releases]
    assert holds == [False, True, True, False, True]


def test_the_first_format_is_still_read(model, faulty):
    report = opvet.verify(
        model("Neg"), preload=faulty, known=Path(__file__).with_name("frozen") / "known.toml"
    )
    assert report.ok and statuses(report) == ["failing", "not applicable"]
    assert report.findings[0].shrunk  # its stored case ran
