"""What PyTorch says of an operator: its arguments, what it writes to, its tags."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

from ... import _custom
from ..._errors import InvalidProgram
from ..._program import GRADIENT, Arg, Node, Ref, Symbol

REQUIRES_GRAD = "aten.requires_grad_"
NAMESPACES = ("aten", "prims", "higher_order")
FLEX_ATTENTION = "higher_order.flex_attention"

# A stored Program is data, so it may call nothing that reaches outside its tensors.
_OUTSIDE = frozenset(
    {"from_file", "save", "_print", "warn", "manual_seed", "backward", "_backward", "set_grad_enabled"}
)
_STATISTICS = ("running_mean", "running_var")
_SYMBOL_TYPES = {"dtype": torch.dtype, "memory_format": torch.memory_format, "layout": torch.layout}


@dataclass(frozen=True, eq=False)
class AtenSignature:
    """One overload of an operator, and what its schema says."""

    overload: Any
    names: tuple[str, ...]
    positional: tuple[str, ...]
    defaults: Mapping[str, Arg]
    writes: tuple[str, ...]  # as declared; `written` knows more
    returns: tuple[str, ...]  # the type of each result
    pointwise: bool
    views: bool  # may return a view of an operand
    reshapes: bool  # changes an operand's shape or strides in place, not its values
    seeded: bool  # may draw random numbers


class _FlexAttention:
    """Stands in for the overload of flex attention, whose own arguments are functions."""

    tags = ()
    _schema = torch._C.parse_schema(  # type: ignore[attr-defined]
        "flex_attention(Tensor query, Tensor key, Tensor value, Tensor[] captured, str? score_mod=None, "
        "str? mask_mod=None, float? scale=None, int[] block_size=[128, 128], bool return_lse=False) "
        "-> (Tensor, Tensor)"
    )


def signature(node: Node) -> AtenSignature:
    return lookup(node.op, node.variant)


@cache
def lookup(op: str, variant: str = "") -> AtenSignature:
    """Raises InvalidProgram unless `op` ("aten.add") has that overload ("Tensor", or "")."""
    namespace, _, name = op.partition(".")
    if op in _custom.KERNELS:  # as with a view, the reference makes the call as it is
        names, returns = tuple(_custom.KERNELS[op].names), ("List[Tensor]",)
        return AtenSignature(
            None, names, (), {}, (), returns, False, views=True, reshapes=False, seeded=False
        )
    if _custom.is_kernel(op):
        raise InvalidProgram(f"{op} is your own kernel: name its file with --operators")
    overload: Any = _FlexAttention if op == FLEX_ATTENTION else None
    variant, _, kernels = variant.partition("@")
    if kernels and not {*kernels.split(",")} <= {*torch.nn.attention.SDPBackend.__members__}:
        raise InvalidProgram(f"PyTorch has no attention kernel {kernels!r}")
    if namespace not in NAMESPACES and op not in _custom.TORCH:
        raise InvalidProgram(f"{op} is a custom operator: give its meaning with --operators")
    if name.isidentifier() and (name not in _OUTSIDE or op in _custom.TORCH):
        packet = getattr(getattr(torch.ops, namespace), name, None)
        if isinstance(packet, torch._ops.OpOverloadPacket) and (variant or "default") in packet.overloads():
            overload = getattr(packet, variant or "default")
    if overload is None and op in _custom.TORCH:
        raise InvalidProgram(f"{op} is not defined: import its library where you register its meaning")
    if overload is None:
        raise InvalidProgram(
            f"PyTorch {torch.__version__} has no tensor operator {op}.{variant or 'default'}"
        )
    schema = overload._schema
    arguments = schema.arguments
    return AtenSignature(
        overload,
        names=tuple(arg.name for arg in arguments),
        positional=tuple(arg.name for arg in arguments if not arg.kwarg_only),
        defaults={arg.name: _default_of(arg) for arg in arguments if arg.has_default_value()},
        writes=tuple(arg.name for arg in arguments if arg.alias_info and arg.alias_info.is_write),
        returns=tuple(str(result.type) for result in schema.returns),
        pointwise=torch.Tag.pointwise in overload.tags,
        views=any(arg.alias_info and not arg.alias_info.is_write for arg in arguments),
        reshapes=torch.Tag.inplace_view in overload.tags,
        seeded=torch.Tag.nondeterministic_seeded in overload.tags,
    )


def _default_of(argument: Any) -> Arg:
    value = argument.default_value
    if isinstance(value, int) and "MemoryFormat" in str(argument.real_type):
        return Symbol("memory_format", ("contiguous_format", "preserve_format")[value])
    if isinstance(value, int) and "ScalarType" in str(argument.real_type):
        return to_symbol(torch.ops.aten.empty([], dtype=value).dtype)
    return tuple(value) if isinstance(value, list) else value


def defaults(node: Node, opsets: Mapping[str, int] | None = None) -> Mapping[str, Arg]:
    """The value of each argument that may be left out."""
    return {} if node.op == GRADIENT else signature(node).defaults


def written(node: Node) -> tuple[str, ...]:
    """The arguments whose values the call changes."""
    if node.op in (GRADIENT, REQUIRES_GRAD):
        return ()
    declared = signature(node)
    # The normalisations update their statistics without saying so in their schema.
    updates = "momentum" in declared.names and node.args.get("training", node.args.get("use_input_stats"))
    if updates:
        hidden = tuple(name for name in _STATISTICS if node.args.get(name) is not None)
        return tuple(dict.fromkeys(declared.writes + hidden))
    return () if declared.reshapes else declared.writes


def gives_views(node: Node) -> bool:
    """Whether its results may share memory with its first operand, or with those that it changes."""
    return node.op not in (GRADIENT, REQUIRES_GRAD) and (
        signature(node).views or bool(signature(node).writes)
    )


def call_positionally(function: Callable[..., Any], declared: AtenSignature, args: Mapping[str, Any]) -> Any:
    """Call a function that stands in for the operator. It gets every argument, the defaults too."""
    given = {
        key: from_symbol(arg) if isinstance(arg, Symbol) else arg for key, arg in declared.defaults.items()
    }
    given |= args
    return function(*[given.pop(key) for key in declared.positional], **given)


def qualified_name(node: Node) -> str:
    """The operator's name with its namespace."""
    return node.op


def copy_node(source: str, result: str) -> Node:
    """A node that copies a value."""
    return Node("aten.clone", {"self": Ref(source)}, (result,))


def without_argument(node: Node, key: str) -> Iterator[Node]:
    """The ways to leave an argument out: omitted, as None, or by calling another overload."""
    rest = {other: arg for other, arg in node.args.items() if other != key}
    yield replace(node, args=rest)
    if not isinstance(node.args[key], bool):  # PyTorch would read None as False
        yield replace(node, args={**node.args, key: None})
    if node.variant:  # `out` and `out_dtype` make overloads of their own
        plain = node.variant.removesuffix("out").removesuffix("_")
        for variant in dict.fromkeys([plain, "", "Tensor"]):
            if variant != node.variant:
                yield replace(node, args=rest, variant=variant)


def to_symbol(value: torch.dtype | torch.memory_format | torch.layout | torch.device) -> Symbol:
    if isinstance(value, torch.device):
        return Symbol("device", "device")
    kind = next(kind for kind, cls in _SYMBOL_TYPES.items() if isinstance(value, cls))
    return Symbol(kind, str(value).removeprefix("torch."))


@cache
def from_symbol(symbol: Symbol) -> Any:
    """What a Symbol means to the reference, whose device is the CPU."""
    if symbol.kind == "device":
        return torch.device("cpu")
    value = vars(torch).get(symbol.name)
    if not isinstance(value, _SYMBOL_TYPES.get(symbol.kind, ())):
        raise InvalidProgram(f"PyTorch has no {symbol.kind} {symbol.name!r}")
    return value


def without_defaults(declared: AtenSignature, args: Mapping[str, Arg]) -> dict[str, Arg]:
    """The arguments that a person would have to write."""
    redundant = {"layout": to_symbol(torch.strided), "pin_memory": False}
    return {
        key: arg
        for key, arg in args.items()
        if not (
            key in declared.defaults
            and (_identical(arg, declared.defaults[key]) or (key, arg) in redundant.items())
        )
    }


def _identical(left: Arg, right: Arg) -> bool:
    return type(left) is type(right) and bool(left == right)
