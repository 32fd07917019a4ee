"""Every remedy, on drawn calls, held to the reference by the judge."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from opvet._dialects import Precision, dialect
from opvet._dialects.aten.arrays import to_numpy
from opvet._dialects.aten.record import record
from opvet._judge import Verdict, judge
from opvet.guard import remedies
from opvet.guard._operator import apply, map_tensors, operator, tensors_in
from opvet.guard._probe import copy_of

FLOATS = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
INTEGERS = st.sampled_from([torch.int8, torch.uint8, torch.int32, torch.int64])
EXTENTS = st.integers(1, 7)
SHAPES = st.lists(EXTENTS, min_size=1, max_size=3)


@st.composite
def tensors(draw, shape, dtype):
    """Quarters, so that short sums are exact; contiguous, transposed or sliced."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    values = torch.randint(-12, 13, (*shape, 2), generator=generator)
    values = (values / 4 if dtype.is_floating_point else values).to(dtype)[..., 0]
    layout = draw(st.sampled_from(["contiguous", "transposed", "sliced"]))
    if layout == "transposed" and len(shape) > 1:
        return values.mT.contiguous().mT
    return values if layout == "sliced" else values.contiguous()


@st.composite
def convolutions(draw):
    axes, groups, dtype, transposed = draw(
        st.tuples(st.integers(1, 2), st.integers(1, 3), FLOATS, st.booleans())
    )
    inner, outer = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    each = lambda low, high: draw(st.lists(st.integers(low, high), min_size=axes, max_size=axes))  # noqa: E731
    stride = each(1, 3)
    channels = (inner * groups, outer) if transposed else (outer * groups, inner)
    return "aten.convolution", {
        "input": draw(tensors((draw(st.integers(1, 2)), inner * groups, *each(5, 7)), dtype)),
        "weight": draw(tensors((*channels, *each(1, 3)), dtype)),
        "bias": draw(st.none() | tensors((outer * groups,), dtype)),
        "stride": stride,
        "padding": each(0, 2),
        "dilation": each(1, 2),
        "transposed": transposed,
        "output_padding": [draw(st.integers(0, step - 1)) * transposed for step in stride],
        "groups": groups,
    }


@st.composite
def products(draw):
    (rows, inner, columns), dtype = draw(st.tuples(EXTENTS, EXTENTS, EXTENTS)), draw(FLOATS)
    batch = draw(st.sampled_from([(), (3,)]))
    left, right = draw(tensors((*batch, rows, inner), dtype)), draw(tensors((*batch, inner, columns), dtype))
    if draw(st.booleans()):
        return "aten.bmm" if batch else "aten.mm", {"self": left, "mat2": right}
    added = draw(tensors(draw(st.sampled_from([(columns,), (rows, 1), (rows, columns)])), dtype))
    names = ("aten.baddbmm", "batch1", "batch2") if batch else ("aten.addmm", "mat1", "mat2")
    return names[0], {"self": added, names[1]: left, names[2]: right, "beta": 2, "alpha": 0.5}


@st.composite
def binaries(draw):
    shape = draw(SHAPES)
    name = draw(st.sampled_from(["add.Tensor", "mul.Tensor", "gt.Tensor", "maximum"]))
    other = draw(st.sampled_from([shape, shape[-1:], [], [*shape[:-1], 1]]))
    operands = [draw(tensors(own, draw(FLOATS | INTEGERS))) for own in (shape, other)]
    return f"aten.{name}", dict(zip(("self", "other"), operands, strict=True))


@st.composite
def writers(draw):
    shape, dtype = draw(SHAPES), draw(FLOATS)
    args = {name: draw(tensors(shape, dtype)) for name in ("self", "other")}
    if draw(st.booleans()):
        return "aten.sub_.Tensor", {**args, "alpha": 2}
    return "aten.mul.out", {**args, "out": draw(tensors(shape, dtype))}


@st.composite
def along_an_axis(draw):
    shape = draw(SHAPES)
    dim, keepdim = draw(st.integers(-len(shape), len(shape) - 1)), draw(st.booleans())
    data = draw(tensors(shape, draw(FLOATS)))
    return draw(
        st.sampled_from(
            [
                ("aten._softmax", {"self": data - 100, "dim": dim, "half_to_float": False}),
                ("aten._log_softmax", {"self": data, "dim": dim, "half_to_float": False}),
                ("aten.cumsum", {"self": data, "dim": dim}),
                ("aten.sum.dim_IntList", {"self": data, "dim": [dim], "keepdim": keepdim}),
                ("aten.amax", {"self": data, "dim": [dim], "keepdim": keepdim}),
            ]
        )
    )


@st.composite
def images(draw):
    data = draw(tensors((draw(EXTENTS), draw(EXTENTS), 5, 6), torch.float32))
    norm = {"input": data, "normalized_shape": [6], "weight": data[0, 0, 0] + 4, "bias": None, "eps": 1e-5}
    pool = {"self": data, "kernel_size": [3, 2], "stride": [2, 1], "padding": [1, draw(st.integers(0, 1))]}
    return draw(st.sampled_from([("aten.native_layer_norm", norm), ("aten.avg_pool2d", pool)]))


@st.composite
def casts(draw):
    source, target = draw(st.tuples(FLOATS | INTEGERS, FLOATS | INTEGERS))
    data = draw(tensors(draw(SHAPES), source))
    return "aten._to_copy", {"self": data.abs() if source.is_floating_point else data, "dtype": target}


@st.composite
def lookups(draw):
    data = draw(tensors(draw(SHAPES), torch.float32))
    index = torch.tensor(draw(st.lists(st.integers(-len(data), len(data) - 1), min_size=1, max_size=4)))
    return "aten.index.Tensor", {"self": data, "indices": [index]}


ANY = st.one_of(convolutions(), products(), binaries(), writers(), along_an_axis(), images())
FITTING = {
    "as_matrix_product": convolutions(),
    "cast_in_steps": casts(),
    "out_of_place": writers(),
    "pad_explicitly": convolutions() | images(),
    "promote": binaries(),
    "split_sum": convolutions() | products() | along_an_axis(),
    "subtract_maximum": along_an_axis(),
    "untranspose": convolutions(),
    "wrap_indices": lookups(),
}
REMEDIES = {name: getattr(remedies, name) for name in remedies.__all__ if name not in ("combine", "on_cpu")}
REMEDIES["combine"] = remedies.combine(remedies.split, remedies.contiguous)


@pytest.mark.parametrize("name", REMEDIES)
def test_a_remedy_keeps_the_meaning_of_a_call(name):
    applied = []

    @settings(
        max_examples=20,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(FITTING.get(name, ANY))
    def holds(call):
        op = operator(call[0])
        args = op.bind((), call[1])
        shapes = [tensor.shape for tensor in tensors_in(args)]
        op = op.with_trigger(lambda other: [tensor.shape for tensor in tensors_in(other)] == shapes)
        result = apply(REMEDIES[name], op, copies := map_tensors(copy_of, args))
        if result is NotImplemented:
            return
        applied.append(op.name)
        program = record(op, (), args).program
        expected = dialect("aten").evaluate(program)
        results = [*tensors_in(result), *(copies[target] for target in op.targets)]
        actual = dict(zip(expected.values, map(to_numpy, results), strict=True))
        outcome = judge(program, expected, actual, Precision())
        assert outcome.verdict is Verdict.OK, outcome.reason

    holds()
    assert len(applied) >= 3
