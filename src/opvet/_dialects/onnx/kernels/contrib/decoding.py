"""Attention for one new token, as beam search calls it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ....choices import Picker, one_reading
from ....contract import Trait
from ..choices import Seen, as_result, choose
from ..registry import OnnxCall, Typed, claim, require, scalar
from .attention import biased_heads, buffered_attention, masked_attention, projected_heads
from .entry import contrib

_ATTRIBUTES = {"num_heads": int, "scale": 0.0, "mask_filter_value": -10000.0, "past_present_share_buffer": 0}
_CONTROLS = ("mask_index", "past_sequence_length", "beam_width", "cache_indirection")


def _strip(call: OnnxCall) -> int:
    """CUDA stores keys in strips of 16 bytes: the first strip of each token, then the second, and so on."""
    return 4 if call.dtype == "float32" else 8


def _from_strips(call: OnnxCall, keys: np.ndarray) -> np.ndarray:
    claim(keys.shape[3] % _strip(call) == 0, "the layout of keys whose heads are no multiple of 16 bytes")
    return keys.reshape(*keys.shape[:2], -1, keys.shape[2], _strip(call)).swapaxes(2, 3).reshape(keys.shape)


def _in_strips(
    call: OnnxCall, q: Any, k: Any, v: Any, mask: Any, bias: Any, keys: Any, *rest: Any
) -> list[Any]:
    """As `buffered_attention`, with a buffer of keys that is stored in strips."""
    result, keys, *others = buffered_attention(call, q, k, v, mask, bias, _from_strips(call, keys), *rest)
    return [
        result,
        keys.reshape(*keys.shape[:3], -1, _strip(call)).swapaxes(2, 3).reshape(keys.shape),
        *others,
    ]


def _check_step(call: OnnxCall, q: np.ndarray, mask: Any, width: Any, beams: Any) -> None:
    require(q.shape[2] == 1, "there must be one new token")
    claim(mask is None or mask.ndim == 2, "a mask that is no matrix")
    width = 1 if width is None else int(scalar(width, "beam_width"))
    claim(width == 1 if beams is None else beams.shape[1:2] == (width,), "beams that are not beam_width")


def _either(call: OnnxCall, *readings: list[Any]) -> None:
    """All results follow the same one of these readings."""

    def make(picker: Picker, seen: Seen) -> dict[int, np.ndarray]:
        wanted = [n for n in range(len(readings[0])) if call.wants(n)]
        given = {n: value for n in wanted if (value := seen[n]) is not None}
        options = [{n: as_result(reading[n], call.dtype) for n in wanted} for reading in readings]
        flat = [np.concatenate([option[n].ravel() for n in given or wanted]) for option in options]
        actual = np.concatenate([value.ravel() for value in given.values()]) if given else None
        chosen = one_reading(picker, [[each] for each in flat], actual)
        return options[not np.array_equal(chosen, flat[0], equal_nan=True)]

    choose(call, make)


@contrib(
    "DecoderMaskedMultiHeadAttention",
    "query key? value? mask_index:int32? attention_bias? past_key? past_value? past_sequence_length:int32? "
    "beam_width:int32? cache_indirection:int32? bias? -> output present_key? present_value? qk:U?",
    _ATTRIBUTES | {"output_qk": 0},
    Trait.MATRIX,
    controls=_CONTROLS,
)
def decoder_attention(call: OnnxCall, q: Any, k: Any, v: Any, mask: Any, added: Any, *rest: Any) -> Any:
    """The CPU provider reads the cached keys as their shape says, and CUDA in strips. Either is right."""
    keys, values, used, width, beams, bias = rest
    if k is None:
        require(v is None and q.ndim == 3 and q.shape[2] % 3 == 0, "the packed query does not fit")
        q, k, v = np.split(q, 3, 2)
    crosses, quiet = k.ndim == 4, replace(call, doubts=[])
    q, k, v = biased_heads(call, q, k, v, bias)
    claim(not call.wants(3) or (call.flag("output_qk") and call.dtype == "float32"), "qk, or its type")
    if crosses:
        claim(keys is None and not call.wants(1) and not call.wants(2), "a cache in cross attention")
        claim(
            not call.wants(3) or (mask is None and added is None), "whether qk includes the mask and the bias"
        )
        _check_step(call, q, mask, None, None)
        plain = masked_attention(call, q, k, v, mask, added, (None, None))
    else:
        claim(call.flag("past_present_share_buffer"), "a step without a shared buffer")
        _check_step(call, q, mask, width, beams)
        plain = buffered_attention(call, q, k, v, mask, added, keys, values, used, beams)
    if q.shape[3] % _strip(call) == 0:
        if crosses:
            other = masked_attention(quiet, q, _from_strips(call, k), v, mask, added, (None, None))
        else:
            other = _in_strips(quiet, q, k, v, mask, added, keys, values, used, beams)
        _either(call, plain, other)
    return [*plain[:3], Typed(plain[3], "float32")]


@contrib(
    "DecoderMaskedSelfAttention",
    "input weights bias mask_index:int32? past attention_bias? past_sequence_length:int32 beam_width:int32? "
    "cache_indirection:int32? -> output present",
    _ATTRIBUTES,
    Trait.MATRIX,
    assumes={"do_rotary": 0},
    weights=("weights",),
    controls=_CONTROLS,
)
def decoder_self_attention(call: OnnxCall, x: Any, weights: Any, bias: Any, mask: Any, *rest: Any) -> Any:
    past, added, used, width, beams = rest
    claim(call.flag("past_present_share_buffer"), "a step without a shared buffer")
    require(past.ndim == 5 and len(past) == 2, "past must hold keys and values")
    q, k, v = projected_heads(call, x, weights, bias)
    _check_step(call, q, mask, width, beams)
    result, *present, _ = _in_strips(call, q, k, v, mask, added, past[0], past[1], used, beams)
    return [result, np.stack(present)]
