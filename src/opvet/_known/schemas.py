"""Check a trigger's names against the operators' schemas, so that a mistyped one is reported."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from .. import _custom
from .._cases.names import dtype_named
from .._dialects import dialect_of
from .._dialects.vocabulary import vocabulary
from .._errors import UsageError, did_you_mean
from .._program import Arg, Node, Ref, roles
from .._program.facts import Fact, plain
from .._program.trigger import Condition, Trigger
from .phrases import relation

_OF_ATTRIBUTES = ("attribute", "item", "unequal", "asymmetric")


def bound(way: Trigger) -> Trigger:
    """A parsed way with its roles, and its attributes' defaults. Raises ValueError for an unknown name."""
    for op in (*way.operators, *way.earlier):
        _arguments(op)
    return replace(way, conditions=tuple(_bound(each, way.ops[each.fact.node]) for each in way.conditions))


def _bound(condition: Condition, ops: Sequence[str]) -> Condition:
    value = condition.value
    if condition.fact.kind == "option":
        return replace(condition, value=tuple(map(str, value)) if isinstance(value, tuple) else str(value))
    named = {role for op in ops for role in _roles(op)}
    is_extent = condition.fact.arg in named or condition.fact.kind == "extent"
    if is_extent and value in named and condition.test in ("==", "!="):
        condition = relation(condition.fact, condition.test, replace(condition.fact, arg=value))
        value = condition.value
    if condition.fact.kind == "dtype":
        value = tuple(map(_dtype, value)) if isinstance(value, tuple) else _dtype(value)
    return replace(condition, fact=_bound_fact(condition.fact, ops), value=value)


def _dtype(name: object) -> str:
    try:
        return dtype_named(str(name))
    except (UsageError, ValueError):
        raise ValueError(f"there is no dtype {name!r}") from None


def _bound_fact(fact: Fact, ops: Sequence[str]) -> Fact:
    if fact.factors:
        return replace(fact, factors=tuple(_bound_fact(factor, ops) for factor in fact.factors))
    arguments = {name: default for op in reversed(ops) for name, default in _arguments(op).items()}
    known_roles = [role for op in ops for role in _roles(op)]
    if fact.kind == "attribute" and fact.arg in known_roles:
        return replace(fact, kind="role", per_axis=fact.arg in roles.PER_AXIS_ROLES)
    if fact.arg and fact.arg.partition("[")[0] not in arguments and not _custom.is_kernel(ops[0]):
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


def _arguments(op: str) -> Mapping[str, Arg]:
    """A user's kernel has no schema, and may take any argument, an axis among them."""
    return {"dim": None} if _custom.is_kernel(op) else vocabulary(dialect_of(op)).arguments(op)
