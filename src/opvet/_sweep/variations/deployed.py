"""Cases in the form in which a backend that lowers gets its models, and along the backend's own axes."""

from __future__ import annotations

import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from ..._backends import Description
from ..._program import GRADIENT, Layout, Program, roles
from ..case import Case, Kind, Selection
from . import preconditions

# Export turns these into the plain call, or refuses them.
_EXPORTED_AWAY = frozenset({Kind.BACKWARD, Kind.IN_PLACE, Kind.OUT})
_WEIGHTS = ("weight", "bias", "running_mean", "running_var")
_GRAPHS = 0.15  # the share of short graphs that is kept: each costs as much to lower as all its nodes
_UNLISTED = 0.08  # the share that is tried of the cases that a backend does not seem to have kernels for
_FED_WEIGHTS = 0.04  # the share of cases whose weights stay inputs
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
    return _deployed(program, frozen, options) if not operators or comes_down_to(program, operators) else None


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
