"""The errors that cross package boundaries."""


class UsageError(Exception):
    """Bad usage, bad input or a missing backend. The message names the cause and the cure."""


class InvalidProgram(Exception):
    """The reference refuses a Program: no backend is obliged to run it."""


class Unclaimed(Exception):
    """A Program may be valid, but the reference has no answer that it stands behind."""


def first_line(error: BaseException, limit: int = 300) -> str:
    """A foreign exception as one line of a message."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return (lines[0] if lines else type(error).__name__)[:limit]
