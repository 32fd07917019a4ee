"""A trigger's names, held against the operators' schemas: a mistyped one must not match by accident."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache

from .._cases.names import dtypes_named
from .._errors import InvalidProgram, UsageError, did_you_mean
from .._program import GRADIENT, Arg, Node, Ref, roles
from .._program.facts import Fact, plain
from .._program.trigger import Condition, Trigger

_OF_ATTRIBUTES = ("attribute", "item", "unequal", "asymmetric")


def operator_named(name: str) -> str:
    """`conv2d` and `aten::conv2d` are `aten.conv2d`. ONNX's operators start with a capital."""
    name = name.strip().replace("::", ".").removeprefix("torch.").removeprefix("ops.")
    return name if "." in name or name[:1].isupper() else f"aten.{name}"


def dialect_of(op: str) -> str:
    return "aten" if "." in op else "onnx"


def bound(way: Trigger) -> Trigger:
    """A parsed way with its roles, and its attributes' defaults. Raises ValueError for an unknown name."""
    for op in (*way.operators, *way.earlier):
        _arguments(op)
    return replace(way, conditions=tuple(_bound(each, way.ops[each.fact.node]) for each in way.conditions))


def _bound(condition: Condition, ops: Sequence[str]) -> Condition:
    value = condition.value
    if condition.fact.kind == "option":
        return replace(condition, value=tuple(map(str, value)) if isinstance(value, tuple) else str(value))
    if condition.fact.kind == "dtype":
        value = tuple(map(_dtype, value)) if isinstance(value, tuple) else _dtype(value)
    return replace(condition, fact=_bound_fact(condition.fact, ops), value=value)


def _dtype(name: object) -> str:
    try:
        return min(dtypes_named([str(name)]) or [""])
    except (UsageError, ValueError):
        raise ValueError(f"there is no dtype {name!r}") from None


def _bound_fact(fact: Fact, ops: Sequence[str]) -> Fact:
    if fact.factors:
        return replace(fact, factors=tuple(_bound_fact(factor, ops) for factor in fact.factors))
    arguments = {name: default for op in reversed(ops) for name, default in _arguments(op).items()}
    known_roles = [role for op in ops for role in _roles(op)]
    if fact.kind == "attribute" and fact.arg in known_roles:
        return replace(fact, kind="role", per_axis=fact.arg in roles.PER_AXIS_ROLES)
    if fact.arg and fact.arg.partition("[")[0] not in arguments:
        names = list(dict.fromkeys([*arguments, *known_roles]))
        raise ValueError(
            f"{ops[0]} has no {fact.arg!r}.{did_you_mean(fact.arg, names)} Its names are {', '.join(names)}. "
            f"For a setting of the backend, write `option {fact.arg}`"
        )
    if fact.kind not in _OF_ATTRIBUTES:
        return fact
    default = arguments.get(fact.arg)
    default = roles.IMPLIED.get(fact.arg) if default is None else default
    per_axis = fact.kind == "attribute" and isinstance(default, tuple)
    return replace(fact, default=plain(default), per_axis=per_axis)


def _roles(op: str) -> Collection[str]:
    """Any operator that takes an axis, by attribute or by input, has the roles of one."""
    has_axis = not _arguments(op).keys().isdisjoint(roles.AXIS_ARGUMENTS)
    return roles.roles_of(Node(op, {"x": Ref("x"), **({"dim": 0} if has_axis else {})}, ()))


@cache
def _arguments(op: str) -> dict[str, Arg]:
    """Those of all its overloads or versions, each with its default."""
    if op == GRADIENT:
        return dict.fromkeys(("outputs", "inputs", "grad_outputs", "create_graph"))
    return _of_aten(op) if dialect_of(op) == "aten" else _of_onnx(op)


def _of_aten(op: str) -> dict[str, Arg]:
    import torch

    from .._dialects.aten.schema import lookup

    namespace, _, name = op.partition(".")
    try:
        overloads = getattr(getattr(torch.ops, namespace), name).overloads()
        signatures = [lookup(op, "" if overload == "default" else overload) for overload in overloads]
    except (AttributeError, RuntimeError, InvalidProgram):
        names = {each.partition(".")[0].replace("::", ".") for each in torch._C._dispatch_get_all_op_names()}
        raise ValueError(f"PyTorch has no operator {op!r}.{did_you_mean(op, names)}") from None
    found: dict[str, Arg] = {name: None for signature in signatures for name in signature.names}
    for signature in reversed(signatures):
        found |= {name: default for name, default in signature.defaults.items() if default is not None}
    return found


@cache
def _onnx_versions() -> dict[str, list[tuple[int, str]]]:
    from onnx import defs

    versions: dict[str, list[tuple[int, str]]] = {}
    for schema in defs.get_all_schemas_with_history():
        versions.setdefault(schema.name, []).append((schema.since_version, schema.domain))
    return versions


def _of_onnx(op: str) -> dict[str, Arg]:
    from .._dialects.onnx.schema import signature

    versions = sorted(_onnx_versions().get(op, ()))
    if not versions:
        raise ValueError(f"ONNX has no operator {op!r}.{did_you_mean(op, _onnx_versions())}")
    found: dict[str, Arg] = {}
    for known in filter(None, (signature(op, *version) for version in versions)):
        found = dict.fromkeys([*known.positions, *known.attributes]) | found | dict(known.defaults)
    return found
