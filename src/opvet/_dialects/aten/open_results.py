"""The results that PyTorch's documentation leaves open, and those that depend on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..._errors import InvalidProgram, Unclaimed
from ..._program import Node, Program, dtypes
from ..contract import Trait
from ..noise import Precision
from ..openness import Open
from . import groups
from .arrays import dtype_name, from_numpy, is_float, tensors_in
from .factorisations import FACTORISATIONS
from .kernels import each_tensor
from .reference import Reference, evaluate
from .schema import signature


@dataclass(frozen=True)
class Call:
    node: Node
    name: str  # the operator's stem
    args: Mapping[str, Any]  # wide, as they were before the call
    results: Sequence[Any]  # wide
    actual: Sequence[torch.Tensor | None]  # the backend's, for the results that are the Program's outputs
    roundoff: float  # of the coarsest float type among the Program's inputs

    def arg(self, key: str) -> Any:
        return self.args.get(key, signature(self.node).defaults.get(key))


Masks = Mapping[int, torch.Tensor]  # by the place of the result


def _casts_out_of_range(call: Call) -> Masks:
    """A float that does not fit the integer type has no defined conversion."""
    source, result = call.args.get("src", call.args.get("self")), call.results[0]
    if call.name not in groups.CASTS or source is None or not source.is_floating_point():
        return {}
    if not dtypes.is_integer(dtype_name(result.dtype)):
        return {}
    least, most = dtypes.integer_range(dtype_name(result.dtype))
    return {0: ~((source.trunc() >= float(least)) & (source.trunc() < float(most + 1))).expand_as(result)}


_TIES_ALONG_AN_AXIS = frozenset(
    {"sort", "argsort", "topk", "kthvalue", "median", "nanmedian", "mode", "cummax", "cummin"}
)


def _occurrences(sought: torch.Tensor, among: torch.Tensor, dim: int) -> torch.Tensor:
    """How often each element of `sought` occurs in its own row of `among`."""
    sought, among = (each.movedim(dim, -1).double().nan_to_num().contiguous() for each in (sought, among))
    ordered = among.sort().values
    counts = torch.searchsorted(ordered, sought, right=True) - torch.searchsorted(ordered, sought)
    return counts.movedim(-1, dim)


def _rivals(source: torch.Tensor, selected: torch.Tensor, dim: int) -> torch.Tensor:
    """The elements whose value was selected, and is also another element's."""
    rows = torch.atleast_1d(source)
    selected = selected if selected.dim() == rows.dim() else selected.unsqueeze(dim)
    return ((_occurrences(rows, selected, dim) > 0) & (_occurrences(rows, rows, dim) > 1)).reshape(
        source.shape
    )


def _ties_along_an_axis(call: Call) -> Masks:
    """Any index of an equal value will do, unless a stable order was asked for."""
    place = len(call.results) - 1
    indices = call.results[place]
    if call.name not in _TIES_ALONG_AN_AXIS or call.arg("stable") or call.arg("dim") is None:
        return {}
    source, dim = torch.atleast_1d(call.args["self"]), call.arg("dim")
    if not source.numel():
        return {}

    def selected(chosen: torch.Tensor) -> torch.Tensor:
        chosen = chosen if chosen.dim() == source.dim() else chosen.unsqueeze(dim)
        return source.gather(dim, chosen.clamp(0, source.shape[dim] - 1))

    unordered = call.arg("sorted") is False
    chosen, wanted = call.actual[place], selected(indices)
    if chosen is None:
        lawful = (_occurrences(wanted, source, dim) > 1) | unordered
        got = wanted
    else:
        got = selected(chosen)
        lawful = _same(got.sort(dim).values, wanted.sort(dim).values) if unordered else _same(got, wanted)
        lawful &= ((chosen >= 0) & (chosen < source.shape[dim])).reshape(lawful.shape)
        if call.name in ("sort", "argsort", "topk") and chosen.dim():
            lawful &= (chosen.sort(dim).values.diff(dim=dim) != 0).all(dim, keepdim=True)
        if unordered:
            lawful &= lawful.all(dim, keepdim=True)
    masks = {place: lawful.reshape(indices.shape)}
    if unordered:
        values = call.actual[0]
        if values is not None and chosen is None:
            got, values = wanted.sort(dim).values, torch.atleast_1d(values).sort(dim).values
        agrees = lawful if values is None else lawful & _same(values.to(got.dtype).reshape(got.shape), got)
        masks[0] = agrees.reshape(indices.shape)
    return masks


def _ties_in_a_window(call: Call) -> Masks:
    """A pooling index may point at any of the equal maxima."""
    if "max_pool" not in call.name or len(call.results) != 2 or call.actual[1] is None:
        return {}
    first = -int(call.name.partition("max_pool")[2][0])
    plane, chosen = call.args["self"].flatten(first), call.actual[1].flatten(first)
    inside = (chosen >= 0) & (chosen < plane.shape[-1])
    found = plane.gather(-1, chosen.clamp(0, plane.shape[-1] - 1))
    return {1: (inside & _same(found, call.results[0].flatten(first))).reshape(call.results[1].shape)}


def _repeated_targets(call: Call) -> Masks:
    """Of several writes to one element, any may be the last."""
    args, result = call.args, call.results[0]
    if call.arg("accumulate") or call.arg("reduce"):
        return {}
    hits = torch.zeros(result.shape)
    if call.name == "scatter" and "src" in args:
        hits.scatter_add_(args["dim"], args["index"], torch.ones(args["index"].shape))
    elif call.name == "index_copy":
        hits.index_add_(args["dim"], args["index"], torch.ones(args["source"].shape))
    elif call.name == "index_put" and args["values"].numel() > 1:
        torch.ops.aten.index_put_(hits, args["indices"], torch.ones(()), True)
    elif call.name == "put":
        hits.put_(args["index"], torch.ones(args["index"].shape), True)
    elif call.name.startswith("max_unpool"):
        indices = args["indices"].flatten(-int(call.name[-2]))
        hits.flatten(-int(call.name[-2])).scatter_add_(-1, indices, torch.ones(indices.shape))
    return {0: hits > 1}


_BICUBIC = 2  # a sampler's `interpolation_mode`
_IEEE = frozenset(
    {"add", "sub", "mul", "div", "sqrt", "log", "log2", "log10", "sin", "cos", "tan", "fmod", "sum"}
)


def _indeterminate_forms(call: Call) -> Masks:
    """Where a formula meets ∞ − ∞ or 0 · ∞, an equivalent formula need not."""
    operands = [operand for operand in tensors_in(list(call.args.values())) if is_float(operand.dtype)]
    if call.name in _IEEE or Trait.EXACT in groups.traits(call.node):
        return {}
    masks = {}
    for place, (result, actual) in enumerate(zip(call.results, call.actual, strict=True)):
        if not isinstance(result, torch.Tensor) or not is_float(result.dtype):
            continue
        filters = call.name in groups.CONVOLUTIONS or bool(groups.INTERPOLATES.match(call.name))
        filters = filters or call.name.startswith("fft_")
        if filters and not all(operand.isfinite().all() for operand in operands):
            # Transforms spread one such value over a tile, and a tap of weight 0 may be multiplied or not.
            masks[place] = result.isnan() if actual is None else result.isnan() | actual.isnan()
            if actual is not None and groups.INTERPOLATES.match(call.name):
                # Or a rounded coordinate gives it a weight, in a cubic of either sign.
                masks[place] |= actual.isinf() != result.isinf()
                if "cubic" in call.name or call.arg("interpolation_mode") == _BICUBIC:
                    masks[place] |= result.isinf()
        elif call.arg("alpha") == 0 and Trait.MATRIX in groups.traits(call.node):
            masks[place] = result.isnan()  # BLAS does not read what it scales by 0, and a plain loop does
            scaled = tensors_in([value for key, value in call.args.items() if key not in ("self", "out")])
            if actual is not None and not all(operand.isfinite().all() for operand in scaled):
                masks[place] |= actual.isnan()
        elif signature(call.node).pointwise and operands:
            infinite = sum(operand.isinf() for operand in operands) > 0
            masks[place] = result.isnan() & infinite & (sum(operand.isnan() for operand in operands) == 0)
        elif any(operand.isinf().any() for operand in operands):
            masks[place] = result.isnan()
            if actual is not None and groups.traits(call.node) == Trait.MATRIX:
                # A weight that is computed may underflow to 0 before it meets the infinity.
                masks[place] |= result.isinf() & actual.isnan()
    return masks


_ORDERS = {
    **dict.fromkeys(["norm", "dist", "pdist", "_pdist_forward", "cdist", "_cdist_forward"], "p"),
    "pairwise_distance": "p",
    **dict.fromkeys(["linalg_norm", "linalg_vector_norm"], "ord"),
}


def _powers_out_of_range(call: Call) -> Masks:
    """PyTorch's notes on accuracy let a norm's sum of powers leave the range that the norm itself is in."""
    if call.name not in _ORDERS:
        return {}
    order = call.arg(_ORDERS[call.name])
    order = 2 if order in (None, "fro") else order
    if isinstance(order, str) or order in (0, 1) or math.isinf(order):
        return {}
    accumulator = torch.finfo(torch.float32 if call.roundoff >= 2.0**-24 else torch.float64)
    result, actual = call.results[0], call.actual[0]
    wanted, got = (each.abs() ** order for each in (result, result if actual is None else actual))
    below = (wanted < accumulator.smallest_normal) & (got < accumulator.smallest_normal)
    above = (wanted > accumulator.max) & got.isinf() if actual is not None else wanted > accumulator.max
    return {0: (below | above) & result.isfinite() & (result != 0)}


def _equally_frequent(call: Call) -> Masks:
    """`mode` may give any of the values that occur most often."""
    if call.name != "mode" or not call.args["self"].dim() or any(each is None for each in call.actual):
        return {}
    source, dim = call.args["self"], call.arg("dim")
    values, indices, wanted = (
        each if each.dim() == source.dim() else each.unsqueeze(dim)
        for each in (*call.actual, call.results[0])
        if each is not None
    )
    inside = (indices >= 0) & (indices < source.shape[dim])
    lawful = inside & (source.gather(dim, indices * inside) == values)
    lawful &= (source == values).sum(dim, keepdim=True) == (source == wanted).sum(dim, keepdim=True)
    return dict.fromkeys((0, 1), lawful.reshape(call.results[0].shape))


def _bins_finer_than_the_dtype(call: Call) -> Masks:
    """A bin's number is computed in the operand's dtype, in three rounded steps."""
    if call.name != "histc" or not call.args["self"].is_floating_point() or not call.args["self"].numel():
        return {}
    source, bins, low, high = (call.arg(key) for key in ("self", "bins", "min", "max"))
    if low == high:
        low, high = source.min(), source.max()
    places = ((source - low) * bins / (high - low)).flatten()
    places = places[(places * 3 * call.roundoff > 0.5) & (places <= bins)]
    first, last = ((places * (1 + sign * 3 * call.roundoff)).long().clamp(max=bins - 1) for sign in (-1, 1))
    reached = first.bincount(minlength=bins + 1) - (last + 1).bincount(minlength=bins + 1)
    return {0: reached.cumsum(0)[:-1] > 0}


def _bookkeeping(call: Call) -> Masks:
    """Beside its result, `embedding_bag` gives what the device's own backward needs."""
    places = range(1, len(call.results)) if "embedding_bag" in call.name else ()
    return {place: torch.ones(call.results[place].shape, dtype=torch.bool) for place in places}


def _factors(call: Call) -> Masks:
    """Any factors will do that multiply out to the matrix."""
    found = FACTORISATIONS.get(call.name)
    if found is None:
        return {}
    factors = [factor for factor in call.actual if factor is not None]
    if len(factors) == len(call.results) and not found.holds(call.args, factors, call.roundoff):
        return {}
    return {
        place: torch.ones(result.shape, dtype=torch.bool)
        for place, result in enumerate(call.results)
        if place not in found.unique and result is not None
    }


RULES: Sequence[Callable[[Call], Masks]] = (
    _casts_out_of_range,
    _ties_along_an_axis,
    _ties_in_a_window,
    _repeated_targets,
    _indeterminate_forms,
    _powers_out_of_range,
    _equally_frequent,
    _bins_finer_than_the_dtype,
    _bookkeeping,
    _factors,
)


def _same(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return (left == right) | (left.isnan() & right.isnan())


def _overflowing(args: Mapping[str, Any], dtype: torch.dtype) -> Any:
    """Where an integer operand is too large for the float type that some kernels first convert it to."""
    integers = (each for each in tensors_in(list(args.values())) if not is_float(each.dtype))
    return sum(each.to(dtype).isinf() for each in integers) > 0


def open_elements(program: Program, actual: Mapping[str, np.ndarray], precision: Precision) -> Open:
    """Run the reference again with other values in the open places, and see what changes."""
    base = None
    found: dict[str, np.ndarray] = {}
    for direction in (1, -1):
        other = _Otherwise(program, actual, direction)
        try:
            values = other.evaluation().values
        except (InvalidProgram, Unclaimed):
            if not other.changed:
                raise
            values = {}
        if not other.changed:
            break
        base = base or evaluate(program).values
        for name, value in base.items():
            moved = np.ones(value.data.shape, bool)
            if name in values and values[name].data.shape == moved.shape:
                moved = _moved(value.data, values[name].data, value.dtype)
            found[name] = moved | found.get(name, False)
    return Open(unknown=found)


def _moved(base: np.ndarray, other: np.ndarray, dtype: str) -> np.ndarray:
    if not dtypes.is_float(dtype):
        return np.asarray(base != other)
    # The nudge that finds kinks is far below float32's resolution, but can tip a rounding.
    step = max(4 * dtypes.float_format(dtype).roundoff, 1e-9)
    return np.asarray(~np.isclose(other, base, rtol=step, atol=1e-100, equal_nan=True))


class _Otherwise(Reference):
    """The reference, taking another choice wherever there is one."""

    def __init__(self, program: Program, actual: Mapping[str, np.ndarray], direction: int) -> None:
        super().__init__(program)
        self.changed = False
        self._actual = actual
        self._direction = direction
        floats = (tensor.dtype for tensor in program.inputs.values() if dtypes.is_float(tensor.dtype))
        self._roundoff = max((dtypes.float_format(dtype).roundoff for dtype in floats), default=2.0**-24)
        self._masks: dict[int, torch.Tensor] = {}

    def kernel(self, node: Node, args: dict[str, Any]) -> Any:
        before = {
            key: each_tensor(lambda tensor: tensor.detach().clone(), value) for key, value in args.items()
        }
        if self.backward:
            args.update({key: each_tensor(self._nudge, value) for key, value in args.items()})
        result = super().kernel(node, args)
        results = list(result) if isinstance(result, (list, tuple)) else [result]
        self._masks = {}
        if (
            results
            and all(isinstance(item, torch.Tensor) or item is None for item in results)
            and results[0] is not None
        ):
            actual = [self._actual_for(node, place, item) for place, item in enumerate(results)]
            call = Call(node, groups.stem(node.op), before, results, actual, self._roundoff)
            with torch.no_grad():
                for rule in RULES:
                    for place, mask in rule(call).items():
                        self._masks[place] = mask | self._masks.get(place, False)
        return result

    def finish(self, node: Node, args: dict[str, Any], wide: list[Any], results: list[Any]) -> list[Any]:
        tied = self._masks.get(1) if groups.stem(node.op) in _TIES_ALONG_AN_AXIS else None
        if tied is not None and results[0].requires_grad:  # any of the equal values may get the gradient
            dim = {**signature(node).defaults, **args}["dim"]
            rivals = _rivals(args["self"].detach(), results[0].detach(), dim)
            args["self"].register_hook(lambda gradient: gradient.masked_fill(rivals, torch.nan))
        inexact = Trait.EXACT not in groups.traits(node)
        for place, (name, result) in enumerate(zip(node.outputs, results, strict=False)):
            if not isinstance(result, torch.Tensor):
                continue
            mask = self._masks.get(place, torch.zeros((), dtype=torch.bool))
            if (
                name in self.last_read
                and result.is_floating_point()
                and groups.stem(node.op) not in groups.CASTS
            ):
                # An intermediate may be held in a wider type, where it would not overflow.
                mask = mask | (result.double().isinf() & wide[place].isfinite())
            if result.dtype == torch.float16 and signature(node).pointwise and inexact:
                mask = mask | _overflowing(args, result.dtype)
            if mask.any():
                self.changed = True
                self._unrounded.pop(name, None)
                result.data.copy_(torch.where(mask, self._another(result.detach()), result.detach()))
                if result.requires_grad and groups.stem(node.op) in FACTORISATIONS:
                    results[place] = result * torch.nan  # a gradient through a factor depends on the choice
        if tied is not None and results[0].requires_grad:  # and so does the one that the chosen value gets
            results[0] = results[0] * torch.where(tied, torch.nan, 1).to(results[0].dtype)
        return results

    def _another(self, value: torch.Tensor) -> torch.Tensor:
        if value.dtype == torch.bool:
            return ~value
        if not is_float(value.dtype):
            return (value == 0).to(value.dtype) if self._direction > 0 else (value.long() ^ 1).to(value.dtype)
        return torch.where(value.isnan() | value.isinf(), 3.0 * self._direction, torch.nan).to(value.dtype)

    def _nudge(self, operand: torch.Tensor) -> torch.Tensor:
        """Off any tie or kink, where each subgradient is right."""
        if not operand.requires_grad or operand.dtype != torch.float64:
            return operand
        self.changed = True
        units = (
            torch.rand(operand.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 0.5
        )
        return operand + (operand.detach().abs().nan_to_num(0, 0) * 1e-13 + 1e-150) * units * self._direction

    def _actual_for(self, node: Node, place: int, result: torch.Tensor | None) -> torch.Tensor | None:
        values = self._actual.get(node.outputs[place]) if place < len(node.outputs) else None
        if values is None or result is None or values.shape != tuple(result.shape):
            return None
        return from_numpy(dtypes.widen(values))
