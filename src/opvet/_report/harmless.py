"""The check that every Program passes when it is read from a file, which a stranger may have written."""

from __future__ import annotations

from .._dialects.vocabulary import vocabulary
from .._program import Program


def require_harmless(program: Program) -> None:
    """Raise ValueError unless the Program only computes: it names no file, and calls only operators."""
    for node in program.nodes:
        vocabulary(program.dialect).require_harmless(node)
    for earlier in program.earlier:
        require_harmless(earlier)
