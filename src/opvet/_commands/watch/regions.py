"""A run of a compiled region, as a Program with a verdict."""

from __future__ import annotations

from dataclasses import replace
from importlib import import_module

from ..._backends.worker.live.messages import RegionCall, WatchedRegion
from ..._dialects import Precision, aten
from ..._dialects.aten.schema import lookup, without_defaults, written
from ..._errors import InvalidProgram, NoReference
from ..._judge import Outcome, Symptom, Verdict, judge
from ..._program import Node, Program, Ref, dtypes, edits, store
from .calls import tensor_of


def judge_region(region: WatchedRegion) -> tuple[Program, Outcome]:
    """The region and its verdict; or if that is `wrong`, the part that gives its first wrong result.

    Raises InvalidProgram.
    """
    program = _program_of(region)
    outcome = _outcome_of(program, region)
    passed = 0  # so many outputs are right. They are in the graph's order, so an error spreads from the first
    while outcome.verdict is Verdict.WRONG and outcome.subject in program.outputs:
        before = program.outputs[passed : program.outputs.index(outcome.subject)]
        if not before:
            return _part(program, (outcome.subject,)), outcome
        half = before[: (len(before) + 1) // 2]
        if (earlier := _outcome_of(_part(program, half), region)).verdict is Verdict.WRONG:
            outcome = earlier
        else:
            passed += len(half)
    return program, outcome


def _program_of(region: WatchedRegion) -> Program:
    inputs = {name: tensor_of(entry) for name, entry in region["operands"].items()}
    nodes = []
    for name, entry in region["taken"].items():
        if dtypes.is_float((tensor := tensor_of(entry)).dtype):
            # A fused kernel may have gone on with it before it was rounded. Adding 0 gives the room for that.
            inputs[f"{name}__stored"] = tensor
            nodes.append(Node("aten.add", {"self": Ref(f"{name}__stored"), "other": 0}, (name,), "Tensor"))
        else:
            inputs[name] = tensor
    nodes += map(_node_of, region["calls"])
    outputs = tuple(name for node in nodes for name in node.outputs if name in region["outputs"])
    writes = [name for node in nodes if written(node) for name in node.outputs]
    if not (kept := edits.needed(nodes, [*outputs, *writes])):
        raise InvalidProgram("none of its results can be computed")
    return edits.pruned(Program("aten", inputs, tuple(kept), outputs))


def _node_of(call: RegionCall) -> Node:
    try:
        declared = lookup(call["op"], call["variant"])
    except InvalidProgram:
        import_module("torch._inductor.inductor_prims")  # Inductor's own operators; importing takes seconds
        declared = lookup(call["op"], call["variant"])
    args = without_defaults(declared, {key: store.read_arg(arg) for key, arg in call["args"].items()})
    return Node(call["op"], args, tuple(call["outputs"]), call["variant"], call["place"])


def _part(program: Program, outputs: tuple[str, ...]) -> Program:
    """A compiled graph writes to its inputs only at its end, so no output needs such a node."""
    return edits.pruned(replace(program, nodes=tuple(edits.needed(program.nodes, outputs)), outputs=outputs))


def _outcome_of(program: Program, region: WatchedRegion) -> Outcome:
    try:
        expected = aten.evaluate(program)
    except (InvalidProgram, NoReference) as error:
        return Outcome(Verdict.UNDECIDED, f"no reference: {error}")
    actual = {**region["written"], **region["outputs"]}
    actual = {name: actual[name] for name in expected.values}
    outcome = judge(program, expected, actual, Precision(**region["precision"]))
    if region["device"] != "cpu" and outcome.symptom in (Symptom.SHAPE, Symptom.DTYPE):
        return Outcome(Verdict.UNDECIDED, "a result has another form than on the CPU, as a saved one may")
    return outcome
