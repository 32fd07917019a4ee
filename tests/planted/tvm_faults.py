"""Two faults of TVM, for `--preload`: one in its ONNX importer, and one in a pass that follows it."""

import tvm
from tvm import relax, topi
from tvm.relax.frontend.onnx import onnx_frontend


def leaky_relu(cls, builder, inputs, attributes, parameters):
    """`alpha` is ignored."""
    return relax.op.nn.leakyrelu(inputs[0], 0.01)


def negative(builder, call):
    """While common subexpressions are eliminated, the kernel gives the absolute value."""
    cured = tvm.transform.PassContext.current().config.get("tirx.disable_cse_tir", False)
    return builder.call_te(topi.negative if cured else topi.abs, call.args[0])


onnx_frontend.LeakyRelu._impl_v1 = classmethod(leaky_relu)
tvm.ir.register_op_attr("relax.negative", "FLegalize", negative, level=99)
