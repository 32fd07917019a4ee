"""The kind of values that one kernel mishandles. Its findings with the same weakness are reported as one.

Such a fault comes and goes with the values, so each diagnosis of it ends on other conditions.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .._dialects.precision import is_half
from .._judge import Outcome, Symptom, Verdict
from .._program import Program, dtypes, edits
from .cached_checker import CachedChecker
from .control import checked_in_float32
from .identity import sole_operator
from .signature import FailureSignature, Sign
from .steps import MOST_ELEMENTS
from .survey import free_inputs


def weakness(cached: CachedChecker, program: Program, outcome: Outcome, kernel: Program) -> str:
    """A key for the `kernel` that fails in this case and the values without which it passes, or ""."""
    if outcome.symptom is not Symptom.VALUES or program.earlier or program.elements > MOST_ELEMENTS:
        return ""
    kind = sole_operator(program) and _mishandled(cached, program, outcome)
    names = " ".join(op.replace("._", ".").rstrip("_") for op in kernel.ops)
    return f"{names}: {kind}" if kind else ""


def _mishandled(cached: CachedChecker, program: Program, outcome: Outcome) -> str:
    floats = {name: program.inputs[name] for name in free_inputs(program)}
    floats = {name: tensor for name, tensor in floats.items() if dtypes.is_float(tensor.dtype)}
    values = {name: dtypes.widen(tensor.values) for name, tensor in floats.items()}

    def passes(change: Callable[[np.ndarray], np.ndarray]) -> bool:
        changed = {
            name: edits.with_values(floats[name], new)
            for name, old in values.items()
            if not np.array_equal(new := change(old), old, equal_nan=True)
        }
        found = cached.outcome(edits.with_inputs(program, changed)) if changed else None
        return found is not None and found.verdict is Verdict.OK

    manner = "lost" if Sign.LOST in FailureSignature.of(outcome).signs else "spread"
    if passes(lambda each: np.where(np.isnan(each), 1, each)):
        return f"NaN is {manner}"
    if passes(lambda each: np.where(np.isinf(each), np.sign(each), each)):
        return f"an infinity is {manner}"
    if any(is_half(tensor.dtype) for tensor in floats.values()) and passes(_exact):
        _, verdict = checked_in_float32(program, cached.checker) or (None, None)
        return "half precision" if verdict is Verdict.OK else ""
    return ""


def _exact(values: np.ndarray) -> np.ndarray:
    """The nearest of 0.5, 1 and 2, with the same sign. They seldom round, and do not overflow."""
    with np.errstate(all="ignore"):
        powers = np.sign(values) * 2 ** np.clip(np.round(np.log2(abs(values))), -1, 1)
    return np.where(np.isfinite(values), powers, values)
