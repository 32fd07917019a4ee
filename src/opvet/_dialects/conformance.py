"""The parts of `opvet backends --check` that differ from one dialect to the next."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Protocol, cast

from .._program import Layout, Node, Program, Recipe, Tensor


@dataclass(frozen=True)
class HostCase:
    """A case that only the CPU can run, so that an adapter for any other device must decline it."""

    subject: str
    case: Mapping[str, Any]
    avoidable: bool = True  # False if the device may run it on the CPU without telling the adapter


class ConformanceSamples(Protocol):
    """The module `conformance` of a dialect. A `subtraction` is the Program `y = x - w`."""

    DTYPES: tuple[str, ...]  # besides those that every dialect has
    OPSETS: Mapping[str, int]
    LAYOUTS: Mapping[str, Layout]  # by name, for a tensor of rank 4

    def binary(self, op: str, left: str, right: str, result: str = "y") -> Node:
        """A node for "add", "sub" or "mul"."""

    def copies(self, rank: int) -> list[Node]:
        """Nodes that each compute `y` by only moving the elements of `x`."""

    def programs(self) -> Mapping[str, Program]:
        """Programs for the features that only this dialect has, by name."""

    def unknown_operator(self, subtraction: Program) -> Mapping[str, Any]:
        """A case with an operator that no runtime has."""

    def host_cases(self, subtraction: Program, host_only: str, fuses: bool) -> Iterator[HostCase]:
        """The last two arguments come from the backend's description."""


def conformance_samples(dialect: str) -> ConformanceSamples:
    return cast(ConformanceSamples, import_module(f"{__package__}.{dialect}.conformance"))


def binary_case(dialect: str, op: str, x: Tensor, w: Tensor) -> Program:
    """The Program `y = x + w`, `x - w` or `x * w`, for "add", "sub" or "mul"."""
    own = conformance_samples(dialect)
    return Program(dialect, {"x": x, "w": w}, (own.binary(op, "x", "w"),), ("y",), own.OPSETS)


def ordinary(*shape: int, seed: int = 0, **fields: Any) -> Tensor:
    """A float32 tensor of distinct values between -2 and 2."""
    return Tensor(shape, "float32", Recipe("distinct", seed, -2, 2), **fields)
