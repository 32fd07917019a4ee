"""Lets the user's files, which opvet runs for the reference, import what only `--python` has installed.

Only packages of pure Python are lent. A compiled one is built for that Python and that PyTorch.
"""

from __future__ import annotations

import json
import re
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FrameType

from .._backends.registry import BackendSpec, shell_word
from .._errors import UsageError

# Prints the folders or the file of a module, without importing it. An editable install is found too.
_LOCATE = """
import importlib.util, json, sys
del sys.path[:not getattr(sys.flags, "safe_path", False)]
spec = importlib.util.find_spec(sys.argv[1])
print(json.dumps(list(spec.submodule_search_locations or [spec.origin] * spec.has_location) if spec else []))
"""
_COMPILED = (".so", ".pyd")
_OPVET = Path(__file__).parents[1]


class PackageLender:
    """The last of the import system's finders, while its `with` block lasts."""

    def __init__(self, backend: BackendSpec) -> None:
        self._is_remote = bool(backend.ssh)  # another machine lends nothing
        self._python = sys.executable if self._is_remote else backend.python
        self._places: dict[str, list[Path]] = {}  # of each module that was asked for, in order
        self._lent: set[str] = set()
        own = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
        self._own = [_OPVET, *map(Path, own)]

    def __enter__(self) -> PackageLender:
        self._wrote_no_bytecode = sys.dont_write_bytecode
        if self._python != sys.executable:
            sys.meta_path.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        sys.dont_write_bytecode = self._wrote_no_bytecode
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        """The hook of the import system."""
        if path is not None or not self._is_users(sys._getframe(1)):
            return None
        if name not in self._places:
            self._places[name] = self._locate(name)
        places = self._places[name]
        if any(file.suffix in _COMPILED for place in places for file in (place, *place.rglob("*"))):
            return None
        if spec := PathFinder.find_spec(name, [str(place.parent) for place in places]):
            sys.dont_write_bytecode = True  # nothing is to be written into the other environment
            self._lent.add(name)
        return spec

    def find_distributions(
        self, context: metadata.DistributionFinder.Context
    ) -> Iterator[metadata.Distribution]:
        """The hook of `importlib.metadata`, where many a package looks up its own version."""
        for name in list(self._lent) if context.name else ():
            yield from self._distributions(name, context.name)

    def explain(self, error: UsageError) -> None:
        """If a user's file failed for want of a package, raise a UsageError that says how to supply it."""
        cause: BaseException | None = error.__cause__
        while cause and not isinstance(cause, ModuleNotFoundError):
            cause = cause.__cause__
        if not isinstance(cause, ModuleNotFoundError) or "pip install" in str(error):
            return
        failure = str(error).partition(" Fix it ")[0]
        missing = (cause.name or "").partition(".")[0]
        if self._python == sys.executable:
            other = ", or name the interpreter that has it with --python"
            cure = " too, since the reference runs on this machine" if self._is_remote else other
            raise UsageError(
                f"{failure} It ran in {sys.executable}. Install the package there{cure}."
            ) from error
        if not (self._places.get(missing) or isinstance(cause, metadata.PackageNotFoundError)):
            return
        # The library that the file imported brings all that it needs in turn.
        names = [name for name in self._places if name in self._lent or name == missing]
        wanted = [_requirement(each) for name in names for each in self._distributions(name)]
        command = " ".join(map(shell_word, dict.fromkeys(wanted)))
        cure = f": {shell_word(sys.executable)} -m pip install {command}" if wanted else "."
        raise UsageError(
            f"{failure} opvet runs the file too, for the reference, and cannot load compiled packages from "
            f"the environment of --python. Install them in opvet's own{cure}"
        ) from error

    def _is_users(self, frame: FrameType | None) -> bool:
        """Whether the user's code asks. The optional imports of opvet's own libraries are lent nothing."""
        while frame and str(frame.f_globals.get("__name__")).startswith(("importlib", "_frozen_importlib")):
            frame = frame.f_back
        file = frame.f_code.co_filename if frame else "<none>"
        return not file.startswith("<") and not any(map(Path(file).is_relative_to, self._own))

    def _locate(self, name: str) -> list[Path]:
        try:
            done = subprocess.run([self._python, "-B", "-c", _LOCATE, name], capture_output=True, timeout=60)
            return [Path(place) for place in json.loads(done.stdout.splitlines()[-1])]
        except (OSError, subprocess.SubprocessError, ValueError, IndexError):
            return []  # the backend's start says what is wrong with this interpreter

    def _distributions(self, module: str, name: str | None = None) -> Iterator[metadata.Distribution]:
        """Those that installed a module. An editable install lists none of its files, so it is left out."""
        for place in self._places[module][:1]:
            context = metadata.DistributionFinder.Context(name=name, path=[str(place.parent)])
            for each in metadata.MetadataPathFinder().find_distributions(context):
                if any(file.parts[0] == place.name for file in each.files or ()):
                    yield each


def _requirement(distribution: metadata.Distribution) -> str:
    """The same release, unless it would bring its own PyTorch, as torchvision does."""
    pins_torch = any(re.match(r"torch *\(? *==", each) for each in distribution.requires or ())
    release = distribution.version.partition("+")[0]
    return distribution.name if pins_torch else f"{distribution.name}=={release}"
