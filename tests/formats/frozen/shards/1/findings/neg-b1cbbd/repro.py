"""Neg on onnxruntime:cpu (onnxruntime 1.32.0). Trigger: X.shape[-1] >= 28
Exits 1 while the fault is there, 0 once it is gone, and 2 if it could not run."""
import os, sys

sys.excepthook = lambda *error: (sys.__excepthook__(*error), sys.exit(2))
import faulty_onnxruntime
import numpy as np
import onnxruntime as ort

HERE = os.path.dirname(os.path.abspath(__file__))

# y = Neg(X: float32[28])
model = os.path.join(HERE, "model.onnx")
inputs = {"X": np.array([1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, np.nan], np.float32)}
session = ort.InferenceSession(model, providers=['CPUExecutionProvider'])
outputs = session.run(None, inputs)
actual = outputs[0]

expected = np.array([-1.0, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0, np.nan], np.float32)
wrong = ~np.isclose(actual, expected, rtol=0, atol=0, equal_nan=True)
print("expected:", expected, "got:", actual, sep="\n")
print(f"{np.sum(wrong)} of {np.size(wrong)} elements are wrong")
sys.exit(1 if wrong.any() else 0)
