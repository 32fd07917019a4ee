"""Patterns of a kernel that computes with other attributes than it was given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ..._dialects import dialect
from ..._program import GRADIENT, Arg, Blob, Node, Program, edits, roles
from ..._program.graph import refs_in
from ..spellings import without_argument
from .evidence import Evidence, Sample, edited

_REDEFINING_OPSETS = (11, 13, 18, 21)

Misreading = Callable[[str, Arg], Arg]  # from an argument's name and value to the value that is used


def _per_axis(pick: Callable[[tuple], tuple]) -> Misreading:
    def misread(key: str, arg: Arg) -> Arg:
        if not isinstance(arg, tuple) or len(arg) < 2:
            return arg
        half = len(arg) // 2  # ONNX lists all the beginnings, then all the ends
        return pick(arg[:half]) + pick(arg[half:]) if key == "pads" else pick(arg)

    return misread


def _becomes(number: int) -> Misreading:
    def misread(_: str, arg: Arg) -> Arg:
        if isinstance(arg, tuple):
            return (number,) * len(arg)
        return type(arg)(number) if isinstance(arg, int | float) else arg

    return misread


_LEFT_OUT: Any = object()
_AS_FOR = "is ignored: the result is that for {}"
_MISREADINGS: Sequence[tuple[str, Misreading]] = (
    ("is ignored", lambda key, arg: _LEFT_OUT),
    ("is ignored: the last axis is used", lambda key, arg: -1 if key in roles.AXIS_ARGUMENTS else arg),
    (_AS_FOR, lambda key, arg: not arg if isinstance(arg, bool) else arg),
    (_AS_FOR, lambda key, arg: 1e-5 if key in ("eps", "epsilon") else arg),
    ("of the first axis is used for every axis", _per_axis(lambda items: items[:1] * len(items))),
    ("of the last axis is used for every axis", _per_axis(lambda items: items[-1:] * len(items))),
    ("is applied to the axes in reverse order", _per_axis(lambda items: items[::-1])),
)


def attribute_misread(evidence: Evidence) -> str | None:
    """An attribute or optional operand is ignored, or one axis's value stands in for another's."""
    return _misread(evidence, _MISREADINGS)


def attribute_replaced(evidence: Evidence) -> str | None:
    """An attribute with no default is ignored. A 0 also explains a kernel that does nothing at all."""
    return _misread(evidence, [(_AS_FOR, _becomes(0)), (_AS_FOR, _becomes(1))])


def _misread(evidence: Evidence, misreadings: Sequence[tuple[str, Misreading]]) -> str | None:
    program = evidence.given.program
    arguments = {(node.op, key): arg for node in program.nodes for key, arg in node.args.items()}
    for (op, key), arg in arguments.items():
        if op == GRADIENT or isinstance(arg, Blob) or key == "out":
            continue
        for words, misread in misreadings:
            value = misread(key, arg)
            if value == arg or (value is not _LEFT_OUT and any(refs_in(arg))):
                continue
            predict = edited(partial(_with_each, op, key, misread))
            if evidence.confirms(predict) and evidence.confirms(
                predict, _increased_too(evidence, op, key, arg)
            ):
                subject = f"`{key}`" if len(program.ops) == 1 else f"`{key}` of {op}"
                return f"{subject} {words.format(value)}"
    return None


def _increased_too(evidence: Evidence, op: str, key: str, arg: Arg) -> list[Sample]:
    """The samples, and one with another value: (0, 1) cannot tell "ignored" from "the first for both"."""
    if _increased(key, arg) == arg:
        return evidence.samples
    larger = evidence.failing(_with_each(op, key, _increased, evidence.richest.program), varied=True)
    return [*evidence.samples, *filter(None, [larger])]


def _increased(key: str, arg: Arg) -> Arg:
    if key in ("dim", "dims", "axes", "axis", "perm"):
        return arg
    if isinstance(arg, tuple) and all(type(item) is int for item in arg):
        return tuple(item + 1 for item in arg)
    return arg + 1 if type(arg) is float else arg  # a lone integer may be a flag or a mode


def _with_each(op: str, key: str, change: Misreading, program: Program) -> Program:
    """With this argument changed in every call of `op`: a fusion treats them all alike."""
    for index, node in enumerate(program.nodes):
        if node.op == op and key in node.args:
            value = change(key, node.args[key])
            if value is _LEFT_OUT:
                program = next(without_argument(program, index, key), program)
            else:
                program = edits.with_argument(program, index, key, value)
    return program


def other_opset(evidence: Evidence) -> str | None:
    declared = evidence.given.program.opsets.get("")
    for version in sorted(_REDEFINING_OPSETS, key=lambda other: abs(other - declared)) if declared else ():
        for spelt_out in (False, True):
            if version != declared and evidence.confirms(edited(partial(_at_opset, version, spelt_out))):
                return f"computed as opset {version} defines it, though the model declares opset {declared}"
    return None


def _at_opset(version: int, spelt_out: bool, program: Program) -> Program:
    """With `spelt_out`, attributes left out keep the defaults of the opset declared."""
    nodes = program.nodes
    if spelt_out:
        nodes = tuple(replace(node, args={**node.args, **_implied(node, program)}) for node in nodes)
    return replace(program, nodes=nodes, opsets={**program.opsets, "": version})


def _implied(node: Node, program: Program) -> dict[str, Arg]:
    defaults = dialect(program.dialect).defaults(node, program.opsets)
    return {key: value for key, value in defaults.items() if key not in node.args and value is not None}
