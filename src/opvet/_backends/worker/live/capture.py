"""Copies one call into messages: its operands before it runs, and its results afterwards."""

from __future__ import annotations

import contextlib
import math
import operator
import os
import random
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from .. import torch_settings
from .copies import Unchecked, require_plain, span, values_of
from .messages import CallEnd, CallStart, Operand
from .sampling import elements
from .tap import TappedOperator, is_autocasting

MOST_ELEMENTS = 1 << 26  # the judge holds several float64 copies
_LISTED_ELEMENTS = 1 << 23
_REREAD_ELEMENTS = 1 << 20
_MOST_ROWS = 2048
_EACH_ALONE = re.compile(r"_foreach_|_fused_(adam|sgd|adagrad)")
NOT_THE_PROGRAM = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep)
_SYMBOLS = {torch.dtype: "dtype", torch.layout: "layout", torch.memory_format: "memory_format"}
_DEFAULTS = {
    "cpu": {"mkldnn.enabled": True},
    "cuda": {
        "cuda.matmul.allow_tf32": False,
        "cuda.matmul.allow_fp16_reduced_precision_reduction": True,
        "cuda.matmul.allow_bf16_reduced_precision_reduction": True,
        "cudnn.enabled": True,
        "cudnn.allow_tf32": True,
        "cudnn.benchmark": False,
        "cudnn.deterministic": False,
    },
}


class Capture:
    """The copy of one call. Make it before the call runs, inside `tap.unseen`. Raises Unchecked."""

    def __init__(
        self, op: TappedOperator, values: Mapping[str, Any], device: torch.device, chance: random.Random
    ):
        if op.random:
            raise Unchecked("it gives random results")
        self._kept = _few_entries(values, chance) if _EACH_ALONE.match(op.name) else None
        values = {key: self._trimmed(value) for key, value in values.items()}
        self.tensors: list[torch.Tensor] = []
        self._args = {key: self._argument(value) for key, value in values.items()}
        _require_small(self.tensors)
        self.written = sorted({self._place(each) for each in tensors_in([*map(values.get, op.writes)])})
        self._require_apart()
        large = op.name == "embedding" and values["weight"].numel() > _REREAD_ELEMENTS
        table = values["weight"] if large and values["indices"].numel() <= _MOST_ROWS else None
        self._inputs = [operand(each, values["indices"] if each is table else None) for each in self.tensors]
        self._op, self._device = op, device
        self.results: list[Any] = []

    def before(self, number: int) -> CallStart:
        op, device = self._op, self._device
        return {
            "number": number,
            "op": op.label,
            "variant": op.variant,
            "args": self._args,
            "inputs": self._inputs,
            "autocast": is_autocasting() and torch.Tag.pointwise not in op.overload.tags,
            "device": str(device),
            "place": place_in_program() + of_rank(),
            # A running script's device cannot be probed, and most but these two flush subnormal numbers.
            "precision": torch_settings.precision(device, [op.label])
            | {"flushes_subnormals": device.type not in ("cpu", "cuda")},
            "options": changed_settings(device),
        }

    def after(self, result: Any) -> CallEnd:
        self.results = flattened(self._trimmed(result))[self._op.compared]
        tensors = list(tensors_in(self.results))
        _require_small(tensors)
        if torch.get_default_dtype() != torch.float32 and self._takes_the_default_dtype(tensors):
            raise Unchecked("its dtype is the default one, which the program has changed")
        reread = range(len(self.tensors)) if elements(self.tensors) <= _REREAD_ELEMENTS else self.written
        now = {place: values_of(self.tensors[place]) for place in reread}
        return {
            "results": [values_of(each) if isinstance(each, torch.Tensor) else None for each in self.results],
            "changed": {
                str(place): values
                for place, values in now.items()
                if values.tobytes() != self._inputs[place]["values"].tobytes()
            },
        }

    def _takes_the_default_dtype(self, results: Sequence[torch.Tensor]) -> bool:
        floats = [any(each.is_floating_point() for each in group) for group in (self.tensors, results)]
        return floats == [False, True] and not self._args.get("dtype")

    def _trimmed(self, value: Any) -> Any:
        if self._kept is None or not isinstance(value, (list, tuple)) or not value:
            return value
        return [value[place] for place in self._kept]

    def _argument(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return {"ref": str(self._place(value))}
        if isinstance(value, (list, tuple)):
            return [self._argument(item) for item in value]
        return plain_argument(value)

    def _place(self, tensor: torch.Tensor) -> int:
        for place, known in enumerate(self.tensors):
            if known is tensor:
                return place
        require_plain(tensor)
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def _require_apart(self) -> None:
        """The copies share no memory, so a call that writes where another operand lies cannot be checked."""
        starts = [each.data_ptr() for each in self.tensors]
        ends = [start + span(each) * each.element_size() for start, each in zip(starts, self.tensors)]
        for target in self.written:
            for other in range(len(starts)):
                if other != target and max(starts[target], starts[other]) < min(ends[target], ends[other]):
                    raise Unchecked("it writes among the elements of another of its operands")


def plain_argument(value: Any) -> Any:
    """An argument that is no tensor or list, as in a stored Program. Raises Unchecked."""
    if isinstance(value, torch.device):
        return {"symbol": "device", "name": "device"}
    if type(value) in _SYMBOLS:
        return {"symbol": _SYMBOLS[type(value)], "name": str(value).removeprefix("torch.")}
    if isinstance(value, complex):
        return {"complex": [plain_argument(value.real), plain_argument(value.imag)]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    raise Unchecked(f"it takes a {type(value).__name__}")


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """The tensors in an argument or a result, which may be nested lists."""
    return (item for item in flattened(value) if isinstance(item, torch.Tensor))


def device_of(op: TappedOperator, values: Mapping[str, Any]) -> torch.device | None:
    """Where a call computes. None if it only moves a tensor to another device."""
    devices = [each.device for each in tensors_in(list(values.values()))]
    own = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
    asked = values.get("device")
    if not isinstance(asked, torch.device) or asked.type == own.type:
        return None if op.name == "copy_" and len(set(devices)) > 1 else own
    return None if devices else asked


def flattened(value: Any) -> list[Any]:
    """The items of nested lists, with each None among them."""
    if isinstance(value, (list, tuple)):
        return [item for part in value for item in ([None] if part is None else flattened(part))]
    return [] if value is None else [value]


def _require_small(tensors: Sequence[torch.Tensor]) -> None:
    if elements(tensors) > MOST_ELEMENTS:
        raise Unchecked("it has more than 2^26 elements; `opvet sweep --giant` checks such sizes")


def operand(tensor: torch.Tensor, indices: torch.Tensor | None = None) -> Operand:
    """With `indices`, copy only those rows of an embedding table. All of it would stall the program."""
    strides, offset = tensor.stride(), int(tensor.storage_offset())
    if indices is None:
        return Operand(values=values_of(tensor), strides=strides, offset=offset)
    rows = [row for row in sorted(set(values_of(indices).ravel().tolist())) if 0 <= row < len(tensor)] or [0]
    values = np.stack([values_of(tensor[row]) for row in rows])
    return Operand(values=values, strides=strides, offset=offset, rows=rows, of=len(tensor))


def _few_entries(values: Mapping[str, Any], chance: random.Random) -> list[int] | None:
    """The entries to keep of an optimiser's call, whose lists hold the whole model. None to keep all."""
    lists = [value for value in values.values() if isinstance(value, list) and value]
    if elements(lists) <= _LISTED_ELEMENTS or isinstance(values.get("scalars"), torch.Tensor):
        return None
    sizes = [elements(entry) for entry in zip(*lists)]
    kept, room = [], _LISTED_ELEMENTS
    for place in chance.sample(range(len(sizes)), len(sizes)):
        if sizes[place] <= room:
            kept.append(place)
            room -= sizes[place]
    return sorted(kept) or [sizes.index(min(sizes))]


def of_rank() -> str:
    """Such as " on rank 1" under `torchrun` and its like, and else empty."""
    return f" on rank {os.environ['RANK']}" if "RANK" in os.environ else ""


def place_in_program() -> str:
    """The innermost line that is running, outside PyTorch."""
    frame: Any = sys._getframe()
    while frame and (
        frame.f_code.co_filename.startswith(NOT_THE_PROGRAM)
        or str(frame.f_globals.get("__name__")).startswith("torch._inductor.")  # generated code
    ):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else "a backward pass"


def changed_settings(device: torch.device) -> dict[str, str]:
    """The settings that the program has changed, as `--option` pairs. They decide which kernel runs."""
    changed = {}
    for key, default in _DEFAULTS.get(device.type, {}).items():
        with contextlib.suppress(AttributeError, RuntimeError):  # as when TF32 is set in the newer way
            if (value := operator.attrgetter(key)(torch.backends)) != default:
                changed[key] = str(value)
    return changed
