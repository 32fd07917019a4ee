"""Calls of the attribute-heavy operators, with random attributes, opsets and types. Some are invalid."""

import random

import numpy as np
from onnx import defs

from opvet._dialects.onnx import call, schema
from opvet._program import Program, Symbol, Tensor, dtypes

MAKERS = {}
TYPES = ["float32"] * 5 + ["float64", "float16", "int8", "uint8", "int32", "int64", "bool"]


def maker(ops):
    return lambda function: MAKERS.update(dict.fromkeys(ops.split(), function))


class Draw(random.Random):
    """The choices behind one call."""

    def start(self, op):
        self.op = op
        newest = min(defs.onnx_opset_version(), 26)
        self.opset = self.choice([v for v in range(9, newest + 1) if schema.signature(op, v)])
        self.signature = schema.signature(op, self.opset)
        self.dtype = self.choice([name for name in TYPES if name in self.signature.inputs[0].types])
        self.arrays = np.random.default_rng(self.getrandbits(32))
        self.outputs = 1

    def extents(self, rank, low=1, high=5):
        return [self.randint(low, high) for _ in range(rank)]

    def data(self, *shape, dtype=None):
        dtype = dtype or self.dtype
        if dtypes.is_float(dtype):
            return dtypes.convert(np.asarray(self.arrays.standard_normal(shape)), dtype)
        low, high = dtypes.integer_range(dtype)
        return np.asarray(self.arrays.integers(max(low, -100), min(high, 100) + 1, shape)).astype(dtype)

    def tensor(self, low=1, high=4):
        return self.data(*self.extents(self.randint(low, high)))

    def maybe(self, value):
        return value if self.random() < 0.5 else None

    def bit(self):
        return self.choice([None, 0, 1])

    def axis(self, rank):
        return self.randrange(-rank if self.opset >= 11 else 0, rank)

    def axes(self, rank):
        chosen = self.sample(range(rank), self.randint(1, rank))
        return [axis - rank * (self.opset >= 11 and self.random() < 0.3) for axis in chosen]

    def indices(self, extent, *shape):
        return np.asarray(self.arrays.integers(-extent if self.opset >= 11 else 0, extent, shape))

    def windows(self, rank):
        mode = self.choice([None, None, None, "VALID", "SAME_UPPER", "SAME_LOWER"])
        return {
            "auto_pad": mode,
            "pads": None if mode else self.maybe(self.extents(2 * rank, 0, 2)),
            "strides": self.maybe(self.extents(rank, 1, 3)),
            "dilations": self.maybe(self.extents(rank, 1, 2)),
        }


def random_call(op, seed):
    """Each argument goes in as this opset has it: as an input, as an attribute, or not at all."""
    draw = Draw(f"{op} {seed}")
    draw.start(op)
    operands, named = MAKERS[op](draw)
    formals = [formal.name for formal in draw.signature.inputs]
    operands = [*operands, *(named.get(name) for name in formals[len(operands) :])]
    tensors = {f"x{i}": Tensor.of(values) for i, values in enumerate(operands) if values is not None}
    names = [f"x{i}" if f"x{i}" in tensors else None for i in range(len(operands))]
    attributes = {name: value for name, value in named.items() if name in draw.signature.attributes}
    outputs = tuple(f"y{i}" for i in range(draw.outputs))
    node = call(op, draw.opset, *names, outputs=outputs, **attributes)
    return Program("onnx", tensors, (node,), outputs, {"": draw.opset})


def _convolution(d, rank, groups):
    x = d.data(d.randint(1, 2), groups * d.randint(1, 3), *d.extents(rank, 2, 8))
    return x, (groups * d.randint(1, 2), x.shape[1] // groups, *d.extents(rank, 1, 3))


@maker("Conv")
def _(d):
    rank, groups = d.randint(1, 3), d.randint(1, 3)
    x, shape = _convolution(d, rank, groups)
    return [x, d.data(*shape), d.maybe(d.data(shape[0]))], {"group": groups, **d.windows(rank)}


@maker("ConvTranspose")
def _(d):
    rank, groups, each = d.randint(1, 3), d.randint(1, 3), d.randint(1, 2)
    x = d.data(d.randint(1, 2), groups * d.randint(1, 2), *d.extents(rank))
    w = d.data(x.shape[1], each, *d.extents(rank, 1, 4))
    named = {"group": groups, **d.windows(rank)}
    strides = named["strides"] or [1] * rank
    named["output_padding"] = d.maybe([d.randrange(stride) for stride in strides])
    if d.random() < 0.3:
        named["output_shape"] = [n * s + d.randint(-1, 1) for n, s in zip(x.shape[2:], strides, strict=True)]
    return [x, w, d.maybe(d.data(groups * each))], named


def _scale(d, *shape):
    return np.asarray(d.arrays.uniform(0.01, 0.1, shape), np.float32)


@maker("ConvInteger QLinearConv")
def _(d):
    rank, groups = d.randint(1, 2), d.randint(1, 2)
    x, shape = _convolution(d, rank, groups)
    w, named = d.data(*shape), {"group": groups, **d.windows(rank)}
    if d.op == "ConvInteger":
        return [x, w, d.maybe(d.data()), d.maybe(d.data())], named
    w_scale, bias = _scale(d, *d.choice([(), shape[:1]])), d.maybe(d.data(shape[0], dtype="int32"))
    return [x, _scale(d), d.data(), w, w_scale, d.data(), _scale(d) * 10, d.data(), bias], named


@maker("MatMulInteger QLinearMatMul")
def _(d):
    rows, terms, columns = d.extents(3)
    a, b = d.data(*d.extents(d.randint(0, 2)), rows, terms), d.data(terms, columns)
    line = d.choice([(), (columns,)])
    if d.op == "MatMulInteger":
        return [a, b, d.maybe(d.data()), d.maybe(d.data(*line))], {}
    return [a, _scale(d), d.data(), b, _scale(d, *line), d.data(*line), _scale(d) * 10, d.data()], {}


@maker("QuantizeLinear DequantizeLinear")
def _(d):
    x = d.tensor()
    axis, block = d.axis(x.ndim), d.maybe(d.randint(1, 3)) if d.opset >= 21 else None
    shape = list(x.shape) if block else d.choice([[], [x.shape[axis]]])
    if block:
        shape[axis] = -(-shape[axis] // block)
    quantises = d.op == "QuantizeLinear"
    zero = d.data(*shape, dtype=d.choice(["int8", "uint8"]) if quantises else None)
    scale = _scale(d, *shape).astype(x.dtype if quantises and x.dtype.kind == "f" else np.float32)
    return [x, scale, d.maybe(zero)], {"axis": axis, "block_size": block}


@maker("AveragePool MaxPool LpPool")
def _(d):
    rank = d.randint(1, 3)
    d.outputs = d.randint(1, len(d.signature.outputs))
    named = {"ceil_mode": d.bit(), "count_include_pad": d.bit(), "storage_order": d.bit()}
    named |= {"kernel_shape": d.extents(rank, 1, 4), "p": d.maybe(d.randint(1, 3)), **d.windows(rank)}
    return [d.data(*d.extents(2, 1, 2), *d.extents(rank, 3, 9))], named


@maker("Resize")
def _(d):
    x = d.data(*d.choice([[], d.extents(2, 1, 2)]), *d.extents(2, 1, 9))
    axes = d.maybe([-2, x.ndim - 1]) if d.opset >= 18 else None
    fixed = 0 if axes else x.ndim - 2
    scales = [1] * fixed + [d.choice([0.3, 0.5, 0.6, 0.75, 1, 1.25, 1.5, 2, 2.7, 3]) for _ in range(2)]
    transforms = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"]
    named = {
        "axes": axes,
        "mode": d.choice(["nearest", "linear", "cubic"]),
        "coordinate_transformation_mode": d.choice([*transforms, "half_pixel_symmetric"]),
        "nearest_mode": d.choice([None, "round_prefer_ceil", "floor", "ceil"]),
        "cubic_coeff_a": d.maybe(-0.5),
        "extrapolation_value": d.maybe(7.0),
        "roi": np.float32(
            [0] * fixed + [d.uniform(-0.2, 0.4), 0.25] + [1] * fixed + [0.75, d.uniform(0.6, 1.2)]
        ),
        "scales": np.float32(scales),
    }
    if named["mode"] != "nearest":
        named |= {"exclude_outside": d.bit(), "antialias": d.bit()}
    if d.opset >= 11 and d.random() < 0.5:
        named["sizes"] = [*x.shape[:fixed], *d.extents(2, 1, 12)]
        named["scales"] = np.float32([]) if d.opset < 13 else None
        named["keep_aspect_ratio_policy"] = d.choice([None, "not_larger", "not_smaller"]) if axes else None
    return [x], named


@maker("Pad")
def _(d):
    x = d.tensor()
    axes = d.maybe(d.axes(x.ndim)) if d.opset >= 18 else None
    pads = d.extents(2 * len(axes or x.shape), d.choice([-1, 0]), d.randint(1, 3))
    mode = d.choice(["constant", "reflect", "edge", "wrap"])
    return [x], {"pads": pads, "axes": axes, "mode": mode, "value": 2.0, "constant_value": d.maybe(d.data())}


@maker("Slice")
def _(d):
    x = d.tensor()
    axes = d.axes(x.ndim)
    starts, ends = ([d.choice([*range(-6, 7), 2**63 - 1, -(2**63)]) for _ in axes] for _ in range(2))
    steps = d.maybe([d.choice([-2, -1, 1, 2, 3]) for _ in axes])
    return [x], {"starts": starts, "ends": ends, "axes": axes, "steps": steps}


@maker("Split")
def _(d):
    x, d.outputs = d.tensor(), d.randint(1, 3)
    axis = d.axis(x.ndim)
    cuts = sorted(d.extents(d.outputs - 1, 0, x.shape[axis]))
    lengths = d.maybe(np.diff([0, *cuts, x.shape[axis]]).tolist())
    return [x], {"axis": axis, "split": lengths, "num_outputs": None if lengths else d.outputs}


@maker(
    "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp "
    "ReduceSumSquare MeanVarianceNormalization Squeeze Unsqueeze"
)
def _(d):
    x = d.data(*d.extents(d.randint(1, 4), d.choice([0, 1, 1, 1]), 3))
    return [x], {"axes": d.maybe(d.axes(x.ndim)), "keepdims": d.bit(), "noop_with_empty_axes": d.bit()}


@maker("Softmax LogSoftmax Hardmax ArgMax ArgMin LpNormalization Flatten TopK CumSum Unique")
def _(d):
    x, d.outputs = d.tensor(), len(d.signature.outputs)
    axis = d.axis(x.ndim)
    flags = ("keepdims", "select_last_index", "largest", "sorted", "exclusive", "reverse")
    k = d.randint(1, x.shape[axis])
    return [x], {"axis": axis, "p": d.randint(1, 2), "k": k, "K": [k], **{name: d.bit() for name in flags}}


@maker("Gather GatherElements ScatterElements")
def _(d):
    x = d.tensor()
    axis = d.axis(x.ndim)
    shape = d.extents(d.randint(0, 2)) if d.op == "Gather" else [d.randint(1, n) for n in x.shape]
    named = {"axis": axis, "updates": d.data(*shape), "reduction": d.choice([None, "add", "mul", "max"])}
    return [x, d.indices(x.shape[axis], *shape)], named


@maker("GatherND ScatterND")
def _(d):
    x = d.tensor()
    batch = d.randrange(x.ndim) if "batch_dims" in d.signature.attributes else 0
    depth, shape = d.randint(1, x.ndim - batch), [*x.shape[:batch], *d.extents(d.randint(0, 2), 1, 3)]
    indices = np.stack([d.indices(n, *shape) for n in x.shape[batch : batch + depth]], -1)
    named = {"updates": d.data(*shape, *x.shape[depth:]), "reduction": d.choice([None, "add", "mul", "min"])}
    return [x, indices], {"batch_dims": batch, **named}


@maker("Gemm")
def _(d):
    (rows, terms, columns), turn_a, turn_b = d.extents(3), d.bit(), d.bit()
    a, b = d.data(rows, terms), d.data(terms, columns)
    c = d.data(*d.choice([(), (1,), (columns,), (rows, 1), (rows, columns)]))
    named = {"transA": turn_a, "transB": turn_b, "alpha": d.maybe(0.3), "beta": d.choice([None, 0.0, -2.0])}
    return [a.T.copy() if turn_a else a, b.T.copy() if turn_b else b, d.maybe(c)], named


@maker("Einsum")
def _(d):
    extents = dict(zip("abcd", d.extents(4, 1, 3), strict=True))
    terms = ["".join(d.choices("abcd", k=d.randint(1, 3))) for _ in range(d.randint(1, 3))]
    letters = sorted(set("".join(terms)))
    result = d.maybe("->" + "".join(d.sample(letters, d.randint(0, len(letters))))) or ""
    return [d.data(*map(extents.get, term)) for term in terms], {"equation": ",".join(terms) + result}


@maker("LayerNormalization RMSNormalization")
def _(d):
    x, d.outputs = d.tensor(), d.randint(1, len(d.signature.outputs))
    axis = d.axis(x.ndim)
    named = {"axis": axis, "epsilon": d.maybe(0.1), "B": d.maybe(d.data(*x.shape[axis:]))}
    return [x, d.data(*x.shape[axis:])], named


@maker("BatchNormalization InstanceNormalization GroupNormalization LRN")
def _(d):
    x = d.tensor(3, 5)
    parameters = [np.abs(d.data(x.shape[1])) for _ in d.signature.inputs[1:]]
    training = d.bit() if "training_mode" in d.signature.attributes else None
    d.outputs = 3 if training else 1
    named = {"epsilon": d.maybe(0.1), "num_groups": d.choice([1, x.shape[1]]), "training_mode": training}
    return [x, *parameters], {**named, "size": d.randint(1, 5), "alpha": 0.5, "beta": d.maybe(0.4)}


@maker("DepthToSpace SpaceToDepth")
def _(d):
    block = d.randint(1, 3)
    x = d.data(d.randint(1, 2), block**2 * d.randint(1, 2), block * d.randint(1, 2), block)
    return [x], {"blocksize": block, "mode": d.choice(["DCR", "CRD"])}


@maker("OneHot")
def _(d):
    depth, shape = d.randint(1, 5), d.extents(d.randint(1, 3))
    values = d.data(2, dtype=d.choice(["float32", "int64"]))
    return [d.indices(depth + 1, *shape), np.int64(depth), values], {"axis": d.axis(len(shape) + 1)}


@maker("Trilu")
def _(d):
    return [d.tensor(2), d.maybe(np.int64(d.randint(-6, 6)))], {"upper": d.bit()}


@maker("Elu Selu Celu LeakyRelu HardSigmoid ThresholdedRelu Shrink Gelu Cast")
def _(d):
    named = {name: d.maybe(d.uniform(0.1, 2)) for name in ("alpha", "beta", "gamma", "bias", "lambd")}
    return [d.tensor()], {**named, "approximate": d.maybe("tanh"), "to": Symbol("dtype", d.choice(TYPES))}


@maker("Mod Div Pow PRelu")
def _(d):
    x = d.tensor()
    return [x, d.data(*x.shape[d.randint(0, x.ndim) :])], {"fmod": d.bit()}


@maker("RNN GRU LSTM")
def _(d):
    gates, functions = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[d.op]
    (steps, batch, width, hidden), d.outputs = d.extents(4), len(d.signature.outputs)
    direction = d.choice(["forward", "reverse", "bidirectional"])
    ways = 1 + (direction == "bidirectional")
    named = {
        "direction": direction,
        "hidden_size": hidden,
        "linear_before_reset": d.bit(),
        "clip": d.maybe(2.0),
        "activations": d.maybe(d.choices(["Tanh", "Sigmoid", "Relu", "Softsign"], k=ways * functions)),
        "B": d.maybe(d.data(ways, 2 * gates * hidden)),
        "sequence_lens": d.maybe(np.int32(d.extents(batch, 1, steps))),
        "initial_h": d.maybe(d.data(ways, batch, hidden)),
        "initial_c": d.maybe(d.data(ways, batch, hidden)),
        "P": d.maybe(d.data(ways, 3 * hidden)),
    }
    weights = d.data(ways, gates * hidden, width), d.data(ways, gates * hidden, hidden)
    return [d.data(steps, batch, width), *weights], named


@maker("Attention")
def _(d):
    (batch, shared, each, queries, keys, size), past = d.extents(6, 1, 3), d.choice([0, 0, 2])
    heads = shared * each
    operands = [d.data(batch, h, n, size) for h, n in ((heads, queries), (shared, keys), (shared, keys))]
    named = {"is_causal": d.bit(), "scale": d.maybe(0.3), "softcap": d.maybe(1.5)}
    if d.random() < 0.5:
        operands = [x.swapaxes(1, 2).reshape(batch, x.shape[2], -1) for x in operands]
        named |= {"q_num_heads": heads, "kv_num_heads": shared}
    leading = d.choice([(), (batch, 1), (1, heads), (batch, heads)])
    named["attn_mask"] = d.maybe(d.data(*leading, queries, past + keys, dtype=d.maybe("bool")))
    if past:
        named |= {name: d.data(batch, shared, past, size) for name in ("past_key", "past_value")}
        named["qk_matmul_output_mode"], d.outputs = d.randint(0, 3), d.randint(3, 4)
    else:
        named["nonpad_kv_seqlen"] = d.maybe(d.extents(batch, 1, keys))
    return operands, named


@maker("GridSample")
def _(d):
    rank, prefix = d.randint(2, 2 + (d.opset >= 20)), "bi" * (d.opset < 20)
    x = d.data(2, 2, *d.extents(rank))
    named = {"mode": d.choice([f"{prefix}linear", "nearest", f"{prefix}cubic"]), "align_corners": d.bit()}
    named["padding_mode"] = d.choice(["zeros", "border", "reflection"])
    return [x, d.data(2, *d.extents(rank), rank)], named


@maker("RoiAlign")
def _(d):
    rois = np.sort(d.arrays.uniform(0, 6, (3, 2, 2)), 1).reshape(3, 4).astype(d.dtype)
    named = {
        "output_height": d.randint(1, 3),
        "output_width": d.randint(1, 3),
        "sampling_ratio": d.randint(0, 2),
    }
    named |= {"spatial_scale": d.maybe(0.5), "coordinate_transformation_mode": d.maybe("output_half_pixel")}
    return [d.data(2, 2, 6, 7), rois, np.int64([0, 1, 0])], named


@maker("NonMaxSuppression")
def _(d):
    boxes, scores = np.abs(d.data(2, 12, 4)), d.data(2, 2, 12)
    limits = [np.int64([d.randint(0, 9)]), np.float32([d.random()]), d.maybe(d.data(1))]
    return [boxes, scores, *limits], {"center_point_box": d.bit()}


@maker("DFT STFT")
def _(d):
    x, frame = d.data(2, d.randint(4, 17), d.randint(1, 2)), d.randint(1, 4)
    named = {"inverse": d.bit(), "onesided": d.bit(), "dft_length": d.maybe(np.int64(d.randint(1, 20)))}
    return [x], {
        **named,
        "frame_step": d.randint(1, 3),
        "frame_length": frame,
        "window": d.maybe(d.data(frame)),
    }


@maker("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def _(d):
    x = d.tensor(2)
    target = d.arrays.integers(0, x.shape[1], x.shape[:1] + x.shape[2:])
    named = {"reduction": d.choice(["none", "sum", "mean"]), "ignore_index": d.maybe(0)}
    return [x, target, d.maybe(np.abs(d.data(x.shape[1])))], named


@maker("Col2Im")
def _(d):
    image, block, named = d.extents(2, 5, 8), d.extents(2, 1, 3), d.windows(2)
    pads, strides, gaps = named["pads"] or [0] * 4, named["strides"] or [1, 1], named["dilations"] or [1, 1]
    rows, columns = (
        (image[i] + sum(pads[i::2]) - gaps[i] * (block[i] - 1) - 1) // strides[i] + 1 for i in (0, 1)
    )
    return [d.data(2, 2 * block[0] * block[1], rows * columns), image, block], named
