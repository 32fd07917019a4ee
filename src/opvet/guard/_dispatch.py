"""Hooks in PyTorch's dispatcher, each just above one device's kernel for one operator."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial, reduce
from typing import Any

import torch

from ._dynamo import hide_from_dynamo
from ._operator import NUMBERS, OperatorHandle, tensors_in

Below = Callable[[Sequence[Any], Mapping[str, Any]], Any]  # calls the kernel that a hook replaced
PASS = object()  # a handler returns this to leave a call to the kernel


def dispatch_key(device: str) -> str | None:
    """The dispatch key for a type of device. None if this process knows no such device."""
    try:
        key: str = torch._C._dispatch_key_for_device(device)
    except RuntimeError:
        return None
    return key if key in torch._C.DispatchKey.__members__ else "PrivateUse1"


def has_kernels(key: str) -> bool:
    """Whether this build has kernels for a dispatch key. A CPU build has none for CUDA, for example."""
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key("aten::empty_strided", key))


def is_composite(op: OperatorHandle, key: str) -> bool:
    """Whether the device runs `op` as other operators. A kernel put there would break its backward."""
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.overload.name())
    return bool(has("CompositeImplicitAutograd") and not has(key))


class Hook:
    """Offers each call to its handlers in turn, and then to the kernel that was there before.

    A handler has `wants(args, kwargs)`, which must be quick, and `answer(below, args, kwargs)`.
    """

    def __init__(self, op: OperatorHandle, key: str) -> None:
        self.op, self.key = op, key
        self.handlers: tuple[Any, ...] = ()
        self._replaces = hasattr(torch.library, "get_kernel")
        stock = self._current_kernel()
        self._boxed = stock.call_boxed if stock else self._refuse
        self._operands = op.operands
        # A kernel written in Python can tell a number from a tensor.
        self._quick_numbers = op.operands == [0, 1] and op.pointwise and ".py:" not in repr(stock)
        self._library = torch.library.Library(op.overload.namespace, "IMPL")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is overridden
            if self._replaces:
                self._library.impl(op.overload, self._kernel, key, with_keyset=True, allow_override=True)
            elif torch._C._dispatch_has_kernel_for_dispatch_key(op.overload.name(), "BackendSelect"):
                raise RuntimeError(f"Guarding {op.overload} needs a PyTorch with torch.library.get_kernel.")
            else:
                self._library.impl(op.overload, self._early_kernel, "BackendSelect")
        self._mark = repr(self._current_kernel())

    @property
    def on_top(self) -> bool:
        """Whether no other kernel has been registered since. Such a one may call this one."""
        return repr(self._current_kernel()) == self._mark

    def close(self) -> None:
        self._library._destroy()

    def _current_kernel(self) -> Any:
        try:
            return torch.library.get_kernel(self.op.overload, self.key) if self._replaces else None
        except RuntimeError:
            return None

    def _kernel(self, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        for handler in self.handlers:
            if handler.wants(args, kwargs):
                result = handler.answer(partial(self._call_stock, keyset), args, kwargs)
                if result is not PASS:
                    return result
        return self._call_stock(keyset, args, kwargs)

    def _call_stock(self, keyset: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        for place in self._operands:
            if type(args[place]) in NUMBERS:
                return self._call_with_number(keyset, args, kwargs, place)
        return self._boxed(keyset, *args, **kwargs)

    def _call_with_number(
        self, keyset: Any, args: Sequence[Any], kwargs: Mapping[str, Any], place: int
    ) -> Any:
        """Call the stock kernel with a Python number, such as the 2 in `x * 2`, which it would refuse."""
        if self._quick_numbers and place == 1:
            tensor, number, *rest = args
            # Beside floats with axes, a tensor with none promotes as a number does. Zero has two signs.
            if number and type(number) is not complex and tensor.ndim and tensor.dtype.is_floating_point:
                return self._boxed(keyset, tensor, _as_tensor(number), *rest, **kwargs)
        with torch._C._EnableTorchFunction():
            return _ADD(_NumberWrapper(), (self._boxed, (keyset, *args), kwargs))

    def _refuse(self, /, *_: Any, **__: Any) -> Any:
        raise NotImplementedError(f"Could not run '{self.op.overload.name()}' with '{self.key}' tensors.")

    def _early_kernel(self, /, *args: Any, **kwargs: Any) -> Any:
        """For a PyTorch without `get_kernel`, where a replaced kernel is lost: run one step before it."""
        keys = reduce(
            lambda left, right: left | right, map(torch._C._dispatch_keys, tensors_in([args, kwargs]))
        )
        later = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        key = (keys & later).highestPriorityTypeId()
        below = partial(self._call_by_key, key)
        for handler in self.handlers if key.name == self.key else ():
            if handler.wants(args, kwargs):
                result = handler.answer(below, args, kwargs)
                if result is not PASS:
                    return result
        return below(args, kwargs)

    def _call_by_key(self, key: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        overload = self.op.overload
        return overload._op_dk(torch._ops.resolve_key(overload, key), *self.op.wrap_numbers(args), **kwargs)


@lru_cache(maxsize=256, typed=True)
def _as_tensor(number: Any) -> torch.Tensor:
    widest = torch.float64 if isinstance(number, float) else None
    with torch._C.DisableTorchFunction():
        return torch.tensor(number, dtype=widest, device="cpu")


class _NumberWrapper:
    """Calls a kernel in such a way that PyTorch wraps Python numbers as tensors.

    No tensor that Python can make promotes exactly as a number does. PyTorch wraps numbers while a call of
    `aten.add` lasts, so this class intercepts such a call and makes the real one from inside it.
    """

    @classmethod
    def __torch_function__(cls, _: Any, __: Any, carried: Any, ___: Any = None) -> Any:
        function, args, kwargs = carried[1]
        return function(*args, **kwargs)


_ADD = torch.ops.aten.add.Tensor._op


hide_from_dynamo(Hook._kernel, Hook._early_kernel)
