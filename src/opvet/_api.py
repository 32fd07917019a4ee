"""The commands for Python programs. Each imports the library only once it is called."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from ._errors import UsageError
from ._report.record import Report
from ._tuning import without_cpp_warnings

if TYPE_CHECKING:
    from ._session.session import Settings

_Path = str | os.PathLike[str]


def verify(
    model: Any,
    inputs: Any = None,
    *,
    source: Any = None,
    backend: str | None = None,
    python: _Path | None = None,
    ssh: str | None = None,
    preload: _Path | Iterable[_Path] = (),
    options: Mapping[str, object] | None = None,
    strict: bool = False,
    out: _Path | None = None,
    time: float | None = None,
    seed: int = 0,
    jobs: int = 1,
    dims: Mapping[str, int | Sequence[int]] | None = None,
    more_inputs: Iterable[Any] = (),
    known: _Path | None = None,
    write_known: _Path | None = None,
    allow_unchecked: str | Iterable[str] = (),
    gradients: bool = False,
    min_cosine: float | None = None,
) -> Report:
    """Check a model on a backend, and name every faulty operator. Raises UsageError for bad input.

    `model` is the path of an `.onnx`, `.pt2`, `.mxr` or `.py` file, or a PyTorch module or function.
    `inputs` is a path, a tuple, or a dict by name. `source` is what the model was made from: a path, a
    module or a function. `backend` defaults to "onnxruntime" for an ONNX model, and to "torch:cpu" for a
    PyTorch one. `more_inputs` are later calls, each like `inputs`. The rest are the command's options.
    """
    backend = backend or default_backend(model)
    settings = settings_of(
        backend, python, preload, options, strict, out, time, seed, jobs, known, write_known, ssh
    )
    from ._commands.verify import verify as run
    from ._models.calls import SeveralInputs

    calls = SeveralInputs(map(_path_or_object, (inputs, *more_inputs)))
    with without_cpp_warnings():
        given = _path_or_object(model), calls if calls[1:] else calls[0], dict(dims or {})
        return run(
            *given,
            settings,
            allowed=split_names(allow_unchecked),
            source=_path_or_object(source),
            gradients=gradients,
            min_cosine=min_cosine,
        )


def sweep(
    *,
    backend: str | None = None,
    ops: str | Iterable[str] = (),
    dtypes: str | Iterable[object] = (),
    like: _Path | None = None,
    giant: bool = False,
    cases: int | None = None,
    shard: str | None = None,
    resume: bool = False,
    ray: str | None = None,
    python: _Path | None = None,
    ssh: str | None = None,
    preload: _Path | Iterable[_Path] = (),
    options: Mapping[str, object] | None = None,
    strict: bool = False,
    out: _Path | None = None,
    time: float | None = None,
    seed: int = 0,
    jobs: int = 1,
    known: _Path | None = None,
    write_known: _Path | None = None,
) -> Report:
    """Find the operators that are wrong on a backend. Raises UsageError for bad input.

    `ops` and `dtypes` are lists of names, or texts with commas. It runs for 60 seconds unless `time`
    or `cases` says otherwise. `backend` defaults to "onnxruntime". The rest are the command's options.
    """
    backend = backend or default_backend(like)
    settings = settings_of(
        backend, python, preload, options, strict, out, time, seed, jobs, known, write_known, ssh
    )
    from ._cases.plan import SweepRequest
    from ._commands.sweep import Distribution
    from ._commands.sweep import sweep as run

    request = SweepRequest(split_names(ops), split_names(dtypes), _path_or_object(like), giant, cases)
    with without_cpp_warnings():
        return run(request, settings, Distribution.parse(shard, resume, ray))


def sweep_kernel(
    kernel: Any,
    reference: Any = None,
    inputs: Any = None,
    *,
    accepts: Callable[..., object] | None = None,
    only: Mapping[str, Any] | None = None,
    cases: int | None = None,
    backend: str | None = None,
    python: _Path | None = None,
    ssh: str | None = None,
    preload: _Path | Iterable[_Path] = (),
    options: Mapping[str, object] | None = None,
    strict: bool = False,
    out: _Path | None = None,
    time: float | None = None,
    seed: int = 0,
    jobs: int = 1,
    known: _Path | None = None,
    write_known: _Path | None = None,
) -> Report:
    """Sweep your own kernel against its reference, from one example. Raises UsageError for bad input.

    `reference` is the same computation in PyTorch's operators, and `inputs` a tuple or a dict of arguments
    for both. `accepts` takes the same arguments, and says whether the kernel must handle them. `kernel`
    may also be the path of a file or a folder, and `reference` then that of a KernelBench problem.
    `only` has arguments by name: these replace the example's, and no other values or extents are tried.
    """
    settings = settings_of(
        backend or "torch", python, preload, options, strict, out, time, seed, jobs, known, write_known, ssh
    )
    from ._commands.kernel import KernelRequest
    from ._commands.kernel import sweep_kernel as run

    request = KernelRequest(_path_or_object(kernel), _path_or_object(reference), inputs, accepts, cases, only)
    with without_cpp_warnings():
        return run(request, settings)


def replay(
    finding: _Path,
    *,
    backend: str | None = None,
    python: _Path | None = None,
    ssh: str | None = None,
    preload: _Path | Iterable[_Path] = (),
    options: Mapping[str, object] | None = None,
    strict: bool = False,
    out: _Path | None = None,
    time: float | None = None,
    known: _Path | None = None,
    write_known: _Path | None = None,
) -> Report:
    """Run a finding's folder again, or all the findings of a run's. Raises UsageError for bad input.

    `backend` and `options` default to the stored ones. `python`, `ssh` and `preload` never do.
    """
    from ._commands.replay import replay as run
    from ._report.saved import load_saved

    saved = load_saved(Path(finding))
    backend = backend or saved.target.name
    settings = settings_of(
        backend, python, preload, options, strict, out, time, 0, 1, known, write_known, ssh
    )
    with without_cpp_warnings():
        return run(saved, settings)


def watch(
    *,
    backend: str = "torch",
    every: int | None = None,
    preload: _Path | Iterable[_Path] = (),
    options: Mapping[str, object] | None = None,
    strict: bool = False,
    out: _Path | None = None,
    time: float | None = None,
    seed: int = 0,
    known: _Path | None = None,
) -> Watch:
    """Check the PyTorch calls of a block, forward and backward, on their real inputs.

        with opvet.watch() as watched:
            train()
        assert watched.report.ok

    The keywords are the command's options. Entering the block raises UsageError for bad ones, and leaving
    it waits until faults are shrunk. Preloads that this process has not imported yet are imported for good.
    """
    return Watch(
        lambda: settings_of(backend, None, preload, options, strict, out, time, seed, known=known), every
    )


class Watch:
    """What `watch` returns."""

    def __init__(self, settings: Callable[[], Settings], every: int | None) -> None:
        self._settings, self._every = settings, every
        self._reports: list[Report] = []
        self._block = contextlib.ExitStack()

    @property
    def report(self) -> Report:
        """What was checked and found, once the block has ended."""
        if not self._reports:
            raise UsageError("There is no report until the block has ended. Read it after the `with`.")
        return self._reports[-1]

    def __enter__(self) -> Watch:
        from ._commands.watch.block import watching

        self._reports.clear()
        self._block.enter_context(watching(self._settings(), self._every, self._reports))
        return self

    def __exit__(self, *ending: Any) -> None:
        self._block.__exit__(*ending)


def assert_matches(
    function: Callable[..., Any],
    reference: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    tf32: bool = False,
    strict: bool = False,
) -> None:
    """Assert that `function(*args, **kwargs)` gives what `reference` does, up to correct rounding.

    `function` is any kernel on any device. `reference` is the same computation in PyTorch's operators and
    in the same dtypes; opvet runs it in float64 and derives each element's tolerance from it. `tf32` says
    that float32 matrix products may use TF32, as Triton's `tl.dot` does. An imprecise result warns, or
    fails if `strict`. Raises UsageError for a reference that cannot serve as one.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    from ._commands.assertion import compare

    given = tuple(args) if isinstance(args, tuple | list) else (args,)
    fails, message = compare(function, reference, given, dict(kwargs or {}), tf32, strict)
    if fails:
        raise AssertionError(message)
    if message:
        warnings.warn(message, stacklevel=2)


def default_backend(model: object) -> str:
    """The backend for a model, if the user names none."""
    if isinstance(model, str | os.PathLike):
        from ._models import is_pytorch

        return "torch:cpu" if is_pytorch(Path(model)) else "onnxruntime"
    return "torch:cpu" if callable(model) else "onnxruntime"


def split_names(given: str | Iterable[object]) -> tuple[str, ...]:
    """Names from a list, or from text with commas."""
    texts = [given] if isinstance(given, str) else map(str, given)
    return tuple(name.strip() for text in texts for name in text.split(",") if name.strip())


def _path_or_object(given: Any) -> Any:
    return Path(given) if isinstance(given, str | os.PathLike) else given


def settings_of(
    backend: str,
    python: _Path | None = None,
    preload: _Path | Iterable[_Path] = (),
    options: Mapping[str, object] | None = None,
    strict: bool = False,
    out: _Path | None = None,
    time: float | None = None,
    seed: int = 0,
    jobs: int = 1,
    known: _Path | None = None,
    write_known: _Path | None = None,
    ssh: str | None = None,
) -> Settings:
    """The `Settings` for the shared keywords. The time budget starts now."""
    started = monotonic()
    from ._backends import BackendSpec
    from ._session.session import Settings

    preloads = [preload] if isinstance(preload, str | os.PathLike) else preload
    spec = BackendSpec.parse(backend, python, preloads, options, ssh)
    folder, listed, written = (None if path is None else Path(path) for path in (out, known, write_known))
    return Settings(spec, strict, folder, time, seed, jobs, started, None, listed, written)
