"""What a PyTorch device leaves to the CPU or refuses, on a stand-in that says so as the real ones do."""

import os
from pathlib import Path

import planted
import pytest
import torch

from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._backends.worker import native_log
from opvet._commands.backends.conformance.samples import difference
from opvet._dialects import dialect
from opvet._dialects.aten.record import record
from opvet._judge import Verdict

# The stand-in becomes DirectML's plug-in, which leaves its device the name "privateuseone".
KERNELS = r"""
def device_name(index):
    return f"GPU {index}\0"

def announced(x):  # what MPS's TORCH_WARN_ONCE prints when it is reached through `torch.ops`
    if torch.is_warn_always_enabled() or not warned:
        warned.append(os.write(2, b"[W101 MPSFallback.mm:13] Warning: The operator 'aten::cos' is not "
            b"currently supported on the MPS backend and will fall back to run on the CPU.\n"))
    return on_host(torch.cos)(x)

def product(x, w):  # as torch_musa multiplies doubles
    if x.dtype == torch.float64:
        return (x.cpu() * w.cpu()).to(x.device)
    return on_host(torch.mul)(x, w)

def checking(x):
    assert x.max().cpu() < 100
    return on_host(torch.exp)(x)

def mudnn(status):
    def kernel(x):
        os.write(1, f"muDNN(v3105) ERROR# {status} in Unary::Run, Reason:\n    data type: DOUBLE\n".encode())
        raise RuntimeError("UnaryCall MUDNN failed in: Run")
    return kernel

def incorrect(x):
    raise RuntimeError("The parameter is incorrect.")

warned = []
_own = {
    "cos": announced, "mul.Tensor": product, "exp": checking, "tan": lambda x: x.cpu().sin().to(x.device),
    "erf": mudnn("NOT_SUPPORTED"), "erfc": mudnn("EXECUTION_FAILED"), "atan": incorrect,
}
for _name, _kernel in _own.items():
    _library.m.impl(_name, "PrivateUse1", _kernel, False)

"""
pytestmark = pytest.mark.slow
X = torch.linspace(0.1, 1, 6)


@pytest.fixture(scope="module")
def device(tmp_path_factory):
    folder = tmp_path_factory.mktemp("directml")
    text = Path(planted.__file__).with_name("torch_musa.py").read_text().replace('"musa"', '"privateuseone"')
    (folder / "torch_directml.py").write_text(text + KERNELS)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        with Checker(Worker(BackendSpec.parse("torch:dml"))) as checker:
            yield checker


def checked(checker, function, *inputs):
    return checker.check(record(function, inputs).program)


def test_directml_is_found_by_its_module_and_its_repro_names_the_real_device(device):
    assert (device.backend.device, device.backend.environment["device"]) == ("dml", "GPU 0")
    assert "import torch_directml\n\ndevice = 'privateuseone:0'" in device.backend.script["imports"]


def test_a_fallback_that_is_only_printed_never_passes(device):
    for _ in range(3):
        outcome = checked(device, torch.cos, X)
        assert outcome.verdict is Verdict.UNSUPPORTED and outcome.reason.startswith(
            "The operator 'aten::cos'"
        )
        assert checked(device, torch.sin, X).verdict is Verdict.OK


def test_a_kernel_that_silently_computes_on_the_cpu_can_fail_but_not_pass(device):
    for x in (X, X[0]):
        assert checked(device, torch.mul, x, x).verdict is Verdict.OK
        outcome = checked(device, torch.mul, x.double(), x.double())
        assert outcome.verdict is Verdict.UNSUPPORTED and "to the CPU" in outcome.reason
    assert checked(device, torch.tan, X).verdict is Verdict.WRONG


def test_a_backward_pass_on_the_cpu_does_not_pass(device):
    def gradient(x, w):
        return torch.autograd.grad(x.sinh(), x, w)  # its formula multiplies

    for dtype, verdict in ((torch.float32, Verdict.OK), (torch.float64, Verdict.UNSUPPORTED)):
        x = X.to(dtype, copy=True).requires_grad_()
        assert checked(device, gradient, x, X.to(dtype)).verdict is verdict


def test_a_kernel_may_fetch_one_number(device):
    assert checked(device, torch.exp, X).verdict is Verdict.OK


def test_refusals_are_told_from_failures(device):
    verdicts = [checked(device, function, X).verdict for function in (torch.erf, torch.erfc, torch.atan)]
    assert verdicts == [Verdict.UNSUPPORTED, Verdict.CRASH, Verdict.UNSUPPORTED]


@pytest.mark.parametrize(
    "call",
    [
        "torch.ops.aten.of_next_year.default(x, w)",
        "torch.ops.aten.sub.Of_next_year(x, w)",
        "torch.ops.aten.sub.Tensor(x, w, of_next_year=True)",
        "torch.ops.aten._to_copy.default(x, dtype=torch.float3)",
    ],
)
def test_what_this_pytorch_lacks_is_declined(device, call):
    program = difference("aten")
    case = dialect("aten").encode(program, None) | {"source": f"def model(x, w):\n    return ({call},)\n"}
    assert device.ask(program, case).status.value == "declined"


def test_native_output_is_read_from_a_pipe_too():
    (read, write), before = os.pipe(), os.dup(2)
    os.dup2(write, 2)
    try:
        with native_log.listening() as printed:
            os.write(1, b"one ")
            os.write(2, b"two")
            assert printed() == printed() == "one two"
        os.write(2, b"after")
        assert os.read(read, 99) == b"after"
    finally:
        os.dup2(before, 2)
        for number in (read, write, before):
            os.close(number)


@pytest.mark.parametrize(
    ("message", "verdict"),
    [
        ("rnn: hx is not contiguous", "unsupported"),
        ("Expected X.is_contiguous(memory_format) to be true, but got false.", "unsupported"),
        ("view size is not compatible with input tensor's size and stride", "crash"),
    ],
)
def test_a_kernel_that_asks_for_a_contiguous_operand_declines(message, verdict, tmp_path):
    (tmp_path / "throws.py").write_text(
        f"import torch\ndef throw(*_, **__): raise RuntimeError({message!r})\n"
        "library = torch.library.Library('aten', 'IMPL')\nlibrary.impl('sub.Tensor', throw, 'CPU')\n"
    )
    with Checker(Worker(BackendSpec.parse("torch:cpu", preloads=[tmp_path / "throws.py"]))) as checker:
        assert checker.check(difference("aten")).verdict == verdict
