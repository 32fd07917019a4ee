"""Liger's Triton kernels, in Triton's interpreter."""

import os
from importlib import import_module
from math import inf

import torch
import torch.nn.functional as F

from .fault import Kernel

PACKAGES = ("liger-kernel", "triton", "torch")


def run(fault):
    os.environ["TRITON_INTERPRET"] = "1"
    return fault.function(*fault.inputs(), operator=fault.kernel).detach()


def ops(name):
    return import_module(f"liger_kernel.ops.{name}")


def cross_entropy(logits, target):
    return ops("cross_entropy").LigerCrossEntropyFunction.apply(logits, target, None)[0]


def rotate(x, turns):
    return ops("llama4_rope").LigerLlama4RopeFunction.apply(x, x.clone(), turns)[0]


def group_norm(x, groups, weight, bias):
    module, language = ops("group_norm"), import_module("triton.language")
    module.rsqrt = lambda value: language.rsqrt(value)  # the interpreter has no libdevice
    return module.LigerGroupNormFunction.apply(x, weight, bias, x.shape[1], groups, 1e-5)


def softmax(x, _):
    return ops("softmax").LigerSoftmaxFunction.apply(x)


def gradient_of_transposed_logits(logits, target, operator=F.cross_entropy):
    return torch.autograd.grad(operator(logits.requires_grad_().T, target), logits)[0]


def rotate_plainly(x, turns):
    return torch.view_as_real(torch.view_as_complex(x) * turns)


def rotated(x, angles, operator=rotate_plainly):
    return operator(x.view(2, 1, 1, 2), torch.polar(torch.ones_like(angles), angles).view(2, 1, 1)).flatten()


def normalised(x, operator=F.group_norm):
    return operator(x.view(1, 1, -1), 1, torch.ones(1), torch.zeros(1)).flatten()


def gradient_of_half_bias(x, incoming, operator=F.group_norm):
    bias = torch.zeros(1).half().requires_grad_()
    result = operator(x.half().view(1, 1, -1), 1, torch.ones(1).half(), bias)
    return torch.autograd.grad(result, bias, incoming.half().view(1, 1, -1))[0]


def after_masked_block(x, operator=torch.softmax):
    return operator(F.pad(x, (65536, 0), value=-inf), -1)[:, -2:]


FAULTS = {
    "cross-entropy-strided": Kernel(
        gradient_of_transposed_logits, cross_entropy, [[3.0, 3], [3, 3]], [1, 1],
        expected=[[0.25, 0.25], [-0.25, -0.25]],
    ),
    "llama4-rope-batch": Kernel(rotated, rotate, [1.0, 0, 1, 0], [0, torch.pi / 2], expected=[1, 0, 0, 1]),
    "group-norm-half": Kernel(gradient_of_half_bias, group_norm, [0.0, 1], [256.0, 1], expected=[257]),
    "group-norm-large-mean": Kernel(normalised, group_norm, [9999.0, 10001], expected=[-1, 1]),
    "softmax-masked-block": Kernel(after_masked_block, softmax, [[0.0, 0]], expected=[[0.5, 0.5]]),
}  # fmt: skip
