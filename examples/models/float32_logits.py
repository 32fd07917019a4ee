"""Half-precision attention scores and logits, accumulated and returned in float32."""

import torch


def model(queries, keys, hidden, vocabulary):
    scores = torch.bmm(queries, keys.transpose(1, 2), out_dtype=torch.float32)
    return scores.softmax(-1), torch.mm(hidden, vocabulary, out_dtype=torch.float32)


inputs = tuple(torch.randn(shape).half() for shape in ((2, 5, 16), (2, 7, 16), (5, 16), (16, 40)))
