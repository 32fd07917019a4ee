"""Probes: small calls that test whether this process's kernel has a guard's fault."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ._operator import Args, OperatorHandle, map_tensors, tensors_in

_POISONS = (0xFF, 0x5A)  # NaN or -1, and then something else, in case that was the right answer
_BLOCKS = 8
_ULPS = 16


class ProbeResult(enum.Enum):
    """What a probe found."""

    BROKEN = "broken"  # the values are wrong
    WORSE = "worse"  # the shapes or dtypes are, or the operands are changed
    FIXED = "fixed"


class Undecided(Exception):
    """The probe could not tell."""


def is_capturing(device: torch.device) -> bool:
    """Whether kernels are being recorded into a graph, where none runs and nothing can be read back."""
    asks = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
    return bool(asks and asks())


def probe(
    op: OperatorHandle,
    build: Callable[[torch.device], Any],
    device: torch.device,
    kernel: Callable[[Args], Any],
    remedy: Callable[[Args], Any],
) -> ProbeResult:
    """Compare the kernel with the remedy on a small call. Raises Undecided, and nothing else."""
    try:
        with _random_state_kept(device):
            made = build(device)
            args = op.bind((), made) if isinstance(made, dict) else op.bind(made, {})
            if not op.faulty(args):
                raise Undecided("its call does not meet the trigger")
            expected, operands = _results(op, remedy, args)
            if not expected:
                raise Undecided("no remedy fits its call")
            for byte in _POISONS:
                actual, after = _results(op, _after_poisoning(kernel, expected, byte, device), args)
                if _compare(after, operands) is not ProbeResult.FIXED:
                    return ProbeResult.WORSE
                if (answer := _compare(actual, expected)) is not ProbeResult.FIXED:
                    return answer
            return ProbeResult.FIXED
    except Undecided:
        raise
    except Exception as error:
        raise Undecided(f"{type(error).__name__}: {error}") from error


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides and offset, which `clone` would tidy."""
    if tensor.is_contiguous() and not tensor.storage_offset():
        return tensor.clone()
    span = sum((extent - 1) * step for extent, step in zip(tensor.shape, tensor.stride())) + 1
    length = tensor.storage_offset() + span if tensor.numel() else 0
    memory = tensor.as_strided((length,), (1,), 0).clone()
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _results(op: OperatorHandle, run: Callable[[Args], Any], args: Args) -> list[list[torch.Tensor]]:
    """Run a call on copies. Returns what it returned or wrote, and its other operands, on the CPU."""
    copies = map_tensors(copy_of, args)
    result = run(copies)
    written = [copies.pop(name) for name in op.written(args)]
    parts = ([] if result is NotImplemented else [result, written], copies)
    return [[tensor.cpu() for tensor in tensors_in(part)] for part in parts]


def _after_poisoning(
    kernel: Callable[[Args], Any], expected: list[torch.Tensor], byte: int, device: torch.device
) -> Callable[[Args], Any]:
    """Fill free memory first. A kernel that writes nothing could else get the remedy's old result."""

    def run(args: Args) -> Any:
        sizes = [tensor.numel() * tensor.element_size() for tensor in expected] * _BLOCKS
        blocks = [torch.full((size,), byte, dtype=torch.uint8, device=device) for size in sizes]
        blocks.clear()
        return kernel(args)

    return run


def _compare(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> ProbeResult:
    if [(item.shape, item.dtype) for item in actual] != [(item.shape, item.dtype) for item in expected]:
        return ProbeResult.WORSE
    return ProbeResult.FIXED if all(map(_close, actual, expected)) else ProbeResult.BROKEN


def _close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Compare in Python, because the operators that compare tensors may be the faulty ones."""
    got, wanted = actual.reshape(-1).tolist(), expected.reshape(-1).tolist()
    if got == wanted or not (expected.is_floating_point() or expected.is_complex()):
        return bool(got == wanted)
    finite = sorted(abs(value) for value in wanted if abs(value) < float("inf")) or [0]
    typical = finite[len(finite) // 2]
    share = min(_ULPS * torch.finfo(expected.dtype).eps, 1 / 64)
    return all(
        left == right
        or (left != left and right != right)
        or abs(left - right) <= share * (abs(right) + typical) < float("inf")
        for left, right in zip(got, wanted)
    )


@contextlib.contextmanager
def _random_state_kept(device: torch.device) -> Iterator[None]:
    module = getattr(torch, device.type, None)
    keeps_state = device.type != "cpu" and hasattr(module, "get_rng_state")
    with contextlib.ExitStack() as restoring:
        restoring.callback(torch.set_rng_state, torch.get_rng_state())
        if module and keeps_state:
            restoring.callback(module.set_rng_state, module.get_rng_state(device), device)
        yield
