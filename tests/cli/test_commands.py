"""The commands as a user meets them: exit statuses, messages, and what is left on disk."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import onnx
import planted
import pytest
from onnx import helper

import opvet
from opvet._backends import Worker
from opvet._report.description import description

FAULTY = Path(__file__).parents[1] / "report" / "faulty_runtime.py"
OPVET = [sys.executable, "-m", "opvet"]


def model_of(*ops, name=""):
    """A model in the working directory that applies each operator to its input, side by side."""
    values = [
        helper.make_tensor_value_info(value, onnx.TensorProto.FLOAT, ["batch", 3]) for value in ("x", *ops)
    ]
    nodes = [helper.make_node(op, ["x"], [op], name=name or op.lower()) for op in ops]
    graph = helper.make_graph(nodes, "model", values[:1], values[1:])
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)]), "model.onnx"
    )
    return "model.onnx"


def report_in(folder):
    return json.loads(Path(folder, "report.json").read_text())


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPVET_TRACEBACK", raising=False)


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """A run with one finding, made with a preload and an option."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("found"))
        options = {"enable_mem_pattern": "0"}
        return opvet.verify(
            model_of("Neg", "Abs"), preload=FAULTY, options=options, out=Path("run").absolute()
        )


def test_help_and_import_load_nothing_heavy():
    code = "import sys, opvet._cli as cli\ntry: cli.main()\nfinally: print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True)
    assert done.returncode == 0 and "verify" in done.stdout
    assert {"numpy", "torch", "onnx"}.isdisjoint(done.stderr.split())


def test_help_gives_each_command_a_whole_sentence(command):
    assert "...\n" not in command("--help")[1].partition("Commands:")[2]


def test_a_node_whose_name_is_a_number_does_not_read_as_a_count(found):
    assert description(replace(found.findings[0], nodes=("2", "neg")), found)["Nodes"] == ["'2', neg"]


def test_guard_points_an_onnx_run_without_findings_to_repair(command):
    assert command("verify", model_of("Abs"), "--out", "run")[0] == 0
    status, _, err = command("guard", "run")
    assert status == 2 and "opvet repair" in err


def test_version(command):
    assert command("--version") == (0, f"opvet {opvet.__version__}\n", "")


def test_a_healthy_model_exits_0_and_gets_a_folder_of_its_own(command):
    for _ in range(2):
        status, out, err = command("verify", model_of("Neg"), "--dim", "batch=2")
        assert (status, err) == (0, "")
    assert "Nothing wrong" in out and "onnxruntime:cpu" in out
    assert [report_in(run)["checked_ops"] for run in Path("opvet-runs").iterdir()] == [["Neg"], ["Neg"]]


def test_a_fault_exits_1_and_its_node_is_named_as_text(command):
    name = "[/red]<script>'\"\n\x1b[2J"
    status, out, _ = command("verify", model_of("Neg", name=name), "--preload", FAULTY, "--out", "[bold]run")
    [finding] = report_in("[bold]run")["findings"]
    assert status == 1
    assert finding["nodes"] == [name]
    assert "[/red]<script>'\"\\n\\x1b[2J" in out and "\x1b" not in out
    assert f"[bold]run/{finding['repro']}" in out
    assert all(label in out for label in ("Trigger", "Expected", "Got", "Checked"))


@pytest.mark.slow
def test_imprecise_fails_only_under_strict(command):
    arguments = ("verify", model_of("Sin"), "--preload", FAULTY, "--out", "run")
    assert command(*arguments)[0] == 0
    assert [finding["verdict"] for finding in report_in("run")["findings"]] == ["imprecise"]
    assert command(*arguments, "--strict")[0] == 1


@pytest.mark.parametrize(("op", "symptom"), [("Tanh", "died"), ("Ceil", "hung")])
def test_a_worker_that_dies_or_hangs_gives_one_finding_and_the_run_goes_on(op, symptom, monkeypatch):
    ask = Worker.ask

    def impatient_with_ceil(worker, request, seconds):
        model = request.get("case", {}).get("model", b"")
        hangs = b"Ceil" in (model if isinstance(model, bytes) else Path(model).read_bytes())
        return ask(worker, request, 0.2 if hangs else seconds)

    monkeypatch.setattr(Worker, "ask", impatient_with_ceil)
    monkeypatch.setattr("opvet._commands.verify._diagnose", lambda *_: None)
    report = opvet.verify(model_of(op, "Abs"), preload=FAULTY)
    assert [(one.verdict, one.symptom, one.ops) for one in report.findings] == [("crash", symptom, (op,))]
    assert "Abs" in report.checked_ops and report.counts["ok"]
    assert report.exit_status == 1


def test_a_run_in_which_everything_is_declined_exits_3(command, tmp_path):
    status, out, _ = command(
        "verify", model_of("Neg"), "--preload", planted.preload(tmp_path, "ort_declines_everything")
    )
    assert status == 3
    assert "Nothing could be checked" in out and "implements no operator" in out


def test_running_out_of_time_with_nothing_found_exits_3(command):
    status, out, _ = command("verify", model_of("Neg"), "--time", "0.001")
    assert status == 3 and "Time ran out" in out


def test_the_budget_counts_from_the_start_of_each_command(command, monkeypatch):
    command("--version")
    clock = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 1000)
    assert command("verify", model_of("Neg"), "--time", "900")[0] == 0


def test_our_own_failure_exits_3_without_a_traceback(command, monkeypatch):
    monkeypatch.setattr("opvet._commands.verify.load_with_source", lambda *_: 1 / 0)
    status, _, err = command("verify", model_of("Neg"))
    assert status == 3
    assert "internal error: ZeroDivisionError" in err and err.count("\n") == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("verify missing.onnx", "missing.onnx"),
        ("verify model.onnx -b onnxruntim", "Did you mean 'onnxruntime'"),
        ("verify model.onnx -b OpenVINO", "Did you mean 'openvino'"),
        ("verify model.onnx -b cuda", "as in torch:cuda"),
        ("verify model.onnx --preload model.onnx", "does not end in .py"),
        ("verify model.onnx -b onnxruntime:cuda", "onnxruntime-gpu"),
        ("verify model.onnx --python nowhere", "Name an interpreter"),
        ("verify model.onnx --preload nowhere.py", "no such file"),
        ("verify model.onnx --option fast", "KEY=VALUE"),
        ("verify model.onnx --dim batch=two", "whole number"),
        ("verify model.onnx --time 0", "above 0"),
        ("verify model.onnx --time nan", "above 0"),
        ("verify model.onnx --jobs 0", "from 1"),
        ("verify model.onnx --seed -1", "from 0"),
        ("verify model.onnx --out model.onnx", "Name another"),
        ("verify \x1b[2J.onnx", "\\x1b[2J.onnx"),
        ("replay missing", "does not exist"),
        ("replay .", "holds neither"),
        ("backends -b onnxruntime:cuda", "onnxruntime-gpu"),
    ],
)
def test_bad_input_exits_2_with_one_message_and_no_folder(arguments, words, command):
    model_of("Neg")
    status, out, err = command(*arguments.split())
    assert (status, out) == (2, "")
    assert words in err and err.count("\n") == 1
    assert os.listdir() == ["model.onnx"]


def test_an_unknown_option_exits_2(command):
    assert command("verify", "model.onnx", "--[/red]")[0] == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_what_was_found_and_leaves_no_process(number):
    Path("pid.py").write_text("import os, pathlib\npathlib.Path('pid').write_text(str(os.getpid()))")
    arguments = [
        "verify",
        model_of("Neg", "Ceil"),
        "--preload",
        FAULTY,
        "--preload",
        "pid.py",
        "--out",
        "run",
    ]
    terminal, screen = pty.openpty()
    with subprocess.Popen(
        [*OPVET, *arguments],
        stdout=subprocess.PIPE,
        stderr=screen,
        text=True,
        env={**os.environ, "TERM": "xterm"},
    ) as process:
        while not Path("run/report.json").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(number)
        out = process.communicate()[0]
    report = report_in("run")
    assert (process.returncode, report["state"]) == (1, "interrupted")
    assert [finding["ops"] for finding in report["findings"]] == [["Neg"]]
    assert "interrupted" in out
    assert b"loading the model" in os.read(terminal, 1 << 16)  # the progress bar
    os.close(terminal), os.close(screen)
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("pid").read_text()), 0)


def test_backends_says_what_is_usable_and_how_to_get_the_rest(command):
    Path("without.py").write_text("import sys\nsys.modules.update(torch=None, openvino=None, tinygrad=None)")
    status, out, _ = command("backends", "--python", sys.executable, "--preload", "without.py")
    lines = {line.split()[0]: line for line in out.splitlines() if line}
    assert status == 0
    assert "not usable" not in lines["onnxruntime:cpu"]
    assert "not usable" in lines["openvino"] and "pip install openvino" in lines["openvino"]


def test_the_report_object_mirrors_the_file(found):
    [record], [stored] = found.findings, report_in(found.folder)["findings"]
    assert json.loads(json.dumps(vars(record))) == stored
    assert (record.ops, found.exit_status, found.ok) == (("Neg",), 1, False)


def test_replay_keeps_ids_and_options(found, command):
    for saved in (found.folder, found.folder / found.findings[0].folder):
        assert command("replay", saved, "--preload", FAULTY, "--out", "again")[0] == 1
        report = report_in("again")
        assert [finding["id"] for finding in report["findings"]] == [found.findings[0].id]
        assert report["backend"]["options"] == found.options


def test_replaying_a_replay_does_not_pile_up_notes_whatever_their_words(found):
    once = opvet.replay(found.folder, preload=FAULTY)
    stored = once.folder / once.findings[0].folder / "finding.json"
    stored.write_text(stored.read_text().replace("All but the result itself", "Reworded, it"))
    (finding,) = opvet.replay(once.folder, preload=FAULTY).findings
    assert sum("carried over" in note for note in finding.notes) == 1


def test_replay_runs_no_stored_preload_and_says_so(found, command):
    status, out, _ = command("replay", found.folder)
    assert status == 0
    assert f"--preload {FAULTY}" in out and "NOT run" in out and "was wrong, is ok" in out


def test_replay_leaves_out_a_stored_option_that_names_a_file():
    found = opvet.verify(model_of("Neg"), preload=FAULTY, options={"optimized_model_filepath": "written"})
    Path("written").unlink()
    report = opvet.replay(found.folder)
    assert not Path("written").exists()
    assert any("optimized_model_filepath" in note for note in report.notes)


def test_replay_runs_on_another_backend_of_the_dialect_only(found):
    assert opvet.replay(found.folder, backend="openvino").counts["ok"] == 1
    with pytest.raises(opvet.UsageError, match="holds ONNX findings"):
        opvet.replay(found.folder, backend="torch:cpu")


def test_replay_does_not_write_over_what_it_reads(found, command):
    assert command("replay", found.folder, "--out", found.folder)[0] == 2
    assert command("replay", found.folder / found.findings[0].folder, "--out", found.folder)[0] == 2


def test_replay_may_write_to_a_folder_above_the_run(found, command):
    shutil.copytree(found.folder, "opvet-runs/run")
    assert command("replay", "opvet-runs/run", "--out", ".")[0] == 0


def test_replay_repeats_a_flaky_finding():
    found = opvet.verify(model_of("Neg"), preload=FAULTY)
    folder = found.folder / found.findings[0].folder
    for name, old, new in (
        ("program.json", '"Neg"', '"Sigmoid"'),
        ("finding.json", '"rate": 1.0', '"rate": 0.25'),
    ):
        (folder / name).write_text((folder / name).read_text().replace(old, new))
    [flaky], [fixed] = (opvet.replay(folder, preload=given).details["replayed"] for given in (FAULTY, ()))
    assert (flaky["verdict"], fixed["verdict"]) == ("wrong", "ok")
    assert 1 < flaky["runs"] < fixed["runs"]


def test_a_function_prints_none_of_pytorchs_warnings_and_leaves_them_on(monkeypatch):
    Path("model.py").write_text(
        "import torch\ntorch.set_warn_always(True)\ninputs = torch.ones(1, 1, 4), torch.ones(1, 1, 2)\n"
        "model = lambda x, w: torch.ops.aten.conv1d.padding(x, w, padding='same')"
    )
    script = """
import os, sys, opvet
assert opvet.verify("model.py").ok  # this imports PyTorch
import model
with opvet._tuning.without_cpp_warnings():
    model.model(*model.inputs)
os.write(2, b"afterwards")
model.model(*model.inputs)
"""
    monkeypatch.delenv("TORCH_CPP_LOG_LEVEL")
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr.startswith("afterwards") and "padding='same'" in done.stderr
