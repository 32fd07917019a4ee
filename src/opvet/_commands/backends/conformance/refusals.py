"""Checks that an adapter declines what it cannot run. Otherwise a pass may have checked nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ...._backends import BackendSpec, ReplyStatus, Worker
from ...._backends.check import Checker
from ...._dialects.conformance import conformance_samples
from ...._errors import UsageError
from ...._judge import Verdict
from . import samples
from .result import CheckState, Result

_HOSTS = ("cpu", "ref", "reference", "host")  # these devices are the CPU, so they cannot fall back to it
_NOWHERE = "opvet_no_such_thing"


def _declines(checker: Checker, subject: str, case: Mapping[str, Any], harm: str) -> Result:
    reply = checker.ask(samples.difference(checker.backend.dialect), case)
    if reply.status is ReplyStatus.DECLINED or reply.left_out:
        return Result(f"declines {subject}")
    if reply.ran:
        return Result(subject, CheckState.FAILED, f"it gave a result, so {harm}")
    error = " ".join(reply.reason.split())[:300]
    return Result(
        subject, CheckState.FAILED, f"it would count as a crash, where it should be declined: {error}"
    )


def decline(checker: Checker) -> Iterator[Result]:
    """An unknown operator must be declined, and the next case must run."""
    name = checker.backend.dialect
    case = conformance_samples(name).unknown_operator(samples.difference(name))
    yield _declines(checker, "an operator that no runtime has", case, "it does not run what it is given")
    after = checker.check(samples.difference(name))
    if after.verdict.faulty:
        yield Result("the next case", CheckState.FAILED, after.reason)
    elif after.verdict is Verdict.OK:
        yield Result("runs the next case")


def placement(checker: Checker) -> Iterator[Result]:
    """What only the CPU can run must be declined, and an unknown device refused."""
    backend, spec = checker.backend, checker.worker.spec
    harm = f"what runs on the CPU would pass for {backend.device}"
    silent = f"the device runs it without a warning, so {harm}. Turn off its fallback if it has one"
    if backend.device.lower().partition(":")[0] in _HOSTS:
        yield Result("the device is the host")
    else:
        program = samples.difference(backend.dialect)
        for each in conformance_samples(backend.dialect).host_cases(
            program, backend.host_only, backend.fuses
        ):
            if each.avoidable:
                yield _declines(checker, each.subject, each.case, harm)
            elif checker.ask(program, each.case).ran:
                yield Result("CPU fallback", CheckState.WARNING, silent)
            else:
                yield Result(f"declines {each.subject}")
    yield _refuses(replace(spec, device=_NOWHERE), "an unknown device", "a misspelt one would seem to pass")


def unknown_option(checker: Checker) -> Iterator[Result]:
    """The backend should refuse to start with an option that it does not have."""
    spec = checker.worker.spec
    changed = replace(spec, options={**spec.options, _NOWHERE: "1"})
    yield _refuses(changed, "an unknown option", "a misspelt one goes unnoticed")


def _refuses(spec: BackendSpec, what: str, harm: str) -> Result:
    with Worker(spec) as worker:
        try:
            worker.describe()
        except UsageError:
            return Result(f"refuses {what}")
    return Result(what, CheckState.WARNING, f"it is accepted, so {harm}")
