"""The later calls of an ONNX file."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..._program import Tensor, edits
from ..callers import Caller, is_structured, other_values
from ..contract import Model
from .decoder import Decoder
from .inputs import Declared, extent_guesses, free_extents, make_inputs
from .reading import Graph


@dataclass(frozen=True, eq=False)
class OnnxCaller(Caller):
    """Gives inputs that are like those of the first call, however those came about."""

    first: Model
    graph: Graph
    inputs: Sequence[Declared]
    fills: Mapping[str, int]
    tame: bool  # whether the first call ran only with its integers kept at 0 and 1
    decoder: Decoder | None
    axes: Mapping[str, int]
    has_cache: bool

    def resized(self, extents: Mapping[str, int], seed: int) -> Model:
        first, decoder = self.first, self.decoder
        sizes = decoder.other_extents(first.extents, extents) if decoder else {**first.extents, **extents}
        made = self._made(sizes, seed)
        own = {name: tensor.values for name in made if (tensor := first.program.inputs[name]).private}
        if sizes != first.extents:
            fitted = decoder.fitted(made, sizes) if decoder else {}
            own = {n: x for n, x in own.items() if x.size and not (is_structured(n) or n in fitted)}
        like = other_values(own, {name: made[name].shape for name in own}, seed)
        return self._call(made | like, private=like)

    def step(self, before: Model, results: Mapping[str, np.ndarray]) -> Model:
        assert self.decoder
        sizes = self.decoder.next_extents(before.extents)
        made = self._made(sizes, seed=sum(sizes.values()))
        old = {name: before.program.inputs[name].values for name in made}
        values = self.decoder.continued(made, old, results)
        return self._call(values, private=[name for name in made if values[name] is not made[name]])

    def _made(self, sizes: Mapping[str, int], seed: int) -> dict[str, np.ndarray]:
        extents = next(extent_guesses(self.inputs, sizes))
        made = make_inputs(self.inputs, extents, self.graph, seed, self.tame)
        made |= self.decoder.fitted(made, extents) if self.decoder else {}
        return made | {name: np.full_like(made[name], value) for name, value in self.fills.items()}

    def _call(self, values: Mapping[str, np.ndarray], private: Collection[str]) -> Model:
        program = self.first.program
        tensors = {
            name: Tensor.of(each, dynamic=program.inputs[name].dynamic, private=name in private)
            for name, each in values.items()
        }
        request = self.first.original and {**self.first.original, "inputs": list(values.items())}
        return Model(edits.with_inputs(program, tensors), request, extents=free_extents(self.inputs, values))
