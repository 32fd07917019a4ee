"""The covering design, and the measure of the pairs of conditions that cases meet."""

import pickle
import random
from itertools import combinations, islice

import numpy as np
import pytest
import torch

from opvet._cases import cover, giant, graphs
from opvet._cases.borrowed import rounds
from opvet._cases.borrowed.sample import BorrowedSample
from opvet._cases.case import Selection
from opvet._cases.conditions import MetPairs, conditions_of
from opvet._cases.design import Design
from opvet._cases.families import FAMILIES
from opvet._dialects import try_evaluate
from opvet._dialects.aten.record import record
from opvet._program import dtypes, store
from opvet._program.recipes import value_classes

SOURCE = cover.source("families", FAMILIES)
LEVELS = dict.fromkeys(range(6), 1.0)


def built(cases, count):
    return list(filter(None, (case.build() for case in islice(cases, count))))


def of_operator(op, count, dialect="onnx", seed=0):
    return built(SOURCE.cases(Selection(dialect, seed, frozenset({op}))), count)


@pytest.mark.parametrize("seed", range(3))
def test_a_design_meets_nearly_all_pairs_in_far_fewer_cases_than_chance_does(seed):
    design, rng = Design(random.Random(seed)), random.Random(seed)
    chosen, drawn = set(), set()
    for _ in range(54):  # no design can do with fewer than 36
        chosen |= set(combinations([(factor, design.choose(factor, LEVELS)) for factor in "abcde"], 2))
        drawn |= set(combinations([(factor, rng.randrange(6)) for factor in "abcde"], 2))
        design.end_case()
    assert len(chosen) > 0.92 * 360 > 0.85 * 360 > len(drawn)


def test_a_pair_that_was_hidden_is_tried_again():
    design = Design(random.Random(0))
    for level, hiding in ((0, None), (0, None), (1, ("values", "nan")), (1, ("values", "nan"))):
        for factor, own in (("dtype", "half"), ("size", level), ("values", hiding and "nan")):
            design.choose(factor, {own: 1})
        design.end_case(hiding)
    design.choose("dtype", {"half": 1})
    assert design.choose("size", {0: 1, 1: 1}) == 1


def test_conditions_are_read_from_the_program():
    x = torch.ones(33, 4, dtype=torch.half).T
    op, *conditions = conditions_of(record(lambda x: x.cumsum_(0), [x]).program)
    assert op == "aten.cumsum"
    assert set(conditions) >= {
        "kernel=in-place",
        "dtype=float16",
        "layout 0=transposed",
        "size=up to 64",
        "remainder=True",
        "dim=first",
    }


def test_pairs_are_counted_once_and_within_each_operator():
    met = MetPairs()
    cases = [("f", "a=1", "b=1", "c=1"), ("f", "a=2", "b=2"), ("f", "a=1", "c=1"), ("g", "a=1", "b=1")]
    assert [met.add(*case) for case in cases] == [True, True, False, True]
    assert met.counts() == {"f": (4, 8), "g": (1, 1)}


def meetings(programs):
    return {pair for program in programs for pair in combinations(sorted(conditions_of(program)[1:]), 2)}


def assert_kernels_meet_layouts_and_dtypes(programs):
    met = meetings(programs)
    for kernel in ("forward", "backward", "out"):
        assert {(f"kernel={kernel}", f"layout 0={kind}") for kind in ("transposed", "sliced")} <= met
        assert ("dtype=float16", f"kernel={kernel}") in met
    assert {("dtype=float16", "size=up to 2^10"), ("layout 0=transposed", "size=up to 2^10")} <= met


def test_an_operator_of_low_weight_soon_meets_its_pairs():
    assert_kernels_meet_layouts_and_dtypes(of_operator("aten.logcumsumexp", 250, "aten"))


def test_an_operator_that_has_only_a_sample_soon_meets_its_pairs_and_can_be_built_elsewhere():
    program = record(lambda x: x.renorm(2, 0, 1.0), [torch.ones(3, 4)]).program
    sample = BorrowedSample("aten.renorm", "float32", ("float16", "float64"), lambda: program)
    assert_kernels_meet_layouts_and_dtypes(built(rounds.cases(Selection("aten"), [[sample]], "test"), 130))
    for case in islice(SOURCE.cases(Selection("aten", ops=frozenset({"aten.tril"}))), 20):
        here, there = case.build(), pickle.loads(pickle.dumps(case.build))()
        assert (here and store.to_text(here)) == (there and store.to_text(there))


def test_the_first_case_of_a_function_holds_every_kind_of_float():
    x = of_operator("Asinh", 1)[0].inputs["x"].values
    assert np.isnan(x).any() and {np.inf, -np.inf, 0.5} <= set(x.ravel())
    assert (np.isfinite(x) & (x < -1e20)).any() and np.signbit(x[x == 0]).any()


@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMean", "ReduceL1", "ReduceProd", "CumSum"])
def test_a_reduction_gives_integers_that_a_double_cannot_hold(op):
    programs = [each for each in of_operator(op, 150) if each.inputs["x"].dtype == "int64"]
    results = [found.values["y"].data for each in programs if (found := try_evaluate(each))]
    assert any((result.astype(np.float64).astype(np.int64) != result).any() for result in results)


def test_a_mean_in_half_precision_has_a_sum_that_leaves_the_range():
    halves = [
        each.inputs["x"] for each in of_operator("ReduceMean", 150) if each.inputs["x"].dtype == "float16"
    ]
    sums = [dtypes.widen(x.values).sum(int(np.argmax(x.shape))) for x in halves if max(x.shape) > 4000]
    assert any((np.isfinite(total) & (total > 65504)).any() for total in sums)


def test_a_maximum_meets_rows_of_nothing_but_minus_infinity():
    recipe = value_classes("float32")["mostly -inf"]
    programs = [each for each in of_operator("ReduceMax", 200) if each.inputs["x"].data.kind == recipe.kind]
    results = [found.values["y"].data for each in programs if (found := try_evaluate(each))]
    assert any(np.isneginf(result).any() for result in results)


def test_a_graph_tries_several_pairs_of_steps_at_once():
    cases = islice(graphs.source(around=False).cases(Selection("onnx")), 300)
    chains = built((case for case in cases if case.label.startswith("after")), 300)
    assert sum(len(program.outputs) for program in chains) > 2 * len(chains)


def test_the_first_giant_cases_have_backward_passes_inner_axes_and_rare_operators():
    cases = list(islice(giant.source(float("inf")).cases(Selection("aten")), 330))
    described = set(SOURCE.operators("aten"))
    assert sum("backward" in case.label for case in cases) > 50
    assert sum("leading" not in case.label for case in cases) > 80
    assert sum(case.ops[0] not in described for case in cases) > 50
    assert {"aten.layer_norm", "aten.cummax", "aten.upsample_nearest1d"} <= {case.ops[0] for case in cases}


def test_a_long_search_has_its_extremes_in_the_last_tile():
    long = [each.inputs["x"] for each in of_operator("ArgMax", 40) if max(each.inputs["x"].shape) > 2**16]
    places = [np.abs(x.values).argmax(int(np.argmax(x.shape))).min() for x in long if x.dtype == "float32"]
    assert max(places) >= 2**16 - 1


def test_attention_soon_gets_its_operands_as_a_model_gives_them():
    programs = of_operator("aten.scaled_dot_product_attention", 60, "aten")
    as_in_models = [each for each in programs if each.inputs["q"].layout.order == (0, 2, 1, 3)]
    assert len(as_in_models) > 1
    assert sum(each.nodes[0].args["is_causal"] for each in programs) > 5


def test_many_products_have_several_extents_past_a_tile():
    shapes = [{*each.inputs["a"].shape, *each.inputs["b"].shape} for each in of_operator("Gemm", 60)]
    assert sum(sum(extent > 16 for extent in shape) > 1 for shape in shapes) > 6


def test_a_normalisation_in_half_precision_has_squares_that_leave_the_range():
    inputs = [each.inputs["x"] for each in of_operator("LayerNormalization", 60)]
    assert any(x.dtype == "float16" and x.size and np.abs(x.values).max() > 256 for x in inputs)


def test_a_kernel_gets_more_cases_than_a_formula_of_other_operators():
    programs = [record(call, [torch.ones(3, 4)]).program for call in (torch.fliplr, torch.logit)]
    samples = [BorrowedSample(each.ops[0], "float32", (), lambda each=each: each) for each in programs]
    ops = [case.ops[0] for case in islice(rounds.cases(Selection("aten"), [samples], "test"), 60)]
    assert ops.count("aten.logit") > 2 * ops.count("aten.fliplr") > 0


def test_a_number_that_the_samples_leave_alone_is_changed():
    program = record(torch.ops.aten.huber_loss, [torch.ones(3), torch.zeros(3)]).program
    sample = BorrowedSample("aten.huber_loss", "float32", (), lambda: program)
    calls = built(rounds.cases(Selection("aten"), [[sample]], "test"), 30)
    assert len({each.nodes[0].args.get("delta", 1.0) for each in calls}) > 1


def test_indices_into_a_long_axis_reach_its_end():
    def reaches(program):
        return (
            program.inputs["table"].shape[0] > 2**16
            and program.inputs["index"].values.max(initial=0) >= 2**16
        )

    assert any(map(reaches, of_operator("aten.embedding", 150, "aten")))


def test_the_lists_of_a_fused_step_lie_alike():
    programs = of_operator("aten._fused_adamw_", 120, "aten")
    for program in programs:
        lists = (
            arg
            for key, arg in program.nodes[0].args.items()
            if isinstance(arg, tuple) and key != "state_steps"
        )
        for refs in zip(*filter(None, lists), strict=True):
            assert len({program.inputs[ref.name].layout for ref in refs}) == 1
    assert any(tensor.layout.order for program in programs for tensor in program.inputs.values())
