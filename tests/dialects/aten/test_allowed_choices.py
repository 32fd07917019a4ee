"""What the reference refuses to run, and which other results than its own the judge admits."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from opvet._dialects import dialect
from opvet._dialects.aten.arrays import to_numpy
from opvet._dialects.aten.factorisations import POLAR, SQUARE_ROOT
from opvet._dialects.aten.kernels import widen
from opvet._dialects.aten.record import record
from opvet._errors import InvalidProgram, NoReference
from opvet._judge import Verdict, judge
from opvet._program import Node, Program, Ref, Tensor

ATEN = dialect("aten")
MATRIX = torch.randn(2, 5, 5, generator=torch.Generator().manual_seed(0))


def verdict_on(function, *results):
    program = record(function, [MATRIX]).program
    expected = ATEN.evaluate(program)
    actual = dict(zip(expected.values, (result.numpy() for result in results), strict=True))
    return judge(program, expected, actual).verdict


def test_other_signs_pass_if_the_factors_multiply_out():
    q, r = torch.linalg.qr(MATRIX)
    assert not verdict_on(torch.linalg.qr, -q, -r).faulty
    assert verdict_on(torch.linalg.qr, -q, r) is Verdict.WRONG
    u, s, vh = torch.linalg.svd(MATRIX)
    assert not verdict_on(torch.linalg.svd, -u, s, -vh).faulty
    assert verdict_on(torch.linalg.svd, u.flip(-1), s, vh) is Verdict.WRONG


def test_what_follows_from_an_unstable_sort_may_differ():
    """As where a mixture of experts sorts its tokens by expert, and divides the places by their number."""
    experts = torch.randint(8, (64,), generator=torch.Generator().manual_seed(0))
    program = record(lambda x: x.sort()[1] // 2, [experts]).program
    expected = ATEN.evaluate(program)
    for seed in range(20):
        order = np.lexsort((np.random.default_rng(seed).random(64), experts.numpy()))
        assert not judge(program, expected, {program.outputs[0]: order // 2}).verdict.faulty


def test_eigenvalues_may_come_in_any_order_but_must_all_come():
    values = torch.linalg.eigvals(MATRIX)
    assert not verdict_on(torch.linalg.eigvals, values.flip(-1)).faulty
    assert verdict_on(torch.linalg.eigvals, values[:, :1].repeat(1, 5)) is Verdict.WRONG


def test_a_sum_in_the_backward_of_a_copy_may_round():
    source = torch.zeros(400, 1, requires_grad=True)
    seed = torch.randn(400, 50, generator=torch.Generator().manual_seed(0))
    program = record(lambda x, g: torch.autograd.grad(x.repeat(1, 50), x, g), [source, seed]).program
    summed = seed.flip(1).numpy().cumsum(1)[:, -1:]
    assert judge(program, ATEN.evaluate(program), {program.outputs[0]: summed}).verdict is Verdict.OK


def test_a_pooling_window_of_padding_alone_never_reaches_backward():
    program = record(lambda x: F.max_pool1d(x, 2, 1, 1, 2), [torch.ones(1, 3)]).program
    with pytest.raises(NoReference, match="only padding"):
        ATEN.evaluate(replace(program, inputs=dict.fromkeys(program.inputs, Tensor((1, 1), "float32"))))


def test_statistics_that_do_not_fit_the_channels_never_reach_a_kernel():
    args = {
        "input": Ref("x"),
        "weight": None,
        "bias": None,
        "running_mean": Ref("m"),
        "running_var": Ref("v"),
    }
    node = Node("aten.native_batch_norm", {**args, "training": True, "momentum": 0.1, "eps": 1e-5}, ("y",))
    inputs = {"x": Tensor((2, 900), "float32"), "m": Tensor((1,), "float32"), "v": Tensor((1,), "float32")}
    with pytest.raises(InvalidProgram, match="does not fit"):
        ATEN.evaluate(Program("aten", inputs, (node,), ("y",)))


def test_fused_attention_gets_only_operands_that_pair_up():
    def attend(*shapes):
        inputs = {name: Tensor(shape, "float32") for name, shape in zip(names, shapes, strict=True)}
        args = {name: Ref(name) for name in names}
        node = Node("aten._scaled_dot_product_flash_attention_for_cpu", args, ("y", "z"))
        return ATEN.evaluate(Program("aten", inputs, (node,), ("y",))).values["y"].data.shape

    names, queries = ("query", "key", "value"), (2, 2, 3, 8)
    assert attend(queries, (2, 1, 5, 8), (2, 1, 5, 8)) == queries
    for keys in [(3, 2, 5, 8), (1, 2, 5, 8), (2, 4, 5, 8), (2, 2, 0, 8)]:  # more heads: a division by zero
        with pytest.raises(InvalidProgram):
            attend(queries, keys, keys)
    with pytest.raises(InvalidProgram, match="one value for each key"):
        attend(queries, (2, 2, 5, 8), (2, 2, 4, 8))


@pytest.mark.parametrize("op", ["aten._reshape_alias", "aten._reshape_alias_copy"])
def test_a_view_that_pytorch_takes_on_trust_stays_within_its_storage(op):
    def viewed(stride):
        node = Node(op, {"self": Ref("x"), "size": (2,), "stride": (stride,)}, ("y",))
        program = Program("aten", {"x": Tensor.of(np.float32([1, 2, 3]))}, (node,), ("y",))
        return ATEN.evaluate(program).values["y"].data.tolist()

    assert viewed(2) == [1, 3]
    for stride in (3, -1):
        with pytest.raises(InvalidProgram, match=r"storage|negative"):
            viewed(stride)


@pytest.mark.parametrize("op", ["aten.lcm", "aten.floor_divide"])
def test_integer_operands_that_would_trap_are_unclaimed(op):
    inputs = {"a": Tensor.of(np.array([-(2**63)])), "b": Tensor.of(np.array([-1]))}
    with pytest.raises(NoReference):
        ATEN.evaluate(
            Program("aten", inputs, (Node(op, {"self": Ref("a"), "other": Ref("b")}, ("y",)),), ("y",))
        )


def test_statistics_saved_for_backward_may_be_wider_but_not_wrong():
    program = record(lambda x: torch.native_layer_norm(x.half(), [5], None, None, 1e-5), [MATRIX]).program
    result, mean, scale = torch.native_layer_norm(MATRIX.half().float(), [5], None, None, 1e-5)

    def verdict(*results):
        actual = dict(zip(program.outputs, (each.numpy() for each in results), strict=True))
        return judge(program, ATEN.evaluate(program), actual).verdict

    assert verdict(result.half(), mean, scale) is Verdict.OK
    assert verdict(result.half(), mean + 1, scale) is Verdict.WRONG
    assert verdict(result, mean, scale) is Verdict.WRONG


@pytest.mark.parametrize(("value", "index", "faulty"), [(2.0, 3, False), (2.0, 0, True), (3.0, 4, True)])
def test_mode_may_be_any_of_the_most_frequent_values(value, index, faulty):
    program = record(torch.mode, [torch.tensor([[1.0, 1, 2, 2, 3]])]).program
    actual = dict(zip(program.outputs, (np.float32([value]), np.int64([index])), strict=True))
    assert judge(program, ATEN.evaluate(program), actual).verdict.faulty is faulty


@pytest.mark.parametrize("select", [torch.median, torch.nanmedian, lambda x, dim: x.kthvalue(4, dim)])
def test_any_of_the_equal_values_may_get_the_gradient_and_no_other(select):
    source = torch.tensor([[0.0, 5, 5, 5, 5, 5, 9]], requires_grad=True)
    program = record(
        lambda x, g: torch.autograd.grad(select(x, -1)[0], x, g), [source, torch.ones(1)]
    ).program
    expected = ATEN.evaluate(program)
    verdicts = [
        judge(program, expected, {program.outputs[0]: row[None]}).verdict
        for row in np.eye(7, dtype="float32")
    ]
    assert [verdict.faulty for verdict in verdicts] == [True, False, False, False, False, False, True]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_loss_of_one_less_a_cosine_may_be_off_by_the_cosine_s_rounding(dtype):
    operands = [torch.tensor(each, dtype=dtype) for each in ([[3.0], [3]], [[-10.0], [10]], [1.0, 1])]
    program = record(lambda *each: F.cosine_embedding_loss(*each, reduction="none"), operands).program

    def verdict(error):
        result = torch.tensor([2, error * torch.finfo(dtype).eps], dtype=dtype).numpy()
        return judge(program, ATEN.evaluate(program), {program.outputs[0]: result}).verdict

    assert not verdict(-1).faulty
    assert verdict(400) is Verdict.WRONG


def test_labels_take_no_noise_that_would_excuse_a_wrong_loss():
    operands = [torch.tensor([0.3, 0.4]), torch.tensor([1.0, -1])]
    program = record(lambda *each: F.hinge_embedding_loss(*each, reduction="none"), operands).program
    verdicts = [
        judge(program, ATEN.evaluate(program), {program.outputs[0]: np.float32(losses)}).verdict
        for losses in ([0.3, 0.6], [0.3, 0.4])
    ]
    assert verdicts == [Verdict.OK, Verdict.WRONG]


def verdict_of(function, operands, result):
    program = record(function, operands).program
    return judge(program, ATEN.evaluate(program), {program.outputs[0]: to_numpy(result)}).verdict


def test_a_complex_number_that_overflows_may_have_any_parts():
    lost = torch.tensor(complex(np.inf, np.nan))
    assert not verdict_of(torch.prod, [torch.full((82,), 3 + 0j)], lost).faulty
    assert verdict_of(torch.prod, [torch.full((8,), 3 + 0j)], lost) is Verdict.WRONG


@pytest.mark.parametrize("number, faulty", [(100_000, False), (1000, True)])
def test_an_integer_operand_may_overflow_a_half(number, faulty):
    operands = [torch.tensor(number), torch.tensor(3.0).half()]
    assert verdict_of(torch.remainder, operands, torch.tensor(np.nan).half()).faulty == faulty
    operands = [torch.ones(1).half(), torch.tensor([number]), torch.tensor([3.0]).half()]
    assert verdict_of(torch.addcdiv, operands, torch.tensor([np.inf]).half()).faulty == faulty


@pytest.mark.parametrize("error, faulty", [(1e-8, False), (1e-3, True)])
def test_results_near_zero_are_as_sure_as_the_numbers_that_they_come_from(error, faulty):
    singular, off = torch.tensor([[1.0, 0, 0], [2, 0, 0]]), torch.tensor(error)
    assert verdict_of(lambda x: torch.linalg.norm(x, -2), [singular], off).faulty == faulty
    assert verdict_of(F.cross_entropy, [torch.tensor([[-20.0, 0]]), torch.tensor([1])], off).faulty == faulty


@pytest.mark.parametrize(
    "dtype, bin, faulty", [("bfloat16", 218, 0), ("bfloat16", 230, 1), ("float", 218, 1)]
)
def test_a_bin_is_as_sure_as_the_dtype_that_it_is_computed_in(dtype, bin, faulty):
    x = torch.tensor([2.671875], dtype=getattr(torch, dtype))
    counts = F.one_hot(torch.tensor(bin), 406).to(x.dtype)
    assert verdict_of(lambda x: torch.histc(x, 406, 0, 5), [x], counts).faulty == faulty


def test_the_fused_attention_kernel_s_backward_gets_the_room_of_the_public_function_s():
    def gradient(query, key, value, seed):
        key = key.detach().requires_grad_()
        result = torch._scaled_dot_product_flash_attention_for_cpu(query, key, value)[0]
        return torch.autograd.grad(result, key, seed)[0]

    rows = (
        [[-6.34, 2.96]],
        [[-3.059, -7.06], [3.143, 3.102]],
        [[-7.35, -6.746], [1.968, 5.566]],
        [[1.56, -1.38]],
    )
    operands = [torch.tensor([[each]]).half() for each in rows]
    assert not verdict_of(gradient, operands, gradient(*operands)).faulty
    assert verdict_of(gradient, operands, gradient(*operands) + 1) is Verdict.WRONG


@pytest.mark.parametrize("factor, faulty", [(np.inf, False), (2.0, True)])
def test_a_product_that_is_scaled_by_zero_may_be_computed_or_not(factor, faulty):
    operands, nan = [torch.ones(1, 1), torch.tensor([[factor]]), torch.ones(1, 1)], torch.tensor([[np.nan]])
    assert verdict_of(lambda *each: torch.addmm(*each, alpha=0), operands, nan).faulty == faulty


@pytest.mark.parametrize("test", [torch.Tensor.bool, lambda sums: sums.flip(0).flip(0) != 0])
def test_a_sum_that_nearly_cancels_may_be_false(test):
    def function(a, b):
        return test(a @ b)

    operands = [torch.tensor([[1, 1e-9, -1], [1, 1e-2, -1]]), torch.ones(3)]
    assert verdict_of(function, operands, torch.tensor([False, True])) is Verdict.OK
    assert verdict_of(function, operands, torch.tensor([False, False])) is Verdict.WRONG


@pytest.mark.parametrize(
    "size, dtype, order, result, faulty",
    [
        (1e-5, torch.float32, 10, 0, False),
        (1e5, torch.float32, 10, np.inf, False),
        (1e-5, torch.float32, 10, 1, True),
        (1e5, torch.float32, 10, np.nan, True),
        (1e-5, torch.float32, 2, 0, True),
        (1e-5, torch.float64, 10, 0, True),
        (300, torch.float16, 2, np.inf, True),
    ],
)
def test_the_powers_in_a_norm_may_leave_the_accumulator_s_range(size, dtype, order, result, faulty):
    x, result = torch.full((3,), size, dtype=dtype), torch.tensor(result, dtype=dtype)
    assert verdict_of(lambda x: torch.linalg.vector_norm(x, order), [x], result).faulty == faulty


def test_a_polar_factor_and_a_square_root_must_multiply_out_and_have_the_right_sign():
    def holds(kind, matrix, *factors):
        return kind.error({"A": matrix}, factors).max() < 1e-5

    u, _ = torch.linalg.qr(MATRIX.double())
    h = MATRIX.double() @ MATRIX.double().mT
    assert holds(POLAR, u @ h, u + 1e-7, h) and holds(SQUARE_ROOT, h @ h, h + 1e-7)
    assert not holds(POLAR, u @ h, u.mT, h) and not holds(SQUARE_ROOT, h @ h, h + 0.1)
    assert not holds(POLAR, u @ h, -u, -h) and not holds(SQUARE_ROOT, h @ h, -h)


def test_the_elements_that_a_strided_scatter_keeps_get_the_gradient():
    def gradient(x, seed):
        return torch.autograd.grad(x.as_strided_scatter(torch.ones(1), [1], [1]), x, seed)[0]

    operands = [torch.ones(3, requires_grad=True), torch.tensor([1.0, 2, 3])]
    assert verdict_of(gradient, operands, torch.tensor([0.0, 2, 3])) is Verdict.OK
    assert verdict_of(gradient, operands, torch.tensor([1.0, 0, 0])) is Verdict.WRONG


def test_the_stride_of_an_axis_of_one_never_reaches_the_reference_s_kernel():
    row = torch.ones(2, 1, dtype=torch.int8).T
    assert row.is_contiguous() and widen(row).stride() == (2, 1)
    program = record(torch._int_mm, [row, torch.ones(2, 2, dtype=torch.int8)]).program
    assert ATEN.evaluate(program).values[program.outputs[0]].data.tolist() == [[2, 2]]


@pytest.mark.parametrize("leak, faulty", [(2e-8, False), (1e-3, True)])
def test_a_rounded_coordinate_lets_a_neighbour_into_a_zero(leak, faulty):
    def resize(x):
        return F.interpolate(x, (1, 6, 2), mode="trilinear")

    x = torch.tensor([0.0, 1]).view(1, 1, 1, 2, 1)
    result = resize(x.double()).float()
    result[..., 1, :] = leak
    assert verdict_of(resize, [x], result).faulty == faulty


@pytest.mark.parametrize("mode, faulty", [("bicubic", False), ("bilinear", True)])
def test_only_a_cubic_s_weight_may_turn_an_infinity_round(mode, faulty):
    def sample(x, grid):
        return F.grid_sample(x, grid, mode, align_corners=False)

    operands = [torch.tensor([1, 1, np.inf, 1, 1]).view(1, 1, 5, 1), torch.tensor([[[[0.3, -0.3]]]])]
    assert sample(*operands).isinf().all()
    assert verdict_of(sample, operands, -sample(*operands)).faulty == faulty


@pytest.mark.parametrize("factor, faulty", [(1, False), (1.001, True)])
def test_a_cubic_s_weight_near_zero_cancels_in_the_gradient_too(factor, faulty):
    def gradient(x, grid, incoming):
        return torch.autograd.grad(F.grid_sample(x, grid, "bicubic", align_corners=True), x, incoming)

    random = torch.Generator().manual_seed(0)
    grid = torch.rand(400, 2, 1, 2, generator=random) * 2 - 1
    operands = [torch.ones(400, 1, 2, 32, requires_grad=True), grid, torch.ones(400, 1, 2, 1)]
    assert verdict_of(gradient, operands, gradient(*operands)[0] * factor).faulty == faulty


@pytest.mark.parametrize("batch", [(), (1,)])
def test_a_filter_of_one_tap_may_go_through_an_fft(batch):
    x, weight = torch.full((*batch, 1, 1, 1), -1.4), torch.ones(1, 1, 1, 1)
    program = record(lambda x, weight: F.conv2d(x, weight, padding=1), [x, weight]).program
    by_fft = torch.fft.irfft2(torch.fft.rfft2(F.pad(x, (1, 1, 1, 1))), (3, 3)).numpy()
    expected = ATEN.evaluate(program)
    assert judge(program, expected, {program.outputs[0]: by_fft}).verdict is Verdict.OK
    assert judge(program, expected, {program.outputs[0]: by_fft + 1e-3}).verdict is Verdict.WRONG
