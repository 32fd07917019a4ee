"""Mixtures of experts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ....contract import Trait
from ..choices import allow_readings
from ..registry import OnnxCall, claim, require, shaped
from .activations import approximated, swish
from .entry import contrib, count, inner, plus
from .low_bit import block_size, unpacked, weighted

Layer = Callable[[int, np.ndarray], np.ndarray]
"""One expert's product with some tokens."""

_ATTRIBUTES = {
    "k": 1,
    "normalize_routing_weights": 0,
    "activation_type": "relu",
    "activation_alpha": 1.0,
    "activation_beta": 0.0,
    "swiglu_fusion": 0,
    "swiglu_limit": float,
    "swiglu_limit_after_activation": 0,
}
_TILE = 16  # CUDA, which takes only half types, packs no weights whose widths are not multiples of this
_TIE = 2.0**-20  # logits so near may give one probability in float32


def _activated(call: OnnxCall, x: np.ndarray, up: Any, gelu: str) -> np.ndarray:
    """The hidden values, from the first product and the third, if there is one."""
    kind = call.choice("activation_type", "relu", "relu2", "gelu", "silu", "identity", "swiglu", "geglu")
    if kind.endswith("glu") and up is None:
        fusion = call.choice("swiglu_fusion", 0, 1, 2)
        claim(fusion, "how gates lie in one product without swiglu_fusion")
        require(x.shape[1] % 2 == 0, "a fused gate needs an even width")
        x, up = (x[:, ::2], x[:, 1::2]) if fusion == 1 else np.split(x, 2, 1)
    if kind == "swiglu":
        limit, alpha = call.attributes.get("swiglu_limit", math.inf), call["activation_alpha"]
        late = call.flag("swiglu_limit_after_activation")
        x = np.minimum(swish(call, x, alpha), limit) if late else swish(call, np.minimum(x, limit), alpha)
        up = np.clip(up, -limit, limit) + call["activation_beta"]
    elif kind in ("gelu", "geglu"):
        x = approximated(call, "Gelu", x, approximate=gelu)
    elif kind == "silu":
        x = swish(call, x)
    elif kind != "identity":
        x = np.maximum(x, 0) ** (1 + (kind == "relu2"))
    return np.asarray(x if up is None else x * up)


def _mixture(
    call: OnnxCall,
    x: Any,
    logits: Any,
    layers: Sequence[Layer | None],
    biases: Sequence[Any],
    given: Any = None,
) -> np.ndarray:
    """Each token through its `k` likeliest experts, weighted by the softmax of `logits` or as `given`."""
    require(x.ndim in (2, 3) and logits.ndim == 2, "the input must have rank 2 or 3, and router_probs rank 2")
    claim(x.size, "a mixture for no tokens")
    tokens, top = x.reshape(-1, x.shape[-1]), count(call, "k")
    require(
        len(logits) == len(tokens) and top <= logits.shape[1], "router_probs does not fit the tokens or k"
    )
    require(all(b is None or b.shape[:-1] == logits.shape[1:] for b in biases), "a bias does not fit")
    shaped(given, logits.shape, "router_weights")
    order = np.argsort(-logits, 1, kind="stable")
    shares = inner(call, "Softmax", logits) if given is None else given
    shares = call.jitter(np.take_along_axis(shares, order[:, :top], 1), call.dtype)
    if call.flag("normalize_routing_weights"):
        shares = shares / shares.sum(1, keepdims=True)

    def through(place: int, expert: int, rows: np.ndarray) -> Any:
        layer, bias = layers[place], biases[place]
        return layer and plus(call, layer(expert, rows), None if bias is None else bias[expert])

    def mixed(gelu: str) -> np.ndarray:
        total = np.zeros(tokens.shape)
        for expert in np.unique(order[:, :top]):
            rows, ranks = np.nonzero(order[:, :top] == expert)
            hidden = _activated(
                call, through(0, expert, tokens[rows]), through(2, expert, tokens[rows]), gelu
            )
            result = through(1, expert, call.jitter(hidden, call.dtype))
            shaped(result, tokens[rows].shape, "an expert's result")
            total[rows] += shares[rows, ranks, None] * result
        return total.reshape(x.shape)

    def unsettled() -> Any:
        """Tokens whose last expert is tied with the next, or that are not finite."""
        gaps = -np.diff(np.take_along_axis(logits, order[:, top - 1 : top + 1], 1), axis=1)
        return ~((gaps > _TIE).all(1).reshape(*x.shape[:-1], 1) & np.isfinite(total).all(-1, keepdims=True))

    total = mixed("tanh")
    call.leave_open(unsettled)
    if call["activation_type"] == "gelu":  # the text does not say which
        allow_readings(call, lambda: [[total], [mixed("none")]])
    return total


@contrib(
    "MoE",
    "input router_probs fc1_experts_weights fc1_experts_bias? fc2_experts_weights fc2_experts_bias? "
    "fc3_experts_weights? fc3_experts_bias? -> output",
    _ATTRIBUTES,
    Trait.MATRIX,
    assumes={"use_sparse_mixer": 0},
    parameters=(1, 2, 4, 6),
    weights=[f"fc{n}_experts_{part}" for n in "123" for part in ("weights", "bias")],
)
def mixture_of_experts(call: OnnxCall, x: np.ndarray, logits: np.ndarray, *operands: Any) -> Any:
    def layer(w: np.ndarray, expert: int, rows: np.ndarray) -> np.ndarray:
        require(w.ndim == 3 and len(w) == logits.shape[1], "the weights must have a matrix for each expert")
        require(w.size and rows.shape[1] in w.shape[1:], "an expert's weights do not fit its input")
        claim(rows.shape[1] == w.shape[2], "the layout of weights whose last two extents are swapped")
        return weighted(call, rows, [w[expert]])

    layers = [None if w is None else partial(layer, w) for w in operands[::2]]
    return _mixture(call, x, logits, layers, operands[1::2])


@contrib(
    "QMoE",
    "input router_probs fc1_experts_weights:any fc1_scales:any? fc1_experts_bias? fc2_experts_weights:any "
    "fc2_scales:any? fc2_experts_bias? fc3_experts_weights:any? fc3_scales:any? fc3_experts_bias? "
    "fc1_zero_points:uint8? fc2_zero_points:uint8? fc3_zero_points:uint8? router_weights? -> output",
    _ATTRIBUTES
    | {"expert_weight_bits": 4, "block_size": 0, "accuracy_level": 0, "weights_prepacked": -1}
    | {f"fc{n}_expert_weight_bits": int for n in "123"},
    Trait.MATRIX,
    assumes={"use_sparse_mixer": 0, "quant_type": "int"},
    parameters=(1, 3, 6, 9),
    weights=[f"fc{n}_{part}" for n in "123" for part in ("experts_weights", "scales", "zero_points")],
)
def quantised_mixture(call: OnnxCall, x: np.ndarray, logits: np.ndarray, *operands: Any) -> Any:
    claim(call["weights_prepacked"] != 1, "the layout of weights that are packed for one provider")
    # By default the CPU reads plain rows and CUDA its own tiles, and the shapes need not tell them apart.
    widths = (*x.shape[-1:], *operands[0].shape[1:2])
    may_be_tiled = call.dtype in ("float16", "bfloat16") and all(width % _TILE == 0 for width in widths)
    claim(
        call["weights_prepacked"] == 0 or not may_be_tiled, "the weights' layout without weights_prepacked=0"
    )

    def layer(place: int, expert: int, rows: np.ndarray) -> np.ndarray:
        codes, scales, zeros = operands[3 * place], operands[3 * place + 1], operands[9 + place]
        bits, terms = call[f"fc{place + 1}_expert_weight_bits"] or call["expert_weight_bits"], rows.shape[1]
        require(codes.dtype == np.uint8 and scales is not None, "the weights must be uint8, and have scales")
        require(codes.ndim == 3 and len(codes) == logits.shape[1], "there must be a matrix for each expert")
        claim(codes.shape[2] * 8 == terms * bits, "the layout of weights that are packed for one provider")
        block, columns = block_size(call) if call["block_size"] else terms, codes.shape[1]
        require(terms % block == 0, "block_size must divide the widths")
        own = (columns, terms // block) if call["block_size"] else (columns,)
        shaped(scales, (len(codes), *own), "the scales")
        shaped(zeros, (len(codes), *own[:-1], -(-own[-1] * bits // 8)), "the zero points")
        zero = 2 ** (bits - 1) if zeros is None else unpacked(zeros[expert], bits)[..., : own[-1], None]
        w = unpacked(codes[expert], bits).reshape(*own, block).astype(np.float64)
        w = ((w - zero) * scales[expert][..., None]).reshape(columns, terms)
        narrows = call["block_size"] and (bits == 8 or call["accuracy_level"] == 4)
        return weighted(call, rows, [w], "int8" if narrows else None, block)

    layers = [None if operands[3 * place] is None else partial(layer, place) for place in range(3)]
    return _mixture(call, x, logits, layers, operands[2:9:3], operands[12])
