"""Whether a fault shows in the model's output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..._dialects import try_evaluate
from ..._judge import Outcome, Symptom, Verdict, judge
from ..._judge.distance import distance
from ..._program import Program, Tensor, dtypes
from .locator import Site


def reaches_output(program: Program, whole: Outcome, sites: Sequence[Site]) -> bool | None:
    """Whether the faults at these sites change an output. None if that cannot be told.

    The reference runs with the backend's results at these sites. `whole` is the outcome of the whole model.
    """
    if whole.verdict is Verdict.OK:
        return False
    if any(site.outcome.verdict is Verdict.CRASH for site in sites):
        return True if whole.verdict is Verdict.CRASH else None
    made = {name for node in program.nodes for name in node.outputs}
    faulty = {
        name: Tensor.of(values)
        for site in sites
        if site.outcome.symptom in (Symptom.VALUES, Symptom.SHAPE, Symptom.DTYPE)
        for name, values in site.outcome.actual.items()
        if name in made
    }
    if not faulty or whole.expected is None or whole.verdict is Verdict.UNDECIDED:
        return None
    nodes = tuple(
        replace(node, outputs=tuple(f"{name}:right" if name in faulty else name for name in node.outputs))
        for node in program.nodes
    )
    if (results := try_evaluate(replace(program, inputs={**program.inputs, **faulty}, nodes=nodes))) is None:
        return None
    values = results.values
    if known := whole.mismatch:  # its allowance is known already, and slow to derive again
        data = values[known.name].data
        if (
            data.shape != known.expected.shape
            or (distance(known.expected, data, known.dtype) > known.allowance).any()
        ):
            return True
        if len(whole.expected.values) == 1:
            return False
    if not values.keys() >= whole.expected.values.keys():
        return None
    actual = {name: dtypes.convert(value.data, value.dtype) for name, value in values.items()}
    verdict = judge(program, whole.expected, actual, whole.precision).verdict
    return verdict.faulty if verdict.judged else None
