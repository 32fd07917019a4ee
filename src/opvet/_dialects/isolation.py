"""Runs the reference in a fork, so that a kernel that crashes or hangs there does not end the run.

Each thread keeps one fork, and gets a new one when that dies.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import math
import re
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeVar, cast

import numpy as np

from .._errors import InvalidProgram, NoReference, OutOfTime, first_line
from .._program import Program
from .._tuning import trim_heap_if_due
from . import forks, room, survivors
from .contract import Evaluation, Outline
from .forks import Channel, Fork, ForkDied, ForkStuck

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")
Deadline = Callable[[], float]  # on the clock of `time.monotonic`; it may move while a call is under way

_GRACE = 0.5  # seconds that any call gets
_AFTER_DEADLINE = 5.0  # seconds for a call that starts after the run's deadline, and so serves its report
_MOST_SENT = 1 << 25  # elements; a new fork gets a larger Program sooner, and shares its memory
_UNFIT = re.compile(r"initialization error|forked subprocess|fork-based")
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
_NOTHING = Program("", {}, (), ())


class _OfThread(threading.local):
    deadline: Deadline | None = None
    server: _Server | None = None
    until: Deadline | None = None  # of the call that is under way in this process
    overran = False


class _OfProcess:
    def __init__(self) -> None:
        self.runs: list[Deadline] = []
        self.channel: Channel | None = None  # in a fork, to its parent
        self.probes = False  # whether `probe_node` is on
        self.unfit = False  # whether the call under way has met what a fork cannot do


_thread, _process = _OfThread(), _OfProcess()


@contextlib.contextmanager
def isolating(deadline: Deadline) -> Iterator[None]:
    """Isolate the calls of all threads, for as long as a run lasts."""
    release()
    _process.runs.append(deadline)
    try:
        yield
    finally:
        _process.runs.remove(deadline)
        release()


@contextlib.contextmanager
def within(deadline: Deadline) -> Iterator[None]:
    """Isolate this thread's calls, with a deadline of their own."""
    before, _thread.deadline = _thread.deadline, deadline
    try:
        yield
    finally:
        _thread.deadline = before


@contextlib.contextmanager
def in_this_process() -> Iterator[None]:
    """Make no forks. A process that has used a GPU, as a user's kernel file does, cannot rely on them."""
    before, forks.AVAILABLE = forks.AVAILABLE, False
    try:
        yield
    finally:
        forks.AVAILABLE = before


def release() -> None:
    """End this thread's fork. The next one will have what this process has loaded by then."""
    server, _thread.server = _thread.server, None
    if server:
        server.fork.end()


@contextlib.contextmanager
def in_a_spare_fork() -> Iterator[None]:
    """For calls that may spoil memory. This thread's own fork is kept, with all that it has imported."""
    kept, _thread.server = _thread.server, None
    try:
        yield
    finally:
        release()
        _thread.server = kept


def in_fork() -> bool:
    """Whether this process is one of the forks."""
    return _process.channel is not None


def isolated(function: _F) -> _F:
    """Decorate a module's function that runs the kernels of a Program, so that a run calls it in the fork.

    It then also raises ForkDied and OutOfTime. Its arguments and results are pickled. An argument that is
    a function is called back in this process.
    """

    @functools.wraps(function)
    def call(program: Program, /, *args: Any, **kwargs: Any) -> Any:
        if (until := _until()) is None:
            return function(program, *args, **kwargs)
        if forks.AVAILABLE and not survivors.has_run(program):
            with contextlib.suppress(_NoFork):
                try:
                    return survivors.noted(_call(_Named.of(function), program, args, kwargs, until))
                except ForkDied:  # an earlier kernel may have spoilt the fork's memory
                    return _call(_Named.of(function), program, args, kwargs, until, probes=True)
        with _checking_time(until):
            return function(program, *args, **kwargs)

    return cast(_F, call)


def each(function: Callable[[Program], _T], programs: Sequence[Program]) -> list[_T | Exception]:
    """What an `isolated` function gives or raises for each Program. One round trip serves them all."""
    until = _until()
    together = len(programs) > 1 and hasattr(function, "__wrapped__") and not any(map(_is_large, programs))
    if until and together and forks.AVAILABLE and not all(map(survivors.has_run, programs)):
        with contextlib.suppress(_NoFork, ForkDied):
            return _call(_each, programs[0], (programs[1:], _Named.of(function)), {}, until)
    return _each(programs[0], programs[1:], function) if programs else []


def tried_in_fork(call: Callable[[], _T]) -> _T | None:
    """Make a pickled call in the fork, where `isolated` ones cost no round trip. None if the fork cannot."""
    if until := forks.AVAILABLE and _until():
        with contextlib.suppress(_NoFork, ForkDied):
            return _call(_make, _NOTHING, ([call],), {}, until)  # in a list, or it would be called back
    return None


def _make(_: Program, calls: Sequence[Callable[[], _T]]) -> _T:
    return calls[0]()


def probe_node(call: Callable[[], object]) -> None:
    """Try one node in a throwaway fork, to find the node that kills a Program. Raises ForkDied if it does.

    It does nothing unless the last fork has just died on this Program.
    """
    if _process.probes:
        probe(call)


def probe_during_run(call: Callable[[], object]) -> None:
    """Try a call in a fork before this process has to make it. Outside a run, it does nothing."""
    if until := forks.AVAILABLE and _until():
        # The call may wait for a thread, which a fork does not have. The caller checks the time itself.
        with contextlib.suppress(ForkStuck, OutOfTime):
            probe(call, until)


def probe(call: Callable[[], object], until: Deadline = lambda: math.inf) -> None:
    """A fork probe: make a call in a throwaway fork. Raises ForkDied if that ends the fork, or OutOfTime."""

    def main(channel: Channel) -> None:
        _process.channel, _process.probes = channel, False
        with contextlib.suppress(BaseException):  # the caller will get it too
            call()
        channel.send("survived")

    with contextlib.suppress(OSError):  # no room for another process
        fork = Fork(main)
        try:
            fork.exchange(None, None, until)
        except ForkDied as error:
            raise _died(error) from None
        finally:
            fork.end()


def note_error(error: Exception) -> None:
    """Have this process's parent make the call instead, if a kernel failed only for being in a fork.

    Some of PyTorch's CPU kernels ask CUDA about the GPU, and autograd starts threads for one. Neither works
    in a fork of a process that has done so already.
    """
    _process.unfit |= in_fork() and bool(_UNFIT.search(str(error)))


def mind_time() -> None:
    """Call this at each step of a long computation. Outside a fork, nothing else can stop it in time."""
    if _thread.until and time.monotonic() > _thread.until():
        _thread.overran = True
        raise NoReference("the time ran out")


def _until() -> Deadline | None:
    """When a call that starts now must end. None if it is not to be isolated."""
    deadlines = [_thread.deadline] if _thread.deadline else _process.runs[:]
    if not deadlines or in_fork():
        return None
    now = time.monotonic()
    late = not _thread.deadline and all(deadline() < now for deadline in deadlines)
    least = now + (_AFTER_DEADLINE if late else _GRACE)
    return lambda: max(least, *(deadline() for deadline in deadlines))


@contextlib.contextmanager
def _checking_time(until: Deadline) -> Iterator[None]:
    before, _thread.until = _thread.until, until
    try:
        yield
    finally:
        _thread.until = before
        overran, _thread.overran = _thread.overran, False
        if overran:  # even if the function caught the error
            raise OutOfTime


@dataclass(frozen=True)
class _Named:
    """A module's function, by name. Pickle would refuse one whose name is bound to its `isolated` form."""

    module: str
    name: str

    @staticmethod
    def of(function: Callable[..., Any]) -> _Named:
        return _Named(function.__module__, function.__name__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(import_module(self.module), self.name)(*args, **kwargs)


def _each(first: Program, rest: Sequence[Program], function: Callable[[Program], _T]) -> list[_T | Exception]:
    results: list[_T | Exception] = []
    for program in (first, *rest):
        try:
            results.append(room.fitting(function(program)))
        except OutOfTime:
            raise
        except Exception as error:
            results.append(_portable(error))
    return results


class _NoFork(Exception):
    """The system has no room for another process, or a fork cannot make this call."""


class _Kind(enum.Enum):
    """The first item of each message from a fork, and of each answer to its callbacks."""

    RETURN = enum.auto()
    RAISE = enum.auto()
    CALL = enum.auto()  # call one of the arguments back
    UNFIT = enum.auto()  # make the call outside a fork: see `note_error`


class _Server:
    """A fork that makes calls. It keeps the last Program, which the judge asks about again and again."""

    def __init__(self, program: Program, probes: bool) -> None:
        try:
            self.fork = Fork(functools.partial(_serve, program, probes))
        except OSError as error:
            raise _NoFork from error
        self.holds = weakref.ref(program)


@dataclass(frozen=True)
class _Callback:
    """Stands in a fork for an argument that is a function."""

    key: int | str

    def __call__(self, *args: Any) -> Any:
        assert _process.channel
        _process.channel.send((_Kind.CALL, (self.key, args)))
        kind, value = _process.channel.receive()
        if kind is _Kind.RAISE:
            raise value
        return value


def _call(
    function: Callable[..., _T],
    program: Program,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    until: Deadline,
    probes: bool = False,
) -> _T:
    server, _thread.server = _thread.server, None  # a callback that needs one gets its own
    if server is None or probes or (server.holds() is not program and _is_large(program)):
        if server:
            server.fork.end()
        server = _Server(program, probes)
    given: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
    sent = {key: _Callback(key) if isinstance(arg, _FUNCTIONS) else arg for key, arg in given.items()}
    message: Any = (None if server.holds() is program else program, function, sent)
    server.holds = weakref.ref(program)
    try:
        while (reply := server.fork.exchange(message, program, until))[0] is _Kind.CALL:
            key, arguments = reply[1]
            try:
                message = (_Kind.RETURN, given[key](*arguments))
            except (InvalidProgram, NoReference) as error:
                message = (_Kind.RAISE, error)
    except ForkDied as error:
        raise _died(error) from None
    except BaseException:
        server.fork.end()
        raise
    if not probes:
        _thread.server = server
    if reply[0] is _Kind.UNFIT:
        raise _NoFork
    if reply[0] is _Kind.RAISE:
        raise reply[1]
    result: _T = reply[1]
    return result


def _is_large(program: Program) -> bool:
    arrays = (tensor.data for tensor in program.inputs.values() if isinstance(tensor.data, np.ndarray))
    return sum(array.size for array in arrays) > _MOST_SENT


def _serve(program: Program, probes: bool, channel: Channel) -> None:
    _process.channel, _process.probes = channel, probes
    room.limit_memory()
    while True:
        other, function, sent = channel.receive()
        program = other or program
        args = [sent.pop(key) for key in list(sent) if isinstance(key, int)]
        _answer(channel, program, functools.partial(function, program, *args, **sent))
        trim_heap_if_due()


def _answer(channel: Channel, program: Program, call: Callable[[], object]) -> None:
    _process.unfit = False
    try:
        result = room.fitting(call())
        # Looking for a Program's parts in the result is slow.
        shared = None if _is_only_values(result) or not program.nodes else program
        channel.send((_Kind.UNFIT, None) if _process.unfit else (_Kind.RETURN, result), shared)
    except Exception as error:
        channel.send((_Kind.UNFIT if _process.unfit else _Kind.RAISE, _portable(error)))


def _is_only_values(result: object) -> bool:
    results = result if isinstance(result, list) else [result]
    return all(
        isinstance(one, Exception | Outline | None) or (isinstance(one, Evaluation) and not one.inlined)
        for one in results
    )


def _portable(error: Exception) -> Exception:
    """An exception that is safe to pickle. That of another library may not be."""
    if isinstance(error, InvalidProgram | NoReference):
        return error
    return RuntimeError(f"{type(error).__name__}: {first_line(error)}")


def _died(error: ForkDied) -> ForkDied:
    return type(error)(f"the process that computed it on the CPU {error}")
