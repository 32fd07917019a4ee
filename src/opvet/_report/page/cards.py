"""What the page says of each finding."""

from __future__ import annotations

import base64
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..._finding import Finding
from ..issue import facts, headline
from ..record import FindingRecord, Report
from ..stored import listed_files
from .picture import Picture, pictures_of

_MOST_BYTES = 1 << 17  # of one file that the page carries


@dataclass(frozen=True)
class Remedy:
    words: str
    command: str = ""


@dataclass(frozen=True)
class Card:
    anchor: str
    record: FindingRecord
    headline: str
    facts: Mapping[str, str]
    pictures: Mapping[str, Picture]
    remedies: Sequence[Remedy]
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
                {
                    label: text
                    for label, text in facts(record).items()
                    if not text.endswith("float32 already")
                },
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


def _remedies(record: FindingRecord, report: Report) -> list[Remedy]:
    """Those that this run proved; otherwise the commands that look for one."""
    details = report.details
    proved = [
        Remedy(f"A guard on `{guard['op']}`: {guard['remedy']}. It passed {guard['cases']:,} cases.")
        for guard in details.get("guards", ())
        if guard["finding"] == record.id
    ] + [
        Remedy(f"Rewritten in the repaired model: {rewrite['remedy']}. It passed {rewrite['cases']:,} cases.")
        for rewrite in details.get("repair", {}).get("rewrites", ())
        if rewrite["finding"] == record.id
    ]
    switch = [Remedy("Set this option of the runtime:", _flags("--option", record.switch))] * bool(
        record.switch
    )
    if proved or report.command in ("guard", "repair"):
        return [*proved, *switch] or [Remedy("None was found.")]
    return [*switch, *_searches(record, report)]


def _searches(record: FindingRecord, report: Report) -> list[Remedy]:
    found = []
    if report.backend.partition(":")[0] == "torch":
        command = f"opvet guard {shlex.quote(os.fspath(report.folder))} -o guards.py"
        found.append(Remedy("Find and prove a guard, then `import guards`:", command))
    model = report.details.get("model", {}).get("path") or ""
    suffix = (
        ".pt2" if record.ops and all(op.startswith(("aten.", "autograd.")) for op in record.ops) else ".onnx"
    )
    if model.lower().endswith(suffix) or not found:
        name = shlex.quote(model) if model.lower().endswith(suffix) else f"MODEL{suffix}"
        words = [f"opvet repair {name} -o fixed{suffix} -b {shlex.quote(report.backend)}"]
        words += [
            _flags("--option", report.options),
            *(f"--preload {shlex.quote(p)}" for p in report.preloads),
        ]
        found.append(Remedy("Rewrite the nodes that meet it:", " ".join(filter(None, words))))
    return found


def _flags(flag: str, options: Mapping[str, str]) -> str:
    return " ".join(f"{flag} {shlex.quote(f'{key}={value}')}" for key, value in options.items())
