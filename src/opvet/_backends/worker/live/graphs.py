"""The graph that Inductor was given for a compiled region, and the copy of one run of it."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from .capture import NOT_THE_PROGRAM, flattened, operand, plain_argument, tensors_in
from .copies import Unchecked, require_plain, values_of
from .messages import RegionCall, RegionValues
from .tap import TappedOperator

_MOST_COPIED, _MOST_COMPUTED = 1 << 25, 1 << 27  # elements; the judge computes each a dozen times in float64
_TOO_LARGE = "it is too large to check whole; `opvet verify -b inductor` checks a model node by node"
_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_NO_VALUES = re.compile(r"(new_)?empty|as_strided|set_|resize")  # what they give lies outside their operands
_SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_aten = torch.ops.aten
# A view is valid only for the strides that the device's own kernels give.
_RESPELT = {
    "aten.view.default": _aten.reshape.default,
    "aten._unsafe_view.default": _aten.reshape.default,
    "prims.convert_element_type.default": _aten.to.dtype,
}


@dataclass(frozen=True)
class _Step:
    """A node as it was before Inductor's passes changed it."""

    node: Any
    kind: str
    target: Any
    args: Any
    kwargs: Any
    example: Any  # its result, of fake tensors and symbolic numbers
    place: str  # the file and line in the user's program, if known


@dataclass(frozen=True)
class _Value:
    name: str
    elements: int


class Region:
    """The forward or the backward graph of one compiled region."""

    def __init__(self, module: Any, backward: bool, name: str) -> None:
        self.backward, self.name = backward, f"the backward pass of {name}" if backward else name
        self.steps = [_step(module, node) for node in module.graph.nodes]
        devices = [each.device for each in tensors_in([step.example for step in self.steps])]
        self.device = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))


class RegionCapture:
    """The copy of one run of a region. Make it before the run, inside `tap.unseen`. Raises Unchecked.

    A call without a reference is left out, and so are those that need its result. But where the region
    gives out a value, as it does with a dropout mask, the calls behind it start from that.
    """

    def __init__(self, region: Region, inputs: Sequence[Any], meanings: Collection[str]) -> None:
        self._meanings = meanings
        self._known: dict[Any, Any] = {}  # by node: a number, a _Value, or a list of those
        self._tensors: dict[str, torch.Tensor] = {}  # the inputs and constants
        self._symbols: dict[Any, Any] = {}
        self._calls: list[RegionCall] = []
        self._computed: set[str] = set()
        self._copied: set[str] = set()
        self._written: dict[str, torch.Tensor] = {}
        self._room = _MOST_COPIED
        self.work = 0  # elements that the reference will compute
        self.left_out: list[str] = []  # the reasons
        *steps, end = region.steps
        self._ends = tree_leaves(end.args[0])
        for step, given in zip([step for step in steps if step.kind == "placeholder"], inputs):
            self._bind(step, given)
        for step in steps:
            self._take(step)
        self._inputs = {name: operand(self._tensors[name]) for name in self._tensors if name in self._copied}
        self._tensors.clear()  # the region frees its inputs as it goes

    def after(self, results: Sequence[Any]) -> RegionValues:
        if len(results) != len(self._ends):
            raise Unchecked("its results are not those of its graph")
        values = [self._known.get(end) for end in self._ends]
        named = {value.name: result for value, result in zip(values, results) if isinstance(value, _Value)}
        taken = (self._copied & named.keys()) - self._computed - self._inputs.keys()
        return {
            "calls": self._calls,
            "operands": self._inputs,
            "taken": {name: operand(named[name]) for name in taken},
            "outputs": {name: values_of(result) for name, result in named.items() if name in self._computed},
            "written": {name: values_of(tensor) for name, tensor in self._written.items()},
        }

    def _bind(self, step: _Step, given: Any) -> None:
        pairs = [(step.example, given)]
        if isinstance(given, torch.Tensor):
            self._tensors[step.node.name] = given
            given = _Value(step.node.name, given.numel())
            if isinstance(example := step.example, torch.Tensor):
                real = self._tensors[given.name]
                pairs = list(zip((*example.shape, *example.stride()), (*real.shape, *real.stride())))
        self._known[step.node] = given
        for symbolic, number in pairs:
            if type(symbolic) in _SYMBOLIC and symbolic.node.expr.is_Symbol:
                self._symbols.setdefault(symbolic.node.expr, number)

    def _take(self, step: _Step) -> None:
        try:
            if step.kind == "get_attr" and isinstance(step.target, torch.Tensor):
                self._bind(step, step.target)
            elif step.kind != "call_function":
                return
            elif isinstance(step.example, (*_SYMBOLIC, int, float)):
                self._known[step.node] = self._number(step.example)
            elif step.target is operator.getitem:
                self._known[step.node] = self._known[step.args[0]][step.args[1]]
            elif "_assert" not in str(step.target):
                self._call(step)
        except Unchecked as error:
            self.left_out.append(str(error))
        except LookupError:  # it needs a result that is missing
            pass
        if step.node not in self._known and step.node in self._ends and torch.is_tensor(step.example):
            self._known[step.node] = _Value(step.node.name, self._size(step.example))

    def _call(self, step: _Step) -> None:
        target = _RESPELT.get(str(step.target), step.target)
        if not isinstance(target, torch._ops.OpOverload) or step.example is None:
            raise Unchecked(f"{getattr(target, '__name__', target)} has no reference")
        op = TappedOperator(target._schema)
        given = {**dict(zip(op.names, step.args)), **step.kwargs}
        self._require_reference(op, given)
        known = {key: map_arg(arg, self._known.__getitem__) for key, arg in given.items()}
        name, single = step.node.name, isinstance(step.example, torch.Tensor)
        examples = flattened(step.example)[op.compared]
        results = [
            _Value(name if single else f"{name}__{place}", self._size(each))
            if torch.is_tensor(each)
            else None
            for place, each in enumerate(examples)
        ]
        read = {each for each in flattened(list(known.values())) if isinstance(each, _Value)}
        new = [each for each in read if each.name not in self._computed and each.name not in self._copied]
        for each in new:
            if each.name in self._tensors:
                require_plain(self._tensors[each.name])
        args = {key: _argument(value) for key, value in known.items()}
        size = sum(each.elements for each in results if each)
        copied = sum(each.elements for each in new) + size * (step.node in self._ends)
        if copied > self._room or self.work + size > _MOST_COMPUTED:
            raise Unchecked(_TOO_LARGE)
        self._room, self.work = self._room - copied, self.work + size * (not target.is_view)
        self._copied.update(each.name for each in new)
        self._computed.update(each.name for each in results if each)
        targets = [each.name for each in flattened([*map(known.get, op.writes)]) if each]
        self._written.update({name: self._tensors[name] for name in targets if name in self._tensors})
        self._known[step.node] = results[0] if single else results
        outputs = [each.name if each else "" for each in results]
        self._calls.append(
            RegionCall(op=op.label, variant=op.variant, args=args, outputs=outputs, place=step.place)
        )

    def _require_reference(self, op: TappedOperator, given: Mapping[str, Any]) -> None:
        if op.random or given.get("dropout_p") or given.get("train") or op.name.startswith("inductor_rand"):
            raise Unchecked("it gives random results")
        has_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key
        own = op.namespace in ("aten", "prims") and not _NO_VALUES.match(op.name)
        if op.label not in self._meanings and not (own and has_kernel(op.overload.name(), "CPU")):
            raise Unchecked(f"{op.label} has no reference")

    def _number(self, example: Any) -> Any:
        if type(example) not in _SYMBOLIC:
            return example
        expression = example.node.expr
        if not expression.free_symbols <= self._symbols.keys():
            raise Unchecked("it has a number that depends on the values of a tensor")
        return _SYMBOLIC[type(example)](expression.subs(self._symbols))

    def _size(self, example: torch.Tensor) -> int:
        size = 1
        for extent in example.shape:  # not `numel`, which would add to the compiler's guards
            try:
                size *= self._number(extent)
            except Unchecked:
                continue
        return size


def _step(module: Any, node: Any) -> _Step:
    target = operator.attrgetter(node.target)(module) if node.op == "get_attr" else node.target
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    places = [
        f"{os.path.basename(file)}:{line}" for file, line in frames if not file.startswith(NOT_THE_PROGRAM)
    ]
    return _Step(node, node.op, target, node.args, node.kwargs, node.meta.get("val"), "".join(places[-1:]))


def _argument(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_argument(item) for item in value]
    return {"ref": value.name} if isinstance(value, _Value) else plain_argument(value)
