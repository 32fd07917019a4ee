"""The reference for ONNX Runtime's own operators, held to PyTorch and then to the runtime."""

from dataclasses import replace

import numpy as np
import pytest
from dialects.onnx import serving_calls
from dialects.onnx.fused_calls import MAKERS, call
from dialects.onnx.graphs import result, verdict

from opvet._dialects import onnx as dialect
from opvet._dialects.onnx import schema
from opvet._errors import InvalidProgram, NoReference
from opvet._program import Recipe, Ref, Tensor, edits
from opvet._program.resize import resized

SEEDS = range(24)


def known_fault(program):
    """The runtime's own, which docs/hunt.md lists."""
    (node,) = program.nodes
    if "g_idx" in node.args:
        return program.inputs["zero_points"].dtype == "uint8"
    return node.op == "QMoE" and not node.args["normalize_routing_weights"]


def test_every_declared_operator_has_random_calls():
    assert set(MAKERS) == {op for _, op in schema.DECLARED}


@pytest.mark.parametrize("op", MAKERS)
def test_the_reference_agrees_with_pytorch(op):
    for seed in SEEDS:
        program, wanted = call(op, seed)
        for name, value in dialect.evaluate(program).values.items():
            assert value.data.shape == wanted[name].shape, (seed, name)
            known = ~np.isnan(wanted[name])
            np.testing.assert_allclose(
                value.data[known], wanted[name][known], 1e-5, 1e-5, err_msg=f"seed {seed}"
            )


@pytest.mark.parametrize("op", MAKERS)
def test_the_runtime_is_not_accused(op, runtime):
    for seed in SEEDS[:12]:
        program, _ = call(op, seed)
        if not known_fault(program):
            outcome = runtime.check(program)
            assert not outcome.verdict.faulty, (seed, outcome.reason)


@pytest.mark.parametrize("op", MAKERS)
def test_a_first_result_that_is_a_tenth_off_is_wrong(op):
    program, wanted = call(op, 0)
    first, *others = (result(program, name) for name in wanted)
    assert verdict(program, first * 0.9, *others) == "wrong"


def test_only_the_unused_rows_of_a_cache_may_hold_anything():
    calls = (call("GroupQueryAttention", seed) for seed in SEEDS)
    program, wanted = next(each for each in calls if np.isnan(each[1]["y1"]).any())
    y, keys, values = (np.nan_to_num(each, nan=123) for each in wanted.values())
    assert verdict(program, y, keys, values) == "ok"
    keys[0, 0, 0] += 1
    assert verdict(program, y, keys, values) == "wrong"


def test_a_decoder_may_keep_its_keys_in_either_layout_but_not_in_both():
    op = "DecoderMaskedMultiHeadAttention"
    seed = next(seed for seed in SEEDS if "past_key" in call(op, seed)[0].inputs)
    program, wanted = call(op, seed)
    y, keys, *others = wanted.values()
    stored = serving_calls.in_strips(program.inputs["past_key"].values)
    on_cuda = edits.with_inputs(program, {"past_key": Tensor.of(stored)})
    assert verdict(program, y, keys, *others) == "ok"
    assert verdict(on_cuda, y, serving_calls.in_strips(keys), *others) == "ok"
    assert verdict(on_cuda, y, result(on_cuda, "y1"), *others) == "wrong"


@pytest.mark.parametrize(
    ("op", "name", "value"),
    [
        ("PagedAttention", "kv_cache_layout", "LATENT"),
        ("PagedAttention", "k_quant_type", "PER_TENSOR"),
        ("DecoderMaskedSelfAttention", "do_rotary", 1),
        ("DecoderMaskedSelfAttention", "past_present_share_buffer", 0),
        ("QOrderedMatMul", "order_B", 3),
        ("QMoE", "weights_prepacked", 1),
    ],
)
def test_a_form_that_is_not_settled_has_no_reference(op, name, value):
    with pytest.raises(NoReference):
        dialect.evaluate(edits.with_argument(call(op, 0)[0], 0, name, value))


def test_experts_that_cuda_would_read_as_packed_need_their_layout_named():
    program = edits.retyped(call("QMoE", 0)[0], "float32", "float16")
    with pytest.raises(NoReference, match="weights_prepacked=0"):
        dialect.evaluate(program)
    dialect.evaluate(edits.with_argument(program, 0, "weights_prepacked", 0))


def nbits(level):
    program, _ = call("MatMulNBits", 0)
    program = next(resized(program, "A", 2, 256))
    program = edits.with_inputs(program, {"A": Tensor((2, 3, 256), "float32")})
    return edits.with_argument(program, 0, "accuracy_level", level)


@pytest.mark.parametrize(
    ("steps", "level", "expected"), [(127, 4, "ok"), (120, 4, "ok"), (127, 0, "wrong"), (7, 4, "wrong")]
)
def test_only_the_accuracy_level_lets_a_kernel_quantise_its_input(steps, level, expected):
    program = nbits(level)
    a = program.inputs["A"].values
    blocks = a.reshape(-1, program.nodes[0].args["block_size"])
    step = np.abs(blocks).max(1, keepdims=True) / steps
    rounded = edits.with_inputs(program, {"A": Tensor.of((np.rint(blocks / step) * step).reshape(a.shape))})
    assert verdict(program, result(rounded, "y0")) == expected


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_input_whose_values_lie_on_ties_is_no_bias(dtype, runtime):
    """As the rows of a 4-bit embedding do: half of the largest value is 63.5 steps."""
    program = next(resized(nbits(4), "B", 0, 128))
    for seed in range(3):
        values = np.random.default_rng(seed).choice([-0.5, 0.5], (16, 1, 256))
        values[..., ::16] = 1
        inputs = {
            "A": Tensor.of(np.float32(values)),
            "B": replace(program.inputs["B"], data=Recipe("integers", seed, 0, 255)),
        }
        case = edits.retyped(edits.with_inputs(program, inputs), "float32", dtype)
        assert runtime.check(edits.with_argument(case, 0, "zero_points", None)).verdict == "ok"


def test_packed_weights_follow_an_edit_of_the_block_size():
    program = edits.with_argument(nbits(0), 0, "block_size", 64)
    assert program.nodes[0].args["K"] == 256 and program.inputs["B"].shape[1] == 4
    dialect.evaluate(program)


def test_what_a_later_release_adds_has_no_reference():
    program, _ = call("MatMulNBits", 0)
    dialect.evaluate(edits.with_argument(program, 0, "weight_prepacked", 0))
    node = program.nodes[0]
    more = schema.name_inputs(schema.DECLARED[node.variant, node.op], ["A", "B", "scales", "", "", "", "A"])
    for args in ({"weight_prepacked": 1}, {"new_layout": 1}, {**more, "input6": Ref("A")}):
        with pytest.raises(NoReference):
            dialect.evaluate(replace(program, nodes=(replace(node, args={**node.args, **args}),)))
    with pytest.raises(InvalidProgram):
        dialect.evaluate(replace(program, nodes=(replace(node, args={**node.args, "K": 3}),)))
