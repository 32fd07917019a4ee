"""Measures what a model's outputs lose by a choice of roundings, and searches among those choices."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

import numpy as np

from ..._dialects import Precision
from ..._dialects.roundings import Roundings
from ..._errors import OutOfTime
from ..._judge.loss import Loss, loss_of
from ..._program import dtypes
from ..._program.cut import Trace

Outputs = Mapping[str, np.ndarray]
_T = TypeVar("_T")


class Study:
    """A model on one set of inputs, with its exact outputs. Any run raises OutOfTime after the deadline."""

    def __init__(
        self,
        trace: Trace,
        outputs: Mapping[str, str],
        precision: Precision,
        wide: str,
        deadline: Callable[[], float],
    ) -> None:
        """`outputs` has the dtype of each output. The first arguments are those of `Roundings`."""
        behind = {name: _float_behind(trace, name) for name in outputs if not dtypes.is_float(outputs[name])}
        self._behind = {name: found[0] for name, found in behind.items() if found}
        self.roundings = Roundings(trace, {**outputs, **dict(filter(None, behind.values()))}, precision, wide)
        self.names = [n for n in self.roundings.program.outputs if outputs.get(n, "string") != "string"]
        self.fixed: Collection[str] = ()  # the values that are rounded in the exact run too
        self.kept: Collection[str] = ()  # those that a repair has made exact already
        self._arguments, self._deadline = (outputs, precision, wide), deadline
        self.exact: Outputs = self.run((), keep=False) if self.names else {}
        self.source: Outputs = {}  # the outputs of the model that it was made from

    def on(self, trace: Trace) -> Study:
        """The same model on other inputs."""
        other = Study(trace, *self._arguments, self._deadline)
        other.fixed, other.roundings.originals = self.fixed, self.roundings.originals
        other.roundings.keeps_activations = self.roundings.keeps_activations
        other.renew()
        return other

    def run(self, rounded: Collection[str], unbounded: Collection[str] = (), keep: bool = True) -> Outputs:
        """The outputs if only these values are rounded. See `Roundings.run`."""
        if time.monotonic() > self._deadline():
            raise OutOfTime
        return self.roundings.run({*rounded, *self.fixed}, unbounded, keep).outputs

    def renew(self) -> None:
        """Compute the exact outputs again, after a change of what counts as exact."""
        self.roundings.forget()
        self.exact = self.run(())

    @property
    def floats(self) -> list[str]:
        """The values that are held in a narrow float type, in the order in which they are made."""
        return sorted(self.roundings.floats.keys() - self.kept, key=self.roundings.index_of)

    @property
    def quantisers(self) -> list[str]:
        """The quantised values that can be made exact, in the order in which they are made."""
        roundings = self.roundings
        weights = (name for name in roundings.originals if not roundings.is_narrow(roundings.types[name]))
        return sorted({*roundings.grids, *weights}.difference(self.fixed, self.kept), key=roundings.index_of)

    def losses(self, outputs: Outputs, of_source: bool = False) -> list[Loss]:
        """Each output's distance from the exact one, or from the source's if there is one."""
        exact = {**self.exact, **self.source} if of_source else self.exact
        found = []
        for name in self.names:
            right, got = exact[name], outputs[name]
            if (
                grid := self.roundings.grids.get(name)
                if dtypes.is_integer(self.roundings.types[name])
                else None
            ):
                right, got = self.exact[name] - grid.zero, got - grid.zero
            elif (behind := self._behind.get(name)) in outputs and not np.array_equal(right, got):
                # A near tie may tip either way, so an index is as far off as the numbers that it came from.
                right, got = self.exact[behind], outputs[behind]  # type: ignore[index]
            found.append(loss_of(name, right, got))
        return found

    def worst(self, outputs: Outputs) -> Loss:
        return max(self.losses(outputs), key=lambda loss: loss.worst)

    def cosine(self, outputs: Outputs, of_source: bool = False) -> float:
        """That of the output which is furthest off."""
        return min(0.0 if loss.lost else loss.cosine for loss in self.losses(outputs, of_source))


def fewest(units: Sequence[_T], suffice: Callable[[Sequence[_T]], bool], until: float) -> list[_T]:
    """As few of `units` as still `suffice`. The first are given up first, and in large groups.

    Once the clock passes `until`, the rest are kept.
    """
    kept, groups = list(units), [list(units)]
    while groups and time.monotonic() < until:
        group = groups.pop()
        rest = [unit for unit in kept if unit not in group]
        if rest and suffice(rest):
            kept = rest
        elif len(group) > 1:
            groups += [group[len(group) // 2 :], group[: len(group) // 2]]
    return kept


def _float_behind(trace: Trace, name: str) -> tuple[str, str] | None:
    """The name and dtype of the float value that a whole number or a boolean is chosen by."""
    while (index := trace.writer.get(name)) is not None and trace.operands[index]:
        name, tensor = max(trace.operands[index].items(), key=lambda item: item[1].size)
        if dtypes.is_float(tensor.dtype):
            return (name, tensor.dtype) if name in trace.writer else None
    return None
