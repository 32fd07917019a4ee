"""Finds the work that a PyTorch device leaves to the CPU, whose answer must not count as the device's."""

from __future__ import annotations

import contextlib
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from . import torch_devices, torch_patches

FELL_BACK = re.compile(r".*fall(ing)? ?back.* (to|on) (run on )?(the )?CPU.*", re.IGNORECASE)
_COMPOSITE = ("ImplicitAutograd", "ExplicitAutograd", "ExplicitAutogradNonFunctional")
_FEWEST_KERNELS = 100  # of a real device; a simulator has a handful, and runs on its fallback
# PyTorch registers nothing for this key, so using it leaves all of the vendor's kernels in place.
_SPARE_KEY = "TESTING_ONLY_GenericMode"
_GUARDS_ON_CPU = ("opvet.guard._probe.", "opvet.guard.remedies._operands.on_cpu")
_libraries: list[torch.library.Library] = []  # a kernel lasts as long as its library


def raise_on_warnings() -> None:
    """Make an error of each fallback warning that reaches Python. Through `torch.ops`, none does."""
    torch.set_warn_always(True)  # MPS and XPU would warn only of their first fallback
    warnings.filterwarnings("error", FELL_BACK.pattern)


def block(device: torch.device) -> None:
    """Have each operator that a plug-in would leave to the CPU raise instead.

    Most releases of torch_npu have no switch for the fallback, and warn of each operator only once.
    """
    if device.type in torch_devices.IN_TREE:
        return
    key = torch._C._dispatch_key_for_device(device.type)
    key = key if key in torch._C.DispatchKey.__members__ else "PrivateUse1"
    own = set(torch._C._dispatch_get_registrations_for_dispatch_key(key))
    if len(own) < _FEWEST_KERNELS or not _falls_back(device):
        return
    for kind in _COMPOSITE:
        own.update(torch._C._dispatch_get_registrations_for_dispatch_key(f"Composite{kind}"))
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        if name.startswith("aten::") and name not in own:
            library.impl(name, _refusal(name, device.type), key)


def _refusal(name: str, kind: str) -> Any:
    def refuse(*_: Any, **__: Any) -> None:
        raise NotImplementedError(f"{kind} has no kernel for {name}, and would run it on the CPU")

    return refuse


def _falls_back(device: torch.device) -> bool:
    """Whether an operator that has only a CPU kernel runs on the device's tensors."""
    reached = []

    def kernel(tensor: torch.Tensor) -> torch.Tensor:
        reached.append(True)
        return tensor.clone()

    _libraries.append(library := torch.library.Library("opvet_probe", "FRAGMENT"))
    library.define("host_only(Tensor x) -> Tensor")
    library.impl("host_only", kernel, "CPU")
    with contextlib.suppress(Exception):
        torch.ops.opvet_probe.host_only(torch.zeros(1).to(device))
    return bool(reached)


class HostCopies:
    """Sees each tensor that a kernel copies to the host, as one does that computes there without a warning.

    In C++ as in Python, `tensor.cpu()` goes through `aten::_to_copy`. Make only one of these in a process.
    """

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._key = torch._C._dispatch_key_parse(_SPARE_KEY)
        self._patches = torch_patches.source_files()
        others, own = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
        others.m.fallback_fallthrough(_SPARE_KEY)  # type: ignore[union-attr]
        own.impl("_to_copy", self._to_copy, _SPARE_KEY)
        _libraries.extend((others, own))

    @contextlib.contextmanager
    def watched(self) -> Iterator[list[int]]:
        """The list fills with the number of elements of each tensor that is copied within the block."""
        self._sizes = []
        with torch._C._IncludeDispatchKeyGuard(self._key):
            yield self._sizes

    def simulates(self, device: torch.device) -> bool:
        """Whether even an addition runs on the host. Such a device has no kernels to tell apart."""
        ones = torch.ones(2).to(device)
        with self.watched() as sizes, contextlib.suppress(Exception):
            torch.ops.aten.add.Tensor(ones, ones)
        return bool(sizes)

    def _to_copy(self, source: Any, **how: Any) -> torch.Tensor:
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(self._key)):
            copy: torch.Tensor = torch.ops.aten._to_copy.default(source, **how)
        leaves_device = copy.is_cpu and isinstance(source, torch.Tensor) and not source.is_cpu
        if leaves_device and not self._is_asked_for(sys._getframe(1)):
            self._sizes.append(copy.numel())
        return copy

    def _is_asked_for(self, caller: Any) -> bool:
        """A guard, or a patch of the user's, may cure a fault by using the CPU on purpose."""
        code = caller.f_code
        if code.co_filename in self._patches:
            return "cpu" in (*code.co_names, *code.co_consts)
        places = (
            f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
            for frame, _ in traceback.walk_stack(caller)
        )
        return any(place.startswith(_GUARDS_ON_CPU) for place in places)
