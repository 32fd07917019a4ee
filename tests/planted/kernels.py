"""Replaces CPU kernels in PyTorch's dispatcher, where a vendor's faulty kernel would sit."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

_LIBRARIES: list[torch.library.Library] = []  # a kernel lasts as long as its library


class _State(threading.local):
    busy = False  # in a plant's own code, whose operators must not meet other plants


_state = _State()


class Call:
    """One call of a kernel. Its arguments are attributes, named as in the schema; `x` is the first."""

    def __init__(self, kernel: _Kernel, keyset: Any, args: tuple, kwargs: dict) -> None:
        self.__dict__ = {**kernel.defaults, **dict(zip(kernel.names, args)), **kwargs}
        self.x, self.op = args[0], kernel.op
        self._kernel, self._keyset = kernel, keyset

    def run(self, /, **changes: Any) -> Any:
        """What the kernel underneath gives, with these arguments changed."""
        kernel = self._kernel
        if "x" in changes:
            changes[kernel.names[0]] = changes.pop("x")
        values = {**self.__dict__, **changes}
        args = tuple(values[name] for name in kernel.names)
        busy, _state.busy = _state.busy, False
        try:
            return kernel.below(self._keyset, args, {name: values[name] for name in kernel.keywords})
        finally:
            _state.busy = busy


@dataclass(frozen=True)
class Plant:
    """`behaviour` answers the calls of `ops` that meet `when`; the kernel underneath answers the rest."""

    ops: tuple[str, ...]  # such as "mm" and "add.Tensor"
    when: Callable[[Call], Any]
    behaviour: Callable[[Call], Any]

    def install(self) -> None:
        library = torch.library.Library("aten", "IMPL")
        _LIBRARIES.append(library)
        for name in self.ops:
            kernel = _Kernel(name, self)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that a kernel is overridden
                library.impl(kernel.op, kernel, "CPU", with_keyset=True, allow_override=True)
            _TOP[name] = kernel


def plant(*ops: str, when: Callable[[Call], Any] = lambda call: True) -> Callable[[Callable], Plant]:
    return lambda behaviour: Plant(ops, when, behaviour)


_TOP: dict[str, _Kernel] = {}


class _Kernel:
    def __init__(self, name: str, plant: Plant) -> None:
        packet, _, overload = name.partition(".")
        self.op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        self.plant = plant
        arguments = self.op._schema.arguments
        self.names = [argument.name for argument in arguments if not argument.kwarg_only]
        self.keywords = [argument.name for argument in arguments if argument.kwarg_only]
        self.defaults = {argument.name: argument.default_value for argument in arguments}
        self.tensors = [place for place, argument in enumerate(arguments) if str(argument.type) == "Tensor"]
        self.tensors = [place for place in self.tensors if place < len(self.names)]
        self.earlier = _TOP.get(name)
        try:
            self.stock = torch.library.get_kernel(self.op, "CPU")
        except RuntimeError:
            self.stock = None

    def __call__(self, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _state.busy and isinstance(args[0], (torch.Tensor, list)):
            call = Call(self, keyset, args, kwargs)
            _state.busy = True
            try:
                if self._meets(call):
                    return self.plant.behaviour(call)
            finally:
                _state.busy = False
        return self.below(keyset, args, kwargs)

    def _meets(self, call: Call) -> bool:
        try:
            return bool(self.plant.when(call))
        except (IndexError, RuntimeError):
            return False  # an invalid call, which the stock kernel refuses in its own words

    def below(self, keyset: Any, args: tuple, kwargs: dict) -> Any:
        if self.earlier:
            return self.earlier(keyset, *args, **kwargs)
        if self.stock is None:
            raise NotImplementedError(f"{self.op} has no CPU kernel")
        if all(isinstance(args[place], torch.Tensor) for place in self.tensors):
            return self.stock.call_boxed(keyset, *args, **kwargs)
        # A wrapped number arrives as a plain one, which only this way in wraps again.
        generic = torch._C.DispatchKey.CompositeExplicitAutogradNonFunctional
        wraps = torch._C._should_allow_numbers_as_tensors(self.op._opname)
        if wraps and self.op.has_kernel_for_dispatch_key(generic):
            return self.op._op_dk(generic, *args, **kwargs)
        operands = [args[place] for place in self.tensors]
        dtype = torch.result_type(*operands) if len(operands) == 2 else None
        args = tuple(
            _as_tensor(arg, dtype) if place in self.tensors else arg for place, arg in enumerate(args)
        )
        return self.stock.call_boxed(keyset, *args, **kwargs)


def _as_tensor(value: Any, dtype: torch.dtype | None) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    exact = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    return exact.to(dtype or exact.dtype)
