"""The conditions that a case has, read from its Program, and the pairs of them that a run has met."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache

from .._dialects import FEATURES, dialect
from .._program import GRADIENT, Arg, Node, Program, Recipe, Ref, Symbol, Tensor, roles
from .._program.recipes import value_classes

_SIZES = ((8, "up to 8"), (64, "up to 64"), (1024, "up to 2^10"), (65535, "below 2^16"))
_VECTOR = 8
_MOST_VIEWS = 3


def conditions_of(program: Program) -> tuple[str, ...]:
    """The operator under test, followed by the case's conditions, each written as "factor=level".

    An in-place call counts under its plain operator, and all graphs count as one operator.
    """
    calls = [node for node in program.nodes if node.op != GRADIENT]
    node, features = calls[0], FEATURES[program.dialect]
    op = node.op if len(calls) == 1 else features.graph_name
    found: dict[str, object] = {}
    if len(calls) > 1:
        found |= dict.fromkeys(program.ops, "present")
    elif features.has_mutation:
        found["kernel"] = _kernel(program, node)
        op = op.removesuffix("_")
    names = [
        name
        for name in dict.fromkeys(name for call in calls for name in call.reads)
        if name in program.inputs
    ]
    settings = roles.setting_inputs(program) if features.has_opsets else ()
    operands = [program.inputs[name] for name in names if name not in settings]
    if operands:
        found |= _of_operands(operands, features.has_strides)
    if len(calls) == 1:
        found |= _of_arguments(node, len(operands[0].shape) if operands else 0)
    if program.opsets:
        found["opset"] = program.opsets.get("")
    if program.earlier:
        found["call"] = "later"
    return op, *(f"{factor}={level}" for factor, level in found.items())


def _kernel(program: Program, node: Node) -> str:
    if program.nodes[-1].op == GRADIENT:
        return "backward"
    if node.op.endswith("_"):
        return "in-place"
    return "out" if dialect(program.dialect).written(node) else "forward"


def _of_operands(operands: Sequence[Tensor], strided: bool) -> Iterator[tuple[str, object]]:
    main = operands[0]
    extents = [extent for tensor in operands for extent in tensor.shape]
    longest = max(extents, default=1)
    yield "dtype", main.dtype
    yield "rank", min(len(main.shape), 5)
    yield (
        "size",
        "empty" if 0 in extents else next((name for most, name in _SIZES if longest <= most), "more"),
    )
    if longest > _VECTOR:
        yield "remainder", longest % _VECTOR > 0
        yield "longest axis", "last" if main.shape[-1:] == (longest,) else "another"
    if repeat := next((tensor.repeat for tensor in operands if tensor.repeat), None):
        yield "giant axis", "inner" if repeat.axis else "leading"
    yield "values", next(filter(None, map(_value_class, operands)), "ordinary")
    if any(tensor.constant for tensor in operands):
        yield "constant", "some operand"
    if any(tensor.dynamic for tensor in operands):
        yield "dynamic", "some axis"
    for place, tensor in enumerate(operands[:_MOST_VIEWS] if strided else ()):
        yield f"layout {place}", "contiguous" if tensor.layout.plain else tensor.layout.kinds[0]


def _value_class(tensor: Tensor) -> str | None:
    recipe = tensor.data
    if not isinstance(recipe, Recipe) or recipe.kind == "normal":
        return None
    return _class_names(tensor.dtype).get((recipe.kind, recipe.low, recipe.high))


@cache
def _class_names(dtype: str) -> dict[tuple[str, float, float], str]:
    try:
        classes = value_classes(dtype)
    except (ValueError, TypeError):  # a dtype without a range, such as strings
        return {}
    return {(recipe.kind, recipe.low, recipe.high): name for name, recipe in classes.items()}


def _of_arguments(node: Node, rank: int) -> Iterator[tuple[str, object]]:
    for key, arg in node.args.items():
        axis = arg[0] if isinstance(arg, tuple) and len(arg) == 1 else arg
        if key in roles.AXIS_ARGUMENTS and type(axis) is int and rank:
            yield key, "last" if (axis + 1) % rank == 0 else "first" if axis % rank == 0 else "inner"
        elif (level := _level(arg)) is not None:
            yield f"argument {key}", level


def _level(arg: Arg) -> object:
    """An argument's class of value. None for an operand."""
    if isinstance(arg, tuple):
        if not arg or isinstance(arg[0], Ref | tuple) or arg[0] is None:
            return None
        return _level(arg[0]) if arg.count(arg[0]) == len(arg) else "unequal"
    if isinstance(arg, bool | str) or arg is None:
        return str(arg)
    if isinstance(arg, int | float):
        return (
            "negative" if arg < 0 else int(arg) if arg in (0, 1, 2, 3) else "below 1" if arg < 1 else "more"
        )
    return arg.name if isinstance(arg, Symbol) else None


class MetPairs:
    """For each operator, the pairs of conditions that some case had together."""

    def __init__(self) -> None:
        # Each condition has a number within its operator, and a set of conditions has a bit for each.
        self._numbers: dict[str, dict[str, int]] = {}
        self._partners: dict[str, list[int]] = {}

    def add(self, op: str = "", *conditions: str) -> bool:
        """Count a case. True if it has a new pair."""
        known, partners = self._numbers.setdefault(op, {}), self._partners.setdefault(op, [])
        numbers = [known.setdefault(condition, len(known)) for condition in conditions]
        partners += [0] * (len(known) - len(partners))
        case, new = sum(1 << number for number in set(numbers)), False
        for number in numbers:
            new = new or case & ~partners[number] > 0
            partners[number] |= case
        return new

    def counts(self) -> dict[str, tuple[int, int]]:
        """By operator: the pairs that were met, and all pairs of its conditions of different factors."""
        return {op: (self._met(op), self._possible(op)) for op in sorted(self._numbers)}

    def _met(self, op: str) -> int:
        return sum(partners.bit_count() - 1 for partners in self._partners[op]) // 2

    def _possible(self, op: str) -> int:
        levels = Counter(condition.partition("=")[0] for condition in self._numbers[op]).values()
        return (sum(levels) ** 2 - sum(count**2 for count in levels)) // 2
