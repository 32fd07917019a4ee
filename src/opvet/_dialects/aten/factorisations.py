"""Checking a factorisation by multiplying it out. Each implementation chooses signs, order and pivots."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..choices import Picker
from .arrays import is_float
from .calls import AtenCall, Tensors

Pairs = Iterator[tuple[torch.Tensor, ...]]
"""Each item is a product of the factors and what it should equal. A third tensor gives the error's scale."""

_SLACK = 64  # on n·u·‖A‖, the backward error of a stable method, whose constant no library states
_SINGLE = 2.0**-24  # no factorisation is computed in less
_VISIBLE = 2.0**-10
_BALANCING_STEPS = 32
_WORST_CONDITION = 256  # times the usual room, for an eigenvalue that is all but defective


def _rooms(matrix: torch.Tensor, call: AtenCall) -> tuple[float, float]:
    """The error up to which factors are right, and that up to which they may be.

    The second covers a large matrix, rounded factors, and a matrix that the backend itself computed.
    """
    own = _SLACK * max(matrix.shape[-2:]) * min(call.roundoff, _SINGLE)
    return min(own, _VISIBLE), own + (4 if call.alone else 16) * call.roundoff


def _by_matrix(flags: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    """A flag for each matrix of a batch, spread over that matrix's part of a factor."""
    return flags.reshape((*flags.shape, *[1] * (factor.dim() - flags.dim()))).expand_as(factor)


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


def _q_alone(matrix: torch.Tensor, args: Mapping[str, Any], q: torch.Tensor, r: torch.Tensor) -> Pairs:
    return _qr(matrix, args, q, (q.mH @ matrix).triu())


def _r_alone(matrix: torch.Tensor, args: Mapping[str, Any], q: torch.Tensor, r: torch.Tensor) -> Pairs:
    return _qr(matrix, {"mode": "r"}, q, r)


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


def _singular_vectors(matrix: torch.Tensor, values: torch.Tensor, columns: torch.Tensor) -> Pairs:
    """Check the left singular vectors without the right ones."""
    first, square = columns[..., : values.shape[-1]], matrix @ matrix.mH
    yield first * values.unsqueeze(-2) ** 2, square @ first, square
    yield _orthonormal(columns)


def _balancing(matrix: torch.Tensor) -> torch.Tensor:
    """The column d for which each row of diag(d)⁻¹·A·diag(d) is about as long as its column."""
    sizes = matrix.abs() / matrix.abs().amax((-2, -1), keepdim=True).clamp(min=1e-300)
    scales = torch.ones_like(sizes[..., :1])
    for _ in range(_BALANCING_STEPS):
        balanced = sizes * scales.mT / scales
        rows, columns = (each.norm(dim=-1, keepdim=True) for each in (balanced, balanced.mT))
        scales = scales * torch.where(rows * columns > 0, rows / columns, 1) ** 0.25
    return scales


def _residuals(matrix: torch.Tensor, values: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """The share by which each eigenvector misses the matrix, as it is or more or less balanced.

    LAPACK balances a badly scaled matrix first, and is stable only for what it then has.
    """
    missed = (matrix.to(columns.dtype) @ columns - columns * values.unsqueeze(-2)).abs()

    def share(scales: torch.Tensor) -> torch.Tensor:
        norm = (matrix.abs() * scales.mT / scales).amax((-2, -1)).unsqueeze(-1)
        return (missed / scales).amax(-2) / (norm * (columns / scales).norm(dim=-2)).clamp(min=1e-300)

    scales = _balancing(matrix)
    return torch.stack([share(scales**power) for power in (0, 0.5, 1)]).amin(0)


def _eigenpairs(
    matrix: torch.Tensor, args: Mapping[str, Any], values: torch.Tensor, *vectors: torch.Tensor
) -> Pairs:
    wanted, basis = torch.linalg.eig(matrix)
    # An eigenvalue moves by its condition number times the error. The slack covers the usual ones.
    condition = torch.linalg.inv_ex(basis).inverse.abs().square().sum(-1).sqrt().nan_to_num(torch.inf)
    excess = (condition / (8 * matrix.shape[-1])).clamp(1, _WORST_CONDITION)
    gaps = (values.unsqueeze(-1) - wanted.unsqueeze(-2)).abs() / excess.unsqueeze(-2)
    for axis in (-1, -2):  # each value is one of the matrix's, and none of those is left out
        yield gaps.amin(axis), torch.zeros_like(excess), matrix
    for columns in vectors:
        if columns.numel():
            lengths = torch.linalg.vector_norm(columns, dim=-2)
            yield lengths, torch.ones_like(lengths)
            yield _residuals(matrix, values, columns), torch.zeros_like(lengths), torch.ones_like(lengths)


def _hermitian(
    matrix: torch.Tensor, args: Mapping[str, Any], values: torch.Tensor, vectors: torch.Tensor
) -> Pairs:
    if vectors.numel():
        whole = _from_lower(matrix if args.get("UPLO", "L") == "L" else matrix.mH)
        yield vectors * values.unsqueeze(-2), whole @ vectors, whole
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
    yield low, low.tril(-1) + torch.eye(*low.shape[-2:], dtype=low.dtype)
    if p.numel():
        yield p, (p.real > 0.5).to(p.dtype)
        yield _orthonormal(p)
    yield up, up.triu()


def _packed_lu(
    matrix: torch.Tensor,
    args: Mapping[str, Any],
    packed: torch.Tensor,
    pivots: torch.Tensor,
    *infos: torch.Tensor,
) -> Pairs:
    yield from _plu(matrix, args, *torch.lu_unpack(packed, pivots))
    for info in infos:  # it counts to a pivot that is 0
        zeros = packed.diagonal(0, -2, -1) == 0
        at = (info.long() - 1).clamp(0, zeros.shape[-1] - 1).unsqueeze(-1)
        right = torch.where(info == 0, ~zeros.any(-1), zeros.gather(-1, at).squeeze(-1) & (info > 0))
        yield right.double(), torch.ones(right.shape, dtype=torch.float64)


def _error_by_element(
    matrix: torch.Tensor, roundoff: float, p: torch.Tensor, low: torch.Tensor, up: torch.Tensor
) -> torch.Tensor:
    """Elimination errs by a share of each element's own terms, so a large one lends the others no room."""
    low = p @ low if p.numel() else low
    # A multiplier may underflow, and does so soon in float16.
    tiny = 2.0**-14 if roundoff == torch.finfo(torch.float16).eps / 2 else 2.0**-100
    floor = tiny * matrix.abs().amax((-2, -1), keepdim=True).clamp(min=1)
    return ((low @ up - matrix).abs() / (low.abs() @ up.abs() + floor)).amax((-2, -1))


def _ldl(
    matrix: torch.Tensor, args: Mapping[str, Any], packed: torch.Tensor, pivots: torch.Tensor, *_: Any
) -> Pairs:
    if not ((pivots.abs() >= 1) & (pivots.abs() <= matrix.shape[-1])).all():
        raise RuntimeError("a pivot is out of range")
    hermitian, lower = args.get("hermitian", False), matrix.tril(-1)
    whole = matrix.tril() + (lower.mH if hermitian else lower.mT)
    yield whole @ torch.linalg.ldl_solve(packed, pivots, whole, hermitian=hermitian), whole


Random = np.random.Generator


def _phases(like: torch.Tensor, count: int, random: Random) -> torch.Tensor:
    """A sign for each of `count` columns, or for complex numbers a phase."""
    turns = torch.from_numpy(random.random((*like.shape[:-2], 1, count)))
    return torch.exp(2j * torch.pi * turns) if like.is_complex() else (turns - 0.5).sign()


def _turned(columns: torch.Tensor, phases: torch.Tensor, random: Random) -> torch.Tensor:
    """The first columns times their phases. Those after them only fill the space, in any basis."""
    count = phases.shape[-1]
    spare = columns.shape[-1] - count
    basis = torch.linalg.qr(torch.from_numpy(random.normal(size=(spare, spare)))).Q.to(columns.dtype)
    rest = columns[..., count:] @ basis * _phases(columns, spare, random)
    return torch.cat([columns[..., :count] * phases, rest], -1)


def _vary_qr(random: Random, q: torch.Tensor, r: torch.Tensor) -> list[torch.Tensor]:
    phases = _phases(r, r.shape[-2], random)
    return [_turned(q, phases[..., : min(r.shape[-2:])], random) if q.numel() else q, r * phases.mH]


def _vary_svd(random: Random, u: torch.Tensor, s: torch.Tensor, v: torch.Tensor) -> list[torch.Tensor]:
    phases = _phases(u, s.shape[-1], random)
    return [_turned(u, phases, random), s, _turned(v, phases, random)]


def _vary_svd_with_rows(
    random: Random, u: torch.Tensor, s: torch.Tensor, vh: torch.Tensor
) -> list[torch.Tensor]:
    u, s, v = _vary_svd(random, u, s, vh.mH)
    return [u, s, v.mH]


def _vary_signs(random: Random, values: torch.Tensor, *vectors: torch.Tensor) -> list[torch.Tensor]:
    return [values, *(each * _phases(each, each.shape[-1], random) for each in vectors)]


def _vary_order(random: Random, *factors: torch.Tensor) -> list[torch.Tensor]:
    order = torch.from_numpy(random.permutation(factors[0].shape[-1]))
    return _vary_signs(random, *(each[..., order] if each.numel() else each for each in factors))


@dataclass(frozen=True)
class Factorisation:
    """How to check one kind of factors, and how to make other right ones."""

    products: Callable[..., Pairs]
    unique: tuple[int, ...] = ()  # the results that have one right value all the same
    vary: Callable[..., list[torch.Tensor]] | None = None  # gives other factors of the same matrix
    # By a factor's place, the products that check it when the other factors are no outputs.
    alone: Mapping[int, Callable[..., Pairs]] = field(default_factory=dict)
    triangles: Callable[..., Sequence[torch.Tensor]] | None = None  # gives P, L and U of an elimination

    def choose(self, call: AtenCall, picker: Picker) -> Tensors:
        """Allow any factors that multiply out to the matrix."""
        key, matrix = next(item for item in call.args.items() if isinstance(item[1], torch.Tensor))
        filled = [at for at, result in enumerate(call.results) if at not in self.unique and result.numel()]
        if not matrix.numel() or not any(call.used[place] for place in filled):
            return {}
        shown = [place for place in filled if call.actual[place] is not None]
        hidden = [place for place in filled if place not in shown]
        needed = any(call.used[place] or call.results[place].requires_grad for place in hidden)
        if hidden and (needed or shown[0] not in self.alone):
            # A stable method gives the factors of a matrix nearby. That matters for nearly equal values.
            random = picker.random()
            size = matrix.abs().amax((-2, -1), keepdim=True).nan_to_num(0, 0).clamp(min=1e-150)
            error = torch.from_numpy(random.uniform(-1, 1, matrix.shape)) * size * 4 * call.roundoff
            nearby = call.again(**{key: matrix + error})
            if self.vary is _vary_order and len(nearby) == 1 and call.results[0].requires_grad:
                # Backward has eigenvectors that no result shows, and those keep their order.
                order = torch.from_numpy(random.permutation(matrix.shape[-1]))
                call.results[0].register_hook(lambda gradient: gradient[..., order.argsort()])
                return {0: nearby[0][..., order]}
            return dict(enumerate(self.vary(random, *nearby) if self.vary else nearby))
        factors = [
            result if actual is None else actual.to(result.dtype)
            for result, actual in zip(call.results, call.actual, strict=True)
        ]
        alone = shown[0] if hidden else None
        error = self.error(call.args, factors, alone)
        sure, most = _rooms(matrix, call)
        holds = error <= most
        if self.triangles and call.alone and holds.any():
            holds &= _error_by_element(matrix, call.roundoff, *self.triangles(*factors)) <= most
        picker.tolerated |= bool((holds & (error > sure)).any())
        return {
            place: torch.where(_by_matrix(holds, factors[place]), factors[place], call.results[place])
            for place in shown
        }

    def error(
        self, args: Mapping[str, Any], factors: Sequence[torch.Tensor], alone: int | None = None
    ) -> torch.Tensor:
        """For each of the call's matrices, the share by which these factors miss it."""
        matrix = next(value for value in args.values() if isinstance(value, torch.Tensor))
        batch = matrix.shape[:-2]
        products = self.products if alone is None else self.alone[alone]
        found = torch.zeros(batch, dtype=torch.float64)

        def largest(values: torch.Tensor) -> torch.Tensor:
            return values.abs().reshape(*batch, -1).amax(-1)

        def cleared(values: torch.Tensor) -> torch.Tensor:
            """LAPACK refuses a whole batch for one NaN."""
            return values.nan_to_num(0, 0, 0) if is_float(values.dtype) else values

        for each in (matrix, *factors):
            if each.numel():
                found = found.masked_fill(~largest(each).isfinite(), torch.inf)
        try:
            for got, wanted, *scale in products(cleared(matrix), args, *map(cleared, factors)):
                if got.numel():
                    share = largest(got - wanted) / largest(scale[0] if scale else wanted).clamp(min=1e-300)
                    found = torch.maximum(found, share)
        except RuntimeError:  # the pivots are not valid
            found.fill_(torch.inf)
        return found


def undefined(call: AtenCall) -> Tensors:
    """Mask the factors of each matrix that is not all finite. PyTorch leaves them undefined."""
    matrix = next(value for value in call.args.values() if isinstance(value, torch.Tensor))
    lost = ~matrix.isfinite().all(-1).all(-1)
    return {place: _by_matrix(lost, result) for place, result in enumerate(call.results) if result.numel()}


_U_ALONE = {0: lambda matrix, args, u, s, v: _singular_vectors(matrix, s, u)}
SVD = Factorisation(
    _svd,
    (1,),
    _vary_svd_with_rows,
    {**_U_ALONE, 2: lambda matrix, args, u, s, vh: _singular_vectors(matrix.mH, s, vh.mH)},
)
SVD_WITH_COLUMNS = Factorisation(
    lambda matrix, args, u, s, v: _svd(matrix, args, u, s, v.mH),
    (1,),
    _vary_svd,
    {**_U_ALONE, 2: lambda matrix, args, u, s, v: _singular_vectors(matrix.mH, s, v)},
)
QR = Factorisation(_qr, (), _vary_qr, {0: _q_alone, 1: _r_alone})
REFLECTORS = Factorisation(_reflectors)
EIGENPAIRS = Factorisation(_eigenpairs, vary=_vary_order)
HERMITIAN = Factorisation(_hermitian, (0,), _vary_signs)
POLAR = Factorisation(_polar)
SQUARE_ROOT = Factorisation(_square_root)
PLU = Factorisation(_plu, triangles=lambda *factors: factors)
PACKED_LU = Factorisation(_packed_lu, triangles=lambda packed, pivots, *_: torch.lu_unpack(packed, pivots))
LDL = Factorisation(_ldl)
