"""The rules on operands that a variation must keep, because the reference cannot check them.

An input is *free* if it may hold any values. Only the arguments that are listed here can be free.
"""

from __future__ import annotations

import random
from dataclasses import replace

import numpy as np

from ..._dialects import Tag, Trait, dialect, has_tag, operator_of
from ..._program import GRADIENT, Node, Program, Recipe, Tensor, dtypes, edits, roles


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Arguments that hold data, in both dialects.
_DATA = _names("""
    self other input weight bias mat mat1 mat2 vec vec1 vec2 batch1 batch2 tensor tensor1 tensor2 tensors
    src source values value x y x1 x2 input1 input2 query key end exponent condition mask min max
    running_mean elements test_elements real imag grad_output grad_outputs prepend append matrices
    per_sample_weights anchor positive negative params hx w_ih w_hh b_ih b_hh
    X Y A B C W R Q V a b w data data_0 inputs Inputs updates slope Scale input_mean scores
""")
_FLOAT_DATA = _names("target K")  # as integers these are classes and a count
# Operands that stop being valid when cropped or tiled: they are sorted, or describe another operand.
_ORDERED = _names("""
    sorted_sequence boundaries sorter offsets lengths bins spacing tensor_indices_or_sections batch_sizes
    sequence_lens nonpad_kv_seqlen write_indices
""")


def is_rigid(program: Program) -> bool:
    """Whether the call must keep its shapes and values, because its kernels do not check them."""
    return has_tag(program, Tag.RIGID) or any(node.args.get("assume_unique") for node in program.nodes)


def _is_free(node: Node, slot: str, tensor: Tensor) -> bool:
    key, own = slot.partition("[")[0], operator_of(node)
    if Tag.CONDITIONED in own.tags or node.args.get("assume_unique") or tensor.dtype == "string":
        return False
    if key in own.restricted or (Tag.RIGID in own.tags and key != "weight"):
        return False
    return key in _DATA or (key in _FLOAT_DATA and dtypes.is_float(tensor.dtype))


def free_inputs(program: Program) -> list[str]:
    """The inputs that may hold any values of their type."""
    bound = {
        name
        for node in program.nodes
        for slot, name in roles.slots(node)
        if name in program.inputs and not (node.op == GRADIENT or _is_free(node, slot, program.inputs[name]))
    }
    return [name for name in roles.data_inputs(program) if name not in bound]


def ordered_inputs(program: Program) -> frozenset[str]:
    """The inputs that must not be cropped or repeated."""
    return frozenset(name for node in program.nodes for slot, name in roles.slots(node) if slot in _ORDERED)


def written_inputs(program: Program) -> frozenset[str]:
    """The values that a call writes to. One of them may be a view of any input."""
    written = dialect(program.dialect).written
    slots = ((slot, name, written(node)) for node in program.nodes for slot, name in roles.slots(node))
    return frozenset(name for slot, name, keys in slots if slot.partition("[")[0] in keys)


def all_have(program: Program, trait: Trait) -> bool:
    traits = dialect(program.dialect).traits
    return all(trait in traits(node) for node in program.nodes if node.op != GRADIENT)


def maps_elements(program: Program) -> bool:
    """Whether it is one call that adds nothing up, so that only its result can overflow."""
    if len(program.nodes) > 1:
        return False
    operands = sum(dtypes.is_float(tensor.dtype) for tensor in program.inputs.values())
    in_steps = operands > 2 or has_tag(program, Tag.SPECIAL_FUNCTION | Tag.STEPS_OVERFLOW)
    simple = has_tag(program, Tag.ELEMENTWISE) and not in_steps
    return simple or all_have(program, Trait.EXACT)


def promotes_first(program: Program) -> bool:
    """Whether operands of mixed dtypes are computed on in their common type. A composite may not be."""
    single = len(program.nodes) == 1 and has_tag(program, Tag.ELEMENTWISE | Tag.ON_LISTS)
    return single or all_have(program, Trait.EXACT) or all_have(program, Trait.SUMS)


def divides_safely(program: Program) -> bool:
    """False for an integer division by zero, or of the least integer by −1: the processor traps on both."""
    for node in program.nodes:
        if Tag.DIVISION not in operator_of(node).tags:
            continue
        operands = [program.inputs.get(name) for _, name in roles.slots(node)][:2]
        if any(operand is None or not dtypes.is_integer(operand.dtype) for operand in operands):
            continue
        dividend, *divisor = (operand.values for operand in operands if operand)
        divisors = divisor[0] if divisor else np.asarray(node.args.get("other", dividend))
        least = dtypes.integer_range(dtypes.name_of(dividend.dtype))[0]
        if (divisors == 0).any() or (least < 0 and (divisors == -1).any() and (dividend == least).any()):
            return False
    return True


def span(tensor: Tensor) -> tuple[float, float]:
    """A range for new values of a tensor. It follows the present ones, to stay in the operator's domain."""
    if isinstance(tensor.data, Recipe) and tensor.data.kind in ("uniform", "distinct"):
        return tensor.data.low, tensor.data.high
    values = dtypes.widen(tensor.values).real.astype(np.float64)
    values = values[np.abs(values) < 100]
    if not values.size:
        return -2, 2
    low, high = float(values.min()), float(values.max())
    if high - low > 0.25:
        return low, high
    return (low / 2, high) if low > 0 else (low - 0.5, high + 0.5)


def refilled(program: Program, rng: random.Random) -> Program:
    """Replace the literal values of the free inputs by recipes, which fit any shape and dtype."""
    exact = all_have(program, Trait.SUMS)
    divisors = {
        name
        for node in program.nodes
        if Tag.DIVISION in operator_of(node).tags
        for _, name in list(roles.slots(node))[1:2]
    }
    changed = {}
    for name in free_inputs(program):
        tensor, seed = program.inputs[name], rng.getrandbits(24)
        if isinstance(tensor.data, Recipe):
            continue
        if name in divisors:
            recipe = Recipe("uniform", seed, 1, 7)
        elif exact:
            recipe = Recipe("signs", seed)
        elif dtypes.is_float(tensor.dtype) and not tensor.dtype.startswith("complex"):
            recipe = Recipe("uniform", seed, *span(tensor))
        else:
            recipe = Recipe("normal", seed)
        changed[name] = edits.with_values(tensor, recipe)
    return edits.with_inputs(program, changed)


def conditioned(program: Program, seed: int) -> Program:
    """Replace the matrices by well-conditioned ones. The square ones are positive definite."""
    changed: dict[str, Tensor] = {}
    for name, tensor in program.inputs.items():
        if len(tensor.shape) >= 2 and dtypes.is_float(tensor.dtype) and tensor.size:
            rows, columns = tensor.shape[-2:]
            noise = Recipe("normal", seed + len(changed)).build(tensor.shape, "float64")
            if rows == columns:
                noise = (noise + noise.swapaxes(-1, -2)) / 2
            values = np.eye(rows, columns) * np.geomspace(0.7, 1.4, columns) + noise / (
                8 * max(rows, columns) ** 0.5
            )
            changed[name] = replace(tensor, data=dtypes.convert(values, tensor.dtype), private=False)
    return edits.with_inputs(program, changed)
