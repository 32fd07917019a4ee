"""Programs so simple that a wrong result must be the adapter's fault."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ...._dialects.conformance import binary_case, conformance_samples, ordinary
from ...._program import Node, Program, Recipe, Tensor, dtypes

DTYPES = (  # that every dialect has
    *("float32", "float16", "float64", "bool", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("bfloat16", "float8_e4m3fn", "float8_e5m2"),
)


def full_width(dtype: str) -> Tensor:
    """Values that need all the bits of their type. NaN and subnormal numbers are left to a sweep."""
    if dtype == "string":
        return Tensor.of([["a", "", "ß"], ["b c", "d\n", "漢"]])
    return Tensor((3, 5), dtype, Recipe("extremes", 0, 0, 0.5) if dtypes.is_integer(dtype) else Recipe())


def _program(dialect: str, inputs: Mapping[str, Tensor], *nodes: Node, outputs: str = "y") -> Program:
    """Each letter of `outputs` is the name of one."""
    return Program(dialect, inputs, nodes, tuple(outputs), conformance_samples(dialect).OPSETS)


def arithmetic(dialect: str, left: Tensor, right: Tensor) -> Iterator[Program]:
    """A subtraction, an addition and a product. The first also shows operands that were swapped."""
    return (binary_case(dialect, op, left, right) for op in ("sub", "add", "mul"))


def round_trips(dialect: str, tensor: Tensor) -> Iterator[Program]:
    """Ways through the device and back. There are several, because a delegate takes few operators."""
    own = conformance_samples(dialect)
    nodes = own.copies(len(tensor.shape))
    if tensor.dtype in ("float32", "float16"):
        nodes.append(own.binary("add", "x", "x"))
    return (_program(dialect, {"x": tensor}, node) for node in nodes)


def several_results(dialect: str) -> Program:
    """Neither the inputs nor the results are in the order of their names or of their use."""
    inputs = {"x": ordinary(2, 3), "a": ordinary(2, 3, seed=1), "m": ordinary(3, seed=2)}
    binary = conformance_samples(dialect).binary
    nodes = binary("sub", "a", "x", "p"), binary("mul", "m", "m", "z"), binary("add", "x", "m", "b")
    return _program(dialect, inputs, *nodes, outputs="zbp")


def unused_input(dialect: str) -> Program:
    """Some runtimes drop an input that no node reads, and the others then move up."""
    inputs = {"u": ordinary(4, seed=1), "x": ordinary(4), "w": ordinary(4, seed=2)}
    return _program(dialect, inputs, conformance_samples(dialect).binary("sub", "x", "w"))


def difference(dialect: str, seed: int = 0) -> Program:
    """`y = x - w`, for checks that are about something else."""
    return next(arithmetic(dialect, ordinary(2, 3, seed=2 * seed), ordinary(2, 3, seed=2 * seed + 1)))
