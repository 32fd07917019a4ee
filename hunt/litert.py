"""LiteRT on the CPU, after `litert_torch.convert`. Both have their default settings."""

import os
from math import inf, nan

import torch
import torch.nn.functional as F

from .fault import Call

PACKAGES = ("litert-torch", "litert-converter", "ai-edge-litert", "torch")

RAMP, TRIANGLE = torch.tensor([[[[1.0, 2, 3]]]]), torch.tensor([[[[0.5, 1, 0.5]]]])  # weights
NARROWER = {torch.int64: torch.int32}  # the converted model takes these


def run(fault):
    os.environ.setdefault("LITERT_TORCH_SHOW_PROGRESS", "n")
    import litert_torch

    class Module(torch.nn.Module):
        def forward(self, *operands):
            return fault.function(*operands)

    converted = litert_torch.convert(Module().eval(), fault.inputs())
    return converted(*(each.to(NARROWER.get(each.dtype)).numpy() for each in fault.inputs()))


FAULTS = {
    "nearest-half-pixel": Call(
        lambda x: F.interpolate(x, (1, 2)), [[[[1.0, 2, 3, 4]]]], expected=[[[[1, 3]]]]
    ),
    "bilinear-scale-factor": Call(
        lambda x: F.interpolate(x, scale_factor=(1, 1.5), mode="bilinear"),
        [[[[0.0, 6, 12]]]], expected=[[[[0, 3, 7, 11]]]],
    ),
    "conv-transpose-as-resize": Call(
        lambda x: F.conv_transpose2d(x, RAMP, stride=(1, 2), padding=(0, 1)),
        [[[[1.0, 10]]]], expected=[[[[2, 13, 20]]]],
    ),
    "conv-transpose-output-padding": Call(
        lambda x: F.conv_transpose2d(x, TRIANGLE, stride=(1, 2), padding=(0, 1), output_padding=(0, 1)),
        [[[[2.0, 4]]]], expected=[[[[2, 3, 4, 2]]]],
    ),
    "repeat-channels-last": Call(
        lambda x: F.max_pool2d(x, (1, 2)).repeat(1, 1, 1, 2), [[[[1.0, 2]]]], expected=[[[[2, 2]]]]
    ),
    "max-pool-indices": Call(
        lambda x: F.max_pool2d(x, (1, 2), return_indices=True)[1], [[[[1.0, 2]]]], expected=[[[[1]]]]
    ),
    "avg-pool3d-ceil-mode": Call(
        lambda x: F.avg_pool3d(x, (1, 2, 2), ceil_mode=True),
        torch.ones(1, 1, 1, 3, 3), expected=[[[[[1, 1], [1, 1]]]]],
    ),
    "attention-masked-row": Call(
        lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask),
        [[[[1.0], [2]]]], [[True, False], [False, False]], expected=[[[[1], [0]]]],
    ),
    "as-strided-view": Call(lambda x: x.t().as_strided((2,), (1,)), [[1.0, 2], [3, 4]], expected=[1, 2]),
    "sum-dtype": Call(lambda x: x.sum(0, dtype=torch.int32), [0.5, 0.5], expected=0),
    "mean-no-dims": Call(lambda x: x.mean([]), [1.0, 3], expected=2),
    "fmod-large": Call(torch.fmod, [1e9], [7.0], expected=[6]),
    "div-trunc-integers": Call(
        lambda x, y: torch.div(x, y, rounding_mode="trunc"), [2**24 + 1], [1], rtol=0, expected=[2**24 + 1]
    ),
    "int64-in-32-bits": Call(lambda x: x * x, [2**16], expected=[2**32]),
    "log1p-small": Call(lambda x: torch.log1p(x) * 1e8, [1e-8], expected=[1]),
    "expm1-small": Call(lambda x: torch.expm1(x) * 1e8, [1e-8], expected=[1]),
    "times-zero": Call(lambda x: x * 0, [inf], expected=[nan]),
    "max-pool-nan": Call(lambda x: F.max_pool2d(x, (1, 2)), [[[[1, nan]]]], expected=[[[[nan]]]]),
    "argmax-nan": Call(lambda x: x.argmax(0), [1, nan], expected=1),
    "avg-pool-nan": Call(lambda x: F.avg_pool2d(x, (1, 2)), [[[[1, nan]]]], expected=[[[[nan]]]]),
    "rsqrt-zero": Call(torch.rsqrt, [0.0], expected=[inf]),
}  # fmt: skip
