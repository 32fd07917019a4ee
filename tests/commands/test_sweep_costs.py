"""What a sweep does for speed, and what it keeps in memory. These tests count, and time nothing."""

from itertools import islice

import pytest

import opvet
from opvet._cases import shards
from opvet._fleet import journal

AN_HOUR = 3600  # the plan ends first


@pytest.fixture
def plan_of(monkeypatch):
    """Ends the plan of a timed sweep after so many places."""
    places = shards.places
    return lambda count: monkeypatch.setattr(shards, "places", lambda *args: islice(places(*args), count))


@pytest.mark.slow
def test_a_timed_sweep_feeds_tinygrads_kernels_other_values_and_can_be_resumed(plan_of, tmp_path):
    pytest.importorskip("tinygrad")
    plan_of(6)
    options = {"backend": "tinygrad:cpu", "ops": "Abs", "dtypes": "float32"}
    report = opvet.sweep(**options, time=AN_HOUR, out=tmp_path / "timed")
    judged = [place for place, result in journal.read(report.folder).results.items() if result.verdict]
    planned = sum(place >= 0 for place in judged)
    assert 0 < 3 * planned < len(judged) == report.counts["ok"]
    assert opvet.sweep(out=report.folder, resume=True).counts == report.counts

    counted = opvet.sweep(**options, cases=3, out=tmp_path / "counted")
    assert counted.counts["ok"] and min(journal.read(counted.folder).results) >= 0
