"""The plan of a sweep on a backend that lowers."""

from dataclasses import replace
from itertools import islice

import numpy as np
import torch

from opvet._backends import Description
from opvet._cases.plan import SweepRequest, plan
from opvet._cases.variations.core_operators import comes_down_to
from opvet._dialects.aten.record import record
from opvet._program import GRADIENT, store
from opvet._program.rounds import ROUNDS, in_rounds

AXES = {"storage": ["buffer"], "packing": ["height", "channels"]}
BACKEND = Description("aten", "gpu", {}, fuses=True, lowers=True, axes=AXES)


def programs(backend, count):
    cases = plan(SweepRequest(ops=["aten.conv2d"], cases=count), backend, 0).cases()
    return list(filter(None, (case.build() for case in islice(cases, count))))


def test_cases_are_as_a_deployed_model_has_them_and_go_along_each_axis():
    built = programs(BACKEND, 3000)
    assert not any(GRADIENT in program.ops for program in built)
    assert all(tensor.layout.plain for program in built for tensor in program.inputs.values())
    weights = [program.inputs["w"].constant for program in built if "w" in program.inputs]
    assert 0.8 < sum(weights) / len(weights) < 1
    assert {key for program in built for key in program.options} == set(AXES)
    assert sum(not program.options for program in built) > len(built) / 3


def test_half_precision_is_asked_only_of_cases_that_fit_its_range():
    built = programs(replace(BACKEND, axes={"force_fp16": ["True"]}), 650)
    halved = [program for program in built if program.options and "float" in program.inputs["x"].dtype]
    assert halved
    assert all(np.abs(program.inputs["x"].values.astype(complex)).max(initial=0) < 256 for program in halved)


def test_cases_that_differ_only_in_fed_values_share_the_graph_of_a_pack():
    built = programs(BACKEND, 60)
    rounds = in_rounds(built, lambda program: program)
    assert len(rounds) == ROUNDS and {program for each in rounds for program in each} == set(built)
    for first, other in zip(rounds[0], rounds[-1], strict=True):
        assert first.nodes == other.nodes
        for name, tensor in first.inputs.items():
            assert (tensor.shape, tensor.dtype) == (other.inputs[name].shape, other.inputs[name].dtype)
            assert tensor is other.inputs[name] or not tensor.constant


def test_a_case_keeps_its_options_when_it_is_stored():
    program = replace(programs(BACKEND, 1)[0], options={"storage": "buffer"})
    assert store.from_text(store.to_text(program)).options == {"storage": "buffer"}


def test_an_operator_counts_as_taken_if_all_that_it_decomposes_into_is():
    silu = record(torch.nn.functional.silu, [torch.ones(3)]).program
    assert comes_down_to(silu, {"aten.sigmoid", "aten.mul"})
    assert not comes_down_to(silu, {"aten.mul"})
