"""The Program: a list of operator calls with their inputs. Every case, model and finding is one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

from .tensor import Tensor

DIALECTS = ("aten", "onnx")

GRADIENT = "autograd.grad"
"""The ATen node that runs backward. Its `outputs`, `inputs` and `grad_outputs` are tuples of Refs."""


@dataclass(frozen=True)
class Ref:
    """A use of a Program's input or of an earlier node's output."""

    name: str


@dataclass(frozen=True)
class Symbol:
    """A named constant. `kind` is "dtype" (both dialects), "memory_format", "layout" or "device"."""

    kind: str
    name: str  # for a device, "device" means the one under test and "cpu" the host


@dataclass(frozen=True)
class Blob:
    """A serialised ONNX attribute that is no plain number or text: a subgraph, a tensor, a type."""

    data: bytes = field(repr=False)
    captures: tuple[tuple[str, Ref], ...] = ()  # outer values that a subgraph reads, by its name for them


Arg: TypeAlias = Any
"""A Ref, Symbol, Blob, None, bool, int, float, complex or str, or a tuple of these."""


def refs_in(arg: Arg) -> Iterator[Ref]:
    """The values that an argument uses."""
    if isinstance(arg, Ref):
        yield arg
    elif isinstance(arg, tuple):
        for item in arg:
            yield from refs_in(item)
    elif isinstance(arg, Blob):
        yield from (ref for _, ref in arg.captures)


def _renamed(arg: Arg, rename: Callable[[str], str]) -> Arg:
    if isinstance(arg, Ref):
        return Ref(rename(arg.name))
    if isinstance(arg, tuple):
        return tuple(_renamed(item, rename) for item in arg)
    if isinstance(arg, Blob):
        return Blob(arg.data, tuple((inner, Ref(rename(ref.name))) for inner, ref in arg.captures))
    return arg


@dataclass(frozen=True, eq=False)
class Node:
    """One operator call. Arguments go by their names in the operator's schema; defaults may be left out.

    ATen: `Node("aten.add", {"self": Ref("x"), "other": Ref("y"), "alpha": 2}, ("z",), "Tensor")`. The
    outputs are the tensors returned, flattened. An in-place call's output is a new name for its target.

    ONNX: `Node("Conv", {"X": Ref("x"), "W": Ref("w"), "pads": (1, 1)}, ("y",))`. The inputs are the
    arguments that are a Ref, None (left out) or a tuple of Refs (variadic), in the order given; the
    rest are attributes.

    An output named "" is not wanted.
    """

    op: str
    args: Mapping[str, Arg]
    outputs: tuple[str, ...]
    # The ATen overload ("" is the default one), or the ONNX domain. The attention kernels that a user has
    # chosen follow an "@".
    variant: str = ""
    name: str = ""  # in the user's model
    no_grad: bool = False  # ATen: runs under `torch.no_grad()` in a Program that has gradients
    # ATen: the Python functions through which a user's model made the call, such as "torch.Tensor.bmm", with
    # spaces between. It is "torch.ops" if there was none, and empty if any might be used.
    via: str = ""

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """The names of the values used, each once, in order."""
        return tuple(dict.fromkeys(ref.name for arg in self.args.values() for ref in refs_in(arg)))

    @property
    def overload(self) -> str:
        return self.variant.partition("@")[0]

    @property
    def key(self) -> str:
        """A text that identifies the node in its Program: the names of its outputs."""
        return ",".join(self.outputs)

    def renamed(self, rename: Callable[[str], str]) -> Node:
        """The same call on values of other names."""
        args = {key: _renamed(arg, rename) for key, arg in self.args.items()}
        return replace(self, args=args, outputs=tuple(name and rename(name) for name in self.outputs))


@dataclass(frozen=True, eq=False)
class Program:
    """Nodes run in order. Outputs, and the inputs written to, are read after the last node."""

    dialect: str  # one of DIALECTS
    inputs: Mapping[str, Tensor]  # constants too
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    opsets: Mapping[str, int] = field(default_factory=dict)  # ONNX: version by domain
    earlier: tuple[Program, ...] = ()  # run first in the same process, their results unread
    options: Mapping[str, str] = field(default_factory=dict)  # its own choices among a backend's `axes`
    same_model: bool = False  # whether the `earlier` calls run on the same loaded model: see `sequence`

    @property
    def ops(self) -> tuple[str, ...]:
        """The operators, each once, in order."""
        return tuple(dict.fromkeys(node.op for node in self.nodes))

    @property
    def elements(self) -> int:
        """The total size of the inputs and constants."""
        return sum(tensor.size for tensor in self.inputs.values())

    @property
    def private(self) -> bool:
        """Whether it, or an earlier one, holds values of the user's."""
        own = any(tensor.private for tensor in self.inputs.values())
        return own or any(program.private for program in self.earlier)

    def without_earlier(self) -> Program:
        """Its last call alone."""
        return replace(self, earlier=(), same_model=False)

    def renamed(self, rename: Callable[[str], str]) -> Program:
        return replace(
            self,
            inputs={rename(name): tensor for name, tensor in self.inputs.items()},
            nodes=tuple(node.renamed(rename) for node in self.nodes),
            outputs=tuple(map(rename, self.outputs)),
        )
