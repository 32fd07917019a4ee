"""Kills a worker and its children, on request or when opvet itself dies.

A worker cannot do that itself, because a kernel that hangs may hold the interpreter's lock.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from typing import Any

if sys.platform == "win32":
    import ctypes
    from ctypes import wintypes

    OWN_GROUP: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    _KERNEL = ctypes.WinDLL("kernel32")
    _KERNEL.CreateJobObjectW.restype = _KERNEL.OpenProcess.restype = wintypes.HANDLE
    _EXTENDED_LIMITS, _KILL_ON_CLOSE, _SET_QUOTA_AND_TERMINATE = 9, 0x2000, 0x101

    class Reaper:
        """A job object, which Windows empties when its only handle, ours, is closed."""

        def __init__(self, pid: int) -> None:
            self._job = wintypes.HANDLE(_KERNEL.CreateJobObjectW(None, None))
            limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, on 64 bits
            limits[4] = _KILL_ON_CLOSE
            _KERNEL.SetInformationJobObject(self._job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
            process = wintypes.HANDLE(_KERNEL.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid))
            _KERNEL.AssignProcessToJobObject(self._job, process)
            _KERNEL.CloseHandle(process)

        def end_all(self) -> None:
            _KERNEL.TerminateJobObject(self._job, 1)

        def close(self) -> None:
            job, self._job = self._job, wintypes.HANDLE()
            _KERNEL.CloseHandle(job)

else:
    OWN_GROUP: dict[str, Any] = {"start_new_session": True}
    _WATCH = "import os, sys; os.read(0, 1); os.killpg(int(sys.argv[1]), 9)"

    class Reaper:
        """A small process that kills the group of `pid` when its pipe from opvet closes."""

        def __init__(self, pid: int) -> None:
            self._group: int | None = pid
            self._watcher = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _WATCH, str(pid)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                **OWN_GROUP,
            )

        def end_all(self) -> None:
            group, self._group = self._group, None  # once: the number may be given to another
            if group is not None:
                with contextlib.suppress(OSError):
                    os.killpg(group, signal.SIGKILL)

        def close(self) -> None:
            self._watcher.kill()
            self._watcher.communicate()
