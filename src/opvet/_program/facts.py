"""The facts of a call that a trigger's conditions can test: extents, dtypes, attributes, values."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from . import dtypes, roles
from .graph import GRADIENT, Arg, Blob, Node, Program, Symbol, refs_in
from .layout import Layout
from .measures import MEASURES
from .operators import operator_of
from .tensor import Storage, Tensor

ANY_OPERAND = "an operand"  # what a fact of values speaks of if it names no argument
RELATIONS = {"equal": "==", "less": "<"}  # the kinds of fact that compare two extents
SIZES = ("size", "outer size", "inner size")  # those that count elements, along all axes or some
_KEPT_ELEMENTS = 1 << 12  # of an operand whose values a Call keeps


class Call:
    """A node with the tensors of those operands that are known. Facts are read from it."""

    def __init__(self, node: Node, tensors: Mapping[str, Tensor], program: Program) -> None:
        self.node = node
        self.program, self.opsets, self.options = program, program.opsets, program.options
        self.operands = {slot: tensors[name] for slot, name in roles.slots(node) if name in tensors}
        self._rows: dict[str, np.ndarray] = {}
        self._role_values: dict[str, Any] = {}

    @cached_property
    def arguments(self) -> Mapping[str, Any]:
        found = dict(roles.IMPLIED)
        for key, arg in self.node.args.items():
            found[key] = self.operands.get(key, arg)
            if isinstance(arg, tuple) and any(refs_in(arg)):
                found[key] = [self.operands.get(f"{key}[{index}]") for index in range(len(arg))]
        return found

    @cached_property
    def roles(self) -> Mapping[str, str]:
        return roles.roles_of(self.node)

    def role(self, name: str) -> Any:
        if name not in self._role_values:
            self._role_values[name] = plain(roles.evaluate_role(self.roles[name], self.arguments))
        return self._role_values[name]

    def rows(self, slot: str) -> np.ndarray:
        """An operand's real values in float64, with the axis that the call works along last.

        Without a slot, the values of all data operands as one row.
        """
        rows = self._rows[slot] if slot in self._rows else self._read_rows(slot)
        if rows.size <= _KEPT_ELEMENTS:
            self._rows[slot] = rows
        return rows

    def _read_rows(self, slot: str) -> np.ndarray:
        if not slot and (data := roles.data_slots(self.node)):
            return np.concatenate([self.rows(each).ravel() for each in data])
        values = self.operands[slot].values
        if values.dtype.kind in "OUS" or not values.size:
            raise LookupError(slot)
        values = np.atleast_1d(dtypes.widen(values).real.astype(np.float64, copy=False))
        axis = roles.axis_of(self.node)
        if axis is None:  # none is named, and a single element is no row
            values = np.atleast_1d(values.squeeze())
        return np.moveaxis(values, -1 if axis is None else axis % values.ndim, -1)


@dataclass(frozen=True)
class Fact:
    """One property of a call, such as `weight.shape[0]`. A list of equal items reads as one number."""

    kind: str  # a key of KINDS
    arg: str = ""  # the argument that it reads, such as "weight" or "tensors[1]"; or a role's name
    axis: int = 0  # of an extent, or the place in an attribute
    node: int = 0  # which of a trigger's nodes
    factors: tuple[Fact, ...] = ()  # of a product, or the two sides of a relation
    default: Any = field(default=None, compare=False)  # of an attribute that is left out
    per_axis: bool = field(default=False, compare=False)  # the attribute is a list

    def read(self, call: Call) -> Any:
        """Raises LookupError if the call does not tell."""
        return KINDS[self.kind].read(self, call)

    def __str__(self) -> str:
        if self.kind == "product":
            return " * ".join(map(str, self.factors))
        return KINDS[self.kind].text.format(*self.factors, arg=self.arg or ANY_OPERAND, axis=self.axis)

    def source(self, node: Node) -> str | None:
        """Python for this fact, over the arguments of an ATen call like `node` by their schema names.

        None if the arguments' metadata does not tell, or if this operator has no such thing.
        """
        if self.kind == "role":
            return roles.roles_of(node).get(self.arg)
        if self.factors:
            parts = [factor.source(node) for factor in self.factors]
            sign = RELATIONS.get(self.kind, "*")
            return None if None in parts else f" {sign} ".join(f"({part})" for part in parts)
        operands = "".join(f"{slot}, " for slot in roles.data_slots(node))
        if self.kind == "axis strided" and roles.axis_of(node) is None:
            return None
        if self.kind == "named index" and not self.arg.endswith("_idx"):  # any `ignore_index` may be met
            return None
        axes = roles.axes_source(node, self.arg)
        names = {"arg": self.arg, "axis": self.axis, "axes": axes, "operands": operands}
        return KINDS[self.kind].source.format(**names) or None


@dataclass(frozen=True)
class FactKind:
    """How one kind of fact is read from a call, shown to a user, and written into a guard."""

    read: Callable[[Fact, Call], Any]
    text: str
    denial: str = ""  # the text when a yes-or-no fact is false
    source: str = ""
    of_values: bool = False  # it reads an operand's elements, which is slow


def plain(arg: Arg) -> Any:
    """An attribute as JSON can hold it; a list of equal items is that item."""
    if isinstance(arg, tuple | list):
        items = tuple(map(plain, arg))
        return items[0] if len(set(items)) == 1 else items
    if isinstance(arg, Symbol):
        return arg.name
    if isinstance(arg, complex | bytes) or (isinstance(arg, float) and not math.isfinite(arg)):
        return repr(arg)
    return arg


def _argument(fact: Fact, call: Call) -> Any:
    if fact.arg in call.operands:
        tensor = call.operands[fact.arg]
        if tensor.size > 64 or fact.arg not in operator_of(call.node).settings:
            raise LookupError(fact.arg)
        return tuple(tensor.values.ravel().tolist())
    arg = call.node.args.get(fact.arg)
    if isinstance(arg, Blob) or any(refs_in(arg)):
        raise LookupError(fact.arg)
    return fact.default if arg is None else arg


def _item(fact: Fact, call: Call) -> Any:
    value = plain(_argument(fact, call))
    return value[fact.axis] if isinstance(value, tuple) else value


def _unequal(fact: Fact, call: Call) -> bool:
    value = plain(_argument(fact, call))
    if not isinstance(value, tuple):
        return False
    half = len(value) // 2
    return len(set(zip(value[:half], value[half:], strict=False) if fact.arg == "pads" else value)) > 1


def _asymmetric(fact: Fact, call: Call) -> bool:
    """ONNX lists all the beginnings, then all the ends."""
    value = plain(_argument(fact, call))
    return isinstance(value, tuple) and value[: len(value) // 2] != value[len(value) // 2 :]


def _extents(fact: Fact, call: Call) -> list[int]:
    factors = [factor.read(call) for factor in fact.factors]
    if not all(isinstance(factor, int) for factor in factors):
        raise LookupError(fact)
    return factors


def _operand_dtypes(call: Call) -> set[str]:
    return {call.operands[slot].dtype for slot in roles.data_slots(call.node)}


def _broadcasts(_: Fact, call: Call) -> bool:
    return len({call.operands[slot].shape for slot in roles.data_slots(call.node)}) > 1


def _is_differentiated(fact: Fact, call: Call) -> bool:
    if fact.arg not in (names := dict(roles.slots(call.node))):
        return False
    name, program = names[fact.arg], call.program
    wanted = {ref.name for node in program.nodes if node.op == GRADIENT for ref in node.args["inputs"]}
    if not wanted:
        return call.operands[fact.arg].requires_grad
    for node in program.nodes:
        wanted.update(() if wanted.isdisjoint(node.reads) else node.outputs)
    return name in wanted


def _has_strided_rows(tensor: Tensor, axis: int = -1) -> bool:
    return tensor.shape[axis] > 1 and tensor.layout.strides(tensor.shape)[axis] != 1


def _has_strided_axis(fact: Fact, call: Call) -> bool:
    if (axis := roles.axis_of(call.node)) is None:
        raise LookupError(fact)
    return _has_strided_rows(call.operands[fact.arg], axis)


def _is_among_indices(fact: Fact, call: Call) -> bool:
    index, data = roles.named_indices(call.node).get(fact.arg), roles.data_slots(call.node)
    others = (call.operands[slot] for slot, _ in roles.slots(call.node) if slot not in data)
    return index is not None and any(index in each.values for each in others)


def _has_unusual_strides(tensor: Tensor) -> bool:
    """Also on axes of extent 1. PyTorch calls such a tensor contiguous, but a kernel may read the stride."""
    return tensor.layout.strides(tensor.shape) != Layout().strides(tensor.shape)


def _have_dense_rows(_: Fact, call: Call) -> bool:
    operands = (call.operands[slot] for slot in roles.data_slots(call.node))
    return not any(tensor.shape and _has_strided_rows(tensor) for tensor in operands)


def _is_expanded(fact: Fact, call: Call) -> bool:
    tensor = call.operands[fact.arg]
    return tensor.shape[fact.axis] > 1 and tensor.layout.strides(tensor.shape)[fact.axis] == 0


def _of_axes(axes: Callable[[int], slice], text: str) -> FactKind:
    """The elements along some axes. It has a value at any rank, so it can speak of axes that a case lacks."""
    return FactKind(
        lambda fact, call: math.prod(call.operands[fact.arg].shape[axes(fact.axis)]), text, source=text
    )


def layout_kinds(tensor: Tensor) -> tuple[str, ...]:
    """How a tensor really differs from a contiguous one: the order of axes of extent 1 is none."""
    layout = tensor.layout
    return () if layout.plain else Layout.of(tensor.shape, layout.strides(tensor.shape), layout.offset).kinds


def _of_operand(read: Callable[[Tensor], Any], text: str, denial: str = "", source: str = "") -> FactKind:
    return FactKind(lambda fact, call: read(call.operands[fact.arg]), text, denial, source)


def _of_layout(kind: str, text: str, source: str) -> FactKind:
    return _of_operand(
        lambda tensor: kind in layout_kinds(tensor), f"{{arg}} is {text}", f"{{arg}} is not {text}", source
    )


def _of_values(read: Callable[[np.ndarray], Any], text: str, denial: str = "") -> FactKind:
    def quietly(fact: Fact, call: Call) -> Any:
        with np.errstate(all="ignore"):
            return np.asarray(read(call.rows(fact.arg))).item()

    return FactKind(quietly, text, denial, of_values=True)


def _of_storage(way: Storage, text: str) -> FactKind:
    return _of_operand(
        lambda tensor: tensor.constant and way in tensor.storage,
        f"{{arg}} is {text}",
        f"{{arg}} is not {text}",
    )


STORED = {
    "typed fields": _of_storage(Storage.TYPED_FIELDS, "stored in typed fields such as int32_data"),
    "number attribute": _of_storage(Storage.NUMBER_ATTRIBUTE, "stored in an attribute such as value_floats"),
    "constant node": _of_storage(Storage.CONSTANT_NODE, "stored in a Constant node"),
    "sparse": _of_storage(Storage.SPARSE, "stored as a sparse tensor"),
    "overridable": _of_storage(Storage.OVERRIDABLE, "an initializer that is also an input"),
}
_STRIDED = "not {arg}.is_contiguous()"

KINDS: Mapping[str, FactKind] = {
    "option": FactKind(lambda fact, call: call.options.get(fact.arg, "default"), "{arg}"),
    "role": FactKind(lambda fact, call: call.role(fact.arg), "{arg}", "not {arg}"),
    "mixed kinds": FactKind(
        lambda _, call: len(set(map(dtypes.is_float, _operand_dtypes(call) - {"bool"}))) > 1,
        "mixed dtypes (an integer and a float operand)",
        "the operands are all floats or all integers",
        "len({{x.is_floating_point() for x in ({operands}) if hasattr(x, 'dtype')}}) > 1",
    ),
    "mixed dtypes": FactKind(
        lambda _, call: len(_operand_dtypes(call)) > 1,
        "mixed dtypes",
        "the operands have one dtype",
        "len({{x.dtype for x in ({operands}) if hasattr(x, 'dtype')}}) > 1",
    ),
    "given": FactKind(
        lambda fact, call: call.node.args.get(fact.arg) is not None,
        "{arg} is given",
        "{arg} is left out",
        "{arg} is not None",
    ),
    "unequal": FactKind(
        _unequal, "{arg} is unequal per axis", "{arg} is equal on every axis", "len(set({arg})) > 1"
    ),
    "asymmetric": FactKind(_asymmetric, "{arg} differs between the ends of an axis", "{arg} is symmetric"),
    "attribute": FactKind(lambda fact, call: plain(_argument(fact, call)), "{arg}", "not {arg}", "{arg}"),
    "floating": _of_operand(
        lambda tensor: dtypes.is_float(tensor.dtype),
        "{arg} has a float dtype",
        "{arg} has an integer dtype",
        "({arg}.is_floating_point() or {arg}.is_complex())",
    ),
    "dtype": _of_operand(lambda tensor: tensor.dtype, "{arg}.dtype", source="{arg}.dtype"),
    **STORED,
    "constant": _of_operand(lambda tensor: tensor.constant, "{arg} is a constant", "{arg} is no constant"),
    "dynamic": _of_operand(
        lambda tensor: bool(tensor.dynamic), "{arg} has a dynamic shape", "{arg} has a static shape"
    ),
    "requires_grad": FactKind(_is_differentiated, "{arg} requires a gradient", "{arg} requires no gradient"),
    "strided": _of_operand(
        lambda tensor: bool(set(layout_kinds(tensor)) - {"offset"}),
        "{arg} is not contiguous",
        "{arg} is contiguous",
        _STRIDED,
    ),
    "unusual strides": _of_operand(
        _has_unusual_strides,
        "{arg} has other strides than a new tensor",
        "{arg} has the strides of a new tensor",
        "any({arg}.stride(i) != {arg}.shape[i + 1 :].numel() for i in range({arg}.ndim))",
    ),
    "last axis strided": _of_operand(
        _has_strided_rows,
        "{arg} is strided along its last axis",
        "{arg} is dense along its last axis",
        "({arg}.shape[-1] > 1 and {arg}.stride(-1) != 1)",
    ),
    "axis strided": FactKind(
        _has_strided_axis,
        "{arg} is strided along the axis of the call",
        "{arg} is dense along the axis of the call",
        "any({arg}.shape[i] > 1 and {arg}.stride(i) != 1 for i in {axes})",
    ),
    "dense rows": FactKind(
        _have_dense_rows,
        "the operands' last axes are dense",
        "an operand's last axis is strided",
        "(not any(x.ndim and x.shape[-1] > 1 != x.stride(-1) for x in ({operands}) if hasattr(x, 'ndim')))",
    ),
    "channels_last": _of_layout("channels_last", "channels-last", _STRIDED),
    "transposed": _of_layout("transposed", "transposed", _STRIDED),
    "permuted": _of_operand(
        lambda tensor: not {"transposed", "channels_last"}.isdisjoint(layout_kinds(tensor)),
        "{arg} has its axes in another order",
        "{arg} has its axes in order",
        _STRIDED,
    ),
    "sliced": _of_layout("sliced", "sliced with a step", _STRIDED),
    "broadcast": _of_layout("broadcast", "expanded (a stride is 0)", "0 in {arg}.stride()"),
    "offset": _of_layout("offset", "offset in its storage", "{arg}.storage_offset() > 0"),
    "expanded axis": FactKind(
        _is_expanded,
        "{arg} is expanded along axis {axis}",
        "{arg} is not expanded along axis {axis}",
        "({arg}.shape[{axis}] > 1 and {arg}.stride({axis}) == 0)",
    ),
    "extent": FactKind(
        lambda fact, call: call.operands[fact.arg].shape[fact.axis],
        "{arg}.shape[{axis}]",
        source="{arg}.shape[{axis}]",
    ),
    "power of two": FactKind(
        lambda fact, call: call.operands[fact.arg].shape[fact.axis].bit_count() == 1,
        "{arg}.shape[{axis}] is a power of two",
        "{arg}.shape[{axis}] is not a power of two",
    ),
    "size": _of_operand(lambda tensor: tensor.size, "{arg}.numel()", source="{arg}.numel()"),
    "rank": _of_operand(lambda tensor: len(tensor.shape), "{arg}.ndim", source="{arg}.ndim"),
    "item": FactKind(_item, "{arg}[{axis}]", source="{arg}[{axis} % len({arg})]"),
    "broadcasts": FactKind(_broadcasts, "the operands' shapes differ", "the operands have one shape"),
    "opset": FactKind(lambda _, call: call.opsets[call.node.variant], "opset"),
    "product": FactKind(lambda fact, call: math.prod(_extents(fact, call)), ""),
    "outer size": _of_axes(slice, "{arg}.shape[:{axis}].numel()"),
    "inner size": _of_axes(lambda axis: slice(axis, None), "{arg}.shape[{axis}:].numel()"),
    "equal": FactKind(lambda fact, call: operator.eq(*_extents(fact, call)), "{0} == {1}", "{0} != {1}"),
    "less": FactKind(lambda fact, call: operator.lt(*_extents(fact, call)), "{0} < {1}", "{0} >= {1}"),
    "named index": FactKind(
        _is_among_indices, "{arg} is among the indices", "{arg} is not among the indices", "{arg} >= 0", True
    ),
    **{kind: _of_values(*measure) for kind, measure in MEASURES.items()},
}
"""Where several facts explain the same evidence, a trigger names the one that comes first here."""

VIEWS = ("channels_last", "transposed", "permuted", "sliced", "broadcast", "offset")
LAYOUTS = ("strided", "unusual strides", "last axis strided", *VIEWS)
OF_LAYOUT = (*LAYOUTS, "axis strided", "dense rows", "expanded axis")
