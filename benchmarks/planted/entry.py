"""One planted behaviour, as data."""

from __future__ import annotations

import runpy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

# By path: the tests' package has the same name as this one.
_kernels = runpy.run_path(str(Path(__file__).resolve().parents[2] / "tests/planted/kernels.py"))
Call = _kernels["Call"]

ENTRIES: dict[str, Entry] = {}


@dataclass(frozen=True)
class Entry:
    name: str
    kind: str  # of its main trigger, or "allowed"
    leaves: tuple[str, ...]  # the kernels replaced, such as "aten.add.Tensor"
    conditions: int  # that a call must meet at once
    when: Callable[[Call], Any]
    behaviour: Callable[[Call], Any]
    witness: Callable[[], torch.Tensor]

    def __reduce__(self) -> tuple:
        return _named, (self.name,)

    def install(self, log: str | None = None) -> None:
        def behaviour(call: Call) -> Any:
            nonlocal log
            if log:
                with open(log, "a") as file:
                    print(self.name, file=file)
                log = None
            return self.behaviour(call)

        ops = tuple(leaf.removeprefix("aten.") for leaf in self.leaves)
        _kernels["Plant"](ops, self.when, behaviour).install()


def _named(name: str) -> Entry:
    return ENTRIES[name]


def entry(
    kind: str,
    *ops: str,
    witness: Callable[[], torch.Tensor],
    when: Callable[[Call], Any] = lambda call: True,
    conditions: int = 1,
) -> Callable[[Callable], None]:
    def register(behaviour: Callable) -> None:
        name, leaves = behaviour.__name__, tuple(f"aten.{op}" for op in ops)
        ENTRIES[name] = Entry(name, kind, leaves, conditions, when, behaviour, witness)

    return register


def is_transposed(x: torch.Tensor) -> bool:
    return x.ndim > 1 and not x.is_contiguous() and x.mT.is_contiguous()


def is_channels_last(x: torch.Tensor) -> bool:
    return x.ndim == 4 and not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)


def channels_last(*shape: int) -> torch.Tensor:
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def gradient(function: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    y = function(x.requires_grad_())
    return torch.autograd.grad(y, x, torch.randn(y.shape))[0]
