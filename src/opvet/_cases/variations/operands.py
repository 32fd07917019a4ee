"""Variations of the operands: their dtypes, values and layouts, and whether they are constant or dynamic."""

from __future__ import annotations

import random
from dataclasses import replace

from ..._dialects import Tag, has_tag
from ..._dialects.vocabulary import vocabulary
from ..._program import Layout, Program, Recipe, dtypes, edits, roles
from ..._program.recipes import OVERFLOWING, value_classes
from . import preconditions
from .layouts import any_layout

# The half types are listed twice, so that they are drawn twice as often.
_COMMON_DTYPES = (
    *("float16", "bfloat16", "float16", "bfloat16", "float32", "float64", "complex64"),
    *("int64", "int32", "int16", "int8", "uint8", "bool"),
)
_AT_THE_ENDS = OVERFLOWING | {"subnormal"}  # of a dtype's range, so a product or a sum would leave it
_ORDINARY = frozenset({*_COMMON_DTYPES, "uint16", "uint32", "uint64"})


def main_input(program: Program) -> str | None:
    """The operand whose dtype is the case's dtype: the first that holds data, and if possible no mask."""
    names = preconditions.free_inputs(program) or roles.data_inputs(program) or list(program.inputs)
    return min(names, key=lambda name: program.inputs[name].dtype == "bool", default=None)


def in_dtype(program: Program, dtype: str, rng: random.Random) -> Program | None:
    """Convert the main operand, and all operands of the same dtype, to this dtype."""
    name = main_input(program)
    if name is None:
        return None
    old = program.inputs[name].dtype
    if old == dtype:
        return program
    if not (dtypes.is_float(old) and dtypes.is_float(dtype)):
        free = preconditions.free_inputs(program)
        if any(
            program.inputs[other].dtype == old and other not in free for other in roles.data_inputs(program)
        ):
            return None
        program = preconditions.refilled(program, rng)
    elif has_tag(program, Tag.CONDITIONED) and dtypes.float_format(dtype).digits < 24:
        return None
    elif dtype.startswith("complex"):
        fresh = {key: Recipe("normal", rng.getrandbits(24)) for key in preconditions.free_inputs(program)}
        program = edits.with_inputs(
            program, {k: edits.with_values(program.inputs[k], v) for k, v in fresh.items()}
        )
    return edits.retyped(program, old, dtype)


def possible_dtypes(program: Program) -> tuple[str, ...]:
    """The types that the main operand may have, as far as a schema says."""
    name = main_input(program)
    node = next((node for node in program.nodes if name in node.reads), None)
    if node is None:
        return _COMMON_DTYPES
    slot = next(slot for slot, value in roles.slots(node) if value == name).partition("[")[0]
    allowed = vocabulary(program.dialect).operand_dtypes(node, slot, program.opsets)
    return _COMMON_DTYPES if allowed is None else tuple(sorted(_ORDINARY.intersection(allowed)))


def in_another_dtype(program: Program, rng: random.Random) -> Program | None:
    name = main_input(program)
    others = [dtype for dtype in possible_dtypes(program) if name and dtype != program.inputs[name].dtype]
    return in_dtype(program, rng.choice(others), rng) if others else None


def _beside_the_main(program: Program) -> list[str]:
    written = preconditions.written_inputs(program)
    return [name for name in preconditions.free_inputs(program)[1:] if name not in written]


def with_mixed_dtypes(program: Program, rng: random.Random) -> Program | None:
    """One operand in a type of its own, which PyTorch promotes."""
    names = _beside_the_main(program)
    if not names or not preconditions.promotes_first(program):
        return None
    name = rng.choice(names)
    dtype = rng.choice(
        [other for other in _COMMON_DTYPES if other not in (program.inputs[name].dtype, "complex64")]
    )
    return edits.with_dtype(preconditions.refilled(program, rng), [name], dtype)


def with_a_broadcast_operand(program: Program, rng: random.Random) -> Program | None:
    """One operand of an elementwise call as a single number, or without one of its axes."""
    names = [name for name in preconditions.free_inputs(program) if program.inputs[name].size > 1]
    if len(names) < 2 or not preconditions.maps_elements(program):
        return None
    program, name = preconditions.refilled(program, rng), rng.choice(names)
    shape = program.inputs[name].shape
    axis = rng.randrange(len(shape))
    smaller = rng.choice([(), (1,), shape[1:], (*shape[:axis], 1, *shape[axis + 1 :])])
    return edits.with_fields(program, [name], shape=smaller, layout=Layout(), dynamic=())


def unusual_classes(program: Program, dtype: str) -> list[str]:
    """The value classes that the call may get if its main operand has this dtype."""
    if dtype not in _ORDINARY or has_tag(program, Tag.SPECIAL_FUNCTION):
        return []
    maps = preconditions.maps_elements(program) and not dtype.startswith("complex")
    return [name for name in value_classes(dtype) if maps or name not in _AT_THE_ENDS]


def with_unusual_values(program: Program, rng: random.Random, value_class: str = "") -> Program | None:
    """A class of values, by default a random one, in one operand, mostly the first, or in all."""
    names = [name for name in preconditions.free_inputs(program) if program.inputs[name].size]
    if not names:
        return None
    names = rng.choice([names[:1], names[:1], [rng.choice(names)], names])
    dtype = program.inputs[names[0]].dtype
    classes = [name for name in unusual_classes(program, dtype) if value_class in ("", name)]
    if not classes:
        return None
    recipe = value_classes(dtype)[rng.choice(classes)]
    changed = {
        name: edits.with_values(program.inputs[name], replace(recipe, seed=rng.getrandbits(24)))
        for name in names
        if program.inputs[name].dtype == dtype
    }
    return edits.with_inputs(program, changed)


def with_fresh_values(program: Program, rng: random.Random) -> Program | None:
    """Ordinary values again, but other ones."""
    program = preconditions.refilled(program, rng)
    changed = {
        name: replace(tensor, data=replace(tensor.data, seed=rng.getrandbits(24)))
        for name in preconditions.free_inputs(program)
        if isinstance((tensor := program.inputs[name]).data, Recipe)
    }
    return edits.with_inputs(program, changed) if changed else None


def in_another_layout(program: Program, rng: random.Random) -> Program | None:
    """One operand as a view, or several."""
    names = [name for name, tensor in program.inputs.items() if tensor.size]
    if not names or has_tag(program, Tag.ADDRESSES_STORAGE | Tag.LIE_ALIKE):
        return None
    views = [name for name in names if program.inputs[name].size > 1] or names
    free = () if preconditions.written_inputs(program) else preconditions.free_inputs(program)
    changed = {
        name: replace(program.inputs[name], layout=any_layout(program.inputs[name], rng, name in free))
        for name in (views if rng.random() < 0.25 else [rng.choice(views)])
    }
    return edits.with_inputs(program, changed)


def in_channels_last(program: Program, rng: random.Random) -> Program | None:
    """Every image and filter in the channels-last layout, as in a converted model."""
    changed = {
        name: replace(tensor, layout=Layout.channels_last(len(tensor.shape)))
        for name, tensor in program.inputs.items()
        if len(tensor.shape) in (4, 5) and tensor.size
    }
    return (
        edits.with_inputs(program, changed)
        if changed and not has_tag(program, Tag.ADDRESSES_STORAGE)
        else None
    )


def with_constants(program: Program, rng: random.Random) -> Program | None:
    """Make some operands constants. One data operand stays an input, so the call is not folded away."""
    written = preconditions.written_inputs(program)
    names = [
        name for name, tensor in program.inputs.items() if name not in written and not tensor.requires_grad
    ]
    data = [name for name in roles.data_inputs(program) if name in names]
    if len(names) < 2 or not data:
        return None
    fed = rng.choice([data[0], rng.choice(data)])
    others = [name for name in names if name != fed]
    constants = rng.choice([others, [name for name in others if rng.random() < 0.5]])
    changed = {
        name: replace(tensor, constant=name in constants, dynamic=() if name in constants else tensor.dynamic)
        for name in names
        if (tensor := program.inputs[name]).constant != (name in constants)
    }
    return edits.with_inputs(program, changed) if changed else None


def with_dynamic_axes(program: Program, rng: random.Random) -> Program | None:
    """The first axis of each operand, or all of them, hidden from the compiler."""
    every = rng.random() < 0.5
    changed = {
        name: replace(tensor, dynamic=tuple(range(len(tensor.shape) if every else 1)))
        for name in roles.data_inputs(program)
        if (tensor := program.inputs[name]).shape and not tensor.constant
    }
    return edits.with_inputs(program, changed) if changed else None
