"""These tests need runtimes that scripts/runtimes installs. It names their interpreter in OPVET_RUNTIMES."""

import os

import pytest


@pytest.fixture(scope="session")
def runtime_python():
    """Gives the interpreter for a backend's `--python`. If that lacks the runtime, the test fails."""
    if not (python := os.environ.get("OPVET_RUNTIMES")):
        pytest.skip("scripts/runtimes installs TVM, IREE, LiteRT and MNN, and runs these tests")
    return lambda backend: python
