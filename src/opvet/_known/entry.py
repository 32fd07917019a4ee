"""One known failure: where it holds, and what it covers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from .._diagnose.finding import Stage
from .._errors import UsageError
from .._judge import Outcome, Symptom, Verdict
from .._program import Program, store
from .._program.trigger import Trigger
from .._report.harmless import require_harmless
from .._report.target import Target
from . import schemas


@dataclass(frozen=True, eq=False)
class Entry:
    """One `[[known]]` table of a file. A field that is empty sets no limit."""

    name: str
    trigger: Trigger
    file: Path
    lines: Mapping[str, int]  # of each key, and of the entry itself under ""
    backends: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    versions: Mapping[str, SpecifierSet] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    verdict: Verdict | None = None
    symptom: Symptom | None = None
    stage: Stage = Stage.RUNTIME
    reason: str = ""
    rate: float = 1.0
    case: str = ""  # as `store.to_text` gives it

    def error(self, key: str, problem: str) -> UsageError:
        return mistake(self.file, self.lines.get(key, self.lines[""]), problem)

    def bound(self) -> Entry:
        """The entry, ready for matching. Raises UsageError for a name that its operators lack."""
        key = "op"
        try:
            schemas.bound(Trigger((self.trigger.operators,)))
            key = "trigger"
            return replace(self, trigger=any_of(map(schemas.bound, self.trigger.ways)))
        except ValueError as error:
            raise self.error(key, str(error)) from error

    def program(self) -> Program | None:
        """Its stored case. Raises UsageError if that is damaged."""
        if not self.case:
            return None
        try:
            with store.reading(self.file):
                program = store.from_text(self.case)
                require_harmless(program)
        except UsageError as error:
            problem = "`case` is damaged. Delete that key, or write the entry again with --write-known"
            raise self.error("case", problem) from error
        return program

    def is_for(self, backend: str) -> bool:
        """Whether it may hold on this backend, on one device or another."""
        runtime = backend.partition(":")[0]
        return not self.backends or any(name.partition(":")[0] == runtime for name in self.backends)

    def mismatch(self, target: Target) -> str:
        """Why it does not hold on this backend; empty if it does."""
        runtime, _, device = target.name.partition(":")
        parts = [name.partition(":") for name in self.backends]
        if parts and not any(name == runtime and _is_device(device, own or "*") for name, _, own in parts):
            return f"it is for {' or '.join(self.backends)}"
        if self.devices and not any(_is_device(device, own) for own in self.devices):
            return f"it is for the device {' or '.join(self.devices)}, and this is {device or 'unnamed'}"
        for package, wanted in self.versions.items():
            if package not in target.versions:
                return f"it is for {package} {wanted}, and the backend has only {target.releases}"
            if not _is_within(target.versions[package], wanted):
                return f"it is for {package} {wanted}, and this is {target.versions[package]}"
        for key, pattern in self.environment.items():
            if key not in target.environment:
                return f"the backend's environment has no {key!r}, only {', '.join(target.environment)}"
            if not _is_like(target.environment[key], pattern):
                return f"it is for {key} {pattern!r}, and this is {target.environment[key]!r}"
        return ""

    def expects(self, outcome: Outcome) -> bool:
        """Whether a faulty case fails in the listed way. An entry for `wrong` covers `imprecise` too."""
        milder = (self.verdict, outcome.verdict) == (Verdict.WRONG, Verdict.IMPRECISE)
        return (milder or self.verdict in (None, outcome.verdict)) and self.symptom in (None, outcome.symptom)


def any_of(ways: Iterable[Trigger]) -> Trigger:
    """The trigger that is met where one of these alternatives is."""
    first, *others = ways
    return replace(first, others=tuple(others))


def mistake(file: Path, line: int, problem: str) -> UsageError:
    """The error for a mistake in a known-failure file."""
    return UsageError(f"{file}, line {line}: {problem}{'' if problem.endswith(('.', '?')) else '.'}")


def _is_like(text: str, pattern: str) -> bool:
    return text.lower() == pattern.lower() or fnmatchcase(text.lower(), pattern.lower())


def _is_device(device: str, pattern: str) -> bool:
    """`cuda` stands for `cuda:1` too, and `CUDA` for `CUDAExecutionProvider`."""
    device, pattern = (text.lower().replace("executionprovider", "") for text in (device, pattern))
    return _is_like(device, pattern) or _is_like(device.partition(":")[0], pattern)


def _is_within(version: str, wanted: SpecifierSet) -> bool:
    """A nightly counts as the release that it leads to. A version that cannot be read stays in range."""
    try:
        parsed = Version(version)
    except InvalidVersion:
        return True
    readings = [parsed, *([Version(parsed.base_version)] if parsed.is_prerelease else [])]
    return any(wanted.contains(reading, prereleases=True) for reading in readings)
