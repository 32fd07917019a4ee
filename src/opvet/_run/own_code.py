"""A stored run's interpreter, preloads and options, for the user who chose them."""

from __future__ import annotations

import os

from .._backends import BackendSpec
from .._report import seal
from .._report.target import Target


def with_own_code(backend: BackendSpec, stored: Target) -> BackendSpec:
    """What the user gave for the run holds again, if the run is provably theirs, unless they give other."""
    if not seal.is_own(stored):
        return backend
    kept = backend.python == BackendSpec.python and os.path.exists(stored.python)
    same_runtime = backend.name == stored.name.partition(":")[0]
    options = {**(stored.options if same_runtime else {}), **backend.options}
    python = stored.python if kept else backend.python
    return BackendSpec.parse(str(backend), python, backend.preloads or stored.preloads, options)
