"""An ONNX case as lines of a repro. The model is a file, and the adapter says how to run it.

This module is a `ReproWriter`.
"""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..._program import Node, Program, Ref, Symbol, dtypes
from ..._program.sequence import calls_of, same_graph
from ..contract import Evaluation, Value
from ..literals import Attachments, numpy_source, readable, readable_dtype
from ..repro import ReproCase, Steps
from . import encode, encode_calls, evaluate

RESERVED = ()  # values are keys of `inputs`, and not variables


def variable_for(argument: str) -> str:
    return argument


def as_array(value: str, dtype: str) -> str:
    return value


def shares_memory(first: str, second: str) -> str:
    return f"np.shares_memory({first}, {second})"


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

    def model(one: Program, request: Mapping[str, Any], file: str) -> list[str]:
        graph = [f"# {line}" for line in case.listing(replace(one, earlier=()))]
        return [*graph, f"model = {attachments.file(file, request['model'])}"]

    calls = calls_of(program) or [*program.earlier, program]
    results = [*map(evaluate, calls[:-1]), expected]
    *earlier, last = _requests(calls, results, program.same_model)
    loading, call = _split(run)
    definitions, setup = [], []
    if earlier and program.same_model and all(each["model"] == last["model"] for each in earlier):
        setup += [*model(program, last, "model.onnx"), *loading, *["kept = []"] * case.keeps]
        for request in earlier:
            setup += ["# The fault needs this call first.", *_inputs(request, attachments), *call]
            setup += ["kept += [(output, output.copy()) for output in outputs]"] * case.keeps
        setup += _inputs(last, attachments)
    else:
        for number, (one, request) in enumerate(zip(calls, earlier, strict=False), 1):
            setup += [*model(one, request, f"earlier{number}.onnx"), *_inputs(request, attachments)]
            setup.append("earlier(model, inputs)")
        if earlier:
            head = "def earlier(model, inputs):  # the fault needs these runs first"
            definitions = [head, textwrap.indent(run, "    ")]
        setup += [*model(program, last, "model.onnx"), *_inputs(last, attachments), *loading]
    values = {name: f'inputs["{name}"]' for name in program.inputs}
    values |= {name: f"outputs[{place}]" for place, name in enumerate(expected.values)}
    changed = "sum(now.tobytes() != was.tobytes() for now, was in kept)"
    return Steps(definitions, setup, call, values, changed=changed)


def _requests(
    calls: Sequence[Program], results: Sequence[Evaluation], together: bool
) -> list[dict[str, Any]]:
    """The model and inputs of each call, without the user's names."""
    nameless = (replace(call, nodes=tuple(replace(node, name="") for node in call.nodes)) for call in calls)
    edged = list(map(_with_readable_edges, nameless, results))
    if together and all(same_graph(call, edged[-1][0]) for call, _ in edged):
        return encode_calls(*zip(*edged, strict=True))
    return [encode(*pair) for pair in edged]


def _inputs(request: Mapping[str, Any], attachments: Attachments) -> list[str]:
    """The lines that set `inputs`."""
    feeds = [f'"{name}": {numpy_source(name, values, attachments)}' for name, values in request["inputs"]]
    inputs = [f"inputs = {{{', '.join(feeds)}}}"]
    if len(feeds) > 1 and len(inputs[0]) > 100:
        inputs = ["inputs = {", *(f"    {feed}," for feed in feeds), "}"]
    return inputs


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
