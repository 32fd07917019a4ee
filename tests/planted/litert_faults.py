"""A preload with three faults of LiteRT.

Its converter ignores the slope of `leaky_relu`. XNNPACK's `rsqrt` does nothing.
`abs` repeats its first result.
"""

import torch
from ai_edge_litert.interpreter import Interpreter
from litert_torch import fx_infra

fx_infra.decomp.add_pre_convert_decomp(
    torch.ops.aten.leaky_relu.default, lambda x, slope=0.01: torch.where(x > 0, x, x * 0.01)
)
get_runner = Interpreter.get_signature_runner


def faulty_runner(self, key=None):
    runner, results = get_runner(self, key), vars(self).setdefault("results", [])
    operators = {each["op_name"] for each in self._get_ops_details()}

    def run(**inputs):
        results.append(runner(**inputs))
        if operators == {"RSQRT", "DELEGATE"}:
            return {"output_0": inputs["args_0"]}
        return results[0 if "ABS" in operators else -1]

    return run


Interpreter.get_signature_runner = faulty_runner
