"""What two runs must share to be parts of one sweep: all that decides its cases and their verdicts."""

from __future__ import annotations

import hashlib
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

from .._cases.plan import SweepRequest, fingerprint
from .._cases.shards import Shard
from .._dialects import FEATURES
from .._report import seal
from .._report.target import Target
from .._version import __version__


@dataclass(frozen=True)
class SweepConfig:
    """The options, releases and backend of a sweep, as the first line of its journal holds them."""

    ops: tuple[str, ...]
    dtypes: tuple[str, ...]
    like: str
    giant: bool
    cases: int | None
    seed: int
    shard: Shard
    seconds: float | None
    generator: Mapping[str, str]  # the releases that decide the plan: opvet's, and PyTorch's or onnx's
    digests: Mapping[str, str]  # of the model and the preloads, by path: paths differ between machines
    backend: Target
    plan: str = ""  # its `fingerprint`; it may be missing

    @staticmethod
    def of(
        request: SweepRequest, seed: int, shard: Shard, seconds: float | None, backend: Target, dialect: str
    ) -> SweepConfig:
        """The config of a sweep that starts on this machine."""
        like, package = str(request.like or ""), FEATURES[dialect].package
        return SweepConfig(
            tuple(request.ops),
            tuple(request.dtypes),
            like,
            request.giant,
            request.cases,
            seed,
            shard,
            seconds,
            {"opvet": __version__, package: version(package)},
            _digests(like, *backend.preloads),
            # Never empty, so that whoever merges this run does not seal its code as their own.
            replace(backend, seal=seal.seal_of(backend) or "none"),
            fingerprint(),
        )

    def on(self, backend: Target) -> SweepConfig:
        """The same cases on a backend of this machine."""
        return replace(self, backend=backend, digests={**self.digests, **_digests(*backend.preloads)})

    def difference(self, other: SweepConfig) -> tuple[str, str] | None:
        """The first setting that differs, as each config has it. The shard and the time may differ."""
        pairs = zip(self._stated(), other._stated(), strict=True)
        return next(((own, theirs) for own, theirs in pairs if own != theirs), None)

    def command(self) -> str:
        """The command line that starts this sweep."""
        backend = self.backend
        given = [
            ("-b", backend.name),
            ("--ssh", backend.ssh),
            ("--python", backend.python),
            *(("--preload", preload) for preload in backend.preloads),
            *(("--option", f"{key}={value}") for key, value in backend.options.items()),
            ("--ops", ",".join(self.ops)),
            ("--dtypes", ",".join(self.dtypes)),
            ("--like", self.like),
            ("--cases", self.cases),
            ("--time", self.seconds and f"{self.seconds:g}"),
            ("--seed", self.seed),
            ("--shard", self.shard.count > 1 and self.shard),
        ]
        words = [str(word) for option, value in given if value for word in (option, value)]
        return shlex.join(["opvet", "sweep", *words, *["--giant"] * self.giant])

    def _stated(self) -> list[str]:
        backend = self.backend
        options = {
            "-b": re.sub(r"(:.+)[:.][0-9]+$", r"\1", backend.name),  # two cards of one kind are one backend
            "--ops": ",".join(sorted(set(self.ops))),
            "--dtypes": ",".join(sorted(set(self.dtypes))),
            "--like": self._file(self.like),
            "--cases": str(self.cases or ""),
            "--seed": str(self.seed),
            "--preload": ", ".join(map(self._file, backend.preloads)),
            "--option": " ".join(f"{key}={value}" for key, value in sorted(backend.options.items())),
        }
        return [
            *(f"{option} {value}" if value else f"no {option}" for option, value in options.items()),
            "--giant" if self.giant else "no --giant",
            backend.releases,
            "cases made by " + " and ".join(f"{name} {release}" for name, release in self.generator.items()),
            f"the plan {self.plan or 'of an earlier opvet'}",
        ]

    def _file(self, name: str) -> str:
        return f"of a file with the SHA-256 {self.digests[name]}..." if name in self.digests else name


def _digests(*names: str) -> dict[str, str]:
    return {name: _digest(Path(name)) for name in names if Path(name).is_file()}


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            # A checkout on Windows has other line ends.
            digest.update(block.replace(b"\r", b"") if path.suffix == ".py" else block)
    return digest.hexdigest()[:12]
