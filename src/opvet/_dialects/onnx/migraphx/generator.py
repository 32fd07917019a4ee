"""The values of `migraphx.generate_argument`, which printed programs use in place of their weights."""

from __future__ import annotations

from functools import cache

import numpy as np

from ...._program import dtypes

_RUN = 512  # numbers that one lane yields
_BITS = 192


def generated(dtype: str, count: int, seed: int) -> np.ndarray:
    """The first `count` values that MIGraphX generates for this dtype and seed."""
    numbers = _xorshift96(count, seed)
    if dtype == "bool":
        return (numbers % np.uint64(2)).astype(bool)
    if dtypes.is_float(dtype):
        return dtypes.convert((numbers % np.uint64(32)).astype(np.float32) / 16 - 1, dtype)
    span = 1 << 5 * np.dtype(dtype).itemsize
    values = (numbers % np.uint64(span)).astype(np.int64)
    return (values if dtype.startswith("u") else span // 2 - values).astype(dtype)


def _advance(states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Run Marsaglia's xorshift from many states at once. Returns the numbers, and the final states."""
    x, y, z = states.T
    numbers = np.empty((len(states), _RUN), np.uint64)
    for step in range(_RUN):
        x = x ^ x << np.uint64(16)
        x ^= x >> np.uint64(5)
        x ^= x << np.uint64(1)
        x, y, z = y, z, x ^ y ^ z
        numbers[:, step] = z
    return numbers, np.stack([x, y, z], axis=1)


@cache
def _jump() -> np.ndarray:
    """The state after `_RUN` steps from each single bit. The generator is linear, so XOR combines them."""
    return _advance(np.packbits(np.eye(_BITS, dtype=np.uint8), axis=1).view(np.uint64))[1]


def _xorshift96(count: int, seed: int) -> np.ndarray:
    starts = [np.array([123456789, 362436069, 521288629 ^ seed], np.uint64)]
    while len(starts) * _RUN < count:
        bits = np.unpackbits(starts[-1].view(np.uint8)).astype(bool)
        starts.append(np.bitwise_xor.reduce(_jump()[bits]))
    return _advance(np.stack(starts))[0].reshape(-1)[:count]
