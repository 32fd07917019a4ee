"""ResNet-50 with seeded weights, and in its middle the fault of examples/normalise.onnx."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FAULTY = "standardise"  # begins the name of each node that the faulty fusion takes
_STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))  # width and blocks


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.random = np.random.default_rng(0)
        self.scope = "net"

    def add(self, op: str, *operands: str | np.ndarray, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in operands]
        name = f"{self.scope}/{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [name], name, **attributes))
        return name

    def normal(self, *shape: int, deviation: float = 1.0) -> np.ndarray:
        return self.random.standard_normal(shape, np.float32) * np.float32(deviation)

    def _constant(self, values: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(values, f"constant_{len(self.constants)}"))
        return self.constants[-1].name


def _conv(graph: _Graph, x: str, ins: int, outs: int, size: int, stride: int = 1, gain: float = 2) -> str:
    weight = graph.normal(outs, ins, size, size, deviation=(gain / (ins * size * size)) ** 0.5)
    bias = graph.normal(outs, deviation=0.1)
    return graph.add("Conv", x, weight, bias, strides=[stride] * 2, pads=[size // 2] * 4)


def _bottleneck(graph: _Graph, x: str, ins: int, width: int, stride: int) -> str:
    y = graph.add("Relu", _conv(graph, x, ins, width, 1))
    y = graph.add("Relu", _conv(graph, y, width, width, 3, stride))
    y = _conv(graph, y, width, 4 * width, 1, gain=0.2)
    shortcut = x if ins == 4 * width else _conv(graph, x, ins, 4 * width, 1, stride, gain=1)
    return graph.add("Relu", graph.add("Add", y, shortcut))


def _standardise(graph: _Graph, x: str) -> str:
    """The 1024×14×14 values as a square, since only there does a mean without `keepdims` broadcast."""
    x = graph.add("Reshape", x, np.array([448, 448]))
    graph.scope = FAULTY
    centred = graph.add("Sub", x, graph.add("ReduceMean", x, axes=[-1], keepdims=0))
    squares = graph.add("Pow", centred, np.array(2, np.float32))
    variance = graph.add("ReduceMean", squares, axes=[-1], keepdims=0)
    deviation = graph.add("Sqrt", graph.add("Add", variance, np.array(1e-5, np.float32)))
    scaled = graph.add("Mul", graph.add("Div", centred, deviation), 1 + graph.normal(448, deviation=0.1))
    shifted = graph.add("Add", scaled, graph.normal(448, deviation=0.1))
    graph.scope = "net"
    return graph.add("Reshape", shifted, np.array([1, 1024, 14, 14]))


def model() -> onnx.ModelProto:
    graph = _Graph()
    x = graph.add("Relu", _conv(graph, "image", 3, 64, 7, 2))
    x, channels = graph.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for width, blocks in _STAGES:
        for block in range(blocks):
            x = _bottleneck(graph, x, channels, width, 2 if block == 0 and width > 64 else 1)
            channels = 4 * width
            if (width, block) == (256, 1):
                x = _standardise(graph, x)
    x = graph.add("Flatten", graph.add("GlobalAveragePool", x))
    x = graph.add("Gemm", x, graph.normal(1000, 2048, deviation=0.02), graph.normal(1000), transB=1)
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, 224, 224])
    logits = helper.make_tensor_value_info(x, TensorProto.FLOAT, [1, 1000])
    proto = helper.make_graph(graph.nodes, "resnet", [image], [logits], graph.constants)
    built = helper.make_model(proto, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return onnx.shape_inference.infer_shapes(built)  # Polygraphy's reducer needs them
