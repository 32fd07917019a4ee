"""Remedies for the nodes of an exported graph.

A guard splits or pads until its trigger is no longer met. Here there is no trigger, so such a remedy comes
in several variants, each with a limit of its own.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..._dialects.aten.arrays import lay_out
from ..._dialects.aten.source import function_of
from ..._program import Program
from ...guard import remedies
from ...guard._operator import Args, OperatorHandle, operator
from ...guard.remedies._axes import summed_axes
from ...guard.remedies._independence import independent_axes
from ...guard.remedies._ranks import ranks_in
from ..search import Remedy
from . import graph_only
from .rewriting import RANKS, Method, RemedyMode, fixed

_LIMITS = (32768, 1024, 32, 4, 1)
_MULTIPLES = (4, 32)
_MOST_PIECES = 256
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_FAKE_LOG = logging.getLogger("torch._subclasses.fake_tensor")  # prints every error that it raises


@dataclass(frozen=True)
class GraphRewrite:
    """A method, to apply to every kernel call that meets `faulty`."""

    method: Method
    faulty: Callable[[OperatorHandle, Args], Any] = lambda op, args: True

    def plan(self, func: Any) -> tuple[OperatorHandle, Method] | None:
        is_view = func.is_view or torch.Tag.inplace_view in func.tags
        if is_view or func.has_kernel_for_dispatch_key(_COMPOSITE):
            return None
        op = operator(str(func))
        return op.with_trigger(lambda args: self.faulty(op, args)), self.method


@dataclass(frozen=True, eq=False)
class Rewritten(Program):
    """A rewritten Program, with the steps that made it.

    The editor repeats the steps on the exported graph, where the Program's fixed extents may be symbols.
    """

    steps: tuple[GraphRewrite, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a plain Program: the steps are closures, and the reference does not need them."""
        return Program, tuple(getattr(self, field.name) for field in fields(Program))


@contextlib.contextmanager
def on_any_device() -> Iterator[None]:
    """Decompose attention into portable operators, not into a kernel that only the CPU has."""
    with sdpa_kernel(SDPBackend.MATH):
        yield


def _of_axis(
    axes: Callable[..., Any], place: int, test: Callable[[int], bool]
) -> Callable[[OperatorHandle, Args], bool]:
    def faulty(op: OperatorHandle, args: Args) -> bool:
        found = list(axes(op, args))
        return len(found) >= -place and isinstance(found[place].extent, int) and test(found[place].extent)

    return faulty


def _steps() -> Iterator[tuple[str, int, GraphRewrite]]:
    by_extent = (remedies.split, remedies.split_sum, remedies.pad_to_multiple)
    for function, rank in {**RANKS, **ranks_in(graph_only)}.items():
        if function not in by_extent:
            method = Method((function,))
            yield method.name, rank, GraphRewrite(method)
    split, split_sum, pad = (Method((function,)) for function in by_extent)
    for dearer, limit in enumerate(_LIMITS):

        def over(extent: int, limit: int = limit) -> bool:
            return limit < extent <= limit * _MOST_PIECES

        rank = RANKS[remedies.split] + 2 * dearer
        for place in (-1, -2, -3):
            name = f"split independent axis {place} into pieces of {limit:,}"
            yield name, rank, GraphRewrite(split, _of_axis(independent_axes, place, over))
        name = f"add up a sum in parts of {limit:,}"
        yield name, rank + 1, GraphRewrite(split_sum, _of_axis(summed_axes, -1, over))
    for multiple in _MULTIPLES:

        def ragged(extent: int, multiple: int = multiple) -> bool:
            return extent % multiple != 0

        for place in (-1, -2):
            name = f"pad independent axis {place} to a multiple of {multiple}, and slice the result"
            yield (
                name,
                RANKS[remedies.pad_to_multiple],
                GraphRewrite(pad, _of_axis(independent_axes, place, ragged)),
            )


def _remedy(name: str, rank: int, step: GraphRewrite) -> Remedy:
    def rewrite(program: Program, _: Sequence[int]) -> Program | None:
        with on_any_device():
            result = fixed(program, step.plan)
            if result is None or not _suits_every_extent(program, step):
                return None
        steps = (*getattr(program, "steps", ()), step)
        return Rewritten(result.dialect, result.inputs, result.nodes, result.outputs, steps=steps)

    return Remedy(name, rank, rewrite)


def _suits_every_extent(program: Program, step: GraphRewrite) -> bool:
    """Whether the step works for all the extents of the dynamic axes that the original nodes work for."""
    if not any(tensor.dynamic for tensor in program.inputs.values()):
        return True
    shapes = ShapeEnv()
    fake, model = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True), function_of(program)
    inputs = []
    for tensor in program.inputs.values():
        axes = range(len(tensor.shape))
        kinds = [DimDynamic.DUCK if axis in tensor.dynamic else DimDynamic.STATIC for axis in axes]
        inputs.append(fake.from_tensor(lay_out(tensor), symbolic_context=StatelessSymbolicContext(kinds)))
    was_silent, _FAKE_LOG.disabled = _FAKE_LOG.disabled, True
    try:
        with fake, enable_python_dispatcher(), torch.no_grad():
            model(*inputs)
            assumed = len(shapes.guards)
            with torch._C._AutoDispatchBelowAutograd(), RemedyMode(step.plan) as mode:
                model(*inputs)
    except Exception:
        return False
    finally:
        _FAKE_LOG.disabled = was_silent
    # Inequalities are harmless: PyTorch itself compares extents to choose among kernels.
    orders = ("<", "<=", ">", ">=")
    new = [guard.expr for guard in shapes.guards[assumed:]]
    return bool(mode.fixed) and all(getattr(test, "rel_op", "") in orders for test in new)


REMEDIES = tuple(_remedy(*entry) for entry in _steps())
