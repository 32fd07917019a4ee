import pytest

import opvet
from fleet import SWEEP


@pytest.fixture(scope="session")
def whole(tmp_path_factory):
    """The folder of the sweep, done by one process."""
    return opvet.sweep(**SWEEP, out=tmp_path_factory.mktemp("whole")).folder
