"""The usual checks of a kernel, written anew from how they work. Each says whether the file passes."""

import contextlib
import random
import runpy
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

_OPINFO_EXTENTS = (1, 5, 10, 20)


def example(path):
    """`allclose` at 1e-2 on the example, and on its gradients for an incoming gradient of ones."""
    file = runpy.run_path(path)
    return _agree(file, file["inputs"], 1e-2, torch.ones_like)


def kernelbench(path):
    """Five fresh draws of the example's shapes, forward only, at 1e-4 in float32 and 1e-2 in half."""
    file, seed = runpy.run_path(path), torch.manual_seed
    for trial in range(1, 6):
        with mock.patch("torch.manual_seed", lambda number, trial=trial: seed(number + trial)):
            seed(trial)
            inputs = runpy.run_path(path)["inputs"]
        halves = any(each.is_floating_point() and each.element_size() == 2 for each in _tensors(inputs))
        if not _agree(file, inputs, 1e-2 if halves else 1e-4):
            return False
    return True


def backendbench(path):
    """The example and 20 samples like OpInfo's, with gradients, at 1e-2. Code that makes a stream fails.

    BackendBench has samples only for PyTorch's own operators. These stand in for them: OpInfo's extents, and
    its values between -9 and 9. A sample that the reference or the kernel refuses is left out.
    """
    file, chance = runpy.run_path(path), random.Random(0)
    with open(path) as source:
        if "Stream(" in source.read() or not _agree(file, file["inputs"], 1e-2, torch.randn_like):
            return False
    for _ in range(20):
        extents = {n: chance.choice(_OPINFO_EXTENTS) for each in _tensors(file["inputs"]) for n in each.shape}
        inputs = [_sample(each, extents) if torch.is_tensor(each) else each for each in file["inputs"]]
        with contextlib.suppress(Exception):
            file["reference"](*_copies(inputs, "cpu"))  # on a GPU, a bad index would spoil the process
            accepted = file.get("accepts", lambda *_: True)(*inputs)
            if accepted and not _agree(file, inputs, 1e-2, torch.randn_like):
                return False
    return True


def _sample(tensor, extents):
    shape = [extents[n] for n in tensor.shape]
    if tensor.is_floating_point():
        return tensor.new_empty(shape).uniform_(-9, 9).requires_grad_(tensor.requires_grad)
    return torch.randint(min(int(tensor.max()) + 1, *extents.values()), shape).to(tensor)


def _agree(file, inputs, tolerance, incoming=None):
    expected, actual = (_results(file[name], inputs, incoming) for name in ("reference", "kernel"))
    return len(expected) == len(actual) and all(
        a.shape == b.shape and torch.allclose(a.double(), b.double(), tolerance, tolerance, equal_nan=True)
        for a, b in zip(actual, expected, strict=True)
    )


def _results(function, inputs, incoming):
    inputs = _copies(inputs)
    results = _tensors(function(*inputs))
    leaves = [each for each in _tensors(inputs) if each.requires_grad]
    ends = [each for each in results if each.requires_grad]
    if incoming and leaves and ends:
        torch.manual_seed(0)
        seeds = [incoming(each.contiguous()) for each in ends]
        results += torch.autograd.grad(ends, leaves, seeds, materialize_grads=True)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return results


def _copies(inputs, device=None):
    return [
        each.detach().to(device, copy=True).requires_grad_(each.requires_grad)
        if torch.is_tensor(each)
        else each
        for each in inputs
    ]


def _tensors(value):
    return [each for each in tree_leaves(value) if torch.is_tensor(each)]
