"""What is open when an operand is infinite. Where one formula meets ∞ − ∞ or 0 · ∞, another need not."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from ..._program.operators import Tag
from ..choices import Picker
from ..contract import Trait
from .arrays import is_float, tensors_in
from .calls import AtenCall, Tensors
from .registry import operator, traits

_NO_WEIGHT = 1e-3


def _float_results(call: AtenCall) -> Iterator[tuple[int, torch.Tensor]]:
    """The results, by their place, that an infinity may leave open."""
    if not operator(call.node).ieee and Trait.EXACT not in traits(call.node):
        for place, result in enumerate(call.results):
            if isinstance(result, torch.Tensor) and is_float(result.dtype) and result.numel():
                yield place, result


def _by_element(call: AtenCall) -> bool:
    return bool(operator(call.node).tags & (Tag.ELEMENTWISE | Tag.ON_LISTS))


def _with_finite(call: AtenCall, size: float, place: int, side: int = 1) -> torch.Tensor:
    """A result with numbers of about this size in place of the infinities.

    They differ in size, and the sign of `side` decides which are the larger. At 0 they are all equal.
    """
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


def _limit(call: AtenCall, place: int) -> torch.Tensor:
    """What a result tends to as large operands grow into the infinities. NaN if that depends on how."""
    near, far = _with_finite(call, 1e40, place), _with_finite(call, 1e80, place, -1)
    limit = torch.where(torch.isclose(near, far, 1e-9, 0), far, torch.nan)
    limit = torch.where((near.abs() < 1e-15) & (far.abs() < 1e-30), 0, limit)
    return torch.where(
        (far.abs() > 1e15 * near.abs().clamp(min=1)) & (near * far > 0), far * torch.inf, limit
    )


def limits(call: AtenCall, picker: Picker) -> Tensors:
    """The choice that every elementwise operator has: where an infinity gives NaN, the function's limit."""
    if not _by_element(call) or not any(operand.isinf().any() for operand in call.floats):
        return {}
    return {
        place: call.one_of(picker, place, torch.where(result.isnan(), _limit(call, place), result))
        for place, result in _float_results(call)
        if result.isnan().any() and not result.is_complex()
    }


def lost_images(call: AtenCall, rank: int, **given: torch.Tensor) -> torch.Tensor:
    """Mask the result's images (its last `rank` axes) that an infinity or a NaN goes into."""
    image = tuple(range(-rank, 0))

    def whole_images(operand: torch.Tensor) -> torch.Tensor:
        if operand.dim() <= rank:  # a bias is added afterward
            return torch.zeros_like(operand)
        return torch.where(operand.isfinite().all(image, keepdim=True), operand, torch.nan)

    lost: torch.Tensor = call.again(whole_images, **given)[0].isnan()
    return lost.any(image, keepdim=True).expand_as(call.results[0])


def spread_within(
    call: AtenCall,
    reach: torch.Tensor,
    admits: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None,
    **fixed: torch.Tensor,
) -> torch.Tensor:
    """Mask the elements of `reach` in which the backend's value is what a filter may make of a NaN or ∞.

    A fast method spreads such a value over a tile, and a tap of weight 0 may be multiplied or skipped.
    `admits(actual, skipped)` masks further values that are no fault. The `fixed` operands are not data.
    """
    result, actual = call.results[0], call.actual[0]
    if actual is None:
        return reach
    without = call.again(lambda operand: operand.nan_to_num(0, 0, 0), **fixed)[0]
    with_ones = call.again(lambda operand: operand.nan_to_num(1, 1, 1), **fixed)[0]
    skipped = ~result.isfinite() & ((with_ones - without).abs() < _NO_WEIGHT)
    admitted = actual.isnan() | (result.isnan() & actual.isinf())
    admitted |= skipped & ((actual - without).abs() <= without.abs().max() / 64)
    return reach & (admitted | admits(actual, skipped) if admits else admitted)


def indeterminate_forms(call: AtenCall) -> Tensors:
    """Mask the elements that cannot be checked because an infinity, or for a filter a NaN, went into them."""
    results, operands, own = dict(_float_results(call)), call.floats, operator(call.node)
    if not results or all(operand.isfinite().all() for operand in operands):
        return {}
    if own.spread:
        return {0: own.spread(call)}
    if not any(operand.isinf().any() for operand in operands):
        return {}
    masks = {}
    for place, result in results.items():
        if _by_element(call) and not result.is_complex():
            continue
        # A NaN that finite operands would give as well is not caused by the infinities.
        mask, actual = result.isnan() & ~_stays_nan(call, place), call.actual[place]
        if actual is not None and not result.is_complex() and not own.needs_finite:
            mask &= _admitted(call, place, actual)
        if actual is not None and traits(call.node) & (Trait.MATRIX | Trait.SUMS) == Trait.MATRIX:
            # A weight that is computed may underflow to 0 before it meets the infinity.
            mask |= result.isinf() & actual.isnan()
        masks[place] = mask
    return masks


def _admitted(call: AtenCall, place: int, actual: torch.Tensor) -> torch.Tensor:
    """Where `actual` is what another formula may give in place of NaN."""
    usual = float(call.results[place].nan_to_num(0, 0, 0).abs().max())

    def near(other: torch.Tensor) -> torch.Tensor:
        return torch.isclose(actual, other, 2.0**-6, usual / 64)

    found = near(_limit(call, place))
    if Trait.SUMS in traits(call.node):  # which can only skip its zeros
        return found
    # A kernel may also take all infinities as one large number, or give 0 for a row that is all masked.
    return found | ~actual.isfinite() | (actual == 0) | near(_with_finite(call, 1e40, place, 0))


def _stays_nan(call: AtenCall, place: int) -> torch.Tensor:
    if not any(operand.isnan().any() for operand in tensors_in(list(call.args.values()))):
        return torch.zeros((), dtype=torch.bool)
    return _with_finite(call, 0.5, place).isnan()
