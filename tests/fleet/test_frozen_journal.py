"""A journal of the first format. Its keys are the names of dataclass fields, so none may be renamed."""

import json
from pathlib import Path

from opvet._fleet import journal
from opvet._fleet.codec import encoded

FROZEN = Path(__file__).with_name("frozen")


def keys_in(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in keys_in(item, path)}
    items = value.items() if isinstance(value, dict) else ()
    return {key for name, item in items for key in (f"{path}/{name}", *keys_in(item, f"{path}/{name}"))}


def test_nothing_in_it_is_passed_over():
    contents = journal.read(FROZEN)
    read = {
        "terms": encoded(contents.config),
        "results": [encoded(result) for result in contents.numbered],
        "faults": [encoded(event) for event in contents.events if isinstance(event, journal.Fault)],
        "diagnosed": [encoded(event) for event in contents.events if isinstance(event, journal.Diagnosed)],
        "ending": encoded(contents.ending),
    }
    lines = [json.loads(line) for line in (FROZEN / "journal.jsonl").read_text().splitlines()]
    assert keys_in(lines) - keys_in(read) == {"/opvet journal", "/cases"}


def test_it_still_merges_into_a_run(command, tmp_path):
    assert command("merge", FROZEN, "--out", tmp_path)[0] == 1
    report = json.loads((tmp_path / "report.json").read_text())
    (finding,) = report["findings"]
    assert (finding["id"], finding["cases"], finding["shrunk"]) == ("neg-0736ea", 8, True)
    assert (report["counts"]["wrong"], report["incomplete"]) == (8, False)
    assert (tmp_path / finding["repro"]).exists()
