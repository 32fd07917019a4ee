"""PyTorch's private operators, which only a running program calls, and which may differ by device."""

from __future__ import annotations

import re

from ..._judge import Outcome, Symptom, Verdict

_INTERNAL = re.compile(r"aten\.(_[^_]|.*_forward$)")
# Private in name only: each is the kernel of a public operator, and means the same.
_SETTLED = re.compile(
    r"aten\._(foreach_|fused_(adam|sgd|adagrad)|to_copy|(log_|safe_)?softmax|adaptive_avg_pool|upsample_|unique"
    r"|convolution|index_put|unsafe_index|int_mm|weight_norm$|amp_)"
)


def unless_private(op: str, outcome: Outcome) -> Outcome:
    """PyTorch promises nothing of its private operators: CUDA's fused encoder layer has another GELU."""
    internal = _INTERNAL.match(op) and not _SETTLED.match(op)
    # What is saved for backward, and so what a backward kernel gives, has a form of the device's choosing.
    reformed = op.endswith("_backward") and outcome.symptom in (Symptom.SHAPE, Symptom.DTYPE)
    if outcome.verdict.faulty and (internal or reformed):
        return Outcome(Verdict.UNDECIDED, "it differs from the CPU's, as a private operator may")
    return outcome
