import pytest


@pytest.fixture(scope="session", autouse=True)
def private_state(tmp_path_factory):
    """Keep the key that seals run folders out of the home folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield
