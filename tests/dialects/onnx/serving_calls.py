"""More makers for `fused_calls`: packed batches, caches of fixed size, position biases and ordered int8."""

import math

import torch
from dialects.onnx.fused_calls import growing_attention, joined, maker, plus, turned
from torch.nn import functional

attention = functional.scaled_dot_product_attention


def in_heads(x, heads=3):
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


def ints(values):
    return torch.as_tensor(values).int()


def packing(draw):
    """Which places of a batch of 3 by 5 hold tokens, their offsets, and the cumulative lengths."""
    lengths = draw.integers(6, 3, low=1)
    real, places = torch.arange(5) < lengths[:, None], torch.arange(15).view(3, 5)
    return real, torch.cat([places[real], places[~real]]).view(3, 5).int(), ints([0, *lengths.cumsum(0)])


@maker("RelativePositionBias")
def _(draw, op):
    """By the edges of the buckets, in whole numbers."""
    both, buckets, farthest, length = draw.one(0, 1), draw.one(8, 32), draw.one(20, 128), draw.one(5, 40)
    table, side = draw.normal(buckets, 3), buckets // (1 + both)
    half = side // 2
    edges = [*range(1, half)] + [
        next(d for d in range(999) if d**half * half**n >= farthest**n * half**half) for n in range(half)
    ]
    behind = torch.arange(length)[:, None] - torch.arange(length)
    bucket = torch.bucketize(behind.abs() if both else behind, torch.tensor(edges), right=True)
    args = {"bias_table": table.T.reshape(buckets, 3), "max_distance": farthest, "is_bidirectional": both}
    args |= dict.fromkeys(("query_length", "key_length"), torch.tensor(length))
    return args, functional.embedding(bucket + both * side * (behind < 0), table).permute(2, 0, 1)[None]


@maker("GatedRelativePositionBias")
def _(draw, op):
    x, width, (real, offsets, _) = draw.normal(3, 5, 12), draw.one(2, 8), packing(draw)
    shapes = {"query_bias": (12,), "rel_pos": (1, 3, 5, 5), "weight": (4, width), "bias": (width,)}
    args = {name: draw.normal(*shape) for name, shape in (shapes | {"eco_a": (1, 3, 1, 1)}).items()}
    gates = functional.linear(in_heads(x + args["query_bias"]), args["weight"].T, args["bias"])
    u, r = gates.unflatten(3, (2, -1)).sum(4).sigmoid().chunk(2, 3)
    y, args["num_heads"] = (u * (r * args["eco_a"] - 1) + 2) * args["rel_pos"], 3
    return draw.one(
        ({"query_layer": x} | args, y),
        ({"query_layer": x[real], "token_offset": offsets} | args, y.where(real[:, None, :, None], math.nan)),
    )


@maker("RemovePadding RestorePadding")
def _(draw, op):
    x, (real, offsets, edges) = draw.normal(3, 5, draw.one(1, 4)), packing(draw)
    if op == "RestorePadding":
        return {"input": x[real], "token_offset": offsets}, x * real[..., None]
    lengths = real.sum(1).int()
    return {"input": x, "sequence_token_count": lengths}, [x[real], offsets, edges, lengths.max()[None]]


@maker("PackedAttention PackedMultiHeadAttention")
def _(draw, op):
    """As a padded batch with a mask."""
    (real, offsets, edges), wide = packing(draw), draw.one(12, 6)
    x, w, bias = draw.normal(3, 5, 7), draw.normal(7, 24 + wide, scale=0.4), draw.normal(24 + wide)
    args = {"input": x[real], "weights": w, "bias": bias, "qkv_hidden_sizes": (12, 12, wide)}
    whole = x @ w + bias
    if op == "PackedMultiHeadAttention":
        x, bias = draw.normal(3, 5, 24 + wide), draw.one(None, bias)
        args = dict(zip(("query", "key", "value"), x[real].split([12, 12, wide], 1), strict=True))
        if wide == 12 and draw.one(0, 1):
            args = {"query": x[real].view(-1, 3, 3, 4).transpose(1, 2)}
        whole, args["bias"] = plus(x, bias), bias
    added, scale = draw.maybe(draw.one(1, 3), draw.one(1, 3), 5, 5), draw.one(None, 0.25)
    args |= {"token_offset": offsets, "cumulative_sequence_length": edges, "attention_bias": added}
    mask = plus(real.double().log()[:, None, None], added)
    y = attention(*map(in_heads, whole.split([12, 12, wide], 2)), mask, scale=scale)
    return args | {"num_heads": 3, "scale": scale}, joined(y)[real]


@maker("PagedAttention")
def _(draw, op):
    """Each sequence is computed whole, and then dealt out to its pages."""
    before, new, window, causal = (
        draw.sizes(3, 0, 6),
        draw.sizes(3, 1, 4),
        draw.one(None, 3),
        draw.one(1, 1, 0),
    )
    new[1] *= draw.one(0, 1)
    table = torch.from_numpy(draw.rng.permutation(10)[:9]).view(3, 3)
    cos, sin, start, interleaved = draw.normal(12, 4), draw.normal(12, 4), draw.one(0, 8), draw.one(0, 1)
    rotary, sink, gains, scale = draw.one(0, 1), draw.maybe(4), draw.maybe(2, 16), draw.one(None, 0.125)
    past = draw.normal(2, 10, 4, 2, 16)
    present, given, results, slots = past.clone(), [], [], []
    for pages, first, count in zip(table, before, new, strict=True):
        total = first + count
        q, k, v = (draw.normal(1, heads, total, 16) for heads in (4, 2, 2))
        given.append(torch.cat([joined(x)[0, first:] for x in (q, k, v)], 1))
        if gains is not None:
            q, k = (functional.rms_norm(x, [16], gain, 1e-6) for x, gain in zip((q, k), gains, strict=True))
        for x in (q, k) if rotary and total else ():
            x[..., start:] = turned(x[..., start:], cos[None, :total], sin[None, :total], interleaved)
        for token in range(total):
            for cache in (present, past) if token < first else (present,):
                cache[:, pages[token // 4], token % 4] = torch.cat([k, v])[:, :, token]
        slots += [pages[token // 4] * 4 + token % 4 for token in range(first, total)]
        seen = torch.ones(total, total).tril(0 if causal else total).triu(1 - (window or total))
        scores = q @ k.repeat_interleave(2, 1).mT * (scale or 0.25) + seen.log()
        if sink is not None:
            scores = torch.cat([scores, sink.view(1, 4, 1, 1).expand(1, 4, total, 1)], 3)
        results.append(joined(scores.softmax(3)[..., :total] @ v.repeat_interleave(2, 1))[0, first:])
    x = torch.cat(given)
    args = draw.one({"query": x}, dict(zip(("query", "key", "value"), x.split([64, 32, 32], 1), strict=True)))
    args |= {"key_cache": past[0], "value_cache": past[1], "block_table": table.int(), "head_sink": sink}
    args |= {"cumulative_sequence_length": ints([0, *new]).cumsum(0).int(), "past_seqlens": ints(before)}
    args |= {
        "num_heads": 4,
        "kv_num_heads": 2,
        "scale": scale,
        "local_window_size": window,
        "is_causal": causal,
    }
    args |= {"slot_mapping": draw.one(None, ints(slots)), "do_rotary": rotary}
    if gains is not None:
        args |= {"q_norm_weight": gains[0], "k_norm_weight": gains[1]}
    if rotary:
        args |= {
            "cos_cache": cos,
            "sin_cache": sin,
            "rotary_offset": start,
            "rotary_interleaved": interleaved,
        }
    return args, [torch.cat(results), *present]


def in_strips(keys):
    """Keys of float32 as CUDA stores them."""
    return torch.cat(torch.as_tensor(keys.tolist()).split(4, 3), 2).reshape(keys.shape).numpy()


@maker("MultiHeadAttention DecoderMaskedMultiHeadAttention DecoderMaskedSelfAttention")
def _(draw, op):
    if op == "MultiHeadAttention" and draw.one(1, 1, 0):
        return growing_attention(draw)
    used, width, scale = draw.one(1, 3, 5), draw.one(1, 2), draw.one(None, 0.5)
    x, w, bias = draw.normal(4, 1, 5), draw.normal(5, 72, scale=0.4), draw.normal(72)
    given = x @ w if "Self" in op else draw.normal(4, 1, 72)
    (q, k, v), past = map(in_heads, (given + bias).chunk(3, 2)), draw.normal(2, 4, 3, 6, 8)
    mask = draw.one(None, draw.integers(2, 4, used + 1).int())
    added = draw.maybe(4 if width == 1 else 1, 3, 1, used + 1)
    total = torch.zeros(4, 1, 1, used + 1).double()
    if mask is not None:
        mask[:, -1] = 1
        total = mask.double().log()[:, None, None]
    args = {"num_heads": 3, "scale": scale, "key_padding_mask" if op[0] == "M" else "mask_index": mask}
    parts = dict(zip(("query", "key", "value"), given.chunk(3, 2), strict=True))
    if "MaskedMulti" in op and draw.one(0, 0, 1):  # cross attention
        k, v = past[:, :, :, : used + 1]
        y = attention(in_heads(parts["query"]), k, v, total, scale=scale)
        return parts | args | {"key": k, "value": v}, joined(y)
    present, beams = past.clone(), draw.integers(width, 4 // width, width, 6)
    present[:, :, :, used] = torch.stack([k, v])[:, :, :, 0]
    read = present[:, :, :, : used + 1].clone()
    for row, token in torch.ones(4, used).nonzero().tolist():
        read[:, row, :, token] = past[:, row - row % width + beams.view(4, 6)[row, token], :, token]
    y = joined(attention(q, *read, plus(total, added), scale=scale))
    args |= {"bias": bias, "attention_bias": added, "past_sequence_length": ints([used])}
    if width > 1 or op[0] == "M":
        args["cache_indirection"] = beams.int()
    if op[0] == "D":
        args |= {"past_present_share_buffer": 1, "beam_width": ints([width])}
    if "Self" not in op:
        return parts | args | {"past_key": past[0], "past_value": past[1]}, [y, *present]
    for cache in (past, present):
        cache[0] = torch.from_numpy(in_strips(cache[0]))
    return {"input": x, "weights": w, "past": past} | args, [y, present]


@maker("VarlenCausalConvWithState")
def _(draw, op):
    (taps, dilation), lengths, kind = draw.sizes(2, 1, 3), draw.sizes(3, 1), draw.one("none", "silu")
    held, w, bias = taps * dilation, draw.normal(4, 1, taps + 1), draw.maybe(4)
    wholes, captured = [draw.normal(4, held + length) for length in lengths], draw.integers(5, 3, low=-1)
    y = torch.cat([functional.conv1d(x, w, bias, dilation=dilation, groups=4).T for x in wholes])
    args = {"input": torch.cat([x[:, held:].T for x in wholes]), "weight": w, "bias": bias}
    args |= {"initial_state": torch.stack([x[:, :held] for x in wholes]), "dilation": dilation}
    args |= {"cumulative_sequence_length": ints([0, *lengths]).cumsum(0).int(), "activation": kind}
    results = [y if kind == "none" else functional.silu(y), torch.stack([x[:, -held:] for x in wholes])]
    if draw.one(0, 1):
        args |= {"state_update_capacity": 3, "capture_count": captured.int()}
        firsts = torch.stack([functional.pad(x, (0, 3))[:, held : held + 3].T for x in wholes])
        results.append(firsts * (torch.arange(3) < captured[:, None])[..., None])
    return args, results


@maker("QuantizeWithOrder DequantizeWithOrder QOrderedGelu QOrderedLayerNormalization QOrderedMatMul")
def _(draw, op):
    x, w, c = (
        draw.integers(128, *shape, low=-128, dtype=torch.int8) for shape in ((2, 3, 8), (8, 4), (3, 4))
    )
    scale, step, by_column = draw.steps(size=0.02), draw.steps(), draw.steps(*draw.one((), (4,)), size=0.005)
    real, plain, gamma, beta, bias = (
        x * scale,
        draw.normal(3, 8),
        draw.normal(8),
        draw.maybe(8),
        draw.maybe(4),
    )
    rows, unary = {"order_input": 1, "order_output": 1}, {"X": x, "scale_X": scale, "scale_Y": step}
    if op == "DequantizeWithOrder":
        return {"input": x, "scale_input": scale, "to": 1} | rows, real
    product = {"A": x, "scale_A": scale, "B": w.T.reshape(8, 4), "scale_B": by_column, "scale_Y": step}
    product |= {"bias": bias, "order_A": 1, "order_B": 0, "order_Y": 1}
    product |= draw.one({}, {"C": c, "scale_C": scale})
    args, y = {
        "QuantizeWithOrder": ({"input": plain, "scale_input": step} | rows, plain),
        "QOrderedGelu": (unary, functional.gelu(real)),
        "QOrderedLayerNormalization": (
            unary | {"scale": gamma, "B": beta},
            functional.layer_norm(real, [8], gamma, beta),
        ),
        "QOrderedMatMul": (product, plus(real @ (w * by_column), bias) + ("C" in product) * c * scale),
    }[op]
    return args, (y / step).round().clamp(-128, 127)
