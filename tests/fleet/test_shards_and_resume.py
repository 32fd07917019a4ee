"""A sweep that is split or killed ends as it would have in one process."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest

import opvet
from fleet import COMMAND, FAULTS, SWEEP, essence
from opvet._backends import BackendSpec
from opvet._commands.merge import merge
from opvet._fleet import journal
from opvet._report import caselog, seal
from opvet._report.stored import load_finding
from opvet._session.session import Settings


def merged(runs, out, **settings):
    return merge(runs, Settings(BackendSpec(""), out=out, **settings))


def logged(run):
    return sorted((case.text, case.outcome.verdict) for case in caselog.logged(run, ("Neg", "Abs")))


def edited(run, copy, edit):
    shutil.copytree(run, copy)
    file = copy / "journal.jsonl"
    file.write_text("".join(edit(file.read_text().splitlines(keepends=True))))
    return copy


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    return [
        opvet.sweep(**SWEEP, shard=f"{index}/4", out=folder / str(index)).folder for index in (1, 2, 3, 4)
    ]


def test_the_sweep_finds_both_faults_and_nothing_without_them(whole, tmp_path):
    assert sorted(finding["ops"] for finding in essence(whole)["findings"]) == [["Abs"], ["Neg"]]
    assert sum(essence(whole)["counts"].values()) == 130
    assert opvet.sweep(**SWEEP | {"preload": ()}, out=tmp_path).ok


@pytest.mark.slow
def test_four_shards_merged_are_the_whole_run(whole, shards, tmp_path):
    merged(shards[::-1], tmp_path)
    assert essence(tmp_path) == essence(whole)
    assert logged(tmp_path) == logged(whole)


def test_a_killed_sweep_loses_no_finished_case_and_ends_as_the_whole_run(whole, tmp_path, monkeypatch):
    out, stalled, runs = tmp_path / "run", tmp_path / "stalled", tmp_path / "runs"
    environment = os.environ | {"STALL": f"5:{stalled}", "AFTER": str(out / "journal.jsonl")}
    with subprocess.Popen([sys.executable, *COMMAND, "--resume", "--out", out], env=environment) as process:
        while not stalled.exists():
            assert process.poll() is None
            time.sleep(0.05)
        with pytest.raises(opvet.UsageError, match="Another run is still writing"):
            opvet.sweep(**SWEEP, out=out, resume=True)
        process.kill()
    before = (out / "journal.jsonl").read_bytes()
    finished = sum(result.verdict is not None for result in journal.read(out).results.values())
    assert 0 < finished < 130
    (out / "journal.jsonl").write_bytes(before + b'{"cases":[[9')

    assert f"resumed after {finished} cases" in opvet.sweep(**SWEEP, out=out, resume=True, jobs=2).summary
    assert essence(out) == essence(whole)
    assert logged(out) == logged(whole)
    assert (out / "journal.jsonl").read_bytes().startswith(before)

    monkeypatch.setenv("RUNS", str(runs))
    opvet.sweep(out=out, resume=True)
    assert essence(out) == essence(whole)
    assert not runs.exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "has --seed 0, and this one has --seed 1"),
        ({"preload": ()}, "this one has no --preload.*opvet sweep -b onnxruntime:cpu --preload"),
    ],
)
def test_another_sweep_is_not_resumed_and_spoils_nothing(whole, change, message):
    before = {file: file.read_bytes() for file in whole.rglob("*.json*")}
    with pytest.raises(opvet.UsageError, match=message):
        opvet.sweep(**SWEEP | change, out=whole, resume=True)
    assert {file: file.read_bytes() for file in whole.rglob("*.json*")} == before


def test_a_merge_that_lacks_cases_cannot_pass(shards, tmp_path):
    def passing(lines):
        """The journal of a shard that was killed, and had met no fault until then."""
        entries = [entry for entry in map(json.loads, lines[1:]) if "cases" in entry]
        for entry in entries:
            faulty = {fault["place"] for fault in entry.pop("faults", ())}
            entry["cases"] = [row for row in entry["cases"] if row[0] not in faulty]
        return [lines[0], *(f"{json.dumps(entry)}\n" for entry in entries)]

    report = merged([edited(shards[0], tmp_path / "killed", passing)], tmp_path / "run")
    assert report.counts["ok"] and report.exit_status == 3
    assert "did not finish" in report.notes[0] and "3 shards are missing" in report.notes[1]


def test_merge_diagnoses_what_no_shard_did_but_runs_no_strangers_code(whole, tmp_path, monkeypatch):
    def undiagnosed(lines):
        return [line for line in lines if not (line.startswith('{"diagnosed"') and '"id":"neg-' in line)]

    raw = edited(whole, tmp_path / "raw", undiagnosed)
    merged([raw], tmp_path / "here")
    assert essence(tmp_path / "here") == essence(whole)

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    with pytest.raises(opvet.UsageError, match="names code"):
        opvet.sweep(out=raw, resume=True)
    report = merged([raw], tmp_path / "by a stranger")
    assert "this has no --preload" in report.notes[0]
    assert any(
        finding.ops == ("Neg",) and finding.repro and not finding.trigger for finding in report.findings
    )
    assert sum(finding.cases for finding in report.findings) == report.counts["wrong"]
    _, target = load_finding(report.folder / report.findings[0].folder)
    assert target.preloads == (str(FAULTS),) and not seal.is_own(target)


def test_runs_that_are_not_shards_of_one_sweep_are_refused(whole, shards, tmp_path):
    def with_first_line(name, old, new):
        return edited(shards[1], tmp_path / name, lambda lines: [lines[0].replace(old, new), *lines[1:]])

    release = json.loads((whole / "report.json").read_text())["backend"]["versions"]["onnxruntime"]
    for other, message in [
        (whole, "has --shard 1/1"),
        (shutil.copytree(shards[0], tmp_path / "twin"), "both shard 1/4"),
        (with_first_line("older", release, "1.0.0"), "has onnxruntime 1.0.0"),
        (with_first_line("replanned", '"plan":"', '"plan":"0'), "has the plan 0"),
        (with_first_line("later", 'journal":1', 'journal":2'), "Upgrade opvet"),
        (with_first_line("damaged", '"seed":0', '"seed":"0"'), "Cannot load"),
        (tmp_path / "nothing", "does not exist"),
    ]:
        with pytest.raises(opvet.UsageError, match=message):
            merged([shards[0], other], tmp_path / "run")
    with pytest.raises(opvet.UsageError, match="would replace the input"):
        merged([shards[0].parent], shards[0])
    assert not (tmp_path / "run").exists()


def test_someone_elses_journal_is_left_alone(tmp_path):
    (tmp_path / "journal.jsonl").write_text('{"dear": "diary"}\n')
    with pytest.raises(opvet.UsageError, match="left alone"):
        opvet.sweep(**SWEEP, out=tmp_path)
    assert (tmp_path / "journal.jsonl").read_text() == '{"dear": "diary"}\n'
