"""The run's folder: written as findings come, safe for other people's files, and readable for good."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import opvet
from opvet import UsageError
from opvet._backends import BackendSpec
from opvet._backends.check import OutOfTime
from opvet._diagnose.finding import Finding
from opvet._dialects import dialect
from opvet._judge import Outcome, Verdict, judge
from opvet._program import Blob, Node, Program, Ref, Tensor
from opvet._program.trigger import Trigger
from opvet._report.saved.backend import as_stored
from opvet._report.stored import load_finding, save_finding
from opvet._report.target import Target
from opvet._session.session import Session, Settings

FROZEN = Path(__file__).with_name("frozen")
NEG = Program(
    "onnx", {"x": Tensor.of(np.float32([1, -2]))}, (Node("Neg", {"X": Ref("x")}, ("y",)),), ("y",), {"": 18}
)
HOSTILE = "<script>[/red]`'\"\n# \x1b[2J[a](b)"


def finding(name="neg-1", **fields):
    outcome = judge(NEG, dialect("onnx").evaluate(NEG), {"y": np.float32([1, 2])})
    return Finding(name, NEG, outcome, **fields)


def session_in(out, open_ended=False, **settings):
    return Session(Settings(BackendSpec("onnxruntime"), out=out, **settings), "verify", open_ended=open_ended)


def run(out, *findings):
    with session_in(out) as session:
        assert session.checker.backend
        for one in findings:
            session.count(one.program, one.outcome)
            session.adopt(one)
    return session.report


def stored(out):
    return json.loads((out / "report.json").read_text(), parse_constant=pytest.fail)


def test_the_report_has_the_fixed_fields_and_is_strict_json(tmp_path):
    with session_in(tmp_path) as session:
        session.count(NEG, session.checker.check(NEG))
        session.count(NEG, Outcome(Verdict.UNSUPPORTED, "no kernel"))
        session.adopt(finding(nodes=("a",)))
        session.details["extra"] = {"ratio": float("nan"), "size": np.int64(3)}
    report = stored(tmp_path)
    assert report["format"] == 1
    assert report["backend"]["name"] == "onnxruntime:cpu"
    assert list(report["backend"]["versions"]) == ["onnxruntime"]
    assert report["counts"] == {
        "ok": 1,
        "imprecise": 0,
        "wrong": 0,
        "crash": 0,
        "unsupported": 1,
        "undecided": 0,
    }
    assert report["checked_ops"] == ["Neg"]
    assert report["not_checked"] == [
        {"op": "Neg", "verdict": "unsupported", "reason": "no kernel", "cases": 1}
    ]
    assert report["extra"] == {"ratio": "nan", "size": 3}
    fixed = {
        "id": "neg-1",
        "verdict": "wrong",
        "ops": ["Neg"],
        "nodes": ["a"],
        "trigger": "",
        "pattern": "",
        "elements": 2,
    }
    fixed |= {"folder": "findings/neg-1", "repro": "findings/neg-1/repro.py"}
    assert fixed.items() <= report["findings"][0].items()
    assert {"repro.py", "model.onnx", "issue.md"} < {
        path.name for path in (tmp_path / "findings/neg-1").iterdir()
    }


def test_a_finding_is_on_disk_before_the_run_ends(tmp_path):
    with session_in(tmp_path) as session:
        assert session.checker.backend
        session.finding_set.add(NEG, finding().outcome)
        early = stored(tmp_path)
        assert early["state"] == "running"
        assert (tmp_path / early["findings"][0]["repro"]).exists()


@pytest.mark.parametrize(
    ("open_ended", "ending", "status"),
    [(False, OutOfTime, 3), (False, KeyboardInterrupt, 3), (True, OutOfTime, 0)],
)
def test_only_an_open_ended_run_passes_when_it_is_cut_short(open_ended, ending, status, tmp_path):
    with session_in(tmp_path, open_ended) as session:
        session.count(NEG, Outcome(Verdict.OK))
        raise ending
    assert session.report.exit_status == stored(tmp_path)["exit_status"] == status


def test_our_own_failure_keeps_the_findings_and_stops_the_workers(tmp_path):
    with pytest.raises(ZeroDivisionError), session_in(tmp_path, jobs=2) as session:
        processes = [checker.worker.channel.child.process for checker in session.checkers]
        session.adopt(finding())
        raise ZeroDivisionError
    assert [process.poll() is not None for process in processes] == [True, True]
    assert (stored(tmp_path)["state"], len(stored(tmp_path)["findings"])) == ("failed", 1)


def test_a_full_disk_loses_no_finding_from_the_report(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    report = run(tmp_path, finding())
    assert report.exit_status == 1
    assert (report.findings[0].id, report.findings[0].repro) == ("neg-1", "")
    assert "No space left" in report.notes[0]


def test_a_full_disk_leaves_the_files_of_an_earlier_stage_whole(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    with session_in(tmp_path) as session:
        assert session.checker.backend
        session.finding_set.add(NEG, finding().outcome)
        monkeypatch.setattr("opvet._program.store.write_arrays", full)
        session.finding_set.amend(session.finding_set.findings[0].id, pattern="learnt later")
    (record,) = session.report.findings
    assert record.pattern == "learnt later" and "No space left" in record.notes[-1]
    assert load_finding(tmp_path / record.folder)[0].program.ops == ("Neg",)
    assert (tmp_path / record.repro).exists() and not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("name", ["cases.jsonl.gz", "report.html"])
def test_someone_elses_file_of_one_of_our_names_stays(name, tmp_path):
    (tmp_path / name).write_bytes(b"mine")
    assert run(tmp_path, finding()).exit_status == 1
    assert (tmp_path / name).read_bytes() == b"mine"


def test_reusing_a_folder_removes_our_findings_and_nothing_else(tmp_path):
    theirs = [
        tmp_path / "model.onnx",
        tmp_path / "findings/neg-3/repro.py",
        tmp_path / "findings/neg-2/notes.txt",
    ]
    run(tmp_path, finding("neg-1"), finding("neg-2"))
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    report = run(tmp_path, finding("neg-3"))
    assert [path.read_text() for path in theirs] == ["mine"] * 3
    assert not (tmp_path / "findings/neg-1").exists()
    assert [path.name for path in (tmp_path / "findings/neg-2").iterdir()] == ["notes.txt"]
    assert "onnxruntime" in (tmp_path / report.findings[0].repro).read_text()


def test_bad_input_leaves_the_earlier_run_alone(tmp_path):
    run(tmp_path, finding())
    with pytest.raises(UsageError):
        opvet.verify(tmp_path / "missing.onnx", out=tmp_path)
    assert (tmp_path / stored(tmp_path)["findings"][0]["repro"]).exists()


@pytest.mark.parametrize(
    "text", ["[]", '{"format": 1}', '{"format": 1, "opvet": "1", "findings": [{"folder": "../x"}]}']
)
def test_someone_elses_report_is_not_replaced(text, tmp_path):
    (tmp_path / "report.json").write_text(text)
    with pytest.raises(UsageError, match="Name another folder"):
        run(tmp_path)
    assert (tmp_path / "report.json").read_text() == text


def test_hostile_text_stays_text_in_the_files(tmp_path):
    fields = {
        "pattern": HOSTILE,
        "neighbour": HOSTILE,
        "notes": (HOSTILE,),
        "kernels": {"../../k.c": "int k;"},
    }
    record = run(tmp_path / "run", finding("../" + HOSTILE, nodes=(HOSTILE,), **fields)).findings[0]
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert re.fullmatch(r"findings/\w+", record.folder)
    prose = re.sub(
        r"(`+).*?\1(?!`)",
        "",
        (tmp_path / "run" / record.folder / "issue.md").read_text().replace("\\`", ""),
        flags=re.S,
    )
    assert "&lt;script>" in prose
    assert not re.search(r"<script|\x1b|\]\(|\n# ", prose)


def test_the_issue_says_when_it_holds_private_values(tmp_path):
    private = replace(NEG, inputs={"x": replace(NEG.inputs["x"], private=True)})
    run(tmp_path, finding("public"), replace(finding("private"), program=private))
    warned = [
        "from your model" in (tmp_path / "findings" / name / "issue.md").read_text()
        for name in ("public", "private")
    ]
    assert warned == [False, True]


def test_a_finding_comes_back_with_all_that_was_known(tmp_path):
    known = {
        "trigger": Trigger.of(NEG),
        "neighbour": "n",
        "pattern": "p",
        "switch": {"a": "b"},
        "control": "c",
    }
    known |= {
        "rate": 0.5,
        "shrunk": True,
        "cases": 3,
        "nodes": ("m",),
        "reaches_output": False,
        "notes": ("t",),
    }
    target = Target("openvino:cpu", {"openvino": "1"}, {"os": "any"}, {"K": "v"}, ("plug_in",), "/bin/python")
    save_finding(finding(**known), target, tmp_path)
    loaded, loaded_target = load_finding(tmp_path)
    assert {key: getattr(loaded, key) for key in known} == known
    assert replace(loaded_target, seal="") == target


def test_a_stored_program_may_not_reach_a_file(tmp_path):
    import onnx

    tensor = onnx.TensorProto(data_type=1, dims=[1], data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="secret")
    constant = Node(
        "Constant", {"value": Blob(onnx.helper.make_attribute("value", tensor).SerializeToString())}, ("y",)
    )
    from_file = Node("aten.from_file", {"filename": "secret"}, ("y",))
    for program in (replace(NEG, nodes=(constant,)), replace(NEG, dialect="aten", nodes=(from_file,))):
        save_finding(replace(finding(), program=program), Target("any"), tmp_path)
        with pytest.raises(UsageError, match=r"another file|from_file"):
            load_finding(tmp_path)


def test_a_stored_program_may_not_load_compiled_code_in_any_branch(tmp_path):
    import onnx

    branch = onnx.GraphProto(node=[onnx.NodeProto(op_type="EPContext", domain="com.microsoft")])
    blob = Blob(onnx.helper.make_attribute("else_branch", branch).SerializeToString())
    for node in (Node("EPContext", {}, ("y",), "com.microsoft"), Node("If", {"else_branch": blob}, ("y",))):
        save_finding(replace(finding(), program=replace(NEG, nodes=(node,))), Target("any"), tmp_path)
        with pytest.raises(UsageError, match="compiled code"):
            load_finding(tmp_path)


def test_a_stored_option_may_not_name_a_program_to_run():
    options = {"runner": "true", "runner_shell": "true", "force_fp16": "True"}
    backend, notes = as_stored(BackendSpec("executorch"), Target("executorch:vulkan", options=options))
    assert backend.options == {"force_fp16": "True"} and len(notes) == 2


def test_a_stored_flag_of_irees_compiler_may_not_name_one_either():
    harmless = {"iree-opt-level": "O3", "iree-llvmcpu-target-cpu": "generic"}
    keys = ("iree-hal-preprocess-executables-with", "iree-parameter-export", "iree-any=some words ")
    backend, notes = as_stored(
        BackendSpec("iree"), Target("iree", options=dict.fromkeys(keys, "x") | harmless)
    )
    assert backend.options == harmless and len(notes) == len(keys)


def test_the_first_format_can_still_be_replayed(tmp_path):
    run_folder = shutil.copytree(FROZEN, tmp_path / "frozen")
    [folder] = (run_folder / "findings").iterdir()
    loaded, target = load_finding(folder)
    assert (loaded.program.ops, loaded.verdict, target.name) == (("Neg",), Verdict.WRONG, "onnxruntime:cpu")
    assert loaded.trigger.matches(loaded.program)
    report = opvet.replay(run_folder, preload=FROZEN.with_name("faulty_runtime.py"), out=tmp_path / "again")
    assert [record.id for record in report.findings] == [folder.name]
    frozen, now = stored(FROZEN), stored(tmp_path / "again")
    assert frozen.keys() - {"model"} <= now.keys()
    assert frozen["findings"][0].keys() <= now["findings"][0].keys()


def test_replay_does_not_build_inputs_that_exceed_the_machine(tmp_path, monkeypatch):
    monkeypatch.setattr("opvet._report.saved.again._BYTES_AN_ELEMENT", 1 << 30)
    huge = replace(NEG, inputs={"x": Tensor((1 << 25,), "float32")})
    save_finding(replace(finding(), program=huge), Target("onnxruntime"), tmp_path)
    report = opvet.replay(tmp_path, out=tmp_path / "again")
    assert report.exit_status == 3 and "more memory" in report.not_checked[0]["reason"]


def test_cases_that_join_a_finding_late_reach_both_files(tmp_path):
    with session_in(tmp_path) as session:
        assert session.checker.backend
        for node in ("a", "b"):
            session.finding_set.add(NEG, finding().outcome, [node])
    [record] = session.report.findings
    assert load_finding(tmp_path / record.folder)[0].nodes == record.nodes == ("a", "b")
    run(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"report.json", "report.html", "cases.jsonl.gz"}
