"""`opvet backends`: which backends start on this machine."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from ..._backends import BackendSpec, Worker
from ..._errors import Unreachable, UsageError
from ..._report.target import Target


def survey(specs: Sequence[BackendSpec]) -> dict[str, Target | str]:
    """For each backend, what it says of itself, or why it is not usable and what would cure that."""
    found: dict[str, Target | str] = {}
    with ExitStack() as stack:
        workers = {}
        for spec in specs:
            try:
                workers[str(spec)] = stack.enter_context(Worker(spec))
            except UsageError as error:
                found[str(spec)] = str(error)
        for name, worker in workers.items():
            try:
                found[name] = Target.of(worker.spec, worker.describe())
            except Unreachable:
                raise
            except UsageError as error:
                found[name] = str(error)
    return {str(spec): found[str(spec)] for spec in specs}
