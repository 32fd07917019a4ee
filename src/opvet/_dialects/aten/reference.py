"""The reference: each node in float64 on contiguous operands, its results rounded to their own dtypes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse
from typing import Any

import numpy as np
import torch

from ..._errors import InvalidProgram, NoReference
from ..._program import GRADIENT, Node, Program, dtypes
from ..._program.operators import Tag
from ..contract import Evaluation, Trait, Value
from ..precision import is_quantised
from . import fork_probe, kernels, preconditions, registry
from .arrays import dtype_name, flatten, is_float, storage_of, tensors_in, to_numpy
from .interpreter import Interpreter
from .kernels import each_tensor
from .large_products import LargeProduct
from .schema import signature, written


@dataclass(frozen=True)
class _ResultForm:
    """A result as PyTorch would lay it out."""

    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...] | None  # None if contiguous


_FORMS: dict[str, list[_ResultForm | None]] = {}  # by call, so that the stock kernel need not run again
_MOST_FORMS = 4096


class Reference(Interpreter):
    """Runs a Program in float64. Subclasses add rounding errors, or make other allowed choices."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._terms: dict[str, int] = {}
        self._rounded_to: set[torch.dtype] = set()
        self._unrounded: dict[str, tuple[int, torch.Tensor]] = {}  # with the version it was rounded to

    def evaluation(self) -> Evaluation:
        values = {}
        for name, tensor in self.run().items():
            version, unrounded = self._unrounded.get(name, (None, tensor))
            data = to_numpy(unrounded if version == tensor._version else tensor)
            values[name] = Value(dtypes.widen(data), dtype_name(tensor.dtype))
        names = filterfalse(is_quantised, map(dtype_name, self._rounded_to))
        narrowest = min(names, key=lambda name: dtypes.float_format(name).digits, default="float64")
        return Evaluation(values, max(self._terms.values(), default=1), narrowest, self._terms)

    def step(self, node: Node, args: dict[str, Any]) -> list[Any]:
        if node.op == GRADIENT:
            self._terms[node.key] = max(1, *(output.numel() for output in args["outputs"]))
        results = super().step(node, args)
        for result in tensors_in(results) if self.backward else ():
            if result.grad_fn:
                result.register_hook(_row_major)
        return results

    def call(self, node: Node, args: dict[str, Any]) -> list[Any]:
        declared, own = signature(node), registry.operator(node)
        preconditions.check_counts(args)
        if own.check:
            own.check(args)
        if declared.reshapes or (declared.views and Tag.CAST not in own.tags):
            return super().call(node, args)
        if own.in_layout and not declared.writes:
            return flatten(kernels.reference(node, args))
        targets = written(node)
        if targets:
            _refuse_overlap(node, args, targets)
        forms = _forms(node, args, targets, any(name in self.last_read for name in node.outputs))
        if forms is None:
            return super().call(node, args)
        wide_args, wide = self.compute(
            node, args, targets, next((form.dtype for form in forms if form), None)
        )
        if (terms := registry.terms(node, args, wide)) > 1:
            self._terms[node.key] = terms
        changed = {}
        for key in targets:
            for target, result in zip(tensors_in(args[key]), tensors_in(wide_args[key]), strict=True):
                if target.shape != result.shape:
                    if target.numel():  # PyTorch has deprecated this, and it spills out of a view
                        raise InvalidProgram(f"{node.op} would resize {key}")
                    target.resize_(result.shape)
                changed[id(result)] = target.copy_(self.stored(node, result, target.dtype))
        results = []
        for place, (result, form) in enumerate(zip(wide, forms, strict=True)):
            if form is None or result is None:
                results.append(result)
                continue
            output = node.outputs[place] if place < len(node.outputs) else ""
            rounded = changed.get(id(result))
            if rounded is None:
                read = output in self.last_read
                rounded = _round(self.stored(node, result, form.dtype) if read else result, form)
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
        """Compute a call whose arguments are wide. A subclass that replaces this gets large products too."""
        return kernels.reference(node, args)

    def compute(
        self, node: Node, args: dict[str, Any], targets: Sequence[str], dtype: torch.dtype | None
    ) -> tuple[dict[str, Any], list[Any]]:
        """The wide arguments, after the call, and its wide results. `dtype` is that of the first."""
        sees_calls = type(self).kernel is not Reference.kernel
        if not sees_calls and (product := self.large_product(node, args)):
            return args, [product.computed(torch.float64)]
        if registry.operator(node).dtype_bound:
            own = {key: each_tensor(torch.clone, value) for key, value in args.items()}
            return own, flatten(self.kernel(node, own))
        given = dict(args)
        kernels.promote(node, given, dtype)
        wide = {
            key: each_tensor(partial(kernels.widen, copy=key in targets), value)
            for key, value in given.items()
        }
        kernels.widen_dtypes(signature(node), wide, dtype)
        return wide, flatten(self.kernel(node, wide))

    def large_product(self, node: Node, args: dict[str, Any]) -> LargeProduct | None:
        """The call, if its weights are not to be widened all at once."""
        return None if self.backward else LargeProduct.of(node, args)

    def stored(self, node: Node, wide: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A subclass's chance to change a result before it is rounded for another node to read."""
        return wide


def _round(wide: torch.Tensor, form: _ResultForm) -> torch.Tensor:
    if form.strides is None or wide.shape != form.shape:
        return wide.to(form.dtype, copy=True, memory_format=torch.contiguous_format)
    return torch.empty_strided(form.shape, form.strides, dtype=form.dtype).copy_(wide)


def _forms(
    node: Node, args: dict[str, Any], targets: Sequence[str], read: bool
) -> list[_ResultForm | None] | None:
    """Ask the stock kernel whether a call is valid, and what it gives. None if it gives views.

    The results' strides are right only if they are `read` by a later node.
    """
    declared, name = signature(node), registry.stem(node.op)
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
    if not (read or Tag.CAST in registry.operator(node).tags):
        scratch = {key: each_tensor(torch.Tensor.contiguous, value) for key, value in scratch.items()}
    scratch |= {key: each_tensor(tidy, scratch[key]) for key in targets}
    if fork_probe.is_trusting(name):
        elements = sum(operand.numel() for operand in tensors_in(list(scratch.values())))
        fork_probe.probe(node.op, elements, partial(kernels.native, name, declared, scratch))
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
        raise NoReference(f"{node.op} gives random results")
    tensors = [result for result in results if isinstance(result, torch.Tensor)]
    if any(result.layout != torch.strided for result in tensors):
        raise NoReference(f"{node.op} gives a kind of tensor that is not compared")
    if not targets:
        operands = {storage_of(operand) for operand in tensors_in(list(scratch.values()))}
        if tensors and all(storage_of(result) in operands for result in tensors):
            return None
    forms = [_form(result) if isinstance(result, torch.Tensor) else None for result in results]
    if len(_FORMS) >= _MOST_FORMS:
        _FORMS.clear()
    _FORMS[key] = forms
    return forms


def _form(result: torch.Tensor) -> _ResultForm:
    strides = None if result.is_contiguous() or 0 in result.stride() else result.stride()
    return _ResultForm(result.dtype, result.shape, strides)


def _refuse_overlap(node: Node, args: dict[str, Any], targets: Sequence[str]) -> None:
    """PyTorch leaves a call open that writes to memory that it also reads through another view."""
    operands = list(tensors_in(list(args.values())))
    tags = registry.operator(node).tags
    elementwise = tags & (Tag.ELEMENTWISE | Tag.ON_LISTS) or Trait.EXACT in registry.traits(node)
    for target in tensors_in([args[key] for key in targets]):
        sharers = [other for other in operands if storage_of(other) == storage_of(target)]
        sharers.pop(next(place for place, other in enumerate(sharers) if other is target))
        for other in sharers:
            if not (elementwise and other.is_set_to(target)) and np.shares_memory(
                to_numpy(other), to_numpy(target)
            ):
                raise NoReference(f"{node.op} writes to memory that it also reads, which PyTorch leaves open")


def _row_major(gradient: torch.Tensor | None) -> torch.Tensor | None:
    """Backward kernels get contiguous gradients, as forward ones get their operands. Some misread others."""
    if gradient is None or gradient.layout is not torch.strided:
        return None
    return gradient.contiguous().view(-1).view(gradient.shape)
