"""A device called "musa" whose kernels are the CPU's, but for two faulty ones. It has no views."""

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("musa")
_HELD = {}  # each device tensor, with its values


def _place(values):
    tensor = torch._C._acc.create_empty_tensor(tuple(values.shape), values.dtype)
    _HELD[tensor._cdata] = tensor, values
    return tensor


def _values(tensor):
    return tensor if tensor.device.type == "cpu" else _HELD[tensor._cdata][1]


def _on_host(op):
    def kernel(*args, **kwargs):
        result = op(*tree_map_only(torch.Tensor, _values, args), **kwargs)
        return tree_map_only(torch.Tensor, _place, result)

    return kernel


def _copy(source, target, non_blocking=False):
    _values(target).copy_(_values(source))
    return target


def _empty(size, stride=None, *, dtype=None, **_):
    return _place(torch.empty(size, dtype=dtype))


_KERNELS = {
    "empty.memory_format": _empty,
    "empty_strided": _empty,
    "_copy_from": _copy,
    "fill_.Scalar": lambda target, value: _copy(torch.tensor(value), target),
    "mm": _on_host(torch.mm),
    "mm.dtype": _on_host(lambda left, right, dtype: torch.zeros(len(left), right.shape[1], dtype=dtype)),
    "cumsum": _on_host(lambda values, dim, **_: values.clone()),
}
_library = torch.library.Library("aten", "IMPL")
for name, function in _KERNELS.items():
    _library.impl(name, function, "PrivateUse1")
