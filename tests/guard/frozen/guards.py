"""Workarounds for faulty PyTorch kernels, written by `opvet guard`.

Importing this file installs them; do so after any vendor plug-in. `guard.status()` lists them,
`guard.remove()` takes them out, and OPVET_GUARDS_OFF=1 keeps them off.
"""

import torch

from opvet import guard
from opvet.guard import remedies

# Proved on torch:cpu, torch 2.13.0+cpu.
guard.install(
    # matmul-6d5448: only the first 4 elements of the last axis are right; the rest are 0
    guard.Guard(
        'matmul-6d5448', 'aten.mm', 'cpu',
        when=lambda mat2: mat2.shape[-1] >= 5,
        remedy=remedies.split,
        probe=lambda device: dict(
            self=torch.ones((1, 1), device=device), mat2=torch.ones((1, 5), device=device),
        ),
    ),
)
