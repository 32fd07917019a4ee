"""The machine that a worker runs on."""

from __future__ import annotations

import contextlib
import platform
import subprocess
import sys


def processor() -> str:
    """The model name of the CPU."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "darwin":  # where `platform` says only "arm"
            command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
        with open("/proc/cpuinfo") as lines:
            for line in lines:
                if line.startswith("model name"):
                    return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
