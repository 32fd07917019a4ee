"""A Program as a Python function. Only checked names and literals get into the text."""

from __future__ import annotations

import builtins
import keyword
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from ... import _custom
from ..._errors import InvalidProgram
from ..._program import GRADIENT, Arg, Node, Program, Ref, Symbol, Tensor
from ..._program.graph import refs_in
from ..contract import Evaluation
from . import registry
from .interpreter import differentiated
from .numbers import Expression, with_parameters
from .schema import REQUIRES_GRAD, from_symbol, signature, written

Spelling = Callable[[Node, Mapping[str, str]], str]
"""Writes a node's call, given the variable of each value."""

_TAKEN = frozenset(
    {"torch", "F", "flex", "np", "device", "model", "kernel", "_", *keyword.kwlist, *dir(builtins)}
)
GRADIENT_ARGUMENTS = ("outputs", "inputs", "grad_outputs", "create_graph")


def kernel_of(program: Program) -> _custom.Kernel | None:
    """The user's kernel that a Program calls, if it is one of those."""
    return _custom.KERNELS.get(program.nodes[0].op) if program.nodes else None


def variables(program: Program) -> dict[str, str]:
    """A distinct Python identifier for each value, close to its name."""
    chosen: dict[str, str] = {}
    used: set[str] = set()
    for name in (*program.inputs, *(name for node in program.nodes for name in node.outputs if name)):
        stem = name if name.isascii() and name.isidentifier() else re.sub(r"\W+", "_", name, flags=re.ASCII)
        stem = stem if stem[:1].isalpha() else f"v{stem}"
        variable = stem
        while variable in used or variable in _TAKEN:
            variable = f"{variable}_{len(used)}" if variable in used else f"{variable}_"
        used.add(variable)
        chosen[name] = variable
    return chosen


def literal(arg: Arg, names: Mapping[str, str]) -> str:
    """An argument as source text. `names` gives the variable of each value."""
    if isinstance(arg, Ref):
        return names[arg.name]
    if isinstance(arg, Expression):
        return arg.text
    if isinstance(arg, tuple):
        return f"[{', '.join([literal(item, names) for item in arg])}]"
    if isinstance(arg, Symbol):
        if arg.kind == "device":
            return '"cpu"' if arg.name == "cpu" else "device"
        return str(from_symbol(arg))
    if isinstance(arg, float):
        return repr(float(arg)) if math.isfinite(arg) else f'float("{arg}")'
    if isinstance(arg, complex):
        return f"complex({literal(arg.real, names)}, {literal(arg.imag, names)})"
    if arg is None or type(arg) in (bool, int, str):
        return repr(arg)
    raise InvalidProgram(f"an argument cannot be a {type(arg).__name__}")


def call_source(node: Node, names: Mapping[str, str]) -> str:
    """A node as a call of exactly its overload."""
    args = dict(node.args)
    if node.op == GRADIENT:
        given = [f"{key}={literal(args[key], names)}" for key in GRADIENT_ARGUMENTS if key in args]
        return f"torch.autograd.grad({', '.join(given)})"
    if node.op == REQUIRES_GRAD:
        return f"{literal(args['self'], names)}.requires_grad_()"
    declared = signature(node)
    if not set(args) <= set(declared.names):
        raise InvalidProgram(f"{node.op} has no such argument")
    if node.op in _custom.KERNELS:
        return f"kernel({', '.join(f'{key}={literal(arg, names)}' for key, arg in args.items())})"
    if write := registry.operator(node).source:
        return write(node, lambda arg: literal(arg, names))
    if "device" in declared.names and not node.reads and args.get("device") is None:
        args["device"] = Symbol("device", "device")
    parts = []
    for key in declared.positional:
        if key not in args:
            break
        parts.append(literal(args.pop(key), names))
    for key, arg in args.items():
        text = literal(arg, names)
        parts.append(f"**{{{key!r}: {text}}}" if keyword.iskeyword(key) else f"{key}={text}")
    return f"torch.ops.{node.op}.{node.overload or 'default'}({', '.join(parts)})"


def statement(node: Node, call: str, names: Mapping[str, str]) -> str:
    """A node's `call`, with its results assigned to their variables."""
    if not any(node.outputs):
        return call
    targets = [names[name] if name else "_" for name in node.outputs]
    if node.op == GRADIENT:
        return f"{', '.join(targets)} = {call}" if len(targets) > 1 else f"({targets[0]},) = {call}"
    returns = signature(node).returns
    lists = any(kind.startswith("List") for kind in returns)
    if len(returns) == 1 and not lists:
        return f"{targets[0]} = {call}"
    if lists and len(returns) > 1:
        call = f"torch.utils._pytree.tree_leaves({call})"
    return f"{', '.join([*targets, '*_'] if lists or len(targets) < len(returns) else targets)} = {call}"


def function_source(
    program: Program,
    results: Sequence[str] | None = None,
    spell: Spelling = call_source,
    numbers: Iterable[str] = (),
) -> str:
    """`def model(<the inputs>, <numbers>)`, which returns a tuple of `results`: by default, the outputs.

    The text needs the globals `torch` and `device`.
    """
    names = variables(program)
    lines = sorted({registry.operator(node).imports for node in program.nodes} - {""})
    lines += [f"def model({', '.join([*map(names.__getitem__, program.inputs), *numbers])}):"]
    gradients = [node for node in program.nodes if node.op == GRADIENT]
    for node in program.nodes:
        if node.op == REQUIRES_GRAD and not gradients:
            continue
        call = spell(node, names)
        if node.op == GRADIENT and node is not gradients[-1]:
            call = f"{call[:-1]}, retain_graph=True)"
        if node.op == GRADIENT and kernel_of(program):  # a gradient that it leaves out counts as zeros
            call = f"{call[:-1]}, materialize_grads=True)"
        line = statement(node, call, names)
        contexts = ["torch.no_grad()"] if node.no_grad and gradients else []
        if chosen := node.variant.partition("@")[2]:
            listed = ", ".join(f"torch.nn.attention.SDPBackend.{name}" for name in chosen.split(","))
            contexts.append(f"torch.nn.attention.sdpa_kernel([{listed}])")
        if contexts:
            lines += [f"    with {', '.join(contexts)}:", f"        {line}"]
        else:
            lines.append(f"    {line}")
    returned = [names[name] for name in (program.outputs if results is None else results)]
    listed = ", ".join(returned) if len(returned) > 1 else f"({''.join(returned)}{',' * len(returned)})"
    return "\n".join([*lines, f"    return {listed}", ""])


def function_of(program: Program, device: str = "cpu") -> Callable[..., Any]:
    """`function_source`, ready to call."""
    scope: dict[str, Any] = {"torch": torch, "device": device}
    exec(function_source(program), scope)
    function: Callable[..., Any] = scope["model"]
    return function


def encode_input(name: str, tensor: Tensor, *, requires_grad: bool, written: bool) -> dict[str, Any]:
    """One input as the worker takes it. `written` is whether the call may change it."""
    entry: dict[str, Any] = {"name": name, "values": tensor.values}
    if not tensor.layout.plain:
        entry |= {"strides": tensor.layout.strides(tensor.shape), "offset": tensor.layout.offset}
    if tensor.layout.block:
        entry["block"] = tensor.layout.block
    if requires_grad:
        entry["requires_grad"] = True
    if tensor.constant:
        entry["constant"] = True
    if tensor.dynamic:
        entry["dynamic"] = tensor.dynamic
    if written:
        entry["written"] = True
    return entry


def encode_calls(calls: Sequence[Program], expected: Sequence[Evaluation]) -> list[dict[str, Any]]:
    """See `Dialect.encode_calls`."""
    program, parameters = with_parameters(calls)
    source = function_source(program, numbers=parameters)
    return [
        encode(call, expected[place])
        | {"source": source, "numbers": [each[place] for each in parameters.values()]}
        for place, call in enumerate(calls)
    ]


def encode(program: Program, expected: Evaluation | None) -> dict[str, Any]:
    """The case that `worker.aten_case` describes."""
    wanted = list(expected.values if expected else program.outputs)
    gradients = differentiated(program)
    targets = {
        ref.name for node in program.nodes for key in written(node) for ref in refs_in(node.args.get(key))
    }
    inputs = [
        encode_input(name, tensor, requires_grad=name in gradients, written=name in wanted or name in targets)
        for name, tensor in program.inputs.items()
    ]
    places = {name: place for place, name in reversed(list(enumerate([*program.outputs, *program.inputs])))}
    return {
        "source": function_source(program),
        "inputs": inputs,
        "results": [places[name] for name in wanted],
        "backward": any(node.op == GRADIENT for node in program.nodes),
        "ops": program.ops,
        "silent": [index for index, node in enumerate(program.nodes) if node.op == REQUIRES_GRAD],
    }
