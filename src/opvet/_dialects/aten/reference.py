"""The reference: each node in float64 on contiguous operands, its results rounded to their own dtypes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from ..._errors import InvalidProgram, Unclaimed
from ..._program import GRADIENT, Node, Program, dtypes
from ..contract import Evaluation, Trait, Value
from ..noise import Noise
from ..vanishing import tested_for_zero, vanishes
from . import groups, kernels, preconditions, rehearsal
from .arrays import dtype_name, flatten, is_float, storage_of, tensors_in, to_numpy
from .interpreter import Interpreter
from .kernels import each_tensor
from .schema import signature, written


@dataclass(frozen=True)
class _Form:
    """A result as PyTorch would lay it out."""

    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...] | None  # None if contiguous


_FORMS: dict[str, list[_Form | None]] = {}  # by call, so that the stock kernel need not run again
_MOST_FORMS = 4096
_SUM = 2  # a loss's `reduction`
_FEW_VALUES = 3


def evaluate(program: Program, noise: Noise | None = None) -> Evaluation:
    return Reference(program, noise).evaluation()


class Reference(Interpreter):
    def __init__(self, program: Program, noise: Noise | None = None) -> None:
        super().__init__(program)
        self.noise = noise
        self.terms = 1
        self._tested = tested_for_zero(program, groups.tests_for_zero, groups.traits) if noise else set()
        self._rounded_to: set[torch.dtype] = set()
        self._unrounded: dict[str, tuple[int, torch.Tensor]] = {}  # with the version it was rounded to

    def evaluation(self) -> Evaluation:
        values = {}
        for name, tensor in self.run().items():
            version, unrounded = self._unrounded.get(name, (None, tensor))
            data = to_numpy(unrounded if version == tensor._version else tensor)
            values[name] = Value(dtypes.widen(data), dtype_name(tensor.dtype))
        names = map(dtype_name, self._rounded_to)
        narrowest = min(names, key=lambda name: dtypes.float_format(name).digits, default="float64")
        return Evaluation(values, self.terms, narrowest)

    def step(self, node: Node, args: dict[str, Any]) -> list[Any]:
        if node.op == GRADIENT:
            self.terms = max(self.terms, *(output.numel() for output in args["outputs"]))
            if self.noise and any(Trait.EXACT in groups.traits(other) for other in self.program.nodes):
                # What an exact call copies, its backward adds up. Half a step would be rounded away.
                seeds = args["grad_outputs"]
                args["grad_outputs"] = [
                    self._scale(node, kernels.widen(seed), seed.dtype, 2).to(seed.dtype) for seed in seeds
                ]
        return super().step(node, args)

    def call(self, node: Node, args: dict[str, Any]) -> list[Any]:
        declared, name = signature(node), groups.stem(node.op)
        preconditions.check_counts(args)
        if check := preconditions.check_of(name):
            check(args)
        if declared.reshapes or (declared.views and name not in groups.CASTS):
            return super().call(node, args)
        if name.removeprefix("new_").startswith("empty"):
            raise Unclaimed(f"{node.op} leaves its result uninitialised")
        targets = written(node)
        if targets:
            _refuse_overlap(node, args, targets)
        forms = _forms(node, args, targets, any(name in self.last_read for name in node.outputs))
        if forms is None:
            return super().call(node, args)
        wide_args, wide = self._compute(node, args, targets, forms)
        self.terms = max(self.terms, groups.terms(node, args, wide))
        changed = {}
        for key in targets:
            for target, result in zip(tensors_in(args[key]), tensors_in(wide_args[key]), strict=True):
                if target.shape != result.shape:
                    if target.numel():  # PyTorch has deprecated this, and it spills out of a view
                        raise InvalidProgram(f"{node.op} would resize {key}")
                    target.resize_(result.shape)
                changed[id(result)] = target.copy_(self._disturb_result(node, result, target.dtype))
        results = []
        for place, (result, form) in enumerate(zip(wide, forms, strict=True)):
            if form is None or result is None:
                results.append(result)
                continue
            output = node.outputs[place] if place < len(node.outputs) else ""
            rounded = changed.get(id(result))
            if rounded is None:
                read = output in self.last_read
                rounded = _round(self._disturb_result(node, result, form.dtype) if read else result, form)
            if is_float(form.dtype):
                self._rounded_to.add(form.dtype)
                if output in self.program.outputs and is_float(result.dtype):
                    self._unrounded[output] = rounded._version, result
            results.append(rounded)
        return self.finish(node, args, wide, results)

    def finish(self, node: Node, args: dict[str, Any], wide: list[Any], results: list[Any]) -> list[Any]:
        """A subclass's chance to see or change a node's rounded results."""
        return results

    def kernel(self, node: Node, args: dict[str, Any]) -> Any:
        """Compute a call whose arguments are wide."""
        return kernels.reference(groups.stem(node.op), signature(node), args)

    def _compute(
        self, node: Node, args: dict[str, Any], targets: Sequence[str], forms: Sequence[_Form | None]
    ) -> tuple[dict[str, Any], list[Any]]:
        """The wide arguments, after the call, and its wide results."""
        if groups.stem(node.op) in groups.DTYPE_BOUND:
            own = {key: each_tensor(torch.clone, value) for key, value in args.items()}
            return own, flatten(self.kernel(node, own))
        dtype = next((form.dtype for form in forms if form), None)
        given = dict(args)
        kernels.promote(node, given, dtype)

        def attempt(noisy: bool) -> tuple[dict[str, Any], list[Any]]:
            def prepare(tensor: torch.Tensor, copy: bool) -> torch.Tensor:
                wide = kernels.widen(tensor, copy)
                held = dtype if dtype and is_float(dtype) else tensor.dtype
                if not noisy or (groups.stem(node.op) in groups.LABELLED and tensor is given["target"]):
                    return wide
                if tensor is given.get("grid"):  # measured from the corner at −1, in three rounded steps
                    return self._scale(node, wide + 1, held, 3) - 1
                gain = groups.backward_error(node, args, held)
                if groups.INTERPOLATES.match(groups.stem(node.op)) and not self.backward:
                    # A rounded coordinate gives a neighbour a little weight, however small the value itself.
                    near = _largest_nearby(wide)
                    return wide + (self._scale(node, near, held, gain) - near)
                return self._scale(node, wide, held, gain)

            wide_args = {
                key: each_tensor(lambda tensor: prepare(tensor, key in targets), value)  # noqa: B023
                for key, value in given.items()
            }
            kernels.widen_dtypes(signature(node), wide_args, dtype)
            if noisy and dtype and groups.stem(node.op) in groups.ATTENTION:
                wide_args["key"] = self._error_of_scores(wide_args["key"], dtype)
            results = flatten(self.kernel(node, wide_args))
            shape = groups.statistics_of(node, args) if noisy else None
            if shape and shape[0] * shape[2] <= _FEW_VALUES:
                results[0] = results[0] + self._error_of_mean(node, wide_args, shape, args["input"].dtype)
            if noisy and dtype and groups.stem(node.op) in groups.OFFSET_COSINES:
                results[0] = results[0] + self._error_of_cosines(node, args, results[0], dtype)
            if noisy and dtype and args.get("ord") == -2 and args["self"].dim() > 1:
                # The least singular value is only as sure as the largest, however many entries are 0.
                largest = wide_args["self"].detach().abs().amax().expand_as(results[0])
                results[0] = results[0] + (self._scale(node, largest, dtype) - largest)
            if noisy and self.backward and dtype and groups.stem(node.op) in groups.ATTENTION:
                stored = results[0].detach()
                error = self._scale(node, stored, dtype) - stored
                results[0] = results[0] + error * kernels.attention_shift(**wide_args)
            return wide_args, results

        if self.noise is None:
            return attempt(False)
        try:
            wide_args, wide = attempt(True)
        except RuntimeError:  # the noise left the operator's domain: a probability above 1
            return attempt(False)
        tested = not self._tested.isdisjoint(node.outputs)
        if tested or any(map(_has_nan, wide)):
            for noisy, plain in zip(wide, attempt(False)[1], strict=True):
                if isinstance(noisy, torch.Tensor) and is_float(noisy.dtype) and noisy.shape == plain.shape:
                    values, unmoved = noisy.detach(), plain.detach()
                    values.data.copy_(torch.where(values.isnan(), unmoved, values))
                    if tested:
                        lost = vanishes(to_numpy(values), to_numpy(unmoved))
                        values.data.masked_fill_(torch.from_numpy(lost), 0)
        return wide_args, wide

    def _error_of_mean(
        self, node: Node, args: dict[str, Any], shape: tuple[int, int, int], dtype: torch.dtype
    ) -> torch.Tensor:
        """Kernels round a mean on its own. Noise on few values moves their mean along, and hides that."""
        x, weight = args["input"].reshape(shape), args.get("weight")
        if shape[0] * shape[2] == 1:  # that mean is exact, but x·f − mean·f is not
            dtype = torch.promote_types(dtype, torch.float32)
        variance = x.detach().var((0, 2), correction=0, keepdim=True) + args.get("eps", 1e-5)
        error = (self._scale(node, x, dtype) - x) * torch.where(variance > 0, variance.rsqrt(), 0)
        error = error.reshape(args["input"].shape)
        return error if weight is None or not weight.numel() else error * weight.abs().max()

    def _error_of_cosines(
        self, node: Node, args: dict[str, Any], result: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        """Noise on the operands hardly moves a cosine near 1, but its own few roundings do."""
        summed = args["target"].numel() if args.get("reduction") == _SUM else 1
        return (self._scale(node, torch.ones_like(result), dtype, 2) - 1) * summed**0.5

    def _error_of_scores(self, key: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A score is rounded as a whole, in the accumulator's type. Noise on its terms averages out."""
        assert self.noise
        accumulator = dtype_name(torch.promote_types(dtype, torch.float32))
        factors = self.noise.factors((*key.shape[:-1], 1), accumulator, Trait.NONE)
        return key * torch.from_numpy(np.asarray(factors))

    def _scale(self, node: Node, wide: torch.Tensor, dtype: torch.dtype, gain: float = 1) -> torch.Tensor:
        if self.noise is None or not is_float(wide.dtype) or not is_float(dtype):
            return wide
        factors = self.noise.factors(tuple(wide.shape), dtype_name(dtype), groups.traits(node))
        if factors is None:
            return wide
        scaled = wide * torch.from_numpy(np.asarray(factors if gain == 1 else 1 + (factors - 1) * gain))
        if groups.stem(node.op) in groups.KEEP_WHOLE and len(self.program.nodes) > 1 and not self.backward:
            # An error in 1 − mask would be multiplied by the −10³⁸ that hides a token.
            return torch.where(wide == 1, wide, scaled)
        return scaled

    def _disturb_result(self, node: Node, wide: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if self.noise is None or not is_float(wide.dtype):
            return wide
        offsets = self.noise.offsets(tuple(wide.shape), groups.traits(node))
        scaled = self._scale(node, wide, dtype)  # this also disturbs the gradient that flows back
        return scaled if offsets is None else scaled + torch.from_numpy(np.asarray(offsets))


def _largest_nearby(image: torch.Tensor) -> torch.Tensor:
    sizes = image.abs().nan_to_num(0, 0)
    if not 3 <= image.dim() <= 5 or not image.numel() or not image.is_floating_point():
        return sizes
    pooled: torch.Tensor = getattr(torch, f"max_pool{image.dim() - 2}d")(sizes, 3, 1, 1)
    return pooled


def _has_nan(result: Any) -> bool:
    return isinstance(result, torch.Tensor) and is_float(result.dtype) and bool(result.sum().isnan())


def _round(wide: torch.Tensor, form: _Form) -> torch.Tensor:
    if form.strides is None or wide.shape != form.shape:
        return wide.to(form.dtype, copy=True, memory_format=torch.contiguous_format)
    return torch.empty_strided(form.shape, form.strides, dtype=form.dtype).copy_(wide)


def _forms(node: Node, args: dict[str, Any], targets: Sequence[str], read: bool) -> list[_Form | None] | None:
    """Ask the stock kernel whether a call is valid, and what it gives. None if it gives views.

    The results' strides are right only if they are `read` by a later node.
    """
    declared, name = signature(node), groups.stem(node.op)
    described = [
        each_tensor(lambda t: (t.dtype, tuple(t.shape), t.stride()), value) for value in args.values()
    ]
    key = repr((node.op, node.variant, tuple(args), described, read))
    if key in _FORMS:
        return _FORMS[key]
    scratch = {
        key: each_tensor(torch.Tensor.detach, value) if torch.is_grad_enabled() else value
        for key, value in args.items()
    }
    # A stock kernel that ignores strides may corrupt this process, so it gets them only where they matter.
    tidy = partial(torch.clone, memory_format=torch.contiguous_format)
    if not (read or name in groups.CASTS):
        scratch = {key: each_tensor(torch.Tensor.contiguous, value) for key, value in scratch.items()}
    scratch |= {key: each_tensor(tidy, scratch[key]) for key in targets}
    if rehearsal.is_trusting(name):
        elements = sum(operand.numel() for operand in tensors_in(list(scratch.values())))
        rehearsal.rehearse(node.op, elements, partial(kernels.native, name, declared, scratch))
    state = torch.get_rng_state() if declared.seeded else None
    try:
        results = flatten(kernels.native(name, declared, scratch))
    except RuntimeError as error:
        if "not implemented for" not in str(error):
            raise
        # The CPU lacks this dtype, which a device may have.
        on_meta = {key: each_tensor(lambda t: t.to("meta"), value) for key, value in scratch.items()}
        results = flatten(kernels.native(name, declared, on_meta))
    if state is not None and not torch.equal(state, torch.get_rng_state()):
        torch.set_rng_state(state)
        raise Unclaimed(f"{node.op} gives random results")
    tensors = [result for result in results if isinstance(result, torch.Tensor)]
    if any(result.layout != torch.strided for result in tensors):
        raise Unclaimed(f"{node.op} gives a kind of tensor that is not compared")
    if not targets:
        operands = {storage_of(operand) for operand in tensors_in(list(scratch.values()))}
        if tensors and all(storage_of(result) in operands for result in tensors):
            return None
    forms = [_form(result) if isinstance(result, torch.Tensor) else None for result in results]
    if len(_FORMS) >= _MOST_FORMS:
        _FORMS.clear()
    _FORMS[key] = forms
    return forms


def _form(result: torch.Tensor) -> _Form:
    strides = None if result.is_contiguous() or 0 in result.stride() else result.stride()
    return _Form(result.dtype, result.shape, strides)


def _refuse_overlap(node: Node, args: dict[str, Any], targets: Sequence[str]) -> None:
    """PyTorch leaves a call open that writes to memory that it also reads through another view."""
    operands = list(tensors_in(list(args.values())))
    elementwise = signature(node).pointwise or "_foreach_" in node.op or Trait.EXACT in groups.traits(node)
    for target in tensors_in([args[key] for key in targets]):
        sharers = [other for other in operands if storage_of(other) == storage_of(target)]
        sharers.pop(next(place for place, other in enumerate(sharers) if other is target))
        for other in sharers:
            if not (elementwise and other.is_set_to(target)) and np.shares_memory(
                to_numpy(other), to_numpy(target)
            ):
                raise Unclaimed(f"{node.op} writes to memory that it also reads, which PyTorch leaves open")
