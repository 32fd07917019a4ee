"""Diagnoses of calls whose operands are optional, or come in lists."""

import planted
import pytest
from diagnosing import diagnose_next

from opvet._backends import BackendSpec, Worker
from opvet._backends.check import Checker
from opvet._diagnose.finding_set import FindingSet
from opvet._diagnose.grouping import groups
from opvet._errors import InvalidProgram
from opvet._program import Layout, Node, Program, Recipe, Ref, Tensor
from opvet._program.facts import Call, Fact

IGNORES_STRIDES = """
from planted.kernels import plant

@plant("_fused_sgd_")
def ignores_strides(call):
    dense = lambda tensors: [each.as_strided(each.shape, each.contiguous().stride()) for each in tensors]
    return call.run(x=dense(call.x), grads=dense(call.grads))

ignores_strides.install()
"""
SETTINGS = {"weight_decay": 0.0, "momentum": 0.0, "lr": 0.5, "dampening": 0.0}
FLAGS = dict.fromkeys(("nesterov", "maximize", "is_first_step"), False)


def step(strided="", shape=(3, 4)):
    shapes = {"a": (2,), "b": (3, 4), "a_grad": (2,), "b_grad": shape}
    inputs = {
        name: Tensor(own, "float32", Recipe("normal", seed), Layout(gaps=(0, 1) if name == strided else ()))
        for seed, (name, own) in enumerate(shapes.items())
    }
    lists = {
        "self": (Ref("a"), Ref("b")),
        "grads": (Ref("a_grad"), Ref("b_grad")),
        "momentum_buffer_list": (),
    }
    return Program("aten", inputs, (Node("aten._fused_sgd_", lists | SETTINGS | FLAGS, (), ""),), ())


@pytest.fixture(scope="module")
def checker(tmp_path_factory):
    path = tmp_path_factory.mktemp("plants") / "faults.py"
    path.write_text(planted.source() + IGNORES_STRIDES)
    with Checker(Worker(BackendSpec.parse("torch:cpu", preloads=[path]))) as checker:
        yield checker


def test_a_kernel_that_ignores_the_strides_of_all_its_lists_is_one_finding(checker):
    assert not checker.check(step()).verdict.faulty
    found = FindingSet()
    for program in (step("b"), step("b_grad")):
        found.add(program, checker.check(program), (), ())
    while found.pending:
        diagnose_next(found, checker, 600)
    (group,) = groups(found.findings)
    patterns = {each.pattern.partition(" are ignored")[0] for each in group}
    assert patterns == {"the strides of `self[1]`", "the strides of `grads[1]`"}


def test_lists_of_unlike_shapes_never_reach_a_fused_kernel(checker):
    with pytest.raises(InvalidProgram, match="grads must have one tensor of the right shape"):
        checker.check(step(shape=(3, 1)))


def test_the_values_of_an_optional_operand_are_no_attribute():
    inputs = {name: Tensor((2,), "float32", Recipe("uniform")) for name in ("self", "target", "weight")}
    node = Node("aten.binary_cross_entropy", {name: Ref(name) for name in inputs}, ("y",), "")
    call = Call(node, inputs, Program("aten", inputs, (node,), ("y",)))
    with pytest.raises(LookupError):
        Fact("attribute", "weight").read(call)
