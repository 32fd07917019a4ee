"""A preload for ONNX Runtime: Neg and Abs have a fault each, and the environment can stop the process midway.

STALL=N:FILE   at its Nth run it makes the file, and waits to be killed
AFTER=JOURNAL  only the runs after the journal's first diagnosis count for that
AWAIT=FILE     it starts only once the file exists
RUNS=FILE      each run adds a byte to the file
"""

import itertools
import os
import time
from pathlib import Path

import onnxruntime

_init, _run = onnxruntime.InferenceSession.__init__, onnxruntime.InferenceSession.run
_runs = itertools.count(1)
_stall_at, _, _stalled = os.environ.get("STALL", "0:").partition(":")
_after = os.environ.get("AFTER")

while "AWAIT" in os.environ and not os.path.exists(os.environ["AWAIT"]):
    time.sleep(0.05)


def init(session, model, *args, **kwargs):
    session.ops = [op for op in ("Neg", "Abs") if op.encode() in model]
    _init(session, model, *args, **kwargs)


def run(session, *args, **kwargs):
    counts = not _after or (os.path.exists(_after) and b'"diagnosed"' in Path(_after).read_bytes())
    if counts and next(_runs) == int(_stall_at):
        Path(_stalled).touch()
        time.sleep(600)
    if "RUNS" in os.environ:
        with open(os.environ["RUNS"], "a") as file:
            file.write(".")
    results = _run(session, *args, **kwargs)
    first = results[0]
    if "Neg" in session.ops and first.ndim and first.shape[-1] >= 28:
        first[..., 27] = 7
    if "Abs" in session.ops and first.ndim and first.shape[-1] >= 6:
        first[..., 5] = -7
    return results


onnxruntime.InferenceSession.__init__, onnxruntime.InferenceSession.run = init, run
