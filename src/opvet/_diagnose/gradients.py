"""Edits that keep a Program's gradient node valid when its forward nodes change."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from weakref import WeakSet

from .._dialects import Value, try_evaluate
from .._program import GRADIENT, Node, Program, Recipe, Ref, Tensor, dtypes, edits
from .._program.fitting import with_extent

_fitting: WeakSet[Program] = WeakSet()  # `refitted` gave them, so they need no second run of the reference


def gradient_index(program: Program) -> int | None:
    return next((index for index, node in enumerate(program.nodes) if node.op == GRADIENT), None)


def _results(program: Program) -> Mapping[str, Value] | None:
    return results.values if (results := try_evaluate(program)) else None


def refitted(program: Program) -> Program:
    """Give each incoming gradient the shape and dtype that its forward result has now."""
    index = gradient_index(program)
    if index is None or program in _fitting:
        return program
    _fitting.add(fitted := _refitted(program, index))
    return fitted


def _refitted(program: Program, index: int) -> Program:
    args = program.nodes[index].args
    names = tuple(ref.name for ref in args["outputs"])
    results = _results(edits.pruned(replace(program, nodes=program.nodes[:index], outputs=names)))
    if results is None:
        return program
    for name, incoming in zip(names, args.get("grad_outputs") or (), strict=False):
        if incoming is not None and incoming.name in program.inputs:
            tensor = _shaped(program.inputs[incoming.name], results[name].data.shape)
            program = edits.with_inputs(program, {incoming.name: tensor})
            if tensor.dtype != results[name].dtype:
                program = edits.with_dtype(program, [incoming.name], results[name].dtype)
    return program


def _shaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if len(shape) != len(tensor.shape):
        return Tensor(shape, tensor.dtype, Recipe("integers", 0, 1, 9))
    for axis, extent in enumerate(shape):
        if extent != tensor.shape[axis]:
            tensor = with_extent(tensor, axis, extent)
    return tensor


def with_other_gradients(program: Program) -> Iterator[Program]:
    """For each float input whose gradient is not asked for: the Program with it too, and with it alone."""
    if (index := gradient_index(program)) is None:
        return
    node = program.nodes[index]
    for name, tensor in program.inputs.items():
        if dtypes.is_float(tensor.dtype) and name not in node.reads:
            for kept in (len(node.outputs), 0):
                args = {**node.args, "inputs": (*node.args["inputs"][:kept], Ref(name))}
                outputs = (*node.outputs[:kept], f"grad_for_{name}")
                changed = edits.with_node(program, index, replace(node, args=args, outputs=outputs))
                changed = edits.with_fields(changed, [name], requires_grad=True, constant=False)
                yield replace(changed, outputs=outputs)


def differentiated(forward: Program) -> Program | None:
    """Add a gradient node for all float inputs to a forward Program. None if nothing has a gradient."""
    results = _results(forward)
    wanted = [name for name in forward.outputs if results and dtypes.is_float(results[name].dtype)]
    floats = [name for name, tensor in forward.inputs.items() if dtypes.is_float(tensor.dtype)]
    sources = [name for name in floats if forward.inputs[name].requires_grad] or floats
    if not (results and wanted and sources):
        return None
    incoming = {
        f"grad_of_{name}": Tensor(results[name].data.shape, results[name].dtype, Recipe("normal", seed))
        for seed, name in enumerate(wanted, 1)
    }
    args = {"outputs": wanted, "inputs": sources, "grad_outputs": list(incoming)}
    outputs = tuple(f"grad_for_{name}" for name in sources)
    node = Node(GRADIENT, {key: tuple(map(Ref, names)) for key, names in args.items()}, outputs)
    program = edits.with_inputs(edits.with_fields(forward, sources, requires_grad=True), incoming)
    return replace(program, nodes=(*forward.nodes, node), outputs=outputs)
