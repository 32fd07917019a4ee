"""From a run's findings to a file of guards, and the unchanged model under it."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import planted
import pytest
import torch
from diagnosing import diagnose_next

import opvet
from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._commands import guard as guarding
from opvet._commands.repair import repair
from opvet._diagnose.finding import Finding
from opvet._program import Node, Program, Ref, Tensor, giant
from opvet._program.facts import Fact
from opvet._program.trigger import Condition, Trigger
from opvet._remedy.aten.kernels import KernelSearch, kernel_calls
from opvet._report.saved import load_saved
from opvet._report.saved.backend import with_own_code
from opvet._session.session import Session, Settings

# Runs the model on the stock kernels, and then again after each import.
STORY = """
import json, runpy, sys, torch
names = runpy.run_path(sys.argv[1])
run = lambda: names["model"](*names["inputs"])
right = run()
is_right = lambda: torch.allclose(run(), right, atol=1e-4)
states = lambda: sorted({status.state for status in guard.status()})

guard = runpy.run_path(sys.argv[3])["guard"]
seen = {"sound": [is_right(), states()]}
guard.remove()
runpy.run_path(sys.argv[2])
seen["faulty"] = is_right()
runpy.run_path(sys.argv[3])
seen["guarded"] = [is_right(), states()]
seen["fixed"] = sorted({status.name.partition(".")[0] for status in guard.status() if status.hits})
spread = torch.conv_transpose2d(torch.ones(1, 1, 2, 2), torch.ones(1, 1, 1, 1), None, 2, (1, 0), 1)
others = [torch.zeros(3) < 1, torch.ones(2) + torch.arange(2), spread[0, 0, 1]]
seen["other forms"] = [result.tolist() for result in others]
print(json.dumps(seen))
"""

PAST_A_LIMIT = """
from planted.kernels import plant

@plant("native_layer_norm", when=lambda call: call.x.numel() > 2**21)
def past_a_limit(call):
    results = call.run()
    results[0].view(-1)[2**21:] = 0
    return results

past_a_limit.install()
"""


def guard(run, output, backend="torch:cpu", **spec):
    settings = Settings(BackendSpec.parse(backend, **spec), out=output.with_suffix(".run"))
    return guarding.guard(load_saved(run), output, settings)


@pytest.mark.slow
def test_the_six_fault_model_is_right_after_verify_guard_and_one_import(tmp_path):
    faults, output = planted.preload(tmp_path, *planted.FOUNDING), tmp_path / "guards.py"
    found = opvet.verify(planted.SIX_FAULTS_MODEL, preload=faults, out=tmp_path / "run")
    report = guard(found.folder, output)
    assert (report.exit_status, report.preloads) == (0, (str(faults),))

    command = [sys.executable, "-c", STORY, planted.SIX_FAULTS_MODEL, faults, output]
    seen = json.loads(subprocess.run(command, check=True, capture_output=True, timeout=120).stdout)
    assert seen == {
        "sound": [True, ["armed", "disarmed"]],  # the model does not call every guarded overload
        "faulty": False,
        "guarded": [True, ["armed", "on"]],
        "fixed": sorted(finding.id for finding in found.findings),
        "other forms": [[True] * 3, [1.0, 2.0], [1.0, 0.0, 1.0, 0.0]],
    }


@pytest.fixture(scope="module")
def giant_run(tmp_path_factory):
    """A finding too large to probe, under a hostile id."""
    folder = tmp_path_factory.mktemp("giant")
    faults = folder / "faults.py"
    faults.write_text(planted.source() + PAST_A_LIMIT)
    call = Node("aten.layer_norm", {"input": Ref("x"), "normalized_shape": (1024,)}, ("y",))
    case = giant.repeating(Program("aten", {"x": Tensor((61, 1024), "float16")}, (call,), ("y",)), 3000)
    with Session(
        Settings(BackendSpec.parse("torch:cpu", preloads=[faults]), out=folder / "run"), "sweep"
    ) as run:
        run.finding_set.add(case, run.checker.check(case))
        diagnose_next(run.finding_set, run.checker, 60)
    (stored,) = folder.glob("run/findings/*/finding.json")
    hostile = '\'"""\nraise SystemExit  # \r\x0c<script>'
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"id": hostile, "pattern": hostile}))
    return folder / "run", hostile


def test_a_giant_fault_is_split_with_no_probe_and_stored_text_stays_text(giant_run, tmp_path, monkeypatch):
    monkeypatch.setattr("opvet._commands.guard.output.has_opvet", lambda python: False)
    report = guard(giant_run[0], tmp_path / "guards.py")
    (entry,) = report.details["guards"]
    assert (report.exit_status, entry["op"], entry["probe"]) == (0, "aten.native_layer_norm.default", False)

    script = (
        "import sys; sys.modules['opvet'] = None\nimport guards; print(ascii(guards.guard.status()[0].name))"
    )
    command = [sys.executable, "-c", script]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert said.stdout.strip() == ascii(giant_run[1])


def test_without_a_time_the_search_ends_at_its_own_limit(giant_run, tmp_path, monkeypatch):
    for limit in ("_SECONDS_EACH", "_LEAST_SECONDS"):
        monkeypatch.setattr(f"opvet._commands.guard.proving.{limit}", 0)
    report = guard(giant_run[0], tmp_path / "guards.py")
    assert report.exit_status == 1 and not report.details["guards"]


def test_a_strangers_preload_is_not_run(giant_run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    report = guard(giant_run[0], tmp_path / "guards.py")
    assert (report.exit_status, report.preloads) == (3, ())
    assert any("NOT run" in note for note in report.notes)
    assert not (tmp_path / "guards.py").exists()


def test_a_preload_swapped_into_ones_own_run_is_not_trusted(giant_run):
    stored = load_saved(giant_run[0]).target
    backend = BackendSpec.parse("torch:cpu")
    assert with_own_code(backend, stored).preloads == stored.preloads
    assert with_own_code(backend, replace(stored, preloads=("this",))).preloads == ()


def test_a_file_that_opvet_did_not_write_is_kept(giant_run, tmp_path):
    own = Path(shutil.copy(__file__, tmp_path / "guards.py"))
    with pytest.raises(opvet.UsageError, match="did not write it"):
        guard(giant_run[0], own)
    assert own.read_text() == Path(__file__).read_text()


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(2, 3, 3, padding=(1, 2))

    def forward(self, image):
        return self.conv(image).view(image.shape[0], -1)


@pytest.mark.slow
def test_an_exported_model_is_repaired_with_its_signature_and_dynamic_axis(tmp_path):
    source, target = tmp_path / "model.pt2", tmp_path / "fixed.pt2"
    batch = ({0: torch.export.Dim("batch", max=64)},)
    exported = torch.export.export(Block(), (torch.randn(2, 2, 5, 5),), dynamic_shapes=batch)
    torch.export.save(exported, source, extra_files={"card.txt": "kept"})
    backend = BackendSpec.parse("torch:cpu", preloads=[planted.preload(tmp_path, "conv_unequal_padding")])
    report = repair(source, target, None, {}, Settings(backend, out=tmp_path / "run"))
    assert report.exit_status == 0
    assert [rewrite["remedy"] for rewrite in report.details["repair"]["rewrites"]] == ["pad explicitly"]

    files = {"card.txt": ""}
    repaired, image = torch.export.load(target, extra_files=files), torch.randn(7, 2, 5, 5)
    assert (str(repaired.graph_signature), files) == (str(exported.graph_signature), {"card.txt": "kept"})
    torch.testing.assert_close(repaired.module()(image), exported.module()(image))


def test_a_loose_trigger_is_searched_for_again_and_not_taken_over(tmp_path):
    shapes = {"x": (1, 1, 4, 4), "w": (1, 1, 3, 3)}
    args = {"input": Ref("x"), "weight": Ref("w"), "padding": (1, 0)}
    case = Program(
        "aten",
        {name: Tensor(shape, "float32") for name, shape in shapes.items()},
        (Node("aten.conv2d", args, ("y",)),),
        ("y",),
    )
    (call,) = kernel_calls(case)
    only_this_size = Trigger.of(call, [Condition(Fact("size", "input"), "==", 16)])
    spec = BackendSpec.parse("torch:cpu", preloads=[planted.preload(tmp_path, "conv_unequal_padding")])
    with Checker(Worker(spec)) as checker:

        def guarded_when(loose):
            search = KernelSearch(checker)
            search.follow(
                Finding("conv", case, checker.check(case), trigger=replace(only_this_size, loose=loose)), case
            )
            return search.kernels[0].when

        assert "numel() == 16" in guarded_when(loose=False)
        searched = guarded_when(loose=True)
    assert "padding" in searched and "numel() == 16" not in searched
