"""After an error, a device is asked a known case, and gets a new process if it fails that."""

from dataclasses import replace

import numpy as np
import pytest

from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker, Lost
from opvet._dialects.conformance import ordinary
from opvet._judge import Verdict
from opvet._program import Node, Program, Ref

# An input of a certain length sets off each kind of error. No message says that the device is broken.
DEVICE = """
import os, pathlib, onnxruntime

stock, state, here = onnxruntime.InferenceSession.run, [], pathlib.Path(__file__).parent
with open(here / "starts", "a") as file:
    file.write(".")

def run(session, names, feeds, *rest):
    size = next(iter(feeds.values())).size
    if "lost" in state or (here / "unplugged").exists():  # as DirectML does
        raise RuntimeError("887A0005 The GPU will not respond to more commands")
    if "drops" in state:  # as the task queue of torch_npu does
        return [result * 0 for result in stock(session, names, feeds, *rest)]
    if size == 11:
        raise RuntimeError("harmless")
    if size in (12, 13):
        state.append("drops")
        raise RuntimeError("The Inner error is reported as above" if size == 12 else "not supported")
    if size == 14 and not (here / "reset").exists():
        (here / "reset").touch()
        state.append("lost")  # after this call, as when another program resets the GPU
    if size == 15:
        raise RuntimeError("not supported")
    if size == 16:
        state.append("primed")
    if size == 17 and "primed" in state:
        state.append("lost")
        raise RuntimeError("an illegal memory access")
    if size == 18 and "primed" in state:
        os._exit(1)
    return stock(session, names, feeds, *rest)

onnxruntime.InferenceSession.run = run
"""
OK, CRASH = Verdict.OK, Verdict.CRASH


def negation(size):
    return Program("onnx", {"x": ordinary(size)}, (Node("Neg", {"X": Ref("x")}, ("y",)),), ("y",), {"": 21})


@pytest.fixture
def checker(tmp_path):
    (tmp_path / "device.py").write_text(DEVICE)
    with Checker(Worker(BackendSpec.parse("onnxruntime", preloads=[tmp_path / "device.py"]))) as checker:
        yield checker


def one_by_one(checker, programs):
    return [checker.check(program) for program in programs]


def in_a_batch(checker, programs):
    outcomes = {}
    checker._check_in_batch(programs, outcomes)
    return [outcomes[place] for place in range(len(programs))]


@pytest.mark.parametrize("check", [one_by_one, in_a_batch])
@pytest.mark.parametrize(
    "expected",
    [
        {3: OK, 12: CRASH, 4: OK, 5: OK},
        {3: OK, 13: Verdict.UNSUPPORTED, 4: OK, 5: OK},
        {14: OK, 3: Verdict.UNDECIDED, 4: OK},
        {16: OK, 17: CRASH, 4: OK},
        {16: OK, 15: Verdict.UNSUPPORTED, 17: CRASH, 4: OK},
    ],
    ids=[
        "a crash breaks it",
        "a refusal breaks it",
        "it breaks between cases",
        "a crash needs an earlier case",
        "and follows a harmless refusal",
    ],
)
def test_a_broken_device_spoils_no_other_case(checker, check, expected):
    outcomes = check(checker, list(map(negation, expected)))
    assert [outcome.verdict for outcome in outcomes] == list(expected.values())
    assert all(np.all(outcome.actual["y"]) for outcome in outcomes if outcome.verdict is OK)


def test_a_harmless_refusal_does_not_excuse_a_death_later_in_the_batch(checker, monkeypatch):
    monkeypatch.setattr(Checker, "backend", replace(checker.backend, device="cuda"))
    outcomes = in_a_batch(checker, list(map(negation, (16, 15, 18, 4))))
    assert [outcome.verdict for outcome in outcomes] == [OK, Verdict.UNSUPPORTED, CRASH, OK]


def test_a_device_that_still_works_keeps_its_process_and_its_history(checker, tmp_path):
    programs = list(map(negation, (3, 11, 4)))
    assert [outcome.verdict for outcome in one_by_one(checker, programs)] == [OK, CRASH, OK]
    assert (tmp_path / "starts").read_text() == "." and list(checker.history) == programs


def test_a_device_that_stays_broken_ends_the_run(checker, tmp_path):
    assert checker.check(negation(3)).verdict is OK
    (tmp_path / "unplugged").touch()
    with pytest.raises(Lost, match="887A0005"):
        checker.check(negation(4))
