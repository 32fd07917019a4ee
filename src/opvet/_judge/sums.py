"""What is known of a Program that is one sum of products, without any run under noise."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from .._dialects import Evaluation, Trait, try_evaluate
from .._program import Program, dtypes
from .distance import finite_size

_LARGEST_WHOLE_TERM = 256  # every type that a backend computes in holds the whole numbers up to it


class Sums:
    def __init__(self, program: Program, expected: Evaluation, traits: Sequence[Trait]) -> None:
        self._program, self._expected = program, expected
        inexact = [each for each in traits if Trait.EXACT not in each]
        only_moves = all(
            len(node.reads) <= 1 and Trait.BOUNDS not in each
            for node, each in zip(program.nodes, traits, strict=True)
            if Trait.EXACT in each
        )
        self.is_one = len(inexact) == 1 and Trait.SUMS in inexact[0] and only_moves

    @cached_property
    def magnitudes(self) -> Mapping[str, np.ndarray] | None:
        """Σ|a·b| behind each element."""
        if not self.is_one:
            return None
        program = self._program
        inputs = {
            name: replace(
                tensor, data=np.asarray(np.abs(tensor.values)).astype(tensor.values.dtype, copy=False)
            )
            if dtypes.is_float(tensor.dtype)
            else tensor
            for name, tensor in program.inputs.items()
        }
        nodes = tuple(
            replace(
                node,
                args={key: abs(arg) if key in ("alpha", "beta") else arg for key, arg in node.args.items()},
            )
            for node in program.nodes
        )
        sums = try_evaluate(replace(program, inputs=inputs, nodes=nodes))
        if sums is None or any(
            sums.values[key].data.shape != v.data.shape for key, v in self._expected.values.items()
        ):
            return None
        return {name: finite_size(value.data) for name, value in sums.values.items()}

    @cached_property
    def largest_term(self) -> float:
        floats = [tensor for tensor in self._program.inputs.values() if dtypes.is_float(tensor.dtype)]
        return max(
            (float(np.abs(dtypes.widen(tensor.values)).max(initial=0)) for tensor in floats), default=1.0
        )

    @cached_property
    def whole(self) -> bool:
        """Whether its terms are small integers, so that every partial sum is exact in any order."""
        program = self._program
        args = (arg for node in program.nodes for arg in node.args.values())
        if not self.is_one or any(isinstance(arg, float) and not arg.is_integer() for arg in args):
            return False
        arrays = [tensor.values for tensor in program.inputs.values() if dtypes.is_float(tensor.dtype)]
        arrays += [value.data for value in self._expected.values.values()]
        for part in (np.s_[:8], np.s_[:]):  # ordinary data shows in the first few
            if not all(_is_whole(dtypes.widen(array.flat[part])) for array in arrays):
                return False
        if self.magnitudes is None or self.largest_term > _LARGEST_WHOLE_TERM:
            return False
        return all(_is_whole(sums) and sums.max(initial=0) <= 2**24 for sums in self.magnitudes.values())


def _is_whole(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and bool(np.isfinite(values).all() and (values == np.rint(values)).all())
