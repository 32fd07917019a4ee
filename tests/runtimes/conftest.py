"""These tests need runtimes that scripts/runtimes installs. It names their interpreter in OPVET_RUNTIMES."""

import os

import pytest
from runtimes.compilers import PLANTED, checker


@pytest.fixture(scope="session")
def python():
    """The interpreter for a backend's `--python`. If that lacks the runtime, the test fails."""
    if not (found := os.environ.get("OPVET_RUNTIMES")):
        pytest.skip("scripts/runtimes installs TVM, IREE, LiteRT and MNN, and runs these tests")
    return found


@pytest.fixture(scope="module")
def backend(request):
    """The one that the test's file is named after."""
    return request.path.stem.removeprefix("test_")


@pytest.fixture(scope="module")
def stock(backend, python):
    with checker(backend, python) as each:
        yield each


@pytest.fixture(scope="module")
def faulty(backend, python):
    with checker(backend, python, PLANTED / f"{backend}_faults.py") as each:
        yield each
