"""Another way to compute a Program, against which a disagreement is weighed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..._errors import InvalidProgram, NoReference
from ..._program import Program
from .interpreter import Run, Step, rounded
from .kernels import Kernel, operator
from .kernels.borrowed import onnx_reference

_MOST_ELEMENTS = 1 << 12  # onnx.reference loops over elements in Python


class _Borrowing(Run):
    def kernel(self, step: Step) -> Kernel:
        return replace(step.kernel, function=onnx_reference) if step.kernel.contested else step.kernel


def second_opinion(program: Program) -> Mapping[str, np.ndarray] | None:
    """The results with onnx.reference's own kernels for the operators whose specification is loose."""
    contested = any(operator(node).contested for node in program.nodes)
    if not contested or program.elements > _MOST_ELEMENTS:
        return None
    try:
        results = _Borrowing(program.opsets).program(program)
    except (InvalidProgram, NoReference):
        return None
    return {name: rounded(value).data for name, value in results.items()}
