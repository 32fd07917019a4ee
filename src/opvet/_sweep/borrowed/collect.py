"""The child that fills a shelf. It is given a collector, a folder, how many parts there are and which."""

from __future__ import annotations

import os
import sys
import threading
import traceback
import warnings
from importlib import import_module
from pathlib import Path

from . import shelf


def _leave_with_parent() -> None:
    os.read(0, 1)  # the parent never writes, so this returns when it is gone
    os._exit(1)


def main() -> None:
    collector, folder, count, *parts = sys.argv[1:]
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    warnings.simplefilter("ignore")
    try:
        collect = import_module(collector).collect
        for part in map(int, parts):
            shelf.write_part(Path(folder), part, collect(part, int(count)))
    except Exception:
        traceback.print_exc()
        os._exit(shelf.CANNOT_COLLECT)
    os._exit(0)
