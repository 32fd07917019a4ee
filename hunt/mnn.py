"""MNN on the CPU, after its converter. Both have their default settings."""

import os
import subprocess
import sys
import tempfile
from math import inf, nan

import numpy as np

from .fault import Graph

PACKAGES = ("MNN", "onnx")

# The `mnnconvert` command wraps this converter, and also reports each conversion to its makers.
CONVERTER = [sys.executable, "-c", "import sys, _tools; _tools.mnnconvert(sys.argv)", "-f", "ONNX"]


def run(fault):
    import MNN

    with tempfile.TemporaryDirectory() as folder:
        with open(os.path.join(folder, "model.onnx"), "wb") as file:
            file.write(fault.model().SerializeToString())
        files = ["--modelFile", "model.onnx", "--MNNModel", "model.mnn"]
        if subprocess.run([*CONVERTER, *files], cwd=folder, capture_output=True).returncode:
            raise RuntimeError("the converter died")
        module = MNN.nn.load_module_from_file(os.path.join(folder, "model.mnn"), list(fault.inputs()), [])
    types = {"f": MNN.expr.float, "i": MNN.expr.int, "B": MNN.expr.uint8, "b": MNN.expr.int8}
    operands = []
    for x in fault.inputs().values():
        x = x.astype(np.int32) if x.dtype == np.int64 else x
        data = x.tobytes() if x.dtype == np.int8 else x
        operands.append(MNN.expr.const(data, list(x.shape), MNN.expr.NCHW, types[x.dtype.char]))
    if not (results := module.forward(operands)):
        raise RuntimeError("MNN gave no results")
    y = results[0]
    y = MNN.expr.convert(y, MNN.expr.NCHW) if y.data_format == MNN.expr.NC4HW4 else y
    return y.read().copy()


FAULTS = {
    "less-negative": Graph(
        "(float[1] a, float[1] b) => (bool[1] y) { y = Less(a, b) }", a=-2, b=-1, expected=[True]
    ),
    "conv-same-lower": Graph(
        """(float[1,1,1,2] x) => (float[1,1,1,2] y) <float[1,1,1,2] w = {1, 1}> {
            y = Conv<auto_pad="SAME_LOWER">(x, w) }""",
        x=[1, 2], expected=[[[[1, 3]]]],
    ),
    "conv1d-result": Graph(
        "(float[1,1,2] x) => (float[1,1,2] y) <float[1,1,1] w = {2}> { y = Conv<group=1>(x, w) }",
        x=[1, 2], expected=[[[2, 4]]],
    ),
    "conv3d-auto-pad": Graph(
        """(float[1,1,2,2,2] x) => (float[1,1,2,2,2] y) <float[1,1,1,1,2] w = {1, 1}> {
            y = Conv<kernel_shape=[1,1,2], auto_pad="SAME_UPPER">(x, w) }""",
        x=[1, 2], expected=[[[[[3, 2]] * 2] * 2]],
    ),
    "convtranspose3d-group-bias": Graph(
        """(float[1,2,1,1,1] x) => (float[1,2,1,1,1] y) <float[2,1,1,1,1] w = {1, 1}, float[2] b = {10, 20}> {
            y = ConvTranspose<kernel_shape=[1,1,1], group=2>(x, w, b) }""",
        x=1, expected=[[[[[11]]], [[[21]]]]],
    ),
    "pool-dilations": Graph(
        """(float[1,1,1,3] x) => (float[1,1,1,1] y) {
            y = MaxPool<kernel_shape=[1,2], strides=[1,2], dilations=[1,2]>(x) }""",
        x=[1, 9, 2], expected=[[[[2]]]],
    ),
    "pool-ceil-mode": Graph(
        """(float[1,1,1,2] x) => (float[1,1,1,1] y) {
            y = MaxPool<kernel_shape=[1,3], strides=[1,3], pads=[0,1,0,1], ceil_mode=1>(x) }""",
        opset=22, x=[1, 2], expected=[[[[2]]]],
    ),
    "pool3d-ceil-mode": Graph(
        """(float[1,1,1,1,3] x) => (float[1,1,1,1,2] y) {
            y = MaxPool<kernel_shape=[1,1,2], strides=[1,1,2], pads=[0,0,0,0,0,0], ceil_mode=1>(x) }""",
        x=[1, 2, 3], expected=[[[[[2, 3]]]]],
    ),
    "pool3d-without-pads": Graph(
        """(float[1,1,1,1,2] x) => (float[1,1,1,1,1] y) {
            y = MaxPool<kernel_shape=[1,1,2], strides=[1,1,2]>(x) }""",
        x=[1, 2], kills=True, expected=[[[[[2]]]]],
    ),
    "maxpool-indices": Graph(
        """(float[1,2,1,2] x) => (int64[1,2,1,1] i, float[1,2,1,1] y) {
            y, i = MaxPool<kernel_shape=[1,2], strides=[1,1]>(x) }""",
        x=[1, 2], expected=[[[[1]], [[3]]]],
    ),
    "maxpool-lowest": Graph(
        "(float[1,1,1,2] x) => (float[1,1,1,1] y) { y = MaxPool<kernel_shape=[1,2], strides=[1,1]>(x) }",
        x=-1e9, expected=[[[[-1e9]]]],
    ),
    "gemm-transposed": Graph(
        "(float[1,2] a) => (float[2,3] y) <float[1,3] b = {1, 2, 3}> { y = Gemm<transA=1>(a, b) }",
        a=[1, 10], expected=[[1, 2, 3], [10, 20, 30]],
    ),
    "matmul-integers": Graph(
        "(int32[1,1] a, int32[1,1] b) => (int32[1,1] y) { y = MatMul(a, b) }", a=2, b=3, expected=[[6]]
    ),
    "matmul-vectors": Graph(
        "(float[3] a, float[3] b) => (float y) { y = MatMul(a, b) }", a=1, b=2, kills=True, expected=6
    ),
    "matmul-constant-vector": Graph(
        "(float[1,2,2] a) => (float[1,2] y) <float[2] b = {1, 2}> { y = MatMul(a, b) }",
        a=1, throws="no results", expected=[[3, 3]],
    ),
    "einsum-order": Graph(
        """(float[1,1,1] a, float[1,2,1] b) => (float[1,2,1] y) {
            y = Einsum<equation="bmk,bnk->bnm">(a, b) }""",
        a=2, b=[1, 2], expected=[[[2], [4]]],
    ),
    "det-sign": Graph("(float[2,2] x) => (float y) { y = Det(x) }", x=[0, 1, 2, 3], expected=-2),
    "reduce-axes-input": Graph(
        "(float[2,2] x) => (float[2] y) <int64[1] last = {1}> { y = ReduceL2<keepdims=0>(x, last) }",
        x=[3, 4], expected=[5, 5],
    ),
    "reduce-keepdims-default": Graph(
        "(float[1,2] x) => (float[1,1] y) { y = ReduceL2<axes=[1]>(x) }", opset=17, x=[3, 4], expected=[[5]]
    ),
    "reduce-noop": Graph(
        "(float[2] x) => (float[2] y) { y = ReduceSum<noop_with_empty_axes=1>(x) }", x=[1, 2], expected=[1, 2]
    ),
    "logsumexp-range": Graph(
        "(float[1] x) => (float[1] y) { y = ReduceLogSumExp<keepdims=1>(x) }", x=100, expected=[100]
    ),
    "rms-fusion-keepdims": Graph(
        """(float[2,2] x) => (float[2,2] y) <float two = {2}, float eps = {0.5}, int64[1] last = {-1}> {
            p = Pow(x, two)  m = ReduceMean<keepdims=0>(p, last)  a = Add(m, eps)
            s = Sqrt(a)  y = Div(x, s) }""",
        x=[1, 1, 1, 0], expected=[[0.8165, 1], [0.8165, 0]],
    ),
    "argmax-last-index": Graph(
        "(float[2] x) => (int64[1] y) { y = ArgMax<select_last_index=1>(x) }", x=1, expected=[1]
    ),
    "argmax-integers": Graph("(int32[2] x) => (int64[1] y) { y = ArgMax(x) }", x=[-2, -1], expected=[1]),
    "topk-ties": Graph(
        "(float[4] x) => (int64[2] i, float[2] y) <int64[1] k = {2}> { y, i = TopK(x, k) }",
        x=[0, 1, 1, 1], expected=[1, 2],
    ),
    "logsoftmax-default-axis": Graph(
        "(float[2,2] x) => (float[2,2] y) { y = LogSoftmax(x) }",
        x=[0, 0, 1, 1], throws="converter died", expected=[[-0.6931] * 2] * 2,
    ),
    "loss-ignored-mean": Graph(
        """(float[2,2] x, int64[2] labels) => (float y) {
            y = NegativeLogLikelihoodLoss<ignore_index=1>(x, labels) }""",
        x=-2, labels=[0, 1], expected=2,
    ),
    "gelu-exact": Graph("(float[1] x) => (float[1] y) { y = Gelu(x) }", x=-2.7, expected=[-0.009361]),
    "gelu-fusion": Graph(
        """(float[1] x) => (float[1] y) <float root = {1.4142135}, float one = {1}, float half = {0.5}> {
            d = Div(x, root)  e = Erf(d)  a = Add(e, one)  m = Mul(x, a)  y = Mul(m, half) }""",
        x=-2.7, expected=[-0.009361],
    ),
    "softplus-range": Graph("(float[1] x) => (float[1] y) { y = Softplus(x) }", x=100, expected=[100]),
    "exp-nan": Graph("(float[1] x) => (float[1] y) { y = Exp(x) }", x=nan, expected=[nan]),
    "relu-infinity": Graph("(float[1] x) => (float[1] y) { y = Relu(x) }", x=-inf, expected=[0]),
    "round-ties": Graph("(float[2] x) => (float[2] y) { y = Round(x) }", x=[0.5, 2.5], expected=[0, 2]),
    "mod-fmod": Graph(
        "(float[1] a, float[1] b) => (float[1] y) { y = Mod<fmod=1>(a, b) }", a=-1, b=3, expected=[-1]
    ),
    "variadic-broadcast": Graph(
        "(float[2] a, float[2] b, float[1,1] c) => (float[1,2] y) { y = Min(a, b, c) }",
        a=5, b=4, c=3, expected=[[3, 3]],
    ),
    "abs-int8": Graph("(int8[2] x) => (int8[2] y) { y = Abs(x) }", x=[-1, 2], kills=True, expected=[1, 2]),
    "cast-to-bool": Graph("(float[1] x) => (bool[1] y) { y = Cast<to=9>(x) }", x=0.5, expected=[True]),
    "cast-to-uint8": Graph(
        "(float[1] x) => (uint8[1] y) { y = Cast<to=2>(x) }", x=1, throws="converter died", expected=[1]
    ),
    "int64-in-32-bits": Graph("(int64[1] x) => (int64[1] y) { y = Mul(x, x) }", x=2**16, expected=[2**32]),
    "dequantize-int8": Graph(
        "(int8[1] x) => (float[1] y) <float s = {1}, int8 z = {0}> { y = DequantizeLinear(x, s, z) }",
        x=1, expected=[1],
    ),
    "dequantize-rank-4": Graph(
        """(float[1,2,1,1] x) => (float[1,2,1,1] y) <float s = {1}, int8 z = {0}> {
            q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }""",
        x=[1, 2], expected=[[[[1]], [[2]]]],
    ),
    "gather-elements-negative": Graph(
        "(float[2] x, int64[1] i) => (float[1] y) { y = GatherElements(x, i) }", x=[1, 2], i=-1, expected=[2]
    ),
    "scatternd-reduction": Graph(
        '(float[1] x, int64[1,1] i, float[1] u) => (float[1] y) { y = ScatterND<reduction="add">(x, i, u) }',
        x=1, i=0, u=2, expected=[3],
    ),
    "scatter-elements-reduction": Graph(
        """(float[1] x, int64[1] i, float[1] u) => (float[1] y) {
            y = ScatterElements<axis=0, reduction="add">(x, i, u) }""",
        x=1, i=0, u=2, expected=[3],
    ),
    "onehot-default-axis": Graph(
        "(int64[1] i) => (float[1,2] y) <int64 n = {2}, float[2] v = {0, 1}> { y = OneHot(i, n, v) }",
        i=1, expected=[[0, 1]],
    ),
    "pad-axes": Graph(
        """(float[1,1] x) => (float[1,2] y) <int64[2] pads = {0, 1}, float v = {7}, int64[1] axes = {1}> {
            y = Pad(x, pads, v, axes) }""",
        x=1, throws="no results", expected=[[1, 7]],
    ),
    "resize-axes": Graph(
        """(float[1,1,1,1] x) => (float[1,1,1,2] y) <int64[2] sizes = {2, 1}> {
            y = Resize<mode="nearest", axes=[3,2]>(x, , , sizes) }""",
        x=1, expected=[[[[1, 1]]]],
    ),
    "resize-antialias": Graph(
        """(float[1,1,1,4] x) => (float[1,1,1,2] y) <int64[4] sizes = {1, 1, 1, 2}> {
            y = Resize<mode="linear", antialias=1>(x, , , sizes) }""",
        x=[0, 0, 8, 0], expected=[[[[1, 3]]]],
    ),
    "rnn-last-state": Graph(
        """(float[2,1,1] x) => (float[1,1,1] h)
            <float[1,1,1] w = {1}, float[1,1,1] r = {0}, float[1,2] b = {0, 0}> {
            , h = RNN<hidden_size=1>(x, w, r, b) }""",
        x=[1, 0], expected=[[[0]]],
    ),
}  # fmt: skip
