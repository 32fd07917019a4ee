"""`report.html`: a run as one file that needs no network."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ..._finding import Finding
from ..record import Report

PAGE_FILE = "report.html"


def write_page(folder: Path, report: Report, findings: Sequence[Finding] = ()) -> None:
    """Raises OSError. `findings` supply the pictures."""
