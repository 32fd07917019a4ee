"""The errors that cross package boundaries, and the parts of their messages."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """Bad usage, bad input or a missing backend. The message names the cause and the cure."""


class NoCases(UsageError):
    """What a sweep was narrowed to leaves nothing to check on this backend."""


class Unreachable(UsageError):
    """The host of --ssh never answered, or its interpreter did not run."""


class InvalidProgram(Exception):
    """The reference refuses a Program: no backend is obliged to run it."""


class NoReference(Exception):
    """A Program may be valid, but the reference has no answer that it stands behind."""


class OutOfTime(Exception):
    """The command's budget ran out before this case was judged."""


class Lost(OutOfTime):
    """The backend no longer answers, as when a phone is unplugged. Checking ends as if the time had."""


class HostLost(Lost):
    """The host of --ssh answered at first, and then stayed away. That says nothing about the backend."""


def first_line(error: BaseException, limit: int = 300) -> str:
    """A foreign exception as one line of a message."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return (lines[0] if lines else type(error).__name__)[:limit]


def did_you_mean(word: str, choices: Iterable[str], likeness: float = 0.6) -> str:
    """A further sentence for a message, with its leading space. Empty if no choice is like the word."""
    nearest = difflib.get_close_matches(word, list(choices), 1, likeness)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
