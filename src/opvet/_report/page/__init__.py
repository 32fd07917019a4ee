"""`report.html`: a run as one file that needs no network."""

from __future__ import annotations

import base64
import hashlib
import os
import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined, Template
from markupsafe import Markup, escape

from ..._diagnose.finding import Finding
from ..._version import __version__
from ..advice import next_steps
from ..atomic import replace_file
from ..conclusion import answer, conclusion
from ..description import PRIVATE
from ..overview import overview, standing
from ..record import Report
from ..text import counted, printable
from ..writable import starts_with
from . import sections
from .cards import cards

PAGE_FILE = "report.html"
_MARK = b"<!doctype html>\n<!-- Written by opvet"


def write_page(folder: Path, report: Report, findings: Sequence[Finding] = ()) -> None:
    """Write the page, unless someone else's file has its name. `findings` supply the pictures."""
    path = folder / PAGE_FILE
    if is_page(path) or not os.path.lexists(path):
        replace_file(path, _page(folder, report, findings).encode())


def is_page(path: Path) -> bool:
    """Whether opvet wrote it."""
    return not path.is_symlink() and path.is_file() and starts_with(path, _MARK)


def _page(folder: Path, report: Report, findings: Sequence[Finding]) -> str:
    found, model = cards(folder, report, findings), report.details.get("model", {})
    return _template().render(
        report=report,
        cards=found,
        model=model.get("path"),
        profile=sections.profile(model, found),
        ranking=sections.ranking(model),
        coverage=sections.coverage(report.details.get("coverage", {}), found),
        conclusion=conclusion(report),
        answer=answer(report),
        overview=overview(report),
        steps=next_steps(report),
    )


@cache
def _template() -> Template:
    """All that it writes is escaped, and the page's policy lets no script run but its own."""
    environment = Environment(
        autoescape=True, finalize=_as_text, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        prose=_prose, lines=_lines, counted=counted, standing=standing, commas="{:,}".format
    )
    script = _asset("page.js")
    constants = {
        "style": Markup(_asset("page.css")),
        "script": Markup(script),
        "script_digest": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "version": __version__,
        "PRIVATE": PRIVATE,
    }
    return environment.from_string(_asset("page.html"), constants)


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _as_text(value: Any) -> Any:
    """Line breaks, and the codes that turn text round, are spelt out."""
    return value if isinstance(value, Markup) else printable(str(value))


def _lines(text: str) -> Markup:
    return Markup("\n").join(map(printable, text.split("\n")))


def _prose(text: str) -> Markup:
    """A `name` becomes code."""
    parts = map(escape, re.split(r"`([\w. ]+)`", printable(text)))
    return Markup().join(
        Markup("<code>{}</code>").format(part) if odd % 2 else part for odd, part in enumerate(parts)
    )
