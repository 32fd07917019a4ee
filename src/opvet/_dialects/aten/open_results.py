"""The results that PyTorch's documentation leaves open, and those that depend on them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..._errors import InvalidProgram, NoReference
from ..._program import GRADIENT, Node, Program, dtypes
from ..._program.graph import refs_in
from ..._program.operators import Tag
from ..choices import Picker
from ..contract import Evaluation, Trait
from ..openness import Arrays, Open
from ..precision import Precision
from ..trials import try_choices
from . import registry
from .arrays import flatten, from_numpy, is_float
from .calls import AtenCall, occurrences
from .infinities import indeterminate_forms, limits
from .kernels import each_tensor
from .reference import Reference
from .schema import REQUIRES_GRAD, signature, written

Picked = dict[tuple[Node, int], torch.Tensor]
"""The elements that a pick changed, by the node and the place of its result."""


def open_elements(program: Program, actual: Arrays, precision: Precision) -> Open:
    """See `Dialect.open_elements`."""
    plain = _Scrambling(program, actual, 0)
    expected = plain.evaluation()
    picked: Picked = {}

    def run(picker: Picker) -> Evaluation | None:
        try:
            return _Choosing(program, actual, picker, picked).evaluation()
        except (InvalidProgram, NoReference):
            return None

    def dependents() -> Arrays:
        return _changes(program, actual, expected, picked)

    traits = [registry.traits(node) for node in program.nodes]
    found = try_choices(expected, actual, run, dependents, traits, precision, program.elements)
    return found.with_unknown(_changes(program, actual, expected, None)) if plain.changed else found


def _changes(program: Program, actual: Arrays, expected: Evaluation, picked: Picked | None) -> Arrays:
    """Run the reference again with other values in the open places, and see what changes."""
    found: dict[str, np.ndarray] = {}
    for direction in (1, -1):
        try:
            values = _Scrambling(program, actual, direction, picked).evaluation().values
        except (InvalidProgram, NoReference):
            values = {}
        for name, value in expected.values.items():
            moved = np.ones(value.data.shape, bool)
            if name in values and values[name].data.shape == moved.shape:
                moved = _moved(value.data, values[name].data, value.dtype)
            found[name] = moved | found.get(name, False)
    return found


def _moved(base: np.ndarray, other: np.ndarray, dtype: str) -> np.ndarray:
    if not dtypes.is_float(dtype):
        return np.asarray(base != other)
    # The nudge that finds kinks is far below float32's resolution, but can tip a rounding.
    step = max(4 * dtypes.float_format(dtype).roundoff, 1e-9)
    return np.asarray(~np.isclose(other, base, rtol=step, atol=1e-100, equal_nan=True))


def _shown_as(program: Program) -> dict[tuple[Node, int], list[str]]:
    """The names under which each result is seen at the end, unless a later node writes to it."""
    memory: dict[str, str] = {}  # for a view, the value that it is a view of
    found: dict[tuple[Node, int], list[str]] = {}
    for node in program.nodes:
        targets = [ref.name for key in written(node) for ref in refs_in(node.args.get(key))]
        changed = {memory.get(name, name) for name in targets}
        if changed:
            found = {
                key: names for key, names in found.items() if memory.get(names[0], names[0]) not in changed
            }
        views = node.op == REQUIRES_GRAD or (
            node.op != GRADIENT and (signature(node).views or signature(node).reshapes)
        )
        for place, name in enumerate(node.outputs):
            sources = node.reads[:1] if views else targets[place : place + 1]
            if name and sources:
                memory[name] = memory.get(sources[0], sources[0])
            found[node, place] = [name, *sources] if name else list(sources) or [""]
    return found


class _Watching(Reference):
    """A run of the reference that hands each call to `watch`, together with the backend's results."""

    def __init__(self, program: Program, actual: Arrays) -> None:
        super().__init__(program)
        self._actual = actual
        self._shown_as = _shown_as(program)
        floats = (tensor.dtype for tensor in program.inputs.values() if dtypes.is_float(tensor.dtype))
        self._roundoff = max((dtypes.float_format(dtype).roundoff for dtype in floats), default=2.0**-24)

    def kernel(self, node: Node, args: dict[str, Any]) -> Any:
        before = {
            key: each_tensor(lambda tensor: tensor.detach().clone(), value) for key, value in args.items()
        }
        if self.backward and not registry.operator(node).settled_at_kink:
            args.update({key: each_tensor(self._nudged, value) for key, value in args.items()})
        result = super().kernel(node, args)
        results = flatten(result)
        if (
            results
            and results[0] is not None
            and all(isinstance(item, torch.Tensor | None) for item in results)
        ):
            names = [*node.outputs, *[""] * len(results)][: len(results)]
            used = [
                name in self.last_read or name in self.program.outputs or bool(written(node))
                for name in names
            ]
            actual = [self._actual_for(node, place, item) for place, item in enumerate(results)]
            with torch.no_grad():
                alone = len(self.program.nodes) == 1
                self.watch(AtenCall(node, before, results, actual, used, self._roundoff, alone))
        return result

    def watch(self, call: AtenCall) -> None:
        raise NotImplementedError

    def lean(self) -> tuple[int, int]:
        """The side to which operands are nudged, or 0, and a seed for how far."""
        raise NotImplementedError

    def _nudged(self, operand: torch.Tensor) -> torch.Tensor:
        """Move an operand slightly, off any tie or kink. At such a point every subgradient is right."""
        if not operand.requires_grad or operand.dtype != torch.float64:
            return operand
        side, seed = self.lean()
        if not side:
            return operand
        units = (
            torch.rand(operand.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
            + 0.5
        )
        return operand + (operand.detach().abs().nan_to_num(0, 0) * 1e-13 + 1e-150) * units * side

    def _actual_for(self, node: Node, place: int, result: torch.Tensor | None) -> torch.Tensor | None:
        for name in self._shown_as.get((node, place), ()):
            values = self._actual.get(name)
            if values is not None and result is not None and values.shape == tuple(result.shape):
                return from_numpy(dtypes.widen(values))
        return None


class _Choosing(_Watching):
    """Makes an allowed choice wherever there is one, and notes in `picked` what each pick changed."""

    def __init__(self, program: Program, actual: Arrays, picker: Picker, picked: Picked) -> None:
        super().__init__(program, actual)
        self._picker, self._picked = picker, picked

    def watch(self, call: AtenCall) -> None:
        rule, before = registry.operator(call.node).choices or limits, self._picker.picks
        for place, other in rule(call, self._picker).items():
            result = call.results[place]
            if self._picker.picks > before:
                changed = (other != result) & ~(other.isnan() & result.isnan())
                known = self._picked.get((call.node, place), changed)
                self._picked[call.node, place] = changed | known if known.shape == changed.shape else changed
            result.data.copy_(other)  # backward reads it too

    def lean(self) -> tuple[int, int]:
        return self._picker.lean(), self._picker.seed // 2


class _Scrambling(_Watching):
    """Puts other values in the elements that cannot be checked, or else in the `picked` ones.

    With a `direction` of 0 it only notes that there are some.
    """

    def __init__(
        self, program: Program, actual: Arrays, direction: int, picked: Picked | None = None
    ) -> None:
        super().__init__(program, actual)
        self.changed = False
        self._direction, self._picked = direction, picked
        self._call: AtenCall | None = None

    def watch(self, call: AtenCall) -> None:
        self._call = call

    def lean(self) -> tuple[int, int]:
        return 0 if self._picked is None else self._direction, 0

    def finish(self, node: Node, args: dict[str, Any], wide: list[Any], results: list[Any]) -> list[Any]:
        call, self._call = self._call, None
        if call is None:
            return results
        own = registry.operator(node)
        with torch.no_grad():
            masks = self._masks(call, args, results)
        for place, (name, result) in enumerate(zip(node.outputs, results, strict=False)):
            if not isinstance(result, torch.Tensor):
                continue
            values, mask = result.detach(), masks.get(place)
            if name in self.last_read and result.is_floating_point() and Tag.CAST not in own.tags:
                # An intermediate may be held in a wider type, where it would not overflow.
                overflows = values.double().isinf() & wide[place].isfinite()
                if self._picked is None and overflows.any():
                    self._replace(name, result, overflows, values.nan_to_num())
            if mask is not None and mask.any():
                self._replace(name, result, mask, self._another(values))
                if result.requires_grad and own.open_factors and self._direction:
                    results[place] = result * torch.nan  # a gradient through a factor depends on the choice
        if self._picked is not None and own.ties and results[0].requires_grad:
            self._spoil_gradient(call, args["self"], results)
        return results

    def _masks(self, call: AtenCall, args: Mapping[str, Any], results: list[Any]) -> dict[int, torch.Tensor]:
        if self._picked is not None:
            picked = (
                (place, self._picked.get((call.node, place)), each) for place, each in enumerate(results)
            )
            return {
                place: mask if mask.shape == result.shape else torch.ones((), dtype=torch.bool)
                for place, mask, result in picked
                if mask is not None
            }
        masks: dict[int, torch.Tensor] = {}
        undefined = registry.operator(call.node).undefined
        own = undefined(call) if undefined else {}
        for found in (own, indeterminate_forms(call), _out_of_range(call, args, results[0].dtype)):
            for place, mask in found.items():
                masks[place] = mask | masks.get(place, False)
        return masks

    def _replace(self, name: str, result: torch.Tensor, mask: torch.Tensor, values: torch.Tensor) -> None:
        self.changed = True
        if self._direction:
            self._unrounded.pop(name, None)
            result.data.copy_(torch.where(mask, values, result.detach()))

    def _spoil_gradient(self, call: AtenCall, source: torch.Tensor, results: list[Any]) -> None:
        """Any of the equal values may get the gradient, and one that is chosen may get another's."""
        dim, rows = call.arg("dim"), call.args["self"]
        if len(results) < 2 or dim is None or call.arg("stable") or not rows.dim() or not rows.numel():
            return
        indices = call.results[1] if call.results[1].dim() == rows.dim() else call.results[1].unsqueeze(dim)
        selected, unordered = rows.gather(dim, indices), call.arg("sorted") is False
        rivals = (occurrences(rows, selected, dim) > 0) & (unordered | (occurrences(rows, rows, dim) > 1))
        if others := registry.operator(call.node).rivals:
            rivals = others(rows, dim)
            rivals &= rivals.sum(dim, keepdim=True) > 1
        source.register_hook(lambda gradient: gradient.masked_fill(rivals, torch.nan))

    def _another(self, value: torch.Tensor) -> torch.Tensor:
        if value.dtype == torch.bool:
            return ~value
        if not is_float(value.dtype):
            # Both keep an index in its range.
            return (value == 0 if self._direction > 0 else (value.long() - 1).abs()).to(value.dtype)
        return torch.where(value.isnan() | value.isinf(), 3.0 * self._direction, torch.nan).to(value.dtype)


def _out_of_range(call: AtenCall, args: Mapping[str, Any], dtype: torch.dtype) -> Mapping[int, torch.Tensor]:
    """Where an operand does not fit the result's type, which some kernels first convert it to."""
    if (
        dtype not in (torch.float16, torch.bfloat16, torch.float32)
        or not signature(call.node).pointwise
        or Trait.EXACT in registry.traits(call.node)
    ):
        return {}
    lost = {key: _lost_in(dtype, value) for key, value in args.items() if isinstance(value, torch.Tensor)}
    converted = {key: args[key].to(dtype).double() for key in lost if lost[key].any()}
    if not converted:
        return {}
    mask, actual = sum(lost[key] for key in converted) > 0, call.actual[0]
    if actual is not None:
        other = call.again(**converted)[0].to(dtype).double()
        mask = mask & torch.isclose(actual, other, 2 * torch.finfo(dtype).eps, 0, equal_nan=True)
    return {0: torch.as_tensor(mask)}


def _lost_in(dtype: torch.dtype, operand: torch.Tensor) -> torch.Tensor:
    """Mask what overflows or underflows. Integers, and floats without axes, do not widen a result's type."""
    if not is_float(operand.dtype):
        return operand.to(dtype).isinf()
    if operand.dim() or operand.is_complex() or operand.dtype == dtype:
        return torch.zeros((), dtype=torch.bool)
    held, exact = operand.to(dtype).double(), operand.double()
    return (held != exact) & (held.isinf() | (held.abs() < torch.finfo(dtype).smallest_normal))
