"""An ONNX finding's part of its repro: the model is a file, and the adapter says how to run it."""

from __future__ import annotations

import ast
from dataclasses import replace

from ..._diagnose.finding import Finding
from ..._dialects import Evaluation, Value, dialect
from ..._program import Node, Program, Ref, Symbol, dtypes
from ..listing import listing, role_names
from ..target import Target
from .comparison import readable, readable_dtype
from .script import Steps, indented
from .symptoms import expectation_of, reading
from .values import Attachments, numpy_source


def steps(finding: Finding, target: Target, attachments: Attachments) -> Steps:
    program, run = finding.program, target.script["run"]
    setup = []
    for number, earlier in enumerate(program.earlier, 1):
        before = _Model(earlier, dialect("onnx").evaluate(earlier))
        setup += [*before.setup(f"earlier{number}.onnx", attachments), "earlier(model, inputs)"]
    definitions = ["def earlier(model, inputs):  # the fault needs these runs first", *indented([run])]
    model = _Model(program, expectation_of(finding))
    loading, call = _split(run)
    actual, compared = reading(finding, model, attachments)
    setup += [*model.setup("model.onnx", attachments), *loading]
    return Steps(definitions if program.earlier else [], setup, call, actual, compared)


class _Model:
    """One Program as a file and its inputs."""

    def __init__(self, program: Program, expected: Evaluation) -> None:
        self._rename = role_names(program)
        self._results = list(expected.values)
        self._listing = listing(replace(program, earlier=()))
        renamed = {self._rename(name): value for name, value in expected.values.items()}
        program = replace(program, nodes=tuple(replace(node, name="") for node in program.nodes))
        self._case = dialect("onnx").encode(
            *_with_readable_edges(program.renamed(self._rename), replace(expected, values=renamed))
        )

    def setup(self, file: str, attachments: Attachments) -> list[str]:
        feeds = [
            f'"{name}": {numpy_source(name, values, attachments)}' for name, values in self._case["inputs"]
        ]
        inputs = [f"inputs = {{{', '.join(feeds)}}}"]
        if len(feeds) > 1 and len(inputs[0]) > 100:
            inputs = ["inputs = {", *indented([f"{feed}," for feed in feeds]), "}"]
        graph = [f"# {line}" for line in self._listing]
        return [*graph, f"model = {attachments.file(file, self._case['model'])}", *inputs]

    def result(self, name: str) -> str:
        if name in self._results:
            return f"outputs[{self._results.index(name)}]"
        return f'inputs["{self._rename(name)}"]'

    def array(self, name: str, dtype: str) -> str:
        return self.result(name)

    def dtype(self, name: str) -> str:
        return str(dtypes.numpy_dtype(readable_dtype(name)))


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
