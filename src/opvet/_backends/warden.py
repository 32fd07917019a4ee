"""Ends a worker, and all that it started, when opvet dies without doing so.

A worker cannot see to that itself: a kernel that hangs may hold the interpreter's lock. So this file also
runs as a process of its own, on the standard library alone, until the pipe from opvet closes.
"""

import contextlib
import os
import sys


def end_tree(pid: int) -> None:
    """`pid` leads a session of its own, where the system has those."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            import subprocess

            subprocess.run(["taskkill", "/F", "/T", "/PID", str(pid)], capture_output=True)
        else:
            os.killpg(pid, 9)


if __name__ == "__main__":
    os.read(0, 1)
    end_tree(int(sys.argv[1]))
