"""tinygrad's ONNX runner, on its default device."""

import tempfile
from math import nan
from pathlib import Path

from .fault import Graph

PACKAGES = ("tinygrad", "onnx")


def run(fault):
    from tinygrad.nn.onnx import OnnxRunner

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(fault.model().SerializeToString())
        return OnnxRunner(path)(fault.inputs())["y"].numpy()


FAULTS = {
    "compare-nan": Graph(
        "(float[1] a, float[1] b) => (bool[1] y) { y = GreaterOrEqual(a, b) }", a=1, b=nan, expected=[False]
    ),
    "logsumexp-range": Graph(
        "(float[1] x) => (float[1] y) { y = ReduceLogSumExp(x) }", x=100, expected=[100]
    ),
    "maxpool-indices": Graph(
        "(float[2,1,1,1] x) => (int64[2,1,1,1] y) { v, y = MaxPool<kernel_shape=[1,1]>(x) }",
        x=1, expected=[[[[0]]], [[[1]]]],
    ),
    "convinteger-zero-points": Graph(
        """(uint8[1,1,2] x, uint8[2,1,2] w, uint8 zero, uint8[2] filters) => (int32[1,2,1] y) {
            y = ConvInteger(x, w, zero, filters) }""",
        x=1, w=3, zero=0, filters=[0, 2], expected=[[[6], [2]]],
    ),
    "quantize-last-block": Graph(
        "(float[4] x, float[2] s) => (uint8[4] y) { y = QuantizeLinear<axis=0, block_size=3>(x, s) }",
        x=4, s=[1, 2], opset=21, throws="broadcast", expected=[4, 4, 4, 2],
    ),
}  # fmt: skip
