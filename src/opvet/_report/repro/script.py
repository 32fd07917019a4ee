"""The frame of a repro, the same for both dialects: preloads, the call, the comparison, the exit status."""

from __future__ import annotations

import keyword
import math
import os
import re
import sys
import textwrap
from importlib.machinery import PathFinder
from pathlib import Path

from ..._backends.ssh.command import repro_command
from ..._diagnose.finding import Finding, attempts_for
from ..._dialects.literals import DATA_FILE, Attachments
from ..._dialects.repro import Steps
from ..._judge import Symptom
from ..target import Target
from ..text import printable
from .comparison import Comparison
from .elsewhere import with_own_files
from .steps import could_pass_by_luck

_STANDARD_MODULES = ("ctypes", "faulthandler", "importlib.util", "os", "platform", "subprocess", "sys")
_COULD_NOT_RUN = "sys.excepthook = lambda *error: (sys.__excepthook__(*error), sys.exit(2))"
_IN_A_CHILD = """\
if sys.argv[1:] != ["--child"]:  # the fault kills its process, so it gets one of its own
    status = subprocess.run([sys.executable, __file__, "--child"]).returncode
    print("expected: exit status 0", f"got:      exit status {status}", sep="\\n")
    sys.exit(status if status in (0, 2) else 1)"""
_POISON = """\
if platform.libc_ver()[0] == "glibc":  # fill new memory with 0xFF, so that what is never written shows
    ctypes.CDLL(None).mallopt(-6, 0x100)"""


def assemble(
    finding: Finding,
    target: Target,
    steps: Steps,
    actual: str,
    comparison: Comparison,
    attachments: Attachments,
) -> str:
    """The script's text. `actual` is the expression that `comparison` judges."""
    outcome = finding.outcome
    trial = [*steps.setup, *_watched(steps.call, finding, target), f"actual = {actual}"]
    attempts = attempts_for(finding.rate)
    if attempts > 1:
        stop = [f"if {comparison.faulty}:", "    break"] if comparison.faulty else []
        loop = f"for attempt in range({attempts}):  # it failed in {finding.rate:.0%} of runs"
        main = [*comparison.expectation, loop, *_indented([*trial, *comparison.test, *stop]), ""]
    else:
        main = [*trial, "", *comparison.expectation, *comparison.test]
    ending = [
        *comparison.printing,
        *([f"sys.exit(1 if {comparison.faulty} else 0)"] if comparison.faulty else []),
    ]
    start = [_COULD_NOT_RUN, *([_IN_A_CHILD] if outcome.symptom is Symptom.DIED else [])]
    own = [
        line
        for line in target.script["imports"].splitlines()
        if line and line.removeprefix("import ") not in _STANDARD_MODULES
    ]
    settings = [line for line in own if line.startswith("os.environ")]  # read when the runtime loads
    first, *rest = (line for line in own if line not in settings)
    imports = [*settings, *_preloading(target.preloads), "import numpy as np", first, *steps.imports, *rest]
    constants = [f'data = np.load(os.path.join(HERE, "{DATA_FILE}"))'] if attachments.arrays else []
    if attachments.arrays or any("HERE" in line for line in [*steps.definitions, *main]):
        constants.insert(0, "HERE = os.path.dirname(os.path.abspath(__file__))")
    if could_pass_by_luck(finding):
        constants.append(_POISON)
    body = _paragraphs([*start, *imports], constants, steps.definitions, [*main, *ending])
    if target.ssh:
        body = with_own_files(body, finding.program, target, attachments)
    return _paragraphs([_docstring(finding, target), _standard_imports(body)], [body]) + "\n"


def _indented(lines: list[str]) -> list[str]:
    return [textwrap.indent(line, "    ") for line in lines]


def _watched(call: list[str], finding: Finding, target: Target) -> list[str]:
    """The call, such that the script exits 1 if it throws or hangs as it did."""
    outcome, program = finding.outcome, finding.program
    if outcome.symptom is Symptom.HUNG:
        seconds = math.ceil(target.patience * (1 + len(program.nodes) / 20) + program.elements / 1e6)
        alarm = (
            f"faulthandler.dump_traceback_later({seconds}, exit=True)  # shows where it hangs, and exits 1"
        )
        promise = f'print("expected: a result within {seconds} s", flush=True)'
        return [promise, alarm, *call, "faulthandler.cancel_dump_traceback_later()"]
    if outcome.symptom is Symptom.THREW:
        kind = re.match(r"[A-Za-z_][A-Za-z0-9_]*(?=:)", outcome.reason)
        other = f'type(error).__name__ != "{kind[0]}"' if kind else "isinstance(error, NotImplementedError)"
        return [
            *("try:", *_indented(call), "except Exception as error:"),
            *(f"    if {other}:", "        raise"),
            '    print("expected: a result", f"got:      {type(error).__name__}: {error}", sep="\\n")',
            "    sys.exit(1)",
        ]
    return call


def _docstring(finding: Finding, target: Target) -> str:
    what = f"{' + '.join(finding.program.ops[:6])} on {target.name} ({target.releases})"
    title = f"{what}. Trigger: {finding.trigger}" if finding.trigger is not None else what
    safe = textwrap.fill(printable(title), 100, max_lines=2)
    if target.ssh:
        there = printable(repro_command("FOLDER", target.ssh, target.python))
        safe += f"\nIt was found on another machine. To run it there, with FOLDER for this one:\n    {there}"
    safe = safe.replace("\\", "\\\\").replace('"', '\\"')
    return f'"""{safe}\nExits 1 while the fault is there, 0 once it is gone, and 2 if it could not run."""'


def _preloading(preloads: tuple[str, ...]) -> list[str]:
    """The lines that import the run's preloads, by name where that finds the same file."""
    lines: list[str] = []
    for number, preload in enumerate(preloads):
        path = Path(preload)
        name, folder = (path.stem, str(path.parent)) if path.is_absolute() else (preload, os.getcwd())
        if path.is_absolute() or PathFinder.find_spec(name.partition(".")[0], [folder]):
            lines.append(f"sys.path.append({folder!r})")
        if not path.is_absolute():
            plain = not any(map(keyword.iskeyword, name.split(".")))
            lines.append(f"import {name}" if plain else f"__import__({name!r})")
        elif _imports_by_name(path, preloads):
            lines.append(f"import {name}")
        else:
            lines += [
                f'spec = importlib.util.spec_from_file_location("preload_{number}", {preload!r})',
                "sys.modules[spec.name] = importlib.util.module_from_spec(spec)",
                "spec.loader.exec_module(sys.modules[spec.name])",
            ]
    return lines


def _imports_by_name(path: Path, preloads: tuple[str, ...]) -> bool:
    """Whether a plain `import` finds this file, and no other module of its name."""
    name = path.stem
    if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
        return False
    if name in (*sys.stdlib_module_names, "repro"):
        return False
    folders = [*sys.path, *(os.path.dirname(preload) for preload in preloads if os.path.isabs(preload))]
    found = PathFinder.find_spec(name, folders)
    return found is not None and found.origin == str(path)


def _standard_imports(body: str) -> str:
    used = [name for name in _STANDARD_MODULES if re.search(rf"(?<![\w.]){name}\.", body)]
    return f"import {', '.join(used)}"


def _paragraphs(*groups: list[str]) -> str:
    return "\n\n".join("\n".join(lines) for lines in groups if lines)
