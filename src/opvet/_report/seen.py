"""The calls that met a fault, stored without their values, so that a remedy can be tried on their shapes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from .._program import Program, Recipe, Tensor, dtypes, edits, store
from .harmless import require_harmless

SEEN_FILE = "seen.jsonl"
_LITERAL_ELEMENTS = 256
_SAMPLED = 1 << 16
_MOST_BYTES = 1 << 24


def save_seen(cases: Sequence[Program], folder: Path) -> None:
    """Write the cases into a finding's folder, with made-up values."""
    lines = [store.to_text(anonymous(case), recipes_alone=True) + "\n" for case in cases]
    (folder / SEEN_FILE).write_text("".join(lines), encoding="utf-8")


def load_seen(folder: Path) -> tuple[Program, ...]:
    """Read them back; none if the file is missing. Call it inside `store.reading`."""
    path = folder / SEEN_FILE
    if not path.is_file() or path.is_symlink():
        return ()
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{SEEN_FILE} is too large")
    cases = tuple(map(store.from_text, path.read_text(encoding="utf-8").splitlines()))
    for case in cases:
        require_harmless(case)
    return cases


def anonymous(case: Program) -> Program:
    """The same call on made-up values, where its own are the user's or many."""
    changed = {
        name: edits.with_values(tensor, _like(tensor, seed))
        for seed, (name, tensor) in enumerate(case.inputs.items())
        if not isinstance(tensor.data, Recipe) and (tensor.private or tensor.size > _LITERAL_ELEMENTS)
    }
    return replace(edits.with_inputs(case, changed), earlier=tuple(map(anonymous, case.earlier)))


def _like(tensor: Tensor, seed: int) -> Recipe:
    """Values of about the same range. Integers keep within theirs, as they may be indices."""
    values = tensor.tile.values.reshape(-1)[:: max(tensor.tile.size // _SAMPLED, 1)]
    if not dtypes.is_float(tensor.dtype):
        return Recipe("integers", seed, int(values.min()), int(values.max())) if values.size else Recipe()
    values = dtypes.widen(values).real
    finite = values[np.isfinite(values)]
    if not finite.size:
        return Recipe(seed=seed)
    largest = min(dtypes.float_format(tensor.dtype).largest, 1e300)
    low, high = (
        float(np.clip(float(f"{end:.2g}"), -largest, largest)) for end in (finite.min(), finite.max())
    )
    return Recipe("uniform", seed, low, high)
