"""Variations of a case in one setting: a dtype, an attribute, a layout, a flag.

Each function yields groups of proposals, and the first valid one of each group is run. `few` asks for fewer,
because checks are slow.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from .._dialects import FEATURES, dialect
from .._program import GRADIENT, Arg, Layout, Program, Recipe, Ref, Symbol, Tensor, dtypes, edits, roles
from .._program.fitting import with_extent
from .._program.operators import Tag, operator_of
from .._program.tensor import Storage
from .gradients import with_other_gradients
from .spellings import without_argument

Probes = Iterator[Iterable[Program]]

_FLOATS = ("float32", "float16", "bfloat16", "float64")
_INTEGERS = ("int32", "int64", "int8", "uint8", "int16")
_USUAL_EPSILON = 1e-5
_STRIDED_OPERANDS = 4
_OPSETS = (11, 13, 18, 21)
# They follow extents, or make the result random.
_UNVARIED = frozenset({"kernel_shape", "group", "groups", "num_groups", "stash_type", "dropout_p"})
_WORDS = (
    ("sum", "mean", "amax", "amin", "prod"),
    ("none", "add", "mul", "max", "min"),
    ("add", "multiply"),
    ("none", "tanh"),
    ("floor", "trunc"),
    ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
    ("constant", "reflect", "replicate", "circular", "edge", "wrap"),
    ("zeros", "border", "reflection"),
    ("nearest", "linear", "cubic"),
    ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"),
    ("same", "valid"),
    ("SAME_UPPER", "SAME_LOWER", "VALID"),
    ("DCR", "CRD"),
    ("LEFT", "RIGHT"),
)
"""The words that stand in for each other. The reference says which of them an operator takes."""


def _other_dtypes(dtype: str, few: bool) -> list[str]:
    near, far = (_FLOATS, _INTEGERS) if dtypes.is_float(dtype) else (_INTEGERS, _FLOATS)
    others = [other for other in near if other != dtype]
    return [others[0], far[0]] if few else [*others, *far]


def of_dtypes(program: Program, few: bool) -> Probes:
    data = roles.data_inputs(program)
    present = list(dict.fromkeys(program.inputs[name].dtype for name in data))
    if len(pair := [dtype for dtype in present if dtype != "bool" or len(present) == 2]) == 2:
        swapped = program
        for old, new in (pair, pair[::-1]):
            swapped = edits.with_dtype(
                swapped, [name for name in data if program.inputs[name].dtype == old], new
            )
        yield [swapped]
        both = [name for name in data if program.inputs[name].dtype in pair]
        yield from ([edits.with_dtype(program, both, dtype)] for dtype in ("float16", "bfloat16") if not few)
    for dtype in present:
        names = [name for name in data if program.inputs[name].dtype == dtype]
        for other in dict.fromkeys(
            [*(other for other in present if other != dtype), *_other_dtypes(dtype, few)]
        ):
            yield edits.with_dtype(program, names, other), edits.retyped(program, dtype, other)
    for name in sorted(roles.index_inputs(program)):
        if program.inputs[name].dtype == "int32":
            yield [edits.with_dtype(program, [name], "int64")]
    for index, node in enumerate(program.nodes):
        for key, arg in node.args.items():
            if isinstance(arg, Symbol) and arg.kind == "dtype":
                for other in _other_dtypes(arg.name, few):
                    yield [edits.with_argument(program, index, key, Symbol("dtype", other))]


def of_one_dtype(program: Program) -> Probes:
    """Among operands of one dtype, each alone as a float in place of an integer, or the reverse."""
    data = roles.data_inputs(program)
    if len(data) == 2 and len(present := {program.inputs[name].dtype for name in data}) == 1:
        other = "int64" if dtypes.is_float(*present) else "float32"
        yield from ([edits.with_dtype(program, [name], other)] for name in data)


def of_attributes(program: Program, few: bool) -> Probes:
    for index, node in enumerate(program.nodes):
        if node.op == GRADIENT:
            continue
        defaults = dialect(program.dialect).defaults(node, program.opsets)
        for key in dict.fromkeys([*node.args, *defaults]):
            given = node.args.get(key) is not None
            if given:
                yield without_argument(program, index, key)
            if key in _UNVARIED and not (given and key == "kernel_shape" and len(node.reads) == 1):
                continue
            value = edits.setting(program, index, key) if given else defaults.get(key)
            if given or not few:
                others = list(_other_values(program, key, value))
                if isinstance(value, tuple) and isinstance(node.args.get(key), Ref):
                    others = [tuple(factor * item for item in value) for factor in (0, 2)]  # a shape, or pads
                for other in others[: 3 if few else None]:
                    changed = edits.with_setting(program, index, key, other)
                    yield changed, _with_more_room(changed, index, key)


def _with_more_room(program: Program, index: int, kept: str) -> Program:
    """Double the other lists, which may limit this one as the stride limits `output_padding`."""
    for key, arg in program.nodes[index].args.items():
        if key != kept and isinstance(arg, tuple) and all(type(item) is int for item in arg):
            program = edits.with_argument(program, index, key, tuple(2 * item for item in arg))
    return program


def _other_values(program: Program, key: str, value: Arg) -> Iterator[Arg]:
    rank = edits.highest_rank(program)
    flags_are_ints = FEATURES[program.dialect].flags_are_ints
    options: list[Arg] = []
    if key in roles.AXIS_ARGUMENTS and type(value) is int:
        options = [value - rank if value >= 0 else value + rank, *range(rank)]
    elif isinstance(value, bool) or (type(value) is int and flags_are_ints and value in (0, 1)):
        options = [type(value)(not value)]
    elif type(value) is int:
        options = [value - 1, value + 1, 0, 1, 2, 3, 2 * value, -value]
        if value >= 16 and value.bit_count() == 1:  # a block's size, say, which must stay a power of two
            options.insert(0, value // 2)
    elif isinstance(value, str):
        options = [word for words in _WORDS if value in words for word in words]
    elif type(value) is float:
        options = [2 * value, 0.5, 0.0, -value, 1.0, *([_USUAL_EPSILON] if key.startswith("eps") else [])]
        options += [2.0, 3.0] if value % 1 and abs(value) >= 0.5 else []  # does it need a fraction?
    elif isinstance(value, tuple) and value and all(type(item) is int for item in value):
        options = _other_lists(value * (rank - 2) if len(value) == 1 and rank > 3 else value)
        if key == "pads":
            half, most = len(value) // 2, max(*value, 1)
            axes_swapped = value[:half][::-1] + value[half:][::-1]
            options[1:1] = [axes_swapped, (0,) * half + (most,) * half, (*(0,) * (half - 1), most) * 2]
    return (option for option in dict.fromkeys(options) if option != value)


def _other_lists(items: tuple[int, ...]) -> list[tuple[int, ...]]:
    return [
        (max(items),) * len(items),
        items[::-1],
        tuple(item + 1 for item in items),
        *((number,) * len(items) for number in range(4)),
        (*items[:-1], items[-1] + 1),
        (items[0] + 1, *items[1:]),
        (0, *items[1:]),
        (*items[:-1], 0),
        (*items[:-2], *items[:-3:-1]),
        tuple(2 * item for item in items),
    ]


def of_layouts(program: Program, few: bool) -> Probes:
    for name, tensor in program.inputs.items():
        if not tensor.layout.plain:
            others = (*edits.layouts(len(tensor.shape)), replace(tensor.layout, offset=1))
            for layout in (Layout(), *(() if few else others)):
                yield [edits.with_fields(program, [name], layout=layout, data=tensor.values)]


def of_strides(program: Program) -> Probes:
    """Gaps in each contiguous operand, and the gaps or the stride of 0 of the others on another axis."""
    if not FEATURES[program.dialect].has_strides:
        return
    for name, tensor in list(program.inputs.items())[:_STRIDED_OPERANDS]:
        own, rank = tensor.layout, len(tensor.shape)
        long = [axis for axis in range(rank) if tensor.shape[axis] > 1]
        gapped = [Layout(gaps=tuple(int(at == axis) for at in range(rank))) for axis in long]
        layouts = gapped[-1:] if own.plain else gapped[-2:] if own.gaps else []
        for layout in (*layouts, *(Layout(broadcast=(axis,)) for axis in long if own.broadcast)):
            yield [edits.with_fields(program, [name], layout=layout, data=tensor.values)]


def of_operands(program: Program) -> Probes:
    """With a weight, a bias or a mask that the case leaves out, and with the gradient of that too."""
    for index, node in enumerate(program.nodes):
        for key in dialect(program.dialect).defaults(node, program.opsets):
            if node.args.get(key) is None and key in ("weight", operator_of(node).bias, "attn_mask"):
                given = list(_with_operand(program, index, key))
                yield given
                asked = (other for case in given for other in with_other_gradients(case))
                yield [case for case in asked if f"added_{key}" in case.nodes[-1].reads]


def _with_operand(program: Program, index: int, key: str) -> Iterator[Program]:
    name, data = f"added_{key}", [program.inputs[each] for each in roles.data_inputs(program)]
    for first in data[:1]:
        vectors = ((extent,) for tensor in data for extent in tensor.shape)
        for shape in dict.fromkeys([*vectors, first.shape[-2:], (1, 1)]):
            added = edits.with_inputs(
                program, {name: Tensor(shape, first.dtype, Recipe("integers", 0, 2, 5))}
            )
            yield edits.with_argument(added, index, key, Ref(name))


def of_groups(program: Program) -> Probes:
    """A convolution as two groups of itself."""
    for index, node in enumerate(program.nodes):
        defaults = dialect(program.dialect).defaults(node, program.opsets)
        key = next((key for key in ("groups", "group") if key in node.args or key in defaults), "")
        names = [name for _, name in roles.slots(node)]
        if key and Tag.CONVOLUTION in operator_of(node).tags and program.inputs.keys() >= set(names):
            data, weight, *_ = tensors = [program.inputs[name] for name in names]
            axes = [int(len(data.shape) == len(weight.shape)), *[0] * (len(names) - 1)]
            doubled = {
                name: with_extent(tensor, axis, 2 * tensor.shape[axis])
                for name, tensor, axis in zip(names, tensors, axes, strict=True)
                if tensor.shape
            }
            groups = 2 * node.args.get(key, 1)
            yield [edits.with_argument(edits.with_inputs(program, doubled), index, key, groups)]


def of_flags(program: Program, few: bool) -> Probes:
    yield from ([edits.without_option(program, key)] for key in program.options)
    yield from ([plainer] for way in Storage for plainer in edits.without_storage(program, way))
    settings = roles.setting_inputs(program)
    for name, tensor in program.inputs.items():
        if tensor.constant or (
            FEATURES[program.dialect].folds_constants and not few and name not in settings
        ):
            flipped = edits.with_fields(program, [name], constant=not tensor.constant)
            if _folded(flipped) <= _folded(program):
                yield [flipped]
        if tensor.dynamic:
            yield [edits.with_fields(program, [name], dynamic=())]
        if tensor.requires_grad:
            yield [edits.with_fields(program, [name], requires_grad=False)]
    yield from ([other] for other in with_other_gradients(program))


def _folded(program: Program) -> int:
    """How many nodes read constants alone. An optimiser computes those beforehand."""
    constants = {name for name, tensor in program.inputs.items() if tensor.constant}
    return sum(constants.issuperset(node.reads) for node in program.nodes)


def of_ranks(program: Program, few: bool) -> Probes:
    rank = edits.highest_rank(program)
    yield from edits.without_unit_axis(program)
    for axis in (0,) if few else (0, rank):
        yield edits.with_axis(program, axis)


def of_opsets(program: Program, few: bool) -> Probes:
    current = program.opsets.get("")
    if current is not None and not (few and current >= _OPSETS[1]):
        for version in _OPSETS[1:2] if few else (12, *_OPSETS):
            yield [replace(program, opsets={**program.opsets, "": version})]


SETTINGS: tuple[Callable[[Program, bool], Probes], ...] = (
    of_attributes,
    of_layouts,
    of_flags,
    of_dtypes,
    of_ranks,
    of_opsets,
)
