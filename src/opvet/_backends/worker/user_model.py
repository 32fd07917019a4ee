"""A user's own PyTorch model, opened the same way by opvet and by the worker."""

from __future__ import annotations

import contextlib
import os
import random
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten


def seed_everything() -> None:
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def open_file(path: str) -> tuple[Any, Any]:
    """The model and inputs of a `.py` file, or a `.pt2` file's module and example inputs. None if missing."""
    if path.lower().endswith(".pt2"):
        with open(path, "rb") as file:
            exported = torch.export.load(file)
        return exported.module(), exported.example_inputs and Call(*exported.example_inputs)
    seed_everything()  # weights that the file draws are then the same in both processes
    folder, arguments = os.path.dirname(path), sys.argv
    if folder not in sys.path:
        sys.path.insert(0, folder)
    sys.argv = [path]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            names = runpy.run_path(path, run_name="opvet_model")
    finally:
        sys.argv = arguments
    return names.get("model"), None if names.get("inputs") is None else Call.of(names["inputs"])


class Call:
    """A model's arguments."""

    def __init__(self, args: Any, kwargs: Mapping[str, Any]) -> None:
        self.args, self.kwargs = tuple(args), dict(kwargs)

    @staticmethod
    def of(inputs: Any) -> Call:
        if isinstance(inputs, Mapping):
            return Call((), inputs)
        return Call(inputs if isinstance(inputs, (tuple, list)) else (inputs,), {})

    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in tree_flatten((self.args, self.kwargs))[0] if isinstance(leaf, torch.Tensor)]

    def changed(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Call:
        leaves, spec = tree_flatten((self.args, self.kwargs))
        return Call(
            *tree_unflatten(
                [change(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves], spec
            )
        )


def tensors_of(result: Any, seen: set[int] | None = None) -> Iterator[torch.Tensor]:
    """Every tensor in a model's result, in a fixed order: in containers, dataclasses and cache objects."""
    seen = set() if seen is None else seen
    if isinstance(result, torch.Tensor):
        yield result
    elif id(result) not in seen and not (callable(result) or isinstance(result, type(sys))):
        seen.add(id(result))
        if isinstance(result, (Mapping, list, tuple)):
            parts = list(result.values() if isinstance(result, Mapping) else result)
        else:
            parts = list(getattr(result, "__dict__", {}).values())
            parts += [getattr(result, name, None) for name in getattr(result, "__slots__", ())]
        for part in parts:
            yield from tensors_of(part, seen)


def state_of(model: Any) -> dict[str, torch.Tensor]:
    if not isinstance(model, torch.nn.Module):
        return {}
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}
