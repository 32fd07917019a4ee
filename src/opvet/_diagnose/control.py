"""Running a failing case again in float32, to tell a fault of the dtype from one of the kernel."""

from __future__ import annotations

from dataclasses import replace

from .._backends.check import Checker
from .._errors import InvalidProgram
from .._judge import Verdict
from .._program import Program, Symbol, dtypes, edits, roles

_SAYS = {
    Verdict.OK: "the same case is right in float32",
    Verdict.IMPRECISE: "the same case is imprecise in float32",
    Verdict.WRONG: "the same case is wrong in float32 too",
    Verdict.CRASH: "the same case crashes in float32",
    Verdict.UNSUPPORTED: "the backend declines the same case in float32",
    Verdict.UNDECIDED: "the same case cannot be judged in float32",
}


def float32_control(program: Program, checker: Checker) -> str:
    """A sentence on the verdict that `program` gets with its numbers in float32."""
    if is_float32(program):
        return "the case is in float32 already" if _number_types(program) else "the case holds no numbers"
    found = checked_in_float32(program, checker)
    if found is None and set(filter(dtypes.is_float, _number_types(program))) == {"float32"}:
        return "the case's floats are float32 already"
    return _SAYS[found[1]] if found else "the case has no float32 form"


def is_float32(program: Program) -> bool:
    """Whether a case has no numbers of another type."""
    return _number_types(program) <= {"float32"}


def checked_in_float32(program: Program, checker: Checker) -> tuple[Program, Verdict] | None:
    """The case in float32, and its verdict. None if the case is in float32 already, or has no such form."""
    others = _number_types(program) - {"float32"}
    # Integers beside floats may have to stay as they are: a length, a zero point.
    floats = set(filter(dtypes.is_float, others))
    for chosen in filter(None, (floats, others - floats and others)):
        try:
            return (form := _in_float32(program, chosen)), checker.check(form).verdict
        except InvalidProgram:
            continue
    return None


def _number_types(program: Program) -> set[str]:
    """The types of the data, and the float types that arguments name."""
    held = {program.inputs[name].dtype for name in roles.data_inputs(program)}
    args = (arg for node in program.nodes for arg in node.args.values())
    named = {arg.name for arg in args if isinstance(arg, Symbol) and arg.kind == "dtype"}
    return (held - {"bool", "string"}) | set(filter(dtypes.is_float, named))


def _in_float32(program: Program, types: set[str]) -> Program:
    for old in sorted(types):
        # Built first, since a recipe gives other values in another type.
        names = [name for name, tensor in program.inputs.items() if tensor.dtype == old]
        built = {name: replace(program.inputs[name], data=program.inputs[name].tile.values) for name in names}
        program = edits.retyped(edits.with_inputs(program, built), old, "float32")
    return replace(program, earlier=tuple(_in_float32(earlier, types) for earlier in program.earlier))
