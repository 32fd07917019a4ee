"""The links, options, paths and keys that the pages name are there, and the product's are on a page."""

import json
import re
from pathlib import PurePosixPath
from urllib.parse import unquote

import pytest

import opvet
from opvet import _pytest, guard
from opvet._cases.families import FAMILIES
from opvet._cli import _COMMANDS
from opvet._known.reading import _KEYS

from .pages import PAGES, ROOT, anchors, links, spans

OPTION = re.compile(r"(?<![\w-])--[a-z][\w-]*")
MEASUREMENTS = ("docs/benchmarks.md", "docs/hunt.md")  # they quote their scripts' options
OTHERS = {
    *(f"--opvet-{name}" for name in (*_pytest._OPTIONS, *_pytest._REPEATABLE, "strict")),
    *("--model_path", "--output_file"),  # ExecuTorch's runner
    *("--rms-tol", "--per-instruction", "--reduce", "--bisect"),  # migraphx-driver
    *("--cpu-time", "--device"),  # benchmarks/watch_overhead.py
}


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_resolve(page):
    for link in (link for link in links(page) if "://" not in link):
        name, _, anchor = unquote(link).partition("#")
        target = ((ROOT / page).parent / (name or PurePosixPath(page).name)).resolve()
        assert target.exists(), link
        assert not anchor or anchor in anchors(target.relative_to(ROOT.resolve()).as_posix()), link


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - {"README.md"} <= {link.partition("#")[0] for link in links("README.md")}


@pytest.mark.parametrize("page", PAGES)
def test_paths_in_the_project_exist(page):
    ours = re.compile(r"(?:python )?((?:src|tests|benchmarks|scripts|examples|\.ci|guard|_[a-z]+)/[\w./-]*)")
    for path in (found[1] for span in spans(page) if (found := ours.match(span))):
        assert (ROOT / path).exists() or (ROOT / "src" / "opvet" / path).exists(), path


def test_the_options_in_the_text_are_those_of_the_commands(command):
    options = {name: set(OPTION.findall(command(name, "--help")[1])) for name in _COMMANDS}
    ours, named = set().union(*options.values()), set()
    for page in PAGES:
        for span in spans(page):
            named |= (given := set(OPTION.findall(span)))
            if given and re.match("opvet [a-z]", span):
                assert given <= options[span.split()[1]], f"{page}: {span}"
            elif span.startswith("--") and page not in MEASUREMENTS:
                assert span.split()[0].partition("=")[0] in ours | OTHERS, f"{page}: {span}"
    assert ours <= named


def named_in(page):
    return {word for span in spans(f"docs/{page}.md") for word in re.findall(r"[\w^-]+", span)}


def test_each_public_name_and_key_is_on_its_page():
    assert set(opvet.__all__) - {"__version__"} <= named_in("cli")
    assert {*guard.remedies.__all__, *guard.Guard.__dataclass_fields__} <= named_in("guards")
    assert set(_KEYS) <= named_in("ci")
    assert {family.name for family in FAMILIES} <= named_in("sweep")
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("src/**/*.py"))
    assert set(re.findall(r"\bOPVET_[A-Z_]+", source)) <= named_in("cli")


def test_each_field_of_a_report_is_described(files):
    report = json.loads((files / "run" / "report.json").read_text(encoding="utf-8"))
    assert {*report, *report["backend"], *report["findings"][0]} <= named_in("formats")
