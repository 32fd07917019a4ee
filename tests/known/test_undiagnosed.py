"""`diff` and known failures, on timed sweeps that ended before any diagnosis."""

import json
from itertools import islice
from pathlib import Path

import pytest

import opvet
from opvet._cases import shards
from opvet._diagnose.queue import DiagnosisQueue
from opvet._known.diff import diff

FAULTY = """
import onnxruntime
run = onnxruntime.InferenceSession.run
onnxruntime.InferenceSession.run = lambda *args: [
    each + (each.dtype.name in {dtypes!r} and each.size > 1) for each in run(*args)
]
"""


@pytest.fixture
def sweep(monkeypatch):
    """A sweep of Neg, which is faulty in these dtypes. Float32 is the cure only where it is not faulty."""
    places = shards.places
    monkeypatch.setattr(shards, "places", lambda *args: islice(places(*args), 24))
    monkeypatch.setattr(DiagnosisQueue, "diagnose_next", lambda *_: False)

    def run(faulty, dtypes, **options):
        preload = Path(f"faulty_{'_'.join(faulty)}.py")
        preload.write_text(FAULTY.format(dtypes=faulty))
        return opvet.sweep(ops="Neg", dtypes=dtypes, time=3600, preload=preload, **options)

    return run


def statuses(first, second):
    return sorted(str(change.status) for change in diff(first.folder, second.folder).changes)


def test_a_second_fault_of_an_operator_is_new(sweep):
    first, second = sweep(["int32"], "int32"), sweep(["int32", "float32"], "float32")
    assert [each.trigger for run in (first, second) for each in run.findings] == ["", ""]
    assert statuses(first, second) == ["new", "unchecked"]

    stored = first.folder / first.findings[0].folder / "finding.json"
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"untriaged": 5}))
    assert statuses(first, second) == ["new", "unchecked"]  # none of those five was in float32


@pytest.mark.slow
def test_a_second_fault_of_an_operator_is_no_known_failure(sweep):
    sweep(["int32"], "int32", write_known="known.toml")
    assert sweep(["int32"], "int32", known="known.toml").exit_status == 0
    assert sweep(["int32", "float32"], "float32", known="known.toml").exit_status == 1


@pytest.mark.slow
def test_the_same_faults_persist_on_another_seed_and_with_less_triage(sweep, monkeypatch):
    faults = (["int32", "float32"], "int32,float32")
    first, other = sweep(["int32"], "int32"), sweep(["int32"], "int32", seed=1)
    assert statuses(first, other) == statuses(other, first) == ["persisting"]
    triaged = sweep(*faults)
    monkeypatch.setattr("opvet._diagnose.finding_set.FindingSet.awaits_triage", False)
    untriaged = sweep(*faults)
    assert set(statuses(triaged, untriaged) + statuses(untriaged, triaged)) == {"persisting"}
