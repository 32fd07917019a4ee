"""`repro.py`: a finding as a script that needs only the runtime and NumPy.

No text of a Program's reaches the script as code: values get new names, and the rest is written as literals.
"""

from __future__ import annotations

from importlib import import_module

from ..._diagnose.finding import Finding
from ..._program.giant import is_giant
from ..target import Target
from .script import assemble
from .values import Attachments

REPRO_FILE = "repro.py"


def repro_files(finding: Finding, target: Target) -> dict[str, bytes]:
    """The script and the files that it reads, by name."""
    attachments = Attachments()
    writer = import_module(f"{__name__}.{'giant' if is_giant(finding.program) else finding.program.dialect}")
    script = assemble(finding, target, writer.steps(finding, target, attachments), attachments)
    return {REPRO_FILE: script.encode(), **attachments.contents()}
