"""Makes a Program of a choice of extents, values, layouts and ways to call the kernel."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..._dialects.aten.arrays import dtype_name, to_numpy
from ..._errors import UsageError, first_line
from ..._program import GRADIENT, Layout, Node, Program, Recipe, Ref, Tensor, giant
from .claim import Claim
from .example import Args, Observer, Slot, on_cpu, sizes_of, tensors_of
from .kinds import FORWARD_CLASSES, UNUSED, USUAL, Floats

_GIANT = (1 << 31) + (1 << 26)  # elements of the largest tensor: well past what 32 bits can address
_MOST_CALLS = 1500  # that a reference with a Python loop may make
_INCOMING = Floats(Recipe())


class Aspect(enum.Enum):
    """What a choice can set. The comment says by what each is keyed."""

    EXAMPLE = enum.auto()  # nothing: the arguments are these, and none is drawn
    EXTENT = enum.auto()  # a dimension's place
    BROADCAST = enum.auto()  # a dimension's place: whether its optional slots stay 1
    GIANT = enum.auto()  # nothing: the place of the dimension that is repeated past 2^31 elements
    DTYPE = enum.auto()  # nothing
    VALUES = enum.auto()  # a tensor's name, or "" for all
    LAYOUT = enum.auto()  # a tensor's name
    SCALAR = enum.auto()  # its name
    SOURCES = enum.auto()  # nothing: the tensors whose gradients are asked for
    SEEDED = enum.auto()  # nothing: the place of the only result that gets an incoming gradient
    OPTION = enum.auto()  # an option of the harness


Feature = tuple[Aspect, Any]
Choice = Mapping[Feature, Any]


def incoming_name(place: int) -> str:
    return f"gradient of result {place}"


class CaseMaker:
    def __init__(self, claim: Claim, op: str) -> None:
        self.claim, self._op = claim, op
        self.sources = tuple(
            name for name, each in tensors_of(claim.example.args).items() if each.requires_grad
        )
        self.incoming: dict[int, int] = {}  # the rank of each result that has a gradient, by its place
        if self.sources:
            self._learn_gradients()
        self._work, self._exponents, self._looped = self._learn_work()

    def extents(self, choice: Choice) -> list[int]:
        """The extent of each dimension."""
        dimensions = self.claim.dimensions
        found = {
            each.lead: choice.get((Aspect.EXTENT, at), each.extent) for at, each in enumerate(dimensions)
        }
        for each in dimensions:
            if each.divides:
                found[each.divides] += -found[each.divides] % found[each.lead]
        return list(found.values())

    def work(self, choice: Choice) -> float:
        """About how many elements the reference reads and makes. Infinite if it makes too many calls."""
        small = sizes_of(self.claim.small)
        pairs = zip(self.extents(choice), self.claim.dimensions, strict=True)
        ratios = np.array([extent / small[each.lead] for extent, each in pairs])
        calls = len(self._work) * np.prod(ratios[self._looped])
        if calls > max(_MOST_CALLS, len(self._work)):
            return math.inf
        return float(self._work @ np.exp(self._exponents @ np.log(ratios))) + 1000 * float(calls)

    def program(self, choice: Choice, seed: int) -> Program | None:
        """None if the reference refuses the choice. It may still refuse the Program."""
        args = self._arguments(choice, seed)
        forward = any(chosen in FORWARD_CLASSES for chosen in _keyed(choice, Aspect.VALUES).values())
        sources = () if forward else choice.get((Aspect.SOURCES, None), self.sources)
        try:
            values = on_cpu(args, sources)
            if not self.claim.example.accepts(values):
                return None
            with torch.set_grad_enabled(bool(sources)):
                results = self.claim.example.reference(values)
        except Exception:
            return None
        inputs = {
            name: replace(each, requires_grad=name in sources) for name, each in tensors_of(args).items()
        }
        outputs = tuple(f"result {place}" for place in range(len(results)))
        call = Node(self._op, {name: Ref(name) if name in inputs else args[name] for name in args}, outputs)
        program = Program("aten", inputs, (call,), outputs, options=_keyed(choice, Aspect.OPTION))
        only = choice.get((Aspect.SEEDED, None))
        seeded = {at: each for at, each in enumerate(results) if each.requires_grad and only in (None, at)}
        if sources and seeded:
            program = _differentiated(program, sources, seeded, choice, seed)
        place = choice.get((Aspect.GIANT, None))
        return program if place is None else self._giant(program, args, place)

    def _arguments(self, choice: Choice, seed: int) -> Args:
        claim, classes = self.claim, _keyed(choice, Aspect.VALUES)
        if given := choice.get((Aspect.EXAMPLE, None)):
            return dict(given)
        classes = {name: classes.get(name, classes.get("", USUAL)) for name in claim.kinds}
        args = dict(
            claim.drawn(self._sizes(choice), choice.get((Aspect.DTYPE, None), claim.dtype), classes, seed)
        )
        for name, layout in _keyed(choice, Aspect.LAYOUT).items():
            args |= {name: replace(args[name], layout=layout)} if name in args else {}
        args |= _keyed(choice, Aspect.SCALAR)
        unused = [name for name in classes if classes[name] == UNUSED and UNUSED in claim.kinds[name].classes]
        return self._spoilt_where_unused(args, unused) if unused else args

    def _spoilt_where_unused(self, args: Args, names: Sequence[str]) -> Args:
        """With NaN in the elements that no result depends on, as in the free part of a cache."""
        values = on_cpu(args, names)
        try:
            with torch.enable_grad():
                results = self.claim.example.reference(
                    values | {name: values[name].clone() for name in names}
                )
                total = sum(each.float().sin().sum() for each in results if each.requires_grad)
            slopes = torch.autograd.grad(torch.as_tensor(total), [values[name] for name in names])
        except Exception:  # it has no gradient
            return args
        spoilt = (
            values[name].detach().masked_fill(each == 0, math.nan)
            for name, each in zip(names, slopes, strict=True)
        )
        return {
            **args,
            **{
                name: replace(args[name], data=to_numpy(each.contiguous()))
                for name, each in zip(names, spoilt, strict=True)
            },
        }

    def _sizes(self, choice: Choice) -> dict[Slot, int]:
        sizes: dict[Slot, int] = {}
        for place, (each, extent) in enumerate(zip(self.claim.dimensions, self.extents(choice), strict=True)):
            sizes |= each.sizes(extent, choice.get((Aspect.BROADCAST, place), each.extent > 1))
        return sizes

    def _giant(self, tile: Program, args: Args, place: int) -> Program | None:
        """The tile repeated along one dimension, which has the extent `giant.PERIOD` there."""
        dimension = self.claim.dimensions[place]
        rows = [each.size // giant.PERIOD for each in tile.inputs.values() if giant.PERIOD in each.shape]
        if not rows or self.claim.counts or any(name not in tile.inputs for name, _ in dimension.slots):
            return None
        if (whole := giant.repeating(tile, -(-_GIANT // max(rows)))) is None:
            return None
        empty = {
            name: torch.empty(each.shape, dtype=getattr(torch, each.dtype), device="meta")
            for name, each in whole.inputs.items()
        }
        try:
            return whole if self.claim.example.accepts({**args, **empty}) else None
        except Exception:  # it reads their values, and has accepted the tile's
            return whole

    def _learn_gradients(self) -> None:
        values = on_cpu(self.claim.small, self.sources)
        try:
            with torch.enable_grad():
                results = self.claim.example.reference(values)
            seeded = {place: each for place, each in enumerate(results) if each.requires_grad}
            outputs, inputs = list(seeded.values()), [values[name] for name in self.sources]
            found = torch.autograd.grad(
                outputs, inputs, list(map(torch.ones_like, outputs)), allow_unused=True
            )
        except Exception as error:
            raise UsageError(
                f"An input requires a gradient, but the reference has none: {first_line(error).rstrip('.')}."
            ) from error
        self.sources = tuple(name for name, each in zip(self.sources, found, strict=True) if each is not None)
        self.incoming = {place: each.dim() for place, each in seeded.items()}

    def _learn_work(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The size of each tensor on the way, its power in each dimension, and the looped dimensions."""
        claim, small = self.claim, sizes_of(self.claim.small)

        def elements(args: Args, observer: Observer) -> np.ndarray:
            return np.fmax([*(each.size for each in tensors_of(args).values()), *observer.sizes], 1)

        work = elements(claim.small, claim.observer)
        exponents, looped = np.ones((len(work), len(claim.dimensions))), np.zeros(len(claim.dimensions), bool)
        for place, each in enumerate(claim.dimensions):
            for factor in (3, 2, 0.5):
                args = claim.at(claim.small, each.sizes(max(int(small[each.lead] * factor), 1)))
                if claim.example.results(args, observer := Observer()) is not None:
                    other = elements(args, observer)
                    if len(other) == len(work):
                        exponents[:, place] = np.clip(np.log(other / work) / math.log(factor), 0, 3)
                    looped[place] = abs(math.log(len(other) / len(work))) > 0.4
                    break
        return work, exponents, looped


def _keyed(choice: Choice, aspect: Aspect) -> dict[Any, Any]:
    return {key: value for (each, key), value in choice.items() if each is aspect}


def _differentiated(
    forward: Program, sources: Sequence[str], results: Mapping[int, torch.Tensor], choice: Choice, seed: int
) -> Program:
    incoming = {}
    for place, result in results.items():
        name, tensor = incoming_name(place), Tensor(tuple(result.shape), dtype_name(result.dtype))
        layout = choice.get((Aspect.LAYOUT, name), Layout())
        values = _INCOMING.draw(tensor, {}, choice.get((Aspect.VALUES, name), USUAL), 64 * seed + 63 - place)
        incoming[name] = replace(
            tensor, data=values, layout=layout if layout.fits(result.dim()) else Layout()
        )
    args = {
        "outputs": [forward.outputs[place] for place in results],
        "inputs": sources,
        "grad_outputs": incoming,
    }
    gradients = tuple(f"gradient of {name}" for name in sources)
    node = Node(GRADIENT, {key: tuple(map(Ref, names)) for key, names in args.items()}, gradients)
    return replace(
        forward,
        inputs={**forward.inputs, **incoming},
        nodes=(*forward.nodes, node),
        outputs=(*forward.outputs, *gradients),
    )
