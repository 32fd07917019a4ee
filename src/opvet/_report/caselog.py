"""`cases.jsonl.gz`: the cases that a run judged, so that `diff` can tell what was run inside a trigger.

It holds no values of a user's. A tensor whose values are left out is marked `private`, and the seed of its
recipe is a checksum of them, by which two runs know the same case.
"""

from __future__ import annotations

import contextlib
import gzip
import json
import os
import threading
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from weakref import WeakKeyDictionary

from .._judge import Outcome, Symptom, Verdict
from .._program import Program, Recipe, Tensor, roles, store
from .atomic import replace_file
from .harmless import require_harmless

CASES_FILE = "cases.jsonl.gz"
_MARK = b'["opvet cases", 1]\n'
_MOST_NODES = 32
_LITERAL_ELEMENTS = 64
_SAMPLED = 256
_CHUNK = 1000  # lines
_MOST_PACKED = 1 << 25  # bytes; later cases are left out, and then prove nothing
_MOST_UNPACKED = 1 << 31
_LONGEST_LINE = 1 << 18


@dataclass(frozen=True)
class Logged:
    """One case, as it was read from the log."""

    outcome: Outcome  # only its verdict and symptom
    ops: tuple[str, ...]
    text: str  # equal for the same case

    @cached_property
    def program(self) -> Program:
        """Call it inside `store.reading`."""
        program = store.from_text(self.text)
        require_harmless(program)
        return program


class CaseLog:
    """Collects a run's judged cases, and writes them. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._lines: list[bytes] = []
        self._unsaved = bytearray()
        self._packed = 0  # bytes, saved or not
        self._saved = False
        self.texts: WeakKeyDictionary[Program, str] = WeakKeyDictionary()  # `text_of`, from other processes

    def add(self, program: Program, outcome: Outcome) -> None:
        text = self.texts.pop(program, "")
        if outcome.verdict.judged and len(program.nodes) <= _MOST_NODES and self._packed < _MOST_PACKED:
            head = json.dumps([outcome.verdict.value, outcome.symptom and outcome.symptom.value, program.ops])
            self._add(f"{head[:-1]}, {text or text_of(program)}]\n".encode())

    def take_over(self, run: Path) -> None:
        """Add the cases of an earlier run, if it has any."""
        for line in _lines(run):
            self._add(line)

    def save(self, folder: Path) -> None:
        """The first call replaces an earlier run's file, and later ones add to it. Someone else's stays.

        Cases that cannot be written are left out: they then prove nothing.
        """
        path = folder / CASES_FILE
        with self._lock, contextlib.suppress(OSError):
            self._pack()
            if self._saved:
                unsaved, self._unsaved = self._unsaved, bytearray()
                with path.open("ab") as file:
                    file.write(unsaved)
            elif is_ours(path) or not os.path.lexists(path):
                path.unlink(missing_ok=True)
                replace_file(path, gzip.compress(_MARK, mtime=0) + self._unsaved)
                self._saved, self._unsaved = True, bytearray()

    def _add(self, line: bytes) -> None:
        with self._lock:
            if len(line) < _LONGEST_LINE and self._packed < _MOST_PACKED:
                self._lines.append(line)
            if len(self._lines) >= _CHUNK:
                self._pack()

    def _pack(self) -> None:
        if self._lines:
            member = gzip.compress(b"".join(self._lines), 1, mtime=0)
            self._unsaved += member
            self._packed += len(member)
            self._lines.clear()


def text_of(program: Program) -> str:
    """A case as the log holds it. The same case gives the same text in every run."""
    return store.to_text(_without_values(_without_spellings(program)), recipes_alone=True)


def is_ours(path: Path) -> bool:
    """Whether opvet wrote this file, and so may replace it."""
    try:
        if path.is_symlink() or not path.is_file():
            return False
        with gzip.open(path) as file:
            return file.read(len(_MARK)) == _MARK
    except (OSError, EOFError, zlib.error):
        return False


def logged(run: Path, ops: Collection[str]) -> Iterator[Logged]:
    """A run's cases that call any of these operators. Call it inside `store.reading`."""
    for line in _lines(run):
        head, _, text = line.decode().partition("], ")
        verdict, symptom, called = json.loads(head + "]]")
        if any(op in ops for op in called):
            yield Logged(
                Outcome(Verdict(verdict), "", symptom and Symptom(symptom)), tuple(called), text[:-2]
            )


def _lines(run: Path) -> Iterator[bytes]:
    """Up to where a kill or a full disk tore the file."""
    if is_ours(run / CASES_FILE):
        with gzip.open(run / CASES_FILE) as file, contextlib.suppress(OSError, EOFError, zlib.error):
            file.readline()
            while (line := file.readline(_LONGEST_LINE)).endswith(b"\n") and file.tell() < _MOST_UNPACKED:
                yield line


def _without_spellings(program: Program) -> Program:
    """A call is the same case through whichever Python function the model makes it."""
    if not any(node.via for each in (program, *program.earlier) for node in each.nodes):
        return program
    nodes = tuple(replace(node, via="") for node in program.nodes)
    return replace(program, nodes=nodes, earlier=tuple(map(_without_spellings, program.earlier)))


def _without_values(program: Program) -> Program:
    literal = {name: tensor for name, tensor in program.inputs.items() if not isinstance(tensor.data, Recipe)}
    if not (literal or program.earlier):
        return program
    settings = roles.setting_inputs(program)
    hidden = {
        name: replace(tensor, data=Recipe(seed=_checksum(tensor)), private=True)
        for name, tensor in literal.items()
        if name not in settings and (tensor.private or tensor.size > _LITERAL_ELEMENTS)
    }
    kept = {name: replace(program.inputs[name], private=False) for name in settings}
    earlier = tuple(map(_without_values, program.earlier))
    return replace(program, inputs={**program.inputs, **kept, **hidden}, earlier=earlier)


def _checksum(tensor: Tensor) -> int:
    """Of too few bits to give a value away."""
    values = tensor.tile.values
    sample = values.flat[:: max(values.size // _SAMPLED, 1)]
    return zlib.crc32(store.portable(sample).tobytes()) & 0xFFFF
