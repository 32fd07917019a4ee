"""Workarounds for faulty PyTorch kernels, written by `opvet guard`.

Importing this file installs them; do so after any vendor plug-in. `guard.status()` lists them,
`guard.remove()` takes them out, and OPVET_GUARDS_OFF=1 keeps them off.
"""

import torch

from opvet import guard
from opvet.guard import remedies

# Proved on torch:cpu, torch 2.13.0+cpu.
guard.install(
    # conv2d-ebe3a0: `padding` of the first axis is used for every axis
    guard.Guard(
        'conv2d-ebe3a0', 'aten.convolution', 'cpu',
        when=lambda padding: len(set(padding)) > 1,
        remedy=remedies.pad_explicitly,
        probe=lambda device: dict(
            input=torch.ones((1, 1, 1, 1), device=device), weight=torch.ones((1, 1, 1, 1), device=device),
            bias=torch.ones((1,), device=device), stride=[1, 1], padding=[0, 1], dilation=[1, 1],
            transposed=False, output_padding=[0, 0], groups=1,
        ),
    ),
)
