"""Adapt cases to a backend that lowers whole models, such as ExecuTorch.

Weights become constants and inputs contiguous, as in a deployed model. The backend's own options vary too.
"""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from ..._backends import Description
from ..._dialects import Tag, dialect, has_tag, operator_of
from ..._errors import InvalidProgram, NoReference
from ..._program import GRADIENT, Layout, Node, Program, dtypes, edits, roles
from ..._program.rounds import ROUNDS
from ..case import CaseKind, Selection, SweepCase
from . import operands, preconditions

# Export turns these into the plain call, or refuses them.
_EXPORTED_AWAY = frozenset({CaseKind.BACKWARD, CaseKind.IN_PLACE, CaseKind.OUT})
_WEIGHTS = ("weight", "bias", "running_mean", "running_var")
_AS_LAYERS = 0.7  # the share of matrix products whose `Operator.weights` are constants, as in a layer
_GRAPHS = 0.15  # the share of short graphs that is kept: each costs as much to lower as all its nodes
_UNLISTED = 0.05  # the share of cases that are tried although the backend lists no kernel for them
_FED_WEIGHTS = 0.04  # the share of cases whose weights stay inputs
_LEAST_SQUARE, _MOST_SQUARES = 1e-3, 5e4  # on average, and in all
_MOST_FOR_OTHER_VALUES = 1 << 14  # elements; the reference of a larger case is slow too
_MIXINGS = 6  # attempts to draw a dtype that the backend lists
_STRETCH = 64  # cases in a row under the same options, since only those can share a pack
_OFF_DEFAULT = 0.4  # the chance that an option is set; every other stretch sets none


def as_deployed(
    backend: Description, selection: Selection, cases: Iterator[SweepCase]
) -> Iterator[SweepCase]:
    """The cases to run on this backend. They are unchanged if it does not lower."""
    if not backend.lowers:
        yield from cases
        return
    listed = {key: frozenset(names) for key, names in backend.takes.items() if names}
    seen: Counter[object] = Counter()
    kept = 0
    for case in cases:
        if not (case.ops and case.dtype):  # its source has nothing ready, or has failed
            yield case
            continue
        # The order of the sources may depend on timing, so a case's seed must not depend on its place.
        name = case.ops, case.dtype, str(case.kind), case.label
        seen[name] += 1
        rng = partial(selection.random, "deployed", name, seen[name])
        if _is_worth_lowering(case, rng("worth")):
            stretch, kept = kept // _STRETCH, kept + 1
            options = _options(backend.axes, selection.random("axes", stretch)) if stretch % 2 else {}
            yield from _variants(case, options, listed, selection, rng)


def _variants(
    case: SweepCase,
    options: Mapping[str, str],
    listed: Mapping[str, frozenset[str]],
    selection: Selection,
    rng: Callable[..., random.Random],
) -> Iterator[SweepCase]:
    """One case as deployed, then the same graph with other values, and with mixed dtypes."""
    rolls = rng()
    takes = {} if rolls.random() < _UNLISTED or selection.ops else listed
    if not selection.dtypes and case.dtype not in takes.get("dtypes", (case.dtype,)):
        return
    fed = case.kind is CaseKind.CONSTANT or rolls.random() < _FED_WEIGHTS
    frozen = () if fed else _WEIGHTS + (_layer_weights(case.ops) if rolls.random() < _AS_LAYERS else ())
    label = " ".join(filter(None, (case.label, *map("=".join, options.items()))))
    build = cache(partial(_built, case.build, frozen, options, takes.get("operators")))
    yield replace(case, build=build, label=label)
    for turn in range(1, ROUNDS):  # lowering is what a case costs, so its graph is fed other values too
        other = partial(_fed_again, build, partial(rng, turn))
        yield replace(case, kind=CaseKind.VALUES, build=other, label=f"{label} other values".strip())
    if not selection.dtypes:  # a delegate tends to choose its kernel by the dtype of one operand
        mixed = partial(_with_mixed_dtypes, build, partial(rng, "mixed"), listed.get("dtypes"))
        yield replace(case, kind=CaseKind.DTYPE, build=mixed, label=f"{label} mixed dtypes".strip())


def _layer_weights(ops: Sequence[str]) -> tuple[str, ...]:
    return tuple(operator_of(Node(ops[0], {}, ())).weights) if len(ops) == 1 else ()


def _is_worth_lowering(case: SweepCase, rng: random.Random) -> bool:
    return rng.random() < _GRAPHS if case.kind is CaseKind.GRAPH else case.kind not in _EXPORTED_AWAY


def _options(axes: Mapping[str, Sequence[str]], rng: random.Random) -> dict[str, str]:
    chosen = [key for key in axes if rng.random() < _OFF_DEFAULT] or rng.sample(list(axes), bool(axes))
    return {key: rng.choice(axes[key]) for key in chosen}


def _built(
    build: Callable[[], Program | None],
    frozen: Collection[str],
    options: Mapping[str, str],
    operators: frozenset[str] | None,
) -> Program | None:
    from .core_operators import comes_down_to  # imports PyTorch

    program = build()
    if program is None or GRADIENT in program.ops or has_tag(program, Tag.ADDRESSES_STORAGE):
        return None
    if operators and not comes_down_to(program, operators):
        return None
    if any("fp16" in key for key in options) and not all(map(_fits_half, (program, *program.earlier))):
        options = {key: text for key, text in options.items() if "fp16" not in key}
    return _deployed(program, frozen, options)


def _fed_again(build: Callable[[], Program | None], rng: Callable[[], random.Random]) -> Program | None:
    program = build()
    return program and with_other_values(program, rng())


def with_other_values(program: Program, rng: random.Random) -> Program | None:
    """The same graph and constants, fed a class of unusual values. None if it is large, or takes none."""
    if program.earlier or program.elements > _MOST_FOR_OTHER_VALUES:
        return None
    changed = operands.with_unusual_values(program, rng) or program
    fed = {name: x for name, x in changed.inputs.items() if not x.constant and x is not program.inputs[name]}
    return _if_allowed(edits.with_inputs(program, fed)) if fed else None


def _with_mixed_dtypes(
    build: Callable[[], Program | None], rng: Callable[[], random.Random], listed: Collection[str] | None
) -> Program | None:
    program, rolls = build(), rng()
    if program is None or program.earlier or len(program.nodes) > 1:
        return None
    for _ in range(_MIXINGS):
        changed = operands.with_mixed_dtypes(program, rolls)
        if changed is None or not listed or all(x.dtype in listed for x in changed.inputs.values()):
            return changed and _if_allowed(changed)
    return None


def _if_allowed(program: Program) -> Program | None:
    halved = any("fp16" in key for key in program.options)
    return program if preconditions.divides_safely(program) and (not halved or _fits_half(program)) else None


def _fits_half(program: Program) -> bool:
    """Whether no operand or result, nor the sum of its squares, leaves the range of float16.

    A case that does overflows on any device that is told to use half precision, which is no fault.
    """
    try:
        traced = dialect(program.dialect).trace(program).operands
        results = dialect(program.dialect).evaluate(program).values.values()
    except (InvalidProgram, NoReference):
        return False
    arrays = [dtypes.widen(x.values) for node in traced for x in node.values() if dtypes.is_float(x.dtype)]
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
