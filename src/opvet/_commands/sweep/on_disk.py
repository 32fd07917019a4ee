"""Keeps the results of a large faulty case out of memory, since it may wait until the sweep ends."""

from __future__ import annotations

import contextlib
import tempfile
from dataclasses import replace

import numpy as np

from ..._judge import Outcome

_MOST_IN_MEMORY = 1 << 20  # elements


def lightened(outcome: Outcome) -> Outcome:
    """If it is large, it keeps only what its repro needs, in a file. A diagnosis runs the case again."""
    if outcome.elements <= _MOST_IN_MEMORY:
        return outcome
    if mismatch := outcome.mismatch:
        arrays = ("expected", "actual", "allowance", "bad")
        with contextlib.suppress(OSError):  # no room on the disk
            mismatch = replace(mismatch, **{name: _mapped(getattr(mismatch, name)) for name in arrays})  # type: ignore[arg-type]
    return outcome.without_arrays().changed(mismatch=mismatch)


def _mapped(array: np.ndarray) -> np.ndarray:
    if array.dtype.hasobject or not array.ndim:
        return array
    with tempfile.TemporaryFile() as file:
        array.tofile(file)
        file.flush()
        return np.asarray(np.memmap(file, array.dtype, "c", shape=array.shape))
