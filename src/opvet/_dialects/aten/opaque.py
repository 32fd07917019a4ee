"""A user's kernel is one opaque node. For the judge, it is replaced by the calls that its reference makes."""

from __future__ import annotations

import threading
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ... import _custom
from ..._errors import InvalidProgram, NoReference
from ..._program import GRADIENT, Program, Ref
from ..contract import Evaluation, Trait
from ..noise import Noise
from . import noisy, registry, schema, source
from .arrays import lay_out
from .interpreter import differentiated, refusing
from .record import record

REFERENCE_LOCK = threading.RLock()
"""Held while a user's reference runs. It may be a module, whose weights are swapped for the call."""


def register(op: str, kernel: _custom.Kernel | None) -> None:
    """Give the operator `op` this meaning, or none."""
    if kernel:
        _custom.KERNELS[op] = kernel
    else:
        del _custom.KERNELS[op]
    for cached in (schema.lookup, registry.entry):
        cached.cache_clear()


def evaluate(program: Program, noise: Noise | None = None) -> Evaluation:
    """See `Dialect.evaluate`."""
    if (kernel := source.kernel_of(program)) is None:
        return noisy.evaluate(program, noise)
    kernel.require_claimed(program)
    inner = inlined(program, kernel)
    found = noisy.evaluate(inner, noise)
    # What the reference writes to besides its arguments is its own affair.
    shown = (name for name in (*program.outputs, *program.inputs) if name in found.values)
    found = replace(found, values={name: found.values[name] for name in shown}, inlined=inner)
    kernel.require_defined(program, found)
    return found


def inlined(program: Program, kernel: _custom.Kernel) -> Program:
    """The Program in PyTorch's own operators, as the reference calls them on these very inputs."""
    gradients = differentiated(program)
    backward = any(node.op == GRADIENT for node in program.nodes)
    with REFERENCE_LOCK, refusing(), torch.set_grad_enabled(backward):
        for leaves in (False, True):  # the second sees into an autograd function of the reference's own
            given = {}
            for name, tensor in program.inputs.items():
                own = lay_out(tensor).clone() if tensor.layout.plain else lay_out(tensor)
                given[f"argument {name}"] = own.requires_grad_(name in gradients)
            run = partial(_run, program, kernel)
            recording = record(run, list(given.values()), names=list(given.items()), leaves=leaves)
            if not any(calls.op == GRADIENT for calls in recording.left_out):
                break
    if recording.left_out:
        raise NoReference(recording.left_out[0].reason)
    if len(recording.program.outputs) != len(program.outputs):
        raise NoReference("the reference gives a kind of tensor that is not compared")
    names = dict(zip(given, program.inputs, strict=True))
    names |= dict(zip(recording.program.outputs, program.outputs, strict=True))
    found = recording.program.renamed(lambda name: names.get(name, f"inner {name}"))
    own_inputs = {
        name: replace(tensor, requires_grad=False) if leaves else tensor
        for name, tensor in found.inputs.items()
    }
    return replace(found, inputs=own_inputs)


def _run(program: Program, kernel: _custom.Kernel, *tensors: torch.Tensor) -> list[torch.Tensor]:
    values = dict(zip(program.inputs, tensors, strict=True))
    call, *gradients = program.nodes
    args = {key: values[arg.name] if isinstance(arg, Ref) else arg for key, arg in call.args.items()}
    values |= zip(call.outputs, kernel.reference(args), strict=True)
    for node in gradients:
        if node.op != GRADIENT:
            raise InvalidProgram("a user's kernel is checked alone")
        keys = ("outputs", "inputs", "grad_outputs")
        outputs, inputs, incoming = ([values[ref.name] for ref in node.args[key]] for key in keys)
        values |= zip(node.outputs, torch.autograd.grad(outputs, inputs, grad_outputs=incoming), strict=True)
    results, taken = [], set(map(id, tensors))
    for name in program.outputs:  # each needs a name of its own, since the kernel's need not be one tensor
        results.append(torch.ops.aten.alias(values[name]) if id(values[name]) in taken else values[name])
        taken.add(id(values[name]))
    return results


def encode(program: Program, expected: Evaluation | None) -> dict[str, Any]:
    """See `Dialect.encode`. The part for a user's kernel is a `worker.cases.KernelCall`."""
    case = source.encode(program, expected)
    if (kernel := source.kernel_of(program)) is None:
        return case
    inner = expected and expected.inlined
    # Matrix units take half operands, so a product of computed values may round those first.
    chained = inner and sum(Trait.EXACT not in registry.traits(node) for node in inner.nodes) > 1
    halves = {tensor.dtype for tensor in program.inputs.values()} & {"bfloat16", "float16"}
    call = {
        "file": kernel.file,
        "source": kernel.source,
        "options": dict(program.options),
        "results": len(program.nodes[0].outputs),
        "outputs": program.outputs,
        "matrix": {"float32": min(halves)} if chained and halves else {},
    }
    return case | {"kernel": call, "ops": (inner or program).ops}
