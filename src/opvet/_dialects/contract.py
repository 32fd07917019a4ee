"""What each dialect provides."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from .._program import Arg, Node, Program
from .._program.cut import Trace
from .._program.operators import Operator
from .openness import Open

if TYPE_CHECKING:
    from .callers import Caller
    from .noise import Noise
    from .precision import Grid, Precision


class Trait(enum.Flag):
    """How a call may round. The judge derives the allowed error from these."""

    NONE = 0
    EXACT = enum.auto()  # moves, selects, compares, casts or rounds to whole numbers: one right answer
    SUMS = enum.auto()  # a sum of products of its operands: matrix products, convolutions, sums, means
    MATRIX = enum.auto()  # may use a device's matrix units, whose precision a backend states apart
    SAVES = enum.auto()  # its results after the first are for backward, in a form that the device chooses
    APPROXIMATED = enum.auto()  # runtimes approximate it with an absolute error: tanh, sigmoid, erf, gelu
    CIRCULAR = enum.auto()  # sin, cos and the inverse functions, which shading languages let be coarse
    SCATTERED = enum.auto()  # may add each term into the result itself, and round the sum every time
    TRANSFORMED = enum.auto()  # may go through an FFT or Winograd, which spreads rounding over the image
    QUANTISER = enum.auto()  # only converts to or from quantised numbers
    REQUANTISES = enum.auto()  # dequantises, computes and quantises again, perhaps in fixed point
    DIVIDES = enum.auto()  # has a pole, where its divisor is 0
    STAGED = enum.auto()  # is made of other operators, whose results may be rounded to its dtype
    NORMALISES = enum.auto()  # treats all its rows alike, so that staged rounding shows in most elements
    POINTWISE = enum.auto()  # a kernel's vector loop and its remainder may round it differently
    BASIC = enum.auto()  # adds, subtracts or multiplies two tensors, and rounds once
    BOUNDS = enum.auto()  # exact, but may be done by arithmetic: a clamp as the difference of two relus
    WHOLE = enum.auto()  # rounds what it computes to a whole number: floor division
    FOLDS = enum.auto()  # makes one factor for a channel, in several steps whose errors its elements share


@dataclass(frozen=True, eq=False)
class Value:
    """A result of the reference: floats in float64 and not yet rounded to `dtype`, the rest in `dtype`."""

    data: np.ndarray
    dtype: str


@dataclass(frozen=True, eq=False)
class Evaluation:
    """What one run of the reference gave."""

    values: Mapping[str, Value]  # the outputs in order, then the final state of the inputs written to
    terms: int = 1  # the longest sum behind any one element of any node
    narrowest: str = "float64"  # the float type with the fewest digits that any node rounds to
    node_terms: Mapping[str, int] = field(default_factory=dict)  # as `terms`, by `Node.key`
    inlined: Program | None = None  # what was run for a user's kernel, and is to be judged in its place

    @property
    def elements(self) -> int:
        """Of all its values."""
        return sum(value.data.size for value in self.values.values())


class Outline(NamedTuple):
    """An `Evaluation` without its values, which are slow to send back from the reference's fork."""

    shapes: Mapping[str, tuple[int, ...]]
    dtypes: Mapping[str, str]
    terms: int


@dataclass(frozen=True)
class Alias:
    """A result that shares memory with an input or another result and must not, or the reverse."""

    result: str
    other: str
    shared: bool  # on the backend

    def describe(self, rename: Callable[[str], str]) -> str:
        result, other = rename(self.result), rename(self.other)
        if self.shared:
            return f"{result} shares memory with {other}, so a later write to one would change both"
        return f"{result} is a copy, where it should share memory with {other}"


@dataclass(frozen=True, eq=False)
class Model:
    """A user's model as a Program."""

    program: Program
    # How the worker runs the user's own file: a request like `encode`'s, whose results are the
    # Program's outputs in order. None if only the Program can be run. Its "effects", if it has any, give
    # the places of further results by name: the inputs and buffers that the call changes.
    original: Mapping[str, Any] | None = None
    notes: Sequence[str] = field(default=())  # what the report should say: inputs were made, and so on
    opened: Any = field(default=None, kw_only=True)  # the `OpenedModel` that it was recorded or exported from
    extents: Mapping[str, int] = field(default_factory=dict, kw_only=True)  # of its dynamic axes
    later: Sequence[Model] = field(default=(), kw_only=True)  # the user's further calls, in order
    caller: Caller | None = field(default=None, kw_only=True)  # makes calls of opvet's own choosing
    exporter: str = field(default="", kw_only=True)  # PyTorch's that wrote it: "dynamo" or "torchscript"


Hold = Callable[[str, np.ndarray, "str | Grid"], np.ndarray]
"""Given a result's name, its values and its declared dtype, it says what later nodes read.

A quantiser first calls it with its grid, and with the values in steps, before they are rounded.
"""


class Dialect(Protocol):
    """The functions of a dialect's package. `FEATURES` has the facts about a dialect."""

    def evaluate(self, program: Program, noise: Noise | None = None) -> Evaluation:
        """Run the reference: each node in float64, rounded to its dtype before another node reads it.

        With `noise`, it makes the errors that correct kernels may: in each node's operands, and in the
        results that another node reads. Operands that are parameters (an exponent, a scale that sets a
        shape) are left alone, and noise on a node's own operands never makes a NaN.

        Raises InvalidProgram or NoReference, and nothing else.
        """

    def evaluate_flushing(self, program: Program, least: Mapping[str, float], exact_too: bool) -> Evaluation:
        """As `evaluate`, if nodes read as zero each value that is smaller than `least` has for its dtype.

        Nodes that only move, compare or cast do so only with `exact_too`.
        """

    def trace(
        self, program: Program, stand_in: Callable[[Program], Sequence[np.ndarray]] | None = None
    ) -> Trace:
        """Run the reference and keep every operand.

        `stand_in` computes a one-node Program that the reference does not claim, so that later nodes
        have operands; it raises NoReference if it cannot.
        """

    def simulate(self, program: Program, types: Mapping[str, str], hold: Hold) -> dict[str, np.ndarray]:
        """The outputs, if no node rounds or quantises, and each result goes through `hold`.

        `types` has the declared dtype of each value. An input's data may be finer than its dtype. It runs
        in this process, so give it only nodes that `trace` has run. Raises InvalidProgram or NoReference.
        """

    def operator(self, node: Node) -> Operator:
        """The registry's entry for a node's operator. An unknown operator gets the defaults."""

    def traits(self, node: Node) -> Trait:
        """How this call may round: what its entry declares, and what follows from its arguments."""

    def incidental(self, node: Node) -> Sequence[str]:
        """The values whose form the device chooses: those saved for backward, and those not asked for."""

    def family(self, name: str) -> Sequence[str]:
        """The operators whose entries have this `family`."""

    def qualified_name(self, node: Node) -> str:
        """The operator's name for a user, with its namespace or custom domain."""

    def written(self, node: Node) -> tuple[str, ...]:
        """The arguments whose values the call changes."""

    def gives_views(self, node: Node) -> bool:
        """Whether its results may share memory with its first operand, or with those that it changes."""

    def retyped(self, program: Program, old: str, new: str) -> Program:
        """The Program with the element type `new` wherever it has `old`."""

    def wrong_alias(self, program: Program, overlaps: Mapping[str, Collection[str]]) -> Alias | None:
        """A pair that a backend keeps together or apart against the dialect's rules, if there is one.

        `overlaps` gives, for each input and result that the backend looked at, the results that overlap it.
        """

    def copy_node(self, source: str, result: str) -> Node:
        """A node that copies a value."""

    def without_argument(self, node: Node, key: str) -> Iterator[Node]:
        """The ways to leave out an argument of the call. The reference says which are valid."""

    def by_rank(self, program: Program) -> Program:
        """Rename each operator that serves all ranks to the one that users call, for matching triggers."""

    def leaves(self, program: Program) -> Program | None:
        """The Program in the operators that have kernels. None if the dialect has no such lower level."""

    def kernel_calls(self, program: Program, on_host: bool) -> list[Program]:
        """The calls of kernels that a Program makes, each as a Program. `on_host`: see `inner_calls`.

        If it is one such call itself, they are those that its kernel makes.
        """

    def inner_calls(self, program: Program, ops: Collection[str], on_host: bool) -> list[Program]:
        """The calls of `ops` that are made inside the Program's kernels, each as a Program.

        `on_host` says that the backend runs the same CPU kernels as this process.
        """

    def has_half_quantised_product(self, program: Program) -> bool:
        """Whether a product has one quantised operand, so that a runtime may quantise the other too."""

    def defaults(self, node: Node, opsets: Mapping[str, int]) -> Mapping[str, Arg]:
        """The value of each argument that may be left out."""

    def open_elements(self, program: Program, actual: Mapping[str, np.ndarray], precision: Precision) -> Open:
        """Where `actual` made a choice that the specification allows, and where it cannot be checked.

        Asked only once a backend has disagreed with the reference.
        """

    def second_opinion(self, program: Program) -> Mapping[str, np.ndarray] | None:
        """The results of an implementation that shares no kernel with the reference, if there is one."""

    def with_patches(
        self, program: Program, case: Mapping[str, Any], patched: Collection[str]
    ) -> Mapping[str, Any]:
        """A Program's case, such that it calls the Python functions that are `patched` in the worker."""

    def encode_calls(self, calls: Sequence[Program], expected: Sequence[Evaluation]) -> list[dict[str, Any]]:
        """As `encode`, for the `calls_of` a Program. The requests name one model, if the calls allow that."""

    def encode(self, program: Program, expected: Evaluation | None) -> dict[str, Any]:
        """The request that makes a worker run `program` and return `expected.values` in order."""
