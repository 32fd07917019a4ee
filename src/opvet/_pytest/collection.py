"""Turn marks into test parameters. No backend starts, and every xdist worker gets the same list."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

from .. import _api
from .._cases.families import FAMILIES
from .._dialects import full_name
from .._errors import UsageError
from .._known import reading
from .._report.folder import REPORT_FILE, finding_folders
from .._report.stored import FINDING_FILE
from .._report.text import printable
from . import FIXTURE, SWEEP
from .cases import Job

_CASES = 200  # a number and not a time, so that a test checks the same on every machine


def parametrise(metafunc: pytest.Metafunc, marks: Sequence[pytest.Mark]) -> None:
    """Give a marked test one parameter for each job. A mistake in a mark is a collection error."""
    try:
        if FIXTURE not in metafunc.fixturenames:
            raise UsageError(f"a test with the mark {marks[0].name} takes {FIXTURE}, and calls its check().")
        jobs = [job for mark in marks for job in _jobs(mark, metafunc)]
    except UsageError as error:
        problem = printable(f"opvet: {metafunc.definition.name}: {error}")
    else:
        return metafunc.parametrize(FIXTURE, jobs, ids=[printable(job.name) for job in jobs], indirect=True)
    pytest.fail(problem, pytrace=False)


def _jobs(mark: pytest.Mark, metafunc: pytest.Metafunc) -> Iterator[Job]:
    function = _api.sweep if mark.name == SWEEP else _api.replay
    first = "ops" if mark.name == SWEEP else "finding"
    allowed = inspect.signature(function).parameters.keys() - {"write_known", "shard", "resume", "ray"}
    if len(mark.args) > 1 or mark.kwargs.keys() - allowed:
        raise UsageError(f"{mark.name} takes one argument, and the keywords {', '.join(sorted(allowed))}.")
    keywords = _anchored({**dict(zip([first], mark.args, strict=False)), **mark.kwargs}, metafunc)
    keywords = _overridden(keywords, metafunc.config)
    entries = reading.load(keywords["known"]) if keywords.get("known") else []
    subject = keywords.pop(first, None)
    if mark.name != SWEEP:
        if subject is None:
            raise UsageError(f"{mark.name} needs the folder that holds the findings.")
        yield from (Job(folder.name, keywords, finding=folder) for folder in _saved(subject))
        return
    if keywords.get("time") is None:
        keywords.setdefault("cases", _CASES)
    backend = keywords.get("backend") or _api.default_backend(keywords.get("like"))
    names = _api.split_names(subject or ())
    if not names and (keywords.get("like") or keywords.get("giant")):
        yield Job("sweep", keywords, ops=())
    else:
        chosen = names or [family.name for family in FAMILIES]
        yield from (Job(name, keywords, ops=(name,), implied=not names) for name in chosen)
    meant = {op for name in names for op in _operators(name)}
    for entry in entries:
        operators = {op.lower() for op in entry.trigger.operators}
        if entry.is_for(backend) and (not names or "graph" in names or meant & operators):
            yield Job(f"known-{entry.name}", keywords, implied=True, entry=entry)


def _operators(name: str) -> set[str]:
    """The operators that a name may mean, in lower case. The backend's dialect is not known yet."""
    families = (family for family in FAMILIES if name.lower() in (family.name, *family.aliases))
    own = {name, full_name(name), full_name(name.lower())}
    return {op.lower() for op in own | {form.operator for family in families for form in family.forms}}


def _anchored(keywords: Mapping[str, Any], metafunc: pytest.Metafunc) -> dict[str, Any]:
    """A mark's paths start at its test's file, so that the test runs from any directory."""
    folder = metafunc.definition.path.parent
    paths = {key: folder / keywords[key] for key in ("finding", "known", "like", "out") if keywords.get(key)}
    given = keywords.get("preload", ())
    preloads = [given] if isinstance(given, str | os.PathLike) else given
    return {**keywords, **paths, "preload": [_file_in(folder, preload) for preload in preloads]}


def _file_in(folder: Path, name: str | os.PathLike[str]) -> str:
    """The file in this folder or, if there is none, the name as it is: it may be a module's."""
    return os.fspath(folder / name if (folder / name).is_file() else name)


def _overridden(keywords: Mapping[str, Any], config: pytest.Config) -> dict[str, Any]:
    folder, option = config.invocation_params.dir, config.option
    settings = [text.partition("=") for text in option.opvet_option]
    if not all(key and equals for key, equals, _ in settings):
        raise UsageError("--opvet-option takes KEY=VALUE. Write both parts, joined by '='.")
    python, is_remote = option.opvet_python, option.opvet_ssh or keywords.get("ssh")
    given = {
        "backend": option.opvet_backend,
        "python": python if is_remote or not python else _file_in(folder, python),
        "ssh": option.opvet_ssh,
        "known": option.opvet_known and folder / option.opvet_known,
        "out": option.opvet_out and folder / option.opvet_out,
        "strict": option.opvet_strict,
        "preload": [*keywords["preload"], *(_file_in(folder, name) for name in option.opvet_preload)],
        "options": {**(keywords.get("options") or {}), **{key: value for key, _, value in settings}},
    }
    return {**keywords, **{key: value for key, value in given.items() if value}}


def _saved(folder: Path) -> list[Path]:
    """A run's findings, or all those that lie anywhere under a folder."""
    if (folder / REPORT_FILE).exists():
        found = finding_folders(folder)
    else:
        found = sorted(file.parent for file in folder.rglob(FINDING_FILE))
    if not found:
        problem = "holds no findings" if folder.exists() else "does not exist"
        raise UsageError(f"{folder} {problem}. Name a run's folder, or one that holds findings' folders.")
    return [each for each in found if each.parent.parent not in found]  # a finding replays its variants
