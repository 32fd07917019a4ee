"""The text of a generated guards file."""

import numpy as np
import pytest
import torch

from opvet._diagnose.finding import Finding, Releases
from opvet._judge import Outcome, Verdict
from opvet._program import Node, Program, Ref, Tensor
from opvet._program.trigger import Trigger
from opvet._remedy.aten.kernels import FaultyKernel
from opvet._remedy.aten.plans import GuardPlan
from opvet._remedy.aten.rewriting import LAST_RESORT
from opvet._report.guards import guards_source
from opvet._report.target import Target


def generated(values, releases=None):
    """The guard for a fault of `clone` on these values. It is not installed."""
    node = Node("aten.clone", {"self": Ref("x")}, ("y",))
    call = Program("aten", {"x": Tensor.of(values)}, (node,), ("y",))
    finding = Finding("clone-1", call, Outcome(Verdict.WRONG), releases=releases)
    plan = GuardPlan(
        FaultyKernel(finding, Trigger.of(call), call, finding.outcome), LAST_RESORT, [call], None, ""
    )
    source = guards_source([("clone", plan)], Target("torch:cpu", {"torch": "2.3"}), standalone=False)
    names = {}
    exec(source.replace("guard.install(", "guards = ("), names)
    (guard,) = names["guards"]
    return guard


def test_a_guard_carries_the_bisected_range():
    guard = generated([1.0], Releases("torch", "2.3", "2.4", "2.2", "2.5"))
    assert (guard.package, guard.since, guard.fixed_in) == ("torch", "2.2", "2.5")


@pytest.mark.parametrize("dtype", ["float32", "bool", "int8", "uint16", "uint64"])
@pytest.mark.parametrize("values", [[1, 1, 1], [0, 1, 2], range(99)], ids=["uniform", "few", "many"])
def test_a_probe_builds_its_operand_with_pytorch_alone(values, dtype):
    operand = generated(np.array(values, dtype)).probe(torch.device("cpu"))["self"]
    assert (operand.shape, operand.dtype) == ((len(values),), getattr(torch, dtype))
