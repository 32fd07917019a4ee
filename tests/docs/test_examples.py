"""Each page's commands and code, in order, as its reader would type them."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from opvet._cli import backends, options
from opvet._known import reading

from .pages import PAGES, examples
from .plan import PLAN, Run, Save, Skip, fate, key_of

PYTEST = ("-m", "pytest", "-p", "opvet._pytest", "-p", "xdist.plugin")


def words_of(line):
    """Without what only a shell would understand, and with the reader's blanks filled in."""
    blanks = {
        r"\$\{\{.*?\}\}": "1",
        r"\$GITHUB_STEP_SUMMARY": "summary.md",
        r" \|\| .*": "",
        r"\bID\b": os.listdir("findings")[0],
    }
    for pattern, text in blanks.items():
        line = re.sub(pattern, text, line)
    return [sys.executable if word.endswith("/bin/python") else word for word in shlex.split(line, True)]


def run_line(line, more, command):
    program, *words = *words_of(line), *more
    if program == "opvet":
        status, *said = command(*words)
        return status, "".join(said)
    starts = {"python": (), "pytest": PYTEST}
    assert program in starts, f"plan.py should say why this does not run: {line}"
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    done = subprocess.run(
        [sys.executable, *starts[program], *words], capture_output=True, text=True, env=environment
    )
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(isinstance(fate(page, one), Run) for one in examples(page))]
)
def test_the_examples_of_a_page_run_in_order(page, files, command):
    for example in examples(page):
        planned = fate(page, example)
        if isinstance(planned, Save):
            Path(planned.name).write_text(example.text)
        elif isinstance(planned, Skip):
            continue
        elif example.language == "sh":
            status, said = run_line(example.text, planned.more, command)
            assert status == planned.status, f"{example.text}\n{said}"
        elif example.language == "toml":
            assert reading.parse(example.text, Path(page))
        else:
            assert example.language == "python", f"plan.py should say why this does not run: {example.text}"
            exec(compile(example.text, page, "exec"), {"train": lambda: runpy.run_path("train.py")})


def test_what_does_not_run_is_parsed(files, command, monkeypatch):
    def stop(*_):
        raise typer.Exit(99)

    monkeypatch.setattr(options.Shared, "run_with_terminal", stop)  # the arguments are read by now
    monkeypatch.setattr(backends, "_check", stop)
    monkeypatch.setattr("opvet._commands.backends.listing.survey", stop)
    for page in PAGES:
        for example in (one for one in examples(page) if isinstance(fate(page, one), Skip)):
            if example.language == "python":
                compile(example.text, page, "exec")
            elif example.text.startswith("opvet ") and "myruntime" not in example.text:
                status, *said = command(*words_of(example.text)[1:])
                assert status == 99, f"{page}: {example.text}\n{said}"


def test_the_plan_lists_only_what_the_pages_hold():
    for page, listed in PLAN.items():
        assert set(listed) == {key_of(page, example) for example in examples(page)} - {None}, page
