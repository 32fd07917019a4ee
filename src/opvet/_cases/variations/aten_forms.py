"""Variations that reach an ATen operator's other kernels: in place, `out=`, and backward."""

from __future__ import annotations

import math
import random
from collections.abc import Collection
from dataclasses import replace
from functools import cache

import torch

from ..._dialects import Trait
from ..._dialects.aten.schema import lookup
from ..._dialects.aten.vocabulary import standard_operators
from ..._dialects.contract import Outline
from ..._program import GRADIENT, Node, Program, Recipe, Ref, Tensor, dtypes, edits
from ..case import CaseKind
from . import preconditions
from .layouts import any_layout
from .outline import outline_of

_OPTIONS = ("layout", "device", "pin_memory", "dtype")
_STATISTICS = ("running_mean", "running_var")


@cache
def _sibling(op: str, variant: str, name: str, outs: int) -> tuple[str, tuple[str, ...]] | None:
    """Find the overload of `aten.<name>` with the same arguments and `outs` out arguments.

    Gives its name, and the names of those arguments.
    """
    packet = getattr(torch.ops.aten, name, None)
    own = {arg.name: str(arg.type) for arg in lookup(op, variant).overload._schema.arguments}
    for overload in packet.overloads() if packet else ():
        found = getattr(packet, overload)
        results = tuple(arg.name for arg in found._schema.arguments if arg.is_out)
        rest = {arg.name: str(arg.type) for arg in found._schema.arguments if not arg.is_out}
        # The `out=` form of a factory takes its type and device from `out`.
        options = _OPTIONS if "layout" in own else ()
        alike = rest == {key: kind for key, kind in own.items() if key in rest or key not in options}
        # A generated form only calls the plain one and copies, and Python has no way to call it.
        if alike and len(results) == outs and torch.Tag.generated not in found.tags:
            return ("" if overload == "default" else overload), results
    return None


def _last_call(program: Program) -> Node | None:
    """The last node, if it computes new tensors and nothing is differentiated."""
    node = program.nodes[-1]
    if any(other.op == GRADIENT for other in program.nodes) or node.op not in standard_operators():
        return None
    declared = lookup(node.op, node.variant)
    return None if declared.writes or declared.views else node


def has_kernel(kind: CaseKind, program: Program) -> bool:
    """Whether the call may have an in-place, `out=` or backward form. This evaluates nothing."""
    if kind is CaseKind.BACKWARD:
        return any(dtypes.is_float(tensor.dtype) for tensor in program.inputs.values())
    if (node := _last_call(program)) is None:
        return False
    name = node.op.removeprefix("aten.")
    wanted = (f"{name}_", 0) if kind is CaseKind.IN_PLACE else (name, len(node.outputs))
    return _sibling(node.op, node.variant, *wanted) is not None


def in_place(program: Program, rng: random.Random) -> Program | None:
    node = _last_call(program)
    found = node and _sibling(node.op, node.variant, node.op.removeprefix("aten.") + "_", 0)
    if not node or not found or lookup(node.op + "_", found[0]).reshapes:
        return None
    if any(tensor.layout.broadcast for tensor in program.inputs.values()):
        return None
    if not lookup(node.op + "_", found[0]).returns:  # the list forms return nothing
        node = replace(node, outputs=())
    changed = replace(node, op=node.op + "_", variant=found[0])
    outputs = tuple(
        name for name in program.outputs if name in node.outputs or name not in program.nodes[-1].outputs
    )
    program = edits.with_fields(program, set(node.reads) & set(program.inputs), constant=False)
    return replace(program, nodes=(*program.nodes[:-1], changed), outputs=outputs)


def into_out(program: Program, rng: random.Random, results: Outline | None = None) -> Program | None:
    """The `out=` form of the call. Most of its targets are views. `results` spares asking the reference."""
    node = _last_call(program)
    found = node and _sibling(node.op, node.variant, node.op.removeprefix("aten."), len(node.outputs))
    if not node or not found or not found[1] or not set(node.outputs) <= set(program.outputs):
        return None
    variant, keys = found
    results = results or outline_of(program)
    if results is None or any(kind != "Tensor" for kind in lookup(node.op, variant).returns):
        return None
    args = {key: arg for key, arg in node.args.items() if key in lookup(node.op, variant).names}
    inputs = dict(program.inputs)
    for key, output in zip(keys, node.outputs, strict=True):
        target = Tensor(
            results.shapes[output], results.dtypes[output], Recipe("integers", rng.getrandbits(24), -99, 99)
        )
        if rng.random() < 0.7:
            target = replace(target, layout=any_layout(target, rng, overlapping=False))
        name = key if key not in inputs and key not in program.outputs else f"{output}_{key}"
        inputs[name], args[key] = target, Ref(name)
    return replace(
        program, inputs=inputs, nodes=(*program.nodes[:-1], replace(node, args=args, variant=variant))
    )


def backward(program: Program, rng: random.Random) -> Program | None:
    """The gradients of some operands, at values that avoid every tie and kink."""
    return gradients(program, rng, program.inputs)


def gradients(program: Program, rng: random.Random, among: Collection[str]) -> Program | None:
    """As `backward`, for operands that are `among` these."""
    statistics = {ref.name for node in program.nodes for key in _STATISTICS if (ref := node.args.get(key))}
    if program.nodes[-1].op == GRADIENT or preconditions.written_inputs(program) - statistics:
        return None
    free = preconditions.free_inputs(program)
    floats = [name for name, tensor in program.inputs.items() if dtypes.is_float(tensor.dtype)]
    floats = [name for name in floats if name not in statistics and (name in free or name == floats[0])]
    floats = [name for name in floats if name in among]
    if not floats:
        return None
    linear = preconditions.all_have(program, Trait.SUMS)
    inputs = dict(program.inputs)
    for name in floats:
        if name in free and not linear and not inputs[name].dtype.startswith("complex"):
            low, high = preconditions.span(inputs[name])
            # A derivative is stored before it is multiplied, and e^x must still fit there.
            room = math.log(dtypes.float_format(inputs[name].dtype).largest) * 0.7
            shrink = min(room / max(abs(low), abs(high), 1), 1)
            distinct = Recipe("distinct", rng.getrandbits(24), low * shrink, high * shrink)
            inputs[name] = edits.with_values(inputs[name], distinct)
    results = outline_of(replace(program, inputs=inputs))
    outputs = [name for name in program.outputs if results and dtypes.is_float(results.dtypes[name])]
    if not results or not outputs:
        return None
    outputs = rng.choice([outputs[:1], outputs])
    wanted = rng.choice([floats, [rng.choice(floats)], rng.sample(floats, max(len(floats) - 1, 1))])
    for name in wanted:
        inputs[name] = replace(inputs[name], requires_grad=True, constant=False)
    for name in outputs:
        seed = Tensor(
            results.shapes[name],
            results.dtypes[name],
            Recipe("signs" if linear else "normal", rng.getrandbits(24)),
        )
        # The gradient of a sum or a transpose arrives as a view.
        strided = replace(seed, layout=any_layout(seed, rng, overlapping=True))
        inputs[f"{name}_grad"] = strided if rng.random() < 0.25 else seed
    args = {
        "outputs": tuple(map(Ref, outputs)),
        "inputs": tuple(map(Ref, wanted)),
        "grad_outputs": tuple(Ref(f"{name}_grad") for name in outputs),
    }
    found = tuple(f"{name}_gradient" for name in wanted)
    return replace(program, inputs=inputs, nodes=(*program.nodes, Node(GRADIENT, args, found)), outputs=found)
