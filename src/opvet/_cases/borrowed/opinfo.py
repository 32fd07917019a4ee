"""Calls from PyTorch's own description of its operators. Importing it takes seconds: see `cache`."""

from __future__ import annotations

import random
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch

from ..._dialects.aten.arrays import dtype_name
from ..._dialects.aten.record import record
from ..._program import Program
from .sample import BorrowedSample, most_unlike, single_calls

_RARE = ("_foreach_", "linalg.", "fft.", "special.", "masked.", "signal.", "sparse.")  # the rarest last
_TRIED = (torch.float32, torch.int64, torch.complex64, torch.bool)
_USUAL = (
    *("float16", "bfloat16", "float32", "float64", "complex64"),
    *("int64", "int32", "int16", "int8", "uint8", "bool"),
)
_MOST_EXAMINED = 64
_MOST_KEPT = 20
_MOST_KEPT_OF_PARTS = 2  # of a function that is written in Python, and calls several operators
_MOST_ELEMENTS = 20_000


@cache
def _entries() -> list[Any]:
    """PyTorch's OpInfo entries, those of neural networks first."""
    from torch.testing._internal import common_methods_invocations as tables

    lists = [
        getattr(tables, f"foreach_{kind}_op_db", [])
        for kind in ("unary", "binary", "pointwise", "reduce", "other")
    ]

    def rarity(entry: Any) -> int:
        if entry.name.startswith("nn.functional."):
            return -1
        return next((place + 1 for place, start in enumerate(_RARE) if entry.name.startswith(start)), 0)

    return sorted([*tables.op_db, *(entry for table in lists for entry in table)], key=rarity)


def collect(part: int, parts: int) -> Iterator[BorrowedSample]:
    """The samples of one part of the entries."""
    entries = _entries()
    torch.set_grad_enabled(False)
    for entry in entries[len(entries) * part // parts : len(entries) * (part + 1) // parts]:
        # Only the CPU's types: those of a GPU differ between machines, and with them would the plan.
        supported = {dtype_name(dtype) for dtype in entry.dtypes}
        supported |= {"float16", "bfloat16"} if "float32" in supported else set()
        dtype = next((dtype for dtype in _TRIED if dtype in entry.dtypes), None)
        whole: dict[str, list[Program]] = {}
        pieces: dict[str, list[Program]] = {}
        for program in _recorded(entry, dtype) if dtype else ():
            for call in single_calls(program):
                (whole if len(program.nodes) == 1 else pieces).setdefault(call.ops[0], []).append(call)
        for calls, count in ((whole, _MOST_KEPT), (pieces, _MOST_KEPT_OF_PARTS)):
            for programs in calls.values():
                for program in most_unlike(programs, count):
                    yield BorrowedSample.of(program, [name for name in _USUAL if name in supported])


def _recorded(entry: Any, dtype: torch.dtype) -> Iterator[Program]:
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    extra = (
        {"num_input_tensors": [3], "allow_higher_dtype_scalars": False} if "_foreach_" in entry.name else {}
    )
    try:
        # `sample_inputs` would also search the stack for a running test, which takes far longer.
        samples = list(entry.sample_inputs_func(entry, "cpu", dtype, False, **extra))
    except Exception:  # it needs a GPU, or a package that opvet does without
        return
    for sample in (
        random.Random(0).sample(samples, _MOST_EXAMINED) if len(samples) > _MOST_EXAMINED else samples
    ):
        try:
            recording = record(entry.op, (sample.input, *sample.args), sample.kwargs)
        except Exception:
            continue
        if not recording.frozen and recording.program.elements <= _MOST_ELEMENTS:
            yield recording.program
