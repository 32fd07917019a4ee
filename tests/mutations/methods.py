"""Other sound ways to compute the operators that models spend their time in, on short and on long sums."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from opvet._dialects.aten.arrays import from_numpy, to_numpy
from opvet._dialects.aten.record import record

from .samples import PYTORCH, VALUES, Sample, reshaped

TF32 = replace(PYTORCH, matrix={"float32": "tfloat32"})


def _chain(terms):
    """Along the first axis, one after another, in float32."""
    return torch.from_numpy(np.cumsum(terms.numpy(), 0, np.float32)[-1:])[0]


def _fused(a, b):
    total = torch.zeros(len(a), b.shape[1])
    for column, row in zip(a.T.double(), b.double(), strict=True):
        total = (total + column[:, None] * row).float()
    return total


def _tf32(x, nearest):
    return ((x.view(torch.int32) + (0x1000 if nearest else 0)) & ~0x1FFF).view(torch.float32)


def _by_fft(x, w):
    size = [extent + 2 for extent in x.shape[-2:]]
    spectra = torch.fft.rfft2(F.pad(x, (1, 1, 1, 1))), torch.fft.rfft2(w, size).conj()
    return torch.fft.irfft2(torch.einsum("...chw,ochw->...ohw", *spectra), size)[..., :-2, :-2]


def _by_winograd(x, w):
    """F(2×2, 3×3)."""
    b = torch.tensor([[1.0, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
    g = torch.tensor([[1.0, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
    a = torch.tensor([[1.0, 1, 1, 0], [0, 1, -1, -1]])
    tiles = F.pad(x, (1, 1, 1, 1)).unfold(-2, 4, 2).unfold(-2, 4, 2)
    products = torch.einsum("...cyxij,ocij->...oyxij", b @ tiles @ b.T, g @ w @ g.T)
    return (a @ products @ a.T).transpose(-3, -2).flatten(-4, -3).flatten(-2)


def _softmax_by_exp2(x):
    powers = ((x - x.amax(-1, keepdim=True)) * 1.4426950408889634).exp2()
    return powers * _chain(powers.T).reciprocal()[:, None]


def _norm_in_chains(x):
    centred = x - (_chain(x.T) / x.shape[1])[:, None]
    return centred * (_chain(centred.T**2) / x.shape[1] + 1e-5).rsqrt()[:, None]


def _flash(q, k, v, dtype):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    return powers.to(dtype).float() @ v / powers.sum(-1, keepdim=True)


def _convolution(x, w):
    return F.conv2d(x, w, padding=1)


_PRODUCT = {
    "one chain": lambda a, b: _chain(a.T[:, :, None] * b[:, None]),
    "backwards": lambda a, b: a.flip(1) @ b.flip(0),
    "split in three": lambda a, b: sum(a[:, part::3] @ b[part::3] for part in range(3)),
    "FMA": _fused,
}
_SUM = {"one chain": lambda x: _chain(x.T), "backwards": lambda x: _chain(x.T.flip(0))}
_MEAN = {"scaled first": lambda x: _chain(x.T / x.shape[1])}
_CONVOLUTION = {"FFT": _by_fft, "Winograd": _by_winograd}


def _subjects(terms, dtype):
    """The family, the function, its operands' shapes, its variants, and whether TF32 is on."""
    rows, channels = (6, terms), max(terms // 64, 2)
    yield "matrix", torch.mm, [rows, (terms, 9)], _PRODUCT, False
    yield "reduction", lambda x: x.sum(1), [(6, terms * 16)], _SUM, False
    yield "reduction", lambda x: x.mean(1), [(6, terms * 16)], _MEAN, False
    yield "softmax", lambda x: x.softmax(1), [rows], {"exp2": _softmax_by_exp2}, False
    yield "normalisation", lambda x: F.layer_norm(x, [terms]), [rows], {"chains": _norm_in_chains}, False
    keys, flash = (1, 2, terms, 16), {"flash": partial(_flash, dtype=dtype)}
    yield "attention", F.scaled_dot_product_attention, [(1, 2, 5, 16), keys, keys], flash, False
    for batch in ((2,), ()):
        shapes = [(*batch, channels, 10, 12), (3, channels, 3, 3)]
        yield "convolution", _convolution, shapes, _CONVOLUTION, False
    if dtype is torch.float32:
        for family, function, shapes in (
            ("matrix", torch.mm, [rows, (terms, 9)]),
            ("convolution", _convolution, [(2, channels, 10, 12), (3, channels, 3, 3)]),
        ):
            variants = {
                label: lambda a, b, f=function, n=nearest: f(_tf32(a, n), _tf32(b, n))
                for label, nearest in (("TF32", True), ("truncated TF32", False))
            }
            yield family, function, shapes, variants, True


def _computed(variant, inputs):
    return to_numpy(variant(*(x.float() for x in inputs)).to(inputs[0].dtype).contiguous())


def of_methods(seed=0):
    generator = np.random.default_rng(seed)
    for name in ("float32", "float16", "bfloat16"):
        for terms, length in ((40, ""), (2048, "long ")):
            for family, function, shapes, variants, tf32 in _subjects(terms, getattr(torch, name)):
                for kind in VALUES:
                    arrays = [
                        reshaped(generator.standard_normal(shape), "even" if place else kind, name, generator)
                        for place, shape in enumerate(shapes)
                    ]
                    inputs = tuple(map(from_numpy, arrays))
                    own = {label: partial(_computed, variant, inputs) for label, variant in variants.items()}
                    program = record(function, inputs).program
                    yield Sample(family, name, length + kind, program, TF32 if tf32 else PYTORCH, own)
