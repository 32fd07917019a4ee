"""Rotary position embeddings."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..indexing import in_range
from ..registry import OnnxCall, claim, require, shaped
from .entry import contrib, inner

_FORM = "input position_ids:int64 cos_cache sin_cache -> output"
_ATTRIBUTES = {"interleaved": 0, "num_heads": 0, "rotary_embedding_dim": 0}
_FIELDS: dict[str, Any] = {
    "assumes": {"scale": 1.0, "is_packed_batching": 0},
    "parameters": (2, 3),
    "weights": ("cos_cache", "sin_cache"),
}


def angles(cos: Any, sin: Any, positions: np.ndarray) -> list[np.ndarray]:
    """The rows of both caches for these positions."""
    require(cos is not None and sin is not None and cos.ndim == 2 and cos.size, "the caches must be matrices")
    shaped(sin, cos.shape, "sin_cache")
    require((positions >= 0).all(), "a position is negative")
    return [cache[in_range(positions, len(cache))] for cache in (cos, sin)]


def rotated(
    call: OnnxCall, x: np.ndarray, cos: Any, sin: Any, interleaved: bool, heads: int = 0
) -> np.ndarray:
    """Turn as many pairs of each head as there are angles, which are given by batch and token."""
    settings = {
        "num_heads": heads,
        "rotary_embedding_dim": 2 * cos.shape[-1],
        "interleaved": int(interleaved),
    }
    return np.asarray(inner(call, "RotaryEmbedding", x, cos, sin, **settings))


def _turned(call: OnnxCall, x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    heads, width = call["num_heads"] if x.ndim == 3 else x.shape[1], 2 * cos.shape[-1]
    if call["rotary_embedding_dim"]:
        claim(call["rotary_embedding_dim"] == width, "which columns of a wider cache count")
    else:
        heads = heads or x.shape[-1] // width
        require(x.shape[-1] == width * (heads if x.ndim == 3 else 1), "the caches do not fit a head")
    return rotated(call, x, cos, sin, call.flag("interleaved"), heads)


@contrib("RotaryEmbedding", _FORM, _ATTRIBUTES, **_FIELDS)
def rotary_embedding(call: OnnxCall, x: np.ndarray, positions: np.ndarray, cos: Any, sin: Any) -> Any:
    require(x.ndim in (3, 4), "the input must have rank 3 or 4")
    tokens = (len(x), x.shape[-2])
    if positions.shape in ((), (1,)):  # that of the first token
        positions = np.broadcast_to(positions + np.arange(tokens[1]), tokens)
    shaped(positions, tokens, "position_ids")
    return _turned(call, x, *angles(cos, sin, positions))


@contrib("MRotaryEmbedding", _FORM, _ATTRIBUTES | {"mrope_section": list[int], "mrope_layout": 0}, **_FIELDS)
def multimodal_rotary_embedding(call: OnnxCall, x: Any, positions: np.ndarray, cos: Any, sin: Any) -> Any:
    require(x.ndim in (3, 4), "the input must have rank 3 or 4")
    shaped(positions, (3, len(x), x.shape[-2]), "position_ids")
    cos, sin = angles(cos, sin, positions)
    sections, columns = np.array(call["mrope_section"] or ()), np.arange(cos.shape[-1])
    fits = len(sections) == 3 and sections.min() >= 0 and sections.sum() == len(columns)
    require(fits, "mrope_section must divide the caches' columns in three")
    streams = np.repeat(np.arange(3), sections)
    if call.flag("mrope_layout"):
        streams = np.where(columns // 3 < sections[columns % 3], columns % 3, 0)
    return _turned(call, x, np.choose(streams, cos), np.choose(streams, sin))
