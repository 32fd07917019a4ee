"""One case never ends a run or holds it up, and a failure of opvet's own is never a finding."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
import torch

import opvet
from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker, OutOfTime, is_own_failure
from opvet._cases import graphs
from opvet._dialects import dialect, forks, isolation
from opvet._dialects.aten import kernels
from opvet._dialects.aten.record import record
from opvet._dialects.onnx import from_proto
from opvet._dialects.onnx.kernels import KERNELS
from opvet._errors import NoReference
from opvet._judge import Verdict

needs_forks = pytest.mark.skipif(not forks.AVAILABLE, reason="the reference is isolated only on Linux")

ADDS_ONE = """
import onnxruntime
run = onnxruntime.InferenceSession.run
onnxruntime.InferenceSession.run = lambda *args, **kwargs: [each + 1 for each in run(*args, **kwargs)]
"""
ENDINGS = {
    "SIGSEGV": lambda: ctypes.string_at(0),
    "SIGABRT": os.abort,
    "SIGFPE": lambda: signal.raise_signal(signal.SIGFPE),
    "status 3": lambda: os._exit(3),
}
TEN_MINUTES = 600  # far more than any of these takes, and far less than an unstopped loop would


def saved(folder, graph):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}'), folder / "m.onnx")
    return folder / "m.onnx"


def program_of(folder, graph, shape=(4, 4)):
    return from_proto(onnx.load(saved(folder, graph)), {"x": np.full(shape, 0.5, np.float32)})


def unary(folder, op):
    return program_of(folder, f"g (float[4] x) => (float[4] y) {{ y = {op}(x) }}", (4,))


def looping(turn, size=4, ending="Identity(going)", trips=10**9):
    square = f"float[{size}, {size}]"
    return f"""g ({square} x) => ({square} y) {{
        n = Constant<value = int64 {{{trips}}}>()  c = Constant<value = bool {{1}}>()
        y = Loop(n, c, x) <body = b (int64 i, bool going, {square} v) => (bool on, {square} w) {{
            on = {ending}  {turn} }}>
    }}"""


SLOW_LOOP = looping("m = MatMul(v, v)  w = Tanh(m)", 1500, "And(going, going)")


@pytest.fixture
def crashing(monkeypatch):
    """Makes a kernel of the ONNX reference end its process."""

    def plant(op, ending=os.abort, when=lambda x: True):
        kernel = KERNELS[op]

        def function(call, x):
            return ending() if when(x) else kernel.function(call, x)

        monkeypatch.setitem(KERNELS, op, replace(kernel, function=function))
        isolation.release()

    yield plant
    isolation.release()


@pytest.fixture(scope="module")
def checker():
    with Checker(Worker(BackendSpec.parse("onnxruntime"))) as started:
        yield started


@pytest.fixture
def adds_one(tmp_path):
    (tmp_path / "adds_one.py").write_text(ADDS_ONE)
    return tmp_path / "adds_one.py"


@needs_forks
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_kernel_that_crashes_in_the_reference_costs_only_its_case(checker, crashing, tmp_path, ending):
    programs = [unary(tmp_path, op) for op in ("Neg", "Sinh", "Abs")]
    crashing("Sinh", ENDINGS[ending])
    outcomes = checker.check_all(programs)
    assert [each.verdict for each in outcomes] == [Verdict.OK, Verdict.UNDECIDED, Verdict.OK]
    assert outcomes[1].reason.startswith("no reference") and outcomes[1].reason.endswith(ending)


@needs_forks
def test_verify_checks_the_nodes_behind_one_that_crashes_in_the_reference(crashing, tmp_path):
    model = saved(tmp_path, "g (float[4] x) => (float[4] y) { a = Exp(x)  b = Sinh(a)  y = Tanh(b) }")
    assert opvet.verify(model, out=tmp_path / "healthy").exit_status == 0
    crashing("Sinh")
    report = opvet.verify(model, out=tmp_path / "out")
    assert (report.exit_status, report.findings) == (3, ())
    assert {"Exp", "Tanh"} <= set(report.checked_ops) and "Sinh" not in report.checked_ops


@needs_forks
def test_shrinking_goes_round_the_cases_that_crash_in_the_reference(crashing, adds_one, tmp_path):
    crashing("Sinh", when=lambda x: x.size < 3)
    model = saved(tmp_path, "g (float[40] x) => (float[40] y) { y = Sinh(x) }")
    (finding,) = opvet.verify(model, preload=adds_one, out=tmp_path / "out").findings
    assert (finding.verdict, finding.shrunk, finding.elements) == ("wrong", True, 3)


@needs_forks
@pytest.mark.parametrize("jobs", [1, 2])
def test_a_sweep_outlives_a_replaced_function_that_crashes(tmp_path, jobs):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, ml_dtypes, numpy\nnumpy.sinh = lambda x: os.abort()\n"
    )
    paths = os.pathsep.join([str(tmp_path), str(Path(opvet.__file__).parents[1])])
    sweep = f"sweep -b onnxruntime --ops Sinh,Neg --dtypes float32 --cases 16 --jobs {jobs} --out out"
    done = subprocess.run(
        [sys.executable, "-m", "opvet", *sweep.split()], cwd=tmp_path, env={**os.environ, "PYTHONPATH": paths}
    )
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert done.returncode in (0, 3)
    assert (report["state"], report["findings"], report["checked_ops"]) == ("finished", [], ["Neg"])
    assert "SIGABRT" in report["not_checked"][0]["reason"]


@pytest.fixture
def fatal_sinh():
    """Replaces PyTorch's CPU kernel in this process by one that crashes on these dtypes."""
    fatal = set()
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of overriding a kernel
        library.impl(
            "sinh", lambda x: ctypes.string_at(0) if x.dtype in fatal else (x.exp() - (-x).exp()) / 2, "CPU"
        )
    yield fatal
    library._destroy()


@needs_forks
def test_a_pytorch_kernel_that_crashes_in_the_reference_is_survived(fatal_sinh, tmp_path):
    def model(x):
        return x.exp().sinh().tanh()

    fatal_sinh.add(torch.float64)
    report = opvet.verify(model, (torch.rand(4),), out=tmp_path / "out")
    assert (report.exit_status, report.findings) == (3, ())
    assert {"aten.exp", "aten.tanh"} <= set(report.checked_ops) and "aten.sinh" not in report.checked_ops
    fatal_sinh.add(torch.float32)
    with pytest.raises(opvet.UsageError, match=r"does not run on the CPU.*SIGSEGV"):
        opvet.verify(model, (torch.rand(4),), out=tmp_path / "again")


@needs_forks
def test_the_reference_uses_threads_and_autograd_after_this_process_has():
    x, threads = torch.rand(400, 400, requires_grad=True), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        program = record(lambda x: torch.autograd.grad((x.exp() @ x).sum(), x), [x]).program
        here = dialect("aten").evaluate(program)
        with isolation.within(lambda: time.monotonic() + TEN_MINUTES):
            there = dialect("aten").evaluate(program)
    finally:
        torch.set_num_threads(threads)
        isolation.release()
    for name, value in here.values.items():
        np.testing.assert_allclose(there.values[name].data, value.data, rtol=1e-12)


@needs_forks
def test_arrays_of_every_size_and_type_cross_to_the_reference_and_back():
    sizes = (0, 3, 5000, 100_000, 9000)
    given = [torch.arange(size).to(dtype) for size in sizes for dtype in (torch.int64, torch.bfloat16)]
    program = record(lambda *tensors: [each.flip(0) for each in tensors], given).program
    with isolation.isolating(lambda: time.monotonic() + TEN_MINUTES):
        values = dialect("aten").evaluate(program).values.values()
    assert [value.data.tolist() for value in values] == [each.tolist()[::-1] for each in given]


@needs_forks
def test_a_kernel_that_cannot_work_in_a_fork_is_run_in_this_process(monkeypatch):
    program, here = record(torch.exp, [torch.zeros(1)]).program, os.getpid()
    native = kernels.native

    def asks_about_the_gpu(*args):
        if os.getpid() != here:
            raise RuntimeError("CUDA error: initialization error")
        return native(*args)

    monkeypatch.setattr(kernels, "native", asks_about_the_gpu)
    with isolation.isolating(lambda: time.monotonic() + TEN_MINUTES):
        evaluations = isolation.each(dialect("aten").evaluate, [program, program])
    assert [each.values["exp"].data.tolist() for each in evaluations] == [[1], [1]]


@pytest.mark.parametrize("forked", [forks.AVAILABLE, False])
def test_the_deadline_stops_a_loop_in_the_reference(checker, monkeypatch, tmp_path, forked):
    program = program_of(tmp_path, SLOW_LOOP, (1500, 1500))
    monkeypatch.setattr(forks, "AVAILABLE", forked)
    monkeypatch.setattr(checker, "deadline", time.monotonic() + 0.5)
    with pytest.raises(OutOfTime):
        checker.check(program)
    assert time.monotonic() < checker.deadline + TEN_MINUTES


@pytest.mark.parametrize("graph", [SLOW_LOOP, looping("w = Tanh(v)")], ids=["reference", "backend"])
def test_time_holds_for_a_loop_of_a_billion_turns(tmp_path, graph):
    report = opvet.verify(saved(tmp_path, graph), time=3, out=tmp_path / "out")
    assert (report.state, report.exit_status, report.findings) == ("out of time", 3, ())
    assert report.seconds < TEN_MINUTES


def test_a_loop_that_cannot_end_soon_is_not_begun(monkeypatch, tmp_path):
    turns = []
    monkeypatch.setattr(isolation, "mind_time", lambda: turns.append(1))
    with pytest.raises(NoReference, match="more than 200,000 trips"):
        dialect("onnx").evaluate(program_of(tmp_path, looping("w = Tanh(v)")))
    assert len(turns) == 1  # before the node itself
    breaks = looping("w = Tanh(v)", ending="Constant<value = bool {0}>()")
    assert dialect("onnx").evaluate(program_of(tmp_path, breaks)).values["y"].data.shape == (4, 4)


def test_a_faulty_loop_is_shrunk_without_running_endless_ones(adds_one, monkeypatch, tmp_path):
    turns = []
    monkeypatch.setattr(forks, "AVAILABLE", False)
    monkeypatch.setattr(isolation, "mind_time", lambda: turns.append(1))
    model = saved(tmp_path, looping("w = Tanh(v)", trips=5))
    (finding,) = opvet.verify(model, preload=adds_one, out=tmp_path / "out").findings
    assert finding.shrunk and len(turns) < 50_000


@pytest.mark.parametrize(
    ("patch", "verdict"),
    [
        ("ort_values.results = lambda *args: results(args[0], args[1], {})", Verdict.UNDECIDED),
        ("adapter.Backend.precision = lambda self, loaded: 1 / 0", Verdict.UNDECIDED),
        ("ort_values.results = lambda *args: [object()]", Verdict.UNDECIDED),
        ("onnxruntime.InferenceSession.run = lambda *args: {}['key']", Verdict.CRASH),
    ],
    ids=["in run", "after run", "in the reply", "in the runtime"],
)
def test_an_error_in_the_adapter_is_no_finding(tmp_path, patch, verdict):
    (tmp_path / "slip.py").write_text(
        "import importlib, sys, onnxruntime\n"
        "package = next(name for name in sys.modules if name.endswith('.adapters'))\n"
        "adapter = importlib.import_module(package + '.onnxruntime')\n"
        f"ort_values, results = adapter.ort_values, adapter.ort_values.results\n{patch}\n"
    )
    with Checker(Worker(BackendSpec.parse("onnxruntime", preloads=[tmp_path / "slip.py"]))) as checker:
        outcomes = checker.check_all([unary(tmp_path, op) for op in ("Neg", "Abs")])
    assert [each.verdict for each in outcomes] == [verdict] * 2
    assert is_own_failure(outcomes[0]) is (verdict is Verdict.UNDECIDED)


def test_an_error_in_opvet_costs_only_its_case(checker, monkeypatch, tmp_path):
    encode = dialect("onnx").encode
    monkeypatch.setattr(
        dialect("onnx"),
        "encode",
        lambda program, expected: encode(program, {"Neg": expected}[program.ops[0]]),
    )
    outcomes = checker.check_all([unary(tmp_path, op) for op in ("Neg", "Abs", "Neg")])
    assert [each.verdict for each in outcomes] == [Verdict.OK, Verdict.UNDECIDED, Verdict.OK]
    assert outcomes[1].reason == "an error in opvet: KeyError: 'Abs'"


def test_a_source_of_cases_that_fails_is_reported_and_the_others_go_on(monkeypatch, tmp_path):
    source = graphs.source
    monkeypatch.setattr(graphs, "source", lambda around: replace(source(around), cases=lambda _: 1 / 0))
    report = opvet.sweep(backend="onnxruntime", ops="Neg", cases=40, out=tmp_path)
    assert report.state == "finished" and report.counts["ok"] > 20
    assert [each["error"] for each in report.errors] == ["ZeroDivisionError: division by zero"]
