"""A call that was copied out of a running program, as a Program with a verdict."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..._backends.worker.live.messages import Operand, WatchedCall
from ..._dialects import Precision, Tag, aten, operator_named
from ..._dialects.aten.call_sites import DIRECT
from ..._dialects.aten.schema import lookup, without_defaults, written
from ..._errors import InvalidProgram, NoReference
from ..._judge import Outcome, Symptom, Verdict, judge
from ..._program import GRADIENT, Layout, Node, Program, Ref, Tensor, dtypes, edits, store
from ..._program.graph import refs_in


def tensor_of(entry: Operand) -> Tensor:
    """An operand that was copied out, as an input of a Program."""
    values = entry["values"]
    if "rows" in entry:  # the others are not read
        values = np.zeros((entry["of"], *values.shape[1:]), values.dtype)
        values[entry["rows"]] = entry["values"]
    layout = Layout.of(values.shape, entry["strides"], entry["offset"])
    # Past a few cache lines, the offset into a large buffer would only cost memory.
    layout = replace(layout, offset=layout.offset and (layout.offset - 1) % 1024 + 1)
    return Tensor.of(values, layout=layout, private=True)


def program_of(call: WatchedCall) -> Program:
    """The call, with its backward pass if that was followed. Raises InvalidProgram."""
    inputs = {_input(place): tensor_of(entry) for place, entry in enumerate(call["inputs"])}
    declared = lookup(call["op"], call["variant"])
    args = without_defaults(declared, {key: store.read_arg(arg) for key, arg in call["args"].items()})
    node = Node(call["op"], args, (), call["variant"], call["place"], via=DIRECT).renamed(_input)
    if "results" in call:
        made = [values is not None for values in call["results"]]
    else:  # it never returned
        made = ["Tensor" in kind for kind in declared.returns]
    node = replace(node, outputs=tuple(f"y{place}" if is_made else "" for place, is_made in enumerate(made)))
    forward = Program("aten", inputs, (node,), tuple(filter(None, node.outputs)))
    return _with_backward(forward, call) if "seeds" in call else forward


def outcome_of(program: Program, call: WatchedCall) -> Outcome:
    """The verdict on what the program itself got. Nothing is run again but the reference."""
    if not all(np.isfinite(dtypes.widen(seed)).all() for seed in call.get("seeds", {}).values()):
        return Outcome(Verdict.UNDECIDED, "the incoming gradient had overflowed")
    changed = {_input(place): values for place, values in call["changed"].items()}
    if _writes_unannounced(program, changed):
        return Outcome(Verdict.UNDECIDED, "it updates an operand that its schema calls constant")
    try:
        expected = aten.evaluate(program)
    except (InvalidProgram, NoReference) as error:
        return Outcome(Verdict.UNDECIDED, f"no reference: {error}")
    actual = {
        **{name: tensor.values for name, tensor in program.inputs.items()},
        **changed,
        **{f"y{place}": values for place, values in enumerate(call["results"]) if values is not None},
        **{f"grad{place}": _sum(parts) for place, parts in call.get("gradients", {}).items()},
    }
    actual = {name: actual[name] for name in expected.values}
    spoilt = [name for name in changed if name not in actual and "seeds" not in call]
    damage = (Symptom.INPUT_CHANGED, spoilt[0]) if spoilt else None
    outcome = judge(program, expected, actual, Precision(**call["precision"]), damage=damage)
    return outcome if call["device"] == "cpu" else _unless_private(call["op"], outcome)


def _unless_private(op: str, outcome: Outcome) -> Outcome:
    """PyTorch promises nothing about its private operators: CUDA's fused encoder layer has another GELU."""
    # The device chooses the form of what is saved for backward, and so of what a backward kernel gives.
    other_form = op.endswith("_backward") and outcome.symptom in (Symptom.SHAPE, Symptom.DTYPE)
    if outcome.verdict.faulty and (Tag.PRIVATE in operator_named(op).tags or other_form):
        return Outcome(Verdict.UNDECIDED, "it differs from the CPU's, as a private operator may")
    return outcome


def _input(place: object) -> str:
    return f"x{place}"


def _targets(node: Node) -> set[str]:
    return {ref.name for key in written(node) for ref in refs_in(node.args.get(key))}


def _with_backward(forward: Program, call: WatchedCall) -> Program:
    (node,) = forward.nodes
    sources = [_input(place) for place in call["gradients"]]
    seeds = {f"seed{place}": Tensor.of(values, private=True) for place, values in call["seeds"].items()}
    # Autograd lets nothing write to a leaf, and in the program these were none.
    copies = {name: f"{name}_copy" for name in sources if name in _targets(node)}
    clones = [Node("aten.clone", {"self": Ref(name)}, (copy,)) for name, copy in copies.items()]
    args = {"outputs": [f"y{place}" for place in call["seeds"]], "inputs": sources, "grad_outputs": seeds}
    gradients = tuple(f"grad{place}" for place in call["gradients"])
    backward = Node(GRADIENT, {key: tuple(map(Ref, names)) for key, names in args.items()}, gradients)
    program = edits.with_inputs(edits.with_fields(forward, sources, requires_grad=True), seeds)
    nodes = (*clones, node.renamed(lambda name: copies.get(name, name)), replace(backward, name=node.name))
    return replace(program, nodes=nodes, outputs=gradients)


def _sum(parts: Sequence[np.ndarray]) -> np.ndarray:
    """An input that is used more than once gets a gradient from each use."""
    if len(parts) == 1:
        return parts[0]
    with np.errstate(all="ignore"):
        return dtypes.convert(np.asarray(sum(map(dtypes.widen, parts))), dtypes.name_of(parts[0].dtype))


def _writes_unannounced(program: Program, changed: Mapping[str, np.ndarray]) -> bool:
    """Whether the stock kernel, too, changes an input that the call is not known to write to."""
    copies = {
        name: Tensor.of(program.inputs[name].values.copy())
        for name in changed
        if len(program.nodes) == 1 and name not in _targets(program.nodes[0])
    }
    if copies:
        aten.stock(edits.with_inputs(program, copies))  # which shares their memory
    return any(
        copy.values.tobytes() != program.inputs[name].values.tobytes() for name, copy in copies.items()
    )
