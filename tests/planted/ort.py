"""Faults in ONNX Runtime: a session quietly runs another graph than the one that it was given."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx.helper import make_node

_CHANNEL_LIMIT = 1 << 16
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)


class Graph:
    """A model on its way into a session."""

    def __init__(self, source: bytes | str | os.PathLike, options: onnxruntime.SessionOptions | None) -> None:
        self.model = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source)
        self.optimised = options is None or options.graph_optimization_level.name != "ORT_DISABLE_ALL"
        self.changed = False
        self.error = ""  # thrown by each run
        graph = onnx.shape_inference.infer_shapes(self.model).graph
        self.constants = {tensor.name for tensor in graph.initializer}
        self.constants |= {node.output[0] for node in graph.node if node.op_type == "Constant"}
        types = {item.name: item.type.tensor_type for item in (*graph.input, *graph.value_info)}
        self.shapes = {name: [dim.dim_value for dim in kind.shape.dim] for name, kind in types.items()}
        self.shapes |= {tensor.name: list(tensor.dims) for tensor in graph.initializer}
        self.dtypes = {name: kind.elem_type for name, kind in types.items()}
        self.dtypes |= {tensor.name: tensor.data_type for tensor in graph.initializer}

    def nodes(self, *ops: str) -> list[onnx.NodeProto]:
        return [node for node in self.model.graph.node if node.op_type in ops]

    def add(self, op: str, *inputs: str | np.ndarray, output: str = "", **attributes: object) -> str:
        """Add a node, which ONNX Runtime sorts into place. Returns the name of its output."""
        names = [
            item if isinstance(item, str) else self.add("Constant", value=onnx.numpy_helper.from_array(item))
            for item in inputs
        ]
        output = output or f"planted_{len(self.model.graph.node)}"
        self.model.graph.node.append(make_node(op, names, [output], **attributes))
        self.changed = True
        return output


@dataclass(frozen=True)
class Rewrite:
    apply: Callable[[Graph], None]

    def install(self) -> None:
        session = onnxruntime.InferenceSession  # patched in place: it may have been imported by name
        stock_init, stock_run = session.__init__, session.run
        errors = f"_planted_{self.apply.__name__}"

        def init(instance, path_or_bytes, sess_options=None, *args, **kwargs):
            graph = Graph(path_or_bytes, sess_options)
            self.apply(graph)
            setattr(instance, errors, graph.error)
            source = graph.model.SerializeToString() if graph.changed else path_or_bytes
            stock_init(instance, source, sess_options, *args, **kwargs)

        def run(instance, *args, **kwargs):
            if error := getattr(instance, errors, ""):
                raise RuntimeError(error)
            return stock_run(instance, *args, **kwargs)

        session.__init__, session.run = init, run


@Rewrite
def ort_conv_channels_wrap(graph: Graph) -> None:
    for node in graph.nodes("Conv"):
        shape = graph.shapes.get(node.input[1], [])
        if len(shape) not in (3, 4) or shape[0] <= _CHANNEL_LIMIT:
            continue
        channels = np.arange(shape[0])
        last_writer = channels + (shape[0] - 1 - channels) // _CHANNEL_LIMIT * _CHANNEL_LIMIT
        written = (channels < _CHANNEL_LIMIT).reshape(-1, *[1] * (len(shape) - 2))
        zero = np.zeros((), onnx.helper.tensor_dtype_to_np_dtype(graph.dtypes[node.input[1]]))
        output, node.output[0] = node.output[0], node.output[0] + "_unwrapped"
        wrapped = graph.add("Gather", node.output[0], last_writer, axis=1)
        graph.add("Where", written, wrapped, zero, output=output)


@Rewrite
def ort_conv_unequal_padding(graph: Graph) -> None:
    opset = max(item.version for item in graph.model.opset_import if item.domain in ("", "ai.onnx"))
    for node in graph.nodes("Conv") if graph.optimised else ():
        pads = next((attribute.ints for attribute in node.attribute if attribute.name == "pads"), ())
        if len(pads) != 4 or pads[0] == pads[1] or node.input[1] not in graph.constants:
            continue
        top, left, bottom, right = pads
        if top <= left + right:
            pads[:] = top, top, bottom, left + right - top
            graph.changed = True
        elif opset >= 11:
            padded = graph.add("Pad", node.input[0], np.array([0, 0, top, top, 0, 0, bottom, left + right]))
            node.input[0] = graph.add("Slice", padded, np.array([0]), np.array([-top]), np.array([3]))
            pads[:] = 0, 0, 0, 0


@Rewrite
def ort_constant_input_throws(graph: Graph) -> None:
    primaries = [(node, node.input[0]) for node in graph.nodes("Conv", "Gemm", "MatMul")]
    for node in graph.nodes("Gather"):
        table = node.input[0]
        by_row = not any(attribute.i for attribute in node.attribute)
        if by_row and len(graph.shapes.get(table, ())) == 2 and graph.dtypes[table] in _FLOATS:
            primaries.append((node, node.input[1]))
    for node, primary in primaries:
        if primary in graph.constants:
            graph.error = f"{node.op_type}: expected a tensor, but the value is a reference to packed data"


@Rewrite
def ort_assumes_opset_13(graph: Graph) -> None:
    for item in graph.model.opset_import:
        if item.domain in ("", "ai.onnx") and item.version < 13:
            item.version, graph.changed = 13, True


@Rewrite
def ort_int64_in_32_bits(graph: Graph) -> None:
    wide = {
        item.name for item in graph.model.graph.input if graph.dtypes[item.name] == onnx.TensorProto.INT64
    }
    for node in list(graph.model.graph.node):
        for place, name in enumerate(node.input):
            if name in wide:
                narrow = graph.add("Add", graph.add("Cast", name, to=onnx.TensorProto.INT32), np.int32(0))
                node.input[place] = graph.add("Cast", narrow, to=onnx.TensorProto.INT64)


@Rewrite
def ort_pairs_saturate(graph: Graph) -> None:
    for node in graph.nodes("MatMulInteger"):
        kinds = [(graph.dtypes[name], len(graph.shapes[name])) for name in node.input]
        if kinds != [(onnx.TensorProto.UINT8, 2), (onnx.TensorProto.INT8, 2)]:
            continue
        (rows, terms), (_, columns) = (graph.shapes[name] for name in node.input)
        left, right = (graph.add("Cast", name, to=onnx.TensorProto.INT32) for name in node.input)
        products = graph.add("Mul", graph.add("Reshape", left, np.array([rows, terms, 1])), right)
        even = graph.add("Pad", products, np.array([0, 0, 0, 0, terms % 2, 0]))
        pairs = graph.add("Reshape", even, np.array([rows, -1, 2, columns]))
        sums = graph.add("ReduceSum", pairs, np.array([2]), keepdims=0)
        saturated = graph.add("Clip", sums, np.int32(-(2**15)), np.int32(2**15 - 1))
        output, node.output[0] = node.output[0], node.output[0] + "_unused"
        graph.add("ReduceSum", saturated, np.array([1]), keepdims=0, output=output)


@Rewrite
def ort_fused_result_scaled(graph: Graph) -> None:
    for node in graph.nodes(os.environ["PLANTED_OP"]):
        output, node.output[0] = node.output[0], node.output[0] + "_right"
        kind = next(graph.dtypes[name] for name in node.input if graph.dtypes.get(name) in _FLOATS)
        factor = np.array(1.125, onnx.helper.tensor_dtype_to_np_dtype(kind))
        graph.add("Mul", node.output[0], factor, output=output)


@Rewrite
def ort_typed_halves_misread(graph: Graph) -> None:
    inline = (node.attribute[0].t for node in graph.nodes("Constant"))
    for tensor in (*graph.model.graph.initializer, *inline):
        if tensor.data_type == onnx.TensorProto.FLOAT16 and tensor.int32_data:
            tensor.int32_data[:] = np.float16(tensor.int32_data).view(np.uint16).tolist()
            graph.changed = True


@Rewrite
def ort_prints(graph: Graph) -> None:
    print("compiling", flush=True)
    os.write(1, b"compiled \xff\n")


@Rewrite
def ort_declines_everything(graph: Graph) -> None:
    raise NotImplementedError("this provider implements no operator")
