"""`opvet backends`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from .._errors import UsageError
from .options import Backend, Option, Preload, Python, Ssh, pairs

if TYPE_CHECKING:
    from rich.text import Text

    from .._backends import BackendSpec
    from .._commands.backends.conformance import Result

Check = Annotated[
    str | None,
    typer.Option("--check", metavar="NAME[:DEVICE]", help="Test that this backend's adapter can be trusted."),
]
_STYLES = {"ok": "green", "declined": "dim", "warning": "yellow", "FAILED": "bold red"}


def backends(
    backend: Backend = None,
    check: Check = None,
    python: Python = None,
    ssh: Ssh = None,
    preload: Preload = None,
    option: Option = None,
) -> None:
    """List the backends that are usable here, and how to get the rest.

    Each is started on its default device. With --backend, only that one is tried. With --check, it is sent
    every dtype and layout, and programs that it must decline; that exits 1 if the adapter fails.
    """
    from .._backends import BackendSpec, backend_names

    options = pairs("--option", option, "KEY=VALUE")
    if check is not None:
        if backend not in (None, check):
            raise UsageError(f"--check {check} names the backend already. Leave out --backend.")
        raise typer.Exit(_check(BackendSpec.parse(check, python, preload or (), options, ssh)))
    from .._commands.backends.listing import survey
    from .terminal import print_backends

    names = [backend] if backend else backend_names()
    found = survey([BackendSpec.parse(name, python, preload or (), options, ssh) for name in names])
    if backend and isinstance(problem := next(iter(found.values())), str):
        raise UsageError(problem)
    print_backends(found, details=bool(backend))


def _check(spec: "BackendSpec") -> int:
    from rich.text import Text

    from .._commands.backends.conformance import CheckState, conformance
    from .._report.text import counted, printable
    from .terminal import print_lines

    states = []
    for topic, results in conformance(spec):
        print_lines(_lines(topic, results))
        states += [result.state for result in results]
    if failed := states.count(CheckState.FAILED):
        words = (
            f"{counted(failed, 'check')} failed. Findings on {spec} may be its adapter's, not its kernels'."
        )
    else:
        warned = states.count(CheckState.WARNING)
        words = f"{spec} passes{' with ' + counted(warned, 'warning') if warned else ''}. "
        words += "That clears the adapter; `opvet sweep` checks the kernels."
    print_lines([Text(), Text(printable(words), "bold red" if failed else "bold green")])
    return 1 if failed else 0


def _lines(topic: str, results: Sequence["Result"]) -> list["Text"]:
    """What passed or was declined is only listed; the rest gets a line each, with its reason."""
    from rich.text import Text

    from .._report.text import printable

    texts = []
    for state in _STYLES:
        alike = [result for result in results if result.state.value == state]
        if state not in ("ok", "declined"):
            texts += [(state, ": ".join(filter(None, (each.subject, each.reason)))) for each in alike]
        elif alike:
            texts.append((state, ", ".join(each.subject for each in alike)))
    return [
        Text.assemble(
            (("" if number else topic).ljust(13), "bold"), (state.ljust(10), _STYLES[state]), printable(text)
        )
        for number, (state, text) in enumerate(texts)
    ]
