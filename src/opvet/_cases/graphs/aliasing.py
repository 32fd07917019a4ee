"""Graphs that write through one view and read through another."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ..draft import Draft
from ..form import Form
from .chains import DATA, DTYPES, ROLES, SHAPES, start
from .value import GraphValue

_VIEWS: dict[str, Callable[[GraphValue], GraphValue]] = {
    "slice": lambda x: x.slice(-1, x.shape[-1] // 2, x.shape[-1]),
    "step": lambda x: x.slice(-2, 0, x.shape[-2], 2),
    "row": lambda x: x.take(0, -1),
    "column": lambda x: x.take(-1, 0),
    "transposed": lambda x: x.permute(range(x.rank)[::-1]),
    "part": lambda x: x.split((x.shape[0] // 2, x.shape[0] - x.shape[0] // 2), 0)[1],
    "slice of transposed": lambda x: x.permute(range(x.rank)[::-1]).slice(0, 0, x.shape[-1], 2),
    "whole": lambda x: x,
}


def _other(view: GraphValue) -> GraphValue:
    return view.beside(view.shape, constant=False)


_WRITES: dict[str, Callable[[GraphValue], GraphValue]] = {
    "add": lambda view: view.then("aten.add_.Tensor", self=view.ref, other=_other(view).ref),
    "copy": lambda view: view.then("aten.copy_", self=view.ref, src=_other(view).ref),
    "fill": lambda view: view.then("aten.fill_.Scalar", self=view.ref, value=7),
    "mul": lambda view: view.then("aten.mul_.Tensor", self=view.ref, other=view.ref),
    "relu": lambda view: view.then("aten.relu_", self=view.ref),
    "copy reversed": lambda view: view.then(
        "aten.copy_", self=view.ref, src=view.then("aten.flip", self=view.ref, dims=(-1,)).ref
    ),
    "add own sum": lambda view: view.then(
        "aten.add_.Tensor", self=view.ref, other=view.reduce("Max", [-1]).ref
    ),
}


def _mutation(draft: Draft) -> None:
    x = start(draft)
    bases = {
        "input": lambda: x,
        "result": lambda: x + 1,
        "copy": lambda: x.map("Identity"),
        "no-op": lambda: x * 1,
    }
    base = bases[draft["base"]]()
    other_view = _VIEWS[draft["other_view"]](base)
    if draft["read_before"]:
        other_view * 2
    _WRITES[draft["write"]](_VIEWS[draft["view"]](base))
    if draft["second_write"]:
        _WRITES[draft["second_write"]](other_view)
    other_view * 2
    if base is not x:
        base.keep()
        x - 1


def forms(op: str) -> Iterator[Form]:
    attributes = {
        "view": tuple(_VIEWS),
        "write": tuple(_WRITES),
        "base": ("result", "input", "copy", "no-op"),
        "other_view": tuple(_VIEWS)[::-1],
        "read_before": (True, False),
        "second_write": (None, *_WRITES),
        **SHAPES,
    }
    yield Form(op, _mutation, ROLES, attributes, DTYPES, DATA, 14, name="mutation")
