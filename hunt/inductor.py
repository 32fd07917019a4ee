"""torch.compile with its default compiler, on an NVIDIA GPU."""

import torch

from .fault import Call

PACKAGES = ("torch", "triton")


def run(fault):
    return torch.compile(fault.function)(*(operand.cuda() for operand in fault.inputs())).cpu()


FAULTS = {
    "floor-divide-infinity": Call(lambda x, y: x // y, [1.0], [-torch.inf], expected=[-1]),
    "cast-dropped": Call(lambda x: x.half().float() - x, [2049.0], expected=[-1]),
    "softshrink-nan": Call(torch.nn.functional.softshrink, [torch.nan], expected=[torch.nan]),
}
