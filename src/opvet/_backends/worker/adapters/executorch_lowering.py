"""From an exported program to a `.pte`, knowing which nodes the delegate took."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from executorch import exir
from executorch.exir.backend.utils import format_delegated_graph
from executorch.runtime import Runtime

from ..cases import AtenCase
from .aten_export import Dataflow, Declined, Exported, origin
from .export_shortcuts import patching_few_operators

# These compute nothing, so the host may run them beside a delegate.
_INERT = ("aten.scalar_tensor.", "aten.sym_", "aten._assert")
# A node counts as delegated if the host only gives its operands or results other shapes.
_RESHAPING = ("aten.view_copy.", "aten.squeeze_copy.", "aten.unsqueeze_copy.")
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
                writes_back = name == "aten.copy.default" and node.args[0].op == "placeholder"
                if side is self.delegated or not (name.startswith(_INERT) or writes_back):
                    side.setdefault(origin(node), []).append(name)

    def left_out(self) -> dict[int, str]:
        return {
            index: f"{'a part is ' * (index in self.delegated)}not delegated: {', '.join(dict.fromkeys(ops))}"
            for index, ops in self.on_host.items()
            if index < 0 or index not in self.delegated or not all(op.startswith(_RESHAPING) for op in ops)
        }

    def without_kernel(self, here: bool) -> dict[int, str]:
        """The host's nodes that have no kernel. It is known only if the runtime is in this process."""
        return {
            index: f"the runtime has no kernel for {op}"
            for index, ops in self.on_host.items()
            for op in ops
            if here and op.rpartition(".")[0] not in kernels()
        }

    def refused(self, steps: Mapping[int, Dataflow]) -> dict[int, str]:
        """Why each node does not test the delegate: it runs on the host, or is optimised away."""
        reasons = {
            index: why for index, why in self.left_out().items() if index < 0 or index not in self.delegated
        }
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
    """A case that is ready to run."""

    program: Any  # an ExecutorchProgramManager
    arguments: Sequence[Any]  # see `Exported`
    left_out: Mapping[int, str]
    graph: str


class _Surveyed(Exception):
    """Ends a lowering as soon as the partitioner has chosen its nodes."""


def _name(operator: Any) -> str:
    schema = operator._schema
    return f"{schema.name.replace('::', '.')}.{schema.overload_name or 'default'}"


def _watch(partitioner: Any, placement: Placement, then: Callable[[], None]) -> None:
    partition = partitioner.partition

    def watched(program: Any) -> Any:
        result = partition(program)
        placement.read(result.tagged_exported_program.graph)
        then()
        return result

    partitioner.partition = watched


def _to_edge(exported: Exported, partitioners: Sequence[Any], verified: bool) -> Any:
    """Packs are not `verified`: the verifier refuses a whole graph for one operator, and does not name it."""
    config = exir.EdgeCompileConfig(_check_ir_validity=verified)
    with patching_few_operators() if exported.steps else contextlib.nullcontext():
        return exir.to_edge_transform_and_lower(
            exported.program, partitioner=list(partitioners), compile_config=config
        )


def survey(exported: Exported, partitioners: Sequence[Any]) -> tuple[dict[int, str], list[str]]:
    """Why each node is not delegated, and the operators that are."""
    placement = Placement()

    def stop() -> None:
        raise _Surveyed

    for partitioner in partitioners:
        _watch(partitioner, placement, stop)
        with contextlib.suppress(_Surveyed):
            _to_edge(exported, [partitioner], verified=False)
    idle = _VANISHES if partitioners else "there is no delegate"
    reasons = {
        index: idle for index in exported.steps if index not in placement.delegated
    } | placement.left_out()
    operators = sorted({name for names in placement.delegated.values() for name in names})
    return {index: why for index, why in reasons.items() if index >= 0}, operators


def lower(exported: Exported, partitioners: Sequence[Any], case: AtenCase, here: bool) -> Lowered:
    """Lower a case, or raise NotImplementedError. `here` says whether this process will run it."""
    placement = Placement()
    strict = not ("file" in case or case.get("whole") or case.get("fallback"))

    def judge() -> None:
        if strict and (reasons := {**placement.without_kernel(here), **placement.refused(exported.steps)}):
            raise Declined(reasons)
        if not placement.delegated and not case.get("fallback"):
            raise NotImplementedError("no node is delegated")

    for partitioner in partitioners:
        _watch(partitioner, placement, judge)
    edge = _to_edge(exported, partitioners, verified=not strict)
    graph = format_delegated_graph(edge.exported_program().graph_module) if case["want_kernel"] else ""
    if not partitioners:
        placement.read(edge.exported_program().graph)
    if missing := placement.without_kernel(here):
        raise Declined(missing)
    program = edge.to_executorch()
    return Lowered(
        program, exported.arguments, placement.left_out() if strict and partitioners else {}, graph
    )


@functools.cache
def kernels() -> frozenset[str]:
    """The operators that this runtime can run, without overloads: a node gets its `out=` form later."""
    names = Runtime.get().operator_registry.operator_names
    return frozenset({"aten.view_copy", *(name.partition(".")[0].replace("::", ".") for name in names)})
