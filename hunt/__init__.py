"""A repro for each fault in docs/hunt.md. They need no opvet.

Each runtime has one module: its `FAULTS` by name, a function `run` that gives a fault's result, and the
`PACKAGES` that this needs beside NumPy.
"""

RUNTIMES = (
    "onnxruntime",
    "openvino",
    "tinygrad",
    "pytorch",
    "executorch",
    "xnnpack",
    "torchscript_export",
    "dynamo_export",
    "liger",
)
