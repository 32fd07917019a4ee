"""Random calls of ONNX Runtime's own operators, each with its results as PyTorch computes them.

A maker gives the operands and attributes by name, and the results. NaN marks an element that is open.
"""

import math

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

from opvet._program import Node, Program, Ref, Tensor

MAKERS = {}
_STANDARD_DOMAIN = ("SimplifiedLayerNormalization", "LayerNormalization")


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def one(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def sizes(self, count, low=2, high=5):
        return self.rng.integers(low, high, count, endpoint=True).tolist()

    def normal(self, *shape, scale=1.0):
        """In float64, but with float32's values."""
        return torch.from_numpy(np.asarray(scale * self.rng.standard_normal(shape), "f")).double()

    def maybe(self, *shape):
        return self.one(None, self.normal(*shape))

    def integers(self, high, *shape, dtype=torch.int64, low=0):
        return torch.from_numpy(np.asarray(self.rng.integers(low, high, shape))).to(dtype)

    def steps(self, *shape, size=0.05):
        return ((1 + self.normal(*shape).tanh() / 2) * size).float().double()

    def quantised(self, *shape, by_column=False):
        """Codes, their scale and zero point, and what they stand for."""
        own = shape[-1:] if by_column else ()
        codes, zero = (self.integers(128, *each, dtype=torch.uint8) for each in (shape, own))
        scale = self.steps(*own, size=0.02)
        return codes, scale, zero, (codes.double() - zero) * scale


def maker(ops):
    def register(function):
        MAKERS.update(dict.fromkeys(ops.split(), function))

    return register


def call(op, seed):
    """A Program, and its results. A result that is None is not asked for."""
    args, results = MAKERS[op](Draw(seed), op)
    results = results if isinstance(results, list) else [results]
    inputs = {}

    def arg(name, value):
        if isinstance(value, list):
            return tuple(arg(f"{name}{place}", item) for place, item in enumerate(value))
        if isinstance(value, torch.Tensor):
            value = (value.float() if value.is_floating_point() else value).numpy().copy()
        if not isinstance(value, np.ndarray):
            return value
        inputs[name] = Tensor.of(value, constant=bool(inputs))
        return Ref(name)

    outputs = tuple("" if result is None else f"y{place}" for place, result in enumerate(results))
    domain = "" if op in _STANDARD_DOMAIN else "com.microsoft"
    node = Node(op, {k: arg(k, v) for k, v in args.items() if v is not None}, outputs, domain)
    opsets = {domain: 1, "": 14 if op == "LayerNormalization" else 21}
    wanted = {name: result.numpy() for name, result in zip(outputs, results, strict=True) if name}
    return Program("onnx", inputs, (node,), tuple(wanted), opsets), wanted


def plus(x, bias):
    return x if bias is None else x + bias


def packed(codes, bits):
    """Low bits first, through a string of bits."""
    digits = np.unpackbits(codes.numpy().astype(np.uint8)[..., None], -1, bits, "little")
    return np.packbits(digits.reshape(*codes.shape[:-1], -1), -1, "little")


def blockwise(draw, shape, bits, block, with_zeros):
    """Codes, scales, zero points and weights, for blocks along the last axis."""
    outer, blocks = shape[:-1], math.ceil(shape[-1] / block)
    codes, scales = draw.integers(2**bits, *outer, blocks, block), draw.steps(*outer, blocks, size=0.5**bits)
    zeros = draw.integers(2**bits, *outer, blocks) if with_zeros else None
    centred = codes - (2 ** (bits - 1) if zeros is None else zeros[..., None])
    return codes, scales, zeros, (centred * scales[..., None]).flatten(-2)[..., : shape[-1]]


@maker("Gelu BiasGelu FastGelu QuickGelu BiasSplitGelu BiasAdd GatedAdd GemmFastGelu LinearAttentionGate")
def _(draw, op):
    shape = (*draw.sizes(2), 8)
    x, y, bias, alpha = draw.normal(*shape), draw.normal(*shape), draw.normal(8), draw.one(1.0, 1.75)
    gate, w, optional = draw.normal(*shape[:2], 1), draw.normal(8, 8), draw.one(None, bias)
    left, right = (x + bias).chunk(2, -1)
    return {
        "Gelu": ({"X": x}, functional.gelu(x)),
        "BiasGelu": ({"A": x, "B": bias}, functional.gelu(x + bias)),
        "FastGelu": ({"X": x, "bias": optional}, functional.gelu(plus(x, optional), approximate="tanh")),
        "QuickGelu": ({"X": x, "alpha": alpha}, x * torch.sigmoid(alpha * x)),
        "BiasSplitGelu": ({"X": x, "bias": bias}, left * functional.gelu(right)),
        "BiasAdd": ({"X": x, "bias": bias, "skip": y}, x + bias + y),
        "GatedAdd": ({"X": x, "Y": y, "gate": gate}, torch.addcmul(x, y, gate)),
        "GemmFastGelu": ({"X": x, "W": w, "bias": bias}, functional.gelu(x @ w + bias, approximate="tanh")),
        "LinearAttentionGate": (
            {"a": x, "dt_bias": bias, "decay_scale": w[0], "b": y},
            [w[0] * functional.softplus(x + bias), y.sigmoid()],
        ),
    }[op]


@maker("FusedMatMul TransposeMatMul")
def _(draw, op):
    (m, k, n), args = draw.sizes(3), {"alpha": draw.one(1.0, -0.5)}
    a, b = draw.normal(2, 3, m, k), draw.normal(2, 3, k, n)
    for side, x in (("A", a), ("B", b)):
        flip, batch = draw.one(0, 1), draw.one(0, 1) if op == "FusedMatMul" else None
        x = x.mT if flip else x
        args |= {
            side: x.permute(2, 0, 1, 3) if batch else x,
            f"trans{side}": flip,
            f"transBatch{side}": batch,
        }
    return args, args["alpha"] * a @ b


ACTIVATIONS = (
    ("Relu", (), torch.relu),
    ("Tanh", (), torch.tanh),
    ("Sigmoid", (), torch.sigmoid),
    ("LeakyRelu", (0.25,), lambda x: functional.leaky_relu(x, 0.25)),
    ("HardSigmoid", (0.25, 0.375), lambda x: (x / 4 + 0.375).clamp(0, 1)),
)


@maker("FusedGemm")
def _(draw, op):
    (m, k, n), (name, numbers, activation) = draw.sizes(3), draw.one(*ACTIVATIONS)
    a, b, c, flip = draw.normal(m, k), draw.normal(k, n), draw.normal(n), draw.one(0, 1)
    args = {
        "A": a,
        "B": b.T if flip else b,
        "C": c,
        "transB": flip,
        "alpha": 0.5,
        "beta": 2.0,
        "activation": name,
    }
    args |= dict(zip(("activation_alpha", "activation_beta"), numbers, strict=False))
    return args, activation(torch.addmm(c, a, b, alpha=0.5, beta=2))


@maker("FusedConv NhwcConv")
def _(draw, op):
    group, stride, pad = draw.sizes(3, 1, 2)
    x, w, b = draw.normal(2, 2 * group, 6, 5), draw.normal(4, 2, 3, 2), draw.maybe(4)
    y = functional.conv2d(x, w, b, stride, pad, 1, group)
    args = {"B": b, "group": group, "strides": (stride,) * 2, "pads": (pad,) * 4}
    if op == "NhwcConv":
        return {"X": x.movedim(1, -1), "W": w.movedim(1, -1), **args}, y.movedim(1, -1)
    name, numbers, activation = draw.one(*ACTIVATIONS, ("Clip", (-1.0, 2.0), lambda x: x.clamp(-1, 2)))
    args |= {"Z": draw.maybe(*y.shape), "activation": name, "activation_params": numbers or None}
    return {"X": x, "W": w, **args}, activation(plus(y, args["Z"]))


@maker("MatMulNBits")
def _(draw, op):
    k, n, bits, block = draw.one(16, 40, 100), draw.one(1, 7), draw.one(2, 4, 8), draw.one(16, 32, 128)
    codes, scales, zeros, w = blockwise(draw, (n, k), bits, block, draw.one(0, 1, 1))
    a, bias, groups = draw.normal(2, 3, k), draw.maybe(n), None
    if zeros is not None and bits == 4 and draw.one(0, 1):
        groups = draw.integers(scales.shape[1], k, dtype=torch.int32)
        w = (codes.flatten(1)[:, :k] - zeros[:, groups.long()]) * scales[:, groups.long()]
    zeros = None if zeros is None else draw.one(packed(zeros, bits), zeros.double())
    args = {
        "A": a,
        "B": packed(codes, bits),
        "scales": draw.one(scales, scales.flatten()),
        "zero_points": zeros,
    }
    args |= {"g_idx": groups, "bias": bias, "K": k, "N": n, "bits": bits, "block_size": block}
    return args | {"accuracy_level": draw.one(0, 1, 4)}, functional.linear(a, w, bias)


@maker("MatMulBnb4")
def _(draw, op):
    codes, scales, a, kind = draw.integers(16, 3, 32), draw.steps(6), draw.normal(2, 32), draw.one(0, 1)
    if kind:  # quantiles of the normal distribution, as the QLoRA paper chooses them
        sides = [torch.special.ndtri(torch.linspace(0.9677083, 0.5, n).double())[:-1] for n in (8, 9)]
        book = torch.cat([-sides[0], torch.zeros(1), sides[1].flip(0)]) / sides[1][0]
    else:
        book = (
            torch.tensor([0, 0.0625, 8, 12, 4, 6, 2, 3]).double().outer(torch.tensor([1, -1])).T.flatten()
            / 12
        )
    w = (book[codes].view(6, 16) * scales[:, None]).view(3, 32)
    stored = (codes[:, ::2] * 16 + codes[:, 1::2]).flatten().byte()
    return {
        "A": a,
        "B": stored,
        "absmax": scales,
        "K": 32,
        "N": 3,
        "block_size": 16,
        "quant_type": kind,
    }, a @ w.T


@maker("MatMulBlockQuantizedFp4Weight MatMulBlockQuantizedFp8Weight")
def _(draw, op):
    a, bias = draw.normal(2, 32), draw.maybe(3)
    if "Fp8" in op:
        b, scales, step = draw.normal(3, 32).to(torch.float8_e4m3fn), draw.steps(3, 2), draw.one(None, 0.125)
        args = {"A": a, "B": b.view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn)}
        args |= {"b_scale": scales, "a_scale": step and torch.tensor(step)}
        a = (a / step).float().to(torch.float8_e4m3fn).double() * step if step else a
        w = b.double() * scales.repeat_interleave(16, 1)
    else:
        codes, scales = draw.integers(16, 3, 32), draw.steps(3, 2, size=1).to(torch.float8_e4m3fn)
        args = {"A": a, "B": packed(codes, 4), "weight_scale": scales.view(torch.uint8)}
        args["weight_scale_2"] = torch.tensor(0.75)
        numbers = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - codes // 8 * 2)
        w = 0.75 * numbers * scales.double().repeat_interleave(16, 1)
    return args | {"bias": bias, "block_size": 16}, functional.linear(a, w, bias)


@maker("GatherBlockQuantized")
def _(draw, op):
    bits, ids = draw.one(2, 4, 8, "int4"), draw.integers(5, 2, 3, low=-5)
    signed = bits == "int4"
    codes, scales, zeros, table = blockwise(draw, (5, 48), 4 if signed else bits, 16, draw.one(0, 1))
    if not signed:
        args = {
            "data": packed(codes.flatten(1), bits),
            "zero_points": zeros if zeros is None else packed(zeros, bits),
        }
        return args | {"indices": ids, "scales": scales, "bits": bits, "block_size": 16}, table[ids]
    along, across = draw.one(0, 1), draw.one(0, 1)
    data, zeros = (
        x if x is None else (x.flatten(1) - 8).numpy().astype(ml_dtypes.int4) for x in (codes, zeros)
    )
    if not across:
        data, zeros, scales, table = (x if x is None else x.T for x in (data, zeros, scales, table))
    args = {"data": data, "indices": ids, "scales": scales, "zero_points": zeros, "block_size": 16}
    return args | {"gather_axis": along, "quantize_axis": across}, table[:, ids] if along else table[ids]


@maker("LayerNormalization SimplifiedLayerNormalization")
def _(draw, op):
    shape, axis, epsilon = draw.sizes(3), draw.one(-1, 1), draw.one(2.0**-17, 0.125)
    x, scale, bias = draw.normal(*shape), draw.normal(*shape[axis:]), draw.maybe(*shape[axis:])
    args = {"X": x, "axis": axis, "epsilon": epsilon}
    if op == "LayerNormalization":
        return args | {"Scale": scale, "B": bias}, functional.layer_norm(x, scale.shape, scale, bias, epsilon)
    return args | {"scale": scale}, functional.rms_norm(x, scale.shape, scale, epsilon)


@maker("SkipLayerNormalization SkipSimplifiedLayerNormalization")
def _(draw, op):
    (*outer, width), epsilon = draw.sizes(3, 3), draw.one(2.0**-17, 0.125)
    x, skip = draw.normal(*outer, width), draw.normal(draw.one(1, outer[0]), outer[1], width)
    args = {
        "input": x,
        "skip": skip,
        "gamma": draw.normal(width),
        "bias": draw.maybe(width),
        "epsilon": epsilon,
    }
    total = plus(x + skip, args["bias"])
    if "Simplified" in op:
        return args, [functional.rms_norm(total, [width], args["gamma"], epsilon), None, None, total]
    args["beta"] = draw.maybe(width)
    return args, [
        functional.layer_norm(total, [width], args["gamma"], args["beta"], epsilon),
        None,
        None,
        total,
    ]


@maker("GatedRMSNorm")
def _(draw, op):
    x, gate, scale, kind = (
        draw.normal(2, 3, 8),
        draw.normal(2, 3, 8),
        draw.normal(4),
        draw.one("silu", "sigmoid"),
    )
    normal = functional.rms_norm(x.view(2, 3, 2, 4), [4], scale, 1e-5).flatten(2)
    return {"X": x, "scale": scale, "gate": gate, "activation": kind}, normal * getattr(functional, kind)(
        gate
    )


@maker("EmbedLayerNormalization QEmbedLayerNormalization")
def _(draw, op):
    lengths, segments = draw.integers(5, 2, low=1), draw.one(0, 1)
    args = {"input_ids": draw.integers(7, 2, 4).int(), "mask": (torch.arange(4) < lengths[:, None]).int()}
    shapes = {"word_embedding": (7, 6), "position_embedding": (5, 6), "gamma": (6,), "beta": (6,)}
    real = {}
    for name, shape in (shapes | {"segment_embedding": (2, 6)} if segments else shapes).items():
        codes, scale, zero, real[name] = draw.quantised(*shape)
        if op.startswith("Q"):
            key = name if name.startswith("segment") else f"{name}_quant"
            args |= {key: codes, f"{name}_scale": scale, f"{name}_zero_point": zero}
        else:
            args[name] = real[name] = draw.normal(*shape)
    positions = torch.arange(4)
    if not op.startswith("Q") and draw.one(0, 1):
        args["position_ids"] = positions = draw.integers(5, 2, 4).int()
    total = real["word_embedding"][args["input_ids"]] + real["position_embedding"][positions]
    if segments:
        args["segment_ids"] = draw.integers(2, 2, 4).int()
        total += real["segment_embedding"][args["segment_ids"]]
    results = [functional.layer_norm(total, [6], real["gamma"], real["beta"], 1e-12), lengths]
    return args, results if op.startswith("Q") else [*results, total]


@maker("GroupNorm SkipGroupNorm")
def _(draw, op):
    x, gamma, beta, groups = draw.normal(2, 3, 4, 6), draw.normal(6), draw.normal(6), draw.one(1, 2, 3)
    args = {"X": x, "gamma": gamma, "beta": beta, "groups": groups, "activation": draw.one(0, 1)}
    if op == "SkipGroupNorm":
        args |= {"skip": draw.one(draw.normal(2, 6), draw.normal(*x.shape)), "bias": draw.maybe(6)}
        x = plus(x + (args["skip"] if args["skip"].ndim == 4 else args["skip"][:, None, None]), args["bias"])
    y = functional.group_norm(x.movedim(-1, 1), groups, gamma, beta).movedim(1, -1)
    y = functional.silu(y) if args["activation"] else y
    return args, y if op == "GroupNorm" else [y, x]


def turned(x, cos, sin, interleaved):
    """(batch, heads, tokens, size) as complex numbers, times the angles (batch, tokens, pairs)."""
    width = 2 * cos.shape[-1]
    pairs = x[..., :width].unflatten(-1, (-1, 2)) if interleaved else x[..., :width].unflatten(-1, (2, -1)).mT
    pairs = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * torch.complex(cos, sin)[:, None])
    return torch.cat([(pairs if interleaved else pairs.mT).flatten(-2), x[..., width:]], -1)


def joined(x):
    return x.transpose(1, 2).flatten(2)


@maker("RotaryEmbedding MRotaryEmbedding")
def _(draw, op):
    x, width, interleaved = draw.normal(2, 3, 4, 16), draw.one(12, 16), draw.one(0, 1)
    cos, sin, ids = draw.normal(9, width // 2), draw.normal(9, width // 2), draw.integers(9, 2, 4)
    args = {
        "position_ids": ids,
        "interleaved": interleaved,
        "num_heads": 3,
        "rotary_embedding_dim": width % 16,
    }
    if op == "MRotaryEmbedding":
        sections, ids = (width // 2 - 3, 2, 1), draw.integers(9, 3, 2, 4)
        args |= {"position_ids": ids, "mrope_section": sections, "mrope_layout": draw.one(0, 1)}
        streams = [0, 1, 2, 0, 1, 0, 0, 0] if args["mrope_layout"] else [0] * sections[0] + [1, 1, 2]
        angles = [torch.stack([c[ids[streams[n]], n] for n in range(width // 2)], -1) for c in (cos, sin)]
    else:
        if draw.one(0, 1):
            args["position_ids"], ids = torch.tensor([3]), torch.arange(3, 7).expand(2, 4)
        angles = cos[ids], sin[ids]
    layout = draw.one(joined, torch.clone)
    args |= {"cos_cache": cos, "sin_cache": sin}
    return {"input": layout(x), **args}, layout(turned(x, *angles, interleaved))


def masks(draw, queries, past, with_bias=True):
    """Attributes and operands for a batch of 2 with 3 heads, and the mask that they add up to."""
    keys, kind = past + queries, draw.one("", "lengths", "by key", "by query")
    lengths = draw.integers(keys + 1, 2, low=1)
    kept = (torch.arange(keys) < lengths[:, None] if kind else torch.ones(2, keys).bool())[:, None]
    if kind == "by query":
        kept = (draw.integers(2, 2, queries, keys) > 0) | (torch.arange(keys) == 0)
    mask = {"lengths": lengths.int(), "by key": kept[:, 0].int(), "by query": kept.int()}.get(kind)
    args = {"num_heads": 3, "unidirectional": draw.one(0, 1), "scale": draw.one(None, 0.5)}
    args["attention_bias"] = draw.maybe(draw.one(1, 2), draw.one(1, 3), queries, keys) if with_bias else None
    seen = kept[:, None] & torch.ones(queries, keys).tril(past if args["unidirectional"] else keys).bool()
    return args, mask, plus(torch.where(seen, 0.0, -math.inf).double(), args["attention_bias"])


def growing_attention(draw):
    queries, past, form = draw.one(1, 4), draw.one(0, 3), draw.one("apart", "apart", "qkv", "kv", "in heads")
    past *= form == "apart"
    args, mask, added = masks(draw, queries, past)
    q, k, v = (draw.normal(2, 3, queries, 4) for _ in range(3))
    operands = {
        "apart": {"query": joined(q), "key": joined(k), "value": joined(v), "bias": draw.maybe(36)},
        "qkv": {"query": torch.stack([q, k, v], 3).transpose(1, 2)},
        "kv": {"query": joined(q), "key": torch.stack([k, v], 3).transpose(1, 2)},
        "in heads": {"query": joined(q), "key": k, "value": v},
    }[form]
    if operands.get("bias") is not None:
        q, k, v = (x + b for x, b in zip((q, k, v), operands["bias"].view(3, 3, 1, 4), strict=True))
    if past:
        args |= {"past_key": draw.normal(2, 3, past, 4), "past_value": draw.normal(2, 3, past, 4)}
        k, v = torch.cat([args["past_key"], k], 2), torch.cat([args["past_value"], v], 2)
    y = joined(functional.scaled_dot_product_attention(q, k, v, added, scale=args["scale"]))
    scores = (q @ k.mT * (args["scale"] or 0.5) + added).nan_to_num(neginf=math.nan)
    return operands | args | {"key_padding_mask": mask}, [y, k, v, scores] if past else y


@maker("Attention QAttention")
def _(draw, op):
    past = draw.one(0, 3)
    args, mask, added = masks(draw, 4, past, op == "Attention" and not past)
    wide = 4 if past or op == "QAttention" else draw.one(4, 2)
    x, w, bias = draw.normal(2, 4, 5), draw.normal(5, 24 + 3 * wide, scale=0.4), draw.normal(24 + 3 * wide)
    operands = {"input": x, "weights": w, "qkv_hidden_sizes": (12, 12, 6) if wide == 2 else None}
    if op == "QAttention":
        (*given, x), (*stored, w) = draw.quantised(2, 4, 5), draw.quantised(5, 36, by_column=draw.one(0, 1))
        names = [name + part for name in ("input", "weight") for part in ("", "_scale", "_zero_point")]
        operands = dict(zip(names, given + stored, strict=True))
    q, k, v = (
        part.unflatten(2, (3, -1)).transpose(1, 2) for part in (x @ w + bias).split([12, 12, 3 * wide], 2)
    )
    if past:
        args["past"] = draw.normal(2, 2, 3, past, 4)
        k, v = torch.cat([args["past"], torch.stack([k, v])], 3)
    y = joined(functional.scaled_dot_product_attention(q, k, v, added, scale=args["scale"]))
    return operands | args | {"bias": bias, "mask_index": mask}, [y, torch.stack([k, v])] if past else y


@maker("GroupQueryAttention SparseAttention")
def _(draw, op):
    """Each sequence is computed whole, and the call is its last few tokens."""
    sparse, ends, length = op == "SparseAttention", *draw.one(([21, 21], 21), ([21, 9], 1), ([21], 4))
    batch, total, window, cap = len(ends), max(ends), draw.one(None, 5), draw.one(None, 2.0)
    q, k, v = (draw.normal(batch, heads, total, 16) for heads in (4, 2, 2))
    valid = [length] * batch
    args = {"num_heads": 4, "kv_num_heads": 2, "scale": draw.one(None, 0.125)}
    args["total_sequence_length"] = torch.tensor(total).int()
    behind = torch.arange(total)[:, None] - torch.arange(total)
    seen, capacity, sink, turned_q, turned_k = behind >= 0, draw.one(total - length, 32), None, q, k
    if sparse:  # every other head sees only its own block
        capacity, cap, block = 32, None, torch.arange(total) // 16
        seen = seen & torch.stack([block[:, None] >= block, block[:, None] == block] * 2)
        args |= {"block_row_indices": torch.tensor([[0, 1, 3], [0, 1, 2]]).int(), "sparse_block_size": 16}
        args["block_col_indices"] = torch.tensor([[0, 0, 1], [0, 1, -1]]).int()
        args["key_total_sequence_lengths"] = torch.tensor(ends).int()
    else:
        seen, sink = seen & (behind < (window or total)), draw.maybe(4)
        args |= {"seqlens_k": torch.tensor(ends).int() - 1, "local_window_size": window, "softcap": cap}
        args["head_sink"] = sink
        if window and draw.one(0, 1):
            args["sliding_window_cache"], capacity = 1, draw.one(5, 7)
        elif length == 4 and draw.one(0, 1):
            valid, capacity, args["query_seqlens"] = [3], 32, torch.tensor([3]).int()
        if draw.one(0, 0, 1):
            args |= {"q_norm_weight": draw.normal(16), "k_norm_weight": draw.normal(16)}
            turned_q, turned_k = (
                functional.rms_norm(x, [16], args[f"{n}_norm_weight"], 1e-6) for n, x in (("q", q), ("k", k))
            )
    if draw.one(0, 1):
        cos, sin, interleaved = draw.normal(32, 8), draw.normal(32, 8), draw.one(0, 1)
        args |= {"cos_cache": cos, "sin_cache": sin, "do_rotary": 1, "rotary_interleaved": interleaved}
        turned_q, turned_k = (
            turned(x, cos[None, :total], sin[None, :total], interleaved) for x in (turned_q, turned_k)
        )
    scores = turned_q @ turned_k.repeat_interleave(2, 1).mT * (args["scale"] or 0.25)
    scores = (cap * (scores / cap).tanh() if cap else scores).masked_fill(~seen, -math.inf)
    if sink is not None:
        scores = torch.cat([scores, sink.view(4, 1, 1).expand(batch, 4, total, 1)], -1)
    y = scores.softmax(-1)[..., :total] @ v.repeat_interleave(2, 1)

    def rows(x, spans, count, fill):
        parts = (x[n, :, start:end] for n, (start, end) in enumerate(spans))
        return torch.stack(
            [functional.pad(part, (0, 0, 0, count - part.shape[1]), value=fill) for part in parts]
        )

    def held(end):
        start = 0
        while "sliding_window_cache" in args and end - start > capacity:
            start += capacity - window + 1
        return start, end

    new = [(end - count, end) for end, count in zip(ends, valid, strict=True)]
    parts = [joined(rows(x, new, length, 1)) for x in (q, k, v)]
    operands = draw.one(
        {"query": torch.cat(parts, -1)}, dict(zip(("query", "key", "value"), parts, strict=True))
    )
    for name, x in (("past_key", turned_k), ("past_value", v)):
        args[name] = rows(x, [held(start) for start, _ in new], capacity, 7)
    kept = capacity if "sliding_window_cache" in args else max(capacity, total)
    caches = [rows(x, list(map(held, ends)), kept, math.nan) for x in (turned_k, v)]
    return operands | args, [joined(rows(y, new, length, math.nan)), *caches]


@maker("MoE QMoE")
def _(draw, op):
    """Every expert runs on every token, and most get the weight 0."""
    kind, top = draw.one("swiglu", "swiglu", "relu", "silu", "identity"), draw.one(1, 2)
    x, logits, fusion = draw.normal(2, 3, 32), draw.normal(6, 4), draw.one(1, 1, 2, 0) * (kind == "swiglu")
    args = {"input": x, "router_probs": logits, "k": top, "activation_type": kind, "swiglu_fusion": fusion}
    args["normalize_routing_weights"] = draw.one(0, 1)
    bits, block = draw.one(4, 8), draw.one(None, 16)
    args |= {"expert_weight_bits": bits, "block_size": block} if op == "QMoE" else {}

    def layer(name, x, rows):
        w = args[f"{name}_experts_weights"] = draw.normal(4, rows, 32, scale=0.2)
        if op == "QMoE":
            codes, scales, zeros, w = blockwise(draw, w.shape, bits, block or 32, block and draw.one(0, 1))
            args[f"{name}_experts_weights"] = packed(codes.flatten(2), bits)
            args[f"{name}_scales"] = scales if block else scales[..., 0]
            args[f"{name}_zero_points"] = zeros if zeros is None else packed(zeros, bits)
        bias = args[f"{name}_experts_bias"] = draw.maybe(4, rows)
        return plus(torch.einsum("tek,enk->ten", x, w), bias)

    tokens = x.view(6, 1, 32).expand(6, 4, 32)
    hidden = layer("fc1", tokens, 64 if fusion else 32)
    if kind == "swiglu":
        if fusion:
            gate, up = hidden.unflatten(2, (32, 2)).unbind(3) if fusion == 1 else hidden.chunk(2, 2)
        else:
            gate, up = hidden, layer("fc3", tokens, 32)
        args |= {"activation_alpha": 1.75, "activation_beta": 1.0, "swiglu_limit": 1.5}
        hidden = functional.silu(1.75 * gate.clamp(max=1.5)) / 1.75 * (up.clamp(-1.5, 1.5) + 1)
    elif kind != "identity":
        hidden = getattr(functional, kind)(hidden)
    shares = logits.softmax(1) * (logits >= logits.topk(top).values[:, -1:])
    shares = functional.normalize(shares, 1) if args["normalize_routing_weights"] else shares
    return args, (layer("fc2", hidden, 32) * shares[..., None]).sum(1).view_as(x)


@maker("CausalConvWithState")
def _(draw, op):
    (taps, dilation), last, kind = draw.sizes(2, 1, 3), draw.one(0, 1), draw.one("none", "silu")
    whole, w, bias = draw.normal(2, 3, taps * dilation + 4), draw.normal(3, 1, taps + 1), draw.maybe(3)
    y = functional.conv1d(whole, w, bias, dilation=dilation, groups=3)
    laid = (lambda x: x.mT) if last else torch.clone
    args = {"input": laid(whole[..., -4:]), "weight": w, "bias": bias, "past_state": laid(whole[..., :-4])}
    args |= {"dilation": dilation, "channels_last": last, "activation": kind}
    return args, [laid(y if kind == "none" else functional.silu(y)), laid(whole[..., 4:])]


@maker("LinearAttention GatedDeltaNet")
def _(draw, op):
    """By the transition matrices: S = (I − β k kᵀ) diag(e^g) S + β k vᵀ."""
    rule, net = draw.one("linear", "gated", "delta", "gated_delta"), op == "GatedDeltaNet"
    q, k, v = (
        draw.normal(2, 5, 2 if net else 8, 4),
        draw.normal(2, 5, 2 if net else 4, 4, scale=0.4),
        draw.normal(2, 5, 4, 3),
    )
    decay, beta, state = (
        -draw.steps(2, 5, 4, draw.one(1, 4), size=0.5),
        draw.steps(2, 5, 4, size=0.5),
        draw.normal(2, 4, 4, 3),
    )
    args = {"query": q, "key": k, "value": v, "decay": decay.squeeze(3), "beta": beta}
    args = {name: x if net else x.flatten(2) for name, x in args.items()}
    args |= (
        {"update_rule": rule, "initial_state": state.mT}
        if net
        else {"update_rule": rule, "past_state": state}
    )
    args |= {} if net else {"q_num_heads": 8, "kv_num_heads": 4}
    if net and draw.one(0, 1):
        args |= {"qk_l2_norm": 1, "beta_activation": "sigmoid"}
        q, k, beta = functional.normalize(q, dim=3), functional.normalize(k, dim=3), beta.sigmoid()
    if "gated" not in rule:
        args["decay"], decay = None, 0 * decay
    elif net and draw.one(0, 1):
        args |= {"gate_activation": "softplus", "a_log": draw.normal(4), "dt_bias": draw.normal(4)}
        decay = -args["a_log"].exp()[:, None] * functional.softplus(decay + args["dt_bias"][:, None])
    if "delta" not in rule:
        args["beta"], beta = None, torch.ones_like(beta)
    q, k = (x.repeat_interleave(2, 2) if net else x for x in (q, k))
    results = []
    for time in range(5):
        key, rate = k[:, time, ..., None], beta[:, time, :, None, None]
        keep = torch.eye(4) - ("delta" in rule) * rate * key @ key.mT
        state = keep @ (decay[:, time, ..., None].exp() * state) + rate * key @ v[:, time, :, None]
        results.append((q[:, time, :, None] @ state.repeat_interleave(q.shape[2] // 4, 1))[:, :, 0] / 2)
    y = torch.stack(results, 1)
    return args, [y, state.mT] if net else [y.flatten(2), state]


def requantised(real, scale, zero):
    return ((real / scale).round() + zero).clamp(0, 255)


def named(name, quantised, prefix=None):
    keys = name, f"{prefix or name}_scale", f"{prefix or name}_zero_point"
    return dict(zip(keys, quantised, strict=False))


@maker(
    "QuantizeLinear DequantizeLinear QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu QLinearSoftmax "
    "QLinearAveragePool QLinearGlobalAveragePool QLinearConcat QLinearWhere"
)
def _(draw, op):
    a, b, (_, step, zero, _) = draw.quantised(2, 3, 4, 5), draw.quantised(2, 3, 4, 5), draw.quantised()
    x, y, flag, condition = a[3], b[3], draw.one(0, 1), draw.normal(4, 5) > 0
    if op == "DequantizeLinear":
        *given, real = draw.quantised(3, 4, by_column=flag)
        return named("x", given) | {"axis": -1}, real
    if op == "QLinearSoftmax":
        step, zero = torch.tensor(1 / 256), zero * 0
    pooled = named("X", a, "x") | {"channels_last": flag}
    window = {"kernel_shape": (3, 3), "pads": (1,) * 4, "count_include_pad": draw.one(0, 1)}
    means = functional.avg_pool2d(x.movedim(-flag or 1, 1), 3, 1, 1, False, bool(window["count_include_pad"]))
    softmax = {"X": a[0], "X_scale": a[1], "x_zero_point": a[2], "axis": 2, "opset": 11 if flag else 13}
    plain = draw.normal(3, 4)
    args, result, real = {
        "QuantizeLinear": ({"x": plain}, "y", plain),
        "QLinearAdd": (named("A", a) | named("B", b), "C", x + y),
        "QLinearMul": (named("A", a) | named("B", b), "C", x * y),
        "QLinearSigmoid": (named("X", a), "Y", x.sigmoid()),
        "QLinearLeakyRelu": (named("X", a) | {"alpha": 0.25}, "Y", functional.leaky_relu(x, 0.25)),
        "QLinearSoftmax": (softmax, "y", (x.flatten(2) if flag else x).softmax(2).view_as(x)),
        "QLinearAveragePool": (pooled | window, "y", means.movedim(1, -flag or 1)),
        "QLinearGlobalAveragePool": (pooled, "y", x.mean((1, 2) if flag else (2, 3), keepdim=True)),
        "QLinearConcat": ({"inputs": [*a[:3], *b[:3]], "axis": flag}, "Y", torch.cat([x, y], flag)),
        "QLinearWhere": (
            {"condition": condition} | named("X", a, "x") | named("Y", b, "y"),
            "z",
            x.where(condition, y),
        ),
    }[op]
    return args | {f"{result}_scale": step, f"{result}_zero_point": zero}, requantised(real, step, zero)


@maker("QGemm MatMulIntegerToFloat DynamicQuantizeMatMul")
def _(draw, op):
    a, b, bias = draw.quantised(3, 5), draw.quantised(5, 4, by_column=draw.one(0, 1)), draw.maybe(4)
    args = named("A", a, "a") | named("B", b, "b")
    if op == "MatMulIntegerToFloat":
        return args | {"bias": bias}, plus(a[3] @ b[3], bias)
    if op == "DynamicQuantizeMatMul":
        x = draw.normal(3, 5)
        step = (x.max() - x.min()) / 255
        zero = (-x.min() / step).round()
        return {"A": x, **named("B", b, "b"), "bias": bias}, plus(
            (requantised(x, step, zero) - zero) * step @ b[3], bias
        )
    c, flip, (_, step, zero, _) = draw.integers(500, 4).int(), draw.one(0, 1), draw.quantised()
    args |= {"B": b[0].T if flip else b[0], "transB": flip, "C": c, "alpha": 0.5}
    real = 0.5 * (a[3] @ b[3] + c * a[1] * b[1])
    return draw.one(
        (args, real), (args | {"y_scale": step, "y_zero_point": zero}, requantised(real, step, zero))
    )


@maker("DynamicQuantizeLSTM")
def _(draw, op):
    x, bias, by_column = draw.normal(4, 2, 5), draw.normal(1, 24), draw.one(0, 1)
    w, r = (draw.quantised(rows, 12, by_column=by_column) for rows in (5, 3))
    lstm = torch.nn.LSTM(5, 3).double().requires_grad_(False)
    for own, values in zip(lstm.parameters(), (w[3].T, r[3].T, *bias[0].chunk(2)), strict=True):
        own.copy_(values.unflatten(0, (4, 3))[[0, 2, 3, 1]].flatten(0, 1))  # from ONNX's order of the gates
    args = {"X": x, "B": bias, "hidden_size": 3}
    args |= {name: values[None] for name, values in (named("W", w) | named("R", r)).items()}
    y, (h, c) = lstm(x)
    return args, [y[:, None], h, c]
