"""Rounding errors in each kernel behind a call, so that a composite errs as its decomposition does."""

from __future__ import annotations

import cmath
import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch

from ..._errors import InvalidProgram
from ..._program import GRADIENT, Node, dtypes
from ..contract import Trait
from ..noise import SATURATED, Noise
from ..precision import is_half
from . import registry
from .arrays import flatten, is_float, tensors_in, to_numpy, torch_dtype
from .kernels import each_tensor
from .mode import Mode
from .schema import lookup

_FEW_VALUES = 8
_STATISTICS = ("running_mean", "running_var")
_INCOMING = ("grad_output", "grad", "grad_in")  # a backward kernel is linear in this operand alone


def scaled(noise: Noise, values: torch.Tensor, error: float, keeps_ones: bool = False) -> torch.Tensor:
    """With this relative error. One in 1 − mask would be multiplied by the −10³⁸ that hides a token."""
    moved = values * torch.from_numpy(noise.factors(tuple(values.shape), error))
    return torch.where(values == 1, values, moved) if keeps_ones else moved


def plus(values: torch.Tensor, change: np.ndarray | None) -> torch.Tensor:
    return values if change is None else values + torch.from_numpy(np.asarray(change))


class Stages(Mode):
    """Under it, the float64 kernels of one node err as they might in `dtype`.

    If the node is `staged`, each of them stores its result. So it does if it `saves` that for backward.
    """

    keeps_ones = False

    def __init__(
        self, noise: Noise, node: Node, dtype: str, terms: int, staged: bool, saves: bool = False
    ) -> None:
        super().__init__()
        self._noise, self._node, self._dtype, self._terms = noise, node, dtype, terms
        self._staged, self._saves = staged, saves
        self._backward = node.op == GRADIENT
        self._exact = Trait.EXACT in registry.traits(node)
        self._traits = registry.traits(node) & Trait.MATRIX
        self.stored_error = noise.stored_error(dtype, Trait.NONE)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        named = {**dict(zip(_names(func), args, strict=False)), **kwargs}
        call = Node(f"{func.namespace}.{func._opname}", named, (), _variant(func))
        try:
            traits = registry.traits(call)
        except InvalidProgram:
            return func(*args, **kwargs)
        if call.op == "aten.fill_" and self._staged and isinstance(args[1], float):
            return func(args[0], self._number(args[1]))
        selects = isinstance(order := named.get("ord", named.get("p")), float) and math.isinf(order)
        if selects and "grad" in named:  # the selection must stay as it is, but the gradients are added up
            return func(self._operand(call, "grad", traits, self._terms), *args[1:], **kwargs)
        if func.is_view or selects or (Trait.EXACT in traits and not self._exact) or _is_bookkeeping(func):
            return func(*args, **kwargs)
        if (key := _decomposed_by(func)) and not _has_numbers_for_tensors(func, args):
            with self:
                return func._op_dk(key, *args, **kwargs)
        return self._kernel(func, call, traits, len(args))

    def error_of_factor(self, args: Mapping[str, Any]) -> torch.Tensor | None:
        """What to scale the node's result by, because a factor that it stores is subnormal."""
        factor = registry.operator(self._node).stored_factor
        if factor is None or not self._noise.loose or not is_half(self._dtype):
            return None
        return torch.from_numpy(self._noise.subnormal(to_numpy(factor(args)), self._dtype))

    def _kernel(self, func: Any, call: Node, traits: Trait, positional: int) -> Any:
        def run(named: Mapping[str, Any]) -> Any:
            values = list(named.values())
            return func(*values[:positional], **dict(list(named.items())[positional:]))

        def copied(named: Mapping[str, Any]) -> dict[str, Any]:
            return {
                key: each_tensor(torch.clone, arg) if key in writes else arg for key, arg in named.items()
            }

        def plainly() -> list[Any]:
            return flatten(run(copied(before)))

        writes = {*lookup(call.op, call.variant).writes, *_STATISTICS}
        terms = 1 if Trait.POINTWISE in traits and call.op != self._node.op else self._terms
        before = copied(call.args)
        shaken = {key: self._operand(call, key, traits, terms) for key in call.args}
        for key in writes & shaken.keys():
            for target, values in zip(tensors_in(call.args[key]), tensors_in(shaken[key]), strict=True):
                target.copy_(values)
            shaken[key] = call.args[key]
        try:
            returned = run(shaken)
        except RuntimeError:  # the noise left the operator's domain: a probability above 1
            return run(call.args)
        results = flatten(returned) if returned is not None else []
        results = results or list(tensors_in([call.args[key] for key in call.args if key in writes]))
        plain = plainly() if returned is not None and any(map(_has_nan, results)) else None
        for place, result in enumerate(results):
            if isinstance(result, torch.Tensor) and is_float(result.dtype) and result.numel():
                moved = torch.where(result.isnan(), plain[place], result) if plain else result
                if not place and Trait.SCATTERED in traits and self._noise.precision.adds_in_place:
                    moved = plus(moved, self._in_place(moved, before, lambda named: flatten(run(named))[0]))
                moved = self._result(call, traits, terms, moved, place)
                if moved is not result and 0 not in result.stride():
                    result.data.copy_(moved)
        return returned

    def _number(self, number: Any) -> Any:
        """It may be rounded to the dtype, and then all elements share that error."""
        if (
            not math.isfinite(number)
            or dtypes.convert(np.asarray(float(number)), self._dtype).item() == number
        ):
            return number
        return number * self._noise.factors((), self.stored_error).item()

    def _operand(self, call: Node, key: str, traits: Trait, terms: int) -> Any:
        if not isinstance(arg := call.args[key], float) and next(tensors_in(arg), None) is None:
            return arg
        noise, dtype, name = self._noise, self._dtype, registry.stem(call.op)
        if key in registry.entry(name).counts:
            return arg
        is_number = isinstance(arg, float) or (
            torch.is_tensor(arg) and not arg.dim() and arg.is_floating_point()
        )
        may_round = is_number and traits & (Trait.POINTWISE | Trait.SUMS) and Trait.EXACT not in traits
        if may_round and (number := self._number(arg)) is not arg:
            return number
        # An addend may be added to a product that has been stored.
        addend = Trait.MATRIX in traits and key == ("self" if name.startswith(("add", "badd")) else "bias")
        staged = addend or (self._staged and bool(traits & (Trait.STAGED | Trait.MATRIX)))
        staged |= self._backward and Trait.SUMS in traits and Trait.MATRIX not in traits
        # A term is rounded before it is added in place, and a scan is all partial sums.
        staged |= Trait.SCATTERED in traits and self._backward and noise.precision.adds_in_place
        scans = name == "cumsum" and noise.precision.rounds_partial_sums
        error = (2 if scans else 1) * noise.operand_error(
            dtype, traits | self._traits, terms, staged or scans
        )
        source = next(tensors_in(list(call.args.values())), None)
        if source is not None and registry.entry(name).factorises:
            error = max(
                error, noise.working_error(dtype) * max(2, *source.shape[-2:], 0)
            )  # it grows with the order
        if betas := [call.args[beta] for beta in ("beta1", "beta2") if beta in call.args]:
            error = max(error, noise.working_error(dtype) / max(1 - max(betas), 2**-16))  # in 1 − β

        def shake(values: torch.Tensor) -> torch.Tensor:
            if not is_float(values.dtype) or not error or not values.numel() or key == "out":
                return values
            if name.endswith("softmax") and key == "self" and values.dim():  # it first subtracts the largest
                values = scaled(noise, values, noise.stored_error(dtype, Trait.EXACT))
                values = values - values.amax(call.args["dim"], keepdim=True).nan_to_num(0, 0, 0)
            if key == "grid":  # measured from the corner at −1, in three rounded steps
                return scaled(noise, values + 1, 3 * self.stored_error) - 1
            moved = scaled(noise, values, error, self.keeps_ones and registry.entry(name).keeps_whole)
            if registry.entry(name).interpolates:
                # A source coordinate is a float32 as large as the extent. Its rounding gives a
                # neighbour a little weight, however small the value itself.
                near, extent = _largest_nearby(values), max(values.shape[2:], default=1)
                extent = max([extent, *call.args.get("input_size", ())[2:]])
                # The polynomial of a cubic weight cancels.
                weights = error * (4 if "cubic" in name or call.args.get("interpolation_mode") == 2 else 1)
                return moved + (scaled(noise, near, weights + noise.working_error(dtype) * extent / 2) - near)
            if registry.entry(name).by_norm and values.dim() > 1:
                return plus(moved, noise.by_norm(to_numpy(values), 2, noise.working_error(dtype)))
            if key != "weight" and values.dim() > (axes := _transformed_axes(call, traits)) > 0:
                return plus(
                    moved, noise.by_norm(to_numpy(values), axes, noise.transform_error(dtype, traits))
                )
            return moved

        return each_tensor(shake, arg)

    def _result(
        self, call: Node, traits: Trait, terms: int, values: torch.Tensor, place: int
    ) -> torch.Tensor:
        noise, dtype, name = self._noise, self._dtype, registry.stem(call.op)
        operands = list(tensors_in(list(call.args.values())))
        if values.dim() > (axes := _transformed_axes(call, traits)) > 0:
            values = plus(values, noise.by_norm(to_numpy(values), axes, noise.transform_error(dtype, traits)))
        elif operands and registry.entry(name).factorises and not registry.entry(name).by_element:
            axes, order = values.dim() - max(operands[0].dim() - 2, 0), max(2, *operands[0].shape[-2:], 0)
            values = plus(
                values, noise.by_norm(to_numpy(values), min(axes, 2), noise.working_error(dtype) * order / 2)
            )
        elif not operands or ("out" in call.args and len(operands) == 1):  # a range is as sure as its ends
            values = plus(values, noise.by_norm(to_numpy(values), 1, self.stored_error))
        elif not place and (shape := registry.statistics_of(call, call.args)):
            values = values + self._error_of_mean(call.args, shape)
        elif not place and (cancels := registry.entry(name).cancels):
            sizes = cancels(call.args).nan_to_num(0, 0, 0).reshape(values.shape)
            values = values + (scaled(noise, sizes, noise.working_error(dtype)) - sizes)
        elif registry.entry(name).interpolates and "input_size" in call.args:
            # A rounded coordinate also gives a neighbour a little of the gradient.
            near, extent = _largest_nearby(values), max(values.shape[2:])
            values = values + (scaled(noise, near, noise.working_error(dtype) * extent / 2) - near)
        elif name == "cumsum" and noise.precision.rounds_partial_sums and is_half(dtype) and values.dim():
            # The rounding of a partial sum stays in all the later ones, so it does not average out.
            row = values.narrow(call.args["dim"], 0, 1)
            values = values * scaled(noise, torch.ones_like(row), self.stored_error)
        if values.is_complex():  # each part is only as sure as the whole
            values = plus(values, 1j * noise.by_norm(to_numpy(values), 0, noise.working_error(dtype)))
        if noise.loose and Trait.POINTWISE not in traits:
            arrays = [to_numpy(operand) for operand in operands if is_float(operand.dtype)]
            values = values * noise.chained(arrays, dtype, terms)
        if (offsets := noise.offsets(to_numpy(values), traits)) is not None:
            values = values + torch.from_numpy(np.asarray(offsets)) * _gain_of_offset(call)
        inner = call.op != self._node.op and Trait.EXACT not in traits
        if not (inner or self._saves):
            return values
        stores = self._saves or self._backward or Trait.STAGED in registry.traits(self._node) or noise.loose
        error = noise.result_error(dtype, traits, terms) if stores else noise.working_error(dtype)
        if self._saves and noise.seed % 2 and registry.operator(self._node).saves_logarithm:
            # Rows that are alike round alike, so every other run gives all of them one error.
            values, error = values * noise.factors((), error).item(), noise.working_error(dtype)
        elif self._saves and Trait.APPROXIMATED | Trait.NORMALISES in traits:
            # It holds the logarithm of a stored sum near 1, whose error is absolute.
            values = plus(values, noise.factors(tuple(values.shape), self.stored_error) - 1)
        elif self._backward and noise.seed % 2 and name == "sub" and _is_one(call.args["other"]):
            error = 0.0  # only its true rounding shows whether a power's exponent − 1 becomes a whole number
        elif self._backward and operands and not any(step for each in operands for step in each.stride()):
            # A gradient that is one number, as that of a mean, rounds alike in every place.
            values, error = values * noise.factors((), error).item(), 0.0
        # A result after the first may be a flag for backward.
        values = scaled(
            noise, values, error, place > 0 or (self.keeps_ones and registry.entry(name).keeps_whole)
        )
        if not (self._backward or self._saves) or values.is_complex() or dtype.startswith("complex"):
            return values
        # Autograd's formulas run in the dtype, on every device, and overflow and vanish in it.
        rounded = values.to(torch_dtype(dtype)).to(values.dtype)
        # A fused backward does not overflow, so every other run shows how far off that one may be.
        overflows = self._backward and noise.seed % 2 == 0
        return rounded if overflows else torch.where(rounded.isinf(), values, rounded)

    def _in_place(self, sums: torch.Tensor, named: Mapping[str, Any], run: Any) -> np.ndarray:
        linear = [key for key in _INCOMING if key in named] or list(named)

        def add_up(power: int, plain: bool) -> np.ndarray:
            def raised(values: torch.Tensor) -> torch.Tensor:
                return values.abs().to(values.dtype) ** power if is_float(values.dtype) else values

            changed = {key: each_tensor(raised, arg) if key in linear else arg for key, arg in named.items()}
            if plain and changed.get("reduce") in ("mean", "prod"):
                if "source" in changed:  # index_reduce has no sum
                    return np.asarray(1.0 + int(named["index"].reshape(-1).bincount(minlength=1).max()))
                changed["reduce"] = "sum"
            return to_numpy(run(changed))

        return self._noise.in_place(to_numpy(sums), add_up, self._dtype)

    def _error_of_mean(self, args: Mapping[str, Any], shape: tuple[int, int, int]) -> torch.Tensor | float:
        """Kernels round a mean on its own. Noise on few values moves their mean along, and hides that."""
        count = shape[0] * shape[2]
        if count > _FEW_VALUES:
            return 0.0
        x, weight = args["input"].reshape(shape), args.get("weight")
        # The mean of one value is exact, but x·f − mean·f is not.
        error = self.stored_error if count > 1 else self._noise.working_error(self._dtype)
        variance = x.var((0, 2), correction=0, keepdim=True) + args.get("eps", 1e-5)
        change = (scaled(self._noise, x, error) - x) * torch.where(variance > 0, variance.rsqrt(), 0)
        change = change.reshape(args["input"].shape)
        if weight is not None and weight.numel():
            by_channel = "normalized_shape" not in args
            change = change * (weight.reshape(-1, *[1] * (change.dim() - 2)) if by_channel else weight)
        return change.nan_to_num(0, 0, 0)


@cache
def _names(func: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in func._schema.arguments)


def _variant(func: Any) -> str:
    return "" if func._overloadname == "default" else str(func._overloadname)


@cache
def _is_bookkeeping(func: Any) -> bool:
    name = registry.stem(f"aten.{func._opname}")
    return "empty" in name or name in ("_local_scalar_dense", "resize", "equal", "_linalg_check_errors")


@cache
def _decomposed_by(func: Any) -> Any:
    """The key of a kernel that all devices share, and that only calls others. None if it has its own."""
    has, name = torch._C._dispatch_has_kernel_for_dispatch_key, registry.stem(f"aten.{func._opname}")
    own = Trait.STAGED not in registry.traits(
        Node(f"{func.namespace}.{func._opname}", {}, (), _variant(func))
    )
    if has(func.name(), "CPU") or (own and "_foreach_" not in func._opname) or "norm" in name:
        return None
    shared = torch._C.DispatchKey.CompositeExplicitAutograd
    takes_tensors = any("Tensor" in str(arg.type) and not arg.is_out for arg in func._schema.arguments)
    return shared if has(func.name(), shared.name) and takes_tensors else None


def _has_numbers_for_tensors(func: Any, args: Any) -> bool:
    """A Python number reaches a kernel as a tensor only by way of the dispatcher."""
    pairs = zip(func._schema.arguments, args, strict=False)
    return any(
        str(declared.type) == "Tensor" and not isinstance(arg, torch.Tensor) for declared, arg in pairs
    )


def _gain_of_offset(call: Node) -> torch.Tensor | float:
    """An activation's slope has the absolute error, which grows with the operand. The gradient scales it."""
    incoming, operand = call.args.get("grad_output"), call.args.get("self")
    if incoming is None:
        return 1.0
    gain = incoming.abs() * (1 if operand is None else operand.abs().clamp(1, SATURATED))
    return torch.as_tensor(gain).nan_to_num(0, 0)


def _transformed_axes(call: Node, traits: Trait) -> int:
    """Over how many axes a convolution may spread its errors."""
    return len(call.args["weight"].shape[2:]) if Trait.TRANSFORMED in traits else 0


def _largest_nearby(image: torch.Tensor) -> torch.Tensor:
    sizes = image.abs().nan_to_num(0, 0)
    if not 3 <= image.dim() <= 5 or not image.is_floating_point():
        return sizes
    pooled: torch.Tensor = getattr(torch, f"max_pool{image.dim() - 2}d")(sizes, 3, 1, 1)
    return pooled


def _is_one(arg: Any) -> bool:
    return isinstance(arg, (int, float)) and arg == 1


def _has_nan(result: Any) -> bool:
    return isinstance(result, torch.Tensor) and is_float(result.dtype) and cmath.isnan(result.sum().item())
