"""What each operand and extent of a call is for, as the registry of operators says.

A role is a named extent, such as `out_channels`. Its definition is a Python expression over the call's
arguments. The same text is evaluated on a Program here, and written into a guard to run on real tensors.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache
from types import CodeType
from typing import Any

from .graph import GRADIENT, Node, Program, Ref
from .operators import operator_of

PER_AXIS_ROLES = frozenset({"kernel"})
AXIS_ARGUMENTS = ("dim", "axis")

IMPLIED: Mapping[str, Any] = {
    **dict.fromkeys(("groups", "group"), 1),
    **dict.fromkeys(("transA", "transB"), 0),
    "enable_gqa": False,
    **dict.fromkeys(("strides", "dilations"), (1,)),
    **dict.fromkeys(("pads", "output_padding"), (0,)),
}
"""What an argument means when it is left out, in every operator that has it."""

_LONGEST_SETTING = 32


def slots(node: Node) -> Iterator[tuple[str, str]]:
    """Each tensor operand: its argument, such as "weight" or "tensors[1]", and the value's name."""
    for key, arg in node.args.items():
        if isinstance(arg, Ref):
            yield key, arg.name
        elif isinstance(arg, tuple):
            yield from ((f"{key}[{i}]", item.name) for i, item in enumerate(arg) if isinstance(item, Ref))


def data_slots(node: Node) -> list[str]:
    """The operands that a call computes on: no indices, masks or shapes."""
    own = operator_of(node)
    keys = ((slot, slot.partition("[")[0]) for slot, _ in slots(node))
    return [slot for slot, key in keys if key not in own.indices and key not in own.controls]


def roles_of(node: Node) -> Mapping[str, str]:
    """The expression for each named extent or property of a call, the most telling first."""
    return {**operator_of(node).roles, **_axis_roles(node)}


def has_named_extents(node: Node) -> bool:
    """Whether the operator has roles of its own, beyond those of an axis."""
    return bool(operator_of(node).roles)


def axis_of(node: Node) -> int | None:
    """The one axis that a call works along, if it names one."""
    for key in AXIS_ARGUMENTS:
        value = node.args.get(key)
        value = value[0] if isinstance(value, tuple) and len(value) == 1 else value
        if type(value) is int:
            return value
    return operator_of(node).default_axis


def axis_source(node: Node) -> str:
    """The expression for `axis_of`."""
    key = next((key for key in AXIS_ARGUMENTS if key in node.args), str(axis_of(node)))
    return f"{key}[0]" if isinstance(node.args.get(key), tuple) else key


def axes_source(node: Node, operand: str) -> str:
    """The expression for the axes that a call like this one works along. It may name several, or none."""
    key = next((key for key in AXIS_ARGUMENTS if key in node.args), None)
    if key is None:
        return f"[{axis_of(node)}]"
    if isinstance(node.args[key], tuple):
        return f"({key} or range({operand}.ndim))"
    return f"(range({operand}.ndim) if {key} is None else [{key}])"


def _axis_roles(node: Node) -> dict[str, str]:
    data = next(slots(node), ("", ""))[0]
    if not data or axis_of(node) is None:
        return {}
    axis = axis_source(node)
    rank = f"max(len({data}.shape), 1)"
    return {
        "axis_length": f"(*{data}.shape, 1)[{axis} % {rank}]",
        "along_last_axis": f"({axis} + 1) % {rank} == 0",
        "along_first_axis": f"{axis} % {rank} == 0",
        "negative_axis": f"{axis} < 0",
    }


def evaluate_role(expression: str, arguments: Mapping[str, Any]) -> Any:
    """The value of a role's expression. Raises LookupError if the call lacks what the expression reads."""
    try:
        # The text is ours, but for the keys of operands, which `store` admits only if they are names.
        return eval(_compiled(expression), {"__builtins__": {"len": len, "max": max}}, arguments)
    except (NameError, TypeError, AttributeError, SyntaxError) as error:
        raise LookupError(expression) from error


@cache
def _compiled(expression: str) -> CodeType:
    return compile(expression, "<role>", "eval")


def index_inputs(program: Program) -> frozenset[str]:
    """The inputs whose values are places in another operand."""
    return frozenset(
        name
        for node in program.nodes
        for slot, name in slots(node)
        if name in program.inputs
        and program.inputs[name].dtype in ("int32", "int64")
        and slot.partition("[")[0] in operator_of(node).indices
    )


def named_indices(node: Node) -> dict[str, int]:
    """The attributes that single out one index. A negative `padding_idx` names none; `ignore_index` does."""
    numbers = ((key, arg) for key, arg in node.args.items() if type(arg) is int)
    return {key: arg for key, arg in numbers if key.endswith("_index") or (key.endswith("_idx") and arg >= 0)}


def setting_inputs(program: Program) -> frozenset[str]:
    """The inputs that stand for attributes, as ONNX's shapes, axes and pads do."""
    return frozenset(
        name
        for node in program.nodes
        if (settings := operator_of(node).settings)
        for slot, name in slots(node)
        if slot in settings
        and name in program.inputs
        and len(program.inputs[name].shape) <= 1
        and program.inputs[name].size <= _LONGEST_SETTING
    )


def matched_scalars(program: Program) -> frozenset[str]:
    """A graph's constant scalars, such as an exponent of 2. Optimisers match on them, as on attributes."""
    if sum(node.op != GRADIENT for node in program.nodes) < 2:
        return frozenset()
    return frozenset(name for name, tensor in program.inputs.items() if tensor.constant and not tensor.shape)


def data_inputs(program: Program) -> list[str]:
    """The inputs that may hold any values."""
    special = index_inputs(program) | setting_inputs(program)
    return [name for name in program.inputs if name not in special]
