"""Small changes to a Program. An edit only proposes: the reference says whether the result is valid."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from . import dtypes, roles
from .fitting import fitted
from .graph import GRADIENT, Arg, Node, Program, Ref, Symbol
from .layout import Layout
from .recipes import Recipe
from .tensor import Storage, Tensor

AXIS_NUMBERS = frozenset({"dim", "dims", "dim0", "dim1", "dim2", "axis", "axes", "perm"})
_PERMUTATIONS = frozenset({"dims", "perm"})


def with_inputs(program: Program, changed: Mapping[str, Tensor]) -> Program:
    """The Program with these inputs replaced or added."""
    return replace(program, inputs={**program.inputs, **changed})


def without_option(program: Program, key: str) -> Program:
    return replace(program, options={other: text for other, text in program.options.items() if other != key})


def with_fields(program: Program, names: Iterable[str], **fields: Any) -> Program:
    """These inputs with other fields, such as `layout=Layout()` or `constant=True`."""
    return with_inputs(program, {name: replace(program.inputs[name], **fields) for name in names})


def without_storage(program: Program, way: Storage) -> Iterator[Program]:
    """With no constant stored in this way, if any is; and then with each one alone changed."""
    plain = {
        name: replace(tensor, storage=tensor.storage & ~way)
        for name, tensor in program.inputs.items()
        if way in tensor.storage
    }
    if len(plain) > 1:
        yield with_inputs(program, plain)
    yield from (with_inputs(program, {name: tensor}) for name, tensor in plain.items())


def with_values(tensor: Tensor, data: np.ndarray | Recipe) -> Tensor:
    """`tensor` holding values that are not the user's."""
    if not isinstance(data, Recipe):
        data = dtypes.convert(np.asarray(data), tensor.dtype).reshape(tensor.shape)
    return replace(tensor, data=data, private=False)


def with_argument(program: Program, index: int, key: str, arg: Arg) -> Program:
    """Node `index` with this argument set."""
    node = program.nodes[index]
    return fitted(with_node(program, index, replace(node, args={**node.args, key: arg})))


def setting(program: Program, index: int, key: str) -> Arg:
    """An argument's value, also where ONNX passes it as an input such as `pads`."""
    arg = program.nodes[index].args.get(key)
    if isinstance(arg, Ref) and arg.name in roles.setting_inputs(program):
        values = program.inputs[arg.name].values
        return tuple(values.tolist()) if values.ndim else values.item()
    return arg


def with_setting(program: Program, index: int, key: str, value: Arg) -> Program:
    """Set an argument, also where ONNX passes it as an input."""
    arg = program.nodes[index].args.get(key)
    if not isinstance(arg, Ref):
        return with_argument(program, index, key, value)
    values = dtypes.convert(np.asarray(value), program.inputs[arg.name].dtype)
    return with_fields(program, [arg.name], shape=values.shape, data=values)


def with_node(program: Program, index: int, node: Node) -> Program:
    """Another node in the place of node `index`, and without the inputs that are then unused."""
    return pruned(replace(program, nodes=(*program.nodes[:index], node, *program.nodes[index + 1 :])))


def pruned(program: Program) -> Program:
    """Without the inputs that nothing reads."""
    used = {name for node in program.nodes for name in node.reads}.union(program.outputs)
    return replace(program, inputs={name: tensor for name, tensor in program.inputs.items() if name in used})


def needed(nodes: Sequence[Node], outputs: Iterable[str]) -> list[Node]:
    """The nodes that these outputs are computed from, where no node writes to an operand."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.reads)
            kept.append(node)
    return kept[::-1]


def with_dtype(program: Program, names: Iterable[str], dtype: str) -> Program:
    """These inputs in another element type."""
    changed = {}
    for name in names:
        tensor = program.inputs[name]
        data = tensor.data
        if not isinstance(data, Recipe):
            data = dtypes.convert(dtypes.widen(data if dtype.startswith("complex") else data.real), dtype)
        changed[name] = replace(tensor, dtype=dtype, data=data)
    return with_inputs(program, changed)


def retyped(program: Program, old: str, new: str, everywhere: bool = False) -> Program:
    """Every data input of type `old`, and every argument that names that type, in type `new`.

    With `everywhere`, so are the other inputs, such as a fill value.
    """
    inputs = program.inputs if everywhere else roles.data_inputs(program)
    names = [name for name in inputs if program.inputs[name].dtype == old]
    named = Symbol("dtype", old)
    nodes = tuple(
        replace(
            node, args={key: Symbol("dtype", new) if arg == named else arg for key, arg in node.args.items()}
        )
        for node in program.nodes
    )
    return replace(with_dtype(program, names, new), nodes=nodes)


def layouts(rank: int) -> Iterator[Layout]:
    """One layout of each kind that a tensor of this rank can have."""
    if rank > 1:
        yield Layout.transposed(rank)
    if rank > 3:
        yield Layout.channels_last(rank)
    if rank:
        yield Layout(gaps=(0,) * (rank - 1) + (1,))
        yield Layout(broadcast=(0,))
    yield Layout(offset=1)


def without_axis(program: Program, axis: int) -> Iterator[Program]:
    """The inputs of the highest rank without this axis, of which the first slice is kept."""
    names, rank = _highest(program)
    inputs = {name: _dropped(program.inputs[name], axis) for name in names}
    if all(program.inputs[name].shape[axis] for name in names):
        yield from _following(with_inputs(program, inputs), rank, axis, grow=False)


def without_unit_axis(program: Program) -> list[Iterator[Program]]:
    """The proposals of `without_axis` for each axis of extent 1. The only axis is never removed."""
    names, rank = _highest(program)
    units = (axis for axis in range(rank) if all(program.inputs[name].shape[axis] == 1 for name in names))
    return [without_axis(program, axis) for axis in units] if rank > 1 else []


def with_axis(program: Program, axis: int) -> Iterator[Program]:
    """The inputs of the highest rank with a new axis of extent 1 at this place."""
    names, rank = _highest(program)
    inputs = {name: _inserted(program.inputs[name], axis) for name in names}
    yield from _following(with_inputs(program, inputs), rank, axis, grow=True)


def highest_rank(program: Program) -> int:
    return _highest(program)[1]


def _highest(program: Program) -> tuple[list[str], int]:
    settings = roles.setting_inputs(program)
    ranks = {name: len(tensor.shape) for name, tensor in program.inputs.items() if name not in settings}
    highest = max(ranks.values(), default=0)
    return [name for name, rank in ranks.items() if rank == highest], highest


def _dropped(tensor: Tensor, axis: int) -> Tensor:
    def kept(axes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(other - (other > axis) for other in axes if other != axis)

    old = tensor.layout
    order, gaps = kept(old.order), old.gaps[:axis] + old.gaps[axis + 1 :]
    order = () if list(order) == sorted(order) else order
    layout = Layout(order, gaps if any(gaps) else (), kept(old.broadcast), old.offset)
    shape = tensor.shape[:axis] + tensor.shape[axis + 1 :]
    data = tensor.data
    if not isinstance(data, Recipe) and tensor.shape[axis]:
        data = tensor.values.take([0], axis).reshape(shape)
    return replace(tensor, shape=shape, data=data, layout=layout, dynamic=kept(tensor.dynamic))


def _inserted(tensor: Tensor, axis: int) -> Tensor:
    def moved(axes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(other + (other >= axis) for other in axes)

    old = tensor.layout
    gaps = old.gaps and (*old.gaps[:axis], 0, *old.gaps[axis:])
    layout = Layout(old.order and (axis, *moved(old.order)), gaps, moved(old.broadcast), old.offset)
    shape = (*tensor.shape[:axis], 1, *tensor.shape[axis:])
    data = tensor.data if isinstance(tensor.data, Recipe) else tensor.values.reshape(shape)
    return replace(tensor, shape=shape, data=data, layout=layout, dynamic=moved(tensor.dynamic))


def _following(program: Program, rank: int, axis: int, grow: bool) -> Iterator[Program]:
    """Adjust the arguments to an added or removed axis: first only axis numbers, then per-axis lists too."""
    settings = roles.setting_inputs(program)
    for lists in (False, True):
        inputs, nodes = dict(program.inputs), []
        for node in program.nodes:
            args = dict(node.args)
            for key, arg in node.args.items():
                if isinstance(arg, Ref) and arg.name in settings:
                    tensor = program.inputs[arg.name]
                    listed = tensor.values.tolist()
                    listed = _follow(key, tuple(listed) if tensor.shape else listed, rank, axis, grow, lists)
                    values = np.asarray(listed, tensor.values.dtype)
                    inputs[arg.name] = replace(tensor, shape=values.shape, data=values, dynamic=())
                elif node.op != GRADIENT:
                    args[key] = _follow(key, arg, rank, axis, grow, lists)
            nodes.append(replace(node, args=args))
        yield replace(program, inputs=inputs, nodes=tuple(nodes))


def _follow(key: str, arg: Arg, rank: int, axis: int, grow: bool, lists: bool) -> Arg:
    numbers = isinstance(arg, tuple) and all(type(item) in (int, float) for item in arg)
    if key in AXIS_NUMBERS and type(arg) is int:
        return _renumbered(arg, rank, axis, grow)
    if key in AXIS_NUMBERS and numbers:
        kept = [_renumbered(item, rank, axis, grow) for item in arg if grow or item % max(rank, 1) != axis]
        if grow and key in _PERMUTATIONS and len(arg) == rank:
            kept.insert(axis, axis)
        return tuple(kept)
    if not (lists and numbers and arg):
        return arg
    if key == "pads":  # all the beginnings, then all the ends
        half = len(arg) // 2
        return _listed(arg[:half], rank, axis, grow, 0) + _listed(arg[half:], rank, axis, grow, 0)
    return _listed(arg, rank, axis, grow, type(arg[0])("padding" not in key))


def _listed(items: tuple[Any, ...], rank: int, axis: int, grow: bool, neutral: Any) -> tuple[Any, ...]:
    """A list with an item for each of the last axes."""
    place = axis - (rank - len(items))
    if place < 0:
        return items
    return (*items[:place], neutral, *items[place:]) if grow else items[:place] + items[place + 1 :]


def _renumbered(number: int, rank: int, axis: int, grow: bool) -> int:
    step = 1 if grow else -1
    if number >= 0:
        return number + step if number > axis or (grow and number == axis) else number
    return number - step if number + rank < axis else number
