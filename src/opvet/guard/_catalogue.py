"""Known faults, each as a guard. `install(*CATALOGUE)` arms those that this process could meet."""

from __future__ import annotations

from typing import Any

import torch

from . import _cuda, _strided_out, remedies
from ._guard import Guard
from ._operator import OperatorHandle


def _product_with_out_dtype(op: str, *batch: int) -> Guard:
    def probe(device: torch.device) -> tuple[Any, ...]:
        left = torch.arange(1, 13, dtype=torch.float16).reshape(3, 4).repeat(*batch, 1, 1)
        return left.to(device), left.mT.contiguous().to(device), torch.float32

    return Guard(
        f"musa-{op}-out-dtype",
        f"aten.{op}.dtype",
        "musa",
        when=lambda self, mat2, out_dtype: (
            out_dtype == torch.float32 and self.dtype == mat2.dtype in (torch.float16, torch.bfloat16)
        ),
        remedy=remedies.widen,
        probe=probe,
        package="torch_musa",
        fixed_in="2.13.0",
        source="https://github.com/MooreThreads/torchada/pull/116",
    )


def _wide_convolution(device: torch.device) -> tuple[Any, ...]:
    """A 2-d convolution, because that stayed wrong after the 1-d one was fixed."""
    data, weight = torch.ones(1, 1, 1, 3), (torch.arange(65537) % 251 + 1.0).reshape(-1, 1, 1, 1)
    return data.to(device), weight.to(device), None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1


def _median_of_a_broadcast(op: str) -> Guard:
    """The guard has no probe, because the faulty kernel reads past the end of its operand."""
    return Guard(
        f"cpu-{op}-broadcast",
        f"aten.{op}.dim",
        "cpu",
        when=lambda self, dim: self.stride(dim) == 0 and self.shape[dim] > 1,
        remedy=remedies.contiguous,
        source="opvet sweep -b torch:cpu",
        confirmed_on="x86-64, PyTorch 2.13 and 2.16",
    )


def _antialiased_column(mode: str) -> Guard:
    def as_a_row(op: OperatorHandle, **args: Any) -> Any:
        """Resize the transposed image"""
        turned = {"self": args["self"].mT, "output_size": args["output_size"][::-1]}
        turned |= {"scales_h": args["scales_w"], "scales_w": args["scales_h"]}
        return op(**{**args, **turned}).mT.contiguous()

    return Guard(
        f"cpu-antialiased-{mode}-column",
        f"aten._upsample_{mode}2d_aa",
        "cpu",
        when=lambda output_size: output_size[1] == 1 < output_size[0],
        remedy=as_a_row,
        probe=lambda device: (torch.tensor([[[[1.0], [-1]]]], device=device), [4, 1], False),
        source="opvet sweep -b torch:cuda, where the GPU was right",
        confirmed_on="x86-64, PyTorch 2.13",
    )


CATALOGUE: tuple[Guard, ...] = (
    Guard(
        "mps-convolution-out-channels",
        "aten.convolution",
        "mps",
        when=lambda weight, transposed: weight.shape[0] > 65536 and not transposed,
        remedy=(remedies.split, remedies.on_cpu),
        probe=_wide_convolution,
        source="https://github.com/pytorch/pytorch/issues/129207",
    ),
    _product_with_out_dtype("mm"),
    _product_with_out_dtype("bmm", 2),
    *_cuda.guards(),
    _median_of_a_broadcast("median"),
    _median_of_a_broadcast("nanmedian"),
    _antialiased_column("bilinear"),
    _antialiased_column("bicubic"),
    *_strided_out.guards(),
)
