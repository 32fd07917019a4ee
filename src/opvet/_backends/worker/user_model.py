"""A user's own PyTorch model, opened the same way by opvet and by the worker.

A repro that has to run the user's file gets a copy of this module, so it imports only PyTorch and NumPy.
"""

from __future__ import annotations

import contextlib
import os
import random
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_unflatten

if TYPE_CHECKING:
    from .cases import AtenCase


def open_file(path: str) -> tuple[Any, Any]:
    """The model and inputs of a `.py` file, or a `.pt2` file's module and example inputs. None if missing.

    A Hugging Face folder has only a model.
    """
    if path.lower().endswith(".pt2"):
        with open(path, "rb") as file:
            exported = torch.export.load(file)
        return exported.module(), exported.example_inputs and Arguments(*exported.example_inputs)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)  # weights that the file draws are then the same in both processes
    if os.path.isdir(path):
        return _pretrained(path), None
    folder, arguments = os.path.dirname(path), sys.argv
    if folder not in sys.path:
        sys.path.insert(0, folder)
    sys.argv = [path]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            names = runpy.run_path(path, run_name="opvet_model")
    finally:
        sys.argv = arguments
    own, later = names.get("inputs"), names.get("more_inputs", ())
    if not isinstance(later, (list, tuple)) or (later and own is None):
        raise TypeError("`more_inputs` must be a list of the calls that follow `inputs`")
    if own is not None:
        own = Arguments.of(own)
        own.later = list(map(Arguments.of, later))
    return names.get("model"), own


def _pretrained(folder: str) -> Any:
    """The model of a Hugging Face folder, as stored. Nothing is downloaded, and no code in it is run."""
    import transformers

    transformers.utils.logging.disable_progress_bar()
    local = {"local_files_only": True, "trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(folder, **local)
    kind: Any = getattr(transformers, (config.architectures or [""])[0], None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        kind = transformers.AutoModel
    return kind.from_pretrained(folder, dtype="auto", **local).eval()


class Arguments:
    """The positional and keyword arguments of a model."""

    def __init__(self, args: Any, kwargs: Mapping[str, Any]) -> None:
        self.args, self.kwargs = tuple(args), dict(kwargs)
        self.later: list[Arguments] = []  # of a file's `inputs`: its `more_inputs`

    @staticmethod
    def of(inputs: Any) -> Arguments:
        if isinstance(inputs, Mapping):
            return Arguments((), inputs)
        return Arguments(inputs if isinstance(inputs, (tuple, list)) else (inputs,), {})

    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in tree_flatten((self.args, self.kwargs))[0] if isinstance(leaf, torch.Tensor)]

    def changed(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Arguments:
        leaves, spec = tree_flatten((self.args, self.kwargs))
        return Arguments(
            *tree_unflatten(
                [change(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves], spec
            )
        )

    def filled(self, tensors: Sequence[torch.Tensor]) -> Arguments:
        """The same arguments, with these in place of the tensors, in order."""
        remaining = iter(tensors)
        return self.changed(lambda _: next(remaining))

    def numbers(self) -> list[float]:
        return [leaf for leaf in tree_flatten((self.args, self.kwargs))[0] if type(leaf) in (int, float)]

    def numbered(self, numbers: Sequence[float]) -> Arguments:
        """The same arguments, with these in place of the Python numbers, in order."""
        (leaves, spec), remaining = tree_flatten((self.args, self.kwargs)), iter(numbers)
        leaves = [next(remaining, leaf) if type(leaf) in (int, float) else leaf for leaf in leaves]
        return Arguments(*tree_unflatten(leaves, spec))


def arguments_for(case: AtenCase, own: Arguments | None, tensors: Sequence[torch.Tensor]) -> Arguments:
    """The arguments for a case's file. `own` are those that the file defines, if it does."""
    keywords = case["keywords"]
    if own is not None and keywords is None:
        return [own, *own.later][case["form"]].filled(tensors).numbered(case["numbers"])
    count = len(tensors) - len(keywords or ())
    return Arguments(tensors[:count], dict(zip(keywords or (), tensors[count:])))


def call_on(
    run: Any, model: Any, own: Arguments | None, case: AtenCase, *tensors: torch.Tensor
) -> list[torch.Tensor]:
    """Call `run`, the model as a backend has prepared it. See `AtenCase` for what this gives."""
    placed = arguments_for(case, own, tensors)
    results = list(tensors_of(run(*placed.args, **placed.kwargs)))
    if case["differentiate"]:
        results += gradients_of(results, model, placed)
    state = state_of(model)
    return results + [state[name] for name in case["changed"]]


class FlatModel(torch.nn.Module):
    """Wraps a model so that it takes and returns only tensors. Exporters accept no cache objects."""

    def __init__(self, model: Any, call: Arguments) -> None:
        super().__init__()
        self.model, self._call = model, call
        self.training = getattr(model, "training", False)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        call = self._call.filled(tensors)
        return tuple(tensors_of(self.model(*call.args, **call.kwargs)))


def tensors_of(result: Any, seen: set[int] | None = None) -> Iterator[torch.Tensor]:
    """Every tensor in a model's result, in a fixed order: in containers, dataclasses and cache objects."""
    seen = set() if seen is None else seen
    if isinstance(result, torch.Tensor):
        yield from _plain({"": result}).values()
    elif id(result) not in seen and not (callable(result) or isinstance(result, type(sys))):
        seen.add(id(result))
        if isinstance(result, (Mapping, list, tuple)):
            parts = list(result.values() if isinstance(result, Mapping) else result)
        else:
            parts = list(getattr(result, "__dict__", {}).values())
            parts += [getattr(result, name, None) for name in getattr(result, "__slots__", ())]
        for part in parts:
            yield from tensors_of(part, seen)


def gradients_of(results: Sequence[torch.Tensor], model: Any, call: Arguments) -> list[torch.Tensor]:
    """Run backward from the results, to each input and parameter that requires a gradient.

    The incoming gradients are random, as ones would hide most faults, and the same in every process.
    """
    outputs = [result for result in results if result.requires_grad]
    tensors = [*call.tensors(), *getattr(model, "parameters", list)()]
    sources = list({id(tensor): tensor for tensor in tensors if tensor.requires_grad}.values())
    if not (outputs and sources):
        return []
    draw = np.random.RandomState(0).standard_normal
    with _disable_current_modes():  # making them is no part of the model
        seeds = [torch.from_numpy(draw(each.shape)).to(each.dtype).to(each.device) for each in outputs]
    found = torch.autograd.grad(outputs, sources, seeds, allow_unused=True)
    return [gradient for gradient in found if gradient is not None]


def state_of(model: Any) -> dict[str, torch.Tensor]:
    """A module's parameters and buffers, by name. A function has none."""
    if not isinstance(model, torch.nn.Module):
        return {}
    return _plain({**dict(model.named_parameters()), **dict(model.named_buffers())})


def is_alone_in_storage(tensor: torch.Tensor) -> bool:
    """False if the model keeps a view of a weight, which new memory would leave behind."""
    storage = tensor.untyped_storage()  # this object and the tensor are two of its users
    users = getattr(torch._C, "_storage_Use_Count", None)  # older releases cannot tell
    return users is not None and bool(users(storage._cdata) <= 2)


def _plain(tensors: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """With each wrapper, such as a quantised weight, replaced by the tensors that it holds."""
    found: dict[str, torch.Tensor] = {}
    for name, tensor in tensors.items():
        if hasattr(tensor, "__tensor_flatten__") and not tensor.is_nested:
            found |= _plain({f"{name}.{key}": getattr(tensor, key) for key in tensor.__tensor_flatten__()[0]})
        else:
            found[name] = tensor
    return found
