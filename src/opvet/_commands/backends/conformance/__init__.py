"""`opvet backends --check`: whether an adapter keeps its contract, so that its verdicts can be trusted."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ...._backends import BackendSpec, Worker
from ...._backends.check import Checker
from ...._errors import HostLost, UsageError, first_line
from . import claims, refusals, transport
from .result import CheckState, Result

__all__ = ["CheckState", "Result", "conformance"]

_CHECKS: dict[str, Callable[[Checker], Iterator[Result]]] = {
    "description": claims.description,
    "versions": claims.versions,
    "dtypes": transport.element_types,
    "subnormals": claims.subnormals,
    "shapes": transport.shapes,
    "layouts": transport.layouts,
    "programs": transport.programs,
    "pack": transport.pack,
    "decline": refusals.decline,
    "placement": refusals.placement,
    "options": refusals.unknown_option,
    "switches": claims.switches,
    "kernels": claims.kernels,
    "repro": claims.repro,
}


def conformance(spec: BackendSpec) -> Iterator[tuple[str, list[Result]]]:
    """The results of each topic, as they come. Raises UsageError if the backend does not start."""
    with Checker(Worker(spec)) as checker:
        checker.worker.describe()
        for topic, check in _CHECKS.items():
            results = []
            try:
                for result in check(checker):
                    results.append(result)  # one by one: a check may fail halfway
            except HostLost:
                raise
            except UsageError as error:
                results.append(Result("starting again", CheckState.FAILED, str(error)))
            except Exception as error:  # a malformed description, or a device that is gone
                results.append(Result("", CheckState.FAILED, f"{type(error).__name__}: {first_line(error)}"))
                checker.restart()
            if results:
                yield topic, results
