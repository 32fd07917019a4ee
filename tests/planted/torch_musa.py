"""A stand-in for a vendor's plug-in: a device "musa" whose kernels are the CPU's. It needs no opvet.

Its tensors have real strides, views and storage. As in the release that it poses as, `mm` and `bmm` with
`out_dtype=float32` never write their result; STAND_IN_RELEASE=2.13.0 gives the fixed one.
"""

import os
import warnings
from functools import partial

import torch
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

__version__ = os.environ.get("STAND_IN_RELEASE", "2.11.0.post1+musa5.2.0")
_FAULTY = not __version__.startswith("2.13")
_aten, _CPU = torch.ops.aten, torch._C.DispatchKey.CPU
_SET = _aten.set_.source_Storage_storage_offset
# These touch only a tensor's description, so the CPU's kernels take the device's tensors as they are.
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")


class _Module(_DummyBackendModule):
    def get_device_name(self, device=None):
        return "a stand-in, on the CPU"

    def synchronize(self, device=None):
        pass


_setup_privateuseone_for_python_backend("musa", _Module())
_DEVICE = torch.device("musa", 0)


def _point(tensor, host):
    """Make a device tensor lie on the memory of a host tensor, which its storage keeps alive."""
    memory = host.untyped_storage()
    storage = tensor.untyped_storage()
    if getattr(storage, "host", None) is not memory or storage.nbytes() != memory.nbytes():
        storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), _DEVICE, memory.nbytes())
        storage.host = memory
    with torch._C._AutoDispatchBelowADInplaceOrView():
        _SET._op_dk(_CPU, tensor, storage, host.storage_offset(), host.shape, host.stride())
    return tensor


def _like(source, target):
    torch._C._set_conj(target, source.is_conj())
    torch._C._set_neg(target, source.is_neg())
    return target


def _to_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor) or value.device.type == "cpu":
        return value
    host = torch.empty(0, dtype=value.dtype)
    host.set_(value.untyped_storage().host, value.storage_offset(), value.shape, value.stride())
    return _like(value, host)


def _wrapped(op, args):
    """A number that stands for a tensor reaches a Python kernel unwrapped."""
    if torch._C._should_allow_numbers_as_tensors(op._opname):
        return args
    places = [place for place, formal in enumerate(op._schema.arguments) if str(formal.type) == "Tensor"]
    operands = [args[place] for place in places if place < len(args)]
    if len(operands) != 2 or all(isinstance(operand, torch.Tensor) for operand in operands):
        return args
    dtype = torch.result_type(*operands)
    return [torch.as_tensor(arg, dtype=dtype) if place in places else arg for place, arg in enumerate(args)]


def on_host(function):
    """A kernel for the device that computes `function` on the same memory, seen as the host's."""

    def kernel(*args, **kwargs):
        given = {}

        def lend(value):
            host = _to_host(value)
            if isinstance(value, torch.Tensor):
                given[id(host)] = value, host
            return host

        def bring(host):
            if not isinstance(host, torch.Tensor):
                return host
            if id(host) not in given:
                return _like(host, _point(torch._C._acc.create_empty_tensor((0,), host.dtype), host))
            tensor = given[id(host)][0]
            return tensor if tensor is host else _point(tensor, host)  # it may have been resized

        args, kwargs = tree_map(lend, (args, kwargs))
        if isinstance(function, torch._ops.OpOverload):
            args = _wrapped(function, args)
        return tree_map(bring, function(*args, **kwargs))

    return kernel


def _promoted(product):
    def kernel(left, right, out_dtype):
        if left.dtype != right.dtype:
            raise RuntimeError("input dtypes must be the same")
        if out_dtype == left.dtype:
            return product(left, right)
        if out_dtype != torch.float32 or left.dtype not in (torch.float16, torch.bfloat16):
            raise RuntimeError("out_dtype must be the input dtype, or float32 for half inputs")
        result = product(left.float(), right.float())
        if _FAULTY:
            return torch.zeros_like(result) if product is torch.mm else torch.empty_like(result)
        return result

    return kernel


def _convolution_backward(grad, x, weight, *settings):
    channels = [grad.shape[1]]
    return _aten.convolution_backward(grad, x, weight, channels, *settings)


def _operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(_aten, packet), overload or "default")


def _kernels():
    names = [
        name[6:]
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
        if name[:6] == "aten::"
    ]
    composite = torch._C._dispatch_has_kernel_for_dispatch_key
    names = [name for name in names if not composite(f"aten::{name}", "CompositeImplicitAutograd")]
    kernels = {name: on_host(_operator(name)) for name in names if not name.startswith("set_")}
    for name in _VIEWS:
        kernels[name] = partial(_operator(name)._op_dk, _CPU)
    own = {
        "_copy_from": lambda source, target, non_blocking=False: target.copy_(source),
        "convolution_overrideable": torch.convolution,
        "convolution_backward_overrideable": _convolution_backward,
        "mm.dtype": _promoted(torch.mm),
        "bmm.dtype": _promoted(torch.bmm),
    }
    return kernels | {name: on_host(function) for name, function in own.items()}


_library = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    for _name, _kernel in _kernels().items():
        # `Library.impl` would take seconds over so many.
        _library.m.impl(_name, "PrivateUse1", _kernel, False)
for _key in ("Conjugate", "Negative"):  # or each would copy the operand of a copy first, for ever
    _library.impl("_copy_from", torch.library.fallthrough_kernel, _key)
