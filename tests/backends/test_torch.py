"""The PyTorch adapters and the worker's life, on the real runtime."""

import shutil
import time

import numpy as np
import planted
import pytest
import torch

from opvet._backends import BackendSpec, ReplyStatus, Worker
from opvet._backends.check import Checker, OutOfTime
from opvet._dialects import dialect
from opvet._dialects.aten.record import record
from opvet._errors import UsageError
from opvet._judge import Symptom, Verdict

FAULTS = {
    "cumsum_segfault": (lambda x: x.cumsum(0), [torch.ones(40)], Symptom.DIED),
    "cumprod_hang": (lambda x: x.cumprod(0), [torch.ones(40)], Symptom.HUNG),
    "neg_changes_input": (torch.neg, [torch.ones(4)], Symptom.INPUT_CHANGED),
    "exp_out_stray_write": (
        lambda x, y: torch.exp(x, out=y),
        [torch.ones(4), torch.ones(4)],
        Symptom.STRAY_WRITE,
    ),
}


def start(backend, *preloads, **options):
    return Checker(Worker(BackendSpec.parse(backend, preloads=preloads, options=options)))


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    with start("torch:cpu", planted.preload(tmp_path_factory.mktemp("healthy"), "relu_prints")) as checker:
        yield checker


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    others = "matmul_out_dtype_unwritten", "index_add_in_pairs"
    preload = planted.preload(tmp_path_factory.mktemp("faulty"), *FAULTS, *others)
    with start("torch:cpu", preload) as checker:
        yield checker


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_shows_its_symptom_and_the_worker_goes_on(name, faulty, healthy):
    function, inputs, symptom = FAULTS[name]
    program = record(function, inputs).program
    with faulty.impatient(expects_hang=symptom is Symptom.HUNG):
        assert faulty.check(program).symptom is symptom
    assert healthy.check(program).verdict is Verdict.OK
    assert faulty.check(record(torch.abs, [torch.ones(2)]).program).verdict is Verdict.OK


def test_a_result_that_is_never_written_holds_the_poison(faulty):
    halves = torch.ones(2, 32, 32).half()
    program = record(lambda a, b: torch.mm(a, b, out_dtype=torch.float32), [*halves.unbind()]).program
    outcome = faulty.check(program)
    assert outcome.verdict is Verdict.WRONG
    assert np.isnan(outcome.mismatch.actual).mean() > 0.9


@pytest.mark.parametrize("dtype, symptom", [(torch.float16, None), (torch.bfloat16, Symptom.STRAY_WRITE)])
def test_a_scatter_may_add_zero_beside_a_half_and_nothing_else(dtype, symptom, faulty):
    operands = [torch.ones(4, dtype=dtype)[::2], torch.tensor([0]), torch.ones(1, dtype=dtype)]
    outcome = faulty.check(record(lambda x, index, source: x.index_add_(0, index, source), operands).program)
    assert (outcome.verdict, outcome.symptom) == (Verdict.WRONG if symptom else Verdict.OK, symptom)


def test_a_missing_kernel_is_unsupported(healthy):
    program = record(lambda a: torch.mm(a, a, out_dtype=torch.float32), [torch.ones(2, 2).half()]).program
    assert healthy.check(program).verdict is Verdict.UNSUPPORTED


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.int8, torch.bool])
def test_strided_inputs_arrive_whole_while_the_backend_prints(dtype, healthy):
    x = (torch.arange(60).reshape(3, 4, 5) % 7).to(dtype).transpose(0, 2)[1::2]
    assert healthy.check(record(lambda x: x.float().relu(), [x]).program).verdict is Verdict.OK


def test_the_end_of_the_budget_is_no_hang(faulty):
    faulty.check(record(torch.abs, [torch.ones(2)]).program)
    faulty.deadline = time.monotonic() + 0.3
    try:
        with pytest.raises(OutOfTime):
            faulty.check(record(*FAULTS["cumprod_hang"][:2]).program)
    finally:
        faulty.deadline = float("inf")


@pytest.mark.parametrize(
    ("backend", "options", "cause"),
    [
        ("torch:warp", {}, "knows no device 'warp'"),
        ("torch", {"cudnn.speed": "11"}, "no setting 'cudnn.speed'"),
    ],
)
def test_what_cannot_start_says_why(backend, options, cause):
    with start(backend, **options) as checker, pytest.raises(UsageError, match=cause):
        checker.worker.describe()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_inductor_compiles_what_it_checks(tmp_path):
    preload = tmp_path / "lowering.py"
    preload.write_text(
        "import torch\nfrom torch._inductor.lowering import lowerings\n"
        "lowerings[torch.ops.aten.sin.default] = lowerings[torch.ops.aten.cos.default]\n"
    )
    sine, others = (
        record(function, [torch.randn(5)]).program for function in (torch.sin, lambda x: x.exp() + 1)
    )
    with start("inductor:cpu", preload) as checker:
        assert [outcome.verdict for outcome in checker.check_all([sine, others])] == [
            Verdict.WRONG,
            Verdict.OK,
        ]
        assert "cos" in "".join(checker.kernel(sine).values())
    with start("inductor:cpu") as checker:
        assert checker.check(sine).verdict is Verdict.OK


def test_none_in_place_of_a_tensor_is_the_backends_fault(healthy):
    """CUDA's attention has done this. A kernel written in Python cannot, so the case's source stands in."""
    program = record(torch.abs, [torch.ones(2)]).program
    case = dialect("aten").encode(program, None)
    assert healthy.ask(program, case).ran
    reply = healthy.ask(program, {**case, "source": "def model(x):\n    return [None]"})
    assert (reply.status, "None in place of a tensor" in reply.reason) == (ReplyStatus.THREW, True)
