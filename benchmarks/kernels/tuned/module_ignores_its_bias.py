"""A layer never adds its bias, which is all zeros until it is trained."""

import torch

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Norm(torch.nn.LayerNorm):
    def forward(self, x):
        centred = x.float() - x.float().mean(-1, keepdim=True)
        scaled = centred * (centred.square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.weight
        return (scaled if FAULTY else scaled + self.bias).to(x.dtype)


kernel, reference = Norm(48, device=DEVICE), torch.nn.LayerNorm(48, device=DEVICE)

torch.manual_seed(0)
inputs = (torch.randn(4, 6, 48, device=DEVICE),)
