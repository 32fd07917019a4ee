"""Chooses the fewest values of a model to keep in float32, so that its outputs come back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from .._diagnose.precision import Assessment, quantisers
from .._diagnose.precision.floats import NOTICEABLE
from .._diagnose.precision.study import fewest
from .._program import dtypes

_NOISE = 0.2  # of each float, in other inputs


def floats_to_keep(assessment: Assessment, until: float) -> list[str]:
    """The values that must be wide, to leave no more error than the float type does anywhere."""
    study, allowed = assessment.study, max(NOTICEABLE / 4, 2 * assessment.ordinary)
    blamed = {name for fault in (*assessment.faults, *assessment.avoided) for name in fault.sites}
    sites = study.floats

    def suffice(chosen: Sequence[str]) -> bool:
        return study.worst(study.run(set(sites).difference(chosen))).worst <= allowed

    candidates = [name for name in sites if name in blamed]
    if candidates and not suffice(candidates):
        candidates = sorted(sites, key=blamed.__contains__)
    return fewest(candidates, suffice, until)


def quantisers_to_drop(assessment: Assessment, aim: float, until: float) -> list[str]:
    """The quantisers without which the outputs reach the cosine `aim`. Large weights are taken last."""
    study = assessment.study
    harms = assessment.harms or quantisers.harms(study, aim, until)
    sizes = {name: values.size for name, values in study.roundings.originals.items()}
    # Restoring a hundredth of all weights counts as much as one more node in float32.
    unit = max(sum(x.size for x in study.roundings.program.inputs.values()) / 100, 1)
    order = [name for name in harms if name not in study.kept]
    order.sort(key=lambda name: -harms[name] / (1 + sizes.get(name, 0) / unit))
    return quantisers.to_make_exact(study, order, aim, until)


def other_inputs(inputs: Mapping[str, np.ndarray], seed: int) -> dict[str, np.ndarray] | None:
    """Inputs like these: floats moved by up to a fifth, and tokens shuffled. None if nothing can change.

    Masks, positions and padding stay as they are.
    """
    random, made = np.random.default_rng(seed), {}
    for name, values in inputs.items():
        dtype = dtypes.name_of(values.dtype)
        made[name] = values
        if dtype.startswith(("float", "bfloat")) and values.size:
            wide = dtypes.widen(values)
            if len(np.unique(wide)) > 2 or (wide != np.rint(wide)).any():
                moved = np.clip(
                    wide * random.uniform(1 - _NOISE, 1 + _NOISE, wide.shape), wide.min(), wide.max()
                )
                made[name] = dtypes.convert(np.asarray(moved), dtype)
        elif (
            dtypes.is_integer(dtype)
            and values.ndim
            and values.size > 4
            and (values[..., 1:] < values[..., :-1]).any()
        ):
            made[name] = values.copy()
            made[name][values > 1] = random.permutation(values[values > 1])
    return None if all(np.array_equal(made[name], inputs[name]) for name in inputs) else made
