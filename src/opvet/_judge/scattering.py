"""What a sum may lose if each term is added into the result itself, as atomic additions do."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np

from .._dialects import Trait, dialect
from .._errors import InvalidProgram, Unclaimed
from .._program import GRADIENT, Program, dtypes


def scattering_loss(program: Program, name: str, dtype: str) -> np.ndarray | float:
    """(n − 1)·u·Σ|a| for the n terms that land on each element. In half, 2,048 + 1 is 2,048."""
    form = dtypes.float_format(dtype)
    terms = _terms(program)
    if form.digits > 16 or not terms:
        return 0.0
    try:
        sizes = _summed(program, terms, np.abs)[name]
        counts = _summed(_as_sums(program), terms, np.ones_like)[name]
    except (InvalidProgram, Unclaimed):
        return 0.0
    loss = np.clip((counts - 1) * form.roundoff, 0, 1) * sizes
    return np.where(np.isfinite(loss), loss, 0)


def _terms(program: Program) -> Collection[str]:
    """The inputs whose elements are scattered: a scatter's own, or the gradient of what was gathered."""
    if not program.nodes:
        return ()
    traits = dialect(program.dialect).traits
    *earlier, last = program.nodes
    if last.op == GRADIENT and all(Trait.EXACT in traits(node) for node in earlier):
        names = [ref.name for ref in last.args["grad_outputs"]]
    else:
        names = list(program.inputs) if not earlier and Trait.SCATTERED in traits(last) else []
    return [name for name in names if name in program.inputs and dtypes.is_float(program.inputs[name].dtype)]


def _as_sums(program: Program) -> Program:
    nodes = (
        replace(node, args={**node.args, "reduce": "sum"}) if node.args.get("reduce") == "mean" else node
        for node in program.nodes
    )
    return replace(program, nodes=tuple(nodes))


def _summed(
    program: Program, terms: Collection[str], change: Callable[[np.ndarray], np.ndarray]
) -> Mapping[str, np.ndarray]:
    inputs = {
        name: replace(tensor, data=np.asarray(change(tensor.values))) if name in terms else tensor
        for name, tensor in program.inputs.items()
    }
    values = dialect(program.dialect).evaluate(replace(program, inputs=inputs)).values
    return {name: np.abs(value.data) for name, value in values.items()}
