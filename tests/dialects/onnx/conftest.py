import pytest

from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker


@pytest.fixture(scope="package")
def runtime():
    with Checker(Worker(BackendSpec("onnxruntime"))) as checker:
        yield checker
