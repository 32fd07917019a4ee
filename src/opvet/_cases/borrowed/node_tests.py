"""Calls from ONNX's own tests of single nodes. Their inputs are used, not their results."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto, defs, numpy_helper

from ..._dialects.onnx import from_proto
from ..._errors import InvalidProgram
from ..._program import Program, edits, roles
from ..variations import possible_dtypes
from ..variations.calls import at_opset
from .sample import BorrowedSample, has_answer, most_unlike

_WIDELY_RUN_OPSET = 20  # the tests are written for the newest, which most runtimes lack
_MOST_KEPT = 48
_MOST_ELEMENTS = 100_000


def collect(part: int, parts: int) -> Iterator[BorrowedSample]:
    from onnx.backend.test.case.node import collect_testcases

    np.random.seed(0)
    calls: dict[str, list[Program]] = {}
    for test in sorted(collect_testcases(None), key=lambda test: test.name):
        program = _program_of(test)
        if program is not None:
            calls.setdefault(program.ops[0], []).append(program)
    for op in sorted(calls)[part::parts]:
        chosen = most_unlike(calls[op], _MOST_KEPT)
        older = list(map(_widely_run, chosen))
        newest = [program for program, other in zip(chosen, older, strict=True) if other is not program]
        for program in [*older, *newest[:1]]:
            yield BorrowedSample.of(program, possible_dtypes(program))


def _program_of(test: Any) -> Program | None:
    graph = test.model.graph
    if len(graph.node) != 1 or "_expanded" in test.name or not test.data_sets:
        return None
    given = [
        numpy_helper.to_array(item) if isinstance(item, TensorProto) else item
        for item in test.data_sets[0][0]
    ]
    try:
        program = from_proto(
            test.model, {value.name: item for value, item in zip(graph.input, given, strict=False)}
        )
    except InvalidProgram:
        return None
    if len(program.nodes) != 1 or not program.inputs or program.elements > _MOST_ELEMENTS:
        return None
    program = replace(program, nodes=(replace(program.nodes[0], name=""),))
    settings = roles.setting_inputs(program)  # in a model these are constants
    return (
        edits.with_fields(program, settings, constant=True)
        if len(settings) < len(program.inputs)
        else program
    )


def _widely_run(program: Program) -> Program:
    """The same call at the oldest opset, from the widely run one on, that has it with all its arguments."""
    node = program.nodes[0]
    for opset in range(_WIDELY_RUN_OPSET, program.opsets.get("", 0)):
        older = at_opset(program, opset) if defs.has(node.op, opset) else None
        if older and older.nodes[0].args.keys() == node.args.keys() and has_answer(older):
            return older
    return program
