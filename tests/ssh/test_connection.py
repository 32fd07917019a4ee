"""A worker behind `--ssh`: only its own death or hang counts, and the connection's never does."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._backends.ssh import link, remote
from opvet._commands.backends.conformance.samples import difference
from opvet._dialects import dialect
from opvet._errors import HostLost, UsageError
from opvet._judge import Symptom, Verdict
from ssh import HOST, wait_until

# A preload. `act` is called with the number of each run of the process, and then `MARK` may be made.
ON_RUN = """
import ctypes, itertools, os, pathlib, re, signal, time, onnxruntime

stock, runs, MARK = onnxruntime.InferenceSession.run, itertools.count(1), pathlib.Path({mark!r})

def run(session, *arguments):
    number, results = next(runs), stock(session, *arguments)
    {action}
    return results

onnxruntime.InferenceSession.run = run
"""
SPINS = 'MARK.touch(); re.match("(a*)*b", "a" * 200)'  # and never lets go of the interpreter's lock
WAITS_ONCE = "if number == {} and not MARK.exists(): MARK.touch(); time.sleep(600)"
PROGRAM = difference("onnx")
slow = pytest.mark.slow


@pytest.fixture
def mark(tmp_path):
    """A file that both machines see."""
    return tmp_path / "mark"


@pytest.fixture
def checker_with(machine, mark):
    def make(action="pass", host=HOST, deadline=float("inf")):
        Path("preload.py").write_text(ON_RUN.format(action=action, mark=str(mark)))
        spec = BackendSpec.parse("onnxruntime", machine.python, ["preload.py"], ssh=host)
        return Checker(Worker(spec, lambda: deadline), deadline)

    return make


def once_marked(machine, mark, failure):
    """Have the relay fail when the worker has got to the mark. The keeper's next beat sets it off."""

    def on_reply():
        if mark.exists():
            machine.relay.on_reply = lambda: None
            failure()

    machine.relay.on_reply = on_reply


def test_a_death_there_is_a_crash_with_its_signal_and_needs_no_new_connection(checker_with, machine):
    with checker_with("if number == 2: os.write(2, b'last words\\n'); ctypes.string_at(0)") as checker:
        first, second, third = (checker.check(PROGRAM) for _ in range(3))
    assert (first.verdict, third.verdict, second.symptom) == (Verdict.OK, Verdict.OK, Symptom.DIED)
    assert second.reason == "the process was ended by SIGSEGV (last words)"
    assert machine.relay.connections == 1
    assert not list(machine.tmp.iterdir())


def test_a_cut_in_a_batch_leaves_each_case_with_its_own_reply(checker_with, machine, mark):
    once_marked(machine, mark, machine.relay.cut)
    cases = [
        replace(PROGRAM, inputs={k: v.of(v.values + n) for k, v in PROGRAM.inputs.items()}) for n in range(5)
    ]
    cases[3] = replace(cases[3], nodes=(replace(PROGRAM.nodes[0], op="Mul"),))
    with checker_with(WAITS_ONCE.format(3)) as checker:
        assert [outcome.verdict for outcome in checker.check_all(cases)] == [Verdict.OK] * 5
        assert checker.worker.cuts == 1


@slow
def test_a_hang_there_is_found_and_its_process_is_ended(checker_with, machine):
    with checker_with(SPINS) as checker:
        checker.patience = 1
        assert checker.check(PROGRAM).symptom is Symptom.HUNG
        wait_until(lambda: not any("__main__.py" in each for each in machine.leftovers()))
        assert checker.worker.cuts == 0


@slow
def test_a_slow_link_is_no_hang(checker_with, machine):
    with checker_with() as checker:
        checker.check(PROGRAM)
        checker.patience, machine.relay.delay = 1, 1.5
        assert checker.check(PROGRAM).verdict is Verdict.OK
        machine.relay.delay = 0


@slow
def test_a_stalled_link_is_no_hang_and_its_worker_ends_without_being_told(checker_with, machine, monkeypatch):
    monkeypatch.setattr(link, "SILENCE", 5.0)
    with checker_with() as checker:
        checker.check(PROGRAM)
        (folder,) = machine.tmp.iterdir()
        machine.relay.stall()
        checker.patience = 1
        assert checker.check(PROGRAM).verdict is Verdict.OK
        assert checker.worker.cuts == 1
        wait_until(lambda: not folder.exists())


@slow
def test_a_machine_that_shuts_down_reports_no_crash(checker_with):
    # The worker gets its SIGTERM first, and the keeper a moment later.
    ends = "os.system(f'setsid sh -c \"kill {os.getpid()}; sleep 0.3; kill {os.getppid()}\"')"
    with checker_with(f"if not MARK.exists(): MARK.touch(); {ends}") as checker:
        assert checker.check(PROGRAM).verdict is Verdict.OK
        assert checker.worker.cuts == 1


@slow
def test_a_fault_that_needs_earlier_calls_is_not_lost_by_a_cut(checker_with, machine, mark):
    once_marked(machine, mark, machine.relay.cut)
    with checker_with(f"{WAITS_ONCE.format(2)}\n    results[0] += number == 2") as checker:
        assert checker.check(replace(PROGRAM, earlier=(PROGRAM,))).verdict is Verdict.WRONG
        assert checker.worker.cuts == 1


@slow
def test_a_kept_model_gets_its_earlier_calls_again_after_a_cut(checker_with, machine, mark):
    once_marked(machine, mark, machine.relay.cut)
    counts = "session.calls = getattr(session, 'calls', 0) + 1; results[0][...] = session.calls"
    case = dialect("onnx").encode(PROGRAM, dialect("onnx").evaluate(PROGRAM))
    with checker_with(f"{WAITS_ONCE.format(3)}\n    {counts}") as checker:
        replies = [checker.ask(PROGRAM, {**case, "keep": True, "reuse": call > 0}) for call in range(4)]
        assert checker.worker.cuts == 1
    assert [np.unique(reply.results[0]).item() for reply in replies] == [1, 2, 3, 4]


@slow
def test_a_case_that_always_takes_the_connection_down_ends_the_run(checker_with, monkeypatch):
    monkeypatch.setattr(remote, "MOST_CUTS", 2)
    with checker_with("os.kill(os.getppid(), signal.SIGHUP); time.sleep(600)") as checker:
        for _ in range(2):
            with pytest.raises(HostLost, match="broke off 2 times"):
                checker.check(PROGRAM)


@slow
def test_a_host_that_is_away_when_time_ends_is_lost(checker_with, machine):
    with checker_with() as checker:
        checker.check(PROGRAM)
        machine.relay.leave()
        ends = time.monotonic() + 1
        checker.worker.channel._deadline = lambda: ends
        with pytest.raises(HostLost):
            checker.check(PROGRAM)


@slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_hung_worker_ends_with_opvet(machine, mark, ending):
    Path("preload.py").write_text(ON_RUN.format(action=SPINS, mark=str(mark)))
    there = ["--ssh", HOST, "--python", machine.python, "--preload", "preload.py"]
    with subprocess.Popen([sys.executable, "-m", "opvet", "sweep", "--ops", "Neg", *there]) as process:
        wait_until(mark.exists, 120)
        process.send_signal(ending)
    assert process.returncode == (3 if ending == signal.SIGINT else -ending)
    wait_until(lambda: not machine.leftovers(), 20)  # sooner than the keeper would give up by itself


@slow
def test_only_the_variables_that_ssh_is_set_to_send_arrive(checker_with, machine, mark, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "secret")
    seen = "[sorted(os.environ), __import__('importlib.util').util.find_spec('opvet'), __file__]"
    with checker_with(f"MARK.write_text(repr({seen}))", host="comfortable") as checker:
        assert checker.check(PROGRAM).verdict is Verdict.OK
    names, opvet, preload = eval(mark.read_text())
    assert "PLANTED_BY" in names and "MY_TOKEN" not in names and opvet is None
    assert Path(preload).is_relative_to(machine.tmp)


@pytest.mark.parametrize(
    ("host", "python", "said"),
    [
        ("locked", "python3", "Permission denied.*ssh-add"),
        ("stranger", "python3", "Permission denied"),
        ("unknown", "python3", "Host key verification failed"),
        (HOST, "/no/python; touch {made}", "did not run on board.*--python"),
        (HOST, "/no/$(touch {made})`touch {made}`'\"", "did not run on board"),
        (HOST, "python & touch {made}", "did not run on board"),
    ],
)
def test_a_login_that_fails_says_why_and_asks_nothing(machine, tmp_path, host, python, said):
    spec = BackendSpec.parse("onnxruntime", python.format(made=tmp_path / "made"), ssh=host)
    with Worker(spec) as worker, pytest.raises(UsageError, match=said):
        worker.describe()
    assert machine.relay.connections == 1
    assert not os.listdir(tmp_path)
