"""Tries a new call of one of PyTorch's inner kernels in a fork first. Those do not check their arguments.

`watch` and `assert_matches` need this. Other commands run the whole reference in a fork: see `isolation`.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable

from .. import forks, isolation
from .preconditions import Unsafe

_INNER = re.compile(r"_|native_|.*_backward")
# Users' own arguments reach these unchanged, so these do check them.
_EXPOSED = re.compile(r"_foreach_|_upsample_|_to_copy$|_(log_)?softmax$|_int_mm$|_unique|native_layer_norm$")
_MOST_ELEMENTS = 1 << 20  # a larger call is a model's own, which has run before


def is_trusting(name: str) -> bool:
    """Whether the operator with this stem trusts its arguments, and so should be probed."""
    return forks.AVAILABLE and bool(_INNER.match(name)) and not _EXPOSED.match(name)


def probe(name: str, elements: int, call: Callable[[], object]) -> None:
    """Raises Unsafe if the call ends the process that makes it."""
    if elements <= _MOST_ELEMENTS and not isolation.in_fork():
        try:
            with contextlib.suppress(forks.ForkStuck):
                isolation.probe(call)
        except forks.ForkDied:
            raise Unsafe(f"the CPU's kernel of {name} ends its process on this call") from None
