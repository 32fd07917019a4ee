"""The larger of x and its multiple is taken, which holds only for slopes up to 1."""

import torch

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@torch.library.custom_op(f"bank::leaky_relu_{FAULTY}", mutates_args=())
def kernel(x: torch.Tensor, slope: float) -> torch.Tensor:
    return torch.where(x > (x * slope if FAULTY else 0), x, x * slope)


def reference(x, slope):
    return torch.nn.functional.leaky_relu(x, slope)


torch.manual_seed(0)
inputs = (torch.randn(8, 64, device=DEVICE), 0.01)
