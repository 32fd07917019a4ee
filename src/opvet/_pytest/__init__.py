"""The pytest plug-in. Until a test carries one of its marks, it imports nothing more and starts nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .cases import OpvetCase

SWEEP, REPLAY = "opvet_sweep", "opvet_replay"
FIXTURE = "opvet_case"
UNCHECKED = pytest.StashKey[bool]()  # a test has the fixture, and has yet to call its `check`

_OPTIONS = {
    "backend": ("NAME[:DEVICE]", "The backend to check, such as torch:cuda."),
    "python": ("PATH", "Run the backend in this interpreter."),
    "ssh": ("HOST", "Run the backend on that machine. --opvet-python is then a path there."),
    "known": ("FILE", "Known failures, which become strict xfails."),
    "out": ("DIR", "Keep each test's run in a folder under this one."),
}
_REPEATABLE = {
    "preload": ("FILE_OR_MODULE", "Import this in the backend's process. Repeatable."),
    "option": ("KEY=VALUE", "A setting of the runtime's own. Repeatable."),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opvet", "opvet: these override the keywords of its marks")
    for name, (metavar, text) in _OPTIONS.items():
        group.addoption(f"--opvet-{name}", metavar=metavar, help=text)
    for name, (metavar, text) in _REPEATABLE.items():
        group.addoption(f"--opvet-{name}", metavar=metavar, help=text, action="append", default=[])
    group.addoption("--opvet-strict", action="store_true", help="Let `imprecise` fail a test too.")


def pytest_configure(config: pytest.Config) -> None:
    for line in (
        f"{SWEEP}(ops, ...): one {FIXTURE} for each family or operator, and for each known failure of these",
        f"{REPLAY}(folder, ...): one {FIXTURE} for each finding that is saved in the folder",
    ):
        config.addinivalue_line("markers", line)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marks = [mark for mark in metafunc.definition.iter_markers() if mark.name in (SWEEP, REPLAY)]
    if marks:
        from .collection import parametrise

        parametrise(metafunc, marks)


@pytest.fixture
def opvet_case(request: pytest.FixtureRequest) -> OpvetCase:
    """What an `opvet_sweep` or `opvet_replay` mark gives a test. Call its `check()`."""
    if not hasattr(request, "param"):
        pytest.fail(f"{FIXTURE} needs the mark {SWEEP} or {REPLAY} on its test.", pytrace=False)
    from .cases import OpvetCase

    request.node.stash[UNCHECKED] = True
    return OpvetCase(request.param, request)


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Runs after the test's body. One that forgot to check would otherwise pass."""
    if item.stash.get(UNCHECKED, False):
        pytest.fail(f"This test checked nothing: call {FIXTURE}.check().", pytrace=False)
