"""Writing a Program as a script for `migraphx-driver`, which provides `migraphx` and reads the variable `p`.

Common operators are written as the instructions that MIGraphX's ONNX parser makes of them. A Program with any
other operator is left to that parser. Text from a Program enters the script only as a Python literal.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...._program import Node, Program, Ref, Tensor, dtypes
from ..interpreter import step_of, trace
from ..writing import encode
from .instructions import SPELLINGS, TYPES, Unmapped
from .operators.layers import POOLS, REDUCTIONS
from .operators.pointwise import BINARY, COMPARISONS, LOGIC, UNARY

_HEADER = "# For `migraphx-driver verify`, which makes inputs of its own. repro.py has those that failed."
_MOST_LISTED = 4096  # elements of a literal that are written as numbers
_NAMES = {op: name for table in (UNARY, BINARY, COMPARISONS, LOGIC, REDUCTIONS) for name, op in table.items()}
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def program_source(program: Program) -> str:
    """The text of the script."""
    try:
        lines = _ScriptWriter(program).lines
    except Unmapped:
        case = encode(program, None)
        shapes = {name: list(values.shape) for name, values in case["inputs"] if values.ndim}
        lines = [f"p = migraphx.parse_onnx_buffer({case['model']!r}, map_input_dims={shapes!a})"]
    imports = ["import numpy as np", ""] if any(".add_literal(np." in line for line in lines) else []
    return "\n".join([_HEADER, *imports, *lines]) + "\n"


@dataclass(frozen=True)
class _Variable:
    name: str
    shape: tuple[int, ...]


class _ScriptWriter:
    def __init__(self, program: Program) -> None:
        self.lines = ["p = migraphx.program()", "m = p.get_main_module()"]
        self._program = program
        # A reader of each output, so that the trace holds those too.
        ends = [Node("Identity", {"input": Ref(name)}, ("",)) for name in program.outputs]
        recorded = trace(replace(program, nodes=(*program.nodes, *ends)))
        self._tensors = {name: tensor for operands in recorded.operands for name, tensor in operands.items()}
        self._variables: dict[str, _Variable] = {}
        for node in program.nodes:
            known = all(name in self._tensors for name in (*node.reads, *node.outputs))
            if node.variant or node.op not in _WRITERS or len(node.outputs) != 1 or not known:
                raise Unmapped
            self._variables[node.outputs[0]] = _WRITERS[node.op](_NodeView(self, node, program))
        self.lines.append(
            f"m.add_return([{', '.join(self.variable(name).name for name in program.outputs)}])"
        )

    def tensor(self, name: str) -> Tensor:
        tensor = self._tensors[name]
        if tensor.dtype not in SPELLINGS or not tensor.size:
            raise Unmapped
        return tensor

    def variable(self, name: str) -> _Variable:
        if name not in self._variables:
            tensor, number = self.tensor(name), len(self._variables)
            if tensor.constant:
                self._variables[name] = self.literal(tensor.values)
            else:
                call = f'add_parameter("x{number}", {_shape(tensor.dtype, tensor.shape)})'
                self._variables[name] = self._assign(call, tensor.shape)
        return self._variables[name]

    def literal(self, values: np.ndarray) -> _Variable:
        dtype = dtypes.name_of(values.dtype)
        if values.dtype.isbuiltin != 1:  # its buffers have no format, so it must come as doubles
            numbers = _as_python(values.astype(float).ravel())
            data = f"migraphx.create_argument({_shape(dtype, values.shape)}, {numbers})"
        elif values.size > _MOST_LISTED:
            data = (
                f'np.frombuffer(bytes.fromhex("{values.tobytes().hex()}"), "{dtype}").reshape({values.shape})'
            )
        else:
            shaping = f".reshape({values.shape})" if values.ndim != 1 else ""
            data = f'np.array({_as_python(values.ravel())}, "{dtype}"){shaping}'
        return self._assign(f"add_literal({data})", values.shape)

    def add(self, op: str, shape: tuple[int, ...], *operands: _Variable, **attributes: Any) -> _Variable:
        settings = "".join(f", {key}={_as_python(value)}" for key, value in attributes.items())
        names = ", ".join(operand.name for operand in operands)
        return self._assign(f'add_instruction(migraphx.op("{op}"{settings}), [{names}])', shape)

    def broadcast(self, x: _Variable, shape: tuple[int, ...], axis: int | None = None) -> _Variable:
        if x.shape == shape or not shape:
            return x
        if axis is None or math.prod(x.shape) == 1:
            return self.add("multibroadcast", shape, x, out_lens=shape)
        return self.add("broadcast", shape, x, axis=axis % len(shape), out_lens=shape)

    def _assign(self, call: str, shape: tuple[int, ...]) -> _Variable:
        name = f"t{len(self.lines) - 2}"
        self.lines.append(f"{name} = m.{call}")
        return _Variable(name, shape)


def _shape(dtype: str, shape: tuple[int, ...]) -> str:
    extents = f"lens={list(shape)}" if shape else "lens=[1], strides=[0]"
    return f'migraphx.shape(type="{SPELLINGS[dtype]}", {extents})'


def _as_python(value: Any) -> str:
    if isinstance(value, (tuple, list, np.ndarray)):
        return f"[{', '.join(map(_as_python, value))}]"
    if isinstance(value, (float, np.floating)):
        return str(value) if math.isfinite(value) else f'float("{value}")'
    return str(bool(value) if isinstance(value, (bool, np.bool_)) else int(value))


class _NodeView:
    """One node, with the helpers that the functions in `_WRITERS` need."""

    def __init__(self, script: _ScriptWriter, node: Node, program: Program) -> None:
        step = step_of(node, program.opsets)
        self.script, self.op, self.version = script, node.op, step.signature.version
        self.inputs, self.attributes = step.inputs, step.attributes
        self.result = script.tensor(node.outputs[0])

    def operand(self, place: int) -> _Variable:
        return self.script.variable(self.inputs[place])

    def has(self, place: int) -> bool:
        return place < len(self.inputs) and bool(self.inputs[place])

    def setting(self, place: int, name: str, default: Any) -> Any:
        """A value that is an operand in newer opsets, and an attribute in older ones and in MIGraphX."""
        if self.has(place):
            return self.script.tensor(self.inputs[place]).values.tolist()
        return self.attributes.get(name, default)

    def add(self, op: str, *operands: _Variable, **attributes: Any) -> _Variable:
        return self.script.add(op, self.result.shape, *operands, **attributes)

    def broadcast(self, place: int, axis: int | None = None) -> _Variable:
        return self.script.broadcast(self.operand(place), self.result.shape, axis)

    def converted(self, x: _Variable) -> _Variable:
        return self.add("convert", x, target_type=list(TYPES.values()).index(self.result.dtype))

    def window(self, rank: int) -> dict[str, Any]:
        _require(self.attributes.get("auto_pad", "NOTSET") == "NOTSET")
        pads = list(self.attributes.get("pads", [0] * 2 * rank))
        padding = pads[:rank] if pads[:rank] == pads[rank:] else pads
        return {"padding": padding, "stride": self.attributes.get("strides", [1] * rank)}


def _require(condition: object) -> None:
    if not condition:
        raise Unmapped


def _pointwise(call: _NodeView) -> _Variable:
    _require(len({call.script.tensor(name).dtype for name in call.inputs[call.op == "Where" :]}) == 1)
    _require(not call.attributes and (len(call.inputs) == 2 or call.op not in ("Max", "Min")))
    result = call.add(_NAMES.get(call.op, "where"), *map(call.broadcast, range(len(call.inputs))))
    return call.converted(result) if call.op in COMPARISONS.values() else result


def _convolution(call: _NodeView) -> _Variable:
    rank = len(call.result.shape) - 2
    settings = call.window(rank) | {"dilation": call.attributes.get("dilations", [1] * rank)}
    result = call.add(
        "convolution", call.operand(0), call.operand(1), **settings, group=call.attributes["group"]
    )
    return call.add("add", result, call.broadcast(2, 1)) if call.has(2) else result


def _pooling(call: _NodeView) -> _Variable:
    lengths, given = call.attributes["kernel_shape"], call.attributes
    _require(not given.get("ceil_mode") and not given.get("count_include_pad"))
    settings = call.window(len(lengths)) | {"dilations": given.get("dilations", [1] * len(lengths))}
    return call.add("pooling", call.operand(0), mode=POOLS.index(call.op), lengths=lengths, **settings)


def _product(call: _NodeView) -> _Variable:
    script, factors = call.script, [call.operand(0), call.operand(1)]
    _require(all(len(factor.shape) > 1 for factor in factors))
    _require(call.attributes.get("alpha", 1) == call.attributes.get("beta", 1) == 1)
    for place, (factor, flag) in enumerate(zip(factors, ("transA", "transB"), strict=True)):
        if call.attributes.get(flag):
            factor = script.add("transpose", factor.shape[::-1], factor, permutation=[1, 0])
        factors[place] = script.broadcast(factor, call.result.shape[:-2] + factor.shape[-2:])
    result = call.add("dot", *factors)
    return call.add("add", result, call.broadcast(2)) if call.has(2) else result


def _reduction(call: _NodeView) -> _Variable:
    x = call.operand(0)
    _require(x.shape and not call.attributes.get("noop_with_empty_axes"))
    axes = call.setting(1, "axes", ()) or list(range(len(x.shape)))
    result = call.add(_NAMES[call.op], x, axes=axes)
    return result if call.attributes["keepdims"] else call.add("squeeze", result, axes=axes)


def _softmax(call: _NodeView) -> _Variable:
    _require(call.version >= 13)
    return call.add(call.op.lower(), call.operand(0), axis=call.attributes["axis"])


def _transpose(call: _NodeView) -> _Variable:
    _require(call.result.shape)
    order = call.attributes.get("perm") or list(reversed(range(len(call.result.shape))))
    return call.add("transpose", call.operand(0), permutation=order)


def _reshape(call: _NodeView) -> _Variable:
    _require(call.result.shape)
    return call.add("reshape", call.operand(0), dims=call.result.shape)


def _concat(call: _NodeView) -> _Variable:
    return call.add("concat", *map(call.operand, range(len(call.inputs))), axis=call.attributes["axis"])


def _gather(call: _NodeView) -> _Variable:
    """The indices become a literal, since the driver's own would be out of range."""
    _require(not call.script.tensor(call.inputs[0]).constant)
    indices = call.script.literal(call.script.tensor(call.inputs[1]).values)
    return call.add("gather", call.operand(0), indices, axis=call.attributes["axis"])


def _pad(call: _NodeView) -> _Variable:
    pads, value = call.setting(1, "pads", ()), np.ravel(call.setting(2, "value", 0.0))
    _require(call.attributes["mode"] == "constant" and not call.has(3) and min(pads, default=-1) >= 0)
    return call.add("pad", call.operand(0), pads=pads, value=float(value[0]))


def _quantising(call: _NodeView) -> _Variable:
    _require(not call.attributes.get("block_size") and not call.attributes.get("output_dtype"))
    steps = [call.broadcast(place, call.attributes.get("axis", 1)) for place in (1, 2) if call.has(place)]
    return call.add(call.op.lower(), call.operand(0), *steps)


_WRITERS: dict[str, Callable[[_NodeView], _Variable]] = {
    **dict.fromkeys([*_NAMES, "Where"], _pointwise),
    **dict.fromkeys(REDUCTIONS.values(), _reduction),
    **dict.fromkeys(_RESHAPES, _reshape),
    **dict.fromkeys(("AveragePool", "MaxPool"), _pooling),
    **dict.fromkeys(("MatMul", "Gemm"), _product),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _quantising),
    "Conv": _convolution,
    "Transpose": _transpose,
    "Concat": _concat,
    "Gather": _gather,
    "Pad": _pad,
    "Cast": lambda call: call.converted(call.operand(0)),
}
