"""The borrowed samples on disk, in a few files for each release of PyTorch or onnx.

Collecting them takes many seconds and imports much, so a child process does it, once. The files hold data
only. Each appears whole or not at all, so a run can start on the first while the others are being written,
and one that ends early leaves the next less to do.
"""

from __future__ import annotations

import atexit
import contextlib
import gzip
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import IO

from ..._dialects.features import FEATURES
from ..._errors import UsageError
from ..._program import Program, store
from ..._version import __version__
from .sample import BorrowedSample

PARTS = {name: features.sample_parts for name, features in FEATURES.items()}
_MOST_BYTES = 1 << 28
CANNOT_COLLECT = 3  # the child's exit status if there is no point in starting it again


def collector(dialect: str) -> str:
    """The module whose `collect(part, parts)` gives a dialect's samples."""
    return f"{__package__}.{FEATURES[dialect].sample_collector}"


def _folder_name(dialect: str) -> str:
    """The cache's folder. Its name changes with the package's release and with the collector's code."""
    here = Path(__file__)
    code = b"".join(
        here.with_stem(name).read_bytes() for name in ("sample", FEATURES[dialect].sample_collector)
    )
    digest = hashlib.sha256(code + __version__.encode()).hexdigest()
    package = FEATURES[dialect].package
    return re.sub(r"[^\w.+-]", "_", f"{package}-{version(package)}-{digest[:8]}")


def cache_root() -> Path:
    if chosen := os.environ.get("OPVET_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "opvet"


def part_file(folder: Path, part: int) -> Path:
    return folder / f"part-{part}.json.gz"


def write_part(folder: Path, part: int, samples: Iterable[BorrowedSample]) -> None:
    rows = [[s.op, s.dtype, s.dtypes, store.to_text(s.program)] for s in samples if s.program]
    unfinished = folder / f"part-{part}.{os.getpid()}.tmp"
    try:
        unfinished.write_bytes(gzip.compress(json.dumps(rows).encode(), 1))
        unfinished.replace(part_file(folder, part))
    finally:
        unfinished.unlink(missing_ok=True)


def _read_part(path: Path) -> list[BorrowedSample] | None:
    """None if the file is missing or damaged, which gzip's checksum tells."""
    try:
        with store.reading(path), gzip.open(path) as stream:
            return [
                BorrowedSample(
                    store.typed(op, str),
                    store.typed(dtype, str),
                    store.all_typed(dtypes, str),
                    partial(_parsed, str(path), text),
                )
                for op, dtype, dtypes, text in json.loads(stream.read(_MOST_BYTES))
            ]
    except UsageError:
        return None


@cache
def _parsed(path: str, text: str) -> Program | None:
    """Cached, so that a process which is sent one sample again and again has one Program for it."""
    try:
        with store.reading(Path(path)):
            return store.from_text(text)
    except UsageError:
        return None


class SampleCache:
    """One dialect's samples. Creating it starts a child that collects the missing ones. Thread-safe."""

    def __init__(self, dialect: str) -> None:
        self.dialect = dialect
        self.problems: list[str] = []  # why some samples are missing
        self._folders = [cache_root() / _folder_name(dialect)]  # read from any, written to the last
        self._parts: dict[int, list[BorrowedSample]] = {}
        self._lock = threading.RLock()
        self._child: subprocess.Popen[bytes] | None = None
        self._log: IO[bytes] | None = None
        self._asked: list[int] = []  # the parts that the child is to collect
        atexit.register(self.close)
        if missing := self._missing(0):
            self._start(missing)

    def close(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.kill()
            child.communicate()
        if self._log:
            self._log.close()

    def parts(self) -> Iterator[list[BorrowedSample] | None]:
        """The samples, part by part, and None for as long as the next part is still being collected."""
        for part in range(PARTS[self.dialect]):
            while not self._fetch(part):
                yield None
            yield self._parts[part]

    def _missing(self, first: int) -> list[int]:
        parts = range(first, PARTS[self.dialect])
        return [part for part in parts if not any(os.path.isfile(part_file(f, part)) for f in self._folders)]

    def _fetch(self, part: int) -> bool:
        """Try to load a part. True once it is loaded or given up; False while it is being collected."""
        with self._lock:
            if part in self._parts:
                return True
            status = self._child.poll() if self._child else 0  # before the file is looked for
            for folder in self._folders:
                if (samples := _read_part(part_file(folder, part))) is not None:
                    self._parts[part] = samples
                    return True
            if status is None:
                return False
            if part not in self._asked:
                self._start([part, *self._missing(part + 1)])
                return False
            self._give_up(self._asked if status == CANNOT_COLLECT else [part], status)
            return True

    def _give_up(self, parts: list[int], status: int) -> None:
        said = f"its process ended with status {status}"
        if self._log and status == CANNOT_COLLECT:
            self._log.seek(0)
            said = "".join(self._log.read().decode(errors="replace").strip().splitlines()[-1:])[:300]
        self.problems.append(
            f"Some of the samples that come with {FEATURES[self.dialect].package} could not be collected, "
            f"so fewer operators were checked: {said}"
        )
        for part in parts:
            self._parts.setdefault(part, [])
        self._asked = []  # a new child is asked for the parts after the one that failed

    def _start(self, parts: list[int]) -> None:
        self.close()
        self._asked = parts
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        package_root = Path(__file__).parents[3]
        command = (
            f"import sys; sys.path[0] = {str(package_root)!r}; from {__package__}.collect import main; main()"
        )
        # With one thread and no GPU, every machine collects the same samples.
        settings = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONHASHSEED": "0"}
        arguments = (collector(self.dialect), self._writable_folder(), PARTS[self.dialect], *parts)
        self._child = subprocess.Popen(
            [sys.executable, "-c", command, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=self._log,
            env={**os.environ, **settings},
            start_new_session=True,
        )

    def _writable_folder(self) -> Path:
        """The cache, or if that cannot be written to, a folder for this run alone."""
        with contextlib.suppress(OSError):
            self._folders[-1].mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self._folders[-1]):
                return self._folders[-1]
        self._folders.append(Path(tempfile.mkdtemp(prefix="opvet-samples-")))
        atexit.register(shutil.rmtree, self._folders[-1], ignore_errors=True)
        return self._folders[-1]
