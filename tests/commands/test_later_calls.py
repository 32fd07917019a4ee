"""`verify` on other shapes, on later calls of one loaded model, and on a decoder's steps."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import opvet
from opvet import _models as models
from opvet._commands.verify.sizes import try_sizes

ROWS = (
    "g (float[batch, length, 4] x) => (float[batch, length, 4] y) { [act] h = Tanh(x) [soft] y = Softmax(h) }"
)

# The statement sees the session `s`, its number of runs `s.runs`, the feed `f`, and the first output `y`.
PLANT = """
import numpy as np, onnxruntime
Session = onnxruntime.InferenceSession
init, run = Session.__init__, Session.run

def planted_init(s, model, *args, **kwargs):
    text = model if isinstance(model, bytes) else open(model, "rb").read()
    s.bad, s.runs = all(op.encode() in text for op in {ops!r}), 0
    init(s, model, *args, **kwargs)

def planted_run(s, names, f, *args, **kwargs):
    y, *rest = run(s, names, f, *args, **kwargs)
    s.runs += 1
    if s.bad:
        {statement}
    return [y, *rest]

Session.__init__, Session.run = planted_init, planted_run
"""

DECODER = """g (int64[{batch}, {new}] input_ids, int64[{batch}, {total}] attention_mask,
    int64[{batch}, {new}] position_ids, float[{batch}, 1, {past}, 4] past_key_values_0_key{flag})
    => (float[b, 1, n, 4] logits, float[b, 1, t, 4] present_0_key)
    <int64[1] one = {{1}}, int64[2] axes = {{1, 2}}, int64[2] words = {{12, 4}}, int64[2] places = {{400, 4}},
     float low = {{-30}}, float zero = {{0}}>
{{  embedded = Gather(table, input_ids)  placed = Gather(positions, position_ids)  sum = Add(embedded, placed)
    q = Unsqueeze(sum, one)
    {keys}
    turned = Transpose<perm = [0, 1, 3, 2]>(present_0_key)  scores = MatMul(q, turned)
    seen = Cast<to = 9>(attention_mask)  wide = Unsqueeze(seen, axes)  bias = Where(wide, zero, low)
    masked = Add(scores, bias)  [attend] weights = Softmax(masked)
    logits = MatMul(weights, present_0_key) }}"""
JOINED = "present_0_key = Concat<axis = 2>(past_key_values_0_key, q)"
MERGED = """present_0_key = If(use_cache_branch) <
    then_branch = a () => (float[b, 1, t, 4] k) { k = Concat<axis = 2>(past_key_values_0_key, q) },
    else_branch = b () => (float[b, 1, t, 4] k) { k = Identity(q) }>"""


def saved(folder, text, **tables):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {text}')
    for seed, (name, shape) in enumerate(tables.items()):
        values = np.random.default_rng(seed).standard_normal(shape).astype("f")
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def decoder(folder, batch="batch", new="seq", total="total", past="past", merged=False):
    flag, keys = (", bool[1] use_cache_branch", MERGED) if merged else ("", JOINED)
    text = DECODER.format(batch=batch, new=new, total=total, past=past, flag=flag, keys=keys)
    return saved(folder, text, table=(12, 4), positions=(400, 4))


def plant(folder, statement, *ops):
    (path := folder / "fault.py").write_text(PLANT.format(statement=statement, ops=ops or ("Softmax",)))
    return path


def repro_status(report, finding):
    return subprocess.run([sys.executable, report.folder / finding.repro], capture_output=True).returncode


def calls(report):
    return report.details["model"]["calls"]


def test_a_healthy_model_is_tried_at_small_odd_and_large_sizes_and_the_summary_lists_them(tmp_path):
    report = opvet.verify(saved(tmp_path, ROWS), out=tmp_path / "run")
    assert report.exit_status == 0 and {call["result"] for call in calls(report)} == {"ok"}
    for axis in ("batch", "length"):
        assert {call["extents"].get(axis) for call in calls(report)} >= {1, 4, 64, 257}
    assert any(
        line.startswith("Other shapes: batch=1, length=1; batch=7, length=9") for line in report.summary
    )


@pytest.mark.parametrize(
    ("statement", "last", "elements"),
    [
        ("y[4:] = 0", "Softmax", 5),
        pytest.param("y[:, 256:] = 0", "Softmax", 257, marks=pytest.mark.slow),
        ("y[4:] = 0", "Tanh", 5),
    ],
    ids=["batch", "length", "fusion"],
)
def test_a_fault_at_another_size_than_the_users_is_located(tmp_path, statement, last, elements):
    fault = plant(tmp_path, f"if y.ndim == 3: {statement}", "Softmax", last)
    inputs = {"x": np.random.default_rng(0).standard_normal((1, 16, 4))}
    report = opvet.verify(saved(tmp_path, ROWS), inputs, preload=fault, out=tmp_path / "run")
    (finding,) = report.findings
    assert (finding.verdict, finding.elements, finding.reaches_output) == ("wrong", elements, True)
    assert set(finding.ops) == {"Softmax", last}


@pytest.mark.parametrize(
    ("statement", "earlier"),
    [
        ("y = s.__dict__.setdefault(str(y.shape), y.copy())", 1),
        pytest.param("y = y * (s.runs < 3)", 2, marks=pytest.mark.slow),
        ("held = s.__dict__.setdefault(str(y.shape), y); held[...] = y; y = held", 1),
        ("s.most = max(getattr(s, 'most', 0), y.size); y = y * (s.most == y.size or s.most < 600)", 1),
    ],
    ids=["stale", "from the third call", "one buffer for all results", "small after large"],
)
def test_a_fault_of_a_later_call_is_shrunk_to_the_fewest_calls(tmp_path, statement, earlier):
    report = opvet.verify(saved(tmp_path, ROWS), preload=plant(tmp_path, statement), out=tmp_path / "run")
    (finding,) = report.findings
    stored = (report.folder / finding.folder / "program.json").read_text()
    assert (finding.verdict, tuple(finding.ops), tuple(finding.nodes)) == ("wrong", ("Softmax",), ("soft",))
    assert stored.count('"dialect"') == 1 + earlier and finding.elements <= 4
    assert repro_status(report, finding) == 1
    again = opvet.replay(
        report.folder / finding.folder, preload=tmp_path / "fault.py", out=tmp_path / "again"
    )
    assert again.exit_status == 1
    plant(tmp_path, "pass")
    assert repro_status(report, finding) == 0


def test_sizes_that_the_model_refuses_are_no_fault(tmp_path):
    text = "g (float[n, m] x) => (float[a, 4] y) <int64[2] s = {-1, 32}> { t = Reshape(x, s) y = Exp(t) }"
    report = opvet.verify(saved(tmp_path, text.replace("a, 4", "a, 32")), out=tmp_path / "run")
    assert (report.exit_status, report.counts["undecided"]) == (0, 0)
    assert {call["result"] for call in calls(report)} == {"ok", "refused"}
    assert {"n": 2, "m": 320} in [call["extents"] for call in calls(report) if call["result"] == "ok"]


def test_axes_that_must_stay_equal_change_together():
    accepted = []
    try_sizes(
        {"a": 2, "b": 2}, lambda sizes: sizes.get("a") == sizes.get("b") and not accepted.append(sizes["a"])
    )
    assert accepted == [1, 7, 257, 4, 64]


def test_repeated_dims_and_inputs_are_calls_in_order(tmp_path, command):
    model, fault = saved(tmp_path, ROWS), plant(tmp_path, "y = y * (len(y) != 13)")
    for size in (2, 13):
        np.savez(tmp_path / f"{size}.npz", x=np.ones((size, 1, 4)))
    run = ("verify", model, "--preload", fault, "--out", tmp_path / "run")
    assert command(*run, "--dim", "batch=13", "--dim", "batch=2,3", "--dim", "length=1")[0] == 1
    status, out, _ = command(*run, "--inputs", tmp_path / "2.npz", "--inputs", tmp_path / "13.npz")
    assert status == 1 and "call 2 (batch=13, length=1) [wrong]" in " ".join(out.split())
    assert command(*run, "--dim", "batch=2,3", "--dim", "length=5")[0] == 0
    later = json.loads((tmp_path / "run" / "report.json").read_text())["model"]["calls"]
    assert [call["extents"] for call in later if call["extents"]] == [{"batch": 3, "length": 5}]
    np.savez(tmp_path / "bad.npz", x=np.ones(3))
    status, _, error = command(*run, "--inputs", tmp_path / "2.npz", "--inputs", tmp_path / "bad.npz")
    assert status == 2 and "call 2" in error


def test_a_later_call_of_the_users_without_elements_is_no_pass(tmp_path):
    report = opvet.verify(saved(tmp_path, ROWS), dims={"batch": [2, 0], "length": 2}, out=tmp_path / "run")
    assert report.exit_status == 3 and "no elements" in report.shortfall


def test_repair_claims_nothing_while_a_later_call_is_wrong(tmp_path, command):
    fault = plant(tmp_path, "y = s.__dict__.setdefault(str(y.shape), y.copy())", "")
    given = "-o", tmp_path / "fixed.onnx", "--preload", fault, "--out", tmp_path / "run", "--time", "20"
    status, out, _ = command("repair", saved(tmp_path, ROWS), *given)
    assert status == 1 and "verified" not in out


def test_a_call_of_the_users_that_the_backend_declines_is_no_pass(tmp_path):
    fault = plant(tmp_path, "if len(y) == 4: raise NotImplementedError('not at this size')")
    given = {"preload": fault, "out": tmp_path / "run"}
    assert opvet.verify(saved(tmp_path, ROWS), dims={"batch": [2, 4], "length": 2}, **given).exit_status == 3
    assert opvet.verify(saved(tmp_path, ROWS), dims={"length": 2}, **given).exit_status == 0


@pytest.mark.parametrize(
    "layout",
    [{}, {"total": "seq", "merged": True}, {"new": 1}, {"batch": "?", "new": "?", "total": "?", "past": "?"}],
    ids=["plain", "merged, with a mask that is declared wrongly", "only steps", "unnamed axes"],
)
def test_a_decoder_gets_a_prompt_and_then_its_own_cache(tmp_path, layout):
    model = models.load(decoder(tmp_path, **layout), None, {}, 0, "onnx")
    first = {name: tensor.values for name, tensor in model.program.inputs.items()}
    length = first["attention_mask"].shape[1]
    assert length == first["input_ids"].shape[1] + first["past_key_values_0_key"].shape[2]
    cache = np.full((2, 1, length, 4), 3, "f")
    step = model.caller.step(model, {"present_0_key": cache}).program.inputs
    assert step["past_key_values_0_key"].values is cache
    assert step["position_ids"].values.tolist() == [[length]] * 2
    assert step["attention_mask"].values.tolist() == [[*row, 1] for row in first["attention_mask"].tolist()]
    if "merged" in layout:
        assert (first["use_cache_branch"].item(), step["use_cache_branch"].values.item()) == (False, True)


@pytest.mark.slow
def test_a_fault_that_shows_only_in_a_decoders_steps_is_named(tmp_path):
    model = decoder(tmp_path)
    healthy = opvet.verify(model, dims={"batch": 2}, out=tmp_path / "a")
    assert healthy.exit_status == 0 and {call["result"] for call in calls(healthy)} == {"ok"}
    assert [call["label"] for call in calls(healthy)][:3] == ["step 1", "step 2", "step 3"]
    fault = plant(tmp_path, "y = y * (y.shape[-2:] != (1, 17))")
    (finding,) = opvet.verify(model, dims={"batch": 2}, preload=fault, out=tmp_path / "b").findings
    assert tuple(finding.nodes) == ("attend",)


@pytest.mark.slow
def test_a_sweep_calls_one_loaded_model_several_times(tmp_path):
    fault = plant(tmp_path, "y = s.__dict__.setdefault(str(y.shape), y)", "Tanh")
    report = opvet.sweep(ops="Tanh", cases=120, preload=fault, out=tmp_path / "run")
    (finding,) = report.findings
    assert finding.trigger == "after an earlier call of Tanh" and repro_status(report, finding) == 1


@pytest.mark.slow
def test_a_runtime_that_keeps_its_first_sizes_is_loaded_anew_for_others(tmp_path):
    model = saved(tmp_path, "g (float[n] x) => (float[n] y) { y = Neg(x) }")
    report = opvet.verify(model, backend="tinygrad", dims={"n": [2, 3, 2]}, out=tmp_path / "run")
    assert report.exit_status == 0 and {call["result"] for call in calls(report)} == {"ok"}
