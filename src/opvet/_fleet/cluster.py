"""Remote checkers on a Ray cluster, for `--ray`."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._backends import BackendSpec, Description
from .._errors import UsageError, first_line
from .._report.text import releases
from .._version import __version__
from .placement import Slot, slots
from .pool import GRACE_SECONDS, MOST_LOSSES, CheckerPool
from .remote_checker import RemoteCall, RemoteChecker, packed

_VACANT_SECONDS = 300.0  # without any remote checker, before the run gives up: enough to boot a node


class Vacant(Exception):
    """The cluster has had no remote checker for a long time."""


@dataclass(eq=False)
class _Member:
    """A remote checker as a Ray actor."""

    slot: Slot
    actor: Any
    starting: Any  # Ray's reference to the result of its start, until that has come
    failed_starts: int = 0
    usable: bool = False


class Cluster(CheckerPool):
    """Remote checkers on the nodes that have the backend's device. Any thread may use it."""

    _GIVEN_UP = f"{MOST_LOSSES} nodes or their processes were lost while they ran it"

    def __init__(
        self,
        ray: Any,
        spec: BackendSpec,
        jobs: int,
        operators: bytes,
        deadline: Callable[[], float],
        note: Callable[[str], None],
    ) -> None:
        """`operators` come from `pack_operators`. `note` adds a sentence to the run's report."""
        super().__init__(spec, deadline)
        self.lost = 0  # remote checkers
        self._ray, self._note = ray, note
        self._lock = threading.Lock()
        self._refusal = ""
        self._files = {name: Path(name).read_bytes() for name in spec.preloads if os.path.isabs(name)}
        self._operators = operators
        self._actor_class = ray.remote(RemoteChecker)
        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        self._members = [self._launch(slot) for slot in slots(spec, nodes, jobs)]
        self.size = len(self._members)

    def describe(self) -> Description:
        """Wait for the first remote checker. Raises UsageError if the backend starts on no node."""
        if self.description is None:
            try:
                self._usable(0)
            except Vacant:
                busy = f"none had {self._members[0].slot.resource} free. Try again when other work has ended"
                raise UsageError(f"{self.spec} started on no node: {self._refusal or busy}.") from None
        assert self.description
        return self.description

    def close(self) -> None:
        stopping = [member.actor.stop.remote() for member in self._members if member.usable]
        with contextlib.suppress(self._ray.exceptions.RayError):
            if stopping:
                self._ray.wait(stopping, num_returns=len(stopping), timeout=GRACE_SECONDS)
            for member in self._members:
                self._ray.kill(member.actor)

    def _launch(self, slot: Slot, failed_starts: int = 0) -> _Member:
        """Start a remote checker on the slot's node or, if that is gone, wherever Ray finds room."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        spec, strategy = self.spec, NodeAffinitySchedulingStrategy(slot.node, soft=True)
        actor = self._actor_class.options(**slot.options(), scheduling_strategy=strategy).remote()
        python = None if spec.python == BackendSpec.python else spec.python
        given = {
            "backend": str(spec),
            "python": python,
            "preloads": spec.preloads,
            "options": dict(spec.options),
        }
        threads = os.getenv("OMP_NUM_THREADS")
        starting = actor.start_on_node.remote(__version__, given, self._files, threads, self._operators)
        return _Member(slot, actor, starting, failed_starts)

    def _ready(self, number: int, after_loss: bool) -> _Member:
        """After a loss, others may be dead too. Those are found by a ping, and do not count for the call."""
        while True:
            member = self._usable(number)
            if not after_loss or self._ask(member, packed(RemoteCall("ping"))):
                return member

    def _usable(self, number: int) -> _Member:
        give_up = time.monotonic() + _VACANT_SECONDS
        while True:
            with self._lock:
                own = self._members[number]
                for member in () if own.usable else self._members:
                    self._check_start(member)
                if own.usable:
                    return own
                if usable := [member for member in self._members if member.usable]:
                    return usable[number % len(usable)]
                if time.monotonic() > give_up or not any(member.starting for member in self._members):
                    raise Vacant
            self._require_time(grace=0)
            time.sleep(0.1)

    def _check_start(self, member: _Member) -> None:
        """If it has answered since it was launched, mark it as usable, launch it again, or leave it out."""
        if member.starting is None or not self._ray.wait([member.starting], timeout=0)[0]:
            return
        reference, member.starting = member.starting, None
        try:
            said = self._ray.get(reference)
        except self._ray.exceptions.RayError as error:
            if member.failed_starts + 1 < MOST_LOSSES:  # Ray may have chosen a node that it thought alive
                self._ray.kill(member.actor)
                self._members[self._members.index(member)] = self._launch(
                    member.slot, member.failed_starts + 1
                )
                return
            last = str(error).strip().splitlines()[-1][:300]
            said = f"its process ended ({last}). Each node needs this opvet and the runtime installed"
        if isinstance(said, Description):
            first = self.description = self.description or said
            if said.versions == first.versions:
                member.usable = True
                return
            said = f"it has {releases(said.versions)}, and the others have {releases(first.versions)}"
        self._refusal = said.rstrip(".")
        self._note(f"A node was left out: {self._refusal}.")
        self._ray.kill(member.actor)

    def _ask(self, checker: _Member, request: bytes) -> bytes | None:
        ray = self._ray
        reference = checker.actor.answer.remote(request)
        while True:
            try:
                return ray.get(reference, timeout=0.25)
            except ray.exceptions.GetTimeoutError:
                self._require_time()
            except ray.exceptions.RayTaskError as error:
                raise RuntimeError(f"a node could not read a request: {first_line(error.cause)}") from error
            except ray.exceptions.RayError:
                self._replace(checker)
                return None

    def _replace(self, member: _Member) -> None:
        with self._lock:
            if member in self._members:
                member.usable = False
                self.lost += 1
                self._ray.kill(member.actor)
                self._members[self._members.index(member)] = self._launch(member.slot)
