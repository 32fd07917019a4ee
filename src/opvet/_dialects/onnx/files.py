"""Reading an `.onnx` file and its external data. The file is not trusted, so everything in it is checked."""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto, NodeProto, SequenceProto, TensorProto
from onnx.external_data_helper import uses_external_data

from ..._errors import InvalidProgram, UsageError
from ..._program import dtypes, mapped
from . import elements, reading

MOST_NODES = 1_000_000
MOST_AXES = 32  # NumPy's own limit before its release 2
MOST_NESTING = 64  # subgraphs and functions within each other
LEAST_MAPPED_BYTES = 1 << 25  # of a file. A mapping keeps it open, and there may be one for each tensor
_MOST_SHARING = 16  # tensors may share bytes, but not add up to more than so many times their file
_MOST_FILE_BYTES = 1 << 31  # protobuf's own limit
_COMMENTS = frozenset(["doc_string", "metadata_props", "producer_name", "producer_version", "value_info"])
_LFS_POINTER = b"version https://git-lfs"
_LFS_ADVICE = "fetch the real file with `git lfs pull`, or download it again"


def read_model(path: Path) -> ModelProto:
    """Parse a model's file, without its external data. Raises UsageError."""
    try:
        if not path.is_file():
            raise UsageError(f"{path} is not a file: give the path of an .onnx model")
        if path.stat().st_size >= _MOST_FILE_BYTES:
            raise UsageError(f"{path} is past ONNX's limit of 2 GiB: save its weights as external data")
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(
            f"cannot read {path}: {error.strerror}; check the path and its permissions"
        ) from None
    if data.startswith(_LFS_POINTER):
        raise UsageError(f"{path} is a Git LFS pointer, not a model: {_LFS_ADVICE}")
    try:
        model = ModelProto.FromString(data)
    except (DecodeError, UnicodeDecodeError) as error:
        if re.search("(?i)depth|nest|recurs", str(error)):
            raise UsageError(
                f"{path} nests subgraphs more deeply than protobuf reads: export it again"
            ) from None
        model = ModelProto()
    if not (model.HasField("graph") and model.opset_import):
        raise UsageError(
            f"{path} is truncated or is no ONNX model ({len(data):,} bytes): download or export it again"
        )
    if not _is_text(model):
        raise UsageError(f"{path} is damaged: a name in it is not UTF-8; download or export it again")
    return model


def _is_text(message: Any) -> bool:
    """Whether all names in a message are UTF-8. Protobuf returns those that are not as bytes."""
    for field in message.DESCRIPTOR.fields:
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE) and field.name not in _COMMENTS:
            if not field.has_presence:
                items = getattr(message, field.name)
            else:
                items = [getattr(message, field.name)] if message.HasField(field.name) else []
            if not all(_is_text(item) if field.message_type else isinstance(item, str) for item in items):
                return False
    return True


def read_value(path: Path) -> tuple[str, np.ndarray | list[np.ndarray]]:
    """The name and value in a `.pb` file of ONNX's test data. Raises InvalidProgram or OSError."""
    if path.stat().st_size >= _MOST_FILE_BYTES:
        raise InvalidProgram("it is past ONNX's limit of 2 GiB")
    data = path.read_bytes()
    with suppress(DecodeError, UnicodeDecodeError):  # an optional tensor is laid out as a sequence of one
        if items := (sequence := SequenceProto.FromString(data)).tensor_values:
            return str(sequence.name), [elements.read_tensor(item) for item in items]
    try:
        tensor = TensorProto.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise InvalidProgram("it is truncated, or is no ONNX tensor") from None
    return str(tensor.name), elements.read_tensor(tensor)


def check_operators(model: ModelProto, path: Path) -> None:
    """Raises UsageError if running the model would execute code that is stored in it."""
    graphs = reading.graphs_in(model.graph, *model.functions)
    if any(node.op_type == "EPContext" for graph in graphs for node in graph.node):
        raise UsageError(
            f"{path} has an EPContext node, which makes ONNX Runtime load compiled code, and "
            "opvet takes a model as data: give the model that it was compiled from"
        )


def check_limits(model: ModelProto) -> None:
    """Raises UsageError if the model would be huge once sparse tensors are dense and functions inlined."""
    graphs = list(reading.graphs_in(model.graph, *model.functions))
    attributes = (attribute for graph in graphs for node in graph.node for attribute in node.attribute)
    sparse = [attribute.sparse_tensor for attribute in attributes if attribute.HasField("sparse_tensor")]
    sparse += (tensor for graph in graphs for tensor in getattr(graph, "sparse_initializer", ()))
    if sum(abs(math.prod(tensor.dims)) for tensor in sparse) > elements.MOST_ELEMENTS:
        raise UsageError(
            f"the model's sparse tensors declare more than {elements.MOST_ELEMENTS:,} elements: verify a part"
        )
    bodies = {(function.domain, function.name, function.overload): function for function in model.functions}
    counts: dict[tuple[str, str, str], int] = {}

    def count(nodes: Iterable[NodeProto], depth: int) -> int:
        if depth > MOST_NESTING:
            raise UsageError("the model's functions call themselves, or nest too deeply: export it again")
        total = 0
        for node in nodes:
            key = (node.domain, node.op_type, node.overload)
            if key in bodies and key not in counts:
                counts[key] = count(bodies[key].node, depth + 1)
            inner = (graph for attribute in node.attribute for graph in reading.subgraphs(attribute))
            total += counts.get(key, 1) + sum(count(graph.node, depth + 1) for graph in inner)
        return total

    if count(model.graph.node, 0) > MOST_NODES:
        raise UsageError(f"the model has more than {MOST_NODES:,} nodes: verify a part of it")


def belongs(target: Path, folder: Path) -> bool:
    """Whether a resolved path lies in a folder, or among the blobs of its Hugging Face repository."""
    folder = folder.resolve()
    return target.is_relative_to(folder) or any(
        above.name == "snapshots" and target.parent == above.parent / "blobs" for above in folder.parents
    )


def _locate(model: Path, location: str) -> Path:
    """The file that an external tensor names. Raises UsageError if it is missing or outside the folder."""
    outside = UsageError(
        f"{model} keeps data in {location!r}, outside its own folder: put the data beside the model"
    )
    if not location or "\0" in location or os.path.isabs(location) or ".." in Path(location).parts:
        raise outside
    for folder in dict.fromkeys((model.parent.resolve(), model.resolve().parent)):
        target = Path(os.path.realpath(folder / location))
        if not belongs(target, folder):
            raise outside
        if target.is_file():
            return target
    raise UsageError(f"{model} keeps its weights in {location!r}, which is missing: put that file beside it")


@dataclass(frozen=True)
class Stored:
    """Where the bytes of an external tensor are."""

    file: Path
    offset: int
    size: int


def _stored(model: Path, tensor: TensorProto, claimed: Counter[Path]) -> Stored:
    """Check a tensor's reference to its data. `claimed` counts the bytes that tensors take from each file."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    try:
        source = _locate(model, entries.get("location", ""))
        size = source.stat().st_size
        with source.open("rb") as stream:
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise UsageError(f"{source} is a Git LFS pointer, not the model's weights: {_LFS_ADVICE}")
        needed = -(-math.prod(tensor.dims) * elements.bits(elements.dtype_of(tensor.data_type)) // 8)
        offset = int(entries.get("offset", 0))
        if min(offset, *tensor.dims, 0) < 0 or int(entries.get("length", needed)) < needed:
            raise ValueError
        if offset + needed > size:
            raise UsageError(
                f"{source} is truncated: tensor {tensor.name!r} ends at byte {offset + needed:,}, "
                f"and the file has {size:,}; download it again"
            )
        claimed[source] += needed
        if claimed[source] > _MOST_SHARING * size:
            raise ValueError
        return Stored(source, offset, needed)
    except ValueError:
        raise UsageError(f"{model} misstates where tensor {tensor.name!r} lies: export it again") from None


def _attribute_tensors(model: ModelProto) -> list[TensorProto]:
    """Every tensor of a model but the main graph's initializers."""
    nodes = (node for body in (model.graph, *model.functions) for node in body.node)
    return [tensor for node in nodes for each in node.attribute for tensor in reading.tensors_in(each)]


@dataclass(frozen=True)
class Outline:
    """What a run asks of a model's file besides its graph."""

    locations: tuple[str, ...]  # the relative paths of its external data. They have not been checked
    outputs: tuple[str, ...]


def outline(path: Path) -> Outline:
    """Raises UsageError. A file that has not changed is not parsed again."""
    with suppress(OSError):
        status = path.stat()
        return _outline(path.absolute(), (status.st_ino, status.st_size, status.st_ctime_ns))
    return _outline(path, None)


def data_files(path: Path) -> dict[str, Path]:
    """The files of a model's external data, by their relative paths. Raises UsageError."""
    return {location: _locate(path, location) for location in outline(path).locations}


@lru_cache(maxsize=1)
def _outline(path: Path, version: object) -> Outline:
    model = read_model(path)
    tensors = (*model.graph.initializer, *_attribute_tensors(model))
    places = {it.value for tensor in tensors for it in tensor.external_data if it.key == "location"}
    return Outline(tuple(sorted(places)), tuple(value.name for value in model.graph.output))


def external_initializers(model: ModelProto, path: Path) -> list[tuple[TensorProto, Stored]]:
    """The main graph's external initializers, unread. All other external data is read into `model`."""
    claimed: Counter[Path] = Counter()
    for tensor in filter(uses_external_data, _attribute_tensors(model)):
        _embed(tensor, _read(_stored(path, tensor, claimed)))
    initializers = filter(uses_external_data, model.graph.initializer)
    return [(tensor, _stored(path, tensor, claimed)) for tensor in initializers]


def load_external(model: ModelProto, path: Path) -> dict[str, np.ndarray]:
    """Read or map all external data. Most initializers are returned by name; the rest goes into `model`."""
    loaded, contents = {}, cache(mapped.of_file)
    try:
        for tensor, stored in external_initializers(model, path):
            dtype = elements.dtype_of(tensor.data_type)
            aligned = stored.offset % dtypes.numpy_dtype(dtype).alignment == 0
            if aligned and stored.size and stored.file.stat().st_size >= LEAST_MAPPED_BYTES:
                data = contents(stored.file)[stored.offset : stored.offset + stored.size]
            else:
                data = _read(stored)
            if elements.bits(dtype) < 8:  # onnx unpacks these
                _embed(tensor, data)
            else:
                loaded[tensor.name] = data.view(dtypes.numpy_dtype(dtype)).reshape(tuple(tensor.dims))
    except OSError as error:
        raise UsageError(f"cannot read the weights of {path}: {error.strerror}; check the file") from None
    return loaded


def _read(stored: Stored) -> np.ndarray:
    return np.fromfile(stored.file, np.uint8, stored.size, offset=stored.offset)


def _embed(tensor: TensorProto, data: np.ndarray) -> None:
    tensor.raw_data = data.tobytes()
    tensor.data_location = TensorProto.DEFAULT
    del tensor.external_data[:]
