"""Runs repros as their readers do: from another directory, without opvet, onnx or ml_dtypes.

Importing PyTorch takes longer than any repro, so one process does that and forks for each script.
"""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path

_SERVER = """
import json, os, runpy, sys, tempfile
sys.modules.update(dict.fromkeys(["opvet", "onnx", "ml_dtypes"]))
import numpy, torch
for line in sys.stdin:
    path = json.loads(line)
    with tempfile.TemporaryFile("w+") as output:
        if os.fork() == 0:
            os.dup2(output.fileno(), 1), os.dup2(output.fileno(), 2)
            sys.argv, status = [path], 0
            sys.path.insert(0, os.path.dirname(path))
            try:
                try:
                    runpy.run_path(path, run_name="__main__")
                except Exception:
                    status = 1
                    sys.excepthook(*sys.exc_info())
            except SystemExit as ending:
                status = ending.code
            sys.stdout.flush(), sys.stderr.flush()
            os._exit(status)
        status = os.waitstatus_to_exitcode(os.wait()[1])
        output.seek(0)
        print(json.dumps([status, output.read()]), flush=True)
"""


class Scripts:
    def __init__(self, folder: Path) -> None:
        pipe = subprocess.PIPE
        self._server = subprocess.Popen(
            [sys.executable, "-c", _SERVER], stdin=pipe, stdout=pipe, text=True, cwd=folder
        )

    def run(self, script: Path) -> tuple[int, str]:
        """The exit status, and what was printed."""
        print(json.dumps(str(script)), file=self._server.stdin, flush=True)
        status, output = json.loads(self._server.stdout.readline())
        return status, output

    def close(self) -> None:
        self._server.communicate()
