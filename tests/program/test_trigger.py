import json
import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from opvet._dialects import dialect
from opvet._known import phrases, schemas
from opvet._program import Layout, Node, Program, Ref, Tensor
from opvet._program.facts import Fact
from opvet._program.trigger import Condition, Trigger

KERNEL = Condition(Fact("role", "kernel", per_axis=True), "not in", (3, 5))
CHANNELS = Condition(Fact("role", "out_channels"), "!=", 0, modulus=4)
PADDING = Condition(Fact("unequal", "padding", default=0), "==", True)
TRIGGER = Trigger((("aten.conv2d",),), (KERNEL, CHANNELS, PADDING))


def convolution(weight, **attributes):
    inputs = {"x": Tensor((1, 1, 9, 9), "float32"), "w": Tensor(weight, "float32")}
    node = Node("aten.conv2d", {"input": Ref("x"), "weight": Ref("w"), **attributes}, ("y",))
    return Program("aten", inputs, (node,), ("y",))


def chain(extent, *ops):
    nodes = tuple(Node(op, {"self": Ref(f"v{i}")}, (f"v{i + 1}",)) for i, op in enumerate(ops))
    return Program("aten", {"v0": Tensor((extent,), "float32")}, nodes, nodes[-1].outputs)


@pytest.mark.parametrize(
    ("weight", "padding", "met"),
    [
        ((6, 1, 7, 7), (1, 2), True),
        ((6, 1, 3, 5), (1, 2), True),
        ((6, 1, 3, 3), (1, 2), False),
        ((8, 1, 7, 7), (1, 2), False),
        ((6, 1, 7, 7), (2, 2), False),
    ],
)
def test_a_trigger_and_its_python_predicate_agree(weight, padding, met):
    program = convolution(weight, padding=padding)
    arguments = {"weight": torch.empty(weight), "padding": list(padding), "groups": 1}
    assert TRIGGER.matches(program) is met
    assert eval(TRIGGER.source(program.nodes[0]), arguments) is met


@pytest.mark.parametrize(
    ("text", "met"),
    [
        ("out_channels == in_channels", [True, False, False]),
        ("out_channels != in_channels", [False, True, True]),
        ("in_channels < out_channels", [False, True, False]),
        ("weight.shape[0] >= weight.shape[1]", [True, True, False]),
    ],
)
def test_a_relation_means_the_same_in_a_known_file_in_json_and_in_a_guard(text, met):
    (way,) = map(schemas.bound, phrases.parse(text, ["aten.conv2d"]))
    assert str(way) == phrases.spell(way, ["aten.conv2d"]) == text
    assert Trigger.from_json(json.loads(json.dumps(way.to_json()))) == way
    for weight, expected in zip([(2, 2, 3, 3), (4, 2, 3, 3), (1, 2, 3, 3)], met, strict=True):
        program = convolution(weight)
        assert way.matches(program) is expected
        assert eval(way.source(program.nodes[0]), {"weight": torch.empty(weight), "groups": 1}) is expected


def power(shape, exponent=2.0, **layout):
    node = Node("aten.pow", {"self": Ref("x"), "exponent": exponent}, ("y",))
    return Program("aten", {"x": Tensor(shape, "float32", layout=Layout(**layout))}, (node,), ("y",))


@pytest.mark.parametrize(
    ("text", "inside", "outside"),
    [
        ("self.shape[2:].numel() == 1", power((2, 3)), power((2, 3, 1, 2))),
        ("self.shape[:-1].numel() >= 6", power((2, 3, 1)), power((9,))),
        ("self is expanded along axis -2", power((2, 3), broadcast=(0,)), power((2, 3), broadcast=(1,))),
        ("the operands' last axes are dense", power((2, 3), gaps=(1, 0)), power((2, 3), gaps=(0, 1))),
        ("self has other strides than a new tensor", power((1, 3), order=(1, 0)), power((2, 3), offset=1)),
        ("self has its axes in another order", power((2, 3), order=(1, 0)), power((1, 3), order=(1, 0))),
        ("exponent % 1 != 0", power((2,), -1.5), power((2,), 3.0)),
    ],
)
def test_a_condition_means_the_same_in_a_known_file_in_json_and_in_a_guard(text, inside, outside):
    (way,) = map(schemas.bound, phrases.parse(f"{text} and self.ndim >= 1", ["aten.pow"]))
    assert str(way) == phrases.spell(way, ["aten.pow"]) == f"{text} and self.ndim >= 1"
    assert Trigger.from_json(json.loads(json.dumps(way.to_json()))) == way
    for program, met in ((inside, True), (outside, False)):
        (node,), x = program.nodes, program.inputs["x"]
        arguments = {**node.args, "self": torch.empty_strided(x.shape, x.layout.strides(x.shape))}
        assert way.matches(program) is met
        assert eval(way.source(node), arguments) is met


def test_a_guard_tests_the_stride_along_the_axis_of_each_call():
    (way,) = phrases.parse("self is strided along the axis of the call", ["aten.cumsum"])
    for dim, met in ((0, True), (-1, False)):
        node = Node("aten.cumsum", {"self": Ref("x"), "dim": dim}, ("y",))
        assert way.matches(replace(power((2, 3)), nodes=(node,))) is met
        assert eval(way.source(node), {"self": torch.empty(2, 3), "dim": dim}) is met
    (way,) = phrases.parse("self is strided along the axis of the call", ["aten.sum"])
    source = way.source(Node("aten.sum", {"self": Ref("x"), "dim": (0,)}, ("y",)))
    met = [eval(source, {"self": torch.empty(2, 3), "dim": dim}) for dim in ([1, 0], None, [], [1])]
    assert met == [True, True, True, False]


def test_the_usual_ignore_index_counts_as_among_the_indices():
    (way,) = phrases.parse("ignore_index is among the indices", ["aten.cross_entropy_loss"])
    args = {"self": Ref("x"), "target": Ref("t"), "ignore_index": -100}
    node = Node("aten.cross_entropy_loss", args, ("y",))
    for target, met in (([-100, 2], True), ([0, 2], False)):
        inputs = {"x": Tensor.of(np.ones((2, 3))), "t": Tensor.of(target)}
        assert way.matches(replace(power((2, 3)), inputs=inputs, nodes=(node,))) is met
    assert way.source(node) == "True"


def test_an_infinity_is_beyond_a_bound_on_values():
    (way,) = phrases.parse("max(self) >= 44.5", ["aten.pow"])
    cases = (replace(power((1,)), inputs={"x": Tensor.of([value])}) for value in (math.inf, -math.inf))
    assert list(map(way.matches, cases)) == [True, False]


def test_a_trigger_reads_as_a_sentence_and_survives_json():
    assert str(TRIGGER) == "kernel not in (3, 5) and out_channels % 4 != 0 and padding is unequal per axis"
    assert repr(Trigger.from_json(json.loads(json.dumps(TRIGGER.to_json())))) == repr(TRIGGER)


def test_a_stored_trigger_cannot_carry_code_into_a_guard():
    data = TRIGGER.to_json()
    data["conditions"][2]["fact"]["arg"] = "print('hello')"
    with pytest.raises(ValueError, match="no fact"):
        Trigger.from_json(data)


def test_joined_nodes_are_found_inside_a_larger_program():
    trigger = Trigger.of(chain(3, "aten.neg", "aten.exp"))
    assert trigger.matches(chain(3, "aten.sin", "aten.neg", "aten.exp", "aten.cos"))
    assert not trigger.matches(chain(3, "aten.neg", "aten.sin", "aten.exp"))


def test_a_condition_on_a_value_between_nodes_needs_a_trace():
    trigger = Trigger((("aten.exp",),), (Condition(Fact("extent", "self", -1), ">=", 5),))
    long, short = (chain(extent, "aten.neg", "aten.exp") for extent in (5, 4))
    assert not trigger.matches(long)
    assert trigger.matches(long, partial(dialect("aten").trace, long))
    assert not trigger.matches(short, partial(dialect("aten").trace, short))


def test_a_trigger_of_many_unjoined_nodes_is_not_tried_in_every_order(monkeypatch):
    monkeypatch.setattr("opvet._program.trigger._MOST_TRIES", 1000)
    trigger = Trigger((("aten.neg",),) * 30)
    assert trigger.matches(chain(3, *["aten.neg"] * 30))
    assert not trigger.matches(chain(3, *["aten.neg"] * 29))
