"""The reference with the errors that correct kernels may make."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..._program import GRADIENT, Node, Program, Ref, Symbol
from ..._program.operators import Tag
from ..contract import Evaluation, Trait
from ..noise import Noise, is_power_of_two, unit
from ..precision import is_half, is_quantised
from ..vanishing import tested_for_zero, vanishes
from . import kernels, registry
from .arrays import dtype_name, flatten, is_float, tensors_in, to_numpy
from .large_products import LargeProduct
from .reference import Reference
from .stages import Stages, plus, scaled

_HALVES = (torch.float16, torch.bfloat16)


def evaluate(program: Program, noise: Noise | None = None) -> Evaluation:
    return (Reference(program) if noise is None else _Noisy(program, noise)).evaluation()


class _Noisy(Reference):
    def __init__(self, program: Program, noise: Noise) -> None:
        super().__init__(program)
        self._noise = noise
        self._tested = tested_for_zero(program, registry.tests_for_zero, registry.traits)
        inexact = sum(Trait.EXACT not in registry.traits(node) for node in program.nodes)
        self._computes, self._is_graph = inexact > 0, inexact > 1
        self._rounded: set[str] = set()  # the values that a rounding may have gone into
        for node in program.nodes if inexact else ():
            narrows = _is_cast(node) and _names_half(node.args.get("dtype"))
            if narrows or Trait.EXACT not in registry.traits(node) or self._rounded.intersection(node.reads):
                self._rounded.update(node.outputs)
        self._unrounded_operands: dict[str, str] = {}  # of the node that is being computed, with their dtypes
        self._scales_exactly = False
        self._stages: Stages | None = None  # of the node that is being computed

    def step(self, node: Node, args: dict[str, Any]) -> list[Any]:
        if node.op != GRADIENT:
            return super().step(node, args)
        held = [tensor.dtype for tensor in tensors_in([args["outputs"], args["inputs"]])]
        dtype = dtype_name(max([*held, *self._rounded_to], key=lambda kind: torch.finfo(kind).eps))
        with Stages(self._noise, node, dtype, max(self._noise.terms.values(), default=1), True):
            return super().step(node, args)

    def compute(
        self, node: Node, args: dict[str, Any], targets: Sequence[str], dtype: torch.dtype | None
    ) -> tuple[dict[str, Any], list[Any]]:
        self._scales_exactly = _scales_exactly(node, args)
        traits = Trait.EXACT if self._scales_exactly else registry.traits(node)
        held = [dtype, *(operand.dtype for operand in tensors_in(list(args.values())))]
        # Where a kernel is fused with the one before, it reads what that computed, and not what it stored.
        widens = _is_cast(node) and dtype is not None and dtype.itemsize > 2
        self._unrounded_operands = {
            key: dtype_name(args[key].dtype)
            for key, arg in node.args.items()
            if isinstance(arg, Ref) and arg.name in self._rounded and key not in targets
            if args[key].dtype in _HALVES and (widens or Trait.EXACT not in traits)
        }
        if Trait.EXACT not in traits and _narrows(args.get("self"), args.get("dtype")):
            self._unrounded_operands["self"] = dtype_name(args["dtype"])  # the call casts it first
        name = next((dtype_name(kind) for kind in held if kind and is_float(kind)), None)
        if name is None or not self._noise.stored_error(name, traits):
            return super().compute(node, args, targets, dtype)
        # A compiler may fold what follows a product into an operand, and round that again.
        folds = self._is_graph and Trait.MATRIX in traits and not self.backward
        product = self.large_product(node, args) if folds and not self._noise.loose else None
        if product and self._tested.isdisjoint(node.outputs):
            return args, [self._multiplied(node, product, name)]
        staged = folds or Trait.STAGED in traits
        self._stages = Stages(self._noise, node, name, self._noise.terms_of(node), staged, self.backward)
        self._stages.keeps_ones = self._is_graph and not self.backward
        try:
            wide_args, wide = super().compute(node, args, targets, dtype)
        finally:
            self._stages = None
        if not self._tested.isdisjoint(node.outputs):
            for noisy, plain in zip(wide, super().compute(node, args, targets, dtype)[1], strict=True):
                if isinstance(noisy, torch.Tensor) and is_float(noisy.dtype) and noisy.shape == plain.shape:
                    lost = vanishes(to_numpy(noisy), to_numpy(plain))
                    noisy.data.masked_fill_(torch.from_numpy(lost), 0)
        return wide_args, wide

    def _multiplied(self, node: Node, product: LargeProduct, dtype: str) -> torch.Tensor:
        """A large product in a graph, with the errors that `Stages` would give each of its terms.

        The weights of one column share an error. The input carries that, which saves a pass over them.
        """
        noise, traits = self._noise, registry.traits(node)
        error = noise.operand_error(dtype, traits, noise.terms_of(node), staged=True)

        def shaken(operand: torch.Tensor, key: str) -> torch.Tensor:
            unrounded = self._unrounded_operands.get(key)
            wide = operand.double()
            return scaled(noise, self._moved(wide, unit(unrounded) / 2) if unrounded else wide, error)

        given = shaken(product.input, product.keys[0])
        given = given * torch.from_numpy(noise.factors(given.shape[-1:], error))
        addend = None if product.addend is None else shaken(product.addend, product.keys[2])
        # Beside the errors of a half type, those of float32 are nothing.
        held = torch.float32 if is_half(noise.precision.of(dtype, traits)) else torch.float64
        result = replace(product, input=given, addend=addend).computed(held).double()
        return scaled(noise, result, noise.working_error(dtype))

    def kernel(self, node: Node, args: dict[str, Any]) -> Any:
        keeps_ones = registry.operator(node).keeps_whole or _is_cast(node)
        args = args | {
            key: self._moved(args[key], unit(dtype) / 2, keeps_ones)
            for key, dtype in self._unrounded_operands.items()
        }
        if self._stages is None:
            return super().kernel(node, args)
        if registry.operator(node).attention:  # a fused kernel stores the weights of the values
            args = {**args, "value": self._moved(args["value"], self._stages.stored_error)}
        scale = self._stages.error_of_factor(args)
        with self._stages:
            results = flatten(super().kernel(node, args))
        if scale is not None:
            results[0] = results[0] * scale if results[0].requires_grad else results[0].mul_(scale)
        if self.backward and registry.operator(node).attention:
            stored = results[0].detach()
            error = scaled(self._noise, stored, self._stages.stored_error) - stored
            results[0] = results[0] + error * kernels.attention_shift(**args)
        return results

    def stored(self, node: Node, wide: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if not is_float(wide.dtype) or not is_float(dtype):
            return wide
        noise, traits = self._noise, Trait.EXACT if self._scales_exactly else registry.traits(node)
        skips = self._computes and _is_cast(node) and not is_quantised(dtype_name(dtype))
        if skips:  # a fused kernel need not round here
            rounds = wide.detach().to(dtype).to(wide.dtype) != wide
            lost = noise.underflow(to_numpy(wide), dtype_name(dtype))
            wide = torch.where(rounds, plus(self._moved(wide, unit(dtype_name(dtype))), lost), wide)
        if not (error := noise.result_error(dtype_name(dtype), traits, noise.terms_of(node))):
            return wide
        keeps_ones = self._is_graph and not self.backward and registry.operator(node).keeps_whole
        return plus(self._moved(wide, error, keeps_ones), noise.underflow(to_numpy(wide), dtype_name(dtype)))

    def _moved(self, wide: torch.Tensor, error: float, keeps_ones: bool = False) -> torch.Tensor:
        """With this relative error, which leaves the gradient that flows back alone."""
        moved = scaled(self._noise, wide.detach(), error, keeps_ones)
        return wide + (moved - wide.detach()).nan_to_num(0, 0, 0) if wide.requires_grad else moved


def _scales_exactly(node: Node, args: dict[str, Any]) -> bool:
    if Tag.SCALES not in registry.operator(node).tags or args.get("rounding_mode"):
        return False
    other = args.get("other", args.get("scalar"))  # an operator on lists has the second, or `scalars`
    if other is None or isinstance(other, list):
        return False
    return is_power_of_two(to_numpy(other) if torch.is_tensor(other) else other)


def _narrows(operand: object, dtype: object) -> bool:
    if not (isinstance(operand, torch.Tensor) and isinstance(dtype, torch.dtype)):
        return False
    return (
        is_float(operand.dtype)
        and is_float(dtype)
        and torch.finfo(dtype).eps > torch.finfo(operand.dtype).eps
    )


def _is_cast(node: Node) -> bool:
    return Tag.CAST in registry.operator(node).tags


def _names_half(arg: object) -> bool:
    return isinstance(arg, Symbol) and arg.name in map(dtype_name, _HALVES)
