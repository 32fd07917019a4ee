"""PyTorch's inner kernels take their arguments on trust, so a new call of one is first made in a fork.

This is for `assert_matches` and `watch`. In other runs the whole reference is in a fork: see `isolation`.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable
from functools import cache

import torch

from .. import isolation
from .preconditions import Unsafe

_INNER = re.compile(r"_|native_|.*_backward")
# Users' own arguments reach these unchanged, so they look at them.
_EXPOSED = re.compile(r"_foreach_|_upsample_|_to_copy$|_(log_)?softmax$|_int_mm$|_unique|native_layer_norm$")
_MOST_ELEMENTS = 1 << 20  # a larger call is a model's own, which has run before
_PATIENCE = 5  # seconds; a lock that another thread held at the fork is never let go of


@cache
def is_trusting(name: str) -> bool:
    """For the operator with this stem. Only on Linux is a fork itself safe in the system's libraries."""
    return sys.platform == "linux" and bool(_INNER.match(name)) and not _EXPOSED.match(name)


def rehearse(name: str, elements: int, call: Callable[[], object]) -> None:
    """Raises Unsafe if the call ends the process that makes it."""
    if elements > _MOST_ELEMENTS or isolation.in_fork():
        return
    with contextlib.suppress(OSError):  # no memory for a fork, or no status since SIGCHLD is ignored
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads
            child = os.fork()
        if not child:
            _make(call)
        _, status = os.waitpid(child, 0)
        fatal = (signal.SIGFPE, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)
        if os.WIFSIGNALED(status) and os.WTERMSIG(status) in fatal:
            raise Unsafe(f"the CPU's kernel of {name} ends its process on this call")


def _make(call: Callable[[], object]) -> None:
    try:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.disable()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        for number in (signal.SIGALRM, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        signal.alarm(_PATIENCE)
        torch.set_num_threads(1)  # OpenMP's threads do not come along
        call()
    finally:
        os._exit(0)
