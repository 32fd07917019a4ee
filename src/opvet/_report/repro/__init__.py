"""`repro.py`: a finding as a script that needs only the runtime and NumPy.

No text of a Program's reaches the script as code: values get new names, and the rest is written as literals.
"""

from __future__ import annotations

from ..._diagnose.finding import Finding
from ..._dialects.literals import Attachments
from ..._program.giant import is_giant
from ..target import Target
from .script import assemble
from .steps import could_pass_by_luck, script_names, steps_of
from .symptoms import reading

REPRO_FILE = "repro.py"


def repro_files(finding: Finding, target: Target) -> dict[str, bytes]:
    """The script and the files that it reads, by name."""
    attachments = Attachments()
    if is_giant(finding.program):
        from .giant import giant_steps  # imports PyTorch

        steps, actual, comparison = giant_steps(finding, target, attachments)
    else:
        steps = steps_of(finding, target, attachments, poison=could_pass_by_luck(finding))
        actual, comparison = reading(finding, steps, script_names(finding.program), attachments)
    script = assemble(finding, target, steps, actual, comparison, attachments)
    return {REPRO_FILE: script.encode(), **attachments.contents()}
