"""The backend as a report and a finding remember it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from .._backends import BackendSpec, Description
from .._backends.check.witness import notes_on_witness
from . import text


@dataclass(frozen=True)
class Target:
    """The backend that was checked, with all that is needed to run a finding on it again."""

    name: str  # with its device, as `--backend` takes it
    versions: Mapping[str, str] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, str] = field(default_factory=dict)
    preloads: tuple[str, ...] = ()
    python: str = ""  # the backend's interpreter, if it is not opvet's own
    script: Mapping[str, str] = field(default_factory=dict)  # the adapter's lines of a repro; not stored
    patience: float = Description.patience  # seconds after which a small case is hung; not stored
    seal: str = ""  # as stored: see `seal.is_own`
    exports: bool = False  # whether it is an exporter; not stored
    notes: tuple[str, ...] = ()  # for the report of a run on it; not stored
    ssh: str = ""  # the host that it ran on, where `python` lies

    @staticmethod
    def of(spec: BackendSpec, description: Description | None) -> Target:
        """`description` is None if the backend never started."""
        known = description or Description("", spec.device, {})
        return Target(
            f"{spec.name}:{known.device}" if known.device else spec.name,
            {package: str(version) for package, version in known.versions.items()},
            {key: str(value) for key, value in known.environment.items()},
            dict(spec.options),
            spec.preloads,
            "" if spec.python == BackendSpec.python and not spec.ssh else spec.python,
            known.script,
            known.patience,
            exports=known.exports,
            notes=(*map(str, known.notes), *notes_on_witness(spec, known.dialect)),
            ssh=spec.ssh,
        )

    @property
    def releases(self) -> str:
        return text.releases(self.versions)
