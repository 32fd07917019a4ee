"""Checks what an adapter says of itself. Reports and repros rely on it."""

from __future__ import annotations

import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...._backends import ReplyStatus, Worker
from ...._backends.check import Checker
from ...._backends.check.subnormals import FLOATS
from ...._backends.worker.contract import Switch
from ...._diagnose.finding import Finding
from ...._dialects import dialect
from ...._errors import UsageError
from ...._judge import Outcome, Verdict, judge
from ...._report.repro import REPRO_FILE, repro_files
from ...._report.target import Target
from . import samples
from .result import CheckState, Result

_START_SECONDS = 300


def description(checker: Checker) -> Iterator[Result]:
    backend, asked = checker.backend, checker.worker.spec.device.lower()
    named = backend.device.lower()
    if not named or not (asked.startswith(named) or named.startswith(asked)):
        yield Result(
            "device", CheckState.FAILED, f"it names {backend.device!r}, where {asked!r} was asked for"
        )
    else:
        yield Result(Target.of(checker.worker.spec, backend).name)
    yield Result(f"{backend.dialect} dialect")


def versions(checker: Checker) -> Iterator[Result]:
    if not checker.backend.versions:
        yield Result("", CheckState.FAILED, "it states none, so no report could say which release is faulty")
    for package, version in checker.backend.versions.items():
        if any(map(str.isdigit, str(version))):
            yield Result(f"{package} {version}")
        else:
            yield Result(package, CheckState.WARNING, f"{version!r} is no release that a report could name")


def subnormals(checker: Checker) -> Iterator[Result]:
    """What the probe finds. Either answer is allowed."""
    backend, precision = checker.backend, checker.check(samples.difference(checker.backend.dialect)).precision
    if not backend.exports:
        flushed = [
            name for name in FLOATS if checker.subnormals.flushes(backend.dialect, name, precision, {})
        ]
        yield Result(f"flushed to 0 in {' and '.join(flushed)}" if flushed else "not seen to be flushed")


def _flattened(offered: Sequence[Switch]) -> list[Switch]:
    return [each for switch in offered for each in (switch, *_flattened(switch.get("finer", ())))]


def _with_switch(checker: Checker, switch: Switch) -> Outcome:
    program, spec = samples.difference(checker.backend.dialect), checker.worker.spec
    if not switch.get("restart"):
        return checker.check(program, options=switch["options"])
    try:
        with Checker(Worker(replace(spec, options={**spec.options, **switch["options"]}))) as other:
            return other.check(program)
    except UsageError as error:
        return Outcome(Verdict.UNSUPPORTED, str(error))


def switches(checker: Checker) -> Iterator[Result]:
    """A switch that does not work is only a warning, since it can never be named as a cure."""
    working = 0
    for switch in _flattened(checker.backend.switches):
        outcome = _with_switch(checker, switch)
        if outcome.verdict is Verdict.OK:
            working += 1
        else:
            setting = " ".join(f"{key}={value}" for key, value in switch["options"].items())
            yield Result(setting, CheckState.WARNING, f"a subtraction is {outcome.verdict}: {outcome.reason}")
    if working:
        yield Result(f"{working} accepted")


def kernels(checker: Checker) -> Iterator[Result]:
    """Asking for the generated source must not make the adapter fail."""
    program = samples.difference(checker.backend.dialect)
    reply = checker.ask(program, dialect(program.dialect).encode(program, None), want_kernel=True)
    if reply.status is ReplyStatus.FAILED:
        yield Result("", CheckState.FAILED, reply.reason)
    yield from map(Result, reply.kernel)


def repro(checker: Checker) -> Iterator[Result]:
    """A repro of a made-up finding must run on the adapter's own lines, and see that the fault is gone."""
    backend, spec = checker.backend, checker.worker.spec
    if spec.ssh:
        yield Result(REPRO_FILE, CheckState.WARNING, "it was not tried, since that is not done over --ssh")
        return
    program = samples.difference(backend.dialect)
    real = checker.check(program)
    if real.verdict is not Verdict.OK:
        return
    expected = dialect(backend.dialect).evaluate(program)
    zeros = {name: np.zeros_like(values) for name, values in real.actual.items()}
    outcome = judge(program, expected, zeros, real.precision, lambda: None)
    with tempfile.TemporaryDirectory() as folder:
        for name, content in repro_files(
            Finding("check", program, outcome), Target.of(spec, backend)
        ).items():
            Path(folder, name).write_bytes(content)
        done = subprocess.run(
            [spec.python, str(Path(folder, REPRO_FILE))],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_START_SECONDS + backend.patience,
        )
    if done.returncode == 0:
        yield Result(f"{REPRO_FILE} runs by itself")
    else:
        said = (done.stderr if done.returncode != 1 else done.stdout).strip().splitlines() or ["nothing"]
        yield Result(
            REPRO_FILE, CheckState.FAILED, f"it exits {done.returncode} where all is well: {said[-1][:300]}"
        )
