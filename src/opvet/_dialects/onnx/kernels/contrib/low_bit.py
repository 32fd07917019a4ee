"""Products with weights, and look-ups in tables, that are stored in blocks of few bits."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ....._program import dtypes
from .... import named_extents
from ....contract import Trait
from ..choices import tolerate
from ..registry import OnnxCall, axis_of, broadcasts_to, claim, largest, require, scalar, shaped, sized
from .entry import contrib, count, off_by, plus

ACCURACY_LEVELS = {2: "float16", 3: "bfloat16", 4: "int8"}
"""What `accuracy_level` lets a kernel narrow the other operand to."""

_CHUNK = 1 << 17  # weights that are dequantised at a time
_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = (
    (-1.0, -0.6961928010, -0.5250730515, -0.3949174881, -0.2844413817, -0.1847734302, -0.0910500363, 0.0),
    (0.0795802996, 0.1609302014, 0.2461123019, 0.3379152417, 0.4407098293, 0.5626170039, 0.7229568362, 1.0),
)
_CODEBOOKS = (np.concatenate([_FP4, -_FP4]), np.ravel(_NF4))


def unpacked(packed: np.ndarray, bits: int) -> np.ndarray:
    """The numbers that are packed into the bytes of the last axis, low bits first."""
    claim(bits in (2, 4, 8), f"how numbers of {bits} bits are packed")
    parts = [(packed >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
    return np.stack(parts, -1).reshape(*packed.shape[:-1], packed.shape[-1] * len(parts))


def block_size(call: OnnxCall) -> int:
    block = count(call, "block_size")
    require(block >= 16 and not block & (block - 1), "block_size must be a power of two, and 16 or more")
    return block


def _in_blocks(rows: np.ndarray, block: int) -> np.ndarray:
    blocks = -(-rows.shape[1] // block)
    short = blocks * block - rows.shape[1]
    return (np.pad(rows, [(0, 0), (0, short)]) if short else rows).reshape(len(rows), blocks, block)


def _spread(values: np.ndarray, block: int, extent: int, axis: int = -1) -> np.ndarray:
    """One value for each block, as one for each element."""
    return values.take(np.arange(extent) // block, axis)


def weighted(
    call: OnnxCall, a: np.ndarray, weights: Iterable[np.ndarray], narrowed: str | None = None, block: int = 0
) -> np.ndarray:
    """The rows of `a` times the transpose of a weight, which comes in chunks of rows.

    A kernel may first narrow `a`. To int8 it scales each `block` by the largest magnitude in it.
    """
    call.sums(a.shape[1])
    a = _scaled_to_int8(call, a, block) if narrowed == "int8" else call.computed_in(a, narrowed)
    return np.concatenate([a @ w.T for w in weights], 1)


def _scaled_to_int8(call: OnnxCall, a: np.ndarray, block: int) -> np.ndarray:
    """Some noisy runs round to nearest, as most kernels do. The others make errors of a step's spread."""
    if (noise := call.host.noise) is None:
        return a
    step = _spread(np.abs(_in_blocks(a, block)).max(-1) / 127, block, a.shape[1])
    if noise.seed % 3:
        return off_by(call, a, lambda: 0.6 * step)
    # Values that were quantised before lie on ties, which a kernel rounds all outwards or all inwards.
    lean = max(2.0**-14, 2 * dtypes.float_format(call.dtype).roundoff) * (-1) ** noise.seed
    return np.asarray(a + noise.gain * np.nan_to_num(np.rint(a / step * (1 + lean)) * step - a))


def _rows(call: OnnxCall, a: np.ndarray, terms: int, columns: int) -> tuple[np.ndarray, tuple[int, ...]]:
    """The left operand as a matrix, and the shape of the product."""
    require(terms and a.shape[-1:] == (terms,), f"cannot multiply {list(a.shape)} by {[terms, columns]}")
    tolerate(call, lambda: ~np.isfinite(a).all(-1, keepdims=True))
    return a.reshape(-1, terms), sized((*a.shape[:-1], columns))


def _nbits_follows(args: Mapping[str, Any]) -> dict[str, Any]:
    terms, block, bits = args["A"].shape[-1], args["block_size"], args.get("bits", 4)
    columns, blocks = args["B"].shape[0], -(-terms // block)
    packed = args.get("zero_points") and args["zero_points"].dtype == "uint8"
    return {
        "K": terms,
        "N": columns,
        "B": (None, blocks, block * bits // 8),
        "scales": (columns, blocks),
        "zero_points": (columns, -(-blocks * bits // 8) if packed else blocks),
        "bias": (columns,),
    }


def _by_row(values: np.ndarray, shape: tuple[int, int], name: str) -> np.ndarray:
    """Older tools write these flat."""
    if values.shape not in ((math.prod(shape),), (*shape, 1)):
        shaped(values, shape, name)
    return values.reshape(shape)


@contrib(
    "MatMulNBits",
    "A B:uint8 scales zero_points:any? g_idx:int32? bias? -> Y",
    {"K": int, "N": int, "bits": 4, "block_size": int, "accuracy_level": 0},
    Trait.MATRIX,
    assumes={"weight_prepacked": 0},
    parameters=(2, 3),
    roles=named_extents.product("A", "N"),
    weights=("B", "scales", "zero_points"),
    restricted=("scales", "zero_points"),
    indices=("g_idx",),
    follows=_nbits_follows,
)
def matmul_nbits(
    call: OnnxCall, a: np.ndarray, b: np.ndarray, scales: np.ndarray, zeros: Any, groups: Any, bias: Any
) -> Any:
    terms, columns, bits, block = count(call, "K"), count(call, "N"), count(call, "bits"), block_size(call)
    rows, shape = _rows(call, a, terms, columns)
    if not b.size:  # a projection that is left out
        return plus(call, np.zeros(shape), bias)
    blocks = -(-terms // block)
    require(b.size == columns * blocks * block * bits // 8, "B does not fit K, N and block_size")
    claim(b.shape == (columns, blocks, block * bits // 8), "a B that is not laid out by columns and blocks")
    scales = _by_row(scales, (columns, blocks), "scales")
    if zeros is None:
        zeros = np.broadcast_to(2.0 ** (bits - 1), scales.shape)
    elif call.types[3] == "uint8":
        zeros = unpacked(_by_row(zeros, (columns, -(-blocks * bits // 8)), "zero_points"), bits)[:, :blocks]
    else:
        require(call.types[3] == call.dtype, "zero_points must be uint8, or have the type of A")
        zeros = _by_row(zeros, scales.shape, "zero_points")
    if groups is not None:
        require(groups.shape in ((terms,), (blocks * block,)), "g_idx must have an item for each of K")
        require(((groups >= 0) & (groups < blocks)).all(), "g_idx is out of range")

    def weights() -> Iterator[np.ndarray]:
        height = max(_CHUNK // terms, 1)
        for part in (slice(first, first + height) for first in range(0, columns, height)):
            w = unpacked(b[part], bits).astype(np.float64)
            if groups is None:
                w -= zeros[part, :, None]
                w *= scales[part, :, None]
            w = w.reshape(len(w), -1)[:, :terms]
            yield w if groups is None else (w - zeros[part, groups[:terms]]) * scales[part, groups[:terms]]

    narrowed = ACCURACY_LEVELS.get(call.choice("accuracy_level", 0, 1, *ACCURACY_LEVELS))
    if narrowed:  # which has no infinity, or a smaller range
        bound = math.inf if narrowed == "int8" else largest(narrowed)
        call.leave_open(lambda: ~(np.abs(a) < bound).all(-1, keepdims=True))
    product = weighted(call, rows, weights(), narrowed, block)
    if call.host.noise:  # a kernel may scale the zero point beforehand, and round that
        squares = (_in_blocks(rows, block) ** 2).sum(-1) @ ((zeros * scales) ** 2).T
        product = call.jitter(product, call.dtype, np.sqrt(squares))
    return plus(call, product.reshape(shape), bias)


@contrib(
    "MatMulBnb4",
    "A B:uint8 absmax -> Y",
    {"K": int, "N": int, "block_size": int, "quant_type": int, "transB": 1, "training_mode": 0},
    Trait.MATRIX,
    parameters=(2,),
    weights=("B", "absmax"),
)
def matmul_bnb4(call: OnnxCall, a: np.ndarray, b: np.ndarray, scales: np.ndarray) -> Any:
    size, block = count(call, "N") * count(call, "K"), block_size(call)
    require((b.size, scales.size) == (-(-size // 2), -(-size // block)), "B or absmax does not fit K and N")
    codes = unpacked(b.reshape(-1, 1), 4)[:, ::-1].ravel()[:size]  # here the high bits come first
    w = _CODEBOOKS[call.choice("quant_type", 0, 1)][codes] * _spread(scales.ravel(), block, size)
    w = w.reshape(call["N"], call["K"])
    return _dense(call, a, w if call.flag("transB") else w.T, None)


def _dense(call: OnnxCall, a: np.ndarray, w: np.ndarray, bias: Any) -> np.ndarray:
    rows, shape = _rows(call, a, w.shape[1], len(w))
    return plus(call, weighted(call, rows, [w]).reshape(shape), bias)


def _block_scaled(call: OnnxCall, codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    block = count(call, "block_size")
    require(codes.ndim == 2, "B must be a matrix")
    shaped(scales, (len(codes), -(-codes.shape[1] // block)), "the scales")
    return np.asarray(codes * _spread(scales, block, codes.shape[1]))


@contrib(
    "MatMulBlockQuantizedFp4Weight",
    "A B:uint8 weight_scale:uint8 weight_scale_2:float32 input_scale:float32? bias? -> Y",
    {"block_size": 16},
    Trait.MATRIX,
)
def matmul_fp4(call: OnnxCall, a: Any, b: Any, scales: Any, overall: Any, _: Any, bias: Any) -> Any:
    def floats(codes: np.ndarray, dtype: str) -> np.ndarray:
        return dtypes.widen(codes.view(dtypes.numpy_dtype(dtype)))

    w = _block_scaled(call, floats(unpacked(b, 4), "float4_e2m1fn"), floats(scales, "float8_e4m3fn"))
    return _dense(call, a, w * scalar(overall, "weight_scale_2"), bias)


@contrib(
    "MatMulBlockQuantizedFp8Weight",
    "A B:float8_e4m3fn b_scale:float32 a_scale:float32? bias? -> Y",
    {"block_size": 128},
    Trait.MATRIX,
    parameters=(0, 1, 3),
)
def matmul_fp8(call: OnnxCall, a: Any, b: Any, scales: Any, step: Any, bias: Any) -> Any:
    if step is not None:
        quotient = call.jitter(a / scalar(step, "a_scale"), "float32")
        limit = largest("float8_e4m3fn")
        a = dtypes.widen(dtypes.convert(np.clip(quotient, -limit, limit), "float8_e4m3fn")) * step.item()
    return _dense(call, call.jitter(a, call.dtype), _block_scaled(call, b, scales), bias)


@contrib(
    "GatherBlockQuantized",
    "data:any indices:I scales zero_points:any? -> output",
    {"bits": 4, "block_size": 128, "gather_axis": 0, "quantize_axis": 1},
    fused=True,
    gathers=True,
    parameters=(0, 2),
    weights=("data", "scales", "zero_points"),
)
def gather_quantised(call: OnnxCall, data: Any, indices: np.ndarray, scales: np.ndarray, zeros: Any) -> Any:
    along, across = (axis_of(call[name], data.ndim) for name in ("gather_axis", "quantize_axis"))
    require(call.floats or call.dtype in ("uint8", "int4", "uint4"), f"data cannot be {call.dtype}")
    require(zeros is None or (call.types[3] == call.dtype and not call.floats), "zero_points do not fit data")
    bits = count(call, "bits") if call.dtype == "uint8" else 8
    require(call.dtype != "uint8" or not along, "uint8 data is gathered along its first axis")
    claim(bits == 8 or across == data.ndim - 1 > 0, "packed data that is quantised along another axis")
    extents = [*data.shape[:-1], data.shape[-1] * 8 // bits]
    block = extents[across] if call.floats and not call["block_size"] else block_size(call)
    blocks = (*extents[:across], -(-extents[across] // max(block, 1)), *extents[across + 1 :])
    if call.floats:
        broadcasts_to(scales, blocks, "scales")
        scales = np.broadcast_to(scales, blocks)
    shaped(scales, blocks, "scales")
    shaped(zeros, (*blocks[:-1], -(-blocks[-1] * bits // 8)), "zero_points")
    claim(data.size, "a look-up in an empty table")
    shape = sized((*extents[:along], *indices.shape, *extents[along + 1 :]))
    flat = indices.ravel().astype(np.int64)
    places = flat % extents[along]

    def taken(values: np.ndarray, by_block: bool) -> np.ndarray:
        values = values.take(places // block if by_block and along == across else places, along)
        values = (unpacked(values, bits) if values.dtype == np.uint8 else values).astype(np.float64)
        return _spread(values, block, extents[across], across) if by_block and along != across else values

    zero = (2 ** (bits - 1) if call.dtype == "uint8" else 0) if zeros is None else taken(zeros, True)
    inside = ((flat >= -extents[along]) & (flat < extents[along])).reshape(-1, *[1] * (data.ndim - along - 1))
    return np.where(inside, (taken(data, False) - zero) * taken(scales, True), 0).reshape(shape)
