"""`verify` names the faulty nodes first, and keeps what follows within bounds."""

import json

import numpy as np
import onnx
import planted
import pytest

import opvet
from opvet._cli import terminal
from opvet._commands import verify
from opvet._diagnose.locate import Locator
from opvet._diagnose.locate.parts import Parts
from opvet._diagnose.locate.windows import twins
from opvet._dialects import Noise, Precision
from opvet._dialects.onnx import noisy
from opvet._program import Node, Program, Ref, Tensor
from opvet._program.cut import Trace


@pytest.fixture
def deep(tmp_path, monkeypatch):
    """Sixty nodes, with one Softsign near their end."""
    monkeypatch.setenv("PLANTED_OP", "Softsign")
    ops = ["Softsign" if at == 50 else ("Neg", "Abs", "Sin")[at % 3] for at in range(60)]
    nodes = " ".join(f"[n{at}] v{at + 1} = {op}(v{at})" for at, op in enumerate(ops))
    head = '<ir_version: 8, opset_import: ["": 17]> g (float[20000] v0) => (float[20000] v60)'
    onnx.save(onnx.parser.parse_model(f"{head} {{ {nodes} }}"), tmp_path / "deep.onnx")
    return tmp_path / "deep.onnx"


def test_the_faulty_node_is_reported_before_the_others_are_checked(deep, command, monkeypatch):
    run, early, check_nodes = deep.with_name("run"), [], Locator.check_nodes

    def noting(self, chosen=None):
        if chosen is None and len(early) < 2:
            early.extend([len(self.alone), json.loads((run / "report.json").read_text())])
        check_nodes(self, chosen)

    monkeypatch.setattr(Locator, "check_nodes", noting)
    monkeypatch.setattr(terminal, "print_notice", lambda _, text: early.append(text))
    preload = planted.preload(deep.parent, "ort_fused_result_scaled")
    status, out, _ = command("verify", deep, "--preload", preload, "--out", run)
    notice, checked, report = early
    assert checked < 5 and [each["nodes"] for each in report["findings"]] == [["n50"]]
    assert status == 1 and notice.startswith("wrong at n50 (Softsign).")
    assert "Nodes: 60 of 60 checked" in out and "More time" not in out


@pytest.mark.slow
def test_with_no_time_for_anything_optional_the_status_is_the_same(deep, command, monkeypatch):
    for module in (verify, verify.later, verify.schedule):
        monkeypatch.setattr(module, "default_seconds", lambda backend: 0.0)
    monkeypatch.setattr(verify.schedule, "_FURTHER", 0)
    report = opvet.verify(deep, out=deep.with_name("healthy"))
    assert report.exit_status == 0 and report.details["model"]["nodes_judged"] == 60
    preload = planted.preload(deep.parent, "ort_fused_result_scaled")
    status, out, _ = command("verify", deep, "--preload", preload, "--out", deep.with_name("run"))
    assert status == 1 and "n50" in out and "--time 600" in out
    assert (
        "More time would buy" in out and "the trigger of 1 finding" in out and "more groups of nodes" in out
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_large_product_is_as_noisy_without_a_pass_over_its_weights(dtype, monkeypatch):
    random = np.random.default_rng(0)
    shapes = {"x": (8, 200), "w": (200, 300)}
    inputs = {name: Tensor.of(random.standard_normal(shape, np.float32)) for name, shape in shapes.items()}
    nodes = (
        Node("MatMul", {"A": Ref("x"), "B": Ref("w")}, ("t",)),
        Node("Add", {"A": Ref("t"), "B": Ref("t")}, ("y",)),
    )
    program, stated = Program("onnx", inputs, nodes, ("y",), {"": 17}), Precision({"float32": dtype})

    def spread():
        runs = [noisy.evaluate(program, Noise(seed, 1, stated)).values["y"].data for seed in range(8)]
        return np.std(np.array(runs) - noisy.evaluate(program).values["y"].data)

    plain = spread()
    monkeypatch.setattr(noisy, "LARGE_WEIGHTS", 1)
    assert plain != spread() == pytest.approx(plain, rel=0.1)


def test_twins_are_the_places_with_the_same_operators_in_the_same_arrangement():
    calls = [("Neg", "x"), ("Abs", "0"), ("Sin", "1"), ("Abs", "2"), ("Neg", "3"), ("Sin", "x"), ("Abs", "4")]
    nodes = tuple(Node(op, {"X": Ref(read)}, (str(at),)) for at, (op, read) in enumerate(calls))
    parts = Parts(Trace(Program("onnx", {}, nodes, ("6",)), [{}] * len(nodes)))
    assert list(twins(parts, frozenset([0, 1]))) == [{4, 6}]
