"""Programs so plain that a wrong result points at the adapter, in either dialect."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ...._program import GRADIENT, Node, Program, Recipe, Ref, Symbol, Tensor, dtypes

_NUMPY = ("float32", "float16", "float64", "bool", "complex64", "complex128")
_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_NARROW = ("bfloat16", "float8_e4m3fn", "float8_e5m2")
DTYPES = {
    "aten": (*_NUMPY, *_INTEGERS, *_NARROW),
    "onnx": (*_NUMPY, *_INTEGERS, *_NARROW, "int4", "uint4", "string"),
}
_OPSET = 21
_X = Ref("x")


def ordinary(*shape: int, seed: int = 0, **fields: object) -> Tensor:
    return Tensor(shape, "float32", Recipe("distinct", seed, -2, 2), **fields)  # type: ignore[arg-type]


def telling(dtype: str) -> Tensor:
    """Values that need all the bits of their type. NaN and subnormals are a sweep's business."""
    if dtype == "string":
        return Tensor.of([["a", "", "ß"], ["b c", "d\n", "漢"]])
    whole = dtypes.is_integer(dtype)
    return Tensor((3, 5), dtype, Recipe("extremes", 0, 0, 0.5) if whole else Recipe())


def program(dialect: str, inputs: Mapping[str, Tensor], *nodes: Node, outputs: str = "y") -> Program:
    """`outputs` has a letter for each."""
    return Program(dialect, inputs, nodes, tuple(outputs), {"": _OPSET} if dialect == "onnx" else {})


def binary(dialect: str, op: str, left: str, right: str, result: str = "y") -> Node:
    """`op` is "add", "sub" or "mul"."""
    if dialect == "onnx":
        return Node(op.title(), {"A": Ref(left), "B": Ref(right)}, (result,))
    return Node(f"aten.{op}", {"self": Ref(left), "other": Ref(right)}, (result,), "Tensor")


def arithmetic(dialect: str, left: Tensor, right: Tensor) -> Iterator[Program]:
    """Subtraction comes first, as it tells its operands apart."""
    for op in ("sub", "add", "mul"):
        yield program(dialect, {"x": left, "w": right}, binary(dialect, op, "x", "w"))


def round_trips(dialect: str, tensor: Tensor) -> Iterator[Program]:
    """Ways through the device and back. A delegate takes few operators, so there are several."""
    rank = len(tensor.shape)
    if dialect == "onnx":
        nodes = [Node("Transpose", {"data": _X}, ("y",))] if rank > 1 else []
        nodes += [Node("Concat", {"inputs": (_X, _X), "axis": 0}, ("y",))] if rank else []
        nodes.append(Node("Identity", {"input": _X}, ("y",)))
    else:
        nodes = [Node("aten.cat", {"tensors": (_X, _X)}, ("y",))] if rank else []
        contiguous = Symbol("memory_format", "contiguous_format")
        nodes.append(Node("aten.clone", {"self": _X, "memory_format": contiguous}, ("y",)))
    if tensor.dtype in ("float32", "float16"):
        nodes.append(binary(dialect, "add", "x", "x"))
    return (program(dialect, {"x": tensor}, node) for node in nodes)


def several_results(dialect: str) -> Program:
    """Neither the inputs nor the results are in the order of their names or of their use."""
    inputs = {"x": ordinary(2, 3), "a": ordinary(2, 3, seed=1), "m": ordinary(3, seed=2)}
    nodes = [binary(dialect, *call) for call in (("sub", *"axp"), ("mul", *"mmz"), ("add", *"xmb"))]
    return program(dialect, inputs, *nodes, outputs="zbp")


def unused_input(dialect: str) -> Program:
    inputs = {"u": ordinary(4, seed=1), "x": ordinary(4), "w": ordinary(4, seed=2)}
    return program(dialect, inputs, binary(dialect, "sub", "x", "w"))


def in_place() -> Program:
    return program("aten", {"x": ordinary(2, 3), "w": ordinary(3, seed=1)}, binary("aten", "add_", "x", "w"))


def backward() -> Program:
    inputs = {"x": ordinary(4, requires_grad=True), "w": ordinary(4, seed=1), "g": ordinary(4, seed=2)}
    gradient = Node(GRADIENT, {"outputs": (Ref("p"),), "inputs": (_X,), "grad_outputs": (Ref("g"),)}, ("y",))
    return program("aten", inputs, binary("aten", "mul", "x", "w", "p"), gradient)


def difference(dialect: str, seed: int = 0) -> Program:
    """The plainest of all, for checks that are about something else."""
    return next(arithmetic(dialect, ordinary(2, 3, seed=2 * seed), ordinary(2, 3, seed=2 * seed + 1)))
