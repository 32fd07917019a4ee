"""Softmax, the normalisations, and the losses built on them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...._program import Node, dtypes
from ...._program.operators import Tag
from ... import named_extents
from ...choices import Picker, one_index
from ...contract import Trait
from .choices import Seen, choose, not_finite, tolerate
from .indexing import in_range
from .registry import (
    OnnxCall,
    Typed,
    axes_of,
    axis_of,
    broadcasts_to,
    claim,
    kernel,
    largest,
    require,
    shaped,
    sized,
)


def row_axes(call: OnnxCall, x: np.ndarray) -> tuple[int, ...]:
    """Before opset 13, all axes from `axis` on are one row."""
    axis = axis_of(call["axis"], x.ndim)
    return (axis,) if call.version >= 13 else tuple(range(axis, x.ndim))


def _shifted(call: OnnxCall, x: np.ndarray, axes: tuple[int, ...], output: int = 0) -> np.ndarray:
    call.sums(math.prod(x.shape[axis] for axis in axes))
    peak = np.max(x, axes, keepdims=True, initial=-np.inf)

    def admits(actual: np.ndarray) -> Any:
        """∞ − ∞ or ∞ / ∞, as the formula is arranged; or no share, or an equal one among the peaks."""
        shares = actual if call.node.op == "Softmax" else np.exp(actual)
        equal = (x == peak) / (x == peak).sum(axes, keepdims=True)
        return np.isnan(actual) | (shares == 0) | np.isclose(shares, equal, 2.0**-4, 2.0**-20)

    tolerate(call, lambda: np.isinf(peak), admits, output)
    return np.asarray(x - peak)


@kernel("Softmax", Trait.NORMALISES, Tag.SOFTMAX, default_axis=-1)
def softmax(call: OnnxCall, x: np.ndarray) -> Any:
    axes = row_axes(call, x)
    powers = np.exp(_shifted(call, x, axes))
    return powers / powers.sum(axes, keepdims=True)


@kernel("LogSoftmax", Trait.NORMALISES | Trait.APPROXIMATED, Tag.SOFTMAX, default_axis=-1)
def log_softmax(call: OnnxCall, x: np.ndarray) -> Any:
    axes = row_axes(call, x)
    return _log_probabilities(_shifted(call, x, axes), axes)


def _log_probabilities(shifted: np.ndarray, axes: tuple[int, ...]) -> Any:
    """The largest term, which is 1, stays out of the sum so that the smallest keep their digits."""
    peaks = shifted == 0
    rest = np.where(peaks, 0, np.exp(shifted)).sum(axes, keepdims=True)
    return shifted - np.log1p(rest + (peaks.sum(axes, shifted.dtype, keepdims=True) - 1))


@kernel("Hardmax", Trait.EXACT, Tag.SOFTMAX, default_axis=-1)
def hardmax(call: OnnxCall, x: np.ndarray) -> Any:
    axes = row_axes(call, x)
    if not x.size:
        return x
    rows = x.reshape(math.prod(x.shape[: axes[0]]), math.prod(x.shape[axis] for axis in axes), -1).swapaxes(
        1, 2
    )
    places = np.arange(rows.shape[-1])

    def marked(index: np.ndarray) -> np.ndarray:
        return np.asarray((places == index[..., None]).swapaxes(1, 2).reshape(x.shape))

    def make(picker: Picker, seen: Seen) -> dict[int, np.ndarray]:
        """A NaN is marked, or the maximum of the other values, or nothing, since NaN equals nothing."""
        lost = np.isnan(rows)
        best = (rows == np.fmax.reduce(rows, -1, keepdims=True)).argmax(-1)
        allowed = np.concatenate([lost | (places == best[..., None]), lost.any(-1, keepdims=True)], -1)
        actual = None
        if seen[0] is not None:
            hot = seen[0].reshape(rows.swapaxes(1, 2).shape).swapaxes(1, 2) == 1
            actual = np.where(hot.any(-1), hot.argmax(-1), len(places))
        return {0: marked(one_index(picker, rows.argmax(-1), allowed, actual))}

    choose(call, make)
    return marked(rows.argmax(-1))


def _mean(call: OnnxCall, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    count = math.prod(x.shape[axis] for axis in axes)
    claim(count, "the mean of nothing")
    call.sums(count)
    return np.asarray(x.sum(axes, keepdims=True) / count)


def _open_beyond_range(call: OnnxCall, x: np.ndarray, axes: tuple[int, ...], shape: Any = None) -> None:
    """Rows whose squares overflow the type that the statistics are kept in, or vanish in it."""
    held = call.named_type("stash_type") or call.dtype
    form = dtypes.float_format("float32" if held == "float16" and not call["stash_type"] else held)

    def rows() -> np.ndarray:
        squares = (x * x).sum(axes, keepdims=True)
        vanishes = (squares < form.smallest_normal / form.roundoff) & (not call["epsilon"])
        return np.asarray((squares > form.largest) | vanishes)

    call.leave_open(lambda: np.broadcast_to(rows(), x.shape).reshape(shape or x.shape))
    if call.node.op == "LayerNormalization":
        call.leave_open(rows, 1)
        call.leave_open(rows, 2)


def _moments(
    call: OnnxCall, x: np.ndarray, axes: tuple[int, ...], one_pass: bool, shape: Any = None
) -> list[np.ndarray]:
    """The mean and variance of each row.

    `one_pass`: the function body takes the squared mean from the mean square, which cancels, and the
    text asks for no better.
    """
    stash = call.named_type("stash_type")
    mean = _mean(call, x, axes)
    variance = _mean(call, (x - mean) ** 2, axes)
    if one_pass:
        held, squares = stash or call.dtype, 2 * (variance + mean * mean)
        floor = variance + call.attributes.get("epsilon", 0)
        lost = floor <= 4 * squares * dtypes.float_format(held).roundoff  # it may come out 0 or negative
        call.leave_open(lambda: np.broadcast_to(lost, x.shape).reshape(shape or x.shape))
        variance = np.abs(call.jitter(variance, held, squares))
    # Runtimes fold the mean into the bias, and so round it on its own.
    return [call.computed_in(call.jitter(mean, call.dtype), stash), variance]


def _standardised(
    call: OnnxCall, x: np.ndarray, axes: tuple[int, ...], shape: Any = None
) -> list[np.ndarray]:
    """The rows with mean 0 and variance 1, their means, and the inverses of their deviations."""
    claim(call["epsilon"] >= 0, "a negative epsilon")
    _open_beyond_range(call, x, axes, shape)
    stash = call.named_type("stash_type")
    x = call.computed_in(x, stash)
    mean, variance = _moments(call, x, axes, call.node.op == "GroupNormalization", shape)
    inverse = 1 / np.sqrt(variance + call["epsilon"])
    return [call.computed_in((x - mean) * inverse, stash), mean, inverse]


def _open_if_folded(
    call: OnnxCall, x: np.ndarray, factor: Callable[[], np.ndarray], mean: np.ndarray
) -> None:
    """x·f + (b − mean·f) is the same as (x − mean)·f + b only while all its terms are finite."""
    tolerate(
        call,
        lambda: (
            ~(np.fmax(np.abs(x) + np.abs(mean), 1) * np.abs(factor()) < largest(call.dtype)) & ~np.isnan(x)
        ),
    )


def _per_channel(x: np.ndarray, **parameters: np.ndarray) -> list[np.ndarray]:
    for name, values in parameters.items():
        shaped(values, x.shape[1:2] or (1,), name)
    return [values.reshape(-1, *[1] * (x.ndim - 2)) for values in parameters.values()]


@kernel("LayerNormalization", Trait.NORMALISES, fused=True, bias="B", default_axis=-1, unstable_body=True)
def layer_norm(call: OnnxCall, x: np.ndarray, scale: np.ndarray, bias: Any) -> Any:
    axes = tuple(range(axis_of(call["axis"], x.ndim), x.ndim))
    broadcasts_to(scale, x.shape, "Scale")
    normal, mean, inverse = _standardised(call, x, axes)
    result = normal * scale
    if bias is not None:
        broadcasts_to(bias, x.shape, "B")
        result = call.jitter(result, call.dtype) + bias  # the second stage is in the input's type
    stash = call.named_type("stash_type")
    require(stash in ("float32", "bfloat16"), f"stash_type cannot be {stash}")
    return [result, Typed(mean, str(stash)), Typed(inverse, str(stash))]


@kernel("RMSNormalization", Trait.NORMALISES, fused=True)
def rms_norm(call: OnnxCall, x: np.ndarray, scale: np.ndarray) -> Any:
    axes = tuple(range(axis_of(call["axis"], x.ndim), x.ndim))
    broadcasts_to(scale, x.shape, "scale")
    claim(call.types[1] == call.dtype, "the type of the result, if scale has another than X")
    claim(call["epsilon"] >= 0, "a negative epsilon")
    _open_beyond_range(call, x, axes)
    x = call.computed_in(x, call.named_type("stash_type"))
    normal = x / np.sqrt(_mean(call, x * x, axes) + call["epsilon"])
    return call.computed_in(normal, call.named_type("stash_type")) * scale


@kernel("InstanceNormalization", Trait.NORMALISES)
def instance_norm(call: OnnxCall, x: np.ndarray, scale: np.ndarray, bias: np.ndarray) -> Any:
    require(x.ndim >= 3, "the input must have rank 3 or more")
    scale, bias = _per_channel(x, scale=scale, B=bias)
    normal, mean, inverse = _standardised(call, x, tuple(range(2, x.ndim)))
    _open_if_folded(call, x, lambda: inverse * scale, mean)
    return normal * scale + bias


@kernel("GroupNormalization", Trait.NORMALISES, roles=named_extents.image("X"), unstable_body=True)
def group_norm(call: OnnxCall, x: np.ndarray, scale: np.ndarray, bias: np.ndarray) -> Any:
    groups = call["num_groups"]
    require(x.ndim >= 2 and groups > 0 and x.shape[1] % groups == 0, "num_groups must divide the channels")
    scale, bias = _per_channel(x, scale=scale, bias=bias)
    rows = x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)
    normal, *statistics = _standardised(call, rows, (2,), x.shape)
    mean, inverse = (np.broadcast_to(values, rows.shape).reshape(x.shape) for values in statistics)
    _open_if_folded(call, x, lambda: inverse * scale, mean)
    return normal.reshape(x.shape) * scale + bias


def _batch_traits(node: Node) -> Trait:
    """With stored statistics it is one product and one sum, in float32."""
    return Trait.NORMALISES | Trait.STAGED if node.args.get("training_mode") else Trait.NONE


@kernel("BatchNormalization", _batch_traits, fused=True, bias="B", roles=named_extents.image("X"))
def batch_norm(call: OnnxCall, x: np.ndarray, scale: Any, bias: Any, mean: Any, variance: Any) -> Any:
    require(x.ndim >= 1, "the input must have rank 1 or more")
    claim(call["spatial"] != 0, "statistics that are not by channel")
    scale, bias, mean, variance = _per_channel(x, scale=scale, B=bias, mean=mean, var=variance)
    if not call.flag("training_mode"):
        claim(call.version >= 14 or len(call.node.outputs) == 1, "the training outputs before opset 14")
        require(len(call.node.outputs) == 1, "only training has more than one output")
        factor = scale / np.sqrt(variance + call["epsilon"])
        _open_if_folded(call, x, lambda: factor, mean)
        result = x - mean
        result *= factor
        result += bias
        return result
    require(len(call.node.outputs) == 3, "training has three outputs")
    axes = (0, *range(2, x.ndim))
    normal, own_mean, inverse = _standardised(call, x, axes)
    _open_if_folded(call, x, lambda: inverse * scale, own_mean)
    own_variance = _mean(call, (x - own_mean) ** 2, axes)
    for output in (1, 2):
        tolerate(call, lambda: ~((x * x).sum(axes) < largest(call.dtype)), output=output)
    keep = call["momentum"]
    running = [
        old.reshape(-1) * keep + new.reshape(-1) * (1 - keep)
        for old, new in ((mean, own_mean), (variance, own_variance))
    ]
    return [normal * scale + bias, *running]


@kernel("MeanVarianceNormalization", Trait.NORMALISES, unstable_body=True)
def mean_variance_norm(call: OnnxCall, x: np.ndarray) -> Any:
    axes = axes_of(call["axes"] or range(x.ndim), x.ndim)
    _open_beyond_range(call, x, axes)
    mean, variance = _moments(call, x, axes, one_pass=call.version < 29)
    if call.version < 29:  # the function body has an epsilon, and the text none
        call.allow(lambda: [(x - mean) / np.sqrt(variance)])
    return (x - mean) / (np.sqrt(variance) + call.attributes.get("epsilon", 1e-9))


@kernel("LpNormalization", Trait.NORMALISES)
def lp_norm(call: OnnxCall, x: np.ndarray) -> Any:
    axis, order = axis_of(call["axis"], x.ndim), call.choice("p", 2, 1)
    call.sums(x.shape[axis])
    _open_beyond_range(call, x, (axis,))
    norm = (np.abs(x) ** order).sum(axis, keepdims=True) ** (1 / order)
    return np.where(norm == 0, 0, x / norm)


@kernel("LRN")
def local_response_norm(call: OnnxCall, x: np.ndarray) -> Any:
    size = call["size"]
    require(x.ndim >= 3 and size > 0, "the input must have rank 3 or more, and size be positive")
    if not x.size:
        return x
    sized((x.size // x.shape[1], x.shape[1] + size - 1))
    call.sums(size)
    _open_beyond_range(call, x, (1,))
    widths = [(0, 0), ((size - 1) // 2, size // 2)] + [(0, 0)] * (x.ndim - 2)
    squares = sliding_window_view(np.pad(x * x, widths), size, 1).sum(-1)
    return x / (call["bias"] + call["alpha"] / size * squares) ** call["beta"]


def _lost_mean(actual: np.ndarray) -> Any:
    return not_finite(actual) | (actual == 0)


def _loss(call: OnnxCall, scores: np.ndarray, target: np.ndarray, weight: Any) -> Any:
    shaped(target, scores.shape[:1] + scores.shape[2:], "the target")
    shaped(weight, scores.shape[1:2], "the weight")
    reduction = call.choice("reduction", "mean", "sum", "none")
    counted = np.ones(target.shape, bool) if call["ignore_index"] is None else target != call["ignore_index"]
    classes = np.where(counted, target, 0)
    require((classes >= 0).all(), "a class is negative")
    classes = in_range(classes, scores.shape[1])
    weights = np.where(counted, 1.0 if weight is None else weight[classes], 0)
    losses = np.where(counted, -np.take_along_axis(scores, classes[:, None], 1)[:, 0] * weights, 0)
    if reduction == "none":
        return losses
    call.sums(losses.size)
    tolerate(call, lambda: np.abs(losses).sum() + np.abs(weights).sum() > largest(call.dtype), _lost_mean)
    if reduction == "sum":
        return losses.sum()
    tolerate(call, lambda: weights.sum() == 0, _lost_mean)
    return losses.sum() / weights.sum()


@kernel("NegativeLogLikelihoodLoss", restricted=("weight",))
def likelihood_loss(call: OnnxCall, scores: np.ndarray, target: np.ndarray, weight: Any) -> Any:
    require(scores.ndim >= 2, "the input must have rank 2 or more")
    return _loss(call, scores, target, weight)


@kernel("SoftmaxCrossEntropyLoss", Trait.APPROXIMATED)
def cross_entropy_loss(call: OnnxCall, scores: np.ndarray, target: np.ndarray, weight: Any) -> Any:
    require(scores.ndim >= 2, "the scores must have rank 2 or more")
    shifted = _shifted(call, scores, (1,), output=1)
    logs = _log_probabilities(shifted, (1,))
    loss = _loss(call, logs, target, weight)
    tolerate(  # a mask of 0 may be multiplied by the infinity, and a row may take its limit
        call,
        lambda: np.isinf(scores).any(1 if call["reduction"] == "none" else None),
        lambda actual: not_finite(actual) | np.isnan(loss),
    )
    return [loss, logs]
