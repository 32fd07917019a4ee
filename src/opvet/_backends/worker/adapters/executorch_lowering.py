"""From an exported program to a `.pte`, knowing which nodes the delegate took."""

from __future__ import annotations

import functools
import sys
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from executorch import exir
from executorch.exir.backend.utils import format_delegated_graph
from executorch.runtime import Runtime

from .executorch_export import Declined, Exported, Step, origin

# These compute nothing, so the host may run them beside a delegate.
_INERT = ("aten.scalar_tensor.", "aten.sym_", "aten._assert")
_VANISHES = "it leaves nothing to run"


@dataclass
class Placement:
    """The operators of Edge IR that came of each node of a case, or of node -1 where that is not known."""

    delegated: dict[int, list[str]] = field(default_factory=dict)
    on_host: dict[int, list[str]] = field(default_factory=dict)

    def read(self, graph: torch.fx.Graph) -> None:
        for node in graph.nodes:
            if node.op == "call_function" and hasattr(node.target, "_schema"):
                side = self.delegated if "delegation_tag" in node.meta else self.on_host
                name = _name(node.target)
                if side is self.delegated or not name.startswith(_INERT):
                    side.setdefault(origin(node), []).append(name)

    def left_out(self) -> dict[int, str]:
        return {
            index: f"{'a part is ' * (index in self.delegated)}not delegated: {', '.join(dict.fromkeys(ops))}"
            for index, ops in self.on_host.items()
        }

    def refused(self, steps: Mapping[int, Step]) -> dict[int, str]:
        """The nodes that keep a case from saying anything of the delegate."""
        reasons = {index: why for index, why in self.left_out().items() if index < 0 or index not in self.delegated}
        read = {name for step in steps.values() for name in step.reads}
        computed: set[str] = set()
        for index, step in steps.items():
            if index in self.delegated or index in self.on_host or step.reads & computed:
                computed |= step.writes
            elif not step.writes & read:
                reasons[index] = _VANISHES
        return reasons


@dataclass(frozen=True)
class Lowered:
    program: Any  # an ExecutorchProgramManager
    arguments: Sequence[Any]  # see `Exported`
    left_out: Mapping[int, str]
    graph: str


class _Surveyed(Exception):
    """Ends a lowering as soon as the partitioner has spoken."""


def _name(operator: Any) -> str:
    schema = operator._schema
    return f"{schema.name.replace('::', '.')}.{schema.overload_name or 'default'}"


def _watch(partitioner: Any, placement: Placement, then: typing.Callable[[], None]) -> None:
    partition = partitioner.partition

    def watched(program: Any) -> Any:
        result = partition(program)
        placement.read(result.tagged_exported_program.graph)
        then()
        return result

    partitioner.partition = watched


def survey(exported: Exported, partitioners: Sequence[Any]) -> dict[str, Any]:
    """Why each node is not delegated, and the operators that are."""
    placement = Placement()

    def stop() -> None:
        raise _Surveyed

    for partitioner in partitioners:
        _watch(partitioner, placement, stop)
        try:
            exir.to_edge_transform_and_lower(exported.program, partitioner=[partitioner])
        except _Surveyed:
            pass
    idle = _VANISHES if partitioners else "there is no delegate"
    reasons = {index: idle for index in exported.steps if index not in placement.delegated} | placement.left_out()
    operators = sorted({name for names in placement.delegated.values() for name in names})
    return {"left_out": {index: why for index, why in reasons.items() if index >= 0}, "operators": operators}


def lower(exported: Exported, partitioners: Sequence[Any], case: Mapping[str, Any], here: bool) -> Lowered:
    """`here` says whether this process will run it, and so must have its kernels."""
    placement = Placement()
    strict = not ("file" in case or case.get("whole") or case.get("fallback"))

    def judge() -> None:
        if strict and (reasons := placement.refused(exported.steps)):
            raise Declined(reasons)
        if not placement.delegated and not case.get("fallback"):
            raise NotImplementedError("no node is delegated")

    for partitioner in partitioners:
        _watch(partitioner, placement, judge)
    edge = exir.to_edge_transform_and_lower(exported.program, partitioner=list(partitioners))
    graph = format_delegated_graph(edge.exported_program().graph_module) if case["want_kernel"] else ""
    program = edge.to_executorch()
    if here:
        _require_kernels(program.exported_program().graph_module)
    return Lowered(program, exported.arguments, placement.left_out() if strict else {}, graph)


def _require_kernels(module: torch.fx.GraphModule) -> None:
    known = Runtime.get().operator_registry.operator_names
    missing = {
        origin(node): f"the runtime has no kernel for {_name(node.target)}"
        for node in module.graph.nodes
        if isinstance(node.target, torch._ops.OpOverload)
        and node.target.namespace == "aten"
        and node.target.name() not in known
    }
    if missing:
        raise Declined(missing)


def spare_repeated_work() -> None:
    """Most of a small case's lowering is bookkeeping whose outcome never changes in this process."""
    utils: Any = sys.modules.get("torch._export.utils")
    if hasattr(utils, "_materialize_cpp_cia_ops"):  # looks up every composite operator, 40 times a pass
        utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)
    if hasattr(torch._ops, "Callable"):  # subscripted 10,000 times a pass, and only typing's is cached
        torch._ops.Callable = typing.Callable  # type: ignore[assignment,misc]
    patterns = sys.modules.get("executorch.backends.vulkan.patterns")
    for entry in getattr(patterns, "fusable_patterns", {}).values():
        if getattr(entry, "get_graphs_fn", None):  # exports the same fusion patterns again
            entry.get_graphs_fn = functools.cache(entry.get_graphs_fn)
