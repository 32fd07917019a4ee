"""An ONNX case as lines of a repro. The model is a file, and the adapter says how to run it.

This module is a `ReproWriter`.
"""

from __future__ import annotations

import ast
import textwrap
from dataclasses import replace

from ..._program import Node, Program, Ref, Symbol, dtypes
from ..contract import Evaluation, Value
from ..literals import Attachments, numpy_source, readable, readable_dtype
from ..repro import ReproCase, Steps
from . import encode, evaluate

RESERVED = ()  # values are keys of `inputs`, and not variables


def variable_for(argument: str) -> str:
    return argument


def as_array(value: str, dtype: str) -> str:
    return value


def dtype_text(dtype: str) -> str:
    return str(dtypes.numpy_dtype(readable_dtype(dtype)))


def driver_source(program: Program, runtime: str) -> str:
    if runtime != "migraphx":
        return ""
    from .migraphx.source import program_source

    return program_source(program)


def steps(case: ReproCase, attachments: Attachments) -> Steps:
    program, run = case.program, case.adapter["run"]
    expected = case.expected or evaluate(program)

    def model(one: Program, results: Evaluation, file: str) -> list[str]:
        graph = [f"# {line}" for line in case.listing(replace(one, earlier=()))]
        return [*graph, *_model_and_inputs(one, results, file, attachments)]

    definitions, setup = [], []
    for number, earlier in enumerate(program.earlier, 1):
        setup += [*model(earlier, evaluate(earlier), f"earlier{number}.onnx"), "earlier(model, inputs)"]
    if program.earlier:
        head = "def earlier(model, inputs):  # the fault needs these runs first"
        definitions = [head, textwrap.indent(run, "    ")]
    loading, call = _split(run)
    setup += [*model(program, expected, "model.onnx"), *loading]
    values = {name: f'inputs["{name}"]' for name in program.inputs}
    values |= {name: f"outputs[{place}]" for place, name in enumerate(expected.values)}
    return Steps(definitions, setup, call, values)


def _model_and_inputs(
    program: Program, expected: Evaluation, file: str, attachments: Attachments
) -> list[str]:
    """Attach the Program as a file, and give the lines that set `model` and `inputs`."""
    nameless = replace(program, nodes=tuple(replace(node, name="") for node in program.nodes))
    encoded = encode(*_with_readable_edges(nameless, expected))
    feeds = [f'"{name}": {numpy_source(name, values, attachments)}' for name, values in encoded["inputs"]]
    inputs = [f"inputs = {{{', '.join(feeds)}}}"]
    if len(feeds) > 1 and len(inputs[0]) > 100:
        inputs = ["inputs = {", *(f"    {feed}," for feed in feeds), "}"]
    return [f"model = {attachments.file(file, encoded['model'])}", *inputs]


def _with_readable_edges(program: Program, expected: Evaluation) -> tuple[Program, Evaluation]:
    """NumPy alone has no bfloat16 or float8, so such inputs and outputs pass through an exact Cast."""

    def cast(source: str, result: str, dtype: str) -> Node:
        return Node("Cast", {"input": Ref(source), "to": Symbol("dtype", dtype)}, (result,))

    inputs, values, before, after = {}, {}, [], []
    for name, tensor in program.inputs.items():
        wide = readable_dtype(tensor.dtype)
        if tensor.constant or wide == tensor.dtype:
            inputs[name] = tensor
        else:
            inputs[f"{name}_{wide}"] = replace(tensor, dtype=wide, data=readable(tensor.values))
            before.append(cast(f"{name}_{wide}", name, tensor.dtype))
    for name, value in expected.values.items():
        wide = readable_dtype(value.dtype)
        if wide == value.dtype:
            values[name] = value
        else:
            values[f"{name}_as_{wide}"] = Value(value.data, wide)
            after.append(cast(name, f"{name}_as_{wide}", wide))
    edged = replace(program, inputs=inputs, nodes=(*before, *program.nodes, *after), outputs=tuple(values))
    return edged, replace(expected, values=values)


def _split(run: str) -> tuple[list[str], list[str]]:
    """An adapter's lines that load the model, and those from the first use of `inputs` on."""
    start = next(
        statement.lineno
        for statement in ast.parse(run).body
        if any(isinstance(node, ast.Name) and node.id == "inputs" for node in ast.walk(statement))
    )
    lines = run.splitlines()
    return lines[: start - 1], lines[start - 1 :]
