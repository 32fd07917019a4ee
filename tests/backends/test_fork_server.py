"""After its first process, PyTorch's worker is a fork. It must be as good as a new process."""

import contextlib
import os
import sys
import threading

import pytest

from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._backends.forked import ForkServer
from opvet._commands.backends.conformance.samples import difference
from opvet._judge import Symptom, Verdict

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the fork server")

# It logs each start. Its `sub` does what the file `order` says, and is wrong from the second call on.
LOGS = """
import os, pathlib, sys
{before}
import torch

here = pathlib.Path(__file__).parent
with open(here / "starts", "a") as log:
    print(os.getppid(), torch.rand(()).item(), torch.get_num_threads(), file=log)
calls = []

def sub(left, right, alpha=1):
    exec((here / "order").read_text())
    calls.append(left)
    return torch.add(left, right, alpha=-alpha) * len(calls)

library = torch.library.Library("aten", "IMPL")
library.impl("sub.Tensor", sub, "CPU")
"""


def started(folder, before=""):
    (folder / "order").write_text("")
    (folder / "logs.py").write_text(LOGS.format(before=before))
    return Checker(Worker(BackendSpec.parse("torch:cpu", preloads=[folder / "logs.py"])))


def starts(folder):
    """The parent, a random number and the number of threads of each process."""
    return zip(*(line.split() for line in (folder / "starts").read_text().splitlines()), strict=True)


@pytest.mark.slow
def test_a_fork_forgets_dies_and_hangs_as_a_new_process_does(tmp_path):
    def outcome(order=""):
        (tmp_path / "order").write_text(order)
        return checker.check(difference("aten"))

    with started(tmp_path) as checker:
        assert checker.backend and checker.worker.starts_quickly
        for _ in range(2):
            assert [outcome().verdict, outcome().verdict] == [Verdict.OK, Verdict.WRONG]
            checker.restart()
        assert "SIGABRT (last words)" in outcome("print('last words', flush=True); os.abort()").reason
        assert outcome().verdict is Verdict.OK
        checker.patience = 0.5
        assert outcome("while True: pass").symptom is Symptom.HUNG
        checker.patience = None
        assert outcome().verdict is Verdict.OK
        kills_the_server = f"assert os.getppid() != {os.getpid()}; os.kill(os.getppid(), 9)"
        assert outcome(f"{kills_the_server}; import time; time.sleep(60)").retryable
        assert outcome().verdict is Verdict.OK
    parents, draws, _ = starts(tmp_path)
    first, *forks, last = map(int, parents)
    assert first == last == os.getpid() and len(set(forks)) == 1 and first not in forks
    assert len(set(draws)) == len(draws)


@pytest.mark.slow
def test_what_a_preload_sets_up_before_the_import_holds_after_a_restart(tmp_path):
    with started(
        tmp_path, "os.environ.update(OMP_NUM_THREADS='1', ATEN_CPU_CAPABILITY='default')"
    ) as checker:
        assert checker.backend
        assert not checker.worker.starts_quickly
        checker.worker.end()
        assert checker.check(difference("aten")).verdict is Verdict.OK
    parents, _, threads = starts(tmp_path)
    assert set(parents) == {str(os.getpid())} and threads == ("1", "1")


def test_a_fork_that_dies_before_it_gives_its_id_is_no_process(tmp_path):
    says_only_the_status = (
        "import socket; s = socket.socket(fileno=0); s.recv(999); s.recv(1); s.send(b'status 1')"
    )
    server = ForkServer([sys.executable, "-c", says_only_the_status], os.environ, {})
    with contextlib.closing(server), open(tmp_path / "log", "wb") as log, pytest.raises(ChildProcessError):
        server.fork(60, log)


def test_killing_the_server_ends_the_wait_for_a_fork(tmp_path):
    server = ForkServer([sys.executable, "-c", "import time; time.sleep(3600)"], os.environ, {})
    with contextlib.closing(server), open(tmp_path / "log", "wb") as log, pytest.raises(OSError):
        threading.Timer(0.2, server.kill).start()
        server.fork(3600, log)
