"""ExecuTorch's own kernels, with no delegate."""

import os
import sys
from math import nan

import torch
import torch.nn.functional as F

from .fault import Call

PACKAGES = ("executorch", "torch")


def run(fault, partitioners=()):
    from executorch import exir
    from executorch.runtime import Runtime

    os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)  # for flatc

    class Module(torch.nn.Module):
        def forward(self, *operands):
            return fault.function(*operands)

    exported = torch.export.export(Module(), fault.inputs())
    program = exir.to_edge_transform_and_lower(exported, partitioner=list(partitioners)).to_executorch()
    return Runtime.get().load_program(program.buffer).load_method("forward").execute(fault.inputs())[0]


FAULTS = {
    "max-pool-nan": Call(lambda x: F.max_pool2d(x, (1, 2)), [[[1, nan]]], expected=[[[nan]]]),
    "sum-float64": Call(
        lambda x: x.sum(0), torch.tensor([1.6], dtype=torch.float64), rtol=1e-12, expected=1.6
    ),
}  # fmt: skip
