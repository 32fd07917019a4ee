"""A plug-in's adapter over ONNX Runtime. FLAW in the environment breaks one part of its contract."""

import os

import numpy as np
import onnxruntime

FLAW = os.environ.get("FLAW", "")


class Backend:
    def __init__(self, device, options):
        self.device = device or "cpu"
        if FLAW != "takes anything" and (options or self.device not in ("cpu", "npu")):
            raise ValueError("Name the device cpu or npu, and no option.")
        self.answers = {}

    def describe(self):
        versions = {} if FLAW == "no versions" else {"onnxruntime": onnxruntime.__version__}
        device = "cpu" if FLAW == "ignores the device" else self.device
        return {
            "dialect": "tflite" if FLAW == "no dialect" else "onnx",
            "device": device,
            "versions": versions,
        }

    def load(self, case, options):
        if FLAW == "declines everything" or any(array.dtype.names for _, array in case["inputs"]):
            raise NotImplementedError("not supported")
        return case, None if FLAW == "compiles late" else onnxruntime.InferenceSession(case["model"])

    def run(self, loaded):
        case, session = loaded
        results = (session or onnxruntime.InferenceSession(case["model"])).run(None, dict(case["inputs"]))
        if FLAW == "narrows doubles":
            return [
                each.astype(np.float32).astype(each.dtype) if each.dtype == float else each
                for each in results
            ]
        if FLAW == "scalars get an axis":
            return [np.atleast_1d(each) for each in results]
        if FLAW == "caches results":
            return self.answers.setdefault(case["model"], results)
        if FLAW == "gives lists":
            return [each.tolist() for each in results]
        return results[::-1] if FLAW == "reverses results" else results

    def script(self, options):
        run = "outputs = onnxruntime.InferenceSession(model).run(None, inputs)"
        return {"imports": "import json" if FLAW == "forgets an import" else "import onnxruntime", "run": run}
