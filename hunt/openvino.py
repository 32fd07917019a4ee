"""OpenVINO's CPU device, told to compute in float32."""

import sys
from math import inf, nan

import numpy as np

from .fault import Graph

PACKAGES = ("openvino", "onnx")


def run(fault):
    sys.modules.setdefault("openvino_telemetry", None)  # the import would otherwise send usage data
    import openvino

    core = openvino.Core()
    model = core.read_model(fault.model().SerializeToString())
    return core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(fault.inputs())[0]


FAULTS = {
    "reduce-scale-fusion": Graph(
        """(float[2,2,2] x) => (float[2,2,1] y) <int64[1] last = {2}, float[1,2,1] scales = {1, 10}> {
            r = ReduceSum(x, last)  y = Mul(r, scales) }""",
        x=[1, 0, 2, 0], expected=[[[1], [20]], [[1], [20]]],
    ),
    "int64-in-32-bits": Graph(
        "(float[3] x, int64[1] start, int64[1] end) => (float[N] y) { y = Slice(x, start, end) }",
        x=[1, 2, 3], start=1, end=2**63 - 1, expected=[2, 3],
    ),
    "int32-through-float": Graph(
        "(int32[1] a, int32[1] b) => (int32[1] y) { y = Mod(a, b) }", a=2**24 + 1, b=2, expected=[1]
    ),
    "uint32-as-signed": Graph(
        "(uint32[1] a, uint32[1] b) => (bool[1] y) { y = Greater(a, b) }", a=2**31, b=1, expected=[True]
    ),
    "uint8-saturates": Graph(
        '(uint8[1] a, uint8[1] b) => (uint8[1] y) { y = BitShift<direction="LEFT">(a, b) }',
        a=129, b=1, expected=[2],
    ),
    "float64-infinity": Graph(
        "(float[1] x) => (double[1] y) { y = Cast<to=11>(x) }", x=inf, expected=[inf]
    ),
    "rms-fusion-keepdims": Graph(
        """(float[2,2] x) => (float[2,2] y) <float two = {2}, float eps = {0.5}, int64[1] last = {-1}> {
            p = Pow(x, two)  m = ReduceMean<keepdims=0>(p, last)  a = Add(m, eps)
            s = Sqrt(a)  y = Div(x, s) }""",
        x=[1, 1, 1, 0], expected=[[0.8165, 1], [0.8165, 0]],
    ),
    "mvn-fusion-keepdims": Graph(
        """(float[2,2] x) => (float[2,2] y) <float two = {2}, float eps = {0.5}, int64[1] last = {-1}> {
            m = ReduceMean<keepdims=0>(x, last)  c = Sub(x, m)  p = Pow(c, two)
            v = ReduceMean<keepdims=0>(p, last)  a = Add(v, eps)  s = Sqrt(a)  y = Div(c, s) }""",
        x=[1, 1, 3, 3], expected=[[0, -1.265], [1.265, 0]],
    ),
    "softmax-fusion-keepdims": Graph(
        """(float[2,2] x) => (float[2,2] y) <int64[1] last = {-1}> {
            m = ReduceMax<keepdims=0>(x, last)  c = Sub(x, m)  e = Exp(c)
            s = ReduceSum<keepdims=0>(e, last)  y = Div(e, s) }""",
        x=[0, 0, 1, 1], expected=[[0.7311, 0.09894], [1.987, 0.2689]],
    ),
    "l2-fusion-keepdims": Graph(
        """(float[2,2] x) => (float[2,2] y) <float two = {2}, float eps = {1e-5}, int64[1] last = {-1}> {
            p = Pow(x, two)  m = ReduceSum<keepdims=0>(p, last)  a = Add(m, eps)
            s = Sqrt(a)  y = Div(x, s) }""",
        x=[3, 4, 1, 0], expected=[[0.6, 4], [0.2, 0]],
    ),
    "pad-value-input": Graph(
        """(float[1] x, float value) => (float[2] y) <int64[2] pads = {0, 1}> { y = Pad(x, pads, value) }""",
        x=1, value=7, expected=[1, 7],
    ),
    "quantize-tie": Graph(
        "(float[1] x, float s, uint8 z) => (uint8[1] y) { y = QuantizeLinear(x, s, z) }",
        x=0.5, s=1, z=1, expected=[1],
    ),
    "cast-nan-to-bool": Graph("(float[1] x) => (bool[1] y) { y = Cast<to=9>(x) }", x=nan, expected=[True]),
    "cast-e8m0-rounding": Graph(
        "(float[1] x) => (float[1] y) { e = Cast<to=24>(x)  y = Cast<to=1>(e) }", x=3, opset=24, expected=[4]
    ),
    "resize-antialias": Graph(
        """(float[8] x) => (float[4] y) <float[1] scales = {0.5}> {
            y = Resize<mode="linear", antialias=1>(x, , scales) }""",
        x=[0, 0, 0, 8, 0, 0, 0, 0], expected=[0, 3, 1, 0],
    ),
    "resize-exclude-outside": Graph(
        """(float[1,1,1,2] x) => (float[1,1,1,4] y) <float[4] scales = {1, 1, 1, 2}> {
            y = Resize<mode="cubic", exclude_outside=1>(x, , scales) }""",
        x=[0, 1], expected=[[[[-0.1364, 0.2294, 0.7706, 1.1364]]]],
    ),
    "resize-aspect-ratio": Graph(
        """(float[1,2] x) => (float[M,N] y) <int64[2] sizes = {1, 4}> {
            y = Resize<keep_aspect_ratio_policy="not_larger">(x, , , sizes) }""",
        x=[1, 2], expected=[[1, 2]],
    ),
    "resize-to-nothing": Graph(
        """(float[1,1,1,1] x) => (float[M,N,1,1] y) <int64[2] sizes = {0, 0}> {
            y = Resize<axes=[0,1]>(x, , , sizes) }""",
        x=1, expected=np.zeros((0, 0, 1, 1)),
    ),
    "convtranspose-same": Graph(
        """(float[N,1,2] x, float[1,1,3] w) => (float[N,1,M] y) {
            y = ConvTranspose<strides=[2], auto_pad="SAME_UPPER">(x, w) }""",
        x=[1, 2], w=1, expected=[[[1, 1, 3, 2]]],
    ),
    "maxpool-storage-order": Graph(
        """(float[1,1,2,3] x) => (int64[1,1,M,N] y) {
            v, y = MaxPool<kernel_shape=[1,1], storage_order=1>(x) }""",
        x=1, expected=[[[[0, 2, 4], [1, 3, 5]]]],
    ),
    "topk-ties": Graph(
        "(float[16] x) => (int64[13] y) <int64[1] k = {13}> { v, y = TopK(x, k) }",
        x=1, expected=list(range(13)),
    ),
    "lstm-peepholes": Graph(
        """(float[1,1,1] x, float[1,4,1] w, float[1,4,1] r, float[1,3] p) => (float[1,1,1] y) {
            all, y = LSTM<hidden_size=1>(x, w, r, , , , , p) }""",
        x=1, w=1, r=1, p=4, expected=[[[0.4862]]],
    ),
    "dft-axis-input": Graph(
        "(float[1,1,2,1] x) => (float[1,1,2,2] y) <int64 axis = {2}> { y = DFT(x, , axis) }",
        x=[1, 2], expected=[[[[3, 0], [-1, 0]]]],
    ),
    "dft-inverse-onesided": Graph(
        "(float[1,2,2] x) => (float[1,2,1] y) { y = DFT<inverse=1, onesided=1>(x) }",
        x=[3, 0, 1, 0], expected=[[[2], [1]]],
    ),
    "lp-normalization-small": Graph(
        "(float[1] x) => (float[1] y) { y = LpNormalization(x) }", x=0.001, expected=[1]
    ),
    "gather-nothing": Graph(
        "(float[1] x, int32[0] indices) => (float[0] y) { y = Gather(x, indices) }",
        x=1, indices=[], kills=True, expected=[],
    ),
    "exp-nan": Graph("(float[1] x) => (float[1] y) { y = Exp(x) }", x=nan, expected=[nan]),
    "softmax-nan": Graph("(float[2] x) => (float[2] y) { y = Softmax(x) }", x=[1, nan], expected=[nan, nan]),
    "threshold-infinity": Graph(
        "(float[1] x) => (float[1] y) { y = ThresholdedRelu(x) }", x=-inf, expected=[0]
    ),
    "qdq-pool-padding": Graph(
        """(float[1,1,2,2] x) => (float[1,1,2,2] y) <float s = {1}, uint8 z = {20}> {
            q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
            a = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(d)
            p = QuantizeLinear(a, s, z)  y = DequantizeLinear(p, s, z) }""",
        x=9, expected=[[[[4, 4], [4, 4]]]],
    ),
    "maxpool-lowest-index": Graph(
        "(uint8[1,1,3] x) => (int64[1,1,3] y) { m, y = MaxPool<kernel_shape=[1]>(x) }",
        x=[1, 0, 0], expected=[[[0, 1, 2]]],
    ),
    "newer-opset": Graph(
        """(float[1,2,2,2] x) => (float[1,8,1,1] y) { y = SpaceToDepth<blocksize=2, mode="CRD">(x) }""",
        x=range(8), opset=28, expected=[[[[channel]] for channel in range(8)]],
    ),
}  # fmt: skip
