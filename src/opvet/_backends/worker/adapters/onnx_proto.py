"""Reading and extending a serialised model by hand, since a worker has no onnx."""

from __future__ import annotations

# Field numbers of onnx.proto.
GRAPH, OPSETS = 7, 8  # of a model
NODE, INITIALIZER, INPUT, OUTPUT = 1, 5, 11, 12  # of a graph
NODE_INPUT, NODE_OUTPUT, OP_TYPE, ATTRIBUTE = 1, 2, 4, 5  # of a node
NAME, TENSOR_NAME = 1, 8  # of an input, output or attribute; of an initializer
# Whole fields: of a model, and of a tensor's type.
IR_VERSION_7, IR_VERSION_9, FLOAT = bytes([0x08, 7]), bytes([0x08, 9]), bytes([0x08, 1])
INT64, DOUBLE = bytes([0x08, 7]), bytes([0x08, 11])


def model_bytes(model: bytes | str) -> bytes:
    """The serialised model of a case, which holds either that or a path."""
    if isinstance(model, bytes):
        return model
    with open(model, "rb") as file:
        return file.read()


def fields(message: bytes, wanted: int) -> list[bytes]:
    """The texts or submessages with this field number in a protobuf message."""
    position, found = 0, []

    def varint() -> int:
        nonlocal position
        value = shift = 0
        while True:
            byte = message[position]
            position += 1
            value |= (byte & 0x7F) << shift
            shift += 7
            if byte < 0x80:
                return value

    while position < len(message):
        number, kind = divmod(varint(), 8)
        if kind == 0:
            varint()
            continue
        size = varint() if kind == 2 else {1: 8, 5: 4}[kind]
        if number == wanted and kind == 2:
            found.append(message[position : position + size])
        position += size
    return found


def field(number: int, content: bytes) -> bytes:
    """A text or submessage as protobuf writes it. Appended to a message, it is merged into it."""
    head, size = [number << 3 | 2], len(content)
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size]) + content


def unary_model(op: bytes, size: int, element: bytes = FLOAT) -> bytes:
    """The model `y = op(x)` at opset 13, on a vector of under 128 elements. It tests a device."""
    kind = field(2, field(1, element + field(2, field(1, bytes([0x08, size])))))
    node = field(NODE, field(NODE_INPUT, b"x") + field(NODE_OUTPUT, b"y") + field(OP_TYPE, op))
    edges = field(INPUT, field(NAME, b"x") + kind) + field(OUTPUT, field(NAME, b"y") + kind)
    return IR_VERSION_7 + field(GRAPH, node + field(2, b"probe") + edges) + field(OPSETS, bytes([0x10, 13]))
