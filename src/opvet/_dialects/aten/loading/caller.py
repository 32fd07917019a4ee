"""The later calls of a PyTorch model. Each is recorded in the state that the calls before it have left."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ...._backends.worker.user_model import Arguments
from ...._errors import UsageError
from ...._program import Layout, edits
from ...._program.sequence import same_call
from ...callers import Caller, other_values
from ...contract import Model
from ...loading import Recorded
from ..arrays import from_numpy, is_representable, lay_out, snapshot, storage_of, to_numpy
from . import arguments, pretrained
from .opening import OpenedModel, with_inputs
from .recording import buffers_kept, record_model


def with_caller(first: Recorded, later: Sequence[OpenedModel]) -> Recorded:
    """The model with the user's `later` calls recorded, and ready to make more. Raises UsageError."""
    caller, calls = AtenCaller(first), []
    for number, opened in enumerate(later, 2):
        try:
            calls.append(caller.record(opened))
        except UsageError as error:
            raise UsageError(f"In call {number}: {error}") from error
    return replace(first, later=tuple(calls), caller=caller, extents=caller.extents(first.opened.call))


class AtenCaller(Caller):
    """Between two recordings, the model's tensors hold what they held at first."""

    def __init__(self, first: Recorded) -> None:
        self._first, self._opened = first, first.opened
        self._named = arguments.named_tensors(first.opened.model, first.opened.call)
        self._dense = all(is_representable(tensor) for _, tensor in self._named)
        self._places, pinned = _declared_axes(first.opened)
        self.declares_axes = self._places is not None
        self.axes = {name: n for name, n in self.extents(first.opened.call).items() if name not in pinned}
        self._writes: list[tuple[torch.Tensor, np.ndarray]] = []
        self._buffers: dict[str, torch.Tensor] = {}
        self._results: set[StorageWeakRef] = set()  # the memory that the calls have returned
        self._note(first)

    def extents(self, call: Arguments) -> dict[str, int]:
        """The sizes of the dynamic axes. A model that declares none is taken to have a batch axis."""
        named = arguments.named_tensors(self._opened.model, call)
        shapes = {name: tensor.shape for name, tensor in named if not tensor.is_nested}
        if self._places is None:
            first = next(iter(shapes.values()), ())
            return {"batch": first[0]} if len(first) > 1 else {}
        known = ((name, shapes.get(owner, ()), axis) for name, (owner, axis) in self._places.items())
        return {name: shape[axis] for name, shape, axis in known if axis < len(shape)}

    def given(self, inputs: Any, dims: Mapping[str, int]) -> Model:
        return self.record(with_inputs(self._opened, inputs, dims))

    def resized(self, extents: Mapping[str, int], seed: int) -> Model:
        opened = self._opened
        if not self._dense:
            raise UsageError("an input is no dense tensor")
        batch, new = self.axes.get("batch"), extents.get("batch")
        shapes = {
            n: (new, *x.shape[1:]) if new and x.shape[:1] == (batch,) else tuple(x.shape)
            for n, x in self._named
        }
        if extents and self.declares_axes:
            fitting, _ = arguments.make(
                opened.model, opened.call, {**self.extents(opened.call), **extents}, seed
            )
            named = arguments.named_tensors(opened.model, fitting)
            shapes |= {n: tuple(x.shape) for n, x in named if n in shapes and x.ndim == len(shapes[n])}
        made = other_values({name: to_numpy(tensor) for name, tensor in self._named}, shapes, seed)
        return self._on([_holding(tensor, made[name]) for name, tensor in self._named])

    def again(self) -> Model | None:
        call = self._on(self._copies())
        return None if same_call(call.program, self._first.program) else call

    def variants(self) -> Iterator[tuple[str, Callable[[], Model]]]:
        if not self._dense:
            return
        own = self._opened.call.numbers() if self._opened.form is not None or not self._opened.path else []
        # A compiler takes a number for a constant, and for a variable once it has changed. So it needs two.
        for change in (1, 2) if own and not self.declares_axes else ():
            numbers = [
                n + change if isinstance(n, int) else n * (0.5, 0.125)[change - 1] or change / 4 for n in own
            ]
            yield f"other Python numbers ({change} of 2)", partial(self._with_numbers, numbers)
        if any(tensor.numel() > 1 for _, tensor in self._named):
            yield "other strides", lambda: self._on([_strided(tensor) for _, tensor in self._named])
        tensors = [tensor for _, tensor in self._named]
        written = {storage_of(tensor) for tensor, _ in self._first.effects.writes}
        pairs = (
            (place, other)
            for place, target in enumerate(tensors)
            for other, tensor in enumerate(tensors)
            if storage_of(target) in written and place != other
            if target.dtype == tensor.dtype and target.numel() > 1 and tensor.numel()
        )
        if pair := next(pairs, None):
            yield "inputs that overlap", partial(self._overlapping, *pair)

    def record(self, opened: OpenedModel) -> Recorded:
        """Record one more call. Raises UsageError."""
        with self._as_left():
            call = self._detached(record_model(opened))
        overwrites = not self._results.isdisjoint(_memory(tensor) for tensor, _ in call.effects.writes)
        self._note(call)
        original = call.original and {**call.original, "overwrites": overwrites}
        return replace(call, original=original, effects=None, extents=self.extents(opened.call))

    def _note(self, call: Recorded) -> None:
        self._writes += call.effects.writes
        self._buffers |= call.effects.buffers
        self._results.update(map(_memory, filter(is_representable, call.effects.results)))

    @contextlib.contextmanager
    def _as_left(self) -> Iterator[None]:
        """Make again, for the length of a block, the changes that the calls so far have made to tensors."""
        model = self._opened.model
        with buffers_kept(model), contextlib.ExitStack() as undo:
            for name, tensor in self._buffers.items():
                owner, _, own = name.rpartition(".")
                if own in (buffers := model.get_submodule(owner)._buffers):
                    buffers[own] = tensor.detach()
            for tensor, values in self._writes:
                undo.callback(_fill, tensor, np.array(to_numpy(tensor)))
                _fill(tensor, values)
            yield

    def _detached(self, call: Recorded) -> Recorded:
        """The call with its own copy of whatever `_as_left` is about to change back."""
        changed = [to_numpy(tensor) for tensor, _ in self._writes]

        def own(values: Any) -> Any:
            return np.array(values) if any(np.may_share_memory(values, each) for each in changed) else values

        inputs = {
            name: replace(tensor, data=own(tensor.data)) for name, tensor in call.program.inputs.items()
        }
        call = replace(call, program=edits.with_inputs(call.program, inputs))
        if not (call.original and self._first.original):
            return call
        # A weight that has not changed stays the same array, so that it is not sent again.
        first, state = self._first.original["state"], {}
        for name, values in call.original["state"].items():
            values = own(values)
            state[name] = (
                first[name] if name in first and np.may_share_memory(values, first[name]) else values
            )
        entries = [{**entry, "values": own(entry["values"])} for entry in call.original["inputs"]]
        return replace(call, original={**call.original, "state": state, "inputs": entries})

    def _copies(self) -> list[torch.Tensor]:
        copies = {id(t): _holding(t, to_numpy(t)) if is_representable(t) else t for _, t in self._named}
        return [copies[id(tensor)] for _, tensor in self._named]

    def _on(self, tensors: Sequence[torch.Tensor], numbers: Sequence[float] | None = None) -> Recorded:
        call = self._opened.call.filled(tensors)
        return self.record(replace(self._opened, call=call if numbers is None else call.numbered(numbers)))

    def _with_numbers(self, numbers: Sequence[float]) -> Model:
        return self._on(self._copies(), numbers)

    def _overlapping(self, target: int, other: int) -> Model:
        """One input starts at the second element of another, which the model writes to."""
        tensors = self._copies()
        block = torch.zeros(
            1 + max(tensors[at].numel() for at in (target, other)), dtype=tensors[target].dtype
        )
        for offset, place in enumerate((target, other)):
            own = tensors[place].detach()
            tensors[place] = block[offset : offset + own.numel()].view(own.shape).copy_(own)
        return self._on(tensors)


def _declared_axes(opened: OpenedModel) -> tuple[dict[str, tuple[str, int]] | None, set[str]]:
    """An input and an axis that show each dynamic extent; and the extents that `--dim` has set."""
    if opened.path and opened.path.is_dir():
        names = [name for name, _ in arguments.named_tensors(opened.model, opened.call)]
        tokens = next((name for name in names if name.endswith("input_ids")), "")
        places = {"batch": (opened.model.main_input_name, 0), "sequence": (tokens, 1)}
        return {name: places[name] for name in pretrained.extents(opened.model)}, set(opened.dims)
    if (symbols := arguments.dynamic_axes(opened.model)) is None:
        return None, set()
    firsts = {symbol: name for name, symbol in reversed(symbols.items())}  # "batch" follows its other name
    places = {
        name: (name.rpartition(".")[0], int(name.rpartition(".")[2])) for name in sorted(firsts.values())
    }
    return places, {firsts[symbols[name]] for name in opened.dims}


def _memory(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _holding(like: torch.Tensor, values: np.ndarray, layout: Layout | None = None) -> torch.Tensor:
    """A new tensor of these values, laid out as `like` is."""
    own = snapshot(like)
    made = lay_out(replace(own, shape=values.shape, data=np.array(values), layout=layout or own.layout))
    return made.requires_grad_(like.requires_grad)


def _strided(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in another layout."""
    sliced = Layout(gaps=(*[0] * (tensor.ndim - 1), 1)) if tensor.ndim else Layout()
    layout = (
        Layout.channels_last(4)
        if tensor.ndim == 4
        else Layout.transposed(tensor.ndim)
        if tensor.ndim > 1
        else sliced
    )
    if lay_out(replace(snapshot(tensor), layout=layout)).is_contiguous():
        layout = sliced
    return _holding(tensor, to_numpy(tensor), layout if tensor.is_contiguous() else Layout())


def _fill(tensor: torch.Tensor, values: np.ndarray) -> None:
    with torch.inference_mode(tensor.is_inference()), contextlib.suppress(RuntimeError):
        tensor.data.copy_(from_numpy(values))
