"""Taking chosen quantisers out of a graph, in QDQ form or operator form."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..._program import Node, Program, Tensor, dtypes
from ..._program.cut import Trace
from ..._program.operators import Tag
from ..contract import Trait
from .building import GraphBuilder, Names, Term, Unfit, renamed
from .interpreter import step_of
from .kernels import operator, traits

Bounds = tuple[float, float] | None
_OWN_ATTRIBUTES = ("channels_last", "opset")  # that a quantised operator has, and its float form has not


def unquantised(trace: Trace, exact: Mapping[str, Bounds], constants: Mapping[str, np.ndarray]) -> Program:
    """The Program without the quantisers that give the values `exact`, and with these finer constants.

    A quantiser that has bounds leaves a ReLU or a clip behind. A node that has no float form keeps
    reading the quantised value.
    """
    builder = _Unquantising(trace, exact, constants)
    for node, operands in zip(trace.program.nodes, trace.operands, strict=True):
        try:
            replaced = len(operands) == len(node.reads) and builder.convert(node, operands)
        except Unfit:
            replaced = False
        builder.nodes += [] if replaced else [node]
    return builder.rebuilt(trace.program)


class _Unquantising(GraphBuilder):
    def __init__(
        self, trace: Trace, exact: Mapping[str, Bounds], constants: Mapping[str, np.ndarray]
    ) -> None:
        program = trace.program
        super().__init__(program.opsets.get("", 0), Names.outside(program))
        self._trace, self._exact, self._constants = trace, exact, constants
        self._real: dict[str, Term] = {}  # what each quantised value stands for, before it was rounded
        self._scales: dict[str, Term] = {}  # of those
        self._units = {  # the same for weights, but in the units of their integers
            name: self.constant(values, "float32", True)
            for name, values in constants.items()
            if name in program.inputs
        }
        self._operands: Mapping[str, Tensor] = {}

    def convert(self, node: Node, operands: Mapping[str, Tensor]) -> bool:
        """Add the nodes that follow from one. Returns whether they compute its result in its place."""
        result, self._operands = node.outputs[0], operands
        loose = any(name in self._real or name in self._units for name in node.reads)
        if not (loose or result in self._exact or result in self._constants):
            return False
        step = step_of(node, self._trace.program.opsets)
        given = [Term(self, name, operands[name].dtype) if name else None for name in step.inputs]
        inputs = [term for term in given if term]
        if result in self._constants:
            made = self.constant(self._constants[result], inputs[1].dtype, True)
        elif Trait.QUANTISER in traits(node) and result in self._exact:
            self._real[result] = self._bounded(inputs[0], result)
            self._scales[result] = Term(self, node.outputs[1], "float32") if node.outputs[1:] else inputs[1]
            return False
        elif Trait.QUANTISER in traits(node):
            made = self._dequantised(inputs[0], inputs[1], given[2], node.args.get("axis", 1))
        elif node.op.endswith("Integer"):
            made = self._integer_product(node, given)
        elif node.op.startswith("Q"):
            made = self._between_quantisers(node, given)
        else:
            self._move(node, inputs)
            return False
        self.name_result(made, result)
        return True

    def _bounded(self, value: Term, name: str) -> Term:
        bounds = self._exact[name]
        if bounds is None:
            return value
        return value.then("Relu") if np.isinf(bounds[1]) else value.then("Clip", min=bounds[0], max=bounds[1])

    def _along(self, parameter: Term, rank: int, axis: int) -> Term:
        """A scale or a zero point, shaped to broadcast along this axis."""
        tensor, wide = self._operands[parameter.name], parameter.cast("float32")
        vector = len(tensor.shape) == 1 and tensor.size > 1
        return wide.then("Reshape", (-1, *[1] * (rank - 1 - axis % rank))) if vector else wide

    def _centred(self, value: Term, zero: Term | None, axis: int) -> Term:
        if value.name in self._real:
            return self._real[value.name].cast("float32") / self._scales[value.name].cast("float32")
        units = self._units.get(value.name) or value.cast("float32")
        return units - self._along(zero, len(self._operands[value.name].shape), axis) if zero else units

    def _dequantised(self, value: Term, scale: Term, zero: Term | None, axis: int) -> Term:
        if value.name in self._real:
            return self._real[value.name].cast(scale.dtype)
        rank = len(self._operands[value.name].shape)
        return (self._centred(value, zero, axis) * self._along(scale, rank, axis)).cast(scale.dtype)

    def _move(self, node: Node, inputs: list[Term]) -> None:
        """Repeat on the float values a node that only moves or selects quantised ones."""
        data = [term.name for term in inputs if dtypes.numpy_dtype(term.dtype).itemsize == 1]
        moves = operator(node).moves or Tag.POOL in operator(node).tags
        for known in (self._real, self._units):
            if moves and data and known.keys() >= set(data) and Tag.READS_SHAPE not in operator(node).tags:
                results = {name: self.names.fresh(f"{name}.float") for name in node.outputs if name}
                copy = renamed(node, {name: known[name].name for name in data} | results)
                self.nodes.append(replace(copy, name=f"{node.name}.float"))
                for name, result in results.items():
                    known[name] = Term(self, result, known[data[0]].dtype)
                    self._scales.update({name: self._scales[data[0]]} if known is self._real else {})

    def _integer_product(self, node: Node, given: list[Term | None]) -> Term:
        """The product in float32, and still in the units of the integers."""
        readers = (self._trace.program.nodes[at] for at in self._trace.readers.get(node.outputs[0], ()))
        left, right, left_zero, right_zero = given
        if not (left and right and all(Tag.CAST in operator(reader).tags for reader in readers)):
            raise Unfit("its sums are read as integers")
        factors = self._centred(left, left_zero, -2), self._centred(right, right_zero, _channels(node))
        return self._in_float(node, node.op.removesuffix("Integer"), list(factors))

    def _between_quantisers(self, node: Node, given: list[Term | None]) -> Term:
        """An operator whose operands come with a scale and a zero point each, and so does its result."""
        inputs: list[Term] = []
        scales: list[Term] = []
        result: list[Term | None] = []
        while given:
            term, *given = given
            if term is None:
                continue
            if dtypes.is_float(term.dtype):
                result, given = [term, *given[:1]], given[1:]
            elif term.dtype == "int32":  # a bias, whose scale is that of the product
                units = self._units.get(term.name) or term.cast("float32")
                inputs.append(units * (scales[0] * scales[1]))
            elif term.dtype == "bool":
                inputs.append(term)
            else:
                scale, zero, *given = given
                assert scale
                inputs.append(self._dequantised(term, scale, zero, _channels(node) if scales else -2))
                scales.append(scale)
        made, name = (
            self._in_float(node, node.op.removeprefix("Q").removeprefix("Linear"), inputs),
            node.outputs[0],
        )
        if not result or not result[0]:
            return made
        if name in self._exact:
            self._real[name], self._scales[name] = self._bounded(made, name), result[0]
        return replace(made.then("QuantizeLinear", *result), dtype=(result[-1] or result[0]).dtype)

    def _in_float(self, node: Node, op: str, inputs: list[Term]) -> Term:
        step = step_of(node, self._trace.program.opsets)
        if step.attributes.get("channels_last"):
            raise Unfit("its float form has the channels first")
        settings = {
            k: arg for k, arg in node.args.items() if k in step.attributes and k not in _OWN_ATTRIBUTES
        }
        made = self.op(op, *inputs, **settings)
        self.nodes[-1] = replace(self.nodes[-1], name=node.name)
        return made


def _channels(node: Node) -> int:
    """The axis along which the weights of a product may have several scales."""
    return 0 if Tag.CONVOLUTION in operator(node).tags or node.args.get("transB") else -1
