import signal
import sys

import pytest

from opvet import _custom
from opvet._cli import main
from opvet._tuning import tune_process

# The first command would, and then tests would differ by whether they ran before it or after.
tune_process()
# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def private_state(tmp_path_factory):
    """Keep the key that seals run folders out of the home folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    """Opening a model puts its folder on the path, where a file could hide a package from a later test."""
    monkeypatch.setattr(sys, "path", sys.path[:])


@pytest.fixture(autouse=True)
def own_operators(monkeypatch):
    """What a test registers lasts as long as the process, and later reports would name its files."""
    for name in ("TORCH", "ONNX", "FILES"):
        monkeypatch.setattr(_custom, name, getattr(_custom, name).copy())


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs opvet in this process, and gives its exit status, output and error output."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["opvet", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return run
