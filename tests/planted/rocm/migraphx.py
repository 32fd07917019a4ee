"""A stand-in for the module `migraphx`, for `--preload`. ONNX Runtime does the computing.

It has the calls that opvet's adapter makes, with the real binding's signatures and habits: no rank 0, errors
as RuntimeError, inputs only with their parameters' strides, and variables that are read once. It builds
only a few instructions, and reads no .mxr file.

Its `gpu` has a PLANTED fault: a convolution by constant weights takes the first axis's padding for both
axes, unless MIGRAPHX_DISABLE_MLIR=1. Its `ref` is right, and it has no `cpu`.

As the pass `eliminate_data_type` has it, the `gpu` gives wide integers to float32 kernels, and doubles too
unless `fast_math` is off. With PLANTED_UNWRITTEN=1 its Relu writes nothing, into memory that holds the right
answer unless a block of that size has been filled and freed since the last compilation.
"""

import ctypes
import functools
import os
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

sys.modules["migraphx"] = sys.modules[__name__]
__version__ = "2.15.0+stand.in"
_TYPES = {"float_type": "float32", "half_type": "float16", "double_type": "float64"}
_FREED = []
_OPS = {"neg": "Neg", "relu": "Relu", "add": "Add", "convolution": "Conv"}


def _refuse(why):
    raise RuntimeError(f"/stand-in/src/program.cpp:1: {why}")


@functools.cache
def _enabled(name):
    return os.environ.get(name) in ("1", "enable", "enabled", "yes", "true")


class shape:
    def __init__(self, *, type="float_type", lens=(1,), strides=None):
        self.dtype, self._lens = np.dtype(_TYPES.get(type, type.removesuffix("_type"))), list(lens)
        dense = [int(np.prod(self._lens[axis + 1 :])) for axis in range(len(lens))]
        self._strides = dense if strides is None else list(strides)

    def type(self):
        return SimpleNamespace(name="bf16_type" if self.dtype == ml_dtypes.bfloat16 else self.dtype.name)

    def bytes(self):
        return int(np.prod(self._lens)) * self.dtype.itemsize

    def lens(self):
        return self._lens

    def strides(self):
        return self._strides

    def scalar(self):
        return not any(self._strides)

    def dynamic(self):
        return False


def _shape_of(array):
    strides = [step // array.itemsize for step in array.strides]
    return shape(type=array.dtype.name, lens=array.shape or [1], strides=strides or [0])


class argument:
    def __init__(self, data):
        self._data = np.asarray(data)

    def get_shape(self):
        return _shape_of(self._data)

    def data_ptr(self):
        return self._data.ctypes.data

    def __array__(self, dtype=None, copy=None):
        if self._data.dtype == ml_dtypes.bfloat16:
            raise ValueError("'z' is not a valid PEP 3118 buffer format string")
        return np.atleast_1d(self._data).copy()


def argument_from_pointer(shape, address):
    data = ctypes.string_at(address, shape.bytes())
    return argument(np.frombuffer(data, shape.dtype).reshape(shape.lens()))


def op(name, **attributes):
    if name not in _OPS:
        _refuse(f"Operator not found: {name}")
    if name == "convolution":
        padding = attributes.get("padding", [0, 0])
        return "Conv", {"pads": padding * (4 // len(padding)), "strides": attributes.get("stride", [1, 1])}
    return _OPS[name], {}


class module:
    def __init__(self, owner):
        self._graph, self._shapes = owner.model.graph, owner.shapes

    def add_parameter(self, name, shape):
        self._shapes[name] = shape
        code = helper.np_dtype_to_tensor_dtype(shape.dtype)
        self._graph.input.append(helper.make_tensor_value_info(name, code, shape.lens()))
        return name

    def add_literal(self, data):
        name = f"@literal{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.array(data), name))
        return name

    def add_instruction(self, op, args, mod_args=()):
        name = f"@{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op[0], args, [name], **op[1]))
        return name

    def add_return(self, args):
        self._graph.output.extend(onnx.ValueInfoProto(name=name) for name in args)


class program:
    def __init__(self):
        self.model = helper.make_model(onnx.GraphProto(), opset_imports=[helper.make_opsetid("", 18)])
        self.model.ir_version, self.shapes, self.target = 8, {}, ""

    def get_main_module(self):
        return module(self)

    def get_parameter_names(self):
        return list(self.shapes)

    def get_parameter_shapes(self):
        return dict(self.shapes)

    def get_output_shapes(self):
        return [shape() for _ in self.model.graph.output]

    def compile(self, t, offload_copy=True, fast_math=True, exhaustive_tune=False):
        self.target = t
        if t == "gpu" and not _enabled("MIGRAPHX_DISABLE_MLIR"):
            _plant(self.model.graph)
        wide = ["int16", "int64", "uint16", "uint32", "uint64", *["float64"] * fast_math]
        self._computes = t == "gpu" and any(node.op_type != "Identity" for node in self.model.graph.node)
        self._in_float32 = wide if self._computes else []
        self._freed = {block.nbytes: block for block in _FREED}
        _FREED.clear()
        self._narrow = [_widened(self.model.graph, output) for output in self.model.graph.output]
        try:
            self._session = onnxruntime.InferenceSession(self.model.SerializeToString())
        except Exception as error:
            _refuse(error)

    def run(self, params):
        for name, wanted in self.shapes.items():
            given = _shape_of(np.asarray(params[name]))
            if (given.dtype, given.lens(), given.strides()) != (
                wanted.dtype,
                wanted.lens(),
                wanted.strides(),
            ):
                _refuse(f"Incorrect shape for parameter: {name}")
        given = self._session.run(None, {name: self._through_float32(x) for name, x in params.items()})
        given = [self._through_float32(result) for result in given]
        if _enabled("PLANTED_UNWRITTEN") and [node.op_type for node in self.model.graph.node] == ["Relu"]:
            given = [self._freed.get(x.nbytes, x).view(x.dtype).reshape(x.shape) for x in given]
        results = zip(given, self._narrow)
        return [
            argument(result.astype(ml_dtypes.bfloat16) if narrow else result) for result, narrow in results
        ]

    def _through_float32(self, array):
        narrowed = array.dtype.name in self._in_float32
        return np.asarray(array.astype(np.float32).astype(array.dtype)) if narrowed else array

    def __repr__(self):
        return onnx.printer.to_text(self.model.graph)


def _widened(graph, output):
    """ONNX Runtime hands no bfloat16 to NumPy either."""
    if output.type.tensor_type.elem_type != onnx.TensorProto.BFLOAT16:
        return False
    graph.node.append(helper.make_node("Cast", [output.name], [f"{output.name}.wide"], to=1))
    output.name, output.type.tensor_type.elem_type = f"{output.name}.wide", 1
    return True


def _plant(graph):
    constants = {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        pads = next((attribute.ints for attribute in node.attribute if attribute.name == "pads"), ())
        if node.op_type == "Conv" and len(pads) == 4 and node.input[1] in constants:
            top, left, bottom, right = pads
            moved = min(top, left + right)
            pads[:] = top, moved, bottom, left + right - moved


def to_gpu(arg, host=False):
    _FREED.append(np.array(arg))  # the caller drops it at once
    return arg


def gpu_sync():
    pass


def get_target(name):
    if name not in ("gpu", "ref"):
        _refuse(f"Requested target '{name}' is not loaded or not supported")
    return name


def parse_onnx_buffer(filename, default_dim_value=0, map_input_dims=None):
    return _parsed(onnx.load_from_string(filename), map_input_dims or {})


def parse_onnx(filename, default_dim_value=0, map_input_dims=None):
    return _parsed(onnx.load(filename), map_input_dims or {})


def _parsed(model, dims):
    parsed = program()
    parsed.model = model
    for value in model.graph.input:
        dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        if value.name not in {tensor.name for tensor in model.graph.initializer}:
            parsed.shapes[value.name] = _shape_of(np.empty(dims.get(value.name, ()), dtype))
    return parsed


def save(p, filename, format="msgpack"):
    with open(filename, "wb") as file:
        file.write(b"amdgcn-amd-amdhsa--gfx1100\0" if p.target == "gpu" else b"")


def load(filename, format="msgpack"):
    _refuse("the stand-in reads no .mxr file")
