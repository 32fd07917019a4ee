"""Cases in the form in which a backend that lowers gets its models, and along the backend's own axes."""

from __future__ import annotations

import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ..._backends import Description
from ..._dialects import dialect
from ..._errors import InvalidProgram, Unclaimed
from ..._program import GRADIENT, Layout, Program, dtypes, roles
from ..case import Case, Kind, Selection
from . import preconditions

# Export turns these into the plain call, or refuses them.
_EXPORTED_AWAY = frozenset({Kind.BACKWARD, Kind.IN_PLACE, Kind.OUT})
_WEIGHTS = ("weight", "bias", "running_mean", "running_var")
_GRAPHS = 0.15  # the share of short graphs that is kept: each costs as much to lower as all its nodes
_UNLISTED = 0.08  # the share that is tried of the cases that a backend does not seem to have kernels for
_FED_WEIGHTS = 0.04  # the share of cases whose weights stay inputs
_LEAST_SQUARE, _MOST_SQUARES = 1e-3, 5e4  # on average, and in all
_STRETCH = 64  # cases in a row under the same options, since only those can share a pack
_OFF_DEFAULT = 0.4  # the chance of each axis, in a stretch that is not plain


def fitted(backend: Description, selection: Selection, cases: Iterator[Case]) -> Iterator[Case]:
    if not backend.lowers:
        yield from cases
        return
    dice = selection.random("deployed")
    listed = {key: frozenset(names) for key, names in backend.takes.items() if names}
    for place, case in enumerate(case for case in cases if _is_worth_lowering(case, dice)):
        stretch = place // _STRETCH
        options = _options(backend.axes, selection.random("axes", stretch)) if stretch % 2 else {}
        fed = case.kind is Kind.CONSTANT or dice.random() < _FED_WEIGHTS
        frozen = () if fed else (*_WEIGHTS, *["mat2"] * (dice.random() < 0.5 and "aten.bmm" not in case.ops))
        label = " ".join(filter(None, (case.label, *map("=".join, options.items()))))
        takes = {} if dice.random() < _UNLISTED or selection.ops else listed
        if selection.dtypes or case.dtype in takes.get("dtypes", (case.dtype,)):
            build = partial(_built, case.build, frozen, options, takes.get("operators"))
            yield replace(case, build=build, label=label)


def _is_worth_lowering(case: Case, dice: random.Random) -> bool:
    return dice.random() < _GRAPHS if case.kind is Kind.GRAPH else case.kind not in _EXPORTED_AWAY


def _options(axes: Mapping[str, Sequence[str]], dice: random.Random) -> dict[str, str]:
    chosen = [key for key in axes if dice.random() < _OFF_DEFAULT] or dice.sample(list(axes), bool(axes))
    return {key: dice.choice(axes[key]) for key in chosen}


def _built(
    build: Callable[[], Program | None],
    frozen: Collection[str],
    options: Mapping[str, str],
    operators: frozenset[str] | None,
) -> Program | None:
    from .core_operators import comes_down_to  # imports PyTorch

    program = build()
    if program is None or GRADIENT in program.ops or preconditions.addresses_storage(program):
        return None
    if operators and not comes_down_to(program, operators):
        return None
    if any("fp16" in key for key in options) and not all(map(_fits_half, (program, *program.earlier))):
        options = {key: text for key, text in options.items() if "fp16" not in key}
    return _deployed(program, frozen, options)


def _fits_half(program: Program) -> bool:
    """Whether no operand or result, nor the sum of its squares, leaves the range of float16.

    A case that does overflows on any device that is told to use half precision, which is no fault.
    """
    try:
        operands = dialect(program.dialect).trace(program).operands
        results = dialect(program.dialect).evaluate(program).values.values()
    except (InvalidProgram, Unclaimed):
        return False
    arrays = [dtypes.widen(x.values) for node in operands for x in node.values() if dtypes.is_float(x.dtype)]
    with np.errstate(all="ignore"):
        for values in (*arrays, *(result.data for result in results if dtypes.is_float(result.dtype))):
            squares = float(np.square(abs(values)).sum())
            if values.any() and not _LEAST_SQUARE * values.size <= squares <= _MOST_SQUARES:
                return False
    return True


def _deployed(program: Program, frozen: Collection[str], options: Mapping[str, str]) -> Program:
    weights = {name for node in program.nodes for slot, name in roles.slots(node) if slot in frozen}
    weights -= set(preconditions.written_inputs(program))
    inputs = {}
    for name, tensor in program.inputs.items():
        if not tensor.layout.plain:
            tensor = replace(
                tensor, layout=Layout(), data=tensor.values if tensor.layout.broadcast else tensor.data
            )
        inputs[name] = replace(tensor, constant=True, dynamic=()) if name in weights else tensor
    earlier = tuple(_deployed(call, frozen, options) for call in program.earlier)
    return replace(program, inputs=inputs, earlier=earlier, options=options)
