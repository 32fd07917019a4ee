"""The ATen dialect: PyTorch's operators, above device dispatch. The package is a `Dialect`."""

from importlib import import_module

from ..._program import GRADIENT, Program, edits
from ..isolation import isolated
from . import inside
from .aliases import wrong_alias
from .flushing import evaluate_flushing
from .inside import inner_calls, leaves
from .opaque import encode, evaluate
from .open_results import open_elements
from .operators.convolution import by_rank
from .opinions import second_opinion, stock
from .patches import with_patches
from .registry import family, incidental, operator, traits
from .schema import copy_node, defaults, gives_views, qualified_name, without_argument, written
from .simulation import simulate
from .source import encode_calls
from .tracing import trace

evaluate = isolated(evaluate)
evaluate_flushing = isolated(evaluate_flushing)
inner_calls = isolated(inner_calls)
leaves = isolated(leaves)
open_elements = isolated(open_elements)
second_opinion = isolated(second_opinion)
stock = isolated(stock)
trace = isolated(trace)

__all__ = [
    "by_rank",
    "copy_node",
    "defaults",
    "encode",
    "encode_calls",
    "evaluate",
    "evaluate_flushing",
    "family",
    "gives_views",
    "has_half_quantised_product",
    "incidental",
    "inner_calls",
    "kernel_calls",
    "leaves",
    "open_elements",
    "operator",
    "qualified_name",
    "retyped",
    "second_opinion",
    "simulate",
    "stock",
    "trace",
    "traits",
    "with_patches",
    "without_argument",
    "written",
    "wrong_alias",
]


def kernel_calls(program: Program, on_host: bool) -> list[Program]:
    if GRADIENT in program.ops:  # autograd would import this in each new fork, which takes a second
        import_module("torch.fx.experimental.symbolic_shapes")
    return isolated(inside.kernel_calls)(program, on_host)


def retyped(program: Program, old: str, new: str) -> Program:
    return edits.retyped(program, old, new, everywhere=True)


def has_half_quantised_product(program: Program) -> bool:
    """A Program holds none of PyTorch's quantised tensors."""
    return False
