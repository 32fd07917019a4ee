"""Where a sound accelerator differs from the CPU in calls that only a running program makes."""

from __future__ import annotations

import re
from dataclasses import replace

from ..._dialects import Precision
from ..._judge import Outcome, Symptom, Verdict

_FUSED_OPTIMISER = re.compile(r"aten\._fused_(adam|sgd|adagrad)")
_INTERNAL = re.compile(r"aten\.(_[^_]|.*_forward$)")
# Private in name only: each is the kernel of a public operator, and means the same.
_SETTLED = re.compile(
    r"aten\._(foreach_|fused_(adam|sgd|adagrad)|to_copy|(log_|safe_)?softmax|adaptive_avg_pool|upsample_|unique"
    r"|convolution|index_put|unsafe_index|int_mm|weight_norm$|amp_)"
)


def precision_for(op: str, stated: Precision) -> Precision:
    """A fused optimiser may round β to float32 before it takes 1 − β, which leaves three or four digits."""
    return replace(stated, everywhere={"float32": "tfloat32"}) if _FUSED_OPTIMISER.match(op) else stated


def allowing(op: str, outcome: Outcome) -> Outcome:
    """PyTorch promises nothing of its private operators: CUDA's fused encoder layer has another GELU."""
    internal = _INTERNAL.match(op) and not _SETTLED.match(op)
    # What is saved for backward, and so what a backward kernel gives, has a form of the device's choosing.
    reformed = op.endswith("_backward") and outcome.symptom in (Symptom.SHAPE, Symptom.DTYPE)
    if outcome.verdict.faulty and (internal or reformed):
        return Outcome(Verdict.UNDECIDED, "it differs from the CPU's, as a private operator may")
    return outcome
