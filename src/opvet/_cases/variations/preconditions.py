"""What an operator asks of its operands that the reference cannot check, and a variation must keep.

An operand is free only if it is known to be: one that is not named here keeps its values.
"""

from __future__ import annotations

import random
import re
from dataclasses import replace

import numpy as np

from ..._dialects import Trait, dialect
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
# Operators that restrict an argument of one of those names.
_RESTRICTED = {
    "binary_cross_entropy": "self target weight",
    "binary_cross_entropy_with_logits": "target weight",
    "cross_entropy_loss": "target weight",
    "kl_div": "target",
    "poisson_nll_loss": "target",
    **dict.fromkeys(["soft_margin_loss", "margin_ranking_loss"], "target"),
    **dict.fromkeys(["hinge_embedding_loss", "cosine_embedding_loss"], "target"),
    **dict.fromkeys(["nll_loss", "nll_loss_nd", "nll_loss2d", "NegativeLogLikelihoodLoss"], "weight"),
    **dict.fromkeys(["bincount", "one_hot", "mvlgamma", "histogram", "histogramdd", "histc"], "self weight"),
    **dict.fromkeys(["bitwise_left_shift", "bitwise_right_shift", "__lshift__", "__rshift__"], "other"),
    **dict.fromkeys(["linspace", "logspace"], "end"),
    "ldexp": "other",
    "masked_scatter": "mask",
    "BitShift": "Y",
    "Compress": "condition",
    "TfIdfVectorizer": "X",
    "Bernoulli": "input",
}
# Operands that stop being valid when cropped or tiled: they are sorted, or describe another operand.
_ORDERED = _names("""
    sorted_sequence boundaries sorter offsets lengths bins spacing tensor_indices_or_sections batch_sizes
    sequence_lens nonpad_kv_seqlen write_indices
""")
# Operators that address storage, read at places that they do not check, or take a factorisation.
_RIGID = re.compile(
    r"as_strided|resize|^set$|^_unsafe_(masked_)?index|ctc_loss|segment_reduce|multilabel_margin|embedding_bag"
    r"|lu_solve|ldl_solve|lu_unpack|ormqr|orgqr|householder|cholesky_(solve|inverse)|tensor(inv|solve)"
    r"|_backward|fractional_max_pool|max_unpool|MaxUnpool|RoiAlign|MaxRoiPool|NonMaxSuppression|^(If|Loop|Scan)$"
)
# Operators that are only as accurate as their matrix is well conditioned, or need it positive definite.
_CONDITIONED = re.compile(
    r"^_?(linalg_)?(inv|inverse|p(inv|inverse)|solve|triangular_solve|lstsq|cholesky|s?(log)?det|eig[a-z]*"
    r"|svd[a-z]*|qr|geqrf|lu|ldl|cond|matrix_(rank|power|exp|norm)|nuclear_norm)(_[a-z_]+)?$|^Det$"
)
# Elementwise, but by a formula whose own steps overflow.
_FORMULAS = re.compile(r"^special_|gamma|^sinc$|^i0$")
# Each step of their extent is a result of its own.
_SPLITS = re.compile(r"unbind|split|chunk")
_DIVISIONS = _names("div divide floor_divide fmod remainder Div Mod")
_ONNX_MAPS = _names("""
    Abs Acos Acosh Add Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Celu Cos Cosh
    Div Elu Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Log Mish Mod Mul Neg PRelu Reciprocal Selu Shrink
    Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Swish Tan Tanh ThresholdedRelu
""")


def _stem(node: Node) -> str:
    name = node.op.removeprefix("aten.").removeprefix("_foreach_")
    return name if name.endswith("__") else name.removesuffix("_")


def is_rigid(program: Program) -> bool:
    """Whether only the shapes and values that it came with are known to be valid."""
    return any(_RIGID.search(_stem(node)) or node.args.get("assume_unique") for node in program.nodes)


def addresses_storage(program: Program) -> bool:
    """Whether its results depend on how an operand lies in memory."""
    return any(_stem(node).startswith(("as_strided", "resize", "set")) for node in program.nodes)


def is_special(program: Program) -> bool:
    """Whether it is a special function, whose series overflows or takes minutes far from zero."""
    return any(_FORMULAS.search(_stem(node)) for node in program.nodes)


def splits(program: Program) -> bool:
    return any(_SPLITS.search(_stem(node)) for node in program.nodes)


def needs_conditioning(program: Program) -> bool:
    return any(_CONDITIONED.search(_stem(node)) for node in program.nodes)


def _is_free(node: Node, slot: str, tensor: Tensor) -> bool:
    key, stem = slot.partition("[")[0], _stem(node)
    if _CONDITIONED.search(stem) or node.args.get("assume_unique") or tensor.dtype == "string":
        return False
    if key in _RESTRICTED.get(stem, "").split() or (_RIGID.search(stem) and key != "weight"):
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
    return frozenset(name for node in program.nodes for slot, name in roles.slots(node) if slot in _ORDERED)


def written_inputs(program: Program) -> frozenset[str]:
    """The values that a call writes to. One of them may be a view of any input."""
    if program.dialect != "aten":
        return frozenset()
    from ..._dialects.aten.schema import written

    slots = ((slot, name, written(node)) for node in program.nodes for slot, name in roles.slots(node))
    return frozenset(name for slot, name, keys in slots if slot.partition("[")[0] in keys)


def all_have(program: Program, trait: Trait) -> bool:
    traits = dialect(program.dialect).traits
    return all(trait in traits(node) for node in program.nodes if node.op != GRADIENT)


def maps_elements(program: Program) -> bool:
    """Whether it is one call that adds nothing up, so that only its result can overflow."""
    if len(program.nodes) > 1:
        return False
    node = program.nodes[0]
    if program.dialect == "onnx":
        return node.op in _ONNX_MAPS or all_have(program, Trait.EXACT)
    from ..._dialects.aten.schema import signature

    operands = sum(dtypes.is_float(tensor.dtype) for tensor in program.inputs.values())
    simple = signature(node).pointwise and operands <= 2 and not is_special(program)
    return simple or all_have(program, Trait.EXACT)


def promotes_first(program: Program) -> bool:
    """Whether operands of mixed dtypes are computed on in their common type. A composite may not be."""
    from ..._dialects.aten.schema import signature

    single = len(program.nodes) == 1 and (
        signature(program.nodes[0]).pointwise or "_foreach_" in program.ops[0]
    )
    return single or all_have(program, Trait.EXACT) or all_have(program, Trait.SUMS)


def divides_safely(program: Program) -> bool:
    """False for an integer division by zero, or of the least integer by −1: the processor traps on both."""
    for node in program.nodes:
        if _stem(node) not in _DIVISIONS:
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
    """A range for other values that is likely to be within the operator's domain, as the present ones are."""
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
    """With recipes for the literal values of its free inputs, which can then take any shape and type."""
    exact = all_have(program, Trait.SUMS)
    divisors = {
        name
        for node in program.nodes
        if _stem(node) in _DIVISIONS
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
    """With matrices whose singular values are all near 1; the square ones are positive definite."""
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
