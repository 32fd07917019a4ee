"""Shrinking a fault that needs earlier calls of the same loaded model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from .._dialects import dialect
from .._errors import InvalidProgram, NoReference
from .._program import Layout, Program, Recipe, Tensor, dtypes, edits, roles
from .._program.resize import with_extent
from .._program.sequence import same_graph, same_values

_values: WeakKeyDictionary[Program, dict[str, Tensor]] = WeakKeyDictionary()


def followed(call: Program, old: Program, new: Program) -> Program:
    """Make the change that turned the last call `old` into `new` in an earlier call too.

    Whatever sets the earlier call apart stays as it is: its own extents, values, layouts and numbers.
    """
    if not same_graph(call, old):
        return call
    pairs = {was.key: (own, was) for own, was in zip(call.nodes, old.nodes, strict=True)}
    nodes = []
    for node in new.nodes:
        own, was = pairs.get(node.key, (node, node))
        apart = {key: arg for key, arg in own.args.items() if key in node.args and arg != was.args[key]}
        nodes.append(replace(node, args={**node.args, **apart}))
    inputs = {}
    for name, tensor in new.inputs.items():
        mine = call.inputs.get(name) or _operands(call).get(name)
        inputs[name] = _followed(mine, old.inputs.get(name, tensor), tensor) if mine else tensor
    return replace(new, inputs=inputs, nodes=tuple(nodes), earlier=(), same_model=False)


def _operands(call: Program) -> dict[str, Tensor]:
    if call not in _values:
        try:
            traced = dialect(call.dialect).trace(call).operands
        except (InvalidProgram, NoReference):
            traced = ()
        _values[call] = {name: tensor for operands in reversed(traced) for name, tensor in operands.items()}
    return _values[call]


def _followed(mine: Tensor, old: Tensor, new: Tensor) -> Tensor:
    if same_values(mine, old):
        mine = replace(mine, shape=new.shape, dtype=new.dtype, data=new.data, private=new.private)
    elif len(mine.shape) == len(old.shape) == len(new.shape):
        for axis, (own, was, now) in enumerate(zip(mine.shape, old.shape, new.shape, strict=True)):
            mine = with_extent(mine, axis, now) if own == was != now else mine
    elif len(mine.shape) == len(old.shape) == len(new.shape) + 1:  # an axis of extent 1 was dropped
        units = (at for at, n in enumerate(old.shape) if n == 1 == mine.shape[at])
        unit = next((at for at in units if old.shape[:at] + old.shape[at + 1 :] == new.shape), None)
        if unit is not None:
            values = mine.values.squeeze(unit)
            mine = replace(mine, shape=values.shape, data=values)
    if mine.dtype == old.dtype != new.dtype:
        mine = replace(mine, dtype=new.dtype, data=dtypes.convert(dtypes.widen(mine.values), new.dtype))
    rank = len(mine.shape)
    layout = new.layout if mine.layout == old.layout else mine.layout
    return replace(
        mine,
        layout=layout if layout.fits(rank) else Layout(),
        constant=new.constant,
        requires_grad=new.requires_grad,
        dynamic=tuple(axis for axis in new.dynamic if axis < rank),
    )


def with_fewer_calls(program: Program) -> Iterator[Program]:
    """The case with some of its earlier calls left out, the boldest proposal first."""
    earlier = program.earlier
    half = len(earlier) // 2
    kept = [earlier[:1], earlier[-1:], earlier[:half], earlier[half:]]
    kept += [earlier[:place] + earlier[place + 1 :] for place in reversed(range(len(earlier)))]
    return (replace(program, earlier=each) for each in dict.fromkeys(kept) if 0 < len(each) < len(earlier))


def with_a_plainer_call(program: Program, place: int) -> Iterator[Program]:
    """The case with smaller or plainer inputs in one earlier call."""
    call = program.earlier[place]
    free = [name for name in call.inputs if name in program.inputs and name not in roles.setting_inputs(call)]

    def proposals() -> Iterator[dict[str, Tensor]]:
        axes = [(name, axis, n) for name in free for axis, n in enumerate(call.inputs[name].shape)]
        for extent in sorted({n for _, _, n in axes if n > 1}, reverse=True):
            steps = (extent - (extent >> shift) for shift in range(1, extent.bit_length()))
            for less in sorted({less for less in (1, 2, 3, *steps) if less < extent}):
                inputs = dict(call.inputs)
                for name, axis, _ in (each for each in axes if each[2] == extent):
                    inputs[name] = with_extent(inputs[name], axis, less)
                yield inputs
        yield {
            name: replace(call.inputs[name], data=call.inputs[name].values, layout=Layout()) for name in free
        }
        for name in (name for name in roles.data_inputs(call) if name in free):
            tensor = call.inputs[name]
            if tensor.dtype != "string" and not tensor.constant:
                counting = (np.arange(tensor.size) + place) % 9 + 1
                for fill in (np.full(tensor.shape, 2 + place), counting, Recipe("normal", 50 + place)):
                    yield {name: edits.with_values(tensor, fill)}

    for inputs in proposals():
        earlier = (*program.earlier[:place], edits.with_inputs(call, inputs), *program.earlier[place + 1 :])
        yield replace(program, earlier=earlier)
