"""A process that imports PyTorch once, and then forks each new worker, which saves that worker seconds.

It runs no operator, no preload and no adapter, so a fork starts as a new process would after `import torch`.
`_backends/forked.py` is the other end.
"""

from __future__ import annotations

import builtins
import contextlib
import gc
import importlib
import json
import os
import socket
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from typing import Any

from .adapters import prepare
from .messages import StartRequest

MOST_BYTES = 1 << 16  # of a message
BORN, ENDED = (
    b"pid ",
    b"status ",
)  # the first words of its two answers; a fork may die before it sends its own


class ImportWatch:
    """A finder that finds nothing. It tells whether a preload has set anything up before PyTorch's import."""

    def __init__(self) -> None:
        self.before: object = None
        self.is_plain = False

    def find_spec(self, name: str, *_: Any) -> None:
        if name == "torch" and self.before is not None:
            self.is_plain = self.before == _conditions()


@contextlib.contextmanager
def watching_import(request: StartRequest) -> Iterator[ImportWatch]:
    """Only after a plain import can forks stand in for new processes. Other devices may not survive one."""
    watch, device = ImportWatch(), request["device"].partition(":")[0]
    suits = (
        sys.platform == "linux" and request["adapter"] == ".adapters.torch" and device in ("", "cpu", "cuda")
    )
    sys.meta_path.insert(0, watch)
    if suits and "torch" not in sys.modules:
        watch.before = _conditions()
    try:
        yield watch
    finally:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not watch]


def _conditions() -> object:
    """What decides which PyTorch is imported, and how it sets itself up."""
    with open("/proc/self/maps", "rb") as maps:
        files = {line.split(maxsplit=5)[-1] for line in maps if b".so" in line}
    libraries = {path for path in files if b"/lib-dynload/" not in path}
    origin = getattr(PathFinder.find_spec("torch"), "origin", None)
    return dict(os.environ), sys.meta_path[:], builtins.__import__, libraries, origin


def serve(control: socket.socket) -> None:
    """Return in each fork, with its standard streams in place. This process itself exits in here.

    For each set of streams that it is sent, it answers with the fork's id, and later with its exit status.
    """
    gc.disable()
    request: StartRequest = json.loads(control.recv(MOST_BYTES))
    prepare.STEPS[request["adapter"]](request["device"], request["options"])
    importlib.import_module(".serve", __package__)
    held = _threads_and_files()
    torch = importlib.import_module("torch")
    with contextlib.suppress(ImportError):  # the first backward pass would import it, and SymPy
        importlib.import_module("torch.fx.experimental.symbolic_shapes")
    if _threads_and_files() != held:  # a plug-in of PyTorch's has started something that a fork would lack
        os._exit(0)
    gc.freeze()
    while streams := socket.recv_fds(control, 1, 3)[1]:
        if not (pid := os.fork()):
            _become_worker(control, streams, torch)
            return
        for stream in streams:
            os.close(stream)
        control.send(ENDED + b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _threads_and_files() -> tuple[int, int]:
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


def _become_worker(control: socket.socket, streams: list[int], torch: Any) -> None:
    os.setsid()
    control.send(BORN + b"%d" % os.getpid())
    control.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    # Or a flaky fault that draws from these would take the same course in every fork.
    torch.default_generator.seed()
    importlib.import_module("numpy.random").seed()
