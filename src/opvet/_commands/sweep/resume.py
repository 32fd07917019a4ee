"""Whether a folder holds a sweep that this command may carry on."""

from __future__ import annotations

import shlex
from bisect import bisect_left
from dataclasses import replace
from pathlib import Path

from ..._backends import BackendSpec
from ..._backends.ssh.command import PYTHON
from ..._cases.plan import SweepRequest
from ..._cases.shards import Shard
from ..._errors import UsageError
from ..._fleet import journal
from ..._fleet.config import SweepConfig
from ..._fleet.journal import JOURNAL_FILE, Contents
from ..._report import seal
from ..._report.folder import REPORT_FILE, finding_folders
from ..._session.session import Settings


def earlier_run(out: Path | None) -> Contents | None:
    """The journal in `out`. None if there is none yet, so that a job's first attempt can use --resume."""
    if out is None:
        raise UsageError("--resume needs the folder of the run to carry on. Name it with --out.")
    contents = journal.read(out)
    if contents is None and (out / REPORT_FILE).exists() and finding_folders(out):
        raise UsageError(
            f"{out} holds findings but no {JOURNAL_FILE}, so it is no sweep that can be resumed. "
            "Name another folder, or leave out --resume to replace them."
        )
    return contents


def continued(
    config: SweepConfig, request: SweepRequest, settings: Settings, shard: Shard | None
) -> tuple[SweepRequest, Settings, Shard]:
    """What to resume with. A bare `--resume` takes the stored options.

    Raises UsageError if those name code, such as a preload, that this user did not choose.
    """
    backend, stored = settings.backend, config.backend
    if settings.seconds is None:
        settings = replace(settings, seconds=config.seconds)
    bare = BackendSpec("onnxruntime")
    if backend.ssh and stored.ssh:  # a host may have a new address, and the rest is still taken as stored
        bare = replace(bare, ssh=backend.ssh, python=backend.python)
    if (request, backend, settings.seed, shard) != (SweepRequest(), bare, 0, None):
        return request, settings, shard or Shard()
    if config.like or (
        (stored.ssh or stored.python or stored.preloads or stored.options) and not seal.is_own(stored)
    ):
        raise UsageError(
            f"The sweep in {settings.out} names code, which is run only if you name it again. "
            f"If you trust it, add --resume and --out to: {config.command()}"
        )
    python = backend.python if backend.ssh and backend.python != PYTHON else stored.python
    host = backend.ssh or stored.ssh
    backend = BackendSpec.parse(stored.name, python or None, stored.preloads, stored.options, host or None)
    request = SweepRequest(config.ops, config.dtypes, None, config.giant, config.cases)
    return request, replace(settings, backend=backend, seed=config.seed), config.shard


def require_same(stored: SweepConfig, config: SweepConfig, folder: Path) -> None:
    """Raise UsageError unless this command asks for the same sweep as the stored one, by whatever plan."""
    stored = replace(stored, plan=config.plan, generator=config.generator)
    shards = (f"--shard {stored.shard}", f"--shard {config.shard}") if stored.shard != config.shard else None
    first, second = (
        f"--ssh {each.backend.ssh}" if each.backend.ssh else "no --ssh" for each in (stored, config)
    )
    hosts = (first, second) if bool(stored.backend.ssh) != bool(config.backend.ssh) else None
    if difference := hosts or stored.difference(config) or shards:
        raise UsageError(
            f"The sweep in {folder} has {difference[0]}, and this one has {difference[1]}, so it cannot be "
            f"carried on. Name another --out for a new sweep. The stored one was: {stored.command()}"
        )


def other_plan(folder: Path) -> UsageError:
    """The error for a journal whose cases are not those that this opvet would make."""
    return UsageError(
        f"The sweep in {folder} checked other cases than this installation of opvet makes. "
        "Resume it with the one that began it, or name another --out for a new sweep. "
        f"For a report on what it has checked so far: {shlex.join(['opvet', 'merge', str(folder)])}"
    )


def cases_left(config: SweepConfig, earlier: Contents | None) -> int | None:
    """The `--cases` that the plan is to give, where an earlier plan gave some already."""
    if config.cases is None or not earlier or not (done := earlier.carried_over):
        return config.cases
    wanted = sum(config.shard.quotas(config.cases)) - done
    return bisect_left(range(config.cases), wanted, key=lambda cases: sum(config.shard.quotas(cases)))
