"""A model in float16 or bfloat16."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ...._errors import InvalidProgram, NoReference
from ...._program import Blob, Node, Program, Ref, Tensor, dtypes
from ...._program.cut import Trace
from .. import evaluate, schema, trace
from .draft import Accepts, Draft

_WIDE = ("float32", "float64")
_SETS_A_TYPE = ("Cast", "CastLike", "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")


def narrowed(program: Program, dtype: str, accepts: Accepts, notes: list[str]) -> Program:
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
        self.draft = Draft(recorded.program)
        self.count = 0
        self._largest = dtypes.float_format(dtype).largest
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
                with suppress(NoReference):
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

    def _saturated(self, tensor: Tensor) -> np.ndarray:
        """A mask of the lowest float32 must stay finite, or 0 times it would be NaN."""
        values = tensor.values
        return dtypes.convert(
            np.where(np.isfinite(values), np.clip(values, -self._largest, self._largest), values), self.dtype
        )
