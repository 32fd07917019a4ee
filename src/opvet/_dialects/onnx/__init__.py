"""The ONNX dialect. This package is a `Dialect`."""

from ..isolation import isolated
from .interpreter import trace, traits
from .noisy import evaluate
from .openness import open_elements
from .opinions import second_opinion
from .quantised import has_half_quantised_product
from .reading import from_proto
from .schema import call, defaults, input_names
from .writing import encode, to_proto

evaluate = isolated(evaluate)
open_elements = isolated(open_elements)
second_opinion = isolated(second_opinion)
trace = isolated(trace)

__all__ = [
    "call",
    "defaults",
    "encode",
    "evaluate",
    "from_proto",
    "has_half_quantised_product",
    "input_names",
    "open_elements",
    "second_opinion",
    "to_proto",
    "trace",
    "traits",
]
