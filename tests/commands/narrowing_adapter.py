"""An adapter that holds float32 in float16, as a GPU does by default, and says so.

With `--option fuse=yes` only a graph's inputs and outputs are float16. Otherwise every node's results are.
"""

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator


def narrow(array):
    with np.errstate(over="ignore"):
        return array.astype(np.float16).astype(np.float32) if array.dtype == np.float32 else array


class Backend:
    def __init__(self, device, options):
        self.options = options

    def describe(self):
        switches = [{"options": {"hint": "f32"}}]
        return {"dialect": "onnx", "device": "cpu", "versions": {"narrowing": "1"}, "switches": switches}

    def load(self, case, options):
        model = case["model"]
        return case, onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model), options

    def run(self, loaded):
        case, model, options = loaded
        hold = (lambda array: array) if options.get("hint") == "f32" else narrow
        values = {name: hold(array) for name, array in case["inputs"]}
        if options.get("fuse"):
            return list(map(hold, onnxruntime.InferenceSession(model.SerializeToString()).run(None, values)))
        values |= {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        for node in model.graph.node:
            with np.errstate(all="ignore"):
                results = ReferenceEvaluator(node).run(None, {name: values[name] for name in node.input})
            values |= {name: hold(np.asarray(x)) for name, x in zip(node.output, results, strict=True)}
        return [values[value.name] for value in model.graph.output]

    def precision(self, loaded):
        return {} if loaded[2].get("hint") == "f32" else {"everywhere": {"float32": "float16"}}

    def script(self, options):
        return {"imports": "import onnxruntime", "run": "raise NotImplementedError"}
