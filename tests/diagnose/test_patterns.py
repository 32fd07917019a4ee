"""Patterns are named from cases as small as shrinking leaves them, where many guesses fit by accident."""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import planted
import pytest

from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker, OutOfTime
from opvet._diagnose.control import float32_control
from opvet._diagnose.patterns import UNKNOWN, name_pattern
from opvet._diagnose.switches import find_switch
from opvet._judge import Verdict
from opvet._program import Layout, Node, Program, Recipe, Ref, Symbol, Tensor

ERRORS = Path(planted.__file__).with_name("errors.py")


def full(*shape, value=1, dtype="float32", **fields):
    return Tensor(shape, dtype, Recipe("full", high=value), **fields)


def of(values, dtype="float32", **fields):
    return Tensor.of(np.array(values, dtype), **fields)


def call(op, **args):
    name, _, variant = op.partition(".")
    inputs = {key: arg for key, arg in args.items() if isinstance(arg, Tensor)}
    args |= {key: Ref(key) for key in inputs}
    if op[0].isupper():
        return Program("onnx", inputs, (Node(op, args, ("y",)),), ("y",), {"": 18})
    return Program("aten", inputs, (Node(f"aten.{name}", args, ("y",), variant),), ("y",))


def then(program, op, **args):
    node = Node(f"aten.{op}", {"self": Ref("y"), **args}, ("z",))
    return replace(program, nodes=(*program.nodes, node), outputs=("z",))


def checker_for(backend, *preloads, **options):
    return Checker(Worker(BackendSpec.parse(backend, preloads=preloads, options=options)))


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    names = {*planted.FOUNDING, "neg_changes_input", "sigmoid_flaky"} - {"depthwise_bias_alone"}
    with checker_for(
        "torch:cpu", planted.preload(tmp_path_factory.mktemp("plants"), *names), ERRORS
    ) as checker:
        yield checker


@pytest.fixture(scope="module")
def faulty_onnx(tmp_path_factory):
    names = ("ort_conv_channels_wrap", "ort_conv_unequal_padding", "ort_constant_input_throws")
    with checker_for("onnxruntime", planted.preload(tmp_path_factory.mktemp("plants"), *names)) as checker:
        yield checker


def pattern(program, checker):
    outcome = checker.check(program)
    assert outcome.verdict.faulty, outcome.reason
    return name_pattern(program, outcome, checker)


def padded_conv(padding):
    return call("conv2d", input=full(1, 1, 1, 1), weight=full(1, 1, 1, 1), padding=padding)


def depthwise(channels, **args):
    return call(
        "conv2d", input=full(1, channels, 1, 1), weight=full(channels, 1, 1, 1), groups=channels, **args
    )


HALF = full(1, 1, dtype="float16")
OUT_DTYPE = call("mm.dtype", self=HALF, mat2=HALF, out_dtype=Symbol("dtype", "float32"))
TRANSPOSED = of([[1, 2], [3, 4]], layout=Layout.transposed(2))
PAD = call("constant_pad_nd", self=full(1, 1, 1, 1, value=-1), pad=(1, 1, 1, 1))
ONNX_PADDED = call("Conv", X=full(1, 1, 1, 1), W=full(1, 1, 1, 1, constant=True), pads=(0, 1, 0, 1))
FIRST_FOR_ALL = "of the first axis is used for every axis"

FOUNDING = [
    (
        call("conv1d", input=full(1, 1, 1), weight=full(65537, 1, 1)),
        "channel 65536 is written to channel 0; the last channel is never written",
    ),
    (
        call("_to_copy", self=of([-1], "int8"), dtype=Symbol("dtype", "uint8")),
        "saturated: results are clamped to 0..255 instead of wrapping",
    ),
    (
        call("_to_copy", self=of([-1], "float16"), dtype=Symbol("dtype", "int8")),
        "saturated: negative results become 0",
    ),
    (
        call(
            "conv_transpose2d.input",
            input=full(1, 1, 1, 1),
            weight=full(1, 1, 1, 1),
            stride=(1, 2),
            output_padding=(0, 1),
        ),
        "the result is shifted by +1 along the last axis",
    ),
    (
        call("to.dtype", self=of(-1, "int8"), dtype=Symbol("dtype", "uint8")),
        "saturated: results are clamped to 0..255 instead of wrapping",
    ),
    (
        call(
            "conv_transpose2d.input",
            input=full(1, 1, 1),
            weight=full(1, 1, 1, 1),
            stride=(2,),
            output_padding=(1,),
        ),
        "the result is shifted by +1 along axis 1 and by +1 along the last axis",
    ),
    (call("add.Tensor", self=of(1, "uint8"), other=of(1)), "the bits of `self` (uint8) are read as float32"),
    (padded_conv((0, 1)), f"`padding` {FIRST_FOR_ALL}"),
    (padded_conv((1, 0)), f"`padding` {FIRST_FOR_ALL}"),
    (call("softmax.int", self=of([-88]), dim=0), "NaN exactly where a row is all negative, far below zero"),
    (
        call("softmax.int", self=of([[-200]]), dim=1),
        "NaN exactly where a row is all negative, far below zero",
    ),
    (depthwise(5), "only the first 4 channels are right; the rest are 0"),
    (
        call("add.Tensor", self=of([1], "int64"), other=of([1])),
        "the bits of `self` (int64) are read as float32",
    ),
    (call("mul.Tensor", self=of(1), other=of(1, "int32")), "the bits of `other` (int32) are read as float32"),
    (
        call("gt.Tensor", self=of([2]), other=of([1])),
        "the tail of the last axis, past the last multiple of 4, is False",
    ),
    (
        call("eq.Scalar", self=of([1]), other=1),
        "the tail of the last axis, past the last multiple of 4, is False",
    ),
    (OUT_DTYPE, "the result is never written"),
]

OTHERS = [
    (call("sin", self=of(range(257))), "element 256 of the last axis repeats element 0"),
    (call("cos", self=full(1)), "only the tail of the last axis, past the last multiple of 8, is wrong"),
    (call("atan", self=full(1)), "only the last element of the last axis is wrong"),
    (call("erf", self=full(3)), "only the first 2 elements of the last axis are right"),
    (call("cumsum", self=TRANSPOSED, dim=0), "the strides of `self` are ignored: its memory is read"),
    (call("cumsum", self=of([1, 2], layout=Layout(gaps=(1,))), dim=0), "the strides of `self` are ignored"),
    (
        call("clamp.out", self=of([[1, 2], [3, 4]]), min=0, out=TRANSPOSED),
        "the strides of `out` are ignored: the result is written",
    ),
    (call("addcmul_", self=full(1), tensor1=full(1), tensor2=full(1)), "`self` is never written"),
    (call("elu", self=of([-1]), alpha=2), "`alpha` is ignored"),
    (call("log_softmax.int", self=full(2, 1), dim=0), "`dim` is ignored: the last axis is used"),
    (
        call("avg_pool3d", self=of([[[[1, 2]], [[3, 4]]]]), kernel_size=(1, 1, 2), stride=(2, 2, 2)),
        "`kernel_size` is applied to the axes in reverse order",
    ),
    (
        replace(call("softplus", self=full(1), beta=3), earlier=(call("softplus", self=full(1), beta=1),)),
        "the arguments of an earlier call are used",
    ),
    (then(call("floor", self=of([0.5])), "sinh"), "the aten.floor is dropped"),
    (then(PAD, "max_pool2d", kernel_size=(2, 2)), "are left out of the maximum"),
    (then(PAD, "avg_pool2d", kernel_size=(2, 2), count_include_pad=False), "are left out of the divisor"),
    (call("minimum", self=of([128], "uint8"), other=of([1], "uint8")), "(uint8) are read as int8"),
    (call("mv", self=of([[1.001]]), vec=of([1])), "the operands are rounded to bfloat16"),
    (call("expm1", self=full(1)), "computed in bfloat16"),
    (call("dot", self=of([2**24 + 1], "int32"), tensor=of([1], "int32")), "integers pass through float32"),
    (call("maximum", self=of([np.nan]), other=of([1])), "a NaN is skipped"),
    (call("index_select", self=of([1, np.inf]), dim=0, index=of([0], "int64")), "an infinity turns results"),
    (call("hypot", self=full(1), other=full(1)), "every wrong element is 0.5 times the right one"),
    (call("trunc", self=of([-0.5])), "every wrong element is 1 too low"),
    (call("round", self=of([0.5])), "every wrong element is 1 too far from zero"),
    (
        call("threshold", self=of([-1]), threshold=0, value=2.0),
        "`value` is ignored: the result is that for 0.0",
    ),
    (
        call("mean.dim", self=full(33), dim=(0,)),
        "`self`, the elements past the last multiple of 32 are left out",
    ),
    (call("bitwise_xor.Tensor", self=of([2**32], "int64"), other=of([1], "int64")), "cut to 32-bit integers"),
    (call("tanh", self=of([45])), "every wrong element is NaN"),
    (call("neg", self=full(1)), "the input self is overwritten"),
]

NEAR_MISSES = [
    call("cosh", self=full(1)),
    call("log1p", self=full(1)),  # looks like the operand, unchanged
    call("asinh", self=full(1)),  # like a result left at zero
    call("celu", self=of([-1]), alpha=2),  # like an attribute ignored
    call("bitwise_not", self=of([1], "int32")),  # like the poison of memory never written
]


def name_of(value):
    return "+".join(value.ops) if isinstance(value, Program) else ""


@pytest.mark.parametrize(("program", "words"), FOUNDING, ids=name_of)
def test_a_founding_fault_gets_its_pattern(faulty, program, words):
    assert pattern(program, faulty) == words


def test_the_bias_alone_is_named_even_if_shrinking_took_the_bias_away(tmp_path):
    with checker_for("torch:cpu", planted.preload(tmp_path, *planted.FOUNDING)) as checker:
        assert pattern(depthwise(2), checker) == "the result is the bias alone"
        assert pattern(depthwise(2, bias=full(2)), checker) == "the result is the bias alone"


def test_onnx_faults_get_the_same_patterns(faulty_onnx):
    wide = call("Conv", X=full(1, 1, 1), W=of(np.arange(65537).reshape(-1, 1, 1) % 7 + 1))
    assert (
        pattern(wide, faulty_onnx) == "channel 65536 is written to channel 0; the last channel is left at 0"
    )
    assert pattern(ONNX_PADDED, faulty_onnx) == f"`pads` {FIRST_FOR_ALL}"
    constant = call("Conv", X=full(1, 1, 1, constant=True), W=full(1, 1, 1))
    assert pattern(constant, faulty_onnx) == "the backend accepts the program, then throws when it is run"


def test_an_operator_computed_by_the_rules_of_another_opset_is_named(tmp_path):
    program = replace(call("Softmax", input=full(1, 1, 2), axis=1), opsets={"": 11})
    with checker_for("onnxruntime", planted.preload(tmp_path, "ort_assumes_opset_13")) as checker:
        assert pattern(program, checker).startswith("computed as opset 13 defines it")


@pytest.mark.parametrize(("program", "words"), OTHERS, ids=name_of)
def test_each_pattern_is_named_where_it_is_planted(faulty, program, words):
    assert words in pattern(program, faulty)


@pytest.mark.parametrize("program", NEAR_MISSES, ids=name_of)
def test_a_guess_that_fits_only_the_shrunk_case_is_not_printed(faulty, program):
    assert pattern(program, faulty) == UNKNOWN


def test_an_overflow_is_not_blamed_on_bits_that_are_misread(faulty):
    program = call("soft_margin_loss", self=of([-10], "float16"), target=of([2], "float16"))
    assert pattern(program, faulty) == "every wrong element is inf"


def test_nan_at_each_low_element_is_not_blamed_on_its_row(faulty):
    assert pattern(call("logcumsumexp", self=of([-60]), dim=0), faulty) == "every wrong element is NaN"


def test_an_attribute_is_not_called_ignored_if_another_value_of_it_has_an_effect(faulty):
    assert "ignored" not in pattern(call("pow.Tensor_Scalar", self=of([4]), exponent=0.5), faulty)


def test_a_minimum_that_starts_at_zero_is_not_blamed_on_one_element(faulty):
    assert "left out" not in pattern(call("amin", self=full(37, dtype="uint8"), dim=(0,)), faulty)


def test_running_out_of_time_is_not_taken_for_having_no_pattern(faulty, monkeypatch):
    outcome = faulty.check(OUT_DTYPE)
    monkeypatch.setattr(faulty, "deadline", time.monotonic())
    with pytest.raises(OutOfTime):
        name_pattern(OUT_DTYPE, outcome, faulty)


def test_the_switch_that_cures_is_found_and_leaves_no_trace(faulty):
    program = padded_conv((0, 1))
    switch = find_switch(program, faulty)
    assert "mkldnn" in str(switch)
    assert faulty.check(program, options=switch).verdict is Verdict.OK
    assert faulty.check(program).verdict is Verdict.WRONG


def test_a_coarse_switch_stands_if_no_finer_one_cures(faulty_onnx):
    assert find_switch(ONNX_PADDED, faulty_onnx) == {"graph_optimization_level": "ORT_DISABLE_ALL"}


def test_the_finest_switch_is_preferred_and_may_need_a_new_process(faulty_onnx, monkeypatch):
    off = {"graph_optimization_level": "ORT_DISABLE_ALL"}
    finest = {"options": {**off, "enable_mem_reuse": "0"}, "restart": True}
    switches = [
        {"options": {"graph_optimization_level": "nonsense"}},  # declined, which is no cure
        {"options": off, "finer": [{"options": {"enable_mem_pattern": "0"}}, finest]},
    ]
    monkeypatch.setattr(Checker, "backend", replace(faulty_onnx.backend, switches=switches))
    assert find_switch(ONNX_PADDED, faulty_onnx) == finest["options"]


def test_no_switch_is_credited_with_a_fault_that_stays_or_passes_by_luck(faulty):
    assert find_switch(OUT_DTYPE, faulty) == {}
    assert not any(find_switch(call("sigmoid", self=full(1)), faulty) for _ in range(10))


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (OUT_DTYPE, "the same case is right in float32"),
        (call("add.Tensor", self=of([1], "int64"), other=of([1])), "the same case is right in float32"),
        (call("cosh", self=HALF), "the same case is wrong in float32 too"),
        (call("cosh", self=full(1)), "the case is in float32 already"),
        (call("bitwise_not", self=of([1], "int32")), "the case has no float32 form"),
    ],
    ids=name_of,
)
def test_the_control_says_how_the_case_fares_in_float32(faulty, program, words):
    assert float32_control(program, faulty) == words
