"""The kernels that a user named: a file, a folder of files, or objects of their own process."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ... import _custom
from ..._errors import UsageError, first_line

if TYPE_CHECKING:
    from ..._backends.worker.kernel_file import UserKernel
    from .claim import Claim

_DEFINES = r"(?m)^[^#\n]*\b{}\b"


@dataclass(frozen=True)
class KernelFile:
    name: str  # for a reader
    op: str  # in Programs
    path: str  # that the worker opens
    source: str = ""  # KernelBench's problem
    given: UserKernel | None = None  # if opvet pickled the file, what it holds
    flaw: str = ""  # why it cannot be checked, if that is known already

    def open_here(self, with_kernel: bool) -> UserKernel:
        """Import it in this process. Of a KernelBench solution, only the problem is needed."""
        from ..._backends.worker.kernel_file import UserKernel
        from ..._dialects.aten.opaque import REFERENCE_LOCK

        try:
            with REFERENCE_LOCK:
                return self.given or UserKernel.open(self.path, self.source, with_kernel)
        except (Exception, SystemExit) as error:
            raise UsageError(
                f"It must also import in opvet's own interpreter, which runs the reference, and there it "
                f"fails: {type(error).__name__}: {first_line(error).rstrip('.')}."
            ) from error

    def operator(self, claim: Claim) -> _custom.Kernel:
        """The kernel as an operator, whose meaning is its reference."""
        names, reference = tuple(claim.example.args), claim.example.reference
        checks = (claim.require_claimed, claim.require_defined)
        return _custom.Kernel(
            self.path, self.source, not self.given, names, *claim.roles(), reference, *checks
        )


def is_kernel_file(path: Path) -> bool:
    """Whether a file seems to define a kernel with its example, and to register no operator."""
    text = _text(path) if path.is_file() else ""
    return "register_operator" not in text and bool(re.search(r"\b(get_)?inputs\b", text))


def operator_name(name: str, taken: Sequence[str] = ()) -> str:
    op = "kernel." + re.sub(r"^(?=\d|$)|\W", "_", name, flags=re.ASCII)
    return op if op not in taken else f"{op}_{len(taken)}"


def kernel_files(path: Path, source: Path | None) -> list[KernelFile]:
    """A file, or the kernels in a folder. Raises UsageError."""
    for each in filter(None, (path, source)):
        if not each.exists():
            raise UsageError(f"{each} does not exist. Name a Python file, or a folder of them.")
        if not each.is_dir() and each.suffix != ".py":
            raise UsageError(f"{each} is not a Python file.")
    found: list[KernelFile] = []
    for file in sorted(path.glob("[!_.]*.py")) if path.is_dir() else [path]:
        text = _text(file)
        is_solution, is_kernel = (re.search(_DEFINES.format(name), text) for name in ("ModelNew", "kernel"))
        if path.is_dir() and not (is_solution or (is_kernel and not source)):
            continue  # a module that the kernels import
        problem, flaw = source, ""
        if source and source.is_dir():
            problem = next(_problems(file, source), None)
            flaw = "" if problem else f"{source} holds no problem of its name or number."
        elif is_solution and not source and not re.search(_DEFINES.format("reference"), text):
            problem = file
            flaw = "" if "get_inputs" in text else "It defines ModelNew: name its problem with --source."
        op = operator_name(file.stem, [each.op for each in found])
        own, of_problem = (str(each.absolute()) if each else "" for each in (file, problem))
        found.append(KernelFile(file.name, op, own, of_problem, flaw=flaw))
    if not found:
        raise UsageError(f"{path} holds no Python file that defines `kernel` or `ModelNew`.")
    return found


def _text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}.") from error


def _problems(solution: Path, folder: Path) -> Iterator[Path]:
    """KernelBench calls a solution of `19_ReLU.py` `level_1_problem_19_sample_0_kernel.py`."""
    if (same := folder / solution.name).is_file():
        yield same
    if number := re.search(r"problem_(\d+)|^(\d+)_", solution.name):
        yield from sorted(folder.glob(f"{number[1] or number[2]}_*.py"))
