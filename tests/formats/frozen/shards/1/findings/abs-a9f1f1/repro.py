"""Abs on onnxruntime:cpu (onnxruntime 1.32.0). Trigger: X.shape[-1] >= 28
Exits 1 while the fault is there, 0 once it is gone, and 2 if it could not run."""
import os, sys

sys.excepthook = lambda *error: (sys.__excepthook__(*error), sys.exit(2))
import faulty_onnxruntime
import numpy as np
import onnxruntime as ort

HERE = os.path.dirname(os.path.abspath(__file__))

# y = Abs(X: float32[28] of 1)
model = os.path.join(HERE, "model.onnx")
inputs = {"X": np.ones((28,), np.float32)}
session = ort.InferenceSession(model, providers=['CPUExecutionProvider'])
try:
    outputs = session.run(None, inputs)
except Exception as error:
    if type(error).__name__ != "ArithmeticError":
        raise
    print("expected: a result", f"got:      {type(error).__name__}: {error}", sep="\n")
    sys.exit(1)
actual = outputs[0]

expected = np.ones((28,), np.float32)
print("expected:", expected)
print("got:     ", actual)
print("The call returned.")
