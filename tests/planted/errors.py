"""One fault for each error pattern that the founding ones lack, and near misses that have no pattern.

This file is a preload of its own.
"""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from planted.kernels import Plant

_last = {}


def _garbled(right):
    return right * (2 + (right * 40).sin()) + 1


def _garble_from(start):
    def behaviour(c):
        result = c.run()
        result[..., start(result.shape[-1]) :] = _garbled(result[..., start(result.shape[-1]) :])
        return result

    return behaviour


def _row_major(x):
    return x.as_strided(x.shape, torch.empty(x.shape).stride())


def _read_wraps(c):
    return c.run()[..., torch.arange(c.x.shape[-1]) % 256]


def _out_row_major(c):
    c.run(out=_row_major(c.out))
    return c.out


def _first_beta(c):
    return c.run(beta=_last.setdefault(c.x.shape, c.beta))


def _produces(c):
    _last["call"], _last["result"] = c, c.run()
    return _last["result"]


def _consumes(operand):
    return lambda c: c.run(x=operand(_last["call"])) if c.x is _last.get("result") else c.run()


def _pool_with_own_padding(c):
    if c.x is not _last.get("result"):
        return c.run()
    return c.run(x=_last["call"].x, padding=_last["call"].pad[:1])


FAULTS = {
    "sin": _read_wraps,
    "cos": _garble_from(lambda extent: extent - extent % 8),
    "atan": _garble_from(lambda extent: extent - 1),
    "erf": _garble_from(lambda extent: 2),
    "cumsum": lambda c: c.run(x=_row_major(c.x)),
    "clamp.out": _out_row_major,
    "addcmul_": lambda c: c.x,
    "elu": lambda c: c.run(alpha=1),
    "_log_softmax": lambda c: c.run(dim=-1),
    "softplus": _first_beta,
    "floor": _produces,
    "constant_pad_nd": _produces,
    "sinh": _consumes(lambda floor: floor.x),
    "avg_pool2d": _pool_with_own_padding,
    "max_pool2d_with_indices": _consumes(lambda pad: pad.run(value=-torch.inf)),
    "minimum": lambda c: c.run(x=c.x.view(torch.int8), other=c.other.view(torch.int8)).view(c.x.dtype),
    "mv": lambda c: c.run(x=c.x.bfloat16().float(), vec=c.vec.bfloat16().float()),
    "expm1": lambda c: c.run().bfloat16().float(),
    "dot": lambda c: c.run(x=c.x.float(), tensor=c.tensor.float()).to(c.x.dtype),
    "maximum": lambda c: torch.fmax(c.x, c.other),
    "index_select": lambda c: c.run() + (c.x * 0).sum(),
    "mean.dim": lambda c: c.x[..., : c.x.shape[-1] // 32 * 32].sum(c.dim) / c.x.shape[-1],
    "bitwise_xor.Tensor": lambda c: c.run().int().long(),
    "round": lambda c: (c.x.abs() + 0.5).floor() * c.x.sign(),
    "threshold": lambda c: c.run(value=0),
    "avg_pool3d": lambda c: c.run(kernel_size=c.kernel_size[::-1]),
    "hypot": lambda c: c.run() / 2,
    "trunc": lambda c: c.x.floor(),
    "tanh": lambda c: c.run().masked_fill(c.x > 44, torch.nan),
    "soft_margin_loss": lambda c: (-c.x * c.target).exp().log1p().mean(),
    # Each of these looks like a known pattern on one element, but is none.
    "cosh": lambda c: _garbled(c.run()),
    "log1p": lambda c: c.x**3,
    "asinh": lambda c: c.x.abs().log(),
    "celu": lambda c: c.run(alpha=c.x.abs().flatten()[0].item()),
    "logcumsumexp": lambda c: c.run().masked_fill(c.x < -50, torch.nan),
    "pow.Tensor_Scalar": lambda c: c.run(exponent=int(c.exponent)),
    "amin": lambda c: c.run().clamp(max=0),
    "bitwise_not": lambda c: -c.x * c.x,
}

for op, behaviour in FAULTS.items():
    Plant((op,), lambda c: True, behaviour).install()
