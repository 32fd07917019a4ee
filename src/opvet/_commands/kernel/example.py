"""The user's reference and example on the CPU, and trial calls of that reference."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from ..._backends.worker.kernel_file import UserKernel
from ..._dialects.aten.arrays import dtype_name, is_representable, lay_out, tensors_in, to_numpy
from ..._dialects.aten.mode import Mode
from ..._dialects.aten.opaque import REFERENCE_LOCK
from ..._errors import UsageError, first_line
from ..._program import Layout, Tensor, dtypes
from ..._program.resize import with_extent

Args = Mapping[str, Any]
"""A call's arguments by name: a `Tensor`, or a number, a text or a tuple of whole numbers."""

Slot = tuple[str, int]
"""An axis of a tensor, or an item of a tuple. A lone integer is its item 0."""


def tensors_of(args: Args) -> dict[str, Tensor]:
    return {name: arg for name, arg in args.items() if isinstance(arg, Tensor)}


def sizes_of(args: Args) -> dict[Slot, int]:
    """Every extent, and every integer that might be one."""
    found: dict[Slot, int] = {}
    for name, arg in args.items():
        numbers = arg.shape if isinstance(arg, Tensor) else (arg,) if type(arg) is int else arg
        found |= {(name, at): size for at, size in enumerate(numbers)} if type(numbers) is tuple else {}
    return found


def resized(args: Args, sizes: Mapping[Slot, int]) -> dict[str, Any]:
    """The arguments at other sizes. Values are cropped or tiled."""
    changed = dict(args)
    for (name, at), size in sorted(sizes.items(), key=lambda pair: pair[1]):
        arg = changed[name]
        if isinstance(arg, Tensor):
            changed[name] = arg if arg.shape[at] == size else with_extent(arg, at, size)
        else:
            changed[name] = (*arg[:at], size, *arg[at + 1 :]) if isinstance(arg, tuple) else size
    return changed


def tensor_from(tensor: torch.Tensor) -> Tensor:
    """A copy of a user's tensor, from any device, as a Program's input."""
    if not is_representable(tensor):
        raise UsageError("Only dense tensors can be judged. Pass their values, and convert in the kernel.")
    shape, values = tuple(tensor.shape), np.array(to_numpy(tensor.detach().cpu()), order="C")
    layout = Layout.of(shape, tensor.stride(), int(tensor.storage_offset()))
    return Tensor(shape, dtype_name(tensor.dtype), values, layout, requires_grad=tensor.requires_grad)


class Observer(Mode):
    """Notes what the reference does in one call."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []  # the elements of each call's results
        self.halved: Counter[int] = Counter()  # how many views are one half of an axis, by its extent
        self.read: set[int] = set()  # tensors, by address
        self.allocates = False  # whether it makes a tensor that it may leave partly unwritten

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.read.update(tensor._cdata for tensor in tensors_in([args, list((kwargs or {}).values())]))
        self.allocates |= "empty" in func._opname
        if not func.is_view:
            self.sizes.append(sum(tensor.numel() for tensor in tensors_in(result)))
        for view in tensors_in(result) if func.is_view else ():
            if view.dim() == args[0].dim() and 2 * view.numel() == args[0].numel():
                self.halved.update(
                    old for old, new in zip(args[0].shape, view.shape, strict=True) if old > new
                )
        return result


class _StaysInPyTorch(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("numpy", "__array__", "tolist") and args[0].is_floating_point():
            raise RuntimeError("it computes outside PyTorch, where opvet cannot follow its rounding")
        return func(*args, **(kwargs or {}))


class Example:
    """What the user gave, less the kernel. Raises UsageError if it cannot serve."""

    def __init__(self, given: UserKernel, shares_weights: bool) -> None:
        self._given = given
        self.weights = given.weights if shares_weights else {}  # these keep their shapes
        if isinstance(given.reference, torch.nn.Module):
            given.reference.cpu()
        kept = {
            name: each for name, each in given.example.items() if shares_weights or name not in given.weights
        }
        self.args = {
            name: tensor_from(each) if torch.is_tensor(each) else each for name, each in kept.items()
        }
        tensors = tensors_of(self.args)
        if not tensors.keys() - self.weights.keys():
            raise UsageError("Its inputs hold no tensor. Give a tuple of the kernel's arguments.")
        if not any(tensor.requires_grad for name, tensor in tensors.items() if name not in self.weights):
            self.args |= {name: replace(tensors[name], requires_grad=False) for name in self.weights}
        # Tensors that are no arguments keep their dtype, so the arguments must too.
        is_module = isinstance(given.reference, torch.nn.Module)
        self.has_state = is_module and (
            self.weights != given.weights or any(1 for _ in given.reference.buffers())
        )

    def reference(self, values: Mapping[str, Any]) -> list[torch.Tensor]:
        """Call the reference on PyTorch tensors."""
        with REFERENCE_LOCK:
            return self._given.call(self._given.reference, values, self.weights)

    def accepts(self, values: Mapping[str, Any]) -> bool:
        """What the user's `accepts` says of PyTorch tensors. Raises whatever that does."""
        args, kwargs = self._given.arguments(values)
        return self._given.accepts is None or bool(self._given.accepts(*args, **kwargs))

    def is_accepted(self, args: Args) -> bool:
        try:
            return self._given.accepts is None or self.accepts(on_cpu(args))
        except Exception:
            return False

    def results(self, args: Args, observer: Observer | None = None) -> list[torch.Tensor] | None:
        """The reference's results, and then its tensor arguments. None if it or `accepts` refuses."""
        try:
            return self._results(on_cpu(args), observer)
        except Exception:
            return None

    def unread(self, args: Args, observer: Observer) -> set[str]:
        """The tensors that the reference does not read. Raises UsageError if it refuses the arguments."""
        values = on_cpu(args)
        try:
            with _StaysInPyTorch():
                results = self._results(values, observer)
        except Exception as error:
            raise UsageError(
                f"The reference does not run on CPU copies of the inputs: {first_line(error).rstrip('.')}. "
                "Write it in PyTorch's operators, and take the device from its arguments."
            ) from error
        if results is None:
            raise UsageError("`accepts` refuses the example itself. It is given CPU tensors.")
        returned = results[: len(results) - len(tensors_of(args))]
        read = observer.read | {result._cdata for result in returned}
        return {name for name in tensors_of(args) if values[name]._cdata not in read}

    def _results(self, values: Mapping[str, Any], observer: Observer | None) -> list[torch.Tensor] | None:
        if not self.accepts(values):
            return None
        with torch.no_grad(), contextlib.ExitStack() as stack:
            if observer:  # a fused attention would hide its matrix of scores, which the judge does build
                stack.enter_context(REFERENCE_LOCK)
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                stack.enter_context(observer)
            return [*self.reference(values), *filter(torch.is_tensor, values.values())]


def on_cpu(args: Args, sources: Sequence[str] = ()) -> dict[str, Any]:
    """New PyTorch tensors in their layouts. The `sources` require a gradient."""

    def made(name: str, tensor: Tensor) -> torch.Tensor:
        laid_out = lay_out(tensor)
        return (laid_out.clone() if tensor.layout.plain else laid_out).requires_grad_(name in sources)

    return {name: made(name, arg) if isinstance(arg, Tensor) else arg for name, arg in args.items()}


def is_finite(results: Sequence[torch.Tensor] | None) -> bool:
    """Whether there are results, with no NaN or infinity among them."""
    floats = (dtypes.widen(to_numpy(each)) for each in results or () if each.is_floating_point())
    return results is not None and all(np.isfinite(each).all() for each in floats)
