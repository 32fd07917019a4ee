"""Solvers, inverses, determinants and factorisations."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from ...._errors import NoReference
from ...._program.operators import Tag
from ...contract import Trait
from .. import factorisations
from ..calls import AtenCall, Tensors
from ..factorisations import Factorisation
from ..kernels import widen
from ..preconditions import require
from ..registry import Args, declare

# No kernel works in half precision, so each counts as fused.
_solver = partial(declare, tags=Tag.CONDITIONED, fused=True, factorises=True, needs_finite=True)


def _pivots_exist(args: Args) -> None:
    rows, pivots = args["LD"].shape[-1], args["pivots"].abs()
    require(((pivots >= 1) & (pivots <= rows)).all(), "a pivot is out of range")
    require(pivots.shape == args["LD"].shape[:-1], "there is not one pivot for each row")
    paired = args["pivots"] < 0  # a block of 2×2 has two negative pivots, side by side
    half_open = paired.cumsum(-1) % 2 == 1
    require(not (half_open & ~paired).any() and not half_open[..., -1:].any(), "a block lacks its second row")


def _positive_definite(args: Args) -> None:
    matrix = args["self"].detach()
    if matrix.numel():
        values = torch.linalg.eigvalsh(widen(matrix))
        rounding = matrix.shape[-1] * torch.finfo(matrix.dtype).eps * values[..., -1]
        if not (values[..., 0] > rounding).all():
            raise NoReference("it has a result only for a matrix that is clearly positive definite")


def _exponent_unknown(call: AtenCall) -> Tensors:
    """Scaling and squaring errs by u·‖A‖ in the exponent. Once that reaches 1, no digit is sure."""
    norm = call.args["self"].abs().sum(-1, keepdim=True).sum(-2, keepdim=True) / call.args["self"].shape[-1]
    return {0: (norm * call.roundoff >= 1).expand_as(call.results[0])}


def _roundoff(call: AtenCall) -> float:
    return min(call.roundoff, 2.0**-24)  # no kernel works in half precision


def _inverse_unknown(call: AtenCall) -> Tensors:
    """Elimination errs by u·‖|A⁻¹||A|‖. Once that reaches 1, no digit is sure."""
    matrix, inverse = call.args.get("A", call.args.get("self")), call.results[0]
    if not inverse.numel():
        return {}
    if "tensorinv" in call.node.op:
        order = math.isqrt(inverse.numel())
        matrix, inverse = matrix.reshape(order, order), inverse.reshape(order, order)
    condition = (inverse.abs() @ matrix.abs()).sum(-1, keepdim=True).amax(-2, keepdim=True)
    return {0: (condition * _roundoff(call) >= 1).expand_as(inverse).reshape(call.results[0].shape)}


def _keeps_noise(call: AtenCall) -> Tensors:
    """With its default `rcond`, `pinverse` inverts singular values that are only rounding errors."""
    if not call.results[0].numel() or call.arg("rcond") >= _roundoff(call):
        return {}
    values = torch.linalg.svdvals(call.args["self"].detach())
    lost = values[..., -1] < _roundoff(call) * values[..., 0]
    return {0: lost[..., None, None].expand_as(call.results[0])}


declare("linalg_* _linalg_* _spsolve", needs_finite=True)
declare("linalg_matrix_rank", tags=Tag.CONDITIONED, needs_finite=True)
declare("orgqr", tags=Tag.RIGID, needs_finite=True)
_solver(
    """
    det logdet slogdet linalg_det linalg_slogdet _linalg_det _linalg_slogdet linalg_cond linalg_matrix_norm
    cholesky linalg_cholesky* triangular_solve linalg_solve* _linalg_solve_ex
    """
)
_solver("nuclear_norm matrix_exp_backward", needs_finite=False)
_solver("inverse linalg_inv*", undefined=_inverse_unknown)
_solver("pinverse", by_norm=True, undefined=_keeps_noise)
_solver("linalg_pinv linalg_lstsq linalg_svdvals linalg_eigvalsh _linalg_eigvals", by_norm=True)
_solver("linalg_matrix_exp", fused=False, undefined=_exponent_unknown)
_solver("linalg_matrix_power", Trait.MATRIX, fused=False)
_solver("matrix_exp", fused=False, undefined=_exponent_unknown, needs_finite=False)
_solver("matrix_power", Trait.MATRIX, fused=False, needs_finite=False)

# These take the factors of an earlier factorisation, or a tensor that must be invertible.
_solver("ormqr linalg_householder_product linalg_tensorsolve", tags=Tag.RIGID)
_solver("linalg_tensorinv", tags=Tag.RIGID, undefined=_inverse_unknown)
_from_factors = partial(_solver, tags=Tag.CONDITIONED | Tag.RIGID)
_from_factors("cholesky_inverse cholesky_solve _cholesky_solve_helper lu_solve linalg_lu_solve lu_unpack")
_from_factors("linalg_ldl_solve", check=_pivots_exist)


def _factorisation(names: str, how: Factorisation, **fields: Any) -> None:
    _solver(names, open_factors=True, choices=how.choose, undefined=factorisations.undefined, **fields)


_factorisation("qr linalg_qr", factorisations.QR)
_factorisation("geqrf", factorisations.REFLECTORS)
_factorisation("svd", factorisations.SVD_WITH_COLUMNS, by_norm=True)
_factorisation("linalg_svd _linalg_svd", factorisations.SVD, by_norm=True)
_factorisation("linalg_eig linalg_eigvals", factorisations.EIGENPAIRS, by_norm=True)
_factorisation("linalg_eigh _linalg_eigh", factorisations.HERMITIAN, by_norm=True)
_factorisation("linalg_polar", factorisations.POLAR, tags=Tag.NONE)
_factorisation("linalg_matrix_sqrth", factorisations.SQUARE_ROOT, tags=Tag.NONE, check=_positive_definite)
_factorisation("linalg_lu", factorisations.PLU, by_element=True)
_factorisation(
    "linalg_lu_factor linalg_lu_factor_ex _lu_with_info", factorisations.PACKED_LU, by_element=True
)
_factorisation("linalg_ldl_factor linalg_ldl_factor_ex", factorisations.LDL)
