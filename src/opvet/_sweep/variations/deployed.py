"""Cases in the form in which a backend that lowers gets its models, and along the backend's own axes."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from ..._backends import Description
from ..._program import GRADIENT, Layout, Program, roles
from ..case import Case, Kind, Selection
from . import preconditions

# Export turns these into the plain call, or refuses them.
_EXPORTED_AWAY = frozenset({Kind.BACKWARD, Kind.IN_PLACE, Kind.OUT})
_WEIGHTS = frozenset({"weight", "bias", "running_mean", "running_var"})
_FED_WEIGHTS = 0.1  # the share of cases whose weights stay inputs
_STRETCH = 64  # cases in a row under the same options, since only those can share a pack
_OFF_DEFAULT = 0.4  # the chance of each axis, in a stretch that is not plain


def fitted(backend: Description, selection: Selection, cases: Iterator[Case]) -> Iterator[Case]:
    if not backend.lowers:
        yield from cases
        return
    for place, case in enumerate(case for case in cases if case.kind not in _EXPORTED_AWAY):
        stretch = place // _STRETCH
        options = _options(backend.axes, selection.random("axes", stretch)) if stretch % 2 else {}
        frozen = case.kind is not Kind.CONSTANT and selection.random("weights", place).random() > _FED_WEIGHTS
        label = " ".join(filter(None, (case.label, *map("=".join, options.items()))))
        yield replace(case, build=partial(_built, case.build, frozen, options), label=label)


def _options(axes: Mapping[str, Sequence[str]], dice: random.Random) -> dict[str, str]:
    chosen = [key for key in axes if dice.random() < _OFF_DEFAULT] or dice.sample(list(axes), bool(axes))
    return {key: dice.choice(axes[key]) for key in chosen}


def _built(build: Callable[[], Program | None], frozen: bool, options: Mapping[str, str]) -> Program | None:
    program = build()
    if program is None or GRADIENT in program.ops or preconditions.addresses_storage(program):
        return None
    return _deployed(program, frozen, options)


def _deployed(program: Program, frozen: bool, options: Mapping[str, str]) -> Program:
    weights = {name for node in program.nodes for slot, name in roles.slots(node) if slot in _WEIGHTS}
    weights -= set(preconditions.written_inputs(program))
    inputs = {}
    for name, tensor in program.inputs.items():
        if not tensor.layout.plain:
            tensor = replace(tensor, layout=Layout(), data=tensor.values if tensor.layout.broadcast else tensor.data)
        inputs[name] = replace(tensor, constant=True, dynamic=()) if frozen and name in weights else tensor
    earlier = tuple(_deployed(call, frozen, options) for call in program.earlier)
    return replace(program, inputs=inputs, earlier=earlier, options=options)
