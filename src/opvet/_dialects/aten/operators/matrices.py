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
from ..calls import AtenCall, Tensors
from ..kernels import each_tensor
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

declare(
    "lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell",
    Trait.MATRIX | Trait.APPROXIMATED,
)
