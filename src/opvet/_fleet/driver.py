"""Joins a Ray cluster from a process of its own.

If the head or its own node is lost, Ray ends its driver with status 1, from a thread in C++ that nothing can
intercept. In opvet's own process, that would mean a fault, and leave no report.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import os
import queue
import socket
import sys
import threading
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from .._backends import BackendSpec, Description
from .._custom import pack_operators
from .._errors import Lost, UsageError, first_line
from .child import Child, pipe_to_parent, relay, write
from .cluster import Cluster, Vacant
from .pool import CheckerPool

_CONNECT_SECONDS = 10.0
_LEAVE_SECONDS = 3.0


def joined(
    address: str, spec: BackendSpec, jobs: int, deadline: Callable[[], float], note: Callable[[str], None]
) -> Cluster | Driver:
    """The remote checkers of the cluster at this address. Raises UsageError."""
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():  # by the program that calls us, whose cluster is then used
        return Cluster(ray, spec, jobs, pack_operators(), deadline, note)
    if not (ray or find_spec("ray")):
        raise UsageError(
            "--ray needs Ray, which is not installed. In opvet's source, run: pip install '.[ray]'"
        )
    _require_listening(address)
    return Driver(address, spec, jobs, deadline, note)


def _require_listening(address: str) -> None:
    """Refuse a bad address at once. Ray would try for minutes, or start its own cluster for "local"."""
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


class Driver(CheckerPool):
    """Stands for the `Cluster` in the other process. Any thread may use it. Methods may raise Lost."""

    _GIVEN_UP = Cluster._GIVEN_UP

    def __init__(
        self,
        address: str,
        spec: BackendSpec,
        jobs: int,
        deadline: Callable[[], float],
        note: Callable[[str], None],
    ) -> None:
        super().__init__(spec, deadline)
        self.lost = 0  # remote checkers
        self._note = note
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._answers: dict[int, queue.SimpleQueue[Any]] = {}  # for the requests that are under way
        self._child = Child(serve, (address, spec, jobs, pack_operators()))
        self._has_ended = False
        threading.Thread(target=self._deliver, daemon=True).start()
        try:
            self.size: int = self._request("join")
        except BaseException:
            self.close()
            raise

    def describe(self) -> Description:
        """See `Cluster.describe`."""
        self.description = self.description or self._request("describe")
        assert self.description
        return self.description

    def close(self) -> None:
        self._child.close(_LEAVE_SECONDS)

    def _ready(self, number: int, after_loss: bool) -> tuple[int, bool]:
        return number, after_loss

    def _ask(self, checker: tuple[int, bool], request: bytes) -> bytes | None:
        answer: bytes | None = self._request("ask", *checker, request)
        return answer

    def _request(self, method: str, *arguments: object) -> Any:
        with self._lock:
            answers = self._answers[number := next(self._numbers)] = queue.SimpleQueue()
            self._child.send((number, method, arguments))
        while not self._has_ended or not answers.empty():
            with contextlib.suppress(queue.Empty):
                if isinstance(answer := answers.get(timeout=0.1), Exception):
                    raise answer
                return answer
            self._require_time()
        raise Lost("Ray ended its driver, as it does when the cluster's head or this node is gone.")

    def _deliver(self) -> None:
        while message := self._child.answers.get():
            number, answer, self.lost, notes = message
            for text in notes:
                self._note(text)
            self._answers.pop(number).put(answer)
        self._has_ended = True


class _Service:
    """The methods that a `Driver` asks for. The deadline is the parent's to keep."""

    def __init__(self, address: str, spec: BackendSpec, jobs: int, operators: bytes) -> None:
        self.notes: list[str] = []
        self.cluster: Cluster | None = None
        self._address, self._arguments = address, (spec, jobs, operators, lambda: math.inf, self.notes.append)

    def join(self) -> int:
        # Under `uv run`, Ray would upload the whole working directory to the nodes.
        os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
        try:
            import ray

            ray.init(self._address, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:
            raise UsageError(
                f"Cannot join the Ray cluster at {self._address}: {first_line(error).rstrip('.')}. Run opvet "
                "on one of its nodes, with the same Ray and Python, or give a ray:// address."
            ) from error
        self.cluster = Cluster(ray, *self._arguments)
        return self.cluster.size

    def describe(self) -> Description:
        assert self.cluster
        return self.cluster.describe()

    def ask(self, number: int, after_loss: bool, request: bytes) -> bytes | None:
        assert self.cluster
        return self.cluster._ask(self.cluster._ready(number, after_loss), request)


def serve() -> None:
    """Be Ray's driver until standard input is closed, as it also is if the parent is killed."""
    answers, writing, requests = pipe_to_parent(), threading.Lock(), queue.SimpleQueue[Any]()

    def listen() -> None:
        relay(sys.stdin.buffer, requests)
        requests.put(None)

    def answer(number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            result = getattr(service, method)(*arguments)
        except (UsageError, Vacant) as error:
            result = error
        except Exception as error:  # the parent need not import Ray to read this
            result = RuntimeError(f"{type(error).__name__}: {first_line(error)}")
        with writing, contextlib.suppress(OSError):
            write(answers, (number, result, service.cluster.lost if service.cluster else 0, service.notes[:]))

    threading.Thread(target=listen, daemon=True).start()
    try:
        service = _Service(*requests.get())
        answer(*requests.get())  # Ray is started in the main thread
        while request := requests.get():
            threading.Thread(target=answer, args=request, daemon=True).start()
        if service.cluster:
            service.cluster.close()
            sys.modules["ray"].shutdown()
    finally:
        os._exit(0)
