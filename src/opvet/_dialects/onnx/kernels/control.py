"""Control flow. A subgraph runs on the same kernels as the graph round it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np

from ...._errors import NoReference
from ...._program import Blob
from ...._program.operators import Tag
from ... import isolation
from .. import reading
from .movement import join
from .registry import OnnxCall, Typed, axis_of, claim, kernel, require, scalar
from .sequences import items_of, sequence

_MOST_TRIPS = 200_000  # the interpreter would give up before that, but only after seconds


def _run(call: OnnxCall, name: str, inputs: Sequence[Typed]) -> list[Typed]:
    require(isinstance(call[name], Blob), f"{name} is no graph")
    isolation.mind_time()
    return call.host.subgraph(call[name], inputs, call.scope)


def _truth(value: Typed) -> bool:
    require(value.dtype == "bool" and value.data.size == 1, "a condition must be one boolean")
    return bool(value.data.item())


def _stacked(steps: Sequence[Typed], axis: int = 0) -> Typed:
    claim(steps, "the shape of a scan output after no iterations")
    require(all(isinstance(step.data, np.ndarray) for step in steps), "a scan output is no tensor")
    axis = axis_of(axis, steps[0].data.ndim + 1)
    return Typed(join([np.expand_dims(step.data, axis) for step in steps], axis), steps[0].dtype)


def _carried(call: OnnxCall, results: list[Typed], state: Sequence[Typed]) -> list[Typed]:
    require(len(results) == len(call.node.outputs) >= len(state), "the body's outputs are not the node's")
    for new, old in zip(results, state, strict=False):
        require(old.dtype in (new.dtype, f"optional({new.dtype})"), "a state changes its type")
    return results[: len(state)]


@kernel("If", tags=Tag.RIGID | Tag.SIZED_BY_VALUES, typed=True, bound_to_width=True)
def branch(call: OnnxCall, condition: Typed) -> Any:
    results = _run(call, "then_branch" if _truth(condition) else "else_branch", [])
    require(len(results) == len(call.node.outputs), "the branch's outputs are not the node's")
    return results


def _cannot_break(call: OnnxCall) -> bool:
    """Whether a Loop's body hands on the condition that it gets."""
    require(isinstance(call["body"], Blob), "body is no graph")
    body = reading.read_subgraph(call["body"].data, tuple(call.host.opsets.items()))
    copies = set(body.inputs[1:2])
    for node in body.nodes:
        if node.op == "Identity" and not node.variant and copies.issuperset(node.reads):
            copies.update(node.outputs)
    return not copies.isdisjoint(body.outputs[:1])


@kernel("Loop", tags=Tag.RIGID | Tag.SIZED_BY_VALUES, typed=True, bound_to_width=True)
def loop(call: OnnxCall, limit: Typed | None, condition: Typed | None, *initial: Typed) -> Any:
    most = None if limit is None else int(scalar(limit.data, "M"))
    trips = count() if most is None else range(most)
    going = condition or Typed(np.array(True), "bool")
    if (most is None or most > _MOST_TRIPS) and _truth(going) and _cannot_break(call):
        raise NoReference(f"it makes more than {_MOST_TRIPS:,} trips")
    state, scans = list(initial), []
    for trip in trips:
        if not _truth(going):
            claim(condition, "whether a body's condition ends a loop that was given none")
            break
        # A state that enters as an optional may leave the body as its element.
        state = [Typed(value.data, first.dtype) for value, first in zip(state, initial, strict=True)]
        going, *results = _run(call, "body", [Typed(np.array(trip, np.int64), "int64"), going, *state])
        state = _carried(call, results, state)
        scans.append(results[len(state) :])
    scanned = range(len(call.node.outputs) - len(state))
    return state + [_stacked([scan[index] for scan in scans]) for index in scanned]


def _each(call: OnnxCall, name: str, number: int) -> Sequence[int]:
    values: Sequence[int] = call[name] or (0,) * number
    require(len(values) == number, f"{name} must have {number} items")
    require("axes" in name or set(values) <= {0, 1}, "a direction must be 0 or 1")
    return values


@kernel("Scan", tags=Tag.RIGID | Tag.SIZED_BY_VALUES, typed=True, bound_to_width=True)
def scan(call: OnnxCall, *operands: Typed) -> Any:
    claim(call.version >= 9, "Scan's batches at opset 8")
    number = call["num_scan_inputs"]
    require(0 < number <= len(operands), "num_scan_inputs does not fit the inputs")
    state = list(operands[:-number])
    ways = _each(call, "scan_input_axes", number), _each(call, "scan_input_directions", number)
    streams = [
        Typed(np.moveaxis(data, axis_of(axis, data.ndim), 0)[:: -1 if backward else 1], dtype)
        for (data, dtype), axis, backward in zip(operands[-number:], *ways, strict=True)
    ]
    require(len({len(stream.data) for stream in streams}) == 1, "the scan inputs differ in length")
    scans = []
    for time in range(len(streams[0].data)):
        results = _run(call, "body", state + [Typed(data[time, ...], dtype) for data, dtype in streams])
        state = _carried(call, results, state)
        scans.append(results[len(state) :])
    number = len(call.node.outputs) - len(state)
    ways = _each(call, "scan_output_axes", number), _each(call, "scan_output_directions", number)
    return state + [
        _stacked([scan[index] for scan in scans][:: -1 if backward else 1], axis)
        for index, (axis, backward) in enumerate(zip(*ways, strict=True))
    ]


@kernel("SequenceMap", typed=True)
def map_sequence(call: OnnxCall, *operands: Typed) -> Any:
    length = len(operands[0].data)
    claim(length, "the type of an empty sequence's image")
    columns = [items_of(value) if value.dtype.startswith("seq") else [value] * length for value in operands]
    require({len(column) for column in columns} == {length}, "the sequences differ in length")
    rows = [_run(call, "body", row) for row in zip(*columns, strict=True)]
    return [sequence([item.data for item in column], column[0].dtype) for column in zip(*rows, strict=True)]
