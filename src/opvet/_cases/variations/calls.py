"""Variations of the call itself: its axis, its opset, and what was called before it."""

from __future__ import annotations

import random
from dataclasses import replace
from functools import cache
from itertools import islice

from ..._dialects.features import FEATURES
from ..._dialects.vocabulary import vocabulary
from ..._program import Arg, Blob, Node, Program, Ref, edits, roles
from ..._program.graph import refs_in
from ..._program.sequence import same_graph
from . import operands, preconditions
from .extents import MOST_ELEMENTS, with_a_remainder
from .outline import outline_of

_OLDEST_OPSET = 7  # that runtimes still promise to run
_MOST_TWINS = 4
_MOST_TWIN_ELEMENTS = 1 << 14  # another stride or dilation can square the work of a call
_MOST_RESIZED_ELEMENTS = 1 << 11
_LIKE_DTYPES = {"float32": "float16", "float16": "float32", "bfloat16": "float16", "float64": "float32"}
# Numbers whose default is None, each with a value that it often has.
_LEFT_OPEN: dict[str, Arg] = {"correction": 1, "scale": 0.5, "divisor_override": 1, "eps": 1e-5, "value": 0}
_KEEPS_AXES = ("keepdim", "keepdims")
# These attributes state a fact about the operands, so changing one would make the call invalid.
_PROMISES = frozenset({"assume_unique", "unsafe", "hermitian", "include_last_offset", "sorted"})


def along_another_axis(program: Program, rng: random.Random) -> Program | None:
    """Another axis, counted from either end, and kept or dropped."""
    node, rank = program.nodes[0], edits.highest_rank(program)
    if not rank or preconditions.is_rigid(program) or preconditions.ordered_inputs(program):
        return None
    args = dict(node.args)
    for key in ("dim", "axis", "axes"):
        if type(args.get(key)) is int:
            args[key] = rng.randrange(-rank, rank)
        elif isinstance(args.get(key), tuple) and args[key] and not any(refs_in(args[key])):
            chosen = rng.sample(range(rank), min(len(args[key]), rank))
            args[key] = tuple(axis - rank * rng.getrandbits(1) for axis in chosen)
    for key in _KEEPS_AXES:
        if key in args:
            args[key] = type(args[key])(rng.getrandbits(1))
    if args == node.args or roles.index_inputs(program):  # indices are in range only along their own axis
        return None
    return replace(program, nodes=(replace(node, args=args), *program.nodes[1:]))


def in_an_older_opset(program: Program, rng: random.Random) -> Program | None:
    """At an opset in which one of its operators had another definition."""
    import onnx.defs

    current = program.opsets.get("", 0)
    versions: set[int] = set()
    for node in program.nodes:
        standard = not node.variant and onnx.defs.has(node.op, current)
        if not standard or any(isinstance(arg, Blob) for arg in node.args.values()):
            return None
        version = onnx.defs.get_schema(node.op, current).since_version - 1
        while version >= _OLDEST_OPSET and onnx.defs.has(node.op, version):
            versions.add(version)
            version = onnx.defs.get_schema(node.op, version).since_version - 1
    return at_opset(program, rng.choice(sorted(versions))) if versions else None


def at_opset(program: Program, opset: int) -> Program | None:
    """The same Program at another opset. None if it cannot be written there."""
    nodes = [_as_of(node, opset, program) for node in program.nodes]
    if None in nodes:
        return None
    return edits.pruned(
        replace(program, nodes=tuple(filter(None, nodes)), opsets={**program.opsets, "": opset})
    )


def _as_of(node: Node, opset: int, program: Program) -> Node | None:
    """The call under an older definition, in which some inputs were still attributes."""
    import onnx.defs

    if not onnx.defs.has(node.op, opset):
        return None
    schema = onnx.defs.get_schema(node.op, opset)
    formals = iter(formal.name for formal in schema.inputs)
    args: dict[str, Arg] = {}
    for key, arg in node.args.items():
        if isinstance(arg, Ref) and key in schema.attributes:
            if arg.name not in program.inputs:
                return None
            values = program.inputs[arg.name].values.ravel().tolist()
            listed = str(schema.attributes[key].type).endswith("S")  # INTS, FLOATS
            args[key] = tuple(values) if listed or len(values) != 1 else values[0]
        elif arg is None or any(refs_in(arg)):
            if (name := next(formals, None)) is not None:
                args[name] = arg
            elif arg is not None:
                return None
        elif key in schema.attributes:
            args[key] = arg
    return None if schema.deprecated else replace(node, args=args)


@cache
def _numeric_defaults(dialect: str, op: str) -> dict[str, Arg]:
    """The numbers that a call of a standard operator may leave out."""
    words = vocabulary(dialect)
    arguments = words.arguments(op) if op in words.standard_operators() else {}
    numbers = {key: arg for key, arg in arguments.items() if type(arg) in (int, float)}
    return numbers | {key: _LEFT_OPEN[key] for key in _LEFT_OPEN if arguments.get(key, 0) is None}


def _with_other_attributes(program: Program, rng: random.Random) -> list[Program]:
    """A few calls, each with one attribute changed, after one with all those changed."""

    def nudged(arg: Arg) -> Arg:
        if isinstance(arg, tuple) and arg:
            if rng.getrandbits(1) and arg != (swapped := (*arg[:-2], *arg[:-3:-1])):
                return swapped  # which often keeps the result's shape, and so a key that holds only shapes
            return (*arg[:-1], nudged(arg[-1]))
        if isinstance(arg, bool):
            return not arg
        if isinstance(arg, int):
            return arg - 1 if arg > 1 else arg + 1
        return arg / 2 + 0.125 if isinstance(arg, float) else arg

    node = program.nodes[0]
    given = {key: arg for key, arg in node.args.items() if arg is not None}
    args = {**_numeric_defaults(program.dialect, node.op), **given}
    keys = [key for key, arg in args.items() if key not in _PROMISES and nudged(arg) != arg]
    if not keys or preconditions.is_rigid(program) or roles.index_inputs(program):
        return []
    chosen = rng.sample(keys, min(len(keys), _MOST_TWINS))
    twins = [edits.with_argument(program, 0, key, nudged(args[key])) for key in chosen]
    if len(chosen) == 1:
        return twins
    # A cache keeps the first call that has its key. If the key lacks two attributes, that must change both.
    changed = replace(node, args={**node.args, **{key: nudged(args[key]) for key in chosen}})
    return [replace(program, nodes=(changed, *program.nodes[1:])), *twins]


def _after(program: Program, earlier: Program | None) -> Program | None:
    if earlier is None or program.earlier or program.elements > MOST_ELEMENTS:
        return None
    # With other values in its free inputs, a call is as valid as the case itself, which is checked later.
    is_valid = preconditions.divides_safely if _form(earlier) == _form(program) else outline_of
    return replace(program, earlier=(earlier,)) if is_valid(earlier) else None


def _form(program: Program) -> object:
    return program.nodes, [(each.shape, each.dtype, each.layout) for each in program.inputs.values()]


def repeated(program: Program, rng: random.Random) -> Program | None:
    """Run the same call first, on the same or other values. That shows a reused buffer or a cached weight."""
    if not _constants(program) or rng.getrandbits(1):  # other weights need a model of their own
        return _on_the_same_model(program, rng)
    earlier = operands.with_fresh_values(program, rng) if rng.random() < 0.75 else None
    return _after(program, earlier or program)


def _on_the_same_model(program: Program, rng: random.Random) -> Program | None:
    """Call one loaded model a few times, with other values or extents. That shows state that it keeps."""
    earlier: list[Program] = []
    for _ in range(rng.choice((1, 2, 2))):
        other = (rng.random() < 0.5 and _resized(program, rng)) or program
        if not same_graph(other, program) or _constants(other) != _constants(program):
            other = program
        other = operands.with_fresh_values(other, rng) or other
        call = edits.with_inputs(other, {name: program.inputs[name] for name in _constants(program)})
        earlier += [call] if _after(program, call) else []
    return replace(program, earlier=tuple(earlier), same_model=True) if earlier else None


def _constants(program: Program) -> dict[str, tuple[int, ...]]:
    """The shapes of the weights, which stay the same from call to call."""
    fixed = program.inputs.keys() - roles.setting_inputs(program)
    return {name: x.shape for name, x in program.inputs.items() if x.constant and name in fixed}


def after_a_near_twin(program: Program, rng: random.Random) -> Program | None:
    """Run calls first that each differ in one thing. That shows a cache whose key leaves it out."""
    if program.elements > _MOST_TWIN_ELEMENTS:
        return None
    twins = _with_other_attributes(program, rng) if rng.random() < 0.7 else []
    if valid := tuple(twin for twin in twins if _after(program, twin)):
        return replace(program, earlier=valid)
    changes = [along_another_axis, _in_a_like_dtype, _resized]
    changes += [operands.in_another_layout] * FEATURES[program.dialect].has_strides
    rng.shuffle(changes)
    others = (twin for change in changes if (twin := change(program, rng)) and _after(program, twin))
    valid = tuple(islice(others, _MOST_TWINS))
    return replace(program, earlier=valid) if valid else None


def _resized(program: Program, rng: random.Random) -> Program | None:
    """Only a small call. Finding how an axis grows doubles it, which beside a long filter is slow."""
    return with_a_remainder(program, rng) if program.elements <= _MOST_RESIZED_ELEMENTS else None


def _in_a_like_dtype(program: Program, rng: random.Random) -> Program | None:
    """Floats in another floating type, which nearly every operator takes; other operands in any type."""
    name = operands.main_input(program)
    if name and (dtype := program.inputs[name].dtype) in _LIKE_DTYPES:
        return operands.in_dtype(program, _LIKE_DTYPES[dtype], rng)
    return operands.in_another_dtype(program, rng)
