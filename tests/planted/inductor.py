"""Faults in the kernels that Inductor generates, in C++ and in Triton alike."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch._inductor import config
from torch._inductor.virtualized import OpsWrapper, V, ops


@dataclass(frozen=True)
class Scaled:
    """Generated code multiplies a function's result by `factor`."""

    function: str
    factor: float
    only_backward: bool = False

    def install(self) -> None:
        config.fx_graph_cache = False  # it is keyed by the graph alone, and would mix sound and faulty code
        original = getattr(OpsWrapper, self.function)

        def faulty(wrapper, x):
            result = original(wrapper, x)
            if self.only_backward and not V.graph.is_backward:
                return result
            return ops.mul(result, ops.constant(self.factor, torch.float32))

        setattr(OpsWrapper, self.function, faulty)


inductor_rsqrt_large = Scaled("rsqrt", 1.02)
inductor_backward_exp_large = Scaled("exp", 1.05, only_backward=True)
