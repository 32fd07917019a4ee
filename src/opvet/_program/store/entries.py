"""A Program as JSON, without its arrays. Reading checks every field."""

from __future__ import annotations

import base64
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import dtypes
from ..graph import DIALECTS, Arg, Blob, Node, Program, Ref, Symbol, refs_in
from ..layout import Layout
from ..recipes import KINDS, Recipe
from ..tensor import Repeat, Storage, Tensor
from .arrays import ArraySource, portable
from .documents import all_typed, require, typed

LITERAL_ELEMENTS = 1 << 24  # a larger tensor that has a recipe is stored as the recipe alone
MOST_ELEMENTS = 1 << 36  # of one tensor, and of the memory that its layout spans
MOST_UNHELD_ELEMENTS = 1 << 31  # that the host would build for a Program, beyond those that its file holds
MOST_SHUFFLED = 1 << 27  # indices that a recipe shuffles, however few of them it keeps
MOST_NODES = 100_000
MOST_NESTING = 8
MOST_RANK = 64

_WORD = r"[A-Za-z_][A-Za-z0-9_]*"
_OPERATOR = re.compile(rf"{_WORD}(\.{_WORD})?")
_VARIANT = re.compile(r"[A-Za-z0-9_.-]*(@[A-Z_,]+)?")
_PLAIN = (int, str, bool, type(None))
_SHUFFLING = ("permutation", "latin")
_SYMBOL_KINDS = ("dtype", "memory_format", "layout", "device")


def write_program(program: Program, arrays: dict[str, Any], most: int = LITERAL_ELEMENTS) -> dict[str, Any]:
    """Adds the values to `arrays`, except those of a tensor that has a recipe and over `most` elements."""
    return {
        "dialect": program.dialect,
        "opsets": {domain: int(version) for domain, version in program.opsets.items()},
        "inputs": {name: _write_tensor(tensor, arrays, most) for name, tensor in program.inputs.items()},
        "nodes": [_write_node(node) for node in program.nodes],
        "outputs": program.outputs,
        "earlier": [write_program(earlier, arrays, most) for earlier in program.earlier],
        **({"options": dict(program.options)} if program.options else {}),
        **({"same_model": True} if program.same_model else {}),
    }


def _write_tensor(tensor: Tensor, arrays: dict[str, Any], most: int) -> dict[str, Any]:
    entry: dict[str, Any] = {"shape": list(map(int, tensor.shape)), "dtype": tensor.dtype}
    if isinstance(tensor.data, Recipe):
        entry["recipe"] = {key: _write_arg(value) for key, value in vars(tensor.data).items()}
    if "recipe" not in entry or tensor.tile.size <= most:
        entry["values"] = f"t{len(arrays)}"
        arrays[entry["values"]] = portable(np.asarray(tensor.tile.values, order="C"))
    optional = {
        "layout": {key: _write_arg(value) for key, value in vars(tensor.layout).items() if value},
        "constant": bool(tensor.constant),
        "requires_grad": bool(tensor.requires_grad),
        "dynamic": _write_arg(tensor.dynamic),
        "private": bool(tensor.private),
        "storage": tensor.storage and [str(way.name).lower() for way in Storage if way in tensor.storage],
        "repeat": tensor.repeat and dict(vars(tensor.repeat)),
    }
    return entry | {key: value for key, value in optional.items() if value}


def _write_node(node: Node) -> dict[str, Any]:
    args = {key: _write_arg(arg) for key, arg in node.args.items()}
    optional = {"variant": node.variant, "name": node.name, "no_grad": node.no_grad, "via": node.via}
    return {"op": node.op, "args": args, "outputs": node.outputs} | {k: v for k, v in optional.items() if v}


def _write_arg(arg: Arg) -> Any:
    """An argument as strict JSON. What JSON lacks becomes an object whose first key names its kind."""
    if type(arg) in _PLAIN:
        return arg
    if isinstance(arg, np.generic):
        arg = arg.item()
    if isinstance(arg, Ref):
        return {"ref": arg.name}
    if isinstance(arg, Symbol):
        return {"symbol": arg.kind, "name": arg.name}
    if isinstance(arg, Blob):
        captures = [[inner, ref.name] for inner, ref in arg.captures]
        return {"blob": base64.b64encode(arg.data).decode(), "captures": captures}
    if isinstance(arg, complex):
        return {"complex": [_write_arg(arg.real), _write_arg(arg.imag)]}
    if isinstance(arg, float) and not math.isfinite(arg):
        return {"float": repr(arg)}
    if isinstance(arg, tuple | list):
        return [_write_arg(item) for item in arg]
    return arg


def read_arg(entry: Any, depth: int = 0) -> Arg:
    """The inverse of `_write_arg`. Call it inside `reading`."""
    require(depth <= MOST_NESTING, "an argument is nested too deeply")
    if isinstance(entry, list):
        return tuple(read_arg(item, depth + 1) for item in entry)
    if not isinstance(entry, dict):
        return entry
    if "ref" in entry:
        return Ref(typed(entry["ref"], str))
    if "symbol" in entry:
        known = entry["symbol"] in _SYMBOL_KINDS and re.fullmatch(_WORD, entry["name"])
        require(known, f"there is no constant {entry['name']!r}")
        return Symbol(entry["symbol"], entry["name"])
    if "blob" in entry:
        pairs = [all_typed(pair, str) for pair in entry["captures"]]
        data = base64.b64decode(entry["blob"], validate=True)
        return Blob(data, tuple((inner, Ref(outer)) for inner, outer in pairs))
    if "complex" in entry:
        real, imaginary = (float(read_arg(part, depth + 1)) for part in entry["complex"])
        return complex(real, imaginary)
    return float(typed(entry["float"], str))


def read_program(entry: Mapping[str, Any], arrays: ArraySource, depth: int = 0) -> Program:
    """The inverse of `write_program`. Call it inside `reading`."""
    require(entry["dialect"] in DIALECTS, f"there is no dialect {entry['dialect']!r}")
    require(depth <= MOST_NESTING, "earlier calls are nested too deeply")
    require(len(entry["nodes"]) <= MOST_NODES, f"it has more than {MOST_NODES:,} nodes")
    program = Program(
        entry["dialect"],
        {name: _read_tensor(tensor, arrays) for name, tensor in entry["inputs"].items()},
        tuple(map(_read_node, entry["nodes"])),
        all_typed(entry["outputs"], str),
        {domain: typed(version, int) for domain, version in entry["opsets"].items()},
        tuple(read_program(earlier, arrays, depth + 1) for earlier in entry["earlier"]),
        {key: typed(value, str) for key, value in entry.get("options", {}).items()},
        typed(entry.get("same_model", False), bool),
    )
    require(all(earlier.dialect == program.dialect for earlier in program.earlier), "it mixes dialects")
    defined = set(program.inputs)
    for node in program.nodes:
        require(defined.issuperset(node.reads), f"{node.op} reads a value that nothing makes")
        defined.update(node.outputs)
    require(defined.issuperset(program.outputs), "nothing makes one of its outputs")
    require(
        _unheld(program) <= MOST_UNHELD_ELEMENTS,
        f"its recipes and layouts declare more than {MOST_UNHELD_ELEMENTS:,} elements",
    )
    return program


def _unheld(program: Program) -> int:
    """How many elements the host would build beyond those in the file. A recipe can declare any size."""
    tiles = [tensor.tile for tensor in program.inputs.values()]
    held = sum(tile.size for tile in tiles if not isinstance(tile.data, Recipe))
    return sum(_room(tile.shape, tile.layout) for tile in tiles) - held + sum(map(_unheld, program.earlier))


def _room(shape: tuple[int, ...], layout: Layout) -> int:
    """The elements of a tensor, or of the memory that it spans if those are more."""
    spans = (extent * stride for extent, stride in zip(shape, layout.strides(shape), strict=True))
    return max([math.prod(shape), *shape, *spans]) + layout.offset


def _read_node(entry: Mapping[str, Any]) -> Node:
    op, variant = entry["op"], entry.get("variant", "")
    require(_OPERATOR.fullmatch(op) and _VARIANT.fullmatch(variant), f"{op!r} is no operator's name")
    args = {key: read_arg(arg) for key, arg in entry["args"].items()}
    name, no_grad = typed(entry.get("name", ""), str), typed(entry.get("no_grad", False), bool)
    # An operand's key goes into the expressions of `roles`, which are evaluated and written into guards.
    for key, arg in args.items():
        operand = not isinstance(arg, Blob) and any(refs_in(arg))
        require(not operand or re.fullmatch(_WORD, key), f"{key[:40]!r} is no operand's name")
    return Node(
        op, args, all_typed(entry["outputs"], str), variant, name, no_grad, typed(entry.get("via", ""), str)
    )


def _read_tensor(entry: Mapping[str, Any], arrays: ArraySource) -> Tensor:
    shape, dtype = all_typed(entry["shape"], int), typed(entry["dtype"], str)
    require(re.fullmatch(_WORD, dtype), f"{dtype!r} is not an element type")
    dtypes.numpy_dtype(dtype)
    require(len(shape) <= MOST_RANK and min(shape, default=0) >= 0, f"{list(shape)} is no shape")
    stored = entry.get("layout", {})
    order, gaps, broadcast = (all_typed(stored.get(key, []), int) for key in ("order", "gaps", "broadcast"))
    layout = Layout(order, gaps, broadcast, *(typed(stored.get(key, 0), int) for key in ("offset", "block")))
    dynamic = all_typed(entry.get("dynamic", []), int)
    axes_exist = layout.fits(len(shape)) and all(0 <= axis < len(shape) for axis in dynamic)
    require(axes_exist, f"a layout does not fit the shape {list(shape)}")
    require(_room(shape, layout) <= MOST_ELEMENTS, f"a tensor has more than {MOST_ELEMENTS:,} elements")
    constant, requires_grad, private = (
        typed(entry.get(key, False), bool) for key in ("constant", "requires_grad", "private")
    )
    repeat = None
    if "repeat" in entry:
        repeat = Repeat(*(typed(entry["repeat"][key], int) for key in ("axis", "period")))
        fits = 0 <= repeat.axis < len(shape) and 1 < repeat.period <= shape[repeat.axis]
        require(fits and not (gaps or broadcast), f"a tile does not fit the shape {list(shape)}")
    data = _read_data(entry, repeat.shape(shape, repeat.period) if repeat else shape, dtype, arrays)
    ways = all_typed(entry.get("storage", []), str)
    storage = Storage(sum(way.value for way in Storage if str(way.name).lower() in ways))
    return Tensor(shape, dtype, data, layout, constant, requires_grad, dynamic, private, repeat, storage)


def _read_data(entry: Mapping[str, Any], shape: tuple[int, ...], dtype: str, arrays: ArraySource) -> Any:
    """The recipe if it still gives the stored values, since it can be resized. Otherwise the values."""
    recipe = None
    if "recipe" in entry and entry["recipe"]["kind"] in KINDS:
        recipe = Recipe(**{key: read_arg(value) for key, value in entry["recipe"].items()})
        numbers = isinstance(recipe.low, int | float) and isinstance(recipe.high, int | float)
        require(numbers and typed(recipe.seed, int) >= 0, "a recipe is not made of numbers")
        modest = recipe.kind not in _SHUFFLING or recipe.high - recipe.low < MOST_SHUFFLED
        require(modest, f"a recipe shuffles more than {MOST_SHUFFLED:,} indices")
    if "values" not in entry:
        require(recipe, "a tensor has neither values nor a recipe that this opvet knows")
        return recipe
    values = arrays.take(entry["values"], shape, dtype)
    return recipe if recipe and recipe.build(shape, dtype).tobytes() == values.tobytes() else values
