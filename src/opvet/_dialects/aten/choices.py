"""Where PyTorch's documentation allows several results. Each rule gives an allowed one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .. import choices
from ..choices import Picker, take
from .arrays import from_numpy
from .calls import Call, Tensors
from .factorisations import FACTORISATIONS, by_matrix, rooms
from .infinities import limits, unread_products
from .schema import signature

ORDERS = frozenset({"sort", "argsort", "topk"})
TIES_ALONG_AN_AXIS = ORDERS | {"kthvalue", "median", "nanmedian", "mode", "cummax", "cummin"}


def _array(tensor: torch.Tensor | None) -> Any:
    return None if tensor is None else tensor.numpy(force=True)


def occurrences(sought: torch.Tensor, among: torch.Tensor, dim: int) -> torch.Tensor:
    """How often each element of `sought` occurs in its own row of `among`."""
    sought, among = (
        (
            each.nan_to_num(torch.finfo(each.dtype).max, torch.inf, -torch.inf)
            if each.is_floating_point()
            else each.long()
        )
        .movedim(dim, -1)
        .contiguous()
        for each in (sought, among)
    )
    ordered = among.sort().values
    counts = torch.searchsorted(ordered, sought, right=True) - torch.searchsorted(ordered, sought)
    return counts.movedim(-1, dim)


def _ties_along_an_axis(call: Call, picker: Picker) -> Tensors:
    """Any index of an equal value will do, unless a stable order was asked for."""
    dim = call.arg("dim")
    if call.name not in TIES_ALONG_AN_AXIS or call.arg("stable") or dim is None:
        return {}
    source, place = call.args["self"], len(call.results) - 1
    if not source.dim() or not call.results[place].numel():
        return {}

    def by_row(tensor: torch.Tensor | None) -> Any:
        if tensor is None:
            return None
        return _array((tensor if tensor.dim() == source.dim() else tensor.unsqueeze(dim)).movedim(dim, -1))

    rows, indices, named = by_row(source), by_row(call.results[place]), by_row(call.actual[place])
    shown = by_row(call.actual[0]) if place else None
    if call.name in ORDERS:
        indices = _order(picker, rows, indices, named, shown, call.arg("sorted") is not False)
    elif call.name.startswith("cum"):
        indices = _running(picker, rows, indices, named)
    else:
        allowed = choices.same(rows, take(rows, indices))
        if call.name == "mode":  # any of the values that occur most often
            counts = by_row(occurrences(source, source, dim))
            allowed |= counts == take(counts, indices)
            if shown is not None and (allowed & (rows == shown)).any(-1).all():
                allowed &= rows == shown
                indices = allowed.argmax(-1)[..., None]
        indices = choices.one_index(
            picker, indices[..., 0], allowed, None if named is None else named[..., 0]
        )
        indices = indices[..., None]
    found = {0: take(rows, indices), place: indices}
    return {
        at: from_numpy(each).movedim(-1, dim).reshape(call.results[at].shape) for at, each in found.items()
    }


def _order(picker: Picker, rows: Any, indices: Any, named: Any, shown: Any, ordered: bool) -> np.ndarray:
    if named is None:
        indices = choices.among_equals(picker, rows, indices)
        return indices if ordered else choices.any_order(picker, rows, indices, shown)
    got, wanted = (take(rows, each) if ordered else np.sort(take(rows, each)) for each in (named, indices))
    right = choices.same(got, wanted)
    if not ordered:
        right = np.asarray(right.all(-1, keepdims=True))
    return np.asarray(np.where(choices.selects(rows, named) & right, named, indices))


def _running(picker: Picker, rows: Any, indices: Any, named: Any) -> np.ndarray:
    """A running extreme may be any of the equal values so far."""
    values, places = take(rows, indices), np.arange(rows.shape[-1])
    if named is not None:
        return np.where(
            (named >= 0) & (named <= places) & choices.same(take(rows, named), values), named, indices
        )
    changes = ~choices.same(values, np.roll(values, 1, -1))
    first = np.maximum.accumulate(np.where(changes, places, 0), -1)
    if (first == indices).all():
        return np.asarray(indices)
    picker.random()  # those between the first and the last are not tried
    return choices.one_of(picker, first, [indices], None)


def _ties_in_a_window(call: Call, picker: Picker) -> Tensors:
    """A pooling index may point at any of the equal maxima in its own window."""
    if "max_pool" not in call.name or len(call.results) != 2 or not call.used[1]:
        return {}
    source, (_, indices), named = call.args["self"], call.results, call.actual[1]
    if not indices.numel():
        return {}
    rank = int(call.name.partition("max_pool")[2][0])
    plane = source.flatten(-rank)

    def pooled(values: torch.Tensor, place: int = 0) -> torch.Tensor:
        args = {**call.args, "self": values.double().reshape(source.shape).contiguous()}
        for key in signature(call.node).writes:
            args[key] = torch.empty_like(args[key], dtype=torch.int64 if key == "indices" else torch.float64)
        result: torch.Tensor = signature(call.node).overload(**args)[place]
        return result

    if named is None:
        order = np.lexsort((Picker().ranks(plane.shape), _array(plane)))
        first, last = (
            pooled(from_numpy(each).argsort(), 1) for each in (order, _array(plane.argsort(stable=True)))
        )
        if torch.equal(first, last):
            return {}
        keys = picker.ranks(plane.shape)
        return {1: pooled(from_numpy(np.lexsort((-keys, _array(plane)))).argsort(), 1)}
    allowed = (named >= 0) & (named < plane.shape[-1])
    named = named * allowed
    got, wanted = (_array(plane.gather(-1, each.flatten(-rank))) for each in (named, indices))
    allowed &= from_numpy(choices.same(got, wanted)).reshape(named.shape)
    extents = source.shape[-rank:]
    steps = np.broadcast_to(call.arg("dilation") or 1, rank).tolist()
    places, named_places = (
        map(from_numpy, np.unravel_index(each, extents))
        for each in (np.arange(plane.shape[-1]), _array(named))
    )
    for along, at, step in zip(places, named_places, steps, strict=True):
        low, high = -pooled(-along.expand_as(plane)), pooled(along.expand_as(plane))
        allowed &= (at >= low) & (at <= high) & ((at - low) % step == 0)
    return {1: torch.where(allowed, named, indices)}


def _writes(call: Call) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The flat place in the result of each value that the call writes, and those values."""
    args, result = call.args, call.results[0]
    places = torch.arange(result.numel()).reshape(result.shape)
    if call.name == "scatter" and "src" in args:
        index = torch.atleast_1d(args["index"])
        values = torch.atleast_1d(args["src"])[tuple(map(slice, index.shape))]
        return torch.atleast_1d(places).gather(args["dim"], index), values
    if call.name == "index_copy":
        targets = places.index_select(args["dim"], args["index"])
        return targets, args["source"].reshape(targets.shape)
    if call.name in ("index_put", "_index_put_impl", "_unsafe_index_put"):
        targets, values = torch.ops.aten.index(places, args["indices"]), args["values"]
        return targets, values.reshape(values.shape[max(values.dim() - targets.dim(), 0) :])
    if call.name == "put":
        return places.take(args["index"].flatten()), args["source"].flatten()
    if call.name.startswith("max_unpool"):
        first = -int(call.name[-2])
        return places.flatten(first).gather(-1, args["indices"].flatten(first)), args["self"].flatten(first)
    return None


_WRITERS = frozenset(
    {"scatter", "index_copy", "index_put", "_index_put_impl", "_unsafe_index_put", "put"}
    | {"max_unpool2d", "max_unpool3d"}
)


def _repeated_targets(call: Call, picker: Picker) -> Tensors:
    """Of several writes to one element, any may be the last."""
    if call.name not in _WRITERS or call.arg("accumulate") or call.arg("reduce"):
        return {}
    if not all(each.numel() for each in (call.results[0], call.args.get("index", call.results[0]))):
        return {}
    if (writes := _writes(call)) is None:
        return {}
    result, targets, values, actual = map(_array, (call.results[0], *writes, call.actual[0]))
    return {0: from_numpy(choices.one_write(picker, result, targets, values, actual))}


def _factors(call: Call, picker: Picker) -> Tensors:
    """Any factors will do that multiply out to the matrix."""
    found = FACTORISATIONS.get(call.name)
    if found is None:
        return {}
    key, matrix = next(item for item in call.args.items() if isinstance(item[1], torch.Tensor))
    free = [place for place in range(len(call.results)) if place not in found.unique]
    if not matrix.numel() or not any(call.used[place] and call.results[place].numel() for place in free):
        return {}
    factors = [
        result if actual is None else actual.to(result.dtype)
        for result, actual in zip(call.results, call.actual, strict=True)
    ]
    filled = [place for place in free if call.results[place].numel()]
    shown = [place for place in filled if call.actual[place] is not None]
    hidden = [place for place in filled if place not in shown]
    needed = any(call.used[place] or call.results[place].requires_grad for place in hidden)
    if hidden and (needed or shown[0] not in found.alone):
        # A stable method gives the factors of a matrix nearby, which matters where values are nearly equal.
        random = picker.random()
        size = matrix.abs().amax((-2, -1), keepdim=True).nan_to_num(0, 0).clamp(min=1e-150)
        error = torch.from_numpy(random.uniform(-1, 1, matrix.shape)) * size * 4 * call.roundoff
        return dict(enumerate(found.varied(call.again(**{key: matrix + error}), random)))
    error = found.error(call.args, factors, shown[0] if hidden else None)
    sure, most = rooms(matrix, call.roundoff)
    holds = error <= most
    picker.tolerated |= bool((holds & (error > sure)).any())
    return {
        place: torch.where(by_matrix(holds, factors[place]), factors[place], call.results[place])
        for place in shown
    }


RULES: Sequence[Callable[[Call, Picker], Tensors]] = (
    _ties_along_an_axis,
    _ties_in_a_window,
    _repeated_targets,
    _factors,
    limits,
    unread_products,
)
