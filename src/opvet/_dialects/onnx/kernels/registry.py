"""The registry of ONNX operators: how an entry is declared, and what its kernel may ask of a call."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from onnx import defs

from .... import _custom
from ...._errors import InvalidProgram, NoReference
from ...._program import Blob, Node, dtypes
from ...._program.operators import SETTING_NAMES, Operator, Tag
from ...contract import Trait
from ...noise import Noise
from .. import elements

Function = TypeVar("Function", bound=Callable[..., Any])


class Typed(NamedTuple):
    """A value with its ONNX type. A sequence is a tuple of arrays; an empty optional is None."""

    data: Any
    dtype: str  # "float32", "seq(float32)", "optional(float32)"


@dataclass(frozen=True, eq=False, kw_only=True)
class OnnxOperator(Operator):
    """All that is known of an operator, but for how to compute it."""

    settings: Collection[str] = SETTING_NAMES
    # It also counts as STAGED, unless it is `fused`, or is one step that has no function body.
    traits: Trait | Callable[[Node], Trait] = Trait.NONE
    fused: bool = False  # it keeps its intermediate values in float32, or in a type that it names
    parameters: tuple[int, ...] = ()  # the inputs that noise leaves alone
    moves: bool = False  # it does no arithmetic, and so takes floats in whatever type holds them
    typed: bool = False  # it takes its inputs as Typed, untouched
    elementwise: bool = False  # its inputs broadcast, and each result depends on its own elements alone
    keeps_whole: bool = False  # on small whole numbers it makes no error, in any type
    contested: bool = False  # the specification is loose enough for onnx.reference's reading to count
    averages: bool = False  # it divides a sum, which may overflow before that
    signed_zero: bool = False  # the sign of a zero operand shows in its result
    passes_indices: bool = False  # indices that go through it still point into the same table
    keeps_table: bool = False  # it only converts its first operand, so a table is still that table
    gathers: bool = False  # its `indices` select from its `data`, along its `axis`
    joins: bool = False  # it puts its operands end to end
    sized_by_settings: bool = False  # the shape of its result depends on its later operands, even floats
    axes_of_result: bool = False  # its `axis` or `axes` count in its result, and not in its first operand
    bound_to_width: bool = False  # on operands of a wider type it would mean something else
    unstable_body: bool = False  # ONNX's function body for it overflows or cancels where a kernel need not


@dataclass(frozen=True, eq=False, kw_only=True)
class Kernel(OnnxOperator):
    """The entry of an operator that the reference computes.

    `function(call, *inputs)` gets floats in float64, and None for an input that is left out. It returns an
    array, or a list of them for several outputs. Where the schema does not settle a result's type, it
    returns a Typed.
    """

    function: Callable[..., Any]
    # Attributes beyond a declared schema, each with the one value for which the function holds.
    assumes: Mapping[str, Any] = field(default_factory=dict)


KERNELS: dict[str, Kernel] = {}
_OTHER_DOMAINS: dict[str, dict[str, Kernel]] = {"": {}}  # "" has what runtimes add to the standard domain
_UNCLAIMED: dict[str, OnnxOperator] = {}
_UNKNOWN = OnnxOperator()
USERS = "*"  # the domain and the name of the one entry that serves all operators that a user registers


def kernel(
    ops: str, traits: Any = Trait.NONE, tags: Tag = Tag.NONE, *, domain: str | None = None, **fields: Any
) -> Callable[[Function], Function]:
    """Declare a function as the reference for these operators, which spaces separate.

    `fields` are those of `OnnxOperator`. Stack the decorator for operators that differ in them.
    With a `domain` onnx has no schema for them: see `contrib.entry`.
    """
    if fields.get("elementwise"):
        tags |= Tag.ELEMENTWISE

    def register(function: Function) -> Function:
        table = KERNELS if domain is None else _OTHER_DOMAINS.setdefault(domain, {})
        entry = Kernel(function=function, traits=traits, tags=tags, **fields)
        table.update(dict.fromkeys(ops.split(), entry))
        return function

    return register


def unclaimed(ops: str, **fields: Any) -> None:
    """Declare what is known of operators that the reference does not compute."""
    _UNCLAIMED.update(dict.fromkeys(ops.split(), OnnxOperator(**fields)))


def operator(node: Node) -> OnnxOperator:
    """The entry for a node. A user's own meaning comes first, and an unknown operator gets the defaults."""
    if not node.variant:
        return KERNELS.get(node.op) or _OTHER_DOMAINS[""].get(node.op) or _UNCLAIMED.get(node.op, _UNKNOWN)
    domain, op = (USERS, USERS) if (node.variant, node.op) in _custom.ONNX else (node.variant, node.op)
    return _OTHER_DOMAINS.get(domain, {}).get(op, _UNKNOWN)


def family(name: str) -> list[str]:
    """The operators whose entries have this `family`."""
    return [op for op, own in KERNELS.items() if own.family == name]


def tagged(tag: Tag) -> frozenset[str]:
    """The operators whose entries have this tag."""
    return frozenset(op for op, own in {**KERNELS, **_UNCLAIMED}.items() if tag in own.tags)


def traits(node: Node) -> Trait:
    """How this call rounds."""
    own = operator(node)
    if not isinstance(own, Kernel):
        return Trait.NONE
    declared = own.traits if isinstance(own.traits, Trait) else own.traits(node)
    return _with_implied(own, "" if node.variant else node.op, declared)


@cache
def _with_implied(own: Kernel, op: str, declared: Trait) -> Trait:
    """Add the traits that follow from the entry's other fields, and from the schema of a standard `op`."""
    if Trait.EXACT in declared or own.fused:
        return declared
    found = declared | Trait.POINTWISE if own.elementwise else declared
    if own.keeps_whole:
        found |= Trait.BASIC
    schema: Any = defs.get_schema(op) if defs.has(op) else None
    has_body = schema and (schema.has_function or schema.has_context_dependent_function)
    one_step = own.elementwise or declared & (Trait.SUMS | Trait.QUANTISER | Trait.SCATTERED)
    return found if one_step and not has_body else found | Trait.STAGED


class Host(Protocol):
    """The run that a call is part of."""

    opsets: Mapping[str, int]
    noise: Noise | None
    quantise: Callable[..., np.ndarray] | None  # in a simulation, it rounds in place of each quantiser
    terms: int
    node_terms: dict[str, int]

    def rounds_to(self, dtype: str) -> None: ...

    def subgraph(self, body: Blob, inputs: Sequence[Typed], scope: Mapping[str, Typed]) -> list[Typed]: ...


@dataclass(frozen=True)
class OpenResult:
    """What the specification leaves open about one result. Both are computed only if needed."""

    output: int
    mask: Callable[[], Any] | None = None  # elements that may be anything
    choices: Callable[[], Iterable[np.ndarray]] | None = None  # other allowed results


@dataclass(eq=False, slots=True)
class OnnxCall:
    """One node, as its kernel sees it. The kernel also notes here what the specification leaves open."""

    node: Node
    version: int  # of the operator's schema
    attributes: Mapping[str, Any]  # with the defaults
    types: tuple[str | None, ...]  # of the inputs
    traits: Trait
    host: Host
    scope: Mapping[str, Typed]
    doubts: list[OpenResult]

    def __getitem__(self, name: str) -> Any:
        """An attribute, or None."""
        return self.attributes.get(name)

    @property
    def dtype(self) -> str:
        """The type of the first input."""
        return self.types[0] or ""

    @property
    def floats(self) -> bool:
        return dtypes.is_float(self.dtype)

    def wants(self, output: int) -> bool:
        return output < len(self.node.outputs) and bool(self.node.outputs[output])

    def flag(self, name: str) -> bool:
        value = self.attributes.get(name, 0)
        require(value in (0, 1), f"{name} must be 0 or 1")
        return bool(value)

    def choice(self, name: str, *allowed: Any) -> Any:
        """An attribute with few values. The first is the default where the schema has none."""
        value = self.attributes.get(name, allowed[0])
        if value not in allowed:
            raise InvalidProgram(f"{name} cannot be {value!r}")
        return value

    def named_type(self, name: str) -> str | None:
        return elements.dtype_of(self[name]) if self[name] else None

    def sums(self, terms: int) -> None:
        """Say that each result is a sum of this many terms."""
        self.host.terms = max(self.host.terms, terms)
        known = self.host.node_terms
        known[self.node.key] = max(known.get(self.node.key, 1), terms)

    def leave_open(self, mask: Callable[[], Any], output: int = 0) -> None:
        """Say that the masked elements of a result may be anything."""
        self.doubts.append(OpenResult(output, mask=mask))

    def allow(self, choices: Callable[[], Iterable[np.ndarray]], output: int = 0) -> None:
        """Say that each element of a result may come from one of these other results."""
        self.doubts.append(OpenResult(output, choices=choices))

    def jitter(self, values: np.ndarray, dtype: str, scale: Any = None, exact: Any = False) -> np.ndarray:
        """A value computed on the way, with the error that rounding `scale` to `dtype` makes.

        Where it is `exact`, only a backend that computes in a narrower type makes one.
        """
        noise = self.host.noise
        if noise is None:
            return values
        shape = np.shape(values)
        rounded: Any = noise.rounding(shape, dtype, self.traits & ~Trait.EXACT)
        held = noise.rounding(shape, dtype, self.traits | Trait.EXACT)
        errors = np.where(exact, 1.0 if held is None else held, rounded) - 1
        return np.where(np.isfinite(values), values + errors * (values if scale is None else scale), values)

    @property
    def working_dtype(self) -> str:
        """The type in which a transform or an elimination works. A sound one uses no half type."""
        loose = self.host.noise is not None and self.host.noise.loose
        return "float32" if self.dtype in ("float16", "bfloat16") and not loose else self.dtype

    def computed_in(self, values: np.ndarray, dtype: str | None) -> np.ndarray:
        """A value that the operator is told to convert to `dtype`, which may be narrower than its own."""
        if dtype is None:
            return values
        require(dtypes.is_float(dtype), f"cannot compute in {dtype}")
        if dtypes.float_format(dtype).digits >= dtypes.float_format(self.dtype).digits:
            return values
        self.host.rounds_to(dtype)
        return self.jitter(values, dtype)


def require(condition: Any, reason: str) -> None:
    """Raise InvalidProgram unless the condition holds."""
    if not condition:
        raise InvalidProgram(reason)


def claim(condition: Any, subject: str) -> None:
    """Refuse to answer unless the condition holds. `subject` is what the specification leaves open."""
    if not condition:
        raise NoReference(f"the specification does not settle {subject}")


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidProgram(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_of(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    found = tuple(axis_of(axis, rank) for axis in axes)
    require(len(set(found)) == len(found), "an axis is repeated")
    return found


def vector(values: Any, name: str) -> list[Any]:
    """The items of a list that is an attribute at one opset and an input at another."""
    if isinstance(values, np.ndarray):
        require(values.ndim == 1, f"{name} must have rank 1")
        return list(values.tolist())
    return list(values)


def scalar(values: np.ndarray, name: str) -> np.ndarray:
    """Exporters often write a vector of one element where a scalar is asked for."""
    require(values.size == 1 and values.ndim <= 1, f"{name} must be a scalar")
    return values.reshape(())


def sized(shape: Iterable[int]) -> tuple[int, ...]:
    """A result's shape, if it can be built."""
    extents = tuple(shape)
    require(min(extents, default=0) >= 0, "an extent of the result is negative")
    elements.within_limit(math.prod(extents))
    return extents


def broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    if len(set(shapes)) == 1:
        return shapes[0]
    rank = max(map(len, shapes))
    result = []
    for extents in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        others = set(extents) - {1}
        if len(others) > 1:
            raise InvalidProgram(f"the shapes {', '.join(str(list(s)) for s in shapes)} do not broadcast")
        result.append(others.pop() if others else 1)
    return sized(result)


def broadcasts_to(values: np.ndarray, shape: tuple[int, ...], name: str) -> None:
    require(broadcast(values.shape, shape) == shape, f"{name} does not broadcast to {list(shape)}")


def shaped(values: np.ndarray | None, shape: tuple[int, ...], name: str) -> None:
    if values is not None and values.shape != shape:
        raise InvalidProgram(f"{name} has the shape {list(values.shape)}, and must have {list(shape)}")


def largest(dtype: str) -> float:
    return dtypes.float_format(dtype).largest if dtypes.is_float(dtype) else dtypes.integer_range(dtype)[1]


def power_of_two(values: Any) -> Any:
    """Where multiplying or dividing by these makes no rounding error."""
    return np.abs(np.frexp(values)[0]) == 0.5
