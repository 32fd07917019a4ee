"""A model that takes past keys and values: lengths that agree, and masks and positions that fit.

Exporters name the axes of such inputs in many ways, and often wrongly, so the inputs' own names decide.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..._program import dtypes
from .inputs import Declared

_CACHE = re.compile(r"(?i)past|cache")
_OF_ENCODER = re.compile(r"(?i)encoder|cross")
_TOKENS = re.compile(r"(?i)input_ids|embeds|tokens?$")
_TIME = re.compile(r"(?i)past|seq|len|time|total")
_IN_OR_OUT = re.compile(r"(?i)(past|present)(_key_values)?|new|next|updated|(in|out)(put)?(?![a-z])|[\W_]")
_MADE_PAST = 16  # tokens, for a model that cannot start from an empty cache
_HEAD_SIZES = (64, 128, 96, 80, 256, 32, 16, 8)
_MASKED = -1e4  # in an additive mask; every float type holds it


def _is_cache(entry: Declared) -> bool:
    return bool(_CACHE.search(entry.name)) and len(entry.shape or ()) > 2 and not _is_mask(entry)


def _is_mask(entry: Declared) -> bool:
    """Whether it masks the decoder's own tokens."""
    return "mask" in entry.name.lower() and not _OF_ENCODER.search(entry.name) and len(entry.shape or ()) > 1


def _time_axis(cache: Declared) -> int | None:
    named = (axis for axis, symbol in cache.dynamic.items() if _TIME.search(symbol.removeprefix(cache.name)))
    usual = len(cache.shape or ()) - 2
    return next(named, usual if usual in cache.dynamic else None)


def _with_axis(entry: Declared, axis: int | None, symbol: str | int | None) -> Declared:
    if axis not in entry.dynamic or not isinstance(symbol, str):
        return entry
    return replace(entry, shape=tuple(symbol if at == axis else n for at, n in enumerate(entry.shape or ())))


class Decoder:
    """The roles of a decoder's inputs. Make one with `of`."""

    @staticmethod
    def of(inputs: Sequence[Declared], outputs: Sequence[str], padded: bool) -> Decoder | None:
        """None unless the model takes a cache. A `padded` prompt has a mask that ends in zeros."""
        others = [entry for entry in inputs if not (_is_cache(entry) or _is_mask(entry))]
        data = [
            entry for entry in others if len(entry.shape or ()) > 1 and not _OF_ENCODER.search(entry.name)
        ]
        if not data or not any(map(_is_cache, inputs)) or any(entry.wrappers for entry in inputs):
            return None
        return Decoder(inputs, outputs, max(data, key=lambda entry: bool(_TOKENS.search(entry.name))), padded)

    def __init__(
        self, inputs: Sequence[Declared], outputs: Sequence[str], tokens: Declared, padded: bool
    ) -> None:
        self._tokens, self._batch, self._padded = tokens.name, tokens.dynamic.get(0), padded
        self._caches = {entry.name: _time_axis(entry) for entry in inputs if _is_cache(entry)}
        by_stem = {_IN_OR_OUT.sub("", name): name for name in outputs}
        in_order = (
            dict(zip(self._caches, outputs[1:], strict=False))
            if len(outputs) == len(self._caches) + 1
            else {}
        )
        self._sources = {
            name: by_stem.get(_IN_OR_OUT.sub("", name), in_order.get(name)) for name in self._caches
        }
        # The axis of the new tokens, or their fixed number; and the axis of the past ones, if it is dynamic.
        self.new = next((n for axis, n in tokens.dynamic.items() if axis), (tokens.shape or ())[1])
        own = (e.dynamic.get(self._caches[e.name] or 0) for e in inputs if self._grows(e.name))
        self.past = next(own, None)
        if self.past is not None and (self.past == self.new or re.search(r"\+|^total_", self.past)):
            self.past = "past"
        self._total = self.past and f"{self.past} + {self.new}"
        encoded = (e.dynamic.get(1) for e in inputs if _OF_ENCODER.search(e.name) and not _is_cache(e))
        source = next(filter(None, encoded), None)
        self.inputs = [self._redeclared(entry, source) for entry in inputs]
        self._renamed = {
            symbol: entry.dynamic[axis]
            for declared, entry in zip(inputs, self.inputs, strict=True)
            for axis, symbol in declared.dynamic.items()
        } | {symbol: symbol for entry in self.inputs for symbol in entry.dynamic.values()}
        stated = {n for entry in self.inputs if not _is_cache(entry) for n in entry.dynamic.values()}
        # Axes that only the caches have, and that are no lengths. The model takes just one size for them.
        self.hidden = {
            symbol
            for entry in filter(_is_cache, self.inputs)
            for axis, symbol in entry.dynamic.items()
            if axis and axis != self._caches[entry.name] and symbol not in stated
        }

    def _grows(self, name: str) -> bool:
        return self._caches.get(name) is not None and not _OF_ENCODER.search(name)

    def _redeclared(self, entry: Declared, source: str | None) -> Declared:
        last = len(entry.shape or ()) - 1
        if last > 0 and entry.dynamic.get(0) == f"{entry.name}:0":  # it has no name
            entry = _with_axis(entry, 0, self._batch)
        if _is_mask(entry):
            return _with_axis(_with_axis(entry, last - 1 if last > 1 else None, self.new), last, self._total)
        if re.search("(?i)position|token_type", entry.name):
            return _with_axis(entry, last, self.new)
        return _with_axis(
            entry, self._caches.get(entry.name), self.past if self._grows(entry.name) else source
        )

    def renamed(self, dims: Mapping[str, int]) -> dict[str, int]:
        """Extents that go by the file's names, under those of `inputs`."""
        return {self._renamed.get(name, name): extent for name, extent in dims.items()}

    def first_extents(self, settled: Mapping[str, int]) -> Iterator[dict[str, int]]:
        """Ways to complete the user's extents: for a prompt, and else for a step."""
        new = settled.get(self.new) if isinstance(self.new, str) else self.new
        past, total = settled.get(self.past or ""), settled.get(self._total or "")
        if total is not None:
            new = total - (past or 0) if new is None else new
            past = total - new if past is None else past
        lengths = [(new, 0), (new or 1, _MADE_PAST)][:: -1 if self.new == 1 else 1]
        for size in _HEAD_SIZES if self.hidden - settled.keys() else _HEAD_SIZES[:1]:
            for each in lengths if past is None else [(new or (1 if past else None), max(past, 0))]:
                yield dict.fromkeys(self.hidden, size) | self._lengths(*each) | dict(settled)

    def _lengths(self, new: int | None, past: int) -> dict[str, int]:
        pairs = ((self.new, new), (self.past, past))
        return {name: n for name, n in pairs if isinstance(name, str) and n is not None and n >= 0}

    def other_extents(self, first: Mapping[str, int], wanted: Mapping[str, int]) -> dict[str, int]:
        """`wanted` as a prompt or as one step. Fused kernels take nothing between those on a batch."""
        extents = {**first, **wanted}
        if not self.past or self.past not in wanted:
            return extents
        return extents | (
            {self.past: 0} if wanted.get(str(self.new), 1) > 1 else self._lengths(1, wanted[self.past])
        )

    def next_extents(self, before: Mapping[str, int]) -> dict[str, int]:
        """Those of the step after a call."""
        return {**before, **self._lengths(1, self._past(before) + self._new(before))}

    def _new(self, extents: Mapping[str, int]) -> int:
        return extents[self.new] if isinstance(self.new, str) else self.new

    def _past(self, extents: Mapping[str, int]) -> int:
        return extents.get(self.past or "", 0)

    def fitted(self, made: Mapping[str, np.ndarray], extents: Mapping[str, int]) -> dict[str, np.ndarray]:
        """Those of the inputs whose values follow from the lengths, with those values."""
        past, new, fitted = self._past(extents), self._new(extents), {}
        for entry in (entry for entry in self.inputs if entry.name in made and not _is_cache(entry)):
            name, shape = entry.name.lower(), made[entry.name].shape
            values: np.ndarray | int
            if _is_mask(entry) and len(shape) > 2:
                seen = np.tri(shape[-2], shape[-1], past, dtype=bool)
                values = np.where(seen, 0, _MASKED) if dtypes.is_float(entry.dtype) else seen
            elif _is_mask(entry):
                values = made[entry.name] if self._padded and not past else 1
            elif "position" in name:
                values = past + (np.arange(shape[-1]) if shape else 0)
            elif "use_cache" in name:
                values = past > 0
            elif found := re.search("(past|total).*len|seqlens", name):
                values = {"past": past, "total": past + new}.get(found[1], past + new - 1)
            else:
                continue
            fitted[entry.name] = dtypes.convert(np.array(np.broadcast_to(values, shape)), entry.dtype)
        return fitted

    def continued(
        self,
        made: Mapping[str, np.ndarray],
        before: Mapping[str, np.ndarray],
        results: Mapping[str, np.ndarray],
    ) -> dict[str, np.ndarray]:
        """The inputs of a step that carry on from the call before it. `made` are valid ones of its shapes."""
        carried = {}
        for entry in self.inputs:
            name, old, shape = entry.name, before[entry.name], made[entry.name].shape
            if name in self._caches:
                given = results.get(self._sources[name] or "", old)
                options = [given, old]  # the step of a merged export gives no cache for the encoder
                if self._grows(name) and given is not old and given.ndim == old.ndim and given.shape != shape:
                    options.append(np.concatenate([old, given], self._caches[name]))  # only the new part came
            elif _is_mask(entry) and old.ndim == 2:
                options = [np.concatenate([old, made[name][:, old.shape[1] :]], 1)]
            elif "position" in name.lower() and old.ndim and old.size:
                options = [old[..., -1:] + np.arange(1, shape[-1] + 1, dtype=old.dtype)]
            else:
                options = [old] if name != self._tokens and old.ndim > 1 and not _is_mask(entry) else []
            fitting = (each for each in options if (each.shape, each.dtype) == (shape, made[name].dtype))
            carried[name] = next(fitting, made[name])
        return carried
