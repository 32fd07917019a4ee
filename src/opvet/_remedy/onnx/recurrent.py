"""A remedy that unrolls RNN, GRU and LSTM over a fixed number of steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .draft import NodeDraft, Term, remedy, require, rounding_once

_MOST_STEPS = 256
_ACTIVATIONS = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


class _Cell:
    """One direction of a recurrent node. Each list has an item for each gate."""

    def __init__(self, draft: NodeDraft, way: int) -> None:
        x, w, r, bias, *rest = draft.inputs
        op, hidden = draft.node.op, r.fixed(2)
        gates, usual = _GATES[op], _ACTIVATIONS[op]

        def parts(whole: Term | None, count: int) -> list[Any]:
            own = whole.then("Gather", way) if whole else None
            return [own.slice(0, gate * hidden, (gate + 1) * hidden) if own else 0 for gate in range(count)]

        biases = parts(bias, 2 * gates)
        self._draft, self._peepholes = draft, parts(rest[3], 3) if len(rest) > 3 and rest[3] else None
        self._names = (draft.attributes.get("activations") or usual * 2)[way * len(usual) :]
        self._r, self._r_bias = [each.then("Transpose") for each in parts(r, gates)], biases[gates:]
        weights = zip(parts(w, gates), biases, strict=False)
        self._fed = [x.then("MatMul", each.then("Transpose")) + added for each, added in weights]

    def step(self, time: int, state: Sequence[Term]) -> list[Term]:
        fed = [each.then("Gather", time, axis=self._draft.attribute("layout", 0)) for each in self._fed]
        h, *memory = state
        sums = [each + self._recalled(gate, h) for gate, each in enumerate(fed)]
        if len(fed) == 1:
            return [self._activate(0, sums[0])]
        if not memory:
            update, reset = (self._activate(0, each) for each in sums[:2])
            linear = self._draft.attribute("linear_before_reset")
            recalled = reset * self._recalled(2, h) if linear else self._recalled(2, reset * h)
            return [(1 - update) * self._activate(1, fed[2] + recalled) + update * h]

        def gate(index: int, c: Term) -> Term:
            return self._activate(
                0, sums[index] + self._peepholes[index] * c if self._peepholes else sums[index]
            )

        c = gate(2, memory[0]) * memory[0] + gate(0, memory[0]) * self._activate(1, sums[3])
        return [gate(1, c) * self._activate(2, c), c]

    def _recalled(self, gate: int, h: Term) -> Term:
        return h.then("MatMul", self._r[gate]) + self._r_bias[gate]  # type: ignore[no-any-return]

    def _activate(self, which: int, x: Term) -> Term:
        bound = self._draft.attribute("clip")
        return (x.clamped(-bound, bound) if bound else x).then(self._names[which])


def _unrolled(draft: NodeDraft) -> list[Term]:
    x, _, r, _, lengths, *rest = draft.inputs
    layout, direction = draft.attribute("layout", 0), draft.attribute("direction")
    steps = x.fixed(layout)
    require(0 < steps <= _MOST_STEPS and not any(map(draft.attribute, ("input_forget", "activation_alpha"))))
    shape = x.extent(1 - layout).then("Concat", (r.fixed(2),), axis=0)
    zeros = draft.constant(0, x.dtype).then("Expand", shape)

    def stacked(parts: Sequence[Term], axis: int) -> Term:
        return draft.op("Concat", *(part.then("Unsqueeze", axes=(axis,)) for part in parts), axis=axis)

    sequences, finals = [], []
    for way in range(1 + (direction == "bidirectional")):
        cell, shown = _Cell(draft, way), {}
        state = [given.then("Gather", way, axis=layout) if given else zeros for given in rest[:2]]
        for time in range(steps)[:: -1 if way or direction == "reverse" else 1]:
            new, live = cell.step(time, state), lengths and (lengths > time).along(0, 2)
            state = [live.choose(*pair) for pair in zip(new, state, strict=True)] if live else new
            shown[time] = live.choose(new[0], 0) if live else new[0]
        sequences.append(stacked([shown[time] for time in range(steps)], layout))
        finals.append(state)
    return [stacked(sequences, 1 + layout), *(stacked(each, layout) for each in zip(*finals, strict=True))]


REMEDIES = (remedy("unroll the steps", 40, rounding_once(_unrolled), _GATES),)
