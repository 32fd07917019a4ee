"""Arrays into and out of an ONNX Runtime session, also of the types that NumPy lacks."""

from __future__ import annotations

import contextlib
import ctypes
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import memory, wire
from ..cases import OnnxCase
from . import onnx_case, ort_providers

_NARROW = {  # the types that NumPy lacks: ONNX's number for each
    "bfloat16": 16,
    "float8_e4m3fn": 17,
    "float8_e4m3fnuz": 18,
    "float8_e5m2": 19,
    "float8_e5m2fnuz": 20,
    "uint4": 21,
    "int4": 22,
    "float4_e2m1fn": 23,
    "float8_e8m0fnu": 24,
    "uint2": 25,
    "int2": 26,
}
# Our name for each, by ONNX's.
_NARROW_TYPES = {f"tensor({re.sub('_|(?<=e2m1)fn|(?<=e8m0)fnu', '', name)})": name for name in _NARROW}


def results(ort: Any, session: Any, case: OnnxCase) -> list[np.ndarray]:
    """Run a session on the inputs of a case."""
    names = list(case["outputs"])
    feed = {name: _operand(ort, array) for name, array in case["inputs"]}
    with onnx_case.declining(), _declining_late():
        if any(output.type in _NARROW_TYPES for output in session.get_outputs()):
            wrap = ort.OrtValue.ortvalue_from_numpy
            feed = {name: wrap(x) if isinstance(x, np.ndarray) else x for name, x in feed.items()}
            return [_result(value) for value in session.run_with_ort_values(names, feed)]
        given = session.run(names, feed)
    if not all(isinstance(result, (np.ndarray, np.generic)) for result in given):
        raise NotImplementedError("a result is a sequence, a map or an empty optional")
    return list(given)


def with_unwritten_shown(
    ort: Any, session: Any, case: OnnxCase, first: list[np.ndarray], device: tuple[str, int]
) -> list[np.ndarray]:
    """`first`, the results of a run, with poison in the elements that the kernels never write.

    The device's allocator may hand out a block that still holds a right answer, and Python cannot reach it.
    So the case runs again, into buffers that are poisoned.
    """
    byte = case.get("poison", memory.POISON)
    blanks = {
        name: np.full(result.nbytes, byte, np.uint8).view(result.dtype).reshape(result.shape)
        for name, result in zip(case["outputs"], first)
        if result.size and result.dtype.kind in "iuf"
    }
    try:
        binding = session.io_binding()
        for name, array in case["inputs"]:
            operand = _operand(ort, array)
            bind = binding.bind_cpu_input if operand is array else binding.bind_ortvalue_input
            bind(name, operand)
        buffers = {name: ort.OrtValue.ortvalue_from_numpy(x.copy(), *device) for name, x in blanks.items()}
        for name, buffer in buffers.items():
            binding.bind_ortvalue_output(name, buffer)
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        again = dict(zip(buffers, binding.copy_outputs_to_cpu()))
    except Exception:  # the user's way to run it worked, so a refusal of this way is no finding
        return first
    shown = dict(zip(case["outputs"], first))
    for name, blank in blanks.items():
        bits = f"u{blank.itemsize}"
        shown[name] = np.where(again[name].view(bits) == blank.view(bits), blank, shown[name])
    return [shown[name] for name in case["outputs"]]


@contextlib.contextmanager
def _declining_late() -> Iterator[None]:
    """Raise NotImplementedError or MemoryError for what a provider refuses only when the model runs."""
    try:
        yield
    except Exception as error:
        # Windows words an error in the user's code page, and the binding fails to read that as UTF-8.
        undecoded = error.object if isinstance(error, UnicodeDecodeError) else b""
        text = undecoded.decode(errors="replace") or str(error)
        if ort_providers.NO_DEVICE_MEMORY.search(text):
            raise MemoryError(text) from error
        if ort_providers.LATE_REFUSAL.search(text):
            raise NotImplementedError(text) from error
        if undecoded:
            raise RuntimeError(text) from error
        raise


def _operand(ort: Any, array: np.ndarray) -> Any:
    name = wire.dtype_name(array.dtype)
    if name not in _NARROW:
        return array
    wrap = getattr(ort.OrtValue, "ortvalue_from_numpy_with_onnx_type", None)
    if wrap is None:
        raise NotImplementedError(f"this release takes no {name} from Python")
    if onnx_case.bits_of(name) >= 8:
        return wrap(array.view(f"u{array.itemsize}"), _NARROW[name])
    # The array gives the shape, and only its first bytes are read.
    packed, holder = onnx_case.to_bytes(array), np.zeros(array.shape, np.uint8)
    holder.reshape(-1)[: packed.size] = packed
    try:
        return wrap(holder, _NARROW[name])
    except Exception as error:
        raise NotImplementedError(f"this release takes no {name} from Python") from error


def _result(value: Any) -> np.ndarray:
    if not value.is_tensor():
        raise NotImplementedError("a result is a sequence, a map or an empty optional")
    name = _NARROW_TYPES.get(value.data_type())
    if name is None:
        return np.array(value.numpy())
    size = -(-int(np.prod(value.shape())) * onnx_case.bits_of(name) // 8)
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    return onnx_case.from_bytes(np.frombuffer(data, np.uint8), name, value.shape())
