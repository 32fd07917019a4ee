"""Guards written by hand, on top of a faulty kernel that each test takes away again."""

import dataclasses
import runpy
import subprocess
import sys
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from opvet import guard
from opvet._commands.guard.output import outputs
from opvet._report.stored import load_finding
from opvet._report.writable import require_nothing_lost
from opvet.guard import remedies

aten = torch.ops.aten
LIMIT = 4
FROZEN = Path(__file__).with_name("frozen")  # from `verify` and `guard` on the fault of `faulty_mm`


class Vendor:
    """Replaces CPU kernels, and counts the calls that they get."""

    def __init__(self):
        self.library = torch.library.Library("aten", "IMPL")
        self.calls = 0

    def spoil(self, op, change):
        stock = torch.library.get_kernel(op, "CPU")

        def kernel(keyset, *args, **kwargs):
            self.calls += 1
            return change(stock.call_boxed(keyset, *args, **kwargs), *args)

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.library.impl(op, kernel, "CPU", with_keyset=True, allow_override=True)


@pytest.fixture
def vendor():
    made = Vendor()
    yield made
    guard.remove()
    made.library._destroy()


def zero_past_limit(result, *_):
    result[:, LIMIT:] = 0
    return result


def columns_guard(**changes):
    written = guard.Guard(
        "columns",
        "aten.mm",
        "cpu",
        when=lambda mat2: mat2.shape[1] > LIMIT,
        remedy=remedies.split,
        probe=lambda device: (torch.rand(2, 2) + 1, torch.rand(2, LIMIT + 1) + 1),
    )
    return dataclasses.replace(written, **changes)


def channels_guard():
    return guard.Guard(
        "channels",
        "aten.convolution",
        "cpu",
        when=lambda weight: weight.shape[0] > LIMIT,
        remedy=remedies.split,
        probe=lambda device: (torch.ones(1, 1, 1), torch.ones(5, 1, 1), None, [1], [0], [1], False, [0], 1),
    )


@pytest.fixture
def faulty_mm(vendor):
    vendor.spoil(aten.mm.default, zero_past_limit)
    return vendor


def product_is_right():
    return (torch.ones(2, 3) @ torch.ones(3, 9)).tolist() == [[3.0] * 9] * 2


def only():
    (status,) = guard.status()
    return status


def test_a_guard_mends_the_fault_until_it_is_removed(faulty_mm):
    assert not product_is_right()
    guard.install(columns_guard())
    assert product_is_right()
    assert (only().state, only().hits) == ("on", 1)
    guard.remove("columns")
    assert not product_is_right()
    assert guard.status() == []


def test_a_file_that_the_first_release_wrote_still_guards(faulty_mm):
    runpy.run_path(str(FROZEN / "guards.py"))
    assert product_is_right()
    assert (only().name, only().state, only().hits) == ("matmul-6d5448", "on", 1)
    require_nothing_lost(outputs(FROZEN / "guards.py"), [])


def test_a_pytorch_finding_of_the_first_format_is_read_with_the_calls_that_met_it():
    finding, target = load_finding(FROZEN / "matmul-6d5448")
    (seen,) = finding.also_seen
    assert (target.name, str(finding.trigger)) == ("torch:cpu", "N >= 5")
    assert finding.trigger.matches(finding.program) and finding.trigger.matches(seen)
    assert [tensor.layout.kinds for tensor in seen.inputs.values()] == [(), ("transposed",)]


def test_installing_runs_no_kernel_and_a_miss_starts_no_probe(faulty_mm):
    with torch.profiler.profile() as profile:
        guard.install(columns_guard(), *guard.CATALOGUE)
    assert not profile.events()
    torch.ones(2, 2) @ torch.ones(2, LIMIT)
    assert faulty_mm.calls == 1
    assert guard.status()[0] == guard.Status("columns", "armed", "it has not been probed yet", 0)


def test_the_probe_disarms_a_guard_on_a_sound_kernel_and_is_not_repeated(vendor):
    probes = []
    sound = columns_guard()
    guard.install(columns_guard(probe=lambda device: probes.append(device) or sound.probe(device)))
    assert product_is_right() and product_is_right()
    assert (only().state, only().hits, len(probes)) == ("disarmed", 0, 1)


def test_an_undecided_probe_warns_once_keeps_the_guard_on_and_is_tried_again(faulty_mm):
    attempts = []

    def probe(device):
        attempts.append(device)
        if len(attempts) < 3:
            raise RuntimeError("out of memory")
        return columns_guard().probe(device)

    guard.install(columns_guard(probe=probe))
    with pytest.warns(RuntimeWarning, match="could not tell") as caught:
        assert product_is_right() and product_is_right()
    assert (len(caught), only().state) == (1, "armed")
    assert product_is_right() and product_is_right()
    assert (len(attempts), only().state) == (3, "on")


def test_a_probe_that_misses_the_trigger_decides_nothing(faulty_mm):
    guard.install(columns_guard(probe=lambda device: (torch.ones(1, 1), torch.ones(1, 1))))
    with pytest.warns(RuntimeWarning, match="does not meet the trigger"):
        assert product_is_right()


def test_the_probe_sees_through_a_kernel_that_never_writes(vendor):
    held = []

    def unwritten(result, _, mat2):
        held.append(result)  # so that the blocks that are free are the remedy's
        return torch.empty_like(result) if mat2.shape[1] > LIMIT else result

    vendor.spoil(aten.mm.default, unwritten)
    guard.install(columns_guard())
    assert product_is_right()
    assert only().state == "on"


def test_the_probe_leaves_the_random_state_alone(faulty_mm):
    guard.install(columns_guard())
    before = torch.get_rng_state()
    assert product_is_right()
    assert torch.equal(torch.get_rng_state(), before)


def test_nothing_is_probed_during_graph_capture(vendor, monkeypatch):
    guard.install(columns_guard())
    with monkeypatch.context() as patch:
        patch.setattr(torch.cpu, "is_current_stream_capturing", lambda: True, raising=False)
        assert product_is_right()
    assert (only().state, only().hits) == ("armed", 1)
    assert product_is_right()
    assert (only().state, only().hits) == ("disarmed", 1)


def test_a_guard_without_a_probe_keeps_valid_calls_from_the_kernel(vendor):
    def deadly(result, _, mat2):
        assert mat2.shape[1] <= LIMIT
        return result

    vendor.spoil(aten.mm.default, deadly)
    guard.install(columns_guard(probe=None))
    assert product_is_right()


@pytest.mark.parametrize(
    ("version", "with_probe", "without_probe"),
    [
        ("2.9.1", "off", "off"),
        ("2.10.0.dev20251101", "on", "on"),
        ("2.10.0", "on", "on"),
        ("2.11.0.post1+musa5.2.0", "on", "on"),
        ("2.13.0rc1", "on", "on"),
        ("2.13.0", "on", "off"),
        ("2.13.0+musa5.3", "on", "off"),
        ("2.14.0", "on", "on"),
        ("not-a-version", "on", "on"),
        (None, "on", "on"),
    ],
)
def test_a_fix_that_slips_lets_no_fault_back_in(faulty_mm, monkeypatch, version, with_probe, without_probe):
    module = types.ModuleType("torch_vendor")
    if version:
        module.__version__ = version
    monkeypatch.setitem(sys.modules, "torch_vendor", module)
    ranged = columns_guard(package="torch_vendor", since="2.10", fixed_in="2.13.0")
    for written, state in ((ranged, with_probe), (dataclasses.replace(ranged, probe=None), without_probe)):
        guard.install(written)
        assert product_is_right() == (state == "on")
        assert only().state == state


INVALID = {
    "shapes": lambda: torch.mm(torch.ones(2, 3), torch.ones(2, 9)),
    "dtypes": lambda: torch.mm(torch.ones(2, 3).half(), torch.ones(3, 9)),
    "no kernel for bool": lambda: torch.mm(torch.ones(2, 3).bool(), torch.ones(3, 9).bool()),
    "rank": lambda: torch.mm(torch.ones(2, 3), torch.ones(3)),
    "channels": lambda: F.conv1d(torch.ones(1, 2, 5), torch.ones(9, 3, 1)),
    "bias": lambda: F.conv1d(torch.ones(1, 1, 5), torch.ones(9, 1, 1), torch.ones(18)),
    "negative padding": lambda: F.conv1d(torch.ones(1, 1, 5), torch.ones(9, 1, 1), padding=-1),
}


@pytest.mark.parametrize("probed", [True, False])
@pytest.mark.parametrize("call", INVALID.values(), ids=INVALID)
def test_an_invalid_call_gets_the_kernels_own_error(faulty_mm, call, probed):
    faulty_mm.spoil(aten.convolution.default, zero_past_limit)
    with pytest.raises(Exception) as plain:
        call()
    guards = (columns_guard(remedy=(remedies.widen, remedies.split)), channels_guard())
    guard.install(*(item if probed else dataclasses.replace(item, probe=None) for item in guards))
    with pytest.raises(plain.type) as guarded:
        call()
    assert str(guarded.value) == str(plain.value)


def test_every_route_is_guarded_with_autograd_inference_mode_and_autocast(vendor):
    layer, image = torch.nn.Conv2d(2, 9, 3), torch.randn(2, 2, 5, 5, requires_grad=True)

    def everything():
        output = layer(image)
        results = [output, *torch.autograd.grad(output.square().sum(), [image, layer.weight, layer.bias])]
        with torch.inference_mode():
            results.append(F.conv2d(image, layer.weight))
        with torch.autocast("cpu"):
            results.append(layer(image))
        return [*results, layer(image.contiguous(memory_format=torch.channels_last))]

    expected = everything()
    vendor.spoil(aten.convolution.default, zero_past_limit)
    guard.install(channels_guard())
    for got, wanted in zip(everything(), expected, strict=True):
        torch.testing.assert_close(got, wanted, check_stride=True)
    assert only().hits == 4


def test_autocast_does_not_reach_into_a_remedy(vendor):
    def by_product(self):
        return self @ torch.eye(2)

    guard.install(guard.Guard("copy", "aten.abs", "cpu", when=lambda: True, remedy=by_product))
    values = torch.full((2, 2), 1.001)
    with torch.autocast("cpu"):
        assert torch.equal(values.abs(), values)


def test_threads_are_guarded_even_while_another_probes(faulty_mm):
    started, go_on = threading.Event(), threading.Event()

    def slow(device):
        started.set()
        go_on.wait(30)
        return columns_guard().probe(device)

    guard.install(columns_guard(probe=slow))
    with ThreadPoolExecutor(4) as pool:
        first = pool.submit(product_is_right)
        started.wait(30)
        others = list(pool.map(lambda _: product_is_right(), range(30)))
        go_on.set()
    assert first.result() and all(others)
    assert only().hits == 31


def test_compiled_code_is_guarded_and_the_guard_is_not_compiled(faulty_mm):
    graphs = []
    guard.install(columns_guard())

    @torch.compiler.disable(recursive=False)
    def left_alone(left, right):
        return left @ right

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
    def model(left, right):
        return left_alone(left, right), left @ right

    assert [part.tolist() for part in model(torch.ones(1, 2), torch.ones(2, 9))] == [[[2.0] * 9]] * 2
    assert (len(graphs), only().hits) == (1, 2)


@pytest.fixture(params=["get_kernel", "older PyTorch"])
def mechanism(request, faulty_mm, monkeypatch):
    if request.param == "older PyTorch":
        monkeypatch.delattr(torch.library, "get_kernel")


def test_guards_stack_and_come_off_in_any_order(mechanism):
    tall = columns_guard(name="tall", when=lambda self: self.shape[0] > 2, probe=None)
    guard.install(tall, columns_guard())
    assert (torch.ones(4, 1) @ torch.ones(1, 9)).tolist() == [[1.0] * 9] * 4
    assert [status.hits for status in guard.status()] == [1, 2]
    guard.remove("tall")
    assert product_is_right()
    assert (torch.ones(3, 2, device="meta") @ torch.ones(2, 9, device="meta")).shape == (3, 9)


@pytest.mark.parametrize("name", ["mul", "remainder"])
def test_numbers_reach_the_kernel_as_pytorch_wrapped_them(mechanism, name):
    operands = [torch.tensor(1e-3).half(), torch.ones(3).bfloat16(), torch.arange(3), torch.tensor(7).byte()]

    def everything():
        return [getattr(torch, name)(item, number) for item in operands for number in (3, 0.1, 6e4, True)]

    expected = everything()
    guard.install(guard.Guard("never", f"aten.{name}.Tensor", "cpu", when=lambda: False, remedy=()))
    torch.testing.assert_close(everything(), expected, rtol=0, atol=0)


def test_an_in_place_call_is_mended_in_place(vendor):
    vendor.spoil(aten.add_.Tensor, lambda result, *_: result.zero_())
    probe = lambda device: (torch.ones(2), torch.ones(2))  # noqa: E731
    guard.install(guard.Guard("add", "aten.add_.Tensor", "cpu", lambda: True, remedies.out_of_place, probe))
    target = torch.ones(3)
    assert target.add_(torch.ones(3), alpha=2) is target
    assert target.tolist() == [3.0] * 3


def test_a_kernel_that_changes_its_operands_never_gets_the_users(vendor):
    vendor.spoil(aten.neg.default, lambda result, operand: (operand.zero_(), result)[1])
    guard.install(
        guard.Guard("neg", "aten.neg", "cpu", lambda: True, remedies.copy_operands, lambda _: [torch.ones(1)])
    )
    operand = torch.ones(2)
    assert ((-operand).tolist(), operand.tolist(), only().state) == ([-1.0] * 2, [1.0] * 2, "on")


def test_a_call_that_cannot_be_mended_is_passed_on_with_one_warning(faulty_mm):
    guard.install(columns_guard(remedy=remedies.subtract_maximum, probe=None))
    with pytest.warns(RuntimeWarning, match="no remedy fits") as caught:
        assert not product_is_right() and not product_is_right()
    assert len(caught) == 1


@pytest.mark.parametrize("value", ["1", "other, columns"])
def test_the_environment_switches_guards_off(faulty_mm, monkeypatch, value):
    monkeypatch.setenv("OPVET_GUARDS_OFF", value)
    guard.install(columns_guard())
    assert not product_is_right()
    assert only().state == "off"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"op": "aten.matmul"}, "break its backward"),
        ({"op": "aten.t"}, "is a view"),
        ({"when": lambda other: True}, "no argument 'other'. Choose from self, mat2"),
        ({"fixed_in": "soon"}, "is no version"),
    ],
)
def test_a_mistaken_guard_is_refused_with_the_cure(changes, message):
    with pytest.raises(ValueError, match=message):
        guard.install(columns_guard(**changes))


def test_a_guard_for_a_device_or_operator_that_is_not_there_says_so(vendor):
    with pytest.warns(RuntimeWarning, match="import its plug-in first"):
        guard.install(columns_guard(device="musa"))
    with pytest.warns(RuntimeWarning, match="has no operator"):
        guard.install(columns_guard(op="aten.mn"))


def test_the_catalogue_mends_its_reports_when_they_are_planted_on_the_cpu():
    script = """
import dataclasses, sys, torch, planted
planted.install("conv_channels_wrap", "matmul_out_dtype_unwritten")
from opvet import guard
guard.install(*(dataclasses.replace(known, device="cpu") for known in guard.CATALOGUE))
weight = torch.arange(70000.0).reshape(-1, 1, 1)
assert torch.equal(torch.conv1d(torch.ones(1, 1, 1), weight).flatten(), weight.flatten())
half = torch.full((2, 3, 3), 300.0).half()
assert torch.mm(half[0], half[0], out_dtype=torch.float32).unique().tolist() == [270000.0]
assert torch.bmm(half, half, out_dtype=torch.float32).unique().tolist() == [270000.0]
assert [(status.state, status.hits) for status in guard.status()][:3] == [("on", 1)] * 3
assert not {"onnx", "onnxruntime", "ml_dtypes", "rich", "typer"} & set(sys.modules)
"""
    tests = Path(__file__).parents[1]
    subprocess.run(
        [sys.executable, "-W", "error::RuntimeWarning", "-c", script], cwd=tests, check=True, timeout=120
    )


@pytest.mark.slow
def test_on_a_vendors_device_the_catalogue_applies_and_the_cpu_is_the_last_resort():
    script = """
import sys, torch
sys.path.append("planted")
import torch_musa
from opvet import guard
half = torch.full((2, 2), 300.0).half().to("musa")
product = lambda: torch.mm(half, half, out_dtype=torch.float32).cpu().tolist()
assert product() == [[0.0] * 2] * 2
last_resort = guard.Guard("scan", "aten.cumsum", "musa", lambda: True, guard.remedies.on_cpu)
guard.install(*guard.CATALOGUE, last_resort)
assert product() == [[180000.0] * 2] * 2
scanned = half.cumsum(0)
assert (scanned.device.type, scanned.cpu().tolist()) == ("musa", [[300.0] * 2, [600.0] * 2])
assert [status.name for status in guard.status() if status.hits] == ["musa-mm-out-dtype", "scan"]
"""
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", script]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True, timeout=120)
