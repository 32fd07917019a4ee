import os
import tempfile
from pathlib import Path

import pytest

from ssh import SSHD, Machine, wait_until


@pytest.fixture(scope="session")
def _machine(tmp_path_factory):
    if SSHD is None:
        pytest.skip("needs OpenSSH's server")
    machine = Machine(tmp_path_factory.mktemp("ssh"))
    yield machine
    machine.close()


@pytest.fixture
def machine(_machine, monkeypatch):
    """The test works in a folder that the machine cannot see, and must leave nothing behind there."""
    monkeypatch.setenv("PATH", f"{_machine.bin}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(Path(tempfile.mkdtemp(prefix="my work ", dir=_machine.local)))
    _machine.relay.reset()
    yield _machine
    wait_until(lambda: not _machine.leftovers())
