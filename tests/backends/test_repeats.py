"""A Program that is checked again is judged on what the backend gives this time."""

import numpy as np

from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._program import Node, Program, Ref, Tensor

EVERY_THIRD_RUN_IS_WRONG = """
import itertools, onnxruntime

stock, runs = onnxruntime.InferenceSession.run, itertools.count(1)

def run(*arguments):
    results = stock(*arguments)
    results[0][-1] += next(runs) % 3 == 0
    return results

onnxruntime.InferenceSession.run = run
"""


def verdicts(*preloads):
    inputs = {"x": Tensor.of(np.arange(4, dtype=np.float32))}
    program = Program("onnx", inputs, (Node("Neg", {"X": Ref("x")}, ("y",)),), ("y",), {"": 17})
    with Checker(Worker(BackendSpec.parse("onnxruntime", preloads=preloads))) as checker:
        return [str(checker.check(program).verdict) for _ in range(6)]


def test_an_earlier_outcome_never_stands_in_for_other_results(tmp_path):
    fault = tmp_path / "fault.py"
    fault.write_text(EVERY_THIRD_RUN_IS_WRONG)
    assert verdicts(str(fault)) == ["ok", "ok", "wrong"] * 2
    assert verdicts() == ["ok"] * 6
