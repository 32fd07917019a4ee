"""Grouped, scaled and packed products, fused and flex attention: each against the unfused computation."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as flex

from opvet._dialects import dialect
from opvet._dialects.aten.record import record
from opvet._dialects.aten.source import function_of, function_source
from opvet._errors import InvalidProgram
from opvet._judge import Verdict, judge
from opvet._program import dtypes, edits, store

aten, FLOAT8 = torch.ops.aten, torch.float8_e4m3fn


@pytest.fixture(params=range(4))
def pick(request):
    """Seeds PyTorch, and gives a function that picks one of its arguments."""
    torch.manual_seed(request.param)
    return lambda *options: options[torch.randint(len(options), ())]


def agrees(function, operands, right, tolerance=1e-9):
    """Holds the reference of the call to `right`, and gives its Program."""
    program = record(function, operands).program
    value = dialect("aten").evaluate(program).values[program.outputs[0]]
    scale = right.abs().max().item()
    np.testing.assert_allclose(value.data, right.double().numpy(), rtol=0, atol=tolerance * scale)
    return program


def verdict(program, *results):
    expected = dialect("aten").evaluate(program)
    pairs = zip(expected.values.items(), results, strict=True)
    actual = {name: dtypes.convert(got.double().numpy(), value.dtype) for (name, value), got in pairs}
    return judge(program, expected, actual).verdict


def holds_the_kernel(program, result):
    """The judge passes what PyTorch's own kernel gives, and not the same 3% off."""
    assert verdict(program, result) is Verdict.OK
    assert verdict(program, result.double() * 1.03) is Verdict.WRONG


def groups(pick, ranks, dtype):
    """Two operands and offsets, and for each group its operands' parts and its place in the result."""
    count, (m, k, n) = pick(1, 3, 4), (16 * pick(1, 2, 3) for _ in range(3))
    left = torch.randn((count, m, k)[-ranks[0] :]).to(dtype)
    right = torch.randn((count, n, k)[-ranks[1] :]).to(dtype).mT
    extent = {(2, 3): m, (3, 2): n, (2, 2): k, (3, 3): 0}[ranks]
    ends = [*sorted(16 * torch.randint(extent // 16 + 1, ()).item() for _ in range(count - 1)), extent]
    parts, every = [], slice(None)
    for group, span in enumerate(map(slice, [0, *ends], ends)):
        parts.append(
            {
                (2, 3): (span, group, span),
                (3, 2): (group, (every, span), (every, span)),
                (2, 2): ((every, span), span, group),
                (3, 3): (group, group, group),
            }[ranks]
        )
    shape = (m, n) if ranks[0] != ranks[1] else (count, m, n)
    return left, right, torch.tensor(ends, dtype=torch.int32) if extent else None, parts, shape


RANKS = pytest.mark.parametrize("ranks", [(2, 3), (3, 2), (2, 2), (3, 3)], ids=str)


@RANKS
def test_a_grouped_product_is_a_product_for_each_group(ranks, pick):
    left, right, offs, parts, shape = groups(pick, ranks, pick(torch.bfloat16, torch.float32))
    unfused = torch.zeros(shape, dtype=torch.float64)
    for a, b, place in parts:
        unfused[place] = left[a].double() @ right[b].double()
    program = agrees(torch._grouped_mm, [left, right, offs], unfused)
    holds_the_kernel(program, torch._grouped_mm(left, right, offs))


def test_only_the_rows_past_the_last_group_may_hold_anything():
    operands = torch.randn(8, 8), torch.randn(2, 8, 8), torch.tensor([2, 5], dtype=torch.int32)
    program, result = record(torch._grouped_mm, operands).program, torch._grouped_mm(*operands)
    result[5:] = math.nan
    assert verdict(program, result) is Verdict.OK
    result[4] = 0
    assert verdict(program, result) is Verdict.WRONG


@pytest.mark.parametrize(("columns", "offs"), [(8, [5, 2]), (8, [2, 9]), (7, [2, 8])])
def test_groups_that_a_kernel_would_not_take_are_invalid(columns, offs):
    operands = torch.randn(8, 8), torch.randn(2, 8, 8), torch.tensor([2, 8], dtype=torch.int32)
    program = record(torch._grouped_mm, operands).program
    _, weights, offsets = program.inputs
    program = edits.with_fields(program, [offsets], data=np.int32(offs))
    program = edits.with_fields(program, [weights], shape=(2, 8, columns), data=np.ones((2, 8, columns), "f"))
    with pytest.raises(InvalidProgram):
        dialect("aten").evaluate(program)


@RANKS
def test_a_scaled_grouped_product_scales_each_row_and_column(ranks, pick):
    left, right, offs, parts, shape = groups(pick, ranks, FLOAT8)
    each = (len(parts),) if ranks == (2, 2) else ()
    rows, columns = torch.rand(*each, *left.shape[:-1]), torch.rand(*each, *right.mT.shape[:-1])
    unfused = torch.zeros(shape, dtype=torch.float64)
    for group, (a, b, place) in enumerate(parts):
        of_rows = rows[a if ranks == (2, 3) else group].double()
        of_columns = columns[b[1] if ranks == (3, 2) else group].double()
        unfused[place] = left[a].double() @ right[b].double() * of_rows.outer(of_columns)
    rows, columns = (rows.flatten(), columns.flatten()) if each else (rows, columns)
    agrees(torch._scaled_grouped_mm, [left, right, rows, columns, offs], unfused)
    by_rows = F.ScalingType.RowWise
    agrees(
        lambda a, b, *rest: F.scaled_grouped_mm(a, b, rest[0], by_rows, rest[1], by_rows, offs=rest[2]),
        [left, right, rows, columns, offs],
        unfused,
    )


def blocks(rows, inner, size):
    """Float8 values, a scale for each block of `size`, and the matrix that they stand for."""
    values = torch.randn(rows, inner).to(FLOAT8)
    height, width = min(size[0], rows), min(size[1], inner)
    scales = 2.0 ** torch.randint(-3, 3, (rows // height, inner // width))
    return values, scales, values.double() * torch.kron(scales, torch.ones(height, width))


def padded(scales):
    return F.pad(scales, (0, -scales.shape[1] % 4)).T


def swizzled(scales):
    from torchao.prototype.mx_formats.utils import to_blocked

    return to_blocked(scales.to(torch.float8_e8m0fnu))


# The extents of a block, and how `F.scaled_mm` wants its scales.
RECIPES = {
    "TensorWise": ((999, 999), torch.clone),
    "RowWise": ((1, 999), torch.clone),
    "BlockWise1x128": ((1, 128), torch.clone),
    "BlockWise128x128": ((128, 128), padded),
    "BlockWise1x32": ((1, 32), swizzled),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_scaled_product_is_that_of_the_scaled_operands(recipe, pick):
    names = pick((recipe, "BlockWise1x128"), ("BlockWise1x128", recipe)) if "128" in recipe else (recipe,) * 2
    inner, dtype = 128 * pick(1, 2, 3), pick(torch.bfloat16, torch.float32)
    (a, sa, left), (b, sb, right) = (blocks(128 * pick(1, 2), inner, RECIPES[name][0]) for name in names)
    bias = pick(None, torch.randn(len(b)).to(dtype))
    unfused = left @ right.T + (0 if bias is None else bias.double())

    def newer(a, b, sa, sb, bias):
        first, second = (getattr(F.ScalingType, name) for name in names)
        swizzle = F.SwizzleType.SWIZZLE_32_4_4 if "x32" in recipe else None
        return F.scaled_mm(a, b, sa, first, sb, second, swizzle, swizzle, bias, dtype)

    agrees(newer, [a, b.T, RECIPES[names[0]][1](sa), RECIPES[names[1]][1](sb), bias], unfused)
    if "x32" not in recipe:
        operands = [a, b.T, sa, sb.T, bias, None, dtype]
        program = agrees(torch._scaled_mm, operands, unfused)
    if recipe == "TensorWise":  # the only one that every release has on the CPU
        holds_the_kernel(program, torch._scaled_mm(*operands))


def test_a_product_with_int8_weights(pick):
    dtype, rows, inner = pick(torch.bfloat16, torch.float32), 8 * pick(1, 3), 32 * pick(1, 4)
    x, scales = torch.randn(pick(5, 9), inner).to(dtype), torch.rand(rows).to(dtype)
    weights = torch.randint(-128, 128, (rows, inner), dtype=torch.int8)
    unfused = F.linear(x.double(), weights * scales.double()[:, None])
    program = agrees(torch._weight_int8pack_mm, [x, weights, scales], unfused)
    holds_the_kernel(program, torch._weight_int8pack_mm(x, weights, scales))


def packed_for_cuda(whole, tiles):
    """Word by word, as the fragments of NVIDIA's m16n8k16 instruction need them."""
    packed = np.zeros((len(whole) // 8, whole.shape[1] // 16 // tiles, 32, tiles // 2), np.uint32)
    for tile, span, thread, word in np.ndindex(packed.shape):
        first = (span * tiles + 2 * word) * 16 + thread % 4 * 2
        for place, step in enumerate((0, 8, 16, 24, 1, 9, 17, 25)):
            packed[tile, span, thread, word] |= whole[tile * 8 + thread // 4][first + step] << 4 * place
    return torch.from_numpy(packed.view(np.int32))


def test_a_product_with_int4_weights(pick):
    dtype, rows, size = pick(torch.bfloat16, torch.float32), 16 * pick(1, 4, 5), pick(32, 64, 128)
    x, whole = torch.randn(pick(4, 7), 128).to(dtype), torch.randint(16, (rows, 128), dtype=torch.int32)
    table = torch.randn(128 // size, rows, 2).to(dtype)
    scales, zeros = table.double().repeat_interleave(size, 0).unbind(-1)
    unfused = x.double() @ ((whole.T - 8) * scales + zeros)
    operands = [x, aten._convert_weight_to_int4pack_for_cpu(whole, 1), size, table]
    program = agrees(aten._weight_int4pack_mm_for_cpu, operands, unfused)
    holds_the_kernel(program, aten._weight_int4pack_mm_for_cpu(*operands))
    packed = packed_for_cuda(whole.numpy().astype(np.uint32), pick(2, 4, 8))
    agrees(aten._weight_int4pack_mm, [x, packed, size, table], unfused)


def attention_operands(pick, dtype=torch.float32):
    heads, queries, keys = pick(1, 2), pick(3, 17), pick(17, 40)
    shapes = [(2, heads * pick(1, 2), queries, 16), *[(2, heads, keys, 16)] * 2]
    return [torch.randn(shape).to(dtype) for shape in shapes]


def attention(query, key, value, **options):
    return F.scaled_dot_product_attention(
        query.double(), key.double(), value.double(), enable_gqa=True, **options
    )


@pytest.mark.parametrize("kernel", ["cudnn", "efficient", "flash"])
def test_each_fused_kernel_of_attention_is_attention(kernel, pick):
    operands, scale, causal = attention_operands(pick, torch.bfloat16), pick(None, 0.4), pick(True, False)
    queries, keys = operands[0].shape[2], operands[1].shape[2]
    bias = torch.randn(2, 1, queries, keys).bfloat16() * (kernel != "flash")
    causal &= queries == keys
    seen = torch.ones(queries, keys).tril().bool() | (not causal)
    unfused = attention(*operands, attn_mask=bias.double().masked_fill(~seen, -math.inf), scale=scale)
    operator = getattr(aten, f"_scaled_dot_product_{kernel}_attention")
    extra = [] if kernel == "flash" else [bias, False]
    program = agrees(
        lambda *args: operator(*args, is_causal=causal, scale=scale)[0], operands + extra, unfused
    )
    holds_the_kernel(program, unfused)


def test_a_chosen_kernel_of_attention_stays_chosen(tmp_path):
    def model(x):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(x, x, x)

    x = torch.randn(1, 2, 4, 8)
    program = store.from_text(store.to_text(agrees(model, [x], attention(x, x, x))))
    assert "sdpa_kernel([torch.nn.attention.SDPBackend.CUDNN_ATTENTION])" in function_source(program)


def flex_case(pick):
    query, key, value = attention_operands(pick)
    slopes, window = torch.rand(query.shape[1]), pick(2, 9)
    documents = torch.randint(2, (2, 40)).sort().values
    blocks = flex.create_block_mask(
        lambda b, h, q, kv: (q >= kv) & (q - kv <= window) & (documents[b, q] == documents[b][kv]),
        *(2, None, query.shape[2], key.shape[2], "cpu", pick(8, 128)),
    )

    def model(query, key, value):
        def capped(score, b, h, q, kv):
            return torch.tanh(score / 3) * 3 + slopes[h] * (kv - q)

        return flex.flex_attention(query, key, value, capped, blocks, enable_gqa=True)

    q, kv = torch.arange(query.shape[2])[:, None], torch.arange(key.shape[2])
    seen = (q >= kv) & (q - kv <= window) & (documents[:, q] == documents[:, None, kv])
    keys, values = (each.double().repeat_interleave(len(slopes) // key.shape[1], 1) for each in (key, value))
    scores = (query.double() @ keys.mT / 12).tanh() * 3 + slopes.double()[:, None, None] * (kv - q)
    return model, [query, key, value], scores.masked_fill(~seen[:, None], -math.inf).softmax(-1) @ values


def test_flex_attention_is_one_node_with_its_functions(pick):
    program = agrees(*flex_case(pick))
    assert program.ops[-1] == "higher_order.flex_attention" and "aten.tanh" not in program.ops


@pytest.mark.slow
def test_flex_attention_is_written_as_it_was_called():
    model, operands, _ = flex_case(lambda *options: options[-1])
    program = store.from_text(store.to_text(record(model, operands).program))
    (result,) = function_of(program)(*(torch.from_numpy(each.values) for each in program.inputs.values()))
    torch.testing.assert_close(result, model(*operands))
    holds_the_kernel(program, result)


def test_flex_attention_keeps_to_blocks_that_were_listed_by_hand():
    x = torch.randn(1, 1, 8, 16)
    blocks = flex.BlockMask.from_kv_blocks(
        torch.ones(1, 1, 2).int(), torch.tensor([[[[0, 1], [1, 0]]]]).int(), BLOCK_SIZE=4
    )
    seen = torch.block_diag(*torch.ones(2, 4, 4)).bool()
    agrees(lambda x: flex.flex_attention(x, x, x, block_mask=blocks), [x], attention(x, x, x, attn_mask=seen))


@pytest.mark.parametrize(
    "text", ["print(1)", "torch.save(_score, 'x')", "_score.__class__", "[x for x in _b]"]
)
def test_a_stored_function_of_flex_attention_may_only_call_operators(text):
    program = record(lambda x: flex.flex_attention(x, x, x), [torch.ones(1, 1, 2, 16)]).program
    program = edits.with_argument(program, len(program.nodes) - 1, "score_mod", text)
    for use in (function_source, dialect("aten").evaluate):
        with pytest.raises(InvalidProgram, match="more than call operators"):
            use(program)


@pytest.mark.parametrize(
    ("dtype", "given", "right"),
    [
        (FLOAT8, [1.25, 448, -448], Verdict.OK),
        (FLOAT8, [1.25, math.nan, math.nan], Verdict.OK),
        (FLOAT8, [1.25, 416, -448], Verdict.WRONG),
        (FLOAT8, [math.nan, 448, -448], Verdict.WRONG),
        (torch.float8_e5m2, [1.25, 57344, -math.inf], Verdict.OK),
        (torch.float8_e5m2, [1.25, math.nan, -math.inf], Verdict.WRONG),
    ],
)
def test_a_cast_to_float8_may_saturate_or_overflow(dtype, given, right):
    program = record(lambda x: x.to(dtype), [torch.tensor([1.3, 1e6, -math.inf])]).program
    assert verdict(program, torch.tensor(given)) is right
