"""Which calls a kernel must get right, as learnt from its example, its reference and its `accepts`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..._dialects import Evaluation, Trait, aten
from ..._errors import InvalidProgram
from ..._program import Program, Ref, Tensor, dtypes
from ..._program.edits import AXIS_NUMBERS
from .dimensions import DimensionSearch, names_a_size
from .example import Args, Example, Observer, Slot, is_finite, resized, sizes_of, tensors_of
from .kinds import USUAL, Floats, Integers, offsets_kind

_FLOATS = ("float32", "float16", "bfloat16")  # few kernels mean to keep the digits of float64
_SMALL = 1 << 15  # elements of an example on which the reference is tried as it is
_WORDS = (("mean", "sum", "none"), ("none", "tanh"), ("relu", "gelu", "silu"))


class Claim:
    """Raises UsageError if the reference refuses the example."""

    def __init__(self, example: Example) -> None:
        self.example, args = example, example.args
        self._tensors, self.sizes = tensors_of(args), sizes_of(args)
        self.kinds: dict[str, Floats | Integers] = {}
        for name, tensor in self._tensors.items():
            others = {
                slot: size for slot, size in self.sizes.items() if slot[0] in self._tensors.keys() - {name}
            }
            if kind := offsets_kind(tensor, others):
                self.kinds[name] = kind
        self.small = self._small_copy()
        self.observer = Observer()
        self.unread = example.unread(self.small, self.observer)
        self.scalars = {name: self._other_values(name) for name in args if name not in self._tensors}
        sized = [name for name, others in self.scalars.items() if not others or names_a_size(name)]
        search = DimensionSearch(
            args, sizes_of(self.small), self._is_valid, example.weights, {*self.unread, *sized}
        )
        self.dimensions = search.dimensions(
            [size for size, views in self.observer.halved.items() if views > 1]
        )
        tied = {name for each in self.dimensions for name, _ in each.slots}
        # The integers that repeat a tensor's number of elements, with that tensor.
        self.counts = {
            name: other
            for name in sized
            for other, tensor in self._tensors.items()
            if name not in tied and type(args[name]) is int and args[name] == tensor.size > 1
        }
        self.scalars = {
            name: each for name, each in self.scalars.items() if name not in {*tied, *self.counts}
        }
        self._learn_kinds()
        floats = [tensor.dtype for tensor in self._tensors.values() if dtypes.is_float(tensor.dtype)]
        self.dtype = floats[0] if floats else ""  # the tensors of this type change theirs together
        varies = self.dtype in (*_FLOATS, "float64") and not example.has_state
        self.dtypes = [each for each in _FLOATS if each != self.dtype and varies]
        results = example.results(self.small)
        results = results and results[: len(results) - len(self._tensors)]
        self._is_finite, self._is_filled = is_finite(results), any(each.numel() for each in results or ())

    def drawn(self, sizes: Mapping[Slot, int], dtype: str, classes: Mapping[str, str], seed: int) -> Args:
        """Arguments of these sizes, with new values. `classes` names unusual ones for some tensors."""
        sizes, args = {**self.sizes, **sizes}, dict(self.example.args)
        args |= resized(
            {name: args[name] for name in args if name not in self._tensors}, self._numbers(sizes)
        )
        for place, (name, tensor) in enumerate(self._tensors.items()):
            shape = tuple(sizes[name, axis] for axis in range(len(tensor.shape)))
            tensor = replace(tensor, shape=shape, dtype=dtype if tensor.dtype == self.dtype else tensor.dtype)
            values = self.kinds[name].draw(tensor, sizes, classes.get(name, USUAL), 64 * seed + place)
            args[name] = replace(tensor, data=values)
        return args | {name: args[other].size for name, other in self.counts.items()}

    def roles(self) -> tuple[set[str], set[str]]:
        """The tensors that hold places, and the others that steer the call and are not computed on."""
        integers = {name: kind for name, kind in self.kinds.items() if isinstance(kind, Integers)}
        indices = {name for name, kind in integers.items() if kind.is_index}
        return indices, {name for name, kind in integers.items() if not kind.is_data} - indices

    def require_claimed(self, program: Program) -> None:
        """Raise InvalidProgram unless the kernel must handle this call. Shrinking proposes many others."""
        call, own = program.nodes[0], self.example.args
        args = {
            key: program.inputs.get(arg.name) if isinstance(arg, Ref) else arg
            for key, arg in call.args.items()
        }
        if args.keys() != own.keys() or any(type(args[name]) is not type(own[name]) for name in own):
            raise InvalidProgram("its arguments are not like the example's")
        sizes, tensors = sizes_of(args), tensors_of(args)
        if sizes.keys() != self.sizes.keys() or not self._are_tied(args, sizes):
            raise InvalidProgram("its extents do not belong together as the example's do")
        main = {tensor.dtype for name, tensor in tensors.items() if self._tensors[name].dtype == self.dtype}
        kept = all(each.dtype in (self.dtype, tensors[name].dtype) for name, each in self._tensors.items())
        if len(main) > 1 or not main <= {self.dtype, *self.dtypes} or not kept:
            raise InvalidProgram("its dtypes are not like the example's")
        if not all(_is_like(args[name], own[name], name, others) for name, others in self.scalars.items()):
            raise InvalidProgram("a scalar is not like the example's")
        for name, tensor in tensors.items():
            if tensor.data is not self._tensors[name].data and not self.kinds[name].holds(tensor, sizes):
                raise InvalidProgram(f"{name} holds another kind of values than in the example")
        if not self.example.is_accepted(args):
            raise InvalidProgram("`accepts` refuses it")

    def require_defined(self, program: Program, expected: Evaluation) -> None:
        """Raise InvalidProgram if right kernels may differ on the result, as in NaN and infinity."""
        if any(each.layout.broadcast for name, each in program.inputs.items() if name in expected.values):
            raise InvalidProgram("it writes to a tensor that is expanded")
        if self._is_filled and not any(expected.values[name].data.size for name in expected.values):
            raise InvalidProgram("the reference has only empty results for these extents")
        with np.errstate(all="ignore"):
            rounded = (dtypes.convert(value.data, value.dtype) for value in expected.values.values())
            lost = _not_finite(list(rounded))
            given = _not_finite([tensor.values for tensor in program.inputs.values()])
        if not lost or (not self._is_finite and (given or not np.isnan(lost).any())):
            return
        assert expected.inlined
        traits = [aten.traits(node) for node in expected.inlined.nodes]
        if any(isinstance(kind, Integers) or kind.projections for kind in self.kinds.values()):
            agreed = False  # a kernel may skip what a mask or a gate hides, or multiply it by 0
        elif np.isnan(given).any():
            agreed = not any(Trait.MATRIX in each for each in traits)
        elif math.inf in given:
            agreed = all(each & (Trait.POINTWISE | Trait.EXACT) for each in traits)
        else:
            agreed = bool(given) and not any(each & (Trait.SUMS | Trait.MATRIX) for each in traits)
        if not agreed or len(program.nodes) > 1 or np.isnan(lost).any() > np.isnan(given).any():
            raise InvalidProgram("the reference has no finite result for these values")

    def _numbers(self, sizes: Mapping[Slot, int]) -> dict[Slot, int]:
        return {slot: size for slot, size in sizes.items() if slot[0] not in self._tensors}

    def _are_tied(self, args: Args, sizes: Mapping[Slot, int]) -> bool:
        wanted = {slot: size for slot, size in self.sizes.items() if slot[0] in self._tensors}
        for each in self.dimensions:
            extent = sizes[each.lead]
            if extent < 1 or (each.even and extent % 2) or (each.divides and sizes[each.divides] % extent):
                return False
            wanted |= each.sizes(extent, all(sizes[slot] == 1 for slot in each.optional))
        counted = all(args[name] == args[other].size for name, other in self.counts.items())
        return counted and wanted.items() <= sizes.items()

    def at(self, args: Args, sizes: Mapping[Slot, int]) -> Args:
        """The arguments at other sizes, with integers that are likely to be in range."""
        changed, before = resized(args, sizes), sizes_of(args)
        now, shrunk = sizes_of(changed), any(size < before[slot] for slot, size in sizes.items())
        for name, tensor in tensors_of(changed).items():
            if isinstance(kind := self.kinds.get(name), Integers) and kind.is_offsets:
                changed[name] = replace(tensor, data=kind.draw(tensor, now, USUAL, 0))
            elif shrunk and tensor.dtype in ("int32", "int64"):
                changed[name] = replace(tensor, data=np.asarray(np.clip(tensor.values, 0, 1)))
        return changed

    def _is_valid(self, sizes: Mapping[Slot, int]) -> bool:
        return self.example.results(self.at(self.small, sizes)) is not None

    def _small_copy(self) -> Args:
        """The example with its extents divided alike, so that the reference can be tried often."""
        args, weights = self.example.args, self.example.weights
        fixed = {size for (name, _), size in self.sizes.items() if name in weights}
        free = {size for (name, _), size in self.sizes.items() if name in self._tensors} - fixed
        factor = 1 << max(max(free, default=1).bit_length() - 5, 0)
        while factor > 1 and sum(tensor.size for tensor in self._tensors.values()) > _SMALL:
            for least in (4, 16):
                sizes = {
                    slot: max(size // factor, min(size, least))
                    for slot, size in self.sizes.items()
                    if size in free and (slot[0] in self._tensors or size > least)
                }
                if self.example.results(small := self.at(args, sizes)) is not None:
                    return small
            factor //= 2
        return args

    def _other_values(self, name: str) -> list[Any]:
        """Other values of a scalar that the reference accepts. None if they make no difference to it."""
        value, before = self.small[name], self.example.results(self.small) or []
        rank = max(len(tensor.shape) for tensor in self._tensors.values())
        tried = {
            other: self.example.results({**self.small, name: other})
            for other in _candidates(name, self.example.args[name], rank)
            if other != value
        }
        alike = {other: got for other, got in tried.items() if got is not None and len(got) == len(before)}
        matters = len(alike) < len(tried) or not all(_same(before, got) for got in alike.values())
        return list(alike) if matters and not _is_sentinel(name) else []

    def _learn_kinds(self) -> None:
        inputs = {name: each for name, each in self._tensors.items() if name not in self.example.weights}
        signed = any(dtypes.is_float(each.dtype) and (each.values.real < 0).any() for each in inputs.values())
        for name, tensor in self._tensors.items():
            if not dtypes.is_float(tensor.dtype):
                self.kinds[name] = self.kinds.get(name) or self._integer_kind(name, tensor)
            elif name in self.unread:
                self.kinds[name] = replace(Floats.of(name, tensor, False, True), tiled=tensor.values)
            else:
                self.kinds[name] = Floats.of(name, tensor, signed and name in inputs, len(inputs) == 1)
        sizes = sizes_of(self.small)
        for name, tensor in (
            tensors_of(self.small).items() if is_finite(self.example.results(self.small)) else ()
        ):
            if isinstance(kind := self.kinds[name], Floats):
                options = (kind, replace(kind, projections=(*kind.projections, np.abs)))
                draws = (replace(tensor, data=each.draw(tensor, sizes, USUAL, 0)) for each in options)
                valid = [is_finite(self.example.results({**self.small, name: each})) for each in draws]
                tiled = replace(kind, tiled=self._tensors[name].values)
                self.kinds[name] = options[valid.index(True)] if any(valid) else tiled

    def _integer_kind(self, name: str, tensor: Tensor) -> Integers:
        values = np.atleast_1d(tensor.values).astype(np.int64)
        if tensor.dtype == "bool" or not values.size:
            return Integers(0, 1)
        negative = np.unique(values[values < 0]).tolist()
        named = [each for key, each in self.example.args.items() if _is_sentinel(key) and type(each) is int]
        sentinels = tuple({*(negative if len(negative) == 1 and values.max() >= 0 else ()), *named})
        inside = values[~np.isin(values, sentinels)] if not np.isin(values, sentinels).all() else np.zeros(1)
        low, high = int(inside.min()), int(inside.max())
        is_sorted = values.shape[-1] > 4 and low < high and bool((np.diff(values) >= 0).all())
        kind = Integers(low, high, is_sorted=is_sorted, sentinels=sentinels)
        if tensor.dtype not in ("int32", "int64"):
            return Integers(int(values.min()), int(values.max()))
        if limit := self._indexed(name):
            is_unique = self.observer.allocates and len(np.unique(inside)) == inside.size > 1
            return replace(kind, low=0, limits=limit, is_index=True, grows=True, is_unique=is_unique)
        own = [
            slot
            for each in self.dimensions
            if any(key == name for key, _ in each.slots)
            for slot in each.slots
        ]
        limits = tuple(slot for slot, size in self.sizes.items() if size >= max(high, 2) and slot not in own)
        if (len(self._tensors) == 1 and not self.scalars) or len(negative) > 1:
            return Integers(int(values.min()), int(values.max()), is_data=True)
        is_length = "len" in name.lower() or any(self.sizes[slot] == high for slot in limits)
        fixed = tuple(slot for slot in limits if slot[0] in self._tensors or not self.scalars.get(slot[0]))
        if fixed != limits:  # a scalar may be the number of bins
            self.scalars |= {slot[0]: [] for slot in limits if slot not in fixed}
        return replace(
            kind, limits=limits, grows=is_length and bool(limits), low=min(low, 1) if is_length else low
        )

    def _indexed(self, name: str) -> tuple[Slot, ...]:
        """The sizes that the reference needs a tensor's values to stay below."""
        sizes = sizes_of(self.small)

        def shapes(value: int, grown: Mapping[Slot, int]) -> object:
            args = dict(self.at(self.small, grown))
            args[name] = replace(
                args[name], data=dtypes.convert(np.full(args[name].shape, value), args[name].dtype)
            )
            return (results := self.example.results(args)) and [each.shape for each in results]

        usual = shapes(0, {})
        refused = (size for size in sorted(set(sizes.values())) if size > 0 and shapes(size, {}) != usual)
        if not usual or (limit := next(refused, None)) is None or shapes(limit - 1, {}) != usual:
            return ()
        for each in self.dimensions:
            grown = each.sizes(3 * limit)
            if sizes[each.lead] == limit and shapes(limit, grown) == shapes(0, grown) is not None:
                return (each.lead,)
        moving = {slot for each in self.dimensions for slot in each.slots}
        equal = [slot for slot, size in sizes.items() if size == limit]
        self.scalars |= {slot[0]: [] for slot in equal if slot[0] in self.scalars}
        return tuple([slot for slot in equal if slot not in moving] or equal)


def _is_sentinel(name: str) -> bool:
    return name.lower().startswith(("ignore", "padding_idx"))


def _candidates(name: str, value: Any, rank: int) -> Iterator[Any]:
    if isinstance(value, bool):
        yield not value
    elif isinstance(value, str):
        yield from (word for words in _WORDS if value in words for word in words)
    elif isinstance(value, float):
        sign = math.copysign(1, value)
        above = (2.5 * sign, 3 * value) if math.isfinite(value) else ()
        yield from dict.fromkeys((0.3 * sign, *above, value / 8, 1e-3 * sign, sign, 0.0))
    elif isinstance(value, int) and name in AXIS_NUMBERS:
        yield from range(-rank, rank)
    elif isinstance(value, int):
        yield from (
            other for other in dict.fromkeys((value + 1, 1, 2, value - 1, 2 * value + 1)) if other > 0
        )
    else:
        yield from dict.fromkeys([tuple(item + 1 for item in value), (*value[:-1], value[-1] + 1)])


def _is_like(value: Any, own: Any, name: str, others: Sequence[Any]) -> bool:
    """Whether a scalar is the example's, or else may vary and has kept its sign."""
    if value == own or value in others or (value != value and own != own):
        return True
    if not others or type(value) not in (int, float):
        return False
    return name in AXIS_NUMBERS or (value < 0 if own < 0 else value > 0)


def _same(left: Sequence[torch.Tensor], right: Sequence[torch.Tensor]) -> bool:
    def raw(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.contiguous().reshape(-1).view(torch.uint8)

    return all(a.shape == b.shape and torch.equal(raw(a), raw(b)) for a, b in zip(left, right, strict=True))


def _not_finite(arrays: Sequence[np.ndarray]) -> list[float]:
    """Which of NaN, ∞ and −∞ these hold."""
    floats = (dtypes.widen(each).real for each in arrays if dtypes.is_float(dtypes.name_of(each.dtype)))
    return [float(value) for each in floats for value in np.unique(each[~np.isfinite(each)])]
