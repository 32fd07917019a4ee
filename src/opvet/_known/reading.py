"""Read a known-failure file. People edit it, so every mistake is reported with its line."""

from __future__ import annotations

import codecs
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from .._backends.registry import backend_names
from .._diagnose.finding import Stage
from .._dialects import dialect_of, full_name
from .._errors import UsageError, did_you_mean
from .._judge import Symptom, Verdict
from .._program import GRADIENT
from .._program.trigger import Trigger
from . import phrases
from .entry import Entry, any_of, mistake

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
_MOST_BYTES = 1 << 24
_HEADER = re.compile(r"""\s*\[\[\s*["']?known["']?\s*\]\]""")
_MEANT = {"operator": "op", "operators": "op", "when": "trigger", "note": "reason", "name": "id"}

_backend_names = cache(backend_names)  # it searches every installed package


def load(path: Path) -> list[Entry]:
    """The entries of a file. Raises UsageError."""
    return parse(read_text(path)[0], path)


def read_text(path: Path) -> tuple[str, str]:
    """The text, and its encoding. Notepad and PowerShell start a file with a byte-order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(
            f"Cannot read the known failures in {path}: {error.strerror}. "
            "Name a TOML file; --write-known makes one."
        ) from error
    if len(data) > _MOST_BYTES:
        raise UsageError(f"{path} is larger than {_MOST_BYTES >> 20} MiB. Name a known-failure file.")
    marks = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
    encoding = marks.get(data[:2], "utf-8")
    try:
        return data.decode(encoding), encoding
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise mistake(path, line, "this is not UTF-8 text. Save the file as UTF-8") from error


def parse(text: str, path: Path) -> list[Entry]:
    """The entries of a text, each with a name of its own. `path` is for messages."""
    # Files that were joined have a byte-order mark at the start of each part.
    lines = [line.lstrip("\ufeff") for line in re.split(r"\r\n|\r|\n", text)]
    document = _document(lines, path)
    version = document.get("format", FORMAT)
    if type(version) is not int or not 1 <= version <= FORMAT:
        problem = f"this opvet reads format {FORMAT}, not {version!r}. Correct it, or upgrade opvet"
        raise mistake(path, _line_of("format", lines), problem)
    for key in document:
        if key not in ("format", "known"):
            problem = f"there is no key {key!r} here.{_guess(key, ('format', 'known'))}"
            raise mistake(path, _line_of(key, lines), f"{problem} Each entry starts with a line [[known]]")
    tables = document.get("known", [])
    if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise mistake(path, _line_of("known", lines), "each entry starts with a line [[known]]")
    starts = [number for number, line in enumerate(lines) if _HEADER.match(line)]
    if len(starts) == len(tables):
        spans = list(zip(starts, [*starts[1:], len(lines)], strict=False))
    else:  # inline tables
        spans = [(_line_of("known", lines) - 1, len(lines))] * len(tables)
    entries: dict[str, Entry] = {}
    for table, (start, end) in zip(tables, spans, strict=True):
        places = {key: start + _line_of(key, lines[start:end]) for key in table} | {"": start + 1}
        entry = _entry(table, path, places)
        name = unused(entry.name, entries)
        entries[name] = replace(entry, name=name)
    return list(entries.values())


def unused(name: str, taken: Iterable[str]) -> str:
    """The name, with a number added if it is taken."""
    names = set(taken)
    numbered = (f"{name}-{number}" for number in range(2, len(names) + 3))
    return name if name not in names else next(one for one in numbered if one not in names)


def _document(lines: Sequence[str], path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads("\n".join(lines))
    except (ValueError, RecursionError) as error:
        found = re.fullmatch(r"(.*) \(at (?:line (\d+), column \d+|end of document)\)", str(error), re.DOTALL)
        line = int(found[2]) if found and found[2] else len(lines)
        shown = lines[line - 1].strip()[:80]
        hint = 'Put text in straight quotes, and give each key once: op = "Conv"'
        if any(mark.isspace() and not mark.isascii() for mark in lines[line - 1]):
            hint = "It holds a special space, as text copied from a web page does. Type a plain one"
        raise mistake(
            path, line, f"{shown!r} is not valid TOML ({found[1] if found else error}). {hint}"
        ) from error


def _line_of(key: str, lines: Sequence[str]) -> int:
    """TOML parsers keep no positions. A key starts a line or a table's name, or is in an inline table."""
    name = rf"""["']?{re.escape(key)}["']?\s*"""
    for form in (rf"^\s*{name}[=.]", rf"^\s*\[+\s*(known\s*\.\s*)?{name}[.\]]", rf"^[^#]*[{{,]\s*{name}[=.]"):
        pattern = re.compile(form)
        if found := next((number for number, line in enumerate(lines, 1) if pattern.search(line)), 0):
            return found
    return 1


def _entry(table: Mapping[str, Any], path: Path, lines: Mapping[str, int]) -> Entry:
    fields: dict[str, Any] = {}
    for key, value in table.items():
        if key not in _KEYS:
            problem = f"there is no key {key!r}.{_guess(key, _KEYS)} The keys are {', '.join(_KEYS)}"
            raise mistake(path, lines[key], problem)
        name, read = _KEYS[key]
        try:
            fields[name] = read(value)
        except ValueError as error:
            raise mistake(path, lines[key], f"`{key}` {error}") from error
    if "ops" not in fields:
        raise mistake(path, lines[""], 'this entry names no operator. Add a line such as op = "Conv"')
    ops = fields.pop("ops")
    try:
        trigger = _trigger(fields.pop("ways", ()), ops)
    except ValueError as error:
        raise mistake(path, lines["trigger"], f"cannot read the trigger: {error}") from error
    return Entry(fields.pop("name", "") or ops[0], trigger, path, lines, **fields)


def _trigger(texts: Sequence[str], ops: Sequence[str]) -> Trigger:
    ways = [way for text in texts for way in phrases.parse(text, ops)] or [Trigger((tuple(ops),))]
    trigger = any_of(
        replace(
            way,
            ops=tuple(tuple(map(full_name, choice)) for choice in way.ops),
            earlier=tuple(map(full_name, way.earlier)),
        )
        for way in ways
    )
    if strangers := [op for op in trigger.operators if op not in (*ops, GRADIENT)]:
        raise ValueError(f"it names {strangers[0]}, which `op` does not list")
    return trigger


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"takes text in quotes, not {str(value)[:40]}")
    return value.strip()


def _texts(value: object) -> tuple[str, ...]:
    texts = tuple(map(_text, value if isinstance(value, list) else [value]))
    if not (texts and all(texts)):
        raise ValueError("is empty. Fill it in, or leave the key out")
    return texts


def _operators(value: object) -> tuple[str, ...]:
    ops = tuple(full_name(name) for text in _texts(value) for name in text.split(",") if name.strip())
    if len({dialect_of(op) for op in ops}) != 1:
        raise ValueError(
            "takes PyTorch's operators (aten.conv2d) or ONNX's (Conv), but not both in one entry"
        )
    return ops


def _backends(value: object) -> tuple[str, ...]:
    """Only a near miss is refused. Another unknown name may be a plug-in on another machine."""
    known = _backend_names()
    for name in (text.partition(":")[0] for text in _texts(value)):
        if name not in known and (guess := _guess(name, known)):
            raise ValueError(f"names {name!r}, which is no backend.{guess}")
    return _texts(value)


def _table(value: object, example: str) -> dict[str, str]:
    if not isinstance(value, dict):
        raise ValueError(f"takes a table, such as {example}")
    return {key: _text(item) for key, item in value.items()}


def _versions(value: object) -> dict[str, SpecifierSet]:
    example = '{ torch = ">=2.3,<2.5" }'
    ranges = _table(value, example)
    try:
        return {key: SpecifierSet(f"=={t}" if t[:1].isdigit() else t) for key, t in ranges.items()}
    except InvalidSpecifier as error:
        raise ValueError(f"holds no version range ({error}). Write it as {example}") from error


def _one_of(*members: Any) -> Callable[[object], Any]:
    def read(value: object) -> Any:
        by_name = {member.value: member for member in members}
        if (name := _text(value).lower()) not in by_name:
            raise ValueError(f"cannot be {value!r}. Choose from {', '.join(by_name)}")
        return by_name[name]

    return read


def _rate(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 1:
        raise ValueError("is the share of runs that fail: a number above 0, up to 1")
    return float(value)


def _guess(name: str, known: Iterable[str]) -> str:
    name = unicodedata.normalize("NFKC", name)  # full-width letters
    return did_you_mean(_MEANT.get(name.lower(), name.lower()), known, 0.7)


_KEYS: Mapping[str, tuple[str, Callable[[object], Any]]] = {
    "op": ("ops", _operators),
    "trigger": ("ways", _texts),
    "backend": ("backends", _backends),
    "device": ("devices", _texts),
    "versions": ("versions", _versions),
    "environment": ("environment", lambda value: _table(value, '{ device = "*M2*" }')),
    "verdict": ("verdict", _one_of(*(verdict for verdict in Verdict if verdict.faulty))),
    "symptom": ("symptom", _one_of(*Symptom)),
    "stage": ("stage", _one_of(*Stage)),
    "reason": ("reason", _text),
    "id": ("name", _text),
    "rate": ("rate", _rate),
    "case": ("case", _text),
}
