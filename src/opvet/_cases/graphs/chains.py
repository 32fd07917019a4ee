"""Chains: a producer and a consumer, sometimes with further steps, a second reader or a residual."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from ..._program import Recipe
from ..draft import Draft
from ..form import FILTERED, MAGNITUDES, ORDINARY, Data, Form, Role
from .steps import FUSES_WITH, ChainStep
from .value import GraphValue

ROLES = {
    "width": Role((2, 8), most=2049),
    "height": Role((2, 6), most=2049),
    "channels": Role((2, 8), most=2049),
}
DTYPES = ("float32", "int32", "float16", "int64")
# Small whole numbers keep most graphs exact. A graph's own products must not overflow either.
DATA = Data((Recipe("integers", 0, -3, 3), ORDINARY), FILTERED.avoid | MAGNITUDES, sums=True)
ORDINARY_DATA = replace(DATA, usual=(ORDINARY,))
SHAPES = {"rank": (4, 3, 2), "cube": (False, True), "opset": (19, 17)}


def start(draft: Draft, cube: bool = False) -> GraphValue:
    """The graph's first input. A `cube` has equal extents, so a rewrite that confuses axes still runs."""
    extents = (draft["channels"], draft["height"], draft["width"])
    batch = 1 + draft.point.seed % 2
    if (cube or draft["cube"]) and not draft.point.aimed:
        batch = 2 + draft["width"] % 3
        extents = (batch,) * 3
    return GraphValue.operand(draft, "x", (batch, *extents)[-draft["rank"] :])


def _next(after: ChainStep, steps: Sequence[ChainStep], draft: Draft) -> ChainStep:
    weights = [_affinity(after, step) for step in steps]
    return draft.rng.choices(steps, weights)[0]


def _affinity(producer: ChainStep, consumer: ChainStep) -> float:
    """The weight of `consumer` after `producer`. Pairs that optimisers fuse are favoured."""
    return consumer.weight * (8 if consumer.group in FUSES_WITH[producer.group] else 1)


def _chains(producer: ChainStep, steps: Sequence[ChainStep], draft: Draft) -> None:
    """Loading a graph costs more than its nodes do, so most have further pairs that share nothing."""
    _chain(producer, steps, draft)
    for _ in range(draft["further_pairs"]):
        _next(producer, steps, draft)(producer(start(draft)))


def _chain(producer: ChainStep, steps: Sequence[ChainStep], draft: Draft) -> None:
    x = start(draft)
    middle = producer(x)
    consumer = draft["consumer"] or _next(producer, steps, draft)
    result, fork = consumer(middle), draft["fork"]
    if fork == "kept":
        middle.keep()
    elif fork == "second reader":
        _next(producer, steps, draft)(middle)
    elif fork == "twin":  # the same step with other attributes, which must not be merged with the first
        consumer(middle)
    elif fork == "twin producer":
        consumer(producer(x))
    elif fork == "residual":
        alike = [value for value in (x, middle) if (value.shape, value.dtype) == (result.shape, result.dtype)]
        result = result + alike[0] if alike and result.dtype != "bool" else result
    for _ in range(draft["further"]):
        consumer = producer if draft.rng.random() < 0.25 else _next(consumer, steps, draft)
        result = consumer(result)


def forms(op: str, steps: Sequence[ChainStep]) -> Iterator[Form]:
    for producer in steps:
        attributes = {
            "consumer": (None, *sorted(steps, key=lambda step: -_affinity(producer, step))),
            "further": (0, 1, 2),
            "further_pairs": (2, 0),
            "fork": (None, "kept", "twin", "second reader", "residual", "twin producer"),
            **SHAPES,
        }
        dtypes = [dtype for dtype in DTYPES if producer.takes != "floats" or "float" in dtype]
        write = partial(_chains, producer, steps)
        yield Form(op, write, ROLES, attributes, dtypes, DATA, producer.weight, name=f"after {producer}")
