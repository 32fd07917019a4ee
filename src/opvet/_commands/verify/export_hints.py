"""What usually causes a difference between an export and its PyTorch source, and what to change."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from ..._diagnose.export import Difference
from ..._dialects import Tag, operator_of, try_evaluate
from ..._judge import Symptom


def hints(difference: Difference, module: Any, extents: Collection[int], reads_values: bool) -> Iterator[str]:
    """`module` is the source, if that is PyTorch's. `extents` are those of the model's dynamic axes."""
    nodes = difference.part.nodes
    draws = any(operator_of(node).tags & Tag.RANDOM_IN_TRAINING for node in nodes)
    args = (arg for node in difference.origins for key, arg in node.args.items() if not key.startswith("dim"))
    numbers = {
        item for arg in args for item in (arg if isinstance(arg, tuple) else (arg,)) if type(item) is int
    }
    if any(node.args.get("training") for node in difference.origins):
        yield "The source is in training mode. If the export is meant for inference, call .eval() on it."
    elif draws or any(node.args.get("training_mode") for node in nodes):
        yield "It was exported in training mode. Call .eval() on the model, and leave out `training=`."
    elif module is not None and not (numbers - {1}).isdisjoint(extents):
        yield (
            "The source uses a dynamic extent here. If it makes a Python number of it, as int() and len() "
            "do, tracing bakes that in. Use x.shape[n] as it is, and export again."
        )
    elif reads_values:
        yield (
            "The source reads a tensor's values in Python, as `if`, .item() and .numpy() do, and tracing "
            "keeps only what it saw. Use torch.where or torch.cond, or keep the value a tensor."
        )
    if not draws and difference.outcome.symptom is not Symptom.THREW and not try_evaluate(difference.part):
        yield "The reference does not compute these nodes, so the backend did. It may be the one at fault."
