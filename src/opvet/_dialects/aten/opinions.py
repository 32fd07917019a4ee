"""Two other ways to compute a Program: with the CPU's stock kernels, and with PyTorch's decompositions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch._decomp import decomposition_table

from ..._errors import InvalidProgram, NoReference
from ..._program import Layout, Node, Program
from .arrays import to_numpy
from .interpreter import Interpreter
from .reference import Reference
from .schema import signature, written


def stock(program: Program) -> Mapping[str, np.ndarray] | None:
    """The results of the CPU's kernels in the Program's own dtypes, on contiguous inputs."""
    inputs = {
        name: tensor if tensor.layout.plain else replace(tensor, data=tensor.values, layout=Layout())
        for name, tensor in program.inputs.items()
    }
    try:
        return {
            name: to_numpy(value)
            for name, value in Interpreter(replace(program, inputs=inputs)).run().items()
        }
    except (InvalidProgram, NoReference):
        return None


def second_opinion(program: Program) -> Mapping[str, np.ndarray] | None:
    """The results in float64 with each node decomposed. None if no node has a decomposition."""
    decomposed = _Decomposed(program)
    try:
        values = decomposed.evaluation().values
    except (InvalidProgram, NoReference):
        return None
    return {name: value.data for name, value in values.items()} if decomposed.differs else None


class _Decomposed(Reference):
    differs = False  # whether any node had a decomposition

    def kernel(self, node: Node, args: dict[str, Any]) -> Any:
        declared = signature(node)
        decomposition = decomposition_table.get(declared.overload)
        # A decomposition states the forward pass, and leaves out what shapes only the gradient.
        shapes_gradient = self.backward and (
            args.get("padding_idx", -1) != -1 or args.get("scale_grad_by_freq")
        )
        if decomposition is None or written(node) or shapes_gradient:
            return super().kernel(node, args)
        self.differs = True
        # Decompositions name their positional parameters as they please.
        count = max((place + 1 for place, key in enumerate(declared.positional) if key in args), default=0)
        positional = [
            args[key] if key in args else declared.defaults[key] for key in declared.positional[:count]
        ]
        return decomposition(
            *positional, **{key: args[key] for key in args if key not in declared.positional}
        )
