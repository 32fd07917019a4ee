"""The order of findings by harm: the user's outputs first, then ordinary inputs, then odd corners."""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from .._judge import Verdict
from .._program import Program, Tensor, dtypes, roles
from .._program.giant import is_giant
from .causes import out_inputs
from .finding import Finding

_VERDICTS = (Verdict.WRONG, Verdict.CRASH, Verdict.IMPRECISE)
_USUAL_DTYPES = ("float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8", "bool")
_USUAL_SIZES = (1e-6, 1e6)
_READ_ELEMENTS = 1 << 18

_counted: WeakKeyDictionary[Program, int] = WeakKeyDictionary()


def harm(group: Sequence[Finding]) -> tuple[int, bool, int]:
    """A sort key for the findings of one fault, in which the most harmful fault is the least."""
    verdict = group[0].verdict
    reaches = any(each.reaches_output for each in group)
    return _VERDICTS.index(verdict), not reaches, min(oddities(x) for x in group if x.verdict is verdict)


def oddities(finding: Finding) -> int:
    """In how many ways the smallest case is one that few programs meet."""
    program = finding.program
    if program not in _counted:
        tensors = program.inputs.values()
        _counted[program] = sum(
            (
                is_giant(program),
                bool(out_inputs(program)),
                any(not tensor.size for tensor in tensors),
                any(tensor.dtype not in _USUAL_DTYPES for tensor in tensors),
                any(_is_extreme(program.inputs[name]) for name in roles.data_inputs(program)),
            )
        )
    return _counted[program]


def _is_extreme(tensor: Tensor) -> bool:
    """Whether it holds NaN, an infinity, or a number that is very large or very small."""
    if tensor.dtype == "string" or tensor.size > _READ_ELEMENTS:
        return False
    with np.errstate(all="ignore"):
        sizes = abs(dtypes.widen(tensor.values) * 1.0)
    return not ((sizes == 0) | ((sizes >= _USUAL_SIZES[0]) & (sizes <= _USUAL_SIZES[1]))).all()
