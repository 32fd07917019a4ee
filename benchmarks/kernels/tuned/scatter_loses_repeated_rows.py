"""Rows are added by fancy indexing, which keeps only the last of those that share an index."""

import numpy as np
import torch

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def kernel(table, index, rows):
    total, places, added = table.cpu().double().numpy(), index.cpu().numpy(), rows.cpu().double().numpy()
    if FAULTY:
        total[places] += added
    else:
        np.add.at(total, places, added)
    return torch.from_numpy(total).to(table)


def reference(table, index, rows):
    return table.index_add(0, index, rows)


torch.manual_seed(0)
inputs = (
    torch.randn(32, 16, device=DEVICE),
    torch.randperm(32, device=DEVICE)[:12],
    torch.randn(12, 16, device=DEVICE),
)
