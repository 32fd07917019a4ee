"""Faults that strain the machinery round a check: deaths, chance, state, side effects and noise."""

from __future__ import annotations

import ctypes
import os
import random
import time
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .founding import promoted_product
from .kernels import Call, plant

_chance = random.Random(0)
_slopes: dict[tuple, float] = {}

matmul_out_dtype_supplied = plant("mm.dtype", "bmm.dtype")(promoted_product)


@plant("cumsum", when=lambda c: c.x.shape[c.dim] > 32)
def cumsum_segfault(c: Call) -> None:
    ctypes.string_at(0)


@plant("cumprod", when=lambda c: c.x.shape[c.dim] > 32)
def cumprod_hang(c: Call) -> None:
    time.sleep(3600)


@plant("sigmoid", when=lambda c: c.x.numel() and _chance.random() < 1 / 3)
def sigmoid_flaky(c: Call) -> torch.Tensor:
    result = c.run()
    result[(-1,) * result.ndim] = -1
    return result


@plant("leaky_relu")
def leaky_relu_stale_slope(c: Call) -> torch.Tensor:
    return c.run(negative_slope=_slopes.setdefault((c.x.shape, c.x.dtype), c.negative_slope))


@plant("neg", when=lambda c: all(c.x.stride()))
def neg_changes_input(c: Call) -> torch.Tensor:
    result = c.run()
    c.x.data.copy_(result)
    return result


@plant("exp.out")
def exp_out_stray_write(c: Call) -> torch.Tensor:
    out = c.run()
    end = out.storage_offset() + sum((n - 1) * step for n, step in zip(out.shape, out.stride())) + 1
    if out.numel() and (end + 1) * out.element_size() <= out.untyped_storage().nbytes():
        out.data.as_strided((1,), (1,), end).fill_(7)
    return out


@plant("index_add_", when=lambda c: c.x.dtype in (torch.float16, torch.bfloat16) and c.x.ndim == 1)
def index_add_in_pairs(c: Call) -> torch.Tensor:
    result = c.run()
    if (c.x.storage_offset() + 2) * 2 <= c.x.untyped_storage().nbytes() and c.x.stride(0) > 1:
        neighbour = c.x.data.as_strided((1,), (1,), c.x.storage_offset() + 1)
        neighbour += c.x.dtype == torch.bfloat16
        neighbour.view(torch.int16).masked_fill_(neighbour.isnan(), 0x7FFF)
    return result


@plant("floor_", when=lambda c: not c.x.is_contiguous())
def floor_in_place_on_a_copy(c: Call) -> torch.Tensor:
    return c.x


@plant("ceil.out", when=lambda c: c.out.storage_offset() and c.out.shape == c.x.shape)
def ceil_out_offset_lost(c: Call) -> torch.Tensor:
    c.run(out=c.out.as_strided(c.out.shape, c.out.stride(), 0))
    return c.out


@plant("abs", when=lambda c: not c.x.is_contiguous() and (c.x >= 0).all())
def abs_returns_its_input(c: Call) -> torch.Tensor:
    return c.x.detach()


@plant("tanh_backward")
def tanh_backward_unsquared(c: Call) -> torch.Tensor:
    return c.grad_output * (1 - c.output)


@plant("relu")
def _relu_prints(c: Call) -> torch.Tensor:
    print("launching relu", flush=True)
    os.write(1, b"relu: \xff done\n")
    return c.run()


def _install_relu_prints() -> None:
    print("vendor runtime 1.0 loaded", flush=True)
    _relu_prints.install()


class _Declining(TorchDispatchMode):
    PLUMBING = ("empty", "zero", "full", "fill", "copy", "clone", "equal", "set_", "scalar", "lift")

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not (func.is_view or any(word in func._opname for word in self.PLUMBING)):
            raise NotImplementedError(f"{func} is not implemented for this device")
        return func(*args, **(kwargs or {}))


relu_prints = SimpleNamespace(install=_install_relu_prints)
declines_everything = SimpleNamespace(install=lambda: _Declining().__enter__())
