"""The frame that the walk-throughs share: arguments, a folder, and steps that show what they run."""

from __future__ import annotations

import argparse
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

MODELS = Path(__file__).resolve().with_name("models")
PLANTED = Path(__file__).resolve().parents[1] / "tests" / "planted"


class Walk:
    """Reads `[BACKEND] [--python PATH] [--preload FILE] [--option KEY=VALUE] [--out DIR]`.

    Without a BACKEND, `stand_in` runs in its place, with `plants`: names from tests/planted, or files.
    """

    def __init__(self, story: str, *, real: str, stand_in: str, plants: Sequence[str | Path]) -> None:
        parser = argparse.ArgumentParser(description=story)
        parser.add_argument("backend", nargs="?", help=f"such as {real}; without one, the fault is planted")
        for name in ("python", "preload", "option"):
            parser.add_argument(f"--{name}", action="append", default=[], help="passed on to opvet")
        parser.add_argument("--out", type=Path, default=Path("opvet-runs", Path(sys.argv[0]).stem))
        given = vars(parser.parse_args())
        self.folder: Path = given["out"]
        self.folder.mkdir(parents=True, exist_ok=True)
        self.planted = given["backend"] is None
        self.backend: str = given["backend"] or stand_in
        self.python: str = (given["python"] or [sys.executable])[-1]
        self._steps = 0
        print(story.strip(), end="\n\n")
        if self.planted:
            given["preload"] += [self._preload(plant) for plant in plants]
            host = "a stand-in device that computes on the CPU" if stand_in == real else stand_in
            print(f"No backend was named, so this uses a PLANTED fault on {host}.")
            print(f"For the real thing: python {_shown(sys.argv[0])} {real}")
        else:
            print(f"This runs on {self.backend} as it is. Nothing is planted.")
        self.preloads: list[str] = given["preload"]
        self._shared = ["-b", self.backend]
        for name in ("python", "preload", "option"):
            self._shared += [word for value in given[name] for word in (f"--{name}", value)]

    def step(self, title: str) -> None:
        self._steps += 1
        print(f"\n== {self._steps}. {title}\n", flush=True)

    def opvet(self, *words: str | Path, out: str, expect: int = 0) -> Path:
        """Run a command on the backend, and return the run's folder. Any other exit status ends the walk."""
        folder = self.folder / out
        last = words.index("--preload") if "--preload" in words else len(words)  # guards lie on the rest
        command = list(map(_shown, [*words[:last], *self._shared, *words[last:], "--out", folder]))
        print(f"$ opvet {shlex.join(command)}", flush=True)
        status = subprocess.run([sys.executable, "-m", "opvet", *command]).returncode
        if (status, expect) == (0, 1) and not self.planted:
            print(f"\n{self.backend} does not have this fault, so there is nothing to work round.")
            sys.exit(0)
        if status != expect:
            print(f"\nopvet exited with {status}, where this step should give {expect}.", file=sys.stderr)
            sys.exit(status or 1)
        return folder

    def findings(self, run: Path) -> list[dict]:
        """Those of the run's report.json."""
        return json.loads((run / "report.json").read_text(encoding="utf-8"))["findings"]

    def show(self, path: Path) -> None:
        print(f"$ cat {shlex.quote(_shown(path))}\n{path.read_text(encoding='utf-8')}", flush=True)

    def _preload(self, plant: str | Path) -> str:
        if isinstance(plant, Path):
            return _shown(plant)
        path = self.folder / f"planted_{plant}.py"
        path.write_bytes(
            subprocess.run([sys.executable, PLANTED, plant], stdout=subprocess.PIPE, check=True).stdout
        )
        return _shown(path)


def _shown(word: str | Path) -> str:
    """Paths under the working directory are shown from there."""
    return str(word).removeprefix(os.getcwd() + os.sep)
