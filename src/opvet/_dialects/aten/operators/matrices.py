"""Matrix products, and the recurrent layers that are built on them."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from ...._program.operators import Tag
from ... import named_extents
from ...choices import Picker
from ...contract import Trait
from ..arrays import tensors_in
from ..calls import AtenCall, Tensors
from ..kernels import each_tensor
from ..preconditions import require
from ..registry import Args, declare
from ..schema import AtenSignature

_PRODUCT = Trait.SUMS | Trait.MATRIX


def _with_out_dtype(declared: AtenSignature, given: Args) -> Any:
    """The CPU has no kernels for the overloads that take `out_dtype`."""
    if "out_dtype" not in given:
        return declared.overload(**given)
    args, packet = dict(given), declared.overload.overloadpacket
    wanted, out = args.pop("out_dtype"), args.pop("out", None)
    *addend, left, right = (
        args[key].dtype for key in ("self", "mat1", "batch1", "mat2", "batch2") if key in args
    )
    promotes = wanted == torch.float32 and left in (torch.float16, torch.bfloat16)
    if left != right or not (promotes or wanted == left) or not {left, wanted}.issuperset(addend):
        raise RuntimeError(f"{packet.__name__} of {left} and {right} cannot give out_dtype {wanted}")
    promoted = {key: each_tensor(lambda tensor: tensor.to(wanted), value) for key, value in args.items()}
    return packet.default(**promoted) if out is None else packet.out(**promoted, out=out)


def _unread_products(call: AtenCall, picker: Picker) -> Tensors:
    """With `alpha=0`, BLAS does not read the matrices. A plain loop does, and so passes their NaNs on."""
    if call.arg("alpha") != 0:
        return {}
    unread = call.again(lambda operand: operand.nan_to_num(0, 0, 0), self=call.args["self"].clone())[0]
    read = torch.where(call.again(alpha=1, beta=0)[0].isfinite(), unread, torch.nan)
    return {0: call.one_of(picker, 0, unread, read)}


def _product(names: str, left: str, tags: Tag = Tag.WRAPS, **fields: Any) -> None:
    """Declare products that sum over the last axis of the operand `left`."""
    declare(
        names,
        _PRODUCT,
        tags | Tag.MATRIX_PRODUCT,
        terms=lambda args: math.prod(args[left].shape[-1:]),
        **fields,
    )


_matmul = partial(_product, family="matmul")
_by_mat2 = partial(_matmul, stock=_with_out_dtype, renames={"other": "mat2"})
_with_addend = partial(_matmul, stock=_with_out_dtype, bias="self", choices=_unread_products)
_by_mat2("mm", "self", roles=named_extents.product("self", "mat2.shape[-1]"), weights=("mat2",))
_by_mat2("bmm", "self", roles=named_extents.batched_product("self", "mat2"))
_matmul("matmul", "self", roles=named_extents.batched_product("self", "other"), renames={"mat2": "other"})
_matmul("linear", "input", roles=named_extents.product("input", "(1, *weight.shape)[-2]"))
_with_addend("addmm", "mat1", roles=named_extents.product("mat1", "mat2.shape[-1]"), weights=("self", "mat2"))
_with_addend("baddbmm", "batch1", roles=named_extents.batched_product("batch1", "batch2"))
_product("addmv", "mat", bias="self", choices=_unread_products)
_product("mv dot", "self")
_product("linalg_matmul vdot inner _int_mm", "self", Tag.NONE)
declare("addr outer", tags=Tag.WRAPS)

# These store one product, or one part of the sum, before they make the next.
declare("addbmm", _PRODUCT | Trait.STAGED, Tag.WRAPS, bias="self", choices=_unread_products)
declare("einsum tensordot bilinear", _PRODUCT | Trait.STAGED)
declare("linalg_multi_dot", _PRODUCT | Trait.STAGED, needs_finite=True)


def _layers_fit(gates: int, args: Args) -> None:
    """What `torch.nn.RNNBase` makes sure of. The CPU would broadcast, where cuDNN refuses or misreads."""
    if "input" not in args:  # a packed sequence
        return
    x, states = args["input"], list(tensors_in(args["hx"]))
    require(states and all(each.dim() == 3 for each in (x, *states)), "the input and states have three axes")
    directions, outputs, hidden = 1 + args["bidirectional"], states[0].shape[2], states[-1].shape[2]
    leading = args["num_layers"] * directions, x.shape[0 if args["batch_first"] else 1]
    require(all(state.shape[:2] == leading for state in states), "a state has another batch or other layers")
    rows, wanted = gates * hidden, []
    for layer in range(args["num_layers"]):
        own = [(rows, outputs * directions if layer else x.shape[2]), (rows, outputs)]
        wanted += [
            *own,
            *[(rows,)] * 2 * args["has_biases"],
            *[(outputs, hidden)] * (outputs != hidden),
        ] * directions
    require([each.shape for each in args["params"]] == wanted, "the weights do not fit the input and states")


_RECURRENT = Trait.MATRIX | Trait.APPROXIMATED
declare("lstm", _RECURRENT, check=partial(_layers_fit, 4))
declare("gru", _RECURRENT, check=partial(_layers_fit, 3))
declare("rnn_tanh rnn_relu", _RECURRENT, check=partial(_layers_fit, 1))
declare("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", _RECURRENT)
