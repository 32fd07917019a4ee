"""A check for Polygraphy's reducer: exits with 1 if ONNX Runtime's optimisers change a model's results.

It is the cheapest that we could write, and takes knowing that an optimiser is at fault, and a tolerance.
"""

import sys

import numpy as np
import onnxruntime as ort

results = []
for level in (ort.GraphOptimizationLevel.ORT_DISABLE_ALL, ort.GraphOptimizationLevel.ORT_ENABLE_ALL):
    options = ort.SessionOptions()
    options.graph_optimization_level = level
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(sys.argv[1], options)
    random = np.random.default_rng(0)
    results.append(
        session.run(None, {each.name: random.random(each.shape, np.float32) for each in session.get_inputs()})
    )
sys.exit(not all(np.allclose(a, b, 1e-3, 1e-3) for a, b in zip(*results, strict=True)))
