"""The commands for Python programs. Each imports the library only once it is called."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from ._report.record import Report

if TYPE_CHECKING:
    from ._run.session import Settings

_Path = str | os.PathLike[str]

SWEEP_SECONDS = 60.0


def verify(
    model: Any,
    inputs: Any = None,
    *,
    backend: str | None = None,
    python: _Path | None = None,
    preload: _Path | Iterable[_Path] = (),
    options: Mapping[str, object] | None = None,
    strict: bool = False,
    out: _Path | None = None,
    time: float | None = None,
    seed: int = 0,
    jobs: int = 1,
    dims: Mapping[str, int] | None = None,
) -> Report:
    """Check a model on a backend, and name every faulty operator. Raises UsageError for bad input.

    `model` is the path of an `.onnx`, `.pt2` or `.py` file, or a PyTorch module or function. `inputs`
    is the path of an `.npz` file, a tuple, or a dict by name. `backend` defaults to "onnxruntime" for
    an ONNX model, and to "torch:cpu" for a PyTorch one. The rest are the command's options.
    """
    backend = backend or default_backend(model)
    settings = _settings(backend, python, preload, options, strict, out, time, seed, jobs)
    from ._run.verify import verify as run

    return run(_path_or_object(model), _path_or_object(inputs), dict(dims or {}), settings)


def sweep(
    *,
    backend: str | None = None,
    ops: str | Iterable[str] = (),
    dtypes: str | Iterable[object] = (),
    like: _Path | None = None,
    giant: bool = False,
    cases: int | None = None,
    python: _Path | None = None,
    preload: _Path | Iterable[_Path] = (),
    options: Mapping[str, object] | None = None,
    strict: bool = False,
    out: _Path | None = None,
    time: float | None = None,
    seed: int = 0,
    jobs: int = 1,
) -> Report:
    """Find the operators that are wrong on a backend. Raises UsageError for bad input.

    `ops` and `dtypes` are lists of names, or texts with commas. It runs for 60 seconds unless `time`
    or `cases` says otherwise. `backend` defaults to "onnxruntime". The rest are the command's options.
    """
    seconds = SWEEP_SECONDS if time is None and cases is None else time
    backend = backend or default_backend(like)
    settings = _settings(backend, python, preload, options, strict, out, seconds, seed, jobs)
    from ._run.sweep import sweep as run
    from ._sweep.plan import Request

    return run(Request(split_names(ops), split_names(dtypes), _path_or_object(like), giant, cases), settings)


def replay(
    finding: _Path,
    *,
    backend: str | None = None,
    python: _Path | None = None,
    preload: _Path | Iterable[_Path] = (),
    options: Mapping[str, object] | None = None,
    strict: bool = False,
    out: _Path | None = None,
    time: float | None = None,
) -> Report:
    """Run a finding's folder again, or all the findings of a run's. Raises UsageError for bad input.

    `backend` and `options` default to the stored ones. `python` and `preload` never do: they are code.
    """
    from ._run import replay as replaying

    saved = replaying.load(Path(finding))
    settings = _settings(backend or saved.target.name, python, preload, options, strict, out, time)
    return replaying.replay(saved, settings)


def default_backend(model: object) -> str:
    if isinstance(model, str | os.PathLike):
        return "torch:cpu" if Path(model).suffix.lower() in (".py", ".pt2") else "onnxruntime"
    return "torch:cpu" if callable(model) else "onnxruntime"


def split_names(given: str | Iterable[object]) -> tuple[str, ...]:
    texts = [given] if isinstance(given, str) else map(str, given)
    return tuple(name.strip() for text in texts for name in text.split(",") if name.strip())


def _path_or_object(given: Any) -> Any:
    return Path(given) if isinstance(given, str | os.PathLike) else given


def _settings(
    backend: str,
    python: _Path | None,
    preload: _Path | Iterable[_Path],
    options: Mapping[str, object] | None,
    strict: bool,
    out: _Path | None,
    time: float | None,
    seed: int = 0,
    jobs: int = 1,
) -> Settings:
    started = monotonic()
    from ._backends import BackendSpec
    from ._run.session import Settings

    preloads = [preload] if isinstance(preload, str | os.PathLike) else preload
    spec = BackendSpec.parse(backend, python, preloads, options)
    return Settings(spec, strict, None if out is None else Path(out), time, seed, jobs, started)
