"""Where a formula meets ∞ − ∞ or 0 · ∞, an equivalent formula need not."""

from __future__ import annotations

import re
from collections.abc import Iterator

import torch

from ..choices import Picker, one_of
from ..contract import Trait
from . import groups
from .arrays import from_numpy, is_float, tensors_in
from .calls import Call, Tensors
from .schema import signature

_BICUBIC = 2  # a sampler's `interpolation_mode`
_NO_WEIGHT = 1e-3
# The notes on accuracy leave these undefined unless their operands are finite.
_LINEAR_ALGEBRA = re.compile(r"linalg_(?!vector_norm|matmul)|^_?lu|qr|svd|cholesky|inverse|solve|det$")
_IEEE = frozenset(
    {"add", "sub", "mul", "div", "sqrt", "log", "log2", "log10", "sin", "cos", "tan", "fmod", "sum"}
)


def _float_results(call: Call) -> Iterator[tuple[int, torch.Tensor]]:
    if call.name not in _IEEE and Trait.EXACT not in groups.traits(call.node):
        for place, result in enumerate(call.results):
            if isinstance(result, torch.Tensor) and is_float(result.dtype) and result.numel():
                yield place, result


def _by_element(call: Call) -> bool:
    return signature(call.node).pointwise or "_foreach_" in call.node.op


def _one_of(call: Call, picker: Picker, place: int, *others: torch.Tensor) -> torch.Tensor:
    actual = call.actual[place]
    result, *options = (each.numpy(force=True) for each in (call.results[place], *others))
    return from_numpy(one_of(picker, result, options, None if actual is None else actual.numpy()))


def _with_finite(call: Call, size: float, place: int, side: int = 1) -> torch.Tensor:
    """A result with numbers of about this size for the infinities, which `side` ranks, or at 0 does not."""
    random = torch.Generator().manual_seed(0)

    def finite(operand: torch.Tensor) -> torch.Tensor:
        parts = torch.view_as_real(operand) if operand.is_complex() else operand
        sizes = size * (1 + side * (torch.rand(parts.shape, generator=random, dtype=parts.dtype) - 0.5))
        parts.copy_(torch.where(parts.isinf(), parts.sign() * sizes, parts))
        return operand

    try:
        result: torch.Tensor = call.again(finite)[place]
    except RuntimeError:  # such operands are out of the operator's domain
        return torch.full_like(call.results[place], torch.nan)
    return result


def _limit(call: Call, place: int) -> torch.Tensor:
    """What a result tends to as large operands grow into the infinities. NaN if that depends on how."""
    near, far = _with_finite(call, 1e40, place), _with_finite(call, 1e80, place, -1)
    limit = torch.where(torch.isclose(near, far, 1e-9, 0), far, torch.nan)
    limit = torch.where((near.abs() < 1e-15) & (far.abs() < 1e-30), 0, limit)
    return torch.where(
        (far.abs() > 1e15 * near.abs().clamp(min=1)) & (near * far > 0), far * torch.inf, limit
    )


def limits(call: Call, picker: Picker) -> Tensors:
    """An element that an infinity makes NaN may be the function's limit, if it has one."""
    if not _by_element(call) or not any(operand.isinf().any() for operand in call.floats):
        return {}
    if call.name == "pow" and isinstance(power := call.arg("exponent"), float) and abs(power) == 0.5:
        # Some kernels take the square root, which is NaN at −∞, where C's `pow` is not.
        base, result = call.args["self"], call.results[0]
        if torch.is_tensor(base) and base.is_floating_point():
            return {0: _one_of(call, picker, 0, torch.where(base.isneginf(), base.abs() ** power, result))}
    return {
        place: _one_of(call, picker, place, torch.where(result.isnan(), _limit(call, place), result))
        for place, result in _float_results(call)
        if result.isnan().any() and not result.is_complex()
    }


def unread_products(call: Call, picker: Picker) -> Tensors:
    """BLAS does not read what it scales by 0, and a plain loop does."""
    if call.arg("alpha") != 0 or Trait.MATRIX not in groups.traits(call.node):
        return {}
    unread = call.again(lambda operand: operand.nan_to_num(0, 0, 0), self=call.args["self"].clone())[0]
    read = torch.where(call.again(alpha=1, beta=0)[0].isfinite(), unread, torch.nan)
    return {0: _one_of(call, picker, 0, unread, read)}


def _reach(call: Call) -> torch.Tensor:
    """Where a filter may spread an infinity or a NaN: over the same image, or the same transform."""
    result = call.results[0]
    if call.name.startswith("fft_"):
        lost = call.again(lambda operand: torch.where(operand.isfinite(), operand, torch.nan))[0]
        reach = torch.as_tensor(lost.isnan() | ~result.isfinite())
        if call.name.endswith("shift"):
            return reach
        # The CPU's transform may skip a factor of 0 that another one multiplies by.
        axes, sizes = call.arg("dim"), call.args.get("s")
        if axes is None:
            axes = tuple(range(-len(sizes or result.shape), 0))
        return reach.any(axes, keepdim=True).expand_as(result)
    rank = call.args["weight"].dim() - 2 if call.name in groups.CONVOLUTIONS else result.dim() - 2
    image = tuple(range(-rank, 0))

    def whole_images(operand: torch.Tensor) -> torch.Tensor:
        if operand.dim() <= rank:  # a bias is added afterward
            return torch.zeros_like(operand)
        return torch.where(operand.isfinite().all(image, keepdim=True), operand, torch.nan)

    grid = call.args.get("grid")
    given = {} if grid is None else {"grid": grid.nan_to_num(0, 0, 0)}
    if call.name in groups.CONVOLUTIONS:  # a kernel may merge groups, with weights of 0 between them
        source = call.args["input"]
        given["input"] = torch.where(
            source.isfinite().all((-rank - 1, *image), keepdim=True), source, torch.nan
        )
    reach = call.again(whole_images, **given)[0].isnan().any(image, keepdim=True).expand_as(result)
    return torch.as_tensor(reach if grid is None else reach | ~grid.isfinite().all(-1).unsqueeze(1))


def _spread(call: Call) -> torch.Tensor:
    """Transforms spread one such value over a tile, and a tap of weight 0 may be multiplied or not."""
    result, actual, reach = call.results[0], call.actual[0], _reach(call)
    if actual is None:
        return reach
    admitted = actual.isnan() | (result.isnan() & actual.isinf())
    if "grid" in call.args:
        admitted |= ~call.args["grid"].isfinite().all(-1).unsqueeze(1)
    fixed = {key: call.args[key].nan_to_num(0, 0, 0) for key in call.args.keys() & {"grid"}}
    without = call.again(lambda operand: operand.nan_to_num(0, 0, 0), **fixed)[0]
    with_ones = call.again(lambda operand: operand.nan_to_num(1, 1, 1), **fixed)[0]
    skipped = ~result.isfinite() & ((with_ones - without).abs() < _NO_WEIGHT)
    admitted |= skipped & ((actual - without).abs() <= without.abs().max() / 64)
    if call.name.startswith("fft_"):  # one part of a number may be lost, and not the other
        admitted |= ~result.isfinite() & ~actual.isfinite()
    if groups.INTERPOLATES.match(call.name):
        # A rounded coordinate gives it a weight, in a cubic of either sign.
        cubic = "cubic" in call.name or call.arg("interpolation_mode") == _BICUBIC
        admitted |= actual.isinf() & (cubic | ~result.isinf() | skipped)
    return reach & admitted


def indeterminate_forms(call: Call) -> Tensors:
    """The elements that cannot be checked because an infinity, or for a filter a NaN, went into them."""
    results, operands = dict(_float_results(call)), call.floats
    if not results or all(operand.isfinite().all() for operand in operands):
        return {}
    if call.name in groups.CONVOLUTIONS or call.name.startswith("fft_") or _interpolates(call):
        return {0: _spread(call)}
    if not any(operand.isinf().any() for operand in operands):
        return {}
    masks = {}
    for place, result in results.items():
        if _by_element(call) and not result.is_complex():
            continue
        # A NaN that finite operands would give as well is no doing of the infinities.
        mask, actual = result.isnan() & ~_stays_nan(call, place), call.actual[place]
        traits = groups.traits(call.node)
        if actual is not None and not result.is_complex() and not _LINEAR_ALGEBRA.search(call.name):
            mask &= _admitted(call, place, actual)
        if actual is not None and Trait.MATRIX in traits and Trait.SUMS not in traits:
            # A weight that is computed may underflow to 0 before it meets the infinity.
            mask |= result.isinf() & actual.isnan()
        masks[place] = mask
    return masks


def _admitted(call: Call, place: int, actual: torch.Tensor) -> torch.Tensor:
    """Where `actual` is what another formula may give in place of NaN."""
    usual = float(call.results[place].nan_to_num(0, 0, 0).abs().max())

    def near(other: torch.Tensor) -> torch.Tensor:
        return torch.isclose(actual, other, 2.0**-6, usual / 64)

    found = near(_limit(call, place))
    if Trait.SUMS in groups.traits(call.node):  # which can only skip its zeros
        return found
    # A kernel may also take all infinities as one large number, or give 0 for a row that is all masked.
    return found | ~actual.isfinite() | (actual == 0) | near(_with_finite(call, 1e40, place, 0))


def _interpolates(call: Call) -> bool:
    return bool(groups.INTERPOLATES.match(call.name)) and "backward" not in call.name


def _stays_nan(call: Call, place: int) -> torch.Tensor:
    if not any(operand.isnan().any() for operand in tensors_in(list(call.args.values()))):
        return torch.zeros((), dtype=torch.bool)
    return _with_finite(call, 0.5, place).isnan()
