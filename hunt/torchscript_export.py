"""PyTorch's tracing ONNX exporter, `torch.onnx.export(dynamo=False)`. ONNX Runtime runs what it writes."""

import io
import warnings

import onnxruntime
import torch
import torch.nn.functional as F

from .fault import Call

PACKAGES = ("torch", "onnxruntime")


def run(fault, dynamo=False):
    class Module(torch.nn.Module):
        def forward(self, *inputs):
            return fault.function(*inputs)

    inputs, file = fault.inputs(), io.BytesIO()
    names = [f"x{place}" for place in range(len(inputs))]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            Module().eval(), inputs, None if dynamo else file, input_names=names, dynamo=dynamo, verbose=False
        )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model = program.model_proto.SerializeToString() if dynamo else file.getvalue()
    session = onnxruntime.InferenceSession(model, options)
    given = dict(zip(names, fault.inputs(), strict=True))
    return session.run(None, {each.name: given[each.name].numpy() for each in session.get_inputs()})[0]


def squared_through_a_view(x):
    y = x + 1
    tail = y.narrow(0, 1, 1)
    tail.mul_(tail)
    return y


FAULTS = {
    "avg-pool-divisor": Call(
        lambda x: F.avg_pool2d(x, 1, divisor_override=2), [[[[1.0]]]], expected=[[[[0.5]]]]
    ),
    "write-through-view": Call(squared_through_a_view, [0.0, 3], expected=[1, 16]),
    "cosine-similarity-vector": Call(lambda x, y: F.cosine_similarity(x, y, 0), [1.0], [1.0], expected=1),
    "pairwise-distance-eps": Call(
        lambda x, y: F.pairwise_distance(x, y, eps=1), [[3.0]], [[1.0]], expected=[3]
    ),
    "remainder-infinity": Call(torch.remainder, [1.0], [float("inf")], expected=[1]),
    "log-sigmoid-range": Call(F.logsigmoid, [-200.0], expected=[-200]),
    "bce-with-logits-range": Call(F.binary_cross_entropy_with_logits, [200.0], [1.0], expected=0),
}
