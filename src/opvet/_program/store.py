"""Programs on disk: a JSON file, and an `.npz` file of the same name with the tensors' values.

A stored Program may come from a stranger. Loading unpickles nothing, checks every field, compares each
array's header with what the JSON declares before it allocates, and opens only those two files.
"""

from __future__ import annotations

import base64
import json
import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from .._errors import UsageError, first_line
from . import dtypes
from .graph import Arg, Blob, Node, Program, Ref, Symbol
from .layout import Layout
from .recipes import KINDS, Recipe
from .tensor import Repeat, Tensor

FORMAT = 1
LITERAL_ELEMENTS = 1 << 24  # a larger tensor that has a recipe is stored as the recipe alone
MOST_JSON_BYTES = 1 << 28
MOST_ARRAY_BYTES = 1 << 33  # in one file, unpacked
MOST_ELEMENTS = 1 << 36  # of one tensor, and of the memory that its layout spans
MOST_NODES = 100_000
MOST_NESTING = 8
MOST_RANK = 64

_WORD = r"[A-Za-z_][A-Za-z0-9_]*"
_OPERATOR = re.compile(rf"{_WORD}(\.{_WORD})?")
_VARIANT = re.compile(r"[A-Za-z0-9_.-]*")
_SYMBOL_KINDS = ("dtype", "memory_format", "layout", "device")

T = TypeVar("T")


def save(program: Program, path: Path) -> None:
    """Write `path`, a `.json` file, and the `.npz` file beside it."""
    arrays: dict[str, Any] = {}
    document = {"format": FORMAT, **_write_program(program, arrays)}
    write_arrays(path.with_suffix(".npz"), arrays)
    path.write_text(json.dumps(document, indent=1, allow_nan=False) + "\n", encoding="utf-8")


def load(path: Path) -> Program:
    """Raises UsageError if the files are missing, damaged, too large or from a later opvet."""
    with reading(path):
        document = read_document(path, FORMAT)
        with zipfile.ZipFile(_plain_file(path.with_suffix(".npz"))) as archive:
            _require(
                sum(item.file_size for item in archive.infolist()) <= MOST_ARRAY_BYTES, "it is too large"
            )
            return _read_program(document, _Arrays(archive), 0)


def to_text(program: Program, recipes_alone: bool = False) -> str:
    """A small Program as one JSON text, its values included unless a recipe alone may stand for them."""
    arrays: dict[str, Any] = {}
    entry = _write_program(program, arrays, -1 if recipes_alone else LITERAL_ELEMENTS)
    packed = {
        key: [array.dtype.str, base64.b64encode(array.tobytes()).decode()] for key, array in arrays.items()
    }
    return json.dumps([entry, packed], allow_nan=False)


def from_text(text: str) -> Program:
    """The inverse of `to_text`. Call it inside `reading`."""
    entry, packed = json.loads(text)
    return _read_program(entry, _InlineArrays(packed), 0)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever is amiss with a stored file into one UsageError."""
    cure = "Copy the whole folder again, or repeat the run that made it."
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot read {error.filename or path}: {error.strerror or error}. {cure}"
        ) from error
    except KeyError as error:
        raise UsageError(f"Cannot load {path}: {first_line(error)} is missing. {cure}") from error
    except (
        *(ValueError, TypeError, AttributeError, IndexError, OverflowError, EOFError, MemoryError),
        *(RuntimeError, zipfile.BadZipFile, zlib.error),
    ) as error:
        raise UsageError(f"Cannot load {path}: {first_line(error).rstrip('.')}. {cure}") from error


def read_document(path: Path, newest: int) -> dict[str, Any]:
    """A JSON object whose "format" is at most `newest`. Call it inside `reading`."""
    _require(_plain_file(path).stat().st_size <= MOST_JSON_BYTES, "it is too large")
    document = typed(json.loads(path.read_text(encoding="utf-8-sig")), dict)
    version = typed(document["format"], int)
    if version > newest:
        raise UsageError(
            f"{path} is in format {version}, and this opvet reads up to {newest}. Upgrade opvet."
        )
    return document


def typed(value: object, kind: type[T]) -> T:
    """`value`, if it is exactly of this type."""
    if type(value) is not kind:
        raise TypeError(f"{str(value)[:40]!r} stands where a value of type {kind.__name__} belongs")
    return value


def all_typed(values: object, kind: type[T]) -> tuple[T, ...]:
    return tuple(typed(value, kind) for value in typed(values, list))


def write_arrays(file: Path | IO[bytes], arrays: Mapping[str, np.ndarray]) -> None:
    """An `.npz` file. Weights would take seconds to compress and hardly shrink, so a sample decides."""
    with zipfile.ZipFile(file, "w", compresslevel=1) as archive:
        for key, values in arrays.items():
            sample = values.flat[: 1 << 12].tobytes()
            shrinks = len(zlib.compress(sample, 1)) < len(sample) / 2
            archive.compression = zipfile.ZIP_DEFLATED if shrinks else zipfile.ZIP_STORED
            with archive.open(f"{key}.npy", "w", force_zip64=values.nbytes > 1 << 30) as stream:
                np.lib.format.write_array(stream, values, allow_pickle=False)


def portable(values: np.ndarray) -> np.ndarray:
    """`values` in a type that NumPy stores by itself: text as Unicode, ml_dtypes' types as their bits."""
    if values.dtype.kind in "OS":
        texts = [item.decode(errors="replace") if isinstance(item, bytes) else item for item in values.flat]
        return np.array(texts, dtype=str).reshape(values.shape)
    return values if _is_numpy(values.dtype) else values.view(f"u{values.dtype.itemsize}")


def _is_numpy(dtype: np.dtype) -> bool:
    return dtype.type.__module__ == "numpy"


def _plain_file(path: Path) -> Path:
    _require(not path.is_symlink(), f"{path.name} is a link, which could lead out of the folder")
    _require(path.is_file() or not path.exists(), f"{path.name} is not a plain file")
    return path


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _write_program(program: Program, arrays: dict[str, Any], most: int = LITERAL_ELEMENTS) -> dict[str, Any]:
    return {
        "dialect": program.dialect,
        "opsets": {domain: int(version) for domain, version in program.opsets.items()},
        "inputs": {name: _write_tensor(tensor, arrays, most) for name, tensor in program.inputs.items()},
        "nodes": [_write_node(node) for node in program.nodes],
        "outputs": program.outputs,
        "earlier": [_write_program(earlier, arrays, most) for earlier in program.earlier],
        **({"options": dict(program.options)} if program.options else {}),
    }


def _write_tensor(tensor: Tensor, arrays: dict[str, Any], most: int) -> dict[str, Any]:
    entry: dict[str, Any] = {"shape": list(map(int, tensor.shape)), "dtype": tensor.dtype}
    if isinstance(tensor.data, Recipe):
        entry["recipe"] = {key: write_arg(value) for key, value in vars(tensor.data).items()}
    if "recipe" not in entry or tensor.tile.size <= most:
        entry["values"] = f"t{len(arrays)}"
        arrays[entry["values"]] = portable(np.asarray(tensor.tile.values, order="C"))
    optional = {
        "layout": {key: write_arg(value) for key, value in vars(tensor.layout).items() if value},
        "constant": bool(tensor.constant),
        "requires_grad": bool(tensor.requires_grad),
        "dynamic": write_arg(tensor.dynamic),
        "private": bool(tensor.private),
        "repeat": tensor.repeat and dict(vars(tensor.repeat)),
    }
    return entry | {key: value for key, value in optional.items() if value}


def _write_node(node: Node) -> dict[str, Any]:
    args = {key: write_arg(arg) for key, arg in node.args.items()}
    optional = {"variant": node.variant, "name": node.name, "no_grad": node.no_grad}
    return {"op": node.op, "args": args, "outputs": node.outputs} | {k: v for k, v in optional.items() if v}


def write_arg(arg: Arg) -> Any:
    """An argument as strict JSON. What JSON lacks becomes an object whose first key names its kind."""
    if isinstance(arg, np.generic):
        arg = arg.item()
    if isinstance(arg, Ref):
        return {"ref": arg.name}
    if isinstance(arg, Symbol):
        return {"symbol": arg.kind, "name": arg.name}
    if isinstance(arg, Blob):
        captures = [[inner, ref.name] for inner, ref in arg.captures]
        return {"blob": base64.b64encode(arg.data).decode(), "captures": captures}
    if isinstance(arg, complex):
        return {"complex": [write_arg(arg.real), write_arg(arg.imag)]}
    if isinstance(arg, float) and not math.isfinite(arg):
        return {"float": repr(arg)}
    if isinstance(arg, tuple | list):
        return [write_arg(item) for item in arg]
    return arg


def read_arg(entry: Any, depth: int = 0) -> Arg:
    """The inverse of `write_arg`. Call it inside `reading`."""
    _require(depth <= MOST_NESTING, "an argument is nested too deeply")
    if isinstance(entry, list):
        return tuple(read_arg(item, depth + 1) for item in entry)
    if not isinstance(entry, dict):
        return entry
    if "ref" in entry:
        return Ref(typed(entry["ref"], str))
    if "symbol" in entry:
        known = entry["symbol"] in _SYMBOL_KINDS and re.fullmatch(_WORD, entry["name"])
        _require(known, f"there is no constant {entry['name']!r}")
        return Symbol(entry["symbol"], entry["name"])
    if "blob" in entry:
        pairs = [all_typed(pair, str) for pair in entry["captures"]]
        data = base64.b64decode(entry["blob"], validate=True)
        return Blob(data, tuple((inner, Ref(outer)) for inner, outer in pairs))
    if "complex" in entry:
        real, imaginary = (float(read_arg(part, depth + 1)) for part in entry["complex"])
        return complex(real, imaginary)
    return float(typed(entry["float"], str))


class _Arrays:
    """Hands out each array of an archive once, so that a small file cannot claim much memory."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._unread = {item.filename: item for item in archive.infolist()}

    def take(self, key: str, shape: tuple[int, ...], dtype_name: str) -> np.ndarray:
        dtype = dtypes.numpy_dtype(dtype_name)
        item = self._unread.pop(f"{key}.npy")
        with self._archive.open(item) as stream:
            _require(np.lib.format.read_magic(stream) == (1, 0), f"the array {key} has an unknown header")
            found_shape, column_major, found = np.lib.format.read_array_header_1_0(stream)
            wanted = portable(np.empty(0, dtype)).dtype
            alike = found.kind == "U" if dtype_name == "string" else found == wanted
            size = math.prod(shape) * found.itemsize
            fits = found_shape == shape and not column_major and math.prod(shape) <= size <= item.file_size
            _require(alike and fits, f"the array {key} is not the {dtype_name}{list(shape)} that is declared")
            values = np.frombuffer(bytearray(stream.read(size)), found).reshape(shape)
        return values.astype(object) if dtype_name == "string" else values.view(dtype)


class _InlineArrays(_Arrays):
    def __init__(self, packed: Mapping[str, Any]) -> None:
        self._packed = packed

    def take(self, key: str, shape: tuple[int, ...], dtype_name: str) -> np.ndarray:
        stored, data = all_typed(self._packed[key], str)
        values = np.frombuffer(bytearray(base64.b64decode(data)), stored).reshape(shape)
        return (
            values.astype(object) if dtype_name == "string" else values.view(dtypes.numpy_dtype(dtype_name))
        )


def _read_program(entry: Mapping[str, Any], arrays: _Arrays, depth: int) -> Program:
    _require(entry["dialect"] in ("aten", "onnx"), f"there is no dialect {entry['dialect']!r}")
    _require(depth <= MOST_NESTING, "earlier calls are nested too deeply")
    _require(len(entry["nodes"]) <= MOST_NODES, f"it has more than {MOST_NODES:,} nodes")
    program = Program(
        entry["dialect"],
        {name: _read_tensor(tensor, arrays) for name, tensor in entry["inputs"].items()},
        tuple(map(_read_node, entry["nodes"])),
        all_typed(entry["outputs"], str),
        {domain: typed(version, int) for domain, version in entry["opsets"].items()},
        tuple(_read_program(earlier, arrays, depth + 1) for earlier in entry["earlier"]),
        {key: typed(value, str) for key, value in entry.get("options", {}).items()},
    )
    _require(all(earlier.dialect == program.dialect for earlier in program.earlier), "it mixes dialects")
    defined = set(program.inputs)
    for node in program.nodes:
        _require(defined.issuperset(node.reads), f"{node.op} reads a value that nothing makes")
        defined.update(node.outputs)
    _require(defined.issuperset(program.outputs), "nothing makes one of its outputs")
    return program


def _read_node(entry: Mapping[str, Any]) -> Node:
    op, variant = entry["op"], entry.get("variant", "")
    _require(_OPERATOR.fullmatch(op) and _VARIANT.fullmatch(variant), f"{op!r} is no operator's name")
    args = {key: read_arg(arg) for key, arg in entry["args"].items()}
    name, no_grad = typed(entry.get("name", ""), str), typed(entry.get("no_grad", False), bool)
    return Node(op, args, all_typed(entry["outputs"], str), variant, name, no_grad)


def _read_tensor(entry: Mapping[str, Any], arrays: _Arrays) -> Tensor:
    shape, dtype = all_typed(entry["shape"], int), typed(entry["dtype"], str)
    _require(re.fullmatch(_WORD, dtype), f"{dtype!r} is not an element type")
    dtypes.numpy_dtype(dtype)
    _require(len(shape) <= MOST_RANK and min(shape, default=0) >= 0, f"{list(shape)} is no shape")
    stored = entry.get("layout", {})
    order, gaps, broadcast = (all_typed(stored.get(key, []), int) for key in ("order", "gaps", "broadcast"))
    layout = Layout(order, gaps, broadcast, typed(stored.get("offset", 0), int))
    dynamic = all_typed(entry.get("dynamic", []), int)
    axes_exist = layout.fits(len(shape)) and all(0 <= axis < len(shape) for axis in dynamic)
    _require(axes_exist, f"a layout does not fit the shape {list(shape)}")
    spans = [extent * stride for extent, stride in zip(shape, layout.strides(shape), strict=True)]
    largest = max([math.prod(shape), *shape, *spans]) + layout.offset
    _require(largest <= MOST_ELEMENTS, f"a tensor has more than {MOST_ELEMENTS:,} elements")
    constant, requires_grad, private = (
        typed(entry.get(key, False), bool) for key in ("constant", "requires_grad", "private")
    )
    repeat = None
    if "repeat" in entry:
        repeat = Repeat(*(typed(entry["repeat"][key], int) for key in ("axis", "period")))
        fits = 0 <= repeat.axis < len(shape) and 1 < repeat.period <= shape[repeat.axis]
        _require(fits and not (gaps or broadcast), f"a tile does not fit the shape {list(shape)}")
    data = _read_data(entry, repeat.shape(shape, repeat.period) if repeat else shape, dtype, arrays)
    return Tensor(shape, dtype, data, layout, constant, requires_grad, dynamic, private, repeat)


def _read_data(entry: Mapping[str, Any], shape: tuple[int, ...], dtype: str, arrays: _Arrays) -> Any:
    """The stored values decide. Their recipe, which can take other shapes, stands in while it gives them."""
    recipe = None
    if "recipe" in entry and entry["recipe"]["kind"] in KINDS:
        recipe = Recipe(**{key: read_arg(value) for key, value in entry["recipe"].items()})
        numbers = isinstance(recipe.low, int | float) and isinstance(recipe.high, int | float)
        _require(numbers and typed(recipe.seed, int) >= 0, "a recipe is not made of numbers")
    if "values" not in entry:
        _require(recipe, "a tensor has neither values nor a recipe that this opvet knows")
        return recipe
    values = arrays.take(entry["values"], shape, dtype)
    return recipe if recipe and recipe.build(shape, dtype).tobytes() == values.tobytes() else values
