"""Keeps what Inductor builds before its first CPU kernel: its precompiled header and its probes of the ISA.

PyTorch keeps these in the temporary folder, which a restart or a CI job empties. They hold none of a model's
code, and each goes by a hash of its source, compiler and flags, so a preload's patches are not carried along.
"""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from unittest import mock

import filelock  # which PyTorch requires
import torch
from torch._inductor import codecache, config, cpu_vec_isa


def use_kept_builds() -> None:
    """Call it before anything is compiled. If opvet's cache cannot be written, PyTorch's own is used."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = Path(os.environ.get("OPVET_CACHE") or Path(home, "opvet")).absolute()
    folder = root / "inductor" / re.sub(r"[^\w.+-]", "_", torch.__version__)
    with contextlib.suppress(OSError):
        (locks := folder / "headers" / "locks").mkdir(parents=True, exist_ok=True)
        if not os.access(locks, os.W_OK):
            return
        _remove_unfinished(folder)
        codecache._HEADER_DIR, codecache._HEADER_LOCK_DIR = str(locks.parent), str(locks)
        with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=str(folder)):
            cpu_vec_isa.valid_vec_isa_list()  # which remembers its answer
        wanted = getattr(config, "cpp_cache_precompile_headers", False) and os.name != "nt"
        if wanted and not any(locks.parent.glob("*.[gp]ch")):
            _warm()


def _warm() -> None:
    """Build the header while the backend starts, so that no case waits for it."""
    graph = torch.fx.symbolic_trace(lambda x: x.cos())
    with contextlib.suppress(Exception), config.patch(fx_graph_cache=False):  # the cases will show any error
        torch._inductor.compile(graph, [torch.ones(99)])


def _remove_unfinished(folder: Path) -> None:
    """A worker may be stopped during a build, and PyTorch takes any file that is there as done.

    With half a header every compilation would be slow, and with half a probe none would be vectorised.
    """
    for path in (*folder.glob("headers/*.h.gch"), *folder.glob("*/*.so")):
        lock = path.parent / "locks" if path.suffix == ".gch" else folder / "locks"
        with contextlib.suppress(OSError), filelock.FileLock(lock / f"{path.name.partition('.')[0]}.lock", 0):
            with path.open("rb") as file:
                start = file.read(4)
            # The linker makes its file executable last, and GCC writes the "h" of "gpch" last.
            if not os.access(path, os.X_OK) if path.suffix == ".so" else start in (b"", b"gpcW"):
                path.unlink()
