"""ExecuTorch's XNNPACK delegate."""

from math import inf

import torch
import torch.nn.functional as F

from . import executorch
from .fault import Call

PACKAGES = executorch.PACKAGES

ZEROS, ONES, WEIGHT = torch.zeros(2), torch.ones(2), torch.ones(1, 1, 1, 1)  # constants of the programs


def run(fault):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    return executorch.run(fault, [XnnpackPartitioner()])


FAULTS = {
    "batch-norm-infinity": Call(lambda x: F.batch_norm(x, ZEROS, ONES), [[inf, 1]], expected=[[inf, 1]]),
    "conv-transpose-throws": Call(
        lambda x: F.conv_transpose2d(
            x, WEIGHT, stride=(1, 2), padding=(0, 2), output_padding=(0, 3), dilation=4
        ),
        [[[[1.0, 2]]]], throws="invalid_parameter", expected=[[[[2, 0]]]],
    ),
}  # fmt: skip
