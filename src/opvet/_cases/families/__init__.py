"""The operators where faults cluster, described by role. A new family is one file, named here."""

from . import (
    attention,
    casts,
    comparisons,
    convolution,
    elementwise,
    fused,
    fused_attention,
    fused_quantised,
    indexing,
    losses,
    matrix,
    movement,
    normalisation,
    optimisers,
    padding,
    pooling,
    quantised,
    recurrent,
    reduction,
    resizing,
    softmax,
    sorting,
)

FAMILIES = tuple(
    module.FAMILY
    for module in (
        matrix,
        convolution,
        elementwise,
        softmax,
        attention,
        normalisation,
        reduction,
        pooling,
        comparisons,
        casts,
        indexing,
        movement,
        resizing,
        padding,
        sorting,
        quantised,
        losses,
        optimisers,
        recurrent,
        fused,
        fused_attention,
        fused_quantised,
    )
)
