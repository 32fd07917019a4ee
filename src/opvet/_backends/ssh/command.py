"""The `ssh` command line. The login shell there may be a Unix shell, cmd.exe or PowerShell."""

from __future__ import annotations

import os
import re
import shlex

from ..._errors import UsageError

PYTHON = "python3"  # the default of --python
_HOST = re.compile(r"[\w\[][\w.@:%+/\\\[\]-]*")
_PLAIN = re.compile(r"(~/|[\w./])[\w./:+-]*", re.ASCII)
_LEAD = re.compile(r"~/|[A-Za-z]:|[A-Za-z0-9./]|")
_ACTIVE = re.compile(r"""["$`%!\x00-\x1f\u201c-\u201e]|\\$""")  # between double quotes, in some shell
_OPTIONS = (
    "BatchMode=yes",  # each new connection would ask again, and nobody would see the question
    "ControlMaster=no",  # a shared connection is used, but is never ours, since ours may be killed
    # As scp does, leave out what the configuration may set up for a login.
    "RequestTTY=no",
    "RemoteCommand=none",
    "PermitLocalCommand=no",
    "ClearAllForwardings=yes",
    "ForwardAgent=no",
    "ForwardX11=no",
)


def checked_host(host: str) -> str:
    """Raises UsageError for what ssh would read as an option, or a ProxyCommand as a part of its command."""
    if not _HOST.fullmatch(host):
        raise UsageError(
            f"--ssh {host!r} is no host. Give HOST, USER@HOST or ssh://USER@HOST:PORT. "
            "Options of ssh belong in ~/.ssh/config."
        )
    return host


def program_word(path: str) -> str:
    """A program's path as the first word of a command for any login shell. Raises UsageError."""
    if _PLAIN.fullmatch(path):
        return path
    lead = _LEAD.findall(path)[0]
    rest = path.removeprefix(lead)
    if rest and not _ACTIVE.search(rest):
        return f'{lead}"{rest}"'  # PowerShell would take a word that begins with a quote for a string
    if lead in ("/", "~/") and path.isprintable():  # so the machine is not Windows
        return lead + shlex.quote(rest)
    raise UsageError(
        f"--python {path!r} cannot be passed safely to every login shell. Give its full path if that "
        'machine runs Unix, or else a path without any of " $ ` % and !.'
    )


def ssh_command(host: str, python: str) -> list[str]:
    """The command that has `python` on that host run the first line of its standard input."""
    there = f'{program_word(python)} -c "import sys;exec(sys.stdin.buffer.readline())"'
    return ["ssh", *(word for option in _OPTIONS for word in ("-o", option)), "--", host, there]


def repro_command(folder: str, host: str, python: str) -> str:
    """For the user: the commands that copy a finding's folder to the home folder there, and run its repro."""
    try:
        there = f"{program_word(python)} {shlex.quote(f'{os.path.basename(folder)}/repro.py')}"
        checked_host(host)
    except UsageError:  # a merged run's settings may come from a stranger
        return repro_command(folder, "HOST", PYTHON)
    target = f"scp{host.removeprefix('ssh')}" if host.startswith("ssh://") else f"{host}:"
    return f"{shlex.join(['scp', '-r', folder, target])} && {shlex.join(['ssh', host, there])}"
