"""Fewer and plainer attributes, layouts, flags and dtypes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ..._program import GRADIENT, Arg, Layout, Program, dtypes, edits, roles
from ..._program.tensor import Storage
from ..search import Search
from ..spellings import without_argument

_NEAR = 8  # integers up to here are tried one by one


def _arguments(program: Program) -> list[tuple[int, str]]:
    nodes = enumerate(program.nodes)
    return [(index, key) for index, node in nodes if node.op != GRADIENT for key in reversed(list(node.args))]


def drop_arguments(search: Search) -> None:
    """Attributes back to their defaults; optional operands, and items of operand lists, left out."""
    for index, key in _arguments(search.best):
        if search.best.nodes[index].args.get(key) is not None:
            search.attempt_cure(partial(_without, index, key))
        while search.attempt_any(_shorter_lists(search.best, index, key)):
            pass


def _without(index: int, key: str, program: Program) -> Iterator[Program]:
    if key in program.nodes[index].args:
        yield from without_argument(program, index, key)


def _shorter_lists(program: Program, index: int, key: str) -> Iterator[Program]:
    node = program.nodes[index]
    if f"{key}[1]" in dict(roles.slots(node)):
        items = node.args[key]
        for place in reversed(range(len(items))):
            yield edits.with_argument(program, index, key, items[:place] + items[place + 1 :])


def plainer_attributes(search: Search) -> None:
    """Numbers nearer to 0 and 1, in attributes and in the inputs that stand for them."""
    for index, key in _arguments(search.best):
        while search.attempt_any(
            edits.with_setting(search.best, index, key, arg)
            for arg in _plainer(edits.setting(search.best, index, key))
        ):
            pass


def _plainer(arg: Arg) -> Iterator[Arg]:
    if type(arg) is int:
        yield from _smaller(arg)
    elif type(arg) is float:
        yield from (1.0, 0.5, 2.0, float(f"{arg:.1g}"))
    elif isinstance(arg, tuple) and arg and all(type(item) is int for item in arg):
        # All axes move together first: setting them apart could walk into another fault.
        for limit in _smaller(max(arg)):
            yield tuple(min(item, limit) for item in arg)
        if len(set(arg)) > 1:
            yield tuple(item - min(arg) for item in arg)
            for place, item in enumerate(arg):
                yield from ((*arg[:place], less, *arg[place + 1 :]) for less in _smaller(item))


def _smaller(number: int) -> list[int]:
    size, sign = abs(number), -1 if number < 0 else 1
    steps = [size - (size >> shift) for shift in range(1, size.bit_length())] if size > _NEAR else range(size)
    return [sign * less for less in dict.fromkeys([0, 1, 2, *steps]) if less < size]


def _together_then_alone(search: Search, names: list[str], **fields: object) -> None:
    if names and not search.attempt(edits.with_fields(search.best, names, **fields)) and len(names) > 1:
        for name in names:
            search.attempt(edits.with_fields(search.best, [name], **fields))


def plain_layouts(search: Search) -> None:
    names = [name for name, tensor in search.best.inputs.items() if not tensor.layout.plain]
    written_out = {
        name: replace(search.best.inputs[name], data=search.best.inputs[name].values) for name in names
    }
    if search.attempt(edits.with_fields(edits.with_inputs(search.best, written_out), names, layout=Layout())):
        return
    for name in names:
        for part in ("order", "gaps", "broadcast", "offset"):
            layout = replace(search.best.inputs[name].layout, **{part: getattr(Layout(), part)})
            search.attempt(edits.with_inputs(search.best, {name: replace(written_out[name], layout=layout)}))


def default_options(search: Search) -> None:
    """The backend's own choice on each of its axes."""
    for key in search.best.options:
        search.attempt(edits.without_option(search.best, key))


def plain_flags(search: Search) -> None:
    """Static shapes, inputs in place of constants, and no gradient. Constants are stored plainly."""
    for way in Storage:
        search.attempt_any(edits.without_storage(search.best, way))
    fixed = roles.setting_inputs(search.best) | roles.matched_scalars(search.best)
    for flag, plain in (("dynamic", ()), ("constant", False), ("requires_grad", False)):
        inputs = search.best.inputs
        names = [name for name in inputs if getattr(inputs[name], flag) and name not in fixed]
        _together_then_alone(search, names, **{flag: plain})


def single_precision(search: Search) -> None:
    """float32, which every backend has, if the fault is there too."""
    for dtype in sorted({tensor.dtype for tensor in search.best.inputs.values()}):
        if dtypes.is_float(dtype) and dtype != "float32":
            search.attempt(edits.retyped(search.best, dtype, "float32"))
