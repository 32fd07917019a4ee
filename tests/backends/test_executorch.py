"""The ExecuTorch adapter on the real runtime.

No wheel holds the Vulkan runtime or a runner, so their tests need a build of your own:

    OPVET_EXECUTORCH_VULKAN   a preload that registers the Vulkan delegate
    OPVET_EXECUTORCH_RUNNER   an executor_runner
    OPVET_EXECUTORCH_PYTHON   the interpreter that goes with them, if it is not this one
"""

import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import MagicMock

import planted
import pytest
import torch
import torch.nn.functional as F

from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._backends.worker.adapters.executorch_delegates import DELEGATES
from opvet._backends.worker.adapters.executorch_runner import execute, run_behind, run_here
from opvet._commands.repair import repair
from opvet._commands.verify import delegation
from opvet._dialects import dialect
from opvet._dialects.aten.record import record
from opvet._judge import Verdict
from opvet._remedy.partition import operators_to_keep
from opvet._session.session import Settings

installed = pytest.mark.skipif(not find_spec("executorch"), reason="ExecuTorch is not installed")
posix = pytest.mark.skipif(os.name != "posix", reason="it needs sh, tar and base64")
FAULT = Path(planted.__file__).with_name("xnnpack_remainder.py")
X, Y = torch.linspace(-1, 1, 12).view(2, 6), torch.linspace(2, -1, 12).view(2, 6)


def case(function, *inputs):
    return record(function, [tensor.clone() for tensor in inputs]).program


def start(delegate, *preloads, python=None, **options):
    return Checker(Worker(BackendSpec.parse(f"executorch:{delegate}", python, preloads, options)))


def built(name):
    return os.environ.get(name) or pytest.skip(f"{name} names no build of ExecuTorch")


@pytest.fixture(scope="module")
def xnnpack():
    with start("xnnpack") as checker:
        yield checker


@pytest.mark.slow
@installed
def test_only_what_the_delegate_ran_passes_and_a_pack_goes_on_without_the_rest(xnnpack):
    weight = torch.ones(3, 6)
    cases = {
        "delegated": case(torch.maximum, X, Y),
        "constant weight": case(lambda x: F.linear(x, weight), X),
        "in place": case(torch.relu_, X),
        "left to the host": case(lambda x: x.cumsum(0), X),
        "one node left": case(lambda x: x.relu().cumsum(0), X),
        "part of a node left": case(lambda x: x.logsumexp(1), X),
        "nothing to run": case(torch.positive, X),
        "shaped by data": case(torch.nonzero, X),
    }
    outcomes = dict(zip(cases, xnnpack.check_all(list(cases.values())), strict=True))
    passed = [name for name, outcome in outcomes.items() if outcome.verdict is Verdict.OK]
    assert passed == ["delegated", "constant weight", "in place"]
    assert {outcome.verdict for outcome in outcomes.values()} == {Verdict.OK, Verdict.UNSUPPORTED}
    assert outcomes["one node left"].reason == "not delegated: aten.cumsum.default"
    assert outcomes["part of a node left"].reason.startswith("a part is not delegated")


def check_whole(checker, program):
    return checker.check(program, original=delegation.deployed(checker, program))


@installed
def test_a_whole_model_may_leave_nodes_to_the_host_but_not_all_of_them(xnnpack):
    assert check_whole(xnnpack, case(lambda x: x.relu().cumsum(0), X)).verdict is Verdict.OK
    assert check_whole(xnnpack, case(lambda x: x.cumsum(0), X)).verdict is Verdict.UNSUPPORTED


@installed
def test_a_stored_case_cannot_set_options_that_are_no_axes_of_the_backend(xnnpack):
    program = replace(case(torch.maximum, X, Y), options={"keep": "aten.maximum.default"})
    assert xnnpack.check(program).verdict is Verdict.OK
    assert xnnpack.check(program, options=program.options).verdict is Verdict.UNSUPPORTED


class Model(torch.nn.Module):
    def forward(self, x, y):
        return torch.maximum(x, y).cumsum(0)


@installed
@pytest.mark.slow
def test_a_faulty_delegate_is_located_reproduced_and_worked_round(tmp_path, xnnpack, monkeypatch):
    source, target = tmp_path / "model.pt2", tmp_path / "fixed.pt2"
    torch.export.save(torch.export.export(Model(), (X, Y)), source)
    program, kept = case(Model(), X, Y), []
    assert check_whole(xnnpack, program).verdict is Verdict.OK

    def ask_what_to_keep(session, *_):  # in place of the diagnosis, which would lower a hundred cases
        request = dialect("aten").encode(program, None)
        kept.append(kept or operators_to_keep(session.checker, [case(torch.maximum, X, Y)], program, request))

    monkeypatch.setattr("opvet._commands.verify._diagnose", ask_what_to_keep)
    settings = Settings(BackendSpec.parse("executorch:xnnpack", preloads=[FAULT]), out=tmp_path / "run")
    report = repair(source, target, None, {}, settings)
    (finding,) = report.findings
    assert list(finding.ops) == ["aten.maximum"]
    assert report.details["repair"]["verified"]
    assert list(report.details["model"]["delegation"]["not_delegated"].values())[-1].endswith(
        "cumsum.default"
    )
    assert torch.equal(torch.export.load(target).module()(X, Y), Model()(X, Y))
    assert kept[0].operators == ("aten.maximum.default",)
    done = subprocess.run([sys.executable, report.folder / finding.repro], capture_output=True, text=True)
    assert done.returncode == 1, done.stderr


@pytest.mark.parametrize(
    "options",
    [{"keep": "softmax"}, {"keep": "a.b.c); print("}, {"force_fp16": "maybe"}, {"texture_limits": "1,2"}],
)
def test_an_option_that_is_no_literal_never_reaches_the_partitioner(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        DELEGATES["vulkan"].source(options)


@posix
@pytest.mark.parametrize("run", [run_here, lambda *request: run_behind(["sh", "-c"], *request)])
def test_a_runner_gets_its_files_and_gives_back_bytes_log_and_status(run):
    data = bytes(range(256)) * 300
    status, said, written = run(["sh", "-c", "cp 'in 0' out-0.bin; echo lost >&2; exit 3"], {"in 0": data})
    assert (status, said, written["out-0.bin"]) == (3, "lost\n", data)


@posix
def test_a_lost_connection_is_no_crash():
    with pytest.raises(ConnectionError, match="no devices"):
        run_behind(["sh", "-c", "echo no devices >&2; exit 1"], ["runner"], {})


@posix
@pytest.mark.parametrize("shell", [[], ["sh", "-c"]])
@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ("kill -ABRT $$", NotImplementedError),
        ("kill -SEGV $$", RuntimeError),
        ("echo 'F 00:00:00.1 executorch:executor_runner.cpp:9] status 0x1'; kill -ABRT $$", RuntimeError),
        ("echo 'free(): invalid pointer'; kill -ABRT $$", RuntimeError),
    ],
)
def test_a_runner_without_logging_that_aborts_has_refused(tmp_path, shell, ending, error):
    runner, program = tmp_path / "runner", MagicMock(buffer=b"")
    runner.write_text(f"#!/bin/sh\nulimit -c 0\n{ending}\n")
    runner.chmod(0o755)
    with pytest.raises(RuntimeError) as raised:
        execute(program, [], str(runner), shell)
    assert raised.type is error


@pytest.mark.parametrize("shell", ["", "sh -c"])
def test_a_real_runner_gives_right_results(shell):
    options = {"runner": built("OPVET_EXECUTORCH_RUNNER"), "runner_shell": shell}
    with start("portable", python=os.environ.get("OPVET_EXECUTORCH_PYTHON"), **options) as checker:
        cases = [case(torch.sub, X, Y), case(torch.relu_, X), case(lambda x: x.max(1), X), case(torch.sum, X)]
        cases.append(case(lambda x: x.clone(memory_format=torch.channels_last), X.view(1, 2, 3, 2)))
        assert [checker.check(program).verdict for program in cases] == [Verdict.OK] * len(cases)


def test_vulkan_runs_along_each_axis_and_has_the_softmax_fault_of_its_release():
    preload = built("OPVET_EXECUTORCH_VULKAN")
    with start("vulkan", preload, python=os.environ.get("OPVET_EXECUTORCH_PYTHON")) as checker:
        for key, values in checker.backend.axes.items():
            outcome = checker.check(replace(case(torch.mul, X, Y), options={key: values[0]}))
            assert outcome.verdict is Verdict.OK
            assert ("float32" in outcome.precision.everywhere) == (key == "force_fp16")
        faulty = checker.backend.versions["executorch"].startswith("1.1.")
        verdicts = [
            checker.check(case(lambda x: x.softmax(-1), torch.linspace(-201, -199, count)[None])).verdict
            for count in (12, 16)
        ]
        assert verdicts == [Verdict.WRONG if faulty else Verdict.OK, Verdict.OK]
