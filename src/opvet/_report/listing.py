"""A failing case in words: its values' names, its calls, and a few of its results."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection

import numpy as np

from .._judge import Outcome, Symptom
from .._program import GRADIENT, Arg, Blob, Program, Recipe, Ref, Symbol, Tensor, dtypes
from .._program.graph import refs_in
from .overflow import overflow_in_mismatch
from .text import first_few, printable

_SHOWN = 4  # wrong elements
_LISTED = 8  # elements of an input
_MOST_CALLS = 12
_MOST_EARLIER = 2  # calls that are spelt out


def role_names(
    program: Program, respell: Callable[[str], str] = str, reserved: Collection[str] = ()
) -> Callable[[str], str]:
    """A function that names each of a Program's values after the argument that it is passed as."""
    names: dict[str, str] = {}
    taken = set(reserved)

    def give(name: str, role: str) -> None:
        if name and name not in names:
            stem = respell(re.sub(r"^[0-9_]+|[^A-Za-z0-9_]|_+$", "", role)[:24] or "t")
            numbered = (f"{stem}{number}" for number in range(2, len(taken) + 3))
            names[name] = stem if stem not in taken else next(one for one in numbered if one not in taken)
            taken.add(names[name])

    for node in program.nodes:
        for key, arg in node.args.items():
            for ref in refs_in(arg):
                give(ref.name, key)
        for name in node.outputs:
            give(name, "grad" if node.op == GRADIENT else "y" if name in program.outputs else "t")
    for name in program.inputs:
        give(name, "x")
    return lambda name: names.get(name, name)


def listing(program: Program) -> tuple[str, ...]:
    """One line for each call. An input is described where it is first used."""
    earlier = [f"earlier: {line}" for call in program.earlier for line in listing(call)]
    if program.same_model and 0 < len(program.earlier) <= _MOST_CALLS:
        earlier = [f"earlier, on the same loaded model: {_apart(call, program)}" for call in program.earlier]
    elif len(earlier) > _MOST_EARLIER:
        ops = [node.op for call in program.earlier for node in call.nodes]
        earlier = [
            f"earlier: {len(ops)} calls in the same process, of {first_few(list(dict.fromkeys(ops)), 3)}"
        ]
    program = program.renamed(role_names(program))
    undescribed = dict(program.inputs)

    def show(arg: Arg) -> str:
        if isinstance(arg, Ref):
            return (
                f"{arg.name}: {_tensor(undescribed.pop(arg.name))}" if arg.name in undescribed else arg.name
            )
        if isinstance(arg, tuple):
            return f"[{', '.join(map(show, arg))}]"
        return arg.name if isinstance(arg, Symbol) else "..." if isinstance(arg, Blob) else repr(arg)

    lines = []
    for node in program.nodes[:_MOST_CALLS]:
        args = [
            show(arg) if isinstance(arg, Ref) else f"{key}={show(arg)}"
            for key, arg in node.args.items()
            if arg is not None
        ]
        lines.append(
            f"{', '.join(name or '_' for name in node.outputs) or '_'} = {node.op}({', '.join(args)})"
        )
    if len(program.nodes) > _MOST_CALLS:
        lines.append(f"... and {len(program.nodes) - _MOST_CALLS:,} more nodes")
    if program.options:
        lines.append(f"with {', '.join(map('='.join, program.options.items()))}")
    return tuple(map(printable, [*earlier, *lines]))


def _apart(call: Program, last: Program) -> str:
    """An earlier call's inputs, and those of its arguments that the last call does not have."""
    name = role_names(call)
    parts = [f"{name(key)}: {_tensor(tensor)}" for key, tensor in call.inputs.items() if not tensor.constant]
    for node, other in zip(call.nodes, last.nodes, strict=False):
        numbers = {key: arg for key, arg in node.args.items() if not any(refs_in(arg))}
        parts += [f"{key}={arg!r}" for key, arg in numbers.items() if arg != other.args.get(key)]
    return first_few(parts, _SHOWN)


def _tensor(tensor: Tensor) -> str:
    marks = {"constant": tensor.constant, "dynamic": tensor.dynamic, "requires_grad": tensor.requires_grad}
    words = [*(word for word, present in marks.items() if present), *tensor.layout.kinds]
    text = " ".join([*words, f"{tensor.dtype}{list(tensor.shape)}"])
    if 0 < tensor.size <= _LISTED and not tensor.private:
        return f"{text} = {_values(tensor.values.reshape(-1), tensor.dtype)}"
    if isinstance(tensor.data, Recipe) and tensor.data.kind == "full":
        return f"{text} of {tensor.data.high:g}"
    return text


def reason(program: Program, outcome: Outcome) -> str:
    """What is wrong with a case's results, in the names that `listing` gives."""
    if outcome.alias:
        return outcome.alias.describe(role_names(program))
    name = role_names(program)(outcome.subject)
    if (mismatch := outcome.mismatch) is None or outcome.stray:
        subject = rf"(?<!\S){re.escape(outcome.subject)}(?= (has|is|was) )"
        return re.sub(subject, lambda _: name, outcome.reason, count=1) if name else outcome.reason
    count, size = int(np.count_nonzero(mismatch.bad)), mismatch.bad.size
    overflow = f"; {words}" if (words := overflow_in_mismatch(outcome)) else ""
    if count == size:
        return f"{name} is off{overflow}" if size == 1 else f"every element of {name} is off{overflow}"
    places = np.unravel_index(np.flatnonzero(mismatch.bad)[:_SHOWN], mismatch.bad.shape)
    indices = ", ".join(map(str, np.transpose(places).tolist())) + (" and more" if count > _SHOWN else "")
    verb = "is" if count == 1 else "are"
    return f"{count:,} of the {size:,} elements of {name} {verb} off, at {indices}{overflow}"


def samples(outcome: Outcome) -> tuple[str, str]:
    """What should have come and what came, for the first few elements that are off."""
    if mismatch := outcome.mismatch:
        places = np.flatnonzero(mismatch.bad)[:_SHOWN]
        expected, actual = (np.ravel(values)[places] for values in (mismatch.expected, mismatch.actual))
        shown = _values(expected, mismatch.dtype), _values(actual, mismatch.dtype)
        return shown if shown[0] != shown[1] else (_values(expected, "float64"), _values(actual, "float64"))
    wanted = outcome.expected.values.get(outcome.subject) if outcome.expected else None
    came = outcome.actual.get(outcome.subject)
    if outcome.symptom in (Symptom.SHAPE, Symptom.DTYPE) and wanted and came is not None:
        return f"{wanted.dtype}{list(wanted.data.shape)}", f"{dtypes.name_of(came.dtype)}{list(came.shape)}"
    return "", ""


def _values(values: np.ndarray, dtype: str) -> str:
    """Floats get the digits that tell their type's values apart, and no more."""
    if dtypes.is_float(dtype) and dtypes.is_float(dtypes.name_of(values.dtype)):
        return f"[{', '.join(str(value).removesuffix('.0') for value in dtypes.convert(values, dtype))}]"
    return printable(str(values.tolist()))[:200]
