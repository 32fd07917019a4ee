"""A second runtime, which is asked when the backend under test and the reference disagree."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from importlib.util import find_spec

import numpy as np

from ..._dialects import Evaluation, dialect
from ..._errors import Lost, UsageError
from ..._program import Program
from .. import BackendSpec, Died, Hung, Worker, install_hint
from ..registry import WITNESSES

_UNUSABLE: set[str] = set()  # the witnesses that did not start in this interpreter


class Witness:
    """Gives second opinions on the cases of one backend. Its process starts at the first question."""

    def __init__(self, backend: BackendSpec) -> None:
        self._backend = backend
        self._worker: Worker | None = None

    def ask(self, program: Program, expected: Evaluation, seconds: float) -> Mapping[str, np.ndarray] | None:
        """The other runtime's results. None if there is no such runtime, or it does not run the case."""
        spec = _witness_for(self._backend, program.dialect)
        if spec is None or _is_missing(spec):
            return None
        try:
            self._worker = self._worker or Worker(spec)
            case = dialect(program.dialect).encode(program, expected)
            reply = self._worker.ask({"do": "run", "case": case}, seconds)
        except UsageError:
            _UNUSABLE.add(spec.name)
            return None
        except (Died, Hung, Lost):
            return None
        return dict(zip(expected.values, reply.results, strict=True)) if reply.ran else None

    def close(self) -> None:
        if self._worker:
            self._worker.stop()


def notes_on_witness(backend: BackendSpec, dialect: str) -> list[str]:
    """The sentence for a report that had to do without a second opinion, or none."""
    spec = _witness_for(backend, dialect)
    if spec is None or not _is_missing(spec):
        return []
    return [
        f"There was no second opinion on the reference, since {spec.name} is not usable in opvet's own "
        f"environment. To get it: {install_hint(spec)}"
    ]


def _witness_for(backend: BackendSpec, dialect: str) -> BackendSpec | None:
    spec = WITNESSES.get(dialect)
    return spec if spec and spec.name != backend.name else None


def _is_missing(spec: BackendSpec) -> bool:
    try:
        return spec.name in _UNUSABLE or not (sys.modules.get(spec.name) or find_spec(spec.name))
    except ImportError:
        return True
