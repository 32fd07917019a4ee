"""Triggers: the operators, links and conditions under which a fault shows."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any

from . import dtypes
from .cut import Trace
from .facts import KINDS, RELATIONS, Call, Fact
from .graph import GRADIENT, Node, Program

_ARGUMENT = re.compile(r"([A-Za-z_][A-Za-z_0-9]*(\[[0-9]+\])?)?")
ALWAYS = "every case tried"
NO_CONDITION = "no condition is known"  # though some cases pass
_MOST_TRIES = 1 << 20  # of nodes for a trigger's steps, which would be factorial if no links joined them


def _numbers(value: Any) -> Sequence[Any]:
    return [
        item for item in (value if isinstance(value, tuple) else (value,)) if isinstance(item, int | float)
    ]


_TESTS: Mapping[str, Callable[[Any, Any], bool]] = {
    "==": lambda found, wanted: found == wanted,
    "!=": lambda found, wanted: found != wanted,
    ">=": lambda found, wanted: any(number >= wanted for number in _numbers(found)),
    "<=": lambda found, wanted: any(number <= wanted for number in _numbers(found)),
    "in": lambda found, wanted: found in wanted,
    "not in": lambda found, wanted: found not in wanted,
}

# The source of these facts is true for more calls than they are, so its denial would leave some out.
_INEXACT = ("channels_last", "transposed", "permuted", "sliced", "named index", "axis strided")


@dataclass(frozen=True)
class Condition:
    """The test `fact % modulus <test> value`. For a list, >= and <= hold if they hold for any item."""

    fact: Fact
    test: str  # ==, !=, >=, <=, in, not in
    value: Any
    modulus: int = 0

    def admits(self, found: Any) -> bool:
        """Whether this value of the fact meets the condition."""
        if self.modulus:
            if not isinstance(found, int | float):
                return False
            found %= self.modulus
        return _TESTS[self.test](found, self.value)

    def __str__(self) -> str:
        fact, kind = self.fact, KINDS[self.fact.kind]
        if isinstance(self.value, bool) and kind.denial:
            return (
                str(fact)
                if self.value
                else kind.denial.format(*fact.factors, arg=fact.arg or "each operand", axis=fact.axis)
            )
        subject = f"{fact} % {self.modulus}" if self.modulus else str(fact)
        if self.test in ("in", "not in"):
            return f"{subject} {self.test} ({', '.join(map(show, self.value))})"
        return f"{subject} {self.test} {show(self.value)}"

    def source(self, node: Node) -> str | None:
        """Python that is true for at least the ATen calls like `node` that meet this. See `Fact.source`."""
        subject = self.fact.source(node)
        if subject is None:
            return None
        if isinstance(self.value, bool):
            return subject if self.value else None if self.fact.kind in _INEXACT else f"not ({subject})"
        if self.fact.per_axis:
            return self._list_source(subject)
        subject = f"({subject}) % {self.modulus}" if self.modulus else subject
        if self.test in ("in", "not in"):
            return f"{subject} {self.test} ({''.join(f'{_literal(item)}, ' for item in self.value).strip()})"
        return f"{subject} {self.test} {_literal(self.value)}"

    def _list_source(self, subject: str) -> str | None:
        if self.modulus:
            return None
        if self.test in (">=", "<="):
            return f"any(item {self.test} {self.value!r} for item in {subject})"
        options = self.value if self.test in ("in", "not in") else (self.value,)
        equal = " or ".join(
            f"tuple({subject}) == {item!r}" if isinstance(item, tuple) else f"set({subject}) == {{{item!r}}}"
            for item in options
        )
        return f"({equal})" if self.test in ("==", "in") else f"not ({equal})"


def show(value: Any) -> str:
    return f"{value:.9g}" if isinstance(value, float) else str(value)


def _literal(value: Any) -> str:
    if isinstance(value, str) and value.isidentifier():
        try:
            dtypes.numpy_dtype(value)
        except (TypeError, ValueError):
            return repr(value)
        return f"torch.{value}"
    return repr(value)


@dataclass(frozen=True)
class Trigger:
    """The calls that show a fault: nodes of these operators, linked so, that meet every condition."""

    ops: tuple[tuple[str, ...], ...]  # for each node, the operators that it may be
    conditions: tuple[Condition, ...] = ()
    links: tuple[tuple[int, int], ...] = ()  # (producer, consumer)
    earlier: tuple[str, ...] = ()  # operators that the process must have run before
    others: tuple[Trigger, ...] = ()  # further ways to meet the same fault
    loose: bool = False  # many cases meet it and pass, so it is no reason to leave a case unexamined

    @staticmethod
    def of(program: Program, conditions: Sequence[Condition] = ()) -> Trigger:
        """A Program's operators and structure, under these conditions."""
        nodes = program.nodes
        links = tuple(
            (producer, consumer)
            for consumer in range(len(nodes))
            for producer in range(consumer)
            if _feeds(nodes[producer], nodes[consumer])
        )
        earlier = tuple(dict.fromkeys(op for before in program.earlier for op in before.ops))
        return Trigger(tuple((node.op,) for node in nodes), tuple(conditions), links, earlier)

    @property
    def ways(self) -> tuple[Trigger, ...]:
        """The trigger's alternatives, each without `others`. It is met if any of them is."""
        return (Trigger(self.ops, self.conditions, self.links, self.earlier, loose=self.loose), *self.others)

    @property
    def firm(self) -> Trigger | None:
        """The trigger without its loose alternatives. None if all are loose."""
        ways = [way for way in self.ways if not way.loose]
        return replace(ways[0], others=tuple(ways[1:])) if ways else None

    @property
    def operators(self) -> tuple[str, ...]:
        """Every operator that it names."""
        return tuple(dict.fromkeys(op for way in self.ways for choice in way.ops for op in choice))

    def matches(self, program: Program, trace: Callable[[], Trace] | None = None) -> bool:
        """Whether any part of `program` meets the trigger.

        A condition on a value between two nodes holds only if `trace` is given to compute it.
        """
        return next(self.places(program, trace), None) is not None

    def places(self, program: Program, trace: Callable[[], Trace] | None = None) -> Iterator[tuple[int, ...]]:
        """The indices of the nodes that meet the trigger, for each place where it is met."""
        present = {node.op for node in program.nodes}
        before = {op for earlier in program.earlier for op in earlier.ops}
        if before.issuperset(self.earlier) and not any(present.isdisjoint(choice) for choice in self.ops):
            traced = trace and cache(trace)
            fitting = [
                [index for index in range(len(program.nodes)) if self._fits(step, program, index, traced)]
                for step in range(len(self.ops))
            ]
            yield from self._joined(program, fitting, (), iter(range(1, _MOST_TRIES)))
        for other in self.others:
            yield from other.places(program, trace)

    def _fits(self, step: int, program: Program, index: int, trace: Callable[[], Trace] | None) -> bool:
        node = program.nodes[index]
        if node.op not in self.ops[step]:
            return False
        call = Call(node, program.inputs, program)
        conditions = [condition for condition in self.conditions if condition.fact.node == step]
        unknown = []
        for condition in sorted(conditions, key=lambda condition: KINDS[condition.fact.kind].of_values):
            try:
                if not condition.admits(condition.fact.read(call)):
                    return False
            except LookupError:
                unknown.append(condition)
        if not unknown:
            return True
        if trace is None or all(name in program.inputs for name in node.reads):
            return False
        call = Call(node, trace().operands[index], program)
        try:
            return all(condition.admits(condition.fact.read(call)) for condition in unknown)
        except LookupError:
            return False

    def _joined(
        self,
        program: Program,
        fitting: Sequence[Sequence[int]],
        chosen: tuple[int, ...],
        tries: Iterator[int],
    ) -> Iterator[tuple[int, ...]]:
        step = len(chosen)
        if step == len(fitting):
            yield chosen
            return
        producers = [program.nodes[chosen[first]] for first, second in self.links if second == step]
        for index in fitting[step]:
            if index not in chosen and all(_feeds(node, program.nodes[index]) for node in producers):
                if not next(tries, 0):
                    return
                yield from self._joined(program, fitting, (*chosen, index), tries)

    def __str__(self) -> str:
        return "; or ".join(dict.fromkeys(way._text() for way in self.ways))

    def _text(self) -> str:
        names = ["backward" if choice[0] == GRADIENT else choice[0] for choice in self.ops]
        parts = [
            " and ".join(str(condition) for condition in self.conditions if condition.fact.node == step)
            for step in range(len(names))
        ]
        if len(names) > 1:
            steps = (f"{name} [{own}]" if own else name for name, own in zip(names, parts, strict=True))
            parts = [" -> ".join(steps)]
        if self.earlier:
            parts.append(f"after an earlier call of {', '.join(self.earlier)}")
        return " and ".join(filter(None, parts)) or (NO_CONDITION if self.loose else ALWAYS)

    def source(self, node: Node) -> str:
        """A Python predicate on the arguments of an ATen call like `node`, by their schema names.

        It is true for every call that meets the trigger. Conditions that a call's metadata does not
        settle (values, neighbours) are left out, so it may be true for more. It may raise IndexError
        or AttributeError on a call of another rank or overload, which does not meet the trigger.
        """
        ways = [way for way in self.ways if any(node.op in choice for choice in way.ops)] or self.ways
        predicates = []
        for way in ways:
            step = next((step for step, choice in enumerate(way.ops) if node.op in choice), 0)
            parts = [condition.source(node) for condition in way.conditions if condition.fact.node == step]
            predicates.append(" and ".join(filter(None, parts)) or "True")
        return "True" if "True" in predicates else " or ".join(dict.fromkeys(predicates))

    def to_json(self) -> dict[str, Any]:
        return _to_json(self)

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Trigger:
        """Raises ValueError for anything but what `to_json` writes."""
        try:
            return _trigger_from(data)
        except (AttributeError, KeyError, TypeError, RecursionError) as error:
            raise ValueError(f"not a trigger: {error!r}") from error


def _feeds(producer: Node, consumer: Node) -> bool:
    """A backward pass runs through every forward node, however far from it."""
    return consumer.op == GRADIENT or any(name in consumer.reads for name in producer.outputs)


def _to_json(item: Any) -> Any:
    if isinstance(item, Trigger | Condition | Fact):
        pairs = ((part, getattr(item, part.name)) for part in fields(item))
        return {part.name: _to_json(value) for part, value in pairs if repr(value) != repr(part.default)}
    return [_to_json(part) for part in item] if isinstance(item, tuple) else item


def _value_from(data: Any) -> Any:
    if isinstance(data, list | tuple):
        return tuple(map(_value_from, data))
    if not isinstance(data, str | int | float | None):
        raise ValueError(f"a trigger cannot hold {data!r}")
    return data


def _fact_from(data: Mapping[str, Any]) -> Fact:
    fact = Fact(
        data["kind"],
        data.get("arg", ""),
        int(data.get("axis", 0)),
        int(data.get("node", 0)),
        tuple(map(_fact_from, data.get("factors", ()))),
        _value_from(data.get("default")),
        bool(data.get("per_axis")),
    )
    # An argument's name is written into guards, so it must be a name and nothing more.
    sides = fact.kind not in RELATIONS or len(fact.factors) == 2
    if fact.kind not in KINDS or not sides or not _ARGUMENT.fullmatch(fact.arg):
        raise ValueError(f"a trigger has no fact {fact.kind!r} of {fact.arg!r}")
    return fact


def _condition_from(data: Mapping[str, Any]) -> Condition:
    test, value = data["test"], _value_from(data["value"])
    needs = {">=": int | float, "<=": int | float, "in": tuple, "not in": tuple}.get(test, object)
    if test not in _TESTS or not isinstance(value, needs):  # type: ignore[arg-type]
        raise ValueError(f"a trigger has no test {test!r} with {value!r}")
    return Condition(_fact_from(data["fact"]), test, value, int(data.get("modulus", 0)))


def _trigger_from(data: Mapping[str, Any]) -> Trigger:
    trigger = Trigger(
        tuple(tuple(map(str, choice)) for choice in data["ops"]),
        tuple(map(_condition_from, data.get("conditions", ()))),
        tuple((int(producer), int(consumer)) for producer, consumer in data.get("links", ())),
        tuple(map(str, data.get("earlier", ()))),
        tuple(map(_trigger_from, data.get("others", ()))),
        bool(data.get("loose")),
    )
    steps = range(len(trigger.ops))
    if not (
        trigger.ops
        and all(trigger.ops)
        and all(condition.fact.node in steps for condition in trigger.conditions)
        and all(0 <= producer < consumer and consumer in steps for producer, consumer in trigger.links)
    ):
        raise ValueError("a trigger speaks of a node that it does not have")
    return trigger
