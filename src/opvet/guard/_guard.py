"""A guard as data, and the releases that it is for."""

from __future__ import annotations

import importlib.metadata
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

try:
    from packaging.version import InvalidVersion, Version
except ImportError:  # a copy of this package may run where there is nothing but PyTorch
    from torch._vendor.packaging.version import InvalidVersion, Version  # type: ignore[assignment]


@dataclass(frozen=True)
class Guard:
    """Answers the calls of `op` on `device` that meet `when` with `remedy`, in the kernel's place.

    `when` and `remedy` take whichever of the operator's arguments they name, as its schema names
    them; `**args` takes the rest. A remedy that names `op` gets the operator, to call by keyword.
    """

    name: str
    op: str  # an overload that the device runs itself: "aten.convolution", "aten.mm.dtype"
    device: str  # a type of device: "cuda"
    when: Callable[..., Any]  # the trigger; it should read shapes and attributes, never values
    # Of several, the first that does not return NotImplemented answers.
    remedy: Callable[..., Any] | tuple[Callable[..., Any], ...]
    # Takes a device, and gives the arguments (a tuple or a dict) of a small call that shows the
    # fault. None if no such call is safe to make.
    probe: Callable[..., Any] | None = None
    package: str = "torch"  # whose releases the next two name
    since: str | None = None  # the first faulty release
    fixed_in: str | None = None  # the release that has, or promises, the fix
    source: str = ""  # where the fault is reported
    confirmed_on: str = ""  # the hardware and release on which the guard was seen to work, if any

    def __post_init__(self) -> None:
        for release in (self.since, self.fixed_in):
            if release is not None and _parsed(release) is None:
                raise ValueError(f"Guard {self.name!r}: {release!r} is no version. Write one like '2.13.0'.")


def remedies_of(guard: Guard) -> tuple[Callable[..., Any], ...]:
    """The guard's remedies, in the order in which they are tried."""
    return guard.remedy if isinstance(guard.remedy, tuple) else (guard.remedy,)


def why_not_needed(guard: Guard) -> str:
    """Why the installed release needs no guard, or "" if it may need one.

    `fixed_in` counts only for exactly that release, and only if the guard has no probe that could test it.
    """
    installed = _parsed(_version_of(guard.package))
    if installed is None:
        return ""
    if guard.since and Version(installed.base_version) < Version(Version(guard.since).base_version):
        return f"{guard.package} {installed} is older than the fault"
    if guard.fixed_in and guard.probe is None and Version(installed.public) == Version(guard.fixed_in):
        return f"{guard.package} {installed} has the fix"
    return ""


def _version_of(package: str) -> object:
    if hasattr(sys.modules.get(package), "__version__"):
        return sys.modules[package].__version__
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _parsed(version: object) -> Version | None:
    try:
        return Version(str(version))
    except InvalidVersion:
        return None
