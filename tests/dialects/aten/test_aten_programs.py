"""Recording PyTorch calls, and what the reference makes of them."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from opvet._dialects import aten
from opvet._dialects.aten.arrays import lay_out, snapshot
from opvet._dialects.aten.record import record
from opvet._dialects.aten.source import function_source
from opvet._errors import InvalidProgram, NoReference
from opvet._program import GRADIENT, Node, Program, Ref, Tensor


def results(function, *inputs):
    return [value.data for value in aten.evaluate(record(function, inputs).program).values.values()]


def test_calls_are_recorded_above_device_dispatch():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.no_grad():
        program = record(layer, (torch.randn(1, 3, 8),)).program
    assert {"aten.linear", "aten.scaled_dot_product_attention", "aten.layer_norm"} <= set(program.ops)
    assert "aten.native_layer_norm" in aten.leaves(program).ops


def test_the_reference_follows_writes_through_views_and_the_inputs_are_restored():
    def mutate(x):
        x[1:].mul_(2)
        return x.sum()

    x = torch.tensor([1.0, 2.0, 3.0])
    total, after = results(mutate, x)
    assert total == 11
    assert after.tolist() == [1, 4, 6]
    assert x.tolist() == [1, 2, 3]


def test_a_trace_holds_each_operand_as_it_was_when_its_node_ran():
    program = record(lambda x: x.exp().neg_().abs(), (torch.zeros(2),)).program
    seen = [next(iter(operands.values())).values[0] for operands in aten.trace(program).operands]
    assert seen == [0, 1, -1]


@pytest.mark.parametrize("backward", ["grad", "backward"])
def test_a_backward_pass_is_one_node(backward):
    def gradient(x):
        x = x.detach().requires_grad_()
        loss = (x * x).sum()
        if backward == "grad":
            return torch.autograd.grad(loss, x)[0]
        loss.backward()
        return x.grad

    x = torch.tensor([1.0, -3.0])
    assert record(gradient, (x,)).program.nodes[-1].op == GRADIENT
    assert results(gradient, x)[0].tolist() == [2, -6]


def test_dtypes_keep_their_meaning():
    assert results(lambda x: x.half().float(), torch.tensor([2049.0]))[0] == 2048
    assert results(lambda x: x + x, torch.tensor([100], dtype=torch.int8))[0] == -56
    halves = torch.tensor([[2048.0, 1.0]]).half(), torch.ones(2, 1).half()
    assert results(lambda a, b: torch.mm(a, b, out_dtype=torch.float32), *halves)[0] == 2049


def test_attention_keeps_a_nan_query():
    query = torch.full((1, 1, 1, 4), torch.nan)
    assert np.isnan(results(F.scaled_dot_product_attention, query, *torch.ones(2, 1, 1, 3, 4))[0]).all()


def test_random_results_become_constants_when_recorded_and_are_unclaimed_as_nodes():
    recording = record(lambda x: F.dropout(x, 0.5).exp(), (torch.ones(8),))
    assert recording.program.ops == ("aten.exp",)
    assert recording.frozen == {"aten.dropout is random": 1}
    node = Node("aten.rand_like", {"self": Ref("x")}, ("y",))
    with pytest.raises(NoReference):
        aten.evaluate(Program("aten", {"x": Tensor((3,), "float32")}, (node,), ("y",)))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(1, 3),
        lambda x: x[1:, :, ::2, 1:4],
        lambda x: x[:, :1].expand(-1, 7, -1, -1),
        lambda x: x.contiguous(memory_format=torch.channels_last),
    ],
)
def test_layouts_survive_a_snapshot(view):
    tensor = view(torch.randn(3, 4, 5, 6))
    rebuilt = lay_out(snapshot(tensor))
    assert torch.equal(rebuilt, tensor)
    assert (rebuilt.stride(), rebuilt.storage_offset()) == (tensor.stride(), tensor.storage_offset())


@pytest.mark.parametrize("op", ["aten.from_file", "aten.save", "os.system", "aten.add(1)", "aten.__class__"])
def test_only_tensor_operators_can_be_named(op):
    program = Program("aten", {}, (Node(op, {}, ("y",)),), ("y",))
    with pytest.raises(InvalidProgram):
        aten.evaluate(program)
    with pytest.raises(InvalidProgram):
        function_source(program)


def test_names_of_values_stay_out_of_the_code():
    names = ["x'); raise SystemExit #\n", "torch", "lambda"]
    node = Node("aten.add", {"self": Ref(names[0]), "other": Ref(names[1])}, (names[2],), "Tensor")
    program = Program("aten", dict.fromkeys(names[:2], Tensor((1,), "float32")), (node,), (names[2],))
    scope = {"torch": torch}
    exec(function_source(program), scope)
    assert scope["model"](torch.ones(1), torch.ones(1))[0] == 2


def test_recording_and_spelling_a_call_do_not_import_the_compiler():
    script = """
import sys, torch
from opvet._dialects.aten import record, source, spelling
program = record.record(torch.exp, [torch.ones(2)]).program
print(source.function_source(program, spell=spelling.speller(program)), "torch._dynamo" in sys.modules)
"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "torch.exp(x)" in said and said.split()[-1] == "False"
