"""Forks of this process, in which a kernel can crash or run too long and do no harm.

A fork has all that this process has loaded, such as the operators that a model's file defines.
"""

from __future__ import annotations

import contextlib
import copyreg
import ctypes
import faulthandler
import gc
import io
import mmap
import os
import pickle
import signal
import socket
import struct
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from .._errors import NoReference, OutOfTime
from .._program import Program, Tensor

AVAILABLE = sys.platform == "linux"  # elsewhere the system's own libraries are not safe to use in a fork

_HEADER = struct.Struct("<QQ")  # the pickle's length, and how many arrays follow it
_INLINE_BYTES = 1 << 14  # a larger array is kept out of the pickle
_SHARED_BYTES = 1 << 26  # arrays cross several times quicker here than on the socket
_SOCKET_BYTES = 1 << 22
_TICK = 0.1  # seconds between looks at a fork that has not answered
_IDLE_TICKS = 50
_PR_SET_PDEATHSIG = 1

# NumPy would unpickle a copy of a built-in dtype, which no longer says that it is one.
_DTYPES = {type(np.dtype(code)): lambda dtype: (np.dtype, (dtype.str,)) for code in "?bhilqBHILQefdFD"}


class Died(NoReference):
    """The fork ended, or stopped working, before it answered."""


class Stuck(Died):
    """The fork used no CPU time for several seconds."""


class Channel:
    """One end of the connection with a fork. The two ends take turns to send.

    What both hold of `program` travels by name.
    """

    def __init__(self, end: socket.socket, shared: mmap.mmap) -> None:
        self.end = end
        self._shared = memoryview(shared)
        self.on_tick: Callable[[], None] = lambda: None

    def send(self, message: object, program: Program | None = None) -> None:
        arrays: list[memoryview] = []

        def inline(buffer: pickle.PickleBuffer) -> bool:
            if (view := buffer.raw()).nbytes > _INLINE_BYTES:
                arrays.append(view)
            return view.nbytes <= _INLINE_BYTES

        stream = io.BytesIO()
        pickler = pickle.Pickler(stream, 5, buffer_callback=inline)
        pickler.dispatch_table = {**copyreg.dispatch_table, **_DTYPES, **_by_name(program)}
        pickler.dump(message)
        sizes = [view.nbytes for view in arrays]
        places = self._places(sizes)
        for view, place in zip(arrays, places, strict=True):
            if place is not None:
                place[:] = view
        head = (
            _HEADER.pack(stream.tell(), len(sizes))
            + stream.getvalue()
            + struct.pack(f"<{len(sizes)}Q", *sizes)
        )
        for part in (
            memoryview(head),
            *(view for view, place in zip(arrays, places, strict=True) if place is None),
        ):
            self._transfer(self.end.send, part)

    def receive(self, program: Program | None = None) -> Any:
        """Raises EOFError if the other end has gone."""
        length, count = _HEADER.unpack(self._read(bytearray(_HEADER.size)))
        text = self._read(bytearray(length + 8 * count))
        sizes = struct.unpack_from(f"<{count}Q", text, length)
        arrays = [
            self._read(np.empty(size, np.uint8)) if place is None else np.array(place)
            for size, place in zip(sizes, self._places(sizes), strict=True)
        ]
        _receiving.program = program
        try:
            return pickle.loads(text, buffers=arrays)
        finally:
            _receiving.program = None

    def _places(self, sizes: Sequence[int]) -> list[memoryview | None]:
        """Where each array of a message lies in the shared memory. The others follow on the socket."""
        places, free = [], self._shared
        for size in sizes:
            places.append(free[:size] if size <= len(free) else None)
            free = free[size:] if size <= len(free) else free
        return places

    def _read(self, buffer: Any) -> Any:
        self._transfer(self.end.recv_into, memoryview(buffer))
        return buffer

    def _transfer(self, move: Callable[[memoryview], int], rest: memoryview) -> None:
        while rest.nbytes:
            try:
                moved = move(rest)
            except TimeoutError:
                self.on_tick()
                continue
            except ConnectionError:
                moved = 0
            if not moved:
                raise EOFError
            rest = rest[moved:]


_receiving = threading.local()


def _held(name: str | None) -> Program | Tensor:
    program: Program = _receiving.program
    return program if name is None else program.inputs[name]


def _by_name(program: Program | None) -> dict[type, Callable[[Any], Any]]:
    if program is None:
        return {}
    names: dict[object, str | None] = {tensor: name for name, tensor in program.inputs.items()}
    names[program] = None

    def reduce(value: object) -> Any:
        return (_held, (names[value],)) if value in names else value.__reduce_ex__(5)

    return {Program: reduce, Tensor: reduce}


class Fork:
    """It runs `main`, and lasts no longer than this object or the thread that made it. Raises OSError."""

    def __init__(self, main: Callable[[Channel], object]) -> None:
        shared = mmap.mmap(-1, _SHARED_BYTES)
        ours, theirs = socket.socketpair()
        with theirs:
            for end in (ours, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
            parent = os.getpid()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of forking beside threads, which `_tick` sees to
                self._pid = os.fork()
            if not self._pid:
                _live(main, Channel(theirs, shared), parent)
        ours.settimeout(_TICK)
        self._channel = Channel(ours, shared)
        self.end = weakref.finalize(self, _end, self._pid, parent, ours)
        self._worked, self._idle = 0, 0

    def exchange(self, message: object, program: Program | None, deadline: Callable[[], float]) -> Any:
        """Send a message, unless it is None, and give the reply. Raises Died or OutOfTime."""
        channel = self._channel
        channel.on_tick, self._idle = lambda: self._tick(deadline), 0
        try:
            if message is not None:
                channel.send(message)
            return channel.receive(program)
        except EOFError:
            raise Died(self.end() or "was ended") from None
        except BaseException:
            self.end()  # half a message may be left
            raise
        finally:
            channel.on_tick = lambda: None

    def _tick(self, deadline: Callable[[], float]) -> None:
        """A lock that another thread held at the fork is never let go of, so a fork may wait for ever."""
        if time.monotonic() > deadline():
            raise OutOfTime
        with contextlib.suppress(OSError):  # it has just ended
            worked = time.clock_gettime_ns(~self._pid << 3 | 2)  # its CPU time: `clock_getcpuclockid`
            self._worked, self._idle = worked, self._idle + 1 if worked == self._worked else 0
        if self._idle >= _IDLE_TICKS:
            raise Stuck("stopped working")


def _end(pid: int, parent: int, end: socket.socket) -> str:
    """Says how the fork ended."""
    if os.getpid() != parent:  # a later fork drops the objects of the threads that it leaves behind
        return ""
    end.close()
    try:
        os.kill(pid, signal.SIGKILL)  # one that is exiting keeps its own status
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except OSError:  # SIGCHLD is ignored, so no status was kept
        return "was ended"
    return f"exited with status {status}" if status >= 0 else f"was ended by {_signal_name(-status)}"


def _signal_name(number: int) -> str:
    names = [each.name for each in signal.Signals if each == number]
    return names[0] if names else f"signal {number}"


def _live(main: Callable[[Channel], object], channel: Channel, parent: int) -> NoReturn:
    try:
        import resource

        gc.freeze()  # collecting would touch, and so copy, all of the parent's objects
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.disable()
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is opvet's to handle
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # It must not print, nor hold a worker's pipe or a folder's lock open.
        nowhere = os.open(os.devnull, os.O_RDWR)
        for number in {*map(int, os.listdir("/proc/self/fd"))} - {channel.end.fileno()}:
            os.dup2(nowhere, number)
        if os.getppid() == parent:
            # GNU OpenMP would wait for the threads that served this one. A new thread gets new ones.
            thread = threading.Thread(target=main, args=(channel,))
            thread.start()
            thread.join()
    finally:
        os._exit(0)
