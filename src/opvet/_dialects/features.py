"""How the dialects differ. Ask for the feature that you need, and never for a dialect's name.

Nothing here imports PyTorch or onnx, so the command line can use it too.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Features:
    framework: str  # its name in messages
    package: str  # the Python package that defines its operators
    model_suffix: str  # of an exported model's file
    usual_backend: str
    graph_name: str  # what a sweep calls a case of several nodes, in place of an operator
    case_cost: int  # this many elements take as long as the fixed part of a case, such as loading a model
    sample_collector: str  # the module in `_cases/borrowed` that collects the package's own test samples
    sample_parts: int  # the number of files in which those are cached
    sample_share: float  # their share of a sweep, beside 6 for the families: it follows what only they reach
    has_strides: bool = False  # an input may have any layout in memory
    has_gradients: bool = False
    has_mutation: bool = False  # a node may write to an operand, so each check also reads the inputs back
    has_inner_calls: bool = False  # an operator's kernel may call other operators
    has_guards: bool = False  # a fault can be worked around at run time
    has_giant_cases: bool = False  # backends can build and compare tensors on the device, for `--giant`
    has_opsets: bool = False
    folds_constants: bool = False  # runtimes compute nodes of constants before the model runs
    flags_are_ints: bool = False  # a yes-or-no attribute is written as 1 or 0


FEATURES = {
    "aten": Features(
        framework="PyTorch",
        package="torch",
        model_suffix=".pt2",
        usual_backend="torch:cpu",
        graph_name="aten.graph",
        case_cost=50_000,
        sample_collector="opinfo",
        sample_parts=12,
        sample_share=1.9,
        has_strides=True,
        has_gradients=True,
        has_mutation=True,
        has_inner_calls=True,
        has_guards=True,
        has_giant_cases=True,
    ),
    "onnx": Features(
        framework="ONNX",
        package="onnx",
        model_suffix=".onnx",
        usual_backend="onnxruntime",
        graph_name="Graph",
        case_cost=100_000,
        sample_collector="node_tests",
        sample_parts=1,
        sample_share=1.2,
        has_opsets=True,
        folds_constants=True,
        flags_are_ints=True,
    ),
}
"""By the name of the dialect."""


def dialect_of(op: str) -> str:
    """The dialect of an operator, for a trigger or a known failure, which hold only its name."""
    return "aten" if "." in op else "onnx"


def short_name(op: str) -> str:
    """An operator's name as people say it: "conv2d" for "aten.conv2d"."""
    return op.removeprefix("aten.")


def full_name(text: str) -> str:
    """An operator that a user wrote, as `Node.op` spells it.

    `conv2d` and `aten::conv2d` are `aten.conv2d`. ONNX's operators start with a capital letter.
    """
    name = text.strip().replace("::", ".").removeprefix("torch.").removeprefix("ops.")
    return name if "." in name or name[:1].isupper() else f"aten.{name}"
