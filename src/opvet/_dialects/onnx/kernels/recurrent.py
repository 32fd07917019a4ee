"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...contract import Trait
from .activations import sigmoid, softplus
from .registry import OnnxCall, claim, kernel, require, shaped

_TAME = 2.0**32  # below it, no product on the way overflows
Activation = Callable[[np.ndarray], np.ndarray]
_ACTIVATIONS: dict[str, Activation] = {
    "Sigmoid": sigmoid,
    "Tanh": np.tanh,
    "Relu": lambda x: np.maximum(x, 0),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Softplus": softplus,
}


@dataclass(frozen=True)
class _Direction:
    """The parameters of one direction. A cell gets the input's share of its gates ready made."""

    call: OnnxCall
    r: np.ndarray  # (hidden, gates · hidden)
    r_bias: np.ndarray
    peepholes: Sequence[Any]
    activations: Sequence[Activation]

    def activate(self, which: int, x: np.ndarray) -> np.ndarray:
        bound = self.call["clip"]
        result = self.activations[which](np.clip(x, -bound, bound) if bound else x)
        return self.call.jitter(result, self.call.dtype, 1 + np.abs(result))


def _plain_cell(way: _Direction, fed: np.ndarray, h: np.ndarray) -> list[np.ndarray]:
    return [way.activate(0, fed + h @ way.r + way.r_bias)]


def _gated_cell(way: _Direction, fed: np.ndarray, h: np.ndarray) -> list[np.ndarray]:
    edge = 2 * h.shape[1]
    recurrent = h @ way.r + way.r_bias
    update, reset = np.split(way.activate(0, fed[:, :edge] + recurrent[:, :edge]), 2, 1)
    if way.call["linear_before_reset"]:
        recalled = reset * recurrent[:, edge:]
    else:
        recalled = (reset * h) @ way.r[:, edge:] + way.r_bias[edge:]
    return [(1 - update) * way.activate(1, fed[:, edge:] + recalled) + update * h]


def _memory_cell(way: _Direction, fed: np.ndarray, h: np.ndarray, c: np.ndarray) -> list[np.ndarray]:
    write, show, keep, news = np.split(fed + h @ way.r + way.r_bias, 4, 1)
    write, keep = way.activate(0, write + way.peepholes[0] * c), way.activate(0, keep + way.peepholes[2] * c)
    c = keep * c + write * way.activate(1, news)
    bound = way.call["clip"]
    claim(not bound or (np.abs(c) <= bound).all(), "whether the cell is clipped before its activation")
    return [way.activate(0, show + way.peepholes[1] * c) * way.activate(2, c), c]


_CELLS: dict[str, tuple[Callable[..., list[np.ndarray]], int, tuple[str, ...]]] = {
    "RNN": (_plain_cell, 1, ("Tanh",)),
    "GRU": (_gated_cell, 3, ("Sigmoid", "Tanh")),
    "LSTM": (_memory_cell, 4, ("Sigmoid", "Tanh", "Tanh")),
}


def _activations(call: OnnxCall, usual: tuple[str, ...], ways: int) -> list[Activation]:
    names = call["activations"] if "activations" in call.node.args else usual * ways
    require(
        len(names) == len(usual) * ways or names == ("Tanh", "Tanh"), "there are too few or many activations"
    )
    claim(set(names) <= _ACTIVATIONS.keys(), "which activation takes which alpha and beta")
    claim(not call["input_forget"], "how the input and forget gates are coupled")
    require(call["clip"] is None or call["clip"] > 0, "clip must be positive")
    return [_ACTIVATIONS[name] for name in names]


@kernel("RNN GRU LSTM", Trait.APPROXIMATED | Trait.MATRIX)
def recurrent(
    call: OnnxCall, x: np.ndarray, w: np.ndarray, r: np.ndarray, bias: Any, lengths: Any, *rest: Any
) -> Any:
    cell, gates, usual = _CELLS[call.node.op]
    direction = call.choice("direction", "forward", "reverse", "bidirectional")
    ways, batch_first = 1 + (direction == "bidirectional"), call.flag("layout")
    require(x.ndim == r.ndim == 3, "X and R must have rank 3")
    x = x.swapaxes(0, 1) if batch_first else x
    (steps, batch, width), hidden = x.shape, r.shape[2]
    require(call["hidden_size"] in (None, hidden), "hidden_size does not fit R")
    claim(x.size and hidden, "a recurrence over nothing")
    shaped(w, (ways, gates * hidden, width), "W")
    shaped(r, (ways, gates * hidden, hidden), "R")
    shaped(bias, (ways, 2 * gates * hidden), "B")
    shaped(lengths, (batch,), "sequence_lens")
    initial, peepholes = list(rest[:2]), rest[2] if len(rest) > 2 else None
    shaped(peepholes, (ways, 3 * hidden), "P")
    for index, given in enumerate(initial):
        shaped(given, (batch, ways, hidden) if batch_first else (ways, batch, hidden), "an initial state")
        turned = given.swapaxes(0, 1) if batch_first and given is not None else given
        initial[index] = np.zeros((ways, batch, hidden), x.dtype) if given is None else turned
    lengths = np.full(batch, steps) if lengths is None else lengths
    require(((lengths >= 0) & (lengths <= steps)).all(), "a length is out of range")
    claim(lengths.all(), "the state after a sequence of length 0")
    bias = np.zeros((ways, 2 * gates * hidden), x.dtype) if bias is None else bias
    activations = _activations(call, usual, ways)
    call.sums(width + hidden)

    live = (np.arange(steps)[:, None] < lengths)[..., None]
    y = np.zeros((steps, ways, batch, hidden), x.dtype)
    finals = []
    for index in range(ways):
        w_bias, r_bias = np.split(bias[index], 2)
        holes = (0, 0, 0) if peepholes is None else np.split(peepholes[index], 3)
        way = _Direction(call, r[index].T, r_bias, holes, activations[index * len(usual) :])
        fed = x @ w[index].T + w_bias
        state = [given[index] for given in initial]
        for time in range(steps)[:: -1 if index or direction == "reverse" else 1]:
            pairs = zip(cell(way, fed[time], *state), state, strict=True)
            state = [np.where(live[time], call.jitter(new, call.dtype), old) for new, old in pairs]
            y[time, index] = np.where(live[time], state[0], 0)
        finals.append(state)

    floats = [array for array in (x, w, r, bias, peepholes, *initial, y) if array is not None]
    for output in range(1 + len(initial)):
        call.leave_open(lambda: not all((np.abs(array) < _TAME).all() for array in floats), output)
    past_the_end = ~live[:, None]  # nothing says what Y holds there
    call.leave_open(lambda: past_the_end.transpose(2, 0, 1, 3) if batch_first else past_the_end)
    states = [np.stack(state, int(batch_first)) for state in zip(*finals, strict=True)]
    return [y.transpose(2, 0, 1, 3) if batch_first else y, *states]
