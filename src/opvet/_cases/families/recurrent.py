"""PyTorch's recurrent layers, for which devices have kernels of their own."""

from __future__ import annotations

from dataclasses import replace
from itertools import product
from typing import Any

from ..._program import Recipe
from ..draft import Draft
from ..form import FILTERED, FLOATS, MAGNITUDES, ORDINARY, Family, Form, Role

_ROLES = {
    "hidden": Role((2, 9), most=140),
    "features": Role((2, 9), most=1100),
    "batch": Role((2, 3), most=1100),
    "steps": Role((2, 4), most=18),  # rounding errors grow with each
}
_ATTRIBUTES = {
    "batch_first": (False, True),
    "bidirectional": (False, True),
    "num_layers": (1, 2),
    "has_biases": (True, False),
}
_STATE = Recipe("uniform", 0, -1, 1)
_DATA = replace(FILTERED, usual=(ORDINARY,), avoid=FILTERED.avoid | MAGNITUDES)


def _layers(draft: Draft) -> None:
    hidden, batch, steps, layers = draft["hidden"], draft["batch"], draft["steps"], draft["num_layers"]
    is_lstm, directions = "lstm" in draft.op, 1 + draft["bidirectional"]
    gates = hidden * (4 if is_lstm else 3)
    draft.work = 4 * steps * layers * directions * (batch * gates + 500)  # each step is many small calls
    x = draft.operand("x", (*((batch, steps) if draft["batch_first"] else (steps, batch)), draft["features"]))
    state: Any = tuple(draft.given(name, (layers * directions, batch, hidden), _STATE) for name in "hc")
    params = []
    for layer, _ in product(range(layers), range(directions)):
        widths = (hidden * directions if layer else draft["features"], hidden)
        params += [draft.parameter("w", (gates, n), Recipe("scaled", 0, 0, n**-0.5)) for n in widths]
        params += [draft.parameter("b", (gates,), _STATE) for _ in widths if draft["has_biases"]]
    draft.call_many(
        2 + is_lstm,
        input=x,
        hx=state if is_lstm else state[0],
        params=tuple(params),
        dropout=0.0,
        train=True,  # or cuDNN has no backward pass
        **draft.pick(*_ATTRIBUTES),
    )


FAMILY = Family(
    "recurrent",
    (
        Form("aten.lstm.input", _layers, _ROLES, _ATTRIBUTES, FLOATS, _DATA, 1),
        Form("aten.gru.input", _layers, _ROLES, _ATTRIBUTES, FLOATS, _DATA, 0.5),
    ),
    ("rnn",),
    long_extents=False,
    giant=False,
    backward_kernels=True,
)
