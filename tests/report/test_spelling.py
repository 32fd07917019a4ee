"""A call is spelt as a person would only where that is the very same call."""

import pytest

from opvet._dialects.aten.source import variables
from opvet._dialects.aten.spelling import speller
from opvet._program import Node, Program, Ref, Symbol, Tensor

X, Y = Ref("x"), Ref("y")
INT8 = Symbol("dtype", "int8")


@pytest.mark.parametrize(
    ("op", "variant", "args", "text"),
    [
        ("add", "Tensor", {"self": X, "other": Y, "alpha": 1}, "x + y"),
        ("add", "Tensor", {"self": X, "other": Y, "alpha": 2}, "torch.add(x, y, alpha=2)"),
        ("add", "Scalar", {"self": X, "other": 2}, "torch.ops.aten.add.Scalar(x, 2)"),  # x + 2 is add.Tensor
        ("add_", "Tensor", {"self": X, "other": Y}, "x.add_(y)"),
        ("neg", "", {"self": X}, "-x"),
        ("linear", "", {"input": X, "weight": Y}, "F.linear(x, y)"),
        ("gelu", "", {"self": X, "approximate": "tanh"}, "F.gelu(x, approximate='tanh')"),
        ("_to_copy", "", {"self": X, "dtype": INT8}, "x.to(torch.int8)"),
        ("linalg_inv", "", {"A": X}, "torch.linalg.inv(x)"),
        ("ones", "", {"size": (2,), "dtype": INT8}, "torch.ones([2], dtype=torch.int8, device=device)"),
        ("pow", "Scalar", {"self": -2, "exponent": X}, "torch.pow(-2, x)"),  # -2 ** x is -(2 ** x)
        ("slice", "Tensor", {"self": X, "dim": 0, "start": 1}, "torch.ops.aten.slice.Tensor(x, 0, 1)"),
    ],
)
def test_spelling(op, variant, args, text):
    node = Node(f"aten.{op}", args, ("z",), variant)
    program = Program("aten", {name: Tensor((2, 2), "float32") for name in node.reads}, (node,), ("z",))
    assert speller(program)(node, variables(program)) == text
