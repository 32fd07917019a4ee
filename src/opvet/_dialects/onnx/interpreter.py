"""The reference: a Program run node by node on NumPy, in float64."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from onnx import defs

from ..._errors import InvalidProgram, NoReference, first_line
from ..._program import Blob, Node, Program, Symbol, Tensor, dtypes
from ..._program.cut import Trace
from ..._program.operators import Tag
from .. import isolation
from ..contract import Evaluation, Trait, Value
from ..noise import Noise
from ..precision import is_quantised
from . import elements, reading, schema
from .kernels import KERNELS, Kernel, OnnxCall, OpenResult, Typed, custom, operator, traits
from .kernels.registry import broadcast

OLDEST_OPSET = 7  # a schema that was replaced by then asks for broadcasting by attribute, and so on
NEWEST_OPSET = 29  # a schema that changed after it may mean something that the kernels do not know
_MOST_STEPS = 200_000  # nodes run inside control flow


@dataclass(frozen=True, eq=False)
class Step:
    """A node that has been checked against its schema."""

    opset: int
    signature: schema.Signature
    kernel: Kernel
    traits: Trait
    inputs: tuple[str, ...]  # one for each formal input at least; "" if left out
    attributes: Mapping[str, Any]


_steps: WeakKeyDictionary[Node, Step] = WeakKeyDictionary()


def step_of(node: Node, opsets: Mapping[str, int]) -> Step:
    """A node with its kernel. Raises InvalidProgram or NoReference."""
    opset = opsets.get("", 0)
    step = _steps.get(node)
    if step is None or step.opset != opset:
        step = _steps[node] = _bind(node, opset)
    return step


def _bind(node: Node, opset: int) -> Step:
    own, declared = operator(node), schema.DECLARED.get((node.variant, node.op))
    is_standard = not node.variant and schema.signature(node.op, opset)
    if declared and not is_standard and isinstance(own, Kernel) and own.function is not custom.registered:
        return _bind_declared(node, opset, own, declared)
    if node.variant:
        if not isinstance(own, Kernel):
            raise NoReference(f"{schema.qualified_name(node)} has no reference; --operators can give one")
        inputs, attributes = schema.split_args(node, declared)
        kernel = replace(own, function=partial(custom.with_types, own.function))
        return Step(opset, custom.SIGNATURE, kernel, traits(node), tuple(inputs), attributes)
    if opset > defs.onnx_opset_version():
        raise NoReference(f"opset {opset} is newer than the installed onnx")
    signature = schema.signature(node.op, opset)
    if signature is None:
        if defs.has(node.op):
            raise InvalidProgram(f"opset {opset} does not have it")
        raise NoReference("it is no standard operator")
    inputs, attributes = schema.split_args(node, signature)
    schema.check_arity(signature, inputs, node.outputs)
    schema.check_attributes(signature, attributes)
    if node.op not in KERNELS:
        raise NoReference("the reference does not claim it")
    current = schema.signature(node.op, max(opset, OLDEST_OPSET))
    outdated = current is None or current.version != signature.version
    if signature.deprecated or outdated or signature.version > NEWEST_OPSET:
        raise NoReference(f"the reference does not claim it at opset {opset}")
    for name, value in signature.defaults.items():
        attributes.setdefault(name, elements.code_of(value.name) if isinstance(value, Symbol) else value)
    inputs += [""] * (sum(not formal.variadic for formal in signature.inputs) - len(inputs))
    return Step(opset, signature, KERNELS[node.op], traits(node), tuple(inputs), attributes)


def _bind_declared(node: Node, opset: int, own: Kernel, signature: schema.Signature) -> Step:
    """A runtime's own operators gain attributes and operands with its releases, under the same version."""
    inputs, attributes = schema.split_args(node, signature)
    for name in attributes.keys() - signature.attributes.keys():
        if attributes[name] != own.assumes.get(name):
            raise NoReference(f"the reference does not claim it with this value of {name}")
    formals = signature.inputs
    if any(node.outputs[len(signature.outputs) :]) or (inputs[len(formals) :] and not formals[-1].variadic):
        raise NoReference("the reference does not claim it with so many inputs or outputs")
    schema.check_arity(signature, inputs, node.outputs[: len(signature.outputs)])
    schema.check_attributes(signature, {k: v for k, v in attributes.items() if k in signature.attributes})
    inputs += [""] * (sum(not formal.variadic for formal in formals) - len(inputs))
    return Step(opset, signature, own, traits(node), tuple(inputs), {**signature.defaults, **attributes})


def is_tensor(value: Typed) -> bool:
    return "(" not in value.dtype


def rounded(value: Typed) -> Typed:
    return Typed(dtypes.convert(value.data, value.dtype), value.dtype) if is_tensor(value) else value


class Run:
    """One pass over a Program. Subclasses vary how a node is computed, or how its results are held."""

    noise: Noise | None = None
    quantise: Callable[..., np.ndarray] | None = None

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self.opsets = opsets
        self.terms = 1
        self.node_terms: dict[str, int] = {}
        self.narrowest = "float64"
        self._steps_left = _MOST_STEPS

    def rounds_to(self, dtype: str) -> None:
        narrower = dtypes.float_format(dtype).digits < dtypes.float_format(self.narrowest).digits
        if narrower and not is_quantised(dtype):
            self.narrowest = dtype

    def program(self, program: Program) -> dict[str, Typed]:
        """The outputs, not yet rounded."""
        scope = {name: Typed(tensor.values, tensor.dtype) for name, tensor in program.inputs.items()}
        with np.errstate(all="ignore"):
            outputs = self.graph(program.nodes, scope, program.outputs)
        for name, value in outputs.items():
            if not is_tensor(value):
                raise NoReference(f"output {name!r} is no tensor")
        return outputs

    def graph(
        self, nodes: Sequence[Node], scope: dict[str, Typed], outputs: Sequence[str]
    ) -> dict[str, Typed]:
        last_reader = {name: node for node in nodes for name in node.reads}
        found = {name: scope.get(name) for name in outputs}
        defined = set(scope)
        for node in nodes:
            isolation.mind_time()
            results = self.node(node, scope)
            for name, result in zip(node.outputs, results, strict=False):
                if not name:
                    continue
                if name in defined:
                    raise InvalidProgram(f"the value {name!r} is defined twice")
                defined.add(name)
                if name in found:
                    found[name] = result
                if name in last_reader:
                    scope[name] = self.hold(result, node)
            for name in node.reads:
                if last_reader[name] is node:
                    del scope[name]
        for name, value in found.items():
            if value is None:
                raise InvalidProgram(f"nothing computes the output {name!r}")
        return {name: value for name, value in found.items() if value is not None}

    def subgraph(self, body: Blob, inputs: Sequence[Typed], scope: Mapping[str, Typed]) -> list[Typed]:
        graph = reading.read_subgraph(body.data, tuple(self.opsets.items()))
        if len(inputs) != len(graph.inputs):
            raise InvalidProgram(f"a subgraph takes {len(graph.inputs)} inputs, and gets {len(inputs)}")
        self._steps_left -= len(graph.nodes) + 1
        if self._steps_left < 0:
            raise NoReference(f"control flow ran more than {_MOST_STEPS:,} nodes")
        inner = {name: scope[ref.name] for name, ref in body.captures}
        inner.update((name, Typed(a, dtypes.name_of(a.dtype))) for name, a in graph.constants.items())
        inner.update(zip(graph.inputs, inputs, strict=True))
        outputs = self.graph(graph.nodes, inner, graph.outputs)
        writers = {name: node for node in graph.nodes for name in node.outputs}
        return [self.hold(outputs[n], writers[n]) if n in writers else outputs[n] for n in graph.outputs]

    def hold(self, result: Typed, node: Node) -> Typed:
        """A result as later nodes read it."""
        return rounded(result)

    def kernel(self, step: Step) -> Kernel:
        return step.kernel

    def node(self, node: Node, scope: Mapping[str, Typed]) -> list[Typed]:
        return self.apply(node, scope, [])

    def apply(self, node: Node, scope: Mapping[str, Typed], doubts: list[OpenResult]) -> list[Typed]:
        """A node's results. What its kernel leaves open is added to `doubts`."""
        try:
            for name in node.reads:
                if name not in scope:
                    raise InvalidProgram(f"nothing before it computes {name!r}")
            return self._apply(node, step_of(node, self.opsets), scope, doubts)
        except (InvalidProgram, NoReference) as error:
            raise type(error)(f"{_label(node)}: {error}") from None
        except Exception as error:  # no answer is better than a doubtful one
            raise NoReference(f"{_label(node)}: the reference failed: {first_line(error)}") from error

    def _apply(
        self, node: Node, step: Step, scope: Mapping[str, Typed], doubts: list[OpenResult]
    ) -> list[Typed]:
        kernel = self.kernel(step)
        operands = [scope[name] if name else None for name in step.inputs]
        types = tuple(operand.dtype if operand else None for operand in operands)
        settled = schema.result_types(step.signature, types)
        call = OnnxCall(
            node, step.signature.version, step.attributes, types, step.traits, self, scope, doubts
        )
        if kernel.typed:
            return self.typed(kernel.function(call, *operands), settled, step, node)
        if kernel.elementwise and len(operands) > 1:
            broadcast(*(operand.data.shape for operand in operands if operand))
        return self.compute(call, step, operands, settled)

    def compute(
        self, call: OnnxCall, step: Step, operands: Sequence[Typed | None], settled: Sequence[str | None]
    ) -> list[Typed]:
        kernel = self.kernel(step)
        arrays = [self.operand(operand, kernel) for operand in operands]
        return self.typed(kernel.function(call, *arrays), settled, step, call.node)

    def operand(self, operand: Typed | None, kernel: Kernel) -> Any:
        if operand is None:
            return None
        if not dtypes.is_float(operand.dtype) or kernel.moves:
            return operand.data
        return dtypes.widen(operand.data)

    def typed(self, returned: Any, settled: Sequence[str | None], step: Step, node: Node) -> list[Typed]:
        given = returned if isinstance(returned, list) else [returned]
        if any(node.outputs[len(given) :]):
            raise InvalidProgram(f"it has {len(given)} results, and {len(node.outputs)} outputs")
        results = []
        for index, result in enumerate(given[: len(node.outputs)]):
            formal = min(index, len(settled) - 1)
            data, dtype = result if isinstance(result, Typed) else (result, settled[formal])
            if dtype not in step.signature.outputs[formal].types:
                raise InvalidProgram(f"its result cannot be {dtype} at this opset")
            if dtypes.is_float(dtype):
                data = np.asarray(data)
                if data.dtype.kind in "biu":
                    data = data.astype(np.float64)
                if node.outputs[index]:
                    self.rounds_to(dtype)
            elif "(" not in dtype:
                data = dtypes.convert(np.asarray(data), dtype)
            results.append(Typed(data, dtype))
        return results


def _label(node: Node) -> str:
    return f"{node.op} {node.name!r}" if node.name else node.op


def evaluation(run: Run, program: Program) -> Evaluation:
    """The Program's results as this run computes them."""
    try:
        return _evaluation_of(run, run.program(program))
    except MemoryError:
        raise NoReference("the reference ran out of memory") from None


def _evaluation_of(run: Run, outputs: Mapping[str, Typed]) -> Evaluation:
    values = {name: Value(dtypes.widen(value.data), value.dtype) for name, value in outputs.items()}
    return Evaluation(values, run.terms, run.narrowest, run.node_terms)


def trace(program: Program, stand_in: Callable[[Program], Sequence[np.ndarray]] | None = None) -> Trace:
    """See `Dialect.trace`."""
    run = Run(program.opsets)
    tensors = dict(program.inputs)
    scope = {name: Typed(tensor.values, tensor.dtype) for name, tensor in tensors.items()}
    operands, unrounded, complete = [], dict(scope), True
    for node in program.nodes:
        known = {name: tensors[name] for name in node.reads if name in tensors}
        operands.append(known)
        results: dict[str, Typed] = {}
        try:
            isolation.probe_node(partial(run.node, node, scope))
            with np.errstate(all="ignore"):
                wide = dict(zip(node.outputs, run.node(node, scope), strict=False))
                results = {name: rounded(result) for name, result in wide.items()}
            unrounded.update({name: wide[name] for name in wide.keys() & program.outputs})
        except (InvalidProgram, NoReference) as error:
            complete = False
            if stand_in and len(known) == len(node.reads) and not isinstance(error, elements.ResultTooLarge):
                wanted = tuple(filter(None, node.outputs))
                with suppress(NoReference):
                    arrays = stand_in(replace(program, inputs=known, nodes=(node,), outputs=wanted))
                    results = {
                        name: Typed(array, dtypes.name_of(array.dtype))
                        for name, array in zip(wanted, arrays, strict=False)
                    }
        # A compiler knows what follows from constants and shapes alone, and some operators require that.
        constant = all(tensor.constant for tensor in known.values()) and len(known) == len(node.reads)
        private = any(tensor.private for tensor in known.values()) or len(known) < len(node.reads)
        if Tag.READS_SHAPE in operator(node).tags:
            constant, private = True, False
        scope.update(results)
        for name, result in results.items():
            if name and is_tensor(result):
                tensors[name] = Tensor.of(result.data, constant=constant, private=private)
    complete &= all(name in unrounded and is_tensor(unrounded[name]) for name in program.outputs)
    expected = _evaluation_of(run, {name: unrounded[name] for name in program.outputs}) if complete else None
    return Trace(program, operands, expected=expected)
