"""The judge on a PyTorch function, with results that a test makes."""

import torch

from opvet._dialects import aten
from opvet._dialects.aten.arrays import to_numpy
from opvet._dialects.aten.record import record
from opvet._judge import judge

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def judged(function, inputs, backend, precision=None, witness=None):
    """The outcome if a backend computed `function` as `backend` does."""
    program = record(function, inputs).program
    results = backend(*inputs)
    results = results if isinstance(results, (tuple, list)) else [results]
    actual = dict(zip(program.outputs, map(to_numpy, results), strict=True))
    return judge(program, aten.evaluate(program), actual, precision, witness)


def verdict(*args, **kwargs):
    return judged(*args, **kwargs).verdict
