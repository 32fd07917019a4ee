"""The stations of a sweep on a Ray cluster. A call that loses its station is made again on another."""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from .._backends import BackendSpec, Description
from .._backends.check import OutOfTime
from .._errors import UsageError, first_line
from .._report.text import releases
from .._version import __version__
from .placement import Seat, seats
from .remote_checker import GRACE_SECONDS, MOST_LOSSES, Call, RemoteChecker, Unanswered, packed

_CONNECT_SECONDS = 10.0
_VACANT_SECONDS = 300.0  # without any station, before the run gives up: time enough to boot a node
_LOST = object()


class Vacant(Exception):
    """The cluster has had no station for a long time."""


@dataclass(eq=False)
class _Place:
    seat: Seat
    actor: Any
    starting: Any  # the reference to its answer, until that has come
    failed_starts: int = 0
    usable: bool = False


@contextlib.contextmanager
def connected(address: str) -> Iterator[Any]:
    """The module `ray`, joined to a cluster that runs already. Raises UsageError."""
    try:
        import ray
    except ImportError as error:
        raise UsageError(
            "--ray needs Ray, which is not installed. In opvet's source, run: pip install '.[ray]'"
        ) from error
    if ray.is_initialized():  # by the program that calls us, which will want it afterwards
        yield ray
        return
    _require_listening(address)
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        raise UsageError(
            f"Cannot join the Ray cluster at {address}: {first_line(error).rstrip('.')}. Run opvet on one of "
            "its nodes, with the same Ray and Python, or give a ray:// address."
        ) from error
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray's own would end the run without its report
    try:
        yield ray
    finally:
        ray.shutdown()


def _require_listening(address: str) -> None:
    """Ray would try for many minutes, and it starts a cluster of its own for some words."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if address.startswith("ray://") else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port):
        raise UsageError(f"--ray {address} is no cluster's address. Give HOST:PORT, ray://HOST:PORT or auto.")
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"Nothing answers at {address}: {first_line(error)}. Check it, and start Ray there."
        ) from error


class Cluster:
    """Any thread may use it. `deadline` gives the run's; `note` takes what its reader should know."""

    def __init__(
        self,
        ray: Any,
        spec: BackendSpec,
        jobs: int,
        deadline: Callable[[], float],
        note: Callable[[str], None],
    ) -> None:
        self.spec = spec
        self.description: Description | None = None
        self.lost = 0  # stations
        self._ray, self._deadline, self._note = ray, deadline, note
        self._lock = threading.Lock()
        self._refusal = ""
        self._files = {name: Path(name).read_bytes() for name in spec.preloads if os.path.isabs(name)}
        self._actors = ray.remote(RemoteChecker)
        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        self._places = [self._launch(seat) for seat in seats(spec, nodes, jobs)]

    @property
    def size(self) -> int:
        return len(self._places)

    def describe(self) -> Description:
        """Waits for the first station. Raises UsageError if the backend starts on no node."""
        if self.description is None:
            try:
                self._usable(0)
            except Vacant:
                busy = f"none had {self._places[0].seat.resource} free. Try again when other work has ended"
                raise UsageError(f"{self.spec} started on no node: {self._refusal or busy}.") from None
        assert self.description
        return self.description

    def call(self, number: int, call: Callable[[float], Call]) -> Any:
        """Ask this station or, while it is away, another. `call` gets the seconds that the run has left."""
        for attempt in range(MOST_LOSSES):
            while True:
                place = self._usable(number)
                if not attempt or self._ask(place, Call("ping")) is not _LOST:
                    break  # a station that was dead already says nothing of the call
            answer = self._ask(place, call(self._deadline() - time.monotonic()))
            if isinstance(answer, Exception):
                raise answer
            if answer is not _LOST:
                return answer
        raise Unanswered(f"{MOST_LOSSES} nodes or their processes were lost while they ran it")

    def close(self) -> None:
        stopping = [place.actor.stop.remote() for place in self._places if place.usable]
        with contextlib.suppress(self._ray.exceptions.RayError):
            if stopping:
                self._ray.wait(stopping, num_returns=len(stopping), timeout=GRACE_SECONDS)
            for place in self._places:
                self._ray.kill(place.actor)

    def _launch(self, seat: Seat, failed_starts: int = 0) -> _Place:
        """On the seat's node or, once that is gone, on any other that has room now or later."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        spec, strategy = self.spec, NodeAffinitySchedulingStrategy(seat.node, soft=True)
        actor = self._actors.options(**seat.options(), scheduling_strategy=strategy).remote()
        python = None if spec.python == BackendSpec.python else spec.python
        given = {
            "backend": str(spec),
            "python": python,
            "preloads": spec.preloads,
            "options": dict(spec.options),
        }
        starting = actor.start_on_node.remote(__version__, given, self._files, os.getenv("OMP_NUM_THREADS"))
        return _Place(seat, actor, starting, failed_starts)

    def _usable(self, number: int) -> _Place:
        give_up = time.monotonic() + _VACANT_SECONDS
        while True:
            with self._lock:
                own = self._places[number]
                for place in () if own.usable else self._places:
                    self._hear_from(place)
                if own.usable:
                    return own
                if usable := [place for place in self._places if place.usable]:
                    return usable[number % len(usable)]
                if time.monotonic() > give_up or not any(place.starting for place in self._places):
                    raise Vacant
            if time.monotonic() > self._deadline():
                raise OutOfTime
            time.sleep(0.1)

    def _hear_from(self, place: _Place) -> None:
        if place.starting is None or not self._ray.wait([place.starting], timeout=0)[0]:
            return
        reference, place.starting = place.starting, None
        try:
            said = self._ray.get(reference)
        except self._ray.exceptions.RayError as error:
            if place.failed_starts + 1 < MOST_LOSSES:  # Ray may have chosen a node that it thought alive
                self._ray.kill(place.actor)
                self._places[self._places.index(place)] = self._launch(place.seat, place.failed_starts + 1)
                return
            last = str(error).strip().splitlines()[-1][:300]
            said = f"its process ended ({last}). Each node needs this opvet and the runtime installed"
        if isinstance(said, Description):
            first = self.description = self.description or said
            if said.versions == first.versions:
                place.usable = True
                return
            said = f"it has {releases(said.versions)}, and the others have {releases(first.versions)}"
        self._refusal = said.rstrip(".")
        self._note(f"A node was left out: {self._refusal}.")
        self._ray.kill(place.actor)

    def _ask(self, place: _Place, call: Call) -> Any:
        ray = self._ray
        reference = place.actor.answer.remote(packed(call))
        while True:
            try:
                return pickle.loads(ray.get(reference, timeout=0.25))
            except ray.exceptions.GetTimeoutError:
                if time.monotonic() > self._deadline() + GRACE_SECONDS:
                    raise OutOfTime from None
            except ray.exceptions.RayTaskError as error:
                raise RuntimeError(f"a node could not read a request: {first_line(error.cause)}") from error
            except ray.exceptions.RayError:
                self._replace(place)
                return _LOST

    def _replace(self, place: _Place) -> None:
        with self._lock:
            if place in self._places:
                place.usable = False
                self.lost += 1
                self._ray.kill(place.actor)
                self._places[self._places.index(place)] = self._launch(place.seat)
