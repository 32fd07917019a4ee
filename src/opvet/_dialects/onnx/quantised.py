"""Where a graph leaves a runtime room to quantise more than is written."""

from __future__ import annotations

from ..._program import Program

_PRODUCTS = frozenset({"MatMul", "Gemm", "Conv", "ConvTranspose"})


def has_half_quantised_product(program: Program) -> bool:
    """Whether a product with a constant weight has just one of its two operands dequantised."""
    dequantised = {node.outputs[0]: node for node in program.nodes if node.op == "DequantizeLinear"}
    for node in program.nodes if dequantised else ():
        if node.op in _PRODUCTS and len(node.reads) > 1:
            data, weight = node.reads[:2]
            stored = program.inputs.get(dequantised[weight].reads[0] if weight in dequantised else weight)
            if stored and stored.constant and (data in dequantised) != (weight in dequantised):
                return True
    return False
