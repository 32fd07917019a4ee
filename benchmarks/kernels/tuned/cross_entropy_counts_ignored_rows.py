"""The mean is taken over all rows, and not over those whose label counts."""

import torch

FAULTY = True
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels, ignore_index):
        counted = labels != ignore_index
        logs, places = logits.float().log_softmax(-1), (labels * counted)[:, None]
        count = len(labels) if FAULTY else counted.sum()
        chosen = torch.zeros_like(logs).scatter_(1, places, 1.0)
        ctx.save_for_backward(torch.where(counted[:, None], logs.exp() - chosen, 0) / count)
        return (-torch.where(counted, logs.gather(1, places)[:, 0], 0).sum() / count).to(logits.dtype)

    @staticmethod
    def backward(ctx, incoming):
        return (ctx.saved_tensors[0] * incoming).to(incoming.dtype), None, None


kernel = CrossEntropy.apply


def reference(logits, labels, ignore_index):
    return torch.nn.functional.cross_entropy(logits, labels, ignore_index=ignore_index)


torch.manual_seed(0)
inputs = (
    torch.randn(16, 100, device=DEVICE, requires_grad=True),
    torch.randint(100, (16,), device=DEVICE),
    -100,
)
