"""Layer and group normalisation, fused with the sums and look-ups before them."""

from __future__ import annotations

from typing import Any

import numpy as np

from ....contract import Trait
from ..indexing import in_range
from ..registry import OnnxCall, Typed, axis_of, broadcasts_to, claim, require, shaped
from .activations import approximated, swish
from .entry import contrib, count, declare_schema, float_type, inner, plus, standard
from .integers import dequantised

_SKIP_RESULTS = "output mean:float32? inv_std_var:float32? input_skip_bias_sum?"
_EPSILON = {"epsilon": 1e-12}
_GROUPS = {"groups": int, "activation": int, "channels_last": 1, "epsilon": 1e-5}
_TOKENS: dict[str, Any] = {
    "indices": ("input_ids", "segment_ids", "position_ids"),
    "controls": ("mask",),
    "restricted": ("mask",),
}
_TABLES = ("word_embedding", "position_embedding", "segment_embedding", "gamma", "beta")

# ONNX Runtime had this operator before opset 17 did, and its tools write it into older models.
declare_schema(
    "LayerNormalization", "X Scale:V B:V? -> Y:V Mean:U? InvStdDev:U?", {}, "LayerNormalization", ""
)


def _inverse_rms(call: OnnxCall, x: np.ndarray, axis: int) -> np.ndarray:
    return np.asarray((np.mean(x * x, tuple(range(axis, x.ndim)), keepdims=True) + call["epsilon"]) ** -0.5)


@contrib(
    "SimplifiedLayerNormalization",
    "X scale:V -> Y:V inv_std_var:U?",
    {},
    Trait.NORMALISES,
    like="RMSNormalization",
    domain="",
    fused=True,
    default_axis=-1,
)
def simplified_layer_norm(call: OnnxCall, x: np.ndarray, scale: np.ndarray) -> Any:
    result = standard(call, "RMSNormalization", x, scale)
    inverse = _inverse_rms(call, x, axis_of(call["axis"], x.ndim))
    return [result, Typed(inverse, call.named_type("stash_type") or "float32")]


def _with_skip(call: OnnxCall, x: np.ndarray, skip: np.ndarray, bias: Any, *affine: Any) -> np.ndarray:
    require(x.ndim in (2, 3), "the input must have rank 2 or 3")
    require(skip.shape[-2:] == x.shape[-2:], "skip must have the input's last two extents")
    broadcasts_to(skip, x.shape, "skip")
    for values in affine:
        shaped(values, x.shape[-1:], "gamma or beta")
    return plus(call, x + skip, bias)


@contrib(
    "SkipLayerNormalization", f"input skip gamma beta? bias? -> {_SKIP_RESULTS}", _EPSILON, Trait.NORMALISES
)
def skip_layer_norm(call: OnnxCall, x: Any, skip: Any, gamma: Any, beta: Any, bias: Any) -> Any:
    total = _with_skip(call, x, skip, bias, gamma, beta)
    return [*standard(call, "LayerNormalization", total, gamma, beta), total]


@contrib(
    "SkipSimplifiedLayerNormalization",
    f"input skip gamma bias? -> {_SKIP_RESULTS}",
    _EPSILON,
    Trait.NORMALISES,
)
def skip_rms_norm(call: OnnxCall, x: Any, skip: Any, gamma: Any, bias: Any) -> Any:
    total = _with_skip(call, x, skip, bias, gamma)
    result = standard(call, "RMSNormalization", total, gamma)
    inverse = _inverse_rms(call, total, total.ndim - 1)
    call.leave_open(lambda: True, 1)  # it takes no mean
    return [result, np.zeros_like(inverse), inverse, total]


@contrib("GatedRMSNorm", "X scale gate -> Y", {"activation": "silu", "epsilon": 1e-5})
def gated_rms_norm(call: OnnxCall, x: np.ndarray, scale: np.ndarray, gate: np.ndarray) -> Any:
    shaped(gate, x.shape, "gate")
    require(
        x.ndim and scale.ndim == 1 and scale.size and not x.shape[-1] % scale.size, "scale does not fit X"
    )
    normal = inner(call, "RMSNormalization", x.reshape(-1, scale.size), scale).reshape(x.shape)
    plain = call.choice("activation", "silu", "swish", "sigmoid") == "sigmoid"
    return normal * (approximated(call, "Sigmoid", gate) if plain else swish(call, gate))


@contrib(
    "EmbedLayerNormalization",
    "input_ids:int32 segment_ids:int32? word_embedding position_embedding segment_embedding? gamma beta "
    "mask:int32? position_ids:int32? -> output mask_index:int32? embedding_sum?",
    _EPSILON | {"mask_index_type": int},
    Trait.NORMALISES,
    parameters=(2, 3, 4),
    weights=_TABLES,
    **_TOKENS,
)
def embed_layer_norm(call: OnnxCall, words: Any, segments: Any, *operands: Any) -> Any:
    *tables, gamma, beta, mask, positions = operands
    dtype = float_type(call)
    require(words.ndim == 2, "input_ids must have rank 2")
    require((segments is None) == (tables[2] is None), "give segment_ids and their embedding, or neither")
    shaped(segments, words.shape, "segment_ids")
    shaped(mask, words.shape, "mask")
    positions = np.arange(words.shape[1])[None] if positions is None else positions
    require(positions.shape in (words.shape, (1, words.shape[1])), "position_ids do not fit input_ids")
    total = np.zeros(())
    for ids, table in zip((words, positions, segments), tables, strict=True):
        if table is not None:
            require(table.ndim == 2 and gamma.shape == beta.shape == table.shape[1:], "the widths differ")
            require((ids >= 0).all(), "an index is negative")
            total = total + call.jitter(table[in_range(ids, len(table))], dtype)
    lengths = np.zeros(len(words), np.int32)
    if mask is None:
        call.leave_open(lambda: True, 1)
    else:  # the position of the first 0, or the number of words
        lengths = np.count_nonzero(mask, 1)
        call.allow(lambda: [np.cumprod(mask != 0, 1).sum(1)], 1)
    return [standard(call, "LayerNormalization", total, gamma, beta, dtype=dtype)[0], lengths, total]


@contrib(
    "QEmbedLayerNormalization",
    "input_ids:int32 segment_ids:int32? word_embedding_quant:Q position_embedding_quant:Q "
    "segment_embedding:Q? gamma_quant:Q beta_quant:Q mask:int32? "
    + "".join(f"{name}_scale? " for name in _TABLES)
    + "".join(f"{name}_zero_point:Q? " for name in _TABLES)
    + "-> layernorm_out mask_index_out:int32",
    _EPSILON,
    Trait.NORMALISES,
    **_TOKENS,
)
def quantised_embed_layer_norm(call: OnnxCall, words: Any, segments: Any, *operands: Any) -> Any:
    tables = []
    for codes, scale, zero in zip(operands[:5], operands[6:11], operands[11:], strict=True):
        require((codes is None) == (scale is None) == (zero is None), "a scale or a zero point is missing")
        tables.append(None if codes is None else dequantised(codes, scale, zero))
    return embed_layer_norm(call, words, segments, *tables, operands[5], None)[:2]


@contrib("GroupNorm", "X gamma:U beta:U -> Y", _GROUPS)
@contrib("SkipGroupNorm", "X gamma:U beta:U skip bias? -> Y S?", _GROUPS)
def group_norm(call: OnnxCall, x: Any, gamma: Any, beta: Any, skip: Any = None, bias: Any = None) -> Any:
    require(x.ndim == 4, "the input must have rank 4")
    last = call.flag("channels_last")
    if skip is not None:
        claim(last, "how skip is laid out if the channels come first")
        skip = skip[:, None, None] if skip.ndim == 2 else skip
        broadcasts_to(skip, x.shape, "skip")
        x = plus(call, x + skip, bias)
    first = np.moveaxis(x, -1, 1) if last else x
    result = inner(call, "GroupNormalization", first, gamma, beta, num_groups=count(call, "groups"))
    result = np.moveaxis(result, 1, -1) if last else result
    call.leave_open(lambda: ~np.isfinite(result))
    return [swish(call, result) if call.flag("activation") else result, x]
