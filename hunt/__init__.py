"""A repro for each fault in docs/hunt.md. They need no opvet.

Each runtime has one module: its `FAULTS` by name, a function `run` that gives a fault's result, and the
`PACKAGES` that this needs beside NumPy.
"""

from importlib import import_module

import numpy as np

RUNTIMES = (
    "onnxruntime",
    "openvino",
    "tinygrad",
    "pytorch",
    "cuda",
    "inductor",
    "executorch",
    "xnnpack",
    "tvm",
    "iree",
    "litert",
    "mnn",
    "torchscript_export",
    "dynamo_export",
    "liger",
)


def result_of(runtime, name):
    """What the runtime gives for a fault's case. It takes names, so that a child process can be asked."""
    module = import_module(f"hunt.{runtime}")
    return np.asarray(module.run(module.FAULTS[name]))
