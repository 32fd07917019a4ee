"""Set up a saved run's backend again. Its interpreter, its preloads and some options can run any code."""

from __future__ import annotations

import os
import re
import shlex
from dataclasses import replace

from ..._backends import BackendSpec
from ..._backends.ssh.command import PYTHON
from .. import seal
from ..target import Target

# Some options name a file to write, a library to load, or a compiler or another program to run.
_REACHES_OUT = re.compile(
    r"(?i)path|file|dir|lib|cxx|compiler|flags|prefix|dump|cache|runner|shell|(^|[._])(cc|ld)([._]|$)"
    r"|^iree-.*(preprocess|plugin|ptxas|bitcode|substitute|parameter|listing)"
)
_PLAIN = re.compile(r"[A-Za-z0-9_.,+-]*")  # a key too, since with "=" it would hold a flag's value


def with_own_code(backend: BackendSpec, stored: Target) -> BackendSpec:
    """Add the stored interpreter, preloads and options, if this user made the run. New ones come first.

    A stored host is never added.
    """
    if not seal.is_own(stored):
        return backend
    kept = _lacks_python(backend, stored) and (backend.ssh or os.path.exists(stored.python))
    same_runtime = backend.name == stored.name.partition(":")[0]
    options = {**(stored.options if same_runtime else {}), **backend.options}
    python = stored.python if kept else backend.python
    preloads = backend.preloads or stored.preloads
    return BackendSpec.parse(str(backend), python, preloads, options, backend.ssh or None)


def _lacks_python(backend: BackendSpec, stored: Target) -> bool:
    """Whether the stored interpreter lies on the backend's machine, and the user has not named one."""
    default = PYTHON if backend.ssh else BackendSpec.python
    return bool(stored.python) and backend.ssh == stored.ssh and backend.python == default != stored.python


def as_stored(backend: BackendSpec, stored: Target) -> tuple[BackendSpec, list[str]]:
    """The backend with the stored settings that are safe to use, and notes on those that are not."""
    backend, notes = _with_stored_options(backend, stored)
    return backend, notes + _host_left_out(backend, stored) + _code_left_out(backend, stored)


def _with_stored_options(backend: BackendSpec, stored: Target) -> tuple[BackendSpec, list[str]]:
    """Add the harmless stored options, if the runtime is the same. Those given now come first."""
    if backend.name != stored.name.partition(":")[0]:
        return backend, []
    wanted = {key: value for key, value in stored.options.items() if key not in backend.options}
    plain = {
        key: value
        for key, value in wanted.items()
        if _PLAIN.fullmatch(key + value) and not _REACHES_OUT.search(key)
    }
    notes = [
        f"The stored option {key} may name a file or a program, so it was NOT used. "
        f"If you trust it, pass --option {shlex.quote(f'{key}={value}')}"
        for key, value in wanted.items()
        if key not in plain
    ]
    return replace(backend, options={**plain, **backend.options}), notes


def _host_left_out(backend: BackendSpec, stored: Target) -> list[str]:
    if backend.ssh or not stored.ssh:
        return []
    named = shlex.join(["--ssh", stored.ssh, "--python", stored.python])
    return [
        f"This was found on another machine, with {named}. It was run on THIS one, which may not have the "
        "fault. If you trust that host, name it again."
    ]


def _code_left_out(backend: BackendSpec, stored: Target) -> list[str]:
    missing = [
        f"--preload {shlex.quote(preload)}" for preload in stored.preloads if preload not in backend.preloads
    ]
    if _lacks_python(backend, stored):
        missing.append(f"--python {shlex.quote(stored.python)}")
    if not missing:
        return []
    return [
        f"This was found on {stored.releases or stored.name} with {' '.join(missing)}. That is code, "
        "so it was NOT run, and the fault may need it. If you trust it, pass it again."
    ]
