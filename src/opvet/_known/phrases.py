"""The syntax of triggers in a known-failure file. It is what the terminal prints, so people can copy it.

Parsing needs no runtime. A bare name is read as an attribute; `schemas.bound` then finds which are roles.
"""

from __future__ import annotations

import ast
import keyword
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from .._errors import did_you_mean
from .._program import GRADIENT
from .._program.facts import ANY_OPERAND, KINDS, RELATIONS, Fact, plain
from .._program.trigger import ALWAYS, NO_CONDITION, Condition, Trigger

_EARLIER = "after an earlier call of "
_NO_OPERAND = (ANY_OPERAND, "each operand")
_NAME = r"[A-Za-z_][A-Za-z_0-9]*"
_ARGUMENT = rf"(?P<arg>{'|'.join(_NO_OPERAND)}|{_NAME}(?:\[[0-9]{{1,4}}\])?)"
_OPERATOR = rf"{_NAME}(?:(?:\.|::){_NAME})*"
_STEP = re.compile(
    rf"(?P<ops>{_OPERATOR}(?:\|{_OPERATOR})*)"
    r"(?: \(reads (?P<reads>none|[0-9]{1,4}(?:, [0-9]{1,4})*)\))?(?: \[(?P<conditions>.*)\])?"
)
_COMPARISON = re.compile(
    r"(?P<subject>.+?)(?: ?% ?(?P<modulus>[1-9][0-9]{0,17}))?"
    r"(?: ?(?P<sign>[=!<>]=|[<>]) ?| (?P<word>not in|in) )(?P<value>.+)"
)
_QUOTED_OR_NOT = re.compile(r"""(?<!\w)(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|.""", re.DOTALL)
_SHAPE = re.compile(rf"{_ARGUMENT}\.shape ?== ?[(\[](?P<extents>[0-9, ]{{0,999}})[)\]]")
_BOOLEANS = {"true": True, "false": False}
_LONGEST = 20_000  # characters


def _template(text: str) -> re.Pattern[str]:
    pattern = re.escape(text).replace(r"\{arg\}", _ARGUMENT)
    return re.compile(pattern.replace(r"\{axis\}", r"(?P<axis>-?[0-9]{1,4})"))


# "attribute" comes last, as a bare name fits whatever the others leave.
_KINDS = sorted(
    KINDS.keys() - {"role", "product", "option", *RELATIONS}, key=lambda kind: (kind == "attribute", kind)
)
_SUBJECTS = [("option", _template("option {arg}"))] + [
    (kind, _template(KINDS[kind].text)) for kind in _KINDS if kind == "attribute" or not KINDS[kind].denial
]
_STATEMENTS = [
    (kind, truth, _template(text))
    for kind in _KINDS
    if KINDS[kind].denial
    for truth, text in ((True, KINDS[kind].text), (False, KINDS[kind].denial))
]


def parse(text: str, ops: Sequence[str]) -> list[Trigger]:
    """The alternatives that a text lists. One without an operator applies to `ops`. Raises ValueError."""
    if len(text) > _LONGEST:
        raise ValueError(f"it is longer than {_LONGEST:,} characters")
    return [_way(part, ops) for part in _split(re.sub(r"\s+", " ", text), "; or ")]


def spell(way: Trigger, ops: Sequence[str]) -> str:
    """Write one alternative of a trigger, such that `parse` with these `ops` gives it back."""
    own = [
        " and ".join(_phrases([each for each in way.conditions if each.fact.node == step]))
        for step in range(len(way.ops))
    ]
    if len(way.ops) == 1 and set(way.ops[0]) == set(ops):
        parts = own
    elif len(way.ops) == 1:
        parts = [_step(way, 0, own[0] or ALWAYS)]
    else:
        parts = [" -> ".join(_step(way, step, text) for step, text in enumerate(own))]
    if way.earlier:
        parts.append(_EARLIER + ", ".join(way.earlier))
    return " and ".join(filter(None, parts)) or ALWAYS


def _phrases(conditions: Sequence[Condition]) -> Iterator[str]:
    """A rank that is followed by all its extents is written as a shape."""
    left = list(conditions)
    while left:
        fact, rank = left[0].fact, left[0].value
        shape = (
            [each.value for each in left[1 : 1 + rank]] if fact.kind == "rank" and type(rank) is int else []
        )
        whole = left[: 1 + len(shape)] == _of_shape(fact.arg, shape, fact.node)
        yield f"{fact.arg}.shape == {shape}" if whole else _spelt(left[0])
        del left[: 1 + len(shape) if whole else 1]


def _step(way: Trigger, step: int, conditions: str) -> str:
    text = "|".join("backward" if op == GRADIENT else op for op in way.ops[step])
    reads = [producer + 1 for producer, consumer in way.links if consumer == step]
    if step and reads != [step] and GRADIENT not in way.ops[step]:
        text += f" (reads {', '.join(map(str, reads)) or 'none'})"
    return f"{text} [{conditions}]" if conditions else text


def _spelt(condition: Condition) -> str:
    """A condition as the terminal prints it, but with all its digits, and with quotes where it needs them."""
    fact, value = condition.fact, condition.value
    if isinstance(value, bool) and KINDS[fact.kind].denial:
        return str(condition)
    subject = f"option {fact}" if fact.kind == "option" else str(fact)
    remainder = f" % {condition.modulus}" if condition.modulus else ""
    text = _literal(value)
    if condition.test in ("in", "not in") and not any(isinstance(item, tuple) for item in value):
        text = f"({', '.join(map(_literal, value))})"
    return f"{subject}{remainder} {condition.test} {text}"


def _literal(value: Any) -> str:
    """The inverse of `_value`. Text goes without quotes if it reads as a plain name."""
    is_name = isinstance(value, str) and re.fullmatch(f"{_NAME}|-inf", value)
    return value if is_name and value not in _BOOLEANS and not keyword.iskeyword(value) else repr(value)


def _split(text: str, separator: str) -> list[str]:
    """Split at the separators that lie outside all brackets and quotes."""
    parts, start, depth = [], 0, 0
    for token in _QUOTED_OR_NOT.finditer(text):
        depth += (token[0] in ("(", "[")) - (token[0] in (")", "]"))
        if not depth and token.start() >= start and text.startswith(separator, token.start()):
            parts.append(text[start : token.start()])
            start = token.start() + len(separator)
    if depth:
        raise ValueError("its brackets do not pair up")
    return [part.strip() for part in (*parts, text[start:])]


def _way(text: str, ops: Sequence[str]) -> Trigger:
    parts = _split(text, " and ")
    earlier: tuple[str, ...] = ()
    if parts[-1].startswith(_EARLIER):
        earlier = tuple(name.strip() for name in parts.pop().removeprefix(_EARLIER).split(","))
    steps = _split(parts[0], " -> ") if len(parts) == 1 else []
    if len(steps) > 1 or (steps and (alone := _STEP.fullmatch(steps[0])) and alone["conditions"]):
        return replace(_graph(steps), earlier=earlier)
    return Trigger((tuple(ops),), tuple(_conditions(parts, 0)), earlier=earlier)


def _graph(steps: Sequence[str]) -> Trigger:
    ops, conditions, links = [], [], []
    for step, text in enumerate(steps):
        found = _STEP.fullmatch(text)
        if found is None:
            raise ValueError(f"{text!r} is not of the form 'Operator [conditions]'")
        ops.append(tuple(GRADIENT if op == "backward" else op for op in found["ops"].split("|")))
        if found["conditions"]:
            conditions += list(_conditions(_split(found["conditions"], " and "), step))
        reads = re.findall("[0-9]+", found["reads"] or (str(step) if step else ""))
        if not all(0 < int(place) <= step for place in reads):
            raise ValueError(f"{text!r} reads a node that does not come before it")
        links += [(int(place) - 1, step) for place in reads]
    return Trigger(tuple(ops), tuple(conditions), tuple(links))


def _conditions(texts: Sequence[str], step: int) -> Iterator[Condition]:
    for text in texts:
        if whole := _SHAPE.fullmatch(text):
            yield from _of_shape(whole["arg"], list(map(int, re.findall("[0-9]+", whole["extents"]))), step)
        elif text not in (ALWAYS, NO_CONDITION):
            yield _condition(text, step)


def _of_shape(arg: str, shape: Sequence[int], step: int) -> list[Condition]:
    extents = (Condition(Fact("extent", arg, axis, step), "==", extent) for axis, extent in enumerate(shape))
    return [Condition(Fact("rank", arg, node=step), "==", len(shape)), *extents]


def _condition(text: str, step: int) -> Condition:
    for kind, truth, template in _STATEMENTS:
        if found := template.fullmatch(text):
            return Condition(_fact(kind, found, step), "==", truth)
    found = _COMPARISON.fullmatch(text)
    if found is None:
        raise ValueError(f"{text!r} is no condition{_guess(text)}")
    if compared := _relation(found, step):
        return compared
    test, value = found["sign"] or found["word"], _value(found["value"])
    if found["word"]:
        value = tuple(map(plain, value)) if isinstance(value, tuple) else (value,)
    elif test in ("==", "!="):
        value = plain(value)
    elif not isinstance(value, int | float) or not abs(value) < 2**1023:
        raise ValueError(f"{test} needs one number without commas, not {found['value']!r}")
    elif test in ("<", ">"):
        test, value = f"{test}=", math.nextafter(value, math.inf if test == ">" else -math.inf)
    factors = tuple(_subject(part, step) for part in _split(found["subject"], "*"))
    fact = Fact("product", node=step, factors=factors) if len(factors) > 1 else factors[0]
    return Condition(fact, test, value, int(found["modulus"] or 0))


def _relation(found: re.Match[str], step: int) -> Condition | None:
    """A comparison of two extents. If a bare name follows ==, only `schemas.bound` can tell."""
    if not found["sign"] or found["modulus"]:
        return None
    try:
        left, right = (_subject(found[side].strip(), step) for side in ("subject", "value"))
    except ValueError:
        return None
    may_be_text = right.kind == "attribute" and found["sign"] in ("==", "!=")
    if may_be_text or not {left.kind, right.kind} <= {"extent", "attribute"}:
        return None
    return relation(left, found["sign"], right)


def relation(left: Fact, sign: str, right: Fact) -> Condition:
    """The condition that one extent compares so with another."""
    sides = (right, left) if sign in (">", "<=") else (left, right)
    fact = Fact("equal" if sign in ("==", "!=") else "less", node=left.node, factors=sides)
    return Condition(fact, "==", sign in ("==", "<", ">"))


def _subject(text: str, step: int) -> Fact:
    for kind, template in _SUBJECTS:
        if found := template.fullmatch(text):
            return _fact(kind, found, step)
    raise ValueError(f"{text!r} is nothing that a trigger can compare{_guess(text)}")


def _fact(kind: str, found: re.Match[str], step: int) -> Fact:
    parts = found.groupdict()
    arg = parts.get("arg", "")
    if arg in _NO_OPERAND and not KINDS[kind].of_values:
        raise ValueError(f"{found[0]!r} must name its operand")
    return Fact(kind, "" if arg in _NO_OPERAND else arg, int(parts.get("axis", 0)), step)


def _guess(text: str) -> str:
    subject = re.match(_NAME, text)
    forms = (form for kind in _KINDS for form in (KINDS[kind].text, KINDS[kind].denial))
    phrases = [form.format(arg=subject[0] if subject else "self", axis=0) for form in forms]
    guess = did_you_mean(text[:200], phrases, 0.75)
    return guess and f".{guess}"


def _value(text: str) -> Any:
    def read(node: ast.expr) -> Any:
        if isinstance(node, ast.Tuple | ast.List):
            return tuple(map(read, node.elts))
        if isinstance(node, ast.Name):
            return _BOOLEANS.get(node.id, node.id)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "torch":
            return node.attr
        if ast.unparse(node) == "-inf":
            return "-inf"
        value = ast.literal_eval(node)
        if not isinstance(value, str | int | float | None):
            raise ValueError
        return value

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python's remarks on the text as Python
            return read(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError, OverflowError):
        hint = ". For alternatives, make `trigger` a list" if " or " in text else ""
        raise ValueError(f"{text!r} is no number, name, quoted text or tuple of these{hint}") from None
