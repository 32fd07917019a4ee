"""Editing a `.pt2` file: faulty nodes are rewritten, and names, signature and dynamic axes stay."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._dialects import Model
from ..._dialects.roundings import Roundings
from ..._program import Node, Program, edits
from ..._program.cut import Trace
from ..._program.roles import slots
from .exported import REMEDIES, GraphRewrite, Rewritten, on_any_device
from .rewriting import RemedyMode
from .widening import widen

_INHERITED = ("nn_module_stack", "stack_trace", "source_fn_stack", "torch_fn", "custom")


class ExportedEditor:
    """The `Editor` for .pt2 files."""

    remedies = REMEDIES
    inputs = None  # the saved file keeps its examples

    def __init__(self, path: Path, model: Model, trace: Trace) -> None:
        self._extra_files = {"": ""}  # an empty dict would not be filled
        with path.open("rb") as file:
            self._exported = torch.export.load(file, extra_files=self._extra_files)
        del self._extra_files[""]
        self._nodes = _paired(model.program.nodes, list(_calls(self._exported.graph_module)))

    @staticmethod
    def targets(path: Path) -> list[Path]:
        return [path]

    def in_context(self, part: Program) -> Program:
        dynamic = {}
        for node in (node for node in part.nodes if node.name in self._nodes):
            operands = _operands(self._nodes[node.name])
            for slot, name in slots(node):
                if name in part.inputs and isinstance(value := operands.get(slot), torch.Tensor):
                    dynamic[name] = tuple(
                        axis for axis, n in enumerate(value.shape) if not isinstance(n, int)
                    )
        for name, axes in dynamic.items():
            part = edits.with_fields(part, [name], dynamic=axes)
        return part

    def replace(self, before: Program, after: Program) -> None:
        assert isinstance(after, Rewritten)
        nodes = [self._nodes.pop(node.name) for node in before.nodes if node.name in self._nodes]
        for step in after.steps:
            nodes = [made for node in nodes for made in _rewrite(node, step)]

    def keep_exact(self, roundings: Roundings, values: Collection[str]) -> list[str]:
        computed = sorted(
            roundings.floats.keys() & roundings.trace.writer.keys() & set(values), key=roundings.index_of
        )
        names = [name for value in computed if (name := roundings.node_of(value).name) in self._nodes]
        for graph in {self._nodes[name].graph for name in names}:
            widen(graph, [self._nodes[name] for name in names])
        return list(dict.fromkeys(names))

    def save(self, path: Path) -> None:
        for module in self._exported.graph_module.modules():
            if isinstance(module, fx.GraphModule):
                module.recompile()
        with path.open("wb") as file:
            torch.export.save(self._exported, file, extra_files=self._extra_files)


def _calls(module: fx.GraphModule) -> Iterator[fx.Node]:
    """The operator calls of a graph and its subgraphs, in the order in which they run."""
    for node in module.graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload):
            yield node
        for operand in node.all_input_nodes:
            inner = getattr(module, operand.target) if operand.op == "get_attr" else None
            if isinstance(inner, fx.GraphModule):
                yield from _calls(inner)


def _paired(recorded: Sequence[Node], calls: Sequence[fx.Node]) -> dict[str, fx.Node]:
    """The graph's node for each recorded node, by name. Calls that were not recorded are skipped."""
    paired, start = {}, 0
    for node in recorded:
        wanted = f"{node.op}.{node.overload or 'default'}"
        place = next((at for at in range(start, len(calls)) if str(calls[at].target) == wanted), None)
        if place is not None:
            paired[node.name], start = calls[place], place + 1
    return paired


def _operands(node: fx.Node) -> dict[str, Any]:
    """The value of each argument, by the names that `slots` gives."""
    names = [argument.name for argument in node.target._schema.arguments]  # type: ignore[union-attr]
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda operand: operand.meta.get("val"))
    found = {**dict(zip(names, args, strict=False)), **kwargs}
    lists = {name: value for name, value in found.items() if isinstance(value, list | tuple)}
    return found | {f"{name}[{at}]": item for name, items in lists.items() for at, item in enumerate(items)}


def _rewrite(node: fx.Node, step: GraphRewrite) -> list[fx.Node]:
    """Apply a step to a node of the graph. Returns the calls that now stand in its place."""
    traced = _traced(node, step)
    if traced is None:
        return [node]
    graph = node.graph
    copies = dict(zip(traced.graph.find_nodes(op="placeholder"), node.all_input_nodes, strict=True))
    given = set(copies.values())
    with graph.inserting_before(node):
        result: Any = graph.graph_copy(traced.graph, copies)
    made = [copy for copy in copies.values() if copy not in given]
    inherited = {key: node.meta[key] for key in _INHERITED if key in node.meta}
    for copy in made:
        copy.meta = {"val": copy.meta.get("val"), **inherited}
    if isinstance(result, fx.Node):
        _take_over(node, result, made)
    else:
        for user in list(node.users):
            assert user.target is operator.getitem
            _take_over(user, result[user.args[1]], made)
        graph.erase_node(node)
    return [copy for copy in made if isinstance(copy.target, torch._ops.OpOverload)]


def _take_over(old: fx.Node, new: fx.Node, made: Sequence[fx.Node]) -> None:
    """Replace `old` by `new`, and pass on its name, because the signature refers to outputs by name."""
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
    if new in made:
        new.name = old.name


def _traced(node: fx.Node, step: GraphRewrite) -> fx.GraphModule | None:
    """Trace a node with a step applied, on the same symbolic extents. None if the step does not fit."""
    operands, mode = node.all_input_nodes, RemedyMode(step.plan)
    overload: Any = node.target

    def call(*values: Any) -> Any:
        given = dict(zip(operands, values, strict=True))
        args, kwargs = fx.map_arg((node.args, node.kwargs), given.__getitem__)
        with torch._C._AutoDispatchBelowAutograd(), mode:
            result = overload(*args, **kwargs)
        old = node.meta.get("val")
        return _laid_out_like(result, old) if isinstance(old, torch.Tensor) else result

    values = [operand.meta.get("val") for operand in operands]
    if not any(isinstance(value, torch.Tensor) for value in values):
        return None
    with on_any_device(), torch.no_grad():
        traced = make_fx(call, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*values)
    traced.graph.eliminate_dead_code()
    return traced if mode.fixed and not traced.graph.find_nodes(op="get_attr") else None


def _laid_out_like(result: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    """Give a result the memory order of the old one, which a later `view` may rely on."""
    if all(statically_known_true(new == was) for new, was in zip(result.stride(), old.stride(), strict=True)):
        return result
    steps = [step if isinstance(step, int) else step.node.hint or 0 for step in old.stride()]
    order = sorted(range(old.ndim), key=lambda axis: -steps[axis])
    if order == sorted(order):
        return result.clone(memory_format=torch.contiguous_format)
    packed = result.permute(order).clone(memory_format=torch.contiguous_format)
    return packed.permute([order.index(axis) for axis in range(old.ndim)])
