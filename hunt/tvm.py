"""Apache TVM on the CPU, through its ONNX importer and with its default pipeline."""

from math import inf, nan

import numpy as np

from .fault import Graph

PACKAGES = ("apache-tvm", "onnx")


def run(fault):
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    machine = tvm.relax.VirtualMachine(tvm.compile(from_onnx(fault.model()), "llvm"), tvm.cpu())
    result = machine["main"](*map(tvm.runtime.tensor, fault.inputs().values()))
    return result.numpy() if hasattr(result, "numpy") else np.array(result)


FAULTS = {
    "layernorm-axis": Graph(
        "(float[2,2] x, float[2] s) => (float[2,2] y) { y = LayerNormalization<axis=0>(x, s) }",
        x=[1, 3, 1, 3], s=1, expected=[[-1, 1], [-1, 1]],
    ),
    "layernorm-mean": Graph(
        "(float[1,2] x, float[2] s) => (float[1,1] m) { y, m = LayerNormalization(x, s) }",
        x=[1, 3], s=1, expected=[[2]],
    ),
    "batchnorm-momentum": Graph(
        """(float[1,1] x, float[1] s, float[1] m) => (float[1] mean) {
            y, mean, variance = BatchNormalization<training_mode=1>(x, s, s, m, s) }""",
        x=10, s=1, m=0, expected=[1],
    ),
    "lrn-even-size": Graph(
        "(float[1,1,1,1] x) => (float[1,1,1,1] y) { y = LRN<size=2, alpha=2.0, beta=1.0>(x) }",
        x=1, expected=[[[[0.5]]]],
    ),
    "resize-channels": Graph(
        "(float[1,1,2] x) => (float[1,2,2] y) <float[3] scales = {1, 2, 1}> { y = Resize(x, , scales) }",
        x=[1, 2], expected=[[[1, 2], [1, 2]]],
    ),
    "resize-axes": Graph(
        """(float[1,1,1,2] x) => (float[1,1,1,4] y) <float[4] scales = {1, 1, 2, 1}> {
            y = Resize<axes=[0, 1, 3, 2]>(x, , scales) }""",
        x=[1, 2], expected=[[[[1, 1, 2, 2]]]],
    ),
    "resize-antialias": Graph(
        """(float[1,1,4] x) => (float[1,1,2] y) <int64[3] sizes = {1, 1, 2}> {
            y = Resize<mode="linear", antialias=1>(x, , , sizes) }""",
        x=[0, 8, 0, 0], expected=[[[3, 1]]],
    ),
    "resize-aspect-ratio": Graph(
        """(float[1,1,1,2] x) => (float[1,1,1,2] y) <int64[4] sizes = {1, 1, 1, 4}> {
            y = Resize<keep_aspect_ratio_policy="not_larger">(x, , , sizes) }""",
        x=[1, 2], expected=[[[[1, 2]]]],
    ),
    "convtranspose-output-shape": Graph(
        """(float[1,1,2] x, float[1,1,2] w) => (float[1,1,2] y) {
            y = ConvTranspose<strides=[2], output_shape=[2]>(x, w) }""",
        x=[1, 2], w=1, expected=[[[1, 2]]],
    ),
    "maxpool-same-lower": Graph(
        """(float[1,1,3] x) => (float[1,1,2] y) {
            y = MaxPool<kernel_shape=[2], strides=[2], auto_pad="SAME_LOWER">(x) }""",
        x=[1, 2, 3], expected=[[[1, 3]]],
    ),
    "avgpool-same-dilation": Graph(
        """(float[1,1,4] x) => (float[1,1,4] y) {
            y = AveragePool<kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER">(x) }""",
        x=[1, 2, 3, 4], expected=[[[2, 2, 3, 3]]],
    ),
    "lppool-last-window": Graph(
        """(float[1,1,3] x) => (float[1,1,2] y) {
            y = LpPool<kernel_shape=[2], strides=[2], ceil_mode=1, p=1>(x) }""",
        x=[1, 2, 3], expected=[[[3, 3]]],
    ),
    "maxunpool-pads": Graph(
        """(float[1,1,2,2] x, int64[1,1,2,2] i) => (float[1,1,3,3] y) {
            y = MaxUnpool<kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 0, 0]>(x, i) }""",
        x=[1, 2, 3, 4], i=[0, 1, 3, 4], expected=[[[[1, 2, 0], [3, 4, 0], [0, 0, 0]]]],
    ),
    "roialign-offset": Graph(
        """(float[1,1,1,4] x, float[1,4] box, int64[1] image) => (float[1,1,1,1] y) {
            y = RoiAlign<spatial_scale=0.5, sampling_ratio=1>(x, box, image) }""",
        x=[0, 4, 8, 12], box=[2, 0, 6, 2], image=0, expected=[[[[6]]]],
    ),
    "nms-limit-input": Graph(
        """(float[1,1,4] boxes, float[1,1,1] scores, int64[1] most) => (int64[N,3] y) {
            y = NonMaxSuppression(boxes, scores, most) }""",
        boxes=[0, 0, 1, 1], scores=1, most=1, expected=[[0, 0, 0]],
    ),
    "expand-shape-input": Graph(
        "(float[2] x, int64[1] shape) => (float[N] y) { y = Expand(x, shape) }",
        x=[1, 2], shape=1, expected=[1, 2],
    ),
    "equal-dynamic-shape": Graph(
        "(float[N] x) => (bool[1] y) <int64[1] one = {1}> { s = Shape(x)  y = Equal(s, one) }",
        x=0, expected=[True],
    ),
    "extent-times-vector": Graph(
        """(float[2] x) => (int64[1] y) <int64 first = {0}, int64[1] three = {3}> {
            s = Shape(x)  n = Gather(s, first)  y = Mul(n, three) }""",
        x=0, expected=[6],
    ),
    "sequence-insert-negative": Graph(
        """(float[1] a, float[1] b) => (float[2] y) <int64 place = {-1}> {
            s = SequenceConstruct(a)  t = SequenceInsert(s, b, place)  y = ConcatFromSequence<axis=0>(t) }""",
        a=1, b=2, expected=[2, 1],
    ),
    "split-to-sequence-size": Graph(
        """(float[4] x) => (float[3] y) <int64 size = {3}, int64 first = {0}> {
            s = SplitToSequence(x, size)  y = SequenceAt(s, first) }""",
        x=[1, 2, 3, 4], expected=[1, 2, 3],
    ),
    "reduce-no-axes": Graph(
        "(float[2] x) => (float[2] y) { y = ReduceSumSquare<noop_with_empty_axes=1>(x) }",
        x=[2, 3], expected=[4, 9],
    ),
    "isinf-sign": Graph(
        "(float[2] x) => (bool[2] y) { y = IsInf<detect_negative=0>(x) }",
        x=[-inf, inf], expected=[False, True],
    ),
    "space-to-depth-mode": Graph(
        '(float[1,2,2,2] x) => (float[1,8,1,1] y) { y = SpaceToDepth<blocksize=2, mode="CRD">(x) }',
        x=range(8), opset=28, expected=[[[[value]] for value in range(8)]],
    ),
    "threshold-infinity": Graph(
        "(float[1] x) => (float[1] y) { y = ThresholdedRelu(x) }", x=-inf, expected=[0]
    ),
    "logsumexp-infinity": Graph(
        "(float[2] x) => (float[1] y) { y = ReduceLogSumExp(x) }", x=[inf, 1], expected=[inf]
    ),
    "max-minus-infinity": Graph("(float[1] x) => (float[1] y) { y = Max(x, x) }", x=-inf, expected=[-inf]),
    "maxpool-nan": Graph(
        "(float[1,1,3] x) => (float[1,1,1] y) { y = MaxPool<kernel_shape=[3]>(x) }",
        x=[5, nan, 1], expected=[[[nan]]],
    ),
    "group-norm-large-mean": Graph(
        """(float[1,1,2] x, float[1] s, float[1] b) => (float[1,1,2] y) {
            y = GroupNormalization<num_groups=1>(x, s, b) }""",
        x=[10000, 10002], s=1, b=0, opset=21, expected=[[[-1, 1]]],
    ),
    "times-constant-zero": Graph(
        "(float[1] x) => (float[1] y) <float zero = {0}> { y = Mul(x, zero) }", x=inf, expected=[nan]
    ),
    "sum-in-half": Graph("(float16[4096] x) => (float16[1] y) { y = ReduceSum(x) }", x=1, expected=[4096]),
    "cast-float8-overflow": Graph(
        "(float[1] x) => (float[1] y) { q = Cast<to=17>(x)  y = Cast<to=1>(q) }", x=1000, expected=[448]
    ),
    "cast-e8m0-rounding": Graph(
        "(float[1] x) => (float[1] y) { q = Cast<to=24>(x)  y = Cast<to=1>(q) }", x=3, opset=24, expected=[4]
    ),
}  # fmt: skip
