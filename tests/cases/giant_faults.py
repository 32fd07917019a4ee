"""Kernels whose index runs out at 2^20 elements, as real ones do at 2^32. For `--preload`."""

import os
import sys

sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

import torch
from planted.kernels import plant

LIMIT = 2**20


def past_the_limit(call):
    return call.x.numel() > LIMIT


@plant("native_layer_norm", when=past_the_limit)
def leaves_the_rest_unwritten(call):
    result, *statistics = call.run()
    short = torch.empty_like(result)
    short.view(-1)[:LIMIT] = result.view(-1)[:LIMIT]
    return short, *statistics


@plant("_softmax", when=past_the_limit)
def reads_from_the_start_again(call):
    wrapped = call.x.contiguous().clone()
    wrapped.view(-1)[LIMIT:] = wrapped.view(-1)[torch.arange(wrapped.numel() - LIMIT) % LIMIT]
    return call.run(x=wrapped)


@plant("cumsum", when=past_the_limit)
def kills_the_process(call):
    os.abort()


@plant("tanh", when=past_the_limit)
def spoils_its_input(call):
    result = call.run()
    call.x.view(-1)[LIMIT] = 77
    return result


@plant("sigmoid", when=lambda call: True)
def is_wrong_at_any_size(call):
    return call.run() + 1


for fault in (
    leaves_the_rest_unwritten,
    reads_from_the_start_again,
    kills_the_process,
    spoils_its_input,
    is_wrong_at_any_size,
):
    fault.install()
