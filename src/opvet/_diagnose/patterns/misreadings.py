"""Patterns in which the backend rightly computes another Program than the one that it was given."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ..._dialects import dialect, operator_of
from ..._program import GRADIENT, Program, Ref, Symbol, Tensor, dtypes, edits, roles
from . import variants
from .evidence import Evidence, Prediction, Sample, called, edited, operands
from .places import whole_tiles

_OTHER_KIND = {
    f"{a}{bits}": f"{b}{bits}" for a, b in (("int", "float"), ("float", "int")) for bits in (16, 32, 64)
}
_TWINS = {"float16": "bfloat16", "bfloat16": "float16"}


def bias_alone(evidence: Evidence) -> str | None:
    program = evidence.given.program
    if len(program.nodes) != 1:
        return None
    key = operator_of(program.nodes[0]).bias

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

    for name in operands(program):
        if predict(name, evidence.richest) is not None and evidence.confirms(partial(predict, name)):
            node = next(node for node in program.nodes if name in node.reads)
            if Ref(name) in map(node.args.get, dialect(program.dialect).written(node)):
                return f"{called(program, name)} is never written: it keeps its old values"
            return f"the result is {called(program, name)}, unchanged"
    return None


def earlier_call(evidence: Evidence) -> str | None:
    program = evidence.given.program
    for earlier in reversed(program.earlier):
        stale: dict[str, Callable[[Program], Program]] = {}
        if earlier.ops == program.ops and list(earlier.inputs) == list(program.inputs):
            stale["the arguments of an earlier call are used"] = partial(replace, nodes=earlier.nodes)
            for name in operands(program):
                words = f"{called(program, name)} of an earlier call is used"
                stale[words] = partial(edits.with_inputs, changed={name: earlier.inputs[name]})
        stale["the result of an earlier call is returned"] = partial(lambda earlier, _: earlier, earlier)
        for words, edit in stale.items():
            if evidence.confirms(edited(edit)):
                return words
    return None


def node_dropped(evidence: Evidence) -> str | None:
    nodes = evidence.given.program.nodes
    for index, node in enumerate(nodes if len(nodes) > 1 else ()):
        if (
            node.op != GRADIENT
            and node.reads
            and node.outputs
            and evidence.confirms(edited(partial(_bypassed, index)))
        ):
            symbols = (arg for arg in node.args.values() if isinstance(arg, Symbol))
            to = "".join(f" to {symbol.name}" for symbol in symbols if symbol.kind == "dtype")
            return f"the {node.op}{to} is dropped: its operand is used instead"
    return None


def _bypassed(index: int, program: Program) -> Program:
    node = program.nodes[index]
    return edits.with_node(program, index, dialect(program.dialect).copy_node(node.reads[0], node.outputs[0]))


def padding_left_out(evidence: Evidence) -> str | None:
    """Explicit padding is folded into a pooling, whose own padding neither wins a maximum nor counts."""
    nodes = evidence.given.program.nodes
    for index, node in enumerate(nodes[:-1]):
        if operator_of(node).fill and node.reads[0] in evidence.given.program.inputs:
            if evidence.confirms(edited(partial(_padded_with_lowest, index))):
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
    return edits.with_argument(program, index, operator_of(node).fill, Ref("lowest value"))


def _mean_without_padding(name: str, sample: Sample) -> Prediction:
    program = sample.program
    share = sample.as_if(variants.with_values(program, {name: np.ones(program.inputs[name].shape)}))
    return None if share is None else np.ma.masked_array(sample.expected / share, share == 0)


def bits_reinterpreted(evidence: Evidence) -> str | None:
    program = evidence.given.program
    if all(np.isinf(sample.actual[sample.bad]).all() for sample in evidence.samples):
        return None  # an overflow fits any misreading that makes the operands large
    for (names, dtype), view in itertools.product(
        _reinterpretations(program), (_each_viewed, _buffer_viewed)
    ):
        predict = partial(_with_bits_as, view, names, dtype)
        if evidence.confirms(predict) and evidence.confirms(predict, _telling_bits(evidence, names, dtype)):
            subject = " and ".join(called(program, name) for name in names)
            return f"the bits of {subject} ({program.inputs[names[0]].dtype}) are read as {dtype}"
    return None


def _reinterpretations(program: Program) -> Iterator[tuple[list[str], str]]:
    """One operand as another's type; or all of one type as its twin of the same width."""
    held = {name: program.inputs[name].dtype for name in operands(program)}
    held = {name: dtype for name, dtype in held.items() if name in roles.data_inputs(program)}
    kinds = [dtype for dtype in dict.fromkeys(held.values()) if not dtype.startswith(("bool", "complex"))]
    for own in kinds:
        names = [name for name, dtype in held.items() if dtype == own]
        others = [other for other in kinds if other != own]
        if others and own in _OTHER_KIND:
            others = list(dict.fromkeys([*others, _OTHER_KIND[own]]))
        yield from (([name], other) for name in names for other in others)
        signs = own[1:] if own.startswith("uint") else f"u{own}"
        if twin := signs if dtypes.is_integer(own) else _TWINS.get(own):
            yield names, twin


def _each_viewed(values: np.ndarray, dtype: str) -> np.ndarray:
    """A type of another width is first brought to this one's, as a GPU without 64 bits does."""
    target = dtypes.numpy_dtype(dtype)
    if values.itemsize != target.itemsize:
        floats = dtypes.is_float(dtypes.name_of(values.dtype)) and target.itemsize > 1
        values = values.astype(f"{'f' if floats else 'i'}{target.itemsize}")
    return values.view(target)


def _buffer_viewed(values: np.ndarray, dtype: str) -> np.ndarray:
    """As many elements of this type as there should be, from the start of the same bytes."""
    target = dtypes.numpy_dtype(dtype)
    raw = values.tobytes().ljust(values.size * target.itemsize, b"\0")
    return np.frombuffer(raw, target, values.size).reshape(values.shape).copy()


def _with_bits_as(
    view: Callable[[np.ndarray, str], np.ndarray], names: list[str], dtype: str, sample: Sample
) -> Prediction:
    inputs = sample.program.inputs
    seen = {name: replace(inputs[name], dtype=dtype, data=view(inputs[name].values, dtype)) for name in names}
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


def terms_dropped(evidence: Evidence) -> str | None:
    """A loop over an operand stops early. Zeros in place of the rest must give the very same result."""
    if len(np.unique(np.concatenate([sample.actual[sample.bad] for sample in evidence.samples]))) < 2:
        return None  # a zero anywhere explains a minimum or a product of 0
    program = evidence.given.program
    for name in variants.numeric_inputs(program) if len(program.nodes) == 1 else ():
        shape = program.inputs[name].shape
        for axis, extent in enumerate(shape):
            for words, start in _loop_ends(extent):
                if evidence.confirms(partial(_zeroed_from, name, axis, start)):
                    return f"along axis {axis} of {called(program, name)}, {words} left out"
    return None


def _loop_ends(extent: int) -> Iterator[tuple[str, Callable[[int], int]]]:
    if extent > 1:
        yield "the last element is", lambda extent: extent - 1
        for tile in (1 << bits for bits in reversed(range((extent - 1).bit_length()))):
            yield f"the elements after the first {tile} are", partial(min, tile)
            yield f"the elements past the last multiple of {tile} are", partial(whole_tiles, tile)


def _zeroed_from(name: str, axis: int, start: Callable[[int], int], sample: Sample) -> Prediction:
    values = sample.program.inputs[name].values.copy()
    if axis >= values.ndim:
        return None
    np.moveaxis(values, axis, 0)[start(values.shape[axis]) :] = 0
    return sample.as_if(variants.with_values(sample.program, {name: values}))
