"""The ONNX dialect. This package is a `Dialect`."""

from collections.abc import Collection, Mapping
from typing import Any

from ..._program import Node, Program
from ..isolation import isolated
from .interpreter import trace
from .kernels.registry import family, operator, tagged, traits
from .noisy import evaluate
from .openness import evaluate_flushing, open_elements
from .opinions import second_opinion
from .quantised import has_half_quantised_product
from .reading import from_proto
from .retyping import retyped
from .schema import call, copy_node, defaults, input_names, qualified_name, without_argument
from .simulation import simulate
from .writing import encode, encode_calls, to_proto

evaluate = isolated(evaluate)
evaluate_flushing = isolated(evaluate_flushing)
open_elements = isolated(open_elements)
second_opinion = isolated(second_opinion)
trace = isolated(trace)

__all__ = [
    "by_rank",
    "call",
    "copy_node",
    "defaults",
    "encode",
    "encode_calls",
    "evaluate",
    "evaluate_flushing",
    "family",
    "from_proto",
    "gives_views",
    "has_half_quantised_product",
    "incidental",
    "inner_calls",
    "input_names",
    "kernel_calls",
    "leaves",
    "open_elements",
    "operator",
    "qualified_name",
    "retyped",
    "second_opinion",
    "simulate",
    "tagged",
    "to_proto",
    "trace",
    "traits",
    "with_patches",
    "without_argument",
    "written",
    "wrong_alias",
]


def written(node: Node) -> tuple[str, ...]:
    """No node writes to an operand."""
    return ()


def gives_views(node: Node) -> bool:
    """No result shares memory with an operand."""
    return False


def incidental(node: Node) -> list[str]:
    """Every result has one form."""
    return []


def wrong_alias(program: Program, overlaps: Mapping[str, Collection[str]]) -> None:
    """ONNX says nothing of memory."""


def with_patches(program: Program, case: Mapping[str, Any], patched: Collection[str]) -> Mapping[str, Any]:
    """A model calls no Python function."""
    return case


def by_rank(program: Program) -> Program:
    """An operator has one name for all ranks."""
    return program


def leaves(program: Program) -> None:
    """A runtime is given the Program's own nodes."""


def kernel_calls(program: Program, on_host: bool) -> list[Program]:
    """Which kernels a runtime picks cannot be seen."""
    return []


def inner_calls(program: Program, ops: Collection[str], on_host: bool) -> list[Program]:
    """What a runtime's kernels call cannot be seen."""
    return []
