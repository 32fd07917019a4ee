"""`opvet diff` on real runs."""

import contextlib
import gzip
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import opvet
from opvet._known.diff import diff

FROZEN = Path(__file__).with_name("frozen")


def changes(first, second):
    found = diff(Path(getattr(first, "folder", first)), Path(getattr(second, "folder", second))).changes
    return [(change.status, change.finding.trigger) for change in found if change.status != "persisting"]


def test_a_third_fault_of_the_same_operator_is_new_and_the_others_persist(nights, command):
    status, out, _ = command(
        "diff", nights["first"].folder, nights["third fault"].folder, "--markdown", "d.md"
    )
    assert status == 1 and out.count("NEW Conv") == 1 and out.count("PERSISTING") >= 2
    assert "preloads: " in out and "dilation_fault.py" in out
    assert "| new | Conv, wrong" in Path("d.md").read_text()
    assert command("diff", nights["first"].folder, nights["same"].folder)[0] == 0


def test_a_repaired_fault_is_fixed_and_one_that_returns_is_new(nights):
    ((status, trigger),) = changes(nights["first"], nights["one fixed"])
    assert status == "fixed" and "pads is unequal" in trigger
    assert changes(nights["one fixed"], nights["first"]) == [("new", trigger)]


def test_a_finding_is_not_fixed_by_cases_of_its_operator_outside_its_trigger(nights):
    short = opvet.sweep(ops="Conv", dtypes="float32", cases=3)
    assert short.ok and short.checked_ops == ("Conv",)
    assert ("unchecked", "out_channels >= 65537") in changes(nights["first"], short)
    assert ("fixed", "out_channels >= 65537") in changes(
        nights["first"], opvet.replay(nights["first"].folder)
    )


def test_a_run_without_its_cases_fixes_nothing(nights):
    shutil.copytree(nights["one fixed"].folder, "run")
    Path("run/cases.jsonl.gz").unlink()
    assert [status for status, _ in changes(nights["first"], "run")] == ["unchecked"]


def test_findings_match_by_trigger_whatever_their_ids(nights):
    shutil.copytree(nights["first"].folder, "run")
    for file in Path("run").rglob("*.json"):
        file.write_text(file.read_text().replace('"id": "conv-', '"id": "other-'))
    assert changes(nights["first"], "run") == []


def test_a_fault_that_grows_past_its_trigger_is_new(model, faulty):
    def run(least):
        Path(f"from{least}.py").write_text(
            f"import runpy\nrunpy.run_path({str(faulty)!r})['FAULTS']['Neg'] = "
            f"lambda outputs, inputs: [outputs[0] + (outputs[0].size >= {least}), *outputs[1:]]\n"
        )
        return opvet.sweep(ops="Neg", dtypes="float32", cases=40, preload=f"from{least}.py")

    narrow, wide = run(1000), run(4)
    assert "new" in dict(changes(narrow, wide))
    assert changes(wide, narrow) == []


def test_a_model_is_compared_without_storing_its_values(model, faulty, command):
    inputs = {"x": np.float32([[1, -2, 3], [0.4, 5, -6]])}
    before = opvet.verify(model("Neg", "Sin"), inputs, preload=faulty, out="before")
    after = opvet.verify("model.onnx", inputs, out="after")
    assert [status for status, _ in changes(before, after)] == ["fixed", "fixed"]
    assert b'"values"' not in gzip.decompress(Path("after/cases.jsonl.gz").read_bytes())
    opvet.verify(model("Sin"), preload=faulty, out="imprecise")
    assert [command("diff", "after", "imprecise", *strict)[0] for strict in ([], ["--strict"])] == [0, 1]


def test_a_second_run_that_checked_nothing_exits_3_and_a_missing_one_2(model, command):
    assert opvet.verify(model("Neg"), time=0.001, out="idle").exit_status == 3
    status, out, _ = command("diff", FROZEN / "faulty", "idle")
    assert status == 3 and "UNCHECKED" in out and "checked nothing" in out
    status, _, error = command("diff", "idle", "nowhere")
    assert status == 2 and "nowhere does not exist" in error


def test_the_first_format_is_still_read():
    assert [status for status, _ in changes(FROZEN / "faulty", FROZEN / "fixed")] == ["fixed"]


@pytest.mark.parametrize("name", ["report.json", "finding.json", "program.json", "cases.jsonl.gz"])
def test_a_mangled_run_is_read_or_refused_and_never_crashes(name):
    shutil.copytree(FROZEN / "faulty", "run")
    (file,) = Path("run").rglob(name)
    packed = name.endswith(".gz")
    mark, *lines = (
        gzip.decompress(file.read_bytes()).decode().splitlines() if packed else ("", file.read_text())
    )
    dice, refused = random.Random(0), 0
    strange = [None, True, -1, 2**70, 1e308, "", "../x", "\ud800", [], {}, [[]], [None], {"a": 1}]

    def places(value):
        items = (
            value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        )
        return [place for key, item in items for place in ((value, key), *places(item))]

    for _ in range(150):
        documents = list(map(json.loads, lines))
        holder, key = dice.choice([place for document in documents for place in places(document)])
        holder[key] = dice.choice(strange)
        if dice.random() < 0.2:
            del holder[key]
        text = "\n".join([mark, *map(json.dumps, documents), ""]).encode()
        file.write_bytes(gzip.compress(text) if packed else text)
        refused += 1
        with contextlib.suppress(opvet.UsageError):
            for pair in ((Path("run"), FROZEN / "fixed"), (FROZEN / "faulty", Path("run"))):
                assert diff(*pair).conclusion
            refused -= 1
    assert 0 < refused < 150
