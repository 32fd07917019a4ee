"""What every stage may ask about an operator, in the same words for both dialects.

The answers are in each dialect's registry. This package knows no operator's name.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from .graph import Node

SETTING_NAMES = frozenset(
    {"shape", "pads", "axes", "axis", "starts", "ends", "steps", "sizes", "scales", "roi", "split"}
    | {"repeats", "K", "k", "depth", "output_shape", "image_shape", "block_shape", "size"}
)
"""What schemas call an operand that holds a shape, a list of axes or a count."""


class Tag(enum.Flag):
    """The kinds of operator that some stage treats in a way of their own. `Trait` says how one rounds."""

    NONE = 0
    CAST = enum.auto()  # converts to another dtype
    COMPARISON = enum.auto()
    CONVOLUTION = enum.auto()
    MATRIX_PRODUCT = enum.auto()
    POOL = enum.auto()
    SOFTMAX = enum.auto()
    REDUCTION = enum.auto()  # reduces the axes that its argument `axes` lists
    ELEMENTWISE = enum.auto()  # each result depends on the operands at its own place, after broadcasting
    ON_LISTS = enum.auto()  # does the same to each tensor of a list, as `_foreach_add` does
    MOVES = enum.auto()  # each result is zero or a copy of an element, unless a scatter has a reduction
    BACKWARD = enum.auto()  # computes another operator's gradient
    RANDOM = enum.auto()
    RANDOM_IN_TRAINING = enum.auto()  # is random in the calls for which the reference has no answer
    PRIVATE = enum.auto()  # the framework promises nothing about it, so it may differ between devices
    DIVISION = enum.auto()  # on integers, a divisor of 0 may end the process
    SCALES = enum.auto()  # is exact when its second operand is a power of two
    TESTS_ZERO = enum.auto()  # its result depends on whether a value is exactly 0
    WRAPS = enum.auto()  # on integers it can overflow, and by convention the result then wraps round
    READS_SHAPE = enum.auto()  # its result depends on its operand's shape, and not on the values
    SIZED_BY_VALUES = enum.auto()  # the shape of its result depends on its operands' values
    SPLITS = enum.auto()  # the number of its results grows with an extent
    SPECIAL_FUNCTION = enum.auto()  # its formula overflows, or takes minutes, far from zero
    STEPS_OVERFLOW = enum.auto()  # is elementwise, but a step may overflow where the result does not
    RIGID = enum.auto()  # its kernels do not check their operands, so a valid call must not be varied
    ADDRESSES_STORAGE = enum.auto()  # its result depends on how an operand lies in memory
    LIE_ALIKE = enum.auto()  # it takes its lists as flat memory, so their tensors must have the same strides
    CONDITIONED = enum.auto()  # is accurate only for a well-conditioned matrix
    USERS_KERNEL = enum.auto()  # is checked by `opvet kernel`, and may pad its blocks to a power of two


@dataclass(frozen=True, eq=False, kw_only=True)
class Operator:
    """The part of an operator's registry entry that is visible outside its dialect.

    Arguments go by their names in the operator's schema.
    """

    tags: Tag = Tag.NONE
    # The named extents that a trigger may speak of, each with its expression. See `roles`.
    roles: Mapping[str, str] = field(default_factory=dict)
    default_axis: int | None = None  # the axis that it works along if the call names none
    family: str = ""  # backends tend to serve all operators of one family with one kernel
    renames: Mapping[str, str] = field(default_factory=dict)  # its own names for its family's arguments
    bias: str = "bias"  # the operand that is added to the result at the end
    fill: str = ""  # the argument that holds the value that it pads with
    weights: Collection[str] = ()  # operands that are constants in a layer, though not named "weight"
    restricted: Collection[str] = ()  # operands that look like data, but may not hold every value
    # Operands whose values are places in another operand.
    indices: Collection[str] = frozenset({"index", "indices", "target", "labels", "I", "position_ids"})
    # Other operands that steer the call, and are not computed on.
    controls: Collection[str] = SETTING_NAMES | {"condition", "mask", "offsets"}
    settings: Collection[str] = ()  # operands that stand for attributes, and are constants in a model
    # From a call's arguments, with Tensors for operands, to those that follow from the others: an attribute's
    # number, an operand's values, or its shape with None for each free extent. Edits keep to it.
    follows: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None


_registry: Callable[[Node], Operator]


def use_registry(registry: Callable[[Node], Operator]) -> None:
    """Say where `operator_of` gets its answers. The dialects' package calls this when it is imported."""
    global _registry
    _registry = registry


def operator_of(node: Node) -> Operator:
    """What is known of a node's operator. An unknown operator gets the defaults."""
    return _registry(node)
