"""Controls: when rounding could explain an error, the same call on inputs where it cannot."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ..._dialects import Trait, dialect
from ..._errors import InvalidProgram, NoReference
from ..._judge import Outcome, Symptom, Verdict
from ..._judge.values import MOST_CONTROLLED, as_wrong
from ..._program import Program, Recipe, Tensor, dtypes, edits, roles

_SETTINGS = 4  # elements, up to which an operand is more likely a scale or a bound than data
_EPSILON = frozenset({"eps", "epsilon"})
_SMALL = 2.0**-10  # a variance of this size is visibly changed by an epsilon of 1e-5


def settled(program: Program, outcome: Outcome, check: Callable[[Program], Outcome]) -> Outcome:
    """Run controls for an outcome that is `unsettled`, and give the outcome that they lead to.

    A fault of indexing shows on other values and in a wider dtype too. A rounding error does not.
    """
    if not outcome.unsettled or len(program.nodes) > MOST_CONTROLLED:
        return outcome
    passed = False
    for label, control in _controls(program):
        try:
            result = check(control)
        except (InvalidProgram, NoReference):
            continue
        if result.verdict is Verdict.WRONG and result.symptom is Symptom.VALUES:
            return as_wrong(outcome, f"it is no rounding: the same call is wrong {label}")
        passed |= result.verdict is Verdict.OK and _same_types(program, control)
    # The results were within an allowance that was too wide to mean anything. The control's was not.
    if passed and outcome.verdict is Verdict.UNDECIDED and outcome.mismatch is None:
        return replace(outcome, verdict=Verdict.OK, reason="", unsettled=False, doubt=None)
    return outcome


def _same_types(program: Program, control: Program) -> bool:
    return all(tensor.dtype == control.inputs[name].dtype for name, tensor in program.inputs.items())


def _controls(program: Program) -> Iterator[tuple[str, Program]]:
    inputs = program.inputs
    floats = [name for name in roles.data_inputs(program) if dtypes.is_float(inputs[name].dtype)]
    data = [name for name in floats if inputs[name].size > _SETTINGS] or floats[:1]
    traits = map(dialect(program.dialect).traits, program.nodes)
    if all(each & (Trait.SUMS | Trait.EXACT) for each in traits):
        label, values = "on small whole numbers", _whole
    else:
        label, values = "on values of one size", _well_scaled
    plain = edits.with_inputs(program, {name: values(inputs[name], seed) for seed, name in enumerate(data)})
    if data:
        yield label, plain
    if halves := {inputs[name].dtype for name in floats} & {"float16", "bfloat16"}:
        for dtype in sorted(halves):
            plain = edits.retyped(plain, dtype, "float32")
        yield "in float32", plain
    if data and _has_epsilon(program):
        small = {
            name: edits.with_values(plain.inputs[name], plain.inputs[name].values * _SMALL) for name in data
        }
        yield "on small values, where its epsilon counts", edits.with_inputs(plain, small)


def _has_epsilon(program: Program) -> bool:
    defaults = dialect(program.dialect).defaults
    return any(_EPSILON & {*node.args, *defaults(node, program.opsets)} for node in program.nodes)


def _whole(tensor: Tensor, seed: int) -> Tensor:
    return edits.with_values(tensor, Recipe("signs", seed))


def _well_scaled(tensor: Tensor, seed: int) -> Tensor:
    """Values below 1, negative only if the tensor had negative ones. Most operators accept these."""
    least = 0.125 if (dtypes.widen(tensor.values).real >= 0).all() else -0.875
    return edits.with_values(tensor, np.random.default_rng(seed).uniform(least, 0.875, tensor.shape))
