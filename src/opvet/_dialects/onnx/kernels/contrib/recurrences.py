"""Layers that carry a state of fixed size from token to token: linear attention, and causal convolutions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ....contract import Trait
from ..activations import sigmoid, softplus
from ..registry import OnnxCall, Typed, claim, require, shaped, sized
from .activations import approximated, swish
from .entry import contrib, count, inner, spans

_RULE = {"update_rule": "gated_delta", "scale": 0.0, "chunk_size": 64}
_NORM_EPSILON = 1e-12


@contrib(
    "CausalConvWithState",
    "input weight bias? past_state? -> output present_state",
    {"activation": "none", "dilation": 1, "channels_last": 0},
    assumes={"ndim": 1, "state_window": 0, "state_update_capacity": 0},
)
def causal_conv(call: OnnxCall, x: np.ndarray, w: np.ndarray, bias: Any, past: Any) -> Any:
    claim(x.ndim == 3, "channels on several axes")
    require(w.ndim == 3 and w.shape[1] == 1 and w.size, "the weight must have one filter for each channel")
    time, dilation = 1 if call.flag("channels_last") else 2, count(call, "dilation")
    held = (w.shape[2] - 1) * dilation
    shape = sized((*x.shape[:time], held, *x.shape[time + 1 :]))
    shaped(past, shape, "past_state")
    whole = np.concatenate([np.zeros(shape) if past is None else past, x], time).swapaxes(time, 2)
    result = inner(call, "Conv", whole, w, bias, group=len(w), dilations=(dilation,)).swapaxes(time, 2)
    result = result if call.choice("activation", "none", "silu", "swish") == "none" else swish(call, result)
    return [result, whole[..., whole.shape[2] - held :].swapaxes(time, 2)]


@contrib(
    "VarlenCausalConvWithState",
    "input weight cumulative_sequence_length:int32 bias? initial_state capture_count:int32? "
    "-> output final_state state_update?",
    {"activation": "none", "dilation": 1, "state_update_capacity": 0},
    assumes={"delta_offset": 0, "group_size": 1},
    controls=("cumulative_sequence_length", "capture_count"),
)
def packed_causal_conv(call: OnnxCall, x: np.ndarray, w: np.ndarray, edges: np.ndarray, *rest: Any) -> Any:
    (bias, states, captured), capacity = rest, call["state_update_capacity"]
    require(x.ndim == 2 and states.ndim == 3, "the input must have rank 2, and the state rank 3")
    parts = [x[rows] for rows in spans(edges, len(x))]
    require(len(parts) == len(states) and all(map(len, parts)), "each sequence needs a token and a state")
    require((captured is not None) == (capacity > 0), "capture_count goes with state_update_capacity")
    shaped(captured, (len(parts),), "capture_count")
    runs = [
        causal_conv(call, part.T[None], w, bias, state[None])
        for part, state in zip(parts, states, strict=True)
    ]
    updates = np.zeros(sized((len(parts), capacity, x.shape[1])))
    for index, wanted in enumerate(() if captured is None else captured.clip(0, capacity)):
        kept = parts[index][:wanted]
        updates[index, : len(kept)] = kept
    results, finals = zip(*runs, strict=True)
    return [np.concatenate(results, 2)[0].T, np.concatenate(finals), updates]


@contrib("LinearAttentionGate", "a dt_bias:float32 decay_scale:float32 b? -> decay beta?")
def gates(call: OnnxCall, a: np.ndarray, bias: np.ndarray, scale: np.ndarray, b: Any) -> Any:
    require(a.ndim and bias.shape == scale.shape == a.shape[-1:], "there must be a bias and a scale by head")
    shaped(b, a.shape, "b")
    decay = scale * approximated(call, "Softplus", a + bias)
    return [decay] if b is None else [decay, approximated(call, "Sigmoid", b)]


def _shared(x: np.ndarray, heads: int, axis: int = 2) -> np.ndarray:
    require(x.shape[axis] and heads % x.shape[axis] == 0, "the numbers of heads do not divide each other")
    return np.repeat(x, heads // x.shape[axis], axis)


def _recur(call: OnnxCall, q: Any, k: Any, v: Any, decay: Any, rate: Any, state: Any) -> list[np.ndarray]:
    """A state is (batch, heads, key, value), the rest (batch, time, heads, n)."""
    rule = call.choice("update_rule", "gated_delta", "gated", "delta", "linear")
    gated, delta = "gated" in rule, "delta" in rule
    require((decay is not None or not gated) and (rate is not None or not delta), "decay or beta is missing")
    require(q.shape[:2] == k.shape[:2] == v.shape[:2] and q.shape[3] == k.shape[3], "Q, K and V do not fit")
    claim(q.size and v.size, "a recurrence over nothing")
    batch, length, heads, width = v.shape
    shape, readers = (batch, heads, k.shape[3], width), max(heads, q.shape[2])
    shaped(state, shape, "the state")
    for values in (decay,) * gated + (rate,) * delta:
        require(values.shape[:2] == (batch, length), "decay or beta does not fit the tokens")
    require(not gated or decay.shape[2:] in ((heads, 1), shape[1:3]), "decay does not fit the heads")
    require(not delta or rate.shape[2:] in ((heads, 1), (1, 1)), "beta does not fit the heads")
    call.sums(max(k.shape[3], length))
    q, k, state, results = (
        _shared(q, readers),
        _shared(k, heads),
        np.zeros(shape) if state is None else state,
        [],
    )
    for time in range(length):
        state = state * call.jitter(np.exp(decay[:, time, ..., None]), "float32") if gated else state
        news = v[:, time]
        if delta:
            news = rate[:, time] * (news - np.einsum("bhk,bhkv->bhv", k[:, time], state))
        state = call.jitter(state + k[:, time, ..., None] * news[:, :, None], call.working_dtype)
        results.append(np.einsum("bhk,bhkv->bhv", q[:, time], _shared(state, readers, 1)))
    return [np.stack(results, 1) * (call["scale"] or 1 / math.sqrt(q.shape[3])), state]


def _split(x: Any, heads: int) -> Any:
    require(
        x is None or (x.ndim == 3 and heads and x.shape[2] % heads == 0), "the heads do not fit an operand"
    )
    return x if x is None else x.reshape(*x.shape[:2], heads, x.shape[2] // heads)


@contrib(
    "LinearAttention",
    "query key value past_state:U? decay? beta? -> output present_state:U",
    _RULE | {"q_num_heads": int, "kv_num_heads": int},
    Trait.MATRIX,
    assumes={"state_window": 0},
    restricted=("key", "decay", "beta"),
)
def linear_attention(call: OnnxCall, q: Any, k: Any, v: Any, state: Any, decay: Any, rate: Any) -> Any:
    q, heads = _split(q, count(call, "q_num_heads")), count(call, "kv_num_heads")
    require(k.ndim == 3 and q.shape[3], "the keys do not fit the queries")
    operands = _split(k, k.shape[2] // q.shape[3]), _split(v, heads), _split(decay, heads)
    result, state = _recur(call, q, *operands, rate if rate is None else rate[..., None], state)
    return [result.reshape(*result.shape[:2], -1), Typed(state, call.types[3] or call.dtype)]


@contrib(
    "GatedDeltaNet",
    "query key? value? cu_seqlens:int32? decay:U? beta:U? initial_state:float32? a_log:float32? "
    "dt_bias:float32? -> output final_state:float32?",
    _RULE | {"beta_activation": "none", "gate_activation": "none", "qk_l2_norm": 0, "gate_lower_bound": -5.0},
    Trait.MATRIX,
    assumes={"state_update_capacity": 0},
    restricted=("key", "decay", "beta"),
    indices=("cu_seqlens",),
)
def gated_delta_net(call: OnnxCall, q: Any, k: Any, v: Any, edges: Any, *rest: Any) -> Any:
    decay, rate, state, a_log, bias = rest
    require(state is not None or (edges is not None and k is not None), "initial_state is missing")
    require((k is None) == (v is None) and (state is None or state.ndim == 4), "the operands do not fit")
    if k is None:
        heads, width, size = state.shape[1:]
        half = (q.shape[-1] - heads * width) // 2
        require(half > 0 and half % size == 0, "the packed query does not fit the state")
        parts = zip(np.split(q, [half, 2 * half], -1), (size, size, width), strict=True)
        q, k, v = (part.reshape(*part.shape[:-1], -1, each) for part, each in parts)
    require(q.ndim == v.ndim in (3, 4) and q.shape == k.shape, "Q, K and V do not fit")
    claim(q.size and v.size, "a recurrence over nothing")
    tokens, heads = math.prod(v.shape[:-2]), v.shape[-2]
    if call.flag("qk_l2_norm"):
        q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + _NORM_EPSILON) for x in (q, k))
    require(all(x is None or x.size % (tokens * heads) == 0 for x in (decay, rate)), "decay or beta is amiss")
    decay, rate = (x if x is None else x.reshape(tokens, heads, -1) for x in (decay, rate))
    gate = call.choice("gate_activation", "none", "softplus", "qwen", "sigmoid", "kda")
    if gate != "none" and decay is not None:
        require(a_log is not None and bias is not None and a_log.size == heads, "a_log or dt_bias is amiss")
        decay, speed = decay + bias.reshape(heads, -1), np.exp(a_log.reshape(heads, 1))
        bounded = gate in ("sigmoid", "kda")
        decay = call["gate_lower_bound"] * sigmoid(speed * decay) if bounded else -speed * softplus(decay)
    if call.choice("beta_activation", "none", "sigmoid") == "sigmoid" and rate is not None:
        rate = approximated(call, "Sigmoid", rate)
    if edges is None:
        require(len(state) and tokens % len(state) == 0, "the tokens do not divide among the states")
        edges = np.arange(0, tokens + 1, tokens // len(state))
    sequences = spans(edges, tokens)
    require(state is None or len(state) == len(sequences), "cu_seqlens does not fit")
    flat = [*(x.reshape(tokens, *x.shape[-2:]) for x in (q, k, v)), decay, rate]
    runs = []
    for index, rows in enumerate(sequences):
        own = [x if x is None else x[None, rows] for x in flat]
        own.append(state if state is None else state[None, index].swapaxes(2, 3))
        runs.append(_recur(call, *own))
    results, states = zip(*runs, strict=True)
    return [np.concatenate(results, 1).reshape(v.shape), np.concatenate(states).swapaxes(2, 3)]
