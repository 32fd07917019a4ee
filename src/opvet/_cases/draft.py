"""The builder with which a form writes one case."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from .._dialects import FEATURES
from .._program import Arg, Node, Program, Recipe, Ref, Tensor, dtypes
from .._program.recipes import value_classes

EVERY_OPERAND = -1
_FAR = 1 << 15  # an index past this no longer fits 16 bits


def split_op(op: str) -> tuple[str, str]:
    """An operator's name and its overload."""
    if op.count(".") < 2:
        return op, ""
    name, _, overload = op.rpartition(".")
    return name, overload


@dataclass(frozen=True)
class Point:
    """All the choices that make one case of a form: extents, attributes, dtype and values."""

    settings: Mapping[str, Any]  # of roles and attributes
    dtype: str
    seed: int = 0
    usual: Recipe = field(default=Recipe())
    value_class: str = ""
    unusual_operand: int = EVERY_OPERAND  # the one that takes the value class
    aimed: tuple[str, ...] = ()  # roles that must appear in the Program with exactly these extents


class Draft:
    """Collects inputs and calls, and gives a Program. A form's `write` function receives one.

    `draft["name"]` is the case's value of a role or an attribute.
    """

    def __init__(self, dialect: str, op: str, point: Point, opset: int = 19) -> None:
        self.dialect = dialect
        self.op = op
        self.point = point
        self.dtype = point.dtype
        self.aten = dialect == "aten"  # for a `write` function that serves both dialects
        self.opset: int = point.settings.get("opset", opset)
        self.domain = ""  # of the form's own operator, if ONNX does not define it
        self.work = 0  # the elements that the reference computes, if they far outnumber the inputs'
        self._inputs: dict[str, Tensor] = {}
        self._nodes: list[Node] = []
        self._kept: set[str] = set()
        self._operands = 0

    def __getitem__(self, name: str) -> Any:
        return self.point.settings[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.point.settings.get(name, default)

    def pick(self, *names: str) -> dict[str, Any]:
        """Those of these attributes that the form has and that are not None, as keyword arguments."""
        return {name: self[name] for name in names if self.get(name) is not None}

    @cached_property
    def rng(self) -> random.Random:
        return random.Random(self.point.seed)

    def operand(
        self, name: str, shape: Sequence[int], dtype: str = "", usual: Recipe | None = None, **fields: Any
    ) -> Ref:
        """Add an input that holds data. It gets the unusual values, if the case has any."""
        point, dtype = self.point, dtype or self.dtype
        recipe = usual or point.usual
        if point.value_class and point.unusual_operand in (EVERY_OPERAND, self._operands):
            recipe = value_classes(dtype).get(point.value_class, recipe)
        self._operands += 1
        return self.given(name, shape, recipe, dtype, **fields)

    def weight(self, name: str, shape: Sequence[int], dtype: str = "", usual: Recipe | None = None) -> Ref:
        """Add an operand that is a constant in most ONNX models."""
        return self.operand(name, shape, dtype, usual, constant=self.constant_weights)

    def parameter(
        self, name: str, shape: Sequence[int], recipe: Recipe | None = None, dtype: str = ""
    ) -> Ref:
        """Add a weight that always holds ordinary values, such as a bias."""
        return self.given(name, shape, recipe or self.point.usual, dtype, constant=self.constant_weights)

    @property
    def constant_weights(self) -> bool:
        return bool(
            self.get("constant_weights", FEATURES[self.dialect].folds_constants and self.point.seed % 4 > 0)
        )

    def given(self, name: str, shape: Sequence[int], recipe: Recipe, dtype: str = "", **fields: Any) -> Ref:
        """Add an input whose values always follow this recipe."""
        seeded = Recipe(recipe.kind, self.point.seed + len(self._inputs), recipe.low, recipe.high)
        return self._add(name, Tensor(tuple(shape), dtype or self.dtype, seeded, **fields))

    def indices(
        self, name: str, shape: Sequence[int], extent: int, *, unique: bool = False, negative: bool = False
    ) -> Ref:
        """Add an input of indices into an axis of this extent. `negative` ones count from its end."""
        low = -extent if negative else 0
        high = -1 if negative and unique else extent - 1
        if extent > _FAR and not negative and self.point.seed % 3:  # few random ones would reach the end
            low = max(extent - max(math.prod(shape) * unique, 3), 0)
        recipe = Recipe("permutation" if unique else "integers", 0, low, max(high, low))
        return self.given(name, shape, recipe, self.get("index_dtype", "int64"))

    def literal(self, name: str, values: Any, dtype: str = "int64") -> Ref:
        """Add an input with exactly these values. In ONNX it is a constant."""
        array = dtypes.convert(np.asarray(values), dtype)
        return self._add(name, Tensor.of(array, constant=FEATURES[self.dialect].folds_constants))

    def call(self, op: str = "", /, **args: Arg) -> Ref:
        """Add a call of `op`, or else of the form's own operator, and give its result."""
        return self.call_many(1, op, **args)[0]

    def call_many(self, results: int, op: str = "", /, **args: Arg) -> tuple[Ref, ...]:
        """As `call`, for an operator with several results."""
        name, overload = split_op(op or self.op)
        stem = f"y{len(self._nodes) or ''}"
        outputs = (stem,) if results == 1 else tuple(f"{stem}_{index}" for index in range(results))
        self._nodes.append(Node(name, args, outputs, overload if op else overload or self.domain))
        return tuple(map(Ref, outputs))

    def discard(self, *values: Ref) -> None:
        """Do not ask for these results of the last call."""
        node = self._nodes[-1]
        self._nodes[-1] = replace(node, outputs=tuple("" if Ref(n) in values else n for n in node.outputs))

    def keep(self, value: Ref) -> None:
        """Make a result an output although a later node reads it."""
        self._kept.add(value.name)

    def program(self) -> Program:
        """The finished Program. Its outputs are the results that no node reads, and the kept ones."""
        read = {name for node in self._nodes for name in node.reads}
        written = (name for node in self._nodes for name in node.outputs if name)
        return Program(
            self.dialect,
            {name: tensor for name, tensor in self._inputs.items() if name in read},
            tuple(self._nodes),
            tuple(name for name in written if name not in read or name in self._kept),
            {self.domain: 1, "": self.opset} if FEATURES[self.dialect].has_opsets else {},
        )

    def _add(self, name: str, tensor: Tensor) -> Ref:
        if name in self._inputs:
            name = f"{name}{len(self._inputs)}"
        self._inputs[name] = tensor
        return Ref(name)
