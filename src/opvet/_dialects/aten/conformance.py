"""The ATen cases of `opvet backends --check`. The module is a `ConformanceSamples`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ..._program import GRADIENT, Layout, Node, Program, Ref, Symbol
from ..conformance import HostCase, ordinary
from . import encode

DTYPES = ()
OPSETS: Mapping[str, int] = {}
LAYOUTS = {
    "transposed": Layout.transposed(4),
    "channels-last": Layout.channels_last(4),
    "sliced": Layout(gaps=(0, 0, 3, 1)),
    "offset": Layout(offset=3),
    "broadcast": Layout(broadcast=(1,)),
}
_X = Ref("x")
_HOST_KERNEL = """\
library = torch.library.Library("opvet_check", "FRAGMENT")
if not hasattr(torch.ops.opvet_check, "subtract"):
    library.define("subtract(Tensor x, Tensor w) -> Tensor")
    library.impl("subtract", torch.sub, "CPU")

"""


def binary(op: str, left: str, right: str, result: str = "y") -> Node:
    return Node(f"aten.{op}", {"self": Ref(left), "other": Ref(right)}, (result,), "Tensor")


def copies(rank: int) -> list[Node]:
    contiguous = Symbol("memory_format", "contiguous_format")
    clone = Node("aten.clone", {"self": _X, "memory_format": contiguous}, ("y",))
    return [Node("aten.cat", {"tensors": (_X, _X)}, ("y",)), clone] if rank else [clone]


def programs() -> Mapping[str, Program]:
    written = {"x": ordinary(2, 3), "w": ordinary(3, seed=1)}
    tracked = {"x": ordinary(4, requires_grad=True), "w": ordinary(4, seed=1), "g": ordinary(4, seed=2)}
    gradient = Node(GRADIENT, {"outputs": (Ref("p"),), "inputs": (_X,), "grad_outputs": (Ref("g"),)}, ("y",))
    return {
        "in place": Program("aten", written, (binary("add_", "x", "w"),), ("y",)),
        "backward": Program("aten", tracked, (binary("mul", "x", "w", "p"), gradient), ("y",)),
    }


def unknown_operator(subtraction: Program) -> Mapping[str, Any]:
    return _returning(subtraction, "torch.ops.aten._coalesce.default(x - w)")  # no dense tensor has it


def host_cases(subtraction: Program, host_only: str, fuses: bool) -> Iterator[HostCase]:
    if host_only:
        yield HostCase(host_only, _returning(subtraction, f"torch.ops.{host_only}(x - w)"))
    elif not fuses:
        yield HostCase("a result on the CPU", _returning(subtraction, "x.cpu() - w.cpu()"))
        case = _returning(subtraction, "torch.ops.opvet_check.subtract(x, w)", _HOST_KERNEL)
        yield HostCase("a kernel that only the CPU has", case, avoidable=False)


def _returning(subtraction: Program, expression: str, before: str = "") -> Mapping[str, Any]:
    return encode(subtraction, None) | {"source": f"{before}def model(x, w):\n    return ({expression},)\n"}
