import random
from itertools import islice

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from opvet._cases import factors
from opvet._cases.borrowed import rounds
from opvet._cases.borrowed.sample import BorrowedSample
from opvet._cases.case import Selection
from opvet._cases.variations import aten_forms, calls, extents, layouts, operands, variations
from opvet._cases.variations.extents import MOST_ELEMENTS
from opvet._cases.variations.outline import outline_of
from opvet._dialects import try_evaluate
from opvet._dialects.aten.record import record
from opvet._program import GRADIENT, Node, Program, Ref, Tensor


def call(function, *operands):
    generator = torch.Generator().manual_seed(0)
    tensors = [
        torch.randn(each, generator=generator) if isinstance(each, tuple) else each for each in operands
    ]
    return record(function, tensors).program


def valid(change, program, tries=12):
    changed = (change(program, random.Random(seed)) for seed in range(tries))
    return [one for one in changed if one and outline_of(one)]


def operand(program, key):
    return program.inputs[program.nodes[0].args[key].name]


REDUCE_MAX = Program(
    "onnx",
    {"x": Tensor((2, 3, 4), "float32"), "axes": Tensor.of([1], constant=True)},
    (Node("ReduceMax", {"data": Ref("x"), "axes": Ref("axes"), "keepdims": 0}, ("y",)),),
    ("y",),
    {"": 20},
)
ONNX_CALLS = [
    REDUCE_MAX,
    Program(
        "onnx",
        {"a": Tensor((3, 4), "float32"), "b": Tensor((3, 4), "float32")},
        (Node("Add", {"A": Ref("a"), "B": Ref("b")}, ("y",)),),
        ("y",),
        {"": 20},
    ),
]
ATEN_CALLS = [call(torch.add, (3, 4), (3, 4)), call(lambda x: x.cumsum(1), (2, 3, 2, 4))]
FOR_SAMPLES = (
    extents.product_past_a_limit,
    extents.with_a_remainder,
    extents.of_higher_rank,
    extents.emptied,
    calls.along_another_axis,
    operands.in_another_dtype,
    operands.with_unusual_values,
    operands.with_mixed_dtypes,
)


def planned(program):
    """The valid ones among the first cases that a sweep makes of this sample."""
    sample = BorrowedSample.of(program, ["float16", "float64"])
    built = (case.build() for case in islice(rounds.cases(Selection("aten"), [[sample]], "test"), 30))
    return [one for one in built if one and outline_of(one)]


@pytest.mark.parametrize(
    ("varying", "programs"),
    [
        pytest.param(varying, programs, id=f"{programs[0].dialect} {varying.label}")
        for programs in (ATEN_CALLS, ONNX_CALLS)
        for varying in variations(programs[0].dialect)
    ],
)
def test_every_variation_gives_other_valid_calls(varying, programs):
    assert any(one is not program for program in programs for one in valid(varying, program, 6))


@pytest.mark.parametrize("change", FOR_SAMPLES, ids=lambda change: change.__name__)
def test_every_change_of_a_sample_gives_other_valid_calls(change):
    assert any(one is not program for program in ATEN_CALLS for one in valid(change, program, 6))


LAYOUTS = list(layouts.possible((2, 2, 2, 2)))


@pytest.mark.parametrize("kind", LAYOUTS)
def test_each_kind_of_layout_has_strides_of_its_own(kind):
    def placed(kind):
        ((_, x),) = layouts.laid_out(None, kind, ATEN_CALLS[1], random.Random(1)).inputs.items()
        return x.layout.strides(x.shape), x.layout.offset

    assert [other for other in LAYOUTS if placed(other) == placed(kind)] == [kind]


def test_a_result_that_grows_faster_than_its_inputs_stays_small():
    grown = valid(
        lambda program, rng: extents.with_any_extent(program, 4097, rng), call(torch.diag_embed, (2, 3))
    )
    assert grown
    assert all(
        value.data.size <= MOST_ELEMENTS for one in grown for value in try_evaluate(one).values.values()
    )


def test_the_other_extents_shrink_to_let_one_pass_65536():
    program = call(torch.mm, (40, 50), (50, 30))
    grown = extents.with_extent(program, next(iter(program.inputs)), 1, 65_537, random.Random(0))
    assert operand(grown, "self").shape[1] == operand(grown, "mat2").shape[0] == 65_537


def test_a_long_window_gets_no_twin_whose_other_dilation_would_square_its_work():
    def twins(taps):
        program = call(lambda x, w: F.conv1d(x, w, dilation=3), (1, 1, 3 * taps), (1, 1, taps))
        return calls.after_a_near_twin(program, random.Random(1))

    assert twins(5).earlier and twins(65_537) is None


def test_boundaries_stay_sorted():
    program = call(torch.bucketize, (3, 4), torch.linspace(-1, 1, 5))
    changed = planned(program)
    assert len(changed) > 15
    assert all((np.diff(operand(one, "boundaries").values.astype(float)) >= 0).all() for one in changed)


def test_probabilities_stay_probabilities():
    program = call(F.binary_cross_entropy, *torch.rand(2, 3, 4, generator=torch.Generator().manual_seed(0)))
    changed = planned(program)
    assert len(changed) > 15
    for one in changed:
        values = operand(one, "target").values.astype(float)
        assert ((values >= 0) & (values <= 1)).all()


def test_a_resized_matrix_is_positive_definite_and_well_conditioned():
    grown = valid(extents.with_a_remainder, call(torch.linalg.cholesky, torch.eye(3)))
    assert max(one.elements for one in grown) > 100
    assert all(np.linalg.cond(operand(one, "self").values) < 10 for one in grown)


def test_a_tensor_that_is_written_never_overlaps_itself():
    for written in (
        *valid(aten_forms.in_place, ATEN_CALLS[0], 1),
        *valid(aten_forms.into_out, ATEN_CALLS[0]),
    ):
        assert not any(
            layouts.laid_out(name, "broadcast", written, random.Random(0)) for name in written.inputs
        )
        laid_out = [operands.in_another_layout(written, random.Random(seed)) for seed in range(20)]
        assert not any(tensor.layout.broadcast for one in laid_out for tensor in one.inputs.values())


def test_backward_asks_for_different_subsets_and_meets_no_tie():
    changed = valid(aten_forms.backward, call(torch.maximum, torch.ones(3, 4), torch.ones(3, 4)))
    assert all(one.nodes[-1].op == GRADIENT for one in changed)
    assert len({one.nodes[-1].args["inputs"] for one in changed}) == 3
    assert not any((operand(one, "self").values == operand(one, "other").values).any() for one in changed)


def test_one_operand_is_always_left_for_run_time():
    changed = valid(operands.with_constants, ONNX_CALLS[1])
    assert {tuple(t.constant for t in one.inputs.values()) for one in changed} == {
        (False, True),
        (True, False),
    }


def test_an_input_becomes_the_attribute_that_it_was_in_an_older_opset():
    older = calls.at_opset(REDUCE_MAX, 13)
    assert older.nodes[0].args["axes"] == (1,)
    assert np.array_equal(try_evaluate(older).values["y"].data, try_evaluate(REDUCE_MAX).values["y"].data)


def test_no_integer_is_divided_by_zero():
    inputs = {"a": Tensor((40,), "int32"), "b": Tensor.of(np.full(40, 3, np.int32))}
    program = Program(
        "onnx", inputs, (Node("Div", {"A": Ref("a"), "B": Ref("b")}, ("y",)),), ("y",), {"": 20}
    )
    steps = [(operands.with_unusual_values, False)]
    changed = [factors.changed(program, steps, seed) for seed in range(30)]
    assert all(one.inputs["b"].values.all() for one in changed)
    assert any(one.inputs["b"] is not program.inputs["b"] for one in changed)


def test_the_earlier_calls_of_a_long_filter_keep_its_extents():
    program = record(torch.conv1d, [torch.ones(1, 1, 4099), torch.ones(1, 1, 4097)]).program
    earlier = [each for seed in range(8) for each in calls.repeated(program, random.Random(seed)).earlier]
    assert {each.elements for each in earlier} == {program.elements}
