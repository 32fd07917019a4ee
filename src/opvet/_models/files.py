"""Reads the files that users name. They may be hostile: nothing is unpickled, and sizes are checked first."""

from __future__ import annotations

import json
import math
import re
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np

from .._dialects.loading import Arrays, itemised
from .._errors import InvalidProgram, UsageError, first_line
from .._program import dtypes
from .._program.store import MOST_ARRAY_BYTES

_MOST_HEADER_BYTES = 100_000_000  # safetensors' own limit
_SAFETENSORS = {
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}
_GARBLED = (
    *(ValueError, TypeError, LookupError, AttributeError, OverflowError, SyntaxError, tokenize.TokenError),
    *(OSError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error, InvalidProgram),
)
_SAVEZ = "Write them with numpy.savez(file, name=array, ...)."


def check_readable(path: Path, what: str) -> None:
    """Raises UsageError unless `path` is a plain file with real contents. `what` names it in the message."""
    try:
        if path.exists() and not path.is_file():  # reading a pipe or a device might never end
            kind = "a folder" if path.is_dir() else "no plain file"
            raise UsageError(f"Cannot read the {what} {path}: it is {kind}. Name the file itself.")
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise UsageError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from error
    if start.startswith(b"version https://git-lfs"):
        raise UsageError(
            f"{path} is a Git LFS pointer, not the {what} itself. Run `git lfs pull` to fetch it."
        )
    if not start:
        raise UsageError(f"The {what} file {path} is empty. Save or download it again.")


def check_pretrained(folder: Path) -> None:
    """Raises UsageError unless the folder holds a model as Hugging Face's `save_pretrained` writes it."""
    weights = [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]
    if not (weights and (folder / "config.json").exists()):
        exported = min([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")], default=None)
        raise UsageError(
            f"{folder} is a folder, but not a Hugging Face model: that has config.json and .safetensors "
            f"weights. Name the model's file itself{f', such as {exported}' if exported else ''}."
        )
    for file in (folder / "config.json", *weights):
        check_readable(file, "model")


def read_inputs(path: Path) -> Arrays:
    """Read `--inputs`, a file or a folder. The contents decide the format, except for `.pb`."""
    if path.is_dir():
        return _read_folder(path)
    check_readable(path, "inputs")
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(9)
            file.seek(0)
            if start.startswith(b"\x93NUMPY"):
                arrays = Arrays(arr_0=_read_npy(file, size))
            elif start.startswith(b"PK"):
                arrays = _read_npz(file)
            elif path.suffix.lower() == ".pb":
                arrays = _read_pb(path)
            elif start.endswith(b"{") and len(start) == 9:
                arrays = _read_safetensors(file, size)
            else:
                raise ValueError("it is no NumPy, safetensors or ONNX tensor file")
    except _GARBLED as error:
        raise UsageError(f"Cannot read the inputs {path}: {first_line(error)}. {_SAVEZ}") from error
    if not arrays:
        raise UsageError(f"The inputs file {path} holds no arrays. {_SAVEZ}")
    return arrays


def _within_limit(size: int) -> None:
    if size > MOST_ARRAY_BYTES:
        raise ValueError(f"it holds {size:,} bytes, past the limit of {MOST_ARRAY_BYTES >> 30} GiB")


def _read_npy(file: IO[bytes], size: int) -> np.ndarray:
    _within_limit(size)
    newer = np.lib.format.read_magic(file) >= (2, 0)
    header = np.lib.format.read_array_header_2_0 if newer else np.lib.format.read_array_header_1_0
    shape, _, dtype = header(file)
    if dtype.hasobject:
        raise ValueError("it holds Python objects, which are never unpickled; save text with dtype=str")
    if min(shape, default=0) < 0 or math.prod(shape) * max(dtype.itemsize, 1) > size:
        raise ValueError(f"it declares {dtype}{list(shape)}, and holds only {size:,} bytes")
    file.seek(0)
    values = np.lib.format.read_array(file, allow_pickle=False)
    return values.astype(values.dtype.newbyteorder("="), order="C", copy=False)


def _read_npz(file: IO[bytes]) -> Arrays:
    arrays = Arrays()
    with zipfile.ZipFile(file) as archive:
        if any(name.endswith(".pkl") for name in archive.namelist()):
            raise ValueError("it is a pickle from torch.save, which is never unpickled")
        members = [item for item in archive.infolist() if item.filename.endswith(".npy")]
        _within_limit(sum(item.file_size for item in members))
        for item in members:
            if not item.filename.startswith("__MACOSX/"):
                with archive.open(item) as member:
                    arrays[item.filename.removesuffix(".npy")] = _read_npy(member, item.file_size)
    return arrays


def _read_safetensors(file: IO[bytes], size: int) -> Arrays:
    """The safetensors library is not used, because it reads no bfloat16 into NumPy."""
    length = int.from_bytes(file.read(8), "little")
    if length > min(size - 8, _MOST_HEADER_BYTES):
        raise ValueError("its header is cut short")
    entries: dict[str, Any] = json.loads(file.read(length))
    entries.pop("__metadata__", None)
    spans = {name: range(*entry["data_offsets"]) for name, entry in entries.items()}
    _within_limit(sum(map(len, spans.values())))
    arrays, room = Arrays(), size - 8 - length
    for name, entry in entries.items():
        if entry["dtype"] not in _SAFETENSORS:
            raise ValueError(f"the type {entry['dtype']} of {name!r} is unknown")
        dtype, span = dtypes.numpy_dtype(_SAFETENSORS[entry["dtype"]]), spans[name]
        room -= len(span)
        if room < 0 or span.start < 0 or math.prod(entry["shape"]) * dtype.itemsize != len(span):
            raise ValueError(f"it does not hold the {name!r} that it declares")
        file.seek(8 + length + span.start)
        arrays[name] = np.frombuffer(bytearray(file.read(len(span))), dtype).reshape(entry["shape"])
    return arrays


def _read_pb(path: Path) -> Arrays:
    from .._dialects.onnx.files import read_value

    name, value = read_value(path)
    arrays = Arrays(itemised(name or "arr_0", value))
    arrays.ordered = True
    return arrays


def _read_folder(folder: Path) -> Arrays:
    """Read `input_0.pb` and so on, or else `NAME.npy` files, or else the only `test_data_set` inside."""
    from .._dialects.onnx.files import belongs

    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise UsageError(f"Cannot read the inputs {folder}: {error.strerror}. Check the path.") from error
    numbered = {int(n[1]): path for path in entries if (n := re.fullmatch(r"(?i)input_(\d+)\.pb", path.name))}
    files = [numbered[n] for n in sorted(numbered)] or [
        path for path in entries if path.suffix.lower() == ".npy" and not path.name.startswith(".")
    ]
    sets = [path for path in entries if path.name.startswith("test_data_set") and path.is_dir()]
    for path in files or sets:
        if not belongs(path.resolve(), folder):
            raise UsageError(f"{path} is a link that leaves its folder. Put the file itself there.")
    if not files:
        if len(sets) == 1:
            return _read_folder(sets[0])
        cure = (
            f"Name one of its sets, such as {sets[0]}." if sets else "Name a test_data_set folder, or a file."
        )
        raise UsageError(f"The folder {folder} holds no input_0.pb and no .npy file. {cure}")
    if gaps := set(range(len(numbered))) - set(numbered):
        raise UsageError(f"The folder {folder} lacks input_{min(gaps)}.pb. Put it there.")
    arrays = Arrays()
    arrays.ordered = bool(numbered)
    for place, path in enumerate(files):
        for name, values in read_inputs(path).items():
            if name.startswith("arr_0"):
                name = (f"arr_{place}" if numbered else path.stem) + name.removeprefix("arr_0")
            arrays[f"arr_{place}" if name in arrays else name] = values
    return arrays
