"""The ONNX cases of `opvet backends --check`. The module is a `ConformanceSamples`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..._program import Layout, Node, Program, Ref, Tensor
from ..conformance import HostCase
from . import encode, evaluate

DTYPES = ("int4", "uint4", "string")
OPSETS = {"": 21}
LAYOUTS: Mapping[str, Layout] = {}
_X = Ref("x")
_NO_DOMAIN = "opvet_no_such_thing"


def binary(op: str, left: str, right: str, result: str = "y") -> Node:
    return Node(op.title(), {"A": Ref(left), "B": Ref(right)}, (result,))


def copies(rank: int) -> list[Node]:
    nodes = [Node("Transpose", {"data": _X}, ("y",))] if rank > 1 else []
    nodes += [Node("Concat", {"inputs": (_X, _X), "axis": 0}, ("y",))] if rank else []
    return [*nodes, Node("Identity", {"input": _X}, ("y",))]


def programs() -> Mapping[str, Program]:
    return {}


def unknown_operator(subtraction: Program) -> Mapping[str, Any]:
    node = replace(subtraction.nodes[0], op="Unheard", variant=_NO_DOMAIN)
    unknown = replace(subtraction, nodes=(node,), opsets={**OPSETS, _NO_DOMAIN: 1})
    return encode(unknown, evaluate(subtraction))


def host_cases(subtraction: Program, host_only: str, fuses: bool) -> Iterator[HostCase]:
    join = Node("StringConcat", {"X": _X, "Y": _X}, ("y",))
    strings = Program("onnx", {"x": Tensor.of(["a", "b"])}, (join,), ("y",), OPSETS)
    yield HostCase("strings", encode(strings, None))
