"""Phrases that all outputs share, and other people's text made safe for where we write it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence

_FIRST_WORD, _LAST_WORD = r"^\S{0,24} ", r" \S{0,24}$"  # a longer one is cut, so that little is lost


def printable(text: str) -> str:
    """One line, with control characters and escape codes spelt out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def markdown(text: str) -> str:
    """Prose that renders as it is written: no tags, links, emphasis or mentions. A `name` stays code."""
    parts = re.split(r"((?<![`\\])`[A-Za-z0-9_.]+`(?!`))", text)
    return "".join(part if place % 2 else _escaped(part) for place, part in enumerate(parts))


def _escaped(text: str) -> str:
    escaped = re.sub(
        r"[\\`*|#~$@]|(?<=\])[(\[:]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])", r"\\\g<0>", printable(text)
    )
    return re.sub(r"<(?![ =])", "&lt;", escaped.replace("&", "&amp;"))


def code_span(text: str) -> str:
    """Markdown for code within a line, which no text can break out of."""
    text = printable(text)
    ticks = _ticks(text, 1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def code_block(text: str, language: str = "") -> str:
    """Markdown for a block of code, which no text can break out of."""
    fence = _ticks(text, 3)
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def counted(number: int, noun: str) -> str:
    """Such as "1 case" or "1,200 cases"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_few(names: Sequence[str], most: int) -> str:
    """Such as "a, b and 3 more"."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def abridged(message: str, width: int = 160) -> str:
    """Both ends of a long message, since some runtimes start with the cause and others end with it."""
    if len(message) <= width:
        return message
    start, end = message[: width // 2 + 1], message[-width // 2 - 1 :]
    return f"{re.sub(_LAST_WORD, '', start)} ... {re.sub(_FIRST_WORD, '', end)}"


def without_details(message: str) -> str:
    """A message without its numbers and quoted names, so that those of one kind are equal."""
    return re.sub(r"'[^'\s]*'|\[[-\d, ]*\]|(?<![A-Za-z\d])-?\d[\d.,]*", "#", message)


def releases(versions: Mapping[str, str]) -> str:
    """Such as "torch 2.11.0, triton 3.6.0"."""
    return ", ".join(f"{package} {version}" for package, version in versions.items())


def flags(options: Mapping[str, str], preloads: Iterable[str] = ()) -> str:
    """A backend's options and preloads, as they are typed in a shell."""
    words = [word for key, value in options.items() for word in ("--option", f"{key}={value}")]
    return shlex.join([*words, *(word for preload in preloads for word in ("--preload", preload))])


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
