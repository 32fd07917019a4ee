"""PyTorch's default ONNX exporter, `torch.onnx.export(dynamo=True)`. ONNX Runtime runs what it writes."""

from functools import partial

from . import torchscript_export

PACKAGES = ("torch", "onnxscript", "onnxruntime")

run = partial(torchscript_export.run, dynamo=True)

FAULTS = {
    name: torchscript_export.FAULTS[name]
    for name in ("avg-pool-divisor", "remainder-infinity", "log-sigmoid-range")
}
