"""`opvet backends`."""

from .._errors import UsageError
from .options import Backend, Option, Preload, Python, pairs


def backends(
    backend: Backend = None, python: Python = None, preload: Preload = None, option: Option = None
) -> None:
    """List the backends that are usable here, and how to get the rest.

    Each is started on its default device. With --backend, only that one is tried.
    """
    from .._backends import BackendSpec, backend_names
    from .._run.survey import survey
    from .terminal import print_backends

    options = pairs("--option", option, "KEY=VALUE")
    names = [backend] if backend else backend_names()
    found = survey([BackendSpec.parse(name, python, preload or (), options) for name in names])
    if backend and isinstance(problem := next(iter(found.values())), str):
        raise UsageError(problem)
    print_backends(found, details=bool(backend))
