"""The worker's process and protocol, under a backend and a parent that misbehave."""

import io
import json
import os
import random
import socket
import struct
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from opvet._backends import BackendSpec, Died, Reply, ReplyStatus, Worker
from opvet._backends.check import Checker
from opvet._backends.worker import wire
from opvet._commands.backends.conformance.samples import difference
from opvet._dialects import dialect
from opvet._judge.outcome import Doubt, Symptom
from opvet._program import dtypes

# The worker and a child of its own each hold a socket to the test, which closes only when they end.
HANGS = """
import re, socket, subprocess, sys

connect = "import socket; held = socket.create_connection(('127.0.0.1', {port}))"
subprocess.Popen([sys.executable, "-c", connect + "; held.recv(1)"])
exec(connect)
re.match("(a*)*b", "a" * 200)  # never lets go of the interpreter's lock
"""
PARENT = """
import sys
from opvet._backends import BackendSpec, Worker

Worker(BackendSpec.parse("onnxruntime", preloads=sys.argv[1:])).describe()
"""
CHATTERS = """
import os, onnxruntime

stock = onnxruntime.InferenceSession.run

def run(*arguments):
    print("x" * 200_000, flush=True)
    os.write(1, bytes(range(256)))
    assert os.read(0, 1) == b""
    return stock(*arguments)

onnxruntime.InferenceSession.run = run
"""
FORKS_AND_DIES = """
import os, time, onnxruntime

def run(*_):
    if os.fork():
        os._exit(7)
    time.sleep(600)

onnxruntime.InferenceSession.run = run
"""


def worker_with(text, folder):
    (folder / "preload.py").write_text(text)
    return Worker(BackendSpec.parse("onnxruntime", preloads=[folder / "preload.py"]))


def subtraction():
    program = difference("onnx")
    left, right = (tensor.values for tensor in program.inputs.values())
    return {"do": "run", "case": dialect("onnx").encode(program, None)}, left - right


def test_a_killed_parent_takes_a_hung_worker_and_its_children_along(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(120)
        (tmp_path / "hangs.py").write_text(HANGS.format(port=server.getsockname()[1]))
        parent = subprocess.Popen([sys.executable, "-c", PARENT, tmp_path / "hangs.py"])
        try:
            held = [server.accept()[0] for _ in range(2)]
        finally:
            parent.kill()
            parent.wait()
    for connection in held:
        with connection:
            connection.settimeout(60)
            try:
                assert connection.recv(1) == b""
            except ConnectionResetError:  # how Windows closes it
                continue


def test_what_is_printed_before_and_during_a_run_loses_nothing(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('Welcome', end='', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    request, expected = subtraction()
    with worker_with(CHATTERS, tmp_path) as worker:
        for _ in range(3):
            assert worker.ask(request, 60).results[0].tolist() == expected.tolist()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_death_shows_although_a_forked_child_holds_the_pipe(tmp_path):
    with worker_with(FORKS_AND_DIES, tmp_path) as worker, pytest.raises(Died, match="status 7"):
        worker.ask(subtraction()[0], 60)


@pytest.mark.parametrize(("ending", "retryable"), [("signal.raise_signal(15)", True), ("os.abort()", False)])
def test_only_a_death_from_outside_is_worth_asking_again(tmp_path, ending, retryable):
    patch = f"import os, signal, onnxruntime\nonnxruntime.InferenceSession.run = lambda *_: {ending}"
    with Checker(worker_with(patch, tmp_path)) as checker:
        outcome = checker.check(difference("onnx"))
    assert (outcome.symptom, outcome.retryable) == (Symptom.DIED, retryable and os.name != "nt")


def test_a_malformed_request_is_answered_and_the_worker_goes_on():
    request, expected = subtraction()
    dice = random.Random(0)
    answers = (ReplyStatus.RAN, ReplyStatus.DECLINED, ReplyStatus.THREW, ReplyStatus.FAILED)
    junk = [None, 0, -1, "", "run", [], [[]], {}, b"\xff", np.zeros(0), np.float32([1])]
    with Worker(BackendSpec.parse("onnxruntime")) as worker:
        for _ in range(200):
            case = dict(request["case"])
            broken = {**request, "case": case}
            holder = dice.choice([broken, case])
            holder[dice.choice([*holder, "options", "poison", "sizes", "repeats"])] = dice.choice(junk)
            assert worker.ask(broken, 60).status in answers
        assert worker.ask(request, 60).results[0].tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("method", "words"),
    [
        ("run = lambda *_: [[1.0]]", "each result must be a NumPy array"),
        ("precision = lambda *_: {'everywere': {}}", "no key 'everywere'"),
        ("damage = lambda *_: ['scratched', 'x']", "damage must be"),
        ("left_out = lambda *_: [['x', 0]]", "left_out must hold"),
    ],
)
def test_an_adapters_malformed_answer_is_its_own_failure_and_a_batch_goes_on(tmp_path, method, words):
    patch = f"from _opvet_worker.adapters.onnxruntime import Backend\nBackend.{method}"
    with Checker(worker_with(patch, tmp_path)) as checker:
        outcomes = checker.check_all([difference("onnx", seed) for seed in range(3)])
    assert [(each.doubt, words in each.reason) for each in outcomes] == [(Doubt.OWN_ERROR, True)] * 3


@pytest.mark.parametrize(
    "message",
    [None, [], {}, {"status": "fine"}, {"status": "ran", "extra": 1}, {"status": "ran", "results": [1]}],
)
def test_what_is_no_reply_is_refused(message):
    with pytest.raises(ValueError):
        Reply.from_wire(message)


def sent(message):
    stream = io.BytesIO()
    wire.send(stream, message)
    return stream.getvalue()


def any_array(dice):
    name = dice.choice(["bool", "int8", "uint64", "float16", "float64", "complex64", "bfloat16", "int4"])
    shape = [dice.randint(0, 3) for _ in range(dice.randint(0, 4))]
    array = (np.arange(int(np.prod(shape))) % 7).astype(getattr(ml_dtypes, name, name)).reshape(shape)
    if name == "float64" and dice.random() < 0.5:
        array = array.astype(">f8")
    return array[::-1].T if shape and dice.random() < 0.5 else array


def test_any_array_arrives_as_it_was_sent():
    dice = random.Random(0)
    for _ in range(500):
        arrays, blob = [any_array(dice) for _ in range(3)], dice.randbytes(dice.randint(0, 9))
        message = {"b": {"inner": arrays[:2]}, "blob": blob, "a": arrays[2], "text": "\ud800\n漢"}
        stream = io.BytesIO(sent(message) + sent("next"))
        got = wire.receive(stream, dtypes.numpy_dtype)
        assert (got["blob"], got["text"], wire.receive(stream)) == (blob, message["text"], "next")
        for array, came in zip(arrays, [*got["b"]["inner"], got["a"]], strict=True):
            assert (came.dtype.name, came.shape, came.tolist()) == (
                array.dtype.name,
                array.shape,
                array.tolist(),
            )


def test_a_message_that_is_cut_short_never_passes_for_whole():
    data = sent({"results": [np.float32([1, 2]), b"abc"]})
    for size in range(len(data)):
        with pytest.raises(EOFError):
            wire.receive(io.BytesIO(data[:size]))


class _Pipe(io.BytesIO):
    def read(self, size):
        assert size >= 0, "a real pipe would block for ever"
        return super().read(size)


def test_a_garbled_message_raises_only_what_its_reader_expects():
    dice = random.Random(0)
    junk = [None, True, -1, 1.5, 2**70, "", "O", "string", "a,(", "float32", [], [-1], [2**40] * 2, [[1]], {}]
    refused = 0
    for _ in range(3000):
        if dice.random() < 0.5:
            data = bytearray(sent({"results": [any_array(dice), b"abc", np.array(["a"])]}))
            data[dice.randrange(len(data))] = dice.randrange(256)
        else:
            entry = {
                dice.choice(["$array", "$bytes", "$strings"]): dice.choice(junk),
                "shape": dice.choice(junk),
            }
            text = json.dumps(entry).encode()
            data = struct.pack("<Q", len(text)) + text + bytes(16)
        try:
            wire.receive(_Pipe(data), dice.choice([wire.carrier, dtypes.numpy_dtype]))
        except (EOFError, ValueError):
            refused += 1
    assert refused > 2000
