"""The ATen dialect: PyTorch's operators, above device dispatch. The package is a `Dialect`."""

from ..isolation import isolated
from .groups import traits
from .inside import inner_calls, leaves
from .noisy import evaluate
from .open_results import open_elements
from .opinions import second_opinion, stock
from .schema import defaults
from .source import encode
from .tracing import trace

evaluate = isolated(evaluate)
inner_calls = isolated(inner_calls)
leaves = isolated(leaves)
open_elements = isolated(open_elements)
second_opinion = isolated(second_opinion)
stock = isolated(stock)
trace = isolated(trace)

__all__ = [
    "defaults",
    "encode",
    "evaluate",
    "inner_calls",
    "leaves",
    "open_elements",
    "second_opinion",
    "stock",
    "trace",
    "traits",
]
