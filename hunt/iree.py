"""IREE on the CPU, through its ONNX importer and with the compiler's default flags."""

from math import nan

from .fault import Graph

PACKAGES = ("iree-base-compiler", "iree-base-runtime", "onnx")
FLAGS = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--mlir-disable-threading",
)


def run(fault):
    """The result of the second of two calls on the same arrays, so that a changed input shows."""
    import iree.compiler
    import iree.runtime
    import onnx
    from iree.compiler.extras import onnx_importer

    imported = onnx_importer.ModelInfo(onnx.shape_inference.infer_shapes(fault.model(), data_prop=True))
    module = imported.create_module().operation
    onnx_importer.NodeImporter.define_function(imported.main_graph, module).import_all()
    binary = iree.compiler.compile_str(module.get_asm(), extra_args=list(FLAGS))
    function = iree.runtime.load_vm_flatbuffer(binary, driver="local-sync")["g"]
    device = iree.runtime.get_device("local-sync")
    operands = [iree.runtime.asdevicearray(device, array) for array in fault.inputs().values()]
    function(*operands)
    return function(*operands).to_host().copy()


FAULTS = {
    "pow-negative-base": Graph(
        "(float[1] a, float[1] b) => (float[1] y) { y = Pow(a, b) }", a=-2, b=3, expected=[-8]
    ),
    "pow-int64": Graph(
        "(int64[1] a, int64[1] b) => (int64[1] y) { y = Pow(a, b) }", a=3, b=35, expected=[3**35]
    ),
    "scatter-writes-input": Graph(
        """(float[2] x, int64[1] i, float[1] u) => (float[2] y) {
            y = ScatterElements<reduction="add">(x, i, u) }""",
        x=0, i=1, u=5, expected=[0, 5],
    ),
    "float64-input": Graph("(double[1] x) => (float[1] y) { y = Cast<to=1>(x) }", x=1, expected=[1]),
    "broadcast-dynamic": Graph(
        "(float[N] a, float[2] b) => (float[2] y) { y = Add(a, b) }",
        a=1, b=[1, 2], throws="shape dimension 0 mismatch", expected=[2, 3],
    ),
    "fmod-large-quotient": Graph(
        "(float[1] a, float[1] b) => (float[1] y) { y = Mod<fmod=1>(a, b) }", a=1e10, b=3, expected=[1]
    ),
    "asinh-negative": Graph("(float[1] x) => (float[1] y) { y = Asinh(x) }", x=-1e4, expected=[-9.9035]),
    "sinh-overflow": Graph("(float[1] x) => (float[1] y) { y = Sinh(x) }", x=89, expected=[2.2448e38]),
    "equal-to-itself": Graph("(float[1] x) => (bool[1] y) { y = Equal(x, x) }", x=nan, expected=[False]),
    "lppool-last-window": Graph(
        """(float[1,1,3] x) => (float[1,1,2] y) {
            y = LpPool<kernel_shape=[2], strides=[2], ceil_mode=1, p=1>(x) }""",
        x=[1, 2, 3], expected=[[[3, 3]]],
    ),
    "space-to-depth-mode": Graph(
        '(float[1,2,2,2] x) => (float[1,8,1,1] y) { y = SpaceToDepth<blocksize=2, mode="CRD">(x) }',
        x=range(8), opset=28, expected=[[[[value]] for value in range(8)]],
    ),
    "sum-in-half": Graph("(float16[4096] x) => (float16[1] y) { y = ReduceSum(x) }", x=1, expected=[4096]),
    "quantize-float8-overflow": Graph(
        """(float[1] x) => (float[1] y) <float s = {1}> {
            q = QuantizeLinear<output_dtype=17>(x, s)  y = Cast<to=1>(q) }""",
        x=1000, opset=21, expected=[448],
    ),
    "maxpool-indices": Graph(
        "(float[1,2,1,1] x) => (int64[1,2,1,1] i) { y, i = MaxPool<kernel_shape=[1, 1]>(x) }",
        x=1, expected=[[[[0]], [[1]]]],
    ),
    "det-zero-pivot": Graph("(float[2,2] x) => (float y) { y = Det(x) }", x=[0, 1, 1, 1], expected=-1),
}  # fmt: skip
