"""Loading a user's .onnx file as a Program, with inputs that it runs on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, count, islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from ..._errors import InvalidProgram, NoReference, UsageError
from ..._program import Node, Program, Tensor, dtypes
from ..._program.tensor import PLAINLY, Storage
from .. import isolation
from ..contract import Model, Trait
from ..loading import DoesNotRun
from . import files, reading, schema
from .caller import OnnxCaller
from .decoder import Decoder
from .elements import ResultTooLarge
from .inputs import (
    Declared,
    by_input,
    check_fills,
    check_given,
    declared,
    extent_guesses,
    free_extents,
    make_inputs,
    reshaped,
)
from .interpreter import Run, is_tensor, rounded, step_of
from .kernels import Typed, traits
from .unknown import OnnxModel, stated_in
from .writing import LEAST_IR

_WRAPPERS = {"sequence": "SequenceConstruct", "optional": "Optional"}


@dataclass(frozen=True)
class Feeding:
    """What the user said about a model's inputs: `--inputs`, `--dim`, `--seed` and the like."""

    given: Mapping[str, np.ndarray] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)  # by the name of a dynamic extent
    seed: int = 0
    fills: Mapping[str, int] = field(default_factory=dict)  # the one value of an input, by its name
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # in place of the declared ones
    ordered: bool = False  # whether `given` goes by position if the model does not know its names


def open_model(path: Path, feeding: Feeding) -> Model:
    """Load an .onnx file. Raises UsageError if the model or its inputs are invalid."""
    try:
        return _load(path, feeding)
    except InvalidProgram as error:
        raise UsageError(f"{path} is not a valid ONNX model: {error}; export it again") from None


def _load(path: Path, feeding: Feeding) -> Model:
    proto = files.read_model(path)
    files.check_limits(proto)
    files.check_operators(proto, path)
    proto = reading.inlined(proto)
    opsets = reading.opsets_of(proto)
    graph = reading.read_graph(proto.graph, opsets, files.load_external(proto, path))
    graph = replace(graph, nodes=reading.uniquely_named(_topologically_sorted(graph)))
    _check_nodes(graph.nodes, opsets)
    known = {value.name for value in proto.graph.input}
    if proto.ir_version >= LEAST_IR:
        listed_too = {name: way | Storage.OVERRIDABLE for name, way in graph.storage.items() if name in known}
        graph = replace(graph, storage={**graph.storage, **listed_too})
    feeding = replace(feeding, given=by_input(feeding.given, graph.inputs, known, feeding.ordered))
    fed = {*graph.inputs, *feeding.given, *feeding.fills, *feeding.shapes}
    listed = [declared(value) for value in proto.graph.input if value.name in fed]
    outputs, notes = _tensor_outputs(proto)
    stated = stated_in(proto.graph, graph.nodes, opsets)
    loaded = partial(OnnxModel, stated=stated, exporter=_exporter_of(proto))
    del proto

    graph, itemised, given = _with_items(replace(graph, outputs=outputs), listed, feeding.given, opsets)
    request = {"model": str(path.absolute()), "outputs": list(outputs)}
    model = with_inputs(path, graph, itemised, opsets, replace(feeding, given=given), request)
    program, notes = model.program, [*notes, *model.notes]
    if any(entry.wrappers for entry in listed):
        notes.append("An input is a sequence or an optional, so a copy of the model was run, not the file.")
        return loaded(program, None, tuple(notes))
    if not all(entry.admits(program.inputs[entry.name].shape) for entry in listed):
        notes.append("--input-dim changes an extent that the file fixes, so a copy of the model was run.")
        return loaded(program, None, tuple(notes))
    return loaded(program, model.original, tuple(notes), extents=model.extents, caller=model.caller)


def _exporter_of(proto: ModelProto) -> str:
    if proto.producer_name != "pytorch":
        return ""
    return "dynamo" if any(node.name.startswith("node_") for node in proto.graph.node) else "torchscript"


def _with_items(
    graph: reading.Graph,
    listed: Sequence[Declared],
    given: Mapping[str, np.ndarray],
    opsets: Mapping[str, int],
) -> tuple[reading.Graph, list[Declared], dict[str, np.ndarray]]:
    """Use the arrays given as `x.0`, `x.1` and so on: as the items of a sequence `x`, or stacked as `x`."""
    inputs, nodes, arrays = [], [], dict(given)
    for entry in listed:
        items = list(takewhile(given.__contains__, (f"{entry.name}.{place}" for place in count())))
        if not items or items[0] in graph.inputs:
            inputs.append(entry)
        elif entry.wrappers == ("sequence",):
            # Exporters declare the items of a sequence loosely, and they may differ in shape.
            inputs += [Declared(item, entry.dtype, None) for item in items]
            node = schema.call("SequenceConstruct", opsets.get("", 0), *items, outputs=[entry.name])
            nodes.append(replace(node, name=f"{entry.name}.sequence"))
        else:
            parts = [arrays.pop(item) for item in items]
            if len({part.shape for part in parts}) > 1:
                raise UsageError(f"arrays of several shapes were given for {entry}: give one array")
            arrays[entry.name] = parts[0] if entry.wrappers and len(parts) == 1 else np.stack(parts)
            inputs.append(entry)
    names = tuple(entry.name for entry in inputs if entry.name not in graph.constants)
    return replace(graph, inputs=names, nodes=(*nodes, *graph.nodes)), inputs, arrays


def with_inputs(
    path: Path,
    graph: reading.Graph,
    listed: Sequence[Declared],
    opsets: Mapping[str, int],
    feeding: Feeding,
    request: Mapping[str, Any] | None = None,
) -> Model:
    """Make a Model of a graph. Inputs that were not given are made, at extents that the graph runs on.

    `request` runs the user's own file, once it has inputs.
    """
    _check_dims(listed, feeding.dims)
    # Fused attention reads only the length off a mask, and leaves what is padded open.
    decoder = Decoder.of(listed, graph.outputs, padded=set(opsets) <= {""})
    settled = decoder.renamed(feeding.dims) if decoder else dict(feeding.dims)
    listed = reshaped(decoder.inputs if decoder else listed, feeding.shapes, settled)
    pinned = {*settled, *(decoder.hidden if decoder else ())}
    checked = check_given(listed, graph.inputs, feeding.given, settled)
    check_fills(listed, feeding.fills)
    checked = {name: values for name, values in checked.items() if name not in feeding.fills}
    missing = [entry for entry in listed if entry.name not in checked]
    failures = []
    for made, tame in _attempts(listed, missing, settled, graph, feeding.seed, decoder):  # noqa: B007
        made.update({name: np.full_like(made[name], value) for name, value in feeding.fills.items()})
        program = _program(graph, listed, checked, made, opsets)
        try:
            _trial_run(program, needs_elements=bool(decoder and decoder.past not in settled))
            break
        except InvalidProgram as error:
            failures.append(f"({_shapes({**checked, **made})}): {error}")
    else:
        if missing:
            advice = "give inputs with --inputs, or extents with --dim or --input-dim"
            raise UsageError(f"{path} does not run on the inputs made for it {failures[0]}; {advice}")
        failure = DoesNotRun(
            f"{path} does not run on its inputs {failures[0]}; check the inputs and the model"
        )
        failure.model = Model(program)
        raise failure

    drawn = {name: values for name, values in made.items() if name not in feeding.fills}
    notes = [f"Inputs were made from seed {feeding.seed}: {_shapes(drawn)}."] if drawn else []
    if failures and not decoder:
        notes.append(
            f"The model does not run on the inputs that were tried first {failures[0]}. It was checked only "
            "on those above; if it should take both, its export is at fault. Choose extents with --dim."
        )
    for value in sorted(set(feeding.fills.values())):
        filled = {name: made[name] for name, each in feeding.fills.items() if each == value}
        notes.append(f"Filled with {value}: {_shapes(filled)}.")
    if request is None or any(entry.wrappers for entry in listed):
        return Model(program, None, tuple(notes))
    values = {entry.name: program.inputs[entry.name].values for entry in listed}
    extents = free_extents(listed, values)
    model = Model(program, {**request, "inputs": list(values.items())}, tuple(notes), extents=extents)
    shaped = [replace(e, shape=values[e.name].shape) if e.shape is None else e for e in listed]
    axes = {name: size for name, size in extents.items() if name not in pinned}
    return replace(
        model, caller=OnnxCaller(model, graph, shaped, feeding.fills, tame, decoder, axes, bool(decoder))
    )


def _shapes(arrays: Mapping[str, np.ndarray]) -> str:
    shown = [f"{name} {dtypes.name_of(values.dtype)}{list(values.shape)}" for name, values in arrays.items()]
    return ", ".join(shown[:6] + [f"and {len(shown) - 6} more"] * (len(shown) > 6)) or "none"


def _topologically_sorted(graph: reading.Graph) -> list[Node]:
    """The nodes, each after those that it reads. Runtimes accept files in which they are not."""
    ready = {*graph.inputs, *graph.constants}
    waiting: dict[str, list[Node]] = {}
    ordered = []
    stack = list(reversed(graph.nodes))
    while stack:
        node = stack.pop()
        lacking = next((name for name in node.reads if name not in ready), None)
        if lacking is not None:
            waiting.setdefault(lacking, []).append(node)
            continue
        ordered.append(node)
        for name in filter(None, node.outputs):
            if name in ready:
                raise InvalidProgram(f"the value {name!r} is defined twice")
            ready.add(name)
            stack += reversed(waiting.pop(name, ()))
    for name in (*waiting, *graph.outputs):
        if name not in ready:
            raise InvalidProgram(f"nothing computes the value {name!r}, or it depends on itself")
    return ordered


def _check_nodes(nodes: Sequence[Node], opsets: Mapping[str, int]) -> None:
    for node in nodes:
        try:
            if node.variant not in opsets:
                raise InvalidProgram(f"the model imports no opset for the domain {node.variant!r}")
            schema.split_args(node, schema.signature_of(node, opsets))
            with suppress(NoReference):
                step_of(node, opsets)
        except InvalidProgram as error:
            raise InvalidProgram(f"{node.op} {node.name!r}: {error}") from None


def _tensor_outputs(proto: ModelProto) -> tuple[tuple[str, ...], list[str]]:
    """The names of the outputs that are tensors, and a note that lists the others."""
    kinds = {value.name: value.type.WhichOneof("value") for value in proto.graph.output}
    if not kinds:
        raise InvalidProgram("it has no outputs")
    outputs = tuple(name for name, kind in kinds.items() if kind in ("tensor_type", None))
    others = ", ".join(name for name in kinds if name not in outputs)
    return outputs, [f"Outputs that are no tensors were not compared: {others}."] if others else []


def _check_dims(inputs: Sequence[Declared], dims: Mapping[str, int]) -> None:
    symbols = dict.fromkeys(symbol for entry in inputs for symbol in entry.dynamic.values())
    for name, extent in dims.items():
        if name not in symbols:
            listed = ", ".join(map(repr, symbols))
            advice = f"use one of {listed}" if symbols else "it has none, so leave --dim out"
            raise UsageError(f"the model has no dynamic dimension {name!r}: {advice}")
        if extent < 0:
            raise UsageError(f"--dim {name}={extent} is negative: give an extent of 0 or more")


def _attempts(
    listed: Sequence[Declared],
    missing: Sequence[Declared],
    settled: Mapping[str, int],
    graph: reading.Graph,
    seed: int,
    decoder: Decoder | None,
) -> Iterator[tuple[dict[str, np.ndarray], bool]]:
    """Sets of values for the missing inputs, to try in turn, and whether their integers are tame."""
    tried = []
    integers = any(entry.dtype.startswith(("int", "uint")) for entry in missing)
    starts = decoder.first_extents(settled) if decoder and missing else ()
    fitting = (extents for start in starts for extents in islice(extent_guesses(listed, start), 2))
    for extents in chain(fitting, extent_guesses(listed if decoder else missing, settled)):
        if extents not in tried:
            tried.append(extents)
            for tame in (False, True)[: 1 + integers]:
                made = make_inputs(missing, extents, graph, seed, tame)
                yield made | (decoder.fitted(made, extents) if decoder else {}), tame


def _program(
    graph: reading.Graph,
    listed: Sequence[Declared],
    given: Mapping[str, np.ndarray],
    made: Mapping[str, np.ndarray],
    opsets: Mapping[str, int],
) -> Program:
    tensors = {}
    wrapping: list[Node] = []
    for entry in listed:
        name = entry.name
        for wrapper in entry.wrappers:
            inner = f"{name}.item"
            node = schema.call(_WRAPPERS[wrapper], opsets.get("", 0), inner, outputs=[name])
            wrapping.insert(0, replace(node, name=f"{name}.{wrapper}"))
            name = inner
        private = entry.name in given
        values = (given if private else made)[entry.name]
        tensors[name] = Tensor.of(values, dynamic=tuple(entry.dynamic), private=private)
    used = {*graph.outputs, *(name for node in graph.nodes for name in node.reads)}
    for name, values in graph.constants.items():
        if name in used and name not in tensors:
            tensors[name] = Tensor.of(
                values,
                constant=True,
                private=name in graph.weights,
                storage=graph.storage.get(name, PLAINLY),
            )
    return Program("onnx", tensors, (*wrapping, *graph.nodes), graph.outputs, opsets)


@isolation.isolated
def _trial_run(program: Program, needs_elements: bool = False) -> None:
    """Run every node that has a reference, to see that the inputs suit the model. Raises InvalidProgram.

    With `needs_elements`, they do not suit it if they leave a node nothing to compute, as an empty cache may.
    """
    run = Run(program.opsets)
    scope = {name: Typed(tensor.values, tensor.dtype) for name, tensor in program.inputs.items()}
    last_reader = {name: node for node in program.nodes for name in node.reads}
    for node in program.nodes:
        if all(name in scope for name in node.reads):
            try:
                isolation.probe_node(partial(run.node, node, scope))
                with np.errstate(all="ignore"):
                    scope.update(zip(node.outputs, map(rounded, run.node(node, scope)), strict=False))
            except ResultTooLarge as error:
                raise InvalidProgram(str(error)) from None
            except NoReference:
                pass  # the nodes that depend on it are skipped too
            results = [scope[name] for name in node.outputs if name in scope and needs_elements]
            empty = all(is_tensor(result) and not result.data.size for result in results)
            if results and empty and Trait.EXACT not in traits(node):
                raise InvalidProgram(f"{node.op} {node.name!r} has nothing to compute")
        for name in node.reads:
            if last_reader[name] is node:
                scope.pop(name, None)
