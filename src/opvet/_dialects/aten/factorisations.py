"""Factorisations are multiplied out, since signs, order and pivots are the implementation's to choose."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Pairs = Iterator[tuple[torch.Tensor, torch.Tensor]]
"""Products of the factors, each with what it should come to."""

_SLACK = 64  # on n·u·‖A‖, the backward error of a stable method, whose constant no library states


def _orthonormal(columns: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    product = columns.mH @ columns
    return product, torch.eye(columns.shape[-1], dtype=product.dtype).expand_as(product)


def _from_lower(matrix: torch.Tensor) -> torch.Tensor:
    """The Hermitian matrix that has this one's lower triangle."""
    return matrix.tril(-1) + matrix.tril(-1).mH + matrix.diagonal(0, -2, -1).real.diag_embed()


def _semidefinite(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    values, vectors = torch.linalg.eigh(matrix)
    return matrix, (vectors * values.clamp(min=0).unsqueeze(-2)) @ vectors.mH


def _qr(matrix: torch.Tensor, args: Mapping[str, Any], q: torch.Tensor, r: torch.Tensor) -> Pairs:
    yield r, r.triu()
    yield r.mH @ r, matrix.mH @ matrix
    if args.get("mode") != "r":
        yield q @ r, matrix
        yield _orthonormal(q)


def _reflectors(
    matrix: torch.Tensor, args: Mapping[str, Any], packed: torch.Tensor, tau: torch.Tensor
) -> Pairs:
    count = tau.shape[-1]
    q = torch.linalg.householder_product(packed[..., :count], tau)
    return _qr(matrix, {}, q, packed[..., :count, :].triu())


def _svd(
    matrix: torch.Tensor, args: Mapping[str, Any], u: torch.Tensor, s: torch.Tensor, vh: torch.Tensor
) -> Pairs:
    count = s.shape[-1]
    if args.get("compute_uv", True) and u.numel():
        yield (u[..., :count] * s.unsqueeze(-2)) @ vh[..., :count, :], matrix
        yield _orthonormal(u)
        yield _orthonormal(vh.mH)


def _eigenpairs(
    matrix: torch.Tensor, args: Mapping[str, Any], values: torch.Tensor, *vectors: torch.Tensor
) -> Pairs:
    wanted = torch.linalg.eigvals(matrix)
    gaps = (values.unsqueeze(-1) - wanted.unsqueeze(-2)).abs()
    yield values, wanted.gather(-1, gaps.argmin(-1))
    yield values.gather(-1, gaps.argmin(-2)).to(wanted.dtype), wanted
    for columns in vectors:
        if columns.numel():
            lengths = torch.linalg.vector_norm(columns, dim=-2)
            yield columns * values.unsqueeze(-2), matrix.to(columns.dtype) @ columns
            yield lengths, torch.ones_like(lengths)


def _hermitian(
    matrix: torch.Tensor, args: Mapping[str, Any], values: torch.Tensor, vectors: torch.Tensor
) -> Pairs:
    if vectors.numel():
        whole = _from_lower(matrix if args.get("UPLO", "L") == "L" else matrix.mH)
        yield vectors * values.unsqueeze(-2), whole @ vectors
        yield _orthonormal(vectors)


def _polar(matrix: torch.Tensor, args: Mapping[str, Any], u: torch.Tensor, h: torch.Tensor) -> Pairs:
    yield u @ h, matrix
    yield _orthonormal(u)
    yield _semidefinite(h)


def _square_root(matrix: torch.Tensor, args: Mapping[str, Any], root: torch.Tensor) -> Pairs:
    yield root @ root, _from_lower(matrix)
    yield _semidefinite(root)


def _plu(
    matrix: torch.Tensor, args: Mapping[str, Any], p: torch.Tensor, low: torch.Tensor, up: torch.Tensor
) -> Pairs:
    yield (p @ low if p.numel() else low) @ up, matrix
    yield low, low.tril()
    yield up, up.triu()


def _packed_lu(
    matrix: torch.Tensor, args: Mapping[str, Any], packed: torch.Tensor, pivots: torch.Tensor, *_: Any
) -> Pairs:
    return _plu(matrix, args, *torch.lu_unpack(packed, pivots))


def _ldl(
    matrix: torch.Tensor, args: Mapping[str, Any], packed: torch.Tensor, pivots: torch.Tensor, *_: Any
) -> Pairs:
    if not ((pivots.abs() >= 1) & (pivots.abs() <= matrix.shape[-1])).all():
        raise RuntimeError("a pivot is out of range")
    hermitian, lower = args.get("hermitian", False), matrix.tril(-1)
    whole = matrix.tril() + (lower.mH if hermitian else lower.mT)
    yield whole @ torch.linalg.ldl_solve(packed, pivots, whole, hermitian=hermitian), whole


@dataclass(frozen=True)
class Factorisation:
    products: Callable[..., Pairs]
    unique: tuple[int, ...] = ()  # the results that have one right value all the same

    def holds(self, args: Mapping[str, Any], factors: Sequence[torch.Tensor], roundoff: float) -> bool:
        """Whether these are factors of the call's matrix, as nearly as a stable method makes them."""
        matrix = next(value for value in args.values() if isinstance(value, torch.Tensor))
        if not matrix.numel() or not matrix.isfinite().all():
            return True
        room = _SLACK * max(matrix.shape[-2:]) * roundoff
        size = float(matrix.abs().max())
        try:
            return all(
                not got.numel()
                or bool((got - wanted).abs().max() <= room * max(size, float(wanted.abs().max())))
                for got, wanted in self.products(matrix, args, *factors)
            )
        except RuntimeError:  # pivots that are none
            return False


FACTORISATIONS: Mapping[str, Factorisation] = {
    **dict.fromkeys(["linalg_qr", "qr"], Factorisation(_qr)),
    "geqrf": Factorisation(_reflectors),
    **dict.fromkeys(["linalg_svd", "_linalg_svd"], Factorisation(_svd, (1,))),
    "svd": Factorisation(lambda matrix, args, u, s, v: _svd(matrix, args, u, s, v.mH), (1,)),
    **dict.fromkeys(["linalg_eig", "linalg_eigvals"], Factorisation(_eigenpairs)),
    **dict.fromkeys(["linalg_eigh", "_linalg_eigh"], Factorisation(_hermitian, (0,))),
    "linalg_polar": Factorisation(_polar),
    "linalg_matrix_sqrth": Factorisation(_square_root),
    "linalg_lu": Factorisation(_plu),
    **dict.fromkeys(["linalg_lu_factor", "linalg_lu_factor_ex", "_lu_with_info"], Factorisation(_packed_lu)),
    **dict.fromkeys(["linalg_ldl_factor", "linalg_ldl_factor_ex"], Factorisation(_ldl)),
}
