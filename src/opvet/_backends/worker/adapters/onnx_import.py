"""What the adapters share whose runtimes import a model through the onnx package: TVM and IREE."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from .. import wire
from ..cases import OnnxCase
from . import onnx_case

STATIC = "static_shapes"  # an option of opvet's: compile for the shapes of each call
STATIC_SWITCH = "compiling for the inputs' own shapes, in place of the model's dynamic axes"
_KEPT, _MOST_KEPT_BYTES = 16, 1 << 20


class Refused(NotImplementedError):
    """Declines a case. `left_out` names the nodes that are the reason, so that the rest of a pack can run."""

    def __init__(self, reason: str, left_out: Iterable[tuple[int, str]] = ()) -> None:
        super().__init__(reason)
        self.left_out = list(left_out)


def own_nodes(model: Any) -> Iterator[tuple[int, Any]]:
    """The nodes, with their places in the case's Program. Constant and Identity nodes may be none of its."""
    nodes = enumerate(node for node in model.graph.node if node.op_type != "Constant")
    return ((place, node) for place, node in nodes if node.op_type != "Identity")


def refuse_edges(model: Any, lacks: Callable[[np.dtype], bool], reason: str) -> None:
    """Raise Refused if the runtime `lacks` the type of an input or a result. `reason` gets its name."""
    reasons = {
        value.name: reason.format(dtype.name.replace("object", "string"))
        for value in (*parameters(model), *model.graph.output)
        if (dtype := dtype_of(value)) is not None and lacks(dtype)
    }
    if reasons:
        uses = ((place, name) for place, node in own_nodes(model) for name in (*node.input, *node.output))
        left_out = [(place, reasons[name]) for place, name in uses if name in reasons]
        raise Refused(next(iter(reasons.values())), left_out)


def check_static(options: Mapping[str, str]) -> None:
    """Raise ValueError if the option has no valid value."""
    if options.get(STATIC, "0") not in ("0", "1"):
        raise ValueError(f"--option {STATIC}={options[STATIC]}: choose 0 or 1.")


def read(case: OnnxCase, options: Mapping[str, str]) -> Any:
    """The case's ModelProto. Raises NotImplementedError if its inputs or results cannot be handed over."""
    import onnx

    source = case["model"]
    model = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source)
    for value in (*model.graph.input, *model.graph.output):
        if value.type.WhichOneof("value") not in ("tensor_type", None):
            raise NotImplementedError("only tensors can be inputs and results")
    refuse_edges(
        model,
        lambda dtype: dtype.kind == "O" or onnx_case.bits_of(dtype.name) < 8,
        "no input or result can be {}",
    )
    arrays = dict(case["inputs"])
    if any(each.name in arrays for each in model.graph.initializer):
        raise NotImplementedError("an initializer is compiled in, so no input can replace it")
    if options.get(STATIC) == "1":
        for value in parameters(model):
            for dim, extent in zip(value.type.tensor_type.shape.dim, arrays[value.name].shape):
                dim.dim_value = extent
    return model


def remembering(compile: Callable[..., Any]) -> Callable[..., Any]:
    """Keep what `compile(source, ...)` gave for the latest small sources.

    Diagnosis runs one graph on many inputs, and compiling is nearly all that a case costs.
    """
    kept = functools.lru_cache(_KEPT)(compile)
    return lambda source, *rest: (kept if len(source) <= _MOST_KEPT_BYTES else compile)(source, *rest)


def script_to_read(options: Mapping[str, str]) -> list[str]:
    """The lines of a repro that set `proto` as `read` does, and `names` to its inputs in order."""
    lines = [
        "proto = onnx.load(model)",
        "constants = {each.name for each in proto.graph.initializer}",
        "names = [each.name for each in proto.graph.input if each.name not in constants]",
    ]
    static = [
        "for each in proto.graph.input:",
        "    for dim, extent in zip(each.type.tensor_type.shape.dim, np.shape(inputs.get(each.name))):",
        "        dim.dim_value = extent",
    ]
    return lines + static if options.get(STATIC) == "1" else lines


def dtype_of(value: Any) -> np.dtype | None:
    """The element type that a ValueInfoProto declares, if it declares one."""
    import onnx

    code = value.type.tensor_type.elem_type
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code)) if code else None


def parameters(model: Any) -> list[Any]:
    """The inputs that the compiled function takes, in order."""
    constants = {each.name for each in model.graph.initializer}
    return [each for each in model.graph.input if each.name not in constants]


def signature(model: Any) -> dict[str, list[int | None] | None]:
    """The extents of each parameter, in order. None stands for a dynamic extent, or an unknown rank."""
    return {
        each.name: [dim.dim_value if dim.HasField("dim_value") else None for dim in tensor.shape.dim]
        if (tensor := each.type.tensor_type).HasField("shape")
        else None
        for each in parameters(model)
    }


def operands(declared: Mapping[str, list[int | None] | None], case: OnnxCase) -> list[np.ndarray]:
    """The case's inputs in the order of a `signature`. Raises NotImplementedError if they do not fit it."""
    import ml_dtypes

    arrays, found = dict(case["inputs"]), []
    for name, extents in declared.items():
        array = arrays[name]
        if extents is not None and (
            len(extents) != array.ndim or any(a not in (None, b) for a, b in zip(extents, array.shape))
        ):
            raise NotImplementedError(f"it was compiled for another shape of {name}")
        narrow = array.dtype.names and getattr(ml_dtypes, wire.dtype_name(array.dtype))
        found.append(array.view(narrow) if narrow else array)
    return found
