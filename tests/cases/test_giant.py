"""The giant tier on the CPU, with its limits lowered from 2^32 to 2^20 and faults planted past that."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import opvet
from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._backends.worker import tiles
from opvet._cases import giant as tier
from opvet._diagnose.finding_set import FindingSet
from opvet._dialects.aten.record import record
from opvet._errors import InvalidProgram, UsageError
from opvet._judge import Verdict
from opvet._program import giant, store
from opvet._report.stored import load_finding

FAULTS = Path(__file__).with_name("giant_faults.py")
LIMIT = 2**20
ROWS = torch.randn(giant.PERIOD, 64, generator=torch.Generator().manual_seed(0))


def repeated(function, extent=LIMIT // 64 + 100):
    return giant.repeating(record(function, [ROWS]).program, extent)


@pytest.fixture(scope="module")
def stock():
    with Checker(Worker(BackendSpec.parse("torch:cpu"))) as checker:
        yield checker


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    out = tmp_path_factory.mktemp("giant")
    ops = "aten.layer_norm,aten.softmax,aten.tanh,aten.sigmoid,aten.exp"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tier, "LIMITS", (tier.Limit(LIMIT, "elements"),))
        report = opvet.sweep(backend="torch:cpu", giant=True, ops=ops, cases=5, preload=FAULTS, out=out)
    return out, {finding.ops[0]: finding for finding in report.findings}


def test_only_the_planted_operators_are_found(found):
    assert set(found[1]) == {"aten.layer_norm", "aten.softmax", "aten.tanh", "aten.sigmoid"}


def test_rows_left_unwritten_get_the_exact_limit_and_their_pattern(found):
    finding = found[1]["aten.layer_norm"]
    assert finding.trigger == f"input.numel() >= {LIMIT + 1}"
    assert finding.pattern.endswith("past the first 1,048,576 elements, are never written")


def test_an_index_that_wraps_round_is_named(found):
    assert found[1]["aten.softmax"].pattern.endswith("hold the results of the rows 2^20 elements before")


def test_an_input_changed_far_in_is_noticed(found):
    assert found[1]["aten.tanh"].symptom == "input changed"


def test_a_fault_that_needs_no_giant_is_shrunk_like_any_other(found):
    assert found[1]["aten.sigmoid"].elements == 1


def test_the_repro_fails_with_the_fault_and_passes_without(found):
    script = found[0] / found[1]["aten.layer_norm"].repro
    fixed = script.with_name("fixed.py")
    fixed.write_text(script.read_text().replace("import giant_faults\n", ""))
    runs = [subprocess.Popen([sys.executable, path], stdout=subprocess.DEVNULL) for path in (script, fixed)]
    assert [run.wait(120) for run in runs] == [1, 0]


def test_stored_findings_pass_on_a_healthy_backend(found, stock):
    for finding in found[1].values():
        assert stock.check(load_finding(found[0] / finding.folder)[0].program).verdict is Verdict.OK


def test_the_next_case_runs_after_one_that_kills_the_process():
    with Checker(Worker(BackendSpec.parse("torch:cpu", preloads=[FAULTS]))) as checker:
        outcomes = checker.check_all([repeated(lambda x: x.cumsum(1)), repeated(torch.exp)])
    assert [outcome.verdict for outcome in outcomes] == [Verdict.CRASH, Verdict.OK]


def test_a_strided_giant_is_filed_without_being_built(found):
    finding = load_finding(found[0] / found[1]["aten.layer_norm"].folder)[0]
    strided = giant.repeating(record(torch.exp, [ROWS.T.contiguous().T]).program, 2**30)
    finding_set = FindingSet()
    finding_set.add(finding.program, finding.outcome)
    finding_set.refile(finding.program, finding)
    finding_set.add(strided, finding.outcome)
    assert [each.program.ops for each in finding_set.findings] == [("aten.layer_norm",), ("aten.exp",)]


def test_a_case_larger_than_free_memory_is_unsupported(stock):
    outcome = stock.check(repeated(torch.exp, 2**40))
    assert outcome.verdict is Verdict.UNSUPPORTED
    assert "GiB are free" in outcome.reason


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.cumsum(0),
        lambda x: x.flip(0),
        lambda x: x.softmax(0),
        lambda x: x.sum(0),
        lambda x: x.index_fill(0, torch.tensor([40]), 0),
    ],
)
def test_rows_that_depend_on_their_place_or_on_each_other_make_no_case(stock, function):
    with pytest.raises(InvalidProgram):
        stock.check(repeated(function))


def test_healthy_kernels_are_silent_in_every_turn(stock, monkeypatch):
    monkeypatch.setattr(tier, "LIMITS", (tier.Limit(LIMIT // 4, "bytes"),))
    ops = frozenset({"aten.group_norm", "aten.gather", "aten.bmm"})
    cases = tier.source(float("inf")).cases(tier.Selection("aten", ops=ops))
    programs = [program for _ in range(16) if (program := next(cases).build())]
    verdicts = [stock.check(program).verdict for program in programs]
    assert verdicts.count(Verdict.OK) >= 8
    assert not any(verdict.faulty for verdict in verdicts)


def test_strays_are_found_across_chunks(monkeypatch):
    monkeypatch.setattr(tiles, "chunk_rows", lambda tile, axis: 2 * tile.shape[axis])
    whole = tiles.repeated(ROWS.T, 1, 1000, "cpu")
    assert tiles.stray_rows(whole, 1, ROWS.T, ROWS.T) == []
    whole[3, 130], whole[5, 999] = torch.nan, 77
    assert tiles.stray_rows(whole, 1, ROWS.T, ROWS.T) == [130, 999, 2]
    assert tiles.window(whole, 1, 500, giant.PERIOD).equal(ROWS.T)


def test_a_stored_tile_that_does_not_fit_its_shape_is_refused(tmp_path):
    program = repeated(torch.exp)
    ((name, tensor),) = program.inputs.items()
    store.save(replace(program, inputs={name: replace(tensor, shape=(7, 64))}), tmp_path / "program.json")
    with pytest.raises(UsageError, match="tile does not fit"):
        store.load(tmp_path / "program.json")


def test_an_onnx_backend_is_told_what_to_use_instead(tmp_path):
    with pytest.raises(UsageError, match="torch:cuda"):
        opvet.sweep(backend="onnxruntime", giant=True, out=tmp_path)
