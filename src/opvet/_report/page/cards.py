"""What the page says of each finding."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..._diagnose.finding import Finding
from ..advice import Advice, remedies
from ..description import facts, headline
from ..record import FindingRecord, Report
from ..stored import listed_files
from .picture import Picture, pictures_of

_MOST_BYTES = 1 << 17  # of one file that the page carries


@dataclass(frozen=True)
class Card:
    """One finding on the page."""

    anchor: str
    record: FindingRecord
    headline: str
    facts: Mapping[str, Sequence[str]]
    pictures: Mapping[str, Picture]
    remedies: Sequence[Advice]
    repro: str  # empty if there is none, or it is too long
    beside: Mapping[str, str]  # the files that it needs, in Base64; "" for one that is too large


def cards(folder: Path, report: Report, findings: Sequence[Finding]) -> list[Card]:
    """A card for each finding of the report. `findings` supply the pictures."""
    by_id = {finding.id: finding for finding in findings}
    made = []
    for number, record in enumerate(report.findings, 1):
        own = folder / record.folder
        needed = [name for name in listed_files(own) if _is_needed(name)] if record.repro else []
        made.append(
            Card(
                f"finding-{number}",
                record,
                headline(record),
                facts(record),
                pictures_of(by_id[record.id]) if record.id in by_id else {},
                remedies(record, report),
                _contents(folder / record.repro).decode(errors="replace"),
                {name: base64.b64encode(_contents(own / name)).decode() for name in needed},
            )
        )
    return made


def _is_needed(name: str) -> bool:
    return name == "data.npz" or name.endswith((".onnx", ".mxr", ".zip"))


def _contents(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() and path.stat().st_size <= _MOST_BYTES else b""
