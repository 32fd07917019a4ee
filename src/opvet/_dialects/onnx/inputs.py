"""A model's inputs: those that the user gives are checked, and the rest are made."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import ValueInfoProto

from ..._errors import UsageError
from ..._program import Node, Ref, dtypes
from . import elements
from .files import MOST_AXES
from .kernels import operator
from .reading import Graph

_RATE = 16_000  # a second of speech


@dataclass(frozen=True)
class Declared:
    """An input as the model states it. A dynamic extent is given by its name."""

    name: str
    dtype: str
    shape: tuple[int | str, ...] | None  # None if even the rank is not stated
    wrappers: tuple[str, ...] = ()  # "sequence" or "optional", from the outside in

    def __str__(self) -> str:
        shape = "" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        return f"{self.name!r} {self.dtype}{shape}"

    @property
    def dynamic(self) -> dict[int, str]:
        return {axis: extent for axis, extent in enumerate(self.shape or ()) if isinstance(extent, str)}

    def admits(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(self.shape) == len(shape) and all(isinstance(a, str) or a == b for a, b in pairs)


def declared(value: ValueInfoProto) -> Declared:
    kind, wrappers = value.type, []
    while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        wrappers.append(field.removesuffix("_type"))
        kind = getattr(kind, field).elem_type
    if field != "tensor_type" or wrappers.count("sequence") > 1:
        raise UsageError(f"input {value.name!r} is no tensor: export the model with tensors as its inputs")
    shape = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dim.dim_param.strip("?") or f"{value.name}:{axis}"
        for axis, dim in enumerate(kind.tensor_type.shape.dim)
    )
    if len(shape) > MOST_AXES:
        raise UsageError(f"input {value.name!r} has more than {MOST_AXES} axes: export the model again")
    dtype = elements.dtype_of(kind.tensor_type.elem_type)
    return Declared(value.name, dtype, shape if kind.tensor_type.HasField("shape") else None, tuple(wrappers))


def _converted(values: np.ndarray, wanted: Declared) -> np.ndarray:
    """The values in the model's type, if that loses nothing but a float's last digits."""
    given = dtypes.name_of(values.dtype)
    if "string" in (given, wanted.dtype):
        texts = [
            item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in values.flat
        ]
        fits, result = given == wanted.dtype, np.array(texts, object).reshape(values.shape)
    elif values.dtype.kind == "V" and values.dtype.isbuiltin != 2:  # how an .npz file holds bfloat16
        held = dtypes.numpy_dtype(wanted.dtype)
        fits = held.isbuiltin == 2 and held.itemsize == values.dtype.itemsize
        result = values.view(held) if fits else values
    elif values.dtype.kind in "mM" or given.startswith("complex") > wanted.dtype.startswith("complex"):
        fits, result = False, values
    else:
        result = dtypes.convert(values, wanted.dtype)
        if dtypes.is_float(wanted.dtype):
            fits = dtypes.is_float(given) and (np.isfinite(result) == np.isfinite(values)).all()
        else:
            fits = not dtypes.is_float(given) and (result == values).all()
    if not fits:
        raise UsageError(
            f"the {given} values given do not fit the input {wanted}: save them as {wanted.dtype}"
        )
    return result


def _named(inputs: Sequence[Declared], name: str, option: str) -> Declared:
    for entry in inputs:
        if entry.name == name:
            return entry
    takes = ", ".join(map(str, inputs)) or "none"
    raise UsageError(f"{option} {name}: the model has no such input. It takes {takes}.")


def check_fills(inputs: Sequence[Declared], fills: Mapping[str, int]) -> None:
    for name, value in fills.items():
        if _named(inputs, name, f"--fill{value}").dtype == "string":
            raise UsageError(f"--fill{value} {name}: that input takes text. Give it with --inputs.")


def reshaped(
    inputs: Sequence[Declared], shapes: Mapping[str, tuple[int, ...]], extents: dict[str, int]
) -> list[Declared]:
    """The inputs with these shapes. An extent that they settle stays dynamic, and is added to `extents`."""
    changed = {}
    for name, shape in shapes.items():
        entry = _named(inputs, name, "--input-dim")
        if entry.shape == () and shape == (1,):  # which is how MIGraphX spells a scalar
            continue
        if entry.shape is not None and len(entry.shape) != len(shape):
            raise UsageError(
                f"--input-dim gives {len(shape)} extents for the input {entry}. Give each axis one."
            )
        symbols = {a: s for a, s in entry.dynamic.items() if extents.setdefault(s, shape[a]) == shape[a]}
        changed[name] = replace(entry, shape=tuple(symbols.get(a, extent) for a, extent in enumerate(shape)))
    return [changed.get(entry.name, entry) for entry in inputs]


def by_input(
    given: Mapping[str, np.ndarray], needed: Sequence[str], known: Collection[str], ordered: bool
) -> dict[str, np.ndarray]:
    """The arrays under the model's names: `arr_1` is for the second of the inputs that it needs."""
    stems = [name if name in known else re.sub(r"\.\d+$", "", name) for name in given]
    places = {f"arr_{place}": place for place in range(len(needed)) if f"arr_{place}" not in known}
    if ordered and not set(stems) <= set(known):
        places = {stem: place for place, stem in enumerate(dict.fromkeys(stems)) if place < len(needed)}
    named = {}
    for stem, (name, values) in zip(stems, given.items(), strict=True):
        own = needed[places[stem]] + name.removeprefix(stem) if stem in places else name
        if own in named:
            raise UsageError(f"the input {own!r} was given twice, by name and by position: give it once")
        named[own] = values
    return named


def check_given(
    inputs: Sequence[Declared],
    needed: Sequence[str],
    given: Mapping[str, np.ndarray],
    extents: dict[str, int],
) -> dict[str, np.ndarray]:
    """The user's values in the model's types. The dynamic extents that they settle are added to `extents`."""
    known = {entry.name: entry for entry in inputs}
    asked = dict(extents)
    checked = {}
    for name, values in given.items():
        if name not in known:
            takes = ", ".join(str(known[name]) for name in needed) or "none"
            raise UsageError(f"the model has no input {name!r}: name the arrays after its inputs, {takes}")
        wanted, values = known[name], np.asarray(values)
        if values.dtype.kind == "c" and (wanted.shape or ())[values.ndim :] == (2,):
            values = np.stack([values.real, values.imag], -1)  # as PyTorch exports a complex input
        if not wanted.admits(values.shape):
            raise UsageError(
                f"an array of shape {list(values.shape)} was given for {wanted}: give that shape"
            )
        for symbol, extent in zip(wanted.shape or (), values.shape, strict=False):
            if isinstance(symbol, str):
                extents.setdefault(symbol, extent)
                if asked.get(symbol, extent) != extent:
                    raise UsageError(
                        f"{symbol}={asked[symbol]} contradicts the array of shape "
                        f"{list(values.shape)} given for {wanted}: leave --dim or --input-dim out"
                    )
        checked[name] = _converted(values, wanted)
    return checked


def extent_guesses(inputs: Sequence[Declared], settled: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """Values for the dynamic extents that are not settled, from small ones up."""
    places: dict[str, tuple[Declared, int]] = {}
    for entry in inputs:
        for axis, symbol in entry.dynamic.items():
            places.setdefault(symbol, (entry, axis))
    for batch, rung in [(2, 0), (1, 0), (2, 1), (1, 1), (2, 2), (1, 2), (1, 3), (1, 4), (1, 5)]:
        extents = dict(settled)
        for symbol, (entry, axis) in places.items():
            if symbol not in settled and not _terms(symbol, places):
                extents[symbol] = _guess(symbol, entry, axis, batch, rung)
        for symbol in places.keys() - extents.keys():
            extents[symbol] = sum(int(t) if t.isdecimal() else extents[t] for t in _terms(symbol, places))
        yield extents


def free_extents(inputs: Sequence[Declared], values: Mapping[str, np.ndarray]) -> dict[str, int]:
    """The size that these values give to each dynamic axis that is no sum of others."""
    sizes: dict[str, int] = {}
    for entry in inputs:
        for axis, symbol in entry.dynamic.items():
            sizes.setdefault(symbol, values[entry.name].shape[axis])
    return {symbol: size for symbol, size in sizes.items() if not _terms(symbol, sizes)}


def _terms(symbol: str, symbols: Collection[str]) -> list[str]:
    """The known parts that a name such as "past_length + 1" or "total_length" says it is the sum of."""
    rest = symbol.removeprefix("total_")
    terms = [f"past_{rest}", rest] if rest != symbol else [term.strip() for term in symbol.split("+")]
    known = all(
        term.isdecimal() or (term in symbols and not re.search(r"\+|^total_", term)) for term in terms
    )
    return terms if len(terms) > 1 and known else []


def _guess(symbol: str, entry: Declared, axis: int, batch: int, rung: int) -> int:
    rank = len(entry.shape or ())
    if re.search("(?i)batch", symbol) or (axis == 0 and rank > 1 and not re.search("(?i)seq|len", symbol)):
        return batch
    if rank >= 4 and axis == 1 and not re.search("(?i)seq|len|time|frame|height|width", symbol):
        return (3, 3, 3, 1, 4, 2)[rung]  # channels
    if rank >= 4 and not re.search("(?i)seq|len", symbol):
        return (64, 224, 256 if rank == 4 else 32, 64, 64, 2)[rung]  # an image's side
    return (16, 128, 3000, _RATE, 1, 2)[rung]


def _table_shapes(graph: Graph) -> dict[str, tuple[int, ...]]:
    """The shapes of the constants, also as they are once converted or dequantised."""
    shapes = {name: values.shape for name, values in graph.constants.items()}
    for node in graph.nodes:
        if operator(node).keeps_table:
            shapes.update(
                (name, shapes[source])
                for name, source in zip(node.outputs, node.reads[:1], strict=False)
                if source in shapes
            )
    return shapes


def _table_rows(
    name: str, tables: Mapping[str, tuple[int, ...]], readers: Mapping[str, Sequence[Node]]
) -> int | None:
    """The extent of the smallest table that this input indexes."""
    rows, reached = [], [name]
    for value in reached:
        for node in readers.get(value, ()):
            table, axis = node.args.get("data"), node.args.get("axis", 0)
            if operator(node).gathers and node.args.get("indices") == Ref(value):
                shape = tables.get(table.name, ()) if isinstance(table, Ref) else ()
                if isinstance(axis, int) and -len(shape) <= axis < len(shape):
                    rows.append(shape[axis])
            elif operator(node).passes_indices:
                reached += [output for output in node.outputs if output not in reached]
    return min(rows, default=None)


def _mask(shape: tuple[int, ...]) -> np.ndarray:
    """Ones, and then zeros over the last quarter of the last sample: padding, which leaves no row empty."""
    mask = np.ones(shape, np.int8)
    if shape and mask.size:
        last = mask[-1] if mask.ndim > 1 else mask
        last[..., shape[-1] - shape[-1] // 4 :] = 0
    return mask


def _integers(
    entry: Declared, shape: tuple[int, ...], rows: int | None, longest: int, random: np.random.Generator
) -> np.ndarray:
    name = entry.name.lower()
    along = np.broadcast_to(np.arange(shape[-1]) if shape else 0, shape)
    if "position" in name:
        return along % (rows or longest)
    if re.search("token_type|segment", name):
        return (along >= (shape[-1] if shape else 1) / 2) * (rows != 1)
    if rows:
        return random.integers(0, min(rows, dtypes.integer_range(entry.dtype)[1]), shape)
    if re.search(r"len(gth)?s?$", name):
        return np.full(shape, longest)
    if entry.dtype in ("int8", "uint8"):
        return random.integers(*dtypes.integer_range(entry.dtype), shape, endpoint=True)
    return random.integers(0 if entry.dtype.startswith("u") or len(shape) > 1 else 1, 10, shape)


def make_inputs(
    inputs: Sequence[Declared], extents: Mapping[str, int], graph: Graph, seed: int, tame: bool
) -> dict[str, np.ndarray]:
    """Valid values, going by each input's type, name and use. `tame` keeps integers at 0 and 1."""
    readers: dict[str, list[Node]] = {}
    for node in graph.nodes:
        for name in node.reads:
            readers.setdefault(name, []).append(node)
    tables, shapes, total = _table_shapes(graph), {}, 0
    for entry in inputs:
        if entry.shape is None:
            raise UsageError(f"the model states no shape for its input {entry}: give it with --inputs")
        shapes[entry] = tuple(extents[e] if isinstance(e, str) else e for e in entry.shape)
        total += math.prod(max(extent, 1) for extent in shapes[entry])
        if total > elements.MOST_ELEMENTS:
            raise UsageError(
                f"the input {entry} would have the shape {list(shapes[entry])}, past the limit of "
                f"{elements.MOST_ELEMENTS:,} elements for all inputs: "
                "export the model with smaller inputs, or lower --dim"
            )
    longest = next((shape[1] for shape in shapes.values() if len(shape) > 1), 1)
    made = {}
    for index, (entry, shape) in enumerate(shapes.items()):
        random = np.random.default_rng([seed % 2**64, index])
        if entry.dtype == "string":
            values = random.choice(np.array(["a", "cat", "Sat", "on the mat"], object), shape)
        elif "mask" in entry.name.lower():
            values = _mask(shape)
        elif entry.dtype == "bool":
            values = random.random(shape) < 0.5 if math.prod(shape) > 1 else np.zeros(shape)
        elif dtypes.is_float(entry.dtype):
            setting = math.prod(shape) <= 4 and re.search("(?i)scale|speed|temperature|rate", entry.name)
            values = random.uniform(0.5, 1, shape) if setting else random.standard_normal(shape)
        else:
            rows = _table_rows(entry.name, tables, readers)
            values = _integers(entry, shape, rows, max(longest, 1), random)
            values = values % 2 if tame else values
        made[entry.name] = dtypes.convert(np.array(values), entry.dtype)
    return made
