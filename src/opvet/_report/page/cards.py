"""What the page says of each finding."""

from __future__ import annotations

import base64
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..._diagnose.finding import Finding
from ..issue import headline, telling_facts
from ..record import FindingRecord, Report
from ..stored import listed_files
from ..text import flags
from .picture import Picture, pictures_of

_MOST_BYTES = 1 << 17  # of one file that the page carries


@dataclass(frozen=True)
class Advice:
    words: str
    command: str = ""


@dataclass(frozen=True)
class Card:
    anchor: str
    record: FindingRecord
    headline: str
    facts: Mapping[str, str]
    pictures: Mapping[str, Picture]
    remedies: Sequence[Advice]
    repro: str  # empty if there is none, or it is too long
    beside: Mapping[str, str]  # the files that it needs, in Base64; "" for one that is too large


def cards(folder: Path, report: Report, findings: Sequence[Finding]) -> list[Card]:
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
                telling_facts(record),
                pictures_of(by_id[record.id]) if record.id in by_id else {},
                _remedies(record, report),
                _contents(folder / record.repro).decode(errors="replace"),
                {name: base64.b64encode(_contents(own / name)).decode() for name in needed},
            )
        )
    return made


def _is_needed(name: str) -> bool:
    return name == "data.npz" or name.endswith((".onnx", ".mxr"))


def _contents(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() and path.stat().st_size <= _MOST_BYTES else b""


def _remedies(record: FindingRecord, report: Report) -> list[Advice]:
    """Those that this run proved; otherwise the commands that look for one."""
    details = report.details
    proved = [
        Advice(f"A guard on `{guard['op']}`: {guard['remedy']}. It passed {guard['cases']:,} cases.")
        for guard in details.get("guards", ())
        if guard["finding"] == record.id
    ] + [
        Advice(f"Rewritten in the repaired model: {rewrite['remedy']}. It passed {rewrite['cases']:,} cases.")
        for rewrite in details.get("repair", {}).get("rewrites", ())
        if rewrite["finding"] == record.id
    ]
    switch = [Advice("Set this option of the runtime:", flags(record.switch))] if record.switch else []
    if proved or report.command in ("guard", "repair"):
        return [*proved, *switch] or [Advice("None was found.")]
    return [*switch, *_searches(record, report)]


def _searches(record: FindingRecord, report: Report) -> list[Advice]:
    found = []
    if report.backend.partition(":")[0] == "torch":
        command = f"opvet guard {shlex.quote(os.fspath(report.folder))} -o guards.py"
        found.append(Advice("Find and prove a guard, then `import guards`:", command))
    model = report.details.get("model", {}).get("path") or ""
    suffix = (
        ".pt2" if record.ops and all(op.startswith(("aten.", "autograd.")) for op in record.ops) else ".onnx"
    )
    if model.lower().endswith(suffix) or not found:
        name = shlex.quote(model) if model.lower().endswith(suffix) else f"MODEL{suffix}"
        command = f"opvet repair {name} -o fixed{suffix} -b {shlex.quote(report.backend)}"
        command = f"{command} {flags(report.options, report.preloads)}".rstrip()
        found.append(Advice("Rewrite the nodes that meet it:", command))
    return found
