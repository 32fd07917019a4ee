"""For `--like`: each distinct call of a model as a sample, and a small copy of it for the variations."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import replace

from ..._dialects.features import FEATURES
from ..._program import Program, Ref, Tensor, resize, roles
from ..._program.graph import Arg
from ..variations import possible_dtypes, preconditions
from ..variations.extents import MOST_ELEMENTS, axes
from ..variations.outline import outline_of
from .sample import BorrowedSample, has_answer, single_calls

_SMALL = MOST_ELEMENTS // 32
_MOST_PROPOSALS = 12


def samples_of(model: Program) -> Iterator[BorrowedSample]:
    seen = set()
    for call in single_calls(model):
        signature = _signature(call)
        if signature in seen or not call.inputs:
            continue
        seen.add(signature)
        if FEATURES[call.dialect].folds_constants and all(tensor.constant for tensor in call.inputs.values()):
            continue  # folded away before it runs
        if has_answer(call):
            small = _smaller(call)
            for program in dict.fromkeys([call, small]):
                yield BorrowedSample.of(program, possible_dtypes(program))


def _signature(call: Program) -> str:
    """Equal for calls that differ only in their data."""
    settings = roles.setting_inputs(call)

    def described(arg: Arg) -> object:
        if isinstance(arg, Ref):
            tensor = call.inputs[arg.name]
            held = tensor.values.tolist() if arg.name in settings else None
            return tensor.shape, tensor.dtype, replace(tensor.layout, offset=0), tensor.constant, held
        return list(map(described, arg)) if isinstance(arg, tuple) else arg

    node = call.nodes[0]
    return repr((node.op, node.variant, {key: described(arg) for key, arg in node.args.items()}))


def _smaller(call: Program) -> Program:
    """The call with its longest axes shortened until it is quick, and with none of the user's values."""
    if call.elements <= _SMALL:
        return call
    program = preconditions.refilled(call, random.Random(0))
    stuck: set[tuple[str, int]] = set()
    while program.elements > _SMALL:
        choices = [(name, axis) for name, axis in axes(program) if (name, axis) not in stuck]
        choices = [(name, axis) for name, axis in choices if program.inputs[name].shape[axis] > 8]
        if not choices:
            break
        name, axis = max(choices, key=lambda choice: _weight(program.inputs[choice[0]], choice[1]))
        extent = max(program.inputs[name].shape[axis] // 32 * 8, 8)
        proposals = zip(range(_MOST_PROPOSALS), resize.resized(program, name, axis, extent), strict=False)
        smaller = next((proposal for _, proposal in proposals if outline_of(proposal)), None)
        if smaller is None:
            stuck.add((name, axis))
        program = smaller or program
    return program


def _weight(tensor: Tensor, axis: int) -> tuple[int, int]:
    return tensor.size, tensor.shape[axis]
