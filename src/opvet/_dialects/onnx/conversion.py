"""A model converted to a narrower type, as MIGraphX's `quantize_*` calls do it.

Inputs and outputs keep their types, and what follows from constants alone is computed as before.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

import ml_dtypes
import numpy as np
from onnx import version_converter

from ..._errors import InvalidProgram, Unclaimed
from ..._program import Arg, Blob, Node, Program, Ref, Symbol, Tensor, dtypes
from ..._program.cut import Trace
from ..contract import Model
from . import reading, schema
from .interpreter import evaluate, trace
from .writing import to_proto

Accepts = Callable[[Program], bool]
"""Whether the backend takes a Program."""

_WIDE = ("float32", "float64")
_PRODUCTS = {"Conv": ("X", "W"), "MatMul": ("A", "B"), "Gemm": ("A", "B")}
_SETS_A_TYPE = ("Cast", "CastLike", "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")
_QUANTISING_OPSET, _BFLOAT_OPSET = 13, 22
_SMALL = 1024  # a constant that may be a shape, an axis or a scale


def converted(model: Model, conversions: tuple[str, ...], accepts: Accepts) -> Model:
    """`conversions` are of "int8", "fp16" and "bf16". Raises InvalidProgram."""
    program, notes = model.program, list(model.notes)
    if "int8" in conversions:
        program = _quantised(program, notes)
    if "fp16" in conversions:
        program = _narrowed(program, "float16", accepts, notes)
    if "bf16" in conversions:
        probe = (schema.call("Identity", _BFLOAT_OPSET, "x"),)
        if accepts(Program("onnx", {"x": Tensor((2,), "float32")}, probe, ("y",), {"": _BFLOAT_OPSET})):
            with suppress(InvalidProgram):
                program = _upgraded(program, _BFLOAT_OPSET)
        program = _narrowed(program, "bfloat16", accepts, notes)
    return Model(program, None, tuple(notes))


def _upgraded(program: Program, opset: int) -> Program:
    if program.opsets.get("", opset) >= opset:
        return program
    # Weights go in as inputs: the converter needs only their shapes, and takes no more than 2 GiB.
    light = {
        name: replace(tensor, constant=tensor.constant and tensor.size <= _SMALL)
        for name, tensor in program.inputs.items()
    }
    feeds = {name: tensor.values for name, tensor in light.items() if not tensor.constant}
    try:
        proto = version_converter.convert_version(to_proto(replace(program, inputs=light)), opset)
    except Exception as error:  # it raises whatever its C++ does
        raise InvalidProgram(f"it cannot be brought from opset {program.opsets['']} to {opset}") from error
    newer = reading.from_proto(proto, feeds)
    return replace(newer, inputs={name: program.inputs.get(name, new) for name, new in newer.inputs.items()})


class _Draft:
    """A Program that is written anew, node by node."""

    def __init__(self, program: Program) -> None:
        self.program, self.opset = program, program.opsets.get("", 0)
        self.inputs = dict(program.inputs)
        self.nodes: list[Node] = []
        self._taken = {*program.inputs, *(name for node in program.nodes for name in node.outputs)}

    def fresh(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def constant(self, name: str, values: np.ndarray, private: bool) -> str:
        name = self.fresh(name)
        self.inputs[name] = Tensor.of(values, constant=True, private=private)
        return name

    def add(self, op: str, result: str, *operands: str, **attributes: Arg) -> str:
        node = schema.call(op, self.opset, *operands, outputs=[result], **attributes)
        self.nodes.append(replace(node, name=result))
        return result

    def cast(self, name: str, dtype: str, result: str = "") -> str:
        return self.add("Cast", result or self.fresh(f"{name}.{dtype}"), name, to=Symbol("dtype", dtype))

    def finished(self) -> Program:
        wanted, live = set(self.program.outputs), []
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(node.outputs):
                wanted.update(node.reads)
                live.append(node)
        inputs = {name: t for name, t in self.inputs.items() if name in wanted or not t.constant}
        return replace(self.program, inputs=inputs, nodes=reading.uniquely_named(live[::-1]))


def _quantised(program: Program, notes: list[str]) -> Program:
    """Each factor of a product goes through int8: one symmetric scale a tensor, from these inputs."""
    if program.opsets.get("", 0) < 10:
        program = _upgraded(program, _QUANTISING_OPSET)
    draft, count = _Draft(program), 0
    done: dict[str, str] = {}
    dequantised = {node.outputs[0] for node in program.nodes if node.op == "DequantizeLinear"}
    for node, operands in zip(program.nodes, trace(program).operands, strict=True):
        args = dict(node.args)
        for formal in () if node.variant else _PRODUCTS.get(node.op, ()):
            name = args[formal].name
            if name in operands and name not in dequantised and dtypes.is_float(operands[name].dtype):
                done[name] = done.get(name) or _through_int8(draft, name, operands[name])
                args[formal] = Ref(done[name])
        count += args != node.args
        draft.nodes.append(replace(node, args=args))
    notes.append(
        f"Converted to int8, with scales from these inputs: the factors of {count:,} product(s)."
        if count
        else "Nothing was converted to int8: the model has no Conv, MatMul or Gemm of floats."
    )
    return draft.finished()


def _through_int8(draft: _Draft, name: str, tensor: Tensor) -> str:
    values = dtypes.convert(tensor.values, "float32")
    largest = np.abs(values).max(initial=0, where=np.isfinite(values))
    step = np.float32(max(largest / 127, np.finfo(np.float32).eps) if largest else 1)
    scale = draft.constant(f"{name}.scale", np.array(step), tensor.private)
    zero = draft.constant(f"{name}.zero", np.zeros((), np.int8), False)
    if name in draft.program.inputs and tensor.constant:
        steps = np.clip(np.rint(np.nan_to_num(values) / step), -128, 127).astype(np.int8)
        whole = draft.constant(f"{name}.int8", steps, tensor.private)
    else:
        single = name if tensor.dtype == "float32" else draft.cast(name, "float32")
        whole = draft.add("QuantizeLinear", draft.fresh(f"{name}.int8"), single, scale, zero)
    result = draft.add("DequantizeLinear", draft.fresh(f"{name}.dequantised"), whole, scale, zero)
    return result if tensor.dtype == "float32" else draft.cast(result, tensor.dtype)


def _narrowed(program: Program, dtype: str, accepts: Accepts, notes: list[str]) -> Program:
    narrowing = _Narrowing(trace(program), dtype, accepts)
    for index in range(len(program.nodes)):
        narrowing.convert(index)
    notes.append(f"Converted to {dtype}: {narrowing.count:,} of {len(program.nodes):,} nodes.")
    if widened := sorted({op for (op, _), native in narrowing.native.items() if not native}):
        notes.append(
            f"The backend or the opset has no {dtype} form of {', '.join(widened)}. "
            f"Those nodes take and give {dtype}, but were computed in float32, between casts."
        )
    return narrowing.draft.finished()


class _Narrowing:
    def __init__(self, recorded: Trace, dtype: str, accepts: Accepts) -> None:
        self.recorded, self.dtype, self.accepts = recorded, dtype, accepts
        self.draft = _Draft(recorded.program)
        self.count = 0
        self.native: dict[tuple[str, tuple[str, ...]], bool] = {}  # by operator and operand types
        self._narrow: dict[str, str] = {}  # the name of each value's narrow twin
        self._rounded: dict[str, str] = {}  # and of that twin in float32

    def convert(self, index: int) -> None:
        """Each result is also cast back under its own name. What nobody reads is dropped at the end."""
        node, operands = self.recorded.program.nodes[index], self.recorded.operands[index]
        draft, found = self.draft, schema.signature_of(node, self.recorded.program.opsets)
        chosen = self._formals(node, operands, found) if found else {}
        if not (found and chosen):
            draft.nodes.append(node)
            return
        variables = {found.inputs[found.positions[formal]].variable for formal in chosen}
        wide = operands[next(iter(chosen.values()))[0]].dtype
        results = [
            name
            for place, name in enumerate(node.outputs)
            if name and found.outputs[min(place, len(found.outputs) - 1)].variable in variables
        ]
        native = self._is_native(node, operands, chosen)
        args = dict(node.args)
        for formal, names in chosen.items():
            twins = tuple(Ref(self._twin(name, operands[name], native)) for name in names)
            args[formal] = twins if isinstance(args[formal], tuple) else twins[0]
        renamed = {name: draft.fresh(f"{name}.{self.dtype if native else 'unrounded'}") for name in results}
        draft.nodes.append(replace(node, args=args, outputs=tuple(renamed.get(n, n) for n in node.outputs)))
        for name, result in renamed.items():
            narrow = result if native else draft.cast(result, self.dtype, draft.fresh(f"{name}.{self.dtype}"))
            self._narrow[name] = narrow
            draft.cast(narrow, wide, name)
            if wide == "float32":
                self._rounded[name] = name
        self.count += 1

    def _formals(
        self, node: Node, operands: Mapping[str, Tensor], found: schema.Signature
    ) -> dict[str, tuple[str, ...]]:
        """The operands to narrow, by formal: those of the first float operand's type variable."""
        settled = len(operands) < len(node.reads) or all(tensor.constant for tensor in operands.values())
        nested = any(isinstance(arg, Blob) for arg in node.args.values())
        if settled or nested or node.variant or node.op in _SETS_A_TYPE:
            return {}
        if any("(" in kind for formal in found.outputs[:1] for kind in sorted(formal.types)[:1]):
            return {}  # it makes a sequence
        chosen: dict[str, tuple[str, ...]] = {}
        variable = ""
        for formal in found.inputs:
            arg = node.args.get(formal.name)
            names = tuple(ref.name for ref in (arg if isinstance(arg, tuple) else (arg,)) if ref)
            if names and operands[names[0]].dtype in _WIDE and "float16" in formal.types:
                variable = variable or formal.variable
                if variable and (formal.variable == variable or node.op == "BatchNormalization"):
                    chosen[formal.name] = names
        return chosen

    def _is_native(
        self, node: Node, operands: Mapping[str, Tensor], chosen: Mapping[str, tuple[str, ...]]
    ) -> bool:
        """Whether the operator exists in the narrow type. MIGraphX too widens one that the device lacks."""
        key = (node.op, tuple(sorted({tensor.dtype for tensor in operands.values()})))
        if key not in self.native:
            names = {name for group in chosen.values() for name in group}
            inputs = {
                name: replace(tensor, dtype=self.dtype, data=self._saturated(tensor))
                if name in names
                else tensor
                for name, tensor in operands.items()
            }
            outputs = tuple(filter(None, node.outputs))
            alone = replace(self.recorded.program, inputs=inputs, nodes=(node,), outputs=outputs)
            try:
                with suppress(Unclaimed):
                    evaluate(alone)
                self.native[key] = self.accepts(alone)
            except InvalidProgram:
                self.native[key] = False
        return self.native[key]

    def _twin(self, name: str, tensor: Tensor, native: bool) -> str:
        draft = self.draft
        if name not in self._narrow:
            overflows = tensor.constant and (np.abs(tensor.values) > self._largest).any()
            if overflows or (tensor.constant and name in draft.program.inputs):
                self._narrow[name] = draft.constant(
                    f"{name}.{self.dtype}", self._saturated(tensor), tensor.private
                )
            else:
                self._narrow[name] = draft.cast(name, self.dtype)
        if native:
            return self._narrow[name]
        if name not in self._rounded:
            if narrow := draft.inputs.get(self._narrow[name]):
                values = dtypes.convert(narrow.values, "float32")
                self._rounded[name] = draft.constant(f"{name}.rounded", values, tensor.private)
            else:
                self._rounded[name] = draft.cast(self._narrow[name], "float32")
        return self._rounded[name]

    @property
    def _largest(self) -> float:
        return float(ml_dtypes.finfo(dtypes.numpy_dtype(self.dtype)).max)

    def _saturated(self, tensor: Tensor) -> np.ndarray:
        """A mask of the lowest float32 must stay finite, or 0 times it would be NaN."""
        values = tensor.values
        return dtypes.convert(
            np.where(np.isfinite(values), np.clip(values, -self._largest, self._largest), values), self.dtype
        )
