"""What the operands and extents of an operator mean, in the field's own words.

A role is a Python expression over a call's arguments. The same text is evaluated on a Program here,
and written into a guard, where it meets real tensors.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache
from types import CodeType
from typing import Any

from .graph import GRADIENT, Node, Program, Ref


def _convolution(data: str, weight: str, groups: str, transposed: bool | str) -> dict[str, str]:
    whole, grouped = f"{weight}.shape[0]", f"{weight}.shape[1] * {groups}"

    def either(plain: str, flipped: str) -> str:
        if isinstance(transposed, str):
            return f"({flipped} if {transposed} else {plain})"
        return flipped if transposed else plain

    return {
        "out_channels": either(whole, grouped),
        "in_channels": either(grouped, whole),
        "depthwise": f"1 < {groups} == {either(grouped, whole)}",
        "kernel": f"{weight}.shape[2:]",
        "kernel_width": f"{weight}.shape[-1]",
        "batch": f"({data}.shape[0] if len({data}.shape) == len({weight}.shape) else 1)",
        "width": f"{data}.shape[-1]",
    }


def _product(left: str, columns: str) -> dict[str, str]:
    return {"K": f"{left}.shape[-1]", "M": f"(1, *{left}.shape)[-2]", "N": columns}


def _batched(left: str, right: str) -> dict[str, str]:
    columns = f"({right}.shape[-1] if len({right}.shape) > 1 else 1)"
    outer = (f"max((1, 1, 1, *{left}.shape)[{axis}], (1, 1, 1, *{right}.shape)[{axis}])" for axis in (-4, -3))
    return {**_product(left, columns), "batch": f"({' * '.join(outer)})"}


def _attention(query: str, key: str) -> dict[str, str]:
    return {
        "head_size": f"{query}.shape[-1]",
        "queries": f"{query}.shape[-2]",
        "keys": f"{key}.shape[-2]",
        "heads": f"(1, *{query}.shape)[-3]",
        "fewer_queries_than_keys": f"{query}.shape[-2] < {key}.shape[-2]",
        "more_queries_than_keys": f"{query}.shape[-2] > {key}.shape[-2]",
    }


def _image(data: str) -> dict[str, str]:
    return {"channels": f"{data}.shape[1]", "batch": f"{data}.shape[0]"}


_ROLES: dict[str, Mapping[str, str]] = {
    **{f"aten.conv{n}d": _convolution("input", "weight", "groups", False) for n in "123"},
    **{f"aten.conv_transpose{n}d": _convolution("input", "weight", "groups", True) for n in "123"},
    "aten.convolution": _convolution("input", "weight", "groups", "transposed"),
    "aten.convolution_backward": _convolution("input", "weight", "groups", "transposed"),
    "Conv": _convolution("X", "W", "group", False),
    "ConvTranspose": _convolution("X", "W", "group", True),
    "ConvInteger": _convolution("x", "w", "group", False),
    "QLinearConv": _convolution("x", "w", "group", False),
    "aten.mm": _product("self", "mat2.shape[-1]"),
    "aten.addmm": _product("mat1", "mat2.shape[-1]"),
    "aten.linear": _product("input", "(1, *weight.shape)[-2]"),
    "aten.bmm": _batched("self", "mat2"),
    "aten.baddbmm": _batched("batch1", "batch2"),
    "aten.matmul": _batched("self", "other"),
    "MatMul": _batched("A", "B"),
    "MatMulInteger": _batched("A", "B"),
    "QLinearMatMul": _batched("a", "b"),
    "Gemm": {"K": "A.shape[1 - transA]", "M": "A.shape[transA]", "N": "B.shape[1 - transB]"},
    "aten.scaled_dot_product_attention": _attention("query", "key"),
    **dict.fromkeys(("aten.batch_norm", "aten.group_norm", "aten.instance_norm"), _image("input")),
    **dict.fromkeys(("MaxPool", "AveragePool", "BatchNormalization", "GroupNormalization"), _image("X")),
}

PER_AXIS_ROLES = frozenset({"kernel"})
AXIS_ARGUMENTS = ("dim", "axis")

IMPLIED: Mapping[str, Any] = {
    **dict.fromkeys(("groups", "group"), 1),
    **dict.fromkeys(("transA", "transB"), 0),
    **dict.fromkeys(("strides", "dilations"), (1,)),
    **dict.fromkeys(("pads", "output_padding"), (0,)),
}
"""What an argument means when it is left out, in every operator that has it."""

_LAST_AXIS_OPS = frozenset({"Softmax", "LogSoftmax", "Hardmax", "LayerNormalization", "TopK"})
_INDICES = frozenset({"index", "indices", "target", "labels", "I", "position_ids"})
_SETTINGS = frozenset(
    {"shape", "pads", "axes", "axis", "starts", "ends", "steps", "sizes", "scales", "roi", "split"}
    | {"repeats", "K", "k", "depth", "output_shape", "image_shape", "block_shape", "size"}
)
_NO_DATA = _INDICES | _SETTINGS | {"condition", "mask", "offsets"}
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
    return [slot for slot, _ in slots(node) if slot.partition("[")[0] not in _NO_DATA]


def roles_of(node: Node) -> Mapping[str, str]:
    """The expression for each named extent or property of a call, the most telling first."""
    return {**_ROLES.get(node.op, {}), **_axis_roles(node)}


def has_named_extents(node: Node) -> bool:
    return node.op in _ROLES


def axis_of(node: Node) -> int | None:
    """The one axis that a call works along, if it names one."""
    for key in AXIS_ARGUMENTS:
        value = node.args.get(key)
        value = value[0] if isinstance(value, tuple) and len(value) == 1 else value
        if type(value) is int:
            return value
    return -1 if node.op in _LAST_AXIS_OPS else None


def _axis_roles(node: Node) -> dict[str, str]:
    data = next(slots(node), ("", ""))[0]
    if not data or axis_of(node) is None:
        return {}
    key = next((key for key in AXIS_ARGUMENTS if key in node.args), "-1")
    axis = f"{key}[0]" if isinstance(node.args.get(key), tuple) else key
    rank = f"max(len({data}.shape), 1)"
    return {
        "axis_length": f"(*{data}.shape, 1)[{axis} % {rank}]",
        "along_last_axis": f"({axis} + 1) % {rank} == 0",
        "along_first_axis": f"{axis} % {rank} == 0",
        "negative_axis": f"{axis} < 0",
    }


def evaluate_role(expression: str, arguments: Mapping[str, Any]) -> Any:
    """Raises LookupError if the call lacks what the expression reads."""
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
        if slot.partition("[")[0] in _INDICES
        and name in program.inputs
        and program.inputs[name].dtype in ("int32", "int64")
    )


def setting_inputs(program: Program) -> frozenset[str]:
    """The ONNX inputs that are attributes in all but name: a shape, axes, pads."""
    if program.dialect != "onnx":
        return frozenset()
    return frozenset(
        name
        for node in program.nodes
        for slot, name in slots(node)
        if (slot in _SETTINGS or node.op == "ConstantOfShape")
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
