"""Runs of a model's reference in which only chosen values are rounded, to learn what each rounding costs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from .._program import GRADIENT, Node, Program, Tensor, dtypes
from .._program.cut import Trace
from . import FEATURES, dialect
from .contract import Trait
from .precision import Grid, Precision, is_quantised

_MOST_KEPT_WIDE = 1 << 27  # elements of a model


@dataclass(eq=False)
class Simulation:
    """One run: which values were rounded, and what came of that."""

    rounded: frozenset[str]
    unbounded: frozenset[str]  # those that kept their type's digits, but had no limit to their range
    outputs: dict[str, np.ndarray] = field(default_factory=dict)
    values: dict[str, np.ndarray] = field(default_factory=dict)  # all of them, if they were to be kept
    steps: dict[str, np.ndarray] = field(default_factory=dict)  # likewise, what each quantiser was given
    # The smallest and the largest magnitude of each unbounded value, but for 0 and infinity.
    extremes: dict[str, tuple[float, float]] = field(default_factory=dict)


class Roundings:
    """The places where a traced Program rounds. They go by the names of its values.

    The first run fills in `floats` and `grids`. The backward pass, if there is one, is left out.
    """

    def __init__(
        self, trace: Trace, outputs: Mapping[str, str], precision: Precision, wide: str = "float32"
    ) -> None:
        """`outputs` has the dtype of each output that is wanted. What is not rounded is held in `wide`."""
        program = trace.program
        end = next((at for at, node in enumerate(program.nodes) if node.op == GRADIENT), len(program.nodes))
        outputs = {name: dtype for name, dtype in outputs.items() if trace.writer.get(name, end) < end}
        self.trace, self.precision, self._wide = trace, precision, wide
        self.program = replace(program, nodes=program.nodes[:end], outputs=tuple(outputs))
        self.types = {name: x.dtype for each in trace.operands for name, x in each.items()} | outputs
        self.floats: dict[str, str] = {}  # the narrow float type in which each value is held
        self.grids: dict[str, Grid] = {}  # of the quantisers
        self.originals: dict[str, np.ndarray] = {}  # what constants were before they were rounded
        self.keeps_activations = True  # whether an exact quantiser still acts as `Grid.activation`
        self._kept: list[Simulation] = []  # the exact run and the latest, for later runs to start from

    @cached_property
    def _weights(self) -> set[str]:
        """The constant factors that are kept in float64. Widening them would take half of each run."""
        program, traits = self.program, dialect(self.program.dialect).traits
        if FEATURES[program.dialect].has_mutation or program.elements > _MOST_KEPT_WIDE:
            return set()
        pairs = zip(program.nodes, self.trace.operands, strict=False)
        factors = (item for node, each in pairs if Trait.MATRIX in traits(node) for item in each.items())
        return {name for name, tensor in factors if tensor.constant and dtypes.is_float(tensor.dtype)}

    def held(self, dtype: str) -> str:
        """The type in which the backend holds values of a declared type."""
        return self.precision.of(dtype, Trait.NONE)

    def is_narrow(self, dtype: str) -> bool:
        """Whether values of this declared type are rounded to fewer digits than exact ones are."""
        if not dtypes.is_float(dtype) or dtype.startswith("complex"):
            return False
        return dtypes.float_format(self.held(dtype)).digits < dtypes.float_format(self._wide).digits

    def node_of(self, name: str) -> Node:
        """The node that computes a value, or else the first that reads it."""
        return self.trace.program.nodes[self.index_of(name)]

    def index_of(self, name: str) -> int:
        return self.trace.writer[name] if name in self.trace.writer else self.trace.readers[name][0]

    def activation(self, name: str) -> tuple[float, float] | None:
        """The bounds that a quantiser keeps when it is exact. One that reads an input follows no ReLU."""
        node = self.node_of(name)
        first = self.trace.writer.keys().isdisjoint(node.reads)
        alone = len(node.reads) <= 3  # the value, a scale and a zero point
        return self.grids[name].activation if self.keeps_activations and not (first and alone) else None

    def stored(self, name: str) -> np.ndarray:
        """A value that some node reads, as the model has it."""
        return dtypes.widen(self.trace.operands[self.trace.readers[name][0]][name].values)

    def forget(self) -> None:
        """Call this after changing `originals` or `keeps_activations`."""
        self._kept.clear()

    def run(
        self, rounded: Collection[str] = (), unbounded: Collection[str] = (), keep: bool = True
    ) -> Simulation:
        """Run with these values rounded, and all others exact. Raises InvalidProgram or NoReference."""
        run = Simulation(frozenset(rounded) - frozenset(unbounded), frozenset(unbounded))
        program = self._left_to_do(run)

        def hold(name: str, values: np.ndarray, form: str | Grid) -> np.ndarray:
            if isinstance(form, Grid):
                run.steps.update({name: values} if keep else {})
                return self._quantised(run, name, values, form)
            held = self._held(run, name, values, form)
            held = dtypes.widen(held) if keep and name in self._weights else held
            run.values.update({name: held} if keep else {})
            return held

        inputs = dict(program.inputs)
        with np.errstate(all="ignore"):
            for name, tensor in inputs.items():
                narrowed = self.is_narrow(tensor.dtype) and self.held(tensor.dtype) != tensor.dtype
                if name in run.values:
                    inputs[name] = replace(tensor, data=run.values[name])
                elif name in self.trace.readers and (narrowed or name in self.originals):
                    inputs[name] = replace(tensor, data=hold(name, tensor.values, tensor.dtype))
                elif keep and name in self._weights:
                    run.values[name] = dtypes.widen(tensor.values)
                    inputs[name] = replace(tensor, data=run.values[name])
            run.outputs = dialect(program.dialect).simulate(replace(program, inputs=inputs), self.types, hold)
        if keep:
            self._kept[1 if run.rounded or run.unbounded else 0 :] = [run]
        return run

    def _left_to_do(self, run: Simulation) -> Program:
        """The part of the Program that differs from an earlier run. The other values are put into `run`."""
        program = self.program
        if FEATURES[program.dialect].has_mutation or not self._kept:
            return program
        earlier, stale = min(((each, self._stale(each, run)) for each in self._kept), key=lambda x: len(x[1]))
        for field_name in ("values", "steps", "extremes"):
            known = getattr(earlier, field_name)
            getattr(run, field_name).update({name: known[name] for name in known.keys() - stale})
        wanted, nodes = set(program.outputs), []
        for node in reversed(program.nodes):
            # A quantised value is made again, since it is kept without the digits that its zero point hides.
            if any(
                name not in run.values or name in self.grids for name in wanted.intersection(node.outputs)
            ):
                wanted.update(node.reads)
                wanted.difference_update(node.outputs)
                nodes.append(node)
        inputs = {
            name: program.inputs.get(name) or Tensor(run.values[name].shape, self.types[name])
            for name in wanted
        }
        return replace(program, inputs=inputs, nodes=tuple(reversed(nodes)))

    def _stale(self, earlier: Simulation, run: Simulation) -> set[str]:
        stale = {*(earlier.rounded ^ run.rounded), *(earlier.unbounded ^ run.unbounded)}
        for node in self.program.nodes:
            if not stale.isdisjoint((*node.reads, *node.outputs)):
                stale.update(node.outputs)
        return stale

    def _quantised(self, run: Simulation, name: str, steps: np.ndarray, grid: Grid) -> np.ndarray:
        self.grids[name] = grid
        if name in run.rounded:
            return grid.nearest(steps)
        bounds = self.activation(name)
        return np.asarray(np.clip(steps, *np.divide(bounds, np.ravel(grid.scale)))) if bounds else steps

    def _held(self, run: Simulation, name: str, values: np.ndarray, dtype: str) -> np.ndarray:
        if name in self.originals and name not in run.rounded:
            values = self.originals[name]
        if not dtypes.is_float(dtype) or dtype.startswith("complex"):
            return values
        if is_quantised(dtype):
            if name not in self.trace.writer or FEATURES[self.program.dialect].folds_constants:
                return values
            run.steps[name] = values
            return self._quantised(run, name, values, Grid.of(dtype))
        if self.is_narrow(dtype):
            held = self.floats[name] = self.held(dtype)
            if name in run.unbounded:
                sizes = np.abs(values := dtypes.widen(values))
                some, (least, most) = np.isfinite(sizes) & (sizes > 0), run.extremes.get(name, (np.inf, 0))
                run.extremes[name] = sizes.min(initial=least, where=some), sizes.max(initial=most, where=some)
                fraction, exponent = np.frexp(values)
                values = np.ldexp(dtypes.widen(dtypes.convert(np.asarray(fraction), held)), exponent)
            elif name in run.rounded:
                if name in self.program.inputs and self.program.inputs[name].constant:
                    largest = dtypes.float_format(held).largest  # a runtime clamps the constants it narrows
                    values = np.where(np.isinf(values), values, np.clip(values, -largest, largest))
                values = dtypes.convert(np.asarray(values), held)
        return dtypes.convert(np.asarray(values), dtype if dtype == "float64" else self._wide)
