"""Several calls as one function: the numbers in which they differ become its parameters."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..._program import Arg, Program
from ..._program.sequence import is_number

Series = tuple[float, ...]  # a number's value in each call


@dataclass(frozen=True)
class Expression:
    """Stands for an argument in a function's source. It holds only our own parameters and float literals."""

    text: str


def with_parameters(calls: Sequence[Program]) -> tuple[Program, dict[str, Series]]:
    """The last call with Expressions for the numbers that vary, and the parameters that those use.

    A number that follows from another is computed from it, as the model's own code most likely does. A
    compiler may go wrong on just that.
    """
    parameters: dict[str, Series] = {}

    def merged(args: Sequence[Arg]) -> Arg:
        if isinstance(args[0], tuple):
            return tuple(map(merged, zip(*args, strict=True)))
        if not is_number(args[0]) or len(set(map(repr, args))) == 1:
            return args[-1]
        known = (text for name, series in parameters.items() for text in _formulas(name, series, tuple(args)))
        if (text := next(known, None)) is None:
            parameters[text := f"_n{len(parameters) + 1}"] = tuple(args)  # no value's name starts with "_"
        return Expression(text)

    nodes = tuple(
        replace(alike[-1], args={key: merged([node.args[key] for node in alike]) for key in alike[-1].args})
        for alike in zip(*(call.nodes for call in calls), strict=True)
    )
    return replace(calls[-1], nodes=nodes), parameters


def _formulas(name: str, given: Series, wanted: Series) -> Iterator[str]:
    """The ways to compute `wanted` from the parameter `name` in one step, exactly."""
    if repr(given) == repr(wanted):
        yield name
    if all(type(number) is float for number in (*given, *wanted)) and given[0]:
        steps = (("+", operator.add, wanted[0] - given[0]), ("*", operator.mul, wanted[0] / given[0]))
        for sign, apply, rough in steps:
            constant = float(f"{rough:.6g}")
            if abs(constant) < 1e30 and tuple(apply(number, constant) for number in given) == wanted:
                yield f"({name} {sign} {constant!r})"
