"""Releases of a package, each in a cached virtual environment. pip does the fetching, by its own settings."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

import filelock
from packaging.version import InvalidVersion, Version

from .._cases.borrowed.cache import cache_root
from .._errors import OutOfTime, UsageError

_READY = "opvet-ready"
_SOURCES = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS", "PIP_CONFIG_FILE")
# The user's settings say where packages come from. These override those that say what is installed, or where.
_OVERRIDES = {
    f"PIP_{name}": "0"
    for name in [
        "DRY_RUN",
        "JSON",
        "NO_DEPS",
        "PRE",
        "QUIET",
        "REQUIRE_HASHES",
        "REQUIRE_VENV",
        "REQUIRE_VIRTUALENV",
        "USER",
    ]
} | {"PIP_CONSTRAINT": os.devnull, "PIP_REQUIREMENT": os.devnull}
_UNSET = ("PYTHONPATH", "PIP_PYTHON", "PIP_ROOT")
_OLDEST_PIP = Version("22.3")  # which can install into another interpreter
_SITES = (
    "import json, site, sys, sysconfig; user = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE); "
    "print(json.dumps([sys.version, sysconfig.get_path('purelib'), user + site.getsitepackages()]))"
)


class NotInstalled(Exception):
    """A release could not be installed. The message says why."""


class Environments:
    """The cached environments for one interpreter. Once `deadline()` has passed, methods raise OutOfTime."""

    def __init__(self, python: str, deadline: Callable[[], float]) -> None:
        self.folder = cache_root().absolute() / "releases"
        self._python, self._deadline = python, deadline

    def releases(self, package: str) -> tuple[list[Version], list[Version]]:
        """The final releases that pip offers for the interpreter, and the others that its sources have.

        Both come oldest first. Raises UsageError.
        """
        # Only the log names the files that pip leaves out, and no setting makes the log quiet.
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, "log")
            try:
                self._run(*self._pip, "index", "versions", package, "--log", str(log))
            except NotInstalled as error:
                raise UsageError(
                    f"pip lists no release of {package} for {self._python} ({error}). Check the name, and "
                    f"that `pip index versions {package}` works; PIP_INDEX_URL and PIP_FIND_LINKS name other "
                    "sources."
                ) from error
            said = unquote(log.read_text(encoding="utf-8", errors="replace"))
        offered = _final("".join(re.findall("Available versions: (.*)", said)[:1]).split(","))
        name = "[-_.]+".join(map(re.escape, package.split("-")))
        files = re.findall(rf"(?i)/{name}-(\d[^-/\s]*?)(?:-[^/\s]+\.whl|\.tar\.gz|\.zip)\b", said)
        return sorted(offered), sorted(_final(files) - offered)

    def interpreter(self, requirement: str, beneath: str | None = None) -> str:
        """The path of an interpreter that has this requirement and its dependencies. Raises NotInstalled.

        Whatever else it is asked to import, such as a plug-in, comes from the interpreter `beneath`.
        """
        beneath = beneath or self._python
        release, _, sites = json.loads(self._run(beneath, "-E", "-c", _SITES, cwd=self._made_folder()))
        with self._building(requirement, beneath, release) as (folder, is_new):
            python = _python_in(folder)
            if is_new:
                self._run(self._python, "-I", "-m", "venv", "--without-pip", str(folder))
                # Building a runtime from source would take hours, and would not give what users have.
                wheels = ("--only-binary", ":all:", "--no-compile", "--no-input", "--quiet")
                place = ("--target=", "--prefix", str(folder))  # whatever pip's settings say
                self._run(*self._pip, "--python", python, "install", *place, *wheels, requirement)
                own = Path(json.loads(self._run(python, "-I", "-c", _SITES))[1])
                lines = [f"import site; site.addsitedir({site!a})\n" for site in sites]
                (own / "zz_opvet_beneath.pth").write_text("".join(lines), encoding="ascii")
        return python

    @cached_property
    def _pip(self) -> tuple[str, ...]:
        """The command for pip. An interpreter without one, as uv makes them, gets Python's bundled pip."""
        with contextlib.suppress(NotInstalled, InvalidVersion):
            asking = "import pip; print(pip.__version__)"
            if Version(self._run(self._python, "-I", "-c", asking)) >= _OLDEST_PIP:
                return self._python, "-I", "-m", "pip", "--disable-pip-version-check"
        try:
            with self._building("pip", self._python) as (folder, is_new):
                if is_new:
                    self._run(self._python, "-I", "-m", "venv", str(folder))
        except NotInstalled as error:
            raise UsageError(
                f"{self._python} has no pip {_OLDEST_PIP} or later ({error}). Install it."
            ) from error
        return _python_in(folder), "-I", "-m", "pip", "--disable-pip-version-check"

    def _made_folder(self) -> Path:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._unwritable(error) from error
        return self.folder

    def _unwritable(self, error: OSError) -> UsageError:
        return UsageError(
            f"Cannot write to {self.folder}: {error.strerror}. Set OPVET_CACHE to another folder."
        )

    @contextlib.contextmanager
    def _building(self, name: str, *key: str) -> Iterator[tuple[Path, bool]]:
        """An environment's folder, and whether it is yet to be filled. A half-made one is never used."""
        digest = hashlib.sha256(repr((name, key, list(map(os.getenv, _SOURCES)))).encode()).hexdigest()
        folder = self._made_folder() / f"{re.sub(r'[^A-Za-z0-9._]+', '-', name)}-{digest[:8]}"
        try:
            with filelock.FileLock(f"{folder}.lock", self._seconds() or -1):
                if (folder / _READY).exists():
                    yield folder, False
                    return
                shutil.rmtree(folder, ignore_errors=True)
                try:
                    yield folder, True
                    (folder / _READY).touch()
                except BaseException:
                    shutil.rmtree(folder, ignore_errors=True)
                    raise
        except filelock.Timeout:
            raise OutOfTime from None
        except OSError as error:
            raise self._unwritable(error) from error

    def _seconds(self) -> float | None:
        left = self._deadline() - time.monotonic()
        if left <= 0:
            raise OutOfTime
        return None if left == float("inf") else left

    def _run(self, *command: str, cwd: Path | None = None) -> str:
        """Run a command, and give what it prints. Raises NotInstalled if it fails."""
        seconds = self._seconds()
        with subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=cwd,
            env={key: value for key, value in os.environ.items() if key not in _UNSET} | _OVERRIDES,
            errors="replace",
            start_new_session=True,
        ) as process:
            try:
                said, complaint = process.communicate(timeout=seconds)
            except BaseException as error:
                with contextlib.suppress(OSError):  # pip runs itself again in the other interpreter
                    os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()
                if isinstance(error, subprocess.TimeoutExpired):
                    raise OutOfTime from None
                raise
        if process.returncode:
            lines = complaint.strip().splitlines() or [f"exit status {process.returncode}"]
            errors = [line.removeprefix("ERROR: ") for line in lines if line.startswith("ERROR: ")]
            telling = [line for line in errors if not line.startswith(("Ignored", "Could not find"))]
            raise NotInstalled((telling or errors or lines[-1:])[0][:200])
        return said


def _final(texts: Iterable[str]) -> set[Version]:
    found = set()
    for text in texts:
        with contextlib.suppress(InvalidVersion):
            found.add(Version(Version(text).public))
    return {release for release in found if not release.is_prerelease}


def _python_in(folder: Path) -> str:
    return str(folder / "Scripts" / "python.exe" if os.name == "nt" else folder / "bin" / "python")
