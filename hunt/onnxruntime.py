"""ONNX Runtime's CPU provider, with its default settings."""

from math import inf, nan

from .fault import Graph

PACKAGES = ("onnxruntime", "onnx")


def run(fault):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    model = fault.model().SerializeToString()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return session.run(None, fault.inputs())[0]


FAULTS = {
    "transpose-matmul-vector": Graph(
        "(float[2,2] a, float[2] b) => (float[2] y) { t = Transpose(a)  y = MatMul(t, b) }",
        a=[1, 2, 3, 4], b=[1, 0], expected=[1, 2],
    ),
    "norm-fusion-keepdims": Graph(
        """(float[2,2] x, float[2] w) => (float[2,2] y) <float two = {2}, float eps = {1e-5}> {
            p = Pow(x, two)  m = ReduceMean<axes=[-1], keepdims=0>(p)  a = Add(m, eps)
            s = Sqrt(a)  d = Div(x, s)  y = Mul(d, w) }""",
        x=[1, 1, 1, 0], w=1, opset=17, expected=[[1, 1.414], [1, 0]],
    ),
    "norm-fusion-exponent": Graph(
        """(float[1,2] x, float[2] w) => (float[1,2] y) <float four = {4}, float eps = {1e-5}> {
            m = ReduceMean<axes=[-1]>(x)  c = Sub(x, m)  p = Pow(c, four)  v = ReduceMean<axes=[-1]>(p)
            a = Add(v, eps)  s = Sqrt(a)  d = Div(c, s)  t = Mul(d, w)  y = Add(t, w) }""",
        x=[1, 0], w=1, opset=17, expected=[[3, -1]],
    ),
    "qdq-matmul-axis": Graph(
        """(uint8[1,2] a, int8[2,2] b) => (float[1,2] y) <float s = {0.5}, float[2] rows = {1, 3}> {
            l = DequantizeLinear(a, s)  r = DequantizeLinear<axis=0>(b, rows)  y = MatMul(l, r) }""",
        a=1, b=1, expected=[[2, 2]],
    ),
    "qdq-conv-axis": Graph(
        """(float[1,2,1] x, int8[1,2,1] w) => (float[1,1,1] y)
            <float s = {0.5}, uint8 z = {0}, float[2] each = {1, 3}> {
            q = QuantizeLinear(x, s, z)  l = DequantizeLinear(q, s, z)  r = DequantizeLinear<axis=1>(w, each)
            c = Conv(l, r)  p = QuantizeLinear(c, s, z)  y = DequantizeLinear(p, s, z) }""",
        x=1, w=1, throws="QLinearConv", expected=[[[4]]],
    ),
    "double-qdq": Graph(
        """(float[1] x) => (float[1] y)
            <float s = {0.015625}, uint8 z = {20}, float t = {0.5}, uint8 u = {128}> {
            a = QuantizeLinear(x, s, z)  b = DequantizeLinear(a, s, z)
            c = QuantizeLinear(b, t, u)  y = DequantizeLinear(c, t, u) }""",
        x=-1, expected=[-0.5],
    ),
    "u8s8-saturation": Graph(
        "(uint8[1,2] a, int8[2,1] b) => (int32[1,1] y) { y = MatMulInteger(a, b) }",
        a=200, b=100, expected=[[40000]],
    ),
    "conv-same-stride": Graph(
        """(float[1,1,4] x, float[1,1,1] w) => (float[1,1,1] y) {
            y = Conv<strides=[4], auto_pad="SAME_UPPER">(x, w) }""",
        x=[1, 2, 3, 4], w=1, expected=[[[1]]],
    ),
    "pool-same-dilation": Graph(
        """(float[1,1,4] x) => (float[1,1,N] y) {
            y = MaxPool<kernel_shape=[3], dilations=[2], auto_pad="SAME_UPPER">(x) }""",
        x=[1, 2, 3, 4], expected=[[[3, 4, 3, 4]]],
    ),
    "maxpool-minus-infinity": Graph(
        "(float[1,1,1] x) => (float[1,1,1] y) { y = MaxPool<kernel_shape=[1]>(x) }",
        x=-inf, expected=[[[-inf]]],
    ),
    "resize-crop-same-extent": Graph(
        """(float[1,3] x) => (float[2,3] y) <float[4] roi = {0, 0, 1, 0.5}, int64[2] sizes = {2, 3}> {
            y = Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize">(x, roi, , sizes)
        }""",
        x=[0, 2, 4], expected=[[0, 1, 2], [0, 1, 2]],
    ),
    "resize-negative-axes": Graph(
        """(float[1,2] x) => (float[1,N] y) <int64[1] sizes = {4}> {
            y = Resize<axes=[-1], keep_aspect_ratio_policy="not_larger">(x, , , sizes) }""",
        x=[1, 2], expected=[[1, 1, 2, 2]],
    ),
    "resize-antialias-int8": Graph(
        """(int8[1,4] x) => (int8[1,2] y) <int64[2] sizes = {1, 2}> {
            y = Resize<mode="linear", antialias=1>(x, , , sizes) }""",
        x=-8, expected=[[-8, -8]],
    ),
    "lrn-running-sum": Graph(
        "(float[1,2,1,1] x) => (float[1,2,1,1] y) { y = LRN<size=1>(x) }",
        x=[nan, 1], expected=[[[[nan]], [[1]]]],
    ),
    "reduce-int64": Graph(
        "(int64[2] x) => (int64[1] y) { y = ReduceSum(x) }", x=[2**53, 1], expected=[2**53 + 1]
    ),
    "pow-int64": Graph(
        "(int64[1] a, int64[1] b) => (int64[1] y) { y = Pow(a, b) }", a=3, b=35, expected=[3**35]
    ),
    "cast-int4-tie": Graph(
        "(float[1] x) => (float[1] y) { q = Cast<to=22>(x)  y = Cast<to=1>(q) }",
        x=0.5, opset=21, expected=[0],
    ),
    "dft-float64": Graph(
        "(double[1,3,1] x) => (double[1,3,2] y) { y = DFT<inverse=1>(x) }",
        x=1, rtol=1e-10, expected=[[[1, 0], [0, 0], [0, 0]]],
    ),
    "shrink-float64": Graph(
        "(double[1] x) => (double[1] y) { y = Shrink(x) }", x=1.8, rtol=1e-12, expected=[1.8]
    ),
    "nbits-scales-at-run-time": Graph(
        """(float[1,1] a, float[1,1] s) => (float[1,1] y) <uint8[1,1,8] b = {1, 0, 0, 0, 0, 0, 0, 0}> {
            y = com.microsoft.MatMulNBits<K=1, N=1, block_size=16, accuracy_level=4>(a, b, s) }""",
        a=1, s=1, expected=[[-7]],
    ),
    "nbits-group-index": Graph(
        """(float[1,16] a, uint8[1,1,8] b, float[1,1] s, uint8[1,1] z, int32[16] groups) => (float[1,1] y) {
            y = com.microsoft.MatMulNBits<K=16, N=1, block_size=16>(a, b, s, z, groups) }""",
        a=1, b=0x99, s=1, z=1, groups=0, expected=[[128]],
    ),
    "qmoe-always-normalises": Graph(
        """(float[1,4] x, float[1,2] logits, uint8[2,4,4] w, float[2,4] s) => (float[1,4] y) {
            y = com.microsoft.QMoE<k=1, expert_weight_bits=8, normalize_routing_weights=0>
                (x, logits, w, s, "", w, s) }""",
        x=1, logits=[1, 0], w=129, s=1, expected=[[11.697] * 4],
    ),
    "qlinear-softmax-scale": Graph(
        """(uint8[1] x) => (uint8[1] y) <float s = {1}, uint8 z = {0}, float step = {0.007}> {
            y = com.microsoft.QLinearSoftmax<opset=13>(x, s, z, step, z) }""",
        x=1, expected=[143],
    ),
}  # fmt: skip
