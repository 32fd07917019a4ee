"""Sums, statistics, norms, histograms and losses."""

from __future__ import annotations

import math
from functools import partial

import torch

from ...._errors import NoReference
from ...._program.operators import Tag
from ...choices import Picker
from ...contract import Trait
from ..calls import AtenCall, Tensors
from ..kernels import integers_in_float64
from ..preconditions import require
from ..registry import Args, declare
from ..schema import AtenSignature

declare("sum", Trait.SUMS, Tag.WRAPS, ieee=True)
declare("nansum cumsum trace", Trait.SUMS, Tag.WRAPS)
declare("mean", Trait.SUMS)
declare("cumprod diff", tags=Tag.WRAPS)
declare("var std", fused=True)
declare("logsumexp", Trait.APPROXIMATED, saves_logarithm=True, prepare=integers_in_float64)
declare("logcumsumexp", saves_logarithm=True)
declare("segment_reduce", tags=Tag.RIGID)


def _product(args: Args) -> torch.Tensor:
    """The gradient is the stored product, divided by each element."""
    source: torch.Tensor = args["self"].detach()
    return source.prod(args["dim"], args.get("keepdim", False)) if "dim" in args else source.prod()


declare("prod", tags=Tag.WRAPS, stored_factor=_product)


def _with_summed_mean(declared: AtenSignature, args: Args) -> tuple[torch.Tensor, torch.Tensor]:
    """The kernel keeps a running mean, which an infinity turns into NaN unless it comes last."""
    spread, mean = declared.overload(**args)
    if mean.isnan().any():
        mean.data.copy_(args["self"].mean(args.get("dim") or None, keepdim=args.get("keepdim", False)))
    return spread, mean


def _running_mean(call: AtenCall, picker: Picker) -> Tensors:
    """So NaN is allowed where the mean is infinite."""
    mean = call.results[1]
    return {1: call.one_of(picker, 1, mean.masked_fill(mean.isinf(), math.nan))} if mean.isinf().any() else {}


declare("var_mean std_mean", fused=True, meaning=_with_summed_mean, choices=_running_mean)
# Given one observation and its frequency, the kernel fills its operand with zeros.
declare(
    "cov",
    stock=lambda declared, args: declared.overload(**{**args, "self": args["self"].clone()}),
    prepare=integers_in_float64,
)
declare("corrcoef", prepare=integers_in_float64)


def _powers_out_of_range(key: str, call: AtenCall) -> Tensors:
    """PyTorch lets a norm's sum of powers overflow or vanish. `key` is the argument that holds the power."""
    order = call.arg(key)
    order = 2 if order in (None, "fro") else order
    if isinstance(order, str) or order in (0, 1) or math.isinf(order):
        return {}
    accumulator = torch.finfo(torch.float32 if call.roundoff >= 2.0**-24 else torch.float64)
    result, actual = call.results[0], call.actual[0]
    wanted, got = (each.abs() ** order for each in (result, result if actual is None else actual))
    below = (wanted < accumulator.smallest_normal) & (got < accumulator.smallest_normal)
    above = (wanted > accumulator.max) & got.isinf() if actual is not None else wanted > accumulator.max
    return {0: (below | above) & result.isfinite() & (result != 0)}


_norm = partial(declare, undefined=partial(_powers_out_of_range, "p"))
_norm("norm dist pdist _pdist_forward _cdist_forward pairwise_distance")
_norm("cdist", Trait.MATRIX)
declare("linalg_vector_norm", undefined=partial(_powers_out_of_range, "ord"))
declare("linalg_norm", undefined=partial(_powers_out_of_range, "ord"), needs_finite=True)


def _rescaling(args: Args) -> torch.Tensor:
    """The factor for each slice along `dim`, which is the one axis that is not summed."""
    source = args["self"].detach()
    others = [axis for axis in range(source.dim()) if axis != args["dim"] % source.dim()]
    return torch.as_tensor(args["maxnorm"] / torch.linalg.vector_norm(source, args["p"], others, True))


declare(
    "renorm",
    stored_factor=_rescaling,
    terms=lambda args: args["self"].numel() // max(args["self"].shape[args["dim"]], 1),
)


def _bins_in_doubt(call: AtenCall) -> Tensors:
    """A bin's number is computed in the operand's dtype, in three rounded steps, which may cross an edge."""
    if not call.args["self"].is_floating_point() or not call.args["self"].numel():
        return {}
    source, bins, low, high = (call.arg(key) for key in ("self", "bins", "min", "max"))
    if low == high:
        low, high = source.min(), source.max()
    places = ((source - low) * bins / (high - low)).flatten()
    places = places[(places >= 0) & (places <= bins)]
    first, last = ((places * (1 + sign * 3 * call.roundoff)).long().clamp(max=bins - 1) for sign in (-1, 1))
    # A value on an edge belongs to the bin that starts there, unless bins are finer than the dtype.
    moves = (first != last) & ((places % 1 != 0) | (places * 3 * call.roundoff > 0.5))
    first, last = first[moves], last[moves]
    reached = first.bincount(minlength=bins + 1) - (last + 1).bincount(minlength=bins + 1)
    loose, actual = reached.cumsum(0)[:-1], call.actual[0]
    if actual is None:
        return {0: loose > 0}
    # The counts are rounded too.
    return {
        0: (loose > 0)
        & ((actual - call.results[0]).abs() <= loose + 2 * call.roundoff * actual)
        & actual.isfinite()
    }


def _counts_whole_numbers(args: Args, traits: Trait) -> Trait:
    """With a bin for each whole number, as in counting the tokens of each expert, nothing is rounded."""
    low, high = args.get("min", 0), args.get("max", 0)
    counts = low < high and low % 1 == 0 and args.get("bins", 100) - (high - low) in (0, 1)
    return Trait.EXACT if counts else traits


declare("histc", refine=_counts_whole_numbers, restricted=("self",), undefined=_bins_in_doubt)
declare("histogram histogramdd", restricted=("self", "weight"))


def _labels_exist(args: Args) -> None:
    labels = args["targets"]
    require(((labels >= 0) & (labels < args["log_probs"].shape[-1])).all(), "a label is out of range")


def _soft_margin(declared: AtenSignature, args: Args) -> torch.Tensor:
    """The kernel's exponential overflows even in float64, where the loss is the margin itself."""
    result: torch.Tensor = declared.overload(**args)
    if not result.isinf().any():
        return result
    losses = -torch.nn.functional.logsigmoid(args["self"] * args["target"])
    reduced: torch.Tensor = (losses, losses.mean(), losses.sum())[args.get("reduction", 1)]
    return result.copy_(reduced) if "out" in args else reduced


def _has_a_batch(args: Args) -> None:
    if not args["self"].numel() and args.get("reduction", 1):
        raise NoReference("the CPU's kernel leaves the loss of an empty batch uninitialised")


declare("binary_cross_entropy", restricted=("self", "target", "weight"))
declare("binary_cross_entropy_with_logits", restricted=("target", "weight"))
declare("cross_entropy_loss", Trait.APPROXIMATED, restricted=("target", "weight"))
declare("nll_loss nll_loss_nd nll_loss2d", restricted=("weight",))
declare("soft_margin_loss", restricted=("target",), meaning=_soft_margin)
declare(
    "kl_div poisson_nll_loss margin_ranking_loss hinge_embedding_loss cosine_embedding_loss",
    restricted=("target",),
)
declare("ctc_loss _ctc_loss", tags=Tag.RIGID, check=_labels_exist)
declare("*_ctc_loss multilabel_margin_loss_forward", tags=Tag.RIGID)
declare("multi_margin_loss", check=_has_a_batch)
declare("multilabel_margin_loss", tags=Tag.RIGID, check=_has_a_batch)
