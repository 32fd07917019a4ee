"""A case that was run, and the facts of it that a trigger could name."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .._dialects import FEATURES, dialect
from .._program import GRADIENT, Arg, Program, roles
from .._program.facts import KINDS, LAYOUTS, RELATIONS, STORED, Call, Fact, plain
from .._program.graph import Blob, refs_in
from .._program.measures import MEASURES
from .._program.operators import Tag, operator_of
from .._program.trigger import Condition

UNKNOWN = object()

_ORDER = {kind: place for place, kind in enumerate(KINDS)}
_COMPARED = 12  # extents of one call
_OF_CALL = ("mixed kinds", "mixed dtypes", "opset")
_OF_ANY_OPERAND = ("nan", "inf", "positive inf", "negative inf", "negative", "negative zero", "magnitude")
_OF_OPERAND = ("floating", "dtype", "constant", "dynamic", "requires_grad", "size", "rank")


class Observation:
    """A case that was run, and whether it failed. All observations of one fault have the same nodes."""

    def __init__(self, program: Program, failed: bool, of_values: bool = False) -> None:
        self.program = program
        self.failed = failed
        self.of_values = of_values  # it differs from a failing case in its values alone
        self.untied = False  # it passes only while an extent differs from that of another operand
        self.calls = [Call(node, program.inputs, program) for node in program.nodes]
        self._values: dict[Fact, Any] = {}

    def value(self, fact: Fact) -> Any:
        """The value of a fact in this case, or UNKNOWN."""
        if fact not in self._values:
            self._values[fact] = self.read(fact)
        return self._values[fact]

    def read(self, fact: Fact) -> Any:
        """As `value`, for a caller that keeps the result itself."""
        if fact.kind == "unusual strides" and not self.failed:
            # If they move no element, a pass needs no further reason, such as a short axis.
            fact = Fact("strided", fact.arg, node=fact.node)
        try:
            return fact.read(self.calls[fact.node])
        except LookupError:
            return UNKNOWN

    def breaks(self, condition: Condition) -> bool:
        """Whether the condition is a reason why this case would pass."""
        return self.bears_on(condition) and self.misses(condition)

    def bears_on(self, condition: Condition) -> bool:
        """Whether a pass of this case is evidence for such a condition."""
        if KINDS[condition.fact.kind].of_values and not self.of_values:
            return False
        return not self.untied or (condition.fact.kind not in RELATIONS and isinstance(condition.value, bool))

    def misses(self, condition: Condition) -> bool:
        """Whether this case is known not to meet the condition."""
        return is_outside(self.value(condition.fact), condition)


def is_outside(found: Any, condition: Condition) -> bool:
    """Whether this value of its fact is known not to meet a condition."""
    if condition.modulus and not isinstance(found, int | float):
        return False
    return found is not UNKNOWN and not condition.admits(found)


def all_facts(sample: Observation) -> list[Fact]:
    """Every fact that a trigger for this case could name, the preferred ones first."""
    program = sample.program
    settings = roles.setting_inputs(program)
    found: list[Fact] = []
    for index, call in enumerate(sample.calls):
        defaults = dialect(program.dialect).defaults(call.node, program.opsets)
        facts = list(dict.fromkeys(_facts_of(call, index, defaults, settings)))
        named = [fact for fact in facts if fact.kind == "role" and type(sample.value(fact)) is int]
        factors = named or [fact for fact in facts if fact.kind == "extent" and fact.axis < 0][:8]
        for count in (2, 3):
            facts += [
                Fact("product", node=index, factors=part) for part in itertools.combinations(factors, count)
            ]
        found += [*facts, *_relations(facts, named, index)]
    return sorted(found, key=lambda fact: _ORDER[fact.kind])


def _relations(facts: Sequence[Fact], named: Sequence[Fact], index: int) -> Iterator[Fact]:
    """Comparisons of two roles, of two axes of one operand, and of one axis of two operands."""
    extents = [fact for fact in facts if fact.kind == "extent" and fact.axis < 0][:_COMPARED]
    pairs = [
        (one, other)
        for one, other in itertools.combinations(extents, 2)
        if one.arg == other.arg or (one.axis == other.axis and len(named) < 2)
    ]
    for pair in (*itertools.combinations(named, 2), *pairs):
        yield Fact("equal", node=index, factors=pair)
        yield from (Fact("less", node=index, factors=sides) for sides in (pair, pair[::-1]))


def _facts_of(
    call: Call, index: int, defaults: Mapping[str, Arg], settings: frozenset[str]
) -> Iterator[Fact]:
    """Every fact of a trigger's node `index`. `settings` names the inputs that act as attributes."""
    node = call.node
    yield from (Fact("role", name, node=index, per_axis=name in roles.PER_AXIS_ROLES) for name in call.roles)
    if node.op == GRADIENT:  # the rest of an incoming gradient follows from the forward call
        incoming = (slot for slot in call.operands if slot.startswith("grad_outputs"))
        yield from (Fact(kind, slot, node=index) for slot in incoming for kind in (*LAYOUTS, "nan", "inf"))
        return
    yield from (Fact(kind, node=index) for kind in _OF_CALL)
    yield from (Fact("option", key) for key in call.options)
    if not roles.has_named_extents(node):  # whose operands differ in shape as a matter of course
        yield Fact("broadcasts", node=index)
    names = dict(roles.slots(node))
    yield from (Fact("named index", key, node=index) for key in roles.named_indices(node))
    if FEATURES[call.program.dialect].has_strides:
        yield from (Fact("axis strided", slot, node=index) for slot in list(names)[:1])
    for slot, tensor in call.operands.items():
        yield from (Fact(kind, slot, node=index) for kind in STORED if tensor.storage)
        yield Fact("constant", slot, node=index)
        if names[slot] not in settings:
            rank = len(tensor.shape)
            yield from (
                Fact("extent", slot, axis, index) for axis in (*range(-1, -rank - 1, -1), *range(rank))
            )
            if Tag.USERS_KERNEL in operator_of(node).tags:
                yield from (Fact("power of two", slot, axis, index) for axis in range(-1, -rank - 1, -1))
            yield from (Fact(kind, slot, node=index) for kind in (*_OF_OPERAND, *LAYOUTS))
            for axis in tensor.layout.broadcast:
                yield from (Fact("expanded axis", slot, at, index) for at in (axis - rank, axis))
            yield from (Fact("outer size", slot, -axis, index) for axis in range(1, min(rank, 3) + 1))
            yield from (Fact("inner size", slot, axis, index) for axis in range(1, min(rank, 2) + 1))
            yield from (Fact(kind, slot, node=index) for kind in MEASURES)
    if len(roles.data_slots(node)) > 1:
        yield from (Fact(kind, node=index) for kind in (*_OF_ANY_OPERAND, "dense rows"))
    for key in dict.fromkeys([*node.args, *defaults]):
        arg = node.args.get(key)
        default = roles.IMPLIED.get(key) if defaults.get(key) is None else defaults[key]
        if default is None:
            yield Fact("given", key, node=index)
            yield from [Fact("requires_grad", key, node=index)] * (arg is None)
        if names.get(key) in settings:
            arg = tuple(call.operands[key].values.ravel().tolist())
        if any(refs_in(arg)) or isinstance(arg, Blob) or (key in roles.AXIS_ARGUMENTS and call.roles):
            continue
        listed = isinstance(default if arg is None else arg, tuple)
        yield Fact("attribute", key, node=index, default=plain(default), per_axis=listed)
        if listed and names.get(key) not in settings:
            for kind in ("unequal", "asymmetric") if key == "pads" else ("unequal",):
                yield Fact(kind, key, node=index, default=plain(default))
            yield from (
                Fact("item", key, -1 - i, index, default=plain(default)) for i in range(len(arg or ()))
            )
