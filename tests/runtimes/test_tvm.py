"""The backend `tvm`, on the real runtime."""

import pytest


@pytest.fixture
def python(runtime_python):
    return runtime_python("tvm")


def test_the_adapter_passes_its_check(command, python):
    status, output, _ = command("backends", "--check", "tvm", "--python", python)
    assert status == 0 and "warning" not in output, output
