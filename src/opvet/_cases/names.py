"""What the names given to `--ops` and `--dtypes` select."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence

from .._dialects.features import FEATURES, full_name, short_name
from .._errors import NoCases, UsageError
from .._program import dtypes
from .case import CaseSource
from .families import FAMILIES

_FAMILIES = {name: family for family in FAMILIES for name in (family.name, *family.aliases)}
_DTYPE_NAMES = {
    **dict.fromkeys(("float", "fp32", "f32"), "float32"),
    **dict.fromkeys(("half", "fp16", "f16"), "float16"),
    **dict.fromkeys(("double", "fp64", "f64"), "float64"),
    "bf16": "bfloat16",
    "long": "int64",
}
_COMMON_DTYPES = ("float32", "float16", "bfloat16", "float64", "int64", "int32", "int8", "uint8", "bool")


def dtypes_named(names: Sequence[str]) -> frozenset[str] | None:
    """The dtypes that `--dtypes` names; None if it names none. Raises UsageError."""
    return frozenset(map(dtype_named, names)) or None


def dtype_named(name: str) -> str:
    """The dtype that a user means by `half`, `fp16` or `torch.float16`. Raises UsageError."""
    plain = name.lower().removeprefix("torch.")
    dtype = _DTYPE_NAMES.get(plain, plain)
    try:
        dtypes.numpy_dtype(dtype if dtype.isidentifier() else "?!")
    except TypeError:
        raise UsageError(
            f"--dtypes {name}: there is no such dtype.{_guess(plain, _COMMON_DTYPES)} "
            f"The common ones are {', '.join(_COMMON_DTYPES)}."
        ) from None
    return dtype


def operators_named(
    names: Sequence[str], dialect: str, sources: Sequence[CaseSource]
) -> tuple[frozenset[str] | None, list[str]]:
    """The operators meant (None for no names), and the names that only the other dialect knows.

    Raises UsageError for a name that neither knows, or if nothing is left.
    """
    meant = {name: _meaning(name, dialect, sources) for name in names}
    foreign = [name for name, ops in meant.items() if not ops]
    for name in foreign:
        others = (_meaning(name, other, sources) for other in FEATURES if other != dialect)
        if not (_is_in_a_family(name) or any(others)):
            known = [*(op for source in sources for op in sorted(source.operators(dialect))), *_FAMILIES]
            raise UsageError(
                f"--ops {name}: there is no such operator or family.{_guess(name, known)} The families are "
                f"{', '.join(family.name for family in FAMILIES)} and graph; `opvet sweep --list` "
                "shows operators."
            )
    if names and len(foreign) == len(meant):
        raise NoCases(
            f"--ops {','.join(names)}: this backend runs {FEATURES[dialect].framework} operators, "
            "and none is named. Name a family, such as conv, or choose another --backend."
        )
    return frozenset(op for ops in meant.values() for op in ops) or None, foreign


def _is_in_a_family(name: str) -> bool:
    """Whether it names a family or one of its operators. Unlike `_meaning`, this imports no framework."""
    forms = (form for family in FAMILIES for form in family.forms)
    return name.lower() in _FAMILIES or any(_key(form.operator) == _key(name) for form in forms)


def _meaning(name: str, dialect: str, sources: Sequence[CaseSource]) -> set[str]:
    """The operators of a family in lower case (`softmax`), or else the one named (`Softmax`, `aten::mm`)."""
    if name not in _FAMILIES:
        for source in sources:  # the later ones are slow to ask
            if ops := {op for op in source.operators(dialect) if _key(op) == _key(name)}:
                return ops
    family = _FAMILIES.get(name.lower())
    return {form.operator for form in family.forms_in(dialect)} if family else set()


def _key(name: str) -> str:
    return short_name(full_name(name)).partition(".")[0].lower()


def _guess(name: str, known: Iterable[str]) -> str:
    by_key = {_key(candidate): candidate for candidate in known}
    near = [by_key[key] for key in difflib.get_close_matches(_key(name), by_key, 3)]
    return f" Did you mean {' or '.join(near)}?" if near else ""
