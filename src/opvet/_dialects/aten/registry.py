"""The registry of ATen operators. The entries are in `operators/`, one file for each family.

An operator needs an entry only for what its schema and its CPU kernel do not tell.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache, partial
from math import prod
from typing import TYPE_CHECKING, Any

import torch

from ... import _custom
from ..._errors import InvalidProgram
from ..._program import GRADIENT, Node, Symbol
from ..._program.graph import refs_in
from ..._program.operators import Operator, Tag
from ..contract import Trait
from .arrays import tensors_in
from .schema import NAMESPACES, AtenSignature, call_positionally, lookup

if TYPE_CHECKING:
    from ..choices import Picker
    from .calls import AtenCall, Tensors

Args = Mapping[str, Any]
"""A call's arguments, by their names in the schema. Those that have their default may be missing."""

_INTERNAL = re.compile(r"aten\.(_[^_]|.*_forward$)")
# These are private in name only: each is the kernel of a public operator, and means the same.
_SETTLED = re.compile(
    r"aten\._(foreach_|fused_(adam|sgd|adagrad)|to_copy|(log_|safe_)?softmax|adaptive_avg_pool|upsample_|unique"
    r"|convolution|index_put|unsafe_index|int_mm|weight_norm$|amp_"
    r"|(scaled_)?grouped_mm|scaled_mm|weight_int[48]pack_mm)"
)


@dataclass(frozen=True, eq=False, kw_only=True)
class AtenOperator(Operator):
    """All that is known of an operator. Its in-place and list forms share the entry."""

    # What it means. Without these, it means what its CPU kernel computes in float64.
    meaning: Callable[[AtenSignature, Args], Any] | None = None  # computes it on float64 operands
    stock: Callable[[AtenSignature, Args], Any] | None = None  # computes it in place of the CPU's kernel
    # Makes the conversions that float64 would hide. It gets the arguments and the result's dtype.
    prepare: Callable[[dict[str, Any], torch.dtype | None], None] | None = None
    check: Callable[[Args], None] | None = None  # raises for a call that the kernel must not be given
    dtype_bound: bool = False  # its result depends on the dtype's limits or bits, so float64 is not used
    in_layout: bool = False  # it only moves values, by address, so it gets its operands as they lie

    # How a call is written, if not as `torch.ops` has it. It gets a function that writes an argument.
    source: Callable[[Node, Callable[[Any], str]], str] | None = None
    imports: str = ""  # the statement that `source` needs
    kernels: Callable[[], str] | None = (
        None  # the kernels that the user has chosen for it: see `Node.variant`
    )

    # How it rounds. It counts as STAGED unless it is `fused`, a sum, a scatter or a plain pointwise kernel.
    traits: Trait = Trait.NONE
    refine: Callable[[Args, Trait], Trait] | None = None  # corrects the traits for one call's arguments
    fused: bool = False  # one kernel that keeps its intermediate values in float32 or wider
    terms: Callable[[Args], int | None] | None = None  # the longest sum behind one element
    # A shape for a normalisation's input in which it takes one mean for each index of the middle axis.
    statistics: Callable[[Args], tuple[int, int, int] | None] | None = None
    cancels: Callable[[Args], torch.Tensor] | None = None  # the size of terms that cancel in its first result
    saves_logarithm: bool = False  # backward takes the exponential of its result, as that was stored
    keeps_whole: bool = False  # correctly rounded, so that sums and products of 0 and 1 are exact
    attention: bool = False  # a fused kernel rounds the weights of the values
    interpolates: bool = False  # it rounds the coordinates that it reads at
    factorises: bool = False  # its error grows with the order of its matrix
    by_norm: bool = False  # its backward error is small beside the whole matrix, and not beside each element
    by_element: bool = False  # though it factorises, each element errs only by a share of its own terms
    counts: Collection[str] = ()  # float operands that it reads as whole numbers, and does not compute on
    # A factor that it stores in its dtype, and that scales its result or its gradient.
    stored_factor: Callable[[Args], torch.Tensor] | None = None

    # What PyTorch's documentation leaves open.
    choices: Callable[[AtenCall, Picker], Tensors] | None = None  # gives other results that are allowed
    undefined: Callable[[AtenCall], Tensors] | None = None  # masks the elements that cannot be checked
    spread: Callable[[AtenCall], torch.Tensor] | None = None  # masks where a filter may carry a NaN
    ieee: bool = False  # IEEE 754 settles its result for infinities
    needs_finite: bool = False  # its result is undefined unless its operands are finite
    ties: bool = False  # it selects along an axis, and any of several equal values may get the gradient
    # Masks the values along an axis that it may select, if they need not equal the one that it did.
    rivals: Callable[[torch.Tensor, int], torch.Tensor] | None = None
    on_request: Mapping[int, str] = field(
        default_factory=dict
    )  # the flag that asks for a result, by its place
    open_factors: bool = False  # its results are one of several factorisations
    settled_at_kink: bool = False  # its gradient at a kink is documented


_NAMED: dict[str, AtenOperator] = {}
_PATTERNS: dict[str, AtenOperator] = {}


def declare(names: str, traits: Trait = Trait.NONE, tags: Tag = Tag.NONE, **fields: Any) -> None:
    """Give each of these operators an entry with these fields of `AtenOperator`.

    Spaces separate the names, which are stems (see `stem`) or patterns such as `max_pool?d`. An operator has
    one entry: that of its own name, or else that of the longest pattern that matches it.
    """
    declared = AtenOperator(traits=traits, tags=tags, **fields)
    for name in names.split():
        table = _NAMED if name.isidentifier() else _PATTERNS
        if name in table:
            raise ValueError(f"{name} has an entry already")
        table[name] = declared
    for cached in (entry, _operator, _traits):
        cached.cache_clear()


def exact_without(key: str) -> Callable[[Args, Trait], Trait]:
    """A `refine` for an operator that only moves values unless this argument is given."""
    return lambda args, traits: traits if args.get(key) else Trait.EXACT


def stem(op: str) -> str:
    """The name that an operator shares with its in-place and list forms: "add" for `aten._foreach_add_`.

    A custom operator keeps its namespace, so that it is not taken for PyTorch's of the same name.
    """
    if op in _custom.TORCH or op in _custom.KERNELS:
        return op
    name = op.partition(".")[2].removeprefix("_foreach_")
    return name if name.endswith("__") else name.removesuffix("_")


@cache
def entry(name: str) -> AtenOperator:
    """The entry for a stem, as it was declared."""
    if name in _custom.TORCH:
        return AtenOperator(traits=Trait.STAGED, stock=partial(_call_custom, name))
    if kernel := _custom.KERNELS.get(name):
        return AtenOperator(
            tags=Tag.USERS_KERNEL,
            stock=partial(_call_kernel, kernel),
            indices=kernel.indices,
            controls=kernel.controls,
        )
    if name in _NAMED:
        return _NAMED[name]
    matching = [pattern for pattern in _PATTERNS if fnmatchcase(name, pattern)]
    return _PATTERNS[max(matching, key=len)] if matching else AtenOperator()


def _call_custom(op: str, declared: AtenSignature, args: Args) -> Any:
    """The user's reference stands in for every kernel, since the operator's own is the one under test."""
    return call_positionally(_custom.TORCH[op], declared, args)


def _call_kernel(kernel: _custom.Kernel, declared: AtenSignature, args: Args) -> Any:
    """Only a trace calls a user's kernel as one node. Its inputs share the Program's memory."""
    return kernel.reference({key: arg.clone() if torch.is_tensor(arg) else arg for key, arg in args.items()})


def operator(node: Node) -> AtenOperator:
    """The entry for a node, with the tags that follow from its schema and from PyTorch's naming rules."""
    is_users = node.op in _custom.TORCH or node.op in _custom.KERNELS
    return entry(node.op) if is_users else _operator(node.op, node.variant)


@cache
def _operator(op: str, variant: str) -> AtenOperator:
    if op.partition(".")[0] not in NAMESPACES:  # another library's "add" is not PyTorch's
        return AtenOperator()
    name = stem(op)
    own = entry(name)
    tags = own.tags
    with suppress(InvalidProgram):  # a node may name an operator that does not exist
        if (declared := lookup(op, variant)).pointwise:
            tags |= Tag.ELEMENTWISE
        if type(axis := declared.defaults.get("dim")) is int:
            own = replace(own, default_axis=axis)
    if "_foreach_" in op:
        tags |= Tag.ON_LISTS
    if "_backward" in name:
        tags |= Tag.BACKWARD | Tag.RIGID
    if _INTERNAL.match(op) and not _SETTLED.match(op):
        tags |= Tag.PRIVATE
    if op == f"aten.{name}":
        return replace(own, tags=tags)
    # The in-place and list forms have other operands, and kernels of their own.
    return replace(own, tags=tags, roles={}, family="", bias="bias", weights=())


def computed_by_opvet() -> list[str]:
    """The operators that need no CPU kernel of PyTorch's for their reference."""
    return [*(f"aten.{op}" for op, own in _NAMED.items() if own.stock), *_custom.TORCH]


def family(name: str) -> list[str]:
    """The operators whose entries have this `family`."""
    return [f"aten.{op}" for op, own in _NAMED.items() if own.family == name]


def traits(node: Node) -> Trait:
    """How this call rounds. Raises InvalidProgram if there is no such operator."""
    if node.op == GRADIENT:
        return Trait.NONE
    if node.op in _custom.KERNELS:
        return Trait.STAGED
    found, args = _traits(node.op, node.variant), node.args
    if refine := operator(node).refine:
        found = refine(args, found)
    if Trait.SUMS in found and (
        args.get("transposed") or args.get("alpha", 1) != 1 or args.get("beta", 1) != 1
    ):
        found |= Trait.STAGED
    return found


@cache
def _traits(op: str, variant: str) -> Trait:
    declared, own = lookup(op, variant), entry(stem(op))
    if Trait.EXACT in own.traits or op in _custom.TORCH:
        return own.traits
    if declared.views or declared.reshapes or op.endswith("_copy"):  # `view_copy` is `view`, and so on
        return Trait.EXACT
    found = own.traits | Trait.POINTWISE if declared.pointwise or "_foreach_" in op else own.traits
    operands = sum(
        "Tensor" in str(arg.type) and not arg.is_out for arg in declared.overload._schema.arguments
    )
    one_kernel = own.fused or own.traits & (Trait.SUMS | Trait.SCATTERED | Trait.POINTWISE)
    return found if one_kernel or (Trait.POINTWISE in found and operands == 1) else found | Trait.STAGED


def incidental(node: Node) -> list[str]:
    """See `Dialect.incidental`."""
    flags = operator(node).on_request
    names = [name for at, name in enumerate(node.outputs) if at in flags and not node.args.get(flags[at])]
    if Trait.SAVES in traits(node):
        outs = [arg.name for arg in lookup(node.op, node.variant).overload._schema.arguments if arg.is_out]
        names += [*node.outputs[1:], *(ref.name for key in outs[1:] for ref in refs_in(node.args.get(key)))]
    return names


def tests_for_zero(node: Node) -> bool:
    """Whether the call's result depends on a value being exactly 0."""
    tags = operator(node).tags
    return Tag.TESTS_ZERO in tags or (Tag.CAST in tags and node.args.get("dtype") == Symbol("dtype", "bool"))


def statistics_of(node: Node, args: Args) -> tuple[int, int, int] | None:
    """See `AtenOperator.statistics`. None if the call takes no statistics of its input."""
    statistics = operator(node).statistics
    return statistics(args) if statistics and args["input"].numel() else None


def terms(node: Node, args: Args, results: Sequence[Any]) -> int:
    """How many terms the longest sum behind one element has, or a fair bound on that."""
    own = operator(node)
    if own.terms and (count := own.terms(args)) is not None:
        return count
    if Trait.EXACT in traits(node) or Tag.ELEMENTWISE in own.tags:
        return 1
    operands = list(tensors_in(list(args.values())))
    sizes = [result.numel() for result in results if isinstance(result, torch.Tensor)]
    if not operands or not sizes:
        return 1
    if node.op not in _custom.TORCH:  # whose arguments may mean anything
        if "normalized_shape" in args:
            return prod(args["normalized_shape"])
        if isinstance(args.get("dim"), int) and (rank := operands[0].dim()):
            return max(int(operand.shape[args["dim"]]) for operand in operands if operand.dim() == rank)
    ratio = max(operand.numel() for operand in operands) // max(sizes[0], 1)
    return max(ratio, *(max(operand.shape, default=1) for operand in operands))
