"""The cases to look for faulty kernels in: a finding's own, and calls of related overloads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from ..._diagnose import spellings
from ..._diagnose.finding import Finding
from ..._dialects import try_evaluate
from ..._program import GRADIENT, Node, Program, Recipe, Ref, Tensor, edits, giant, roles
from ...guard._operator import OperatorHandle, siblings
from .rewriting import operator_of

_SMALL = 1 << 18  # elements


def known_cases(finding: Finding) -> list[Program]:
    """The finding's smallest case, and then the cases in which the fault was first seen."""
    return [
        case for case in (finding.program, *finding.also_seen) if giant.is_giant(case) or _results_of(case)
    ]


def neighbours(finding: Finding) -> list[Program]:
    """The smallest case and one of the user's, as calls of each related operator in each of its forms."""
    roots = [case for case in known_cases(finding) if len(case.nodes) == 1 and case.elements <= _SMALL]
    if finding.program.earlier or roots[:1] != [finding.program] or finding.program.nodes[0].op == GRADIENT:
        return []
    forms = [form for root in roots[:2] for form in _forms(root)]
    return [case for form in forms for case in (form, *filter(_results_of, _other_values(form)))]


def _other_values(program: Program) -> Iterator[Program]:
    """The call on other values. Those that show a fault in one operator may hide it in another."""
    names, number = roles.data_inputs(program), program.nodes[0].args.get("other")
    equal = Recipe("full", 0, 0, number if isinstance(number, int | float) else 1)
    for recipes in ([equal] * len(names), [Recipe("integers", seed, -2, 2) for seed in range(len(names))]):
        pairs = zip(names, recipes, strict=True)
        yield edits.with_inputs(
            program, {name: edits.with_values(program.inputs[name], data) for name, data in pairs}
        )


def _forms(program: Program) -> list[Program]:
    spelt = [program]
    for op in spellings.siblings(program.nodes[0].op):
        spelt += islice(filter(_results_of, spellings.respelt(program, op)), 1)
    operands = [case for own in spelt for case in (own, *filter(_results_of, _other_operand(own)))]
    return [*operands[1:], *(case for own in operands for case in filter(_results_of, _writing(own)))]


def _results_of(program: Program) -> list[Tensor]:
    """Tensors of the results' shapes and dtypes. Empty if the case is invalid."""
    values = results.values.values() if (results := try_evaluate(program)) else ()
    return [Tensor(value.data.shape, value.dtype, Recipe("full", 0, 0, 1)) for value in values]


def _with(program: Program, added: dict[str, Tensor], node: Node) -> Program:
    return edits.pruned(replace(program, inputs={**program.inputs, **added}, nodes=(node,)))


def _other_operand(program: Program) -> Iterator[Program]:
    """The call with a number in place of a second operand that is a tensor, or the reverse."""
    (node,) = program.nodes
    first, other = node.args.get("self"), node.args.get("other")
    if not isinstance(first, Ref) or other is None or node.variant not in ("Tensor", "Scalar"):
        return
    if not isinstance(other, Ref):
        tensor = replace(program.inputs[first.name], data=Recipe("full", 0, 0, other), private=False)
        args = {**node.args, "other": Ref("_other")}
        yield _with(program, {"_other": tensor}, replace(node, args=args, variant="Tensor"))
    elif program.inputs[other.name].size:
        number = program.inputs[other.name].values.flat[0].item()
        yield _with(program, {}, replace(node, args={**node.args, "other": number}, variant="Scalar"))


def _writing(program: Program) -> Iterator[Program]:
    """The call in its in-place form, and with `out=`."""
    (node,) = program.nodes
    op = operator_of(node)
    if op.targets:
        return
    for other in siblings(op, f"{op.name}_"):
        yield _with(program, {}, _as(node, other))
    results = _results_of(program)
    for other in siblings(op, op.name):
        if len(other.targets) == len(results) and "generated" not in other.tags:
            outs = {f"_{name}": result for name, result in zip(other.targets, results, strict=True)}
            args = {**node.args, **{name[1:]: Ref(name) for name in outs}}
            yield _with(program, outs, replace(_as(node, other), args=args))


def _as(node: Node, op: OperatorHandle) -> Node:
    return replace(node, op=f"aten.{op.name}", variant=op.overload._schema.overload_name)
