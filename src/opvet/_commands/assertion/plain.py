"""Compares the results that are not tensors."""

from __future__ import annotations

import cmath
import enum
import reprlib
from numbers import Number
from typing import Any

import numpy as np
import torch

from .escapes import same_bits
from .trees import described

_NUMBERS = (bool, int, float, complex)
_EXACT = Number | str | bytes | enum.Enum | range | slice | set | frozenset | type | torch.dtype | np.dtype
_LAST_DIGITS = 2**-50  # `d**-0.5` and `1 / sqrt(d)` are both right


class Incomparable(Exception):
    """Two leaves cannot be compared. The message continues a sentence that starts with the leaf's name."""


def as_python(leaf: Any) -> Any:
    """A NumPy scalar as a Python number, and anything else as it is."""
    return leaf.item() if isinstance(leaf, np.generic) else leaf


def _kind(leaf: Any) -> type:
    leaf = as_python(leaf)
    kinds = (torch.Tensor, np.ndarray, enum.Enum, *_NUMBERS, str)
    return next((kind for kind in kinds if isinstance(leaf, kind)), type(leaf))


def other_kind(wanted: Any, got: Any) -> str:
    """What is wrong with the type of a leaf, if anything."""
    if _kind(wanted) is _kind(got):
        return ""
    return f"is {described(as_python(got))}, where it should be {described(as_python(wanted))}"


def other_value(wanted: Any, got: Any, rounded: bool) -> str:
    """What is wrong with a leaf of the right kind, if anything. Raises Incomparable.

    `rounded` says that a Python float may have the rounding errors of a tensor.
    """
    if isinstance(wanted, np.ndarray):
        return _other_array(wanted, got)
    rounded |= isinstance(wanted, np.inexact) and not isinstance(wanted, float | complex)
    wanted, got = as_python(wanted), as_python(got)
    if wanted is not None and not isinstance(wanted, _EXACT):
        raise Incomparable(f"is {described(wanted)}, which opvet cannot compare. Return what it holds")
    if wanted == got or (isinstance(wanted, float | complex) and cmath.isnan(wanted) and cmath.isnan(got)):
        return ""
    flaw = f"is {reprlib.repr(got)}, where it should be {reprlib.repr(wanted)}"
    if isinstance(wanted, float | complex):
        if cmath.isclose(wanted, got, rel_tol=_LAST_DIGITS):
            return ""
        if rounded:
            raise Incomparable(f"{flaw} but for rounding errors of unknown size. Return it as a tensor")
    return flaw


def _other_array(wanted: np.ndarray, got: np.ndarray) -> str:
    if got.shape != wanted.shape:
        return f"has shape {list(got.shape)}, where it should have {list(wanted.shape)}"
    if got.dtype != wanted.dtype and not got.dtype.kind == wanted.dtype.kind == "U":
        return f"is {got.dtype}, where it should be {wanted.dtype}"
    if wanted.dtype.hasobject:
        pairs = zip(wanted.flat, got.flat, strict=True)
        flaws = (other_kind(*pair) or other_value(*pair, True) for pair in pairs)
        return next((f"has an element that {flaw}" for flaw in flaws if flaw), "")
    bad = np.argwhere((wanted != got) & ((wanted == wanted) | (got == got)))
    if not len(bad) or same_bits(wanted, got):
        return ""
    at = tuple(bad[0].tolist())
    flaw = f"holds {got[at]} at {list(at)}, where it should hold {wanted[at]}"
    if wanted.dtype.kind in "fcV":
        raise Incomparable(
            f"{flaw} but for rounding errors of unknown size. Compute the reference in PyTorch"
        )
    return flaw
