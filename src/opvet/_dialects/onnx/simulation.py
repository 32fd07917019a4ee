"""The reference without roundings of its own: the caller decides how each result is held."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._program import Node, Program, dtypes
from ..contract import Hold
from ..precision import Grid
from .interpreter import Run, Step, is_tensor
from .kernels import OnnxCall, Typed

_TO_ZERO_POINT = 2  # how many places after a quantised operand its zero point comes


def simulate(program: Program, types: Mapping[str, str], hold: Hold) -> dict[str, np.ndarray]:
    """See `Dialect.simulate`."""
    return {name: value.data for name, value in _Simulation(program, hold).program(program).items()}


def _is_fractional(value: Typed | None) -> bool:
    """Whether it is a quantised value that is kept in a float array, so that it need not be whole."""
    return value is not None and dtypes.is_integer(value.dtype) and value.data.dtype.kind == "f"


class _Simulation(Run):
    def __init__(self, program: Program, hold: Hold) -> None:
        super().__init__(program.opsets)
        self.quantise = self._quantise
        self._hold, self._outer = hold, set(program.nodes)
        self._name = ""  # all that happens in a subgraph goes by the name of its node's first result
        self._fractional = False  # whether the integer results of the current node may be
        # Adding a zero point would round away values that are tiny beside a mask, so they are kept apart.
        self._centred: dict[str, tuple[np.ndarray, Any]] = {}

    def node(self, node: Node, scope: Mapping[str, Typed]) -> list[Typed]:
        outer = node in self._outer
        if outer:
            self._name = next(filter(None, node.outputs), "")
        self._fractional = any(_is_fractional(scope.get(name)) for name in node.reads)
        return [
            result._replace(data=self._hold(name if outer else self._name, result.data, result.dtype))
            if name and is_tensor(result)
            else result
            for name, result in zip(node.outputs, super().node(node, scope), strict=False)
        ]

    def hold(self, result: Typed, node: Node) -> Typed:
        return result

    def compute(
        self, call: OnnxCall, step: Step, operands: Sequence[Typed | None], settled: Sequence[str | None]
    ) -> list[Typed]:
        operands = list(operands)
        for place, name in enumerate(step.inputs[:-_TO_ZERO_POINT]):
            value, given = operands[place], operands[place + _TO_ZERO_POINT]
            if name in self._centred and value and given and given.dtype == value.dtype:
                steps, zero = self._centred[name]
                if given.data.size == np.size(zero) == 1 and float(given.data.flat[0]) == zero:
                    operands[place] = value._replace(data=steps)
                    operands[place + _TO_ZERO_POINT] = given._replace(data=np.zeros_like(given.data))
        return super().compute(call, step, operands, settled)

    def typed(self, returned: Any, settled: Sequence[str | None], step: Step, node: Node) -> list[Typed]:
        results = super().typed(returned, settled, step, node)
        first = returned[0] if isinstance(returned, list) else returned
        raw = results[0]._replace(data=np.asarray(first.data if isinstance(first, Typed) else first))
        return [raw, *results[1:]] if self._fractional and _is_fractional(raw) else results

    def _quantise(self, call: OnnxCall, steps: np.ndarray, zero: Any, scale: Any, dtype: str) -> np.ndarray:
        steps, self._fractional = self._hold(self._name, steps, Grid.of(dtype, scale, zero)), True
        self._centred[call.node.outputs[0]] = steps, zero
        return np.asarray(steps + zero)
