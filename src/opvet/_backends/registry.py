"""Which backends there are, and what the user asked of one."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path

from .._errors import UsageError, did_you_mean
from .ssh import command
from .worker.adapters import ort_providers

# Each has an adapter of the same name in `worker/adapters`. The text says how to install its runtime.
_BUILT_IN = {
    "onnxruntime": "pip install onnxruntime",
    "torch": "pip install torch",
    "inductor": "pip install torch, and install a C++ compiler",
    "openvino": "pip install openvino",
    "tinygrad": "pip install tinygrad, and install clang",
    "executorch": "pip install executorch",
    "migraphx": "install MIGraphX from ROCm, and put /opt/rocm/lib on PYTHONPATH",
    "tvm": "pip install apache-tvm onnx",
    "iree": "pip install iree-base-compiler iree-base-runtime onnx",
    "litert": "pip install litert-torch",
    "mnn": "pip install MNN",
    "torch_onnx": "pip install torch onnx onnxscript",
}


EXPORTER = "torch_onnx"  # its devices are PyTorch's two exporters


def _plug_ins() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group="opvet.backends")}


def backend_names() -> list[str]:
    """The built-in backends, then those that installed packages add."""
    return list(dict.fromkeys([*_BUILT_IN, *sorted(_plug_ins())]))


def install_hint(spec: BackendSpec) -> str:
    """How to get a backend's runtime into its interpreter, as words for an error message."""
    hint = _BUILT_IN.get(spec.name, "see the package that provides this backend")
    if spec.name == "onnxruntime":
        hint = f"pip install {ort_providers.packages(spec.device)}"
    # A bare `pip` may be that of another environment, such as the one under test.
    hint = hint.replace("pip install", f"{shell_word(spec.python)} -m pip install")
    return f"on {spec.ssh}, {hint}" if spec.ssh else hint


def shell_word(text: str) -> str:
    """A path or a name, quoted for a command that the user is to run."""
    return subprocess.list2cmdline([text]) if os.name == "nt" else shlex.quote(text)


def _file_of(module: str) -> str | None:
    """Where a module lies, found without importing its packages: they may import the runtime."""
    top, *rest = module.split(".")
    spec = find_spec(top)
    for part in rest:
        folders = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(part, list(folders)) if folders else None
    return spec.origin if spec else None


@dataclass(frozen=True)
class BackendSpec:
    """All that it takes to start a worker."""

    name: str
    device: str = ""
    python: str = sys.executable
    preloads: tuple[str, ...] = ()  # absolute paths, or module names
    options: Mapping[str, str] = field(default_factory=dict)
    ssh: str = ""  # the host that it runs on, where `python` then lies; empty for this machine

    @staticmethod
    def parse(
        backend: str,
        python: str | os.PathLike[str] | None = None,
        preloads: Iterable[str | os.PathLike[str]] = (),
        options: Mapping[str, object] | None = None,
        ssh: str | None = None,
    ) -> BackendSpec:
        """From `--backend`, `--python`, `--preload`, `--option` and `--ssh`. Raises UsageError."""
        name, _, device = backend.partition(":")
        if name not in _BUILT_IN and name not in _plug_ins():
            names = backend_names()
            guess = did_you_mean(name.lower(), names)
            raise UsageError(
                f"There is no backend {name!r}.{guess} Choose from {', '.join(names)}, with any device after "
                "a colon, as in torch:cuda. `opvet backends` shows which are usable here."
            )
        settings = {key: str(value) for key, value in (options or {}).items()}
        host = "" if ssh is None else command.checked_host(ssh)
        interpreter = _remote_interpreter(python) if host else _interpreter(python)
        return BackendSpec(name, device, interpreter, tuple(map(_preload, preloads)), settings, host)

    def __str__(self) -> str:
        return f"{self.name}:{self.device}" if self.device else self.name

    @property
    def is_host(self) -> bool:
        """Whether it runs PyTorch's CPU kernels, as opvet's own process does."""
        return str(self) in ("torch", "torch:cpu")

    @property
    def interpreter(self) -> str:
        """Its Python, as words for an error message."""
        return f"{self.python} on {self.ssh}" if self.ssh else self.python

    def require_local(self, what: str, instead: str) -> None:
        """Raise UsageError if it runs on another machine. `instead` is a sentence that says what to do."""
        if self.ssh:
            raise UsageError(f"{what} does not work with --ssh. {instead}")

    @property
    def adapter(self) -> str:
        """A module of the worker's package, or the path of a plug-in's file."""
        if self.name in _BUILT_IN:
            return f".adapters.{self.name}"
        module = _plug_ins()[self.name].module
        path = _file_of(module)
        if path is None:
            raise UsageError(
                f"The backend {self.name!r} names a module {module!r} that is gone. Reinstall it."
            )
        return path


# By dialect, the backend that gives a second opinion when another one disagrees with the reference.
WITNESSES = {"onnx": BackendSpec("onnxruntime", options={"graph_optimization_level": "ORT_DISABLE_ALL"})}


def _interpreter(python: str | os.PathLike[str] | None) -> str:
    if python is None:
        return sys.executable
    found = shutil.which(os.path.expanduser(python))
    if found is None:
        raise UsageError(
            f"--python {python} is not a program. Name an interpreter, such as .venv/bin/python."
        )
    return os.path.abspath(found)  # not resolved: a virtual environment's interpreter is a link


def _remote_interpreter(python: str | os.PathLike[str] | None) -> str:
    path = command.PYTHON if python is None else os.fspath(python)
    command.program_word(path)  # which refuses a bad one before anything starts
    return path


def _preload(preload: str | os.PathLike[str]) -> str:
    path, text = Path(preload).expanduser(), os.fspath(preload)
    if path.is_file():
        return os.path.abspath(path)
    if text.endswith(".py") or not all(part.isidentifier() for part in text.split(".")):
        raise UsageError(f"--preload {text}: no such file. Name a Python file or an importable module.")
    return text
