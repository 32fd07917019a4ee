"""`assert_matches` compares everything that a function returns or writes, and says so where it cannot."""

import math
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from opvet import UsageError, assert_matches

pytestmark = pytest.mark.filterwarnings("error")

Moments = namedtuple("Moments", "mean var")
Reversed = namedtuple("Reversed", "var mean")


@dataclass
class Statistics:
    mean: object
    var: object


class Holder:
    def __init__(self, weight):
        self.weight = weight


@pytest.fixture
def x():
    return torch.randn(8, 64, generator=torch.Generator().manual_seed(0))


def other_sum(x):
    """Right, and not in the last digit."""
    return x.flip(1).abs().sum(1).flip(0).sum().nextafter(torch.tensor(0.0))


def fails(function, reference, args, message):
    with pytest.raises(AssertionError, match=message):
        assert_matches(function, reference, args)


@pytest.mark.parametrize(
    ("wanted", "got"),
    [
        (dict, dict),
        (lambda **fields: [{"inner": fields}], lambda **fields: ({"inner": fields},)),
        (Statistics, Statistics),
        (Moments, Reversed),
    ],
)
def test_results_are_paired_by_name_and_not_by_order(x, wanted, got):
    def reference(x):
        return wanted(mean=x.mean(0), var=x.var(0))

    assert_matches(lambda x: got(var=x.var(0), mean=x.mean(0)), reference, x)
    fails(lambda x: got(var=x.mean(0), mean=x.var(0)), reference, x, "is wrong: .* of result")


def test_a_plain_tuple_stands_for_a_named_one(x):
    assert_matches(lambda x: tuple(x.max(0)), lambda x: x.max(0), x)
    fails(lambda x: Moments(*x.max(0)), lambda x: x.max(0), x, "lacks 'values', 'indices'")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: {"a": x, "c": [x, x]}, "the result lacks 'b', and should not have 'c'"),
        (lambda x: {"a": x, "b": [x]}, r"result\['b'\] has 1 item, where it should have 2"),
        (lambda x: {"a": [x], "b": [x, x]}, r"result\['a'\] is a list, where it should be a tensor"),
        (lambda x: {"a": x, "b": [x, None]}, r"result\['b'\]\[1\] is None, where it should be a tensor"),
        (lambda x: {"a": x.numpy(), "b": [x, x]}, "is an array, where it should be a tensor"),
        (lambda x: (x, x, x), "the result is a tuple, where it should be a dict"),
    ],
)
def test_another_structure_fails(x, function, message):
    fails(function, lambda x: {"a": x, "b": [x, x]}, x, message)


@pytest.mark.parametrize(
    ("right", "same", "wrong"),
    [
        (3, np.int64(3), 7),
        (True, True, False),
        (1, 1, True),
        ("nchw", "nchw", "nhwc"),
        (None, None, 0),
        (1 / math.sqrt(3), 3**-0.5, 0.57735),
        (math.nan, float("nan"), 0.0),
        (torch.float16, torch.half, torch.bfloat16),
        (torch.Size([2, 3]), (2, 3), (2, 4)),
        (np.arange(3), np.arange(3), np.array([0, 1, 3])),
        (np.arange(3), np.arange(3), np.arange(3, dtype=np.int32)),
    ],
)
def test_results_that_are_no_tensors_are_compared(x, right, same, wrong):
    assert_matches(lambda x: (x + 1, same), lambda x: (x + 1, right), x)
    fails(lambda x: (x + 1, wrong), lambda x: (x + 1, right), x, "is wrong: result")


@pytest.mark.parametrize(
    "taken_out",
    [
        torch.Tensor.item,
        float,
        torch.Tensor.numpy,
        lambda total: np.array(total.numpy()[None])[0],
        lambda total: torch.stack([total, -total]).tolist(),
        lambda total: torch.stack([total, -total]).tolist()[1],
        lambda total: math.sqrt(float(total) / 512),
        lambda total: total.item() / (total + 100).item(),
    ],
)
def test_numbers_from_tensors_get_the_allowance_of_those(x, taken_out):
    def reference(x):
        return taken_out(x.abs().sum())

    assert_matches(lambda x: taken_out(other_sum(x)), reference, x, strict=True)
    fails(lambda x: taken_out(other_sum(x) * 1.5), reference, x, "is wrong")


def test_integers_from_tensors_are_compared(x):
    assert_matches(lambda x: int(x.numpy().argmax()), lambda x: x.argmax().item(), x)
    fails(lambda x: int(x.numpy().argmin()), lambda x: x.argmax().item(), x, "is wrong")
    fails(lambda x: 2**70, lambda x: x.argmax().item(), x, "beyond the range of int64")
    fails(lambda x: False, lambda x: bool(x.any()), x, "is False, where it should be True")


def test_what_cannot_be_compared_does_not_pass(x):
    fails(lambda x: (x, Holder(1)), lambda x: (x, Holder(2)), x, "not known .* result 1 is a Holder")
    fails(np.expm1, lambda a: np.exp(a) - 1, x.numpy(), "not known .* rounding errors of unknown size")
    with pytest.raises(UsageError, match="dense"):
        assert_matches(lambda x: (x, x * 0), lambda x: (x, torch.eye(2).to("meta")), x)
    state = torch.zeros(8, 64)
    with pytest.raises(UsageError, match="returns nothing"):
        assert_matches(lambda x: None, lambda x: state.copy_(x).__setitem__(0, 0), x)


@pytest.mark.parametrize(
    ("argument", "change", "message"),
    [
        (torch.clone, lambda x: x[7, 63].zero_(), "changes input tensor 1"),
        (lambda x: torch.ones(3, 3), torch.Tensor.t_, "changes input tensor 1"),
        (lambda x: Statistics(x.clone(), 1), lambda held: held.mean.neg_(), "changes input tensor 1"),
        (lambda x: Holder(x.clone()), lambda held: held.weight.neg_(), "changes input tensor 1"),
        (lambda x: torch.nn.Linear(2, 2), lambda layer: layer.bias.data.add_(1), "changes input tensor 2"),
        (lambda x: np.ones(3), lambda array: array.fill(2), r"changes args\[1\]"),
        (lambda x: [1, 2], list.pop, r"args\[1\] after the call has 1 item"),
        (
            lambda x: {"k": x.clone()},
            lambda cache: cache.update(k=cache["k"] * 2),
            r"replaces args\[1\]\['k'\]",
        ),
    ],
)
def test_an_argument_that_only_the_function_changes_fails(x, argument, change, message):
    def changes(x, other):
        change(other)
        return -x

    assert_matches(lambda x, other: 0 - x, lambda x, other: -x, (x, argument(x)))
    fails(changes, lambda x, other: -x, (x, argument(x)), message)


def test_what_the_reference_leaves_in_its_arguments_is_compared(x):
    def stores(factor):
        return lambda x, cache: cache.update(k=x * factor)

    def sets_a_row(x):
        x[0] = 1
        return x

    def backward(factor):
        return lambda x: (x.sin() * factor).sum().backward()

    assert_matches(stores(2), stores(2), (x, {}))
    fails(stores(3), stores(2), (x, {}), r"of args\[1\]\['k'\] after the call")
    assert_matches(sets_a_row, sets_a_row, x.clone())
    fails(lambda x: sets_a_row(x.clone()), sets_a_row, x.clone(), "of input tensor 0, afterwards")
    assert_matches(torch.Tensor.t_, torch.Tensor.t_, x.clone())
    fails(torch.Tensor.t, torch.Tensor.t_, x.clone(), "shape")
    x.requires_grad_()
    for _ in range(2):  # the second adds to the first
        assert_matches(backward(2 + 2**-22), backward(2), x)
    fails(backward(3), backward(2), x, "the gradient of input tensor 0")


@pytest.mark.parametrize(
    ("view", "beside"),
    [
        (lambda big: big[1:9, :64], (9, 0)),
        (lambda big: big[1:9, :64], (0, 5)),
        (lambda big: big[:8, ::2], (3, 1)),
    ],
)
def test_a_write_beside_an_output_fails(x, view, beside):
    big = torch.zeros(10, 128)

    def kernel(stray):
        def doubles(x, out=None):
            out = view(big) if out is None else out
            out.copy_(x + x)
            big[beside] += stray
            return out

        return doubles

    def reference(x, out=None):
        return x * 2 if out is None else out.copy_(x * 2)

    for given, label in (((x,), "the result"), ((x, view(big)), "input tensor 1")):
        big.zero_()
        assert_matches(kernel(0), reference, given)
        fails(kernel(5), reference, given, f"doubles writes beside {label}: 1 element of its storage")


def test_an_input_in_the_same_storage_as_the_output_is_watched():
    def reference(x, out):
        out.copy_(x * 2)

    def spills(x, out):
        reference(x, out)
        x[0] = 0

    assert_matches(reference, reference, torch.arange(1.0, 9).chunk(2))
    fails(spills, reference, torch.arange(1.0, 9).chunk(2), "1 of the 4 elements of input tensor 0")


def test_padding_of_the_functions_own_is_no_stray_write(x):
    assert_matches(lambda x: torch.nn.functional.pad(x, (0, 3)).exp()[:, :64], torch.exp, x)


def test_the_function_is_called_once(x):
    calls = []
    assert_matches(lambda x: calls.append(1) or x.sum().item() / 2, lambda x: x.sum().item() / 2, x)
    assert calls == [1]
