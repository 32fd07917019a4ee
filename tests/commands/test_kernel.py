"""`opvet kernel` and `sweep_kernel`, on kernels that pass `allclose` on their example."""

import importlib.util
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from report.scripts import Scripts

import opvet
from opvet._commands.kernel import cases, plan, search

ROOT = Path(__file__).parents[2]
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton has no wheel here")

TANH = "reference, inputs = torch.tanh, (torch.randn(4, 64),)"
SCALED = """
class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, incoming: {})
kernel, reference, inputs = Double, lambda x: 2 * x, (torch.randn(4, 64, requires_grad=True),)
"""
FAULTY = {
    "ignores_strides": f"kernel = lambda x: x.as_strided(x.shape, (x.shape[1], 1)).tanh()\n{TANH}",
    "changes_input": f"kernel = torch.tanh_\n{TANH}",
    "rounds_to_half": f"kernel = lambda x: x.half().tanh().to(x.dtype)\n{TANH}",
    "overflows": f"kernel = lambda x: (2 * x).expm1() / ((2 * x).exp() + 1)\n{TANH}",
    "writes_nothing": f"kernel = torch.empty_like\n{TANH}",
    "returns_two": f"kernel = lambda x: (x.tanh(), x)\n{TANH}",
    "keeps_results": f"kept = {{}}\nkernel = lambda x: kept.setdefault(x.shape, x.tanh())\n{TANH}",
    "shares_a_buffer": f"by = {{}}\nkernel = lambda x: by.setdefault(x.shape, -x).copy_(x.tanh())\n{TANH}",
    "writes_beside": f"""
import ctypes
@torch.library.custom_op("tests::writes_beside", mutates_args=())
def kernel(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x).copy_(x.tanh())
    ctypes.memset(out.data_ptr() + out.nbytes, 0, 4)
    return out
{TANH}""",
    "is_lazy": f"""
class Lazy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return func(*(each.x.tanh() if type(each) is Lazy else each for each in args), **(kwargs or {{}}))
def kernel(x):
    out = torch.empty_like(x).as_subclass(Lazy)
    out.x = x
    return out
{TANH}""",
    "assumes_gradient_of_ones": SCALED.format("torch.full_like(incoming, 2)"),
    "gives_no_gradient": SCALED.format("None"),
    "assumes_one_eps": """
kernel = lambda x, eps: x / (x.abs() + 1e-5)
reference, inputs = lambda x, eps: x / (x.abs() + eps), (torch.randn(64), 1e-5)""",
    "needs_squares": """
def kernel(a, b):
    assert a.shape == b.shape == a.shape[::-1]
    return a[:, :32] @ b[:32]
reference, inputs = torch.mm, (torch.randn(16, 16), torch.randn(16, 16))""",
    "counts_ties_twice": """
kernel = lambda x: (x * (x == x.amax())).sum() - (x * (x == x.amax())).sum().detach() + x.amax().detach()
reference, inputs = torch.amax, (torch.randn(64, requires_grad=True),)
accepts = lambda x: x.isfinite().all()""",
    "multiplies_by_its_mask": """
kernel, reference = lambda x, used: x * used, lambda x, used: x.where(used, 0)
inputs = torch.randn(64), torch.randn(64) > 0""",
    "groups_by_remainder": """
kernel = lambda q, k: q * k.repeat(len(q) // len(k), 1)
reference = lambda q, k: q * k.repeat_interleave(len(q) // len(k), 0)
inputs = torch.randn(4, 8), torch.randn(1, 8)""",
    "assumes_positive": "kernel, reference, inputs = torch.clone, torch.relu, (torch.rand(4, 64),)",
    "dies": f"import os\nkernel = lambda x: x.tanh() if len(x) % 2 == 0 else os.abort()\n{TANH}",
}
SOUND = {
    "more_exact": """
kernel = lambda x: (x.double() - x.double().mean(-1, keepdim=True)).to(x.dtype)
reference, inputs = lambda x: x - x.mean(-1, keepdim=True), (torch.randn(4, 64).half(),)""",
    "skips_a_cast_that_underflows": """
kernel = lambda x, scale: (x.float() * scale).to(x.dtype)
reference = lambda x, scale: x * scale.to(x.dtype)
inputs = 1e4 * torch.randn(64).half(), 2e-8 * torch.randn(64)""",
    "declines": f"""
def kernel(x):
    assert x.is_contiguous()
    return x.view(-1).tanh().view(x.shape)
{TANH}""",
    "narrows_its_claim": f"{FAULTY['ignores_strides']}\naccepts = torch.Tensor.is_contiguous",
    "in_place": "kernel, reference, inputs = torch.tanh_, lambda x: x.copy_(x.tanh()), [torch.randn(4, 64)]",
}


def write(folder, name, body):
    path = folder / f"{name}.py"
    path.write_text(f"import torch\n{textwrap.dedent(body)}\n")
    return path


@pytest.fixture
def no_diagnosis(monkeypatch):
    """Each diagnosis starts a process, and these tests are about what is found."""
    monkeypatch.setattr(search.KernelSweep, "diagnose", lambda *_: False)


def verdicts(report):
    return {each["file"].removesuffix(".py"): each["verdict"] for each in report.details["kernels"]}


@pytest.mark.slow
def test_a_folder_gives_a_verdict_on_each_kernel(tmp_path, no_diagnosis):
    broken = {"no_reference": "kernel = torch.tanh", "raises": f"kernel = lambda x: 1 / 0\n{TANH}"}
    broken["random"] = "kernel = reference = torch.rand_like\ninputs = torch.ones(3)"
    broken["in_numpy"] = "kernel = reference = lambda x: torch.tensor(x.numpy() / 3)\ninputs = torch.ones(3)"
    for name, body in {**FAULTY, **SOUND, **broken, "helper": ""}.items():
        write(tmp_path, name, body)
    report = opvet.sweep_kernel(tmp_path, cases=40, out=tmp_path / "run")
    assert verdicts(report) == {
        **dict.fromkeys(FAULTY, "wrong"),
        **dict.fromkeys(("dies", "returns_two"), "crash"),
        **dict.fromkeys(SOUND, "ok"),
        **dict.fromkeys(broken, "not checked"),
    }
    assert report.exit_status == 1 and not report.errors
    assert next(each for each in report.details["kernels"] if "declines" in each["op"])["counts"][
        "unsupported"
    ]


@pytest.mark.slow
def test_a_finding_has_a_trigger_a_repro_and_a_test_that_pass_once_it_is_fixed(tmp_path, command):
    body = """
    kernel = lambda x: x[:, : x.shape[1] // 16 * 16 if {} else None].sum(-1)
    reference, inputs = lambda x: x.sum(-1), (torch.randn(4, 64),)
    """
    file, run, known = (
        write(tmp_path, "row_sum", body.format(True)),
        tmp_path / "run",
        tmp_path / "known.toml",
    )
    status, said, _ = command("kernel", file, "--cases", 8, "--out", run, "--write-known", known)
    (finding,) = json.loads((run / "report.json").read_text())["findings"]
    assert (status, finding["trigger"], finding["elements"]) == (1, "x.shape[-1] % 16 != 0", 17)
    assert said.startswith("row_sum.py is not right") and finding["trigger"] in known.read_text()
    assert command("kernel", file, "--cases", 8, "--out", tmp_path / "again", "--known", known)[0] == 0
    assert command("replay", run)[0] == 2

    scripts, names = Scripts(tmp_path), {"__file__": str(run / finding["folder"] / "pytest_case.py")}
    exec(Path(names["__file__"]).read_text(), names)
    try:
        assert scripts.run(run / finding["repro"])[0] == 1
        with pytest.raises(AssertionError):
            names["test_row_sum"](tmp_path / "pasted")
        write(tmp_path, "row_sum", body.format(False))
        assert scripts.run(run / finding["repro"])[0] == 0
    finally:
        scripts.close()
    replay = ["replay", run, "--operators", file, "--out", tmp_path / "replayed"]
    assert subprocess.run([sys.executable, "-m", "opvet", *replay], capture_output=True).returncode == 0


@pytest.mark.slow
def test_a_kernel_whose_own_example_is_undecided_does_not_pass(tmp_path):
    # A cast of NaN to an integer is left open, and the other cases have none.
    body = """
kernel, reference = lambda x: x.nan_to_num(5).int(), lambda x: x.int()
inputs = (torch.tensor([[1.5, torch.nan] * 8] * 4),)"""
    report = opvet.sweep_kernel(write(tmp_path, "casts", body), cases=4, out=tmp_path / "run")
    assert report.counts["ok"] and not report.findings
    assert report.exit_status == 3 and "its own example could not be judged" in report.shortfall


@pytest.mark.slow
def test_kernelbench_solutions_get_their_problems_weights(tmp_path, no_diagnosis):
    problems, solutions = tmp_path / "problems", tmp_path / "solutions"
    problems.mkdir(), solutions.mkdir()
    problem = """
    Model = torch.nn.LayerNorm
    get_inputs, get_init_inputs = lambda: [torch.rand(4, 32)], lambda: [32]
    """
    solution = """
    class ModelNew(torch.nn.Module):
        def __init__(self, size):
            super().__init__()
            self.gain, self.shift = (torch.nn.Parameter(torch.full((size,), each)) for each in (1.0, 0.0))
        def forward(self, x):
            return torch.nn.functional.layer_norm(x, self.gain.shape, {})
    """
    write(problems, "40_LayerNorm", problem)
    write(solutions, "problem_40_right", solution.format("self.gain, self.shift"))
    write(solutions, "problem_40_no_weights", solution.format(""))
    write(solutions, "problem_41_unknown", solution.format(""))
    report = opvet.sweep_kernel(solutions, problems, cases=10, out=tmp_path / "run")
    assert list(verdicts(report).values()) == ["wrong", "ok", "not checked"]


@pytest.mark.slow
def test_a_closure_is_sent_to_the_worker_and_runs_compiled_there(tmp_path, no_diagnosis):
    def faulty_compiler(graph, _):
        return lambda *args: [each + 1 for each in graph(*args)]

    def kernel(x):
        return torch.compile(torch.tanh, backend=faulty_compiler)(x)

    report = opvet.sweep_kernel(kernel, torch.tanh, (torch.randn(8),), cases=1, out=tmp_path)
    assert [finding.verdict for finding in report.findings] == ["wrong"]


@pytest.mark.slow
def test_a_giant_case_finds_an_offset_that_wraps(tmp_path, monkeypatch, no_diagnosis):
    monkeypatch.setattr(plan, "GIANT_DEVICES", ("cpu",))
    monkeypatch.setattr(cases, "_GIANT", 1 << 23)
    body = f"kernel = lambda x: x.tanh() if x.numel() < 2**23 else x.tanh().roll(1, 0)\n{TANH}"
    report = opvet.sweep_kernel(write(tmp_path, "wraps", body), cases=100, out=tmp_path / "run")
    assert [finding.elements >= 1 << 23 for finding in report.findings] == [True]


@pytest.mark.slow
@needs_triton
def test_each_configuration_of_an_autotuner_is_run(tmp_path, no_diagnosis):
    source = (ROOT / "benchmarks" / "kernels" / "tuned" / "autotune_grid_ignores_block.py").read_text()
    write(tmp_path, "faulty", source.replace("8, 64", "8, 128"))
    write(tmp_path, "sound", source.replace("FAULTY = True", "FAULTY = False"))
    write(tmp_path, "example", (ROOT / "examples" / "kernels" / "row_sum.py").read_text())
    report = opvet.sweep_kernel(tmp_path, cases=70, out=tmp_path / "run")
    assert verdicts(report) == {"example": "wrong", "faulty": "wrong", "sound": "ok"}
    assert any("BLOCK=512" in line for finding in report.findings for line in finding.case)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.py"], "does not exist"),
        ([os.curdir], "holds no Python file"),
        (["k.txt"], "is not a Python file"),
        (["k.py", "-b", "onnxruntime"], "called by PyTorch"),
        (["k.py", "--cases", "0"], "checks nothing"),
    ],
)
def test_bad_input_is_a_usage_error(arguments, words, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    Path("k.py").touch(), Path("k.txt").touch()
    status, _, error = command("kernel", *arguments)
    assert status == 2 and words in error
