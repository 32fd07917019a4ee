"""A preload that gives ONNX Runtime a fault of each symptom, by operator. It needs no opvet and no onnx."""

import ctypes
import random
import time
from pathlib import Path

import numpy as np
import onnxruntime

_chance = random.Random(0)
_seen = set()


def _throw(outputs, inputs):
    raise ArithmeticError("the kernel gave up")


def _change_input(outputs, inputs):
    next(iter(inputs.values()))[...] += 1
    return outputs


FAULTS = {
    "Neg": lambda outputs, inputs: [-outputs[0]],
    "Sin": lambda outputs, inputs: [outputs[0] * np.float32(1 + 2**-19)],
    "Sign": lambda outputs, inputs: [outputs[0][None]],
    "Round": lambda outputs, inputs: [outputs[0].astype(np.float64)],
    "Relu": _change_input,
    "Floor": _throw,
    "Tanh": lambda outputs, inputs: ctypes.string_at(0),
    "Ceil": lambda outputs, inputs: time.sleep(3600),
    "Sigmoid": lambda outputs, inputs: [outputs[0] + 1] if _chance.random() < 0.25 else outputs,
    "Softplus": lambda outputs, inputs: [outputs[0] + 1] if "Softsign" in _seen else outputs,
    "Softsign": lambda outputs, inputs: outputs,
    "Transpose": lambda outputs, inputs: [outputs[0] + 1],
}
_session = onnxruntime.InferenceSession
_init, _run = _session.__init__, _session.run


def init(self, model, *args, **kwargs):
    data = model if isinstance(model, bytes) else Path(model).read_bytes()
    self.planted = [op for op in FAULTS if b'"' + bytes([len(op)]) + op.encode() in data]  # NodeProto.op_type
    _init(self, model, *args, **kwargs)


def run(self, names, inputs, *args):
    outputs = _run(self, names, inputs, *args)
    for op in self.planted:
        outputs = FAULTS[op](outputs, inputs)
    _seen.update(self.planted)
    return outputs


_session.__init__, _session.run = init, run
