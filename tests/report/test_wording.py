"""What a sweep's summary says of the things that it left undone."""

from dataclasses import replace

import pytest

import opvet
from opvet._report.advice import next_steps
from opvet._report.conclusion import answer
from opvet._report.record import RunState
from opvet._report.text import abridged


@pytest.mark.slow
def test_the_first_line_names_unchecked_operators_and_the_advice_missing_triggers(tmp_path, pytestconfig):
    short = opvet.sweep(ops="Abs,Exp,Relu", dtypes="float32", cases=1, out=tmp_path / "short")
    assert answer(short).endswith("in all that was checked, but 2 of 3 operators went unchecked.")

    preload = pytestconfig.rootpath / "tests" / "report" / "faulty_runtime.py"
    faulty = opvet.sweep(ops="Floor", dtypes="float32", cases=1, preload=preload, out=tmp_path / "faulty")
    cut = replace(faulty, state=RunState.OUT_OF_TIME)
    assert not any("--resume" in step.command for step in next_steps(cut))
    (*_, last) = next_steps(replace(cut, findings=(replace(faulty.findings[0], trigger=""),)))
    assert "before 1 finding had a trigger" in last.words and "--resume" in last.command


def test_a_long_message_is_cut_between_words():
    assert abridged("alpha beta gamma delta epsilon zeta", 24) == "alpha beta ... epsilon zeta"
    assert abridged("x" * 200, 60) == f"{'x' * 31} ... {'x' * 31}"
