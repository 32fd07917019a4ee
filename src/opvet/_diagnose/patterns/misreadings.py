"""Patterns in which the backend rightly computes another Program than the one that it was given."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..._backends.worker.memory import POISON
from ..._program import GRADIENT, Arg, Blob, Layout, Node, Program, Ref, Symbol, Tensor, dtypes, edits, roles
from ..._program.graph import refs_in
from . import variants
from .evidence import Evidence, Prediction, Sample

_BIASES = {
    **dict.fromkeys(("aten.addmm", "aten.baddbmm", "aten.addbmm", "aten.addmv"), "self"),
    **dict.fromkeys(("Conv", "ConvTranspose", "LayerNormalization", "BatchNormalization"), "B"),
    "Gemm": "C",
}
_PAD_VALUES = {"Pad": "constant_value", "aten.pad": "value", "aten.constant_pad_nd": "value"}
_TWINS = {"float16": "bfloat16", "bfloat16": "float16"}
_REDEFINING_OPSETS = (11, 13, 18, 21)


def _edited(edit: Callable[[Program], Program]) -> Callable[[Sample], Prediction]:
    return lambda sample: sample.as_if(edit(sample.program))


def _called(program: Program, name: str) -> str:
    """An input, by the argument that it is."""
    node, slot = next((node, slot) for node in program.nodes for slot, n in roles.slots(node) if n == name)
    return f"`{slot}`" if len(program.nodes) == 1 else f"`{slot}` of {node.op}"


def _operands(program: Program) -> list[str]:
    read = {name for node in program.nodes for _, name in roles.slots(node)}
    return [name for name, tensor in program.inputs.items() if name in read and tensor.dtype != "string"]


def bias_alone(evidence: Evidence) -> str | None:
    program = evidence.given.program
    if len(program.nodes) != 1:
        return None
    key = _BIASES.get(program.nodes[0].op, "bias")

    def predict(sample: Sample) -> Prediction:
        bias = sample.program.nodes[0].args.get(key)
        names = [name for name in variants.numeric_inputs(sample.program) if Ref(name) != bias]
        zeros = {name: np.zeros(sample.program.inputs[name].shape) for name in names}
        return sample.as_if(variants.with_values(sample.program, zeros))

    samples = evidence.samples
    if not isinstance(program.nodes[0].args.get(key), Ref):  # shrinking took it away, and left zeros
        if any(sample.actual.any() for sample in samples):
            return None
        samples = _given_a_bias(evidence, key)
    shown = any(sample.varied and sample.actual.any() for sample in samples)
    return "the result is the bias alone" if shown and evidence.confirms(predict, samples) else None


def _given_a_bias(evidence: Evidence, key: str) -> list[Sample]:
    rich = evidence.richest
    for extent in dict.fromkeys(rich.actual.shape):
        values = dtypes.convert(np.random.default_rng(0).uniform(1, 9, extent), rich.dtype)
        program = edits.with_inputs(rich.program, {"added bias": Tensor.of(values)})
        program = edits.with_argument(program, 0, key, Ref("added bias"))
        if sample := evidence.failing(program, varied=True):
            return [sample]
    return []


def operand_returned(evidence: Evidence) -> str | None:
    """Also a target of an in-place or `out=` call that is left as it was."""
    program = evidence.given.program

    def predict(name: str, sample: Sample) -> Prediction:
        values = dtypes.widen(sample.program.inputs[name].values)
        return values if values.shape == sample.actual.shape else None

    for name in _operands(program):
        if predict(name, evidence.richest) is not None and evidence.confirms(partial(predict, name)):
            node = next(node for node in program.nodes if name in node.reads)
            target = node.args.get("out", node.args.get("self") if node.op.endswith("_") else None)
            if target == Ref(name):
                return f"{_called(program, name)} is never written: it keeps its old values"
            return f"the result is {_called(program, name)}, unchanged"
    return None


def earlier_call(evidence: Evidence) -> str | None:
    program = evidence.given.program
    for earlier in reversed(program.earlier):
        stale: dict[str, Callable[[Program], Program]] = {}
        if earlier.ops == program.ops and list(earlier.inputs) == list(program.inputs):
            stale["the arguments of an earlier call are used"] = partial(replace, nodes=earlier.nodes)
            for name in _operands(program):
                words = f"{_called(program, name)} of an earlier call is used"
                stale[words] = partial(edits.with_inputs, changed={name: earlier.inputs[name]})
        stale["the result of an earlier call is returned"] = partial(lambda earlier, _: earlier, earlier)
        for words, edit in stale.items():
            if evidence.confirms(_edited(edit)):
                return words
    return None


def strides_ignored(evidence: Evidence) -> str | None:
    program = evidence.given.program
    strided = [name for name in _operands(program) if not program.inputs[name].layout.plain]
    for names in [[name] for name in strided] + [strided] * (len(strided) > 1):
        if evidence.confirms(partial(_read_row_major, names)):
            called = " and ".join(_called(program, name) for name in names)
            return f"the strides of {called} are ignored: its memory is read as if contiguous"
    for name in strided:
        called = _called(program, name)
        if evidence.confirms(partial(_result_mislaid, name, False)):
            return f"the strides of {called} are ignored: the result is written as if contiguous"
        if evidence.confirms(partial(_result_mislaid, name, True)):
            return f"the result is written with the strides of {called}, but returned as contiguous"
    return None


def _addresses(tensor: Tensor) -> np.ndarray:
    """Where each element lies, counted from the first."""
    places = np.indices(tensor.shape, sparse=True)
    strides = tensor.layout.strides(tensor.shape)
    return sum((place * stride for place, stride in zip(places, strides, strict=True)), np.zeros((), int))


def _memory(values: np.ndarray, tensor: Tensor, byte: int) -> np.ndarray:
    """What a kernel sees that takes `values`, laid out like `tensor` among these bytes, for contiguous."""
    addresses = _addresses(tensor)
    size = max(addresses.max(initial=0) + 1, values.size)
    memory = np.full(size * values.itemsize, byte, np.uint8).view(values.dtype)
    memory[addresses] = values
    return memory[: values.size].reshape(values.shape)


def _read_row_major(names: list[str], sample: Sample) -> Prediction:
    """Between the elements lies poison; but a kernel may have got them by way of other memory."""
    program = edits.with_fields(sample.program, names, layout=Layout())
    tensors = {name: sample.program.inputs[name] for name in names}

    def result(byte: int) -> Prediction:
        seen = {name: _memory(tensor.values, tensor, byte) for name, tensor in tensors.items()}
        return sample.as_if(variants.with_values(program, seen))

    poisoned, zeroed = result(POISON), result(0)
    if poisoned is None or zeroed is None:
        return zeroed
    return np.ma.masked_array(poisoned, (poisoned != zeroed) & ~sample.matches(poisoned))


def _result_mislaid(name: str, strided_write: bool, sample: Sample) -> Prediction:
    tensor, expected = sample.program.inputs[name], sample.expected
    if tensor.shape != expected.shape:
        return None
    if strided_write:
        return np.ma.masked_array(
            _memory(expected, tensor, 0), _memory(np.zeros(tensor.shape), tensor, 1) > 0
        )
    addresses = _addresses(tensor)
    return np.ma.masked_array(expected.take(addresses, mode="clip"), addresses >= expected.size)


def _per_axis(pick: Callable[[tuple], tuple]) -> Callable[[str, Arg], Arg]:
    def misread(key: str, arg: Arg) -> Arg:
        if not isinstance(arg, tuple) or len(arg) < 2:
            return arg
        half = len(arg) // 2  # ONNX lists all the beginnings, then all the ends
        return pick(arg[:half]) + pick(arg[half:]) if key == "pads" else pick(arg)

    return misread


def _becomes(number: int) -> Callable[[str, Arg], Arg]:
    def misread(_: str, arg: Arg) -> Arg:
        if isinstance(arg, tuple):
            return (number,) * len(arg)
        return type(arg)(number) if isinstance(arg, int | float) else arg

    return misread


_LEFT_OUT: Any = object()
_MISREADINGS: tuple[tuple[str, Callable[[str, Arg], Arg]], ...] = (
    ("is ignored", lambda key, arg: _LEFT_OUT),
    ("is ignored: the last axis is used", lambda key, arg: -1 if key in roles.AXIS_ARGUMENTS else arg),
    ("of the first axis is used for every axis", _per_axis(lambda items: items[:1] * len(items))),
    ("of the last axis is used for every axis", _per_axis(lambda items: items[-1:] * len(items))),
    ("is applied to the axes in reverse order", _per_axis(lambda items: items[::-1])),
    ("is ignored: the result is that for {}", _becomes(0)),
    ("is ignored: the result is that for {}", _becomes(1)),
)


def attribute_misread(evidence: Evidence) -> str | None:
    """An attribute or optional operand is ignored, or one axis's value stands in for another's."""
    program = evidence.given.program
    arguments = {(node.op, key): arg for node in program.nodes for key, arg in node.args.items()}
    for (op, key), arg in arguments.items():
        if op == GRADIENT or arg is None or isinstance(arg, Blob) or key == "out":
            continue
        other_values: list[Sample] | None = None
        for words, misread in _MISREADINGS:
            value = misread(key, arg)
            if value == arg or (value is not _LEFT_OUT and any(refs_in(arg))):
                continue
            predict = _edited(partial(_with_each, op, key, misread))
            if not evidence.confirms(predict):
                continue
            if other_values is None:  # (0, 1) cannot tell "ignored" from "the first for both"
                larger = _with_each(op, key, _increased, evidence.richest.program)
                other_values = [] if _increased(key, arg) == arg else [evidence.failing(larger, varied=True)]
            if evidence.confirms(predict, [*evidence.samples, *filter(None, other_values)]):
                called = f"`{key}`" if len(program.ops) == 1 else f"`{key}` of {op}"
                return f"{called} {words.format(value)}"
    return None


def _increased(key: str, arg: Arg) -> Arg:
    listed = isinstance(arg, tuple) and all(type(item) is int for item in arg)
    return tuple(item + 1 for item in arg) if listed and key not in ("dim", "dims", "axes", "perm") else arg


def _with_each(op: str, key: str, change: Callable[[str, Arg], Arg], program: Program) -> Program:
    """With this argument changed in every call of `op`: a fusion treats them all alike."""
    for index, node in enumerate(program.nodes):
        if node.op == op and key in node.args:
            value = change(key, node.args[key])
            if value is _LEFT_OUT:
                program = next(edits.without_argument(program, index, key), program)
            else:
                program = edits.with_argument(program, index, key, value)
    return program


def other_opset(evidence: Evidence) -> str | None:
    opsets = evidence.given.program.opsets
    for version in sorted(_REDEFINING_OPSETS, key=lambda version: abs(version - opsets.get("", 0))):
        edit = partial(replace, opsets={**opsets, "": version})
        if opsets.get("", version) != version and evidence.confirms(_edited(edit)):
            return f"computed as opset {version} defines it, though the model declares opset {opsets['']}"
    return None


def node_dropped(evidence: Evidence) -> str | None:
    nodes = evidence.given.program.nodes
    for index, node in enumerate(nodes if len(nodes) > 1 else ()):
        if node.op != GRADIENT and node.reads and evidence.confirms(_edited(partial(_bypassed, index))):
            symbols = (arg for arg in node.args.values() if isinstance(arg, Symbol))
            to = "".join(f" to {symbol.name}" for symbol in symbols if symbol.kind == "dtype")
            return f"the {node.op}{to} is dropped: its operand is used instead"
    return None


def _bypassed(index: int, program: Program) -> Program:
    node = program.nodes[index]
    through = Node("Identity", {"input": Ref(node.reads[0])}, node.outputs[:1])
    if program.dialect == "aten":
        through = Node("aten.clone", {"self": Ref(node.reads[0])}, node.outputs[:1])
    return edits.pruned(
        replace(program, nodes=(*program.nodes[:index], through, *program.nodes[index + 1 :]))
    )


def padding_left_out(evidence: Evidence) -> str | None:
    """Explicit padding is folded into a pooling, whose own padding neither wins a maximum nor counts."""
    nodes = evidence.given.program.nodes
    for index, node in enumerate(nodes[:-1]):
        if node.op in _PAD_VALUES and node.reads[0] in evidence.given.program.inputs:
            if evidence.confirms(_edited(partial(_padded_with_lowest, index))):
                return f"the values that {node.op} adds are left out of the maximum"
            if evidence.confirms(partial(_mean_without_padding, node.reads[0])):
                return f"the zeros that {node.op} adds are left out of the divisor"
    return None


def _padded_with_lowest(index: int, program: Program) -> Program:
    node = program.nodes[index]
    dtype = program.inputs[node.reads[0]].dtype
    lowest = -dtypes.float_format(dtype).largest if dtypes.is_float(dtype) else dtypes.integer_range(dtype)[0]
    if not isinstance(node.args.get("pads"), Ref):
        return edits.with_argument(program, index, "value", lowest)
    filler = Tensor.of(dtypes.convert(np.array(lowest), dtype), constant=True)
    program = edits.with_inputs(program, {"lowest value": filler})
    return edits.with_argument(program, index, _PAD_VALUES[node.op], Ref("lowest value"))


def _mean_without_padding(name: str, sample: Sample) -> Prediction:
    program = sample.program
    share = sample.as_if(variants.with_values(program, {name: np.ones(program.inputs[name].shape)}))
    return None if share is None else np.ma.masked_array(sample.expected / share, share == 0)


def bits_reinterpreted(evidence: Evidence) -> str | None:
    program = evidence.given.program
    for names, dtype in _reinterpretations(program):
        predict = partial(_with_bits_as, names, dtype)
        if evidence.confirms(predict) and evidence.confirms(predict, _telling_bits(evidence, names, dtype)):
            called = " and ".join(_called(program, name) for name in names)
            return f"the bits of {called} ({program.inputs[names[0]].dtype}) are read as {dtype}"
    return None


def _reinterpretations(program: Program) -> Iterator[tuple[list[str], str]]:
    """One operand as another's type; or all of one type as its twin of the same width."""
    held = {name: program.inputs[name].dtype for name in _operands(program)}
    held = {name: dtype for name, dtype in held.items() if name in roles.data_inputs(program)}
    kinds = [dtype for dtype in dict.fromkeys(held.values()) if not dtype.startswith(("bool", "complex"))]
    for own in kinds:
        names = [name for name, dtype in held.items() if dtype == own]
        yield from (([name], other) for name in names for other in kinds if other != own)
        signs = own[1:] if own.startswith("uint") else f"u{own}"
        if twin := signs if dtypes.is_integer(own) else _TWINS.get(own):
            yield names, twin


def _viewed(values: np.ndarray, dtype: str) -> np.ndarray:
    """A type of another width is first brought to this one's, as a GPU without 64 bits does."""
    target = dtypes.numpy_dtype(dtype)
    if values.itemsize != target.itemsize:
        floats = dtypes.is_float(dtypes.name_of(values.dtype)) and target.itemsize > 1
        values = values.astype(f"{'f' if floats else 'i'}{target.itemsize}")
    return values.view(target)


def _with_bits_as(names: list[str], dtype: str, sample: Sample) -> Prediction:
    inputs = sample.program.inputs
    seen = {
        name: replace(inputs[name], dtype=dtype, data=_viewed(inputs[name].values, dtype)) for name in names
    }
    result = sample.as_if(edits.with_inputs(sample.program, seen))
    return result if result is None or dtypes.is_float(sample.dtype) else dtypes.convert(result, sample.dtype)


def _telling_bits(evidence: Evidence, names: list[str], dtype: str) -> list[Sample]:
    """Small integers read as floats are all nearly 0, so try integers whose bits are ordinary floats."""
    program = evidence.richest.program
    if not (dtypes.is_float(dtype) and dtypes.is_integer(program.inputs[names[0]].dtype)):
        return []
    random = np.random.default_rng(0)
    floats = {name: dtypes.convert(random.uniform(1, 4, program.inputs[name].shape), dtype) for name in names}
    integers = {name: values.view(f"i{values.itemsize}") for name, values in floats.items()}
    sample = evidence.failing(variants.with_values(program, integers), varied=True)
    return [*evidence.samples, sample] if sample else []
