"""Remedies that give the same operator other tensors: contiguous ones, wider ones, or those on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from .._operator import NUMBERS, Args, OperatorHandle, map_tensors, tensors_in
from ._ranks import ranked

HALVES = (torch.float16, torch.bfloat16)
_NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32)
_PROMOTED = ("self", "other", "tensor1", "tensor2", "exponent", "min", "max", "tensors")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# Their results depend on the type's own spacing, range or bits, or they are casts themselves.
_BOUND_TO_DTYPE = frozenset(
    {"nextafter", "nan_to_num", "frexp", "_to_copy", "copy", "rms_norm", "_fused_rms_norm", "linalg_pinv"}
    | {"bitwise_left_shift", "bitwise_right_shift", "__lshift__", "__rshift__"}
    | {"complex", "polar", "_fft_r2c", "histc", "_embedding_bag", "_embedding_bag_forward_only"}
)
_DTYPE_ARGUMENTS = ("dtype", "input_dtype")


def _on_changed(
    op: OperatorHandle, args: Args, change: Callable[[torch.Tensor], torch.Tensor], **others: Any
) -> Any:
    """The call on changed tensors. What it writes to them is copied back."""
    changed = {**map_tensors(change, args), **others}
    result = op(**changed)
    originals = {}
    for name in op.written(args):
        for target, value in zip(tensors_in(args[name]), tensors_in(changed[name])):
            if value is not target:
                originals[id(value)] = target.resize_(value.shape) if target.shape != value.shape else target
                target.copy_(value)
    return map_tensors(lambda tensor: originals.get(id(tensor), tensor), result)


def _is_packed(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.storage_offset()


@ranked(2)
def contiguous(op: OperatorHandle, **args: Any) -> Any:
    """Make the operands contiguous"""
    if all(map(_is_packed, tensors_in(args))) or "as_strided" in op.name:
        return NotImplemented
    row_major = torch.contiguous_format
    return _on_changed(
        op, args, lambda item: item if _is_packed(item) else item.clone(memory_format=row_major)
    )


@ranked(3)
def copy_operands(op: OperatorHandle, **args: Any) -> Any:
    """Hand it copies of the operands"""
    if not tensors_in(args) or "as_strided" in op.name:
        return NotImplemented
    return _on_changed(op, args, lambda item: item.clone(memory_format=torch.contiguous_format))


@ranked(1)
def promote(op: OperatorHandle, **args: Any) -> Any:
    """Promote the operands to one dtype first"""
    if op.name == "copy" and args["src"].dtype != args["self"].dtype:
        return op(**{**args, "src": _cast(args["src"], args["self"].dtype)})
    operands = {name: args[name] for name in _PROMOTED if name in args}
    tensors = tensors_in(operands)
    if not tensors or not (op.pointwise or op.name == "cat") or op.name == "ldexp":
        return NotImplemented
    numbers = [value for value in operands.values() if type(value) in NUMBERS]
    common = _common_dtype(tensors, numbers)
    # Kernels read a lone number at full precision, which a cast to a half type would lose.
    lone = any(not item.ndim and item.dtype != common for item in tensors)
    if all(item.dtype == common for item in tensors) or (lone and common in HALVES):
        return NotImplemented
    if op.name in ("sub", "rsub") and any(item.dtype == torch.bool for item in tensors):
        return NotImplemented  # invalid, and must stay so
    return op(**{**args, **map_tensors(lambda item: item.to(common), operands)})


def _common_dtype(tensors: list[torch.Tensor], numbers: list[Any]) -> torch.dtype:
    def stand_in(left: torch.Tensor, right: Any) -> torch.Tensor:
        shape = (1,) if left.ndim or getattr(right, "ndim", 0) else ()
        return torch.empty(shape, dtype=torch.result_type(left, right), device="meta")

    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return reduce(stand_in, [*sorted(tensors, key=lambda item: not item.ndim), *numbers]).dtype


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    step = _step_between(tensor.dtype, dtype)
    return tensor.to(step or dtype).to(dtype)


def _step_between(source: torch.dtype, target: torch.dtype) -> torch.dtype | None:
    """A third type by way of which a cast gives the same values."""
    if source.is_complex or target.is_complex or source == target:
        return None
    if not source.is_floating_point:
        steps = [torch.int64, *([torch.int32] if source.itemsize <= 2 else [])]
        steps += [torch.float64] if target.is_floating_point else []
    elif target.is_floating_point or target == torch.bool:
        steps = [torch.float32] if source.itemsize <= 2 else [torch.float64]
    else:
        steps = [torch.int64, torch.float32 if source.itemsize <= 2 else torch.float64]
    unsigned = "uint64" in f"{source} {target}"  # which int64 cannot hold
    return next((step for step in steps if step not in (source, target) and not unsigned), None)


@ranked(1)
def cast_in_steps(op: OperatorHandle, **args: Any) -> Any:
    """Cast by way of int64, or of a wider float"""
    step = op.name == "_to_copy" and args["dtype"] and _step_between(args["self"].dtype, args["dtype"])
    return op(**{**args, "self": args["self"].to(step)}) if step else NotImplemented


@ranked(5)
def widen(op: OperatorHandle, **args: Any) -> Any:
    """Compute in float32, or in int64"""
    dtypes = {tensor.dtype for tensor in tensors_in(args)}
    if any(dtype.is_floating_point for dtype in dtypes):
        return _in_wider_float(op, args, torch.float32)
    if len(dtypes) != 1 or not dtypes <= set(_NARROW_INTEGERS) or op.name in _BOUND_TO_DTYPE or op.targets:
        return NotImplemented
    limits = torch.iinfo(*dtypes)
    if op.pointwise and any(
        type(item) is int and not limits.min <= item <= limits.max for item in args.values()
    ):
        return NotImplemented  # such a number wraps round first
    try:
        narrow = iter(tensors_in(op.on_meta(args)))
    except RuntimeError:  # the results' shapes depend on the values
        return NotImplemented
    return map_tensors(lambda item: item.to(next(narrow).dtype), op(**map_tensors(torch.Tensor.long, args)))


@ranked(16)
def widen_to_float64(op: OperatorHandle, **args: Any) -> Any:
    """Compute in float64"""
    return _in_wider_float(op, args, torch.float64)


def _in_wider_float(op: OperatorHandle, args: Args, wide: torch.dtype) -> Any:
    floats = [tensor for tensor in tensors_in(args) if tensor.is_floating_point()]
    if not floats or op.name in _BOUND_TO_DTYPE or any(item.is_complex() for item in tensors_in(args)):
        return NotImplemented
    narrow = _common_dtype(floats, []) if op.pointwise else floats[0].dtype
    mixed = len({tensor.dtype for tensor in floats}) > 1
    if narrow.itemsize >= wide.itemsize or (mixed and not (op.pointwise or "norm" in op.name)):
        return NotImplemented

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(wide) if tensor.is_floating_point() else tensor

    if "out_dtype" in args and "mm" in op.name:
        plain = {name: value for name, value in map_tensors(widened, args).items() if name != "out_dtype"}
        return op.sibling("default")(**plain).to(args["out_dtype"])
    asked = [args[name] for name in _DTYPE_ARGUMENTS if args.get(name) is not None]
    if any(dtype != narrow for dtype in asked) or args.get("half_to_float"):
        return NotImplemented
    others: Args = {name: wide for name in _DTYPE_ARGUMENTS if args.get(name) is not None}
    if op.name in COMPARISONS:  # a number is rounded to the tensor's type before it is compared
        other = args["other"]
        is_tensor = isinstance(other, torch.Tensor)
        others["other"] = other.to(narrow).to(wide) if is_tensor else _rounded(other, narrow)
        others["self"] = args["self"].to(narrow).to(wide)
    result = _on_changed(op, args, widened, **others)
    dtypes = iter(_float_results(op, floats, narrow, len(tensors_in(result))))
    return map_tensors(lambda item: _narrowed(item, next(dtypes), wide), result)


def _float_results(
    op: OperatorHandle, floats: list[torch.Tensor], narrow: torch.dtype, count: int
) -> list[Any]:
    """The dtypes of a call's results. Statistics that it saves for backward are mostly in float32."""
    single = torch.promote_types(narrow, torch.float32)
    in_single = floats[0].device.type != "cpu" or floats[-1].dtype != narrow
    saves = "backward" not in op.name and ("attention" in op.name or ("_norm" in op.name and in_single))
    return [narrow] + [single if saves else narrow] * (count - 1)


def _narrowed(tensor: torch.Tensor, narrow: torch.dtype, wide: torch.dtype) -> torch.Tensor:
    return tensor.to(narrow) if tensor.dtype == wide else tensor


def _rounded(number: Any, dtype: torch.dtype) -> float:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return float(torch.tensor(float(number), dtype=torch.float64, device="cpu").to(dtype))


@ranked(1)
def wrap_indices(op: OperatorHandle, **args: Any) -> Any:
    """Count negative indices from the front"""
    if op.name == "take":
        return op(**{**args, "index": _from_the_front(args["index"], args["self"].numel())})
    indices = args.get("indices")
    if op.name not in ("index", "index_put", "_index_put_impl") or not indices:
        return NotImplemented
    if any(index.dtype not in (torch.int32, torch.int64) for index in tensors_in(indices)):
        return NotImplemented
    extents = args["self"].shape
    wrapped = [
        index if index is None else _from_the_front(index, extents[at]) for at, index in enumerate(indices)
    ]
    return op(**{**args, "indices": wrapped})


def _from_the_front(index: torch.Tensor, extent: int) -> torch.Tensor:
    return torch.where((index < 0) & (index >= -extent), index + extent, index)


def on_cpu(op: OperatorHandle, **args: Any) -> Any:
    """Run it on the CPU"""
    tensors = tensors_in(args)
    devices = {tensor.device for tensor in tensors if tensor.device.type != "cpu"}
    strays = [
        item for item in tensors if item.device.type == "cpu" and item.ndim and item.is_floating_point()
    ]
    if len(devices) != 1 or strays or (op.random and args.get("dropout_p", 1)):
        return NotImplemented
    device = args.get("device") or devices.pop()
    others = {"device": torch.device("cpu")} if args.get("device") else {}
    return map_tensors(lambda item: item.to(device), _on_changed(op, args, torch.Tensor.cpu, **others))
