"""The names of PyTorch's operators and of their arguments. This module is a `Vocabulary`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

import torch

from ..._errors import InvalidProgram, UsageError, did_you_mean
from ..._program import GRADIENT, Arg, Node
from .schema import FLEX_ATTENTION, NAMESPACES, lookup, signature
from .source import GRADIENT_ARGUMENTS


def _registered() -> set[str]:
    return {name.partition(".")[0].replace("::", ".") for name in torch._C._dispatch_get_all_op_names()}


@cache
def standard_operators() -> frozenset[str]:
    return frozenset(op for op in _registered() if op.startswith("aten."))


@cache
def _with_kernels() -> frozenset[str]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    return frozenset(name.partition(".")[0].replace("::", ".") for name in names)


def has_own_kernel(op: str) -> bool:
    """The CPU speaks for all devices, so that the answer is the same on every machine."""
    return op in _with_kernels() or op not in standard_operators()


@cache
def arguments(op: str) -> dict[str, Arg]:
    if op == GRADIENT:
        return dict.fromkeys(GRADIENT_ARGUMENTS)
    namespace, _, name = op.partition(".")
    try:
        overloads = [""] if op == FLEX_ATTENTION else getattr(getattr(torch.ops, namespace), name).overloads()
        signatures = [lookup(op, "" if overload == "default" else overload) for overload in overloads]
    except (AttributeError, RuntimeError, InvalidProgram):
        raise ValueError(f"PyTorch has no operator {op!r}.{did_you_mean(op, _registered())}") from None
    found: dict[str, Arg] = {name: None for each in signatures for name in each.names}
    for each in reversed(signatures):
        found |= {name: default for name, default in each.defaults.items() if default is not None}
    return found


def operand_dtypes(node: Node, key: str, opsets: Mapping[str, int]) -> None:
    return None


def require_harmless(node: Node) -> None:
    """A node becomes Python source, so its operator and its arguments must be those of a schema."""
    try:
        known = node.args.keys() if node.op == GRADIENT else signature(node).names
    except InvalidProgram as error:
        if node.op.partition(".")[0] not in NAMESPACES:  # the file need not be damaged
            raise UsageError(f"A stored finding cannot be opened. {error}.") from error
        raise ValueError(str(error)) from error
    if strange := node.args.keys() - set(known):
        raise ValueError(f"{node.op} has no argument {min(strange)!r}")
