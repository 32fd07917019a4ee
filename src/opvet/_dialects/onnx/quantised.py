"""Finding the places where a runtime may quantise more than the graph says."""

from __future__ import annotations

from ..._program import Program
from ..._program.operators import Tag
from ..contract import Trait
from .kernels import operator, traits


def has_half_quantised_product(program: Program) -> bool:
    """Whether a product with a constant weight has just one of its two operands dequantised."""
    dequantised = {node.outputs[0]: node for node in program.nodes if node.op == "DequantizeLinear"}
    for node in program.nodes if dequantised else ():
        multiplies = operator(node).tags & (Tag.MATRIX_PRODUCT | Tag.CONVOLUTION)
        if multiplies and Trait.SUMS in traits(node) and len(node.reads) > 1:
            data, weight = node.reads[:2]
            stored = program.inputs.get(dequantised[weight].reads[0] if weight in dequantised else weight)
            if stored and stored.constant and (data in dequantised) != (weight in dequantised):
                return True
    return False
