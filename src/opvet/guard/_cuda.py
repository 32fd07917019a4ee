"""Guards for faults of PyTorch's CUDA kernels. They have no probes, so each answers on every release."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from . import remedies
from ._guard import Guard
from ._operator import OperatorHandle
from ._strided_out import has_strided_target
from .remedies._operands import HALVES

_ATTENDED = ("query", "key", "value")
_IGNORE_STRIDES_OF_OUT = (
    "avg_pool2d",
    "avg_pool3d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool3d",
    "max_pool2d_with_indices",
    "max_pool3d_with_indices",
    "_softmax_backward_data",
)


def _guard(name: str, op: str, when: Callable[..., Any], remedy: Any, source: str = "") -> Guard:
    return Guard(
        f"cuda-{name.strip('_').replace('_', '-')}",
        f"aten.{op}",
        "cuda",
        when=when,
        remedy=remedy,
        source=source or "opvet sweep -b torch:cuda",
        confirmed_on="NVIDIA H200, PyTorch 2.11",
    )


def _is_unaligned(**args: Any) -> bool:
    return any(args[name].storage_offset() * args[name].element_size() % 16 for name in _ATTENDED)


def _aligned(op: OperatorHandle, **args: Any) -> Any:
    """Copy the queries, keys and values. The mask stays, as its rows are padded for the kernel already."""
    return op(**{**args, **{name: args[name].clone() for name in _ATTENDED}})


def _past_32_bits() -> Iterator[Guard]:
    giant = "opvet sweep -b torch:cuda --giant"
    report = "https://github.com/pytorch/pytorch/issues/181555"
    for name, op, source in (
        ("layer-norm", "native_layer_norm", report),
        ("rms-norm", "_fused_rms_norm", giant),
    ):
        yield _guard(f"{name}-past-2^32", op, lambda input: input.numel() >= 2**32, remedies.split, source)
    for op in ("cummax", "cummin", "upsample_nearest1d", "_upsample_nearest_exact1d"):
        yield _guard(f"{op}-past-2^31", op, lambda self: self.numel() >= 2**31, remedies.split, giant)
    yield _guard(
        "prod-past-2^30",
        "prod.dim_int",
        lambda self: self.dtype in HALVES and self.numel() > 2**30,
        remedies.widen,
        giant,
    )


def guards() -> Iterator[Guard]:
    """One guard for each faulty kernel."""
    yield from _past_32_bits()
    for op in _IGNORE_STRIDES_OF_OUT:
        yield _guard(f"{op}-out", f"{op}.out", has_strided_target, remedies.out_of_place)
    for op in ("embedding_renorm_", "channel_shuffle"):
        yield _guard(
            f"{op.strip('_')}-strided", op, lambda self: not self.is_contiguous(), remedies.contiguous
        )
    for kernel in ("efficient", "cudnn"):
        op = f"_scaled_dot_product_{kernel}_attention"
        yield _guard(f"{kernel}-attention-unaligned", op, _is_unaligned, _aligned)
    yield _guard(
        "avg-pool2d-backward-channels-last",
        "avg_pool2d_backward",
        lambda self, padding: self.dim() == 4 and self.stride(1) < self.stride(2) and any(padding),
        remedies.copy_operands,
    )
    yield _guard(
        "eigvals-input", "_linalg_eigvals", lambda self: self.stride(-2) == 1, remedies.copy_operands
    )
    yield _guard("logcumsumexp-half", "_logcumsumexp", lambda self: self.dtype in HALVES, remedies.widen)
