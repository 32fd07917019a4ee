"""Converting a model to float16 or bfloat16."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ...._errors import InvalidProgram, NoReference
from ...._program import Blob, Node, Program, Ref, Tensor, dtypes
from ...._program.cut import Trace
from ...._program.graph import refs_in
from .. import evaluate, schema, trace
from ..building import Term, formal
from .converter import Accepts, Converter

_WIDE = ("float32", "float64")
_SETS_A_TYPE = ("Cast", "CastLike", "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")


def narrowed(program: Program, dtype: str, accepts: Accepts, notes: list[str]) -> Program:
    """The Program computed in `dtype`. What the report should say about that is appended to `notes`."""
    narrowing = _Narrowing(trace(program), dtype, accepts)
    for index in range(len(program.nodes)):
        narrowing.convert(index)
    notes.append(f"Converted to {dtype}: {narrowing.count:,} of {len(program.nodes):,} nodes.")
    if widened := sorted({op for (op, _), native in narrowing.native.items() if not native}):
        notes.append(
            f"The backend or the opset has no {dtype} form of {', '.join(widened)}. "
            f"Those nodes take and give {dtype}, but were computed in float32, between casts."
        )
    return narrowing.converted()


class _Narrowing(Converter):
    def __init__(self, recorded: Trace, dtype: str, accepts: Accepts) -> None:
        super().__init__(recorded.program, accepts)
        self.recorded, self.dtype = recorded, dtype
        self.count = 0
        self._largest = dtypes.float_format(dtype).largest
        self.native: dict[tuple[str, tuple[str, ...]], bool] = {}  # by operator and operand types
        self._narrow: dict[str, Term] = {}  # each value in the narrow type, by its name
        self._rounded: dict[str, Term] = {}  # the same, cast back to float32

    def convert(self, index: int) -> None:
        """Convert one node. Its results are also cast back under their old names, for nodes that stay."""
        node, operands = self.program.nodes[index], self.recorded.operands[index]
        found = schema.signature_of(node, self.program.opsets)
        chosen = self._formals(node, operands, found) if found else {}
        if not (found and chosen):
            self.nodes.append(node)
            return
        variables = {found.inputs[found.positions[key]].variable for key in chosen}
        wide = operands[next(iter(chosen.values()))[0]].dtype
        native = self._is_native(node, operands, chosen)
        args = dict(node.args)
        for key, names in chosen.items():
            refs = tuple(Ref(self._operand(name, operands[name], native).name) for name in names)
            args[key] = refs if isinstance(args[key], tuple) else refs[0]
        renamed = {
            name: self.names.fresh(f"{name}.{self.dtype if native else 'unrounded'}")
            for place, name in enumerate(node.outputs)
            if name and formal(found.outputs, place).variable in variables
        }
        self.nodes.append(replace(node, args=args, outputs=tuple(renamed.get(n, n) for n in node.outputs)))
        for name, result in renamed.items():
            self.prefix = f"{name}."
            self._narrow[name] = Term(self, result, self.dtype if native else "float32").cast(self.dtype)
            self.name_result(widened := self._narrow[name].cast(wide), name)
            if wide == "float32":
                self._rounded[name] = widened
        self.count += 1

    def _formals(
        self, node: Node, operands: Mapping[str, Tensor], found: schema.Signature
    ) -> dict[str, tuple[str, ...]]:
        """The operands to narrow, by parameter: all that share the type of the first float operand."""
        settled = len(operands) < len(node.reads) or all(tensor.constant for tensor in operands.values())
        nested = any(isinstance(arg, Blob) for arg in node.args.values())
        if settled or nested or node.variant or node.op in _SETS_A_TYPE:
            return {}
        if any("(" in kind for result in found.outputs[:1] for kind in sorted(result.types)[:1]):
            return {}  # it makes a sequence
        chosen: dict[str, tuple[str, ...]] = {}
        variable = ""
        for parameter in found.inputs:
            names = tuple(ref.name for ref in refs_in(node.args.get(parameter.name)))
            if names and operands[names[0]].dtype in _WIDE and "float16" in parameter.types:
                variable = variable or parameter.variable
                if variable and (parameter.variable == variable or node.op == "BatchNormalization"):
                    chosen[parameter.name] = names
        return chosen

    def _is_native(
        self, node: Node, operands: Mapping[str, Tensor], chosen: Mapping[str, tuple[str, ...]]
    ) -> bool:
        """Whether the backend has the operator in the narrow type. If not, it is widened, as in MIGraphX."""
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
            alone = replace(self.program, inputs=inputs, nodes=(node,), outputs=outputs)
            try:
                with suppress(NoReference):
                    evaluate(alone)
                self.native[key] = self.accepts(alone)
            except InvalidProgram:
                self.native[key] = False
        return self.native[key]

    def _operand(self, name: str, tensor: Tensor, native: bool) -> Term:
        """A value rounded to the narrow type. It is held in float32 for an operator that is not `native`."""
        self.prefix = f"{name}."
        if name not in self._narrow:
            overflows = tensor.constant and (np.abs(tensor.values) > self._largest).any()
            if overflows or (tensor.constant and name in self.program.inputs):
                self._narrow[name] = self.constant(self._saturated(tensor), self.dtype, tensor.private)
            else:
                self._narrow[name] = Term(self, name, tensor.dtype).cast(self.dtype)
        narrow = self._narrow[name]
        if not native and name not in self._rounded:
            if known := self.constants.get(narrow.name):
                self._rounded[name] = self.constant(known.values, "float32", known.private)
            else:
                self._rounded[name] = narrow.cast("float32")
        return narrow if native else self._rounded[name]

    def _saturated(self, tensor: Tensor) -> np.ndarray:
        """Clip and convert. A mask of the lowest float32 must stay finite, or 0 times it would be NaN."""
        values = tensor.values
        return dtypes.convert(
            np.where(np.isfinite(values), np.clip(values, -self._largest, self._largest), values), self.dtype
        )
