"""Patterns of a kernel that treats a strided tensor as contiguous."""

from __future__ import annotations

from functools import partial

import numpy as np

from ..._backends.worker.memory import POISON
from ..._program import Layout, Tensor, edits
from . import variants
from .evidence import Evidence, Prediction, Sample, called, operands


def strides_ignored(evidence: Evidence) -> str | None:
    program = evidence.given.program
    strided = [name for name in operands(program) if not program.inputs[name].layout.plain]
    for names in [[name] for name in strided] + [strided] * (len(strided) > 1):
        if evidence.confirms(partial(_read_row_major, names)):
            subject = " and ".join(called(program, name) for name in names)
            return f"the strides of {subject} are ignored: its memory is read as if contiguous"
    for name in strided:
        subject = called(program, name)
        if evidence.confirms(partial(_result_mislaid, name, False)):
            return f"the strides of {subject} are ignored: the result is written as if contiguous"
        if evidence.confirms(partial(_result_mislaid, name, True)):
            return f"the result is written with the strides of {subject}, but returned as contiguous"
    return None


def addresses(tensor: Tensor) -> np.ndarray:
    """Where each element lies, counted from the first."""
    places = np.indices(tensor.shape, sparse=True)
    strides = tensor.layout.strides(tensor.shape)
    return sum((place * stride for place, stride in zip(places, strides, strict=True)), np.zeros((), int))


def _memory(values: np.ndarray, tensor: Tensor, byte: int) -> np.ndarray:
    """What a kernel reads if it ignores the layout of `tensor`. The gaps hold this byte."""
    places = addresses(tensor)
    size = max(places.max(initial=0) + 1, values.size)
    memory = np.full(size * values.itemsize, byte, np.uint8).view(values.dtype)
    memory[places] = values
    return memory[: values.size].reshape(values.shape)


def _read_row_major(names: list[str], sample: Sample) -> Prediction:
    """Predict the result if the strides are ignored. The gaps may hold poison, or anything else."""
    program = edits.with_fields(sample.program, names, layout=Layout())
    tensors = {name: sample.program.inputs[name] for name in names}

    def result(byte: int) -> Prediction:
        seen = {name: _memory(tensor.values, tensor, byte) for name, tensor in tensors.items()}
        return sample.as_if(variants.with_values(program, seen))

    poisoned, zeroed = result(POISON), result(0)
    if poisoned is None or zeroed is None:
        return zeroed
    return np.ma.masked_array(poisoned, (poisoned != zeroed) & ~sample.matches(poisoned))


def _result_mislaid(name: str, strided_write: bool, sample: Sample) -> Prediction:
    tensor, expected = sample.program.inputs[name], sample.expected
    if tensor.shape != expected.shape:
        return None
    if strided_write:
        return np.ma.masked_array(
            _memory(expected, tensor, 0), _memory(np.zeros(tensor.shape), tensor, 1) > 0
        )
    places = addresses(tensor)
    return np.ma.masked_array(expected.take(places, mode="clip"), places >= expected.size)
