"""Each case is compiled, however many came before it."""

import shutil

import pytest
import torch

from opvet import _models as models
from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._dialects.aten.record import record
from opvet._judge import Verdict

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler"),
]

# The real Dynamo, which treats a function without source as PyTorch 2.11 does. Its compiler is a quick
# one that turns sines into cosines, so a wrong result shows that a case was compiled.
PRELOAD = """
import inspect
import torch
from torch._dynamo.external_utils import wrap_inline

stock = torch.compile

def with_cosines(graph, inputs):
    for node in graph.graph.nodes:
        if node.target is torch.ops.aten.sin.default:
            node.target = torch.ops.aten.cos.default
    graph.recompile()
    return graph.forward

def compile(function, **options):
    torch._dynamo.config.cache_size_limit = 4
    if inspect.isfunction(function) and not inspect.getsourcefile(function):
        function = wrap_inline(function)
    return stock(function, backend=with_cosines, **options)

torch.compile = compile
"""


@pytest.fixture(scope="module")
def checker(tmp_path_factory):
    preload = tmp_path_factory.mktemp("inductor") / "cosines.py"
    preload.write_text(PRELOAD)
    with Checker(Worker(BackendSpec.parse("inductor:cpu", preloads=[preload]))) as started:
        yield started


def gradient_of(function):
    return lambda x: torch.autograd.grad(function(x).sum(), x)


def test_more_cases_than_the_recompile_limit_are_all_compiled(checker):
    for size in range(2, 8):
        x = torch.linspace(0, 1, size)
        assert checker.check(record(torch.sin, [x]).program).verdict is Verdict.WRONG
        assert checker.check(record(torch.exp, [x]).program).verdict is Verdict.OK
        x.requires_grad_()
        assert checker.check(record(gradient_of(torch.sin), [x]).program).verdict is Verdict.WRONG
        assert checker.check(record(gradient_of(torch.exp), [x]).program).verdict is Verdict.OK


def test_a_backward_case_with_an_operator_that_ran_eagerly_does_not_pass(checker):
    x = torch.linspace(-1, 1, 6).requires_grad_()
    selected = gradient_of(lambda x: x.exp().masked_select(x > 0))
    outcome = checker.check(record(selected, [x]).program)
    assert (outcome.verdict, outcome.reason) == (Verdict.UNSUPPORTED, "Dynamo ran a part of it eagerly")


def test_a_recurrent_layer_runs_eagerly_and_the_calls_round_it_are_compiled(checker):
    layer, x = torch.nn.LSTM(3, 4).requires_grad_(False), torch.ones(500, 1, 3)
    assert checker.check(record(lambda x: layer(x)[0].exp(), [x]).program).verdict is Verdict.OK
    assert checker.check(record(lambda x: layer(x)[0].sin(), [x]).program).verdict is Verdict.WRONG


def test_a_file_that_is_one_recurrent_layer_is_run_as_its_user_would(checker, tmp_path):
    (tmp_path / "layer.py").write_text(
        "import torch\nmodel = torch.nn.GRU(3, 4)\ninputs = (torch.ones(5, 3),)\n"
    )
    model = models.load(tmp_path / "layer.py", None, {}, 0, "aten")
    assert checker.check(model.program, original=model.original).verdict is Verdict.OK


def test_the_builds_that_a_stopped_worker_left_unfinished_are_removed(tmp_path):
    from opvet._backends.worker.adapters import inductor_cache

    files = {"headers/a.h.gch": b"gpch+014", "headers/b.h.gch": b"gpcWrite", "cd/c.so": b"", "cd/d.so": b""}
    for name, start in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(start)
    (tmp_path / "cd/c.so").chmod(0o755)
    inductor_cache._remove_unfinished(tmp_path)
    assert [name for name in files if (tmp_path / name).exists()] == ["headers/a.h.gch", "cd/c.so"]
