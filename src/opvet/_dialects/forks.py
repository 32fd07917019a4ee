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
import os
import pickle
import signal
import socket
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import IO, Any, NoReturn, TypeGuard

import numpy as np

from .._errors import NoReference, OutOfTime
from .._program import Program, Tensor, mapped

AVAILABLE = sys.platform == "linux"  # elsewhere the system's own libraries are not safe to use in a fork

_TICK = 0.1  # seconds between checks of a fork that has not answered
_IDLE_TICKS = 50
_PR_SET_PDEATHSIG = 1

# NumPy would unpickle a copy of a built-in dtype, which no longer says that it is one.
BUILT_IN_DTYPES = {
    type(np.dtype(code)): lambda dtype: (np.dtype, (dtype.str,)) for code in "?bhilqBHILQefdFD"
}


class ForkDied(NoReference):
    """The fork ended, or stopped working, before it answered."""


class ForkStuck(ForkDied):
    """The fork used no CPU time for several seconds."""


class _Stream(io.RawIOBase):
    """A socket as a file. It calls `on_tick` whenever the socket times out, and then goes on waiting."""

    def __init__(self, end: socket.socket) -> None:
        self._end = end
        self.on_tick: Callable[[], None] = lambda: None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._move(self._end.recv_into, buffer)

    def write(self, data: Any) -> int:
        rest = pickle.PickleBuffer(data).raw()
        size = rest.nbytes
        while rest:
            rest = rest[self._move(self._end.send, rest) :]
        return size

    def _move(self, move: Callable[[Any], int], buffer: Any) -> int:
        while True:
            try:
                if moved := move(buffer):
                    return moved
                raise EOFError
            except TimeoutError:
                self.on_tick()
            except ConnectionError:
                raise EOFError from None


class Channel:
    """One end of the connection with a fork. The two ends take turns to send a pickle.

    Both ends hold `program`. It and its tensors travel by number, so they arrive as the very same objects.
    Both also hold the `files` that were mapped before the fork, and arrays in those travel by their place.
    """

    def __init__(self, end: socket.socket, files: Sequence[mapped.MappedFile]) -> None:
        self.end, self.stream, self._files = end, _Stream(end), files
        self._reader = io.BufferedReader(self.stream)

    def send(self, message: object, program: Program | None = None) -> None:
        """Raises EOFError if the other end has gone."""
        shares = program or self._files
        pickler = _Pickler(self.stream, program, self._files) if shares else pickle.Pickler(self.stream, 5)
        pickler.dispatch_table = {**copyreg.dispatch_table, **BUILT_IN_DTYPES}
        pickler.dump(message)

    def receive(self, program: Program | None = None) -> Any:
        """Raises EOFError if the other end has gone."""
        return _ProgramUnpickler(self._reader, program).load()


def _parts(program: Program | None) -> list[object]:
    return [program, *program.inputs.values()] if program else []


class _Pickler(pickle.Pickler):
    def __init__(self, stream: _Stream, program: Program | None, files: Sequence[mapped.MappedFile]) -> None:
        super().__init__(stream, 5)
        self._numbers = {file.number for file in files}
        self._places = {id(part): place for place, part in enumerate(_parts(program))}
        # What holds each block of memory that the other end has, or is being sent, by its address and size.
        self._blocks: dict[tuple[int, int], Tensor | np.ndarray] = {
            (tensor.data.ctypes.data, tensor.data.nbytes): tensor
            for tensor in (program.inputs.values() if program else ())
            if _is_large(tensor.data) and tensor.data.flags.c_contiguous
        }

    def persistent_id(self, value: object) -> int | None:
        return self._places.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        """Views of one block arrive as views. In a model's trace, about half of the values are such."""
        if not _is_large(value):
            return NotImplemented
        form = value.shape, value.strides, value.dtype
        if (found := mapped.place_of(value)) and found[0].number in self._numbers:
            return mapped.found_again, (found[0].number, found[1], *form)
        block = value.transpose(np.argsort(value.strides)[::-1])
        key = value.ctypes.data, value.nbytes
        if not block.flags.c_contiguous or self._blocks.get(key) is value:
            return NotImplemented
        return _view_of, (self._blocks.setdefault(key, block.reshape(-1).view(np.uint8)), *form)


def _is_large(value: Any) -> TypeGuard[np.ndarray]:
    return type(value) is np.ndarray and value.nbytes >= mapped.LEAST_BYTES and not value.dtype.hasobject


def _view_of(holder: Any, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    block = holder.data if isinstance(holder, Tensor) else holder
    assert isinstance(block, np.ndarray)
    return np.ndarray(shape, dtype, block.reshape(-1).view(np.uint8), 0, strides)


class _ProgramUnpickler(pickle.Unpickler):
    def __init__(self, reader: IO[bytes], program: Program | None) -> None:
        super().__init__(reader)
        self._parts = _parts(program)

    def persistent_load(self, place: int) -> object:
        return self._parts[place]


class Fork:
    """A fork that runs `main`. It ends with this object, or with the thread that made it. Raises OSError."""

    def __init__(self, main: Callable[[Channel], object]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            parent, files = os.getpid(), mapped.files()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about forking with threads; `_tick` handles that
                self._pid = os.fork()
            if not self._pid:
                _run_in_fork(main, Channel(theirs, files), parent)
        ours.settimeout(_TICK)
        self._channel = Channel(ours, files)
        self.end = weakref.finalize(self, _end, self._pid, parent, ours)
        self._worked, self._idle = 0, 0

    def exchange(self, message: object, program: Program | None, deadline: Callable[[], float]) -> Any:
        """Send a message, unless it is None, and give the reply. Raises ForkDied or OutOfTime."""
        channel = self._channel
        channel.stream.on_tick, self._idle = lambda: self._tick(deadline), 0
        try:
            if message is not None:
                channel.send(message)
            return channel.receive(program)
        except EOFError:
            raise ForkDied(self.end() or "was ended") from None
        except BaseException:
            self.end()  # half a message may be left
            raise
        finally:
            channel.stream.on_tick = lambda: None

    def _tick(self, deadline: Callable[[], float]) -> None:
        """Give up on a fork that is late or idle. It could wait for ever on an inherited lock."""
        if time.monotonic() > deadline():
            raise OutOfTime
        with contextlib.suppress(OSError):  # it has just ended
            worked = time.clock_gettime_ns(~self._pid << 3 | 2)  # its CPU time: `clock_getcpuclockid`
            self._worked, self._idle = worked, self._idle + 1 if worked == self._worked else 0
        if self._idle >= _IDLE_TICKS:
            raise ForkStuck("stopped working")


def _end(pid: int, parent: int, end: socket.socket) -> str:
    """Kill a fork, and say how it ended."""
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


def _run_in_fork(main: Callable[[Channel], object], channel: Channel, parent: int) -> NoReturn:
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
