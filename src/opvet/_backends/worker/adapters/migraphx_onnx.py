"""An ONNX case as a MIGraphX program."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import wire
from .onnx_proto import (
    ATTRIBUTE,
    FLOAT,
    GRAPH,
    INITIALIZER,
    INPUT,
    IR_VERSION_9,
    NAME,
    NODE,
    NODE_INPUT,
    NODE_OUTPUT,
    OP_TYPE,
    OPSETS,
    OUTPUT,
    TENSOR_NAME,
    field,
    fields,
    model_bytes,
)

# Its shapes do not depend on values, so it pads these operators' results to their largest size.
_PADDED = frozenset([b"NonZero", b"NonMaxSuppression", b"Loop"])


def parse(
    migraphx: Any, model: bytes | str, feeds: Mapping[str, np.ndarray]
) -> tuple[Any, dict[str, np.ndarray], list[int | None]]:
    """The program, what to feed it, and the rank that each output declares."""
    data, feeds = model_bytes(model), dict(feeds)
    graph = b"".join(fields(data, GRAPH))
    for op in _PADDED.intersection(op for node in fields(graph, NODE) for op in fields(node, OP_TYPE)):
        raise NotImplementedError(f"MIGraphX gives {op.decode()} a result of a fixed size")
    if any(not array.size for array in feeds.values()):
        raise NotImplementedError("MIGraphX takes an empty tensor for one that is left out")
    if any(_name(tensor, TENSOR_NAME) in feeds for tensor in fields(graph, INITIALIZER)):
        raise NotImplementedError("MIGraphX takes no input in place of an initializer")
    narrow = [name for name, array in feeds.items() if wire.dtype_name(array.dtype) == "bfloat16"]
    if narrow and isinstance(model, bytes):
        model = _fed_in_float32(data, graph, narrow, feeds)
    shapes = {name: list(array.shape) for name, array in feeds.items() if array.ndim}
    parser = migraphx.parse_onnx_buffer if isinstance(model, bytes) else migraphx.parse_onnx
    program = parser(model, map_input_dims=shapes)
    ranks = [_rank(value) for value in fields(graph, OUTPUT)]
    if len(program.get_output_shapes()) < len(ranks):  # such as the indices of MaxPool
        raise NotImplementedError("MIGraphX's parser leaves out a result that it does not support")
    return program, feeds, ranks


def _name(message: bytes, number: int) -> str:
    return b"".join(fields(message, number)).decode()


def _rank(value: bytes) -> int | None:
    shapes = [shape for kind in fields(value, 2) for tensor in fields(kind, 1) for shape in fields(tensor, 2)]
    return len(fields(shapes[0], 1)) if shapes else None


def _fed_in_float32(model: bytes, graph: bytes, names: list[str], feeds: dict[str, np.ndarray]) -> bytes:
    """Its Python API has no bfloat16 buffers, so these inputs come as float32, through an exact Cast."""
    to_bfloat16 = field(NAME, b"to") + bytes([0x18, 16, 0xA0, 0x01, 2])  # i = BFLOAT16, type = INT
    parts = []
    for name in names:
        narrow = feeds.pop(name)
        wide = np.asarray(narrow.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)
        if np.isinf(wide).any():
            raise NotImplementedError("an infinity in bfloat16 cannot be handed to MIGraphX")
        feeds[f"{name}.float32"] = wide
        source = f"{name}.float32".encode()
        cast = field(NODE_INPUT, source) + field(NODE_OUTPUT, name.encode())
        cast += field(OP_TYPE, b"Cast") + field(ATTRIBUTE, to_bfloat16)
        kind = field(1, FLOAT)  # `map_input_dims` shapes it
        parts += [field(NODE, cast), field(INPUT, field(NAME, source) + field(2, kind))]
    for number in (NODE, INITIALIZER, INPUT, OUTPUT):
        kept = (item for item in fields(graph, number) if number != INPUT or _name(item, NAME) not in names)
        parts += [field(number, item) for item in kept]
    return b"".join(
        [IR_VERSION_9, field(GRAPH, b"".join(parts)), *(field(OPSETS, o) for o in fields(model, OPSETS))]
    )
